"""Set the precision of a .tflite network body, which is the graph without the operators that pad, crop and convert.

Each activation in the body has the name of its layer. By those names, all weights and quantization parameters are
copied from the PyTorch network, so an INT8 graph is as good a starting point as a freshly converted float graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from ...artifacts.model_metadata import INTEGER_PRECISIONS, Precision
from ...artifacts.quantization_params import QuantizationParams
from ...model.base import Network, fold_network
from ...model.layers.conv import Conv, compute_kernel_scale
from ...model.layers.fake_quantize import FixedFakeQuantize, SaturatingFakeQuantize
from ...model.layers.traversal import get_fake_quantizers, get_layer_name, hook_activations
from ...runtime.tflite.graph import Graph
from ...runtime.tflite.tensor_names import BIAS_SUFFIX, CONDITIONING_MAP_PREFIX, CONVERTED_SUFFIX, KERNEL_SUFFIX
from .integer_rewrites import restore_average_pools, rewrite_integer_operators

_KERNEL_AXIS_ORDERS = {"CONV_2D": (0, 2, 3, 1), "DEPTHWISE_CONV_2D": (1, 2, 3, 0)}
"""The convolution operators, each with the permutation from PyTorch's kernel layout to its own."""
_SCALE_PRESERVING_OPERATORS = {
    "AVERAGE_POOL_2D",
    "CONCATENATION",
    "DEPTH_TO_SPACE",
    "PAD",
    "RESHAPE",
    "RESIZE_BILINEAR",
    "SLICE",
    "SPACE_TO_DEPTH",
}
"""LiteRT requires their inputs and output to have the same quantization parameters."""
_FLOAT_WEIGHT_DTYPES = {"fp32": np.float32, "fp16": np.float16}
"""All other precisions have int8 kernels."""
_INT16_SCALE_DIVISOR = 2**5
"""Of the eight additional bits of int16, five refine the scale, and three hold what the int8 range would clip."""
_MAX_QUANTIZED_BIAS = 2**30


@dataclass(frozen=True)
class ActivationQuantization:
    """How an activation is quantized in a file.

    Attributes:
        params: The trained int8 scale and zero point.
        is_int16: Whether the file keeps the activation in int16.
        has_headroom: Whether values can exceed the trained range. Otherwise int16 covers just that range.
    """

    params: QuantizationParams
    is_int16: bool
    has_headroom: bool = True

    def get_dtype_and_params(self, as_int16: bool) -> tuple[type, QuantizationParams]:
        """Return the activation's dtype and parameters as an int16 tensor if `as_int16`, or else as an int8 one."""
        if not as_int16:
            return np.int8, self.params
        scale, zero_point = self.params
        if self.has_headroom:
            return np.int16, QuantizationParams(scale / _INT16_SCALE_DIVISOR, 0)
        max_magnitude = scale * (128 + abs(zero_point))
        return np.int16, QuantizationParams(max_magnitude / 2**15, 0)


def get_activation_quantizations(network: Network, precision: Precision) -> dict[str, ActivationQuantization]:
    """Return the quantization at `precision` of each layer, input and output of the folded `network`, by name."""
    is_all_int16 = precision == "w8a16"
    quantizations = {}
    for name, quantizer in get_fake_quantizers(network).items():
        quantizations[name] = ActivationQuantization(
            quantizer.get_quantization_params(),
            is_int16=is_all_int16 or quantizer.is_int16,
            has_headroom=not isinstance(quantizer, FixedFakeQuantize),
        )
    for spec in (*network.signature.inputs, *network.signature.outputs):
        if spec.kind != "boxes":
            scale, uint8_zero_point = spec.quantization_params
            params = QuantizationParams(scale, uint8_zero_point - 128)
            quantizations[spec.name] = ActivationQuantization(params, is_int16=is_all_int16, has_headroom=False)
    return quantizations


def set_precision(graph: Graph, network: Network, precision: Precision) -> None:
    """Write the weights and quantization parameters of `network` into `graph`, in place.

    Args:
        graph: A float or all-int8 body of a network with the same graph fingerprint.
        network: The network. It is not modified.
        precision: The precision that `graph` gets.
    """
    network = fold_network(network)
    _remove_conversions(graph)
    _reset_to_float(graph, network)
    if precision in INTEGER_PRECISIONS:
        _quantize_activations(graph, get_activation_quantizations(network, precision))
    for operator in list(graph.operators):
        if graph.get_operator_name(operator) in _KERNEL_AXIS_ORDERS:
            _set_weights(graph, operator, network, precision)
    if precision in INTEGER_PRECISIONS:
        rewrite_integer_operators(graph)
    else:
        _clamp_saturating_layers(graph, network)
    graph.prune_unused()


def _remove_conversions(graph: Graph) -> None:
    """Undo the int8 rewrites, and remove each QUANTIZE operator with the converted copy that it reads or writes."""
    restore_average_pools(graph)
    originals_by_copy = {}
    operators = []
    for operator in graph.operators:
        if graph.get_operator_name(operator) != "QUANTIZE":
            operators.append(operator)
        elif graph.get_tensor_name(operator.inputs[0]).endswith(CONVERTED_SUFFIX):
            originals_by_copy[operator.inputs[0]] = operator.outputs[0]
        else:
            originals_by_copy[operator.outputs[0]] = operator.inputs[0]
    graph.operators[:] = operators
    graph.redirect_tensors(originals_by_copy)
    for operator in graph.operators:
        operator.outputs = [originals_by_copy.get(index, index) for index in operator.outputs]
    graph.prune_unused()


def _reset_to_float(graph: Graph, network: Network) -> None:
    """Make every activation float32, and give each constant activation its value in `network`."""
    quantizers = get_fake_quantizers(network)
    constant_indices = {}
    for index, tensor in enumerate(graph.tensors):
        if graph.get_quantization(index):
            graph.set_dtype(index, np.float32)
        name = graph.get_tensor_name(index)
        if get_layer_name(name) in quantizers and graph.get_constant_bytes(tensor) is not None:
            constant_indices[name] = index
    if constant_indices:
        _set_constant_activations(graph, network, constant_indices)


@torch.no_grad()
def _set_constant_activations(graph: Graph, network: Network, constant_indices: Mapping[str, int]) -> None:
    """Run `network` once to read the constants that pass through a `FakeQuantize`, such as learned dictionaries."""

    def copy_constant(name: str, activation: Tensor) -> Tensor:
        if name in constant_indices:
            index = constant_indices[name]
            graph.set_constant(index, activation.numpy().reshape(graph.get_shape(index)))
        return activation

    map_indices = [
        index for index in range(len(graph.tensors)) if graph.get_tensor_name(index).startswith(CONDITIONING_MAP_PREFIX)
    ]
    inputs = [torch.ones(graph.get_shape(index)) for index in (*graph.subgraph.inputs, *map_indices)]
    nchw_inputs = [tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for tensor in inputs]
    with hook_activations(network, copy_constant):
        network(*nchw_inputs)


def _get_activation_inputs(graph: Graph, operator: Any) -> list[int]:
    """Return the inputs of `operator` that are neither weights nor int32 arguments such as shapes."""
    is_convolution = graph.get_operator_name(operator) in _KERNEL_AXIS_ORDERS
    inputs = operator.inputs[:1] if is_convolution else operator.inputs
    return [index for index in inputs if graph.get_dtype(index) != np.int32]


def _assign_quantizations(
    graph: Graph, layer_quantizations: Mapping[str, ActivationQuantization]
) -> dict[int, ActivationQuantization]:
    """Return the quantization of each tensor, by index. The arithmetic on boxes has none, and stays in float.

    Tensors that scale-preserving operators connect form a group. It gets the parameters of the graph input or output
    in it, or else those of its first layer.
    """
    groups = {index: [index] for index in range(len(graph.tensors))}
    for operator in graph.operators:
        if graph.get_operator_name(operator) in _SCALE_PRESERVING_OPERATORS:
            connected = (*_get_activation_inputs(graph, operator), *operator.outputs)
            merged_group = sorted({member for index in connected for member in groups[index]})
            groups |= dict.fromkeys(merged_group, merged_group)

    io_indices = {*graph.subgraph.inputs, *graph.subgraph.outputs}
    quantizations = {}
    for index, group in groups.items():
        members = [member for member in group if member in io_indices] or group
        layer_names = [get_layer_name(graph.get_tensor_name(member)) for member in members]
        candidates = [layer_quantizations[name] for name in layer_names if name in layer_quantizations]
        if candidates:
            is_int16 = any(candidate.is_int16 for candidate in candidates)
            quantizations[index] = replace(candidates[0], is_int16=is_int16)
    return quantizations


def _quantize_activations(graph: Graph, layer_quantizations: Mapping[str, ActivationQuantization]) -> None:
    """Give each activation its integer dtype, and convert between dtypes where an operator mixes them."""
    quantizations = _assign_quantizations(graph, layer_quantizations)
    for index, quantization in quantizations.items():
        is_layer = get_layer_name(graph.get_tensor_name(index)) in layer_quantizations
        constant_values = graph.get_constant(index) if is_layer else None
        graph.set_dtype(index, *quantization.get_dtype_and_params(quantization.is_int16))
        if constant_values is not None:
            graph.set_constant(index, constant_values)

    operators = []
    for operator in graph.operators:
        operators += _insert_conversions(graph, operator, quantizations)
        if isinstance(operator.builtinOptions, schema.AddOptionsT):
            # The scales are not powers of two.
            operator.builtinOptions.potScaleInt16 = False
    graph.operators[:] = operators


def _insert_conversions(graph: Graph, operator: Any, quantizations: Mapping[int, ActivationQuantization]) -> list[Any]:
    """Return `operator` with the QUANTIZE operators that it needs before and after it.

    It computes in float if an input is float, and otherwise in int16 if an input or its output is int16.
    """
    inputs = _get_activation_inputs(graph, operator)
    (output,) = operator.outputs
    is_float = any(index not in quantizations for index in inputs)
    is_int16 = not is_float and any(quantizations[index].is_int16 for index in (*inputs, output))

    operators = []
    for index in dict.fromkeys(inputs):
        if is_int16 and not quantizations[index].is_int16:
            int16_input = _add_converted_copy(graph, index, *quantizations[index].get_dtype_and_params(as_int16=True))
            operators.append(graph.create_operator("QUANTIZE", [index], int16_input))
            operator.inputs = [int16_input if other == index else other for other in operator.inputs]
    operators.append(operator)
    if output in quantizations and (is_float or is_int16 != quantizations[output].is_int16):
        if is_float:
            unconverted = _add_converted_copy(graph, output, np.float32)
        else:
            unconverted = _add_converted_copy(graph, output, *quantizations[output].get_dtype_and_params(is_int16))
        operator.outputs = [unconverted]
        operators.append(graph.create_operator("QUANTIZE", [unconverted], output))
    return operators


def _add_converted_copy(graph: Graph, index: int, dtype: type, params: QuantizationParams | None = None) -> int:
    return graph.add_tensor(graph.get_tensor_name(index) + CONVERTED_SUFFIX, graph.get_shape(index), dtype, params)


def _set_weights(graph: Graph, operator: Any, network: Network, precision: Precision) -> None:
    """Give the convolution `operator` the kernel and bias of the layer after which its output is named."""
    name = graph.get_tensor_name(operator.outputs[0])
    layer = network.get_submodule(name.removesuffix(CONVERTED_SUFFIX))
    assert isinstance(layer, Conv) and layer.bias is not None
    axis_order = _KERNEL_AXIS_ORDERS[graph.get_operator_name(operator)]
    input_index = operator.inputs[0]
    bias_values = layer.bias.numpy()

    if precision in _FLOAT_WEIGHT_DTYPES:
        dtype = _FLOAT_WEIGHT_DTYPES[precision]
        kernel = _add_float_constant(graph, name + KERNEL_SUFFIX, layer.weight.permute(axis_order).numpy(), dtype)
        # With a float32 bias on an FP16 kernel, TensorFlow 2.19 computes wrong results.
        bias = _add_float_constant(graph, name + BIAS_SUFFIX, bias_values, dtype)
    else:
        scales = compute_kernel_scale(layer.weight)
        quantized_kernel = (layer.weight / scales).round().permute(axis_order).numpy()
        kernel_scales = scales.flatten().numpy()
        kernel = graph.add_constant(name + KERNEL_SUFFIX, quantized_kernel, np.int8)
        _set_per_channel_scales(graph, kernel, kernel_scales, axis_order.index(0))
        if input_params := graph.get_quantization(input_index):
            bias_scales = np.float32(input_params.scale) * kernel_scales
            bias = _add_quantized_bias(graph, operator, name + BIAS_SUFFIX, bias_values, bias_scales)
        else:
            bias = graph.add_constant(name + BIAS_SUFFIX, bias_values, np.float32)
    operator.inputs = [input_index, kernel, bias]


def _add_quantized_bias(graph: Graph, operator: Any, name: str, values: np.ndarray, scales: np.ndarray) -> int:
    """Add the integer bias of the convolution `operator`, and return its index."""
    # On int16, LiteRT's fast convolution takes only an int32 bias, and has to be told so.
    if graph.get_dtype(operator.inputs[0]) == np.int16 and graph.get_operator_name(operator) == "CONV_2D":
        operator.builtinOptions.quantizedBiasType = schema.TensorType.INT32
    integers = np.rint(values / scales.astype(float)).clip(-_MAX_QUANTIZED_BIAS, _MAX_QUANTIZED_BIAS)
    index = graph.add_constant(name, integers, np.int32)
    _set_per_channel_scales(graph, index, scales, axis=0)
    return index


def _add_float_constant(graph: Graph, name: str, values: np.ndarray, storage_dtype: type) -> int:
    """Store `values` as `storage_dtype`, and return the index of a float32 tensor that holds them."""
    stored = graph.add_constant(name, values, storage_dtype)
    if storage_dtype != np.float16:
        return stored
    dequantized = graph.add_tensor(f"{name}/float", values.shape, np.float32)
    graph.operators.insert(0, graph.create_operator("DEQUANTIZE", [stored], dequantized))
    return dequantized


def _set_per_channel_scales(graph: Graph, index: int, scales: np.ndarray, axis: int) -> None:
    graph.tensors[index].quantization = schema.QuantizationParametersT(
        scale=scales, zeroPoint=np.zeros(len(scales), np.int64), quantizedDimension=axis
    )


def _clamp_saturating_layers(graph: Graph, network: Network) -> None:
    """Clamp the float activations that `network` saturates. In an integer graph, their range does that."""
    limits = {
        name: quantizer.limit
        for name, quantizer in get_fake_quantizers(network).items()
        if isinstance(quantizer, SaturatingFakeQuantize)
    }
    operators = []
    for operator in graph.operators:
        if limit := limits.get(graph.get_tensor_name(operator.outputs[0])):
            operators += graph.clamp_output(operator, -limit, limit)
        else:
            operators.append(operator)
    graph.operators[:] = operators
