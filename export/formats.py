"""The export formats: TFLite, Core ML and ONNX.

Each format has a writer, which saves a .tflite graph in that format, and a runner, which executes a saved file.
Both are imported on first use, since their libraries are slow to load and coremltools is optional.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..artifacts.model_metadata import ModelMetadata, Precision
from ..core.errors import ModelError, require_extra
from ..core.stderr import suppress_stderr
from ..runtime.tflite.graph import Graph
from ..runtime.tflite.io_ops import remove_memory_optimizations
from .choices import FORMAT_SPECS
from .verification.runners.base import ModelRunner

_PRECISION_ALIASES = {"w8a8": "int8", "qdq": "int8"}


@dataclass(frozen=True)
class ExportFormat(ABC):
    """A file format that a network can be exported to. Its attributes are those of `choices.FormatSpec`."""

    title: str
    suffix: str
    precisions: tuple[Precision, ...]
    default_precisions: tuple[Precision, ...]

    def parse_precision(self, name: str) -> Precision:
        """Return the precision that `name` or its alias denotes, in any case. Raise `ModelError` if unsupported."""
        canonical_name = _PRECISION_ALIASES.get(name.lower(), name.lower())
        for precision in self.precisions:
            if precision == canonical_name:
                return precision
        raise ModelError(f"{self.title} has no precision {name!r}; expected one of {', '.join(self.precisions)}")

    @abstractmethod
    def write_model(self, path: Path, content: bytes, metadata: ModelMetadata) -> None:
        """Write the .tflite file `content`, which `metadata` describes, to `path` in this format."""

    @abstractmethod
    def import_runner(self) -> Callable[[Path], ModelRunner]:
        """Return the class that opens and runs a file. Raise `UnderglassError` if it needs a missing extra."""


class _TfliteFormat(ExportFormat):
    def write_model(self, path: Path, content: bytes, metadata: ModelMetadata) -> None:
        path.write_bytes(content)

    def import_runner(self) -> Callable[[Path], ModelRunner]:
        from .verification.runners.tflite_runner import TfliteRunner

        return TfliteRunner


class _CoremlFormat(ExportFormat):
    def write_model(self, path: Path, content: bytes, metadata: ModelMetadata) -> None:
        with require_extra("coreml", self.title), suppress_stderr():
            from .backends.coreml_writer import write_coreml
        with suppress_stderr():
            write_coreml(path, _read_plain_graph(content), metadata)

    def import_runner(self) -> Callable[[Path], ModelRunner]:
        with require_extra("coreml", self.title), suppress_stderr():
            from .verification.runners.coreml_runner import CoremlRunner
        return CoremlRunner


class _OnnxFormat(ExportFormat):
    def write_model(self, path: Path, content: bytes, metadata: ModelMetadata) -> None:
        with suppress_stderr():
            from .backends.onnx_writer import write_onnx

            write_onnx(path, _read_plain_graph(content), metadata)

    def import_runner(self) -> Callable[[Path], ModelRunner]:
        with suppress_stderr():
            from .verification.runners.onnx_runner import OnnxRunner
        return OnnxRunner


def _read_plain_graph(content: bytes) -> Graph:
    """Return the graph of the .tflite file `content` without the rewrites that are specific to XNNPACK."""
    graph = Graph(content)
    remove_memory_optimizations(graph)
    return graph


TFLITE: ExportFormat = _TfliteFormat(*FORMAT_SPECS["tflite"])
COREML: ExportFormat = _CoremlFormat(*FORMAT_SPECS["coreml"])
ONNX: ExportFormat = _OnnxFormat(*FORMAT_SPECS["onnx"])
EXPORT_FORMATS = TFLITE, COREML, ONNX


def load_runner(path: Path) -> ModelRunner:
    """Open the exported file at `path` with the runner of the format that its suffix names.

    Raises:
        ModelError: The file is missing or damaged, or its suffix is unknown.
    """
    if not path.exists():
        raise ModelError(f"{path}: no such file")
    for export_format in EXPORT_FORMATS:
        if path.suffix.lower() == export_format.suffix:
            return export_format.import_runner()(path)
    suffixes = ", ".join(export_format.suffix for export_format in EXPORT_FORMATS)
    raise ModelError(f"{path} has the suffix {path.suffix!r}; expected one of {suffixes}")
