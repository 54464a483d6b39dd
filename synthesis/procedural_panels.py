"""Procedural panels: random point spread functions (PSFs) and noise levels that describe no particular device.

A display is a two-dimensional grating. Its core PSF is a main lobe on a lattice of diffraction orders, and its wide PSF
is a halo with streaks along the lattice's axes. Both grow with the wavelength. Ranges are log-uniform.
"""

from dataclasses import dataclass, replace
from functools import cache
from math import cos, pi, sin

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..artifacts.flat_field import FlatField
from ..core.geometry import Size
from ..imaging.color.transfer import Encoding
from ..model.physics.convolution import compute_cropped_irfft2, compute_otf, get_fft_shape
from ..model.physics.flare import FlarePsf
from ..model.tensors import copy_to_device
from .lamps import sample_log_uniform

PANEL_COUNT = 96
"""The number of panels per frame size. Each takes about 4 MB on the device."""

_RELATIVE_WAVELENGTHS = np.array([1.14, 1.0, 0.86])[:, None, None]
_ALIGNED_PROBABILITY = 0.6
_ALIGNED_ANGLE_STD = 0.03
_STREAK_ANGLE_SETS = ((0, 90), (0, 90, 45, 135), (0, 90, 30, 150), (0, 90, 60, 120), (0, 60, 120), (0,))
"""In degrees, relative to the lattice. The first two of a set are the strongest on average."""

_CORE_RADIUS = 20
_CORE_STD_RANGE = (0.3, 1.1)
_CORE_ANISOTROPY_RANGE = (0.75, 1.33)
_ORDER_SPACING_RANGE = (1.2, 7.0)
_ORDER_ENERGY_RANGE = (0.01, 0.3)
_ORDER_DECAY_RANGE = (0.2, 0.7)
_MAX_ORDER = 4

_WIDE_FRACTION_RANGE = (0.04, 0.7)
"""Uniform. The fraction of the transmitted light that is in the wide PSF."""
_HALO_RADIUS_RANGE = (1.5, 10.0)
_HALO_EXPONENT_RANGE = (0.8, 1.5)
_HALO_ANISOTROPY_RANGE = (0.6, 1.67)
_RAY_HARMONIC_COUNT = 10
_RAY_FREQUENCY_RANGE = (2, 40)
_RAY_STRENGTH_RANGE = (0.04, 0.35)
_RAY_LENGTH_RANGE = (20, 200)
_STREAK_FRACTION_RANGE = (0.06, 0.6)
_STREAK_WEIGHT_RANGE = (0.3, 1.0)
_MINOR_STREAK_WEIGHT_RANGE = (0.1, 1.0)
_STREAK_WIDTH_RANGE = (0.5, 2.5)
_STREAK_DIVERGENCE_RANGE = (0.002, 0.05)
_STREAK_LENGTH_RANGE = (4, 40)
_STREAK_EXPONENT_RANGE = (0.5, 1.1)
_FRINGE_PERIOD_RANGE = (8, 80)
_FRINGE_CONTRAST_RANGE = (0.02, 0.6)
_EDGE_FADE_SLOPE = 4

_TRANSMITTANCE_RANGE = (0.85, 1.0)
"""Relative to the reference's exposure. A capture does not reveal it, so it is narrow and left to fine-tuning."""
_LOG_TINT_STD = 0.015
_READ_NOISE_RANGE = (1e-4, 8e-3)
_FULL_WELL_RANGE = (1e3, 1e5)

_SHADING_GRID = (3, 4)
_LOG_SHADING_STD = 0.06
_GHOST_RANGE = (1e-4, 4e-3)


@dataclass(frozen=True)
class _Panel:
    """One panel: its (3, rows, columns) `core_kernel`, the real OTF of its wide PSF, and its noise's variance."""

    core_kernel: Tensor
    wide_otf: Tensor
    dark_variance: float
    variance_slope: float


class ProceduralPanels:
    """`PANEL_COUNT` panels for frames of one size. Each is a function of its index, and is built on first use.

    Args:
        frame: The frame size.
        margin: The width in pixels by which a scene exceeds the frame on each side, at least 20.
        device: The device of the scenes.
    """

    def __init__(self, frame: Size, margin: int, device: torch.device) -> None:
        self._frame = frame
        self._margin = margin
        self._device = device
        template = FlarePsf(frame).to(device).requires_grad_(False)
        self._wide_operator = template.build_operator(frame, margin)
        self._wide_shape = template.compute_kernel().shape[1:]
        self._get_panel = cache(self._build_panel)

    def simulate_signal(self, scenes: Tensor, indices: np.ndarray) -> Tensor:
        """Return the (N, 3, H, W) linear intensity on the sensor, neither clipped nor noisy.

        Args:
            scenes: (N, 3, H + 2 * margin, W + 2 * margin), in linear light.
            indices: (N,), the panel of each scene.
        """
        panels = [self._get_panel(int(index)) for index in indices]
        frame_shape = (self._frame.height, self._frame.width)
        core_kernels = torch.stack([panel.core_kernel for panel in panels])
        fft_shape = get_fft_shape(frame_shape, _CORE_RADIUS, core_kernels.shape[2:])
        cropped = F.pad(scenes, (_CORE_RADIUS - self._margin,) * 4)
        spectrum = torch.fft.rfft2(cropped, fft_shape) * compute_otf(core_kernels, fft_shape)
        core = compute_cropped_irfft2(spectrum, _CORE_RADIUS, frame_shape)

        wide_operator = replace(self._wide_operator, otf=torch.stack([panel.wide_otf for panel in panels]))
        return core + F.interpolate(wide_operator(scenes), frame_shape, mode="bilinear")

    def add_noise(self, signal: Tensor, indices: np.ndarray, random: np.random.Generator) -> Tensor:
        """Return the (N, 3, H, W) linear `signal` with `random` read and shot noise of the panels at `indices`."""
        panels = [self._get_panel(int(index)) for index in indices]
        # Demosaicing correlates the noise of neighbouring pixels, so part of it is drawn at half the resolution.
        parameters = np.array([[panel.dark_variance, panel.variance_slope, random.random()] for panel in panels])
        dark_variance, variance_slope, coarse_weight = copy_to_device(parameters.T, self._device)[..., None, None, None]
        generator = torch.Generator(self._device).manual_seed(int(random.integers(2**62)))
        count, _, height, width = signal.shape
        fine = torch.randn(signal.shape, generator=generator, device=self._device)
        coarse = torch.randn((count, 3, height // 2, width // 2), generator=generator, device=self._device)
        noise = fine.lerp(F.interpolate(coarse, (height, width), mode="bilinear"), coarse_weight)
        return signal.addcmul(noise, torch.addcmul(dark_variance, variance_slope, signal.clamp(0, 1)).sqrt_())

    def _build_panel(self, index: int) -> _Panel:
        random = np.random.default_rng((*self._frame, index))
        angle = random.uniform(0, pi)
        if random.random() < _ALIGNED_PROBABILITY:
            angle = random.choice([0, pi / 2]) + random.normal(0, _ALIGNED_ANGLE_STD)
        transmittance = sample_log_uniform(_TRANSMITTANCE_RANGE, random)
        gain = transmittance * np.exp(random.normal(0, _LOG_TINT_STD, (3, 1, 1)))
        wide_fraction = random.uniform(*_WIDE_FRACTION_RANGE)

        core_kernel = copy_to_device(gain * (1 - wide_fraction) * _sample_core_kernel(angle, random), self._device)
        wide_kernel = _sample_wide_kernel(self._wide_shape, angle, random, self._device)
        wide_kernel *= copy_to_device(gain * wide_fraction, self._device)
        # The kernel is point-symmetric, so its OTF is real.
        wide_otf = compute_otf(wide_kernel, self._wide_operator.fft_shape).real.clone()
        dark_variance = sample_log_uniform(_READ_NOISE_RANGE, random) ** 2
        return _Panel(core_kernel, wide_otf, dark_variance, 1 / sample_log_uniform(_FULL_WELL_RANGE, random))


def sample_flat_field(encoding: Encoding, random: np.random.Generator) -> FlatField:
    """Return a `random` smooth shading and a faint ghost, for a panel whose pixel values have `encoding`."""
    log_gain = random.normal(0, _LOG_SHADING_STD, _SHADING_GRID) + random.normal(0, _LOG_TINT_STD, (3, *_SHADING_GRID))
    ghost = sample_log_uniform(_GHOST_RANGE, random) * random.random((3, *_SHADING_GRID))
    return FlatField(np.exp(log_gain - log_gain.mean((1, 2), keepdims=True)), ghost, encoding)


def _sample_core_kernel(angle: float, random: np.random.Generator) -> np.ndarray:
    """Return a (3, 41, 41) kernel with a sum of 1 per colour. It is separable along the lattice's axes at `angle`."""
    y, x = np.mgrid[-_CORE_RADIUS : _CORE_RADIUS + 1, -_CORE_RADIUS : _CORE_RADIUS + 1]
    mean_std = sample_log_uniform(_CORE_STD_RANGE, random)
    orders = np.arange(-_MAX_ORDER, _MAX_ORDER + 1)[:, None, None, None]
    kernel = np.ones((3, *x.shape))
    for position in (x * cos(angle) + y * sin(angle), y * cos(angle) - x * sin(angle)):
        std = mean_std * sample_log_uniform(_CORE_ANISOTROPY_RANGE, random)
        centers = orders * sample_log_uniform(_ORDER_SPACING_RANGE, random) * _RELATIVE_WAVELENGTHS
        decay = sample_log_uniform(_ORDER_DECAY_RANGE, random) ** (np.abs(orders) - 1)
        energies = np.where(orders == 0, 1, sample_log_uniform(_ORDER_ENERGY_RANGE, random) * decay)
        kernel *= (energies * np.exp(-(((position - centers) / std) ** 2) / 2)).sum(0)
    return kernel / kernel.sum((1, 2), keepdims=True)


def _sample_wide_kernel(shape: torch.Size, angle: float, random: np.random.Generator, device: torch.device) -> Tensor:
    """Return a point-symmetric (3, *`shape`) kernel with a sum of 1 per colour, for a lattice at `angle`."""
    rows, columns = (torch.arange(side, device=device) - side // 2 for side in shape)
    edge_distance = 1 - torch.maximum(2 * rows[:, None].abs() / shape[0], 2 * columns.abs() / shape[1])
    fade = (_EDGE_FADE_SLOPE * edge_distance).clamp_max(1)
    dispersion = copy_to_device(_RELATIVE_WAVELENGTHS ** random.random(), device)

    def rotate_axes(rotation: float) -> tuple[Tensor, Tensor]:
        along = columns * cos(rotation) + rows[:, None] * sin(rotation)
        across = rows[:, None] * cos(rotation) - columns * sin(rotation)
        return along / dispersion, across / dispersion

    def normalize_kernel(kernel: Tensor) -> Tensor:
        faded = kernel * fade
        return faded / faded.sum((1, 2), keepdim=True)

    halo = normalize_kernel(_sample_halo(*rotate_axes(angle), random))
    streaks = torch.zeros_like(halo)
    for rank, degrees in enumerate(_STREAK_ANGLE_SETS[random.integers(len(_STREAK_ANGLE_SETS))]):
        weight = sample_log_uniform(_STREAK_WEIGHT_RANGE if rank < 2 else _MINOR_STREAK_WEIGHT_RANGE, random)
        streaks += weight * normalize_kernel(_sample_streak(*rotate_axes(angle + np.radians(degrees)), random))
    streaks /= streaks.sum((1, 2), keepdim=True)
    return halo.lerp(streaks, sample_log_uniform(_STREAK_FRACTION_RANGE, random))


def _sample_halo(along: Tensor, across: Tensor, random: np.random.Generator) -> Tensor:
    """Return an elliptical power law with faint rays, at the lattice coordinates `along` and `across`."""
    anisotropy = sample_log_uniform(_HALO_ANISOTROPY_RANGE, random)
    radius = torch.hypot(along * anisotropy, across)
    polar_angle = torch.atan2(across, along)
    log_rays = torch.zeros_like(radius)
    for _ in range(_RAY_HARMONIC_COUNT):
        frequency = 2 * round(sample_log_uniform(_RAY_FREQUENCY_RANGE, random))
        log_rays += torch.cos(frequency * polar_angle + random.uniform(0, 2 * pi))
    log_rays *= sample_log_uniform(_RAY_STRENGTH_RANGE, random)
    log_rays /= 1 + radius / sample_log_uniform(_RAY_LENGTH_RANGE, random)
    falloff = 1 + (radius / sample_log_uniform(_HALO_RADIUS_RANGE, random)) ** 2
    return falloff ** -sample_log_uniform(_HALO_EXPONENT_RANGE, random) * log_rays.exp()


def _sample_streak(along: Tensor, across: Tensor, random: np.random.Generator) -> Tensor:
    """Return a line through the origin in the direction `along`, which widens and fades, with coloured fringes."""
    width = sample_log_uniform(_STREAK_WIDTH_RANGE, random)
    local_width = width + sample_log_uniform(_STREAK_DIVERGENCE_RANGE, random) * along.abs()
    falloff = 1 + (along / sample_log_uniform(_STREAK_LENGTH_RANGE, random)) ** 2
    profile = falloff ** -sample_log_uniform(_STREAK_EXPONENT_RANGE, random)
    phase = 2 * pi * along / sample_log_uniform(_FRINGE_PERIOD_RANGE, random)
    fringes = 1 + sample_log_uniform(_FRINGE_CONTRAST_RANGE, random) * phase.cos()
    return profile * fringes * (-((across / local_width) ** 2) / 2).exp() / local_width
