"""Draw the benchmark page's chart: PSNR against time per pixel, with the unscored baselines in a strip below.

Time is relative to the results' unit, one run of a fixed INT8 model.
"""

import io
from math import log

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter
from matplotlib.typing import FillStyleType

from ..results import BenchmarkResult, SuiteResults

_PRECISION_MARKERS = {"int8": "o", "fp16": "^", "fp32": "s", "w8a16": "D"}
_GRAY = "0.35"
_LABEL_OFFSET_POINTS = 6

ChartPoint = tuple[BenchmarkResult, float]
"""A file's timing and its PSNR in dB."""


def select_chart_points(results: SuiteResults) -> list[ChartPoint]:
    """Return each scored file of `results`, with its timing at the size that is closest to the unit's."""
    scores = results.quality.scores if results.quality else []
    timed_files = [result for result in results.networks if result.interface == "file" and result.time]
    points = []
    for score in scores:
        timings = [
            result
            for result in timed_files
            if (result.name, result.format, result.precision) == (score.name, score.format, score.precision)
        ]
        if timings and score.psnr is not None:
            closest = min(timings, key=lambda result: abs(log(_compute_area_ratio(results, result))))
            points.append((closest, score.psnr))
    return points


def draw_chart(results: SuiteResults) -> bytes | None:
    """Return the chart of `results` as SVG, or None if no file has both a score and a time."""
    points = select_chart_points(results)
    if not (results.quality and points):
        return None
    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    quality_axes, baseline_axes = figure.subplots(2, sharex=True, height_ratios=(5, 2))
    _draw_scored_files(quality_axes, results, points)
    _draw_baselines(baseline_axes, results)
    test_set = "the given pairs" if results.quality.pictures == "given" else "simulated captures"
    title = f"{results.panel}, on {test_set} ({results.quality.capture_psnr:.1f} dB before restoration)"
    quality_axes.set(xscale="log", ylabel="PSNR, dB")
    quality_axes.set_title(title, fontsize=11)
    baseline_axes.set_xlabel(f"Time per pixel on a host CPU, as a multiple of {results.unit.label}")
    baseline_axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    baseline_axes.xaxis.set_minor_formatter("")
    for axes in (quality_axes, baseline_axes):
        axes.grid(axis="x", color="0.9")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    # Text as text, a fixed salt and no date keep the file small and reproducible.
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "underglass"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _draw_scored_files(axes: Axes, results: SuiteResults, points: list[ChartPoint]) -> None:
    """Plot `points`: the color shows the network, the marker the precision, and its fill the format."""
    networks = dict.fromkeys(result.name for result, _ in points)
    colors = {network: f"C{index}" for index, network in enumerate(networks)}
    marker_handles = {}
    for result, psnr in points:
        marker = _PRECISION_MARKERS[result.precision]
        fill: FillStyleType = "full" if result.format == results.unit.format else "none"
        axes.plot(_compute_time_per_pixel(results, result), psnr, marker, color=colors[result.name], fillstyle=fill)
        label = f"{result.format} {result.precision.upper()}"
        marker_handles[label] = Line2D([], [], color=_GRAY, linestyle="", label=label, marker=marker, fillstyle=fill)
    axes.margins(0.06, 0.15)
    color_handles = [Line2D([], [], color=color, linewidth=5, label=network) for network, color in colors.items()]
    handles = [*color_handles, *marker_handles.values()]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)


def _draw_baselines(axes: Axes, results: SuiteResults) -> None:
    """Draw one labeled row for each baseline that has a time but no score."""
    baselines = [
        result
        for result in results.baselines
        if result.origin in ("untrained", "given") and result.time and result.size
    ]
    baselines.sort(key=lambda result: _compute_time_per_pixel(results, result))
    times = [_compute_time_per_pixel(results, result) for result in baselines]
    axes.plot(times, range(len(baselines)), "|", color=_GRAY, markersize=10, mew=2)
    # In the right half of the logarithmic axis, a label goes to the left of its mark.
    log_midpoint = max(log(max(times, default=1)) / 2, 1)
    for row, (result, time) in enumerate(zip(baselines, times, strict=True)):
        is_on_right = log(time) > log_midpoint
        offset = (-_LABEL_OFFSET_POINTS if is_on_right else _LABEL_OFFSET_POINTS, 0)
        alignment = "right" if is_on_right else "left"
        axes.annotate(result.label, (time, row), offset, textcoords="offset points", ha=alignment, va="center", size=8)
    axes.set(yticks=[], ylim=(-0.8, len(baselines) - 0.2), ylabel="Time only")


def _compute_area_ratio(results: SuiteResults, result: BenchmarkResult) -> float:
    assert result.size and results.unit.size
    return result.size.pixel_count / results.unit.size.pixel_count


def _compute_time_per_pixel(results: SuiteResults, result: BenchmarkResult) -> float:
    assert result.time
    return result.time.units / _compute_area_ratio(results, result)
