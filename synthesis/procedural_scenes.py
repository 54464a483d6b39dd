"""Batches of high dynamic range scenes that are made of no photograph: textured surfaces, graphics and lamps.

A scene is a stack of layers. Each is a generated tile in perspective, with its own contrast, colour and shading, and
all but the first are cut to a convex polygon. So a scene has a photograph's large plain areas and long straight edges.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.geometry import Size
from ..imaging.color.transfer import to_linear
from ..model.tensors import copy_to_device
from .dead_leaves import generate_tile
from .graphics import sample_graphic_scene
from .lamps import LampSampler
from .scenes import TILE_SIDE

TILE_COUNT = 192

_PALETTE_COLOR_COUNT = 8
_RECTILINEAR_TILE_PROBABILITY = 0.5
_GRAPHIC_SCENE_PROBABILITY = 0.05

_LAYER_COUNT = 3
_POLYGON_EDGE_COUNT = 3
_EDGE_OFFSET_RANGE = (0.0, 0.33)
"""The distance of a polygon's edge from its centre, relative to the scene's longer side."""
_EDGE_WIDTH_RANGE = (0.2, 0.7)
_ALIGNED_PROBABILITY = 0.6
_ALIGNED_ANGLE_STD = 0.04
_ZOOM_RANGE = (0.7, 2.6)
_LOG_STRETCH_STD = 0.25
_MAX_PERSPECTIVE = 0.35
_PLAIN_LAYER_PROBABILITY = 0.3
_PLAIN_CONTRAST_RANGE = (0.02, 0.3)
_CONTRAST_RANGE = (0.6, 1.35)
_SATURATION_RANGE = (0.15, 1.5)
_LOG_LAYER_GAIN_STD = 0.25
_LOG_TINT_STD = 0.05
_GAMMA_RANGE = (1.6, 2.6)
_SHADING_GRID = (4, 4)
_MAX_LOG_SHADING_STD = 0.55
_MEAN_INTENSITY_RANGE = (0.035, 0.35)
_MAX_SURFACE_INTENSITY = 3

_LAMP_LAYER_PIXELS = 64_000_000
"""The cached lamp layers of one scene size take 0.4 GB."""
_LAMP_INTENSITIES = (2.0, 6.0, 20.0, 60.0, 400.0)
_LOG_LAMP_GAIN_STD = 0.4
_MAX_LAMP_SHIFT = 0.12
_ILLUMINATION_STRIDE = 4
_ILLUMINATION_GRID = (8, 8)
_MAX_ILLUMINATION_GAIN = 2.0


class ProceduralScenes:
    """Generates scenes of one `size` on `device`, in batched operations that do not synchronize with the host."""

    def __init__(self, size: Size, device: torch.device) -> None:
        self._size = size
        self._device = device
        self._lamp_layer_count = max(1, _LAMP_LAYER_PIXELS // size.pixel_count)
        self._get_lamp_layer = cache(self._render_lamp_layer)
        self._x, self._y = ((2 * torch.arange(side, device=device) + 1 - side) / max(size) for side in size)

    def sample_scenes(self, count: int, lamp_probability: float, random: np.random.Generator) -> Tensor:
        """Return (`count`, 3, H, W) `random` scenes in linear light. With `lamp_probability`, one has lamps."""
        scenes = self._sample_layer(count, random)
        for _ in range(_LAYER_COUNT - 1):
            scenes.lerp_(self._sample_layer(count, random), self._sample_polygon_masks(count, random))
        scenes.clamp_min_(0).pow_(self._copy_per_scene(random.uniform(*_GAMMA_RANGE, count)))

        shading_std = random.uniform(0, _MAX_LOG_SHADING_STD, (count, 1, 1, 1))
        log_shading = copy_to_device(shading_std * random.standard_normal((count, 1, *_SHADING_GRID)), self._device)
        scenes *= self._upsample_grids(log_shading).exp()
        mean_intensity = self._copy_per_scene(_sample_log_uniform_array(_MEAN_INTENSITY_RANGE, count, random))
        scenes.mul_(mean_intensity / scenes.mean((1, 2, 3), keepdim=True)).clamp_max_(_MAX_SURFACE_INTENSITY)

        for index in np.flatnonzero(random.random(count) < _GRAPHIC_SCENE_PROBABILITY):
            scenes[int(index)] = to_linear(sample_graphic_scene(self._size, random, self._device)[0], "srgb")
        return self._add_lamps(scenes, random.random(count) < lamp_probability, random)

    def _sample_layer(self, count: int, random: np.random.Generator) -> Tensor:
        """Return (count, 3, H, W) views of random tiles, gamma-encoded and about 0..1."""
        tiles = torch.stack(
            [_render_tile(int(index), self._device) for index in random.integers(TILE_COUNT, size=count)]
        )
        projected = self._transform_coordinates(self._sample_homographies(count, random))
        grid = (projected[:, :2] / projected[:, 2:]).permute(0, 2, 3, 1)
        views = F.grid_sample(tiles.float(), grid, "bicubic", "reflection", align_corners=False)

        is_plain = random.random(count) < _PLAIN_LAYER_PROBABILITY
        plain_contrast = _sample_log_uniform_array(_PLAIN_CONTRAST_RANGE, count, random)
        contrast = np.where(is_plain, plain_contrast, random.uniform(*_CONTRAST_RANGE, count))[:, None, None]
        saturation = _sample_log_uniform_array(_SATURATION_RANGE, count, random)[:, None, None]
        log_gain = random.normal(0, _LOG_LAYER_GAIN_STD, (count, 1, 1)) + random.normal(0, _LOG_TINT_STD, (count, 3, 1))
        color_matrices = np.exp(log_gain) * contrast * (saturation * np.eye(3) + (1 - saturation) / 3) / 255
        offsets = np.exp(log_gain) * (1 - contrast) / 2
        layer = torch.baddbmm(
            copy_to_device(offsets, self._device), copy_to_device(color_matrices, self._device), views.flatten(2)
        )
        return layer.view(views.shape)

    def _sample_homographies(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Return the (count, 3, 3) matrices from the scene's coordinates to a tile's coordinates in -1..1."""
        angle = _sample_angles((count,), random)
        scale = max(self._size) / TILE_SIDE / _sample_log_uniform_array(_ZOOM_RANGE, count, random)
        axis_scales = scale[:, None, None] * np.exp(random.normal(0, _LOG_STRETCH_STD, (count, 1, 2)))
        rotation = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], 1).reshape(count, 2, 2)
        matrices = np.ones((count, 3, 3))
        matrices[:, :2, :2] = rotation * axis_scales
        matrices[:, 2, :2] = random.uniform(-_MAX_PERSPECTIVE, _MAX_PERSPECTIVE, (count, 2))
        matrices[:, :2, 2] = 0
        matrices[:, :2] += random.uniform(-1, 1, (count, 2, 1)) * matrices[:, 2:]
        return matrices

    def _sample_polygon_masks(self, count: int, random: np.random.Generator) -> Tensor:
        """Return the (count, 1, H, W) coverage of intersections of half-planes."""
        shape = (count, _POLYGON_EDGE_COUNT)
        angle = _sample_angles(shape, random)
        normals = np.stack([np.cos(angle), np.sin(angle)], 2)
        centers = random.uniform(-1, 1, (count, 1, 2)) * self._size / max(self._size)
        offsets = 2 * random.uniform(*_EDGE_OFFSET_RANGE, shape) - (normals * centers).sum(2)
        slope = max(self._size) / 2 / random.uniform(*_EDGE_WIDTH_RANGE, (count, 1, 1))
        half_planes = slope * np.concatenate([normals, offsets[..., None]], 2)
        return self._transform_coordinates(half_planes).amin(1, keepdim=True).sigmoid_()

    def _transform_coordinates(self, matrices: np.ndarray) -> Tensor:
        """Return the (N, K, 3) `matrices` times each pixel's (x, y, 1), as (N, K, H, W). The longer axis spans -1..1.

        It uses no matrix product, which a GPU may round to 10 bits.
        """
        x_factor, y_factor, offset = copy_to_device(matrices, self._device)[..., None, None].unbind(2)
        return x_factor * self._x + (y_factor * self._y[:, None] + offset)

    def _add_lamps(self, scenes: Tensor, has_lamps: np.ndarray, random: np.random.Generator) -> Tensor:
        """Return `scenes` with lamps where `has_lamps` is true. Lamps also illuminate the surfaces around them."""
        count = len(scenes)
        layers = []
        for index in random.integers(self._lamp_layer_count, size=count):
            shift = random.uniform(-_MAX_LAMP_SHIFT, _MAX_LAMP_SHIFT, 2) * self._size[::-1]
            layers.append(self._get_lamp_layer(int(index)).roll(shift.astype(int).tolist(), (1, 2)))
        gain = has_lamps * np.exp(random.normal(0, _LOG_LAMP_GAIN_STD, count))
        lamps = torch.stack(layers) * self._copy_per_scene(gain)

        coverage = F.adaptive_avg_pool2d(
            lamps[:, 1:2, ::_ILLUMINATION_STRIDE, ::_ILLUMINATION_STRIDE].clamp_max(1), _ILLUMINATION_GRID
        )
        coverage /= coverage.amax((2, 3), keepdim=True).clamp_min(1e-6)
        illumination = 1 + self._copy_per_scene(_MAX_ILLUMINATION_GAIN * random.random(count) ** 2) * coverage
        return lamps.addcmul_(scenes, self._upsample_grids(illumination.log()).exp())

    def _render_lamp_layer(self, index: int) -> Tensor:
        layer = torch.zeros(1, 3, *self._size[::-1], device=self._device)
        LampSampler(_LAMP_INTENSITIES).add_sources(layer, np.random.default_rng((*self._size, index)))
        return layer[0].clamp_max(torch.finfo(torch.float16).max).half()

    def _upsample_grids(self, grids: Tensor) -> Tensor:
        return F.interpolate(grids, self._size[::-1], mode="bicubic")

    def _copy_per_scene(self, values: np.ndarray) -> Tensor:
        return copy_to_device(values[:, None, None, None], self._device)


@cache
def _render_tile(index: int, device: torch.device) -> Tensor:
    """Return the (3, TILE_SIDE, TILE_SIDE) uint8 tile that `index` determines."""
    random = np.random.default_rng(index)
    palette = random.integers(256, size=(1, _PALETTE_COLOR_COUNT, 3), dtype=np.uint8)
    tile = generate_tile(palette, TILE_SIDE, random, is_rectilinear=random.random() < _RECTILINEAR_TILE_PROBABILITY)
    return copy_to_device(np.ascontiguousarray(tile.transpose(2, 0, 1)), device).byte()


def _sample_angles(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Return angles in radians, most of which are nearly horizontal or vertical."""
    aligned = random.integers(4, size=shape) * np.pi / 2 + random.normal(0, _ALIGNED_ANGLE_STD, shape)
    return np.where(random.random(shape) < _ALIGNED_PROBABILITY, aligned, random.uniform(0, 2 * np.pi, shape))


def _sample_log_uniform_array(bounds: tuple[float, float], count: int, random: np.random.Generator) -> np.ndarray:
    return np.exp(random.uniform(np.log(bounds[0]), np.log(bounds[1]), count))
