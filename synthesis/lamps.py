"""Light sources for high dynamic range (HDR) scenes: lamps, windows and the sun.

Scenes are (1, 3, H, W) in linear light, where 1 is white and a source is many times brighter. Sizes are relative to the
scene's longer side.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import cos, hypot, pi, sin

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..imaging.lamps import LAMP_THRESHOLD
from ..model.tensors import copy_to_device

TYPICAL_LAMP_INTENSITIES = (2.0, 8.0, 20.0, 40.0, 200.0)
"""Evenly spaced quantiles of the intensity of indoor and street lamps, for a panel that has no fitted ones."""

_MIN_LAMP_QUANTILE = 0.4
"""The dimmer clipped regions of real scenes are reflections and lit surfaces."""
_LOG_INTENSITY_STD = 0.3
_MAX_SOURCE_ENERGY = 0.15
"""Relative to a white frame. A camera's automatic exposure keeps a large source dimmer than a small one."""
_LOG_COLOR_TEMPERATURE_STD = 0.15
_MAX_LAMP_AREA_FRACTION = 0.1
"""A larger clipped region is a white background."""
_MIN_LAMP_AREA_FRACTION = 1e-4

_MAX_FIXTURE_COUNT = 3
_ROW_PROBABILITY = 0.4
_MAX_ROW_LENGTH = 5
_ROW_DEPTH_STEP_RANGE = (0.3, 0.9)
_VERTICAL_POSITION_BETA = (1.2, 2.2)
_ALIGNED_PROBABILITY = 0.6
_ALIGNED_ANGLE_STD = 0.12
_MAX_SHEAR = 0.5
_EDGE_WIDTH = 0.3
"""In pixels."""
_GLOW_WIDTH_RANGE = (0.002, 0.012)
_GLOW_STRENGTH_RANGE = (0.05, 0.6)
_GLOW_EXTENT = 5
_WINDOW_BAR_FRACTION = 0.12


@dataclass(frozen=True)
class _SourceType:
    """The distribution of one kind of source. Ranges are log-uniform.

    Attributes:
        probability: How often it is drawn.
        half_length_range: Half of its longer side.
        aspect_range: Its shorter side divided by the longer one.
        exponent: Of its superellipse: 2 is an ellipse, and larger values approach a rectangle.
        intensity_factor: Its intensity relative to a calibrated lamp's.
        pane_count: The number of panes along each side, which opaque bars separate.
    """

    probability: float
    half_length_range: tuple[float, float]
    aspect_range: tuple[float, float]
    exponent: float
    intensity_factor: float
    pane_count: int = 1


_SOURCE_TYPES = {
    "bulb": _SourceType(0.42, (0.004, 0.018), (0.5, 1), 2, 4),
    "ceiling panel": _SourceType(0.25, (0.012, 0.06), (0.25, 0.9), 8, 0.6),
    "tube": _SourceType(0.25, (0.02, 0.12), (0.06, 0.25), 4, 0.8),
    "window": _SourceType(0.05, (0.04, 0.16), (0.5, 1), 12, 0.15, pane_count=2),
    "sun": _SourceType(0.03, (0.003, 0.008), (1, 1), 2, 20),
}


@dataclass(frozen=True)
class _Source:
    """One source. `center` is x + iy, lengths are in pixels, and `color` includes the intensity."""

    kind: _SourceType
    center: complex
    half_length: float
    aspect: float
    angle: float
    shear: float
    color: np.ndarray
    glow_width: float
    glow_strength: float


class LampSampler:
    """Adds sources to scenes.

    Args:
        intensities: Evenly spaced quantiles of the lamps' intensity, where white is 1.
    """

    def __init__(self, intensities: Sequence[float] = TYPICAL_LAMP_INTENSITIES) -> None:
        self._log_intensities = np.log(intensities)

    def add_sources(self, scene: Tensor, random: np.random.Generator) -> None:
        """Draw one to three `random` sources, or receding rows of them, into `scene` in place."""
        height, width = scene.shape[2:]
        for _ in range(random.integers(_MAX_FIXTURE_COUNT) + 1):
            source = self._sample_source(width, height, random)
            count = random.integers(2, _MAX_ROW_LENGTH + 1) if random.random() < _ROW_PROBABILITY else 1
            vanishing_point = complex(width * random.uniform(0.2, 0.8), height * random.uniform(0.3, 0.6))
            depth_step = random.uniform(*_ROW_DEPTH_STEP_RANGE)
            for depth in 1 + depth_step * np.arange(count):
                center = vanishing_point + (source.center - vanishing_point) / depth
                _draw_source(scene, replace(source, center=center, half_length=source.half_length / depth))

    def expand_clipped_regions(self, scene: Tensor, random: np.random.Generator) -> Tensor:
        """Return `scene`, which is in 0..1, with a `random` intensity above white in each small white region."""
        # The threshold applies to linear values here, so it selects only pixels that are certainly clipped.
        is_white = (scene[0].amin(0) > LAMP_THRESHOLD).cpu().numpy()
        labels, lamp_count = ndimage.label(is_white, np.ones((3, 3)))
        area_fractions = np.bincount(labels.ravel()) / labels.size
        gains = np.ones((3, lamp_count + 1))
        for label, area_fraction in enumerate(area_fractions[1:], 1):
            if area_fraction < _MAX_LAMP_AREA_FRACTION:
                min_quantile = _MIN_LAMP_QUANTILE if area_fraction > _MIN_LAMP_AREA_FRACTION else 0
                gains[:, label] = self._sample_color(min_quantile, 1, area_fraction, random)
        return scene * copy_to_device(gains, scene.device)[:, torch.from_numpy(labels).to(scene.device)]

    def _sample_source(self, width: int, height: int, random: np.random.Generator) -> _Source:
        kinds = list(_SOURCE_TYPES.values())
        kind = kinds[random.choice(len(kinds), p=[kind.probability for kind in kinds])]
        long_side = max(width, height)
        half_length = long_side * sample_log_uniform(kind.half_length_range, random)
        aspect = sample_log_uniform(kind.aspect_range, random)
        angle = random.uniform(0, pi)
        if random.random() < _ALIGNED_PROBABILITY:
            angle = random.choice([0, 0, pi / 2]) + random.normal(0, _ALIGNED_ANGLE_STD)
        area_fraction = 4 * half_length**2 * aspect / (width * height)
        return _Source(
            kind=kind,
            center=complex(width * random.random(), height * random.beta(*_VERTICAL_POSITION_BETA)),
            half_length=half_length,
            aspect=aspect,
            angle=angle,
            shear=random.uniform(-_MAX_SHEAR, _MAX_SHEAR) * (kind.exponent > 2),
            color=self._sample_color(_MIN_LAMP_QUANTILE, kind.intensity_factor, area_fraction, random),
            glow_width=long_side * sample_log_uniform(_GLOW_WIDTH_RANGE, random),
            glow_strength=sample_log_uniform(_GLOW_STRENGTH_RANGE, random),
        )

    def _sample_color(
        self, min_quantile: float, factor: float, area_fraction: float, random: np.random.Generator
    ) -> np.ndarray:
        """Return the (3,) intensity of a source, at least 1 in each channel."""
        quantiles = np.linspace(0, 1, len(self._log_intensities))
        log_intensity = np.interp(random.uniform(min_quantile, 1), quantiles, self._log_intensities)
        intensity = factor * np.exp(log_intensity + random.normal(0, _LOG_INTENSITY_STD))
        tint = np.exp(random.normal(0, _LOG_COLOR_TEMPERATURE_STD) * np.array([1, 0, -1]))
        return 1 + min(intensity, _MAX_SOURCE_ENERGY / area_fraction) * tint


def sample_log_uniform(bounds: tuple[float, float], random: np.random.Generator) -> float:
    """Return a `random` value between the positive `bounds` whose logarithm is uniformly distributed."""
    return float(np.exp(random.uniform(*np.log(bounds))))


def _draw_source(scene: Tensor, source: _Source) -> None:
    """Add `source` to `scene`, with the glow that the camera's own lens and the lit surroundings give it."""
    half_width = source.half_length * source.aspect
    radius = hypot(source.half_length * (1 + _MAX_SHEAR), half_width) + _GLOW_EXTENT * source.glow_width
    top, left = (max(0, int(position - radius)) for position in (source.center.imag, source.center.real))
    patch = scene[0, :, top : int(source.center.imag + radius) + 1, left : int(source.center.real + radius) + 1]
    y = torch.arange(patch.shape[1], device=scene.device)[:, None] + (top - source.center.imag)
    x = torch.arange(patch.shape[2], device=scene.device) + (left - source.center.real)
    across = y * cos(source.angle) - x * sin(source.angle)
    along = x * cos(source.angle) + y * sin(source.angle) + source.shear * across

    # The signed distance in pixels from a box whose corners are rounded according to the exponent.
    corner_radius = half_width * 2 / source.kind.exponent
    length_excess = along.abs() * (source.aspect if source.kind.exponent == 2 else 1)
    length_excess -= (half_width if source.kind.exponent == 2 else source.half_length) - corner_radius
    width_excess = across.abs() - (half_width - corner_radius)
    distance = torch.hypot(length_excess.clamp_min(0), width_excess.clamp_min(0)) - corner_radius
    distance += torch.maximum(length_excess, width_excess).clamp_max(0)

    coverage = torch.sigmoid(-distance / _EDGE_WIDTH)
    if source.kind.pane_count > 1:
        for position, half_side in ((along, source.half_length), (across, half_width)):
            phase = (position / half_side + 1) * source.kind.pane_count / 2 % 1
            coverage *= (phase - 0.5).abs() < (1 - _WINDOW_BAR_FRACTION) / 2
    glow = source.glow_strength * (-distance.clamp_min(0) / source.glow_width).exp()
    color = copy_to_device(source.color, scene.device)[:, None, None]
    patch += color * coverage + color / color.mean() * glow
