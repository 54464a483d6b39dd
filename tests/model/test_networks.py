"""Every registered network: sizes, gradients, weight files, folding and invalid configurations."""

import pytest
import torch
from skimage import data
from torch.utils.flop_counter import FlopCounterMode

from underglass import Panel
from underglass.core.errors import RecipeError
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.imaging.face_alignment import FFHQ_TEMPLATE, Face
from underglass.model.base import fold_network
from underglass.model.layers.conv import Conv
from underglass.model.registry import NETWORKS, build_field_tensors, build_network
from underglass.model.tensors import to_tensor
from underglass.model.weights import load_weights, save_weights
from underglass.synthesis.samples import Sample

SHIPPED_NETWORKS = [name for name in NETWORKS if not name.endswith("-paper")]
ALL_NETWORKS = [name if name in SHIPPED_NETWORKS else pytest.param(name, marks=pytest.mark.slow) for name in NETWORKS]


def build_inputs(network, images, landmarks):
    """Return the arguments of `network` for the four (1, 3, H, W) `images` of a `Sample`, and a face's `landmarks`."""
    panel = Panel.open("toled")
    sensor_roi = resolve_sensor_roi(Size.from_shape(images[0].shape[2:]), panel.sensor)
    conditioning_maps = build_field_tensors(network.signature, panel.flat_field, sensor_roi)
    boxes = torch.from_numpy(Face(landmarks).get_component_boxes())[None]
    return Sample(*images, boxes).to_batch(network.signature, conditioning_maps).inputs


def build_random_inputs(network, width, height):
    return build_inputs(network, torch.rand(4, 1, 3, height, width), FFHQ_TEMPLATE * 0.5 - 64 - 110j)


@pytest.mark.parametrize(("name", "max_macs_per_pixel"), [("photo", 17_300), ("preview", 4_500)])
def test_multiply_accumulates_per_pixel_are_within_the_budget(name, max_macs_per_pixel):
    network = build_network(name)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(*build_random_inputs(network, 512, 512))
    assert 0.9 * max_macs_per_pixel < counter.get_total_flops() / 2 / 512**2 <= max_macs_per_pixel


@pytest.mark.parametrize("name", ALL_NETWORKS)
@torch.no_grad()
def test_output_has_the_size_of_any_input(name):
    network = build_network(name).eval()
    size_multiple = 2 if network.signature.purpose == "raw_restoration" else 1
    for width, height in (1, 1), (7, 130):
        output = network(*build_random_inputs(network, width, height))
        assert output.shape == (1, 3, height + height % size_multiple, width + width % size_multiple)


@pytest.mark.parametrize("name", ALL_NETWORKS)
def test_every_trainable_parameter_gets_a_gradient(name):
    torch.manual_seed(0)
    network = build_network(name).eval()
    output = network(*build_random_inputs(network, 128, 96))
    assert output.shape == (1, 3, 96, 128)
    output.square().sum().backward()
    parameters = {key: parameter for key, parameter in network.named_parameters() if parameter.requires_grad}
    assert [key for key, parameter in parameters.items() if not parameter.grad.abs().sum() > 0] == []


@pytest.mark.parametrize("name", ALL_NETWORKS)
@torch.no_grad()
def test_weights_round_trip_with_exact_quantization_params(name, tmp_path):
    torch.manual_seed(0)
    network = build_network(name).eval()
    network.head.range.bounds.copy_(torch.tensor([-0.1234567, 0.7654321]))
    save_weights(tmp_path / "weights.safetensors", name, network, {})
    loaded, _ = load_weights(tmp_path / "weights.safetensors")
    assert loaded.head.range.get_quantization_params() == network.head.range.get_quantization_params()
    inputs = build_random_inputs(network, 64, 64)
    torch.testing.assert_close(loaded(*inputs), network(*inputs), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", SHIPPED_NETWORKS)
@torch.no_grad()
def test_setting_kernels_and_folding_preserve_the_output(name):
    network, _ = load_weights(Panel.open("toled").get_weights_path(name))
    inputs = build_inputs(network, [to_tensor(data.astronaut())] * 4, FFHQ_TEMPLATE)
    expected = network(*inputs)
    for layer in network.modules():
        if isinstance(layer, Conv):
            layer.set_kernel(layer.get_kernel())
    torch.testing.assert_close(fold_network(network)(*inputs), expected, atol=2e-3, rtol=0)


def test_rdunet_has_the_papers_parameter_count():
    parameters = build_network("rdunet-paper").parameters()
    parameter_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    assert parameter_count == pytest.approx(30.31e6, rel=0.03)


def test_dgformer_has_the_papers_block_and_head_counts():
    network = build_network("dgformer-paper")
    assert [len(stage) - 1 for stage in network.stages] == [6, 6, 8, 6, 6]
    assert [stage[0].attention.head_count for stage in network.stages] == [2, 4, 8, 4, 2]
    assert all(stage[0].dictionary and not stage[1].dictionary for stage in network.stages)
    assert len(network.coarse) == len(network.final) == 4


@pytest.mark.parametrize(
    ("name", "config_overrides", "expected_substring"),
    [
        ("prevue", {}, "'prevue'"),
        ("preview", {"depth": 3}, "'depth'"),
        ("preview", {"decoder": [1]}, "5, 5 and 1"),
        ("preview", {"widths": [0, 8, 8, 8, 8]}, "widths is [0, 8, 8, 8, 8]"),
        ("dgformer", {"entries": 0}, "entries is 0"),
        ("dgformer", {"bins": 3}, "bins is 3"),
        ("dgformer", {"detail": [0, 1, 1]}, "detail is [0, 1, 1]"),
        ("dgformer", {"widths": [32, 66, 96]}, "widths[1] is 66"),
        ("dmnet", {"block": 2}, "block is 2"),
        ("rdunet", {"dilations": [0, 1]}, "dilations is [0, 1]"),
    ],
)
def test_invalid_config_error_names_the_value(name, config_overrides, expected_substring):
    with pytest.raises(RecipeError) as error_info:
        build_network(name, config_overrides)
    assert expected_substring in str(error_info.value)


@pytest.mark.parametrize("name", SHIPPED_NETWORKS)
def test_matmul_kernel_gradient_leaves_the_training_output_unchanged(name, monkeypatch):
    network = build_network(name).train()
    inputs = build_random_inputs(network, 64, 64)
    outputs = []
    for is_enabled in (False, True):
        monkeypatch.setattr("underglass.model.layers.conv_gradient._HAS_SLOW_KERNEL_GRADIENT", is_enabled)
        outputs.append(network(*inputs))
    torch.testing.assert_close(*outputs)
