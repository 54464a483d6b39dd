"""Converting a quantized .tflite file to FP32, for images that have more than 8 bits.

Quantization leaves the PyTorch weights at values that INT8 represents exactly, so the dequantized kernels are the
network's own. The activations are no longer rounded, but are still clamped to their calibrated ranges. Otherwise hard
edges would be restored differently than at 8 bits.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...core.geometry import Size
from .graph import Graph
from .io_ops import add_io_ops, remove_io_ops

_SATURATING_OPERATORS = {"ADD", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "MUL"}
"""The operators whose results can exceed the quantized range of their output tensor."""


def dequantize_model(content: bytes) -> bytes:
    """Return the quantized .tflite file `content` in FP32. Its conditioning maps stay rounded until it is reshaped."""
    graph = Graph(content)
    metadata = graph.require_metadata()
    remove_io_ops(graph)

    operators: list[Any] = []
    for operator in graph.operators:
        if graph.get_operator_name(operator) == "QUANTIZE":
            graph.redirect_tensors({operator.outputs[0]: operator.inputs[0]})
            continue
        if isinstance(operator.builtinOptions, schema.Conv2DOptionsT):
            operator.builtinOptions.quantizedBiasType = schema.TensorType.FLOAT32
        operators += _clamp_to_quantized_range(graph, operator)
    graph.operators[:] = operators

    for index, tensor in enumerate(graph.tensors):
        if tensor.quantization is not None and tensor.quantization.scale is not None:
            _dequantize_tensor(graph, index)

    add_io_ops(graph, metadata.signature, Size(*metadata.size))
    graph.set_metadata(replace(metadata, precision="fp32", wide=()))
    return graph.to_bytes()


def _clamp_to_quantized_range(graph: Graph, operator: Any) -> list[Any]:
    """Return `operator`, followed by the operators that saturate its float output as its integer output would."""
    (output,) = operator.outputs
    quantization = graph.get_quantization(output)
    if not quantization or graph.get_operator_name(operator) not in _SATURATING_OPERATORS:
        return [operator]
    scale, zero_point = quantization
    limits = np.iinfo(graph.get_dtype(output))
    activation = getattr(operator.builtinOptions, "fusedActivationFunction", None)
    minimum = None if activation == schema.ActivationFunctionType.RELU else scale * (limits.min - zero_point)
    return graph.clamp_output(operator, minimum, scale * (limits.max - zero_point))


def _dequantize_tensor(graph: Graph, index: int) -> None:
    integers = graph.get_constant(index)
    quantization = graph.tensors[index].quantization
    graph.set_dtype(index, np.float32)
    if integers is not None:
        channel_shape = [-1 if axis == quantization.quantizedDimension else 1 for axis in range(integers.ndim)]
        zero_points = np.reshape(quantization.zeroPoint, channel_shape)
        scales = np.reshape(quantization.scale, channel_shape)
        graph.set_constant(index, (integers - zero_points) * scales)
