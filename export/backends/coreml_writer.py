"""Write a .tflite graph as a Core ML package: an ML Program that computes in FP16, with images as RGB image features.

The program is built in MIL, Core ML's intermediate language. An int8 activation becomes a pair of quantize and
dequantize operations.
"""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, types

from ...artifacts.model_metadata import METADATA_KEY, ModelMetadata
from ...artifacts.signature import TensorSpec
from ...runtime.tflite.graph import Graph
from .translator import TO_NCHW, GraphTranslator, UnsignedQuantization, format_translated_metadata

RENAMED_LAYERS_KEY = f"{METADATA_KEY}.renamed_layers"
"""The metadata entry that maps a layer's name to its variable, where that is not `to_identifier` of the name."""
_DEPLOYMENT_TARGET = ct.target.iOS17
"""The first with quantized activations."""
_RENAMED_OPERATORS = {"DIV": "real_div", "LOGISTIC": "sigmoid"}
"""The elementwise operators whose MIL name is not the TFLite name in lower case."""


def write_coreml(path: Path, graph: Graph, metadata: ModelMetadata) -> None:
    """Write the .tflite `graph` to the .mlpackage directory `path`, and embed `metadata`.

    Raises:
        ModelError: An operator has no translation.
    """
    signature = metadata.signature
    input_shapes = _get_input_shapes(graph)
    placeholders = {spec.name: mb.placeholder(input_shapes[spec.name], types.fp32) for spec in signature.inputs}
    program = Program()
    with Function(placeholders, opset_version=_DEPLOYMENT_TARGET) as function:
        writer = _MilWriter(function)
        GraphTranslator(graph, writer).translate_graph(metadata)
    function.set_output_types([ct.ImageType(spec.name, channel_first=True) for spec in signature.outputs])
    program.add_function("main", function)
    # The program is in its final form already, and Apple's optimizations would rename and fuse its layers.
    # One pass has to stay: a layer can have the name of an input, the output, or a variable that coremltools adds.
    pipeline = ct.PassPipeline(["common::dedup_op_and_var_names"], "unique_names")
    model = ct.convert(
        program,
        inputs=[_create_input_type(spec, input_shapes[spec.name]) for spec in signature.inputs],
        minimum_deployment_target=_DEPLOYMENT_TARGET,
        pass_pipeline=pipeline,
        skip_model_load=True,
    )
    checksum = compute_checksum(Path(model.weights_dir))
    model.user_defined_metadata[METADATA_KEY] = format_translated_metadata(metadata, checksum)
    model.user_defined_metadata[RENAMED_LAYERS_KEY] = json.dumps(writer.get_renamed_layers())
    model.short_description = f"{metadata.network} for the panel {metadata.panel}, in {metadata.precision}"
    model.license = " ".join(metadata.licences)
    model.save(str(path))


def compute_checksum(weights_directory: Path) -> int:
    """Return the CRC-32 of the weight files in a package's `weights_directory`."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(weights_directory.glob("*.bin"))))


def to_identifier(layer_name: str) -> str:
    """Return the name that the variable of `layer_name` has, unless that is taken or reserved."""
    return re.sub(r"\W", "_", layer_name)


def _get_input_shapes(graph: Graph) -> Mapping[str, list[int]]:
    """Return the shape of each input of `graph` by name, an image as NCHW."""
    input_indices, _ = graph.get_io_tensors()
    shapes = {}
    for name, index in input_indices.items():
        shape = graph.get_shape(index)
        shapes[name] = [shape[axis] for axis in TO_NCHW] if len(shape) == 4 else shape
    return shapes


def _create_input_type(spec: TensorSpec, shape: Sequence[int]) -> Any:
    if spec.kind == "picture":
        return ct.ImageType(spec.name, shape, scale=1 / 255)
    return ct.TensorType(spec.name, shape, dtype=np.float32)


class _MilWriter:
    """A `BackendWriter` whose tensors are the variables of `function`, or arrays for constants."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._layer_variables: dict[str, Any] = {}

    def get_renamed_layers(self) -> dict[str, str]:
        """Return the content of `RENAMED_LAYERS_KEY`. `ct.convert` renames variables in place, so call it first."""
        names = {layer_name: variable.name for layer_name, variable in self._layer_variables.items()}
        return {layer_name: name for layer_name, name in names.items() if name != to_identifier(layer_name)}

    def add_input(self, spec: TensorSpec, shape: Sequence[int], quantization: UnsignedQuantization | None) -> Any:
        fp16_input = mb.cast(x=self._function.inputs[spec.name], dtype="fp16")
        return self.add_activation(fp16_input, f"{spec.name}/fp16", quantization)

    def add_output(
        self, spec: TensorSpec, x: Any, shape: Sequence[int], quantization: UnsignedQuantization | None
    ) -> None:
        code_values = mb.mul(x=mb.cast(x=x, dtype="fp32"), y=np.float32(255))
        self._function.set_outputs([mb.round(x=code_values, name=spec.name)])

    def add_activation(self, x: Any, name: str, quantization: UnsignedQuantization | None) -> Any:
        # What the other formats keep in int16 stays in FP16.
        if quantization and quantization.bit_width == 8:
            scale = np.float16(quantization.params.scale)
            zero_point = np.int8(quantization.params.zero_point - 128)
            quantized = mb.quantize(input=x, output_dtype="int8", scale=scale, zero_point=zero_point)
            x = mb.dequantize(input=quantized, scale=scale, zero_point=zero_point)
        # A conversion to int16 adds no operation, so its result is a variable that has a layer's name already.
        if x not in self._layer_variables.values():
            x.set_name(to_identifier(name))
        self._layer_variables[name] = x
        return x

    def add_constant(self, values: np.ndarray, scales: np.ndarray | None = None, zero_point: int = 0) -> Any:
        if scales is None:
            return values.astype(np.float16)
        if values.dtype != np.int8 or not values.ndim:
            return ((values.astype(float) - zero_point) * scales.squeeze()).astype(np.float16)
        scales = scales.astype(np.float16)
        return mb.constexpr_affine_dequantize(
            quantized_data=np.ascontiguousarray(values),
            axis=0,
            scale=scales if len(scales) > 1 else scales[0],
            zero_point=np.int8(zero_point),
        )

    def add_elementwise(self, operator_name: str, *inputs: Any) -> Any:
        build_operation = getattr(mb, _RENAMED_OPERATORS.get(operator_name, operator_name.lower()))
        arguments = dict(zip(("x", "y"), inputs, strict=False))
        return build_operation(**arguments)

    def add_conv(self, x: Any, kernel: Any, bias: Any, stride: int, dilation: int, padding: int, groups: int) -> Any:
        return mb.conv(
            x=x,
            weight=kernel,
            bias=np.atleast_1d(bias),
            pad_type="custom",
            strides=[stride] * 2,
            dilations=[dilation] * 2,
            pad=[padding] * 4,
            groups=groups,
        )

    def add_resize(self, x: Any, shape: Sequence[int]) -> Any:
        _, _, height, width = shape
        return mb.resize_bilinear(
            x=x, sampling_mode="UNALIGN_CORNERS", target_size_height=height, target_size_width=width
        )

    def add_average_pool(self, x: Any, side: int) -> Any:
        return mb.avg_pool(x=x, kernel_sizes=[side] * 2, strides=[side] * 2, pad_type="valid")

    def add_global_mean(self, x: Any) -> Any:
        return mb.reduce_mean(x=x, axes=[2, 3], keep_dims=True)

    def add_block_rearrangement(self, operator_name: str, x: Any, block_size: int) -> Any:
        return getattr(mb, operator_name.lower())(x=x, block_size=block_size)

    def add_transpose(self, x: Any, permutation: Sequence[int]) -> Any:
        return mb.transpose(x=x, perm=list(permutation))

    def add_reshape(self, x: Any, shape: Sequence[int]) -> Any:
        return mb.reshape(x=x, shape=shape)

    def add_matmul(self, left: Any, right: Any) -> Any:
        return mb.matmul(x=left, y=right)

    def add_softmax(self, x: Any) -> Any:
        return mb.softmax(x=x, axis=-1)

    def add_pad(self, x: Any, paddings: np.ndarray) -> Any:
        return mb.pad(x=x, pad=paddings.ravel(), constant_val=np.float16(0))

    def add_slice(self, x: Any, begin: np.ndarray, size: np.ndarray) -> Any:
        return mb.slice_by_size(x=x, begin=begin, size=size.astype(np.int32))

    def add_concat(self, inputs: Sequence[Any], axis: int) -> Any:
        return mb.concat(values=inputs, axis=axis)
