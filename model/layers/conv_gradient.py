"""A convolution's kernel gradient as matrix products, for CPUs on which oneDNN's is slow.

With AVX2 and channels-last tensors, oneDNN takes five times as long for the gradient of a 3x3 kernel as for the
convolution itself. One matrix product for each tap takes about as long as the convolution.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_HAS_SLOW_KERNEL_GRADIENT = torch.backends.cpu.get_cpu_capability() == "AVX2"


def has_slow_kernel_gradient(input: Tensor) -> bool:
    """Return whether `convolve_with_matmul_gradient` trains faster than `F.conv2d` on `input`."""
    return _HAS_SLOW_KERNEL_GRADIENT and input.is_cpu and not torch.is_autocast_enabled("cpu")


def convolve_with_matmul_gradient(input: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """Return the zero-padded convolution of (N, C, H, W) `input` with a 3x3 `kernel`, at the size of `input`."""
    output: Tensor = _Convolution.apply(input, kernel, bias, dilation)
    return output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
        ctx.save_for_backward(input, kernel)
        ctx.dilation = dilation
        return F.conv2d(input, kernel, bias, padding=dilation, dilation=dilation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, kernel = ctx.saved_tensors
        dilation = ctx.dilation
        needs_input, _, needs_bias, _ = ctx.needs_input_grad
        input_gradient = None
        if needs_input:
            input_gradient = F.conv_transpose2d(gradient, kernel, padding=dilation, dilation=dilation)

        # With equal padded sizes, a tap's offset is the same for every row of the flattened tensors.
        inputs = F.pad(input.movedim(1, -1), (0, 0, *[dilation] * 4)).flatten(0, 2)
        gradients = F.pad(gradient.movedim(1, -1), (0, 0, 0, 2 * dilation, 0, 2 * dilation)).flatten(0, 2)
        padded_width = input.shape[3] + 2 * dilation
        offsets = [dilation * (row * padded_width + column) for row, column in product(range(3), repeat=2)]
        gradients = gradients[: len(gradients) - offsets[-1]]
        taps = [gradients.T @ inputs[offset : offset + len(gradients)] for offset in offsets]
        kernel_gradient = torch.stack(taps, 1).unflatten(1, (3, 3)).movedim(-1, 1)
        return input_gradient, kernel_gradient, gradients.sum(0) if needs_bias else None, None
