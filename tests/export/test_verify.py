"""Verification passes an intact file, and fails a corrupted one with a message that names the cause."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import underglass
from underglass.artifacts.quantization_params import QuantizationParams
from underglass.artifacts.signature import COARSE_OUTPUT
from underglass.core.errors import ModelError
from underglass.core.geometry import Size
from underglass.export.verification import error_attribution
from underglass.export.verification.numerics import find_threshold_failure
from underglass.export.verification.runners.tflite_runner import TfliteRunner
from underglass.export.verification.thresholds import THRESHOLDS
from underglass.model.weights import load_weights, save_weights
from underglass.tests.export.helpers import PREVIEW_SIZE, build_graph, find_tensor, insert_operators, save_graph

pytestmark = pytest.mark.slow


def scale_constant(graph, name, factor):
    index = find_tensor(graph, name)
    graph.set_constant(index, graph.get_constant(index) * factor)


def change_activation_scale(graph):
    index = find_tensor(graph, "merge.0.sum")
    graph.tensors[index].quantization.scale = [4 * graph.get_quantization(index).scale]


def copy_output_params_to_activation(graph):
    graph.set_dtype(find_tensor(graph, "merge.0.sum"), np.int8, QuantizationParams(1 / 255, -128))


def change_kernel_scale(graph):
    for name in ("decoder.1.0.second/kernel", "decoder.1.0.second/bias"):
        quantization = graph.tensors[find_tensor(graph, name)].quantization
        quantization.scale = 3 * quantization.scale


def change_output_scale(graph):
    graph.tensors[graph.subgraph.outputs[0]].quantization.scale = [1 / 200]


def swap_channels(graph):
    for name in ("head/kernel", "head/bias", "bypass/kernel", "bypass/bias"):
        index = find_tensor(graph, name)
        values = graph.get_constant(index)
        graph.set_constant(index, values.reshape(16, 3, -1)[:, ::-1].reshape(values.shape))


def replace_with_identity(graph):
    (output_index,) = graph.subgraph.outputs
    graph.operators[:] = [graph.create_operator("RELU", graph.subgraph.inputs, output_index)]


def add_fp16_overflow(graph):
    """In FP32, the graph computes the same function."""
    scale_constant(graph, "stem.first/kernel", 2**20)
    scale_constant(graph, "stem.first/bias", 2**20)
    scale_constant(graph, "stem.second/kernel", 2**-20)


def add_float_island(graph):
    float_operators = [(name, np.float32, None) for name in ("DEQUANTIZE", "RELU", "ABS")]
    insert_operators(graph, "stem.first", *float_operators, ("QUANTIZE", np.int8, None))


def add_unsupported_operator(graph):
    """Reversing the batch axis changes no value."""
    axis = graph.add_constant("axis", [0], np.int32)
    (operator,) = insert_operators(graph, "stem.first", ("REVERSE_V2", np.float32, None))
    operator.inputs.append(axis)


def add_flex_operator(graph):
    (operator,) = insert_operators(graph, "stem.first", ("CUSTOM", np.float32, None))
    graph.model.operatorCodes[operator.opcodeIndex].customCode = b"FlexErf"


@pytest.mark.parametrize(
    ("corrupt", "precision", "file_name", "expected_substrings"),
    [
        (change_activation_scale, "int8", "file.tflite", ["wrong scale: merge.0.sum"]),
        (change_activation_scale, "int8", "file.onnx", ["wrong scale: merge.0.sum"]),
        (copy_output_params_to_activation, "int8", "file.tflite", ["wrong scale: merge.0.sum"]),
        (change_kernel_scale, "int8", "file.tflite", ["largest error are decoder.1.0.second"]),
        (change_output_scale, "int8", "file.tflite", ["wrong scale: restored"]),
        (swap_channels, "fp32", "file.tflite", ["channels are swapped", "BGR"]),
        (replace_with_identity, "fp32", "file.tflite", ["identity graph"]),
        (add_fp16_overflow, "fp32", "file.tflite", ["stem.first overflows FP16"]),
        (add_fp16_overflow, "fp32", "file.onnx", ["stem.first", "overflows FP16"]),
        (add_float_island, "int8", "file.tflite", ["float island: RELU"]),
        (add_float_island, "int8", "file.onnx", ["float island: Relu"]),
        (add_unsupported_operator, "fp32", "file.tflite", ["unsupported operator, REVERSE_V2"]),
        (add_flex_operator, "fp32", "file.tflite", ["unsupported operator, FlexErf", "LiteRT cannot"]),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", ""),
)
def test_corrupted_file_fails_with_its_cause(
    run_cli, single_test_image, corrupt, precision, file_name, expected_substrings
):
    graph = build_graph(precision)
    corrupt(graph)
    result = run_cli("verify", save_graph(graph, file_name))
    result.assert_error(file_name, *expected_substrings)
    assert "checksum" not in result.stderr
    assert result.stdout.endswith("FAILED\n")


def test_fp16_file_is_scored_in_fp16_arithmetic(run_cli):
    """An offset that the next operator subtracts again is harmless in FP32, and loses most bits in FP16."""
    graph = build_graph("fp16")
    additions = insert_operators(graph, "head", *[("ADD", np.float32, schema.AddOptionsT())] * 2)
    for operator, offset in zip(additions, (40, -40), strict=True):
        operator.inputs.append(graph.add_constant("offset", offset, np.float32))
    result = run_cli("verify", save_graph(graph), "--json")
    result.assert_error("in FP16 arithmetic")
    assert [run["status"] for run in json.loads(result.stdout)["runs"]] == ["passed", "failed"]


def test_small_color_shift_is_measured_and_fails(run_cli):
    graph = build_graph("fp16")
    index = find_tensor(graph, "head/bias")
    graph.set_constant(index, graph.get_constant(index) + np.tile([0, 0, 0.3 / 255], 16))
    result = run_cli("verify", save_graph(graph), "--json")
    result.assert_error("blue channel is shifted")
    (metrics,) = json.loads(result.stdout)["checks"]
    assert metrics["colour_shift"] == pytest.approx([0, 0, 0.3], abs=0.02)
    assert 0.3 < metrics["largest_error"] < 1


def test_face_file_that_returns_its_input_fails(run_cli, single_test_image):
    """A face network changes its input so little that a copy of the input can meet every limit but the residual's."""
    graph = build_graph("int8", "dgformer")
    scale_constant(graph, "head/kernel", 0)
    scale_constant(graph, "head/bias", 0)
    result = underglass.verify(save_graph(graph))

    signature = result.description.signature
    rng = np.random.default_rng(0)
    shapes = {spec: spec.get_shape(Size(*signature.size))[1:] for spec in signature.inputs}
    inputs = {spec: (rng.integers(256, size=shape) / 255).astype(np.float32) for spec, shape in shapes.items()}
    np.testing.assert_array_equal(TfliteRunner(result.path).run(inputs), np.rint(255 * inputs[COARSE_OUTPUT]))

    assert result.runs[0].status == "failed"
    assert "largest error are head" in result.faults[-1]
    residual_only = replace(THRESHOLDS["int8"], min_agreement_db=0, max_psnr_drop_db=math.inf, max_color_shift=math.inf)
    failure = find_threshold_failure(result.checks[0], residual_only, result.description.signature)
    assert "residual-to-error ratio" in failure


def test_intact_file_passes_the_stress_scenes(run_cli, tmp_path):
    cli_result = run_cli("verify", save_graph(build_graph("int8")), "--json", "--report", "reports")
    result = json.loads(cli_result.stdout)
    assert (cli_result.exit_code, result["faults"], result["diagnosis_error"]) == (0, [], None)
    stress = {metrics["pictures"]: metrics for metrics in result["runs"][0]["stress"]}
    assert list(stress) == ["black", "white", "orange", "magenta", "text", "barcode", "matrix code", "checkerboard"]
    assert all(min(metrics["pytorch"], 40) - metrics["file"] <= 0.6 for metrics in stress.values())
    assert json.loads((tmp_path / "reports/file.tflite.json").read_text())["checks"] == result["checks"]


def test_ranges_that_clip_hard_edges_fail_against_the_unclipped_network(toled_copy, tmp_path):
    network, header = load_weights(toled_copy / "preview.safetensors")
    network.head.range.bounds *= 0.25
    save_weights(toled_copy / "preview.safetensors", "preview", network, header)
    (result,) = underglass.export_tflite(
        toled_copy, networks="preview", precisions="int8", size=PREVIEW_SIZE, output=tmp_path
    )
    assert any("barcode" in message for message in result.faults)
    assert not result.path.exists()


def test_changed_constant_fails_the_checksum_and_is_still_diagnosed(run_cli, single_test_image):
    graph = build_graph("fp32")
    scale_constant(graph, "down.1/kernel", 1.1)
    Path("file.tflite").write_bytes(graph.to_bytes())
    run_cli("verify", "file.tflite").assert_error("checksum", "largest error are down.1")


def test_failed_diagnosis_is_reported_with_a_failed_file(run_cli, single_test_image, monkeypatch):
    def raise_runtime_error(*_):
        raise ModelError("simulated runtime error")

    monkeypatch.setattr(TfliteRunner, "iter_activations", raise_runtime_error)
    graph = build_graph("fp32")
    swap_channels(graph)
    run_cli("verify", save_graph(graph)).assert_error("swapped", "cannot be attributed", "simulated runtime error")


def test_failed_diagnosis_is_reported_and_does_not_fail_a_file(run_cli, single_test_image, monkeypatch):
    monkeypatch.setattr(error_attribution, "MAX_ACTIVATION_ELEMENTS", 1000)
    result = underglass.verify(save_graph(build_graph("fp32")), report="reports")
    assert (result.faults, result.layers) == ([], {})
    assert "at most 1,000" in result.diagnosis_error
    assert "at most 1,000" in result.report.read_text()


def test_file_from_another_converter_takes_metadata_from_like(run_cli, single_test_image):
    save_graph(build_graph("fp32"), "original.onnx")
    graph = build_graph("fp32")
    graph.model.metadata = []
    Path("converted.tflite").write_bytes(graph.to_bytes())
    run_cli("verify", "converted.tflite").assert_error("--like")
    assert run_cli("verify", "converted.tflite", "--like", "original.onnx").exit_code == 0


def test_file_from_another_converter_may_have_int8_inputs_and_outputs(run_cli, single_test_image):
    graph = build_graph("int8")
    save_graph(graph, "original.onnx")
    graph.set_io_tensors({"capture": find_tensor(graph, "capture")}, {"restored": find_tensor(graph, "restored")})
    # The first two and the last two operators convert between uint8 and int8.
    graph.operators[:] = graph.operators[2:-2]
    graph.model.metadata = []
    Path("converted.tflite").write_bytes(graph.to_bytes())
    assert run_cli("verify", "converted.tflite", "--like", "original.onnx").exit_code == 0


def test_verify_rejects_another_panel(run_cli):
    run_cli("verify", save_graph(build_graph("int8")), "--panel", "poled").assert_error("for the panel toled", "poled")


@pytest.mark.parametrize("suffix", [".tflite", ".onnx", ".mlpackage", ".txt"])
def test_missing_or_truncated_file_gives_one_error_line(run_cli, suffix):
    intact_name = save_graph(build_graph("int8"), "file.onnx" if suffix == ".onnx" else "file.tflite")
    truncated_name = f"truncated{suffix}"
    run_cli("verify", truncated_name).assert_error("no such file")
    Path(truncated_name).write_bytes(Path(intact_name).read_bytes()[:5000])
    run_cli("verify", truncated_name).assert_error(truncated_name)
