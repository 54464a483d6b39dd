"""The PSNR around lamps."""

import numpy as np
import pytest

from underglass.imaging.lamps import compute_lamp_psnrs


def test_only_errors_within_32_pixels_of_a_clipped_pixel_count():
    reference = np.full((100, 100, 3), 100, np.uint8)
    reference[50, 40, 2] = 245
    y, x = np.mgrid[:100, :100]
    is_near = (np.hypot(y - 50, x - 40) <= 32)[..., None]
    image = reference - np.where(is_near, 5, 90).astype(np.uint8)
    assert compute_lamp_psnrs([image], reference) == [pytest.approx(20 * np.log10(255 / 5))]


def test_reference_without_a_lamp_has_no_score():
    reference = np.full((8, 8, 3), 244, np.uint8)
    assert compute_lamp_psnrs([reference, reference // 2], reference) == [None, None]
