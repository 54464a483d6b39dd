"""The sRGB transfer function against scikit-image."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import color

from underglass.imaging.color.transfer import from_linear, to_linear


@given(st.floats(0, 1))
def test_srgb_curve_matches_scikit_image_and_is_invertible(value):
    gray_pixel = np.full((1, 1, 3), value)
    linear_rgb = to_linear(gray_pixel, "srgb")
    expected_luminance = color.rgb2xyz(gray_pixel)[0, 0, 1]
    assert linear_rgb[0, 0, 0] == pytest.approx(expected_luminance, abs=1e-5)
    assert from_linear(linear_rgb, "srgb") == pytest.approx(gray_pixel, abs=1e-5)
