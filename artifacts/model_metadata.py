"""The metadata that an exported TFLite, ONNX or Core ML file carries as JSON. The field names are its keys."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec

from ..core.errors import ModelError, check_format_version
from ..core.geometry import SensorRoi, Size, has_same_aspect_ratio
from ..imaging.color.transfer import Encoding
from .licences import resolve_licences
from .migrations import migrate_model_metadata
from .signature import Signature

METADATA_FORMAT_VERSION = 1
METADATA_KEY = "underglass"
"""The name of the metadata entry in the file."""

Precision = Literal["int8", "fp16", "fp32", "w8a16", "w8"]
"""`w8a16` has 8-bit weights and 16-bit integer activations, and `w8` has 8-bit weights and FP16 activations."""
INTEGER_PRECISIONS = frozenset({"int8", "w8a16"})
"""The precisions whose activations need calibrated ranges."""
GraphRoute = Literal["converted", "reused"]
"""Whether a file's operators come from the converter or from a packed INT8 file with the same graph fingerprint."""


@dataclass(frozen=True)
class ModelMetadata:
    """What an exported file was made from, and how to run it.

    Attributes:
        panel: The panel's name.
        panel_sha256: The hash of the panel model.
        network: The network's name.
        weights_sha256: The hash of the weights.
        precision: The types of the weights and activations.
        encoding: The transfer function of the input and output pixel values.
        licences: The licence terms of the weights.
        signature: The inputs and outputs.
        size: The frame's width and height.
        placement: `sensor_roi` as a sentence.
        format: The version of this metadata.
        crc32: The checksum of all constant tensors.
        wide: The layers that an INT8 file keeps in int16.
        sensor_roi: The region of the sensor that the frame covers. None in files of earlier releases.
        graph_fingerprint: SHA-256 of the network's operators and the conversion code. Export never reuses the graph
            of a file that lacks it.
        graph_route: How the graph was obtained. Both routes give the same model, so comparisons ignore it.
    """

    panel: str
    panel_sha256: str
    network: str
    weights_sha256: str
    precision: Precision
    encoding: Encoding
    licences: tuple[str, ...]
    signature: Signature
    size: tuple[int, int]
    placement: str = ""
    format: int = METADATA_FORMAT_VERSION
    crc32: int = 0
    wide: tuple[str, ...] = ()
    sensor_roi: SensorRoi | None = None
    graph_fingerprint: str | None = None
    graph_route: GraphRoute | None = field(default=None, compare=False)

    def get_sensor_roi(self, sensor: Size) -> SensorRoi:
        """Return the region of `sensor` for which the file holds the flat-field correction."""
        if self.sensor_roi is not None:
            return self.sensor_roi
        size = Size(*self.size)
        return SensorRoi(sensor, size, "whole" if has_same_aspect_ratio(size, sensor) else "unknown")

    @property
    def has_integer_activations(self) -> bool:
        """Whether `precision` is int8 or w8a16."""
        return self.precision in INTEGER_PRECISIONS

    @classmethod
    def from_json(cls, text: bytes | str) -> "ModelMetadata":
        """Decode the JSON `text` of this or an earlier release. Raises `ModelError` if it is invalid."""
        try:
            metadata = msgspec.convert(migrate_model_metadata(msgspec.json.decode(text)), cls)
        except msgspec.MsgspecError as error:
            raise ModelError(f"the file's metadata is damaged ({error}); export it again") from error
        return replace(metadata, licences=tuple(resolve_licences(metadata.licences)))

    def to_json(self) -> bytes:
        """Return the metadata as UTF-8 JSON."""
        return msgspec.json.encode(self)

    def check_format(self, path: Path) -> None:
        """Raise `ModelError`, naming the file at `path`, if a later release wrote the metadata."""
        check_format_version(path, self.format, METADATA_FORMAT_VERSION, ModelError)
