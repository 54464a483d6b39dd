"""Converting between linear intensity and pixel values.

An encoding is one of the two supported transfer functions: `linear`, or the `srgb` curve of IEC 61966-2-1.
`from_linear` and `to_linear` accept NumPy arrays and torch tensors, and are differentiable.
"""

from typing import Any, Literal, get_args

import numpy as np

from ...core.errors import UnderglassError
from ..bit_depth import get_max_value, round_to_dtype

Encoding = Literal["linear", "srgb"]

# The sRGB curve is a straight line up to a threshold, and a power law with an offset above it.
_SRGB_SLOPE = 12.92
_SRGB_GAMMA = 2.4
_SRGB_OFFSET = 0.055
_SRGB_GAIN = 1.055
_SRGB_LINEAR_THRESHOLD = 0.0031308
_SRGB_ENCODED_THRESHOLD = 0.04045


def from_linear(linear_values: Any, encoding: Encoding) -> Any:
    """Return the array or tensor `linear_values`, where white is 1, as pixel values in `encoding`.

    Raises:
        UnderglassError: `encoding` is unknown.
    """
    if _is_linear(encoding):
        return linear_values
    threshold = _SRGB_LINEAR_THRESHOLD
    exponent = 1 / _SRGB_GAMMA
    return _SRGB_SLOPE * linear_values.clip(max=threshold) + _SRGB_GAIN * (
        linear_values.clip(min=threshold) ** exponent - threshold**exponent
    )


def to_linear(values: Any, encoding: Encoding) -> Any:
    """Return the linear intensity of the array or tensor `values`, which are in `encoding` and where white is 1.

    Raises:
        UnderglassError: `encoding` is unknown.
    """
    if _is_linear(encoding):
        return values
    threshold = _SRGB_ENCODED_THRESHOLD
    return (
        values.clip(max=threshold) / _SRGB_SLOPE
        + ((values.clip(min=threshold) + _SRGB_OFFSET) ** _SRGB_GAMMA - (threshold + _SRGB_OFFSET) ** _SRGB_GAMMA)
        / _SRGB_GAIN**_SRGB_GAMMA
    )


def to_uint8(values: np.ndarray) -> np.ndarray:
    """Return the float `values`, clipped to 0..1, as uint8 in 0..255."""
    return np.rint(values.clip(0, 1) * 255).astype(np.uint8)


def convert_transfer(pixels: np.ndarray, source_encoding: Encoding, target_encoding: Encoding) -> np.ndarray:
    """Convert integer pixels from one encoding to another.

    Args:
        pixels: uint8 or uint16 values in any shape.
        source_encoding: The encoding of `pixels`.
        target_encoding: The encoding of the result.

    Returns:
        An array with the shape and dtype of `pixels`, or `pixels` itself if the encodings are equal.
    """
    if source_encoding == target_encoding:
        return pixels
    max_value = get_max_value(pixels.dtype)
    linear_values = to_linear(np.arange(max_value + 1) / max_value, source_encoding)
    lookup_table = round_to_dtype(from_linear(linear_values, target_encoding) * max_value, pixels.dtype)
    return lookup_table[pixels]


def _is_linear(encoding: Encoding) -> bool:
    if encoding not in get_args(Encoding):
        raise UnderglassError(f"unknown encoding {encoding!r}; expected linear or srgb")
    return encoding == "linear"
