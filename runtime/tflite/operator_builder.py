"""A helper for the graph passes that add a sequence of operators to a .tflite graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import Graph

_ORIGIN = (0, 0, 0, 0)


class OperatorBuilder:
    """Collects new operators. Methods take tensor indices, and return the index of their result.

    Args:
        graph: The graph to which tensors are added.
        prefix: Starts the name of each added tensor.

    Attributes:
        graph: The graph.
        operators: The operators so far, in execution order. The caller inserts them into the graph.
    """

    def __init__(self, graph: Graph, prefix: str) -> None:
        self.graph = graph
        self.operators: list[Any] = []
        self._prefix = prefix

    def add_tensor_like(self, template: int, name: str, shape: Sequence[int]) -> int:
        """Add an activation with `name` and `shape`, and with the dtype and the quantization of `template`."""
        graph = self.graph
        return graph.add_tensor(self._prefix + name, shape, graph.get_dtype(template), graph.get_quantization(template))

    def add_operator(self, name: str, inputs: Sequence[int], output: int, options: Any = None) -> int:
        """Add an operator. The arguments are those of `Graph.create_operator`."""
        self.operators.append(self.graph.create_operator(name, inputs, output, options))
        return output

    def add_pad(self, source: int, output: int, begin: Sequence[int] = _ORIGIN) -> int:
        """Pad the feature map `source` with zeros to the shape of `output`, in which it starts at the index `begin`."""
        after = np.subtract(self.graph.get_shape(output), self.graph.get_shape(source)) - begin
        margins = self.add_int32_constant(source, "margins", np.column_stack([begin, after]))
        return self.add_operator("PAD", [source, margins], output)

    def add_slice(self, source: int, output: int, begin: Sequence[int] = _ORIGIN) -> int:
        """Crop the feature map `source` to the shape of `output`, from the index `begin`."""
        begin_tensor = self.add_int32_constant(output, "begin", begin)
        size = self.add_int32_constant(output, "size", self.graph.get_shape(output))
        return self.add_operator("SLICE", [source, begin_tensor, size], output)

    def add_reshape(self, source: int, output: int) -> int:
        """Reshape `source` to the shape of `output`."""
        shape = self.add_int32_constant(output, "shape", self.graph.get_shape(output))
        return self.add_operator("RESHAPE", [source, shape], output)

    def add_int32_constant(self, owner: int, name: str, values: Sequence[int] | np.ndarray) -> int:
        """Add an operator's parameter with `values`, whose `name` follows that of the tensor `owner`."""
        return self.graph.add_constant(f"{self.graph.get_tensor_name(owner)}/{name}", values, np.int32)
