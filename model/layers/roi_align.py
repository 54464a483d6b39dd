"""RoIAlign and its reverse, computed as matrix products, which every accelerator supports.

RoIAlign resamples each box of a feature map to a square of bins. Boxes are (N, K, 4): left, top, right and bottom, in
cells of the feature map. The map is zero beyond its edges.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .fake_quantize import FakeQuantize, UnitFakeQuantize
from .ops import MatMul


class _BinAxis(NamedTuple):
    """Along one axis, the start of each box and the length of one of its bins, in cells."""

    start: Tensor
    bin_length: Tensor


def _compute_bilinear_weights(distance: Tensor) -> Tensor:
    return F.relu(1 - distance.abs())


def _get_cell_centers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device) + 0.5


def _compute_bin_axes(boxes: Tensor, bin_count: int) -> tuple[_BinAxis, _BinAxis]:
    """Return the vertical and the horizontal axis.

    The vertical tensors are (N, K, 1, 1). The horizontal ones are repeated for each row of bins, as
    (N, K * bin_count, 1, 1), so that the batch size stays 1 in an exported file.
    """
    repeated = torch.cat([boxes] * bin_count, 2).reshape(len(boxes), -1, 4, 1)
    top = boxes.unsqueeze(3)[:, :, 1:2]
    bottom = boxes.unsqueeze(3)[:, :, 3:4]
    left = repeated[:, :, 0:1]
    right = repeated[:, :, 2:3]
    return _BinAxis(top, (bottom - top) * (1 / bin_count)), _BinAxis(left, (right - left) * (1 / bin_count))


class RoIAlign(nn.Module):
    """Resamples each box to `bin_count` by `bin_count` bins, with one bilinear sample per bin.

    Attributes:
        product: The matrix product of both passes.
        taps: The fake quantizer of the interpolation weights.
        rows: The fake quantizer after the vertical pass.
        bins: The fake quantizer of the output.
    """

    def __init__(self, bin_count: int) -> None:
        super().__init__()
        self.bin_count = bin_count
        self.product = MatMul()
        self.taps = UnitFakeQuantize()
        self.rows = FakeQuantize()
        self.bins = FakeQuantize()

    def forward(self, x: Tensor, boxes: Tensor) -> Tensor:
        """Return the `boxes` of (N, C, H, W) `x`, stacked vertically as (N, C, K * bin_count, bin_count)."""
        batch_size, channels, height, width = x.shape
        vertical, horizontal = _compute_bin_axes(boxes, self.bin_count)
        vertical_weights = self._compute_weights(vertical, height)
        horizontal_weights = self._compute_weights(horizontal, width)
        rows = self.product(vertical_weights.flatten(1, 2), x.permute(0, 2, 3, 1).reshape(batch_size, height, -1))
        bins = self.product(horizontal_weights, self.rows(rows).reshape(batch_size, -1, width, channels))
        return self.bins(bins).permute(0, 3, 1, 2)

    def _compute_weights(self, axis: _BinAxis, cell_count: int) -> Tensor:
        bin_centers = axis.start + axis.bin_length * _get_cell_centers(self.bin_count, axis.start)[:, None]
        return self.taps(_compute_bilinear_weights(bin_centers - _get_cell_centers(cell_count, axis.start)))


class ReverseRoIAlign(nn.Module):
    """Resizes each box's `bin_count` by `bin_count` bins bilinearly to the box's region of an all-zero map.

    A box fades out over one bin, and overlapping boxes add up.

    Attributes:
        across: The matrix product of the horizontal pass.
        down: The matrix product of the vertical pass.
        taps: The fake quantizer of the interpolation weights.
        rows: The fake quantizer after the horizontal pass.
        map: The fake quantizer of the output.
    """

    def __init__(self, bin_count: int) -> None:
        super().__init__()
        self.bin_count = bin_count
        self.across = MatMul(transpose_a=True)
        self.down = MatMul(transpose_a=True)
        self.taps = UnitFakeQuantize()
        self.rows = FakeQuantize()
        self.map = FakeQuantize()

    def forward(self, bins: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
        """Return an (N, C, `height`, `width`) map with `bins`, in the output layout of `RoIAlign`, at `boxes`."""
        batch_size, channels, _, _ = bins.shape
        vertical, horizontal = _compute_bin_axes(boxes, self.bin_count)
        vertical_weights = self._compute_weights(vertical, height)
        horizontal_weights = self._compute_weights(horizontal, width)
        rows = self.rows(self.across(horizontal_weights, bins.permute(0, 2, 3, 1)))
        output = self.map(self.down(vertical_weights.flatten(1, 2), rows.reshape(batch_size, -1, width * channels)))
        return output.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)

    def _compute_weights(self, axis: _BinAxis, cell_count: int) -> Tensor:
        cell_centers_in_bins = (_get_cell_centers(cell_count, axis.start) - axis.start) / axis.bin_length
        distances = cell_centers_in_bins - _get_cell_centers(self.bin_count, axis.start)[:, None]
        return self.taps(_compute_bilinear_weights(distances))
