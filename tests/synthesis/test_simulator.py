"""`Simulator`, with the physical panel model and with the degradation network."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

import underglass
from underglass.data.pairs import PairSet
from underglass.imaging.metrics import compute_psnr


@pytest.fixture
def physics_simulator(calibrated_panel):
    return underglass.Simulator(calibrated_panel)


@pytest.fixture(scope="module")
def dmnet_simulator():
    return underglass.Simulator("toled", method="dmnet")


def downsample_by_two(pixels):
    return np.asarray(Image.fromarray(pixels).reduce(2))


def test_image_with_the_sensors_aspect_ratio_is_simulated_as_a_scaled_frame(physics_simulator, validation_pairs):
    (pair,) = PairSet(validation_pairs)
    assert compute_psnr(physics_simulator(downsample_by_two(pair.reference)), downsample_by_two(pair.capture)) > 38


def test_crop_is_simulated_more_accurately_with_its_origin(physics_simulator, validation_pairs):
    (pair,) = PairSet(validation_pairs)
    reference = pair.reference[30:100, 120:190]
    capture = pair.capture[30:100, 120:190]
    psnr_with_origin = compute_psnr(physics_simulator(reference, window=(120, 30)), capture)
    psnr_without_origin = compute_psnr(physics_simulator(reference), capture)
    assert psnr_with_origin > psnr_without_origin + 1


@pytest.mark.parametrize("shape", [(1, 1, 3), (7, 400, 3), (301, 203, 3)])
def test_physics_output_has_the_shape_of_any_input(physics_simulator, shape):
    assert physics_simulator(np.full(shape, 128, np.uint8)).shape == shape


def test_physics_noise_is_determined_by_the_seed(physics_simulator):
    gray = np.full((128, 192, 3), 128, np.uint8)
    capture = physics_simulator(gray, seed=1)
    assert np.array_equal(physics_simulator(gray, seed=1), capture)
    assert not np.array_equal(physics_simulator(gray, seed=2), capture)


@pytest.mark.parametrize(("width", "height"), [(7, 130), pytest.param(300, 150, marks=pytest.mark.slow)])
def test_dmnet_noise_is_determined_by_the_seed(dmnet_simulator, width, height):
    clean = data.coffee()[:height, :width]
    capture = dmnet_simulator(clean, seed=0)
    assert capture.shape == clean.shape
    assert np.array_equal(dmnet_simulator(clean, seed=0), capture)
    assert not np.array_equal(dmnet_simulator(clean, seed=1), capture)


def test_dmnet_noise_on_a_single_pixel_crop_is_determined_by_the_seed(dmnet_simulator):
    clean = np.full((1, 1, 3), 128, np.uint8)

    # Two seeds can round one pixel to the same values, so several are compared.
    def simulate_seeds():
        return np.stack([dmnet_simulator(clean, seed=seed, window="unknown") for seed in range(8)])

    captures = simulate_seeds()
    assert captures.shape == (8, 1, 1, 3)
    assert np.array_equal(simulate_seeds(), captures)
    assert len(np.unique(captures, axis=0)) > 1


@pytest.mark.slow
def test_dmnet_accepts_a_single_pixel_without_a_stated_position(dmnet_simulator):
    assert dmnet_simulator(data.coffee()[:1, :1]).shape == (1, 1, 3)
