"""Verification on LiteRT's GPU delegate and on Qualcomm's tools for Hexagon."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import underglass
from underglass.export.verification import accelerators
from underglass.export.verification.runners.tflite_runner import TfliteRunner
from underglass.tests.export.helpers import ODD_SIZE, TOLED, build_graph, insert_operators, save_graph
from underglass.tests.helpers import require_tool

pytestmark = pytest.mark.slow


@pytest.fixture
def vendor_tools(single_test_image):
    """Require the tools, and verify on one image, since the simulators take seconds for each."""
    for name in ("vulkan", "hexagon-compiler"):
        require_tool((accelerators.get_tools_directory() / name).exists(), f"{name} (`make targets`)")


def test_missing_tool_does_not_pass(run_cli, single_test_image, monkeypatch, tmp_path):
    monkeypatch.setattr(accelerators, "find_spec", lambda name: None)
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "missing.json"))
    result = run_cli("verify", save_graph(build_graph("int8")), "--target", "hexagon", "--target", "gpu", "--json")
    assert result.exit_code == 1
    assert [run["status"] for run in json.loads(result.stdout)["runs"]] == ["passed", *["not checked"] * 3]
    assert "pip install" in result.stderr
    assert "mesa-lavapipe" in result.stderr


def test_compiler_requirement_can_be_printed_without_torch():
    """The Makefile prints it."""
    script = (
        "import sys\n"
        "from underglass.export.verification.accelerators import HEXAGON_COMPILER_REQUIREMENT\n"
        "assert 'torch' not in sys.modules\n"
        "print(HEXAGON_COMPILER_REQUIREMENT)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).startswith("ai-edge-litert==")


@pytest.mark.parametrize("network_name", ["preview", "dgformer"])
def test_int8_file_is_fully_delegated_to_both_accelerators(vendor_tools, network_name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = underglass.verify(save_graph(build_graph("int8", network_name, ODD_SIZE)), targets=["gpu", "hexagon"])
    assert result.faults == []
    assert result.unchecked == []
    _, *accelerator_runs = result.runs
    assert [(run.target, run.executed, run.file) for run in accelerator_runs] == [
        ("gpu", True, "file.tflite"),
        ("hexagon", True, "the ONNX translation of file.tflite"),
        ("hexagon", False, "file.tflite"),
    ]
    assert all(run.offloaded == run.operators > 50 for run in accelerator_runs)
    assert [len(run.checks) for run in result.runs] == [1, 1, 1, 0]


def test_int16_pools_and_depthwise_convolutions_pass_on_hexagon(vendor_tools, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = underglass.verify(save_graph(build_graph("w8a16", "rdunet", ODD_SIZE)), targets=["hexagon"])
    assert result.faults == []
    assert [run.status for run in result.runs] == ["passed"] * 3


def test_shipped_file_compiles_for_hexagon_at_the_sensor_size(vendor_tools):
    """There the conditioning maps are upsampled exactly four times, which crashes the compiler if they are constant."""
    assert accelerators.compile_for_hexagon(TfliteRunner(TOLED.get_int8_path("preview"))).fallbacks == []


def test_gpu_delegate_and_hexagon_compiler_name_their_fallbacks(vendor_tools, run_cli):
    graph = build_graph("int8")
    insert_operators(
        graph,
        "stem.first",
        ("DEQUANTIZE", np.float32, None),
        ("ZEROS_LIKE", np.float32, None),
        ("QUANTIZE", np.int8, None),
    )
    result = run_cli("verify", save_graph(graph), "--target", "gpu", "--target", "hexagon", "--json")
    _, gpu_run, _, compiler_run = json.loads(result.stdout)["runs"]
    for run in (gpu_run, compiler_run):
        assert run["status"] == "failed"
        assert run["offloaded"] < run["operators"]
        assert any("ZEROS_LIKE" in fallback for fallback in run["fallbacks"])


def test_hexagon_simulator_names_its_fallbacks(vendor_tools, run_cli):
    model = onnx.load(save_graph(build_graph("int8"), "file.onnx"))
    nodes = model.graph.node
    position = next(index for index, node in enumerate(nodes) if node.output[0] == "stem.first")
    nodes[position].output[0] = "shrink_input"
    nodes.insert(position + 1, onnx.helper.make_node("Shrink", ["shrink_input"], ["stem.first"], "shrink", lambd=0.0))
    onnx.save(model, "file.onnx")
    run_cli("verify", "file.onnx", "--target", "hexagon").assert_error("fall back to the CPU", "Shrink at stem.first")
