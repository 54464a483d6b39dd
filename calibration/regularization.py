"""Regularization of the panel model's fit, which a few calibration pairs leave underdetermined.

It prefers a faint ghost (the fixed image of stray light), a smooth flat field, smooth lobes in the far point spread
function (PSF), and a core PSF without colour crosstalk. It weakens as the number of pairs grows. A lobe is one
component of the far PSF, and the drift is the core PSF's variation over the frame.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.physics.panel_model import PanelModel

_FULL_WEIGHT_PAIR_COUNT = 2
_MIN_REGULARIZATION_WEIGHT = 0.25

_GHOST_SMOOTHNESS_WEIGHT = 1.5e-3
_GHOST_SPARSITY_WEIGHT = 6e-4
_GHOST_SPARSITY_MAX_PAIR_COUNT = 3
"""The sparsity weight falls with the square of the number of pairs, up to this number."""
_GHOST_SPARSITY_SLOPE = 10
_GLARE_SHADING_WEIGHT = 1e-4
_SHADING_SMOOTHNESS_WEIGHT = 4e-3
_CORE_SHADING_SMOOTHNESS_WEIGHT = 8e-3
_STRIPE_NORM_WEIGHT = 2.5e-3
_STRIPE_DECAY_WEIGHT = 5e-3
_LOBE_SMOOTHNESS_WEIGHT = 2e-5
_CROSSTALK_WEIGHT = 1e-3
_CORE_SMOOTHNESS_WEIGHT = 3e-4
_DRIFT_SMOOTHNESS_DIVISOR = 3
_NORM_EPSILON = 1e-8
"""Keeps the gradient of a square root finite at zero."""
_GRADIENT_BLUR_SIDE = 5
_ARM_AXES = {"row": -1, "column": -2}


def get_regularization_weight(pair_count: int) -> float:
    """Return the overall weight of the regularization for a fit to `pair_count` pairs, from 0.25 to 1."""
    return max(_MIN_REGULARIZATION_WEIGHT, min(1, _FULL_WEIGHT_PAIR_COUNT / pair_count))


def compute_regularization(model: PanelModel, pair_count: int) -> Tensor:
    """Return the scalar penalty on the parameters of `model`, for a fit to `pair_count` pairs."""
    fixed = model.fixed
    optics = model.optics
    core_psf = optics.compute_core_psf()
    crosstalk = core_psf * (1 - torch.eye(3, device=optics.level.device))[..., None, None]

    penalty = _GHOST_SMOOTHNESS_WEIGHT * _compute_total_variation(fixed.reflection)
    # With a logarithmic penalty a faint ghost vanishes, and a real one hardly shrinks.
    ghost_magnitude = (fixed.reflection.square().mean(0) + _NORM_EPSILON).sqrt()
    sparsity_weight = _GHOST_SPARSITY_WEIGHT / min(pair_count, _GHOST_SPARSITY_MAX_PAIR_COUNT) ** 2
    penalty = penalty + sparsity_weight * ghost_magnitude.mul(_GHOST_SPARSITY_SLOPE).log1p().mean()

    glare_shading = optics.source_shading.square().sum() + optics.sink_shading.square().sum()
    penalty = penalty + _GLARE_SHADING_WEIGHT / pair_count * glare_shading
    penalty = penalty + _SHADING_SMOOTHNESS_WEIGHT * _compute_total_variation(fixed.shading)
    core_shading_energy = _compute_gradient_energy(optics.core_shading) / optics.core_shading.numel()
    penalty = penalty + _CORE_SHADING_SMOOTHNESS_WEIGHT * core_shading_energy
    # With the norm instead of its square, stripes that are only noise vanish, and real ones hardly shrink.
    penalty = penalty + _STRIPE_NORM_WEIGHT * (fixed.compute_fine_stripes().square().mean() + _NORM_EPSILON).sqrt()
    penalty = penalty + _STRIPE_DECAY_WEIGHT * fixed.stripes.square().mean()

    lobe_variation = sum(_compute_lobe_variation(name, lobe.log_shape) for name, lobe in optics.lobes_by_name.items())
    penalty = penalty + _LOBE_SMOOTHNESS_WEIGHT * lobe_variation
    penalty = penalty + _CROSSTALK_WEIGHT * crosstalk.square().sum()
    # The finest detail in a reference comes mostly from the camera, and carries little information on the panel.
    core_energy = _compute_gradient_energy(core_psf)
    drift_energy = _compute_gradient_energy(optics.compute_drift_psf())
    return penalty + _CORE_SMOOTHNESS_WEIGHT * (core_energy + drift_energy / _DRIFT_SMOOTHNESS_DIVISOR)


def smooth_lobe_gradients(model: PanelModel, weight: float) -> None:
    """Blend the gradients of `model`'s broad lobes, by `weight` from 0 to 1, with a blurred, mirror-symmetric copy.

    From one or two scenes, these lobes would otherwise learn blobs that reproduce the scenes' layout.
    """
    for lobe in model.optics.broad_lobes:
        gradient = lobe.log_shape.grad
        if gradient is None:
            continue
        smoothed = gradient + gradient.flip(1)
        for _ in range(2):
            smoothed = F.avg_pool2d(smoothed, _GRADIENT_BLUR_SIDE, stride=1, padding=_GRADIENT_BLUR_SIDE // 2)
        gradient.lerp_(smoothed / 2, weight)


def _compute_lobe_variation(name: str, log_shape: Tensor) -> Tensor:
    """An arm is smooth only along its length. Block means do not resolve its thickness, which a penalty would widen."""
    if name in _ARM_AXES:
        return log_shape.diff(dim=_ARM_AXES[name]).abs().mean()
    return _compute_total_variation(log_shape)


def _compute_total_variation(grid: Tensor) -> Tensor:
    return grid.diff(dim=-1).abs().mean() + grid.diff(dim=-2).abs().mean()


def _compute_gradient_energy(kernel: Tensor) -> Tensor:
    return kernel.diff(dim=-1).square().sum() + kernel.diff(dim=-2).square().sum()
