"""The wide point spread function (PSF) of a panel that was calibrated on scenes with lamps.

A lamp is tens of times brighter than white, so it shows what ordinary scenes hide: thin streaks at any angle, which
cross the frame and bend away from its centre. The PSF is therefore parameterized by angle and logarithmic radius, and
applied in direction cosines, in which diffraction is shift-invariant.

It is evaluated on block means, at a working resolution that bounds its cost. Stored parameters are defined relative to
the constants in this module, so those are part of the file format.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil, log

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.geometry import Size
from .convolution import compute_cropped_irfft2, compute_otf, get_fft_shape
from .grids import blend_color_channels, resize_grid

MAX_WORKING_SIDE = 640
LAMP_QUANTILE_COUNT = 9
OUTSIDE_GRID = (7, 7)

_FOCAL_LENGTH = 0.8
"""Relative to the sensor's longer side. It is that of a phone's front camera, and too weakly observed to be fitted."""
_SUPPORT_RADIUS = 0.7
"""Relative to each side of the sensor."""
_EDGE_FADE_SLOPE = 4
_POLAR_GRIDS = ((12, 1), (8, 8), (16, 32), (24, 96), (8, 384))
"""The (radii, angles) of each level of the pyramid. The angles span half a turn, since the PSF is point-symmetric."""
_POLAR_SHAPE = (48, 384)
_COLOR_DIFFERENCE_GAIN = 0.4
_POWER_LAW_RADIUS = 3
"""In working pixels."""
_POWER_LAW_EXPONENT = -1.15
_CORE_SIDE = 11
_CORE_GAIN = 3
_CORE_EXPONENT = -2.5


def get_block_size(sensor: Size) -> int:
    """Return the side in pixels of one working pixel of `sensor`."""
    return ceil(max(sensor) / MAX_WORKING_SIDE)


def add_outside_light(scene: Tensor, light: Tensor, margin: int) -> Tensor:
    """Return the (N, 3, H, W) `scene` with the (C, *`OUTSIDE_GRID`) `light` added to the outer half of its `margin`.

    The light stands for all sources outside the frame, which are observed only through their flare.
    """
    height, width = scene.shape[2:]
    band_width = ceil(margin / 2)
    mask = scene.new_ones(height, width)
    mask[band_width:-band_width, band_width:-band_width] = 0
    return scene + resize_grid(light, (height, width), align_corners=True) * mask


@dataclass(frozen=True)
class FlareOperator:
    """A `FlarePsf` for frames of one size. Grids are as in `F.grid_sample`.

    Attributes:
        otf: (3, ...), the `rfft2` of the kernel.
        fft_shape: The FFT shape of `otf`.
        scene_shape: The (rows, columns) of a scene, the frame and its margin, at the working resolution.
        warp_grid: The position in the scene of each sample in direction cosines.
        unwarp_grid: The position in direction cosines of each working pixel of the frame.
    """

    otf: Tensor
    fft_shape: tuple[int, int]
    scene_shape: tuple[int, int]
    warp_grid: Tensor
    unwarp_grid: Tensor

    def __call__(self, scene: Tensor) -> Tensor:
        """Return the flare at the working resolution, for a (N, 3, H, W) `scene` with its margin at any resolution."""
        if scene.shape[2:] != self.scene_shape:
            scene = F.interpolate(scene, self.scene_shape, mode="area")
        # The warp shrinks the corners by half. Without this filter, it would skip part of a small lamp's energy.
        scene = scene[..., 1:, :] + scene[..., :-1, :]
        scene = (scene[..., 1:] + scene[..., :-1]) / 4
        warped = _sample_images(scene, self.warp_grid)
        spectrum = torch.fft.rfft2(warped, self.fft_shape) * self.otf
        return _sample_images(compute_cropped_irfft2(spectrum, 0, (warped.shape[2], warped.shape[3])), self.unwarp_grid)


class FlarePsf(nn.Module):
    """The wide PSF for `sensor`, and the statistics of the calibration scenes that synthesis reproduces.

    Attributes:
        block_size: The side of a working pixel, in pixels.
        log_light: (3, 1, 1), the logarithm of the kernel's sum.
        pyramid: (3, radii, angles) grids, whose sum is the logarithm of the kernel relative to a power law.
        log_core: (3, 11, 11), the logarithm of the core PSF relative to a power law.
        lamp_intensities: (`LAMP_QUANTILE_COUNT`,), evenly spaced quantiles of the lamps' intensity, where white is 1.
            They are all 1 if the pairs had no lamps.
        outside_light: (1, *`OUTSIDE_GRID`), the mean light outside the frame, relative to the frame's mean intensity.
        auto_exposure: (2,), the strength and the offset of `apply_auto_exposure`. Both are 0 for a locked exposure.
    """

    lamp_intensities: Tensor
    outside_light: Tensor
    auto_exposure: Tensor

    def __init__(self, sensor: Size) -> None:
        super().__init__()
        self.block_size = get_block_size(sensor)
        self._sensor = sensor
        self.log_light = nn.Parameter(torch.zeros(3, 1, 1))
        self.pyramid = nn.ParameterList(torch.zeros(3, *shape) for shape in _POLAR_GRIDS)
        self.log_core = nn.Parameter(torch.zeros(3, _CORE_SIDE, _CORE_SIDE))
        self.register_buffer("lamp_intensities", torch.ones(LAMP_QUANTILE_COUNT))
        self.register_buffer("outside_light", torch.zeros(1, *OUTSIDE_GRID))
        self.register_buffer("auto_exposure", torch.zeros(2))

    @property
    def has_lamps(self) -> bool:
        """Whether `lamp_intensities` were fitted. A large sensor gets this PSF also from pairs without lamps."""
        return bool(self.lamp_intensities.max() > 1)

    def compute_core_kernel(self) -> Tensor:
        """Return each colour's (3, 11, 11) core PSF, with a sum of 1. A negative tap would darken a lamp's edge."""
        offsets = torch.arange(_CORE_SIDE, device=self.log_core.device) - _CORE_SIDE // 2
        power_law = _CORE_EXPONENT * (offsets[:, None] ** 2 + offsets**2).log1p()
        logits = power_law + _CORE_GAIN * blend_color_channels(self.log_core, _COLOR_DIFFERENCE_GAIN)
        return logits.flatten(1).softmax(1).view_as(logits)

    def compute_kernel(self) -> Tensor:
        """Return the non-negative, point-symmetric (3, rows, columns) kernel at the working resolution."""
        radius_count, angle_count = _POLAR_SHAPE
        log_gain = torch.zeros_like(self.log_light)
        for level in self.pyramid:
            periodic = torch.cat([level, level[..., :1]], 2)
            log_gain = log_gain + resize_grid(periodic, (radius_count, angle_count + 1), align_corners=True)
        gain = blend_color_channels(log_gain, _COLOR_DIFFERENCE_GAIN).exp()

        polar_grid, envelope = _build_polar_grid(self._sensor, self.block_size, self.log_light.device)
        lower_half = F.grid_sample(gain[None], polar_grid, padding_mode="border", align_corners=True)[0] * envelope
        central_row = (lower_half[:, :1] + lower_half[:, :1].flip(2)) / 2
        kernel = torch.cat([lower_half[:, 1:].flip(1, 2), central_row, lower_half[:, 1:]], 1)
        return kernel * (self.log_light.exp() / kernel.sum((1, 2), keepdim=True))

    def build_operator(self, frame: Size, margin: int) -> FlareOperator:
        """Return the differentiable operator for scenes of the size `frame` plus `margin` pixels on each side."""
        kernel = self.compute_kernel()
        scene_shape, warp_grid, unwarp_grid = _build_warp_grids(
            self._sensor, self.block_size, frame, margin, kernel.device
        )
        rows, columns = get_fft_shape(warp_grid.shape[1:3], 0, kernel.shape[1:])
        fft_shape = (max(rows, kernel.shape[1] + 1), max(columns, kernel.shape[2] + 1))
        return FlareOperator(compute_otf(kernel, fft_shape), fft_shape, scene_shape, warp_grid, unwarp_grid)


def _sample_images(images: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False)


@lru_cache(4)
def _build_polar_grid(sensor: Size, block_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the polar coordinates in -1..1 of the kernel's lower half, and the power law that fades at its edge."""
    half_width, half_height = (ceil(_SUPPORT_RADIUS * side / block_size) for side in sensor)
    y = torch.arange(half_height + 1.0, device=device)[:, None]
    x = torch.arange(-half_width, half_width + 1.0, device=device)
    radius = torch.hypot(y, x)
    log_radius = (radius / _POWER_LAW_RADIUS).log1p() / log(1 + max(half_width, half_height) / _POWER_LAW_RADIUS)
    grid = 2 * torch.stack([torch.atan2(y, x) / torch.pi, log_radius], 2) - 1
    edge_distance = 1 - torch.maximum(y / (half_height + 1), x.abs() / (half_width + 1))
    fade = (_EDGE_FADE_SLOPE * edge_distance).clamp_max(1)
    return grid[None], fade * (1 + (radius / _POWER_LAW_RADIUS) ** 2) ** _POWER_LAW_EXPONENT


@lru_cache(4)
def _build_warp_grids(
    sensor: Size, block_size: int, frame: Size, margin: int, device: torch.device
) -> tuple[tuple[int, int], Tensor, Tensor]:
    """Return the `scene_shape`, `warp_grid` and `unwarp_grid` of a `FlareOperator`."""
    # Lengths are (x, y) in working pixels, and positions are relative to the centre.
    focal_length = _FOCAL_LENGTH * max(*sensor, *frame) / block_size
    frame_extent = torch.tensor(frame, device=device) / block_size
    scene_extent = frame_extent + 2 * margin / block_size
    scene_counts = scene_extent.ceil()
    warped_counts = (scene_extent / (1 + (scene_extent / 2 / focal_length) ** 2).sqrt()).ceil()

    def build_positions(extent: Tensor) -> Tensor:
        x, y = ((torch.arange(ceil(side), device=device) + 0.5) / ceil(side) * side - side / 2 for side in extent)
        return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)[None]

    def compute_squared_radius(positions: Tensor) -> Tensor:
        return (positions / focal_length).square().sum(3, keepdim=True)

    cosines = build_positions(warped_counts)
    scene_positions = cosines / (1 - compute_squared_radius(cosines)).clamp_min(1e-3).sqrt()
    # The anti-aliasing filter shortens each side of the scene by one sample.
    warp_grid = 2 * scene_positions / (scene_extent * (1 - 1 / scene_counts))
    positions = build_positions(frame_extent)
    unwarp_grid = 2 * positions / (1 + compute_squared_radius(positions)).sqrt() / warped_counts
    return (int(scene_counts[1]), int(scene_counts[0])), warp_grid, unwarp_grid
