"""Restoring images that have an EXIF orientation, or whose pixels were rotated after capture."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.ExifTags import Base

import underglass
from underglass.imaging.image_io import read_image
from underglass.imaging.metrics import compute_psnr
from underglass.tests.imaging.image_files import (
    CAPTURE,
    RESTORE_COMMAND,
    RESTORE_OPTIONS,
    SUFFIXES,
    create_exif,
    open_image,
    read_displayed_pixels,
    write_test_image,
)

ORIENTATIONS = range(1, 9)


def apply_orientation_with_pillow(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[Base.Orientation] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.slow
def test_stored_pixels_are_restored_and_the_orientation_is_kept(run_cli, restorer, suffix):
    for orientation in ORIENTATIONS:
        write_test_image(f"in/{orientation}{suffix}", CAPTURE, exif=create_exif(orientation))
    assert run_cli(*RESTORE_COMMAND, "in", "-o", "out").exit_code == 0
    stored_pixels = read_displayed_pixels(f"in/1{suffix}")
    restored_pixels = restorer(stored_pixels)
    min_psnr = 33 if suffix in (".jpg", ".heic") else 100
    for orientation in ORIENTATIONS:
        name = f"{orientation}{suffix}"
        expected_input = apply_orientation_with_pillow(stored_pixels, orientation)
        np.testing.assert_array_equal(read_displayed_pixels(f"in/{name}"), expected_input)
        assert compute_psnr(read_image(Path("in", name)).pixels, stored_pixels) > 60
        expected_output = apply_orientation_with_pillow(restored_pixels, orientation)
        assert compute_psnr(read_displayed_pixels(f"out/{name}"), expected_output) > min_psnr
        assert open_image(f"out/{name}").getexif()[Base.Orientation] == orientation


def test_comparison_displays_the_input_on_the_left_in_every_orientation():
    for orientation in ORIENTATIONS:
        write_test_image(f"in/{orientation}.png", CAPTURE, exif=create_exif(orientation))
    underglass.restore_files("in", "out", compare=True, **RESTORE_OPTIONS)
    for orientation in ORIENTATIONS:
        expected = np.hstack([read_displayed_pixels(f"{directory}/{orientation}.png") for directory in ("in", "out")])
        np.testing.assert_array_equal(read_displayed_pixels(f"out/{orientation}-compare.png"), expected)


@pytest.mark.parametrize(("box_orientation", "exif_orientation"), [(6, 1), (1, 6), (5, 3)])
def test_heic_boxes_take_precedence_over_the_exif_orientation(restorer, box_orientation, exif_orientation):
    write_test_image("a.heic", CAPTURE, exif=create_exif(box_orientation))
    path = Path("a.heic")
    path.write_bytes(path.read_bytes().replace(create_exif(box_orientation), create_exif(exif_orientation)))
    assert open_image("a.heic").getexif()[Base.Orientation] == exif_orientation
    expected = apply_orientation_with_pillow(underglass.restore("a.heic", **RESTORE_OPTIONS), box_orientation)
    assert compute_psnr(expected, apply_orientation_with_pillow(restorer(CAPTURE), box_orientation)) > 40
    for name in ("b.heic", "b.png", "b.bmp"):
        underglass.restore_files("a.heic", name, **RESTORE_OPTIONS)
        assert compute_psnr(read_displayed_pixels(name), expected) > 33


@pytest.fixture
def rotated_frames():
    """Writes a frame with the sensor's aspect ratio, and a copy whose pixels are rotated clockwise."""
    frame = Image.fromarray(CAPTURE).resize((1024, 512))
    write_test_image("in/landscape.bmp", np.asarray(frame))
    write_test_image("in/portrait.bmp", np.asarray(frame.rotate(-90, expand=True)))


def test_rotated_frame_requires_the_rotated_option(run_cli, rotated_frames):
    run_cli(*RESTORE_COMMAND, "in/portrait.bmp", "-o", "out").assert_error("512x1024", "direction", "--rotated")


@pytest.mark.slow
def test_rotated_option_applies_only_to_the_rotated_frame(run_cli, rotated_frames):
    stdout = run_cli(*RESTORE_COMMAND, "in", "-o", "out", "--rotated", "cw").stdout
    assert stdout.count("read as the sensor scaled") == 2
    assert stdout.count("after undoing the rotation") == 1
    expected = open_image("out/landscape.bmp").rotate(-90, expand=True)
    np.testing.assert_array_equal(open_image("out/portrait.bmp"), expected)


@pytest.mark.parametrize(("rotated", "degrees"), [("cw", -90), ("ccw", 90), ("180", 180)])
def test_rotated_array_is_restored_in_the_sensor_orientation(restorer, rotated, degrees):
    rotated_capture = Image.fromarray(CAPTURE).rotate(degrees, expand=True)
    expected = Image.fromarray(restorer(CAPTURE)).rotate(degrees, expand=True)
    np.testing.assert_array_equal(restorer(rotated_capture, rotated=rotated), expected)
