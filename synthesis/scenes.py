"""Random clean training scenes of any size: mosaics of square tiles from photographs, with augmentations."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from ..core.files import StrPath
from ..core.geometry import Size
from ..imaging.color.transfer import from_linear, to_uint8
from ..imaging.hdr_io import find_clean_images, is_hdr_path, read_hdr_image
from ..imaging.image_io import read_image
from ..model.tensors import copy_to_device

TILE_SIDE = 512
MAX_TILE_COUNT = 2048
"""1.5 GiB of tiles. A larger collection is subsampled evenly."""
_TILE_COUNT_BIAS = 0.1
"""Added before rounding the number of tiles along a side: a remainder above 0.4 tiles gets an overlapping tile."""

_SINGLE_TILE_PROBABILITY = 0.1
_SINGLE_TILE_COVERAGE = 0.9
"""The minimum side of that magnified tile, as a fraction of the scene's longer side."""
_AXIS_SCALE_RANGE = (0.88, 1.14)

_TRANSPOSE_PROBABILITY = 0.3
_VERTICAL_FLIP_PROBABILITY = 0.25
_HORIZONTAL_FLIP_PROBABILITY = 0.5
_SATURATION_RANGE = (0.6, 1.4)
_LOG_COLOR_GAIN_STD = 0.06
_CHANNEL_SHUFFLE_PROBABILITY = 0.1

_VIGNETTING_RANGE = (-0.2, 0.9)
"""Negative values are clipped to 0, which is no vignetting."""
_VIGNETTING_EXPONENT = -1.5
_NORMAL_EXPOSURE_PROBABILITY = 0.85
_NORMAL_EXPOSURE_RANGE = (0.5, 1)
_EXTREME_LOG_EXPOSURE_RANGE = (-1.5, 0.5)

_HIGH_CONTRAST_GAMMA_RANGE = (0.7, 1.2)
_HIGH_CONTRAST_LOG_GAIN_RANGE = (-0.7, 0.8)
_HIGH_CONTRAST_MEAN_RANGE = (0.5, 0.85)

_MIDDLE_GRAY = 0.18
_MIN_HDR_MEDIAN = 1e-6

_Item = TypeVar("_Item")


def split_into_tiles(pixels: np.ndarray, max_count: int = MAX_TILE_COUNT) -> list[np.ndarray]:
    """Return at most `max_count` evenly spaced (TILE_SIDE, TILE_SIDE, 3) tiles of the (H, W, 3) uint8 `pixels`.

    An image that is smaller than a tile is cropped and enlarged to one tile.
    """
    height, width = pixels.shape[:2]
    if min(height, width) < TILE_SIDE:
        return [np.asarray(ImageOps.fit(Image.fromarray(pixels), (TILE_SIDE, TILE_SIDE)))]
    origins = [(top, left) for top in _get_tile_offsets(height) for left in _get_tile_offsets(width)]
    return [
        pixels[top : top + TILE_SIDE, left : left + TILE_SIDE].copy()
        for top, left in _subsample_items(origins, max_count)
    ]


def read_tiles(directories: Iterable[StrPath], white_level: float | None = None) -> list[np.ndarray]:
    """Return at most `MAX_TILE_COUNT` uint8 tiles of the images in `directories`.

    `white_level` is the sample value that stands for white, for files that do not use their data type's full range.

    Raises:
        ImageError: A directory has no images, or an image cannot be read.
    """
    all_paths = [path for directory in directories for path in find_clean_images(Path(directory))]
    paths = _subsample_items(all_paths, MAX_TILE_COUNT)

    def read_image_tiles(path: Path) -> list[np.ndarray]:
        pixels = _render_hdr_image(path) if is_hdr_path(path) else read_image(path, white_level=white_level).pixels
        return split_into_tiles(pixels, MAX_TILE_COUNT // len(paths))

    with ThreadPoolExecutor() as executor:
        return [tile for tiles in executor.map(read_image_tiles, paths) for tile in tiles]


def _render_hdr_image(path: Path) -> np.ndarray:
    """Return the HDR image at `path` as an ordinary photograph: clipped sRGB, with its median at middle grey."""
    linear_rgb = read_hdr_image(path)
    exposure = _MIDDLE_GRAY / max(float(np.median(linear_rgb)), _MIN_HDR_MEDIAN)
    return to_uint8(from_linear(exposure * linear_rgb, "srgb"))


def _get_tile_offsets(length: int) -> np.ndarray:
    return np.linspace(0, length - TILE_SIDE, round(length / TILE_SIDE + _TILE_COUNT_BIAS), dtype=int)


def _subsample_items(items: list[_Item], max_count: int) -> list[_Item]:
    return items[:: ceil(len(items) / max_count)] if items else items


class SceneGenerator:
    """Composes random scenes on `device` from (TILE_SIDE, TILE_SIDE, 3) uint8 `tiles`.

    Attributes:
        tiles: (tile count, 3, TILE_SIDE, TILE_SIDE) uint8.
    """

    def __init__(self, tiles: Sequence[np.ndarray], device: torch.device) -> None:
        self.tiles = torch.from_numpy(np.stack(tiles)).to(device).permute(0, 3, 1, 2)

    def sample_scene(
        self, size: Size, rng: np.random.Generator, zoom_range: tuple[float, float], gamma_range: tuple[float, float]
    ) -> Tensor:
        """Return a (1, 3, H, W) scene in 0..1, with random magnification, colour, exposure and vignetting.

        Args:
            size: The scene's size.
            rng: The source of all random choices.
            zoom_range: The bounds of the tiles' magnification, which is log-uniform.
            gamma_range: The bounds of the exponent that is applied to each tile's pixel values.
        """
        scene = self._sample_mosaic(size, rng, zoom_range, gamma_range)
        x = torch.linspace(-size.width / max(size), size.width / max(size), size.width, device=scene.device)
        y = torch.linspace(-size.height / max(size), size.height / max(size), size.height, device=scene.device)
        vignetting_strength = max(0, rng.uniform(*_VIGNETTING_RANGE))
        vignetting = (1 + vignetting_strength * (x**2 + y[:, None] ** 2)) ** _VIGNETTING_EXPONENT
        if rng.random() < _NORMAL_EXPOSURE_PROBABILITY:
            exposure = rng.uniform(*_NORMAL_EXPOSURE_RANGE)
        else:
            exposure = np.exp(rng.uniform(*_EXTREME_LOG_EXPOSURE_RANGE))
        return scene.mul_(exposure * vignetting).clamp_(0, 1)

    def sample_high_contrast_scene(
        self, size: Size, rng: np.random.Generator, zoom_range: tuple[float, float]
    ) -> Tensor:
        """Return a (1, 3, H, W) scene in 0..1 that is bright or of high contrast, like snow or a backlit face.

        `size`, `rng` and `zoom_range` are as in `sample_scene`.
        """
        scene = self._sample_mosaic(size, rng, zoom_range, _HIGH_CONTRAST_GAMMA_RANGE)
        contrast_gain = np.exp(rng.uniform(*_HIGH_CONTRAST_LOG_GAIN_RANGE))
        mean = rng.uniform(*_HIGH_CONTRAST_MEAN_RANGE)
        return ((scene - scene.mean()) * contrast_gain + mean).clamp_(0, 1)

    def _sample_mosaic(
        self, size: Size, rng: np.random.Generator, zoom_range: tuple[float, float], gamma_range: tuple[float, float]
    ) -> Tensor:
        """Return a random crop of a grid of augmented tiles, resized to `size`."""
        zoom = np.exp(rng.uniform(*np.log(sorted(zoom_range))))
        if rng.random() < _SINGLE_TILE_PROBABILITY:
            # Glare depends on the layout of the entire frame, so one tile fills some scenes.
            zoom = max(zoom, _SINGLE_TILE_COVERAGE * max(size) / TILE_SIDE)
        width = ceil(size.width / zoom / rng.uniform(*_AXIS_SCALE_RANGE))
        height = ceil(size.height / zoom / rng.uniform(*_AXIS_SCALE_RANGE))
        left = rng.integers(TILE_SIDE - width if width < TILE_SIDE else TILE_SIDE)
        top = rng.integers(TILE_SIDE - height if height < TILE_SIDE else TILE_SIDE)
        column_count = ceil((left + width) / TILE_SIDE)
        row_count = ceil((top + height) / TILE_SIDE)

        tiles = self._sample_augmented_tiles(row_count * column_count, rng, gamma_range)
        grid = tiles.reshape(row_count, column_count, 3, TILE_SIDE, TILE_SIDE)
        mosaic = grid.permute(2, 0, 3, 1, 4).reshape(1, 3, row_count * TILE_SIDE, -1)
        crop = mosaic[..., top : top + height, left : left + width]
        return F.interpolate(crop, (size.height, size.width), mode="bicubic")

    def _sample_augmented_tiles(self, count: int, rng: np.random.Generator, gamma_range: tuple[float, float]) -> Tensor:
        """Return (count, 3, TILE_SIDE * TILE_SIDE) tiles in 0..1, each with a random orientation, colour and gamma."""
        tiles = []
        for index in rng.integers(len(self.tiles), size=count):
            tile = self.tiles[index]
            if rng.random() < _TRANSPOSE_PROBABILITY:
                tile = tile.transpose(1, 2)
            flipped_axes = []
            if rng.random() < _VERTICAL_FLIP_PROBABILITY:
                flipped_axes.append(1)
            if rng.random() < _HORIZONTAL_FLIP_PROBABILITY:
                flipped_axes.append(2)
            tiles.append(tile.flip(flipped_axes))

        saturation = rng.uniform(*_SATURATION_RANGE, (count, 1, 1))
        color_matrices = saturation * np.eye(3) + (1 - saturation) / 3
        color_matrices *= np.exp(_LOG_COLOR_GAIN_STD * rng.standard_normal((count, 3, 1))) / 255
        for matrix in color_matrices[: rng.binomial(count, _CHANNEL_SHUFFLE_PROBABILITY)]:
            rng.shuffle(matrix)
        gammas = rng.uniform(min(gamma_range), max(gamma_range), (count, 1, 1))

        device = self.tiles.device
        pixels = copy_to_device(color_matrices, device) @ torch.stack(tiles).flatten(2).float()
        return pixels.clamp_(0, 1).pow_(copy_to_device(gammas, device))
