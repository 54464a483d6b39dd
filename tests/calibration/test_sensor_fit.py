"""The closed-form fits of the noise and of the demosaicing zipper."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data

from underglass.calibration.sensor_fit import fit_noise, fit_zipper
from underglass.model.physics.sensor import NoiseModel, ZipperFilter
from underglass.model.tensors import to_tensor


def compute_noise_moments(noise):
    """Return the dark and the bright variance, and the covariances of neighbours and of colours, without hot pixels."""
    x = noise[0].clamp(-0.04, 0.04)
    products = (x[..., :200] ** 2, x[..., -200:] ** 2, x[..., 1:] * x[..., :-1], x[0] * x[2])
    return [float(product.mean()) for product in products]


@pytest.mark.slow
def test_fitted_noise_matches_the_observed_variance_correlation_and_hot_pixels():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    ramp = np.broadcast_to(np.linspace(0.05, 0.6, 768), (3, 512, 768))
    color_correlated = rng.standard_normal((3, 512, 768)) + rng.standard_normal((512, 768))
    noise = ndimage.uniform_filter1d(color_correlated, 2, axis=2) * np.sqrt(2e-4 * ramp)
    hot_pixels = np.zeros((512, 768))
    hot_pixels[20::40, 20::40] = 0.2
    noise[1] += ndimage.convolve(hot_pixels, np.outer([0.5, 1, 0.5], [0.5, 1, 0.5]))
    signal = torch.tensor(ramp, dtype=torch.float32)[None]
    observed_noise = torch.tensor(noise, dtype=torch.float32)[None]

    model = NoiseModel()
    fit_noise(model, [signal], [signal + observed_noise], [signal + 0.01 * torch.rand(signal.shape)])

    simulated_noise = model(signal, torch.Generator().manual_seed(0))
    assert compute_noise_moments(simulated_noise) == pytest.approx(compute_noise_moments(observed_noise), rel=0.12)
    assert model.hot.tolist() == pytest.approx([1 / 40**2 / 3, 0.2], rel=0.3)
    assert (simulated_noise > 0.09).sum() > 100


def test_fitted_zipper_reproduces_a_column_alternating_artifact():
    clean = to_tensor(data.astronaut())
    horizontal_gradient = (clean.roll(-1, 3) - clean.roll(1, 3)) / 2
    artifact = 0.5 * horizontal_gradient * torch.tensor([1, -1]).repeat(256)
    zipper = ZipperFilter()
    fit_zipper(zipper, [clean], [clean + artifact])
    assert (zipper(clean) - artifact)[..., 2:-2].std() < 0.05 * artifact.std()
