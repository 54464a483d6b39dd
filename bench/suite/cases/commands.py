"""Time the long-running jobs, once each: `calibrate`, `synthesize`, `export` and a training step.

Each function builds its inputs with `fixtures`, times them with `runner`, and returns one result per job.
"""

from importlib.util import find_spec

from msgspec.structs import replace

from ....artifacts.roles import IMAGE_NETWORK
from ....core.geometry import Size
from ....imaging.image_io import ImageData, resize_pixels, write_image
from ...latency.timer import Task
from ...latency.workloads import load_command
from ..fixtures import BenchmarkFixtures
from ..results import BenchmarkResult, Latency, round_significant
from ..runner import BenchmarkCase, BenchmarkRunner
from ..workloads.training_step import load_training

_SYNTHESIZED_IMAGE_COUNT = 4


def time_calibration(
    fixtures: BenchmarkFixtures, runner: BenchmarkRunner, size: Size, steps: int
) -> list[BenchmarkResult]:
    """Time `underglass calibrate` for `steps` steps on the sample pairs, resized to `size`."""
    pairs_directory = fixtures.directory / "pairs"
    for pair in fixtures.sample_pairs:
        for subdirectory, pixels in (("LQ", pair.capture), ("HQ", pair.reference)):
            write_image(pairs_directory / subdirectory / f"{pair.name}.png", ImageData(resize_pixels(pixels, size)))
    options = ("--steps", steps, "--encoding", fixtures.panel.encoding, "--output", fixtures.directory / "calibrated")
    task = Task(load_command, ("calibrate", pairs_directory, *options))
    note = f"{len(fixtures.sample_pairs)} pairs, `--steps {steps}`, with `--encoding`"
    result = BenchmarkResult("calibrate", precision="fp32", size=size, interface="command", note=note)
    return runner.time_cases([BenchmarkCase(result, task, is_long_job=True)])


def time_synthesis(fixtures: BenchmarkFixtures, runner: BenchmarkRunner, size: Size) -> list[BenchmarkResult]:
    """Time `underglass synthesize` with the panel model on a few images of `size`."""
    input_directory = fixtures.write_sample_directory("reference", size, _SYNTHESIZED_IMAGE_COUNT)
    task = fixtures.create_command_task("synthesize", input_directory)
    note = f"{_SYNTHESIZED_IMAGE_COUNT} images, with the panel model"
    result = BenchmarkResult("synthesize", precision="fp32", size=size, interface="command", note=note)
    return runner.time_cases([BenchmarkCase(result, task, is_long_job=True)])


def time_exports(
    fixtures: BenchmarkFixtures, runner: BenchmarkRunner, network: str, size: Size
) -> list[BenchmarkResult]:
    """Time `underglass export` of `network` at `size` in INT8, with its verification, for each format."""
    options = ("--network", network, "--precision", "int8", "--size", str(size))
    note = f"`{network}`, verified"
    cases = []
    for format_name in ("tflite", "coreml", "onnx"):
        result = BenchmarkResult(f"export {format_name}", precision="int8", size=size, interface="command", note=note)
        if format_name == "coreml" and not find_spec("coremltools"):
            cases.append(BenchmarkCase.from_skip_reason(result, "coremltools is not installed"))
        else:
            task = fixtures.create_command_task("export", format_name, *options)
            cases.append(BenchmarkCase(result, task, is_long_job=True))
    return runner.time_cases(cases)


def time_training_step(fixtures: BenchmarkFixtures, runner: BenchmarkRunner, steps: int) -> list[BenchmarkResult]:
    """Time one step of the image network's recipe at the sensor's size, averaged over `steps` steps."""
    panel = fixtures.panel
    clean_directory = fixtures.write_sample_directory("reference", panel.sensor, 1)
    task = Task(load_training, (panel.directory, IMAGE_NETWORK, clean_directory, steps, fixtures.directory / "run"))
    note = f"one step of the `{IMAGE_NETWORK}` recipe"
    result = BenchmarkResult("train", size=panel.sensor, interface="api", note=note)
    (result,) = runner.time_cases([BenchmarkCase(result, task, is_long_job=True)])
    if result.time is None:
        return [result]
    # The runner timed the whole loop. Replace that with the time of one step, which the workload reports.
    metadata = dict(result.facts)
    step_ms = metadata.pop("step_ms")
    precision = "fp32" if metadata.pop("bits") == 32 else "bf16"
    step_units = round_significant(result.time.units * step_ms / result.time.median_ms)
    latency = Latency(step_ms, steps, step_units, result.time.peak_mb)
    return [replace(result, precision=precision, time=latency, facts=metadata)]
