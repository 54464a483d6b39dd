"""The initial values of the point spread function (PSF), estimated from the brightness and contrast of the pairs."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.physics.optics import Optics
from ..model.physics.panel_model import PanelModel

_MEAN_EPSILON = 1e-3
_CONTRAST_EPSILON = 1e-6
_TRANSMITTANCE_RANGE = (0.01, 100)
_CORE_BLOCK_SIZE = 4
_NEAR_BLOCK_SIZE = 32
_MIN_LIGHT_FRACTION = 0.02
"""Of the transmitted light, for the core PSF and for the near lobe."""
_MAX_LIGHT_FRACTION = 0.9
_MIN_HAZY_GLARE_FRACTION = 0.2
"""Of the transmitted light, in the broad lobes."""
_GLARE_RADIUS_FRACTION = 0.08
"""Of the sensor's longer side: the radius beyond which the initial glare falls with the square of the distance."""


@torch.no_grad()
def initialize_optics(model: PanelModel, captures: Tensor, references: Tensor) -> None:
    """Divide the transmitted light between the core PSF, the near lobe and the other lobes of the far PSF.

    The contrast that edges keep between small blocks gives the light in the core. Between large blocks, it gives the
    light in the core and the near lobe together.

    Args:
        model: The model whose `optics` are set in place.
        captures: (N, 3, H, W), linear, taken through the panel.
        references: The same scenes without the panel.
    """
    transmittance = (captures.mean((0, 2, 3)) + _MEAN_EPSILON) / (references.mean((0, 2, 3)) + _MEAN_EPSILON)
    transmittance = transmittance.clamp(*_TRANSMITTANCE_RANGE)
    min_light = _MIN_LIGHT_FRACTION * transmittance
    max_light = _MAX_LIGHT_FRACTION * transmittance

    def estimate_contrast_ratio(block_size: int) -> Tensor:
        capture_edges = F.avg_pool2d(captures, block_size).diff(dim=3)
        reference_edges = F.avg_pool2d(references, block_size).diff(dim=3)
        covariance = (capture_edges * reference_edges).sum((0, 2, 3))
        ratio = covariance / (reference_edges.square().sum((0, 2, 3)) + _CONTRAST_EPSILON)
        return ratio.clamp(min_light, max_light)

    optics = model.optics
    core_light = estimate_contrast_ratio(_CORE_BLOCK_SIZE)
    near_light = (estimate_contrast_ratio(_NEAR_BLOCK_SIZE) - core_light).maximum(min_light)
    light_per_other_lobe = (transmittance - core_light - near_light) / (len(optics.lobes) - 1)
    optics.level.copy_(core_light.mean())
    optics.colour.copy_(torch.diag(core_light / optics.level))
    for name, lobe in optics.lobes_by_name.items():
        light = near_light if name == "near" else light_per_other_lobe
        lobe.log_light.copy_(light.log()[:, None, None])
    # Two scenes leave the broad glare underdetermined, so it stays close to its initial shape. Diffraction at edges
    # follows an inverse-square law.
    for lobe in optics.broad_lobes:
        lobe.log_shape.copy_(lobe.compute_inverse_square_profile(_GLARE_RADIUS_FRACTION * max(model.sensor)))


@torch.no_grad()
def is_hazy(optics: Optics) -> bool:
    """Return whether `optics`, as `initialize_optics` leaves them, spread much of the light over the entire frame."""
    broad_light = sum(lobe.log_light.exp().sum() for lobe in optics.broad_lobes)
    far_light = sum(lobe.log_light.exp().sum() for lobe in optics.lobes_by_name.values())
    total_light = far_light + optics.level * optics.colour.sum()
    return bool(broad_light > _MIN_HAZY_GLARE_FRACTION * total_light)
