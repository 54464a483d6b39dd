"""Inspect a .tflite file, and execute it on LiteRT with XNNPACK.

To measure activations or to simulate FP16 arithmetic, the runner executes a copy of the graph with added operators.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ....artifacts.quantization_params import quantize_array
from ....core.errors import ModelError, format_exception_message
from ....runtime.tflite.graph import Graph, read_graph
from ....runtime.tflite.interpreter import load_interpreter
from ....runtime.tflite.tensor_names import IO_TENSOR_SUFFIX
from ...backends.translator import (
    CONVERSION_OPERATORS,
    TRANSLATABLE_OPERATORS,
    UnsignedQuantization,
    get_unsigned_quantization,
)
from .base import FileActivation, Inputs, ModelRunner, Operation, dequantize_array, to_code_values

_PORTABLE_OPERATORS = TRANSLATABLE_OPERATORS | {"STRIDED_SLICE"}
"""Other converters write STRIDED_SLICE for SLICE, and both accelerators take it."""
_MAGNITUDE_TENSOR_NAME = "measurement/magnitude"
_MAXIMUM_TENSOR_NAME = "measurement/maximum"
"""The names of the tensors that `_add_activation_max_outputs` adds, and that `_add_fp16_rounding` skips."""

_RunGraph = Callable[[Inputs], Iterator[np.ndarray]]
"""Executes a graph, and returns its outputs, each of which is copied when it is read."""


class TfliteRunner(ModelRunner):
    """The .tflite file at `path`.

    Attributes:
        content: The file's bytes.
        graph: Its graph.
    """

    runtime_name = "LiteRT with XNNPACK"
    computes_fp16_in_fp32 = True

    def __init__(self, path: Path) -> None:
        """Read `path`. Raise `ModelError` if it is missing or damaged."""
        self.path = path
        self.content, self.graph, self.metadata, self.checksum_ok = read_graph(path)
        if self.metadata and self.metadata.precision == "int8" and not self.metadata.wide:
            self.activation_itemsize = 1
        self._measuring_graphs: dict[bool, tuple[_RunGraph, list[str]]] = {}
        """By `simulate_fp16`: a graph that also outputs its activations' maxima, and the activations' names."""

    def encode_inputs(self, inputs: Inputs) -> list[np.ndarray]:
        """Return `inputs` in the file's order and dtypes. Raise `ModelError` if the file has other inputs."""
        graph = self.graph
        specs = {spec.name: spec for spec in inputs}
        signature_names = {}
        if graph.model.signatureDefs:
            input_indices, _ = graph.get_io_tensors()
            signature_names = {index: name for name, index in input_indices.items()}
        arrays = []
        for index in graph.subgraph.inputs:
            name = signature_names.get(index) or graph.get_tensor_name(index)
            spec = specs.get(name)
            shape = graph.get_shape(index)
            if spec is None or shape != [1, *inputs[spec].shape]:
                expected = ", ".join(f"{other.name} {[1, *values.shape]}" for other, values in inputs.items())
                raise ModelError(f"the file has the input {name} {shape}, expected {expected}")
            values = inputs[spec][None]
            dtype = graph.get_dtype(index)
            # An Underglass file has to accept the signature's quantization. Another converter chooses its own.
            params = spec.quantization_params if self.metadata and dtype == np.uint8 else graph.get_quantization(index)
            arrays.append(values if params is None else quantize_array(values, params, dtype))
        return arrays

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        """Return the file's raw `output` tensor as (H, W, 3) float32 in 0..255."""
        if not self.metadata and (params := self.graph.get_quantization(self.graph.subgraph.outputs[0])):
            output = dequantize_array(output, params)
        return to_code_values(output[0])

    def run(self, inputs: Inputs) -> np.ndarray:
        """See `ModelRunner.run`."""
        return self.decode_output(next(self._run_unmodified(inputs)))

    def run_with_activation_max(self, inputs: Inputs, simulate_fp16: bool) -> tuple[np.ndarray, dict[str, float]]:
        """See `ModelRunner.run_with_activation_max`."""
        if simulate_fp16 not in self._measuring_graphs:
            graph = Graph(self.content)
            names = _add_activation_max_outputs(graph)
            if simulate_fp16:
                _add_fp16_rounding(graph)
            self._measuring_graphs[simulate_fp16] = self._load_graph(graph.to_bytes()), names
        run_graph, names = self._measuring_graphs[simulate_fp16]
        output, *maxima = run_graph(inputs)
        return self.decode_output(output), dict(zip(names, map(float, maxima), strict=True))

    def iter_activations(self, inputs: Inputs, names: set[str], simulate_fp16: bool) -> Iterator[FileActivation]:
        """See `ModelRunner.iter_activations`."""
        graph = Graph(self.content)
        indices = [
            index for operator in graph.operators for index in operator.outputs if graph.get_tensor_name(index) in names
        ]
        graph.subgraph.outputs = indices
        # The operators after the last of these activations need not run.
        while graph.operators and set(graph.operators[-1].outputs).isdisjoint(indices):
            graph.operators.pop()
        if simulate_fp16:
            _add_fp16_rounding(graph)
        outputs = self._load_graph(graph.to_bytes())(inputs)
        for index, values in zip(indices, outputs, strict=True):
            yield FileActivation(graph.get_tensor_name(index), values, graph.get_quantization(index))

    def unload_runtime(self) -> None:
        """See `ModelRunner.unload_runtime`."""
        vars(self).pop("_run_unmodified", None)
        self._measuring_graphs.clear()

    def read_quantizations(self, names: set[str]) -> dict[str, UnsignedQuantization | None]:
        """See `ModelRunner.read_quantizations`. A uint8 input or output is added with `IO_TENSOR_SUFFIX`."""
        graph = self.graph
        quantizations = {}
        for index in range(len(graph.tensors)):
            if (name := graph.get_tensor_name(index)) in names:
                quantizations[name] = get_unsigned_quantization(graph, index)
        if self.metadata:
            # The int8 tensor next to a uint8 input or output has its name, and must have the same quantization.
            for indices_by_name in graph.get_io_tensors():
                for name, index in indices_by_name.items():
                    if graph.get_dtype(index) == np.uint8:
                        quantizations[name + IO_TENSOR_SUFFIX] = get_unsigned_quantization(graph, index)
        return quantizations

    def list_operations(self) -> list[Operation]:
        """See `ModelRunner.list_operations`."""
        graph = self.graph
        operations = []
        for operator in graph.operators:
            operator_name = graph.get_operator_name(operator)
            if operator_name in CONVERSION_OPERATORS:
                continue
            custom_code = graph.model.operatorCodes[operator.opcodeIndex].customCode
            output_index = operator.outputs[0]
            input_names = [
                graph.get_tensor_name(index)
                for index in operator.inputs
                if index >= 0 and graph.get_constant_bytes(graph.tensors[index]) is None
            ]
            operation = Operation(
                kind=custom_code.decode() if custom_code else operator_name,
                output_name=graph.get_tensor_name(output_index),
                input_names=tuple(input_names),
                rank=len(graph.get_shape(output_index)),
                is_float=_is_float32(graph, output_index),
                is_portable=operator_name in _PORTABLE_OPERATORS,
            )
            operations.append(operation)
        return operations

    @cached_property
    def _run_unmodified(self) -> _RunGraph:
        return self._load_graph(self.content)

    def _load_graph(self, content: bytes) -> _RunGraph:
        interpreter = load_interpreter(content, None)

        def run_graph(inputs: Inputs) -> Iterator[np.ndarray]:
            try:
                for details, values in zip(interpreter.get_input_details(), self.encode_inputs(inputs), strict=True):
                    interpreter.set_tensor(details["index"], values)
                interpreter.invoke()
            except (ValueError, RuntimeError) as error:
                raise ModelError(f"LiteRT cannot run the file: {format_exception_message(error)}") from error
            return (interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details())

        return run_graph


def _is_float32(graph: Graph, index: int) -> bool:
    return bool(graph.tensors[index].type == schema.TensorType.FLOAT32)


def _get_float_activations(graph: Graph, operator: Any) -> list[int]:
    """Return the float outputs of `operator`. A dequantized FP16 constant is not an activation."""
    if graph.get_operator_name(operator) == "DEQUANTIZE" and graph.get_constant(operator.inputs[0]) is not None:
        return []
    return [index for index in operator.outputs if _is_float32(graph, index)]


def _add_activation_max_outputs(graph: Graph) -> list[str]:
    """Add an output for the largest magnitude of each float activation, and return the activations' names.

    The reduction is part of the graph, so it needs no more memory than an ordinary run.
    """
    operators = []
    maximum_indices = {}
    for operator in graph.operators:
        operators.append(operator)
        for index in _get_float_activations(graph, operator):
            shape = graph.get_shape(index)
            magnitude = graph.add_tensor(_MAGNITUDE_TENSOR_NAME, shape, np.float32)
            maximum = graph.add_tensor(_MAXIMUM_TENSOR_NAME, [], np.float32)
            axes = graph.add_constant("axes", range(len(shape)), np.int32)
            operators.append(graph.create_operator("ABS", [index], magnitude))
            operators.append(graph.create_operator("REDUCE_MAX", [magnitude, axes], maximum, schema.ReducerOptionsT()))
            maximum_indices[graph.get_tensor_name(index)] = maximum
    graph.operators[:] = operators
    graph.subgraph.outputs = [graph.subgraph.outputs[0], *maximum_indices.values()]
    return list(maximum_indices)


def _add_fp16_rounding(graph: Graph) -> None:
    """Round the inputs of `graph` and each float activation to FP16, for all their readers and for the outputs."""
    operators: list[Any] = []
    rounded_indices: dict[int, int] = {}

    def round_tensor(index: int) -> None:
        as_fp16 = graph.add_tensor("fp16", graph.get_shape(index), np.float16)
        rounded = graph.add_tensor("rounded", graph.get_shape(index), np.float32)
        operators.append(graph.create_operator("CAST", [index], as_fp16))
        operators.append(graph.create_operator("CAST", [as_fp16], rounded))
        rounded_indices[index] = rounded

    for index in graph.subgraph.inputs:
        round_tensor(index)
    for operator in graph.operators:
        operators.append(operator)
        # The maxima are measured before rounding, which would turn an overflow into infinity.
        if graph.get_tensor_name(operator.outputs[0]) not in (_MAGNITUDE_TENSOR_NAME, _MAXIMUM_TENSOR_NAME):
            operator.inputs = [rounded_indices.get(index, index) for index in operator.inputs]
            for index in _get_float_activations(graph, operator):
                round_tensor(index)
    graph.operators[:] = operators
    graph.subgraph.outputs = [rounded_indices.get(index, index) for index in graph.subgraph.outputs]
