"""The PSF of an aperture mask, against analytic diffraction patterns."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import j1

from underglass.calibration.aperture import Aperture
from underglass.core.errors import UnderglassError
from underglass.core.geometry import Size
from underglass.tests.helpers import save_image

SENSOR = Size(96, 64)
WAVELENGTHS_UM = (0.6, 0.5, 0.4)
OPEN_LENS = Aperture(np.ones((1, 1)), 100, 4, 2, 1, wavelengths_nm=(600, 500, 400), bandwidth_nm=0)


def sum_around(plane, x, y, radius=4):
    row = len(plane) // 2 + y
    column = len(plane) // 2 + x
    return plane[row - radius : row + radius + 1, column - radius : column + radius + 1].sum()


def test_open_lens_gives_the_airy_pattern_integrated_over_each_pixel():
    aperture = replace(OPEN_LENS, f_number=8, pixel_size_um=1.4)
    kernel = aperture.compute_kernel(Size(32, 32))
    positions = (np.arange(65 * 12) + 0.5) / 12 - 32.5
    radius = aperture.pixel_size_um * np.hypot(positions[:, None], positions)
    for plane, wavelength in zip(kernel, WAVELENGTHS_UM, strict=True):
        argument = np.pi * radius / (wavelength * aperture.f_number)
        airy = ((2 * j1(argument) / argument) ** 2).reshape(65, 12, 65, 12).sum((1, 3))
        airy /= airy.sum()
        assert np.abs(plane - airy).sum() < 0.003
        np.testing.assert_allclose(plane[32, :], airy[32, :], rtol=0.05)


@pytest.mark.parametrize("mask_width", [4, 400])
def test_slits_give_the_orders_of_a_grating(mask_width, tmp_path):
    mask = np.zeros((mask_width, mask_width), np.uint8)
    mask[:, : mask_width // 4] = 255
    kernel = replace(OPEN_LENS, mask=save_image(tmp_path / "mask.png", mask)).compute_kernel(SENSOR)
    for plane, wavelength in zip(kernel, WAVELENGTHS_UM, strict=True):
        spacing = round(wavelength * 4000 / 100)
        zero_order = sum_around(plane, 0, 0)
        ratios = [sum_around(plane, order * spacing, 0) / zero_order for order in (-1, 1, 2, 3)]
        np.testing.assert_allclose(ratios, np.sinc(np.array([-1, 1, 2, 3]) / 4) ** 2, atol=0.03)
        assert sum_around(plane, 0, spacing) < 0.01 * zero_order


def test_oblique_sinusoidal_amplitude_gives_two_orders_along_its_gradient():
    rows, columns = np.mgrid[:16, :32]
    amplitude = 0.5 + 0.5 * np.cos(2 * np.pi * (columns / 32 + rows / 16))
    green = replace(OPEN_LENS, mask=amplitude**2).compute_kernel(SENSOR)[1]
    zero_order = sum_around(green, 0, 0)
    assert sum_around(green, 20, 40) / zero_order == pytest.approx(0.25, abs=0.01)
    assert sum_around(green, -20, 40) / zero_order < 0.002


def test_bandwidth_spreads_an_order_over_its_wavelengths():
    aperture = replace(OPEN_LENS, mask=np.array([[1, 0]]), pitch_um=50, bandwidth_nm=100)
    profile = aperture.compute_kernel(SENSOR)[1].sum(0)[96:]
    # 500 nm lies at 40 pixels, and the response's half maxima at 450 and 550 nm lie 4 pixels to each side.
    assert profile[10:].argmax() + 10 == 40
    np.testing.assert_allclose(profile[[36, 44]] / profile[40], 0.5, atol=0.06)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"mask": np.zeros((4, 4))}, "passes no light"),
        ({"mask": np.full((4, 4), np.nan)}, r"outside 0\.\.1"),
        ({"mask": np.ones(4)}, r"has shape \(4,\)"),
        ({"f_number": 0}, "--f-number is 0"),
        ({"pixel_size_um": np.nan}, "--pixel-size is nan"),
        ({"pitch_um": 0.168}, "give --pitch in micrometres"),
        ({"wavelengths_nm": (0.6, 0.5, 0.4)}, "in nanometres"),
        ({"bandwidth_nm": 400}, "--bandwidth is 400"),
    ],
)
def test_invalid_aperture_is_refused(changes, expected_message):
    with pytest.raises(UnderglassError, match=expected_message):
        replace(OPEN_LENS, **changes).compute_kernel(SENSOR)
