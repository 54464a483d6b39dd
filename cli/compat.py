"""The `compat` command, which tests exports with onnx2tf and with older TensorFlow Lite runtimes."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..artifacts.roles import DEFAULT_EXPORT_NETWORKS, DEFAULT_PANEL
from . import options
from .output import exit_on_errors, print_json, print_table, track_progress

if TYPE_CHECKING:
    from ..workflows.legacy_runtimes import CompatibilityResult


def run_compat(
    environment: Annotated[
        Path,
        Argument(
            help="A separate Python virtual environment with onnx2tf, tensorflow and tflite-runtime. `make compat` "
            "builds one."
        ),
    ],
    panel: options.PanelOption = DEFAULT_PANEL,
    network: Annotated[
        list[str] | None,
        Option(help="A network to test. Repeatable.", show_default=", ".join(DEFAULT_EXPORT_NETWORKS)),
    ] = None,
    size: options.FrameSize = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Keep the files that onnx2tf writes in this directory.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Test the compatibility of exported models with onnx2tf and with older TensorFlow Lite runtimes.

    This converts the ONNX exports to TFLite with onnx2tf, and runs the TFLite exports in `tf.lite` and tflite-runtime.
    Each result is compared with PyTorch, as in `verify`.
    """
    frame_size = options.parse_size(size)
    from ..workflows.legacy_runtimes import check_compatibility

    with track_progress("Testing") as on_progress:
        results = check_compatibility(
            environment,
            panel=panel,
            networks=network or (),
            size=frame_size,
            output=output,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    if json:
        print_json(results)
    else:
        _print_results(results)
    exit_on_errors([_format_errors(result, result.faults) for result in results if result.faults])


def _print_results(results: Sequence["CompatibilityResult"]) -> None:
    rows = []
    for result in results:
        status = "FAILED" if result.faults else "passed"
        rows.append((result.network, result.precision, result.route, result.agreement, result.loss, status))
    print_table(("Network", "Precision", "Route", "Agreement dB", "Loss dB", "Numerical check"), rows)
    for result in results:
        if result.operator_faults:
            print(_format_errors(result, result.operator_faults))


def _format_errors(result: "CompatibilityResult", errors: Sequence[str]) -> str:
    return f"{result.network} in {result.precision}, {result.route}: {'; '.join(errors)}"
