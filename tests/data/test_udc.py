"""The file layouts of the public UDC 2020 and UDC-SIT datasets."""

import numpy as np
import pytest
from scipy.io import savemat

from underglass.core.errors import ImageError
from underglass.data.pairs import PairSet


@pytest.fixture
def mat_pairs(pairs, tmp_path):
    """Write `pairs` as UDC 2020's two .mat files, and return them as a list."""
    loaded_pairs = list(PairSet(pairs))
    savemat(tmp_path / "toled_val_display.mat", {"val_display": np.stack([pair.capture for pair in loaded_pairs])})
    savemat(tmp_path / "toled_val_gt.mat", {"val_gt": np.stack([pair.reference for pair in loaded_pairs])})
    return loaded_pairs


def write_udc_sit_pair(directory, planes):
    for name in ("input", "GT"):
        (directory / name).mkdir()
        np.save(directory / name / "7.npy", planes)


def create_bayer_planes(axis):
    return np.stack([np.full((16, 12), value, np.float32) for value in (400, 1023, 0, 600)], axis)


@pytest.mark.parametrize("file_name", ["toled_val_display.mat", "toled_val_gt.mat"])
def test_either_udc_2020_mat_file_gives_the_pairs(mat_pairs, tmp_path, file_name):
    for actual, expected in zip(PairSet(tmp_path / file_name), mat_pairs, strict=True):
        np.testing.assert_array_equal(actual.capture, expected.capture)
        np.testing.assert_array_equal(actual.reference, expected.reference)


def test_truncated_mat_file_is_reported(mat_pairs, tmp_path, run_cli):
    (tmp_path / "toled_val_gt.mat").write_bytes(b"cut")
    run_cli("eval", "toled_val_display.mat", "--panel", "toled").assert_error("toled_val_gt.mat", "cannot be read")


@pytest.mark.parametrize("axis", [0, 2])
def test_udc_sit_planes_are_read_from_the_first_or_last_axis(tmp_path, axis):
    write_udc_sit_pair(tmp_path, create_bayer_planes(axis))
    (pair,) = PairSet(tmp_path)
    np.testing.assert_array_equal(pair.capture, np.full((16, 12, 3), [65535, round(65535 * 500 / 1023), 0]))


@pytest.mark.parametrize("axis", [0, 2])
def test_normalized_udc_sit_planes_are_rejected(tmp_path, axis):
    write_udc_sit_pair(tmp_path, create_bayer_planes(axis))
    np.save(tmp_path / "GT" / "7.npy", create_bayer_planes(axis) / 1023)
    with pytest.raises(ImageError, match="10-bit"):
        list(PairSet(tmp_path))
