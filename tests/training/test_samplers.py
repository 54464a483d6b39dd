"""The content of training batches."""

import numpy as np
import pytest
import torch

import underglass
from underglass.data.pairs import read_sensor_pairs
from underglass.model.registry import build_network
from underglass.model.tensors import to_tensor
from underglass.synthesis.scenes import split_into_tiles
from underglass.training.recipe import DataConfig, apply_settings, load_recipe
from underglass.training.sampling.frame_generator import FrameGenerator
from underglass.training.sampling.frame_sampler import FrameSampler
from underglass.training.train import TrainingJob

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real_pairs(pairs):
    return read_sensor_pairs(pairs)


@pytest.fixture(scope="module")
def frame_sampler(calibrated_panel, real_pairs):
    config = DataConfig(
        batch_megapixels=0.01, batch_repeats=1, real_pair_probability=0.3, resize_probability=0.3, crop_probability=0.3
    )
    signature = build_network("preview").signature
    tiles = split_into_tiles(real_pairs[0].reference)
    return FrameSampler(FrameGenerator(calibrated_panel, signature, config, tiles, torch.device("cpu")), real_pairs)


@pytest.fixture(scope="module")
def captures(frame_sampler):
    return [frame_sampler(0, 0, step).inputs[0] for step in range(60)]


def test_batches_include_full_resized_and_cropped_frames(captures):
    shapes = {tuple(capture.shape[2:]) for capture in captures}
    assert {(128, 192), (64, 96)} <= shapes
    assert any(abs(width / height - 1.5) > 0.03 for height, width in shapes)


def test_batches_include_real_pairs(captures, real_pairs):
    assert any(torch.equal(capture, to_tensor(real_pairs[1].capture)) for capture in captures)


def test_captures_are_rounded_to_8_bits(captures):
    assert all(torch.allclose(capture * 255, (capture * 255).round(), atol=1e-3) for capture in captures)


def test_each_process_gets_different_batches(frame_sampler):
    assert frame_sampler(0, 1, 0).target.sum() != frame_sampler(0, 0, 0).target.sum()


def test_raw_crops_are_flipped_like_their_targets(calibrated_panel, pairs, tmp_path):
    settings = ["network=rdunet", "data.crop_sizes=[128]", "data.batch_size=16"]
    recipe = apply_settings(load_recipe("rdunet-paper"), settings)
    job = TrainingJob(calibrated_panel, build_network("rdunet"), recipe, underglass.Data(pairs=pairs), tmp_path)
    batch = job.sampler(0, 0, 0)
    (raw,) = batch.inputs
    assert raw.shape == (16, 4, 64, 64)
    assert batch.target.shape == (16, 3, 128, 128)
    for red_plane, target in zip(raw[:, 0], batch.target, strict=True):
        assert np.corrcoef(red_plane.flatten(), target[0, ::2, ::2].flatten())[0, 1] > 0.7
