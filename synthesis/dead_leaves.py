"""Dead-leaves images: overlapping random shapes whose sizes follow a power law, as those in photographs do.

Points in the plane are complex numbers, x + iy.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from ..core.geometry import Size

_VERTEX_COUNTS = (3, 4, 4, 24)
"""Drawn uniformly. A polygon of 24 vertices approximates an ellipse."""
_LOG_STRETCH_RANGE = (0, 1)
_RECTANGLE_THINNING = 3
_RECTANGLE_SCALE = 1.3
_LOG_RECTANGLE_STRETCH_STD = 1.4
_REPEAT_COUNTS = (1, 1, 1, 1, 1, 2, 4, 9)
_REPEAT_PITCH_RANGE = (2.3, 6)
"""Relative to half of a rectangle's shorter side."""

_LOG_MIN_RADIUS_RANGE = (1.3, 3.3)
_SHAPE_DENSITY = 0.4
"""The number of shapes per square whose side is the minimum radius."""
_GRAY_VALUE_RANGE = (20, 255)
_GRAY_FRACTION_RANGE = (0.2, 0.9)
_TINT_RANGE = (0.7, 1)
_SUPERSAMPLING = 2
_BLUR_RADIUS_RANGE = (0.4, 1.2)
_TEXTURE_CELL_SIDES = (3, 8, 24)
_TEXTURE_MASK_CELL_COUNT = 6
_TEXTURE_STRENGTH = 0.08
_SHADING_CELL_COUNT = 4
_SHADING_STRENGTH = 0.2


def draw_dead_leaves(
    size: Size, colors: np.ndarray, radius_range: tuple[float, float], rng: np.random.Generator
) -> Image.Image:
    """Return an RGB image of random polygons on black.

    Args:
        size: The image's size.
        colors: (N, 3) uint8, the colour of each polygon. Later polygons cover earlier ones.
        radius_range: The minimum and maximum radius in pixels. Each octave of radii covers about the same area.
        rng: The source of the shapes and their positions.
    """
    count = len(colors)
    radii = _sample_radii(radius_range, count, rng)
    centers = rng.random((count, 2)) @ [size.width, 1j * size.height]
    rotations = np.exp(2j * np.pi * rng.random(count))
    stretches = np.exp(rng.uniform(*_LOG_STRETCH_RANGE, count))
    vertex_counts = rng.choice(_VERTEX_COUNTS, count)

    image = Image.new("RGB", size)
    draw = ImageDraw.Draw(image)
    for color, radius, center, rotation, stretch, vertex_count in zip(
        colors, radii, centers, rotations, stretches, vertex_counts, strict=True
    ):
        unit_polygon = np.exp(2j * np.pi * (np.arange(vertex_count) + 0.5) / vertex_count)
        vertices = center + radius * rotation * (unit_polygon.real * stretch + 1j * unit_polygon.imag / stretch)
        draw.polygon(vertices.view(float).tolist(), tuple(color.tolist()))
    return image


def generate_tiles(palette_images: Sequence[np.ndarray], count: int, side: int) -> list[np.ndarray]:
    """Return square dead-leaves images with blur, shading and texture. Equal arguments give equal images.

    Args:
        palette_images: (H, W, 3) uint8 images. Each tile takes its colours partly from one of them, in rotation.
        count: The number of tiles.
        side: The side of a tile in pixels.

    Returns:
        `count` arrays, each (side, side, 3) uint8.
    """
    rng = np.random.default_rng(0)
    return [generate_tile(palette_images[index % len(palette_images)], side, rng) for index in range(count)]


def generate_tile(
    palette_image: np.ndarray, side: int, rng: np.random.Generator, *, is_rectilinear: bool = False
) -> np.ndarray:
    """Return one (`side`, `side`, 3) uint8 tile from `rng`, with colours partly from the uint8 `palette_image`.

    If `is_rectilinear`, its shapes are upright rectangles and bars, like those of buildings and furniture.
    """
    min_radius = np.exp(rng.uniform(*_LOG_MIN_RADIUS_RANGE))
    colors = _sample_colors(palette_image, int(_SHAPE_DENSITY * (side / min_radius) ** 2), rng)
    canvas_side = _SUPERSAMPLING * side
    radius_range = (_SUPERSAMPLING * min_radius, canvas_side / 2)
    draw_shapes = _draw_rectangles if is_rectilinear else draw_dead_leaves
    shapes = draw_shapes(Size(canvas_side, canvas_side), colors, radius_range, rng).reduce(_SUPERSAMPLING)
    blurred = np.asarray(shapes.filter(ImageFilter.GaussianBlur(rng.uniform(*_BLUR_RADIUS_RANGE))), np.float32)

    texture = sum(_sample_smooth_noise(side // cell_side, side, rng) for cell_side in _TEXTURE_CELL_SIDES)
    texture = texture * _sample_smooth_noise(_TEXTURE_MASK_CELL_COUNT, side, rng).clip(0)
    shading = _sample_smooth_noise(_SHADING_CELL_COUNT, side, rng)
    gain = np.exp(_SHADING_STRENGTH * shading + _TEXTURE_STRENGTH * texture)
    return (blurred * gain).clip(0, 255).astype(np.uint8)


def _draw_rectangles(
    size: Size, colors: np.ndarray, radius_range: tuple[float, float], rng: np.random.Generator
) -> Image.Image:
    """Like `draw_dead_leaves`, with upright rectangles of any aspect ratio, some of them repeated in a row."""
    colors = colors[::_RECTANGLE_THINNING]
    count = len(colors)
    radii = _RECTANGLE_SCALE * _sample_radii(radius_range, count, rng)
    half_sides = radii[:, None] * np.exp(rng.normal(0, _LOG_RECTANGLE_STRETCH_STD, (count, 1)) * [1, -1])
    centers = rng.random((count, 2)) * size
    repeat_counts = rng.choice(_REPEAT_COUNTS, count)

    image = Image.new("RGB", size, tuple(colors[0].tolist()))
    draw = ImageDraw.Draw(image)
    for color, half_side, center, repeat_count in zip(colors, half_sides, centers, repeat_counts, strict=True):
        pitch = np.where(half_side == half_side.min(), half_side * rng.uniform(*_REPEAT_PITCH_RANGE), 0)
        for position in center + np.arange(repeat_count)[:, None] * pitch:
            draw.rectangle([*(position - half_side), *(position + half_side)], tuple(color.tolist()))
    return image


def _sample_radii(radius_range: tuple[float, float], count: int, rng: np.random.Generator) -> np.ndarray:
    min_radius, max_radius = radius_range
    return rng.uniform(max_radius**-2, min_radius**-2, count) ** -0.5


def _sample_colors(palette_image: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count, 3) uint8 colours: random pixels of `palette_image`, blended with tinted greys.

    Calibration images may show only charts or one room, while other scenes can have any grey and any moderate tint.
    """
    pixels = palette_image.reshape(-1, 3)
    colors = pixels[rng.integers(len(pixels), size=count)]
    grays = rng.uniform(*_GRAY_VALUE_RANGE, (count, 1))
    gray_fraction = rng.uniform(*_GRAY_FRACTION_RANGE)
    tint = rng.uniform(*_TINT_RANGE, 3)
    return (gray_fraction * grays * tint + (1 - gray_fraction) * colors).astype(np.uint8)


def _sample_smooth_noise(cell_count: int, side: int, rng: np.random.Generator) -> np.ndarray:
    """Return Gaussian noise on a square grid of `cell_count` cells per side, upsampled to (side, side, 1)."""
    grid = Image.fromarray(rng.standard_normal((cell_count, cell_count), np.float32))
    return np.asarray(grid.resize((side, side), Image.Resampling.BICUBIC))[..., None]
