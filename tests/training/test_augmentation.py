"""Augmentation of real pairs. Expected values are computed here, from the recipe reference's description."""

import numpy as np
import pytest
import torch

from underglass.data.pairs import Pair
from underglass.training.recipe import DataConfig
from underglass.training.sampling.augmentation import augment_pair


def create_solid_pair(capture_value, reference_value):
    capture = np.full((8, 8, 3), capture_value, np.uint8)
    return Pair("solid", capture, np.full_like(capture, reference_value))


def augment_first_pair(pairs, seed, encoding="linear", **config):
    """Return the augmented capture and reference as (H, W, 3) arrays in 0..255."""
    sample = augment_pair(pairs, 0, DataConfig(**config), encoding, torch.device("cpu"), np.random.default_rng(seed))
    return [255 * image[0].permute(1, 2, 0).double().numpy() for image in (sample.capture, sample.clean)]


def decode_srgb(code_value):
    value = code_value / 255
    return value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4


def test_pair_is_unchanged_by_default():
    capture, reference = np.random.default_rng(0).integers(256, size=(2, 16, 24, 3), dtype=np.uint8)
    actual = augment_first_pair([Pair("random", capture, reference)], seed=0)
    np.testing.assert_allclose(actual, [capture, reference], atol=1e-4)


def test_mixup_blends_capture_and_reference_with_one_weight_in_linear_light():
    pairs = [create_solid_pair(60, 240), create_solid_pair(200, 100)]
    weights = []
    for seed in range(40):
        capture, reference = augment_first_pair(pairs, seed, "srgb", mixup_probability=1)
        capture_weight = (decode_srgb(capture.mean()) - decode_srgb(60)) / (decode_srgb(200) - decode_srgb(60))
        reference_weight = (decode_srgb(reference.mean()) - decode_srgb(240)) / (decode_srgb(100) - decode_srgb(240))
        assert capture_weight == pytest.approx(reference_weight, abs=0.012)
        weights.append(capture_weight)
    assert min(weights) == pytest.approx(0, abs=1e-3)
    assert 0.3 < max(weights) < 0.505


@pytest.mark.parametrize("strength", [0.5, 1])
def test_jitter_applies_one_gain_of_the_documented_spread_to_both_images(strength):
    pairs = [create_solid_pair(40, 80)]
    pixels = np.array([augment_first_pair(pairs, seed, jitter_strength=strength) for seed in range(200)])[:, :, 0, 0]
    np.testing.assert_allclose(2 * pixels[:, 0], pixels[:, 1], atol=1.01)
    log_gains = np.log(pixels[:, 1] / 80)
    assert log_gains.mean(1).std() == pytest.approx(0.3 * strength, rel=0.15)
    assert np.sqrt(log_gains.var(1, ddof=1).mean()) == pytest.approx(0.06 * strength, rel=0.15)


def test_jitter_shifts_both_images_alike_and_keeps_saturated_pixels():
    image = np.zeros((80, 120, 3), np.uint8)
    image[30, 50] = 255
    shifts = []
    for seed in range(60):
        capture, reference = augment_first_pair([Pair("point", image, image)], seed, jitter_strength=1)
        np.testing.assert_array_equal(capture, reference)
        ((row, column),) = np.argwhere(capture.any(2))
        np.testing.assert_allclose(capture[row, column], 255)
        shifts.append((row - 30, column - 50))
    # That is 7.5% of the shorter side. A flip would move the point much further.
    assert np.abs(shifts).max(0).tolist() == [6, 6]
