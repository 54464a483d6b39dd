"""10-, 12- and 14-bit values in 16-bit files."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from PIL.ExifTags import Base
from skimage import data

import underglass
from underglass.core.errors import UnderglassWarning
from underglass.data.pairs import PairSet
from underglass.imaging.image_io import read_image
from underglass.imaging.metrics import compute_psnr
from underglass.tests.imaging.image_files import RESTORE_COMMAND, RESTORE_OPTIONS, insert_png_chunk

PIXELS = np.asarray(Image.fromarray(data.chelsea()).resize((128, 64))) // 2


@pytest.fixture(scope="module")
def expected():
    """The result for the full 16-bit range, scaled to 0..255."""
    return underglass.restore(PIXELS.astype(np.uint16) * 257, **RESTORE_OPTIONS) / 257


def scale_pixels(white_level):
    return np.rint(PIXELS * (white_level / 255)).astype(np.uint16)


def write_png(name, samples, significant_bits=None):
    content = bytes(imagecodecs.png_encode(samples))
    if significant_bits:
        content = insert_png_chunk(content, b"sBIT", bytes([significant_bits] * 3))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


@pytest.mark.parametrize("white_level", [1023, 4095, 16383])
@pytest.mark.slow
def test_unstated_white_level_requires_the_white_option(run_cli, expected, white_level):
    write_png("a.png", scale_pixels(white_level))
    run_cli(*RESTORE_COMMAND, "a.png", "-o", "b.png").assert_error("a.png", f"--white {white_level}")
    run_cli(*RESTORE_COMMAND, "a.png", "-o", "b.png", "--white", white_level // 4).assert_error(
        "a.png", "above --white"
    )
    assert run_cli(*RESTORE_COMMAND, "a.png", "-o", "b.png", "--white", white_level).exit_code == 0
    restored = imagecodecs.imread("b.png")
    assert compute_psnr(restored * (255 / white_level), expected) > 50
    np.testing.assert_array_equal(underglass.restore("a.png", white=white_level, **RESTORE_OPTIONS), restored)
    np.testing.assert_array_equal(
        underglass.restore(scale_pixels(white_level), white=white_level, **RESTORE_OPTIONS), restored
    )


def write_packed_tiff(name):
    tifffile.imwrite(name, scale_pixels(4095), bitspersample=12)


STATED_FILES = {
    "unscaled.png": (1023, lambda name: write_png(name, scale_pixels(1023), 10)),
    "scaled.png": (65535, lambda name: write_png(name, scale_pixels(1023) << 6 | scale_pixels(1023) >> 4, 10)),
    "max.tif": (4095, lambda name: tifffile.imwrite(name, scale_pixels(4095), extratags=[(281, 3, 3, (4095,) * 3)])),
    "white.tif": (
        4000,
        lambda name: tifffile.imwrite(name, scale_pixels(4000), extratags=[(Base.WhiteLevel, 4, 1, 4000)]),
    ),
    "packed.tif": (4095, write_packed_tiff),
}


@pytest.mark.parametrize("name", STATED_FILES)
def test_stated_white_level_is_applied_and_kept(expected, name):
    white_level, write_file = STATED_FILES[name]
    write_file(name)
    np.testing.assert_array_equal(read_image(Path(name)).pixels, PIXELS)
    (result,) = underglass.restore_files(name, "out", **RESTORE_OPTIONS)
    assert result.left_out == ()
    samples = tifffile.imread(result.output) if name.endswith(".tif") else imagecodecs.imread(result.output)
    assert compute_psnr(samples * (255 / white_level), expected) > 50
    assert compute_psnr(read_image(result.output).pixels, expected) > 50


@pytest.mark.parametrize("method", ["shift", "replicate", "multiply"])
def test_dark_png_that_is_scaled_as_specified_stays_dark(method):
    values = scale_pixels(16383) // 4
    scaled = {"shift": values << 2, "replicate": values << 2 | values >> 12, "multiply": values * (65535 / 16383)}
    samples = np.rint(scaled[method]).astype(np.uint16)
    write_png("a.png", samples, 14)
    np.testing.assert_array_equal(read_image(Path("a.png"), preserve_format=True).pixels, samples)


def test_8_bit_values_in_16_bits_are_not_ambiguous():
    write_png("a.png", (PIXELS // 4).astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(Path("a.png")).pixels, PIXELS // 4)


@pytest.mark.parametrize("opaque", [1023, 65535])
@pytest.mark.slow
def test_alpha_keeps_its_own_scale(opaque):
    write_png("a.png", np.dstack([scale_pixels(1023), np.full(PIXELS.shape[:2], opaque, np.uint16)]))
    for name, expected_alpha in (("b.png", opaque), ("b.webp", 255)):
        underglass.restore_files("a.png", name, white=1023, **RESTORE_OPTIONS)
        assert (imagecodecs.imread(name)[..., 3:] == expected_alpha).all()


def test_ambiguous_array_gives_a_warning():
    with pytest.warns(UnderglassWarning, match="white="):
        underglass.restore(scale_pixels(1023), **RESTORE_OPTIONS)


@pytest.mark.slow
def test_commands_that_read_pairs_or_clean_images_accept_the_white_option(run_cli, calibrated_panel):
    for directory in ("LQ", "HQ"):
        write_png(f"pairs/{directory}/a.png", scale_pixels(1023))
    for command in ("eval pairs --panel toled", "synthesize pairs/HQ --panel toled -o out", "calibrate pairs -o out"):
        run_cli(*command.split()).assert_error("--white 1023")
    np.testing.assert_array_equal(PairSet("pairs", white=1023)[0].to_8_bits().capture, PIXELS)
    assert run_cli("eval", "pairs", *RESTORE_COMMAND[1:], "--white", 1023).exit_code == 0
    assert (
        run_cli("synthesize", "pairs/HQ", "--panel", calibrated_panel.directory, "-o", "out", "--white", 1023).exit_code
        == 0
    )
    np.testing.assert_array_equal(Image.open("out/HQ/a.png"), PIXELS)
