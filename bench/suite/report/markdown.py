"""Write the Markdown page and the SVG chart of a benchmark results file beside that file."""

from pathlib import Path

import jinja2

from ....artifacts import roles
from ....core.errors import OutputError
from ....core.files import StrPath, check_output_path, write_bytes
from ..results import SuiteResults
from . import tables
from .chart import draw_chart, select_chart_points

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def render_results(file: StrPath, *, overwrite: bool = False) -> SuiteResults:
    """Write the page (.md) and the chart (.svg) of an existing results file beside it, without timing anything.

    Args:
        file: A .json file that `measure` wrote.
        overwrite: Whether to replace an existing page or chart.

    Returns:
        The results in `file`.

    Raises:
        UnderglassError: `file` is not a results file, or an output exists and `overwrite` is false.
    """
    results_path = Path(file)
    results = SuiteResults.from_file(results_path)
    for path in get_page_paths(results_path):
        check_output_path(path, overwrite)
    write_benchmark_page(results, results_path)
    return results


def get_page_paths(results_path: Path) -> tuple[Path, Path]:
    """Return the paths of the page and the chart. Raises `OutputError` unless `results_path` names a .json file."""
    if results_path.suffix.lower() != ".json" or results_path.is_dir():
        raise OutputError(f"{results_path} cannot be the results file; expected a file name that ends in .json")
    return results_path.with_suffix(".md"), results_path.with_suffix(".svg")


def write_benchmark_page(results: SuiteResults, results_path: Path) -> None:
    """Write the page of `results` beside `results_path`, and the chart if any file has both a score and a time."""
    page_path, chart_path = get_page_paths(results_path)
    all_results = (results.unit, *results.networks, *results.baselines)
    page = _TEMPLATES.get_template("template.md").render(
        results=results,
        tables=tables,
        roles=roles,
        model_names={result.name for result in all_results},
        results_file_name=results_path.name,
        chart_file_name=chart_path.name,
        chart_sizes=list(dict.fromkeys(str(result.size) for result, _ in select_chart_points(results))),
    )
    write_bytes(page_path, page.encode())
    if chart := draw_chart(results):
        write_bytes(chart_path, chart)
