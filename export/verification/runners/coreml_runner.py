"""Inspect and execute a Core ML package (.mlpackage).

On macOS, Apple's runtime computes the output. Elsewhere, and for intermediate activations everywhere, the saved MIL
program is evaluated in PyTorch by `mil_interpreter`.
"""

import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import coremltools as ct
import msgspec
import numpy as np
from coremltools.converters.mil.frontend.milproto.load import load_mil_proto
from coremltools.converters.mil.mil import types
from PIL import Image
from torch import Tensor

from ....artifacts.model_metadata import METADATA_KEY, ModelMetadata
from ....artifacts.quantization_params import QuantizationParams, quantize_array
from ....core.errors import ModelError, format_exception_message
from ....core.stderr import suppress_stderr
from ...backends.coreml_writer import RENAMED_LAYERS_KEY, compute_checksum, to_identifier
from ...backends.translator import UnsignedQuantization
from . import mil_interpreter
from .base import FileActivation, Inputs, ModelRunner, Operation, format_abbreviated_list, to_nchw_batch
from .coreml_package import CoremlPackage, read_package
from .coreml_rules import MAIN_FUNCTION, OPSET_VERSIONS, find_program_errors

HAS_APPLE_RUNTIME = sys.platform == "darwin"


class CoremlRunner(ModelRunner):
    """The .mlpackage directory at `path`."""

    def __init__(self, path: Path) -> None:
        """Read `path`. Raise `ModelError` if it is damaged, or so invalid that its program cannot be loaded."""
        self.path = path
        self.runtime_name = (
            "Apple's Core ML runtime" if HAS_APPLE_RUNTIME else "the saved program, evaluated in PyTorch"
        )
        package = read_package(path)
        program_errors = format_abbreviated_list(find_program_errors(package))
        if program_errors:
            self.format_errors = [f"the package is not a valid ML Program: {program_errors}"]
        try:
            self._function = _load_main_function(package)
        except Exception as error:  # The loader raises many types for an operation that breaks its definition.
            cause = program_errors or f"coremltools rejects it: {format_exception_message(error)}"
            raise ModelError(f"{path} is not a valid ML Program: {cause}; export it again") from error

        entries = package.model.description.metadata.userDefined
        self.metadata = ModelMetadata.from_json(entries[METADATA_KEY]) if METADATA_KEY in entries else None
        self.checksum_ok = self.metadata is None or self.metadata.crc32 == compute_checksum(package.weights_directory)
        try:
            self._renamed_layers = msgspec.json.decode(entries.get(RENAMED_LAYERS_KEY, "{}"), type=dict[str, str])
        except msgspec.MsgspecError as error:
            raise ModelError(f"{path} has damaged metadata {RENAMED_LAYERS_KEY} ({error}); export it again") from error

    def run(self, inputs: Inputs) -> np.ndarray:
        """See `ModelRunner.run`."""
        if not HAS_APPLE_RUNTIME:
            return self._evaluate_program(inputs)
        features: dict[str, Any] = {}
        for spec, values in inputs.items():
            if spec.kind == "picture":
                features[spec.name] = Image.fromarray(quantize_array(values, spec.quantization_params))
            else:
                features[spec.name] = to_nchw_batch(values)
        try:
            (image,) = self._apple_model.predict(features).values()
        except Exception as error:  # coremltools raises `Exception` itself.
            raise ModelError(f"Core ML cannot run the package: {format_exception_message(error)}") from error
        return np.asarray(image.convert("RGB"), np.float32)

    def run_with_activation_max(self, inputs: Inputs, simulate_fp16: bool) -> tuple[np.ndarray, dict[str, float]]:
        """See `ModelRunner.run_with_activation_max`."""
        maxima = {}

        def record_maximum(variable_name: str, unrounded: Tensor, _: Tensor) -> None:
            if variable_name in self._fp16_variable_names:
                minimum, maximum = unrounded.aminmax()
                maxima[variable_name] = max(abs(float(minimum)), abs(float(maximum)))

        output = self._evaluate_program(inputs, record_maximum)
        if HAS_APPLE_RUNTIME:
            output = self.run(inputs)
        return output, maxima

    def iter_activations(self, inputs: Inputs, names: set[str], simulate_fp16: bool) -> Iterator[FileActivation]:
        """See `ModelRunner.iter_activations`."""
        variable_names = self._get_variable_names(names)
        requested = set(variable_names.values())
        values = {}

        def store_value(variable_name: str, _: Tensor, rounded: Tensor) -> None:
            if variable_name in requested:
                values[variable_name] = rounded.numpy()

        self._evaluate_program(inputs, store_value)
        for name, variable in variable_names.items():
            if variable in values:
                yield FileActivation(name, values[variable])

    def unload_runtime(self) -> None:
        """See `ModelRunner.unload_runtime`."""
        vars(self).pop("_apple_model", None)

    def read_quantizations(self, names: set[str]) -> dict[str, UnsignedQuantization | None]:
        """See `ModelRunner.read_quantizations`."""
        # The final `round` has the output's name, but is the conversion to an image and not a quantized activation.
        producers = {
            operation.outputs[0].name: operation
            for operation in self._function.operations
            if operation.op_type != "round"
        }
        return {
            name: _read_quantization(producers[variable])
            for name, variable in self._get_variable_names(names).items()
            if variable in producers
        }

    def list_operations(self) -> list[Operation]:
        """See `ModelRunner.list_operations`."""
        # Core ML has no integer operators, and so no float islands. Each operation is FP16 between two quantizations,
        # which `read_quantizations` reports.
        return [
            Operation(
                kind=operation.op_type,
                output_name=operation.outputs[0].name,
                input_names=(),
                rank=operation.outputs[0].rank,
                is_float=False,
                is_portable=operation.op_type in mil_interpreter.OPERATORS,
            )
            for operation in self._function.operations
            if not mil_interpreter.is_constant(operation) and operation.op_type not in ("quantize", "dequantize")
        ]

    @cached_property
    def _fp16_variable_names(self) -> set[str]:
        operations = self._function.operations
        variables = [operation.outputs[0] for operation in operations if operation.op_type != "dequantize"]
        return {variable.name for variable in variables if variable.dtype == types.fp16}

    @cached_property
    def _apple_model(self) -> Any:
        return ct.models.MLModel(str(self.path))

    def _get_variable_names(self, layer_names: set[str]) -> dict[str, str]:
        return {name: self._renamed_layers.get(name, to_identifier(name)) for name in layer_names}

    def _evaluate_program(self, inputs: Inputs, on_result: mil_interpreter.ResultCallback | None = None) -> np.ndarray:
        arrays = {}
        for spec, values in inputs.items():
            if spec.kind == "picture":
                values = quantize_array(values, spec.quantization_params)
            arrays[spec.name] = to_nchw_batch(values)
        if arrays.keys() != self._function.inputs.keys():
            input_names = ", ".join(self._function.inputs)
            raise ModelError(f"the package has the inputs {input_names}, expected {', '.join(arrays)}")
        output = mil_interpreter.evaluate_function(self._function, arrays, on_result)
        return output[0].transpose(1, 2, 0).clip(0, 255)


def _load_main_function(package: CoremlPackage) -> Any:
    """Rebuild the saved operations, which checks their arguments and result types against their opset's definitions."""
    program = package.model.mlProgram
    version = OPSET_VERSIONS[program.functions.get(MAIN_FUNCTION).opset]
    with suppress_stderr():
        return load_mil_proto(program, version, str(package.weights_directory)).functions[MAIN_FUNCTION]


def _read_quantization(operation: Any) -> UnsignedQuantization | None:
    if operation.op_type != "dequantize":
        return None
    params = QuantizationParams(float(operation.scale.val), int(operation.zero_point.val))
    return UnsignedQuantization.from_params(np.int8, params)
