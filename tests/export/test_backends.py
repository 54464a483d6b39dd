"""Files that are translated to ONNX and Core ML, and the interpreter that stands in for Apple's runtime."""

import json
from functools import cache

import coremltools as ct
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, types
from PIL import Image

from underglass.export.conversion.builder import create_metadata
from underglass.export.conversion.source import ExportSource
from underglass.export.exporter import write_verified_file
from underglass.export.formats import COREML, ONNX, TFLITE, load_runner
from underglass.export.verification.reference import FloatReference
from underglass.export.verification.runners import coreml_runner
from underglass.export.verification.runners.mil_interpreter import evaluate_function
from underglass.imaging.metrics import compute_psnr
from underglass.model.layers.traversal import get_fake_quantizers
from underglass.tests.export.helpers import ODD_SIZE, PREVIEW_ODD_SIZE, TOLED, simulate_capture

MIL_INPUT = np.random.default_rng(0).standard_normal((1, 4, 6, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def get_reference():
    """A function that returns one shared `FloatReference` per network."""

    @cache
    def create_reference(network_name):
        size = PREVIEW_ODD_SIZE if network_name == "preview" else ODD_SIZE
        return FloatReference(ExportSource(TOLED, network_name, size))

    return create_reference


@pytest.fixture(scope="module")
def export_preview(get_reference, tmp_path_factory):
    """A function that returns the path of a verified file of `preview`, which it exports once."""
    output_directory = tmp_path_factory.mktemp("backends")

    @cache
    def export_file(export_format, precision):
        path = output_directory / f"{precision}{export_format.suffix}"
        assert export_and_verify(get_reference("preview"), export_format, precision, path).faults == []
        return path

    return export_file


def export_and_verify(reference, export_format, precision, path):
    return write_verified_file(export_format, path, reference, create_metadata(reference.source, precision)).result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network_name", "export_format", "precision", "min_agreement"),
    [
        ("dgformer", ONNX, "int8", 45),
        ("dgformer", COREML, "int8", 45),
        ("dgformer", TFLITE, "w8a16", 70),
        ("photo", ONNX, "int8", 45),
        ("photo", COREML, "fp16", 45),
    ],
    ids=lambda value: getattr(value, "suffix", value),
)
def test_network_passes_in_another_format(
    get_reference, single_test_image, tmp_path, network_name, export_format, precision, min_agreement
):
    """The stress set tests a network's ranges, which all formats share. `test_networks.py` runs it on these."""
    path = tmp_path / f"file{export_format.suffix}"
    result = export_and_verify(get_reference(network_name), export_format, precision, path)
    assert result.faults == []
    assert result.checks[0].agreement > min_agreement
    assert path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "min_psnr"), [("fp32", 90), ("int8", 45)])
def test_onnx_file_matches_pytorch_in_a_plain_session(export_preview, get_reference, precision, min_psnr):
    path = export_preview(ONNX, precision)
    onnx.checker.check_model(path, full_check=True)
    source = get_reference("preview").source
    nchw_capture = simulate_capture(PREVIEW_ODD_SIZE).transpose(2, 0, 1)[None]
    expected = 255 * source.network(torch.tensor(nchw_capture) / 255, *source.conditioning_maps).clamp(0, 1).numpy()
    model_input = nchw_capture if precision == "int8" else (nchw_capture / 255).astype(np.float32)
    (output,) = onnxruntime.InferenceSession(path).run(["restored"], {"capture": model_input})
    assert output.dtype == model_input.dtype
    actual = output if precision == "int8" else 255 * output
    assert compute_psnr(actual, expected) > min_psnr


@pytest.mark.slow
@pytest.mark.parametrize(("export_format", "scale_tolerance"), [(ONNX, 0), (COREML, 1e-3)], ids=["onnx", "coreml"])
def test_format_has_the_quantization_params_of_the_tflite_file(
    export_preview, get_reference, export_format, scale_tolerance
):
    tensors = Interpreter(str(export_preview(TFLITE, "int8"))).get_tensor_details()
    names = {name for name in get_fake_quantizers(get_reference("preview").source.network) if name.endswith("sum")}
    expected = {tensor["name"]: tensor["quantization"] for tensor in tensors if tensor["name"] in names}
    assert expected.keys() == names
    assert len(set(expected.values())) > 8
    actual = load_runner(export_preview(export_format, "int8")).read_quantizations(names)
    for name, (scale, zero_point) in expected.items():
        assert actual[name].params == (pytest.approx(scale, rel=scale_tolerance), zero_point + 128)


@pytest.mark.slow
def test_every_format_has_the_kernel_of_the_tflite_file(export_preview):
    interpreter = Interpreter(str(export_preview(TFLITE, "int8")))
    indices = {tensor["name"]: tensor["index"] for tensor in interpreter.get_tensor_details()}
    kernel = interpreter.get_tensor(indices["stem.first/kernel"]).transpose(0, 3, 1, 2)
    initializers = map(onnx.numpy_helper.to_array, onnx.load(export_preview(ONNX, "int8")).graph.initializer)
    assert any(np.array_equal(values, kernel.astype(int) + 128) for values in initializers)
    assert kernel.tobytes() in next(export_preview(COREML, "int8").rglob("weight.bin")).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("precision", COREML.precisions)
def test_coreml_package_maps_an_image_to_an_image(export_preview, precision):
    description = ct.utils.load_spec(str(export_preview(COREML, precision))).description
    for (feature,), name in ((description.input, "capture"), (description.output, "restored")):
        image = feature.type.imageType
        assert (feature.name, image.width, image.height, image.colorSpace) == (name, *PREVIEW_ODD_SIZE, image.RGB)
    metadata = json.loads(description.metadata.userDefined["underglass"])
    assert metadata["precision"] == precision
    assert metadata["signature"]["inputs"][0]["layout"] == "NCHW"


@pytest.mark.slow
def test_coreml_precisions_differ_in_their_quantization_operations(export_preview):
    operation_types = {}
    for precision in COREML.precisions:
        program = ct.utils.load_spec(str(export_preview(COREML, precision))).mlProgram
        (block,) = program.functions["main"].block_specializations.values()
        operation_types[precision] = {operation.type for operation in block.operations}
    assert operation_types["w8"] - operation_types["fp16"] == {"constexpr_affine_dequantize"}
    assert operation_types["int8"] - operation_types["w8"] == {"quantize", "dequantize"}


@pytest.mark.parametrize(("export_format", "alias"), [(COREML, "W8A8"), (ONNX, "qdq")], ids=["coreml", "onnx"])
def test_precision_alias_means_int8(export_format, alias):
    assert export_format.parse_precision(alias) == "int8"


@pytest.mark.parametrize(
    ("operation_type", "arguments"),
    [
        ("pad", {"pad": [0, 0, 0, 2, 1, 0, 0, 3], "constant_val": 0.0}),
        ("slice_by_size", {"begin": [0, 1, 2, 0], "size": [1, 2, 3, 8]}),
        ("reduce_mean", {"axes": [2, 3], "keep_dims": True}),
        ("relu", {}),
        ("softmax", {"axis": -1}),
        ("transpose", {"perm": [0, 2, 3, 1]}),
        ("matmul", {"y": MIL_INPUT, "transpose_y": True}),
    ],
)
def test_mil_interpreter_matches_the_constant_folding_of_coremltools(operation_type, arguments):
    build_operation = getattr(mb, operation_type)
    with Function({"x": mb.placeholder(MIL_INPUT.shape, types.fp32)}, opset_version=ct.target.iOS17) as function:
        function.set_outputs([build_operation(x=function.inputs["x"], **arguments)])
        expected = build_operation(x=MIL_INPUT, **arguments).val
    np.testing.assert_allclose(evaluate_function(function, {"x": MIL_INPUT}), expected, atol=1e-5)


@pytest.fixture(scope="module")
def fp16_package(export_preview):
    """Exported before `single_test_image` takes effect, which would reduce the shared reference."""
    return export_preview(COREML, "fp16")


@pytest.mark.slow
def test_verify_says_that_coreml_was_evaluated_in_pytorch(fp16_package, single_test_image, run_cli, monkeypatch):
    monkeypatch.setattr(coreml_runner, "HAS_APPLE_RUNTIME", False)
    assert "evaluated in PyTorch" in run_cli("verify", fp16_package).stdout


@pytest.mark.slow
def test_verify_uses_the_output_of_apples_runtime_on_macos(fp16_package, single_test_image, run_cli, monkeypatch):
    class BlackImageModel:
        def predict(self, inputs):
            assert (inputs["capture"].mode, inputs["capture"].size) == ("RGB", PREVIEW_ODD_SIZE)
            return {"restored": Image.new("RGBA", PREVIEW_ODD_SIZE)}

    monkeypatch.setattr(coreml_runner, "HAS_APPLE_RUNTIME", True)
    monkeypatch.setattr(coreml_runner.CoremlRunner, "_apple_model", BlackImageModel())
    result = run_cli("verify", fp16_package)
    result.assert_error("the output is black")
    assert "Apple's Core ML runtime" in result.stdout
