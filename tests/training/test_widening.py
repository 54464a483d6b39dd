"""Initializing a network from a smaller one."""

import numpy as np
import torch

from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.model.registry import build_field_tensors, build_network
from underglass.synthesis.procedural_panels import sample_flat_field
from underglass.training.widening import can_widen, widen_network


def test_widened_network_computes_the_same_function():
    torch.manual_seed(0)
    small = build_network("preview")
    large = build_network("photo")
    torch.nn.init.normal_(small.head.weight, std=0.1)
    assert can_widen(small, large)
    assert not can_widen(large, small)
    widen_network(small, large)
    flat_field = sample_flat_field("srgb", np.random.default_rng(0))
    maps = build_field_tensors(small.signature, flat_field, resolve_sensor_roi(Size(128, 64), Size(128, 64)))
    capture = torch.rand(1, 3, 64, 128)
    torch.testing.assert_close(large(capture, *maps), small(capture, *maps), atol=1e-4, rtol=0)
