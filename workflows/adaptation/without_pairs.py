"""What stands in for the pairs when `adapt` starts from a point spread function (PSF) alone."""

from pathlib import Path

import numpy as np
from PIL import Image

from ...artifacts.panel import Panel
from ...core.files import write_atomically
from ...core.geometry import resolve_sensor_roi
from ...data.pairs import Pair
from ...synthesis.dead_leaves import generate_tiles
from ...synthesis.sample_images import simulate_sample_pairs
from ...synthesis.scenes import TILE_SIDE

SIMULATED_GAIN_WARNING = (
    "There are no pairs, so the gain is measured on simulated captures. It shows that the networks invert the given "
    "PSF, not that this PSF matches the camera; pass real pairs as --validation to test that."
)
GENERATED_SCENES_WARNING = "Training used only generated shapes as scenes; photographs as --clean would improve it."
GENERATED_SCENES_DIRECTORY = "generated-scenes"

_GENERATED_SCENE_COUNT = 32
_PALETTE_COLOR_COUNT = 8


def simulate_scored_pairs(panel: Panel) -> list[Pair]:
    """Return full-sensor pairs from `panel`'s model, of sample photographs that `adapt` does not train on."""
    return simulate_sample_pairs(panel, resolve_sensor_roi(panel.sensor, panel.sensor))


def write_generated_scenes(output_directory: Path) -> None:
    """Write dead-leaves images in random colours into `output_directory`. Every call writes the same files."""
    shape = (_GENERATED_SCENE_COUNT, 1, _PALETTE_COLOR_COUNT, 3)
    palettes = list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    for index, tile in enumerate(generate_tiles(palettes, _GENERATED_SCENE_COUNT, TILE_SIDE)):
        with write_atomically(output_directory / f"{index}.png") as temporary_path:
            Image.fromarray(tile).save(temporary_path, "PNG", compress_level=1)
