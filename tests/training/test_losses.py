"""The training losses."""

import numpy as np
import pytest
import torch

from underglass.synthesis.samples import Batch
from underglass.training.losses import TrainingLoss, compute_high_pass_loss, weight_lamp_error
from underglass.training.recipe import apply_settings, load_recipe


class AdditiveNoise(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.strength = torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, clean, noise):
        return clean + self.strength * noise


def run_backward_pass(adversarial_weight):
    """Return the network and the loss function after a backward pass on a target whose noise is unknown."""
    torch.manual_seed(0)
    recipe = apply_settings(load_recipe("dmnet"), [f"auxiliary_loss.adversarial_weight={adversarial_weight}"])
    compute_loss = TrainingLoss(recipe, torch.device("cpu"))
    clean = torch.full((1, 3, 64, 64), 0.5)
    batch = Batch((clean, torch.zeros_like(clean)), clean + 0.1 * torch.randn_like(clean), unknown_noise_index=1)
    network = AdditiveNoise()
    compute_loss(network, compute_loss.discriminator, batch, np.random.default_rng(0)).backward()
    return network, compute_loss


def test_squared_error_does_not_suppress_unknown_noise():
    network, _ = run_backward_pass(adversarial_weight=0)
    assert network.strength.grad == 0


def test_adversarial_loss_trains_the_noise_and_the_discriminator():
    network, compute_loss = run_backward_pass(adversarial_weight=1)
    assert network.strength.grad != 0
    assert all(parameter.grad is not None for parameter in compute_loss.discriminator.parameters())


def test_lamp_error_pushes_clipped_pixels_above_white_and_tolerates_a_small_overshoot():
    output = torch.tensor([0.4, 0.84, 1.1, 1.5])
    target = torch.tensor([0.5, 1, 1, 1])
    assert weight_lamp_error(output, target, weight=3).tolist() == pytest.approx([-0.1, -0.4, 0, 0.6], abs=1e-6)


def test_high_pass_loss_ignores_an_offset_and_counts_a_checkerboard():
    target = torch.full((1, 3, 32, 32), 0.5)
    checkerboard = 0.1 * (-1) ** (torch.arange(32)[:, None] + torch.arange(32))
    floor = (1.5 / 255) ** 2
    assert compute_high_pass_loss(target + 0.2, target).exp() == pytest.approx(floor, rel=1e-3)
    assert compute_high_pass_loss(target + 0.2 + checkerboard, target).exp() == pytest.approx(0.01 + floor, rel=1e-3)
