"""`underglass measure`: its parts end to end at tiny sizes, its summary metrics, and its page."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import underglass
from underglass import Panel
from underglass.bench.latency.peak_throughput import build_convolution_model
from underglass.bench.latency.timer import Timer
from underglass.bench.suite.cases.baselines import time_interleaved_baselines
from underglass.bench.suite.cases.commands import time_exports, time_training_step
from underglass.bench.suite.cases.networks import NetworkBenchmark
from underglass.bench.suite.fixtures import BenchmarkFixtures, ModelVariant
from underglass.bench.suite.report.tables import format_speedup_table
from underglass.bench.suite.results import REFERENCE_NETWORK, BenchmarkResult, Latency, Machine, SuiteResults
from underglass.bench.suite.runner import BenchmarkRunner
from underglass.bench.suite.targets import compute_target_metrics
from underglass.bench.suite.workloads import training_step
from underglass.bench.suite.workloads.baseline_models import get_stock_path
from underglass.core.geometry import Size
from underglass.export.formats import TFLITE
from underglass.runtime.tflite.graph import read_graph
from underglass.tests.released.interface import extract_fixtures

DOCS = Path(__file__).parents[2] / "docs"
QUICK_OPTIONS = ("--threads", 1, "--runs", 2, "--seconds", 0.05, "--base-size", "128x64")


class FakeRunner:
    """Records the cases, and gives each that has a task the fields `measurements` without running it."""

    def __init__(self, **measurements):
        self.measurements = measurements
        self.cases = []

    def time_cases(self, cases):
        cases = list(cases)
        self.cases += cases
        return [replace(case.result, **self.measurements) if case.task else case.result for case in cases]


@pytest.fixture
def toled_fixtures(tmp_path):
    return BenchmarkFixtures(Panel.open("toled"), tmp_path, threads=1)


@pytest.fixture
def tiny_panel(tmp_path):
    """A stored panel with a 64x64 sensor."""
    extract_fixtures(tmp_path / "stored")
    return Panel.open(tmp_path / "stored/panel_v2")


def create_int8_result(name, units, **fields):
    return BenchmarkResult(name, "TFLite", "int8", Size(100, 100), time=Latency(10 * units, 1, units, 1), **fields)


@pytest.fixture
def example_results():
    return SuiteResults(
        panel="example",
        machine=Machine("", "", 2, {}),
        unit=create_int8_result("photo", 1),
        peak=create_int8_result("peak", 2, multiply_adds=1000),
        jobs=[BenchmarkResult("train", facts={"synthesis_share": 0.25})],
        baselines=[
            create_int8_result("photo", 7, origin="stock", multiply_adds=400),
            create_int8_result("photo", 30, interface="command"),
            create_int8_result("photo", 0.8, multiply_adds=400, has_int8_io=True),
            create_int8_result("preview", 0.4, has_int8_io=True),
            create_int8_result("photo", 1, multiply_adds=400),
            create_int8_result("preview", 0.5),
            create_int8_result("reference", 2, origin="untrained"),
        ],
    )


def test_benchmark_page_matches_its_results_file(tmp_path, run_cli):
    shutil.copy(DOCS / "benchmarks.json", tmp_path)
    assert run_cli("measure", "--from", "benchmarks.json").exit_code == 0
    assert (tmp_path / "benchmarks.md").read_text("utf-8") == (DOCS / "benchmarks.md").read_text("utf-8")
    assert "PSNR, dB" in (tmp_path / "benchmarks.svg").read_text("utf-8")
    run_cli("measure", "--from", "benchmarks.json").assert_error("benchmarks.md", "--overwrite")


def test_target_metrics_compare_the_right_results(example_results):
    assert [metric.value for metric in compute_target_metrics(example_results)] == [0.8, 2, 4, 1, 2.5, 5, 0.75, 0.25]


def test_speedup_table_compares_each_of_our_files_with_the_reference(example_results):
    header, _, row = format_speedup_table(example_results).splitlines()
    assert "`photo` INT8 (10.0 ms) | `photo` INT8, int8 I/O (8.00 ms) | `preview` INT8 (5.00 ms)" in header
    assert row.endswith("| 20.0 ms | 2.00x | 2.50x | 4.00x | 5.00x |")


def test_released_results_file_marks_int8_io_by_its_note(example_results, tmp_path):
    released_result = create_int8_result("photo", 0.8, note="with int8 ports, as `restore` runs it")
    replace(example_results, baselines=[released_result]).write_file(tmp_path / "released.json")
    assert SuiteResults.from_file(tmp_path / "released.json").find_int8_baseline("photo", has_int8_io=True)


@pytest.mark.slow
def test_networks_and_quality_parts_with_external_files(run_cli, tmp_path, validation_pairs):
    (tmp_path / "bad.onnx").write_bytes(b"junk" * 100)
    (tmp_path / "other.tflite").write_bytes(build_convolution_model(Size(96, 64), 8, 3))
    inputs = ("--baseline", tmp_path / "bad.onnx", "--baseline", "other.tflite", "--pairs", validation_pairs)
    selection = ("--part", "networks", "--part", "quality", "--network", "preview", "--size", "96x64")
    command = run_cli("measure", "-o", "r.json", "--json", *QUICK_OPTIONS, *inputs, *selection)

    text = (tmp_path / "r.json").read_text()
    results = SuiteResults.from_file(tmp_path / "r.json")
    assert json.loads(command.stdout) == json.loads(text)
    assert str(tmp_path) not in text
    assert (command.exit_code, len(results.faults)) == (1, 1)
    assert "bad ONNX" in command.stderr
    assert (results.baselines[-1].size, results.baselines[-1].multiply_adds) == ((96, 64), 96 * 64 * 9 * 8 * 8)

    assert all(result.time for result in results.networks)
    assert Counter((result.format, result.interface) for result in results.networks) == {
        ("TFLite", "file"): 4,
        ("TFLite", "api"): 1,
        ("TFLite", "command"): 1,
        ("ONNX", "file"): 3,
        ("PyTorch", "api"): 1,
        ("PyTorch", "command"): 1,
    }
    mac_counts = {(result.precision, result.multiply_adds) for result in results.networks if result.multiply_adds}
    assert len(mac_counts) == 4  # A TFLite file and the ONNX file of its precision have the same count.

    scores = [score.psnr for score in results.quality.scores if score.psnr]
    assert (results.quality.pictures, len(scores)) == ("given", 7)
    assert max(scores) - min(scores) < 1
    assert "given with `--pairs`" in (tmp_path / "r.md").read_text("utf-8")
    assert "the given pairs" in (tmp_path / "r.svg").read_text("utf-8")


@pytest.mark.slow
def test_baselines_calibrate_and_synthesize_parts(tmp_path):
    results = underglass.measure(
        tmp_path / "r.json",
        parts=["baselines", "calibrate", "synthesize"],
        networks=["rdunet"],
        base_size=(64, 64),
        threads=1,
        runs=1,
        steps=1,
    )
    assert results.faults == []
    assert results.peak.time
    assert [result.label for result in (*results.baselines, *results.jobs) if result.time] == [
        "rdunet-paper PyTorch FP32",
        "rdunet-paper ONNX FP32",
        "calibrate FP32",
        "synthesize FP32",
    ]


@pytest.mark.slow
def test_targets_part_times_a_fully_int8_reference(toled_fixtures, tmp_path):
    size = Size(192, 128)
    unit = toled_fixtures.create_variant_case(ModelVariant("photo", TFLITE, "int8", size))
    with Timer("unit", unit.task) as unit_timer:
        runner = BenchmarkRunner(unit_timer, threads=1, max_runs=1, max_seconds=0, on_start=lambda _: None)
        peak, baselines = time_interleaved_baselines(toled_fixtures, runner, size, [], include_targets=True)
    results = SuiteResults(panel="", machine=Machine("", "", 1, {}), unit=unit.result, peak=peak, baselines=baselines)
    assert results.faults == []
    *inference_metrics, _ = compute_target_metrics(results)
    assert all(metric.value > 0 for metric in inference_metrics)

    reference = results.find_int8_baseline(REFERENCE_NETWORK, origin="untrained")
    assert reference.multiply_adds / size.pixel_count == pytest.approx(20_700, abs=50)
    graph = read_graph(get_stock_path(tmp_path, REFERENCE_NETWORK, "int8"))[1]
    for index in (*graph.subgraph.inputs, *graph.subgraph.outputs):
        assert (graph.get_shape(index), graph.get_dtype(index)) == ([1, 3, 128, 192], np.int8)
    assert all(graph.get_dtype(operator.outputs[0]) == np.int8 for operator in graph.operators)


@pytest.mark.slow
def test_export_part_builds_a_command_that_runs(tiny_panel, tmp_path, run_cli):
    runner = FakeRunner()
    results = time_exports(BenchmarkFixtures(tiny_panel, tmp_path, 1), runner, "preview", Size(64, 64))
    assert [result.name for result in results] == ["export tflite", "export coreml", "export onnx"]
    assert run_cli(*runner.cases[-1].task.arguments).exit_code == 0
    assert (tmp_path / "export/panel_v2-preview-64x64-int8.onnx").exists()


@pytest.mark.slow
def test_train_part_reports_one_step_instead_of_the_whole_loop(tiny_panel, tmp_path, recipe, validation_pairs):
    workload = training_step.load_training(tiny_panel.directory, recipe, validation_pairs / "HQ", 2, tmp_path / "run")
    workload.run()
    assert workload.metadata["echo"] == 2
    assert 0 < workload.metadata["synthesis_share"] < 1

    step_ms = workload.metadata["step_ms"]
    runner = FakeRunner(time=Latency(median_ms=10 * step_ms, runs=1, units=30, peak_mb=500), facts=workload.metadata)
    (result,) = time_training_step(BenchmarkFixtures(tiny_panel, tmp_path, 1), runner, steps=2)
    assert (result.precision, result.time) == ("fp32", Latency(step_ms, runs=2, units=3, peak_mb=500))


def test_step_time_estimated_from_the_first_steps_matches_a_long_run(monkeypatch):
    """On a simulated clock, with a sampler that cycles through four new batches three times each."""
    elapsed = Counter()
    batches = {}
    monkeypatch.setattr(training_step, "perf_counter", elapsed.total)

    def sample_batch(seed, process_index, step):
        batch_key = (step // 12, step % 4)
        if batch_key not in batches:
            batches[batch_key] = object()
            elapsed["synthesis"] += 0.6
        return batches[batch_key]

    sampler = training_step.TimedSampler(sample_batch)
    step_count = 1200
    for step in range(step_count):
        sampler(0, 0, step)
        elapsed["optimization"] += 0.3 if step == 0 else 0.1
        sampler.finish_step()
        if step == 5:
            estimate = sampler.summarize_times(batch_repeats=3)
    assert estimate["step_ms"] == pytest.approx(1000 * elapsed.total() / step_count, rel=0.01)
    assert estimate["synthesis_share"] == pytest.approx(elapsed["synthesis"] / elapsed.total(), rel=0.01)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_onnx_exporter_still_lacks_matrix_transpose(tmp_path):
    """When this fails, remove the workaround `_emit_matrix_transpose`."""

    class MatrixTranspose(torch.nn.Module):
        def forward(self, x):
            return x.mT

    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError):
        torch.onnx.export(MatrixTranspose(), (torch.zeros(1, 2, 3),), tmp_path / "t.onnx", dynamo=False)


@pytest.mark.slow
def test_slow_file_is_skipped_at_a_larger_size(toled_fixtures):
    benchmark = NetworkBenchmark(toled_fixtures, FakeRunner(time=Latency(8000, 1, 1, 1)))
    results = benchmark.time_network("rdunet", Size(64, 64))
    assert Counter(result.interface for result in results if result.time) == {"file": 7, "api": 1, "command": 1}
    larger_results = benchmark.time_network("rdunet", Size(128, 64))
    assert len(larger_results) == len(results)
    assert all("8 s" in result.skipped for result in larger_results)


@pytest.mark.parametrize(
    ("arguments", "expected_substrings"),
    [
        ("-o existing.json", ["existing.md", "--overwrite"]),
        ("-o results.txt", ["results.txt", ".json"]),
        ("--part speed", ["speed", "targets"]),
        ("--network large", ["large", "photo"]),
        ("--size 8x8", ["8x8"]),
        ("--baseline none.onnx", ["none.onnx", "no such file"]),
        ("--from other.json", ["other.json", "not a results file"]),
        ("--from other.json --size 64x64", ["--size"]),
    ],
)
def test_bad_input_is_rejected_before_anything_is_timed(arguments, expected_substrings, run_cli, tmp_path):
    (tmp_path / "existing.md").write_text("The user's file.")
    (tmp_path / "other.json").write_text("{}")
    run_cli("measure", *arguments.split()).assert_error(*expected_substrings)
    assert not (tmp_path / "out").exists()


def test_panel_without_a_quantized_network_is_rejected(toled_copy, tmp_path):
    for path in toled_copy.glob("*.safetensors"):
        if path.stem != "panel":
            path.unlink()
    with pytest.raises(underglass.UnderglassError, match="quantize"):
        underglass.measure(tmp_path / "r.json", panel=toled_copy, threads=1)
