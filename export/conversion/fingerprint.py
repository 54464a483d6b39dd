"""The graph fingerprint: networks with equal fingerprints convert to the same graph, apart from their weights.

The fingerprint is a SHA-256 of a trace of the network's operators and of the conversion code. It is stored in each
exported file, so that a later export can reuse that file's operators and skip the slow converter.
"""

import ast
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils.weak import WeakTensorKeyDictionary

from ...core.geometry import Size
from ...model.base import Network
from ...model.layers.conv import Conv
from ...model.layers.traversal import hook_activations

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_CONVERSION_SOURCES = (
    "export/conversion/converter.py",
    "export/conversion/custom_ops.py",
    "export/conversion/precision.py",
    "export/conversion/integer_rewrites.py",
    "runtime/tflite/tensor_names.py",
)
"""The modules that write the body of a packed INT8 file, and that undo their own rewrites when it is reused. The I/O
ops are not among them, since each export replaces those."""


def compute_graph_fingerprint(network: Network, conditioning_maps: Sequence[Tensor], size: Size) -> str:
    """Return the SHA-256 of the operators that `network` executes and of the code that converts them.

    It costs one forward pass. The versions of torch and the converter are not part of it: a graph that an earlier
    version converted still computes the same function.

    Args:
        network: A folded network.
        conditioning_maps: Its constant inputs, (1, C, rows, columns). Only their shapes count.
        size: The frame size at which it is converted.
    """
    # `custom_ops` replaces modules by their type, so modules that execute the same operators can convert differently.
    module_types = [f"{name}: {type(module).__name__}" for name, module in network.named_modules()]
    lines = [*trace_operators(network, conditioning_maps, size), *module_types, hash_conversion_code()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


@torch.no_grad()
def trace_operators(network: Network, conditioning_maps: Sequence[Tensor], size: Size) -> list[str]:
    """Return one line for each input, operator, layer name and output of a forward pass.

    The arguments are those of `compute_graph_fingerprint`.
    """
    signature = network.signature
    inputs = {}
    for spec in signature.inputs:
        ones = torch.ones(spec.get_shape(size))
        inputs[spec.name] = ones.permute(0, 3, 1, 2) if ones.ndim == 4 else ones
    for name, conditioning_map in zip(signature.fields, conditioning_maps, strict=True):
        inputs[f"conditioning map {name}"] = torch.ones_like(conditioning_map)
    tracer = _OperatorTracer(network)
    for name, tensor in inputs.items():
        tracer.record_outputs(f"input {name}", [tensor])
    with hook_activations(network, tracer.record_layer), tracer:
        output = network(*inputs.values())
    return [*tracer.lines, f"output {signature.outputs[0].name} = {tracer.format_argument(output)}"]


class _OperatorTracer(TorchFunctionMode):
    """Records each call of torch's Python API that reads an activation.

    The ATen operators below that API depend on strides, and so on the CPU's kernels. A call that reads only constants
    is not recorded: its result is hashed by value where it meets an activation. The values that `set_precision`
    overwrites are left out, which are the parameters of each `Conv` and those that pass through a
    `FakeQuantize`.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._activation_ids = WeakTensorKeyDictionary()
        self._id_counter = count()
        self._parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
        self._conv_parameter_names = {
            id(parameter): name
            for prefix, module in network.named_modules()
            if isinstance(module, Conv)
            for name, parameter in module.named_parameters(prefix, recurse=False)
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        outputs = _find_tensors(args[0] if func is Tensor.__setitem__ else result)
        reads_activation = any(tensor in self._activation_ids for tensor in _find_tensors([*args, *kwargs.values()]))
        if outputs and reads_activation:
            is_convolution = func is torch.conv2d
            arguments = [self.format_argument(value, is_convolution) for value in args]
            arguments += [f"{key}={self.format_argument(kwargs[key], is_convolution)}" for key in sorted(kwargs)]
            self.record_outputs(f"{resolve_name(func) or func.__name__}({', '.join(arguments)})", outputs)
        return result

    def record_outputs(self, expression: str, outputs: Sequence[Tensor]) -> None:
        """Add a line that defines `outputs` as new activations, computed by `expression`."""
        definitions = []
        for tensor in outputs:
            self._activation_ids[tensor] = f"%{next(self._id_counter)}"
            definitions.append(f"{self._activation_ids[tensor]} {_format_type(tensor)}")
        self.lines.append(f"{', '.join(definitions)} = {expression}")

    def record_layer(self, name: str, tensor: Tensor) -> Tensor:
        """Record that `tensor` passes through the `FakeQuantize` of the layer `name`, and return its output."""
        is_parameter = tensor.untyped_storage().data_ptr() in self._parameter_addresses
        source = "parameter" if is_parameter else self.format_argument(tensor)
        # A new tensor object, so that other readers of `tensor` are not recorded as readers of the layer.
        output = tensor.detach()
        self.record_outputs(f"layer {name}({source})", [output])
        return output

    def format_argument(self, value: Any, is_convolution: bool = False) -> str:
        """Return text for `value` that is the same in every process. A convolution's weights are given by name."""
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self.format_argument, value))}]"
        if not isinstance(value, Tensor):
            return repr(value)
        if value in self._activation_ids:
            return str(self._activation_ids[value])
        if is_convolution and id(value) in self._conv_parameter_names:
            return f"{self._conv_parameter_names[id(value)]} {_format_type(value)}"
        return f"{hashlib.sha256(value.detach().numpy().tobytes()).hexdigest()} {_format_type(value)}"


def _find_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _find_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _format_type(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


@cache
def hash_conversion_code() -> str:
    """Return the SHA-256 of the syntax trees of `_CONVERSION_SOURCES`."""
    trees = [ast.parse((_PACKAGE_DIRECTORY / source).read_bytes()) for source in _CONVERSION_SOURCES]
    return hashlib.sha256(_format_syntax(trees).encode()).hexdigest()


def _format_syntax(node: Any) -> str:
    """Return a syntax tree as text, without docstrings. The text of `ast.dump` depends on the Python version."""
    if isinstance(node, list):
        return f"[{', '.join(_format_syntax(item) for item in node if not _is_docstring(item))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    # Later versions of Python add fields, which are empty in code that does not use the new syntax.
    children = [f"{name}={_format_syntax(child)}" for name, child in ast.iter_fields(node) if child not in (None, [])]
    return f"{type(node).__name__}({', '.join(children)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
