"""Calibration charts, to display on a monitor and photograph with and without the panel.

In a photograph the three colour channels are correlated and the brightness is spread evenly. A fit then cannot separate
one colour's glare from another's, nor glare from the ghost, which is a fixed image of stray light. In the charts, each
colour channel has an independent pattern on black.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..core.errors import UnderglassError
from ..core.files import StrPath, check_output_path
from ..core.geometry import Size
from ..imaging.image_io import ImageData, write_image
from ..synthesis.dead_leaves import draw_dead_leaves

DEFAULT_MONITOR_SIZE = Size(3840, 2160)
_MIN_MONITOR_SIDE = 256
_MAX_MONITOR_SIDE = 16384
_WHITE_VALUE = 245
"""Slightly below 255, where monitors and cameras clip."""
_NOMINAL_SIDE = 2048
"""The shapes' radii are in pixels of a chart whose longer side has this length."""


def write_charts(
    folder: StrPath, *, size: tuple[int, int] = DEFAULT_MONITOR_SIZE, overwrite: bool = False
) -> list[Path]:
    """Write the eight calibration charts as PNG files.

    Args:
        folder: The output directory.
        size: The monitor's width and height in pixels.
        overwrite: Whether to replace existing files.

    Returns:
        The paths of the charts.

    Raises:
        UnderglassError: A side of `size` is below 256 or above 16384.
        OutputError: A file exists and `overwrite` is false.
    """
    size = Size(*size)
    if min(size) < _MIN_MONITOR_SIDE or max(size) > _MAX_MONITOR_SIDE:
        raise UnderglassError(
            f"monitor size is {size}; expected {_MIN_MONITOR_SIDE} to {_MAX_MONITOR_SIDE} pixels on each side"
        )
    charts = draw_charts(size)
    paths = [Path(folder) / f"{number}-{name}.png" for number, name in enumerate(charts, 1)]
    for path in paths:
        check_output_path(path, overwrite)
    for path, pixels in zip(paths, charts.values(), strict=True):
        write_image(path, ImageData(pixels), overwrite=overwrite)
    return paths


def draw_charts(size: Size) -> dict[str, np.ndarray]:
    """Return the charts for a monitor of `size` by name, each (H, W, 3) uint8."""
    rng = np.random.default_rng(0)
    scale = max(size) / _NOMINAL_SIDE

    def draw_shapes(count: int, radii: tuple[float, float], intensities: Sequence[float]) -> np.ndarray:
        """Draw shapes whose channels each have one of `intensities`, as a fraction of white."""
        colors = (_WHITE_VALUE * rng.choice(intensities, (count, 3))).astype(np.uint8)
        return np.asarray(draw_dead_leaves(size, colors, (radii[0] * scale, radii[1] * scale), rng))

    def draw_blocks(column_count: int, row_count: int) -> np.ndarray:
        """Draw a grid in which each channel is on in a random half. Small inverted shapes sample the core PSF."""
        alternating = np.tile(np.arange(column_count * row_count) % 2, (3, 1))
        cells = rng.permuted(alternating, axis=1).T.reshape(row_count, column_count, 3)
        grid = Image.fromarray((_WHITE_VALUE * cells).astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
        return np.asarray(grid) ^ draw_shapes(count=600, radii=(4, 12), intensities=[0, 1])

    return {
        # For the ghost, the dark noise and the arms of the point spread function (PSF).
        "dark": draw_shapes(count=14, radii=(14, 30), intensities=[1]),
        # For the flat field, and the fraction of the glare that stays in the frame.
        "bright": _WHITE_VALUE - draw_shapes(count=14, radii=(14, 30), intensities=[1]),
        # For the glare, at scales from the frame's width down to a few pixels.
        "halves": draw_blocks(2, 2),
        "blocks": draw_blocks(4, 3),
        "tiles": draw_blocks(10, 6),
        "shapes": draw_shapes(count=2500, radii=(12, 200), intensities=[0, 0, 1]),
        # For the core PSF, its colour crosstalk, and the demosaicing artifacts.
        "specks": draw_shapes(count=40000, radii=(3, 40), intensities=[0, 0.6, 1]),
        # For the noise at each signal level.
        "patches": draw_shapes(count=900, radii=(45, 300), intensities=list(np.linspace(0.1, 1, 10))),
    }
