"""Reading .npy files. Packed Bayer raw has one plane for each sample of a 2x2 cell."""

from pathlib import Path

import numpy as np

from ..core.errors import ImageError
from ..core.geometry import MAX_FRAME_PIXELS
from .codecs.base import TOO_LARGE_MESSAGE

_PLANE_COUNT = 4


def is_npy_path(path: Path) -> bool:
    """Return whether `path` has the suffix .npy, in any letter case."""
    return path.suffix.lower() == ".npy"


def open_array(path: Path) -> np.ndarray:
    """Map the .npy file at `path` into memory, without reading its values. Raises `ImageError` if it is invalid."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise ImageError(f"{path} is not a valid numeric .npy file: {error}") from error


def read_bayer_planes(path: Path) -> np.ndarray:
    """Read packed raw without scaling it.

    Args:
        path: A .npy file of shape (H, W, 4) or (4, H, W).

    Returns:
        An (H, W, 4) array with the file's dtype.

    Raises:
        ImageError: The file is unreadable, is too large, or has another shape or a non-numeric dtype.
    """
    array = open_array(path)
    has_plane_axis = array.ndim == 3 and _PLANE_COUNT in (array.shape[0], array.shape[2])
    if not has_plane_axis or array.dtype.kind not in "uif" or array.size == 0:
        raise ImageError(
            f"{path} has shape {array.shape} and dtype {array.dtype}; "
            "expected the four planes of packed Bayer raw, as an (H, W, 4) or (4, H, W) array of integers or floats"
        )
    if array.size > MAX_FRAME_PIXELS:
        raise ImageError(f"{path} {TOO_LARGE_MESSAGE}")
    return np.array(array if array.shape[2] == _PLANE_COUNT else array.transpose(1, 2, 0))
