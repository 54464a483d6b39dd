"""Computing the packed input of a large frame twice, instead of keeping it in memory for the entire run.

The U-Net reads its packed input in its first layers, and again in its last. Kept in between, it adds its own size to
XNNPACK's peak memory, and as much again by fragmenting the arena. The model's input is in memory in any case, and
converting, padding and packing it are cheap.

The name of each tensor that this pass adds is `REMATERIALIZED_PREFIX` and the name of the original.
"""

from copy import copy
from typing import Any

import numpy as np

from .graph import Graph
from .operator_builder import OperatorBuilder
from .strips import MIN_SPLIT_PIXELS
from .tensor_names import REMATERIALIZED_PREFIX

_PACKING_OPERATORS = {"DEQUANTIZE", "QUANTIZE", "PAD", "SPACE_TO_DEPTH"}


def rematerialize_packed_inputs(graph: Graph) -> None:
    """Give each large int8 convolution in the last quarter of `graph` its own copy of a packed input, in place."""
    # The operators that compute a tensor, for the tensors that only packing operators separate from a model input.
    chains: dict[int, list[Any]] = {index: [] for index in graph.subgraph.inputs}
    builder = OperatorBuilder(graph, REMATERIALIZED_PREFIX)
    last_quarter_start = len(graph.operators) * 3 // 4
    for position, operator in enumerate(graph.operators):
        source = operator.inputs[0]
        operator_name = graph.get_operator_name(operator)
        if source in chains and operator_name in _PACKING_OPERATORS:
            chains[operator.outputs[0]] = [*chains[source], operator]
        elif chains.get(source) and operator_name == "CONV_2D" and position >= last_quarter_start:
            _, height, width, _ = graph.get_shape(source)
            if graph.get_dtype(source) == np.int8 and height * width >= MIN_SPLIT_PIXELS:
                operator.inputs = [_copy_chain(builder, chains[source]), *operator.inputs[1:]]
        builder.operators.append(operator)
    graph.operators[:] = builder.operators


def remove_rematerialization(graph: Graph) -> None:
    """Invert `rematerialize_packed_inputs` on `graph`, in place."""
    indices_by_name = {graph.get_tensor_name(index): index for index in range(len(graph.tensors))}
    originals_by_copy = {}
    for index in range(len(graph.tensors)):
        name = graph.get_tensor_name(index)
        if name.startswith(REMATERIALIZED_PREFIX):
            originals_by_copy[index] = indices_by_name[name.removeprefix(REMATERIALIZED_PREFIX)]
    graph.operators[:] = [operator for operator in graph.operators if operator.outputs[0] not in originals_by_copy]
    graph.redirect_tensors(originals_by_copy)


def _copy_chain(builder: OperatorBuilder, chain: list[Any]) -> int:
    """Add copies of the operators in `chain`, of which each reads the previous one. Return the last output."""
    graph = builder.graph
    source: int = chain[0].inputs[0]
    for original in chain:
        (original_output,) = original.outputs
        operator = copy(original)
        operator.inputs = [source, *original.inputs[1:]]
        name = graph.get_tensor_name(original_output)
        source = builder.add_tensor_like(original_output, name, graph.get_shape(original_output))
        operator.outputs = [source]
        builder.operators.append(operator)
    return source
