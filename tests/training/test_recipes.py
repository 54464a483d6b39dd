"""The recipes that reproduce the papers, and the ablations that the manual lists for them."""

import re
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from skimage import data
from torch.optim.optimizer import register_optimizer_step_pre_hook

import underglass
from underglass.model.registry import build_network
from underglass.synthesis.samples import Sample
from underglass.tests.helpers import save_image
from underglass.training.losses import TrainingLoss
from underglass.training.recipe import apply_settings, load_recipe
from underglass.training.train import TrainingJob

pytestmark = pytest.mark.slow

TRAINING_GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "train.md"
SMALL_NETWORK_SETTINGS = {
    "dmnet-paper": ["config.widths=[4,4,4,4,4]"],
    "dgformer-paper": ["config.widths=[8,8,8]", "config.bins=4", "config.blocks=[1,1,1,1,1]"],
    "rdunet-paper": ["config.widths=[4,4,4,4,4]"],
}


def read_ablations():
    """Return the recipe name and the `--set` options of each row of the guide's ablation table."""
    rows = re.findall(r"^\| `(\w+-paper)` \|.*\| `(--set .+)` \|$", TRAINING_GUIDE.read_text(), re.MULTILINE)
    # A change to the table's format must not leave the test without cases.
    assert Counter(name for name, _ in rows) == {"dmnet-paper": 8, "dgformer-paper": 6, "rdunet-paper": 3}
    return rows


def compute_initial_loss(recipe):
    """Return the untrained network of `recipe`, and its loss on a fixed random batch."""
    torch.manual_seed(0)
    sample = Sample(*torch.rand(3, 1, 3, 64, 64), boxes=torch.tensor([[[8.0, 8, 40, 40]] * 4]))
    network = build_network(recipe.network, recipe.config)
    compute_loss = TrainingLoss(recipe, torch.device("cpu"))
    batch = sample.to_batch(network.signature, ())
    return network, compute_loss(network, compute_loss.discriminator, batch, np.random.default_rng(0))


@pytest.fixture(scope="module")
def baseline_losses():
    """The loss of each recipe without an ablation, filled on first use."""
    return {}


@pytest.mark.parametrize("name", SMALL_NETWORK_SETTINGS)
def test_one_step_of_a_paper_recipe_reaches_every_parameter(name, calibrated_panel, tmp_path, random_vgg, monkeypatch):
    face = data.astronaut()[:128, 160:288]
    save_image(tmp_path / "pairs/HQ/face.png", face)
    save_image(tmp_path / "pairs/LQ/face.png", face // 2)
    recipe = apply_settings(load_recipe(name), ["budget={steps=1}", "data.crop_sizes=[96]", "data.batch_size=1"])
    monkeypatch.setattr("underglass.training.loop.compute_validation_psnr", lambda *_: {})
    torch.manual_seed(0)
    network = build_network(recipe.network, recipe.config)
    initial_head_weight = network.head.weight.detach().clone()
    job = TrainingJob(calibrated_panel, network, recipe, underglass.Data(pairs=tmp_path / "pairs"), tmp_path / "run")
    gradients = {}

    def record_gradients(*_):
        gradients.update({key: value.grad for key, value in network.named_parameters() if value.requires_grad})

    with register_optimizer_step_pre_hook(record_gradients):
        job.run_training(None, None)

    # Batch normalization cancels a bias directly before it.
    unused_parameters = {key for key, gradient in gradients.items() if not gradient.abs().sum() > 0}
    assert unused_parameters <= {"encoder.4.second.bias", "encoder.4.shortcut.bias"}
    assert not torch.equal(initial_head_weight, network.head.weight)


@pytest.mark.parametrize(("name", "options"), read_ablations())
def test_each_ablation_changes_the_loss_and_uses_every_parameter(name, options, random_vgg, baseline_losses):
    recipe = apply_settings(load_recipe(name), SMALL_NETWORK_SETTINGS[name])
    if name not in baseline_losses:
        baseline_losses[name] = compute_initial_loss(recipe)[1].item()
    settings = [argument for argument in shlex.split(options) if argument != "--set"]
    network, loss = compute_initial_loss(apply_settings(recipe, settings))
    loss.backward()
    assert loss.item() != baseline_losses[name]
    assert all(parameter.grad is not None for parameter in network.parameters() if parameter.requires_grad)
