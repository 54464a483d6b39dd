"""`compat`: checking exported files with the tools that predate LiteRT.

There are two kinds of *route*: converting our ONNX file to TFLite with onnx2tf, and running our own TFLite files in
TensorFlow's interpreter or in tflite-runtime. The tools run in subprocesses, from a separate virtual environment.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from ..artifacts.model_metadata import Precision
from ..artifacts.panel import Panel, PanelLike
from ..artifacts.roles import DEFAULT_EXPORT_NETWORKS, DEFAULT_PANEL
from ..artifacts.signature import BOXES
from ..core.errors import UnderglassError
from ..core.files import StrPath, check_output_path, ensure_list, write_atomically
from ..core.geometry import Size
from ..core.progress import ProgressCallback
from ..export.backends.translator import TO_NHWC
from ..export.conversion.builder import create_metadata
from ..export.conversion.source import ExportSource
from ..export.exporter import format_file_name, write_verified_file
from ..export.formats import ONNX, TFLITE, ExportFormat
from ..export.verification.accelerators import create_runtime_check, find_last_error
from ..export.verification.reference import FloatReference
from ..export.verification.results import TargetRun
from ..export.verification.runners.tflite_runner import TfliteRunner
from ..export.verification.verifier import Verifier

LEGACY_RUNTIMES = ("tf.lite", "tflite-runtime")

_ONNX2TF_SAMPLE_FILE = "calibration_image_sample_data_20x128x128x3_float32.npy"
"""onnx2tf downloads images for its own checks unless it finds this file."""
_ONNX2TF_SAMPLE_SHAPE = (20, 128, 128, 3)
_ONNX2TF_OUTPUT_DIRECTORY = "converted"
_ONNX2TF_FILE_SUFFIXES: dict[Precision, str] = {"fp32": "float32", "fp16": "float16"}
_MATRIX_ATTRIBUTES = (("perm", [0, 2, 1]), ("perm", [0, 1, 3, 2]), ("axis", 2))
"""The ONNX attributes that occur only in operators on matrices, and that onnx2tf must leave as they are."""


@dataclass(frozen=True)
class CompatibilityResult:
    """The result for one network and precision on one route.

    Attributes:
        network: The network's name.
        precision: The file's precision.
        route: "onnx2tf", or one of `LEGACY_RUNTIMES`.
        agreement: PSNR between the file's output and PyTorch's, in dB. None if the file did not run.
        loss: The PSNR that the file loses relative to PyTorch, in dB. None if the file did not run.
        faults: Each numerical check that failed, or why the file did not run.
        operator_faults: The operators that an accelerator might reject.
    """

    network: str
    precision: str
    route: str
    agreement: float | None
    loss: float | None
    faults: list[str]
    operator_faults: list[str]


def check_compatibility(
    environment: StrPath,
    *,
    panel: PanelLike = DEFAULT_PANEL,
    networks: Sequence[str] = (),
    size: tuple[int, int] | None = None,
    output: StrPath | None = None,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> list[CompatibilityResult]:
    """Export networks and verify them on each route.

    Args:
        environment: A virtual environment with onnx2tf, tensorflow and tflite-runtime.
        panel: The panel whose weights are exported.
        networks: The networks' names, by default those that `export` converts.
        size: The frame's width and height, by default the sensor's.
        output: A directory that gets a subdirectory for each network, with onnx2tf's files and its parameter
            replacements. By default nothing is kept.
        overwrite: Replace existing subdirectories of `output`.
        on_progress: Called with the fraction of the networks that is done, and the next one's name.

    Returns:
        A result for each network, precision and route.

    Raises:
        UnderglassError: `environment` lacks onnx2tf, an output exists, or one of our own files fails verification.
    """
    bin_directory = Path(environment).absolute() / "bin"
    panel = Panel.open(panel)
    networks = ensure_list(networks) or DEFAULT_EXPORT_NETWORKS
    if not (bin_directory / "onnx2tf").exists():
        raise UnderglassError(f"{environment} is not a virtual environment with onnx2tf; build one with `make compat`")
    if output:
        for network in networks:
            check_output_path(Path(output, network), overwrite)
    results: list[CompatibilityResult] = []
    for index, network in enumerate(networks):
        if on_progress:
            on_progress(index / len(networks), network)
        reference = FloatReference(ExportSource(panel, network, Size(*size) if size else None))
        with TemporaryDirectory() as directory:
            results += _check_onnx2tf(reference, bin_directory, Path(directory))
            results += _check_legacy_runtimes(reference, bin_directory, Path(directory))
            if output:
                with write_atomically(Path(output, network)) as temporary_path:
                    shutil.copytree(Path(directory, _ONNX2TF_OUTPUT_DIRECTORY), temporary_path)
    return results


def build_parameter_replacements(model: onnx.ModelProto) -> dict[str, Any]:
    """Return the content of onnx2tf's `--param_replacement_file` for `model`.

    onnx2tf transposes every tensor as if it were an image, which is wrong for the matrices of the face network.
    """
    shapes = {value.name: _get_shape(value) for value in model.graph.value_info}
    output_shape = _get_shape(model.graph.output[0])
    operations: list[dict[str, Any]] = []
    for node in model.graph.node:
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            if (attribute.name, value) in _MATRIX_ATTRIBUTES:
                operations.append(
                    {"op_name": node.name, "param_target": "attributes", "param_name": attribute.name, "values": value}
                )
        if node.op_type == "Reshape" and shapes.get(node.input[0]) == [1, 4, BOXES.channels]:
            transpose = {"param_name": node.input[0], "pre_process_transpose_perm": [0, 2, 1]}
            operations.append({"op_name": node.name, "param_target": "inputs", **transpose})
        if node.op_type == "Slice" and shapes.get(node.output[0]) == output_shape:
            # onnx2tf transposes the padded image, but not the bounds of its crop.
            bounds = {"begin": [0] * 4, "end": [output_shape[axis] for axis in TO_NHWC]}
            operations.append({"op_name": node.name, "param_target": "op", **bounds})
    return {"format_version": 1, "operations": operations}


def _get_shape(value: onnx.ValueInfoProto) -> list[int]:
    return [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]


def _export_file(
    reference: FloatReference, export_format: ExportFormat, precision: Precision, directory: Path
) -> tuple[Path, Verifier]:
    metadata = create_metadata(reference.source, precision)
    path = directory / format_file_name(export_format, metadata)
    verifier = write_verified_file(export_format, path, reference, metadata)
    if errors := verifier.result.faults:
        raise UnderglassError(f"{path.name} failed verification: {'; '.join(errors)}")
    return path, verifier


def _check_onnx2tf(reference: FloatReference, bin_directory: Path, directory: Path) -> Iterator[CompatibilityResult]:
    onnx_path, _ = _export_file(reference, ONNX, "fp32", directory)
    log = _run_onnx2tf(onnx_path, bin_directory, has_boxes=BOXES in reference.source.signature.inputs)
    for precision, suffix in _ONNX2TF_FILE_SUFFIXES.items():
        path = directory / _ONNX2TF_OUTPUT_DIRECTORY / f"{onnx_path.stem}_{suffix}.tflite"
        if path.exists():
            verifier = Verifier(TfliteRunner(path), create_metadata(reference.source, precision), reference, path)
            runs = verifier.verify().runs
            yield _summarize_runs(verifier, "onnx2tf", runs, verifier.operator_errors)
        else:
            error = f"onnx2tf failed: {find_last_error(log)}"
            yield CompatibilityResult(reference.source.network_name, precision, "onnx2tf", None, None, [error], [])


def _run_onnx2tf(onnx_path: Path, bin_directory: Path, *, has_boxes: bool) -> str:
    """Convert the file into a subdirectory of its own directory, and return the log."""
    directory = onnx_path.parent
    np.save(directory / _ONNX2TF_SAMPLE_FILE, np.random.default_rng(0).random(_ONNX2TF_SAMPLE_SHAPE, np.float32))
    (directory / _ONNX2TF_OUTPUT_DIRECTORY).mkdir()
    replacements_file = f"{_ONNX2TF_OUTPUT_DIRECTORY}/corrections.json"
    (directory / replacements_file).write_text(json.dumps(build_parameter_replacements(onnx.load(onnx_path)), indent=1))
    # Its strict mode runs the network again for each operator, and our verification is the better check.
    arguments = ["-i", onnx_path.name, "-o", _ONNX2TF_OUTPUT_DIRECTORY, "--non_verbose", "--disable_strict_mode"]
    arguments += ["--param_replacement_file", replacements_file]
    if has_boxes:
        arguments += ["--keep_shape_absolutely_input_names", BOXES.name]
    process = subprocess.run(
        [bin_directory / "onnx2tf", *arguments],
        cwd=directory,
        env={**os.environ, "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return process.stdout.decode(errors="replace")


def _check_legacy_runtimes(
    reference: FloatReference, bin_directory: Path, directory: Path
) -> Iterator[CompatibilityResult]:
    for precision in TFLITE.precisions:
        path, verifier = _export_file(reference, TFLITE, precision, directory)
        for runtime in LEGACY_RUNTIMES:
            check = create_runtime_check(runtime, bin_directory / "python", TfliteRunner(path))
            yield _summarize_runs(verifier, runtime, [verifier.run_check(runtime, check)], [])


def _summarize_runs(
    verifier: Verifier, route: str, runs: Sequence[TargetRun], operator_errors: list[str]
) -> CompatibilityResult:
    metadata = verifier.result.description
    checks = runs[-1].checks
    return CompatibilityResult(
        network=metadata.network,
        precision=metadata.precision,
        route=route,
        agreement=checks[0].agreement if checks else None,
        loss=checks[0].loss if checks else None,
        faults=list(dict.fromkeys(error for run in runs for error in run.faults)),
        operator_faults=operator_errors,
    )
