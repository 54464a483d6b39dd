"""Random high dynamic range (HDR) training scenes, whose lamps are many times brighter than white.

A scene is (1, 3, H, W) in linear light, and covers the sensor and the margin around it. It is made of an HDR image, of
a reference (a frame from the same camera without the panel), or of a photograph with generated lamps.
"""

from collections.abc import Callable, Iterable, Sequence
from math import ceil, cos, sin
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.files import StrPath
from ..core.geometry import Size
from ..imaging.color.transfer import to_linear
from ..imaging.hdr_io import find_clean_images, is_hdr_path, read_hdr_image
from ..model.physics.flare import add_outside_light
from ..model.physics.panel_model import PanelModel
from ..model.tensors import copy_to_device, to_tensor
from .lamps import TYPICAL_LAMP_INTENSITIES, LampSampler, sample_log_uniform

_MAX_HDR_PIXELS = 64_000_000
"""0.8 GB. A larger collection is subsampled evenly."""
_MAX_REFERENCE_PIXELS = 50_000_000
_MAX_HDR_INTENSITY = 2000
_HDR_MEDIAN_RANGE = (0.03, 0.25)
_MIN_MEDIAN = 1e-6
_STATISTICS_STRIDE = 4

_HDR_IMAGE_PROBABILITY = 0.25
_REFERENCE_PROBABILITY = 0.7
_EXTRA_SOURCE_PROBABILITY = 0.7
_ZOOM_RANGE = (0.75, 1.5)
_ROTATION_STD = 0.08
_MAX_SHIFT = 0.35
_LOG_EXPOSURE_STD = 0.25
_LOG_CHANNEL_GAIN_STD = 0.08
_TONE_MATCHING_PROBABILITY = 0.8
_TONE_QUANTILE_COUNT = 17
_MAX_TONE_QUANTILE = 0.98
_SATURATION_RANGE = (0.25, 1.0)
_LUMINANCE_EPSILON = 3e-3

_OUTSIDE_LOG_STD = 0.6
_OUTSIDE_CELL_LOG_STD = 0.7


def read_hdr_scenes(directories: Iterable[StrPath]) -> list[np.ndarray]:
    """Return the HDR images in `directories` as (H, W, 3) float32, at most about 64 megapixels of them.

    Raises:
        ImageError: A directory has no clean images, or an HDR image cannot be read.
    """
    paths = [path for directory in directories for path in find_clean_images(Path(directory)) if is_hdr_path(path)]
    if not paths:
        return []
    stride = ceil(len(paths) * read_hdr_image(paths[0])[..., 0].size / _MAX_HDR_PIXELS)
    return [read_hdr_image(path) for path in paths[::stride]]


def create_lamp_sampler(model: PanelModel) -> LampSampler:
    """Return a sampler with the lamp intensities that were fitted with `model`, or else with typical ones."""
    flare = model.optics.flare
    return LampSampler(flare.lamp_intensities.tolist() if flare else TYPICAL_LAMP_INTENSITIES)


class HdrSceneGenerator:
    """Composes random HDR scenes on the device of `model`.

    Args:
        model: The panel model, which supplies the size of a scene and the statistics of its sources.
        hdr_images: (H, W, 3) float32 images in linear light, at any exposure.
        references: (H, W, 3) uint8 frames of the sensor's size, in the panel's encoding.
    """

    def __init__(self, model: PanelModel, hdr_images: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> None:
        self._model = model
        self._device = model.optics.level.device
        margin = model.optics.margin
        self._size = Size(model.sensor.width + 2 * margin, model.sensor.height + 2 * margin)
        self._lamps = create_lamp_sampler(model)
        self._hdr_images = [torch.from_numpy(image).permute(2, 0, 1)[None] for image in hdr_images]
        self._references = references[:: 1 + len(references) * model.sensor.pixel_count // _MAX_REFERENCE_PIXELS]
        self._tone_curves = [_compute_tone_quantiles(self._decode_reference(frame)) for frame in self._references]

    def sample_scene(self, random: np.random.Generator, sample_photograph: Callable[[], Tensor]) -> Tensor:
        """Return a `random` scene. `sample_photograph` returns one in 0..1, in the panel's encoding."""
        has_own_lamps = True
        if self._hdr_images and random.random() < _HDR_IMAGE_PROBABILITY:
            scene = self._sample_hdr_image(random)
        elif self._references and random.random() < _REFERENCE_PROBABILITY:
            scene = self._sample_reference(random)
        else:
            scene = self._match_tones(to_linear(sample_photograph(), self._model.encoding), random)
            has_own_lamps = False
        outside_scale = scene.clamp_max(1).mean()
        if not has_own_lamps or random.random() < _EXTRA_SOURCE_PROBABILITY:
            self._lamps.add_sources(scene, random)

        flare = self._model.optics.flare
        if flare is None:
            return scene
        log_gain = random.normal(0, _OUTSIDE_LOG_STD) + random.normal(
            0, _OUTSIDE_CELL_LOG_STD, flare.outside_light.shape
        )
        light = flare.outside_light * copy_to_device(np.exp(log_gain - _OUTSIDE_CELL_LOG_STD**2 / 2), self._device)
        return add_outside_light(scene, outside_scale * light, self._model.optics.margin)

    def _decode_reference(self, frame: np.ndarray) -> Tensor:
        return to_linear(to_tensor(frame, self._device), self._model.encoding)

    def _sample_hdr_image(self, random: np.random.Generator) -> Tensor:
        image = self._hdr_images[random.integers(len(self._hdr_images))].to(self._device)
        scene = self._sample_view(image, random)
        median = scene[..., ::_STATISTICS_STRIDE, ::_STATISTICS_STRIDE].median().clamp_min(_MIN_MEDIAN)
        return (scene * (sample_log_uniform(_HDR_MEDIAN_RANGE, random) / median)).clamp_(0, _MAX_HDR_INTENSITY)

    def _sample_reference(self, random: np.random.Generator) -> Tensor:
        frame = self._decode_reference(self._references[int(random.integers(len(self._references)))])
        scene = self._sample_view(self._lamps.expand_clipped_regions(frame, random), random)
        log_gain = random.normal(0, _LOG_EXPOSURE_STD) + random.normal(0, _LOG_CHANNEL_GAIN_STD, (3, 1, 1))
        return scene * copy_to_device(np.exp(log_gain), self._device)

    def _sample_view(self, image: Tensor, random: np.random.Generator) -> Tensor:
        """Return a randomly mirrored, zoomed, rotated and shifted part of `image` in the size of a scene."""
        image_extent = np.array(image.shape[:1:-1])
        # At a zoom of 1, the sensor just fits into the image.
        scale = min(image_extent / self._model.sensor) / sample_log_uniform(_ZOOM_RANGE, random)
        angle = random.normal(0, _ROTATION_STD)
        rotation = np.array([[cos(angle), -sin(angle)], [sin(angle), cos(angle)]]) * [random.choice([-1, 1]), 1]
        matrix = scale * rotation * self._size / image_extent[:, None]
        max_shift = np.maximum(1 - np.abs(matrix).diagonal(), _MAX_SHIFT)
        affine = copy_to_device(np.c_[matrix, random.uniform(-max_shift, max_shift)], self._device)
        grid = F.affine_grid(affine[None], [1, 3, self._size.height, self._size.width], align_corners=False)
        # Bicubic interpolation keeps the image sharp, but would ring around lamps.
        clipped = image.clamp_max(1)
        view = F.grid_sample(clipped, grid, "bicubic", "reflection", align_corners=False).clamp_(0, 1)
        return view + F.grid_sample(image - clipped, grid, "bilinear", "reflection", align_corners=False)

    def _match_tones(self, scene: Tensor, random: np.random.Generator) -> Tensor:
        """Give a photograph the histogram of a reference, since a restorer infers the haze from the darkest tones."""
        if not self._tone_curves or random.random() >= _TONE_MATCHING_PROBABILITY:
            return scene
        target = self._tone_curves[random.integers(len(self._tone_curves))]
        target = target * np.exp(random.normal(0, _LOG_EXPOSURE_STD))
        luminance = scene.mean(1, keepdim=True)
        matched = np.interp(luminance.cpu().numpy(), _compute_tone_quantiles(scene), target)
        chroma = (scene + _LUMINANCE_EPSILON) / (luminance + _LUMINANCE_EPSILON) - 1
        return (1 + random.uniform(*_SATURATION_RANGE) * chroma) * copy_to_device(matched, self._device)


def _compute_tone_quantiles(scene: Tensor) -> np.ndarray:
    luminance = scene[..., ::_STATISTICS_STRIDE, ::_STATISTICS_STRIDE].mean(1).cpu().numpy()
    return np.quantile(luminance, np.linspace(0, _MAX_TONE_QUANTILE, _TONE_QUANTILE_COUNT))
