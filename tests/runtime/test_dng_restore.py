"""Restoring DNG files, with panels that were calibrated on DNG files or on other images."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.ExifTags import Base
from skimage import data

import underglass
from underglass.core.errors import ImageError
from underglass.data.encoding_selection import choose_video_encoding
from underglass.imaging.color.tags import with_encoding_profile
from underglass.imaging.image_io import ImageData, read_image, write_image
from underglass.imaging.metrics import compute_psnr
from underglass.runtime.tflite.session import InferenceSession
from underglass.tests.dng_files import NEUTRAL, SRGB_TO_CAMERA, encode_srgb, write_dng
from underglass.tests.helpers import save_image

RESTORE_COMMAND = ("restore", "--panel", "toled", "--network", "preview")
SCENE = np.asarray(Image.fromarray(data.coffee()).resize((256, 128)))
LINEAR_SRGB = np.array([0.4, 0.2, 0.1])
CAMERA_RGB = SRGB_TO_CAMERA @ LINEAR_SRGB
FLAT_CAMERA_RGB = np.broadcast_to(CAMERA_RGB, SCENE.shape)


def open_panel(encoding, calibration_tags):
    """Return `toled` as if it had been calibrated on files with `encoding` and `calibration_tags`."""
    panel = underglass.Panel.open("toled")
    return replace(panel, encoding=encoding, header={**panel.header, "calibration_tags": calibration_tags})


def render_camera_rgb(camera_rgb):
    return 255 * encode_srgb(camera_rgb @ np.linalg.inv(SRGB_TO_CAMERA).T)


@pytest.fixture
def network_inputs(monkeypatch):
    """Replaces the network by one that returns its input. The value is a list of those inputs."""
    inputs = []

    def record_input(_session, pixels, _sensor_roi):
        inputs.append(pixels)
        return pixels

    monkeypatch.setattr(InferenceSession, "restore_pixels", record_input)
    return inputs


@pytest.mark.slow
def test_restored_dng_is_closer_to_the_rendered_reference(get_sensor_pair, run_cli):
    capture, reference = (pixels / 255 * NEUTRAL for pixels in get_sensor_pair("toled"))
    write_dng(Path("a.dng"), capture)
    assert run_cli(*RESTORE_COMMAND, "a.dng", "-o", "a.tif").exit_code == 0
    expected = render_camera_rgb(reference)
    assert compute_psnr(imagecodecs.imread("a.tif"), expected) > compute_psnr(render_camera_rgb(capture), expected) + 2


@pytest.mark.parametrize(
    ("panel_encoding", "calibration_tags", "expected_input"),
    [
        ("linear", ["camera raw"], CAMERA_RGB),
        ("srgb", ["camera raw"], CAMERA_RGB),
        ("linear", [], CAMERA_RGB / NEUTRAL),
        ("srgb", [], encode_srgb(LINEAR_SRGB)),
    ],
)
@pytest.mark.parametrize("encoding", [None, "srgb"])
def test_network_gets_the_color_space_of_the_calibration_in_restore_and_eval(
    network_inputs, panel_encoding, calibration_tags, expected_input, encoding
):
    for side in ("LQ", "HQ"):
        write_dng(Path("pairs", side, "a.dng"), FLAT_CAMERA_RGB)
    options = {"panel": open_panel(panel_encoding, calibration_tags), "network": "preview", "encoding": encoding}
    restored = underglass.restore("pairs/LQ/a.dng", **options)
    underglass.evaluate("pairs", **options)
    restore_input, eval_input = network_inputs
    assert restore_input[9, 9] / 65535 == pytest.approx(expected_input, abs=1e-3)
    np.testing.assert_array_equal(eval_input, restore_input)
    assert restored[9, 9] / 65535 == pytest.approx(encode_srgb(LINEAR_SRGB), abs=1e-3)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_network_gets_the_sensor_orientation_and_the_output_is_upright(network_inputs, orientation):
    write_dng(Path("a.dng"), SCENE / 512)
    write_dng(Path("b.dng"), SCENE / 512, Orientation=orientation, has_preview=True)
    underglass.restore_files(["a.dng", "b.dng"], "out", panel="toled", network="preview", compare=True)
    np.testing.assert_array_equal(*network_inputs)
    unrotated = Image.open("out/a.png")
    unrotated.getexif()[Base.Orientation] = orientation
    expected = np.asarray(ImageOps.exif_transpose(unrotated))
    np.testing.assert_array_equal(Image.open("out/b.png"), expected)
    np.testing.assert_array_equal(Image.open("out/b-compare.png"), np.hstack([expected, expected]))
    assert Image.open("out/b.png").getexif()[Base.Orientation] == 1


def test_directory_gives_a_tagged_png_for_each_valid_dng_and_one_line_for_a_truncated_one(run_cli):
    content = write_dng(Path("in/a.dng"), SCENE / 512).read_bytes()
    Path("in/b.DNG").write_bytes(content)
    Path("in/c.dng").write_bytes(content[:-1])
    save_image(Path("in/a.png"), SCENE)
    cli_result = run_cli(*RESTORE_COMMAND, "in", "-o", "out", "--json")
    cli_result.assert_error("in/c.dng is truncated")
    outputs = {result["source"]: result["output"] for result in json.loads(cli_result.stdout) if not result["fault"]}
    assert outputs == {"in/a.dng": "out/a-2.png", "in/a.png": "out/a.png", "in/b.DNG": "out/b.png"}
    output = read_image(Path("out/b.png"), preserve_format=True)
    assert (output.pixels.dtype, output.transfer.name) == (np.uint16, "sRGB")
    assert Image.open("out/b.png").getexif()[Base.Make] == "Test"


@pytest.mark.parametrize("tag", [None, "srgb"])
def test_panel_from_dng_files_refuses_a_processed_image_unless_its_encoding_is_stated(network_inputs, tag):
    for side in ("LQ", "HQ"):
        write_image(
            Path("pairs", side, "a.png"), ImageData(SCENE, metadata=with_encoding_profile({}, tag) if tag else {})
        )
    options = {"panel": open_panel("linear", ["camera raw"]), "network": "preview"}
    for function, source in ((underglass.restore, "pairs/LQ/a.png"), (underglass.evaluate, "pairs")):
        with pytest.raises(ImageError, match="calibrated on DNG files"):
            function(source, **options)
        function(source, encoding="linear", **options)
    np.testing.assert_array_equal(network_inputs, [SCENE, SCENE])


def test_panel_from_dng_files_refuses_a_video():
    with pytest.raises(ImageError, match="calibrated on DNG files"):
        choose_video_encoding(open_panel("linear", ["camera raw"]), 1, None)


@pytest.mark.slow
def test_panel_from_dng_files_accepts_arrays_and_linear_or_simulated_files(network_inputs, run_cli):
    write_image(Path("linear.png"), ImageData(SCENE, metadata=with_encoding_profile({}, "linear")))
    save_image(Path("clean/a.png"), SCENE)
    assert run_cli("synthesize", "clean", "--panel", "toled", "--window", "0,0", "-o", "pairs").exit_code == 0
    options = {"panel": open_panel("linear", ["camera raw"]), "network": "preview"}
    for source in (SCENE, "linear.png", "pairs/LQ/a.png"):
        underglass.restore(source, **options)
    underglass.evaluate("pairs", **options)
    simulated = np.asarray(Image.open("pairs/LQ/a.png"))
    np.testing.assert_array_equal(network_inputs, [SCENE, SCENE, simulated, simulated])


@pytest.mark.slow
def test_restoring_a_png_imports_no_raw_library():
    save_image(Path("a.png"), SCENE)
    script = (
        "import sys, underglass; underglass.restore_files('a.png', 'b.png', panel='toled', network='preview'); "
        "print(*sys.modules)"
    )
    imported_modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert imported_modules & {"underglass.imaging.dng", "rawpy", "tifffile"} == {"underglass.imaging.dng"}
