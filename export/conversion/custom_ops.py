"""Lowerings to LiteRT's native operators, for the modules that litert-torch would convert to something worse.

litert-torch converts:

- space-to-depth and depth-to-space to reshapes and a transpose of rank 5 or 6, which phone accelerators reject;
- a matrix product with a transposed operand to separate transposes;
- a mean to a sum and a constant factor, which would be wrong once the graph is reshaped to another frame size;
- a bilinear resize to the native operator, but by way of a decomposition that doubles the time of a conversion.

This module also defines the label operator, which carries an activation's name through the converter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from litert_converter.mlir import ir
from litert_torch._convert.fx_passes.optimize_layout_transposes_pass import layout_rewrite
from litert_torch.backend.experimental.torch_tfl._lowerings import _ir_operation
from litert_torch.backend.experimental.torch_tfl.torch_library_utils import custom_op_with_fake
from litert_torch.backend.lowerings import registry, utils
from torch import Tensor, nn

from ...model.layers.fake_quantize import FakeQuantize, SaturatingFakeQuantize
from ...model.layers.ops import ChannelConcat, DepthToSpace, GlobalMean, MatMul, SpaceToDepth


def _register_block_operator(name: str, module_type: type[SpaceToDepth | DepthToSpace]) -> Any:
    """Return a torch operator that computes `module_type` on NHWC tensors, and is lowered to `tfl.<name>`."""

    @custom_op_with_fake(f"underglass::{name}")
    def run_operator(nhwc: Tensor, block_size: int) -> Tensor:
        nchw_output = module_type(block_size)(nhwc.permute(0, 3, 1, 2))
        return nchw_output.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)

    @registry.lower(getattr(torch.ops.underglass, name).default)
    def lower_operator(context: Any, nhwc: ir.Value, block_size: int) -> ir.Value:
        attributes = {"block_size": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), block_size)}
        return _ir_operation(f"tfl.{name}", utils.node_meta_to_ir_types(context.node), [nhwc], attributes)

    return run_operator


_space_to_depth = _register_block_operator("space_to_depth", SpaceToDepth)
_depth_to_space = _register_block_operator("depth_to_space", DepthToSpace)


@custom_op_with_fake("underglass::resize_bilinear")
def _resize_bilinear(nhwc: Tensor, size: list[int]) -> Tensor:
    """The converter only traces this operator, so the result needs a shape and no values."""
    return nhwc.new_empty((nhwc.shape[0], *size, nhwc.shape[3]))


@registry.lower(torch.ops.underglass.resize_bilinear.default)
def _lower_resize_bilinear(context: Any, nhwc: ir.Value, size: list[int]) -> ir.Value:
    attributes = {"align_corners": ir.BoolAttr.get(False), "half_pixel_centers": ir.BoolAttr.get(True)}
    operands = [nhwc, utils.convert_shape_to_ir_value(size)]
    return _ir_operation("tfl.resize_bilinear", utils.node_meta_to_ir_types(context.node), operands, attributes)


@layout_rewrite.rewriters.register(torch.ops.aten.upsample_bilinear2d.vec)
def _rewrite_resize_to_nhwc(node: torch.fx.Node) -> None:
    """Replace the call of `resize_like` in `node`, whose input the converter has made NHWC, by the native operator."""
    nhwc, size, align_corners, *_ = node.args
    if size is None or align_corners:
        layout_rewrite.transpose_first_arg_rewriter(node)
    else:
        node.target = torch.ops.underglass.resize_bilinear.default
        node.args = (nhwc, size)


@custom_op_with_fake("underglass::label")
def _attach_label(x: Tensor, name: str) -> Tensor:
    return x.clone()


@registry.lower(torch.ops.underglass.label.default)
def _lower_label(context: Any, x: ir.Value, name: str) -> ir.Value:
    attributes = {
        "custom_code": ir.StringAttr.get(name),
        "custom_option": ir.Attribute.parse('#tfl<const_bytes : "0x">'),
    }
    return _ir_operation("tfl.custom", [x.type], [x], attributes)


layout_rewrite.rewriters.register(torch.ops.underglass.label)(layout_rewrite.noop)


def label_activation(name: str, activation: Tensor) -> Tensor:
    """Return `activation` through an identity operator that converts to a custom operator with the code `name`."""
    # A label between two permutations would keep them from cancelling, so it goes on the NHWC tensor.
    is_view_of_nhwc = (
        activation.ndim == 4 and activation._is_view() and activation.stride(1) == 1 and activation.shape[1] > 1
    )
    if is_view_of_nhwc:
        return _wrap_nhwc_operator(_attach_label, name)(activation)
    return _attach_label(activation, name)


class _NativeOperator(nn.Module):
    """A module that calls `operator`."""

    def __init__(self, operator: Callable[..., Tensor]) -> None:
        super().__init__()
        self.operator = operator

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.operator(*tensors)


def _wrap_nhwc_operator(operator: Any, *arguments: Any) -> Callable[[Tensor], Tensor]:
    """Return a function on NCHW tensors that calls `operator(nhwc, *arguments)`."""
    return lambda nchw: operator(nchw.permute(0, 2, 3, 1), *arguments).permute(0, 3, 1, 2)


def _concat_channels(*nchw_tensors: Tensor) -> Tensor:
    nhwc_tensors = [tensor.permute(0, 2, 3, 1) for tensor in nchw_tensors]
    return torch.ops.tfl.concatenation(nhwc_tensors, 3).permute(0, 3, 1, 2)


def _find_native_operator(module: nn.Module) -> Callable[..., Tensor] | None:
    match module:
        case SpaceToDepth():
            return _wrap_nhwc_operator(_space_to_depth, module.block_size)
        case DepthToSpace():
            return _wrap_nhwc_operator(_depth_to_space, module.block_size)
        case GlobalMean():
            return _wrap_nhwc_operator(torch.ops.tfl.mean, [1, 2], True)
        case ChannelConcat():
            return _concat_channels
        case nn.ZeroPad2d():
            return _wrap_nhwc_operator(nn.functional.pad, (0, 0, *module.padding))
        case MatMul():
            return partial(torch.ops.tfl.batch_matmul, adj_x=module.transpose_a, adj_y=module.transpose_b)
    return None


def replace_with_native_operators(network: nn.Module) -> None:
    """Replace, in place, each module of `network` that has a native LiteRT operator."""
    for name, module in list(network.named_modules()):
        if isinstance(module, SaturatingFakeQuantize):
            # `set_precision` adds the saturation: as a clamp in a float graph, and as the range in an integer one.
            network.set_submodule(name, FakeQuantize())
        elif operator := _find_native_operator(module):
            network.set_submodule(name, _NativeOperator(operator))
