"""Inspect an .onnx file, and execute it on ONNX Runtime's CPU provider.

An integer file is in QDQ form: each activation passes through a QuantizeLinear and a DequantizeLinear node.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from ....artifacts.model_metadata import METADATA_KEY, ModelMetadata
from ....artifacts.quantization_params import QuantizationParams, quantize_array
from ....core.errors import ModelError, format_exception_message
from ....runtime.tflite.interpreter import get_default_thread_count
from ...backends.onnx_writer import compute_checksum
from ...backends.translator import UnsignedQuantization
from .base import FileActivation, Inputs, ModelRunner, Operation, to_code_values, to_nchw_batch

QDQ_OPERATORS = {"QuantizeLinear", "DequantizeLinear"}
_PORTABLE_OPERATORS = {
    *("Abs", "Add", "Div", "Max", "Min", "Mul", "Relu", "Sigmoid", "Sub"),
    *("AveragePool", "Conv", "GlobalAveragePool", "MatMul", "Resize", "Softmax"),
    *("Concat", "DepthToSpace", "Pad", "Reshape", "Slice", "SpaceToDepth", "Transpose"),
}
"""The operators that `onnx_writer` emits."""
_LOG_SEVERITY_FATAL = 4

_RunModel = Callable[[Inputs], list[np.ndarray]]
"""Executes a model, and returns all of its outputs."""


class OnnxRunner(ModelRunner):
    """The .onnx file at `path`.

    Attributes:
        model: Its protobuf message.
    """

    runtime_name = "ONNX Runtime on the CPU"

    def __init__(self, path: Path, model: onnx.ModelProto | None = None) -> None:
        """Read `path`, unless its `model` is given. Raise `ModelError` if it is damaged."""
        self.path = path
        try:
            self.model = onnx.load_from_string(path.read_bytes()) if model is None else model
        except DecodeError as error:
            raise ModelError(f"{path} is damaged or not an .onnx file; export it again") from error
        metadata_json = {entry.key: entry.value for entry in self.model.metadata_props}.get(METADATA_KEY)
        self.metadata = ModelMetadata.from_json(metadata_json) if metadata_json else None
        self.checksum_ok = self.metadata is None or self.metadata.crc32 == compute_checksum(self.model)

    def encode_inputs(self, inputs: Inputs) -> list[np.ndarray]:
        """Return `inputs` in the file's order, layout and dtypes. Raise `ModelError` if the file has other inputs."""
        specs = {spec.name: spec for spec in inputs}
        arrays = []
        for model_input in self.model.graph.input:
            spec = specs.get(model_input.name)
            if spec is None:
                raise ModelError(f"the file has the input {model_input.name}, expected {', '.join(specs)}")
            values = inputs[spec]
            if model_input.type.tensor_type.elem_type == onnx.TensorProto.UINT8:
                values = quantize_array(values, spec.quantization_params)
            arrays.append(to_nchw_batch(values))
        return arrays

    def decode_output(self, output: np.ndarray) -> np.ndarray:
        """Return the file's raw NCHW `output` tensor as (H, W, 3) float32 in 0..255."""
        return to_code_values(output[0].transpose(1, 2, 0))

    def run(self, inputs: Inputs) -> np.ndarray:
        """See `ModelRunner.run`."""
        return self.decode_output(self._run_unmodified(inputs)[0])

    def run_with_activation_max(self, inputs: Inputs, simulate_fp16: bool) -> tuple[np.ndarray, dict[str, float]]:
        """See `ModelRunner.run_with_activation_max`."""
        output, *maxima = self._run_measuring_model(inputs)
        return self.decode_output(output), dict(zip(self._float_activation_names, map(float, maxima), strict=True))

    def iter_activations(self, inputs: Inputs, names: set[str], simulate_fp16: bool) -> Iterator[FileActivation]:
        """See `ModelRunner.iter_activations`."""
        present_names = [name for node in self.model.graph.node for name in node.output if name in names]
        _, *activations = self._load_model(deepcopy(self.model), present_names)(inputs)
        return map(FileActivation, present_names, activations)

    def unload_runtime(self) -> None:
        """See `ModelRunner.unload_runtime`."""
        vars(self).pop("_run_unmodified", None)
        vars(self).pop("_run_measuring_model", None)

    def read_quantizations(self, names: set[str]) -> dict[str, UnsignedQuantization | None]:
        """See `ModelRunner.read_quantizations`."""
        initializers = {tensor.name: tensor for tensor in self.model.graph.initializer}
        quantizations: dict[str, UnsignedQuantization | None] = {}
        for node in self.model.graph.node:
            # An activation's name is on the output of its QDQ pair, and a graph input's name on a node's input.
            name = next((name for name in (node.output[0], node.input[0]) if name in names), None)
            has_constant_params = len(node.input) == 3 and initializers.keys() >= set(node.input[1:])
            if name and node.op_type in QDQ_OPERATORS and has_constant_params:
                scale = numpy_helper.to_array(initializers[node.input[1]])
                zero_point = numpy_helper.to_array(initializers[node.input[2]])
                params = QuantizationParams(scale.item(), zero_point.item())
                quantizations.setdefault(name, UnsignedQuantization.from_params(zero_point.dtype, params))
            elif node.output[0] in names:
                quantizations[node.output[0]] = None
        return quantizations

    def list_operations(self) -> list[Operation]:
        """See `ModelRunner.list_operations`."""
        graph = self.model.graph
        ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
        # An omitted optional input has the empty name.
        constant_names = {"", *(tensor.name for tensor in graph.initializer)}
        quantized_names = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
        return [
            Operation(
                kind=node.op_type,
                output_name=node.output[0],
                input_names=tuple(name for name in node.input if name not in constant_names),
                rank=ranks.get(node.output[0], 0),
                is_float=node.output[0] not in quantized_names,
                is_portable=node.op_type in _PORTABLE_OPERATORS and not node.domain,
            )
            for node in graph.node
            if node.op_type not in QDQ_OPERATORS
        ]

    @cached_property
    def _float_activation_names(self) -> list[str]:
        return [operation.output_name for operation in self.list_operations() if operation.is_float]

    @cached_property
    def _run_unmodified(self) -> _RunModel:
        return self._load_model(self.model)

    @cached_property
    def _run_measuring_model(self) -> _RunModel:
        """A copy of the model that also outputs the largest magnitude of each float activation."""
        maximum_names = {name: f"{name}/maximum" for name in self._float_activation_names}
        model = deepcopy(self.model)
        del model.graph.node[:]
        for node in self.model.graph.node:
            model.graph.node.append(node)
            name = node.output[0]
            if name in maximum_names:
                magnitude_name = f"{name}/magnitude"
                model.graph.node.append(helper.make_node("Abs", [name], [magnitude_name]))
                model.graph.node.append(
                    helper.make_node("ReduceMax", [magnitude_name], [maximum_names[name]], keepdims=0)
                )
        return self._load_model(model, list(maximum_names.values()))

    def _load_model(self, model: onnx.ModelProto, extra_output_names: Sequence[str] = ()) -> _RunModel:
        """Add `extra_output_names` to the outputs of `model`, in place, and return a function that executes it."""
        options = onnxruntime.SessionOptions()
        if extra_output_names:
            model.graph.output.extend(map(helper.make_empty_tensor_value_info, extra_output_names))
            # In the default order, all maxima are computed last, and every activation is kept in memory until then.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.log_severity_level = _LOG_SEVERITY_FATAL
        options.intra_op_num_threads = get_default_thread_count()
        # PyTorch runs between the calls, and needs the cores and the memory.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_cpu_mem_arena = False
        input_names = [model_input.name for model_input in model.graph.input]
        session = None

        def run_model(inputs: Inputs) -> list[np.ndarray]:
            nonlocal session
            input_feed = dict(zip(input_names, self.encode_inputs(inputs), strict=True))
            try:
                if session is None:
                    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
                return list(session.run(None, input_feed))
            except Exception as error:  # ONNX Runtime's exception types have no common base class.
                raise ModelError(f"ONNX Runtime cannot run the file: {format_exception_message(error)}") from error

        return run_model
