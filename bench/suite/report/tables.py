"""Format benchmark results as the Markdown tables of the benchmark page.

Times are printed in milliseconds. Ratios are computed from `Latency.units`, which cancels the machine's drift.
"""

from collections.abc import Iterable, Sequence
from string import ascii_lowercase

from ....artifacts.roles import IMAGE_NETWORK, VIDEO_NETWORK
from ....core.markdown import escape_text, format_markdown_table
from ..results import REFERENCE_NETWORK, BenchmarkResult, ExportScore, Interface, SuiteResults, compute_time_ratio

_ORIGIN_DESCRIPTIONS = {
    "ours": "our export",
    "stock": "stock conversion",
    "untrained": "random weights",
    "given": "external file",
}
_MODEL_COLUMNS = ("Model", "Format", "Precision")


class _Footnotes:
    """The reasons for a table's missing values."""

    def __init__(self) -> None:
        self._letters: dict[str, str] = {}

    def add_reason(self, result: BenchmarkResult | ExportScore) -> str:
        """Record why `result` has no value, and return the marker that stands in its cell."""
        reason = result.skipped
        if isinstance(result, BenchmarkResult) and result.fault:
            reason = f"it failed with “{result.fault}”"
        next_letter = ascii_lowercase[len(self._letters) % len(ascii_lowercase)]
        return f"({self._letters.setdefault(reason, next_letter)})"

    def format_table(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
        """Return the table, followed by the footnotes."""
        table = format_markdown_table(columns, rows, escape=False)
        notes = "\n".join(f"- ({letter}) Not measured: {reason}." for reason, letter in self._letters.items())
        return f"{table}\n\n{notes}" if notes else table


def format_number(value: float) -> str:
    """Return `value` with three significant digits, or two below 1. From 100 on, it is a whole number."""
    if value >= 99.5:
        return f"{value:,.0f}"
    if value >= 9.95:
        return f"{value:.1f}"
    return f"{value:#.3g}" if value >= 1 else f"{value:#.2g}"


def format_speedup_table(results: SuiteResults) -> str:
    """Return the speedups of our INT8 files over the baselines of the same size, or "" if `results` has none."""
    our_results = [
        result
        for network in (IMAGE_NETWORK, VIDEO_NETWORK)
        for has_int8_io in (False, True)
        if (result := results.find_int8_baseline(network, has_int8_io=has_int8_io)) and result.time
    ]
    baselines = [
        result
        for result in results.baselines
        if result.origin in ("untrained", "given") and result.time and result.size == results.unit.size
    ]
    if not (our_results and baselines):
        return ""
    columns = ["Baseline", "Format", "Precision", "MACs per pixel", "Time"]
    for result in our_results:
        io_suffix = ", int8 I/O" if result.has_int8_io else ""
        columns.append(f"`{result.name}` INT8{io_suffix} ({_format_milliseconds(result)})")
    rows = []
    for baseline in baselines:
        name, *format_and_precision = _format_model_cells(baseline)
        if baseline.name == REFERENCE_NETWORK and baseline.origin == "untrained":
            name += " (like for like)"
        ratios = [compute_time_ratio(baseline, result) for result in our_results]
        speedups = [f"{format_number(ratio)}x" if ratio else "" for ratio in ratios]
        rows.append([name, *format_and_precision, _format_macs(baseline), _format_milliseconds(baseline), *speedups])
    return format_markdown_table(columns, rows, escape=False)


def format_quality_table(results: SuiteResults) -> str:
    """Return the PSNR in `results` of each network (rows) in each format and precision (columns)."""
    scores = results.quality.scores if results.quality else []
    footnotes = _Footnotes()
    rows: dict[str, list[str]] = {}
    for score in scores:
        row = rows.setdefault(score.name, [f"`{score.name}`"])
        row.append(footnotes.add_reason(score) if score.psnr is None else f"{score.psnr:.2f}")
    variants = dict.fromkeys(f"{score.format} {score.precision.upper()}" for score in scores)
    return footnotes.format_table(("Model", *variants), rows.values())


def format_baseline_table(results: SuiteResults) -> str:
    """Return the time, memory and arithmetic of each entry of `results.baselines`."""
    footnotes = _Footnotes()
    rows = []
    for result in results.baselines:
        description = result.note or _ORIGIN_DESCRIPTIONS[result.origin]
        if result.has_int8_io:
            description += ", int8 I/O"
        peak_fraction = results.compute_peak_fraction(result)
        rows.append(
            [
                *_format_model_cells(result),
                description,
                str(result.size or ""),
                _format_measurement(result, footnotes),
                format_number(result.time.units) if result.time else "",
                _format_macs(result),
                f"{peak_fraction:.0%}" if peak_fraction else "",
            ]
        )
    columns = (*_MODEL_COLUMNS, "Variant", "Size", "Time, memory", "Relative time", "MACs per pixel", "Of INT8 peak")
    return footnotes.format_table(columns, rows)


def format_network_table(results: SuiteResults, interface: Interface) -> str:
    """Return the time and memory of `results.networks` through `interface`, with one column per image size."""
    selected = [result for result in results.networks if result.interface == interface]
    sizes = sorted({result.size for result in selected if result.size}, key=lambda size: (size.pixel_count, size))
    footnotes = _Footnotes()
    rows: dict[str, list[str]] = {}
    for result in selected:
        assert result.size
        row = rows.setdefault(result.label, _format_model_cells(result) + [""] * len(sizes))
        row[len(_MODEL_COLUMNS) + sizes.index(result.size)] = _format_measurement(result, footnotes)
    return footnotes.format_table((*_MODEL_COLUMNS, *map(str, sizes)), rows.values())


def format_job_table(results: SuiteResults) -> str:
    """Return the time and memory of each entry of `results.jobs`."""
    footnotes = _Footnotes()
    rows = [
        [f"`{job.name}`", job.note, job.precision.upper(), str(job.size or ""), _format_measurement(job, footnotes)]
        for job in results.jobs
    ]
    return footnotes.format_table(("Job", "Input", "Precision", "Size", "Time, memory"), rows)


def _format_model_cells(result: BenchmarkResult) -> list[str]:
    name = escape_text(result.name) if result.origin == "given" else f"`{result.name}`"
    return [name, result.format, result.precision.upper() or "as given"]


def _format_milliseconds(result: BenchmarkResult) -> str:
    assert result.time
    return f"{format_number(result.time.median_ms)} ms"


def _format_measurement(result: BenchmarkResult, footnotes: _Footnotes) -> str:
    if result.time is None:
        return footnotes.add_reason(result)
    text = f"{_format_milliseconds(result)}, {result.time.peak_mb} MB"
    if "faces" in result.facts:
        text += f", faces: {result.facts['faces']:.0f}"
    return text


def _format_macs(result: BenchmarkResult) -> str:
    if not (result.multiply_adds and result.size):
        return ""
    return f"{result.multiply_adds / result.size.pixel_count / 1000:,.1f}k"
