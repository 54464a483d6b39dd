"""Time the product next to its baselines, all at one image size.

The baselines are our own networks through the stock converter (litert-torch with default settings), a plain U-Net
(the reference), the networks in their papers' configurations, and the user's files. One large convolution measures
the CPU's peak INT8 throughput.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from ....artifacts.model_metadata import Precision
from ....artifacts.roles import IMAGE_NETWORK, VIDEO_NETWORK
from ....core.errors import ModelError
from ....core.geometry import Size
from ....export.formats import ONNX, TFLITE
from ....model.registry import NETWORKS
from ....runtime.tflite.graph import Graph
from ....runtime.tflite.io_ops import strip_uint8_conversions
from ...latency import peak_throughput
from ...latency.mac_count import count_multiply_adds
from ...latency.timer import Task
from ..fixtures import BenchmarkFixtures, ModelVariant
from ..results import BATCH_IMAGE_COUNT, REFERENCE_NETWORK, BenchmarkResult
from ..runner import BenchmarkCase, BenchmarkRunner
from ..workloads.baseline_models import get_stock_path, load_onnx_conversion, load_stock_conversions, load_untrained

_TARGET_NETWORKS = (IMAGE_NETWORK, VIDEO_NETWORK)
_STOCK_PRECISIONS: tuple[Precision, ...] = ("int8", "fp32")
_INTERLEAVED_RUN_MULTIPLIER = 6
"""The summary metrics are computed from this group, so it gets more runs."""
_USER_FILE_RUN_MULTIPLIER = 10


def time_interleaved_baselines(
    fixtures: BenchmarkFixtures,
    runner: BenchmarkRunner,
    size: Size,
    networks: Sequence[str],
    *,
    include_targets: bool,
) -> tuple[BenchmarkResult, list[BenchmarkResult]]:
    """Time, interleaved with each other, the cases whose small differences matter.

    Args:
        fixtures: Builds the files.
        runner: Times the cases.
        size: The image size.
        networks: The networks to compare with their stock conversion. Only the image and video networks have one.
        include_targets: Whether to add the cases that the summary metrics need.

    Returns:
        The result of the peak-throughput convolution, and the results of all other cases.
    """
    cases = [_create_peak_case(fixtures)]
    stock_networks = [network for network in _TARGET_NETWORKS if network in networks]
    converted_networks = [*stock_networks, REFERENCE_NETWORK] if include_targets else stock_networks
    conversion = BenchmarkResult(", ".join(converted_networks))
    if converted_networks:
        capture_path = fixtures.write_sample_image("capture", size)
        arguments = (fixtures.panel.directory, converted_networks, capture_path, fixtures.directory)
        conversion = runner.run_conversion(conversion, Task(load_stock_conversions, arguments))

    def create_stock_case(result: BenchmarkResult) -> BenchmarkCase:
        path = get_stock_path(fixtures.directory, result.name, result.precision)
        if path.exists():
            return fixtures.create_file_case(result, path)
        return BenchmarkCase(replace(result, skipped=conversion.skipped, fault=conversion.fault))

    for network, precision in product(_TARGET_NETWORKS, _STOCK_PRECISIONS):
        variant = ModelVariant(network, TFLITE, precision, size)
        if network in stock_networks:
            cases.append(fixtures.create_variant_case(variant))
            cases.append(create_stock_case(replace(variant.create_result(), origin="stock")))
        elif include_targets and precision == "int8":
            cases.append(fixtures.create_variant_case(variant))
    if include_targets:
        cases += [_create_int8_io_case(fixtures, network, size) for network in _TARGET_NETWORKS]
        cases.append(
            create_stock_case(BenchmarkResult(REFERENCE_NETWORK, TFLITE.title, "int8", size, origin="untrained"))
        )
        cases.append(_create_batch_restore_case(fixtures, size))
    peak, *results = runner.time_cases(cases, _INTERLEAVED_RUN_MULTIPLIER)
    return peak, results


def time_external_baselines(
    fixtures: BenchmarkFixtures, runner: BenchmarkRunner, size: Size, networks: Sequence[str], paths: Sequence[Path]
) -> list[BenchmarkResult]:
    """Time the papers' configurations and the user's files.

    Args:
        fixtures: Builds the files.
        runner: Times the cases.
        size: The image size, for models that have no fixed size.
        networks: The networks whose paper configuration is timed, if they have one and restore images.
        paths: The user's .onnx and .tflite files.

    Returns:
        The result of each case.
    """
    paper_results = runner.time_cases(_create_paper_cases(fixtures, runner, networks, size))
    user_cases = [_create_user_file_case(path, fixtures.threads, size) for path in paths]
    return paper_results + runner.time_cases(user_cases, _USER_FILE_RUN_MULTIPLIER)


def _create_peak_case(fixtures: BenchmarkFixtures) -> BenchmarkCase:
    path = fixtures.directory / "peak.tflite"
    path.write_bytes(peak_throughput.build_convolution_model())
    kernel_size = peak_throughput.KERNEL_SIZE
    name = f"{kernel_size}x{kernel_size} convolution of {peak_throughput.CHANNEL_COUNT} channels"
    result = BenchmarkResult(name, TFLITE.title, "int8", peak_throughput.INPUT_SIZE, origin="untrained")
    return fixtures.create_file_case(result, path)


def _create_int8_io_case(fixtures: BenchmarkFixtures, network: str, size: Size) -> BenchmarkCase:
    """Return the case of the INT8 file without its uint8 conversions, which is how `restore` runs it."""
    variant = ModelVariant(network, TFLITE, "int8", size)
    result = replace(variant.create_result(), has_int8_io=True)
    if reason := fixtures.get_skip_reason(network, "int8"):
        return BenchmarkCase.from_skip_reason(result, reason)
    graph = Graph(fixtures.export_model(variant).read_bytes())
    strip_uint8_conversions(graph)
    path = fixtures.directory / f"{network}-int8-io.tflite"
    path.write_bytes(graph.to_bytes())
    return fixtures.create_file_case(result, path)


def _create_batch_restore_case(fixtures: BenchmarkFixtures, size: Size) -> BenchmarkCase:
    note = f"`restore --no-faces` of {BATCH_IMAGE_COUNT} JPEG files"
    result = BenchmarkResult(IMAGE_NETWORK, TFLITE.title, "int8", size, "command", note=note)
    if reason := fixtures.get_skip_reason(IMAGE_NETWORK, "int8"):
        return BenchmarkCase.from_skip_reason(result, reason)
    input_directory = fixtures.write_sample_directory("capture", size, BATCH_IMAGE_COUNT)
    return BenchmarkCase(result, fixtures.create_restore_task(input_directory, "--no-faces"))


def _create_paper_cases(
    fixtures: BenchmarkFixtures, runner: BenchmarkRunner, networks: Sequence[str], size: Size
) -> Iterator[BenchmarkCase]:
    """Yield a PyTorch case and an ONNX case for each paper configuration, with random weights."""
    for network in networks:
        paper_network = f"{network}-paper"
        signature = fixtures.signatures[network]
        if paper_network not in NETWORKS or not signature.restores:
            continue
        input_size = Size(*(signature.size or size))
        result = BenchmarkResult(paper_network, "PyTorch", "fp32", input_size, origin="untrained")
        yield BenchmarkCase(result, Task(load_untrained, (paper_network, input_size)))

        onnx_path = fixtures.directory / f"{paper_network}.onnx"
        conversion_task = Task(load_onnx_conversion, (paper_network, input_size, onnx_path))
        result = runner.run_conversion(replace(result, format=ONNX.title), conversion_task)
        if result.skipped or result.fault:
            yield BenchmarkCase(result)
        else:
            yield fixtures.create_file_case(result, onnx_path)


def _create_user_file_case(path: Path, threads: int, size: Size) -> BenchmarkCase:
    export_format = ONNX if path.suffix.lower() == ONNX.suffix else TFLITE
    result = BenchmarkResult(path.stem, export_format.title, origin="given")
    # If the file cannot be parsed, its worker fails too, and that error is recorded in the result.
    with suppress(ModelError):
        result = replace(result, multiply_adds=count_multiply_adds(path))
    return BenchmarkCase(result, Task.from_file(path, threads, size))
