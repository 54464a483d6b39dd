"""Converting pixel values between bit depths, and from RGB to luma.

The dtype alone determines the value of white, whatever the image's content: 255 for uint8, 65535 for uint16 and 1 for
floats.
"""

import numpy as np
from numpy.typing import DTypeLike

_BT601_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def get_max_value(dtype: DTypeLike) -> int:
    """Return the value of white for `dtype`: the largest value of an integer type, and 1 for a float type."""
    numeric_dtype: np.dtype = np.dtype(dtype)
    return 1 if numeric_dtype.kind == "f" else int(np.iinfo(numeric_dtype).max)


def round_to_dtype(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Clip and round float values, and cast them.

    Args:
        values: Floats in the range of `dtype`, such as 0..255 for uint8. They are overwritten, to save memory.
        dtype: The type of the result.

    Returns:
        An array of `dtype` with the shape of `values`.
    """
    values.clip(0, get_max_value(dtype), out=values)
    return np.rint(values, out=values).astype(dtype)


def rescale_bit_depth(pixels: np.ndarray, source_bit_depth: int, target_bit_depth: int) -> np.ndarray:
    """Scale integer values to another bit depth, rounding to the nearest value.

    Args:
        pixels: Integers from 0 to 2**source_bit_depth - 1, in any shape.
        source_bit_depth: The number of significant bits in `pixels`.
        target_bit_depth: The number of significant bits in the result, at most 16.

    Returns:
        `pixels` itself if the bit depths are equal. Otherwise uint8 for up to 8 bits, and uint16 for more.
    """
    if source_bit_depth == target_bit_depth:
        return pixels
    factor = (2**target_bit_depth - 1) / (2**source_bit_depth - 1)
    lookup_table = np.rint(np.arange(2**source_bit_depth) * factor)
    return lookup_table.astype(np.uint8 if target_bit_depth <= 8 else np.uint16)[pixels]


def to_bit_depth(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Return uint8 or uint16 `pixels`, which use the full range of their dtype, scaled to `bit_depth` bits."""
    return rescale_bit_depth(pixels, 8 * pixels.itemsize, bit_depth)


def compute_luma(colors: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return the BT.601 luma, 0..255, of (..., 3) RGB `colors` that are in the range of `dtype`."""
    return np.asarray(colors @ _BT601_LUMA_WEIGHTS * (255 / get_max_value(dtype)))


def to_grayscale(pixels: np.ndarray) -> np.ndarray:
    """Return the BT.601 luma of (H, W, 3) integer `pixels`, as a read-only array of their shape and dtype."""
    luma = np.einsum("hwc,c->hw", pixels, _BT601_LUMA_WEIGHTS, dtype=np.float32)
    return np.broadcast_to(round_to_dtype(luma, pixels.dtype)[..., None], pixels.shape)
