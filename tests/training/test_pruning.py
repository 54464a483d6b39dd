"""Structured pruning, the transfer of weights between configurations, and distillation."""

from copy import deepcopy

import pytest
import torch
from skimage import data

import underglass
from underglass.core.errors import RecipeError
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.model.registry import build_network
from underglass.model.tensors import to_tensor
from underglass.model.weights import transfer_weights
from underglass.synthesis.pretrained import BatchBuilder
from underglass.synthesis.samples import Sample
from underglass.training.distillation import DistillingSampler
from underglass.training.pruning import match_inputs, prune_network

CONFIG = {"widths": (8, 12), "encoder": (0, 1), "decoder": (1,), "hidden": ()}


def build_unet(**changes):
    torch.manual_seed(0)
    network = build_network("preview", {**CONFIG, **changes})
    torch.nn.init.normal_(network.head.weight, std=0.1)
    return network


def build_batch(network, origin=(256, 128)):
    panel = underglass.Panel.open("toled")
    image = to_tensor(data.astronaut()[:256, :256])
    sensor_roi = resolve_sensor_roi(Size(256, 256), panel.sensor, origin)
    return BatchBuilder(network.signature, panel.flat_field, torch.device("cpu"))(Sample(image, image), sensor_roi)


@torch.no_grad()
def compute_difference(network, other):
    return float((network(*build_batch(network).inputs) - other(*build_batch(other).inputs)).square().mean().sqrt())


def compare_with_truncation(source, **changes):
    """Return the error of pruning `source` to the config `changes`, and that of keeping its first channels."""
    pruned = build_unet(**changes)
    prune_network(deepcopy(source), pruned, [build_batch(source)])
    truncated = build_unet(**changes)
    transfer_weights(source, truncated)
    return compute_difference(source, pruned), compute_difference(source, truncated)


def test_duplicate_hidden_channels_are_merged_without_error():
    source = build_unet()
    with torch.no_grad():
        source.encoder[1][0].first.weight[:4] = 2 * source.encoder[1][0].first.weight[4:8]
    pruning_error, truncation_error = compare_with_truncation(source, hidden=(8, 8))
    assert pruning_error < 0.05 * truncation_error


def test_stream_that_spans_a_subspace_is_narrowed_without_error():
    source = build_unet(hidden=(6,))
    basis = torch.linalg.qr(torch.randn(8, 6)).Q
    with torch.no_grad():
        for layer in source.get_linear_streams()[0].producers:
            layer.set_kernel(torch.einsum("no,oihw->nihw", basis @ basis.T, layer.get_kernel()))
    pruning_error, truncation_error = compare_with_truncation(source, widths=(6, 12))
    assert pruning_error < 0.05 * truncation_error


def test_correction_of_blocks_reproduces_the_correction_of_pixels():
    source = build_unet(correction="pixel")
    converted = match_inputs(source, build_unet(correction="block"))
    assert converted.signature.fields == ("correction",)
    uncorrected = deepcopy(source)
    torch.nn.init.zeros_(uncorrected.stem.side.weight)
    assert compute_difference(source, converted) < 0.15 * compute_difference(source, uncorrected)


def test_distillation_blends_the_target_and_runs_the_teacher_once_per_batch():
    teacher = build_unet()
    batch = build_batch(teacher)
    expected = 0.25 * batch.target + 0.75 * teacher(*batch.inputs)
    calls = []
    teacher.register_forward_hook(lambda *_: calls.append(1))
    sampler = DistillingSampler(lambda *_: batch, teacher, 0.75)
    for step in range(2):
        torch.testing.assert_close(sampler(0, 0, step).target, expected)
    assert len(calls) == 1


def test_distillation_without_initial_weights_is_rejected(tmp_path):
    with pytest.raises(RecipeError, match="--init"):
        underglass.train(
            "preview", panel="toled", data=underglass.Data(), output=tmp_path, settings=["distillation_weight=1"]
        )


def test_training_prunes_initial_weights_to_the_recipe(trained_panel, recipe, pairs, validation_pairs, tmp_path):
    underglass.train(
        recipe,
        panel=trained_panel,
        data=underglass.Data(pairs=pairs, validation=validation_pairs),
        init=trained_panel.get_weights_path("preview"),
        settings=["config.widths=[32, 24]", "distillation_weight=1", "optimizer.learning_rate=2e-4"],
        steps=5,
        output=tmp_path / "pruned",
        run=tmp_path / "run",
    )
    header = underglass.Panel.open(tmp_path / "pruned").read_weights_header("preview")
    assert list(header.config["widths"]) == [32, 24]
    assert header.training.scores["unseen"] > header.training.earlier.scores["unseen"] - 0.3
