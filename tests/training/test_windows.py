"""Training on windows of a large sensor."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from skimage import data
from torch.nn import functional as F

import underglass
from underglass.artifacts.flat_field import FlatField
from underglass.calibration import calibrate
from underglass.core.geometry import Size
from underglass.data.pairs import Pair
from underglass.model.registry import build_network
from underglass.training.recipe import DataConfig
from underglass.training.sampling.frame_generator import FrameGenerator
from underglass.training.sampling.frame_sampler import FrameSampler
from underglass.training.sampling.windows import get_window_size

SENSOR = Size(256, 192)
WINDOW_SHAPE = (64, 128)
CONFIG = {"batch_megapixels": 0.01, "batch_repeats": 1, "resize_probability": 0, "crop_probability": 0}


@pytest.fixture(scope="module")
def panel(tmp_path_factory):
    """A panel that only halves the light, but whose conditioning maps state a gain that rises along both axes."""
    camera = underglass.CameraSpec(np.ones((1, 1)), SENSOR, transmittance=0.5, full_well=np.inf)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(calibrate, "plot_panel_model", lambda *_: None)
        panel = underglass.calibrate(None, tmp_path_factory.mktemp("panel"), camera=camera, encoding="linear")
    gain = np.linspace(0.5, 1, SENSOR.height)[:, None] * np.linspace(0.5, 1, SENSOR.width)
    return replace(panel, flat_field=FlatField(np.stack([gain] * 3), np.zeros((3, 1, 1)), "linear"))


def create_sampler(panel, pairs=(), **config):
    config = DataConfig(window_megapixels=0.012, psf_jitter=0, lamp_probability=0, **CONFIG, **config)
    signature = build_network("preview").signature
    return FrameSampler(FrameGenerator(panel, signature, config, [data.astronaut()], torch.device("cpu")), pairs)


def test_maps_of_a_window_undo_its_part_of_the_flat_field_and_do_not_mark_a_crop(panel):
    capture = np.rint(255 * panel.flat_field.gain).astype(np.uint8).transpose(1, 2, 0)
    sampler = create_sampler(panel, [Pair("white", capture, np.full_like(capture, 255))], real_pair_probability=1)
    batches = [sampler(0, 0, step) for step in range(6)]
    assert len({float(batch.inputs[0].mean()) for batch in batches}) == len(batches)
    for batch in batches:
        window, correction = batch.inputs
        corrected = window * (1 + F.interpolate(correction[:, :3], WINDOW_SHAPE, mode="bilinear"))
        assert (corrected - 1).abs().max() < 0.02
        assert not correction[:, 3:].any()


def test_windows_share_a_simulated_frame_and_depend_only_on_the_step(panel, monkeypatch):
    sampler = create_sampler(panel)
    frame_counts = []
    synthesize = FrameGenerator.synthesize_frames
    monkeypatch.setattr(
        FrameGenerator, "synthesize_frames", lambda *arguments: frame_counts.append(1) or synthesize(*arguments)
    )
    batches = [sampler(0, 0, step) for step in range(20)]
    assert len(frame_counts) == 2
    for batch in batches:
        assert (batch.inputs[0] - batch.target / 2).abs().max() < 0.6 / 255
    assert torch.equal(create_sampler(panel)(0, 0, 18).target, batches[18].target)


def test_validation_and_extreme_batches_fit_in_a_window(panel):
    sampler = create_sampler(panel)
    assert {batch.target.shape[2:] for batch in sampler.create_simulated_batches(0)} == {WINDOW_SHAPE}
    assert max(batch.target.shape[3] for batch in sampler.generate_extreme_batches()) <= WINDOW_SHAPE[1]


@pytest.mark.parametrize(
    ("network", "megapixels", "expected"),
    [
        ("photo", 0.3, (640, 448)),
        ("photo", 13, (4000, 3000)),
        ("photo", None, (4000, 3000)),
        ("dmnet", 1, (4000, 3000)),
    ],
)
def test_window_size(network, megapixels, expected):
    assert get_window_size(Size(4000, 3000), build_network(network).signature, megapixels) == expected
