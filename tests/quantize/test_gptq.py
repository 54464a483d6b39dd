"""Rounding of kernels with error compensation."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

from underglass.model.layers.conv import Conv, NormConv, compute_kernel_scale
from underglass.model.tensors import to_tensor
from underglass.quantize.gptq import quantize_gptq, quantize_kernels
from underglass.synthesis.samples import Batch


def create_features(image):
    return torch.pixel_unshuffle(to_tensor(image[:300, :400]), 2)


@given(st.integers(0, 2**31), st.integers(2, 12))
def test_each_weight_is_rounded_to_the_least_squares_solution(seed, input_count):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(input_count, 50, generator=generator) + 2 * torch.randn(50, generator=generator)
    moment = (inputs @ inputs.T).double()
    weights = 200 * torch.rand(input_count, generator=generator) - 100
    largest_index = seed % input_count
    weights[largest_index] = -127
    quantized = quantize_gptq(weights[None, None], moment[None])[0, 0].double()

    assert quantized[largest_index] == -127
    moment += 1e-3 * moment.diag().mean() * torch.eye(input_count)
    for index in set(range(input_count)) - {largest_index}:
        error_correlation = moment[index:, :index] @ (weights - quantized)[:index]
        optimum = weights[index] + torch.linalg.solve(moment[index:, index:], error_correlation)[0]
        assert abs(quantized[index] - optimum) < 0.501


@pytest.mark.parametrize(
    "create_layer",
    [
        pytest.param(lambda: Conv(12, 8, 3), id="3x3"),
        pytest.param(lambda: Conv(12, 8, 2, 2), id="strided"),
        pytest.param(lambda: Conv(12, 12, 3, dilation=2, groups=12), id="dilated-depthwise"),
        pytest.param(lambda: NormConv(12, 8), id="normalized"),
    ],
)
@torch.no_grad()
def test_kernels_become_integers_and_beat_nearest_rounding_on_another_image(create_layer):
    torch.manual_seed(0)
    calibration_features = create_features(data.coffee())
    test_features = create_features(data.chelsea())
    layer = create_layer().eval()
    expected = layer(test_features)
    scale = compute_kernel_scale(layer.get_kernel())
    nearest_layer = deepcopy(layer)
    nearest_layer.set_kernel((layer.get_kernel() / scale).round() * scale)

    quantize_kernels(layer, [Batch((calibration_features,), calibration_features)])

    def compute_error_variance(rounded_layer):
        return (rounded_layer(test_features) - expected).var((0, 2, 3)).mean()

    quantized = layer.get_kernel() / scale
    torch.testing.assert_close(compute_kernel_scale(layer.get_kernel()), scale)
    torch.testing.assert_close(quantized, quantized.round(), atol=1e-3, rtol=0)
    assert compute_error_variance(layer) < compute_error_variance(nearest_layer) / 2


def test_layer_with_only_zero_inputs_is_rounded_to_nearest():
    weights = torch.tensor([[[127, 3.4, -8.6], [0, 0, 0]]])
    assert torch.equal(quantize_gptq(weights, torch.zeros(1, 3, 3)), weights.round())
