"""Tables and error lines for the verification of exported files.

A verification has one run for each target processor and tool. Its columns are:

- Baseline, PyTorch, File: the PSNR against the ground truth of the input, the float network and the exported file.
- Loss: PyTorch's PSNR minus the file's.
- Agreement: the PSNR of the file's output against PyTorch's.
- Residual: the power of PyTorch's change to the input, relative to that of the file's error.
- Stress: the lowest agreement, and the highest loss, on the stress images (solid colors and fine patterns).
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .output import print_table

if TYPE_CHECKING:
    from ..export.verification.numerics import OutputMetrics
    from ..export.verification.results import TargetRun, Verification

_METRIC_COLUMNS = "Images", "Baseline dB", "PyTorch dB", "File dB", "Loss dB", "Agreement dB", "Residual dB"
_GRAPH_ROUTE_LABELS = {"converted": "converted from PyTorch", "reused": "reused from a packed INT8 file"}


def print_verifications(results: Sequence["Verification"]) -> None:
    """Print a summary of `results`, with a row for each file, target and image set."""
    rows = [row for result in results for row in _build_summary_rows(result)]
    print_table(("File", "MB", "Target", *_METRIC_COLUMNS, "Stress dB", "Stress loss dB", "Status"), rows)
    cpu_tools = dict.fromkeys(run.tool for result in results for run in result.runs if run.target == "cpu")
    print(f"On the CPU: {'; '.join(cpu_tools)}.")
    _print_graph_routes(results)


def print_runs(result: "Verification") -> None:
    """Print all metrics of each run of one file's `result`."""
    for run in result.runs:
        _print_run(run)
    if result.peak:
        layer_name, max_activation = result.peak
        print(f"The largest activation is {max_activation:.3g}, at {layer_name}.")
    _print_graph_routes([result])
    if result.report:
        print(f"The report is {result.report}")
    if result.faults:
        status = "FAILED"
    elif result.unchecked:
        status = "not fully checked"
    else:
        status = "passed"
    print(f"{result.path}: {status}")


def format_export_errors(results: Sequence["Verification"]) -> list[str]:
    """Return the error lines for `results` of an export, which writes no file that fails verification."""
    return format_verification_errors(results, "was not written")


def format_verification_errors(results: Sequence["Verification"], outcome: str = "fails") -> list[str]:
    """Return a line "PATH `outcome`: ERRORS" for each failed file in `results`, and one for each unchecked target."""
    errors = [f"{result.path} {outcome}: {'; '.join(result.faults)}" for result in results if result.faults]
    unchecked_lines = dict.fromkeys(line for result in results for line in result.unchecked)
    return [*errors, *unchecked_lines]


def _build_summary_rows(result: "Verification") -> list[tuple[object, ...]]:
    # An FP16 file has two CPU runs. The last one uses FP16 arithmetic.
    cpu_run = [run for run in result.runs if run.target == "cpu"][-1]
    accelerator_runs = [run for run in result.runs if run.target != "cpu"]
    rows: list[tuple[object, ...]] = []
    for run in (cpu_run, *accelerator_runs):
        stress_agreement = min((metrics.agreement for metrics in run.stress), default=None)
        stress_losses = [metrics.capped_loss for metrics in run.stress if metrics.capped_loss is not None]
        has_failed = bool(result.faults) if run is cpu_run else run.status == "failed"
        file_cells = (result.path, result.bytes / 1e6, _format_target(run))
        summary_cells = (stress_agreement, max(stress_losses, default=None), "FAILED" if has_failed else run.status)
        metric_rows = [_get_metric_cells(metrics) for metrics in run.checks] or [(None,) * len(_METRIC_COLUMNS)]
        rows += [(*file_cells, *metric_cells, *summary_cells) for metric_cells in metric_rows]
    return rows


def _print_run(run: "TargetRun") -> None:
    details = run.tool
    if run.status != "not checked":
        details += f", {'executed' if run.executed else 'only compiled'} {run.file}"
    if run.operators:
        details += f"; {run.offloaded} of {run.operators} operators delegated"
    print(f"{run.target}: {run.status} ({details})")
    for fallback in run.fallbacks:
        print(f"  falls back to the CPU: {fallback}")
    if not run.checks:
        return
    rows = []
    for metrics in (*run.checks, *run.stress):
        color_shift = " ".join(f"{shift:+.2f}" for shift in metrics.colour_shift)
        rows.append((*_get_metric_cells(metrics), metrics.largest_error, color_shift))
    print_table((*_METRIC_COLUMNS, "Largest error", "Mean error R G B"), rows)
    print()


def _get_metric_cells(metrics: "OutputMetrics") -> tuple[object, ...]:
    """Return the values of `_METRIC_COLUMNS`."""
    return (
        metrics.pictures,
        metrics.capture,
        metrics.pytorch,
        metrics.file,
        metrics.loss,
        metrics.agreement,
        metrics.residual,
    )


def _print_graph_routes(results: Sequence["Verification"]) -> None:
    for route, label in _GRAPH_ROUTE_LABELS.items():
        matches = [result.description for result in results if result.description.graph_route == route]
        network_names = dict.fromkeys(f"{metadata.panel}'s {metadata.network}" for metadata in matches)
        if network_names:
            print(f"Graph {label}: {', '.join(network_names)}.")


def _format_target(run: "TargetRun") -> str:
    text = run.target
    if run.operators:
        text += f" {run.offloaded}/{run.operators}"
    if not run.executed:
        text += ", compiled"
    return text
