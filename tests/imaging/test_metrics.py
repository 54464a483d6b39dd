"""PSNR and SSIM against independent implementations."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from underglass.imaging.metrics import MAX_PSNR, compute_low_pass_psnr, compute_psnr, compute_ssim

IMAGE = data.chelsea()[:200, :300]


def test_psnr_matches_scikit_image():
    assert compute_psnr(IMAGE, IMAGE[::-1]) == pytest.approx(peak_signal_noise_ratio(IMAGE, IMAGE[::-1]), abs=1e-4)


def test_psnr_of_identical_images_is_finite():
    assert compute_psnr(IMAGE, IMAGE) == MAX_PSNR


@pytest.mark.parametrize("height", [200, 6])
def test_low_pass_psnr_measures_an_offset_and_ignores_zero_mean_noise(height):
    reference = IMAGE[:height].astype(float)
    noise = np.resize([20, -20], height)[:, None, None]
    assert compute_low_pass_psnr(reference + noise + 2.55, reference) == pytest.approx(40, abs=1e-3)


def test_ssim_matches_the_formula_of_wang_et_al():
    x = IMAGE.astype(float)
    y = np.roll(x, 1, axis=1)

    def compute_local_mean(values):
        return ndimage.gaussian_filter(values, (1.5, 1.5, 0), truncate=3.5)[5:-5, 5:-5]

    c1 = (0.01 * 255) ** 2
    c2 = (0.03 * 255) ** 2
    mean_x = compute_local_mean(x)
    mean_y = compute_local_mean(y)
    covariance = compute_local_mean(x * y) - mean_x * mean_y
    variance_sum = compute_local_mean(x * x + y * y) - mean_x**2 - mean_y**2
    luminance = (2 * mean_x * mean_y + c1) / (mean_x**2 + mean_y**2 + c1)
    structure = (2 * covariance + c2) / (variance_sum + c2)
    assert compute_ssim(x, y) == pytest.approx(np.mean(luminance * structure), abs=1e-4)


def test_ssim_is_none_for_an_image_smaller_than_the_window():
    assert compute_ssim(IMAGE[:7], IMAGE[:7]) is None


def test_uint16_images_are_scored_on_their_full_range_without_rounding():
    reference = np.random.default_rng(0).integers(100, 65000, (32, 32, 3), np.uint16)
    image = reference + np.uint16(16)
    expected = 20 * np.log10(65535 / 16)
    assert compute_psnr(image, reference) == pytest.approx(expected, abs=0.01)
    assert compute_psnr(image / 257, reference) == pytest.approx(expected, abs=0.01)
    assert compute_low_pass_psnr(image, reference) == pytest.approx(expected, abs=0.01)
    assert compute_ssim(image // 2, reference) == pytest.approx(compute_ssim(image // 2 / 257, reference / 257))
