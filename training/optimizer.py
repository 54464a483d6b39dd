"""The optimizers, their parameter groups and the learning rate schedule.

The schedule is a function of the fraction of the budget that is spent, not of the step, since a budget may be in
minutes. That is why `torch.optim.lr_scheduler` is not used.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..model.tensors import has_native_bf16
from .recipe import OptimizerConfig

_BIAS_LR_SCALE = 1 / 4
_QUANTIZER_LR_SCALE = 10
"""The learned factors of quantization scales are logarithms, which need larger steps than weights."""
_INITIAL_WARMUP_FACTOR = 0.05

_MOMENTUM = 0.9
_FIRST_MOMENT_RATE = 0.1
_SECOND_MOMENT_RATE = 0.05
_ADAM_EPSILON = 1e-8
_ADAM_UPDATE_RMS = 0.2
"""The typical root mean square of Adam's update, to which Muon's is scaled."""
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 5


class Muon(torch.optim.Optimizer):
    """Jordan et al.'s Muon for kernels, scaled to Adam's step size, and Adam for all other parameters.

    `torch.optim.Muon` takes only matrices, and one at a time. This one batches the matrix products of all kernels of
    one shape.

    Args:
        groups: Parameter groups, each with a `weight_decay`. A group holds either only kernels, which have two or more
            dimensions, or none.
    """

    _step_supports_amp_scaling = True
    """Keeps the FP16 gradient scaler from synchronizing with the GPU to skip a step. The caller must unscale."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update each parameter that has a gradient. `closure` is ignored."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            gradients = [parameter.grad for parameter in parameters]
            if hasattr(self, "found_inf"):
                # The scaler sets that attribute. Gradients that overflowed count as zero, and it lowers its scale.
                for gradient in gradients:
                    gradient.nan_to_num_(0, 0, 0)
            momenta = self._get_state_buffers(parameters, "momentum")
            torch._foreach_lerp_(momenta, gradients, _FIRST_MOMENT_RATE)
            if parameters[0].ndim > 1:
                nesterov_gradients = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
                updates = _orthogonalize_updates(nesterov_gradients)
            else:
                second_moments = self._get_state_buffers(parameters, "power")
                torch._foreach_lerp_(second_moments, torch._foreach_mul(gradients, gradients), _SECOND_MOMENT_RATE)
                denominators = torch._foreach_add(torch._foreach_sqrt(second_moments), _ADAM_EPSILON)
                updates = list(torch._foreach_div(momenta, denominators))
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_mul_(updates, group["lr"])
            torch._foreach_sub_(parameters, updates)

    def _get_state_buffers(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        """Return each parameter's buffer `name`, which starts as zeros. The names are stored in checkpoints."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]


def _orthogonalize_updates(updates: Sequence[Tensor]) -> list[Tensor]:
    """Return the kernels' `updates`, each orthogonalized as an (output channels, all other axes) matrix."""
    indices_by_shape = defaultdict(list)
    for index, update in enumerate(updates):
        indices_by_shape[update.shape].append(index)
    results = list(updates)
    for indices in indices_by_shape.values():
        stacked = torch.stack([updates[index].movedim(1, -1) for index in indices])
        orthogonalized = _orthogonalize_matrices(stacked.flatten(2)).reshape(stacked.shape).movedim(-1, 2)
        for index, result in zip(indices, orthogonalized, strict=True):
            results[index] = result
    return results


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Equalize the singular values of (N, rows, columns) `matrices` by Newton-Schulz iteration, at Adam's scale."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if x.is_cuda or has_native_bf16():
        x = x.bfloat16()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    scale = _ADAM_UPDATE_RMS * x.shape[2] ** 0.5
    return (x.mT if is_tall else x).float() * scale


def build_optimizer(network: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Build the optimizer of the trainable parameters of `network`.

    Args:
        network: The module to optimize.
        config: The recipe's `[optimizer]` table.

    Returns:
        An optimizer with four groups: spatial kernels, 1x1 kernels, vectors such as biases, and the scalars of the fake
        quantizers. Each group's `peak` is its highest learning rate. Call `set_learning_rate` before each step.
    """

    def build_group(members: list[nn.Parameter], lr_scale: float = 1, weight_decay: float = 0) -> dict[str, Any]:
        if config.uniform_param_groups:
            return {"params": members, "peak": config.learning_rate, "weight_decay": config.weight_decay}
        return {"params": members, "peak": config.learning_rate * lr_scale, "weight_decay": weight_decay}

    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    kernels = [parameter for parameter in parameters if parameter.ndim > 1]
    groups = [
        build_group([kernel for kernel in kernels if kernel.shape[-1] > 1], weight_decay=config.weight_decay),
        # 1x1 kernels project the image itself from one channel count to another, so they must not decay.
        build_group([kernel for kernel in kernels if kernel.shape[-1] == 1]),
        build_group([parameter for parameter in parameters if parameter.ndim == 1], lr_scale=_BIAS_LR_SCALE),
        build_group([parameter for parameter in parameters if parameter.ndim == 0], lr_scale=_QUANTIZER_LR_SCALE),
    ]
    if config.name == "muon":
        return Muon(groups)
    return torch.optim.AdamW(groups, betas=config.betas)


def set_learning_rate(optimizer: torch.optim.Optimizer, config: OptimizerConfig, progress: float) -> None:
    """Set each group's learning rate: a linear warm-up, then a decay to the final learning rate.

    Args:
        optimizer: The result of `build_optimizer`.
        config: The recipe's `[optimizer]` table.
        progress: The fraction of the budget that is spent, in 0..1.
    """
    factor = _compute_decay_factor(config, progress)
    if config.warmup_fraction:
        factor = min(factor, _INITIAL_WARMUP_FACTOR + progress / config.warmup_fraction)
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            # A CUDA graph reads this tensor.
            group["lr"].fill_(group["peak"] * factor)
        else:
            group["lr"] = group["peak"] * factor


def _compute_decay_factor(config: OptimizerConfig, progress: float) -> float:
    final_factor = config.final_learning_rate / config.learning_rate
    if config.schedule == "halving":
        interval_count = 1 + round(-math.log2(final_factor))
        return 0.5 ** int(progress * interval_count)
    remaining = 1 - progress if config.schedule == "linear" else math.cos(progress * math.pi / 2) ** 2
    return final_factor + (1 - final_factor) * remaining
