"""Affine quantization of a tensor: real value = scale * (integer - zero_point)."""

from typing import Any, NamedTuple

import numpy as np


class QuantizationParams(NamedTuple):
    """The mapping between a tensor's integers and the real values that they represent.

    Attributes:
        scale: The difference in real value between two consecutive integers.
        zero_point: The integer that represents 0. It depends on the tensor's type: a range has a zero point that is
            128 higher as uint8 than as int8.
    """

    scale: float
    zero_point: int


def quantize_array(values: Any, params: tuple[float, int], dtype: Any = np.uint8) -> np.ndarray:
    """Round real values to the integers of a quantized tensor, saturating at the limits of `dtype`.

    Args:
        values: An array or a scalar.
        params: The tensor's scale and zero point.
        dtype: The tensor's integer type.

    Returns:
        An array of `dtype` with the shape of `values`.
    """
    scale, zero_point = params
    limits = np.iinfo(dtype)
    integers = np.rint(np.divide(values, np.float32(scale))) + zero_point
    return np.asarray(integers.clip(limits.min, limits.max), dtype)
