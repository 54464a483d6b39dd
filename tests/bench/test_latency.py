"""`underglass bench` on the host, and the timer, the MAC count and the peak model under it."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from underglass import Panel
from underglass.bench.latency.mac_count import count_multiply_adds
from underglass.bench.latency.peak_throughput import build_convolution_model
from underglass.bench.latency.timer import LimitError, ResourceLimits, Task, Timer, run_interleaved
from underglass.bench.latency.workloads import load_command
from underglass.core.errors import ModelError
from underglass.core.geometry import Size
from underglass.runtime.tflite.interpreter import load_interpreter


@pytest.fixture
def dynamic_onnx_path(tmp_path):
    """An ONNX file of one convolution, with a dynamic height and width."""
    kernel = numpy_helper.from_array(np.ones((16, 3, 3, 3), np.float32), "kernel")
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 3, "H", "W"])]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", 16, "H", "W"])]
    node = helper.make_node("Conv", ["x", "kernel"], ["y"], pads=[1] * 4)
    graph = helper.make_graph([node], "convolution", inputs, outputs, [kernel])
    path = tmp_path / "dynamic.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


@pytest.mark.slow
def test_bench_times_tflite_and_onnx_in_one_run(dynamic_onnx_path, run_cli):
    tflite_path = Panel.open("toled").get_int8_path("preview")
    result = run_cli("bench", tflite_path, dynamic_onnx_path, "--size", "1000x500", "--runs", 3, "--json")
    first, second = json.loads(result.stdout)["files"]
    assert (first["size"], second["size"]) == ("2048x1024", "1000x500")
    assert second["ms_per_megapixel"] == pytest.approx(2 * second["median_ms"])
    assert second["speed"] == pytest.approx(first["median_ms"] / second["median_ms"])
    assert first["p95_ms"] >= first["median_ms"] > 0
    assert second["peak_mb"] > 16 * 4 * 0.5  # The output tensor alone.


def test_bench_rejects_files_that_cannot_be_timed(dynamic_onnx_path, tmp_path, run_cli):
    (tmp_path / "bad.tflite").write_bytes(b"junk" * 100)
    run_cli("bench", dynamic_onnx_path).assert_error("dynamic.onnx", "--size")
    run_cli("bench", "bad.tflite").assert_error("bad.tflite", "does not run")
    run_cli("bench", "none.onnx").assert_error("no such file")


def test_runs_are_interleaved_evenly():
    order = []

    class FakeTimer(str):
        def time_run(self):
            order.append(self)

    run_interleaved({FakeTimer("a"): 4, FakeTimer("b"): 2})
    assert "".join(order) == "abaaba"


@pytest.mark.parametrize(
    ("limits", "message"),
    [(ResourceLimits(memory_gb=0.001), "memory limit"), (ResourceLimits(timeout_seconds=1e-6), "time limit")],
)
def test_task_is_stopped_at_its_limits(limits, message):
    with Timer("help", Task(load_command, ["--help"]), limits) as timer, pytest.raises(LimitError, match=message):
        timer.time_run()


def test_dynamic_onnx_file_has_no_mac_count(dynamic_onnx_path):
    assert count_multiply_adds(dynamic_onnx_path) is None


@pytest.mark.parametrize("file_name", ["bad.onnx", "bad.tflite"])
def test_mac_count_rejects_a_damaged_file(file_name, tmp_path):
    (tmp_path / file_name).write_bytes(b"junk" * 100)
    with pytest.raises(ModelError, match=file_name):
        count_multiply_adds(tmp_path / file_name)


def test_peak_convolution_output_is_neither_constant_nor_saturated():
    interpreter = load_interpreter(build_convolution_model(Size(16, 8)), 1)
    (input_tensor,) = interpreter.get_input_details()
    (output_tensor,) = interpreter.get_output_details()
    values = np.random.default_rng(0).integers(-128, 128, input_tensor["shape"], np.int8)
    interpreter.set_tensor(input_tensor["index"], values)
    interpreter.invoke()
    assert 5 < interpreter.get_tensor(output_tensor["index"]).std() < 60
