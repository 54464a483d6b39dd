"""Checks that need no execution: a file's operators, and its quantization parameters against the trained ones.

A "float island" is a float operator in an integer file. An accelerator for integers would leave it to the CPU.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from ...artifacts.model_metadata import ModelMetadata
from ...artifacts.signature import BOXES
from ...model.layers.traversal import get_layer_name
from ...runtime.tflite.tensor_names import IO_OPS_PREFIX
from ..backends.translator import UnsignedQuantization
from ..conversion.precision import ActivationQuantization
from .reference import FloatReference
from .runners.base import Operation, format_abbreviated_list

_MAX_TENSOR_RANK = 4
_CLAMP_OPERATION_COUNT = 2
"""A float output is clamped by a maximum and a minimum, which are the last operations of a file."""
_SCALE_RELATIVE_TOLERANCE = 1e-3
_SCALE_ABSOLUTE_TOLERANCE = 3e-8
"""Both tolerances allow for Core ML, which stores a scale in FP16."""


def find_operator_errors(operations: Sequence[Operation], metadata: ModelMetadata) -> Iterator[str]:
    """Yield a message for each reason why an accelerator would reject some `operations` of a file with `metadata`."""
    # In reverse, so that the first operation of each kind is the one that remains.
    unsupported = {operation.kind: operation for operation in reversed(operations) if not operation.is_portable}
    for operation in unsupported.values():
        yield f"the file has an unsupported operator, {operation.kind}, at {operation.output_name}"
    high_rank = next((operation for operation in operations if operation.rank > _MAX_TENSOR_RANK), None)
    if high_rank:
        yield f"the tensor {high_rank.output_name} has rank {high_rank.rank}, expected at most {_MAX_TENSOR_RANK}"
    if metadata.has_integer_activations:
        islands = [f"{operation.kind} at {operation.output_name}" for operation in _find_float_islands(operations)]
        if islands:
            yield f"the file has a float island: {format_abbreviated_list(islands)}"


def _find_float_islands(operations: Sequence[Operation]) -> list[Operation]:
    """Return the float operations other than the arithmetic on boxes and the clamping of a float output."""
    box_tensor_names = {BOXES.name, IO_OPS_PREFIX + BOXES.name}
    final_operations = operations[-_CLAMP_OPERATION_COUNT:]
    islands = []
    for operation in operations:
        is_output_clamp = operation in final_operations and operation.kind.upper().startswith(("MAX", "MIN"))
        if operation.input_names and box_tensor_names.issuperset(operation.input_names):
            box_tensor_names.add(operation.output_name)
        elif operation.is_float and not is_output_clamp:
            islands.append(operation)
    return islands


def find_quantization_errors(
    quantizations: Mapping[str, UnsignedQuantization | None], metadata: ModelMetadata, reference: FloatReference
) -> Iterator[str]:
    """Yield messages for the activations of an integer file that are not quantized as they were trained.

    Args:
        quantizations: The file's quantization of each activation, by name. None means float.
        metadata: The file's metadata. A float file has no errors.
        reference: The float network, with at least one test case computed.
    """
    if not metadata.has_integer_activations:
        return
    trained_quantizations = reference.source.get_quantizations(metadata.precision)
    last_activation_name = next(reversed(reference.activation_sizes))
    (output_spec,) = reference.source.signature.outputs
    mismatches = []
    float_names = []
    for name, actual in quantizations.items():
        layer_name = get_layer_name(name)
        trained = trained_quantizations[layer_name]
        if actual is None:
            # Core ML keeps an int16 layer in FP16.
            if not trained.is_int16:
                float_names.append(name)
            continue
        # A last layer that is only rearranged into the output has the output's parameters.
        if name == last_activation_name and not _describe_mismatch(actual, trained_quantizations[output_spec.name]):
            continue
        if mismatch := _describe_mismatch(actual, trained):
            mismatches.append(f"{layer_name} has {mismatch}")
    if mismatches:
        yield f"the file has a wrong scale: {format_abbreviated_list(list(dict.fromkeys(mismatches)))}"
    if float_names:
        yield f"these activations are float, expected integer: {format_abbreviated_list(sorted(float_names))}"


def _describe_mismatch(actual: UnsignedQuantization, trained: ActivationQuantization) -> str | None:
    dtype, trained_params = trained.get_dtype_and_params(as_int16=actual.bit_width == 16)
    expected = UnsignedQuantization.from_params(dtype, trained_params).params
    scale, zero_point = actual.params
    if not math.isclose(scale, expected.scale, rel_tol=_SCALE_RELATIVE_TOLERANCE, abs_tol=_SCALE_ABSOLUTE_TOLERANCE):
        return f"the scale {scale:.4g} (expected {expected.scale:.4g})"
    if zero_point != expected.zero_point:
        return f"the zero point {zero_point} (expected {expected.zero_point})"
    return None
