"""Each rule of Core ML's specification, against a saved package that breaks it."""

import json
import shutil
import struct
from functools import reduce

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol
from coremltools.proto import MIL_pb2, Model_pb2
from coremltools.proto.FeatureTypes_pb2 import ArrayFeatureType, ImageFeatureType

import underglass
from underglass.core.errors import ModelError
from underglass.core.geometry import Size
from underglass.export.backends.coreml_writer import RENAMED_LAYERS_KEY
from underglass.export.conversion.builder import build_tflite, create_metadata
from underglass.export.conversion.source import ExportSource
from underglass.export.formats import COREML, load_runner
from underglass.export.verification.runners.coreml_package import read_package
from underglass.export.verification.runners.coreml_rules import find_program_errors
from underglass.model.layers.traversal import get_fake_quantizers
from underglass.runtime.tflite.graph import Graph
from underglass.tests.export.helpers import TOLED

SIZE = Size(512, 256)
MODEL_PATH = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS_PATH = "Data/com.apple.CoreML/weights/weight.bin"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def valid_package(tmp_path_factory):
    source = ExportSource(TOLED, "preview", SIZE)
    path = tmp_path_factory.mktemp("coreml") / "valid.mlpackage"
    metadata = create_metadata(source, "w8")
    COREML.write_model(path, build_tflite(source, metadata), metadata)
    assert get_error(path) is None
    return path


@pytest.fixture
def package(valid_package, tmp_path):
    return shutil.copytree(valid_package, tmp_path / "corrupted.mlpackage")


def get_error(path):
    """Return what `verify` reports about the format of the package at `path`, whether or not it can run it."""
    try:
        return next(iter(load_runner(path).format_errors), None)
    except ModelError as error:
        return str(error)


class SavedProgram:
    """The parts of a package's protobuf that the tests corrupt. It is saved at the end of a `with` block."""

    def __init__(self, package):
        self.path = package / MODEL_PATH
        self.model = Model_pb2.Model.FromString(self.path.read_bytes())
        self.program = self.model.mlProgram
        self.function = self.program.functions["main"]
        self.block = self.function.block_specializations["CoreML7"]
        self.input = self.model.description.input[0]
        self.output = self.model.description.output[0]
        self.conv = self.find_operation("conv")
        self.kernel = self.find_operation("constexpr_affine_dequantize")
        self.kernel_data = self.kernel.attributes["quantized_data"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.path.write_bytes(self.model.SerializeToString())

    def find_operation(self, operation_type):
        return next(operation for operation in self.block.operations if operation.type == operation_type)

    def set_field(self, field_path, value):
        *parents, field_name = field_path.split(".")
        message = reduce(lambda parent, key: parent[int(key)] if key.isdigit() else getattr(parent, key), parents, self)
        setattr(message, field_name, value)

    def rename_variable(self, old_name, new_name):
        for operation in self.block.operations:
            bindings = [binding for argument in operation.inputs.values() for binding in argument.arguments]
            for message in (*bindings, *operation.outputs):
                if message.name == old_name:
                    message.name = new_name


@pytest.mark.parametrize(
    ("new_name", "expected"),
    [
        ("stem_second", "'stem_second' is defined more than once"),
        ("capture", "'capture' is defined more than once"),
        ("restored", "'restored' is defined more than once"),
        ("stem.first", "'stem.first' is not an identifier"),
        ("1st", "'1st' is not an identifier"),
        ("größe", "'größe' is not an identifier"),
        ("tensor", "'tensor' is a reserved word"),
    ],
)
def test_an_invalid_variable_name_is_reported(package, new_name, expected):
    with SavedProgram(package) as saved:
        saved.rename_variable("stem_first", new_name)
    assert expected in get_error(package)


@pytest.mark.parametrize(
    ("field_path", "value", "expected"),
    [
        ("model.specificationVersion", 7, "specification version is 7, expected 8 to"),
        ("model.specificationVersion", 99, "specification version is 99"),
        ("program.version", 2, "program version is 2"),
        ("function.opset", "CoreML6", "opset 'CoreML6' has no block specialization"),
        ("function.opset", "CoreML4", "opset 'CoreML4' is unknown"),
        ("input.name", "image", "has the inputs ['image'], and the function has ['capture']"),
        ("output.name", "image", "has the outputs ['image'], and the function has ['restored']"),
        ("input.type.imageType.width", 500, "input 'capture' is FLOAT32 [1, 3, 256, 500] in the model description"),
        ("output.type.imageType.height", 250, "output 'restored' is FLOAT32 [1, 3, 250, 512] in the model description"),
        ("output.type.imageType.colorSpace", ImageFeatureType.GRAYSCALE, "'restored' is FLOAT32 [1, 1, 256, 512]"),
        ("function.inputs.0.type.tensorType.dataType", MIL_pb2.FLOAT16, "FLOAT16 [1, 3, 256, 512] in the function"),
        ("conv.outputs.0.type.tensorType.rank", 3, "has rank 3 and 4 dimensions"),
        ("conv.outputs.0.type.tensorType.dataType", MIL_pb2.FLOAT32, "Mismatch between var types"),
        ("conv.outputs.0.type.tensorType.dimensions.1.constant.size", 7, "Mismatch between var types"),
        ("conv.type", "convolution", "op convolution not registered"),
        ("kernel.outputs.0.type.tensorType.dataType", MIL_pb2.FLOAT32, "is declared as FLOAT32"),
        ("block.operations.0.outputs.0.type.tensorType.dataType", MIL_pb2.INT8, "is declared as INT8"),
        ("kernel_data.blobFileValue.fileName", "@model_path/weights/other.bin", "not a file that the manifest lists"),
        ("kernel_data.blobFileValue.fileName", "weights/weight.bin", "not a file that the manifest lists"),
        ("kernel_data.blobFileValue.offset", 2**40, f"blob offset {2**40}, expected a multiple of 64 within"),
        ("kernel_data.blobFileValue.offset", 65, "blob offset 65, expected a multiple of 64"),
        ("kernel_data.blobFileValue.offset", 128, "weight.bin has no blob header"),
        ("kernel_data.type.tensorType.dataType", MIL_pb2.UINT8, "blob of data type 4, expected 3 for UINT8"),
        ("kernel_data.type.tensorType.dimensions.0.constant.size", 1, "bytes, expected"),
    ],
)
def test_an_invalid_field_is_reported(package, field_path, value, expected):
    with SavedProgram(package) as saved:
        saved.set_field(field_path, value)
    assert expected in get_error(package)


def replace_program(saved):
    saved.model.neuralNetwork.SetInParent()


def rename_main_function(saved):
    saved.program.functions["other"].CopyFrom(saved.function)
    del saved.program.functions["main"]


def add_invalid_attribute_key(saved):
    saved.conv.attributes["a-b"].CopyFrom(saved.conv.attributes["name"])


def read_later_variable(saved):
    saved.conv.inputs["x"].arguments[0].name = "head"


def return_undefined_variable(saved):
    saved.block.outputs[0] = "missing"


def return_variable_of_nested_block(saved):
    nested_operation = saved.conv.blocks.add().operations.add(type="const")
    nested_operation.outputs.add(name="nested")
    saved.block.outputs[0] = "nested"


def add_specialization_with_other_output(saved):
    other_block = saved.function.block_specializations["CoreML6"]
    other_block.CopyFrom(saved.block)
    other_block.outputs[0] = "head"


def describe_input_as_fp16_array(saved):
    saved.input.type.multiArrayType.CopyFrom(ArrayFeatureType(shape=[1, 3, 256, 512], dataType="FLOAT16"))


def describe_input_without_batch_axis(saved):
    saved.input.type.multiArrayType.CopyFrom(ArrayFeatureType(shape=[3, 256, 512], dataType="FLOAT32"))


def add_fp32_to_fp16(saved):
    saved.find_operation("add").inputs["y"].arguments[0].name = "capture"


def remove_required_argument(saved):
    del saved.conv.inputs["weight"]


def use_opset_without_quantized_weights(saved):
    saved.function.block_specializations["CoreML5"].CopyFrom(saved.block)
    del saved.function.block_specializations["CoreML7"]
    saved.function.opset = "CoreML5"


def corrupt_renamed_layers(saved):
    saved.model.description.metadata.userDefined[RENAMED_LAYERS_KEY] = "[]"


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (replace_program, "model type is neuralNetwork"),
        (rename_main_function, "no function 'main'"),
        (add_invalid_attribute_key, "'a-b' is not an identifier"),
        (read_later_variable, "reads 'head' before it is defined"),
        (return_undefined_variable, "block output 'missing' is not defined"),
        (return_variable_of_nested_block, "block output 'nested' is not defined"),
        (add_specialization_with_other_output, "the function has ['head']"),
        (describe_input_as_fp16_array, "FLOAT16 [1, 3, 256, 512] in the model description"),
        (describe_input_without_batch_axis, "FLOAT32 [3, 256, 512] in the model description"),
        (add_fp32_to_fp16, "must have the same data type"),
        (remove_required_argument, "weight"),
        (use_opset_without_quantized_weights, "No available version for constexpr_affine_dequantize"),
        (corrupt_renamed_layers, f"damaged metadata {RENAMED_LAYERS_KEY}"),
    ],
)
def test_an_invalid_structure_is_reported(package, corrupt, expected):
    with SavedProgram(package) as saved:
        corrupt(saved)
    assert expected in get_error(package)


@pytest.mark.parametrize(
    ("file_path", "corrupt", "expected"),
    [
        (WEIGHTS_PATH, lambda content: content[:-1], "outside weight.bin"),
        (WEIGHTS_PATH, lambda content: content[:4] + struct.pack("<I", 1) + content[8:], "version 1, expected 2"),
        (MODEL_PATH, lambda content: content[:1000], "model.mlmodel is not a Model protobuf"),
        ("Manifest.json", lambda content: content[:100], "Manifest.json: Input data was truncated"),
        ("Manifest.json", lambda content: content.replace(b'"1.0.0"', b'"2.0.0"'), "fileFormatVersion"),
        ("Manifest.json", lambda content: content.replace(b'"author"', b'"owner"'), "missing required field `author`"),
        ("Manifest.json", lambda content: content.replace(b"/weights", b"/other"), "not in its Data directory"),
        ("Manifest.json", lambda content: content.replace(b'Identifier": "', b'Identifier": "x'), "names no file"),
    ],
)
def test_an_invalid_file_of_the_package_is_reported(package, file_path, corrupt, expected):
    (package / file_path).write_bytes(corrupt((package / file_path).read_bytes()))
    assert expected in get_error(package)


def test_a_weight_file_must_be_in_the_manifest(package):
    manifest = json.loads((package / "Manifest.json").read_text())
    root = manifest["rootModelIdentifier"]
    manifest["itemInfoEntries"] = {root: manifest["itemInfoEntries"][root]}
    (package / "Manifest.json").write_text(json.dumps(manifest))
    assert "not a file that the manifest lists" in get_error(package)


def test_verify_rejects_a_package_without_a_manifest_in_one_line(package, run_cli):
    (package / "Manifest.json").unlink()
    run_cli("verify", package).assert_error("corrupted.mlpackage", "no Manifest.json")


def test_a_program_from_the_stock_converter_has_no_errors(tmp_path):
    """It has what ours lack: a flexible shape, FP16 inputs and outputs, and nested blocks."""
    input_specs = [mb.TensorSpec((1, get_new_symbol())), mb.TensorSpec((1,))]

    @mb.program(input_specs=input_specs, opset_version=ct.target.iOS17)
    def program(x, switch):
        is_positive = mb.squeeze(x=mb.greater(x=switch, y=0.0))
        return mb.cond(pred=is_positive, _true_fn=lambda: mb.relu(x=x), _false_fn=lambda: mb.abs(x=x))

    inputs = [ct.TensorType("x", (1, ct.RangeDim(1, 8)), np.float16), ct.TensorType("switch", (1,), np.float16)]
    model = ct.convert(program, inputs=inputs, minimum_deployment_target=ct.target.iOS17, skip_model_load=True)
    model.save(str(tmp_path / "stock.mlpackage"))
    assert find_program_errors(read_package(tmp_path / "stock.mlpackage")) == []


def test_verify_runs_and_fails_a_package_that_defines_a_name_twice(package, run_cli, single_test_image):
    with SavedProgram(package) as saved:
        saved.rename_variable("restored_1", "restored")
    result = run_cli("verify", package)
    result.assert_error("not a valid ML Program", "'restored' is defined more than once")
    assert "Agreement dB" in result.stdout


def test_export_fails_if_the_writer_defines_a_name_twice(single_test_image, monkeypatch, tmp_path):
    """The first release converted without the pass that makes names unique."""
    empty_pipeline = ct.PassPipeline.EMPTY
    monkeypatch.setattr(ct, "PassPipeline", lambda *_: empty_pipeline)
    (result,) = underglass.export_coreml(networks="preview", precisions="fp16", size=SIZE, output=tmp_path)
    assert "the package is not a valid ML Program: the name 'restored' is defined more than once" in result.faults
    assert not result.path.exists()


def test_layers_are_found_by_name_where_their_identifiers_are_taken_or_reserved(tmp_path):
    source = ExportSource(TOLED, "preview", SIZE)
    get_fake_quantizers(source.network)["merge.0.sum"].is_int16 = True
    metadata = create_metadata(source, "int8")
    graph = Graph(build_tflite(source, metadata))
    new_names = {"stem.first": "state", "stem.second": "stem_sum", "bypass": "cast.0", "head": "0.größe"}
    for tensor in graph.tensors:
        tensor.name = new_names.get(tensor.name.decode(), tensor.name.decode()).encode()
    COREML.write_model(tmp_path / "renamed.mlpackage", graph.to_bytes(), metadata)
    runner = load_runner(tmp_path / "renamed.mlpackage")
    assert not runner.format_errors
    # `stem.sum` collides with `stem_sum`, and `merge.0.narrow#2` is converted to 16 bits.
    names = {*new_names.values(), "stem.sum", "merge.0.narrow#2", "restored"}
    expected_scales = {
        graph.get_tensor_name(index): graph.get_quantization(index).scale
        for index in range(len(graph.tensors))
        if graph.get_tensor_name(index) in names
    }
    scales = {name: quantization.params.scale for name, quantization in runner.read_quantizations(names).items()}
    assert scales == pytest.approx(expected_scales, rel=1e-3)
    inputs = {source.signature.inputs[0]: np.zeros((SIZE.height, SIZE.width, 3), np.float32)}
    activations = runner.iter_activations(inputs, {*names, "merge.0.sum"}, simulate_fp16=False)
    assert {activation.name for activation in activations} == {*names, "merge.0.sum"}
