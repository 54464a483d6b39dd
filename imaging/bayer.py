"""Converting between RGB images and packed Bayer raw.

Packed raw has the shape (H / 2, W / 2, 4). Its channels are the samples of each 2x2 cell of an RGGB mosaic: red (top
left), green (top right), green (bottom left) and blue (bottom right).
"""

from typing import Any

import numpy as np

_RGGB_SITES = ((0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 2))
"""For each packed channel: its row and column within a cell, and the index of its RGB channel."""
_RED_BLUE_KERNEL = np.outer([1, 2, 1], [1, 2, 1]) / 4
_GREEN_KERNEL = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4


def get_bayer_planes(image: Any) -> list[Any]:
    """Select the samples that an RGGB sensor would record.

    Args:
        image: A (..., 3, H, W) NumPy array or torch tensor, with even H and W.

    Returns:
        Four (..., H / 2, W / 2) views of `image`, in the order of the packed channels.
    """
    return [image[..., channel, row::2, column::2] for row, column, channel in _RGGB_SITES]


def mosaic_image(pixels: np.ndarray) -> np.ndarray:
    """Return the packed raw of (H, W, 3) RGB `pixels`. An odd H or W is first padded by reflection."""
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "reflect")
    return np.stack(get_bayer_planes(padded.transpose(2, 0, 1)), axis=2)


def demosaic_bilinear(raw: np.ndarray) -> np.ndarray:
    """Return the (H, W, 3) float32 RGB image that is interpolated from packed `raw`, in the same value range."""
    from scipy import ndimage

    sparse_image = np.zeros((3, 2 * raw.shape[0], 2 * raw.shape[1]), np.float32)
    for index, plane in enumerate(get_bayer_planes(sparse_image)):
        plane[:] = raw[..., index]
    kernels = (_RED_BLUE_KERNEL, _GREEN_KERNEL, _RED_BLUE_KERNEL)
    channels = [
        ndimage.convolve(channel, kernel, mode="mirror") for channel, kernel in zip(sparse_image, kernels, strict=True)
    ]
    return np.stack(channels, axis=2)
