"""Calibration of the panel model on pairs from a known panel."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from skimage import data

from underglass.calibration.initialization import initialize_optics
from underglass.calibration.losses import LearnedPadding, build_block_loss
from underglass.calibration.optics_fit import find_encoding, optimize_parameters
from underglass.core.budget import Budget
from underglass.data.pairs import Pair, PairSet
from underglass.imaging.color.transfer import convert_transfer
from underglass.model.physics.panel_model import PanelModel
from underglass.model.tensors import to_tensor
from underglass.tests.helpers import save_image, simulate_known_panel


def test_calibrated_model_predicts_validation_captures(calibrated_panel):
    (score,) = calibrated_panel.header["fit"]["unseen"]
    assert score["reference"] < 20
    assert score["model"] > 39  # The noise limits it to 43 dB.


def test_calibration_recovers_the_noise_variance(calibrated_panel):
    dark_variance, variance_slope = PanelModel.from_panel(calibrated_panel).noise.variance.mean(1)
    signal = 0.3
    assert dark_variance + signal * variance_slope == pytest.approx(1e-5 + signal * 1e-4, rel=0.25)


def test_calibration_recovers_the_shading(calibrated_panel):
    column_gains = calibrated_panel.flat_field.gain.mean((0, 1))
    assert column_gains[-50] > 1.04 * column_gains[50]


def test_calibration_writes_a_plot(calibrated_panel):
    assert Image.open(calibrated_panel.directory / "calibration.png").size == (1600, 800)


@pytest.mark.slow
def test_calibration_detects_and_fits_srgb_pairs_of_odd_size(tmp_path, run_cli):
    for seed, load_photo in enumerate((data.astronaut, data.coffee, data.immunohistochemistry)):
        scene = np.asarray(Image.fromarray(load_photo()).resize((99, 65)))
        for directory_name, pixels in (("LQ", simulate_known_panel(scene, seed)), ("HQ", scene)):
            save_image(tmp_path / "pairs" / directory_name / f"{seed}.png", convert_transfer(pixels, "linear", "srgb"))
    report = json.loads(run_cli("calibrate", "pairs", "-o", "panel", "--steps", 100, "--json").stdout)
    assert report["sensor"] == "99x65"
    assert report["encoding"] == "srgb"
    assert len(report["fitted"]) == 3
    assert all(score["model"] > 36 > score["reference"] for score in report["fitted"])


@pytest.mark.slow
def test_untagged_linear_pairs_are_detected(pairs):
    assert find_encoding(list(PairSet(pairs))) == "linear"


def test_calibration_requires_overwrite_to_replace_a_panel_model(toled_copy, pairs, run_cli):
    run_cli("calibrate", pairs, "-o", toled_copy).assert_error("panel.safetensors", "exists", "--overwrite")


def test_calibration_rejects_a_directory_with_trained_weights(toled_copy, pairs, run_cli):
    run_cli("calibrate", pairs, "-o", toled_copy, "--overwrite").assert_error("holds weights", "photo.safetensors")


def simulate_pair_with_lamp(load_photo, lamp_gain):
    """Return a 256x128 pair whose scene is `lamp_gain` times as bright just below columns 100 to 160 of the frame."""
    reference = 0.5 * np.asarray(Image.fromarray(load_photo()).resize((256, 128)), float)
    scene = np.pad(reference, ((10, 10), (0, 0), (0, 0)), "edge")
    scene[-10:, 100:160] *= lamp_gain
    capture = (0.3 * scene + 0.6 * ndimage.gaussian_filter(scene, (10, 10, 0), mode="constant"))[10:-10]
    return Pair(load_photo.__name__, np.rint(capture).astype(np.uint8), np.rint(reference).astype(np.uint8))


@pytest.mark.slow
def test_learned_padding_keeps_a_lamp_outside_one_frame_out_of_the_ghost():
    pairs = [simulate_pair_with_lamp(data.astronaut, lamp_gain=3), simulate_pair_with_lamp(data.coffee, lamp_gain=1)]
    captures = torch.cat([to_tensor(pair.capture) for pair in pairs])
    references = torch.cat([to_tensor(pair.reference) for pair in pairs])

    def fit_ghost_near_lamp(learn_padding):
        model = PanelModel(pairs[0].size, "linear")
        padding = LearnedPadding(pairs).requires_grad_(learn_padding)
        initialize_optics(model, captures, references)
        compute_loss = build_block_loss(model, pairs, padding, block_size=4, correct_bias=False)
        optimize_parameters(model, padding, len(pairs), compute_loss, Budget(steps=150))
        ghost = model.fixed.compute_ghost().detach()
        return ghost[:, -4:, 55:75].mean() - ghost.mean()

    assert fit_ghost_near_lamp(learn_padding=True) < 0.5 * fit_ghost_near_lamp(learn_padding=False)
