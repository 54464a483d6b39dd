"""Attribution of the output error to layers."""

import pytest
import torch
from torch import nn

from underglass.model.layers.conv import Conv
from underglass.quantize.sensitivity import OUTPUT_LAYER, compute_error_fractions


@pytest.mark.parametrize("seed", range(3))
def test_each_fraction_matches_the_cost_of_that_error_alone(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(Conv(3, 8, 3, gain=0.2), Conv(8, 8, 3, relu=True), Conv(8, 3, 3)).requires_grad_(False)
    network[2].bias += 0.5
    image = torch.rand(1, 3, 96, 96)
    float_output = network(image)
    errors = {}
    costs = {OUTPUT_LAYER: 0.0}
    for index, channel_count in enumerate((8, 8, 3)):
        name = str(index)
        errors[name] = 1e-3 * torch.rand(()) * torch.randn(1, channel_count, 96, 96)
        output = network[index + 1 :](network[: index + 1](image) + errors[name])
        costs[name] = (output - float_output).square().sum().item()

    actual = compute_error_fractions(network, [image], float_output.clamp(0, 1), lambda name, x: x + errors[name])
    assert list(actual) == ["0", "1", "2", OUTPUT_LAYER]
    assert actual == pytest.approx({name: cost / sum(costs.values()) for name, cost in costs.items()}, abs=0.02)
