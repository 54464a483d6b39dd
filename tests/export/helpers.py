"""Constants and functions that the export tests share, including edits that corrupt a .tflite graph."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

import underglass
from underglass.core.geometry import Size
from underglass.export.backends.onnx_writer import translate_to_onnx
from underglass.export.conversion.builder import build_tflite, create_metadata
from underglass.export.conversion.source import ExportSource
from underglass.runtime.tflite.graph import Graph

TOLED = underglass.Panel.open("toled")

# The shipped INT8 weights are verified at the sensor's size. A small crop of the stress scenes can miss a threshold
# that the full frame meets, so after retraining, these are the sizes to adjust.
ODD_SIZE = Size(543, 337)
"""A crop that needs padding, for every network but `preview`."""
PREVIEW_SIZE = Size(576, 320)
"""A crop for `preview`."""
PREVIEW_ODD_SIZE = Size(854, 480)
"""A scaled frame for `preview` that needs padding."""


@cache
def simulate_capture(size):
    """Return an (H, W, 3) uint8 capture of `size` through `toled`, of a photo that verification does not use."""
    scene = Image.fromarray(data.immunohistochemistry()[:170, :270]).resize(size)
    return underglass.Simulator(TOLED)(np.asarray(scene))


@cache
def build_toled_file(network_name, precision, size):
    """Return the content of an unverified .tflite file of `toled`."""
    source = ExportSource(TOLED, network_name, size)
    return build_tflite(source, create_metadata(source, precision))


def build_graph(precision, network_name="preview", size=PREVIEW_SIZE):
    """Return a new editable copy of a graph of `toled`."""
    return Graph(build_toled_file(network_name, precision, size))


def save_graph(graph, file_name="file.tflite"):
    """Write `graph` as .tflite or .onnx with a matching checksum, so that only a real check can detect an edit."""
    graph.prune_unused()
    graph.set_metadata(graph.get_metadata())
    if file_name.endswith(".tflite"):
        content = graph.to_bytes()
    else:
        content = translate_to_onnx(graph, graph.get_metadata()).SerializeToString()
    Path(file_name).write_bytes(content)
    return file_name


def find_tensor(graph, name):
    """Return the index of the first tensor of `graph` that is called `name`."""
    return next(index for index in range(len(graph.tensors)) if graph.get_tensor_name(index) == name)


def insert_operators(graph, tensor_name, *descriptions):
    """Insert a chain of operators after the tensor `tensor_name`, and return them.

    Each of `descriptions` is an operator's name, the dtype of its output, and its options.
    """
    source = find_tensor(graph, tensor_name)
    previous = source
    operators = []
    for operator_name, dtype, options in descriptions:
        params = graph.get_quantization(source) if dtype == np.int8 else None
        output = graph.add_tensor(operator_name.lower(), graph.get_shape(source), dtype, params)
        operators.append(graph.create_operator(operator_name, [previous], output, options))
        previous = output
    graph.redirect_tensors({source: previous})
    position = 1 + next(index for index, operator in enumerate(graph.operators) if source in operator.outputs)
    graph.operators[position:position] = operators
    return operators
