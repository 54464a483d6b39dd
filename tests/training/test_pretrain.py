"""Pretraining on generated scenes through procedural panels."""

import numpy as np
import pytest
import torch

from underglass.artifacts.headers import read_weights_header
from underglass.core.errors import OutputError, RecipeError
from underglass.core.geometry import Size
from underglass.model.registry import build_network
from underglass.synthesis import procedural_scenes
from underglass.synthesis.procedural_panels import ProceduralPanels
from underglass.training.pretrain import pretrain
from underglass.training.recipe import DataConfig
from underglass.training.sampling import procedural_sampler
from underglass.training.sampling.procedural_sampler import FrameFormat, ProceduralSampler

CPU = torch.device("cpu")
MARGIN = 24
FRAME = Size(96, 64)


@pytest.fixture(autouse=True)
def use_small_frames(monkeypatch):
    monkeypatch.setattr(procedural_sampler, "FRAME_FORMATS", (FrameFormat(FRAME, MARGIN, 1, 0.5),))
    monkeypatch.setattr(procedural_scenes, "TILE_COUNT", 2)


def test_panels_differ_and_spread_a_point_symmetrically_without_gaining_energy():
    scenes = torch.zeros(8, 3, 65 + 2 * MARGIN, 65 + 2 * MARGIN)
    scenes[..., 32 + MARGIN, 32 + MARGIN] = 1
    responses = ProceduralPanels(Size(65, 65), MARGIN, CPU).simulate_signal(scenes, np.arange(8))
    energies = responses.sum((2, 3))
    assert responses.min() > -1e-6
    assert energies.min() > 0.7
    assert energies.max() < 1.05
    torch.testing.assert_close(responses, responses.flip(2, 3), atol=1e-4, rtol=0)
    assert len(responses[:, 1, 32, 32].unique()) == 8


def test_batch_depends_only_on_seed_process_and_step():
    signature = build_network("preview").signature
    config = DataConfig(batch_megapixels=0.02, batch_repeats=2)
    sampler = ProceduralSampler(signature, config, CPU)
    other_batch = sampler(0, 0, 1)
    batch = sampler(0, 0, 2)
    resumed_batch = ProceduralSampler(signature, config, CPU)(0, 0, 2)
    assert batch.target.shape == (3, 3, FRAME.height, FRAME.width)
    assert all(map(torch.equal, (*batch.inputs, batch.target), (*resumed_batch.inputs, resumed_batch.target)))
    assert not torch.equal(batch.target, other_batch.target)
    repeated_batch = sampler(0, 0, 18)
    assert torch.equal(repeated_batch.target.flip(3), batch.target)
    assert torch.equal(repeated_batch.inputs[0].flip(3), batch.inputs[0])


@pytest.mark.slow
def test_pretrained_weights_pass_on_no_terms_and_are_not_overwritten(tmp_path):
    options = {"settings": ["data.batch_megapixels=0.01"], "steps": 2, "run": tmp_path / "run"}
    header = read_weights_header(pretrain("preview", tmp_path / "generic", **options))
    assert header.licences == ()
    assert (header.network, header.training.steps, header.training.start) == ("preview", 2, None)
    assert [dataset.kind for dataset in header.training.datasets] == ["generated tile", "procedural panel"]
    with pytest.raises(OutputError, match=r"preview\.safetensors"):
        pretrain("preview", tmp_path / "generic", **options)


def test_network_with_another_purpose_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="dmnet has the purpose degradation"):
        pretrain("dmnet", tmp_path)
