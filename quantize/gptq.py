"""Rounding of kernels to INT8 so that the errors cancel on real inputs (Frantar et al.'s GPTQ).

Neighboring pixels and features are nearly equal. If each weight of a sharpening kernel is rounded to nearest, their sum
changes, and the image's brightness leaks into its detail. So each weight compensates the rounding errors of those
before it, as far as their inputs are correlated.

`ai_edge_quantizer` also implements GPTQ, but on an exported TFLite file. This one runs before export, so that every
export format gets the same weights.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..model.layers.conv import Conv, compute_kernel_scale
from ..model.statistics import collect_input_moments
from ..synthesis.samples import Batch

_PATCHES_PER_BATCH = 2048
"""The approximate number of input patches that are sampled for each layer."""
_DAMPING = 1e-3
"""Added to the diagonal of the normalized second moment, which makes it invertible."""
_MAX_WEIGHT = 127


@torch.no_grad()
def quantize_kernels(network: nn.Module, batches: Iterable[Batch]) -> None:
    """Round the kernel of each `Conv` to integer multiples of its per-channel scale, in place.

    Args:
        network: The network. Its kernels remain floating-point tensors.
        batches: The inputs on which the rounding errors should cancel.
    """
    layers = [module for module in network.modules() if isinstance(module, Conv)]
    moments = collect_input_moments(network, (batch.inputs for batch in batches), layers, _PATCHES_PER_BATCH)
    for layer, input_moment in moments.items():
        kernel = layer.get_kernel()
        scale = compute_kernel_scale(kernel)
        weights = (kernel / scale).reshape(layer.groups, -1, input_moment.shape[1])
        quantized = quantize_gptq(weights.cpu(), input_moment.cpu())
        layer.set_kernel(quantized.reshape(kernel.shape).to(scale.device) * scale)


def quantize_gptq(weights: Tensor, input_moment: Tensor) -> Tensor:
    """Round weights to integers one input at a time, each compensating the errors of those before it.

    Args:
        weights: (groups, outputs, inputs) weights in -127..127.
        input_moment: The (groups, inputs, inputs) second moment of the inputs, at any scale.

    Returns:
        Integer values as floats, shaped like `weights`. The largest weight of each output is rounded to nearest.
    """
    mean_power = input_moment.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-12)[:, None, None]
    damped_moment = input_moment.double() / mean_power + _DAMPING * torch.eye(input_moment.shape[1])
    # With damped_moment = U Uᵀ for an upper triangular U, the squared error has one term for each weight in turn.
    lower = torch.linalg.cholesky(damped_moment.flip(1, 2))
    feedback = (lower / lower.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT.float().contiguous()

    weights = weights.mT.contiguous()
    # A kernel's largest weight defines its scale, so it must not move.
    is_largest = weights.abs() == weights.abs().amax(1, keepdim=True)
    min_values = torch.where(is_largest, weights.round(), -_MAX_WEIGHT)
    max_values = torch.where(is_largest, weights.round(), _MAX_WEIGHT)
    errors = torch.zeros_like(weights)
    for index in range(weights.shape[1]):
        row = slice(index, index + 1)
        compensated = torch.baddbmm(weights[:, row], feedback[:, row, :index], errors[:, :index])
        errors[:, row] = weights[:, row] - compensated.round_().clamp_(min_values[:, row], max_values[:, row])
    return (weights - errors).round().mT
