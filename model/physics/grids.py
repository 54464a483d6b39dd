"""Operations on the low-resolution (C, rows, columns) grids that parameterize the panel model's smooth maps."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

COLOR_MEAN_GAIN = 1.5
"""The factor that `blend_color_channels` applies to the mean of the three colours."""


def resize_grid(grid: Tensor, shape: tuple[int, int], *, align_corners: bool = False) -> Tensor:
    """Return the (C, h, w) `grid` resized bilinearly to (C, *`shape`), with `align_corners` as in `F.interpolate`.

    It uses two matrix products, whose backward pass is much faster than that of `F.interpolate`.
    """
    if grid.shape[1:] == shape:
        return grid
    row_matrix = build_interpolation_matrix(grid.shape[1], shape[0], align_corners, grid.device)
    column_matrix = build_interpolation_matrix(grid.shape[2], shape[1], align_corners, grid.device)
    return row_matrix.T @ (grid @ column_matrix)


@lru_cache(32)
def build_interpolation_matrix(old_length: int, new_length: int, align_corners: bool, device: torch.device) -> Tensor:
    """Return the (`old_length`, `new_length`) matrix of linear interpolation with `align_corners`, on `device`."""
    identity = torch.eye(old_length, device=device)
    return F.interpolate(identity[None], new_length, mode="linear", align_corners=align_corners)[0]


def blend_color_channels(parameter: Tensor, difference_gain: float) -> Tensor:
    """Reparameterize a (3, ...) `parameter` so that the colours' mean is learned faster than their differences.

    Returns:
        The mean over the colours times `COLOR_MEAN_GAIN`, plus each colour's difference times `difference_gain`.
    """
    mean = parameter.mean(0)
    return COLOR_MEAN_GAIN * mean + difference_gain * (parameter - mean)
