"""Write a .tflite model with golden data: a known input, and the output that the host computes for it.

The Android app (`core/inference/GoldenData.kt`) accepts an accelerator only if it reproduces that output.
The directory holds:

    model.tflite    the model
    input0, ...     raw values, which the app repeats to fill each input tensor
    output0, ...    raw values: every `stride`-th element of each output tensor
    probe.json      the model's `sha256` and number of `operators`; the `type`, `stride` and PSNR `peak` of each of
                    the `outputs`; and `least_db`, the minimum PSNR against them
"""

import hashlib
import json
from collections.abc import Sequence
from math import ceil, gcd
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from skimage import data

from ...artifacts.quantization_params import quantize_array
from ...artifacts.signature import COARSE_OUTPUT, TensorSpec
from ...core.errors import ModelError
from ...core.geometry import Size
from ...export.verification.thresholds import THRESHOLDS
from ...imaging.face_alignment import FACE_CROP_SIZE, Face
from ...imaging.metrics import compute_psnr
from ...runtime.tflite.graph import Graph
from ...runtime.tflite.interpreter import load_interpreter

BAND_HEIGHT = 128
"""An input image is a band of this many rows, repeated vertically. Only the band is stored."""

_MAX_STORED_OUTPUT_COUNT = 100_000
_RANDOM_PATTERN_LENGTH = 99_991
"""A prime, so that the repeated pattern does not align with rows or channels."""
_COARSE_OUTPUT_NOISE_STD = 8
_MARGIN_OVER_INPUT_DB = 3
_SUPPORTED_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "bool", "float32")


def create_sample_band(width: int) -> np.ndarray:
    """Return a (BAND_HEIGHT, `width`, 3) uint8 crop of a public-domain photograph."""
    return np.asarray(ImageOps.fit(Image.fromarray(data.astronaut()), (width, BAND_HEIGHT), centering=(0.5, 0.2)))


def write_golden_data(output_directory: Path, content: bytes, input_bands: Sequence[np.ndarray] = ()) -> None:
    """Run a model on the host, and write it with its input and output.

    Args:
        output_directory: The directory to create.
        content: Any .tflite file, with or without Underglass metadata.
        input_bands: (BAND_HEIGHT, W, 3) uint8 images for the first inputs. The other image inputs get a sample
            photograph, and all remaining inputs get noise.

    Raises:
        ModelError: An input or output has a type that the app does not support, or an output is not finite.
    """
    interpreter = load_interpreter(content, None)
    graph = Graph(content)
    metadata = graph.get_metadata()
    input_tensors = interpreter.get_input_details()
    output_tensors = interpreter.get_output_details()
    _check_dtypes([*input_tensors, *output_tensors])
    output_directory.mkdir(parents=True)
    (output_directory / "model.tflite").write_bytes(content)

    baseline_input = None
    for index, tensor in enumerate(input_tensors):
        spec = metadata.signature.inputs[index] if metadata else None
        band = input_bands[index] if index < len(input_bands) else None
        pattern = _create_input_pattern(tensor, spec, band)
        (output_directory / f"input{index}").write_bytes(pattern.tobytes())
        interpreter.set_tensor(tensor["index"], np.resize(pattern, tensor["shape"]))
        if metadata and spec and spec.name == metadata.signature.baseline:
            baseline_input = interpreter.get_tensor(tensor["index"])
    interpreter.invoke()

    outputs = []
    min_psnr = THRESHOLDS["int8"].min_agreement_db
    for index, tensor in enumerate(output_tensors):
        values = interpreter.get_tensor(tensor["index"])
        if not np.isfinite(values).all():
            raise ModelError(f"its output {tensor['name']} contains NaN or infinity for the test input")
        stride = _choose_stride(values.size)
        peak = _get_peak_value(values, is_image=metadata is not None)
        (output_directory / f"output{index}").write_bytes(values.ravel()[::stride].tobytes())
        outputs.append({"type": values.dtype.name, "stride": stride, "peak": peak})
        # If a network changes its input little, an accelerator that only copies the input must still fail.
        if baseline_input is not None and baseline_input.shape == values.shape:
            input_psnr = compute_psnr(baseline_input * (255 / peak), values * (255 / peak))
            min_psnr = max(min_psnr, input_psnr + _MARGIN_OVER_INPUT_DB)
    manifest = {
        "sha256": hashlib.sha256(content).hexdigest(),
        "operators": len(graph.operators),
        "outputs": outputs,
        "least_db": round(min_psnr, 1),
    }
    (output_directory / "probe.json").write_text(json.dumps(manifest))


def _check_dtypes(tensors: list[dict[str, Any]]) -> None:
    for tensor in tensors:
        dtype_name = np.dtype(tensor["dtype"]).name
        if dtype_name not in _SUPPORTED_DTYPES:
            raise ModelError(
                f"its tensor {tensor['name']} has type {dtype_name}; the app supports {', '.join(_SUPPORTED_DTYPES)}"
            )


def _create_input_pattern(tensor: dict[str, Any], spec: TensorSpec | None, band: np.ndarray | None) -> np.ndarray:
    """Return the values that are repeated to fill the input `tensor`."""
    shape = tensor["shape"]
    dtype = np.dtype(tensor["dtype"])
    generator = np.random.default_rng(0)
    if spec and spec.kind == "boxes":
        return Face.from_aligned_image(Size(FACE_CROP_SIZE, FACE_CROP_SIZE)).get_component_boxes()
    if spec and spec.kind == "noise":
        noise = generator.standard_normal(_RANDOM_PATTERN_LENGTH, np.float32).clip(*spec.range)
        return quantize_array(noise, spec.quantization_params) if dtype == np.uint8 else noise
    if band is None and len(shape) == 4 and shape[3] <= 4:
        # A fourth channel is the second green of a Bayer cell.
        channels = [0, 1, 2, 1][: shape[3]]
        band = create_sample_band(int(shape[2]))[..., channels]
    code_values = generator.integers(0, 256, _RANDOM_PATTERN_LENGTH, np.uint8) if band is None else band
    if spec == COARSE_OUTPUT:
        # A face network barely changes a clean first-stage output. With noise to remove, its errors become visible.
        noisy_values = code_values + generator.normal(0, _COARSE_OUTPUT_NOISE_STD, code_values.shape)
        code_values = np.rint(noisy_values).clip(0, 255).astype(np.uint8)
    if dtype == np.float32:
        return code_values / np.float32(255)
    if dtype == np.int8:
        return (code_values ^ 128).view(dtype)
    # Wider integers are often indices, of which only 0 is certain to be valid.
    return code_values if dtype == np.uint8 else np.zeros(1, dtype)


def _choose_stride(element_count: int) -> int:
    """Return a stride that is coprime with `element_count`, so that the samples cover every channel and column."""
    stride = max(1, ceil(element_count / _MAX_STORED_OUTPUT_COUNT))
    while element_count and gcd(stride, element_count) != 1:
        stride += 1
    return stride


def _get_peak_value(values: np.ndarray, *, is_image: bool) -> float:
    """Return the peak signal value for the PSNR of the output `values`."""
    if values.dtype in (np.uint8, np.int8):
        return 255.0
    if is_image:
        return 1.0
    return float(np.abs(values, dtype=np.float64).max(initial=0)) or 1.0
