"""Running each large convolution and upsampling on a batch of horizontal strips: the same result in less memory.

XNNPACK keeps an *indirection buffer* for each of these operators: a pointer for each kernel tap of each output pixel.
For a 3x3 kernel that is 72 bytes per pixel, more than the feature map itself, and unlike a feature map it is never
reused for another operator. All images of a batch share one buffer, so a batch of N strips needs an Nth of it.

The *halo* of a strip is the rows above and below it that the operator reads. The name of each tensor that this pass
adds starts with `STRIPS_PREFIX`.
"""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .graph import Graph
from .operator_builder import OperatorBuilder
from .tensor_names import STRIPS_PREFIX

MIN_SPLIT_PIXELS = 150_000
"""The size of an operator's output from which it is split. A convolution's indirection buffer then takes 11 MB or more.
The U-Net's finest maps have this size in a frame of 2.4 megapixels."""
_MAX_STRIP_COUNT = 8
_MIN_STRIP_HEIGHT_IN_HALOS = 32
"""Limits the rows that are computed twice to 6%."""
_CONVOLUTION = "CONV_2D"
_RESIZE = "RESIZE_BILINEAR"


def split_into_strips(graph: Graph) -> None:
    """Rewrite each large int8 convolution and twofold upsampling of `graph` to run on strips, in place."""
    builder = _StripBuilder(graph, STRIPS_PREFIX)
    for operator in graph.operators:
        halo = _get_halo(graph, operator)
        strip_count = _choose_strip_count(graph, operator, halo) if halo else 1
        if strip_count > 1:
            builder.add_split_operator(operator, strip_count, halo)
        else:
            builder.operators.append(operator)
    graph.operators[:] = builder.operators


def merge_strips(graph: Graph) -> None:
    """Invert `split_into_strips` on `graph`, in place."""
    prefix = STRIPS_PREFIX.encode()
    strip_tensors = {index for index, tensor in enumerate(graph.tensors) if tensor.name.startswith(prefix)}
    builder = _StripBuilder(graph, "")
    # The operators that replace one are consecutive. Only the first reads, and only the last writes, a whole map.
    for operator in graph.operators:
        reads_strips = operator.inputs[0] in strip_tensors
        writes_strips = operator.outputs[0] in strip_tensors
        if not reads_strips and not writes_strips:
            builder.operators.append(operator)
        elif not reads_strips:
            whole_input = operator.inputs[0]
        elif graph.get_operator_name(operator) in (_CONVOLUTION, _RESIZE):
            split_operator = operator
        elif not writes_strips:
            builder.add_reconnected(split_operator, whole_input, operator.outputs[0])
    graph.operators[:] = builder.operators


def _get_halo(graph: Graph, operator: Any) -> int:
    """Return the height of the halo on each side, in input rows, or 0 if `operator` cannot be split."""
    operator_name = graph.get_operator_name(operator)
    if operator_name not in (_CONVOLUTION, _RESIZE) or graph.get_dtype(operator.inputs[0]) != np.int8:
        return 0
    options = operator.builtinOptions
    if operator_name == _RESIZE:
        return int(graph.get_shape(operator.outputs[0])[1] == 2 * graph.get_shape(operator.inputs[0])[1])
    if options.padding != schema.Padding.SAME or options.strideH != 1:
        return 0
    kernel_height = graph.get_shape(operator.inputs[1])[1]
    return int(kernel_height // 2 * options.dilationHFactor)


def _choose_strip_count(graph: Graph, operator: Any, halo: int) -> int:
    """Return the number of strips of equal height for `operator`, which is 1 if it is not to be split."""
    _, output_height, output_width, _ = graph.get_shape(operator.outputs[0])
    if output_height * output_width < MIN_SPLIT_PIXELS:
        return 1
    input_height = graph.get_shape(operator.inputs[0])[1]
    max_count = min(_MAX_STRIP_COUNT, input_height // (_MIN_STRIP_HEIGHT_IN_HALOS * halo))
    return max((count for count in range(1, max_count + 1) if input_height % count == 0), default=1)


class _StripBuilder(OperatorBuilder):
    def add_split_operator(self, operator: Any, strip_count: int, halo: int) -> None:
        """Add `operator`, which is modified, between the operators that split its input and join its output."""
        graph = self.graph
        source = operator.inputs[0]
        (output,) = operator.outputs
        name = graph.get_tensor_name(output)
        _, height, width, channels = graph.get_shape(output)
        strip_height = height // strip_count
        output_halo = halo * height // graph.get_shape(source)[1]

        repeats_border = graph.get_operator_name(operator) == _RESIZE
        extended = self._add_split(source, name, strip_count, halo, repeats_border)
        result_shape = [strip_count, strip_height + 2 * output_halo, width, channels]
        result = self.add_reconnected(operator, extended, self.add_tensor_like(output, f"{name}/result", result_shape))
        cropped = self.add_tensor_like(output, f"{name}/cropped", [strip_count, strip_height, width, channels])
        self.add_slice(result, cropped, begin=(0, output_halo, 0, 0))
        self.add_reshape(cropped, output)

    def add_reconnected(self, operator: Any, source: int, output: int) -> int:
        """Add the convolution or resize `operator`, modified to read `source` and to write `output`."""
        parameters = operator.inputs[1:]
        if self.graph.get_operator_name(operator) == _RESIZE:
            # Without the prefix, the name could pass for that of a layer's activation, which export would quantize.
            name = f"{STRIPS_PREFIX}{self.graph.get_tensor_name(output).removeprefix(STRIPS_PREFIX)}/size"
            parameters = [self.graph.add_constant(name, self.graph.get_shape(output)[1:3], np.int32)]
        operator.inputs = [source, *parameters]
        operator.outputs = [output]
        self.operators.append(operator)
        return output

    def _add_split(self, source: int, name: str, strip_count: int, halo: int, repeats_border: bool) -> int:
        """Return `source` as a batch of strips with their halos. Outside of it are its border rows, or else zeros."""
        _, height, width, channels = self.graph.get_shape(source)
        strip_height = height // strip_count
        last_row = strip_height - halo

        def add_tensor(suffix: str, batch_size: int, row_count: int = halo) -> int:
            return self.add_tensor_like(source, f"{name}/{suffix}", [batch_size, row_count, width, channels])

        strips = self.add_reshape(source, add_tensor("strips", strip_count, strip_height))
        last_rows = self.add_slice(strips, add_tensor("last_rows", strip_count - 1), begin=(0, last_row, 0, 0))
        first_rows = self.add_slice(strips, add_tensor("first_rows", strip_count - 1), begin=(1, 0, 0, 0))
        above = add_tensor("above", strip_count)
        below = add_tensor("below", strip_count)
        if repeats_border:
            top = self.add_slice(strips, add_tensor("top", 1))
            bottom = self.add_slice(strips, add_tensor("bottom", 1), begin=(strip_count - 1, last_row, 0, 0))
            self._add_concatenation([top, last_rows], above, axis=0)
            self._add_concatenation([first_rows, bottom], below, axis=0)
        else:
            self.add_pad(last_rows, above, begin=(1, 0, 0, 0))
            self.add_pad(first_rows, below)
        extended = add_tensor("extended", strip_count, strip_height + 2 * halo)
        return self._add_concatenation([above, strips, below], extended, axis=1)

    def _add_concatenation(self, inputs: list[int], output: int, axis: int) -> int:
        return self.add_operator("CONCATENATION", inputs, output, schema.ConcatenationOptionsT(axis=axis))
