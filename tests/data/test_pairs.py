"""Reading pairs of a capture and its reference, and detecting misaligned ones."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data

from underglass.data.pairs import PairSet
from underglass.data.registration import find_shift
from underglass.imaging.image_io import read_image
from underglass.tests.helpers import save_image


@pytest.fixture(scope="module")
def measure_shift():
    """A function that returns the result of `find_shift` for a blurred, hazy capture that is shifted by (x, y)."""
    scene = data.astronaut()
    capture = 0.1 * ndimage.gaussian_filter(scene, (1, 2, 0)) + 0.4 * ndimage.uniform_filter(scene, (90, 90, 0))

    def find_shift_of_crop(x, y):
        return find_shift(capture[100 - y : 356 - y, 100 - x : 356 - x].astype(np.uint8), scene[100:356, 100:356])

    return find_shift_of_crop


@given(st.tuples(st.integers(-20, 20), st.integers(-20, 20)).filter(lambda shift: max(map(abs, shift)) > 5))
def test_shift_over_5_pixels_is_found_despite_blur_and_haze(measure_shift, shift):
    assert measure_shift(*shift) == pytest.approx(shift, abs=1)


@given(st.integers(-3, 3), st.integers(-3, 3))
def test_shift_of_up_to_3_pixels_is_reported_as_zero(measure_shift, x, y):
    assert measure_shift(x, y) == (0, 0)


@given(st.tuples(st.integers(-5, 5), st.integers(-5, 5)).filter(lambda shift: max(map(abs, shift)) > 3))
def test_shift_of_4_or_5_pixels_is_found_exactly_or_reported_as_zero(measure_shift, shift):
    """The correlation peak of such a shift overlaps the tolerated range, by an amount that depends on the blur."""
    assert measure_shift(*shift) in (shift, (0, 0))


@pytest.mark.parametrize("shift", [(0, 5), (4, -5)], ids=str)
def test_shift_of_5_pixels_is_found_along_the_less_blurred_axis(measure_shift, shift):
    assert measure_shift(*shift) == shift


def test_pairs_match_across_suffixes_and_letter_case_and_ignore_system_files(tmp_path):
    reference = data.chelsea()[:200, :300]
    save_image(tmp_path / "Input" / "a b.PNG", reference // 2)
    save_image(tmp_path / "gt" / "a b.tif", reference)
    (tmp_path / "gt" / "._a b.png").write_bytes(b"resource fork")
    (tmp_path / "gt" / "Thumbs.db").write_bytes(b"")
    (pair,) = PairSet(tmp_path)
    np.testing.assert_array_equal(pair.capture, pair.reference // 2)


@pytest.mark.parametrize(
    ("corrupt_capture", "expected_substring"),
    [
        (lambda pixels: np.roll(pixels, 9, axis=1), "misaligned"),
        (lambda pixels: pixels[::-1, ::-1], "different scenes"),
        (lambda pixels: pixels[:100], "192x100"),
    ],
    ids=["shifted", "rotated", "cropped"],
)
def test_calibrate_rejects_an_invalid_pair_before_writing(
    tmp_path, pairs, run_cli, corrupt_capture, expected_substring
):
    capture_path = shutil.copytree(pairs, tmp_path / "pairs") / "LQ" / "coffee.png"
    save_image(capture_path, corrupt_capture(read_image(capture_path).pixels))
    run_cli("calibrate", "pairs", "-o", "panel").assert_error("coffee", expected_substring)
    assert not (tmp_path / "panel").exists()


def test_calibrate_rejects_a_reference_without_a_capture_before_writing(tmp_path, pairs, run_cli):
    (shutil.copytree(pairs, tmp_path / "pairs") / "LQ" / "coffee.png").unlink()
    run_cli("calibrate", "pairs", "-o", "panel").assert_error("coffee", "no partner")
    assert not (tmp_path / "panel").exists()
