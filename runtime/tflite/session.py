"""Running an exported .tflite file on frames of any size, sensor position and bit depth."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...artifacts.model_metadata import ModelMetadata
from ...artifacts.panel import Panel
from ...core.errors import ModelError, PanelError
from ...core.files import StrPath
from ...core.geometry import SensorRoi
from ...imaging.bayer import mosaic_image
from ..scale_adapter import run_at_trained_scale
from .dequantize import dequantize_model
from .graph import Graph, read_model
from .interpreter import ImageModel
from .io_ops import strip_uint8_conversions
from .reshape import reshape_graph
from .tiling import TiledModel

MAX_UNTILED_PIXELS = 13_000_000
"""A larger frame is run in tiles. Without them, float inference takes about 110 bytes per pixel."""


class _ModelKey(NamedTuple):
    """The properties of a frame that determine the model that runs it."""

    sensor_roi: SensorRoi | None
    is_high_bit_depth: bool


class InferenceSession:
    """An exported file that is reshaped to each frame. It caches the last frame's interpreter. Use one per thread.

    Args:
        panel: The panel that the file was exported for.
        content: The bytes of the .tflite file.
        metadata: The file's metadata.
        threads: The number of CPU threads, or None for all CPUs.

    Attributes:
        metadata: The file's metadata.
    """

    def __init__(self, panel: Panel, content: bytes, metadata: ModelMetadata, threads: int | None) -> None:
        self.metadata = metadata
        self._panel = panel
        self._content = content
        self._threads = threads
        self._model_key: _ModelKey | None = None
        self._model: ImageModel | TiledModel | None = None

    @classmethod
    def from_network(cls, panel: Panel, network: str, threads: int | None) -> "InferenceSession":
        """Return a session with `threads` CPU threads for the INT8 file of `network` in the directory of `panel`.

        Raises:
            PanelError: The weights or the INT8 file are missing, or the file was exported from other weights.
            ModelError: `network` is a degradation network, or the file is damaged.
        """
        weights_header = panel.read_weights_header(network)
        if not weights_header.restores:
            raise _create_degradation_network_error(network)
        path = panel.get_int8_path(network)
        command = "pack" if weights_header.is_quantized else "quantize"
        remedy = f"run `underglass {command}` for it"
        if not path.exists():
            raise PanelError(f"panel {panel.name} has no INT8 file of {network}; {remedy}")
        content, metadata = read_model(path)
        if metadata.weights_sha256 != weights_header.sha256:
            raise PanelError(f"{path} was exported from other weights than the panel's {network}; {remedy}")
        return cls(panel, content, metadata, threads)

    @classmethod
    def from_file(cls, panel: Panel, path: StrPath, threads: int | None) -> "InferenceSession":
        """Return a session with `threads` CPU threads for the .tflite file at `path`, which was exported for `panel`.

        Raises:
            ModelError: The file is missing or damaged, is for another panel model, or holds a degradation network.
        """
        content, metadata = read_model(Path(path))
        if not panel.accepts_files_of(metadata.panel_sha256):
            raise ModelError(
                f"{path} was exported for the panel {metadata.panel}, whose panel model differs from that of "
                f"{panel.name}; pass that panel as --panel, or export the file again"
            )
        if not metadata.signature.restores:
            raise _create_degradation_network_error(metadata.network)
        return cls(panel, content, metadata, threads)

    def is_exported_for(self, sensor_roi: SensorRoi) -> bool:
        """Return whether the file runs frames with `sensor_roi` without being reshaped."""
        return sensor_roi == self.metadata.get_sensor_roi(self._panel.sensor)

    def restore_pixels(self, pixels: np.ndarray, sensor_roi: SensorRoi) -> np.ndarray:
        """Restore an RGB frame, at a scale that the network was trained for. A raw network gets its Bayer mosaic.

        Args:
            pixels: (H, W, 3) uint8 or uint16, in the panel's encoding and the sensor's orientation.
            sensor_roi: The part of the sensor that `pixels` shows.

        Returns:
            An array with the shape and dtype of `pixels`.
        """
        scale_range = self.metadata.signature.scale_range
        is_exported_size = self.is_exported_for(sensor_roi)
        return run_at_trained_scale(self._run_on_rgb, pixels, sensor_roi, scale_range, is_exported_size)

    def __call__(self, sensor_roi: SensorRoi | None, *inputs: np.ndarray) -> np.ndarray:
        """Run the network on its inputs as they are.

        Args:
            sensor_roi: The ROI to reshape the file to, or None for the size that it was exported at.
            inputs: The signature's inputs, without their batch axis.

        Returns:
            (H, W, 3) uint8. If the first input is uint16, the network runs in float and the result is uint16.
        """
        key = _ModelKey(sensor_roi, is_high_bit_depth=inputs[0].dtype == np.uint16)
        if self._model is None or self._model_key != key:
            self._model = None  # Frees the previous model's tensors before the next one allocates its own.
            self._model = self._load_model(key)
            self._model_key = key
        return self._model(*inputs, dtype=np.uint16 if key.is_high_bit_depth else np.uint8)

    def _run_on_rgb(self, pixels: np.ndarray, sensor_roi: SensorRoi) -> np.ndarray:
        if self.metadata.signature.purpose == "raw_restoration":
            pixels = mosaic_image(pixels)
        return self(sensor_roi, pixels)

    def _load_model(self, key: _ModelKey) -> ImageModel | TiledModel:
        needs_dequantizing = key.is_high_bit_depth and self.metadata.has_integer_activations
        graph = Graph(self._float_content if needs_dequantizing else self._content)
        if key.sensor_roi is not None:
            # Reshaping also replaces the rounded conditioning maps of a dequantized file with exact ones.
            if needs_dequantizing or not self.is_exported_for(key.sensor_roi):
                reshape_graph(graph, self._panel.flat_field, key.sensor_roi)
            if key.sensor_roi.frame.pixel_count > MAX_UNTILED_PIXELS and len(self.metadata.signature.inputs) == 1:
                return TiledModel(graph, self._threads)
        strip_uint8_conversions(graph)
        return ImageModel(graph.to_bytes(), self._threads)

    @cached_property
    def _float_content(self) -> bytes:
        return dequantize_model(self._content)


def _create_degradation_network_error(network: str) -> ModelError:
    return ModelError(
        f"{network} is a degradation network, expected a restoration network; "
        f"`underglass synthesize --with {network}` runs it"
    )
