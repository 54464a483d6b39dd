"""`export table`: export every network in every format and precision, and tabulate the verification results.

*Loss* is the PSNR that a file loses relative to float PyTorch, and *agreement* the PSNR between their two outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..artifacts.panel import Panel, PanelLike
from ..artifacts.roles import DEFAULT_PANEL
from ..core.files import ensure_list
from ..core.geometry import Size
from ..core.progress import ProgressCallback
from ..export.conversion.builder import create_metadata
from ..export.conversion.source import ExportSource
from ..export.exporter import format_file_name, write_verified_file
from ..export.formats import EXPORT_FORMATS, ONNX, TFLITE
from ..export.verification.reference import FloatReference
from ..export.verification.results import TargetRun, Verification

EXPORT_TABLE_COLUMNS = ("Network", "Format", "Precision", "MB", "Loss dB", "Agreement dB", "GPU delegate", "Hexagon")

_ACCELERATORS = {
    (TFLITE, "int8"): ("gpu", "hexagon"),
    (TFLITE, "fp16"): ("gpu",),
    (TFLITE, "w8a16"): ("hexagon",),
    (ONNX, "int8"): ("hexagon",),
}
"""The accelerators that each format and precision is intended for."""


@dataclass(frozen=True)
class ExportTableRow:
    """One exported file: the title of its `format`, and the `result` of its verification."""

    format: str
    result: Verification

    @property
    def cells(self) -> tuple[str, ...]:
        """The text for each of `EXPORT_TABLE_COLUMNS`."""
        result = self.result
        precision = result.description.precision.upper()
        # An accelerator's failure is marked in its own column.
        if result.faults and not _has_accelerator_failure(result.runs):
            precision += " (failed)"
        return (
            result.description.network,
            self.format,
            precision,
            f"{result.bytes / 1e6:.1f}",
            f"{result.checks[0].loss:z.2f}" if result.checks else "",
            f"{result.checks[0].agreement:.1f}" if result.checks else "",
            _format_accelerator_cell([run for run in result.runs if run.target == "gpu"]),
            _format_accelerator_cell([run for run in result.runs if run.target == "hexagon"]),
        )


def build_export_table(
    panel: PanelLike = DEFAULT_PANEL,
    *,
    networks: Sequence[str] = (),
    size: tuple[int, int] | None = None,
    on_progress: ProgressCallback | None = None,
) -> list[ExportTableRow]:
    """Export and verify networks in each format and precision, without keeping any file.

    Args:
        panel: The panel whose weights are exported.
        networks: The networks' names, by default all of the panel's.
        size: The frame's width and height, by default the sensor's.
        on_progress: Called with the fraction of the files that is done, and the next one's name.

    Returns:
        A row for each network, format and precision.
    """
    panel = Panel.open(panel)
    networks = ensure_list(networks) or panel.networks
    variants = [(export_format, name) for export_format in EXPORT_FORMATS for name in export_format.precisions]
    rows: list[ExportTableRow] = []
    for network in networks:
        reference = FloatReference(ExportSource(panel, network, Size(*size) if size else None))
        for export_format, precision in variants:
            metadata = create_metadata(reference.source, precision)
            file_name = format_file_name(export_format, metadata)
            if on_progress:
                on_progress(len(rows) / (len(networks) * len(variants)), file_name)
            targets = _ACCELERATORS.get((export_format, precision), ())
            with TemporaryDirectory() as directory:
                verifier = write_verified_file(export_format, Path(directory, file_name), reference, metadata, targets)
                rows.append(ExportTableRow(export_format.title, replace(verifier.result, path=Path(file_name))))
    return rows


def _format_accelerator_cell(runs: Sequence[TargetRun]) -> str:
    """Return the lowest percentage of operators that the accelerator took, and the loss of each run that executed."""
    if not runs:
        return ""
    if any(run.status == "not checked" for run in runs):
        return "not checked"
    percentage = min(100 * (run.offloaded or 0) // (run.operators or 1) for run in runs)
    losses = [f"{check.loss:z.2f} dB" for run in runs for check in run.checks]
    text = ", ".join([f"{percentage}%", *losses])
    return f"{text} (failed)" if _has_accelerator_failure(runs) else text


def _has_accelerator_failure(runs: Sequence[TargetRun]) -> bool:
    return any(run.status == "failed" and run.target != "cpu" for run in runs)
