"""Unpaired reference frames as training scenes."""

import numpy as np
import pytest
import torch

from underglass import Panel, UnderglassError
from underglass.model.registry import build_network
from underglass.tests.helpers import save_image
from underglass.training.recipe import DataConfig
from underglass.training.sampling.frame_generator import FrameGenerator
from underglass.training.sampling.reference_sampler import read_references


@pytest.fixture
def reference_directory(tmp_path):
    """A directory with one dark 192x128 frame."""
    return save_image(tmp_path / "references/dark.png", np.full((128, 192, 3), 20, np.uint8)).parent


def test_references_replace_the_tiles_as_scenes(calibrated_panel, reference_directory):
    references = read_references([reference_directory], calibrated_panel)
    signature = build_network("preview").signature
    config = DataConfig(reference_probability=1, graphics_probability=0)
    white_tile = np.full((512, 512, 3), 255, np.uint8)
    generator = FrameGenerator(calibrated_panel, signature, config, [white_tile], torch.device("cpu"), references)
    assert generator.synthesize_frames(np.random.default_rng(0)).clean.max() < 0.3


def test_references_must_have_the_sensor_size(reference_directory):
    with pytest.raises(UnderglassError, match=r"192x128.*2048x1024"):
        read_references([reference_directory], Panel.open("toled"))
