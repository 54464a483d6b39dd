"""The model files and images that the benchmark suite needs, built in a temporary directory on first use."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec.structs import replace

from ...artifacts.model_metadata import INTEGER_PRECISIONS, Precision
from ...artifacts.panel import Panel
from ...artifacts.signature import Signature
from ...core.files import write_bytes
from ...core.geometry import Size, resolve_sensor_roi
from ...data.pairs import Pair
from ...export.conversion.builder import build_tflite, create_metadata
from ...export.conversion.source import ExportSource
from ...export.exporter import format_file_name
from ...export.formats import ONNX, TFLITE, ExportFormat
from ...imaging.image_io import ImageData, write_image
from ...model.weights import load_weights
from ...synthesis.sample_images import simulate_sample_pairs
from ..latency.mac_count import count_multiply_adds
from ..latency.timer import Task
from ..latency.workloads import load_command
from .results import BenchmarkResult
from .runner import BenchmarkCase

BENCHMARKED_FORMATS = (TFLITE, ONNX)
"""Core ML is absent, since it runs only on Apple's runtime."""

ImageRole = Literal["capture", "reference"]
"""An image through the display panel, or the same scene without it."""


@dataclass(frozen=True)
class ModelVariant:
    """One export of a `network`: its `export_format`, `precision` and input `size`."""

    network: str
    export_format: ExportFormat
    precision: Precision
    size: Size

    def create_result(self) -> BenchmarkResult:
        """Return the description of this variant's file, without measurements."""
        return BenchmarkResult(self.network, self.export_format.title, self.precision, self.size)


class BenchmarkFixtures:
    """Builds the inputs of benchmark cases, each once.

    Attributes:
        panel: The panel whose networks are measured.
        directory: The temporary directory for all files.
        threads: The thread count of every case.
    """

    def __init__(self, panel: Panel, directory: Path, threads: int) -> None:
        self.panel = panel
        self.directory = directory
        self.threads = threads
        self._load_source = cache(lambda network, size: ExportSource(panel, network, size))

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        """The signature of each of the panel's networks, by name."""
        return {name: load_weights(self.panel.get_weights_path(name))[0].signature for name in self.panel.networks}

    @cached_property
    def sample_pairs(self) -> list[Pair]:
        """The built-in scenes and their simulated captures, at the sensor's size."""
        return simulate_sample_pairs(self.panel, resolve_sensor_roi(self.panel.sensor, self.panel.sensor))

    def is_frame_restorer(self, network: str) -> bool:
        """Return whether `network` restores whole frames, as opposed to refining faces or degrading images."""
        return self.signatures[network].purpose in ("image_restoration", "raw_restoration")

    def get_skip_reason(self, network: str, precision: Precision) -> str | None:
        """Return why `network` cannot be exported at `precision`, or None if it can."""
        if network not in self.panel.networks:
            return f"the panel has no weights for the network {network!r}"
        if precision in INTEGER_PRECISIONS and not self.panel.is_quantized(network):
            return f"{precision.upper()} needs quantized weights of the network {network!r}"
        return None

    def export_model(self, variant: ModelVariant) -> Path:
        """Write the file of `variant` as `underglass export` would, but without verification. Return its path."""
        source = self._load_source(variant.network, variant.size)
        metadata = create_metadata(source, variant.precision)
        tflite_path = self.directory / format_file_name(TFLITE, metadata)
        if not tflite_path.exists():
            tflite_path.write_bytes(build_tflite(source, metadata))
        path = self.directory / format_file_name(variant.export_format, metadata)
        if not path.exists():
            variant.export_format.write_model(path, tflite_path.read_bytes(), metadata)
        return path

    def create_variant_case(self, variant: ModelVariant) -> BenchmarkCase:
        """Return the case that times the file of `variant`, or a skipped case if it cannot be exported."""
        if reason := self.get_skip_reason(variant.network, variant.precision):
            return BenchmarkCase.from_skip_reason(variant.create_result(), reason)
        return self.create_file_case(variant.create_result(), self.export_model(variant))

    def create_file_case(self, result: BenchmarkResult, path: Path) -> BenchmarkCase:
        """Return the case that times the model at `path`. It is described by `result`, plus its multiply-adds."""
        result = replace(result, multiply_adds=count_multiply_adds(path))
        return BenchmarkCase(result, Task.from_file(path, self.threads))

    def create_command_task(self, command: str, *arguments: object) -> Task:
        """Return the task `underglass COMMAND ARGUMENTS`, with the panel and an output directory appended."""
        options = ("--panel", self.panel.directory, "--output", self.directory / command, "--overwrite")
        return Task(load_command, (command, *arguments, *options))

    def create_restore_task(self, *arguments: object) -> Task:
        """Return the task `underglass restore ARGUMENTS`, on the suite's thread count."""
        return self.create_command_task("restore", *arguments, "--threads", self.threads)

    def write_sample_image(self, role: ImageRole, size: Size) -> Path:
        """Write the first sample pair's image of this `role` as a JPEG, tiled or cropped to `size`. Return its path.

        The scene has a face near its top left corner.
        """
        path = self.directory / f"{role}-{size}.jpg"
        if not path.exists():
            pixels = getattr(self.sample_pairs[0], role)
            height, width = pixels.shape[:2]
            # The detector looks for faces whose size is proportional to the frame's.
            zoom = max(1, size.height // height)
            rows = np.arange(size.height) // zoom % height
            columns = np.arange(size.width) // zoom % width
            write_image(path, ImageData(pixels[rows][:, columns]))
        return path

    def write_sample_directory(self, role: ImageRole, size: Size, image_count: int) -> Path:
        """Write `image_count` copies of the sample image of this `role` and `size`. Return their directory."""
        directory = self.directory / f"{role}-{size}-{image_count}"
        content = self.write_sample_image(role, size).read_bytes()
        for index in range(image_count):
            write_bytes(directory / f"{index}.jpg", content)
        return directory
