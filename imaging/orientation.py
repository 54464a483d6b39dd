"""The eight EXIF orientations, 1 to 8, which state how a viewer flips and rotates the stored pixels for display."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class _DisplayTransform(NamedTuple):
    """An optional horizontal flip, followed by counterclockwise rotations of 90 degrees."""

    is_mirrored: bool
    rot90_count: int


_DISPLAY_TRANSFORMS = {
    1: _DisplayTransform(is_mirrored=False, rot90_count=0),
    2: _DisplayTransform(is_mirrored=True, rot90_count=0),
    3: _DisplayTransform(is_mirrored=False, rot90_count=2),
    4: _DisplayTransform(is_mirrored=True, rot90_count=2),
    5: _DisplayTransform(is_mirrored=True, rot90_count=1),
    6: _DisplayTransform(is_mirrored=False, rot90_count=3),
    7: _DisplayTransform(is_mirrored=True, rot90_count=3),
    8: _DisplayTransform(is_mirrored=False, rot90_count=1),
}
ORIENTATIONS = tuple(_DISPLAY_TRANSFORMS)
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}
"""Every other orientation is its own inverse."""
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_REVERSING_ORIENTATIONS = (2, 3, 6, 7)
"""These display the last stored column, or the last stored row if they transpose, on the left."""


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of the stored (H, W, ...) `pixels` as they are displayed under `orientation`."""
    transform = _DISPLAY_TRANSFORMS[orientation]
    if transform.is_mirrored:
        pixels = pixels[:, ::-1]
    return np.rot90(pixels, transform.rot90_count)


def invert_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of the displayed (H, W, ...) `pixels` as they are stored under `orientation`."""
    return apply_orientation(pixels, _INVERSE_ORIENTATIONS.get(orientation, orientation))


def find_orientation(transform: Callable[[np.ndarray], np.ndarray]) -> int:
    """Return the orientation that has the effect of `transform`, which flips and rotates a 2D array."""
    test_pattern = np.arange(6).reshape(2, 3)
    expected = transform(test_pattern)
    return next(
        orientation
        for orientation in ORIENTATIONS
        if np.array_equal(apply_orientation(test_pattern, orientation), expected)
    )


def stack_side_by_side(left: np.ndarray, right: np.ndarray, orientation: int) -> np.ndarray:
    """Concatenate two images so that a viewer displays them side by side.

    Args:
        left: The stored (H, W, ...) pixels of the image to display on the left.
        right: Those of the image to display on the right.
        orientation: The EXIF orientation of both images and of the result.

    Returns:
        The stored pixels of the combined image.
    """
    images = (right, left) if orientation in _REVERSING_ORIENTATIONS else (left, right)
    return np.concatenate(images, axis=0 if orientation in _TRANSPOSING_ORIENTATIONS else 1)
