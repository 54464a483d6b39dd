"""The optimizer and the learning rate schedules, against PyTorch's implementations."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

from underglass.training.optimizer import Muon, set_learning_rate
from underglass.training.recipe import load_recipe


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (24, 6, 1, 1)])
def test_muon_matches_pytorch(shape):
    torch.manual_seed(0)
    kernel = torch.nn.Parameter(torch.zeros(shape))
    matrix = torch.nn.Parameter(kernel.detach().flatten(1).clone())
    optimizer = Muon([{"params": [kernel], "lr": 0.1, "weight_decay": 0.3}])
    reference_optimizer = torch.optim.Muon([matrix], 0.1, 0.3, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        kernel.grad = torch.randn(shape)
        matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
        reference_optimizer.step()
    np.testing.assert_allclose(kernel.detach().flatten(1), matrix.detach(), atol=4e-3)


@pytest.mark.parametrize(
    ("recipe_name", "create_scheduler"),
    [
        ("dmnet-paper", partial(CosineAnnealingLR, T_max=100, eta_min=1e-7)),
        ("rdunet-paper", partial(StepLR, step_size=20, gamma=0.5)),
    ],
)
def test_schedule_matches_pytorch(recipe_name, create_scheduler):
    config = load_recipe(recipe_name).optimizer
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "peak": 1e-4}], 1e-4)
    reference_optimizer = torch.optim.SGD([torch.zeros(1)], 1e-4)
    scheduler = create_scheduler(reference_optimizer)
    for step in range(100):
        set_learning_rate(optimizer, config, step / 100)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(reference_optimizer.param_groups[0]["lr"])
        reference_optimizer.step()
        scheduler.step()


def test_muon_takes_an_overflowed_gradient_as_zero():
    kernel = torch.nn.Parameter(torch.ones(4, 4, 1, 1))
    optimizer = Muon([{"params": [kernel], "lr": 0.1, "weight_decay": 0}])
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale((kernel * torch.inf).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(kernel, torch.ones(4, 4, 1, 1))
    assert scaler.get_scale() == 4
