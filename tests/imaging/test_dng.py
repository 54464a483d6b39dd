"""Reading DNG files, against the values that they were written from."""

import numpy as np
import pytest
import tifffile
from scipy import ndimage

from underglass.core.errors import ImageError
from underglass.imaging.dng import read_dng
from underglass.tests.dng_files import (
    BLACK_LEVEL,
    NEUTRAL,
    SRGB_TO_CAMERA,
    encode_srgb,
    sample_mosaic,
    to_samples,
    write_dng,
    write_dng_samples,
)

ROWS, COLUMNS = np.mgrid[:64, :96]
RAMPS = np.dstack([0.1 + 0.004 * COLUMNS, 0.9 - 0.01 * ROWS, 0.05 + 0.003 * (ROWS + COLUMNS)])
"""Bilinear demosaicing reproduces these exactly, except on the border."""
LOSSLESS_JPEG = {"compression": "jpeg", "compressionargs": {"lossless": True, "bitspersample": 16}, "bitspersample": 16}


@pytest.fixture
def dng_path(tmp_path):
    return tmp_path / "a.dng"


def assert_interior_close(pixels, expected, tolerance=2e-4):
    assert pixels.dtype == np.uint16
    np.testing.assert_allclose(pixels[1:-1, 1:-1] / 65535, expected[1:-1, 1:-1], atol=tolerance)


@pytest.mark.parametrize("pattern", ["rggb", "grbg", "gbrg", "bggr"])
def test_levels_and_pattern_give_camera_rgb(dng_path, pattern):
    assert_interior_close(read_dng(write_dng(dng_path, RAMPS, pattern)).pixels, RAMPS)


@pytest.mark.parametrize(
    "options",
    [
        {"has_preview": True},
        {"tiff_options": {"bitspersample": 12}},
        {"tiff_options": {"tile": (32, 32), **LOSSLESS_JPEG}},
    ],
    ids=["preview first", "packed", "lossless JPEG"],
)
def test_storage_layout_does_not_change_the_pixels(dng_path, options):
    assert_interior_close(read_dng(write_dng(dng_path, RAMPS, **options)).pixels, RAMPS)


def test_linear_dng_has_the_same_scale_as_a_mosaic(dng_path):
    assert_interior_close(read_dng(write_dng_samples(dng_path, to_samples(RAMPS))).pixels, RAMPS)


def test_each_mosaic_position_has_its_own_black_level(dng_path):
    black_levels = BLACK_LEVEL - np.array([[30, 0], [10, 50]])
    samples = to_samples(sample_mosaic(RAMPS)) - BLACK_LEVEL + np.tile(black_levels, (32, 48)).astype(np.uint16)
    write_dng_samples(dng_path, samples, BlackLevelRepeatDim=(2, 2), BlackLevel=black_levels)
    assert_interior_close(read_dng(dng_path).pixels, RAMPS)


def test_linearization_table_is_applied(dng_path):
    table = to_samples(np.linspace(0, 1, 4096) ** 2)
    samples = np.rint(4095 * np.sqrt(sample_mosaic(RAMPS))).astype(np.uint16)
    assert_interior_close(read_dng(write_dng_samples(dng_path, samples, LinearizationTable=table)).pixels, RAMPS, 5e-4)


def test_demosaicing_is_bilinear(dng_path):
    camera_rgb = np.random.default_rng(0).random((64, 96, 3))
    red_samples = np.where((ROWS % 2 == 0) & (COLUMNS % 2 == 0), camera_rgb[..., 0], 0)
    expected = ndimage.convolve(red_samples, np.outer([1, 2, 1], [1, 2, 1]) / 4)
    assert_interior_close(read_dng(write_dng(dng_path, camera_rgb)).pixels[..., 0], expected)


@pytest.mark.parametrize(("top", "left"), [(2, 4), (1, 3)])
def test_active_area_and_default_crop_are_applied(dng_path, top, left):
    samples = np.pad(to_samples(sample_mosaic(RAMPS)), ((top, 2), (left, 4)))
    active_area = (top, left, top + 64, left + 96)
    write_dng_samples(dng_path, samples, ActiveArea=active_area, DefaultCropOrigin=(3, 6), DefaultCropSize=(80, 50))
    assert_interior_close(read_dng(dng_path).pixels, RAMPS[6:56, 3:83])


@pytest.mark.parametrize(("illuminant_gains", "stops"), [((1, 1, 1), 0), ((1.3, 1, 0.6), 0), ((1, 1, 1), 1)])
def test_rendering_recovers_the_srgb_colors_of_the_scene(dng_path, illuminant_gains, stops):
    camera_rgb = RAMPS @ SRGB_TO_CAMERA.T * illuminant_gains / 2**stops
    write_dng(dng_path, camera_rgb, AsShotNeutral=NEUTRAL * illuminant_gains, BaselineExposure=stops)
    assert_interior_close(read_dng(dng_path).to_rgb(), encode_srgb(RAMPS), 1 / 255)


def test_saturated_pixels_are_rendered_white(dng_path):
    assert read_dng(write_dng(dng_path, np.ones((64, 96, 3)))).to_rgb().min() >= 65500


def test_file_without_color_tags_gets_only_the_srgb_curve(dng_path):
    write_dng(dng_path, RAMPS, ColorMatrix1=None, AsShotNeutral=None)
    assert_interior_close(read_dng(dng_path).to_rgb(), encode_srgb(RAMPS), 1 / 255)


@pytest.mark.parametrize(("opcode_count", "is_reported"), [(0, False), (1, True)])
def test_opcodes_are_reported_as_dropped(dng_path, opcode_count, is_reported):
    opcode_list = np.array([opcode_count, 9, 0x01030000, 1, 0], ">u4").view(np.uint8)
    assert bool(read_dng(write_dng(dng_path, RAMPS, OpcodeList2=opcode_list)).dropped_content) == is_reported


@pytest.mark.parametrize("has_preview", [False, True])
def test_file_that_is_truncated_anywhere_is_refused(dng_path, has_preview, capfd):
    content = write_dng(dng_path, RAMPS, has_preview=has_preview).read_bytes()
    for length in (*range(4, 3500, 61), len(content) - 1):
        dng_path.write_bytes(content[:length])
        with pytest.raises(ImageError, match=r"a\.dng .*truncated"):
            read_dng(dng_path)
    assert capfd.readouterr().err == ""


def test_damaged_compressed_data_is_refused_without_other_output(dng_path, capfd):
    write_dng(dng_path, np.random.default_rng(0).random((64, 96, 3)), tiff_options=LOSSLESS_JPEG)
    content = dng_path.read_bytes()
    dng_path.write_bytes(content[:3000] + b"\xff" * 400 + content[3400:])
    with pytest.raises(ImageError, match="is damaged"):
        read_dng(dng_path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("write_file", "expected_pattern"),
    [
        (lambda path: path.write_bytes(b""), "not a DNG"),
        (lambda path: tifffile.imwrite(path, to_samples(RAMPS)), "no DNG sensor data"),
        (lambda path: write_dng(path, RAMPS, tiff_options={"compression": "zlib"}), "compression ADOBE_DEFLATE"),
        (lambda path: write_dng_samples(path, np.zeros((64, 96), np.float32)), "float32 samples"),
        (lambda path: write_dng(path, RAMPS, CFARepeatPatternDim=(4, 4), CFAPattern=[0, 0, 1, 1] * 4), "2x2 Bayer"),
        (lambda path: write_dng(path, RAMPS, BlackLevel=5000), "WhiteLevel 4095.*BlackLevel 5000"),
        (lambda path: write_dng(path, RAMPS, DefaultCropOrigin=(200, 0)), "empty default crop"),
    ],
    ids=["empty", "TIFF", "deflate", "float", "4x4 pattern", "levels", "crop"],
)
def test_unsupported_file_is_refused_with_its_cause(dng_path, write_file, expected_pattern):
    write_file(dng_path)
    with pytest.raises(ImageError, match=expected_pattern):
        read_dng(dng_path)
