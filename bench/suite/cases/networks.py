"""Time a panel's networks: each exported file in its runtime, and the Python API and the command line around them.

A restoration network is timed through `Restorer` and `underglass restore` in INT8, which is what they run by default.
A degradation network, like the panel model, is timed through `Simulator` and `underglass synthesize`, in PyTorch.
"""

from msgspec.structs import replace

from ....artifacts.roles import PHYSICS_METHOD
from ....core.geometry import Size
from ....export.formats import TFLITE
from ...latency.timer import Task
from ..fixtures import BENCHMARKED_FORMATS, BenchmarkFixtures, ModelVariant
from ..results import BenchmarkResult
from ..runner import BenchmarkCase, BenchmarkRunner
from ..workloads.api_calls import load_restorer, load_simulator

_MAX_RUN_SECONDS = 8.0


class NetworkBenchmark:
    """Times networks at increasing sizes, and skips a file whose extrapolated run time is too long."""

    def __init__(self, fixtures: BenchmarkFixtures, runner: BenchmarkRunner) -> None:
        """`fixtures` builds the files, and `runner` times them."""
        self._fixtures = fixtures
        self._runner = runner
        self._latest_results: dict[str, BenchmarkResult] = {}
        """Each file's result at the latest size, by its label."""

    def time_network(self, network: str, size: Size) -> list[BenchmarkResult]:
        """Return the results of `network` (or "physics") for images of `size`. Call it with increasing sizes."""
        if network == PHYSICS_METHOD:
            return self._runner.time_cases(self._create_simulation_cases(network, size))
        signature = self._fixtures.signatures[network]
        model_size = Size(*(signature.size or size))
        variants = [
            ModelVariant(network, export_format, precision, model_size)
            for export_format in BENCHMARKED_FORMATS
            for precision in export_format.precisions
        ]
        if signature.size:
            # The files of a fixed-size network are the same for every image size.
            variants = [variant for variant in variants if self._get_latest_result(variant) is None]
        file_results = self._runner.time_cases(map(self._create_file_case, variants))
        self._latest_results |= {result.label: result for result in file_results}
        if signature.restores:
            cases = self._create_restoration_cases(ModelVariant(network, TFLITE, "int8", model_size), size)
        else:
            cases = self._create_simulation_cases(network, size)
        return file_results + self._runner.time_cases(cases)

    def _get_latest_result(self, variant: ModelVariant) -> BenchmarkResult | None:
        return self._latest_results.get(variant.create_result().label)

    def _create_file_case(self, variant: ModelVariant) -> BenchmarkCase:
        if reason := self._get_size_skip_reason(variant):
            return BenchmarkCase.from_skip_reason(variant.create_result(), reason)
        return self._fixtures.create_variant_case(variant)

    def _get_size_skip_reason(self, variant: ModelVariant) -> str | None:
        """Return why the result at the previous size rules out timing `variant`, if it does."""
        previous = self._get_latest_result(variant)
        if previous is None or previous.size is None:
            return None
        if previous.time is None:
            return previous.skipped or "it failed at a smaller size"
        estimated_seconds = previous.time.median_ms / 1000 * variant.size.pixel_count / previous.size.pixel_count
        if estimated_seconds > _MAX_RUN_SECONDS:
            return f"extrapolated from the next smaller size, one run would exceed {_MAX_RUN_SECONDS:g} s"
        return None

    def _create_restoration_cases(self, variant: ModelVariant, image_size: Size) -> list[BenchmarkCase]:
        fixtures = self._fixtures
        api_result = replace(variant.create_result(), size=image_size, interface="api")
        command_result = replace(api_result, interface="command")
        file_result = self._latest_results[api_result.label]
        if file_result.time is None:
            reason = file_result.skipped or "the model file failed to run"
            return [BenchmarkCase.from_skip_reason(result, reason) for result in (api_result, command_result)]

        if fixtures.panel.get_int8_path(variant.network).exists():
            option_name = "network"
            option_value = variant.network
        else:
            option_name = "model"
            option_value = str(fixtures.export_model(variant))
        refine_faces = not fixtures.is_frame_restorer(variant.network)
        image_path = fixtures.write_sample_image("capture", image_size)
        restorer_options = {option_name: option_value, "faces": refine_faces, "threads": fixtures.threads}
        flags = (f"--{option_name}", option_value, "--faces" if refine_faces else "--no-faces")
        return [
            BenchmarkCase(api_result, Task(load_restorer, (fixtures.panel.directory, restorer_options, image_path))),
            BenchmarkCase(command_result, fixtures.create_restore_task(image_path, *flags)),
        ]

    def _create_simulation_cases(self, method: str, size: Size) -> list[BenchmarkCase]:
        fixtures = self._fixtures
        image_path = fixtures.write_sample_image("reference", size)
        api_result = BenchmarkResult(method, "PyTorch", "fp32", size, "api")
        command_result = replace(api_result, interface="command")
        return [
            BenchmarkCase(api_result, Task(load_simulator, (fixtures.panel.directory, method, image_path))),
            BenchmarkCase(command_result, fixtures.create_command_task("synthesize", image_path, "--with", method)),
        ]
