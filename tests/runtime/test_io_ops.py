"""The operators around a network body, and the strips of its large convolutions, change no result."""

import numpy as np
import pytest

import underglass
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.export.formats import ONNX
from underglass.runtime.tflite import rematerialization, strips
from underglass.runtime.tflite.graph import Graph
from underglass.runtime.tflite.interpreter import ImageModel, load_interpreter
from underglass.runtime.tflite.io_ops import strip_uint8_conversions
from underglass.runtime.tflite.reshape import reshape_model

TOLED = underglass.Panel.open("toled")
SIZE = Size(120, 380)
PIXELS = np.random.default_rng(0).integers(0, 256, (SIZE.height, SIZE.width, 3), np.uint8)


def reshape_preview(size=SIZE, content=None):
    sensor_roi = resolve_sensor_roi(size, TOLED.sensor, "unknown")
    return reshape_model(content or TOLED.get_int8_path("preview").read_bytes(), TOLED.flat_field, sensor_roi)


def list_convolution_batch_sizes(content):
    graph = Graph(content)
    convolutions = [operator for operator in graph.operators if graph.get_operator_name(operator) == "CONV_2D"]
    return [graph.get_shape(operator.inputs[0])[0] for operator in convolutions]


def list_operator_outputs(content):
    graph = Graph(content)
    return [graph.get_tensor_name(operator.outputs[0]) for operator in graph.operators]


def optimize_memory_at_any_size(monkeypatch):
    monkeypatch.setattr(strips, "MIN_SPLIT_PIXELS", 0)
    monkeypatch.setattr(rematerialization, "MIN_SPLIT_PIXELS", 0)
    monkeypatch.setattr(strips, "_MIN_STRIP_HEIGHT_IN_HALOS", 1)


def test_xnnpack_takes_the_entire_file():
    content = reshape_preview()
    graph = Graph(content)
    operators = load_interpreter(content, 1)._get_ops_details()
    (delegate,) = [operator for operator in operators if operator["op_name"] == "DELEGATE"]
    assert graph.subgraph.inputs[0] in delegate["inputs"]
    assert list(delegate["outputs"]) == list(graph.subgraph.outputs)


@pytest.mark.parametrize("is_large", [False, True])
def test_uint8_conversions_equal_an_offset_of_128(monkeypatch, is_large):
    if is_large:
        optimize_memory_at_any_size(monkeypatch)
    content = reshape_preview()
    graph = Graph(content)
    strip_uint8_conversions(graph)
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(map(graph.get_operator_name, graph.operators))
    run_int8_file = load_interpreter(graph.to_bytes(), 1).get_signature_runner()
    int8_output = run_int8_file(capture=(PIXELS[None].astype(int) - 128).astype(np.int8))["restored"][0]
    np.testing.assert_array_equal(ImageModel(content)(PIXELS), int8_output.astype(int) + 128)


def test_strips_give_the_same_output(monkeypatch):
    whole = reshape_preview()
    optimize_memory_at_any_size(monkeypatch)
    split = reshape_preview()
    assert set(list_convolution_batch_sizes(whole)) == {1}
    assert {6, 8} < set(list_convolution_batch_sizes(split))
    np.testing.assert_array_equal(ImageModel(split)(PIXELS), ImageModel(whole)(PIXELS))


def test_strips_give_the_same_output_with_dilation(monkeypatch):
    graph = Graph(reshape_preview())
    for operator in graph.operators:
        if graph.get_operator_name(operator) == "CONV_2D" and graph.get_shape(operator.inputs[1])[1] == 3:
            operator.builtinOptions.dilationHFactor = 2
    dilated = graph.to_bytes()
    optimize_memory_at_any_size(monkeypatch)
    np.testing.assert_array_equal(ImageModel(reshape_preview(content=dilated))(PIXELS), ImageModel(dilated)(PIXELS))


def test_large_file_has_strips_and_reshapes_to_one_without():
    large = reshape_preview(Size(4032, 3024))
    assert max(list_convolution_batch_sizes(large)) == 8
    large_graph = Graph(large)
    assert list(map(large_graph.get_operator_name, large_graph.operators)).count("SPACE_TO_DEPTH") == 2
    assert list_operator_outputs(reshape_preview(content=large)) == list_operator_outputs(reshape_preview())
    np.testing.assert_array_equal(
        ImageModel(reshape_preview(content=large))(PIXELS), ImageModel(reshape_preview())(PIXELS)
    )


@pytest.mark.slow
def test_onnx_file_has_no_strips(monkeypatch, tmp_path):
    whole = reshape_preview()
    optimize_memory_at_any_size(monkeypatch)
    graphs = []
    for content in (whole, reshape_preview()):
        ONNX.write_model(tmp_path / "file.onnx", content, Graph(content).require_metadata())
        graphs.append(ONNX.import_runner()(tmp_path / "file.onnx").model.graph)
    assert graphs[0] == graphs[1]
