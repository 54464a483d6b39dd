"""Restoring frames as phones deliver them: cropped, scaled, rotated and mirrored."""

import json
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps
from skimage.metrics import peak_signal_noise_ratio

import underglass
from underglass.tests.helpers import save_image
from underglass.tests.runtime.sample_inputs import SENSOR, compute_gain, create_8_bit_image
from underglass.tests.runtime.video_files import write_video

MIN_GAINS = {"toled": 5, "poled": 12}
EVAL_COMMAND = ("eval", "pairs", "--panel", "toled", "--no-faces", "--json")


def crop_and_scale(pair, size):
    """Return the centre crops of both images of `pair`, scaled to `size`."""
    return [np.asarray(ImageOps.fit(Image.fromarray(pixels), size)) for pixels in pair]


@pytest.mark.slow
@pytest.mark.parametrize("panel", MIN_GAINS)
def test_camera_formats_are_improved_without_options(get_sensor_pair, panel):
    restorer = underglass.Restorer(panel, faces=False)
    for size in ((1280, 720), (854, 480), (960, 720)):
        capture, reference = crop_and_scale(get_sensor_pair(panel), size)
        assert compute_gain(restorer(capture), capture, reference) > MIN_GAINS[panel], size


@pytest.mark.slow
def test_stated_region_scores_higher_than_the_center_crop(get_sensor_pair, run_cli):
    for subdirectory, pixels in zip(("LQ", "HQ"), get_sensor_pair("toled"), strict=True):
        region = Image.fromarray(pixels).resize((768, 432), box=(0, 100, 1024, 676))
        save_image(Path("pairs", subdirectory, "a.png"), np.asarray(region))
    stated = json.loads(run_cli(*EVAL_COMMAND, "--region", "0,100,1024x576").stdout)["mean"]
    inferred = json.loads(run_cli(*EVAL_COMMAND).stdout)["mean"]
    assert stated["psnr"] > stated["capture_psnr"] + MIN_GAINS["toled"]
    assert stated["psnr"] > inferred["psnr"] + 2


@pytest.mark.parametrize(
    ("options", "expected_substring"),
    [
        ("--region 0,0,1000x1000", "aspect ratio"),
        ("--region 1500,0,1024x576", "does not lie on"),
        ("--region center --window 0,0", "only one"),
    ],
)
def test_invalid_region_is_rejected(run_cli, options, expected_substring):
    for subdirectory in ("LQ", "HQ"):
        save_image(Path("pairs", subdirectory, "a.png"), create_8_bit_image(256, 144))
    run_cli(*EVAL_COMMAND, *options.split()).assert_error(expected_substring)


def test_video_of_any_size_is_a_center_crop():
    write_video("in.mp4", [create_8_bit_image(640, 368)])
    (result,) = underglass.restore_files("in.mp4", "out.mp4", panel="toled")
    assert (result.placement.kind, result.placement.extent) == ("region", (1781, 1024))


def test_mirrored_portrait_selfie_equals_the_upright_result(run_cli):
    def convert_to_selfie(pixels):
        return np.asarray(ImageOps.mirror(Image.fromarray(pixels).rotate(-90, expand=True)))

    capture = create_8_bit_image(640, 360)
    save_image(Path("selfie.png"), convert_to_selfie(capture))
    options = ("--panel", "toled", "--network", "preview", "--rotated", "cw", "--mirrored")
    run_cli("restore", "selfie.png", *options, "-o", "out.png")
    expected = convert_to_selfie(underglass.restore(capture, panel="toled", network="preview"))
    np.testing.assert_array_equal(Image.open("out.png"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("panel", MIN_GAINS)
def test_simulated_camera_format_matches_the_cropped_and_scaled_capture(get_sensor_pair, panel):
    capture, reference = crop_and_scale(get_sensor_pair(panel), (854, 480))
    simulator = underglass.Simulator(panel)
    assert peak_signal_noise_ratio(capture, simulator(reference)) > 38
    assert peak_signal_noise_ratio(capture, simulator(reference, window="unknown")) < 35


@pytest.mark.parametrize("window", [None, (0, 0)])
def test_small_window_is_rejected_for_a_panel_with_strong_glare(window):
    with pytest.raises(underglass.UnderglassError, match=r"256x256 .*too small.* poled"):
        underglass.restore(create_8_bit_image(256, 256), panel="poled", faces=False, window=window)


@pytest.mark.slow
def test_large_window_is_improved_for_a_panel_with_strong_glare(get_sensor_pair):
    capture, reference = [pixels[256:768, 512:1024] for pixels in get_sensor_pair("poled")]
    assert compute_gain(underglass.restore(capture, panel="poled", faces=False), capture, reference) > 5


@pytest.mark.slow
@pytest.mark.parametrize("side", [8, 16, 32, 64])
def test_small_windows_are_not_degraded_for_a_panel_with_weak_glare(get_sensor_pair, side):
    restorer = underglass.Restorer("toled", faces=False)
    for left in range(0, SENSOR.width - side, 200):
        top = left // 2
        capture, reference = [pixels[top : top + side, left : left + side] for pixels in get_sensor_pair("toled")]
        assert compute_gain(restorer(capture), capture, reference) > -0.5


@pytest.mark.slow
def test_file_exported_for_a_camera_format_verifies_and_improves_it(get_sensor_pair, tmp_path):
    options = {"networks": ["preview"], "precisions": ["int8"], "output": tmp_path}
    (result,) = underglass.export_tflite(["toled"], size=(854, 480), **options)
    assert result.faults == []
    capture, reference = crop_and_scale(get_sensor_pair("toled"), (854, 480))
    restored = Interpreter(str(result.path)).get_signature_runner()(capture=capture[None])["restored"][0]
    assert compute_gain(restored, capture, reference) > 3
    with pytest.raises(underglass.UnderglassError, match=r"1920x1080.* rotate"):
        underglass.export_tflite(["toled"], size=(1080, 1920), **options)


@pytest.mark.slow
def test_file_that_does_not_improve_its_input_is_not_written(get_sensor_pair, run_cli):
    # These captures are not degraded, so sharpening them lowers the PSNR.
    _, reference = crop_and_scale(get_sensor_pair("toled"), (512, 256))
    save_image(Path("pairs/HQ/a.png"), reference)
    save_image(Path("pairs/LQ/a.png"), reference | 1)
    options = ("--network", "preview", "--precision", "fp32", "--size", "512x256", "--pairs", "pairs")
    run_cli("export", "tflite", *options).assert_error("does not improve its input")
    assert not list(Path().glob("out/*.tflite"))
