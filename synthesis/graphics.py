"""Random training scenes with content that photographs lack: text, barcodes, stripes and solid colours.

A pattern is a cached, tiled coverage mask that blends a background colour with a foreground colour.
"""

import string
from functools import lru_cache
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from torch import Tensor
from torch.nn import functional as F

from ..core.geometry import Size
from ..model.tensors import copy_to_device
from .scenes import TILE_SIDE

_SOLID_PROBABILITY = 0.3
_SINGLE_COLOR_PROBABILITY = 0.6
_MAX_COLOR_GRID_SIDE = 6
_PASTED_PATTERN_COUNTS = (0, 0, 1, 3)
_PASTED_SIDE_FRACTION_RANGE = (0.15, 0.7)

_BLACK_AND_WHITE_PROBABILITY = 0.65
_LIGHT_BACKGROUND_PROBABILITY = 0.75
_GRAY_PROBABILITY = 0.2
# These ranges exceed 0..1, so that clipping makes many values exactly 0 or 1.
_WHITE_VALUE_RANGE = (0.75, 1.25)
_BLACK_VALUE_RANGE = (-0.12, 0.12)
_GRAY_VALUE_RANGE = (0, 1.8)
_CHANNEL_VALUE_RANGE = (-0.6, 1.6)

_MASK_COUNT = 128
_SOFT_EDGE_PROBABILITY = 0.4
_ROTATION_STD_DEGREES = 8
_BLUR_RADIUS_RANGE = (0.3, 1.2)

_FONT_DIRECTORY = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
_FONT_NAMES = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral", "cmss10")
_CHARACTERS = list(3 * string.ascii_lowercase + string.ascii_uppercase + string.digits + ".,-" + 20 * " ")
_FONT_SIZE_RANGE = (10, 110)
_LINE_SPACING_RANGE = (1.05, 1.9)
_CELL_SIDE_RANGE = (2, 64)
_RANDOM_CELLS_PROBABILITY = 0.7
_SHAPE_COUNT_RANGE = (1, 30)
_SHAPE_SIDE_RANGE = (2, 400)
_ELLIPSE_PROBABILITY = 0.4
_FOREGROUND_SHAPE_PROBABILITY = 0.7


def sample_graphic_scene(size: Size, rng: np.random.Generator, device: torch.device) -> Tensor:
    """Return a (1, 3, H, W) scene of `size` in 0..1 on `device`, drawn from `rng`: solid colours or patterns."""
    if rng.random() < _SOLID_PROBABILITY:
        return _sample_solid_scene(size, rng, device)
    scene = _sample_pattern(size, rng, device)
    for _ in range(rng.choice(_PASTED_PATTERN_COUNTS)):
        paste_graphic(scene, rng)
    return scene


def paste_graphic(scene: Tensor, rng: np.random.Generator) -> None:
    """Replace a rectangle of the (1, 3, H, W) `scene` with a pattern, like a sign or a screen, drawn from `rng`."""
    scene_height, scene_width = scene.shape[2:]
    width = max(1, int(scene_width * rng.uniform(*_PASTED_SIDE_FRACTION_RANGE)))
    height = max(1, int(scene_height * rng.uniform(*_PASTED_SIDE_FRACTION_RANGE)))
    left = int(rng.integers(scene_width - width + 1))
    top = int(rng.integers(scene_height - height + 1))
    scene[..., top : top + height, left : left + width] = _sample_pattern(Size(width, height), rng, scene.device)


def _sample_solid_scene(size: Size, rng: np.random.Generator, device: torch.device) -> Tensor:
    if rng.random() < _SINGLE_COLOR_PROBABILITY:
        row_count = column_count = 1
    else:
        row_count, column_count = rng.integers(1, _MAX_COLOR_GRID_SIDE + 1, size=2)
    colors = np.stack([_sample_color(rng) for _ in range(row_count * column_count)], 1)
    grid = copy_to_device(colors.reshape(1, 3, row_count, column_count), device)
    return F.interpolate(grid, (size.height, size.width))


def _sample_pattern(size: Size, rng: np.random.Generator, device: torch.device) -> Tensor:
    mask = _render_mask(int(rng.integers(_MASK_COUNT)), device)
    left, top = rng.integers(TILE_SIDE, size=2)
    mask = mask.repeat(size.height // TILE_SIDE + 2, size.width // TILE_SIDE + 2)
    mask = mask[top : top + size.height, left : left + size.width]
    if rng.random() < _BLACK_AND_WHITE_PROBABILITY:
        white = rng.uniform(*_WHITE_VALUE_RANGE)
        black = rng.uniform(*_BLACK_VALUE_RANGE)
        values = [white, black] if rng.random() < _LIGHT_BACKGROUND_PROBABILITY else [black, white]
        colors = np.clip(values, 0, 1)[:, None].repeat(3, 1)
    else:
        colors = np.stack([_sample_color(rng), _sample_color(rng)])
    background, foreground = copy_to_device(colors, device)[..., None, None]
    return torch.addcmul(background, foreground - background, mask / 255)[None]


def _sample_color(rng: np.random.Generator) -> np.ndarray:
    """Return an RGB value in 0..1. Most values lie on a face, an edge or a corner of the RGB cube."""
    if rng.random() < _GRAY_PROBABILITY:
        return np.full(3, min(1, rng.uniform(*_GRAY_VALUE_RANGE)))
    return rng.uniform(*_CHANNEL_VALUE_RANGE, 3).clip(0, 1)


@lru_cache(_MASK_COUNT)
def _render_mask(seed: int, device: torch.device) -> Tensor:
    """Return the (TILE_SIDE, TILE_SIDE) uint8 foreground coverage of the pattern with `seed`."""
    rng = np.random.default_rng(seed)
    renderers = (_render_text, _render_text, _render_text, _render_cells, _render_cells, _render_shapes)
    image = renderers[seed % len(renderers)](rng)
    if rng.random() < _SOFT_EDGE_PROBABILITY:
        image = image.rotate(rng.normal(0, _ROTATION_STD_DEGREES), Image.Resampling.BICUBIC)
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(*_BLUR_RADIUS_RANGE)))
    return torch.tensor(np.asarray(image), device=device)


def _render_text(rng: np.random.Generator) -> Image.Image:
    image = Image.new("L", (TILE_SIDE, TILE_SIDE))
    font_size = _sample_log_uniform(*_FONT_SIZE_RANGE, rng)
    font = ImageFont.truetype(_FONT_DIRECTORY / f"{rng.choice(_FONT_NAMES)}.ttf", font_size)
    line_height = round(font_size * rng.uniform(*_LINE_SPACING_RANGE))
    for top in range(0, TILE_SIDE - font_size, line_height):
        line = "".join(rng.choice(_CHARACTERS, 3 * TILE_SIDE // font_size))
        ImageDraw.Draw(image).text((0, top), line, 255, font)
    return image


def _render_cells(rng: np.random.Generator) -> Image.Image:
    """Render a matrix code, a linear barcode, a checkerboard or regular stripes."""
    cell_side = _sample_log_uniform(*_CELL_SIDE_RANGE, rng)
    cell_count = -(-TILE_SIDE // cell_side)
    square_shape = (cell_count, cell_count)
    shapes = (square_shape, square_shape, (1, cell_count), (cell_count, 1))
    shape = shapes[rng.integers(len(shapes))]
    is_random = rng.random() < _RANDOM_CELLS_PROBABILITY
    cells = rng.integers(2, size=shape) if is_random else np.indices(shape).sum(0) % 2
    mask = np.broadcast_to(cells, square_shape).repeat(cell_side, 0).repeat(cell_side, 1)
    return Image.fromarray((255 * mask[:TILE_SIDE, :TILE_SIDE]).astype(np.uint8))


def _render_shapes(rng: np.random.Generator) -> Image.Image:
    image = Image.new("L", (TILE_SIDE, TILE_SIDE))
    draw = ImageDraw.Draw(image)
    for _ in range(_sample_log_uniform(*_SHAPE_COUNT_RANGE, rng)):
        left, top = rng.integers(TILE_SIDE, size=2)
        right = left + _sample_log_uniform(*_SHAPE_SIDE_RANGE, rng)
        bottom = top + _sample_log_uniform(*_SHAPE_SIDE_RANGE, rng)
        draw_shape = draw.ellipse if rng.random() < _ELLIPSE_PROBABILITY else draw.rectangle
        draw_shape((left, top, right, bottom), 255 if rng.random() < _FOREGROUND_SHAPE_PROBABILITY else 0)
    return image


def _sample_log_uniform(low: int, high: int, rng: np.random.Generator) -> int:
    return round(low * (high / low) ** rng.random())
