"""The change of channel basis before quantization, and the widening of learned ranges after it."""

import numpy as np
import pytest
import torch
from skimage import data

from underglass import Panel
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.model.layers.fake_quantize import FakeQuantize
from underglass.model.tensors import to_tensor
from underglass.model.weights import load_weights
from underglass.quantize.equalization import equalize_streams, optimize_transform
from underglass.quantize.range_calibration import widen_learned_ranges
from underglass.synthesis.pretrained import BatchBuilder
from underglass.synthesis.samples import Batch, Sample


def test_transform_reaches_the_lower_bound_of_the_rounding_noise():
    powers = torch.tensor([9.0, 4, 1, 1])
    sensitivities = torch.tensor([1.0, 1, 16, 4])
    samples = torch.randn(20_000, 4, generator=torch.Generator().manual_seed(0)) * powers.sqrt()
    transform = optimize_transform([samples], [sensitivities.diag()])
    channel_powers = (transform @ powers.diag() @ transform.T).diagonal()
    noise = 4 * channel_powers.max() * (transform.inverse().T @ sensitivities.diag() @ transform.inverse()).trace()
    # The Cauchy-Schwarz inequality gives the bound, which is 121. Without a transform, the noise is 792.
    assert float(noise) == pytest.approx(float((powers * sensitivities).sqrt().sum() ** 2), rel=0.1)


@pytest.mark.slow
def test_equalization_changes_the_weights_but_not_the_output():
    panel = Panel.open("toled")
    network, _ = load_weights(panel.get_weights_path("preview"))
    image = to_tensor(data.astronaut()[:128, :192])
    build_batch = BatchBuilder(network.signature, panel.flat_field, torch.device("cpu"))
    batch = build_batch(Sample(image, image), resolve_sensor_roi(Size(192, 128), panel.sensor))
    expected = network(*batch.inputs)
    original_head_weight = network.head.weight.clone()
    equalize_streams(network, [batch])
    assert not torch.allclose(network.head.weight, original_head_weight, atol=1e-3)
    torch.testing.assert_close(network(*batch.inputs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("pixel_value", "expected_limit"), [(0.2, 0.5), (0.8, 0.8), (3.0, 1.0)])
def test_learned_range_is_widened_for_solid_scenes_up_to_its_calibrated_width(pixel_value, expected_limit):
    quantizer = FakeQuantize()
    quantizer.log_stretch.data.fill_(np.log(0.5))
    image = torch.full((1, 3, 8, 8), pixel_value)
    widen_learned_ranges(torch.nn.Sequential(quantizer), [Batch((image,), image)])
    assert 255 * quantizer.get_quantization_params().scale == pytest.approx(expected_limit)
