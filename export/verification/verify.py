"""The public `verify` function, which checks a file that was exported earlier against the weights it was made from."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...artifacts.model_metadata import ModelMetadata
from ...artifacts.panel import Panel, PanelLike, list_shipped_panels
from ...core.errors import ModelError, PanelError
from ...core.files import StrPath
from ..conversion.source import ExportSource
from ..formats import load_runner
from ..reports.verification import check_report_paths, write_reports
from .inputs import load_pair_sets
from .reference import FloatReference
from .results import Verification
from .verifier import Verifier, parse_targets


def verify(
    file: StrPath,
    *,
    targets: Sequence[str] = (),
    panel: PanelLike | None = None,
    pairs: StrPath | None = None,
    white: float | None = None,
    like: StrPath | None = None,
    report: StrPath | None = None,
    overwrite: bool = False,
) -> Verification:
    """Run an exported file, and compare its output with that of the float network in PyTorch.

    Args:
        file: A .tflite or .onnx file, or an .mlpackage directory.
        targets: The accelerators to verify on in addition to the CPU: "gpu", "hexagon".
        panel: The panel that holds the file's weights. By default the first that does, among the file's directory,
            the panel of that name in the working directory, and the shipped panels.
        pairs: A directory of pairs to verify on, in place of simulated captures.
        white: The white level of 16-bit and .npy files in `pairs`.
        like: For a file from another converter, which has no metadata: the export that it was converted from.
        report: The output directory for a JSON and an HTML report. By default none is written.
        overwrite: Whether to replace other files with the reports. Earlier reports are always replaced.

    Returns:
        The result. The file has passed if its `faults` and `unchecked` are empty.

    Raises:
        ModelError: A target is unknown, or the file is missing, damaged or without metadata.
        PanelError: No panel holds the file's weights.
        ImageError: `pairs` cannot be read or cropped to the file's frame.
        OutputError: A report's path exists, and `overwrite` is false.
    """
    path = Path(file)
    targets = parse_targets(targets)
    runner = load_runner(path)
    if like is None:
        metadata = runner.metadata
    else:
        metadata = load_runner(Path(like)).metadata
        # Any checksum that the other converter has copied describes the original's constants.
        runner.checksum_ok = True
    if metadata is None:
        raise ModelError(
            f"{like or path} was not exported by Underglass; pass the export that it was converted from as --like"
        )
    metadata.check_format(path)
    report_stem = None if report is None else Path(report) / path.name
    if report_stem:
        check_report_paths(report_stem, overwrite)

    source_panel = _find_source_panel(metadata, path) if panel is None else _open_source_panel(panel, metadata, path)
    sensor_roi = metadata.get_sensor_roi(source_panel.sensor)
    pair_sets = load_pair_sets(pairs, source_panel, white)
    source = ExportSource(source_panel, metadata.network, sensor_roi.frame, sensor_roi)
    verifier = Verifier(runner, metadata, FloatReference(source, pair_sets), path)
    result = verifier.verify(targets)
    if report_stem:
        write_reports(report_stem, verifier)
    return result


def _open_source_panel(candidate: PanelLike, metadata: ModelMetadata, path: Path) -> Panel:
    """Open `candidate`. Raise `PanelError` unless it has the panel model and the weights that `metadata` records."""
    panel = Panel.open(candidate)
    if panel.sha256 != metadata.panel_sha256:
        raise PanelError(
            f"{path} was exported for the panel {metadata.panel}, and --panel {panel.name} has another panel model"
        )
    if panel.read_weights_header(metadata.network).sha256 != metadata.weights_sha256:
        raise PanelError(f"{path} was exported from other {metadata.network} weights than --panel {panel.name} has")
    return panel


def _find_source_panel(metadata: ModelMetadata, path: Path) -> Panel:
    """Return the first panel with the weights of the file at `path`. Hashes identify it, so any match will do."""
    # The stored name is reduced to its last component, so that a file cannot point outside the working directory.
    local_directory = Path(Path(metadata.panel).name)
    candidates: list[PanelLike] = [path.parent, local_directory, *list_shipped_panels()]
    for candidate in candidates:
        with suppress(PanelError):
            return _open_source_panel(candidate, metadata, path)
    raise PanelError(
        f"{path} was exported from weights of the panel {metadata.panel} that were not found; "
        "pass its directory as --panel"
    )
