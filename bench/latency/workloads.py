"""Workloads that a worker process can time: a .tflite file, an .onnx file, or an `underglass` command.

Each loader imports its own runtime, so that a worker holds only the one that it needs.
"""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ...core.errors import ModelError, UnderglassError
from ...core.geometry import Size


@dataclass
class Workload:
    """Something that is loaded and ready to be timed.

    Attributes:
        run: Performs one run.
        metadata: JSON values that the worker sends back after each run.
        child_process: The process whose memory is measured, if the work is not done in the worker itself.
    """

    run: Callable[[], object]
    metadata: dict[str, Any] = field(default_factory=dict)
    child_process: psutil.Process | None = None


def load_tflite(path: str, threads: int) -> Workload:
    """Return a workload that runs the file `path` in LiteRT on `threads` threads, with its input `size` as metadata."""
    from ...runtime.tflite.interpreter import load_interpreter

    interpreter = load_interpreter(Path(path).read_bytes(), threads)
    inputs = interpreter.get_input_details()
    for tensor in inputs:
        interpreter.set_tensor(tensor["index"], _create_random_input(tensor["shape"], tensor["dtype"]))
    return Workload(interpreter.invoke, {"size": _infer_image_size([tensor["shape"] for tensor in inputs])})


def load_onnx(path: str, threads: int, size: Sequence[int] | None) -> Workload:
    """Return a workload that runs the file `path` in ONNX Runtime, with its input `size` as metadata.

    Args:
        path: The .onnx file.
        threads: The thread count.
        size: The (width, height) for an input with dynamic dimensions.

    Raises:
        ModelError: An input has dynamic dimensions that `size` does not fix.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Threads that spin between runs would slow down the other interleaved tasks.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {}
    for tensor in session.get_inputs():
        type_name = tensor.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.float32 if type_name == "float" else np.dtype(type_name)
        inputs[tensor.name] = _create_random_input(_resolve_dynamic_shape(tensor.shape, size), dtype)
    image_size = _infer_image_size([array.shape for array in inputs.values()])
    return Workload(lambda: session.run(None, inputs), {"size": image_size})


def load_command(*arguments: object) -> Workload:
    """Return a workload that runs `underglass` with `arguments` in a new process, from Python's start to its exit."""
    command = [sys.executable, "-P", "-m", __name__.partition(".")[0], *map(str, arguments)]

    def run_command() -> None:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
        workload.child_process = process
        error_lines = process.communicate()[1].decode(errors="replace").splitlines()
        if process.returncode and error_lines:
            raise UnderglassError(error_lines[-1].removeprefix("error: "))
        if process.returncode:
            raise UnderglassError(f"the command exited with status {process.returncode}")

    workload = Workload(run_command)
    return workload


def _create_random_input(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Return random values, since zeros can run faster than images. Wide integers may be indices, and are zero."""
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    if np.issubdtype(dtype, np.floating):
        return np.divide(values, 255, dtype=dtype)
    return values.view(dtype) if np.dtype(dtype).itemsize == 1 else np.zeros(shape, dtype)


def _infer_image_size(shapes: Sequence[Sequence[int]]) -> Size | None:
    """Return the size of the largest rank-4 shape, which may be NHWC or NCHW."""
    image_shapes = [[int(length) for length in shape] for shape in shapes if len(shape) == 4]
    if not image_shapes:
        return None
    shape = max(image_shapes, key=prod)
    is_channels_last = shape[3] == 3 or shape[3] < shape[1]
    height, width = shape[1:3] if is_channels_last else shape[2:]
    return Size(width, height)


def _resolve_dynamic_shape(shape: Sequence[int | str | None], size: Sequence[int] | None) -> list[int]:
    """Replace a dynamic batch dimension with 1, and a dynamic height and width with `size`."""
    dynamic_axes = [axis for axis, length in enumerate(shape) if axis > 0 and not isinstance(length, int)]
    lengths = {}
    if dynamic_axes:
        if size is None or len(dynamic_axes) != 2:
            raise ModelError(
                f"its input has the dynamic shape {list(shape)}; "
                "expected a static shape, or a dynamic height and width with --size WxH"
            )
        lengths = dict(zip(dynamic_axes, size[::-1], strict=True))
    return [length if isinstance(length, int) else lengths.get(axis, 1) for axis, length in enumerate(shape)]
