"""Translate a .tflite graph to another format, operator by operator.

The result has the same weights, quantization parameters, conditioning maps, padding and tensor names.
`GraphTranslator` walks the graph and converts feature maps from NHWC to NCHW. A `BackendWriter` emits the operators.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding

from ...artifacts.model_metadata import ModelMetadata
from ...artifacts.quantization_params import QuantizationParams
from ...artifacts.signature import TensorSpec
from ...core.errors import ModelError
from ...runtime.tflite.graph import Graph

TO_NCHW = (0, 3, 1, 2)
TO_NHWC = (0, 2, 3, 1)
CONVERSION_OPERATORS = {"QUANTIZE", "DEQUANTIZE"}
_DEPTHWISE_KERNEL_TO_OIHW = (3, 0, 1, 2)
_ELEMENTWISE_OPERATORS = {"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "ABS", "LOGISTIC", "RELU"}
_NCHW_OPERATORS = {
    "AVERAGE_POOL_2D",
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "DEPTH_TO_SPACE",
    "MAXIMUM",
    "MEAN",
    "MINIMUM",
    "RESIZE_BILINEAR",
    "SPACE_TO_DEPTH",
}
"""Always translated in NCHW."""
_TFLITE_LAYOUT_OPERATORS = {"RESHAPE", "BATCH_MATMUL", "SOFTMAX"}
"""Always translated in the axis order of the .tflite graph. Any other operator follows the layout of its inputs."""
TRANSLATABLE_OPERATORS = (
    _ELEMENTWISE_OPERATORS
    | _NCHW_OPERATORS
    | _TFLITE_LAYOUT_OPERATORS
    | CONVERSION_OPERATORS
    | {"PAD", "SLICE", "CONCATENATION"}
)
"""Each of them also runs on Hexagon and on the GPU delegate."""


@dataclass(frozen=True)
class UnsignedQuantization:
    """An activation's quantization, in a form that can be compared between formats.

    Attributes:
        params: The scale, and the zero point of the equivalent unsigned integer type.
        bit_width: 8 or 16.
    """

    params: QuantizationParams
    bit_width: int

    @classmethod
    def from_params(cls, dtype: Any, params: QuantizationParams) -> "UnsignedQuantization":
        """Return the quantization of a tensor of the signed or unsigned integer type `dtype` with `params`."""
        limits = np.iinfo(dtype)
        return cls(QuantizationParams(params.scale, params.zero_point - int(limits.min)), limits.bits)

    @property
    def max_magnitude(self) -> float:
        """The largest absolute real value that the tensor can hold."""
        scale, zero_point = self.params
        return scale * max(zero_point, 2**self.bit_width - 1 - zero_point)


def get_unsigned_quantization(graph: Graph, index: int) -> UnsignedQuantization | None:
    """Return the quantization of the tensor `index` of `graph`, or None if it is not an integer activation."""
    params = graph.get_quantization(index)
    if params is None:
        return None
    return UnsignedQuantization.from_params(graph.get_dtype(index), params)


class BackendWriter(Protocol):
    """Emits the operators of one format.

    Each `add_` method but `add_output` returns its result as a tensor of the writer's own type. Tensors hold real
    values, and feature maps are NCHW. A `quantization` of None means float.
    """

    def add_input(self, spec: TensorSpec, shape: Sequence[int], quantization: UnsignedQuantization | None) -> Any:
        """Declare the graph input `spec`, which has `shape` and `quantization`."""

    def add_output(
        self, spec: TensorSpec, x: Any, shape: Sequence[int], quantization: UnsignedQuantization | None
    ) -> None:
        """Make `x`, the last tensor that was added, the graph output `spec`, with `shape` and `quantization`."""

    def add_activation(self, x: Any, name: str, quantization: UnsignedQuantization | None) -> Any:
        """Quantize and dequantize `x`, the last tensor that was added, with `quantization`, and call it `name`."""

    def add_constant(self, values: np.ndarray, scales: np.ndarray | None = None, zero_point: int = 0) -> Any:
        """Store `values`. Integers have a `zero_point`, and `scales`: one, or one per index of their first axis."""

    def add_elementwise(self, operator_name: str, *inputs: Any) -> Any:
        """Apply the TFLite operator `operator_name` to one or two `inputs`."""

    def add_conv(self, x: Any, kernel: Any, bias: Any, stride: int, dilation: int, padding: int, groups: int) -> Any:
        """Convolve `x`. The arguments are those of `torch.nn.functional.conv2d`."""

    def add_resize(self, x: Any, shape: Sequence[int]) -> Any:
        """Resize `x` to `shape`, bilinearly with half-pixel centres."""

    def add_average_pool(self, x: Any, side: int) -> Any:
        """Average `x` over non-overlapping squares of `side` pixels."""

    def add_global_mean(self, x: Any) -> Any:
        """Average `x` over its height and width, keeping both axes."""

    def add_block_rearrangement(self, operator_name: str, x: Any, block_size: int) -> Any:
        """Apply `operator_name`, SPACE_TO_DEPTH or DEPTH_TO_SPACE, to `x` with `block_size`."""

    def add_transpose(self, x: Any, permutation: Sequence[int]) -> Any:
        """Reorder the axes of `x` by `permutation`."""

    def add_reshape(self, x: Any, shape: Sequence[int]) -> Any:
        """Reshape `x` to `shape`."""

    def add_matmul(self, left: Any, right: Any) -> Any:
        """Multiply the batches of matrices `left` and `right`."""

    def add_softmax(self, x: Any) -> Any:
        """Apply softmax along the last axis of `x`."""

    def add_pad(self, x: Any, paddings: np.ndarray) -> Any:
        """Pad `x` with zeros. `paddings` is (rank, 2): the count before and after each axis."""

    def add_slice(self, x: Any, begin: np.ndarray, size: np.ndarray) -> Any:
        """Slice `x`, with one start index in `begin` and one length in `size` per axis."""

    def add_concat(self, inputs: Sequence[Any], axis: int) -> Any:
        """Concatenate `inputs` along `axis`."""


def format_translated_metadata(metadata: ModelMetadata, crc32: int) -> str:
    """Return `metadata` as the JSON of a translated file, which has NCHW layouts and the checksum `crc32`."""

    def to_nchw(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        return tuple(replace(spec, layout="NCHW") if spec.layout == "NHWC" else spec for spec in specs)

    signature = metadata.signature
    signature = replace(signature, inputs=to_nchw(signature.inputs), outputs=to_nchw(signature.outputs))
    return replace(metadata, signature=signature, crc32=crc32).to_json().decode()


class GraphTranslator:
    """Passes each operator of `graph` to `writer`, and transposes a tensor only where its reader needs that."""

    def __init__(self, graph: Graph, writer: BackendWriter) -> None:
        self._graph = graph
        self._writer = writer
        self._tensors: dict[int, dict[bool, Any]] = {}
        """The writer's tensors for each computed tensor, by `is_nchw`. The first is the layout it was computed in."""
        self._aliases: dict[int, int] = {}
        """The source of each conversion that changes no value, by the conversion's output."""
        self._transposed_matrices: dict[int, Any] = {}

    def translate_graph(self, metadata: ModelMetadata) -> None:
        """Emit the inputs in the signature of `metadata`, all operators, and the outputs.

        Raises:
            ModelError: An operator or a fused activation function has no translation.
        """
        input_indices, output_indices = self._graph.get_io_tensors()
        for spec in metadata.signature.inputs:
            index = input_indices[spec.name]
            is_nchw = spec.kind != "boxes"
            tensor = self._writer.add_input(spec, self._get_shape(index, is_nchw), self._get_quantization(index))
            self._tensors[index] = {is_nchw: tensor}
        for operator in self._graph.operators:
            self._translate_operator(operator)
        for spec in metadata.signature.outputs:
            index = output_indices[spec.name]
            tensor = self._get_tensor(index, is_nchw=True)
            self._writer.add_output(spec, tensor, self._get_shape(index, is_nchw=True), self._get_quantization(index))

    def _translate_operator(self, operator: Any) -> None:
        operator_name = self._graph.get_operator_name(operator)
        input_index = operator.inputs[0]
        output_index = operator.outputs[0]
        quantization = self._get_quantization(output_index)
        is_conversion = operator_name in CONVERSION_OPERATORS
        if is_conversion and quantization in (None, self._get_quantization(self._resolve_alias(input_index))):
            self._aliases[output_index] = self._resolve_alias(input_index)
            return

        is_nchw = self._should_use_nchw(operator_name, operator)
        if is_conversion:
            output = self._get_tensor(input_index, is_nchw)
        else:
            output = self._emit_operator(operator_name, operator, is_nchw)
        name = self._graph.get_tensor_name(output_index)
        activation = getattr(operator.builtinOptions, "fusedActivationFunction", ActivationFunctionType.NONE)
        if activation not in (ActivationFunctionType.NONE, ActivationFunctionType.RELU):
            raise ModelError(f"the fused activation of {name} cannot be translated from TFLite; expected none or ReLU")
        # A quantized range that starts at 0 is a ReLU already.
        range_starts_at_zero = quantization is not None and quantization.params.zero_point == 0
        if activation == ActivationFunctionType.RELU and not range_starts_at_zero:
            linear_output = self._writer.add_activation(output, f"{name}/linear", quantization)
            output = self._writer.add_elementwise("RELU", linear_output)
        self._tensors[output_index] = {is_nchw: self._writer.add_activation(output, name, quantization)}

    def _should_use_nchw(self, operator_name: str, operator: Any) -> bool:
        if operator_name in _NCHW_OPERATORS:
            return True
        if operator_name in _TFLITE_LAYOUT_OPERATORS:
            return False
        computed_inputs = [index for index in map(self._resolve_alias, operator.inputs) if index in self._tensors]
        return any(next(iter(self._tensors[index])) for index in computed_inputs)

    def _emit_operator(self, operator_name: str, operator: Any, is_nchw: bool) -> Any:
        writer = self._writer
        options = operator.builtinOptions
        first_input, *other_inputs = operator.inputs
        if operator_name == "BATCH_MATMUL":
            left = self._get_matrix(first_input, options.adjX)
            right = self._get_matrix(other_inputs[0], options.adjY)
            return writer.add_matmul(left, right)

        x = self._get_tensor(first_input, is_nchw)
        output_shape = self._get_shape(operator.outputs[0], is_nchw)
        match operator_name:
            case _ if operator_name in _ELEMENTWISE_OPERATORS:
                others = [self._get_tensor(index, is_nchw) for index in other_inputs]
                return writer.add_elementwise(operator_name, x, *others)
            case "CONV_2D":
                groups = self._graph.get_shape(first_input)[3] // self._graph.get_shape(other_inputs[0])[3]
                return self._emit_convolution(operator, x, TO_NCHW, groups)
            case "DEPTHWISE_CONV_2D":
                return self._emit_convolution(operator, x, _DEPTHWISE_KERNEL_TO_OIHW, groups=output_shape[1])
            case "RESIZE_BILINEAR":
                return writer.add_resize(x, output_shape)
            case "AVERAGE_POOL_2D":
                return writer.add_average_pool(x, options.filterHeight)
            case "MEAN":
                return writer.add_global_mean(x)
            case "SPACE_TO_DEPTH" | "DEPTH_TO_SPACE":
                return writer.add_block_rearrangement(operator_name, x, options.blockSize)
            case "RESHAPE":
                return writer.add_reshape(x, output_shape)
            case "SOFTMAX":
                return writer.add_softmax(x)
            case "PAD":
                return writer.add_pad(x, self._read_per_axis_constant(other_inputs[0], is_nchw))
            case "SLICE":
                begin = self._read_per_axis_constant(other_inputs[0], is_nchw)
                return writer.add_slice(x, begin, np.array(output_shape))
            case "CONCATENATION":
                axis = TO_NCHW.index(options.axis % 4) if is_nchw else options.axis
                others = [self._get_tensor(index, is_nchw) for index in other_inputs]
                return writer.add_concat([x, *others], axis)
        raise ModelError(f"the operator {operator_name} cannot be translated from TFLite")

    def _emit_convolution(self, operator: Any, x: Any, kernel_permutation: Sequence[int], groups: int) -> Any:
        _, kernel_index, bias_index = operator.inputs
        options = operator.builtinOptions
        stride = options.strideH
        dilation = options.dilationHFactor
        kernel_side = self._graph.get_shape(kernel_index)[1]
        padding = dilation * (kernel_side - stride) // 2 if options.padding == Padding.SAME else 0
        kernel = self._emit_constant(kernel_index, kernel_permutation)
        bias = self._emit_constant(bias_index)
        return self._writer.add_conv(x, kernel, bias, stride, dilation, padding, groups)

    def _get_tensor(self, index: int, is_nchw: bool) -> Any:
        """Return the writer's tensor for `index` in the requested layout, emitting a constant or a transpose."""
        index = self._resolve_alias(index)
        if index not in self._tensors:
            needs_transpose = is_nchw and self._read_constant(index).ndim > 0
            return self._emit_constant(index, TO_NCHW if needs_transpose else None)
        by_layout = self._tensors[index]
        if is_nchw not in by_layout:
            by_layout[is_nchw] = self._emit_transpose(index, by_layout[not is_nchw], TO_NCHW if is_nchw else TO_NHWC)
        return by_layout[is_nchw]

    def _get_matrix(self, index: int, is_transposed: bool) -> Any:
        matrix = self._get_tensor(index, is_nchw=False)
        if not is_transposed:
            return matrix
        if index not in self._transposed_matrices:
            *batch_axes, row_axis, column_axis = range(len(self._graph.get_shape(index)))
            self._transposed_matrices[index] = self._emit_transpose(index, matrix, (*batch_axes, column_axis, row_axis))
        return self._transposed_matrices[index]

    def _emit_transpose(self, index: int, x: Any, permutation: Sequence[int]) -> Any:
        name = f"{self._graph.get_tensor_name(index)}/{''.join(map(str, permutation))}"
        transposed = self._writer.add_transpose(x, permutation)
        return self._writer.add_activation(transposed, name, self._get_quantization(index))

    def _emit_constant(self, index: int, permutation: Sequence[int] | None = None) -> Any:
        values = self._read_constant(index)
        if permutation:
            leading_axes = (1,) * (len(permutation) - values.ndim)
            values = values.reshape(leading_axes + values.shape).transpose(permutation)
        if values.dtype.kind == "f":
            return self._writer.add_constant(values.astype(np.float32))
        if values.dtype == np.int64:
            values = values.astype(np.int32)
        quantization = self._graph.tensors[index].quantization
        scales = np.asarray(quantization.scale, np.float32)
        return self._writer.add_constant(values, scales, int(quantization.zeroPoint[0]))

    def _read_constant(self, index: int) -> np.ndarray:
        values = self._graph.get_constant(self._resolve_alias(index))
        assert values is not None
        return values

    def _read_per_axis_constant(self, index: int, is_nchw: bool) -> np.ndarray:
        """Return a constant that has one row per axis of a tensor, in the order of that tensor's layout."""
        values = self._read_constant(index)
        return values[list(TO_NCHW)] if is_nchw else values

    def _resolve_alias(self, index: int) -> int:
        return self._aliases.get(index, index)

    def _get_shape(self, index: int, is_nchw: bool) -> list[int]:
        shape = self._graph.get_shape(index)
        return [shape[axis] for axis in TO_NCHW] if is_nchw else shape

    def _get_quantization(self, index: int) -> UnsignedQuantization | None:
        return get_unsigned_quantization(self._graph, index)
