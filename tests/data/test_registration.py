"""Estimating and undoing the camera motion within a pair."""

import numpy as np
import pytest
from scipy import ndimage

from underglass.data.registration import EdgeMatcher, SimilarityTransform
from underglass.imaging.metrics import compute_psnr


@pytest.mark.parametrize(("x", "y", "degrees"), np.random.default_rng(0).uniform(-1, 1, (8, 3)) * [8, 8, 1])
def test_shift_and_rotation_are_estimated_and_undone(loaded_pairs, x, y, degrees):
    pair = loaded_pairs[0]
    rotated = ndimage.rotate(pair.reference.astype(float), degrees, reshape=False, mode="nearest")
    moved = np.rint(ndimage.shift(rotated, (y, x, 0), mode="nearest").clip(0, 255)).astype(np.uint8)

    transform = EdgeMatcher(pair.capture, moved).estimate_transform(allow_rotation_scale=True)

    assert transform.shift == pytest.approx(complex(x, y), abs=0.2)
    assert compute_psnr(transform.warp_reference(moved)[12:-12, 12:-12], pair.reference[12:-12, 12:-12]) > 32


def test_16_bit_reference_is_warped_like_an_8_bit_one(loaded_pairs):
    reference = loaded_pairs[0].reference
    transform = SimilarityTransform(2.3 - 1.6j, 0.01j)
    warped = transform.warp_reference(reference * np.uint16(257))
    assert warped.dtype == np.uint16
    np.testing.assert_allclose(warped / 257, transform.warp_reference(reference), atol=1.01)
