"""Running a .tflite file on LiteRT with XNNPACK, and copying images into and out of its tensors.

An image is an array of uint8 or uint16 *code values*, or of floats in 0..1. A model's tensor holds that 0..1 as float32
or as quantized integers.
"""

import os
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import DTypeLike

from ...artifacts.quantization_params import QuantizationParams, quantize_array
from ...core.errors import ModelError, format_exception_message
from ...core.stderr import suppress_stderr
from ...imaging.bit_depth import get_max_value, round_to_dtype

_SIGN_BIT = 0x80


def get_cpu_count() -> int:
    """Return the number of logical CPUs that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_default_thread_count() -> int:
    """Return the number of CPUs, limited by the environment variable OMP_NUM_THREADS, as in PyTorch."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and int(limit) > 0:
        return min(int(limit), get_cpu_count())
    return get_cpu_count()


def load_interpreter(content: bytes, threads: int | None) -> Interpreter:
    """Return an interpreter whose tensors are allocated.

    Args:
        content: The bytes of a .tflite file.
        threads: The number of CPU threads, or None for `get_default_thread_count()`.

    Raises:
        ModelError: LiteRT rejects the model, or cannot allocate its tensors.
    """
    try:
        with suppress_stderr():
            interpreter = Interpreter(model_content=content, num_threads=threads or get_default_thread_count())
            interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"LiteRT cannot load the model: {format_exception_message(error)}") from error
    return interpreter


def write_input_tensor(tensor: np.ndarray, values: np.ndarray, quantization: QuantizationParams | None) -> None:
    """Convert an image into an input tensor.

    Args:
        tensor: A writable view of the tensor, of any dtype.
        values: uint8 or uint16 code values, or real values as floats, with the shape of `tensor`.
        quantization: The tensor's scale and zero point, or None if it is float.
    """
    max_value = get_max_value(values.dtype)
    if quantization is None:
        np.divide(values, np.float32(max_value), out=tensor)
    elif values.dtype == np.uint8 and tensor.itemsize == 1:
        _copy_8_bit_values(values, tensor)
    else:
        tensor[:] = quantize_array(values, (quantization.scale * max_value, quantization.zero_point), tensor.dtype)


def read_output_tensor(tensor: np.ndarray, quantization: QuantizationParams | None, dtype: DTypeLike) -> np.ndarray:
    """Return a copy of an output tensor as code values.

    Args:
        tensor: A view of the tensor, of any dtype.
        quantization: The tensor's scale and zero point, or None if it is float.
        dtype: uint8 or uint16.
    """
    if dtype == np.uint8 and tensor.itemsize == 1:
        pixels = np.empty(tensor.shape, np.uint8)
        _copy_8_bit_values(tensor, pixels)
        return pixels
    scale, zero_point = quantization or (1, 0)
    if zero_point:
        tensor = tensor - np.float32(zero_point)
    return round_to_dtype(tensor * np.float32(scale * get_max_value(dtype)), dtype)


class ImageModel:
    """Runs a .tflite file that has one output, an image, at the file's own size.

    Args:
        content: The bytes of the file.
        threads: The number of CPU threads, or None for all CPUs.

    Raises:
        ModelError: LiteRT cannot load the file.
    """

    def __init__(self, content: bytes, threads: int | None = None) -> None:
        self._interpreter = load_interpreter(content, threads)
        self._input_details = self._interpreter.get_input_details()
        (self._output_details,) = self._interpreter.get_output_details()

    def __call__(self, *inputs: np.ndarray, dtype: Any = None) -> np.ndarray:
        """Run the model.

        Args:
            inputs: The signature's inputs without their batch axis, each as code values or as real values.
            dtype: uint8 or uint16.

        Returns:
            (H, W, 3) code values of `dtype`. Without `dtype`: uint8 from an INT8 file, and from any other file float32
            in 0..255, not rounded.
        """
        for details, values in zip(self._input_details, inputs, strict=True):
            write_input_tensor(self._get_tensor_view(details), values, _get_quantization(details))
        self._interpreter.invoke()
        output = self._get_tensor_view(self._output_details)
        if dtype is None and output.dtype == np.float32:
            return output * np.float32(255)
        return read_output_tensor(output, _get_quantization(self._output_details), np.uint8 if dtype is None else dtype)

    def _get_tensor_view(self, details: dict[str, Any]) -> np.ndarray:
        """Return the tensor without its batch axis. LiteRT does not run while such a view exists."""
        view: np.ndarray = self._interpreter.tensor(details["index"])()[0]
        return view


def _copy_8_bit_values(source: np.ndarray, target: np.ndarray) -> None:
    """Copy between uint8 and int8 arrays. An image's int8 values are its uint8 values minus 128."""
    mask = 0 if source.dtype == target.dtype else _SIGN_BIT
    np.bitwise_xor(source.view(np.uint8), mask, out=target.view(np.uint8))


def _get_quantization(details: dict[str, Any]) -> QuantizationParams | None:
    if details["dtype"] in (np.uint8, np.int8):
        return QuantizationParams(*details["quantization"])
    return None
