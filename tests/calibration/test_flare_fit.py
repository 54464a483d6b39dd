"""Calibration on pairs with lamps, from a simulated panel that shares no code with the product."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, signal
from skimage import data

from underglass.calibration.calibrate import calibrate
from underglass.calibration.flare_fit import has_flare
from underglass.calibration.optics_fit import compute_fit_metrics, fit_panel_model
from underglass.core.budget import Budget
from underglass.core.geometry import Size
from underglass.data.pairs import Pair
from underglass.model.physics import flare
from underglass.model.physics.panel_model import PanelModel

LAMP_INTENSITY = 60
STREAK_ANGLE = np.radians(30)
SIZE = Size(96, 80)


def simulate_pair(index, lamp_intensity=LAMP_INTENSITY, exposure=1.0):
    """Return a linear pair with one square lamp, through a panel with blur, haze and one oblique streak."""
    photo = (data.astronaut, data.coffee, data.chelsea, data.rocket)[index]()
    scene = 0.05 + 0.4 * np.asarray(Image.fromarray(photo).resize(SIZE)) / 255
    top, left = ((36, 44), (30, 52), (44, 38), (40, 50))[index]
    scene[top : top + 4, left : left + 4] = lamp_intensity
    y, x = np.mgrid[-50:51, -50:51]
    streak_distance = y * np.cos(STREAK_ANGLE) - x * np.sin(STREAK_ANGLE)
    kernel = (1 + 8 * np.exp(-(streak_distance**2) / 3)) / (9 + x**2 + y**2)
    padded = np.pad(scene, ((6, 6), (6, 6), (0, 0)), "edge")
    glare = signal.fftconvolve(padded, kernel[..., None] / kernel.sum(), "same")[6:-6, 6:-6]
    capture = exposure * 0.35 * (ndimage.gaussian_filter(scene, (0.7, 0.7, 0)) + glare)
    return Pair(str(index), *(np.rint(255 * image.clip(0, 1)).astype(np.uint8) for image in (capture, scene)))


@pytest.fixture(scope="module")
def flare_panel(tmp_path_factory):
    pairs = [simulate_pair(index, exposure=exposure) for index, exposure in enumerate((0.8, 1, 1.2))]
    validation = [simulate_pair(3, lamp_intensity=25, exposure=1.3)]
    return calibrate(pairs, tmp_path_factory.mktemp("flare"), encoding="linear", validation=validation, steps=100)


def test_only_lamps_brighter_than_white_count_as_flare():
    assert has_flare([simulate_pair(0)], "linear")
    assert not has_flare([simulate_pair(0, lamp_intensity=1)], "linear")


@pytest.mark.slow
def test_model_predicts_an_unseen_pair_with_another_lamp_and_exposure(flare_panel):
    (score,) = flare_panel.header["fit"]["unseen"]
    assert score["reference"] < 25
    assert score["model"] > 40


@pytest.mark.slow
def test_stored_model_has_the_streak_and_the_lamp_intensity(flare_panel):
    wide_psf = PanelModel.from_panel(flare_panel).optics.flare
    assert wide_psf.lamp_intensities.median() == pytest.approx(LAMP_INTENSITY, rel=0.3)
    kernel = wide_psf.compute_kernel().mean(0).numpy()
    angles = np.radians(np.arange(180))
    ring = np.array(kernel.shape)[:, None] // 2 + 20 * np.stack([np.sin(angles), np.cos(angles)])
    profile = ndimage.map_coordinates(kernel, ring, order=1)
    assert angles[profile.argmax()] == pytest.approx(STREAK_ANGLE, abs=0.1)
    assert profile.max() > 3 * np.median(profile)


@pytest.mark.slow
def test_sensor_above_the_working_resolution_is_fitted_on_blocks_and_crops(monkeypatch):
    monkeypatch.setattr(flare, "MAX_WORKING_SIDE", 48)
    pairs = [simulate_pair(index) for index in range(3)]
    model, _ = fit_panel_model(pairs[:2], "linear", Budget(steps=60))
    assert model.optics.flare.block_size == 2
    assert compute_fit_metrics(model, pairs[2:])[0].model > 33


@pytest.mark.parametrize("position", [(40, 48), (21, 25), (58, 70)])
def test_wide_psf_is_centred_on_a_point_source(position):
    wide_psf = flare.FlarePsf(SIZE).requires_grad_(False)
    scene = torch.zeros(1, 3, SIZE.height + 32, SIZE.width + 32)
    scene[..., position[0] + 16, position[1] + 16] = 1
    image = wide_psf.build_operator(SIZE, 16)(scene)[0, 0].numpy()
    assert ndimage.center_of_mass((image - image.max() / 2).clip(0)) == pytest.approx(position, abs=0.3)
    assert 0.75 < image.sum() < 1.05
