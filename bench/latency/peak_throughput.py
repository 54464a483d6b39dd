"""Build a model of one large INT8 convolution. Its multiply-adds per second stand for the CPU's peak throughput."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...artifacts.quantization_params import QuantizationParams
from ...core.geometry import Size
from ...runtime.tflite.graph import Graph

# Among the fastest shapes on Zen 5, where other 3x3 and 5x5 kernels of 128 channels or more are within a few percent.
INPUT_SIZE = Size(256, 128)
CHANNEL_COUNT = 128
KERNEL_SIZE = 5

_OPERAND_SCALE = 1 / 128


def build_convolution_model(
    size: Size = INPUT_SIZE, channel_count: int = CHANNEL_COUNT, kernel_size: int = KERNEL_SIZE
) -> bytes:
    """Return a .tflite file of one convolution with random weights, and int8 input and output.

    Args:
        size: The width and height of the input and the output.
        channel_count: The number of input channels, and of output channels.
        kernel_size: The side of the square kernel.
    """
    graph = _create_empty_graph()
    shape = (1, size.height, size.width, channel_count)
    operand_quantization = QuantizationParams(_OPERAND_SCALE, 0)
    input_index = graph.add_tensor("source", shape, np.int8, operand_quantization)
    output_index = graph.add_tensor("result", shape, np.int8, QuantizationParams(1.0, 0))
    weights = np.random.default_rng(0).uniform(-0.99, 0.99, (channel_count, kernel_size, kernel_size, channel_count))
    operands = (
        input_index,
        graph.add_constant("kernel", weights, np.int8, operand_quantization),
        graph.add_constant("bias", np.zeros(channel_count), np.int32, QuantizationParams(_OPERAND_SCALE**2, 0)),
    )
    options = schema.Conv2DOptionsT(padding=schema.Padding.SAME, strideW=1, strideH=1)
    graph.operators.append(graph.create_operator("CONV_2D", operands, output_index, options))
    graph.set_io_tensors({"source": input_index}, {"result": output_index})
    graph.prune_unused()
    return graph.to_bytes()


def _create_empty_graph() -> Graph:
    model = schema.ModelT(
        version=3,
        operatorCodes=[],
        subgraphs=[schema.SubGraphT(tensors=[], operators=[])],
        buffers=[schema.BufferT()],
        signatureDefs=[schema.SignatureDefT(signatureKey=b"serving_default")],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return Graph(bytes(builder.Output()))
