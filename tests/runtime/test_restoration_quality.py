"""The quality of the shipped INT8 files on simulated captures."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import underglass
from underglass.core.geometry import resolve_sensor_roi
from underglass.imaging.color.transfer import convert_transfer
from underglass.imaging.metrics import compute_psnr
from underglass.model.registry import build_field_tensors
from underglass.model.tensors import to_pixels, to_tensor
from underglass.model.weights import load_weights
from underglass.tests.helpers import save_image
from underglass.tests.runtime.sample_inputs import SENSOR, compute_gain

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("network", ["photo", "preview"])
@pytest.mark.parametrize(("panel", "min_gains"), [("toled", {1: 6, 2: 4}), ("poled", {1: 12, 2: 12})])
def test_full_and_half_resolution_frames_are_improved(get_sensor_pair, panel, network, min_gains):
    restorer = underglass.Restorer(panel, network=network)
    for factor, min_gain in min_gains.items():
        capture, reference = [np.asarray(Image.fromarray(pixels).reduce(factor)) for pixels in get_sensor_pair(panel)]
        assert compute_gain(restorer(capture), capture, reference) > min_gain


@pytest.mark.parametrize(("panel", "min_gain"), [("toled", 2), ("poled", 12)])
@pytest.mark.parametrize("size", [(512, 256), (3072, 1536)])
def test_scales_outside_the_trained_range_are_improved(get_sensor_pair, panel, min_gain, size):
    capture, reference = [np.asarray(Image.fromarray(pixels).resize(size)) for pixels in get_sensor_pair(panel)]
    restored = underglass.restore(capture, panel=panel, network="preview")
    assert compute_gain(restored, capture, reference) > min_gain


def test_narrow_window_is_improved(get_sensor_pair):
    capture, reference = [pixels[500:540, 200:1800] for pixels in get_sensor_pair("toled")]
    assert compute_gain(underglass.restore(capture, panel="toled"), capture, reference) > 0


def test_stated_window_scores_higher_than_the_mean_correction(get_sensor_pair):
    capture, reference = [pixels[300:700, :500] for pixels in get_sensor_pair("toled")]
    restorer = underglass.Restorer("toled")
    stated_gain = compute_gain(restorer(capture, window=(0, 300)), capture, reference)
    unknown_gain = compute_gain(restorer(capture), capture, reference)
    assert stated_gain > unknown_gain + 0.3 > 3


@pytest.mark.parametrize("value", [0, 128, 255])
@pytest.mark.parametrize("panel", ["toled", "poled"])
def test_uniform_scene_keeps_its_brightness(panel, value):
    capture = underglass.Simulator(panel)(np.full((SENSOR.height, SENSOR.width, 3), value, np.uint8))
    restored = underglass.restore(capture, panel=panel, network="preview")
    assert restored[100:-100, 100:-100].mean((0, 1)) == pytest.approx([value] * 3, abs=3 + value / 16)


def test_other_encoding_is_converted_to_the_panel_encoding_and_back(get_sensor_pair):
    linear = get_sensor_pair("toled")[0][400:500, 900:1040]
    restored = underglass.restore(convert_transfer(linear, "linear", "srgb"), panel="toled", encoding="srgb")
    assert compute_psnr(convert_transfer(restored, "srgb", "linear"), underglass.restore(linear, panel="toled")) > 40


@pytest.mark.parametrize("panel_name", ["toled", "poled"])
def test_int8_ranges_cover_a_bright_scene(get_sensor_pair, panel_name):
    panel = underglass.Panel.open(panel_name)
    _, reference = get_sensor_pair(panel_name)
    scene = 255 - reference // 2
    capture = underglass.Simulator(panel)(scene)
    network, _ = load_weights(panel.get_weights_path("photo"))
    conditioning_maps = build_field_tensors(network.signature, panel.flat_field, resolve_sensor_roi(SENSOR, SENSOR))
    with torch.no_grad():
        float_output = to_pixels(network(to_tensor(capture), *conditioning_maps))
    assert compute_psnr(underglass.restore(capture, panel=panel), scene) > compute_psnr(float_output, scene) - 0.25


def test_eval_scores_the_files_that_restore_writes(get_sensor_pair, run_cli):
    for name, top in (("a", 0), ("[b]", 500)):
        for subdirectory, pixels in zip(("LQ", "HQ"), get_sensor_pair("toled"), strict=True):
            save_image(Path("pairs", subdirectory, f"{name}.png"), pixels[top : top + 300, 500:920])
    report = json.loads(run_cli("eval", "pairs", "--panel", "toled", "--json").stdout)
    run_cli("restore", "pairs/LQ", "--panel", "toled", "-o", "out")
    for row in report["pictures"]:
        reference = np.asarray(Image.open(f"pairs/HQ/{row['name']}.png"))
        restored = np.asarray(Image.open(f"out/{row['name']}.png"))
        assert row["psnr"] == pytest.approx(peak_signal_noise_ratio(reference, restored), abs=1e-3)
        assert row["ssim"] > row["capture_ssim"]
    assert report["mean"]["psnr"] == pytest.approx(np.mean([row["psnr"] for row in report["pictures"]]))
    assert "[b]" in run_cli("eval", "pairs", "--panel", "toled").stdout


def test_demo_writes_an_improved_image(run_cli):
    result = json.loads(run_cli("demo", "--json").stdout)
    assert result["restored_psnr"] > result["capture_psnr"] + 5
    assert Image.open("out/demo.png").size == (2048, 2048)
