"""Batches of small crops, or of aligned faces for a face network.

Glare must be simulated over a full frame, which costs far more than a step on crops. So the crops are drawn from a
pool of the most recent simulated frames, and from the real pairs. A frame contributes one or more source samples: the
frame itself, or each face in it. They are cached as uint8 on the training device. Their boxes stay on the CPU, so
that choosing a crop never waits for a GPU.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, product

import numpy as np
import torch
from torch import Tensor

from ...core.errors import RecipeError
from ...core.files import StrPath
from ...core.geometry import SensorRoi, Size, resolve_sensor_roi
from ...data.landmarks import LandmarkTable
from ...data.pairs import Pair, PairSet
from ...imaging.face_alignment import FACE_CROP_SIZE, FFHQ_TEMPLATE, Face
from ...model.tensors import copy_to_device
from ...synthesis.face_compositing import FaceCompositor, crop_aligned_faces, find_face_samples
from ...synthesis.samples import Batch, Sample
from .frame_generator import FrameGenerator
from .framing_sampler import sample_even_origin, sample_scaled_frame

_MAX_POOL_PIXELS = 140_000_000
"""The size of the pool of simulated frames: about 1.5 GB."""
_INITIAL_POOL_SIZE = 6
_SPARE_CACHED_FRAMES = 8
_MAX_CACHED_PAIRS = 256
"""Enough for all pairs of UDC 2020, in 3 GB."""
_VALIDATION_FRAME_COUNT = 2
_VALIDATION_FACE_STRIDE = 25
"""Every 25th face is held out for validation."""
_FACE_CENTER_STD = FACE_CROP_SIZE / 24
"""The standard deviation in pixels of a crop's offset from the center of a face's components."""
_FACELESS_FRAME_PROBABILITY = 0.04
"""Probability that a face network's simulated frame has no faces, which teaches it not to harm other content."""


@dataclass(frozen=True)
class _SourceGroup:
    """The source samples of one frame or pair.

    Attributes:
        samples: The frame itself, or each face in it.
        cumulative_weights: The running sum of the samples' relative probabilities.
    """

    samples: list[Sample]
    cumulative_weights: np.ndarray

    def sample_source(self, random: np.random.Generator) -> Sample:
        """Return one of `samples`."""
        return self.samples[self.cumulative_weights.searchsorted(random.random() * self.cumulative_weights[-1])]


class CropSampler:
    """Samples batches of crops.

    Args:
        generator: Simulates frames, and supplies the recipe's `[data]` table.
        pairs: Real pairs of any size, which are read on demand.
        face_directories: Directories of clean, aligned faces to paste into the scenes. Without any, a face network
            trains on `pairs` alone.

    Attributes:
        face_samples: All faces in `face_directories`.

    Raises:
        RecipeError: The recipe flips or rotates the crops of a face network.
    """

    def __init__(self, generator: FrameGenerator, pairs: PairSet | None, face_directories: Sequence[StrPath]) -> None:
        self._generator = generator
        self._pairs = pairs
        self._config = generator.config
        self._sensor = generator.panel.sensor
        self._is_face_network = generator.signature.purpose == "face_refinement"
        if self._is_face_network and self._config.augment != "none":
            raise RecipeError(
                f"data.augment is {self._config.augment!r}, but a face network takes only upright faces; set it to none"
            )

        self.face_samples = find_face_samples(face_directories)
        self._validation_compositor = FaceCompositor(self.face_samples[::_VALIDATION_FACE_STRIDE])
        other_faces = [face for index, face in enumerate(self.face_samples) if index % _VALIDATION_FACE_STRIDE]
        self._training_compositor = FaceCompositor(other_faces or self.face_samples)
        self._can_simulate = bool(self.face_samples) or not self._is_face_network

        self._max_pool_size = max(_INITIAL_POOL_SIZE, _MAX_POOL_PIXELS // self._sensor.pixel_count)
        self._get_pool_sources = lru_cache(self._max_pool_size + _SPARE_CACHED_FRAMES)(self._create_pool_sources)
        self._get_pair_sources = lru_cache(_MAX_CACHED_PAIRS)(self._read_pair_sources)
        # One table for the training pairs and one for the validation pairs.
        self._get_landmark_table = lru_cache(2)(LandmarkTable)

    def __call__(self, seed: int, process_index: int, step: int) -> Batch:
        """Return the training batch of `step`, which depends only on it, `seed` and `process_index`."""
        random = np.random.default_rng((seed, process_index, step, 0))
        side = int(random.choice(self._config.crop_sizes or [FACE_CROP_SIZE]))
        sources = [self._sample_source(seed, process_index, step, random) for _ in range(self._get_batch_size(side))]
        crop_size = self._sample_crop_size(side, sources, random)
        crops = [self._sample_crop(source, crop_size, random) for source in sources]
        return self._build_batch(Sample.concat_samples(crops))

    def create_simulated_batches(self, seed: int) -> list[Batch]:
        """Return validation batches of simulated full frames, or of the held-out faces, determined by `seed`."""
        if not self._can_simulate:
            return []
        batches = []
        for index in range(_VALIDATION_FRAME_COUNT):
            sources = self._simulate_sources(np.random.default_rng((seed, index)), is_training=False)
            batches += [self._build_batch(source) for source in sources.samples]
        return batches

    def create_pair_batches(self, pairs: PairSet | None, max_count: int) -> list[Batch]:
        """Return a validation batch for each of the first `max_count` of `pairs`, or for each face in them."""
        if not pairs:
            return []
        batches = []
        for pair in islice(pairs, max_count):
            batches += [self._build_batch(source) for source in self._extract_pair_sources(pairs, pair).samples]
        return batches

    def generate_stress_batches(self) -> Iterator[Batch]:
        """Yield a batch for each stress scene, for range calibration."""
        return self._generate_frame_batches(self._generator.simulate_stress_scenes())

    def generate_extreme_batches(self) -> Iterator[Batch]:
        """Yield a batch for each corner of the RGB cube, for range calibration."""
        return self._generate_frame_batches(self._generator.simulate_color_corners())

    def _generate_frame_batches(self, frames: Iterable[Sample]) -> Iterator[Batch]:
        faces = [Face.from_aligned_image(self._sensor)]
        for frame in frames:
            for source in self._extract_sources(frame, self._generator.full_sensor_roi, faces).samples:
                yield self._build_batch(source)

    def _get_batch_size(self, side: int) -> int:
        if self._config.batch_size:
            return self._config.batch_size
        max_width, max_height = (FACE_CROP_SIZE, FACE_CROP_SIZE) if self._is_face_network else self._sensor
        pixel_count = min(side, max_width) * min(side, max_height)
        return max(1, round(self._config.batch_megapixels * 1e6 / pixel_count))

    def _sample_source(self, seed: int, process_index: int, step: int, random: np.random.Generator) -> Sample:
        """Choose a real pair or a frame of the pool, and then one of its source samples."""
        if self._pairs and (random.random() < self._config.real_pair_probability or not self._can_simulate):
            sources = self._get_pair_sources(int(random.integers(len(self._pairs))))
        else:
            pool_end = _INITIAL_POOL_SIZE + step // self._config.steps_per_frame
            pool_start = max(0, pool_end - self._max_pool_size)
            sources = self._get_pool_sources(seed, process_index, int(random.integers(pool_start, pool_end)))
        return sources.sample_source(random)

    def _sample_crop_size(self, side: int, sources: Sequence[Sample], random: np.random.Generator) -> Size:
        width = min(side, *(source.clean.shape[3] for source in sources))
        height = min(side, *(source.clean.shape[2] for source in sources))
        if not self._is_face_network and random.random() < self._config.crop_probability:
            # A size that is no multiple of the network's stride trains it on its own padding.
            max_trim = min(self._generator.signature.multiple, min(width, height) // 2) // 2
            width -= 2 * int(random.integers(max(1, max_trim)))
            height -= 2 * int(random.integers(max(1, max_trim)))
        return Size(width, height)

    def _sample_crop(self, source: Sample, crop_size: Size, random: np.random.Generator) -> Sample:
        source_size = Size.from_shape(source.clean.shape[2:])
        left, top = sample_even_origin(source_size, crop_size, random)
        if source.boxes is not None:
            center = _compute_visible_center(source.boxes, source_size) + random.normal(0, _FACE_CENTER_STD, 2)
            origin = np.clip(center - np.divide(crop_size, 2), 0, np.subtract(source_size, crop_size))
            left, top = (origin // 2 * 2).astype(int).tolist()
        crop = source.crop_region(left, top, *crop_size)
        if self._config.augment != "none":
            can_transpose = self._config.augment == "flips_and_rotations" and crop_size.width == crop_size.height
            crop = _flip_and_transpose(crop, can_transpose, random)
        return crop

    def _create_pool_sources(self, seed: int, process_index: int, frame_index: int) -> _SourceGroup:
        return self._simulate_sources(np.random.default_rng((seed, process_index, frame_index, 1)), is_training=True)

    def _simulate_sources(self, random: np.random.Generator, *, is_training: bool) -> _SourceGroup:
        """Simulate one frame and return its source samples. Only a training frame may be resized."""
        generator = self._generator
        scene = generator.sample_scene(random, photographs_only=not is_training)
        if not self.face_samples:
            faces = []
        elif not is_training:
            faces = self._validation_compositor.paste_faces(scene, generator.margin, random)
        elif random.random() < _FACELESS_FRAME_PROBABILITY:
            faces = _list_tile_faces(self._sensor)
        else:
            faces = self._training_compositor.paste_faces(scene, generator.margin, random)
        frame = generator.simulate_capture(scene, random)
        sensor_roi = generator.full_sensor_roi
        if is_training and random.random() < self._config.resize_probability:
            frame, sensor_roi = sample_scaled_frame(frame, generator.signature, random)
            faces = [Face(face.points * sensor_roi.scale) for face in faces]
        sources = self._extract_sources(frame, sensor_roi, faces, random)
        if is_training and generator.signature.refines:
            for index in np.flatnonzero(random.random(len(sources.samples)) < self._config.crop_probability):
                sources.samples[index] = self._replace_coarse_output(sources.samples[index])
        return sources

    def _replace_coarse_output(self, source: Sample) -> Sample:
        """Recompute the first-stage output from the face alone, which is worse since it lacks the sources of glare."""
        sensor_roi = resolve_sensor_roi(Size(FACE_CROP_SIZE, FACE_CROP_SIZE), self._sensor, "unknown")
        recomputed = self._generator.add_coarse_output(self._to_float_sample(source), sensor_roi)
        return replace(source, draft=recomputed.map_images(_to_uint8).draft)

    def _read_pair_sources(self, index: int) -> _SourceGroup:
        assert self._pairs
        return self._extract_pair_sources(self._pairs, self._pairs[index])

    def _extract_pair_sources(self, pairs: PairSet, pair: Pair) -> _SourceGroup:
        is_aligned_face = pair.size.width == pair.size.height
        sensor_roi = resolve_sensor_roi(pair.size, self._sensor, "unknown" if is_aligned_face else None)
        if is_aligned_face:
            faces = [self._get_landmark_table(pairs.reference_directory).get_face(pair.name, pair.size)]
        else:
            # Face-sized tiles of any other pair still show a face network what real captures look like.
            faces = _list_tile_faces(pair.size)
        return self._extract_sources(Sample.from_pair(pair, self._generator.device), sensor_roi, faces)

    def _extract_sources(
        self, frame: Sample, sensor_roi: SensorRoi, faces: Sequence[Face], random: np.random.Generator | None = None
    ) -> _SourceGroup:
        """Return each of `faces` for a face network, and otherwise `frame` itself, as uint8."""
        if self._is_face_network:
            crops = crop_aligned_faces(self._generator.add_coarse_output(frame, sensor_roi), faces, random)
            # A frame has many small faces for each large one, so a face is chosen in proportion to its area.
            return _SourceGroup(crops, np.cumsum([face.side_length**2 for face in faces]))
        source = replace(frame, capture=_to_uint8(frame.capture), clean=_to_uint8(frame.clean))
        return _SourceGroup([source], np.ones(1))

    def _to_float_sample(self, sample: Sample) -> Sample:
        """Return `sample` on the training device, with uint8 images converted to 0..1."""
        sample = sample.map_images(lambda image: image if image.is_floating_point() else image / 255)
        if sample.boxes is None:
            return sample
        return replace(sample, boxes=copy_to_device(sample.boxes.numpy(), self._generator.device))

    def _build_batch(self, sample: Sample) -> Batch:
        size = Size.from_shape(sample.clean.shape[2:])
        sensor_roi = SensorRoi(self._sensor, size, "whole" if size == self._sensor else "unknown")
        return self._generator.build_batch(self._to_float_sample(sample), sensor_roi)


def _compute_visible_center(boxes: Tensor, size: Size) -> np.ndarray:
    """Return the mean x and y of the component `boxes` whose centers lie in an image of `size`, or else of all."""
    centers = boxes.numpy().reshape(-1, 2, 2).mean(1)
    is_visible = ((centers >= 0) & (centers < size)).all(1)
    center: np.ndarray = (centers[is_visible] if is_visible.any() else centers).mean(0)
    return center


def _list_tile_faces(size: Size) -> list[Face]:
    """Return the mean face in each face-sized tile that fits in `size`, and at least one."""
    lefts = range(0, max(1, size.width - FACE_CROP_SIZE + 1), FACE_CROP_SIZE)
    tops = range(0, max(1, size.height - FACE_CROP_SIZE + 1), FACE_CROP_SIZE)
    return [Face(FFHQ_TEMPLATE + complex(left, top)) for left, top in product(lefts, tops)]


def _flip_and_transpose(sample: Sample, can_transpose: bool, random: np.random.Generator) -> Sample:
    flipped_axes = [axis for axis in (2, 3) if random.random() < 0.5]
    is_transposed = random.random() < 0.5 and can_transpose
    return sample.map_images(lambda image: (image.mT if is_transposed else image).flip(flipped_axes))


def _to_uint8(image: Tensor) -> Tensor:
    return (255 * image).round().to(torch.uint8)
