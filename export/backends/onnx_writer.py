"""Write a .tflite graph as an ONNX model.

An integer graph becomes a QDQ model: float operators between QuantizeLinear and DequantizeLinear nodes. Its
activations are unsigned, as Hexagon requires.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...artifacts.model_metadata import METADATA_KEY, ModelMetadata
from ...artifacts.signature import TensorSpec
from ...runtime.tflite.graph import Graph
from .translator import GraphTranslator, UnsignedQuantization, format_translated_metadata

_OPSET = 17
_INT16_OPSET = 21
"""The first with 16-bit quantization. Many tools do not read it yet, so it is used only where it is needed."""
_RENAMED_OPERATORS = {"MAXIMUM": "Max", "MINIMUM": "Min", "LOGISTIC": "Sigmoid"}
"""The elementwise operators whose ONNX name is not the TFLite name in title case."""


def write_onnx(path: Path, graph: Graph, metadata: ModelMetadata) -> None:
    """Write the result of `translate_to_onnx(graph, metadata)` to `path`."""
    path.write_bytes(translate_to_onnx(graph, metadata).SerializeToString())


def translate_to_onnx(graph: Graph, metadata: ModelMetadata) -> onnx.ModelProto:
    """Return the .tflite `graph` as an ONNX model that embeds `metadata`.

    Raises:
        ModelError: An operator has no translation.
    """
    signature = metadata.signature
    writer = _OnnxWriter({spec.name for spec in (*signature.inputs, *signature.outputs)})
    GraphTranslator(graph, writer).translate_graph(metadata)
    has_int16 = metadata.precision == "w8a16" or bool(metadata.wide)
    opset = helper.make_opsetid("", _INT16_OPSET if has_int16 else _OPSET)
    onnx_graph = helper.make_graph(writer.nodes, metadata.network, writer.inputs, writer.outputs, writer.initializers)
    model = helper.make_model_gen_version(onnx_graph, opset_imports=[opset], producer_name="underglass")
    helper.set_model_props(model, {METADATA_KEY: format_translated_metadata(metadata, compute_checksum(model))})
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def compute_checksum(model: onnx.ModelProto) -> int:
    """Return the CRC-32 of the initializers of `model`."""
    return zlib.crc32(b"".join(tensor.raw_data for tensor in model.graph.initializer))


class _OnnxWriter:
    """A `BackendWriter` whose tensors are the names of ONNX values."""

    def __init__(self, reserved_names: set[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self._used_names = reserved_names

    def add_input(self, spec: TensorSpec, shape: Sequence[int], quantization: UnsignedQuantization | None) -> str:
        self.inputs.append(_make_value_info(spec, shape, quantization))
        if quantization is None:
            return spec.name
        return self._add_node("DequantizeLinear", spec.name, *self._add_quantization_params(quantization))

    def add_output(
        self, spec: TensorSpec, x: str, shape: Sequence[int], quantization: UnsignedQuantization | None
    ) -> None:
        if quantization:
            # The output stays uint8, so the last DequantizeLinear is removed.
            self.nodes.pop()
        self.nodes[-1].output[0] = spec.name
        self.outputs.append(_make_value_info(spec, shape, quantization))

    def add_activation(self, x: str, name: str, quantization: UnsignedQuantization | None) -> str:
        if quantization:
            params = self._add_quantization_params(quantization)
            quantized = self._add_node("QuantizeLinear", x, *params)
            self._add_node("DequantizeLinear", quantized, *params)
        while name in self._used_names:
            name += "'"
        self._used_names.add(name)
        self.nodes[-1].output[0] = name
        return name

    def add_constant(self, values: np.ndarray, scales: np.ndarray | None = None, zero_point: int = 0) -> str:
        if scales is None:
            return self._add_initializer(values)
        if values.dtype != np.int32:
            # On a CPU without VNNI, ONNX Runtime's kernel for signed weights saturates, which costs about 6 dB.
            min_value = int(np.iinfo(values.dtype).min)
            values = (values.astype(np.int32) - min_value).astype(f"u{values.dtype}")
            zero_point -= min_value
        scales = scales.squeeze()
        scale_name = self._add_initializer(scales)
        zero_point_name = self._add_initializer(np.full(scales.shape, zero_point, values.dtype))
        values_name = self._add_initializer(values)
        attributes = {"axis": 0} if scales.ndim else {}
        return self._add_node("DequantizeLinear", values_name, scale_name, zero_point_name, **attributes)

    def add_elementwise(self, operator_name: str, *inputs: str) -> str:
        return self._add_node(_RENAMED_OPERATORS.get(operator_name, operator_name.title()), *inputs)

    def add_conv(self, x: str, kernel: str, bias: str, stride: int, dilation: int, padding: int, groups: int) -> str:
        return self._add_node(
            "Conv", x, kernel, bias, strides=[stride] * 2, dilations=[dilation] * 2, pads=[padding] * 4, group=groups
        )

    def add_resize(self, x: str, shape: Sequence[int]) -> str:
        sizes = self._add_int64_initializer(shape)
        return self._add_node("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode="half_pixel")

    def add_average_pool(self, x: str, side: int) -> str:
        return self._add_node("AveragePool", x, kernel_shape=[side] * 2, strides=[side] * 2)

    def add_global_mean(self, x: str) -> str:
        return self._add_node("GlobalAveragePool", x)

    def add_block_rearrangement(self, operator_name: str, x: str, block_size: int) -> str:
        return self._add_node(operator_name.title().replace("_", ""), x, blocksize=block_size)

    def add_transpose(self, x: str, permutation: Sequence[int]) -> str:
        return self._add_node("Transpose", x, perm=permutation)

    def add_reshape(self, x: str, shape: Sequence[int]) -> str:
        return self._add_node("Reshape", x, self._add_int64_initializer(shape))

    def add_matmul(self, left: str, right: str) -> str:
        return self._add_node("MatMul", left, right)

    def add_softmax(self, x: str) -> str:
        return self._add_node("Softmax", x, axis=-1)

    def add_pad(self, x: str, paddings: np.ndarray) -> str:
        return self._add_node("Pad", x, self._add_int64_initializer(paddings.T.ravel()))

    def add_slice(self, x: str, begin: np.ndarray, size: np.ndarray) -> str:
        starts = self._add_int64_initializer(begin)
        ends = self._add_int64_initializer(begin + size)
        axes = self._add_int64_initializer(range(len(size)))
        return self._add_node("Slice", x, starts, ends, axes)

    def add_concat(self, inputs: Sequence[str], axis: int) -> str:
        return self._add_node("Concat", *inputs, axis=axis)

    def _add_quantization_params(self, quantization: UnsignedQuantization) -> tuple[str, str]:
        scale, zero_point = quantization.params
        scale_name = self._add_initializer(np.array(scale, np.float32))
        zero_point_name = self._add_initializer(np.array(zero_point, f"uint{quantization.bit_width}"))
        return scale_name, zero_point_name

    def _add_int64_initializer(self, values: Any) -> str:
        return self._add_initializer(np.array(values, np.int64))

    def _add_initializer(self, values: np.ndarray) -> str:
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(values, name))
        return name

    def _add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        node_name = f"{op_type}{len(self.nodes)}"
        output_name = f"{node_name}/y"
        self.nodes.append(helper.make_node(op_type, inputs, [output_name], node_name, **attributes))
        return output_name


def _make_value_info(
    spec: TensorSpec, shape: Sequence[int], quantization: UnsignedQuantization | None
) -> onnx.ValueInfoProto:
    element_type = onnx.TensorProto.UINT8 if quantization else onnx.TensorProto.FLOAT
    return helper.make_tensor_value_info(spec.name, element_type, shape)
