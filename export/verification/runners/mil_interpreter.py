"""Evaluate a function in MIL, Core ML's intermediate language, with PyTorch.

Each operation is computed in float32, and its result is rounded to its declared type. This stands in for Apple's
runtime, which needs macOS.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil import types
from torch import Tensor
from torch.nn import functional as F

from ....core.errors import ModelError
from ....model.layers.ops import DepthToSpace, SpaceToDepth

ResultCallback = Callable[[str, Tensor, Tensor], None]
"""Takes a variable's name, its float32 value, and that value rounded to the variable's type."""


def _evaluate_conv(
    x: Tensor, weight: Tensor, bias: Tensor, strides: Any, dilations: Any, pad: Any, groups: int, **_: Any
) -> Tensor:
    top, bottom, left, right = pad
    return F.conv2d(F.pad(x, (left, right, top, bottom)), weight, bias, strides, 0, dilations, groups)


def _evaluate_resize(x: Tensor, target_size_height: int, target_size_width: int, sampling_mode: str) -> Tensor:
    if sampling_mode != "UNALIGN_CORNERS":
        raise ModelError(f"resize_bilinear has the sampling mode {sampling_mode}, expected UNALIGN_CORNERS")
    return F.interpolate(x, (target_size_height, target_size_width), mode="bilinear")


def _evaluate_pad(x: Tensor, pad: list[int], mode: str, constant_val: Tensor) -> Tensor:
    # MIL lists the paddings from the first axis, and PyTorch from the last.
    torch_paddings = np.reshape(pad, (-1, 2))[::-1].ravel().tolist()
    return F.pad(x, torch_paddings, mode, float(constant_val))


def _evaluate_slice(x: Tensor, begin: list[int], size: list[int]) -> Tensor:
    return x[tuple(slice(start, start + length) for start, length in zip(begin, size, strict=True))]


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "abs": lambda x: x.abs(),
    "add": lambda x, y: x + y,
    "avg_pool": lambda x, kernel_sizes, strides, **_: F.avg_pool2d(x, kernel_sizes, strides),
    "cast": lambda x, dtype: x,
    "concat": lambda values, axis, **_: torch.cat(values, axis),
    "conv": _evaluate_conv,
    "depth_to_space": lambda x, block_size: DepthToSpace(block_size)(x),
    "dequantize": lambda input, scale, zero_point: (input - zero_point) * scale,
    "matmul": lambda x, y, transpose_x, transpose_y: (x.mT if transpose_x else x) @ (y.mT if transpose_y else y),
    "maximum": lambda x, y: x.maximum(y),
    "minimum": lambda x, y: x.minimum(y),
    "mul": lambda x, y: x * y,
    "pad": _evaluate_pad,
    "quantize": lambda input, scale, zero_point, output_dtype: (input / scale).round_().add_(zero_point),
    "real_div": lambda x, y: x / y,
    "reduce_mean": lambda x, axes, keep_dims: x.mean(axes, keep_dims),
    "relu": lambda x: x.relu(),
    "reshape": lambda x, shape: x.reshape(shape),
    "resize_bilinear": _evaluate_resize,
    "round": lambda x: x.round(),
    "sigmoid": lambda x: x.sigmoid(),
    "slice_by_size": _evaluate_slice,
    "softmax": lambda x, axis: x.softmax(axis),
    "space_to_depth": lambda x, block_size: SpaceToDepth(block_size)(x),
    "sub": lambda x, y: x - y,
    "transpose": lambda x, perm: x.permute(perm),
}
"""The implementation of each MIL operation type. The parameters have the names of the operation's inputs."""


def is_constant(operation: Any) -> bool:
    """Return whether `operation` defines a constant. It is None for an input of the function."""
    return operation is not None and operation.op_type.startswith("const")


@torch.no_grad()
def evaluate_function(
    function: Any, inputs: Mapping[str, np.ndarray], on_result: ResultCallback | None = None
) -> np.ndarray:
    """Return the only output of a MIL function, as float32.

    Args:
        function: A coremltools `Function`.
        inputs: Its inputs by name.
        on_result: Called with the result of each operation.

    Raises:
        ModelError: The function has an operation that is not implemented.
    """
    values = {name: torch.from_numpy(array).float() for name, array in inputs.items()}
    operations = [operation for operation in function.operations if not is_constant(operation)]
    remaining_reads = Counter(variable.name for operation in operations for variable in _list_inputs(operation))

    def read_argument(argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return [read_argument(variable) for variable in argument]
        if is_constant(argument.op):
            return _read_constant(argument)
        # The last read frees the value.
        remaining_reads[argument.name] -= 1
        return values[argument.name] if remaining_reads[argument.name] else values.pop(argument.name)

    for operation in operations:
        if operation.op_type not in OPERATORS:
            raise ModelError(f"the MIL operation {operation.op_type} is not implemented in PyTorch")
        arguments = {name: read_argument(argument) for name, argument in operation.inputs.items()}
        unrounded = OPERATORS[operation.op_type](**arguments)
        del arguments
        (output,) = operation.outputs
        values[output.name] = _round_to_dtype(unrounded, types.nptype_from_builtin(output.dtype))
        if on_result:
            on_result(output.name, unrounded, values[output.name])
    return values[function.outputs[0].name].numpy()


def _list_inputs(operation: Any) -> list[Any]:
    variables: list[Any] = []
    for argument in operation.inputs.values():
        variables += argument if isinstance(argument, tuple | list) else [argument]
    return variables


def _read_constant(variable: Any) -> Any:
    """Return a float constant as a float32 tensor, and any other as a Python value."""
    is_compressed = variable.op.op_type != "const"
    value = np.asarray(variable.op.materialized_val_inference() if is_compressed else variable.val)
    return torch.from_numpy(value.astype(np.float32)) if value.dtype.kind == "f" else value.tolist()


def _round_to_dtype(x: Tensor, dtype: type) -> Tensor:
    """Return `x` as float32 with the precision and range of `dtype`. An integer result is rounded already."""
    if np.issubdtype(dtype, np.integer):
        return x.clamp(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.half().float() if dtype == np.float16 else x
