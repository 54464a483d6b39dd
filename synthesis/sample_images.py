"""Fixed scenes and their simulated captures, for demos and verification when no real pairs are given."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import cycle, islice, product

import numpy as np
from PIL import Image, ImageOps
from skimage import data

from ..artifacts.panel import Panel
from ..core.geometry import SensorRoi, Size
from ..core.spill import SpilledArray
from ..data.pairs import Pair
from ..imaging.color.transfer import Encoding
from ..imaging.face_alignment import FACE_CROP_SIZE, Face
from .simulator import Simulator
from .stress_scenes import render_stress_scenes

_PHOTO_LOADERS = (data.astronaut, data.coffee, data.chelsea, data.rocket)
_MAX_PHOTO_SIDE = 1024
"""Enlarging the photographs to this side gives them about the sharpness of a camera's frame."""
_EXPOSURE = 0.85
"""Leaves headroom, so that the panel's blur and noise are not clipped."""

_ASTRONAUT_LANDMARKS = np.array([203.7 + 102.2j, 246.3 + 104.6j, 223.8 + 126.5j, 201.9 + 139.7j, 245.5 + 142.0j])
_PORTRAIT_SCALES = (1.0, 1.125, 1.25, 1.375)
"""The astronaut's face is about 170 pixels in size. Enlarged much further, it has no detail to restore."""


@dataclass(frozen=True, kw_only=True)
class PortraitPair(Pair):
    """A pair with `faces` at known positions."""

    faces: list[Face]


@dataclass(frozen=True)
class _PanelCacheKey:
    """A panel, compared by what its simulation depends on, so that copies in other directories share cache entries."""

    panel: Panel = field(compare=False)
    sha256: str
    sensor: Size
    encoding: Encoding
    margin: int

    @classmethod
    def from_panel(cls, panel: Panel) -> "_PanelCacheKey":
        return cls(panel, panel.sha256, panel.sensor, panel.encoding, panel.model_header.margin)


def render_sample_scene(size: Size, first_photo_index: int = 0) -> np.ndarray:
    """Return an (H, W, 3) uint8 scene of `size`: scikit-image's public-domain photos, from `first_photo_index` on."""
    loaders = islice(cycle(_PHOTO_LOADERS), first_photo_index, None)
    side = min(_MAX_PHOTO_SIDE, *size)
    scene = Image.new("RGB", size)
    for top in range(0, size.height, side):
        for left in range(0, size.width, side):
            load_photo = next(loaders)
            scene.paste(ImageOps.fit(Image.fromarray(load_photo()), (side, side)), (left, top))
    return np.asarray(scene.point(lambda value: round(_EXPOSURE * value)))


def simulate_sample_pairs(panel: Panel, sensor_roi: SensorRoi) -> list[Pair]:
    """Return two photographic pairs from `panel`'s model, of the sensor's size or large enough for `sensor_roi`."""
    return _simulate_sample_pairs(_PanelCacheKey.from_panel(panel), _get_scene_size(panel, sensor_roi))


def _list_portrait_faces(size: Size) -> list[Face]:
    """Return the faces of the portrait scene of `size`: one to four, one per crop."""
    cell = Size(min(FACE_CROP_SIZE, size.width), min(FACE_CROP_SIZE, size.height))
    cell_indices = product(range(size.height // cell.height), range(size.width // cell.width))
    centered_landmarks = _ASTRONAUT_LANDMARKS - _ASTRONAUT_LANDMARKS.mean()
    return [
        Face(scale * centered_landmarks + complex((column + 0.5) * cell.width, (row + 0.5) * cell.height))
        for scale, (row, column) in zip(_PORTRAIT_SCALES, cell_indices, strict=False)
    ]


def simulate_portrait_pair(panel: Panel) -> PortraitPair:
    """Return a pair of the sensor's size from `panel`'s model, with scikit-image's astronaut at several scales."""
    return _simulate_portrait_pair(_PanelCacheKey.from_panel(panel))


def simulate_stress_pairs(panel: Panel, sensor_roi: SensorRoi) -> Iterator[Pair]:
    """Yield the stress scenes' pairs from `panel`'s model, of the sensor's size or large enough for `sensor_roi`."""
    spilled_pairs = _simulate_stress_pairs(_PanelCacheKey.from_panel(panel), _get_scene_size(panel, sensor_roi))
    for name, capture, reference in spilled_pairs:
        yield Pair(name, capture.load(), reference.load())


def _get_scene_size(panel: Panel, sensor_roi: SensorRoi) -> Size:
    covered_size = sensor_roi.covered_size
    return Size(max(covered_size.width, panel.sensor.width), max(covered_size.height, panel.sensor.height))


def _render_sample_scenes(size: Size) -> Iterator[tuple[str, np.ndarray]]:
    for index in range(2):
        yield f"sample {index}", render_sample_scene(size, first_photo_index=2 * index)


def _render_portrait_scene(size: Size) -> np.ndarray:
    scene = Image.fromarray(render_sample_scene(size, first_photo_index=1))
    photo = Image.fromarray(data.astronaut()).point(lambda value: round(_EXPOSURE * value))
    for scale, face in zip(_PORTRAIT_SCALES, _list_portrait_faces(size), strict=False):
        side = round(scale * photo.width)
        origin = face.points.mean() - scale * _ASTRONAUT_LANDMARKS.mean()
        scene.paste(photo.resize((side, side), Image.Resampling.LANCZOS), (round(origin.real), round(origin.imag)))
    return np.asarray(scene)


@lru_cache(2)
def _simulate_portrait_pair(key: _PanelCacheKey) -> PortraitPair:
    (pair,) = _iter_simulated_pairs(key.panel, [("portraits", _render_portrait_scene(key.sensor))])
    return PortraitPair(pair.name, pair.capture, pair.reference, faces=_list_portrait_faces(key.sensor))


@lru_cache(2)
def _simulate_sample_pairs(key: _PanelCacheKey, size: Size) -> list[Pair]:
    return list(_iter_simulated_pairs(key.panel, _render_sample_scenes(size)))


@lru_cache(2)
def _simulate_stress_pairs(key: _PanelCacheKey, size: Size) -> list[tuple[str, SpilledArray, SpilledArray]]:
    pairs = _iter_simulated_pairs(key.panel, render_stress_scenes(size))
    return [(pair.name, SpilledArray(pair.capture), SpilledArray(pair.reference)) for pair in pairs]


def _iter_simulated_pairs(panel: Panel, scenes: Iterable[tuple[str, np.ndarray]]) -> Iterator[Pair]:
    simulator = Simulator(panel)
    for seed, (name, scene) in enumerate(scenes):
        yield Pair(name, simulator(scene, seed=seed, window="unknown"), simulator.simulate_reference(scene))
