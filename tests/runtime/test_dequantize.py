"""16-bit images run through a quantized file in float, and match PyTorch."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import underglass
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.export.conversion.builder import build_tflite, create_metadata
from underglass.export.conversion.source import ExportSource
from underglass.imaging.bayer import mosaic_image
from underglass.imaging.color.transfer import convert_transfer
from underglass.imaging.face_alignment import Face
from underglass.imaging.metrics import compute_psnr
from underglass.model.layers.traversal import get_fake_quantizers
from underglass.model.registry import build_field_tensors
from underglass.model.weights import load_weights
from underglass.runtime.tflite import session
from underglass.runtime.tflite.session import InferenceSession
from underglass.tests.runtime.sample_inputs import create_16_bit_image

UINT16_PER_UINT8 = 257


def clamp_to_int8_range(scale, zero_point, _layer, activation):
    return activation.clamp(scale * (-128 - zero_point), scale * (127 - zero_point))


def run_in_pytorch(panel, network_name, sensor_roi, *inputs, clamp_activations=True):
    """Return the float network's output in 0..255. Activations are clamped to their int8 ranges, but not rounded."""
    network, _ = load_weights(panel.get_weights_path(network_name))
    if clamp_activations:
        for quantizer in get_fake_quantizers(network).values():
            quantizer.activation_hook = partial(clamp_to_int8_range, *quantizer.get_quantization_params())
    tensors = []
    for values in inputs:
        is_image = values.ndim == 3
        tensor = torch.tensor(values / 65535).float().permute(2, 0, 1) if is_image else torch.tensor(values)
        tensors.append(tensor[None])
    with torch.no_grad():
        output = network(*tensors, *build_field_tensors(network.signature, panel.flat_field, sensor_roi))
    return output[0].permute(1, 2, 0).clamp(0, 1).numpy() * 255


@pytest.mark.slow
@pytest.mark.parametrize(("panel", "network"), [("toled", "photo"), ("poled", "preview"), ("toled", "rdunet")])
def test_frame_network_matches_pytorch(panel, network):
    restorer = underglass.Restorer(panel, network=network, faces=False)
    capture = create_16_bit_image(600, 300)
    restored = restorer(capture, window=(600, 300))
    network_input = mosaic_image(capture) if network == "rdunet" else capture
    expected = run_in_pytorch(restorer.panel, network, restorer.placement, network_input)
    assert compute_psnr(restored / UINT16_PER_UINT8, expected) > 60


@pytest.mark.slow
def test_face_network_matches_pytorch():
    panel = underglass.Panel.open("toled")
    size = Size(512, 512)
    capture = create_16_bit_image(*size)
    inputs = (capture, capture | 0x1000, Face.from_aligned_image(size).get_component_boxes())
    restored = InferenceSession.from_network(panel, "dgformer", 1)(None, *inputs)
    expected = run_in_pytorch(panel, "dgformer", resolve_sensor_roi(size, panel.sensor), *inputs)
    assert compute_psnr(restored / UINT16_PER_UINT8, expected) > 60


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "w8a16", "fp16"])
def test_exported_file_of_any_precision_matches_pytorch_with_and_without_tiles(monkeypatch, precision):
    panel = underglass.Panel.open("toled")
    source = ExportSource(panel, "preview", Size(192, 64))
    for layer_name in ("encoder.1.0.first", "merge.0.sum"):
        get_fake_quantizers(source.network)[layer_name].is_int16 = True
    Path("a.tflite").write_bytes(build_tflite(source, create_metadata(source, precision)))
    # The contrast is so low that no activation exceeds its range.
    capture = create_16_bit_image(192, 64) // 8 + 8000
    expected = run_in_pytorch(panel, "preview", source.sensor_roi, capture, clamp_activations=False)

    for max_untiled_pixels in (10**6, 0):
        monkeypatch.setattr(session, "MAX_UNTILED_PIXELS", max_untiled_pixels)
        restorer = underglass.Restorer(panel, model="a.tflite")
        assert compute_psnr(restorer(capture, white=65535) / UINT16_PER_UINT8, expected) > 60
        assert compute_psnr(restorer(np.rint(capture / UINT16_PER_UINT8).astype(np.uint8)), expected) > 40


def test_transfer_conversion_agrees_between_16_and_8_bits():
    values = np.arange(256, dtype=np.uint8)
    actual = convert_transfer(values.astype(np.uint16) * UINT16_PER_UINT8, "srgb", "linear") / UINT16_PER_UINT8
    np.testing.assert_allclose(actual, convert_transfer(values, "srgb", "linear"), atol=0.51)
