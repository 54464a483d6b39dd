"""Adding and removing the I/O ops: the operators around the network body of an exported file.

The body takes sizes that are a multiple of `Signature.multiple`, in its own dtype. The I/O ops convert and pad the
inputs, crop, convert and clamp the outputs, and turn into activations the constants that delegates cannot process. The
name of each tensor that they add starts with `IO_OPS_PREFIX`.
"""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...artifacts.signature import Signature, TensorSpec
from ...core.geometry import Size
from .graph import Graph
from .operator_builder import OperatorBuilder
from .rematerialization import rematerialize_packed_inputs, remove_rematerialization
from .strips import merge_strips, split_into_strips
from .tensor_names import IO_OPS_PREFIX

_FEATURE_MAP_RANK = 4
_UINT8_ZERO_POINT_OFFSET = 128
_OPERATORS_WITHOUT_CONSTANT_INPUTS = ("RESIZE_BILINEAR", "BATCH_MATMUL", "QUANTIZE")
"""The GPU delegate does not resize or requantize a constant, nor multiply from the left by one."""


def add_io_ops(graph: Graph, signature: Signature, size: Size) -> None:
    """Add the I/O ops to a network body, in place. A large frame also gets `strips` and `rematerialization`.

    Args:
        graph: A body whose tensors have the padded `size`.
        signature: The network's inputs and outputs.
        size: The frame size that the file takes and returns.
    """
    inputs, outputs = graph.get_io_tensors()
    image_input = inputs[signature.inputs[0].name]

    prologue = _IoOpsBuilder(graph, IO_OPS_PREFIX)
    for spec in signature.inputs:
        inputs[spec.name] = prologue.add_input(spec, list(spec.get_shape(size)), inputs[spec.name])
    constants = _find_unsupported_constants(graph)
    graph.redirect_tensors({index: prologue.prevent_constant_folding(index, image_input) for index in constants})

    epilogue = _IoOpsBuilder(graph, IO_OPS_PREFIX)
    for spec in signature.outputs:
        outputs[spec.name] = epilogue.add_output(spec, list(spec.get_shape(size)), outputs[spec.name])

    graph.operators[:] = [*prologue.operators, *graph.operators, *epilogue.operators]
    graph.set_io_tensors(inputs, outputs)
    rematerialize_packed_inputs(graph)
    split_into_strips(graph)
    graph.prune_unused()


def remove_io_ops(graph: Graph) -> None:
    """Reduce `graph` to the network body, in place. It inverts `add_io_ops`."""
    remove_memory_optimizations(graph)
    prefix = IO_OPS_PREFIX.encode()
    io_tensors = {index for index, tensor in enumerate(graph.tensors) if tensor.name.startswith(prefix)}

    # Follow each input forwards and each output backwards to its first tensor in the body.
    inputs, outputs = graph.get_io_tensors()
    for operator in graph.operators:
        if operator.inputs[0] in io_tensors:
            _replace_index(inputs, operator.inputs[0], operator.outputs[0])
    for operator in reversed(graph.operators):
        if operator.outputs[0] in io_tensors:
            _replace_index(outputs, operator.outputs[0], operator.inputs[0])
    graph.set_io_tensors(inputs, outputs)

    # The only ADD among the I/O ops is that of `prevent_constant_folding`, whose second input is the constant.
    constants_by_sum = {
        operator.outputs[0]: operator.inputs[1]
        for operator in graph.operators
        if operator.outputs[0] in io_tensors and graph.get_operator_name(operator) == "ADD"
    }
    graph.redirect_tensors(constants_by_sum)

    graph.operators[:] = [
        operator for operator in graph.operators if io_tensors.isdisjoint([*operator.inputs, *operator.outputs])
    ]
    graph.prune_unused()


def remove_memory_optimizations(graph: Graph) -> None:
    """Undo, in place, the rewrites of `graph` that only save memory in XNNPACK."""
    merge_strips(graph)
    remove_rematerialization(graph)


def strip_uint8_conversions(graph: Graph) -> None:
    """Make the uint8 inputs and outputs of `graph` int8, in place.

    The conversions are free as part of the copy into or out of a tensor. Earlier releases wrote each as one QUANTIZE.
    """
    sources = {
        operator.outputs[0]: operator.inputs[0]
        for operator in graph.operators
        if graph.get_operator_name(operator) == "DEQUANTIZE"
    }
    int8_by_uint8_index: dict[int, int] = {}
    replacements: dict[int, int] = {}
    removed_outputs = set()
    for operator in graph.operators:
        if graph.get_operator_name(operator) != "QUANTIZE":
            continue
        (source,) = operator.inputs
        (output,) = operator.outputs
        indices_by_dtype = {graph.get_dtype(index).name: index for index in (sources.get(source, source), output)}
        if indices_by_dtype.keys() == {"uint8", "int8"}:
            # Rematerialization converts an input twice, and the first result replaces both the input and the second.
            first_int8 = int8_by_uint8_index.setdefault(indices_by_dtype["uint8"], indices_by_dtype["int8"])
            replacements |= dict.fromkeys(indices_by_dtype.values(), first_int8)
            removed_outputs |= {source, output} if source in sources else {output}
    graph.operators[:] = [operator for operator in graph.operators if operator.outputs[0] not in removed_outputs]
    graph.redirect_tensors(replacements)
    graph.prune_unused()


def _replace_index(indices_by_name: dict[str, int], old_index: int, new_index: int) -> None:
    for name, index in indices_by_name.items():
        if index == old_index:
            indices_by_name[name] = new_index


def _find_unsupported_constants(graph: Graph) -> list[int]:
    """Return the constant feature maps that are inputs of `_OPERATORS_WITHOUT_CONSTANT_INPUTS`."""
    constants = set()
    for operator in graph.operators:
        if graph.get_operator_name(operator) in _OPERATORS_WITHOUT_CONSTANT_INPUTS:
            for index in operator.inputs:
                if len(graph.get_shape(index)) == _FEATURE_MAP_RANK and graph.get_constant(index) is not None:
                    constants.add(index)
    return sorted(constants)


class _IoOpsBuilder(OperatorBuilder):
    """Collects the `operators` that go before or after the body."""

    def add_input(self, spec: TensorSpec, shape: list[int], body_input: int) -> int:
        """Convert and pad a new input of `shape` into `body_input`, and return the new input."""
        unpadded = body_input
        if shape != self.graph.get_shape(body_input):
            unpadded = self.add_tensor_like(body_input, f"{spec.name}/unpadded", shape)
        model_input = unpadded
        if self.graph.get_quantization(body_input):
            model_input = self._add_external_tensor(body_input, spec.name, shape)
            self._add_conversion(model_input, unpadded, spec.name)
        if unpadded != body_input:
            self.add_pad(unpadded, body_input)
        return model_input

    def add_output(self, spec: TensorSpec, shape: list[int], body_output: int) -> int:
        """Crop `body_output` to `shape`, convert it and clamp it to `spec.range`, and return the new output."""
        graph = self.graph
        output = body_output
        if shape != graph.get_shape(output):
            output = self.add_slice(output, self.add_tensor_like(output, f"{spec.name}/unpadded", shape))
        if graph.get_dtype(output) == np.int8:
            return self._add_conversion(output, self._add_external_tensor(output, spec.name, shape), spec.name)
        if graph.get_quantization(output):
            output = self._add_dequantize(output, spec.name)
        # Two operators, since the GPU delegate lacks RELU_0_TO_1.
        minimum, maximum = spec.range
        for operator_name, bound, suffix in (("MAXIMUM", minimum, "/positive"), ("MINIMUM", maximum, "")):
            limit = graph.add_constant(f"{IO_OPS_PREFIX}{spec.name}/{operator_name.lower()}", bound, np.float32)
            clamped = self.add_tensor_like(output, spec.name + suffix, shape)
            output = self.add_operator(operator_name, [output, limit], clamped)
        return output

    def prevent_constant_folding(self, constant: int, image_input: int) -> int:
        """Return an activation that equals `constant`: its sum with zeros that are computed from one input pixel."""
        graph = self.graph
        name = graph.get_tensor_name(constant)
        shape = graph.get_shape(constant)
        _, height, width, channels = shape
        scalar_shape = [1] * _FEATURE_MAP_RANK

        pixel = self.add_slice(image_input, self.add_tensor_like(image_input, f"{name}/pixel", scalar_shape))
        if graph.get_dtype(pixel) != graph.get_dtype(constant):
            converted = self.add_tensor_like(constant, f"{name}/converted", scalar_shape)
            pixel = self.add_operator("QUANTIZE", [pixel], converted)

        factor = graph.add_constant(
            f"{IO_OPS_PREFIX}{name}/factor", 0, graph.get_dtype(constant), graph.get_quantization(constant)
        )
        zero = self.add_tensor_like(constant, f"{name}/zero", scalar_shape)
        self.add_operator("MUL", [pixel, factor], zero, schema.MulOptionsT())
        zero_vector = self.add_pad(zero, self.add_tensor_like(constant, f"{name}/cell", [1, 1, 1, channels]))

        # Padding would leave tiles that Qualcomm's compiler finds constant, and it can crash when it resizes those.
        size = self.add_int32_constant(zero_vector, "size", [height, width])
        zeros = self.add_tensor_like(constant, f"{name}/zeros", shape)
        resize_options = schema.ResizeBilinearOptionsT(halfPixelCenters=True)
        self.add_operator("RESIZE_BILINEAR", [zero_vector, size], zeros, resize_options)

        activation = self.add_tensor_like(constant, name, shape)
        return self.add_operator("ADD", [zeros, constant], activation, schema.AddOptionsT(potScaleInt16=False))

    def _add_conversion(self, source: int, output: int, name: str) -> int:
        """Convert `source` to the integer dtype of `output`.

        XNNPACK rejects a QUANTIZE between uint8 and int8, which leaves it to a slow kernel on one thread. It takes the
        same conversion through float, and fuses the two operators into a lookup table.
        """
        if self.graph.get_quantization(source):
            source = self._add_dequantize(source, name)
        return self.add_operator("QUANTIZE", [source], output)

    def _add_dequantize(self, source: int, name: str) -> int:
        output = self.graph.add_tensor(f"{IO_OPS_PREFIX}{name}/float", self.graph.get_shape(source), np.float32)
        return self.add_operator("DEQUANTIZE", [source], output)

    def _add_external_tensor(self, body_tensor: int, name: str, shape: Sequence[int]) -> int:
        """Add a model input or output for the quantized `body_tensor`: uint8 for int8, and float32 for int16."""
        graph = self.graph
        quantization = graph.get_quantization(body_tensor)
        if quantization and graph.get_dtype(body_tensor) == np.int8:
            zero_point = quantization.zero_point + _UINT8_ZERO_POINT_OFFSET
            return graph.add_tensor(IO_OPS_PREFIX + name, shape, np.uint8, (quantization.scale, zero_point))
        return graph.add_tensor(IO_OPS_PREFIX + name, shape, np.float32)
