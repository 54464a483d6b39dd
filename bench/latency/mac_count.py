"""Count the multiply-adds (MACs) of the convolutions and matrix products in a .tflite or .onnx graph."""

from collections.abc import Iterator
from math import prod
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ...core.errors import ModelError, format_exception_message
from ...runtime.tflite.graph import read_graph

_ONNX_KERNEL_INPUT_INDEX = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}


def count_multiply_adds(path: Path) -> int | None:
    """Return the multiply-adds of one run of the model at `path`, or None for an .onnx file with dynamic shapes.

    Raises:
        ModelError: The file cannot be parsed.
    """
    if path.suffix.lower() != ".onnx":
        return sum(_iter_tflite_counts(path))
    try:
        return sum(_iter_onnx_counts(path))
    except KeyError:  # A tensor has no static shape.
        return None


def _iter_tflite_counts(path: Path) -> Iterator[int]:
    graph = read_graph(path)[1]
    for operator in graph.operators:
        output_count = prod(graph.get_shape(operator.outputs[0]))
        input_shapes = [graph.get_shape(index) for index in operator.inputs]
        match graph.get_operator_name(operator):
            case "CONV_2D" | "FULLY_CONNECTED":
                yield output_count * prod(input_shapes[1][1:])
            case "DEPTHWISE_CONV_2D":
                yield output_count * prod(input_shapes[1][:-1])
            case "TRANSPOSE_CONV":
                yield prod(input_shapes[2][:-1]) * prod(input_shapes[1])
            case "BATCH_MATMUL":
                is_transposed = operator.builtinOptions and operator.builtinOptions.adjX
                yield output_count * input_shapes[0][-2 if is_transposed else -1]


def _iter_onnx_counts(path: Path) -> Iterator[int]:
    try:
        graph = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False), data_prop=True).graph
    except (DecodeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"{path} is not a valid ONNX file: {format_exception_message(error)}") from error
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shape = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        if shape and all(shape):
            shapes[value.name] = shape
    for node in graph.node:
        match node.op_type:
            case op_type if op_type in _ONNX_KERNEL_INPUT_INDEX:
                kernel_shape = shapes[node.input[_ONNX_KERNEL_INPUT_INDEX[op_type]]]
                yield prod(shapes[node.output[0]]) * prod(kernel_shape[1:])
            case "ConvTranspose":
                yield prod(shapes[node.input[0]]) * prod(shapes[node.input[1]][1:])
            case "MatMul" | "MatMulInteger" | "QLinearMatMul":
                yield prod(shapes[node.output[0]]) * shapes[node.input[0]][-1]
            case "Gemm":
                yield prod(shapes[node.input[0]]) * shapes[node.output[0]][-1]
