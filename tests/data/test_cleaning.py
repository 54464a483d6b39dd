"""Repairing and skipping defective pairs."""

import numpy as np
import pytest

from underglass.data.cleaning import PairCleaner
from underglass.data.pairs import PairSet
from underglass.imaging.metrics import compute_psnr
from underglass.tests.helpers import save_image


@pytest.fixture
def clean_pairs(tmp_path, loaded_pairs):
    """Writes `loaded_pairs`, some modified by a function of the capture and the reference, and cleans them."""

    def write_and_clean(modifiers_by_name):
        for pair in loaded_pairs:
            modify = modifiers_by_name.get(pair.name, lambda *images: images)
            capture, reference = modify(pair.capture, pair.reference)
            save_image(tmp_path / "LQ" / f"{pair.name}.png", capture, compress_level=0)
            save_image(tmp_path / "HQ" / f"{pair.name}.png", reference, compress_level=0)
        cleaner = PairCleaner(tmp_path)
        cleaner.equalize_exposures("linear")
        return cleaner

    return write_and_clean


def assert_pairs_equal(actual_pairs, expected_pairs):
    for actual, expected in zip(actual_pairs, expected_pairs, strict=True):
        assert np.array_equal(actual.capture, expected.capture)
        assert np.array_equal(actual.reference, expected.reference)


def test_valid_pairs_are_unchanged(clean_pairs, loaded_pairs):
    cleaner = clean_pairs({})
    assert cleaner.warnings == []
    assert_pairs_equal(cleaner.pairs, loaded_pairs)


def test_files_without_matching_names_are_paired_in_numeric_order(tmp_path, loaded_pairs):
    for index, pair in enumerate(loaded_pairs):
        save_image(tmp_path / "LQ" / f"IMG_{7 + index}.png", pair.capture)
        save_image(tmp_path / "HQ" / f"IMG_{98 + index}.png", pair.reference)
    cleaner = PairCleaner(tmp_path)
    assert len(cleaner.warnings) == 1
    assert_pairs_equal(cleaner.pairs, loaded_pairs)


def test_misalignment_is_corrected_in_the_reference(clean_pairs, loaded_pairs):
    cleaner = clean_pairs({"1": lambda capture, reference: (capture, np.roll(reference, (2, -5), (0, 1)))})
    (warning,) = cleaner.warnings
    assert "moved in 1" in warning
    assert np.array_equal(cleaner.pairs[1].capture, loaded_pairs[1].capture)
    assert compute_psnr(cleaner.pairs[1].reference[8:-8, 8:-8], loaded_pairs[1].reference[8:-8, 8:-8]) > 38


@pytest.mark.parametrize(
    ("names", "expected_substring"), [("01234", "directories are swapped"), ("3", "images of 3 are swapped")]
)
def test_swapped_images_are_exchanged(clean_pairs, loaded_pairs, names, expected_substring):
    cleaner = clean_pairs(dict.fromkeys(names, lambda capture, reference: (reference, capture)))
    (warning,) = cleaner.warnings
    assert expected_substring in warning
    assert_pairs_equal(cleaner.pairs, loaded_pairs)


@pytest.mark.parametrize("factor", [0.5, 1.4])
def test_changed_exposure_is_equalized(clean_pairs, loaded_pairs, factor):
    def compute_transmission(pair):
        return pair.capture.mean() / pair.reference.mean()

    cleaner = clean_pairs({"3": lambda capture, reference: (np.rint(capture * factor).astype(np.uint8), reference)})
    (warning,) = cleaner.warnings
    assert "exposure changed in 3" in warning
    assert compute_transmission(cleaner.pairs[3]) == pytest.approx(compute_transmission(loaded_pairs[3]), rel=0.03)


def test_unusable_pairs_are_skipped_with_a_warning_each(clean_pairs, loaded_pairs, tmp_path):
    save_image(tmp_path / "LQ/unmatched.png", loaded_pairs[0].capture)
    (tmp_path / "HQ").mkdir()
    for side in ("LQ", "HQ"):
        (tmp_path / side / "empty.png").touch()
    cleaner = clean_pairs(
        {
            "0": lambda capture, _: (capture, loaded_pairs[1].reference),
            "1": lambda _, reference: (reference, reference),
            "2": lambda capture, reference: (capture[:100], reference[:100]),
        }
    )
    assert [pair.name for pair in cleaner.pairs] == ["3", "4"]
    causes = ["unmatched.png has no partner", "empty.png", "2 is 256x100", "0 show different scenes", "1 are identical"]
    for cause, warning in zip(causes, cleaner.warnings, strict=True):
        assert cause in warning


def test_dark_frame_is_a_valid_pair(tmp_path):
    random = np.random.default_rng(0)
    for side in ("LQ", "HQ"):
        save_image(tmp_path / side / "lens_cap.png", random.integers(4, size=(128, 192, 3), dtype=np.uint8))
    assert len(list(PairSet(tmp_path))) == 1
    assert len(PairCleaner(tmp_path).pairs) == 1
