"""Calibration of activation ranges, against a brute-force search that really rounds and clips."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from underglass.model.layers.fake_quantize import FakeQuantize
from underglass.quantize.range_calibration import _compute_strip_histograms, calibrate_ranges
from underglass.synthesis.samples import Batch

IMAGE_COUNT = 16


class MixingNetwork(nn.Module):
    """Quantizes four channels with one range. The output is the first three plus a multiple of the fourth."""

    def __init__(self, fourth_channel_weight=0.0, allow_clipping=True):
        super().__init__()
        self.quantizer = FakeQuantize(allow_clipping=allow_clipping)
        self.fourth_channel_weight = fourth_channel_weight

    def forward(self, features):
        return self.mix_channels(self.quantizer(features))

    def mix_channels(self, features):
        return 0.3 + 0.2 * features[:, :3] + self.fourth_channel_weight * features[:, 3:]


def create_features(scenario):
    """Return (N, 4, H, W) activations that lie in -0.5..1, but for the outliers of `scenario`."""
    generator = torch.Generator().manual_seed(0)
    features = 1.5 * torch.rand(IMAGE_COUNT, 4, 16, 16, generator=generator) - 0.5
    if scenario == "large channel":
        features[:, 3] *= 40
    elif scenario == "bright region":
        features[0, :, :2, :4] = 3
    return features


def create_batch(network, features):
    """Return a batch on which the float network has a PSNR of 40 dB."""
    output = network.mix_channels(features)
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return Batch((features,), output + 0.01 * noise)


def measure_psnr_drop(network, batch, low, high):
    """Return the mean dB by which the error of quantizing to `low`..`high` adds to the float network's own error."""
    (features,) = batch.inputs
    scale = (high - low) / 255
    quantized = torch.fake_quantize_per_tensor_affine(features, scale, round(-low / scale), 0, 255)
    float_output = network.mix_channels(features).clamp(0, 1)
    added_mse = (network.mix_channels(quantized).clamp(0, 1) - float_output).square().mean((1, 2, 3))
    float_mse = (float_output - batch.target).square().mean((1, 2, 3))
    return float(10 * (1 + added_mse / float_mse).log10().mean())


def calibrate_bounds(network, batch, **options):
    calibrate_ranges(network, [batch], **options)
    return network.quantizer.bounds.tolist()


@pytest.mark.parametrize(
    ("scenario", "fourth_channel_weight"),
    [("uniform", 0.1), ("large channel", 0), ("large channel", 1e-4), ("large channel", 4e-3), ("bright region", 0)],
)
def test_range_is_nearly_as_good_as_that_of_a_brute_force_search(scenario, fourth_channel_weight):
    network = MixingNetwork(fourth_channel_weight)
    batch = create_batch(network, create_features(scenario))
    limits = np.geomspace(0.25, 64, 25).tolist()
    best_drop = min(measure_psnr_drop(network, batch, -low, high) for low, high in product(limits, limits))
    assert measure_psnr_drop(network, batch, *calibrate_bounds(network, batch)) < 1.15 * best_drop + 0.002


def test_outliers_that_do_not_reach_the_output_are_clipped():
    network = MixingNetwork()
    batch = create_batch(network, create_features("large channel"))
    assert calibrate_bounds(network, batch) == pytest.approx([-0.5, 1], abs=0.1)


def test_small_bright_region_is_not_clipped():
    network = MixingNetwork()
    features = create_features("bright region")
    assert features.quantile(0.997) <= 1
    assert calibrate_bounds(network, create_batch(network, features))[1] >= 2.9


def test_larger_clipping_error_weight_widens_the_range():
    network = MixingNetwork(fourth_channel_weight=1e-4)
    batch = create_batch(network, create_features("large channel"))
    default_bounds = calibrate_bounds(network, batch)
    assert np.ptp(calibrate_bounds(network, batch, clipping_error_weight=1000)) > 2 * np.ptp(default_bounds)


def test_range_without_clipping_covers_the_extremes_of_all_batches():
    network = MixingNetwork(allow_clipping=False)
    features = create_features("large channel")
    calibrate_ranges(network, [create_batch(network, part) for part in features.split(2)])
    assert network.quantizer.bounds.tolist() == [features.min().item(), features.max().item()]


def test_activation_that_is_always_zero_gets_the_unit_range():
    network = MixingNetwork()
    assert calibrate_bounds(network, create_batch(network, torch.zeros(1, 4, 8, 8))) == [0, 1]


def test_calibration_resets_the_learned_scale_and_leaves_the_network_in_float():
    network = MixingNetwork()
    network.quantizer.log_stretch.fill_(2)
    features = create_features("uniform")
    calibrate_ranges(network, [create_batch(network, features)])
    assert network.quantizer.log_stretch == 0
    assert torch.equal(network(features), network.mix_channels(features))


@pytest.mark.parametrize("is_parallel", [False, True])
def test_strip_histograms_match_numpy(is_parallel):
    random = np.random.default_rng(0)
    bins = random.integers(386, size=(8, 500))
    weights = random.standard_normal((8, 500), np.float32)
    histograms = _compute_strip_histograms(
        torch.tensor(bins).float().flatten(), [torch.tensor(weights).flatten()], is_parallel=is_parallel
    )
    expected = [np.bincount(*strip, 386) for strip in zip(bins, weights, strict=True)]
    np.testing.assert_allclose(histograms[0].flatten(1), expected, atol=1e-5)
