"""Batches of full frames, for networks that must see the entire frame because glare spans it.

A batch holds either simulated frames or real pairs. It may then be resized, cropped or JPEG-compressed, as a phone's
camera pipeline would. With `data.window_megapixels`, windows of the frames take the frames' place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import cycle, islice, product

import numpy as np
from torch.nn import functional as F

from ...core.geometry import SensorRoi, Size, resolve_sensor_roi
from ...data.pairs import Pair, PairSet
from ...synthesis.jpeg import simulate_jpeg
from ...synthesis.samples import Batch, Sample, is_solid_color
from .augmentation import augment_pair
from .frame_generator import FrameGenerator
from .framing_sampler import sample_crops, sample_even_origin, sample_scaled_frame
from .windows import create_window_builder, crop_window, get_center_origin, get_window_size

_REPEAT_INTERVAL_STEPS = 16
"""The number of steps between two uses of one batch."""
_WINDOWS_PER_FRAME = 16
_SHARED_FRAME_STREAM = 1
"""Separates the random numbers of the frames that windows share from those of the batches."""
_VALIDATION_BATCH_COUNT = 2
_MAX_STRESS_CROP_SIZE = Size(768, 512)
_JPEG_QUALITY_RANGE = (75, 98)
_CHROMA_SUBSAMPLING_PROBABILITY = 0.8


class FrameSampler:
    """Samples batches of full frames.

    Args:
        generator: Simulates frames, and supplies the recipe's `[data]` table.
        pairs: Real pairs of the sensor's size. It may be empty.

    Attributes:
        frames_per_batch: The number of frames that fit in `batch_megapixels`, and at least one.
    """

    def __init__(self, generator: FrameGenerator, pairs: Sequence[Pair]) -> None:
        self._generator = generator
        self._pairs = pairs
        self._config = generator.config
        self._sensor = generator.panel.sensor
        self.frames_per_batch = max(1, int(self._config.batch_megapixels * 1e6) // self._sensor.pixel_count)
        self._frame_size = get_window_size(self._sensor, generator.signature, self._config.window_megapixels)
        self._full_roi = resolve_sensor_roi(self._frame_size, self._frame_size)
        self._center_origin = get_center_origin(self._sensor, self._frame_size)
        self._get_shared_frames = lru_cache(1)(self._synthesize_shared_frames)
        cache_size = _REPEAT_INTERVAL_STEPS if self._config.batch_repeats > 1 else 0
        self._get_batch = lru_cache(cache_size)(self._create_batch)

    def __call__(self, seed: int, process_index: int, step: int) -> Batch:
        """Return the training batch of `step`, which depends only on it, `seed` and `process_index`."""
        group_index = step // (_REPEAT_INTERVAL_STEPS * self._config.batch_repeats)
        batch_index = group_index * _REPEAT_INTERVAL_STEPS + step % _REPEAT_INTERVAL_STEPS
        return self._get_batch(seed, process_index, batch_index)

    def create_simulated_batches(self, seed: int) -> list[Batch]:
        """Return validation batches of simulated full-sensor frames, determined by `seed`."""
        generator = self._generator
        batches = []
        for index in range(_VALIDATION_BATCH_COUNT):
            random = np.random.default_rng((seed, index))
            sample = generator.synthesize_frames(random, self.frames_per_batch, photographs_only=True)
            batches.append(self._build_center_batch(sample))
        return batches

    def create_resized_batches(self, seed: int) -> list[Batch]:
        """Return batches of one simulated frame at reduced scales, determined by `seed`.

        A network has channels that only such frames activate, which pruning would otherwise take as unused.
        """
        generator = self._generator
        frame = generator.synthesize_frames(np.random.default_rng(seed), photographs_only=True)
        sample = crop_window(frame, self._frame_size, self._center_origin)
        build_batch = create_window_builder(generator, self._frame_size, self._center_origin)
        min_scale, _ = generator.signature.scale_range
        batches = []
        for scale in (min_scale, (1 + min_scale) / 2):
            sensor_roi = self._full_roi.with_scale(scale)
            resize = partial(F.interpolate, size=sensor_roi.frame[::-1], mode="area")
            batches.append(build_batch(sample.map_images(resize), sensor_roi))
        return batches

    def create_pair_batches(self, pairs: PairSet | None, max_count: int) -> list[Batch]:
        """Return a validation batch for each of the first `max_count` of `pairs`."""
        batches = []
        for pair in islice(pairs or (), max_count):
            sample = Sample.from_pair(pair, self._generator.device)
            if pair.size == self._sensor:
                batches.append(self._build_center_batch(sample))
            else:
                batches.append(self._generator.build_batch(sample, resolve_sensor_roi(pair.size, self._sensor)))
        return batches

    def generate_stress_batches(self) -> Iterator[Batch]:
        """Yield a batch for each stress scene, for range calibration.

        A central crop represents a large frame of a fine pattern. A solid color needs the full frame, since its glare
        fades towards the edges.
        """
        sensor = self._sensor
        crop_size = Size(
            min(sensor.width, _MAX_STRESS_CROP_SIZE.width), min(sensor.height, _MAX_STRESS_CROP_SIZE.height)
        )
        crop_roi = resolve_sensor_roi(crop_size, sensor, get_center_origin(sensor, crop_size))
        for sample in self._generator.simulate_stress_scenes():
            if is_solid_color(sample.clean):
                yield self._build_center_batch(sample)
            else:
                yield self._generator.build_batch(crop_window(sample, crop_size, crop_roi.corner), crop_roi)

    def generate_extreme_batches(self) -> Iterator[Batch]:
        """Yield a batch for each corner of the RGB cube, for range calibration.

        The batches cycle through the scales and sensor regions at which the conditioning maps have their extremes.
        """
        generator = self._generator
        min_scale, max_scale = generator.signature.scale_range
        size = self._frame_size
        smallest_roi = self._full_roi.with_scale(min_scale)
        half_roi = self._full_roi.with_scale(0.5)
        zoomed_extent = Size(round(half_roi.frame.width / max_scale), round(half_roi.frame.height / max_scale))
        sensor_rois = (
            smallest_roi,
            SensorRoi(size, half_roi.frame, "region", extent=zoomed_extent),
            SensorRoi(size, smallest_roi.frame, "region", extent=size),
            half_roi,
        )
        # The flat field has its extremes in the sensor's corners.
        left, top = self._center_origin
        origins = product((0, 2 * left), (0, 2 * top))
        for sample, sensor_roi, origin in zip(generator.simulate_color_corners(), cycle(sensor_rois), cycle(origins)):
            resize = partial(F.interpolate, size=sensor_roi.frame[::-1], mode="area")
            resized = sample.crop_region(*origin, *sensor_roi.covered_size).map_images(resize)
            yield create_window_builder(generator, size, origin)(resized, sensor_roi)

    def _build_center_batch(self, sample: Sample) -> Batch:
        """Return the batch of the full frames `sample`, or of their central window."""
        build_batch = create_window_builder(self._generator, self._frame_size, self._center_origin)
        return build_batch(crop_window(sample, self._frame_size, self._center_origin), self._full_roi)

    def _synthesize_shared_frames(self, seed: int, process_index: int, group_index: int) -> Sample:
        random = np.random.default_rng((seed, process_index, group_index, _SHARED_FRAME_STREAM))
        return self._generator.synthesize_frames(random, self.frames_per_batch)

    def _create_batch(self, seed: int, process_index: int, batch_index: int) -> Batch:
        generator = self._generator
        config = self._config
        random = np.random.default_rng((seed, process_index, batch_index))
        uses_windows = self._frame_size != self._sensor
        origin = sample_even_origin(self._sensor, self._frame_size, random) if uses_windows else (0, 0)
        if self._pairs and random.random() < config.real_pair_probability:
            sample = self._sample_real_pairs(origin, random)
        elif uses_windows:
            frames = self._get_shared_frames(seed, process_index, batch_index // _WINDOWS_PER_FRAME)
            sample = crop_window(frames, self._frame_size, origin)
        else:
            sample = generator.synthesize_frames(random, self.frames_per_batch)

        sensor_roi = self._full_roi
        framing_draw = random.random()
        if framing_draw < config.resize_probability:
            sample, sensor_roi = sample_scaled_frame(sample, generator.signature, random)
        elif framing_draw < config.resize_probability + config.crop_probability:
            sample, sensor_roi = sample_crops(sample, generator.signature, random)

        if random.random() < config.jpeg_probability:
            quality = int(random.integers(*_JPEG_QUALITY_RANGE, endpoint=True))
            subsample_chroma = random.random() < _CHROMA_SUBSAMPLING_PROBABILITY
            sample = replace(sample, capture=simulate_jpeg(sample.capture, quality, subsample_chroma=subsample_chroma))
        return create_window_builder(generator, self._frame_size, origin)(sample, sensor_roi)

    def _sample_real_pairs(self, origin: tuple[int, int], random: np.random.Generator) -> Sample:
        encoding = self._generator.panel.encoding
        device = self._generator.device
        indices = random.permutation(len(self._pairs))[: self.frames_per_batch]
        left, top = origin
        window = np.s_[top : top + self._frame_size.height, left : left + self._frame_size.width]
        pairs = [replace(pair, capture=pair.capture[window], reference=pair.reference[window]) for pair in self._pairs]
        samples = [augment_pair(pairs, index, self._config, encoding, device, random) for index in indices]
        return Sample.concat_samples(samples)
