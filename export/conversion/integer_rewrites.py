"""Replace the integer operators that LiteRT or Qualcomm's compiler lacks, or runs slowly, with equivalent ones.

Each rewrite takes the graph, the operator and the name of its output, and returns the operators that replace it.
"""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...artifacts.quantization_params import QuantizationParams
from ...runtime.tflite.graph import Graph
from ...runtime.tflite.tensor_names import BIAS_SUFFIX, CONVERTED_SUFFIX, KERNEL_SUFFIX, POOL_KERNEL_SUFFIX

_QUANTIZED_WEIGHT = 64
"""The int8 value of each non-zero weight in a generated kernel. Hexagon drops the lowest bits of a sum, so it has to
be large."""


def rewrite_integer_operators(graph: Graph) -> None:
    """Apply the rewrites to the quantized `graph`, in place."""
    operators = []
    for operator in graph.operators:
        input_dtype = graph.get_dtype(operator.inputs[0])
        rewrite = _REWRITES.get((graph.get_operator_name(operator), input_dtype.name))
        if rewrite:
            operators += rewrite(graph, operator, graph.get_tensor_name(operator.outputs[0]))
        else:
            operators.append(operator)
    graph.operators[:] = operators


def restore_average_pools(graph: Graph) -> None:
    """Undo the rewrite of each average pool in `graph`, in place.

    The only other rewrite of an int8 graph adds a QUANTIZE operator, which is removed with all the others.
    """
    for position, operator in enumerate(graph.operators):
        if any(graph.get_tensor_name(index).endswith(POOL_KERNEL_SUFFIX) for index in operator.inputs):
            side = operator.builtinOptions.strideH
            options = schema.Pool2DOptionsT(schema.Padding.VALID, side, side, side, side)
            pool = graph.create_operator("AVERAGE_POOL_2D", operator.inputs[:1], operator.outputs[0], options)
            graph.operators[position] = pool


def _rewrite_average_pool(graph: Graph, operator: Any, name: str) -> list[Any]:
    """XNNPACK has no int8 AVERAGE_POOL_2D. Use a depthwise convolution with a constant kernel."""
    (input_index,) = operator.inputs
    side = operator.builtinOptions.filterHeight
    channel_count = graph.get_shape(input_index)[3]
    weight = 1 / side**2
    kernel_params = QuantizationParams(weight / _QUANTIZED_WEIGHT, 0)
    bias_params = QuantizationParams(_get_params(graph, input_index).scale * weight / _QUANTIZED_WEIGHT, 0)
    weights = np.full((1, side, side, channel_count), weight)
    kernel = graph.add_constant(name + POOL_KERNEL_SUFFIX, weights, np.int8, kernel_params)
    bias = graph.add_constant(name + BIAS_SUFFIX, np.zeros(channel_count), np.int32, bias_params)
    options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, side, side, depthMultiplier=1)
    return [graph.create_operator("DEPTHWISE_CONV_2D", [input_index, kernel, bias], operator.outputs[0], options)]


def _rewrite_depthwise_convolution(graph: Graph, operator: Any, name: str) -> list[Any]:
    """Qualcomm's compiler has no int16 DEPTHWISE_CONV_2D. It takes the same as a CONV_2D with one group per channel."""
    _, kernel, _ = operator.inputs
    integers = graph.get_constant(kernel)
    assert integers is not None
    integers = integers.swapaxes(0, 3)
    channel_count, kernel_height, _, _ = integers.shape
    if kernel_height == 1:
        # Hexagon's simulator computes a grouped 1x1 convolution wrongly, so it gets a dense, diagonal kernel.
        integers = integers * np.eye(channel_count, dtype=np.int8)[:, None, None]
    tensor = graph.tensors[kernel]
    tensor.shape = list(integers.shape)
    tensor.buffer = graph.add_buffer(integers)
    tensor.quantization.quantizedDimension = 0
    options = schema.Conv2DOptionsT(quantizedBiasType=schema.TensorType.INT32)
    for field in vars(options).keys() & vars(operator.builtinOptions).keys():
        setattr(options, field, getattr(operator.builtinOptions, field))
    return [graph.create_operator("CONV_2D", operator.inputs, operator.outputs[0], options)]


def _rewrite_int16_average_pool(graph: Graph, operator: Any, name: str) -> list[Any]:
    """Qualcomm's compiler has no int16 AVERAGE_POOL_2D either."""
    (depthwise_convolution,) = _rewrite_average_pool(graph, operator, name)
    return _rewrite_depthwise_convolution(graph, depthwise_convolution, name)


def _rewrite_matmul(graph: Graph, operator: Any, name: str) -> list[Any]:
    """Requantize the right operand to a zero point of 0.

    XNNPACK takes no other int8 BATCH_MATMUL, and LiteRT's own kernel is an unoptimized loop.
    """
    left, right = operator.inputs
    scale, zero_point = _get_params(graph, right)
    if zero_point == 0:
        return [operator]
    symmetric_params = QuantizationParams(scale * max((127 - zero_point) / 127, (128 + zero_point) / 128), 0)
    converted_name = graph.get_tensor_name(right) + CONVERTED_SUFFIX
    converted = graph.add_tensor(converted_name, graph.get_shape(right), np.int8, symmetric_params)
    operator.inputs = [left, converted]
    return [graph.create_operator("QUANTIZE", [right], converted), operator]


def _rewrite_space_to_depth(graph: Graph, operator: Any, name: str) -> list[Any]:
    """LiteRT has no int16 SPACE_TO_DEPTH. A strided convolution whose kernel is the identity matrix is exact."""
    (input_index,) = operator.inputs
    (output_index,) = operator.outputs
    block_size = operator.builtinOptions.blockSize
    channel_count = graph.get_shape(output_index)[3]
    kernel_params = QuantizationParams(1 / _QUANTIZED_WEIGHT, 0)
    bias_params = QuantizationParams(_get_params(graph, input_index).scale / _QUANTIZED_WEIGHT, 0)
    identity = np.eye(channel_count).reshape(channel_count, block_size, block_size, -1)
    kernel = graph.add_constant(name + KERNEL_SUFFIX, identity, np.int8, kernel_params)
    bias = graph.add_constant(name + BIAS_SUFFIX, np.zeros(channel_count), np.int32, bias_params)
    options = schema.Conv2DOptionsT(padding=schema.Padding.VALID, strideW=block_size, strideH=block_size)
    options.quantizedBiasType = schema.TensorType.INT32
    return [graph.create_operator("CONV_2D", [input_index, kernel, bias], output_index, options)]


def _rewrite_depth_to_space(graph: Graph, operator: Any, name: str) -> list[Any]:
    """LiteRT has no int16 DEPTH_TO_SPACE.

    Slice out the channels of each row of a block, and concatenate the slices along the width. The values are then in
    the memory order of the output, which is a reshape.
    """
    (input_index,) = operator.inputs
    (output_index,) = operator.outputs
    block_size = operator.builtinOptions.blockSize
    _, height, width, channel_count = graph.get_shape(input_index)
    channels_per_row = channel_count // block_size
    params = _get_params(graph, input_index)
    row_shape = [1, height, width, channels_per_row]
    rows = [graph.add_tensor(f"{name}/{row_index}", row_shape, np.int16, params) for row_index in range(block_size)]
    slice_size = graph.add_constant(f"{name}/size", [1, -1, -1, channels_per_row], np.int32)
    operators = []
    for row_index, row in enumerate(rows):
        begin = graph.add_constant(f"{name}/begin{row_index}", [0, 0, 0, row_index * channels_per_row], np.int32)
        operators.append(graph.create_operator("SLICE", [input_index, begin, slice_size], row))
    concatenated = graph.add_tensor(f"{name}/rows", [1, height, block_size * width, channels_per_row], np.int16, params)
    operators.append(graph.create_operator("CONCATENATION", rows, concatenated, schema.ConcatenationOptionsT(axis=2)))
    output_shape = graph.add_constant(f"{name}/shape", graph.get_shape(output_index), np.int32)
    operators.append(graph.create_operator("RESHAPE", [concatenated, output_shape], output_index))
    return operators


def _get_params(graph: Graph, index: int) -> QuantizationParams:
    params = graph.get_quantization(index)
    assert params, "an integer activation has quantization parameters"
    return params


_REWRITES = {
    ("AVERAGE_POOL_2D", "int8"): _rewrite_average_pool,
    ("BATCH_MATMUL", "int8"): _rewrite_matmul,
    ("AVERAGE_POOL_2D", "int16"): _rewrite_int16_average_pool,
    ("DEPTHWISE_CONV_2D", "int16"): _rewrite_depthwise_convolution,
    ("SPACE_TO_DEPTH", "int16"): _rewrite_space_to_depth,
    ("DEPTH_TO_SPACE", "int16"): _rewrite_depth_to_space,
}
"""By the operator's name and the dtype of its first input."""
