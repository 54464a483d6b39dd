"""The data terms of the panel model's fit, and the inverse filter that weights one of them."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data

from underglass.calibration.initialization import initialize_optics, is_hazy
from underglass.calibration.inverse_filter import build_inverse_filter
from underglass.calibration.losses import LearnedPadding, build_block_loss, build_pixel_loss, build_tile_loss
from underglass.calibration.optics_fit import optimize_parameters
from underglass.core.budget import Budget
from underglass.core.geometry import Size
from underglass.data.pairs import Pair
from underglass.model.physics.optics import Optics
from underglass.model.physics.panel_model import PanelModel
from underglass.model.tensors import to_tensor


def simulate_hazy_pair(reference, direct_gain=1.0):
    capture = 0.2 * direct_gain * reference + 0.5 * ndimage.gaussian_filter(reference.astype(float), (12, 12, 0))
    return Pair("hazy", np.rint(capture).astype(np.uint8), reference)


def initialize_model(pairs):
    model = PanelModel(pairs[0].size, "linear")
    captures = torch.cat([to_tensor(pair.capture) for pair in pairs])
    references = torch.cat([to_tensor(pair.reference) for pair in pairs])
    initialize_optics(model, captures, references)
    return model


def test_tile_loss_equals_pixel_loss_on_a_frame_of_one_tile_after_the_core_psf_changes():
    torch.manual_seed(0)
    pairs = [simulate_hazy_pair(data.astronaut()[::4, ::4].copy())]
    model = initialize_model(pairs).requires_grad_(False)
    model.optics.core_shading.normal_(std=0.2)
    model.fixed.shading.normal_(std=0.1)
    padding = LearnedPadding(pairs)
    compute_tile_loss = build_tile_loss(model, pairs, padding)
    initial_loss = compute_tile_loss(0).item()

    model.optics.core_slopes.normal_(std=0.1)
    expected = build_pixel_loss(model, pairs, padding)(0).item()
    assert expected > 1.5 * initial_loss
    assert compute_tile_loss(0).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("glare_fraction", "expected"), [(0.1, False), (0.8, True)])
def test_only_a_panel_with_much_broad_glare_is_hazy(glare_fraction, expected):
    reference = data.astronaut()[::4, ::4].copy()
    capture = (1 - glare_fraction) * reference + glare_fraction * reference.mean((0, 1))
    model = initialize_model([Pair("veiled", np.rint(capture).astype(np.uint8), reference)])
    assert is_hazy(model.optics) is expected


def test_inverse_filter_restores_the_contrast_that_glare_removes():
    optics = Optics(Size(256, 128)).requires_grad_(False)
    for name, lobe in optics.lobes.items():
        lobe.log_light.fill_(1 if name == "middle" else -30)
    deconvolve = build_inverse_filter(optics, (32, 64), block_size=4)
    uniform = torch.ones(1, 3, 32, 64)
    checkerboard = uniform * (-1) ** (torch.arange(32)[:, None] + torch.arange(64))
    gain_ratio = deconvolve(checkerboard).abs().mean() / deconvolve(uniform).mean()
    assert gain_ratio.item() == pytest.approx(1 + np.e, rel=0.1)


@pytest.mark.slow
def test_block_fit_recovers_a_local_loss_of_direct_light():
    rows, columns = np.mgrid[:128, :128]
    direct_gain = 1 - 0.4 * np.exp(-((rows - 64) ** 2 + (columns - 40) ** 2) / 300)
    references = [data.astronaut()[::4, ::4], data.immunohistochemistry()[::4, ::4], data.coffee()[:384:3, :512:4]]
    pairs = [simulate_hazy_pair(reference.copy(), direct_gain[..., None]) for reference in references]
    model = initialize_model(pairs)
    padding = LearnedPadding(pairs)
    compute_loss = build_block_loss(model, pairs, padding, block_size=4, correct_bias=False, deconvolve=True)
    optimize_parameters(model, padding, len(pairs), compute_loss, Budget(steps=100))
    gain = model.optics.compute_core_gain((128, 128))[0].detach()
    assert gain[64, 40] < 0.85 * gain[64, 88]
