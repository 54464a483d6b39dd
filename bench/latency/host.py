"""Measure the latency and memory of .tflite and .onnx files on the host CPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...artifacts.panel import Panel
from ...artifacts.roles import DEFAULT_PANEL, IMAGE_NETWORK, VIDEO_NETWORK
from ...core.errors import ModelError
from ...core.files import StrPath, ensure_list
from ...core.geometry import Size
from .timer import Task, Timer, run_interleaved

_WARMUP_RUN_COUNT = 2


@dataclass(frozen=True)
class HostTiming:
    """The measurements of one model file.

    Attributes:
        file: The model file.
        size: The size of its largest image input as "WxH", or None if it has no such input.
        median_ms: The median latency, in milliseconds.
        p95_ms: The 95th percentile of the latency, in milliseconds.
        ms_per_megapixel: `median_ms` per million input pixels, or None without a `size`.
        peak_mb: The peak resident memory that loading and running the file added to its process, in MB.
        speed: The first file's median latency divided by this file's.
    """

    file: Path
    size: str | None
    median_ms: float
    p95_ms: float
    ms_per_megapixel: float | None
    peak_mb: float
    speed: float


def resolve_model_paths(files: Sequence[StrPath]) -> list[Path]:
    """Return `files` as paths or, if it is empty, the default panel's INT8 files for images and video.

    Raises:
        ModelError: A file is missing, or its suffix is neither .tflite nor .onnx.
    """
    paths = [Path(file) for file in ensure_list(files)]
    if not paths:
        panel = Panel.open(DEFAULT_PANEL)
        paths = [panel.get_int8_path(network) for network in (IMAGE_NETWORK, VIDEO_NETWORK)]
    for path in paths:
        if not path.is_file():
            raise ModelError(f"{path}: no such file")
        if path.suffix.lower() not in (".tflite", ".onnx"):
            raise ModelError(f"{path} has the suffix {path.suffix!r}; expected a .tflite or .onnx file")
    return paths


def benchmark(
    files: Sequence[StrPath] = (), *, threads: int = 2, runs: int = 20, size: tuple[int, int] | None = None
) -> list[HostTiming]:
    """Time model files on the host CPU. Their runs are interleaved, so that all see the same load and clock speed.

    Args:
        files: .tflite or .onnx files. By default, the INT8 files of `toled`'s `photo` and `preview` networks.
        threads: The thread count for inference.
        runs: The number of timed runs of each file, after two warm-up runs.
        size: The input (width, height) for ONNX files with a dynamic size.

    Returns:
        The measurements of each file, in the order of `files`.

    Raises:
        UnderglassError: A file is missing, has another format, or does not run.
    """
    paths = resolve_model_paths(files)
    input_size = Size(*size) if size else None
    with ExitStack() as stack:
        timers = [stack.enter_context(Timer(path, Task.from_file(path, threads, input_size))) for path in paths]
        run_interleaved(dict.fromkeys(timers, _WARMUP_RUN_COUNT))
        seconds = run_interleaved(dict.fromkeys(timers, runs))

    first_median_ms = 1000 * float(np.percentile(seconds[timers[0]], 50))
    timings = []
    for path, timer in zip(paths, timers, strict=True):
        median_ms, p95_ms = (1000 * np.percentile(seconds[timer], (50, 95))).tolist()
        image_size = Size(*timer.metadata["size"]) if timer.metadata["size"] else None
        timings.append(
            HostTiming(
                file=path,
                size=str(image_size) if image_size else None,
                median_ms=median_ms,
                p95_ms=p95_ms,
                ms_per_megapixel=median_ms / image_size.pixel_count * 1e6 if image_size else None,
                peak_mb=timer.peak_mb,
                speed=first_median_ms / median_ms,
            )
        )
    return timings
