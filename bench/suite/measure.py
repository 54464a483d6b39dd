"""Run the benchmark suite: validate the options, run the selected parts in order, and write the results.

All times are also stored relative to the *unit*, one run of the panel's INT8 image network at the base size.
"""

import platform
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from msgspec.structs import replace

from ...artifacts.panel import Panel, PanelLike
from ...artifacts.roles import DEFAULT_PANEL, IMAGE_NETWORK, PHYSICS_METHOD
from ...core.errors import PanelError, UnderglassError
from ...core.files import StrPath, check_output_path, ensure_list
from ...core.geometry import Size
from ...core.progress import ProgressCallback
from ...data.pairs import MIN_SENSOR_SIDE, Pair
from ...export.conversion.source import MAX_EXPORT_PIXELS
from ...export.formats import TFLITE
from ...export.verification.inputs import load_verification_pairs
from ...runtime.tflite.interpreter import get_cpu_count
from ..latency.host import resolve_model_paths
from ..latency.timer import ResourceLimits, Timer
from .cases import commands
from .cases.baselines import time_external_baselines, time_interleaved_baselines
from .cases.networks import NetworkBenchmark
from .defaults import BASE_SIZE, PARTS, SIZES
from .fixtures import BenchmarkFixtures, ModelVariant
from .quality import measure_quality
from .report.markdown import get_page_paths, write_benchmark_page
from .results import Machine, SuiteResults
from .runner import BenchmarkRunner
from .targets import compute_target_metrics

_REPORTED_LIBRARIES = ("ai-edge-litert", "litert-torch", "onnxruntime", "torch")


@dataclass(frozen=True)
class _Options:
    """The arguments of `measure`, with their defaults resolved."""

    parts: set[str]
    networks: list[str]
    sizes: list[Size]
    base_size: Size
    baseline_paths: list[Path]
    pairs: list[Pair] | None
    max_runs: int
    max_seconds: float
    steps: int


class _Stage(NamedTuple):
    title: str
    run: Callable[[], None]
    progress_weight: int


def measure(
    output: StrPath = "out/benchmarks.json",
    *,
    panel: PanelLike = DEFAULT_PANEL,
    parts: Sequence[str] = (),
    networks: Sequence[str] = (),
    sizes: Sequence[tuple[int, int]] = (),
    base_size: tuple[int, int] | None = None,
    baselines: Sequence[StrPath] = (),
    pairs: StrPath | None = None,
    threads: int = 2,
    runs: int = 10,
    seconds: float = 0.8,
    steps: int = 16,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> SuiteResults:
    """Time the product and its baselines on the host CPU, and write the results with a Markdown page and a chart.

    Args:
        output: The .json results file. The page (.md) and the chart (.svg) are written beside it.
        panel: A shipped panel's name, a panel directory or a `Panel`.
        parts: What to measure; by default, everything. "quality" is the PSNR of the exported files, "targets" the
            comparison with a plain U-Net, "baselines" that with the stock converter and the papers' configurations,
            and "networks" each network at each size. "calibrate", "synthesize", "train" and "export" time those jobs.
        networks: The networks to measure. By default, all that the panel has.
        sizes: The (width, height) sizes for "networks". By default 640x480, 1920x1080 and 4032x3024.
        base_size: The size for the unit of time, the targets and the baselines. By default 2048x1024.
        baselines: Further .onnx or .tflite files to time.
        pairs: A directory of pairs for "quality". By default, simulated captures.
        threads: The number of threads, and of cores, for each case.
        runs: The maximum number of timed runs of each case.
        seconds: A slow case gets only as many runs as fit in this time, and at least one.
        steps: The number of calibration steps and of training steps.
        overwrite: Whether to replace existing output files.
        on_progress: Called with the completed fraction and a status line.

    Returns:
        The results. A case that fails is listed in their `faults`, and does not raise.

    Raises:
        UnderglassError: An argument is invalid, an output exists, or the panel has no quantized restoration network.
    """
    output_path = Path(output)
    panel = Panel.open(panel)
    for path in (output_path, *get_page_paths(output_path)):
        check_output_path(path, overwrite)
    options = _Options(
        parts=set(ensure_list(parts) or PARTS),
        networks=list(dict.fromkeys(ensure_list(networks))) or panel.networks,
        sizes=sorted({Size(*size) for size in sizes or SIZES}, key=lambda size: (size.pixel_count, size)),
        base_size=Size(*(base_size or BASE_SIZE)),
        baseline_paths=resolve_model_paths(baselines) if baselines else [],
        pairs=None if pairs is None else load_verification_pairs(pairs, panel),
        max_runs=runs,
        max_seconds=seconds,
        steps=steps,
    )
    _validate_options(options, panel, threads)
    # Fail before the run if the directory cannot be created.
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as temporary_directory:
        results = _run_suite(BenchmarkFixtures(panel, Path(temporary_directory), threads), options, on_progress)
    results.write_file(output_path)
    write_benchmark_page(results, output_path)
    return results


def _validate_options(options: _Options, panel: Panel, threads: int) -> None:
    if unknown_parts := sorted(options.parts - set(PARTS)):
        raise UnderglassError(f"unknown --part {unknown_parts[0]!r}; expected one of {', '.join(PARTS)}")
    for network in options.networks:
        panel.check_network(network)
    for size in (*options.sizes, options.base_size):
        if min(size) < MIN_SENSOR_SIDE or size.pixel_count > MAX_EXPORT_PIXELS:
            raise UnderglassError(
                f"size {size} is out of range; expected at least {MIN_SENSOR_SIDE} pixels per side "
                f"and at most {MAX_EXPORT_PIXELS // 10**6} megapixels"
            )
    if threads > get_cpu_count():
        raise UnderglassError(f"--threads is {threads}; expected at most {get_cpu_count()}, the number of CPU cores")


def _run_suite(fixtures: BenchmarkFixtures, options: _Options, on_progress: ProgressCallback | None) -> SuiteResults:
    completed_fraction = 0.0

    def report_status(status: str) -> None:
        if on_progress:
            on_progress(completed_fraction, status)

    unit = fixtures.create_variant_case(ModelVariant(_select_unit_network(fixtures), TFLITE, "int8", options.base_size))
    assert unit.task
    results = SuiteResults(panel=fixtures.panel.name, machine=_describe_machine(fixtures.threads), unit=unit.result)
    with Timer(unit.result.label, unit.task, ResourceLimits(fixtures.threads)) as unit_timer:
        runner = BenchmarkRunner(unit_timer, fixtures.threads, options.max_runs, options.max_seconds, report_status)
        stages = list(_plan_stages(fixtures, runner, options, results))
        total_weight = sum(stage.progress_weight for stage in stages)
        for stage in stages:
            report_status(stage.title)
            stage.run()
            completed_fraction += stage.progress_weight / total_weight
        results.unit = replace(unit.result, time=runner.compute_unit_latency())
    if options.parts & {"targets", "train"}:
        results.figures = compute_target_metrics(results)
    return results


def _plan_stages(
    fixtures: BenchmarkFixtures, runner: BenchmarkRunner, options: _Options, results: SuiteResults
) -> Iterator[_Stage]:
    """Yield the stages that `options` selects. Running one adds its measurements to `results`."""
    base_size = options.base_size
    compared_networks = options.networks if "baselines" in options.parts else []
    network_benchmark = NetworkBenchmark(fixtures, runner)
    jobs = {
        "calibrate": partial(commands.time_calibration, fixtures, runner, base_size, options.steps),
        "synthesize": partial(commands.time_synthesis, fixtures, runner, base_size),
        "train": partial(commands.time_training_step, fixtures, runner, options.steps),
        "export": partial(commands.time_exports, fixtures, runner, results.unit.name, options.sizes[0]),
    }

    def run_quality() -> None:
        results.quality = measure_quality(fixtures, options.networks, options.pairs, base_size)

    def run_interleaved_baselines() -> None:
        results.peak, results.baselines = time_interleaved_baselines(
            fixtures, runner, base_size, compared_networks, include_targets="targets" in options.parts
        )

    def run_external_baselines() -> None:
        results.baselines += time_external_baselines(
            fixtures, runner, base_size, compared_networks, options.baseline_paths
        )

    def run_network(network: str, size: Size) -> None:
        results.networks += network_benchmark.time_network(network, size)

    def run_job(name: str) -> None:
        results.jobs += jobs[name]()

    # Quality comes first, since it is the only stage that can reject the user's pairs.
    if "quality" in options.parts:
        yield _Stage("quality", run_quality, progress_weight=2)
    if options.parts & {"targets", "baselines"}:
        yield _Stage("peak throughput and stock conversions", run_interleaved_baselines, progress_weight=5)
    if compared_networks or options.baseline_paths:
        yield _Stage("baselines", run_external_baselines, progress_weight=5)
    if "networks" in options.parts:
        for size, network in product(options.sizes, (*options.networks, PHYSICS_METHOD)):
            yield _Stage(f"{network} {size}", partial(run_network, network, size), progress_weight=1)
    for name in jobs:
        if name in options.parts:
            yield _Stage(name, partial(run_job, name), progress_weight=2)


def _select_unit_network(fixtures: BenchmarkFixtures) -> str:
    for network in (IMAGE_NETWORK, *fixtures.panel.networks):
        if fixtures.get_skip_reason(network, "int8") is None and fixtures.is_frame_restorer(network):
            return network
    raise PanelError(
        f"panel {fixtures.panel.name!r} has no quantized restoration network to serve as the unit of time; "
        "run `underglass quantize` first"
    )


def _describe_machine(threads: int) -> Machine:
    system = f"{platform.system()} {platform.machine()}"
    return Machine(_describe_processor(), system, threads, {name: version(name) for name in _REPORTED_LIBRARIES})


def _describe_processor() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.is_file() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", cpuinfo, re.MULTILINE))
    if fields.keys() != {"model name", "cpu family", "model"}:
        return platform.processor() or platform.machine()
    # A virtual machine's processor name often omits the generation.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
