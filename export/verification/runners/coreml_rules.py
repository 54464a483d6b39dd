"""The structural rules of MIL.proto, Model.proto and FeatureTypes.proto, checked on a saved ML Program.

coremltools' loader checks each operation against its definition, but accepts programs that break these rules.
Each `_check_` function yields one message per violation. MIL is Core ML's intermediate language.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import coremltools as ct
from coremltools.converters.mil.mil.passes.defs.preprocess import NameSanitizer
from coremltools.proto import MIL_pb2
from coremltools.proto.FeatureTypes_pb2 import ArrayFeatureType, ImageFeatureType

from .coreml_package import CoremlPackage

MAIN_FUNCTION = "main"
OPSET_VERSIONS = {opset: version for version, opset in ct._OPSET.items() if version >= ct.target.iOS15}
"""The first specification version of each opset of an ML Program."""
_PROGRAM_VERSION = 1
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_@]*")
_ARRAY_TYPES = {
    ArrayFeatureType.FLOAT16: MIL_pb2.FLOAT16,
    ArrayFeatureType.FLOAT32: MIL_pb2.FLOAT32,
    ArrayFeatureType.DOUBLE: MIL_pb2.FLOAT64,
    ArrayFeatureType.INT32: MIL_pb2.INT32,
}
_IMAGE_TYPES = {
    ImageFeatureType.RGB: (MIL_pb2.FLOAT32, 3),
    ImageFeatureType.BGR: (MIL_pb2.FLOAT32, 3),
    ImageFeatureType.GRAYSCALE: (MIL_pb2.FLOAT32, 1),
    ImageFeatureType.GRAYSCALE_FLOAT16: (MIL_pb2.FLOAT16, 1),
}
"""The data type and channel count of the tensor for each colour space."""

_Scope = dict[str, Any]
"""The `TensorType` message of each name that is defined."""


def find_program_errors(package: CoremlPackage) -> list[str]:
    """Return one message for each violation of a rule by the model in `package`."""
    model = package.model
    if model.WhichOneof("Type") != "mlProgram":
        return [f"the model type is {model.WhichOneof('Type')}, expected mlProgram"]
    program = model.mlProgram
    errors = list(_check_identifiers([*program.functions, *program.attributes]))
    if program.version != _PROGRAM_VERSION:
        errors.append(f"the program version is {program.version}, expected {_PROGRAM_VERSION}")
    if MAIN_FUNCTION not in program.functions:
        errors.append(f"there is no function {MAIN_FUNCTION!r}")
    for name in sorted(program.functions):
        errors += _check_opset(program.functions[name], model.specificationVersion)
        errors += _check_function(program.functions[name], package, is_main=name == MAIN_FUNCTION)
    return list(dict.fromkeys(errors))


def _check_opset(function: Any, specification_version: int) -> Iterator[str]:
    opset = function.opset
    if opset not in function.block_specializations:
        yield f"opset {opset!r} has no block specialization"
    if opset not in OPSET_VERSIONS:
        yield f"opset {opset!r} is unknown, expected one of {', '.join(OPSET_VERSIONS)}"
        return
    min_version = OPSET_VERSIONS[opset]
    max_version = max(OPSET_VERSIONS.values())
    if not min_version <= specification_version <= max_version:
        yield (
            f"the specification version is {specification_version}, expected {min_version} to {max_version} for {opset}"
        )


def _check_function(function: Any, package: CoremlPackage, is_main: bool) -> Iterator[str]:
    description = package.model.description
    input_types: _Scope = {}
    yield from _check_identifiers([*function.block_specializations, *function.attributes])
    yield from _define_names(function.inputs, input_types)
    if is_main:
        yield from _check_features("input", description.input, input_types)
    for opset in sorted(function.block_specializations):
        block = function.block_specializations[opset]
        scope = dict(input_types)
        yield from _check_block(block, scope, package)
        # Every specialization has to have the outputs of the description, and so those of the others.
        if is_main and scope.keys() >= set(block.outputs):
            yield from _check_features("output", description.output, {name: scope[name] for name in block.outputs})


def _check_block(block: Any, scope: _Scope, package: CoremlPackage) -> Iterator[str]:
    """Check `block`, which can read the names in `scope`, and add its definitions to `scope`."""
    yield from _check_identifiers(block.attributes)
    yield from _define_names(block.inputs, scope)
    for operation in block.operations:
        label = f"{operation.type} {', '.join(repr(output.name) for output in operation.outputs)}"
        yield from _check_identifiers([*operation.inputs, *operation.attributes])
        values = list(operation.attributes.values())
        for parameter in sorted(operation.inputs):
            for binding in operation.inputs[parameter].arguments:
                if binding.HasField("value"):
                    values.append(binding.value)
                elif binding.name not in scope:
                    yield f"{label} reads {binding.name!r} before it is defined"
        for value in values:
            if value.HasField("blobFileValue") and (error := package.find_blob_error(value)):
                yield f"{label} {error}"
        yield from _check_constant_type(operation, label)
        for nested_block in operation.blocks:
            yield from _check_block(nested_block, dict(scope), package)
        yield from _define_names(operation.outputs, scope)
    for name in block.outputs:
        if name not in scope:
            yield f"the block output {name!r} is not defined"


def _define_names(definitions: Iterable[Any], scope: _Scope) -> Iterator[str]:
    """Check each `NamedValueType` of `definitions`, and add it to `scope`."""
    for definition in definitions:
        name = definition.name
        tensor_type = definition.type.tensorType
        yield from _check_identifiers([name])
        # coremltools keeps the keywords of MIL's text syntax inside this method, which renames them.
        if name.isascii() and name.isidentifier() and NameSanitizer().sanitize_name(name) != name:
            yield f"the name {name!r} is a reserved word"
        if name in scope:
            yield f"the name {name!r} is defined more than once"
        if tensor_type.rank >= 0 and tensor_type.rank != len(tensor_type.dimensions):
            yield f"{name!r} has rank {tensor_type.rank} and {len(tensor_type.dimensions)} dimensions"
        scope[name] = tensor_type


def _check_identifiers(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if not _IDENTIFIER.fullmatch(name):
            yield f"{name!r} is not an identifier, expected {_IDENTIFIER.pattern}"


def _check_constant_type(operation: Any, label: str) -> Iterator[str]:
    """Check the declared type of a constant, which coremltools' loader replaces with the type of the value."""
    types = {name: value.type.tensorType for name, value in operation.attributes.items()}
    if operation.type == "const" and "val" in types:
        data_type = types["val"].dataType
        shape = _get_shape(types["val"])
    elif operation.type == "constexpr_affine_dequantize" and types.keys() >= {"scale", "quantized_data"}:
        data_type = types["scale"].dataType
        shape = _get_shape(types["quantized_data"])
    else:
        return
    for output in operation.outputs:
        declared = output.type.tensorType
        if (declared.dataType, _get_shape(declared)) != (data_type, shape):
            declared_text = _format_type(declared.dataType, _get_shape(declared))
            yield f"{label} is declared as {declared_text}, and its value is {_format_type(data_type, shape)}"


def _check_features(direction: str, features: Sequence[Any], tensor_types: Mapping[str, Any]) -> Iterator[str]:
    """Compare the model description's input or output `features` with the main function's."""
    names = sorted(feature.name for feature in features)
    if names != sorted(tensor_types):
        yield f"the model description has the {direction}s {names}, and the function has {sorted(tensor_types)}"
        return
    for feature in features:
        data_type, shape = _get_feature_tensor_type(feature.type)
        function_type = tensor_types[feature.name]
        function_shape = _get_shape(function_type)
        if data_type != function_type.dataType or not _is_shape_compatible(shape, function_shape):
            yield (
                f"the {direction} {feature.name!r} is {_format_type(data_type, shape)} in the model description and "
                f"{_format_type(function_type.dataType, function_shape)} in the function"
            )


def _get_feature_tensor_type(feature_type: Any) -> tuple[int, list[int]]:
    """Return the MIL data type and shape for a `FeatureType`. The type is `UNUSED_TYPE` if no tensor can hold it."""
    if feature_type.HasField("imageType"):
        image = feature_type.imageType
        data_type, channel_count = _IMAGE_TYPES.get(image.colorSpace, (MIL_pb2.UNUSED_TYPE, 0))
        return data_type, [1, channel_count, image.height, image.width]
    array = feature_type.multiArrayType
    return _ARRAY_TYPES.get(array.dataType, MIL_pb2.UNUSED_TYPE), list(array.shape)


def _is_shape_compatible(feature_shape: Sequence[int], function_shape: Sequence[int | None]) -> bool:
    # An output whose size follows that of a flexible input has no shape in the model description.
    if not feature_shape:
        return None in function_shape
    if len(feature_shape) != len(function_shape):
        return False
    return all(size in (None, expected) for size, expected in zip(function_shape, feature_shape, strict=True))


def _get_shape(tensor_type: Any) -> list[int | None]:
    return [size.constant.size if size.HasField("constant") else None for size in tensor_type.dimensions]


def _format_type(data_type: int, shape: Sequence[int | None]) -> str:
    name = MIL_pb2.DataType.Name(data_type) if data_type in MIL_pb2.DataType.values() else data_type
    return f"{name} {list(shape)}"
