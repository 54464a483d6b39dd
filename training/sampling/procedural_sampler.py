"""Batches of generated scenes through procedural panels, for weights that are specific to no panel and no dataset."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...artifacts.signature import Signature
from ...core.geometry import Size, resolve_sensor_roi
from ...imaging.color.transfer import Encoding, from_linear
from ...model.physics.auto_exposure import apply_auto_exposure
from ...model.tensors import copy_to_device, round_to_8_bits
from ...synthesis.pretrained import BatchBuilder
from ...synthesis.procedural_panels import PANEL_COUNT, ProceduralPanels, sample_flat_field
from ...synthesis.procedural_scenes import ProceduralScenes
from ...synthesis.samples import Batch, Sample
from ..recipe import DataConfig

_REPEAT_INTERVAL_STEPS = 16
"""The number of steps between two uses of one batch."""
_FLIPPED_AXES = ((), (3,), (2,), (2, 3))
_FLAT_FIELD_COUNT = 8
_AUTO_EXPOSURE_STRENGTH = 0.5
"""Midway between a locked and a fully automatic exposure."""
_LAMP_PROBABILITIES: dict[Encoding, float] = {"srgb": 0.85, "linear": 0.4}


@dataclass(frozen=True)
class FrameFormat:
    """Frames of `size`, in scenes that exceed them by `margin` pixels on each side.

    A batch has this format with `probability`, and is then sRGB with `srgb_probability` and otherwise linear.
    """

    size: Size
    margin: int
    probability: float
    srgb_probability: float


FRAME_FORMATS = (
    FrameFormat(Size(320, 448), margin=48, probability=0.6, srgb_probability=0.8),
    FrameFormat(Size(640, 512), margin=64, probability=0.22, srgb_probability=0.5),
    FrameFormat(Size(1024, 1024), margin=96, probability=0.18, srgb_probability=0.3),
)


class ProceduralSampler:
    """Samples batches in which each frame has its own scene and panel. They share the size, encoding and flat field.

    Args:
        signature: The signature of the network that is trained.
        config: Supplies `batch_megapixels` and `batch_repeats`. A format that exceeds the batch size is left out,
            unless it is the smallest. A repeated batch is flipped, which gives it other scenes and panels.
        device: The device that simulates the frames.

    Attributes:
        formats: The formats that are in use.
    """

    def __init__(self, signature: Signature, config: DataConfig, device: torch.device) -> None:
        self._signature = signature
        self._batch_pixels = 1e6 * config.batch_megapixels
        self._repeat_count = config.batch_repeats
        self.formats = [item for item in FRAME_FORMATS if item.size.pixel_count <= self._batch_pixels]
        self.formats = self.formats or [FRAME_FORMATS[0]]
        self._get_batch = lru_cache(_REPEAT_INTERVAL_STEPS if self._repeat_count > 1 else 0)(self._sample_batch)
        self._device = device
        self._get_generators = cache(self._create_generators)
        self._get_flat_field = cache(self._create_flat_field)

    def __call__(self, seed: int, process_index: int, step: int) -> Batch:
        """Return the training batch of `step`, which depends only on it, `seed` and `process_index`."""
        group_index, repeat_index = divmod(step // _REPEAT_INTERVAL_STEPS, self._repeat_count)
        batch_index = group_index * _REPEAT_INTERVAL_STEPS + step % _REPEAT_INTERVAL_STEPS
        batch = self._get_batch(seed, process_index, batch_index)
        if axes := _FLIPPED_AXES[repeat_index % len(_FLIPPED_AXES)]:
            inputs = tuple(tensor.flip(axes) for tensor in batch.inputs)
            return replace(batch, inputs=inputs, target=batch.target.flip(axes))
        return batch

    def create_simulated_batches(self, seed: int) -> list[Batch]:
        """Return one validation batch in each format, determined by `seed`."""
        random = np.random.default_rng(seed)
        return [self._create_batch(frame_format, random) for frame_format in self.formats]

    def _sample_batch(self, seed: int, process_index: int, batch_index: int) -> Batch:
        random = np.random.default_rng((seed, process_index, batch_index))
        weights = np.array([frame_format.probability for frame_format in self.formats])
        return self._create_batch(self.formats[random.choice(len(weights), p=weights / weights.sum())], random)

    def _create_batch(self, frame_format: FrameFormat, random: np.random.Generator) -> Batch:
        size = frame_format.size
        count = max(1, int(self._batch_pixels // size.pixel_count))
        encoding: Encoding = "srgb" if random.random() < frame_format.srgb_probability else "linear"
        scene_generator, panels = self._get_generators(frame_format)
        build_batch, flat_field_grids = self._get_flat_field(int(random.integers(_FLAT_FIELD_COUNT)), encoding)
        gain, ghost = F.interpolate(flat_field_grids, size[::-1], mode="bilinear")

        scenes = scene_generator.sample_scenes(count, _LAMP_PROBABILITIES[encoding], random)
        panel_indices = random.integers(PANEL_COUNT, size=count)
        reference = F.pad(scenes, (-frame_format.margin,) * 4).clamp_(0, 1)
        blurred = panels.simulate_signal(scenes, panel_indices)
        signal = torch.addcmul(ghost, apply_auto_exposure(blurred, reference, _AUTO_EXPOSURE_STRENGTH, 0), gain)
        capture = round_to_8_bits(from_linear(panels.add_noise(signal, panel_indices, random), encoding))
        return build_batch(Sample(capture, from_linear(reference, encoding)), resolve_sensor_roi(size, size))

    def _create_generators(self, frame_format: FrameFormat) -> tuple[ProceduralScenes, ProceduralPanels]:
        scene_size = Size(*(side + 2 * frame_format.margin for side in frame_format.size))
        panels = ProceduralPanels(frame_format.size, frame_format.margin, self._device)
        return ProceduralScenes(scene_size, self._device), panels

    def _create_flat_field(self, index: int, encoding: Encoding) -> tuple[BatchBuilder, Tensor]:
        """Return the batch builder of the flat field at `index`, and its gain and ghost as (2, 3, rows, columns)."""
        flat_field = sample_flat_field(encoding, np.random.default_rng(index))
        grids = copy_to_device(np.stack([flat_field.gain, flat_field.ghost]), self._device)
        return BatchBuilder(self._signature, flat_field, self._device), grids
