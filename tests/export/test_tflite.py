"""The content and behaviour of exported .tflite files, and the converter limitations that export works around."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import underglass
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.export.conversion import builder
from underglass.export.conversion.precision import set_precision
from underglass.export.conversion.source import ExportSource
from underglass.imaging.metrics import compute_psnr
from underglass.model.layers.conv import Conv, compute_kernel_scale
from underglass.model.layers.traversal import get_fake_quantizers, simulate_int8
from underglass.model.tensors import to_pixels, to_tensor
from underglass.runtime.tflite.graph import Graph, read_model
from underglass.runtime.tflite.interpreter import ImageModel
from underglass.runtime.tflite.reshape import reshape_model
from underglass.tests.export.helpers import ODD_SIZE, TOLED, build_toled_file, simulate_capture

pytestmark = pytest.mark.slow

PRECISIONS = "int8", "fp16", "fp32", "w8a16"


@pytest.fixture(scope="module")
def photo_paths(tmp_path_factory):
    """The verified files of `photo`, by precision."""
    output_directory = tmp_path_factory.mktemp("tflite")
    results = underglass.export_tflite(networks="photo", precisions=PRECISIONS, size=ODD_SIZE, output=output_directory)
    assert [result.faults for result in results] == [[]] * len(PRECISIONS)
    return {precision: output_directory / f"toled-photo-{ODD_SIZE}-{precision}.tflite" for precision in PRECISIONS}


@pytest.fixture
def photo_source():
    return ExportSource(TOLED, "photo", ODD_SIZE)


@pytest.fixture
def capture():
    return simulate_capture(ODD_SIZE)


def test_int8_file_matches_simulated_int8_in_a_plain_interpreter(photo_paths, photo_source, capture):
    network = photo_source.network
    simulate_int8(network)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, Conv):
                # Stored in FP16, a kernel is up to 0.06 quantization steps away from its int8 values.
                scale = compute_kernel_scale(layer.get_kernel())
                layer.set_kernel((layer.get_kernel() / scale).round() * scale)
        expected = network(to_tensor(capture), *photo_source.conditioning_maps).clamp(0, 1)
    run_file = Interpreter(str(photo_paths["int8"])).get_signature_runner()
    actual = run_file(capture=capture[None])["restored"][0]
    assert actual.dtype == np.uint8
    assert compute_psnr(actual, to_pixels(expected)) > 48


@pytest.mark.parametrize(("precision", "min_psnr"), [("fp16", 55), ("fp32", 90), ("w8a16", 70)])
def test_float_io_file_matches_pytorch_in_a_plain_interpreter(photo_paths, photo_source, capture, precision, min_psnr):
    expected = photo_source.network(to_tensor(capture), *photo_source.conditioning_maps).clamp(0, 1)
    run_file = Interpreter(str(photo_paths[precision])).get_signature_runner()
    actual = run_file(capture=(capture[None] / 255).astype(np.float32))["restored"][0]
    assert compute_psnr(255 * actual, 255 * expected[0].permute(1, 2, 0).numpy()) > min_psnr


def test_fp16_saves_two_bytes_per_parameter(photo_paths, photo_source):
    parameter_count = sum(parameter.numel() for parameter in photo_source.network.parameters())
    saved_bytes = photo_paths["fp32"].stat().st_size - photo_paths["fp16"].stat().st_size
    assert saved_bytes == pytest.approx(2 * parameter_count, rel=0.02)


def test_metadata_identifies_the_source(photo_paths):
    _, metadata = read_model(photo_paths["fp16"])
    assert (metadata.panel, metadata.network, metadata.size) == ("toled", "photo", ODD_SIZE)
    assert metadata.weights_sha256 == TOLED.read_weights_header("photo").sha256
    assert metadata.signature.baseline == "capture"
    assert "research" in metadata.licences[0]


def test_int8_graph_has_only_integer_tensors_and_common_operators(photo_paths):
    interpreter = Interpreter(str(photo_paths["int8"]))
    assert {operator["op_name"] for operator in interpreter._get_ops_details()} == {
        *("DEQUANTIZE", "QUANTIZE", "PAD", "SLICE"),
        *("SPACE_TO_DEPTH", "RESIZE_BILINEAR", "MUL", "ADD", "CONV_2D", "DEPTH_TO_SPACE"),
    }
    tensors = interpreter.get_tensor_details()
    other_names = [tensor["name"] for tensor in tensors if tensor["dtype"] not in (np.uint8, np.int8, np.int32)]
    assert other_names == ["frame/capture/float", "frame/restored/float"]
    assert max(len(tensor["shape"]) for tensor in tensors) == 4


def test_int8_file_has_the_trained_quantization_params(photo_paths, photo_source):
    tensors = Interpreter(str(photo_paths["int8"])).get_tensor_details()
    stored_params = [tensor["quantization"] for tensor in tensors]
    quantizers = get_fake_quantizers(photo_source.network).values()
    trained_params = [quantizer.get_quantization_params() for quantizer in quantizers]
    expected = {(np.float32(scale), zero_point) for scale, zero_point in trained_params}
    assert len(expected) > 40
    assert expected <= {(np.float32(scale), zero_point) for scale, zero_point in stored_params}


def test_int8_file_has_the_trained_kernels(photo_paths, photo_source):
    interpreter = Interpreter(str(photo_paths["int8"]))
    stored_kernels = {
        interpreter.get_tensor(tensor["index"]).tobytes()
        for tensor in interpreter.get_tensor_details()
        if len(tensor["quantization_parameters"]["scales"]) > 1 and tensor["dtype"] == np.int8
    }
    for module in photo_source.network.modules():
        if isinstance(module, Conv):
            kernel = module.get_kernel()
            integers = (127 * kernel / kernel.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-4)).round()
            assert integers.permute(0, 2, 3, 1).to(torch.int8).numpy().tobytes() in stored_kernels


def test_reshaped_file_equals_a_conversion_at_that_size(capture):
    from underglass.export.conversion.converter import convert_network

    size = Size(512, 448)
    source = ExportSource(TOLED, "preview", size)
    converted = Graph(convert_network(source.network, source.conditioning_maps, size))
    set_precision(converted, source.network, "int8")
    converted.set_metadata(replace(builder.create_metadata(source, "int8"), size=size))
    contents = [
        reshape_model(content, TOLED.flat_field, source.sensor_roi)
        for content in (converted.to_bytes(), build_toled_file("preview", "int8", ODD_SIZE))
    ]
    shapes = [sorted(list(tensor.shape) for tensor in Graph(content).tensors) for content in contents]
    assert shapes[0] == shapes[1]
    crop = capture.repeat(2, 0)[: size.height, : size.width]
    expected = underglass.restore(crop, panel="toled", network="preview", faces=False)
    for content in contents:
        np.testing.assert_array_equal(ImageModel(content)(crop), expected)


def test_reshaping_and_reshaping_back_gives_the_same_bytes(photo_paths):
    content = photo_paths["w8a16"].read_bytes()
    reshaped = reshape_model(content, TOLED.flat_field, resolve_sensor_roi(Size(64, 64), TOLED.sensor))
    assert reshape_model(reshaped, TOLED.flat_field, resolve_sensor_roi(ODD_SIZE, TOLED.sensor)) == content


def test_restore_runs_a_float_file_at_another_size(photo_paths, capture):
    crop = capture[:200]
    fp32_output = underglass.restore(crop, panel="toled", model=photo_paths["fp32"])
    for precision in ("fp16", "w8a16"):
        assert compute_psnr(underglass.restore(crop, panel="toled", model=photo_paths[precision]), fp32_output) > 52
    assert 40 < compute_psnr(fp32_output, underglass.restore(crop, panel="toled")) < 60


def test_converter_still_transposes_in_depth_to_space():
    """When this fails, the block operators in `export/conversion/custom_ops.py` can be removed."""
    import litert_torch

    module = litert_torch.to_channel_last_io(torch.nn.PixelShuffle(2), args=[0], outputs=[0]).eval()
    graph = Graph(litert_torch.convert(module, (torch.zeros(1, 8, 8, 12),)).model_content())
    assert "TRANSPOSE" in map(graph.get_operator_name, graph.operators)


def test_litert_still_lacks_int16_space_to_depth(monkeypatch):
    """When this fails, the int16 rewrites in `export/conversion/integer_rewrites.py` can be removed."""
    monkeypatch.setattr("underglass.export.conversion.integer_rewrites._REWRITES", {})
    source = ExportSource(TOLED, "preview", Size(64, 64))
    with pytest.raises(underglass.UnderglassError, match="SPACE_TO_DEPTH"):
        ImageModel(builder.build_tflite(source, builder.create_metadata(source, "w8a16")))
