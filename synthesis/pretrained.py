"""Builds a network's input batches from samples, and runs a panel's trained networks on them in PyTorch."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..artifacts.flat_field import FlatField
from ..artifacts.panel import Panel
from ..artifacts.signature import Signature
from ..core.geometry import SensorRoi
from ..model.tensors import copy_to_device, round_to_8_bits
from ..model.weights import load_weights
from .samples import Batch, Sample

_CACHED_ROI_COUNT = 8


class BatchBuilder:
    """Converts samples to batches, and appends the conditioning maps for their position on the sensor.

    Args:
        signature: The signature of the network that reads the batches.
        flat_field: The panel's gain and additive offset, from which the maps are computed.
        device: The device of the samples.
    """

    def __init__(self, signature: Signature, flat_field: FlatField, device: torch.device) -> None:
        self._signature = signature
        self._flat_field = flat_field
        self._device = device
        self._get_conditioning_maps = lru_cache(_CACHED_ROI_COUNT)(self._build_conditioning_maps)

    def __call__(self, sample: Sample, sensor_roi: SensorRoi) -> Batch:
        """Return the batch for `sample`, whose images cover `sensor_roi`."""
        return sample.to_batch(self._signature, self._get_conditioning_maps(sensor_roi))

    def _build_conditioning_maps(self, sensor_roi: SensorRoi) -> tuple[Tensor, ...]:
        maps = self._flat_field.build_conditioning_maps(sensor_roi, self._signature)
        arrays = [np.ascontiguousarray(array) for array in maps.values()]
        return tuple(copy_to_device(array, self._device).permute(0, 3, 1, 2) for array in arrays)


class FrozenNetwork:
    """The trained network `name` of `panel` on `device`, for inference only.

    Attributes:
        sha256: The hash of the weights.

    Raises:
        PanelError: The panel has no such network, or its file is damaged.
    """

    def __init__(self, panel: Panel, name: str, device: torch.device) -> None:
        self.sha256 = panel.read_weights_header(name).sha256
        network, _ = load_weights(panel.get_weights_path(name))
        self._network = network.requires_grad_(False)
        self._network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._batch_builder = BatchBuilder(network.signature, panel.flat_field, device)

    def __call__(self, sample: Sample, sensor_roi: SensorRoi) -> Tensor:
        """Return the (N, 3, H, W) output, in 0..1 and rounded to 8 bits, for `sample` at `sensor_roi`."""
        return round_to_8_bits(self._network(*self._batch_builder(sample, sensor_roi).inputs))

    def add_coarse_output(self, sample: Sample, sensor_roi: SensorRoi) -> Sample:
        """Return `sample`, whose images cover `sensor_roi`, with this network's output as its `draft`."""
        return replace(sample, draft=self(sample, sensor_roi))

    def degrade_images(self, clean: Tensor, sensor_roi: SensorRoi, generator: torch.Generator) -> Tensor:
        """Return a degradation network's captures of the `clean` images at `sensor_roi`, with noise from `generator`.

        Both are (N, 3, H, W), in the panel's encoding, 0..1.
        """
        noise = torch.randn(clean.shape, generator=generator, device=clean.device)
        return self(Sample(capture=clean, clean=clean, noise=noise), sensor_roi)
