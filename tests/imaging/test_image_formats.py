"""Restoring image files of each bit depth, channel layout, size and name, and rejecting invalid ones."""

import json
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

import underglass
from underglass.imaging.image_io import read_image
from underglass.imaging.metrics import compute_psnr
from underglass.tests.imaging.image_files import (
    CAPTURE,
    CAPTURE_16_BIT,
    RESTORE_COMMAND,
    RESTORE_OPTIONS,
    SUFFIXES,
    create_png_chunk,
    open_image,
    read_displayed_pixels,
    write_16_bit_png,
    write_test_image,
)


@pytest.fixture(autouse=True)
def input_directory(working_directory):
    Path("in").mkdir()


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.parametrize("divisor", [1, 128])
def test_16_bit_input_keeps_16_bits_and_matches_the_8_bit_result(run_cli, restorer, divisor):
    """At the divisor 128 no value exceeds 255, which some tools interpret as 8-bit data."""
    pixels = CAPTURE_16_BIT // divisor
    pixels_8_bit = np.rint(pixels / 257).astype(np.uint8)
    write_16_bit_png("in/a.png", pixels)
    tifffile.imwrite("in/b.tif", pixels, compression="lzw", byteorder=">")
    tifffile.imwrite("in/c.tif", pixels.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", bigtiff=True)
    assert run_cli(*RESTORE_COMMAND, "in", "-o", "out", "--white", 65535).exit_code == 0
    restored = underglass.restore("in/a.png", white=65535, **RESTORE_OPTIONS)
    assert restored.dtype == np.uint16
    assert (restored % 257).any()
    expected = restorer(pixels_8_bit)
    assert compute_psnr(restored / 257, expected) > 42
    assert (restored / 257).mean() == pytest.approx(expected.mean(), abs=0.5)
    np.testing.assert_array_equal(imagecodecs.imread("out/a.png"), restored)
    for name in ("b.tif", "c.tif"):
        np.testing.assert_array_equal(tifffile.imread(f"out/{name}"), restored)
        np.testing.assert_array_equal(read_image(Path("in", name), white_level=65535).pixels, pixels_8_bit)


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_heic_keeps_its_bit_depth_and_color_tags(restorer, bit_depth):
    write_test_image("a.heic", CAPTURE_16_BIT, bit_depth=bit_depth, color_primaries=12, transfer_characteristics=13)
    underglass.restore_files("a.heic", "b.heic", **RESTORE_OPTIONS)
    heif_file = pillow_heif.open_heif("b.heic", convert_hdr_to_8bit=False)
    assert heif_file.info["bit_depth"] == bit_depth
    assert heif_file.info["nclx_profile"]["color_primaries"] == 12
    assert compute_psnr(np.asarray(heif_file) / 257, restorer(CAPTURE_16_BIT, encoding="srgb") / 257) > 35


def test_every_16_bit_value_is_rounded_to_the_nearest_8_bit_value():
    values = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    write_16_bit_png("a.png", values)
    np.testing.assert_array_equal(read_image(Path("a.png")).pixels, np.dstack([np.rint(values / 257)] * 3))


def test_grayscale_input_gives_grayscale_output(run_cli, restorer):
    gray = CAPTURE[..., 1]
    gray_16_bit = gray.astype(np.uint16) * 257
    names_8_bit = ["8.png", "8.tif", "8.jpg", "8.heic"]
    for name in names_8_bit:
        write_test_image(f"in/{name}", gray)
    write_16_bit_png("in/16.png", gray_16_bit)
    tifffile.imwrite("in/16.tif", ~gray_16_bit, photometric="miniswhite")
    assert run_cli(*RESTORE_COMMAND, "in", "-o", "out").exit_code == 0
    expected = np.asarray(Image.fromarray(restorer(np.dstack([gray] * 3))).convert("L"))
    for names, expected_mode, scale in ((names_8_bit, "L", 1), (["16.png", "16.tif"], "I;16", 257)):
        for name in names:
            image = open_image(f"out/{name}")
            assert image.mode == expected_mode
            assert compute_psnr(np.asarray(image) / scale, expected) > 38


def test_palette_with_transparency_becomes_rgba(run_cli, restorer):
    transparent_index = 3
    palette_image = Image.fromarray(CAPTURE).quantize(64)
    palette_image.save("a.png", transparency=transparent_index)
    assert run_cli(*RESTORE_COMMAND, "a.png", "-o", "b.png").exit_code == 0
    expected_alpha = np.where(np.asarray(palette_image) == transparent_index, 0, 255)
    expected = np.dstack([restorer(palette_image.convert("RGB")), expected_alpha])
    np.testing.assert_array_equal(open_image("b.png"), expected)


def test_8_bit_alpha_is_kept():
    alpha = np.ascontiguousarray(CAPTURE[::-1, :, 0] * 2)
    for suffix in (".png", ".heic", ".webp", ".tif"):
        write_test_image(f"in/rgba{suffix}", np.dstack([CAPTURE, alpha]))
    write_test_image("in/gray.png", np.dstack([CAPTURE[..., 0], alpha]))
    results = underglass.restore_files("in", "out", **RESTORE_OPTIONS)
    assert not any(result.fault or result.left_out for result in results)
    for name in list_file_names("in"):
        np.testing.assert_array_equal(open_image(f"out/{name}").getchannel("A"), alpha)


def test_16_bit_alpha_is_kept(restorer):
    alpha = CAPTURE_16_BIT[::-1, :, 0]
    write_16_bit_png("in/rgba.png", np.dstack([CAPTURE_16_BIT, alpha]))
    gray_and_alpha = np.dstack([CAPTURE_16_BIT[..., 2], alpha])
    tifffile.imwrite("in/gray.tif", gray_and_alpha, photometric="minisblack", extrasamples=["unassalpha"])
    results = underglass.restore_files("in", "out", **RESTORE_OPTIONS)
    assert not any(result.fault or result.left_out for result in results)
    np.testing.assert_array_equal(imagecodecs.imread("out/rgba.png"), np.dstack([restorer(CAPTURE_16_BIT), alpha]))
    np.testing.assert_array_equal(tifffile.imread("out/gray.tif")[..., 1], alpha)


def test_premultiplied_colors_are_divided_by_alpha():
    half_alpha = np.full(CAPTURE_16_BIT.shape[:2], 2**15, np.uint16)
    tifffile.imwrite("a.tif", np.dstack([CAPTURE_16_BIT // 2, half_alpha]), extrasamples=["assocalpha"])
    np.testing.assert_allclose(read_image(Path("a.tif"), preserve_format=True).pixels, CAPTURE_16_BIT, atol=2)


def test_files_with_several_pages_or_frames_are_rejected():
    for name in ("a.tif", "a.png", "a.webp"):
        Image.fromarray(CAPTURE).save(f"in/{name}", save_all=True, append_images=[Image.fromarray(CAPTURE[::-1])])
    results = underglass.restore_files("in", "out", **RESTORE_OPTIONS)
    assert ["2 pages or frames" in result.fault for result in results] == [True] * 3
    assert not Path("out").exists()


@pytest.mark.parametrize("size", [(1, 1), (7, 4000), (543, 337)], ids=str)
def test_odd_sizes_are_restored(run_cli, size):
    pixels = np.asarray(Image.fromarray(CAPTURE).resize(size))
    write_test_image("in/a.jpg", pixels)
    write_test_image("in/a.heic", pixels)
    write_16_bit_png("in/a.png", pixels.astype(np.uint16) * 257)
    assert run_cli(*RESTORE_COMMAND, "in", "-o", "out", "--rotated", "no").exit_code == 0
    expected = underglass.restore(pixels, rotated="no", **RESTORE_OPTIONS)
    for name in ("a.jpg", "a.heic", "a.png"):
        actual = read_displayed_pixels(f"out/{name}")
        assert actual.shape == pixels.shape
        assert compute_psnr(actual, expected) > 33


def test_file_names_with_unicode_special_characters_or_a_wrong_suffix_are_kept(run_cli):
    for name in ("ÄÖ 猫.JPG", "صورة.HEIC", "Фото 100%.TIFF", "[1].PNG", "a.WebP", "misnamed.heic"):
        write_test_image(f"my images/{name}", CAPTURE)
    Path("my images/misnamed.heic").rename("my images/misnamed.jpeg")
    results = json.loads(run_cli(*RESTORE_COMMAND, "my images", "-o", "結果 1", "--json").stdout)
    assert {Path(result["output"]) for result in results} == set(Path("結果 1").iterdir())
    assert list_file_names("結果 1") == list_file_names("my images")


@pytest.mark.slow
def test_inputs_with_the_same_stem_get_distinct_outputs(restorer):
    names = ["x/a.png", "y/a.png", "z/A.PNG", "x/a.tif", "x/a.heic", "x/a.jpg", "x/a-2.png", "x/a-compare.png"]
    for index, name in enumerate(names):
        write_test_image(name, CAPTURE + np.uint8(15 * index))
    results = underglass.restore_files([*names, names[0]], "out", compare=True, **RESTORE_OPTIONS)
    assert len(results) == len(names)
    assert [result.output.name for result in results[:3]] == ["a.png", "a-3.png", "A-4.PNG"]
    assert len({name.lower() for name in list_file_names("out")}) == 2 * len(names)
    for result in results:
        expected = restorer(read_displayed_pixels(str(result.source)))
        assert compute_psnr(read_displayed_pixels(str(result.output)), expected) > 33


def test_each_damaged_file_is_reported_and_the_others_are_restored(run_cli):
    for suffix in SUFFIXES:
        write_test_image(f"in/truncated{suffix}", CAPTURE)
    write_16_bit_png("in/truncated16.png", CAPTURE_16_BIT)
    tifffile.imwrite("in/truncated16.tif", CAPTURE_16_BIT)
    for path in Path("in").iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    Path("in/empty.jpg").touch()
    tifffile.imwrite("in/float.tif", (CAPTURE_16_BIT / 65535).astype(np.float32), photometric="rgb")
    invalid_paths = sorted(Path("in").iterdir())
    for name in ("in/a.png", "in/z.png"):
        write_test_image(name, CAPTURE)
    result = run_cli(*RESTORE_COMMAND, "in", "-o", "out")
    assert result.exit_code == 1
    expected_prefixes = [["error:", str(path)] for path in invalid_paths]
    assert [line.split()[:2] for line in result.stderr.splitlines()] == expected_prefixes
    assert list_file_names("out") == ["a.png", "z.png"]


def test_unwritable_output_is_reported_and_the_others_are_restored(run_cli):
    for name in ("in/nested/a.png", "in/z.png"):
        write_test_image(name, CAPTURE)
    Path("out").mkdir()
    Path("out/nested").write_text("a file, not a directory")
    run_cli(*RESTORE_COMMAND, "in", "-o", "out").assert_error("a.png cannot be written")
    assert Path("out/nested").read_text() == "a file, not a directory"
    assert read_displayed_pixels("out/z.png").shape == CAPTURE.shape


def set_size_in_header(name, side):
    content = bytearray(Path(name).read_bytes())
    if name.endswith(".png"):
        content[8:33] = create_png_chunk(b"IHDR", struct.pack(">II", side, side) + content[24:29])
    elif name.endswith(".jpg"):
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side, side)
    elif name.endswith(".heic"):
        struct.pack_into(">II", content, content.index(b"ispe") + 8, side, side)
    elif name.endswith(".webp"):
        struct.pack_into("<I", content, content.index(b"VP8L") + 9, (side - 1) | ((side - 1) << 14))
    else:
        # The values of the first two TIFF tags, ImageWidth and ImageLength.
        for offset in (18, 30):
            struct.pack_into("<I", content, offset, side)
    Path(name).write_bytes(content)


@pytest.mark.parametrize("name", ["a.png", "16-bit.png", "a.jpg", "a.tif", "a.heic", "a.webp"])
def test_over_250_megapixels_is_rejected_before_decoding(run_cli, recwarn, name):
    """Only the header is changed, so decoding would give another error."""
    if name == "16-bit.png":
        write_16_bit_png(name, CAPTURE_16_BIT)
    else:
        write_test_image(name, CAPTURE)
    set_size_in_header(name, 15_812)
    run_cli(*RESTORE_COMMAND, name, "-o", "out").assert_error(name, "250 megapixels")
    assert not recwarn.list
