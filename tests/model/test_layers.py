"""Each layer against PyTorch's, torchvision's or the paper's definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision.ops import roi_align

from underglass.model.layers.blocks import TransposedConv
from underglass.model.layers.conv import Conv, NormConv, compute_kernel_scale
from underglass.model.layers.fake_quantize import FakeQuantize
from underglass.model.layers.ops import DepthToSpace, SpaceToDepth
from underglass.model.layers.roi_align import ReverseRoIAlign, RoIAlign
from underglass.model.networks.dgformer import ChannelAttention, DictionaryTransform, StageConfig
from underglass.model.networks.dmnet import CrossStageTransform
from underglass.model.networks.rdunet import Spade
from underglass.model.vgg import VGGFeatures
from underglass.quantize.gptq import quantize_kernels
from underglass.synthesis.samples import Batch

STAGE = StageConfig(channels=12, head_count=3, stride=1, bin_count=4, entry_count=5)


def test_space_to_depth_matches_pixel_unshuffle_with_channels_last():
    x = torch.rand(2, 3, 8, 12)
    packed = SpaceToDepth(4)(x)
    assert torch.equal(packed, F.pixel_unshuffle(x, 4).unflatten(1, (3, 16)).transpose(1, 2).flatten(1, 2))
    assert torch.equal(DepthToSpace(4)(packed), x)


@given(st.floats(-5, 0), st.floats(0.1, 5), st.floats(-0.5, 0.5))
def test_fake_quantize_matches_torch_in_values_and_gradients(low, high, log_scale_factor):
    quantizer = FakeQuantize()
    quantizer.bounds.copy_(torch.tensor([low, high]))
    quantizer.log_stretch.fill_(log_scale_factor).requires_grad_()
    scale, zero_point = quantizer.get_quantization_params()
    x = torch.randn(500, generator=torch.Generator().manual_seed(0))
    # The two implementations define the gradient differently within one step of the range's ends.
    x = x[((x / scale + zero_point + 0.5).abs() - 127.5).abs() > 1].requires_grad_()
    scale_tensor = torch.tensor([scale], requires_grad=True)
    uint8_zero_point = torch.tensor([zero_point + 128.0])

    expected = torch._fake_quantize_learnable_per_tensor_affine(x, scale_tensor, uint8_zero_point, 0, 255)
    actual = quantizer.build_rounding_hook()(quantizer, x)
    torch.testing.assert_close(actual, expected)

    x_grad, log_scale_grad = torch.autograd.grad(actual.sum(), (x, quantizer.log_stretch))
    expected_x_grad, expected_scale_grad = torch.autograd.grad(expected.sum(), (x, scale_tensor))
    # A clipped value also gets a gradient equal to its distance from the range, in units of half the range.
    clipping_grad = ((x - expected) / scale).detach().round() / 128
    torch.testing.assert_close(x_grad, expected_x_grad + clipping_grad)
    expected_log_scale_grad = expected_scale_grad * scale - clipping_grad @ x.detach()
    assert float(log_scale_grad) == pytest.approx(float(expected_log_scale_grad), rel=1e-2, abs=scale)


def build_conv_with_basis():
    torch.manual_seed(0)
    return Conv(6, 4, 3, basis=torch.randn(6, 6) + 3 * torch.eye(6))


def test_conv_applies_its_weights_to_the_input_in_its_basis():
    layer = build_conv_with_basis()
    x = torch.rand(1, 6, 9, 9)
    expected = F.conv2d(torch.einsum("kc,nchw->nkhw", layer.basis, x), layer.weight, padding=1)
    torch.testing.assert_close(layer(x), expected)


def test_quantized_conv_with_a_basis_folds_to_int8_weights():
    layer = build_conv_with_basis()
    x = torch.rand(1, 6, 9, 9)
    quantize_kernels(layer, [Batch((x,), x)])
    expected = layer(x)
    layer.fold_parameters()
    torch.testing.assert_close(layer(x), expected)
    integer_weights = (layer.weight / compute_kernel_scale(layer.weight)).detach()
    torch.testing.assert_close(integer_weights, integer_weights.round(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("groups", [1, 6])
def test_norm_conv_matches_batch_norm_and_convolution_before_and_after_folding(groups):
    torch.manual_seed(0)
    layer = NormConv(6, 6, groups=groups)
    batch_norm = nn.BatchNorm2d(6, eps=1e-3, momentum=0.05, affine=False)
    nn.init.normal_(layer.bias)
    x = (3 * torch.randn(4, 6, 20, 20) + 2).requires_grad_()

    actual = layer(x)
    expected = F.conv2d(batch_norm(x), layer.weight, layer.bias, groups=groups)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual.sin().sum(), x), torch.autograd.grad(expected.sin().sum(), x))

    expected = F.conv2d(batch_norm.eval()(x), layer.weight, layer.bias, groups=groups)
    layer.eval().fold_parameters()
    torch.testing.assert_close(F.conv2d(x, layer.weight, layer.bias, groups=groups), expected, atol=5e-3, rtol=1e-3)


def test_transposed_conv_matches_torch():
    layer = TransposedConv(5, 3)
    x = torch.randn(2, 5, 4, 6)
    nn.init.normal_(layer[0].weight)
    kernel = layer[0].weight.view(2, 2, 3, 5).permute(3, 2, 0, 1)
    torch.testing.assert_close(layer(x), F.conv_transpose2d(x, kernel, stride=2))


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(4, 30), st.integers(4, 30))
def test_roi_align_matches_torchvision_on_a_zero_padded_map(seed, bin_count, height, width):
    torch.manual_seed(seed)
    x = torch.randn(2, 5, height, width)
    top_left = torch.rand(2, 4, 2) * torch.tensor([width + 6, height + 6]) - 6
    boxes = torch.cat([top_left, top_left + 0.5 + 20 * torch.rand(2, 4, 2)], 2)
    expected = roi_align(F.pad(x, (32,) * 4), list(boxes + 32), bin_count, sampling_ratio=1, aligned=True)
    actual = RoIAlign(bin_count)(x, boxes).unflatten(2, (4, bin_count)).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_reverse_roi_align_resizes_the_bins_to_each_box():
    bins = torch.randn(1, 3, 8, 4)
    boxes = torch.tensor([[[2.0, 3, 6, 7], [12, 4, 28, 12]]])
    output = ReverseRoIAlign(4)(bins, boxes, 20, 32)
    torch.testing.assert_close(output[..., 3:7, 2:6], bins[:, :, :4])
    resized = F.interpolate(bins[:, :, 4:], (8, 16), mode="bilinear")
    torch.testing.assert_close(output[..., 5:11, 14:26], resized[..., 1:-1, 2:-2])
    assert not output[..., 13:, :].any()
    assert not output[..., 6:10].any()


def test_channel_attention_matches_equation_11_for_each_head():
    torch.manual_seed(0)
    layer = ChannelAttention(STAGE).eval()
    x, guide = torch.randn(2, 2, 12, 6, 7)
    token_count = 6 * 7
    shape_by_head = (2, 3, 4, token_count)
    query = layer.query(x).reshape(shape_by_head)
    key = layer.key(guide).reshape(shape_by_head)
    value = layer.value(guide).reshape(shape_by_head)
    attended = F.scaled_dot_product_attention(query, key, value, scale=layer.log_sharpness.exp().item() / token_count)
    torch.testing.assert_close(layer(x, guide), x + layer.out(attended.reshape(x.shape)))


@torch.no_grad()
def test_each_dictionary_affects_only_its_own_box():
    torch.manual_seed(0)
    layer = DictionaryTransform(STAGE).eval()
    x = torch.randn(1, 12, 8, 32)
    boxes = torch.tensor([[[2.0 + 8 * index, 2, 6 + 8 * index, 6] for index in range(4)]])
    original_output = layer(x, boxes)
    layer.values[2] += 1
    expected_mask = torch.zeros(8, 32, dtype=torch.bool)
    expected_mask[2:6, 18:22] = True
    assert torch.equal((layer(x, boxes) != original_output).any(1)[0], expected_mask)


def test_spade_matches_equation_2():
    torch.manual_seed(0)
    layer = Spade(4, 8, 6, pool_count=2)
    x = 2 * torch.randn(3, 6, 5, 5) + 1
    condition = torch.rand(3, 4, 20, 20)
    embedding = layer.embed(F.interpolate(condition, (5, 5), mode="area"))
    normalized = F.batch_norm(x, None, None, training=True, eps=1e-3)
    torch.testing.assert_close(layer(x, condition), layer.gamma(embedding) * normalized + layer.beta(embedding))


def test_cross_stage_transform_scales_by_the_encoder_and_shifts_by_the_decoder():
    layer = CrossStageTransform(4)
    x, encoded, decoded = torch.randn(3, 1, 4, 5, 5)
    zeros = torch.zeros_like(x)
    torch.testing.assert_close(layer(zeros, encoded, decoded), layer.shift(decoded))
    torch.testing.assert_close(layer(x, encoded, zeros), x * layer.scale(encoded))


@pytest.mark.slow
def test_vgg_features_are_conv5_4(random_vgg):
    x = torch.rand(1, 3, 32, 48)
    mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    std = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    expected = random_vgg("vgg19")[:35]((x - mean) / std)
    torch.testing.assert_close(VGGFeatures("vgg19")(x), expected, atol=1e-4, rtol=1e-4)
