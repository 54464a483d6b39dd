"""Convolution with measured PSFs, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import ndimage, signal

from underglass.core.geometry import Size
from underglass.model.physics.field_convolution import FieldConvolution, compute_field_weights
from underglass.model.physics.measured_optics import MeasuredOptics

FRAME = Size(90, 70)
CENTER_AND_CORNERS = torch.tensor([[0.5, 0.5], [0.05, 0.05], [0.95, 0.05], [0.05, 0.95], [0.95, 0.95]])


def sample_kernels(shape):
    kernels = torch.rand(shape, generator=torch.Generator().manual_seed(0)) ** 8
    return kernels / kernels.sum((2, 3), keepdim=True)


def sample_scene(margin, frame=FRAME):
    shape = (2, 3, frame.height + 2 * margin, frame.width + 2 * margin)
    return torch.rand(shape, generator=torch.Generator().manual_seed(1))


def convolve_with_scipy(scene, kernel, margin):
    padded = np.pad(scene, [(0, 0), (0, 0), *((side // 2, side // 2) for side in kernel.shape[1:])], "edge")
    blurred = signal.fftconvolve(padded, np.asarray(kernel)[None], "valid", axes=(2, 3))
    return blurred[..., margin : blurred.shape[2] - margin, margin : blurred.shape[3] - margin]


@pytest.mark.parametrize("kernel_shape", [(3, 1, 1), (1, 5, 9), (3, 41, 7), (3, 141, 181)])
@pytest.mark.parametrize("margin", [0, 16])
def test_one_asymmetric_kernel_matches_scipy(kernel_shape, margin):
    kernels = sample_kernels((1, *kernel_shape))
    scene = sample_scene(margin)
    actual = FieldConvolution(kernels, torch.zeros(1, 2), FRAME)(scene)
    np.testing.assert_allclose(actual, convolve_with_scipy(scene, kernels[0], margin), atol=1e-5)


@pytest.mark.parametrize("kernel_shape", [(3, 7, 11), (1, 61, 121)])
def test_several_kernels_match_the_sum_of_weighted_convolutions(kernel_shape):
    grid = torch.cartesian_prod(torch.linspace(0, 1, 5), torch.linspace(0, 1, 4))
    kernels = sample_kernels((len(grid), *kernel_shape))
    scene = sample_scene(margin=0)
    weights = compute_field_weights(grid, FRAME)
    assert (weights == 0).float().mean() > 0.5
    terms = zip(kernels, weights, strict=True)
    expected = sum(convolve_with_scipy(scene * weight, kernel, 0) for kernel, weight in terms)
    np.testing.assert_allclose(FieldConvolution(kernels, grid, FRAME)(scene), expected, atol=1e-5)


def test_field_weights_select_each_kernel_at_its_position_and_sum_to_one():
    weights = compute_field_weights(CENTER_AND_CORNERS, Size(210, 110))
    np.testing.assert_allclose(weights.sum(0), 1, atol=1e-6)
    assert weights.min() >= 0
    for weight, (x, y) in zip(weights, CENTER_AND_CORNERS, strict=True):
        assert weight[int(110 * y), int(210 * x)] > 0.97


def test_block_approximation_matches_the_block_means_of_the_convolution():
    frame = Size(128, 96)
    kernels = sample_kernels((1, 3, 31, 45)) * torch.linspace(0, 2, 45)
    optics = MeasuredOptics(frame, None, kernels, torch.zeros(1, 2)).requires_grad_(False)
    optics.remove_correction(torch.tensor([0.5, 1, 0.8]))
    scene = ndimage.gaussian_filter(sample_scene(0, frame), (0, 0, 4, 4))
    blurred = convolve_with_scipy(scene, kernels[0], 0) * np.array([0.5, 1, 0.8])[:, None, None]

    def compute_block_means(images):
        return torch.nn.functional.avg_pool2d(torch.tensor(images, dtype=torch.float32), 4)

    error = optics.apply_core_to_blocks(compute_block_means(scene), 4) - compute_block_means(blurred)
    interior = np.s_[..., 6:-6, 6:-6]
    assert np.all(error[interior].numpy().std((2, 3)) < 0.1 * blurred.std((2, 3)))
