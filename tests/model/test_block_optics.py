"""The low-resolution approximation of the optics, with which calibration fits block means."""

import torch

from underglass.core.geometry import Size
from underglass.data.pairs import PairSet
from underglass.model.physics.optics import Optics


@torch.no_grad()
def test_psf_on_block_means_matches_the_psf_on_pixels(validation_pairs):
    torch.manual_seed(0)
    size = Size(192, 128)
    optics = Optics(size)
    parameters = [optics.colour, optics.far_colour, optics.source_shading, optics.sink_shading]
    for parameter in [*parameters, *optics.lobes.parameters()]:
        parameter.add_(torch.randn_like(parameter), alpha=0.3)
    scene = torch.tensor(PairSet(validation_pairs)[0].reference).permute(2, 0, 1)[None] / 255
    padded_scene = torch.nn.functional.pad(scene, (optics.margin,) * 4, "replicate")
    psf_operator = optics.build_psf_operator(size)
    pool = torch.nn.AvgPool2d(4)

    expected = pool(psf_operator.apply_core_psf(padded_scene) + psf_operator.apply_far_psf(padded_scene))
    actual = optics.apply_psf_to_blocks(pool(padded_scene), 4)

    assert (actual - expected).std() < 0.03 * expected.std()
