"""Export networks: build each file, verify it under a temporary path, and move it into place only if it passes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import ParamSpec

from ..artifacts.model_metadata import INTEGER_PRECISIONS, ModelMetadata, Precision
from ..artifacts.panel import Panel, PanelLike
from ..artifacts.roles import DEFAULT_EXPORT_NETWORKS, DEFAULT_PANEL
from ..core.errors import ModelError, PanelError
from ..core.files import StrPath, check_output_path, ensure_list, write_atomically
from ..core.framing import Framing
from ..core.geometry import CropOrigin, Region, SensorRoi, Size, resolve_sensor_roi
from ..core.progress import ProgressCallback
from .conversion.builder import build_tflite_with_route, create_metadata
from .conversion.source import ExportSource
from .formats import COREML, ONNX, TFLITE, ExportFormat
from .reports.verification import check_report_paths, write_reports
from .verification.inputs import load_pair_sets
from .verification.reference import FloatReference
from .verification.results import Verification
from .verification.verifier import Verifier, parse_targets

_Options = ParamSpec("_Options")


@dataclass(frozen=True)
class _ExportJob:
    """One file to write."""

    reference: FloatReference
    metadata: ModelMetadata


class _VerificationFailedError(Exception):
    """Makes `write_atomically` discard the temporary file."""


@dataclass(frozen=True)
class Exporter:
    """Writes files of one `export_format`."""

    export_format: ExportFormat

    def export_files(
        self,
        panels: Sequence[PanelLike] = (DEFAULT_PANEL,),
        *,
        networks: Sequence[str] = (),
        precisions: Sequence[str] = (),
        size: tuple[int, int] | None = None,
        window: CropOrigin | None = None,
        region: Region | None = None,
        output: StrPath = "out",
        pairs: StrPath | None = None,
        white: float | None = None,
        targets: Sequence[str] = (),
        overwrite: bool = False,
        on_progress: ProgressCallback | None = None,
    ) -> list[Verification]:
        """Write and verify one file for each panel, network and precision, with a JSON and an HTML report beside it.

        Args:
            panels: Shipped panel names, panel directories or `Panel` objects.
            networks: The networks to export. By default the image network, and the face and degradation networks if
                the panel has weights for them that support `precisions`.
            precisions: By default int8 and fp16, or fp32 and int8 for ONNX.
            size: The frame's width and height, by default the sensor's. A face network has a fixed size.
            window: The sensor column and row of the top left pixel of an unscaled crop, or "unknown".
            region: The left, top, width and height of the sensor area that the frame shows at any scale, or "center".
            output: The output directory.
            pairs: A directory of pairs to verify on, in place of simulated captures.
            white: The white level of 16-bit and .npy files in `pairs`.
            targets: The accelerators to verify on in addition to the CPU: "gpu", "hexagon".
            overwrite: Whether to replace existing files. An earlier export of the same model is always replaced.
            on_progress: Called before each file, with the completed fraction and the file's name.

        Returns:
            One result per file. A file whose result has `faults` is not written, but its reports are.

        Raises:
            ModelError: A precision, a target or `size` is not supported.
            PanelError: A panel is unknown or lacks the weights or INT8 ranges, or two panels have the same name.
            ImageError: `pairs` cannot be read or cropped to the frame.
            OutputError: An output path exists, and `overwrite` is false.
        """
        export_format = self.export_format
        selected_precisions = [export_format.parse_precision(name) for name in ensure_list(precisions)]
        selected_precisions = selected_precisions or list(export_format.default_precisions)
        requested_networks = ensure_list(networks)
        targets = parse_targets(targets)
        # A missing extra is reported before any work is done, as is every invalid option and output path.
        export_format.import_runner()

        jobs: dict[Path, _ExportJob] = {}
        for panel in map(Panel.open, ensure_list(panels)):
            for network_name in requested_networks or _select_default_networks(panel, selected_precisions):
                sensor_roi = _resolve_export_roi(Size(*(size or panel.sensor)), panel, window, region)
                pair_sets = load_pair_sets(pairs, panel, white)
                source = ExportSource(panel, network_name, sensor_roi.frame, sensor_roi)
                if size and tuple(size) != source.size and requested_networks == [network_name]:
                    raise ModelError(
                        f"--size is {Size(*size)}, but {network_name} takes only aligned faces of {source.size}; "
                        "omit --size"
                    )
                self._add_jobs(jobs, FloatReference(source, pair_sets), selected_precisions, Path(output), overwrite)
        return self._run_jobs(jobs, targets, overwrite, on_progress)

    def _add_jobs(
        self,
        jobs: dict[Path, _ExportJob],
        reference: FloatReference,
        precisions: Sequence[Precision],
        output_directory: Path,
        overwrite: bool,
    ) -> None:
        """Add a job for each of `precisions` to `jobs`, after checking that its paths can be written."""
        for precision in precisions:
            metadata = create_metadata(reference.source, precision)
            path = output_directory / format_file_name(self.export_format, metadata)
            check_report_paths(path, overwrite)
            check_output_path(path, overwrite or self._is_same_export(path, metadata))
            job = jobs.setdefault(path, _ExportJob(reference, metadata))
            if job.metadata != metadata:
                raise PanelError(
                    f"two panels are named {metadata.panel}; export them to different directories with --output"
                )

    def _is_same_export(self, path: Path, metadata: ModelMetadata) -> bool:
        """Return whether `path` is an unmodified export with `metadata`, so that replacing it loses nothing."""
        if not path.exists():
            return False
        try:
            runner = self.export_format.import_runner()(path)
        except ModelError:
            return False
        if runner.metadata is None or not runner.checksum_ok:
            return False
        # The writer sets the checksum, and the tensor layouts in the signature.
        return replace(runner.metadata, signature=metadata.signature, crc32=0) == metadata

    def _run_jobs(
        self,
        jobs: dict[Path, _ExportJob],
        targets: Sequence[str],
        overwrite: bool,
        on_progress: ProgressCallback | None,
    ) -> list[Verification]:
        """Run and remove each of `jobs`, so that a reference's test cases are freed after its last file."""
        paths = list(jobs)
        replaceable_paths = {path for path in paths if overwrite or path.exists()}
        results = []
        for index, path in enumerate(paths):
            if on_progress:
                on_progress(index / len(paths), path.name)
            job = jobs.pop(path)
            verifier = write_verified_file(
                self.export_format, path, job.reference, job.metadata, targets, overwrite=path in replaceable_paths
            )
            write_reports(path, verifier)
            results.append(verifier.result)
        return results


def _wrap_as_function(
    method: Callable[_Options, list[Verification]], name: str
) -> Callable[_Options, list[Verification]]:
    """Return the bound `method` as a function called `name`, with the same parameters and docstring."""

    @wraps(method)
    def call_method(*args: _Options.args, **kwargs: _Options.kwargs) -> list[Verification]:
        return method(*args, **kwargs)

    call_method.__name__ = call_method.__qualname__ = name
    return call_method


export_tflite = _wrap_as_function(Exporter(TFLITE).export_files, "export_tflite")
export_coreml = _wrap_as_function(Exporter(COREML).export_files, "export_coreml")
export_onnx = _wrap_as_function(Exporter(ONNX).export_files, "export_onnx")


def format_file_name(export_format: ExportFormat, metadata: ModelMetadata) -> str:
    """Return the name of the `export_format` file with `metadata`: `PANEL-NETWORK-WxH-PRECISION` and the suffix."""
    return f"{metadata.panel}-{metadata.network}-{Size(*metadata.size)}-{metadata.precision}{export_format.suffix}"


def write_verified_file(
    export_format: ExportFormat,
    path: Path,
    reference: FloatReference,
    metadata: ModelMetadata,
    targets: Sequence[str] = (),
    *,
    overwrite: bool = True,
) -> Verifier:
    """Build and verify one file, and write it to `path` if it passes.

    Args:
        export_format: The file's format.
        path: The output path.
        reference: The network to export, with its test cases.
        metadata: The result of `create_metadata` for `reference.source`.
        targets: The accelerators to verify on in addition to the CPU.
        overwrite: Whether to replace an existing `path`.

    Returns:
        The verifier, whose `result` has `faults` if the file was not written.

    Raises:
        OutputError: `path` exists, and `overwrite` is false.
    """
    content, route = build_tflite_with_route(reference.source, metadata)
    metadata = replace(metadata, graph_route=route)
    with suppress(_VerificationFailedError), write_atomically(path, overwrite=overwrite) as temporary_path:
        export_format.write_model(temporary_path, content, metadata)
        runner = export_format.import_runner()(temporary_path)
        verifier = Verifier(runner, metadata, reference, path)
        if verifier.verify(targets).faults:
            raise _VerificationFailedError
    return verifier


def _resolve_export_roi(frame: Size, panel: Panel, crop_origin: CropOrigin | None, region: Region | None) -> SensorRoi:
    """Return the sensor ROI that `restore` gives `frame`. A file takes pixels only in the sensor's orientation."""
    sensor_roi = resolve_sensor_roi(frame, panel.sensor, crop_origin, region)
    if crop_origin is None and region is None and Framing().is_rotated(frame, panel.sensor):
        raise ModelError(
            f"size {frame} is rotated by 90 degrees against the {panel.sensor} sensor; export "
            f"{frame.height}x{frame.width} and rotate the result, or pass --region center for an unrotated crop"
        )
    panel.check_coverage(sensor_roi)
    return sensor_roi


def _select_default_networks(panel: Panel, precisions: Sequence[Precision]) -> list[str]:
    """Return the first default network, and each other one that `panel` can export at all of `precisions`."""
    required_network, *optional_networks = DEFAULT_EXPORT_NETWORKS
    available_networks = [name for name in optional_networks if name in panel.networks]
    if INTEGER_PRECISIONS.intersection(precisions):
        available_networks = [name for name in available_networks if panel.is_quantized(name)]
    return [required_network, *available_networks]
