"""The `measure` command, which runs the benchmark suite behind the manual's benchmark page."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Context, Option

from ..artifacts.roles import DEFAULT_PANEL
from ..bench.suite.defaults import BASE_SIZE, PARTS, SIZES
from ..core.geometry import Size
from . import options
from .output import exit_on_errors, print_json, print_table, track_progress

_DEFAULT_OUTPUT = Path("out/benchmarks.json")
_RENDERING_PARAMETERS = {"source", "overwrite", "json"}


def run_measure(
    context: Context,
    output: Annotated[
        Path,
        Option("--output", "-o", help="The JSON results file. A Markdown page and an SVG chart are written beside it."),
    ] = _DEFAULT_OUTPUT,
    panel: options.PanelOption = DEFAULT_PANEL,
    part: Annotated[
        list[str] | None,
        Option(
            help=f"A part of the suite to run: {', '.join(PARTS)}. `quality` scores the exported files, `targets` "
            "compares their speed with a plain U-Net's, `baselines` with the stock converter's and the papers' "
            "networks, and `networks` times each at each size. The others time the command of that name. Repeatable.",
            show_default="all",
        ),
    ] = None,
    network: Annotated[
        list[str] | None, Option(help="A network to measure. Repeatable.", show_default="all of the panel's")
    ] = None,
    size: Annotated[
        list[str] | None,
        Option(
            metavar="WxH",
            help="A frame size at which each network is timed. Repeatable.",
            show_default=", ".join(map(str, SIZES)),
        ),
    ] = None,
    base_size: Annotated[
        str | None,
        Option(
            metavar="WxH",
            help="The frame size at which the networks are compared with the baseline models.",
            show_default=str(BASE_SIZE),
        ),
    ] = None,
    baseline: Annotated[
        list[Path] | None, Option(help="An .onnx or .tflite file from any tool, to time as a baseline. Repeatable.")
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(help="A directory of capture and reference pairs to score on.", show_default="simulated pairs"),
    ] = None,
    threads: Annotated[
        int, Option(min=1, max=options.MAX_THREAD_COUNT, help="The number of threads, and of CPU cores, for each case.")
    ] = 2,
    runs: Annotated[int, Option(min=1, max=100_000, help="The maximum number of timed runs of each case.")] = 10,
    seconds: Annotated[
        float, Option(min=0, max=3600, help="The time budget of each case. A slow case gets fewer runs, to fit in it.")
    ] = 0.8,
    steps: Annotated[
        int,
        Option(min=1, max=1000, help="The number of optimizer steps with which calibration and training are timed."),
    ] = 16,
    source: Annotated[
        Path | None,
        Option("--from", help="Measure nothing, and only regenerate the page and the chart from this results file."),
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Run the project's benchmark suite on this machine's CPU, and write a page of tables and a chart.

    The suite exports, times and scores a panel's networks and baseline models, and times the commands themselves. To
    time only model files that you already have, or to time them on a phone, use `bench`.
    """
    if source:
        _reject_measurement_options(context)
        from ..bench.suite.report.markdown import render_results

        results = render_results(source, overwrite=overwrite)
    else:
        frame_sizes = [Size.parse(text) for text in size or ()]
        base_frame_size = options.parse_size(base_size)
        from ..bench.suite.measure import measure

        with track_progress("Measuring") as on_progress:
            results = measure(
                output,
                panel=panel,
                parts=part or (),
                networks=network or (),
                sizes=frame_sizes,
                base_size=base_frame_size,
                baselines=baseline or (),
                pairs=pairs,
                threads=threads,
                runs=runs,
                seconds=seconds,
                steps=steps,
                overwrite=overwrite,
                on_progress=on_progress,
            )
    if json:
        print_json(results)
    else:
        if results.figures:
            print_table(("Metric", "Measured", "Required", "Aim"), [metric.table_row for metric in results.figures])
        print(f"Times are a host CPU's, not a phone's. The tables are in {(source or output).with_suffix('.md')}")
    if not source:
        exit_on_errors(results.faults)


def _reject_measurement_options(context: Context) -> None:
    """Raise `BadParameter` if an option was passed that has no effect with --from."""
    for name in context.params.keys() - _RENDERING_PARAMETERS:
        origin = context.get_parameter_source(name)
        if origin and origin.name != "DEFAULT":
            flag = "--" + name.replace("_", "-")
            raise BadParameter(f"it measures nothing, so {flag} has no effect; remove it", param_hint="--from")
