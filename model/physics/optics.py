"""The learnable parameters of a panel's point spread function (PSF).

The PSF has two parts. The core PSF is small, mixes the colours and varies over the frame. The far PSF, which causes
glare, is as wide as the frame: a sum of non-negative lobes of different extents. A scene is the frame plus a margin on
each side, since light from just outside the frame also causes glare. Shapes are (rows, columns).

Stored parameters are defined relative to the gains in this module, so those are part of the file format.
"""

from functools import lru_cache
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...core.geometry import Size
from .convolution import (
    CORE_FFT_SIDE,
    CORE_TILE_HALO,
    CORE_TILE_SIDE,
    PsfOperator,
    apply_color_matrix,
    build_margin_mask,
    compute_cropped_irfft2,
    compute_otf,
    compute_tile_otfs,
    get_fft_shape,
)
from .flare import FlarePsf
from .grids import COLOR_MEAN_GAIN, blend_color_channels, build_interpolation_matrix, resize_grid

_CORE_SHAPE = (11, 33)
_DRIFT_SHAPE = (7, 33)
_DRIFT_GAIN = 0.3
_POLYNOMIAL_TERM_COUNT = 7
_CORE_SHADING_GRID = (17, 33)
_MIN_LIGHT = 1e-6

_NEAR_LOBE_SHAPE = (49, 129)
_ARM_THICKNESS = 9
"""Of the lobes along the PSF's central row and column, in pixels."""
_MIDDLE_LOBE_GRID = (81, 113)
_WIDE_LOBE_GRID = (17, 33)
_LOBE_COLOR_DIFFERENCE_GAIN = 0.4

_INITIAL_MARGIN_EXTENT = (0.5, 0.5, 0.1, 0.1)
_SHADING_GRID = (33, 33)
_SHADING_GAIN = 0.5
_SHADING_COLOR_DIFFERENCE_GAIN = 0.3


class Lobe(nn.Module):
    """One term of the far PSF: a non-negative, point-symmetric kernel of the shape `support`.

    Attributes:
        log_shape: (3, rows, columns), the logarithm of the unnormalized kernel, on a grid of at most `grid_shape`.
        log_light: (3, 1, 1), the logarithm of the kernel's sum.
    """

    def __init__(self, support: tuple[int, int], grid_shape: tuple[int, int]) -> None:
        super().__init__()
        self.support = support
        self.log_shape = nn.Parameter(torch.zeros(3, min(grid_shape[0], support[0]), min(grid_shape[1], support[1])))
        self.log_light = nn.Parameter(torch.zeros(3, 1, 1))

    def forward(self) -> Tensor:
        """Return the (3, *`support`) kernel."""
        return self._normalize_kernel(resize_grid(self._compute_grid(), self.support, align_corners=True))

    def compute_block_kernel(self, block_size: int, shape: tuple[int, int]) -> Tensor:
        """Return the (3, *`shape`) kernel for an image of means over blocks with the side `block_size`."""
        grid = self._compute_grid()
        row_matrix = _build_binning_matrix(grid.shape[1], self.support[0], block_size, shape[0], grid.device)
        column_matrix = _build_binning_matrix(grid.shape[2], self.support[1], block_size, shape[1], grid.device)
        return self._normalize_kernel(row_matrix.T @ grid @ column_matrix)

    def compute_inverse_square_profile(self, radius: float) -> Tensor:
        """Return a `log_shape` that falls with the square of the distance from the centre, beyond `radius` pixels."""
        height, width = self.support
        _, row_count, column_count = self.log_shape.shape
        y = torch.linspace(-height / 2, height / 2, row_count, device=self.log_shape.device)
        x = torch.linspace(-width / 2, width / 2, column_count, device=self.log_shape.device)
        return -(1 + (y[:, None] ** 2 + x**2) / radius**2).log() / COLOR_MEAN_GAIN

    def _compute_grid(self) -> Tensor:
        grid = blend_color_channels(self.log_shape, _LOBE_COLOR_DIFFERENCE_GAIN).exp()
        # Each lobe fades out towards its edge, so that the sum of the lobes has no discontinuity.
        row_window = _build_hann_window(grid.shape[1], grid.device)
        column_window = _build_hann_window(grid.shape[2], grid.device)
        grid = grid * (row_window[:, None] * column_window).sqrt()
        return grid + grid.flip(1, 2)

    def _normalize_kernel(self, kernel: Tensor) -> Tensor:
        return kernel * (self.log_light.exp() / kernel.sum((1, 2), keepdim=True))


class Optics(nn.Module):
    """The PSF of a panel in front of a sensor.

    Args:
        sensor: The sensor's size.
        margin: The width of a scene's margin in pixels. The default is 5/64 of the sensor's longer side.

    Attributes:
        level: The approximate fraction of the light in the core PSF. It scales the core's parameters.
        colour: (3 out, 3 in), the sums of the core PSF's kernels, relative to `level`.
        core_slopes: The zero-sum part of the core PSF, as vertical and horizontal cumulative sums.
        drift_slopes: The same for the core's spatial variation: a kernel per polynomial term of the position.
        core_shading: (1, 17, 33), the logarithm of the core PSF's gain over the frame. A panel's layers have depth,
            so the fraction of the light that passes them undiffracted depends on the angle of incidence.
        lobes: The terms of the far PSF: `near` around the centre, the arms `row` and `column`, and the smooth `middle`
            and `wide`.
        far_colour: (3, 3), the colour matrix before the far PSF. A colour filter also passes some light of the
            neighbouring colours, and a tinted panel changes that balance.
        shift: The offset of the far PSF's centre in pixels, down and right. Inserting the panel moves the image a
            little.
        reach: The lit fraction of the top, bottom, left and right margin.
        source_shading: The polynomial coefficients of the logarithmic gain before the far PSF, which accounts for the
            vignetting of the reference.
        sink_shading: The same after the far PSF, for the vignetting of the glare.
        flare: The wide PSF of a panel that was calibrated on lamps, or None. It replaces `lobes`, `shift`, `reach`
            and `core_slopes`.
    """

    level: Tensor

    def __init__(self, sensor: Size, margin: int | None = None) -> None:
        super().__init__()
        self.margin = margin or max(CORE_TILE_HALO, max(sensor) * 5 // 128 * 2)
        self.register_buffer("level", torch.ones(()))
        self.colour = nn.Parameter(torch.eye(3))
        self.core_slopes = nn.Parameter(torch.zeros(2, 3, 3, *_CORE_SHAPE))
        self.drift_slopes = nn.Parameter(torch.zeros(2, _POLYNOMIAL_TERM_COUNT, 3, *_DRIFT_SHAPE))
        self.core_shading = nn.Parameter(torch.zeros(1, *_CORE_SHADING_GRID))

        height = _round_up_to_odd(sensor.height - 1)
        width = _round_up_to_odd(sensor.width - 1)
        self.far_support = (height, width)
        near_support = (min(_NEAR_LOBE_SHAPE[0], height), min(_NEAR_LOBE_SHAPE[1], width))
        row_support = (_ARM_THICKNESS, width)
        column_support = (height, _ARM_THICKNESS)
        middle_support = (_round_up_to_odd(height * 5 // 8), _round_up_to_odd(width * 7 // 16))
        self.lobes = nn.ModuleDict(
            {
                "near": Lobe(near_support, near_support),
                "row": Lobe(row_support, row_support),
                "column": Lobe(column_support, column_support),
                "middle": Lobe(middle_support, _MIDDLE_LOBE_GRID),
                "wide": Lobe(self.far_support, _WIDE_LOBE_GRID),
            }
        )
        self.far_colour = nn.Parameter(torch.eye(3))
        self.shift = nn.Parameter(torch.zeros(2))
        self.reach = nn.Parameter(torch.tensor(_INITIAL_MARGIN_EXTENT))
        self.source_shading = nn.Parameter(torch.zeros(3, _POLYNOMIAL_TERM_COUNT))
        self.sink_shading = nn.Parameter(torch.zeros(3, _POLYNOMIAL_TERM_COUNT))
        self.flare: FlarePsf | None = None
        self._sensor = sensor

    @property
    def expects_lamps(self) -> bool:
        """Whether the PSF is known well enough, and meant, for scenes with lamps that are far brighter than white."""
        return self.flare is not None and self.flare.has_lamps

    def enable_flare(self) -> FlarePsf:
        """Replace the lobes of the far PSF with a new wide PSF, and return that."""
        self.lobes.clear()
        self.flare = FlarePsf(self._sensor)
        return self.flare

    @property
    def lobes_by_name(self) -> dict[str, Lobe]:
        """The items of `lobes`, with their type."""
        return {name: cast(Lobe, lobe) for name, lobe in self.lobes.items()}

    @property
    def broad_lobes(self) -> list[Lobe]:
        """The lobes that are smooth and cover a large part of the frame."""
        return [self.lobes_by_name["middle"], self.lobes_by_name["wide"]]

    def compute_core_psf(self) -> Tensor:
        """Return the core PSF averaged over the frame, as (3 out, 3 in, 11, 33)."""
        if self.flare:
            kernel = pad_centered(self.flare.compute_core_kernel(), _CORE_SHAPE)
            return self.level * self.colour[..., None, None] * kernel[:, None]
        taps = _build_hann_window(3, self.level.device) / 2
        unit_kernel = pad_centered(taps[:, None] * taps, _CORE_SHAPE)
        return self.level * (self.colour[..., None, None] * unit_kernel + _compute_zero_sum_kernel(self.core_slopes))

    def compute_drift_psf(self) -> Tensor:
        """Return the kernel that each polynomial term of the position adds to each colour's core, as (7, 3, 7, 33)."""
        return _DRIFT_GAIN * self.level * _compute_zero_sum_kernel(self.drift_slopes)

    def compute_drift_weights(self, frame: Size) -> Tensor:
        """Return the (7, tile rows, tile columns) weight of each kernel of `compute_drift_psf` in `frame`'s tiles."""
        width, height = frame.pad_to_multiple(CORE_TILE_SIDE)
        return _build_polynomial_terms(height // CORE_TILE_SIDE, width // CORE_TILE_SIDE, self.level.device)

    def compute_core_gain(self, shape: tuple[int, int]) -> Tensor:
        """Return the (1, *`shape`) gain of the core PSF over the frame. Its geometric mean is 1."""
        log_gain = self.core_shading - self.core_shading.mean()
        return resize_grid(log_gain, shape, align_corners=True).exp()

    def compute_uniform_gain(self, shape: tuple[int, int]) -> Tensor:
        """Return the (3, *`shape`) factor by which `core_shading` changes the image of a uniform white scene."""
        core_light = self.level * self.colour.sum(1)[:, None, None]
        far_light = sum(lobe.log_light.exp() for lobe in self.lobes_by_name.values())
        total_light = core_light + far_light * self.far_colour.sum(1)[:, None, None]
        core_fraction = (core_light / total_light.clamp_min(_MIN_LIGHT)).clamp(0, 1)
        return 1 + core_fraction * (self.compute_core_gain(shape) - 1)

    def compute_far_psf(self) -> Tensor:
        """Return the far PSF as (3, rows, columns), with the sensor's sides rounded down to odd numbers.

        With `flare`, it is that PSF's kernel, at the working resolution.
        """
        if self.flare:
            return self.flare.compute_kernel()
        psf = torch.zeros_like(self.level)
        for lobe in self.lobes.values():
            psf = psf + pad_centered(lobe(), self.far_support)
        return psf

    def build_psf_operator(self, frame: Size) -> PsfOperator:
        """Return the differentiable operator that convolves scenes of the frame size `frame` with the current PSF."""
        frame_shape = (frame.height, frame.width)
        scene_shape = (frame.height + 2 * self.margin, frame.width + 2 * self.margin)

        core_fft_shape = (CORE_FFT_SIDE, CORE_FFT_SIDE)
        flare = self.flare.build_operator(frame, self.margin) if self.flare else None
        far_fft_shape = flare.fft_shape if flare else get_fft_shape(frame_shape, self.margin, self.far_support)
        return PsfOperator(
            frame=frame,
            margin=self.margin,
            core_otf=compute_otf(self.compute_core_psf(), core_fft_shape),
            tile_otfs=compute_tile_otfs(self.compute_drift_psf(), self.compute_drift_weights(frame)),
            core_gain=self.compute_core_gain(frame_shape),
            far_otf=flare.otf if flare else self._compute_far_otf(far_fft_shape),
            far_fft_shape=far_fft_shape,
            far_color_matrix=self.far_colour,
            margin_extent=self.reach,
            pre_shading=_compute_shading(self.source_shading, _SHADING_GRID if flare else scene_shape),
            post_shading=_compute_shading(self.sink_shading, _SHADING_GRID if flare else frame_shape),
            flare=flare,
        )

    def _compute_far_otf(self, fft_shape: tuple[int, int]) -> Tensor:
        device = self.level.device
        vertical_shift = _compute_shift_spectrum(torch.fft.fftfreq(fft_shape[0], device=device), self.shift[0])
        horizontal_shift = _compute_shift_spectrum(torch.fft.rfftfreq(fft_shape[1], device=device), self.shift[1])
        return compute_otf(self.compute_far_psf(), fft_shape) * (vertical_shift[:, None] * horizontal_shift)

    def get_block_margin(self, block_size: int) -> int:
        """Return the margin's width in blocks of `block_size` pixels, rounded up."""
        return -(-self.margin // block_size)

    def apply_psf_to_blocks(self, scene: Tensor, block_size: int) -> Tensor:
        """Approximate the PSF on block means, at a small fraction of the cost of the full resolution.

        Args:
            scene: (N, 3, rows, columns), the means of blocks in linear light, with a margin of `get_block_margin`.
            block_size: The side of a block in pixels.

        Returns:
            The block means after the PSF, without the margin.
        """
        margin = self.get_block_margin(block_size)
        frame = scene[..., margin:-margin, margin:-margin]
        frame_shape = (frame.shape[2], frame.shape[3])
        kernel_shape = (_round_up_to_odd(frame_shape[0] + 1), _round_up_to_odd(frame_shape[1] + 1))
        far_psf = torch.zeros_like(self.level)
        for lobe in self.lobes_by_name.values():
            far_psf = far_psf + lobe.compute_block_kernel(block_size, kernel_shape)

        vertical_extent, horizontal_extent = self.reach.chunk(2)
        row_mask = self._build_block_mask(frame_shape[0], block_size, vertical_extent)
        column_mask = self._build_block_mask(frame_shape[1], block_size, horizontal_extent)
        scene_shape = (len(row_mask), len(column_mask))
        pre_shading = _compute_shading(self.source_shading, scene_shape) * row_mask[:, None] * column_mask
        source = apply_color_matrix(self.far_colour, scene) * pre_shading

        fft_shape = get_fft_shape(frame_shape, margin, kernel_shape)
        spectrum = torch.fft.rfft2(source, fft_shape) * compute_otf(far_psf, fft_shape)
        glare = compute_cropped_irfft2(spectrum, margin, frame_shape)
        direct = self.apply_core_to_blocks(frame, block_size)
        return direct + glare * _compute_shading(self.sink_shading, frame_shape)

    def apply_core_to_blocks(self, frame: Tensor, block_size: int) -> Tensor:
        """Approximate the core PSF on `frame`, (N, 3, rows, columns) means of blocks with the side `block_size`."""
        core_gain = self.compute_core_gain((frame.shape[2], frame.shape[3]))
        return apply_color_matrix(self.level * self.colour, frame) * core_gain

    def list_color_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that are proportional to the light of the core PSF, with the output colour first."""
        return [self.colour]

    def finish_initialization(self) -> None:
        """Let a subclass redistribute the light that a fit's initialization has given to the core and far PSF."""

    def _build_block_mask(self, block_count: int, block_size: int, margin_extent: Tensor) -> Tensor:
        """Return the block means of `build_margin_mask` for a frame that is `block_count` blocks long."""
        mask = build_margin_mask(block_count * block_size, self.margin, margin_extent)
        padding = -self.margin % block_size
        return F.avg_pool1d(F.pad(mask, (padding, padding))[None], block_size)[0]


def _round_up_to_odd(value: int) -> int:
    return value | 1


def _build_hann_window(length: int, device: torch.device) -> Tensor:
    """Return a symmetric Hann window of `length` positive values."""
    return torch.hann_window(length + 2, periodic=False, device=device)[1:-1]


@lru_cache(32)
def _build_binning_matrix(
    cell_count: int, support: int, block_size: int, bin_count: int, device: torch.device
) -> Tensor:
    """Return the (cell_count, bin_count) matrix that maps one axis of a lobe's grid to a kernel between blocks."""
    pixel_offsets = torch.arange(support, device=device) - support // 2
    block_offsets = torch.arange(bin_count, device=device) - bin_count // 2
    weights = (1 - (pixel_offsets[:, None] / block_size - block_offsets).abs()).clamp_min(0)
    if cell_count == support:
        return weights
    return build_interpolation_matrix(cell_count, support, True, device) @ weights


def _build_polynomial_terms(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return (7, row_count, column_count) low-order polynomials of the position, each with a mean of zero."""
    rows = (torch.arange(row_count, device=device) + 0.5) * 2 / row_count - 1
    columns = (torch.arange(column_count, device=device) + 0.5) * 2 / column_count - 1
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    # The last two are Legendre polynomials, which are orthogonal to the others.
    terms = torch.stack([x, y, x * x, y * y, x * y, x**3 - 0.6 * x, y * (x * x - 1 / 3)])
    return terms - terms.mean((1, 2), keepdim=True)


def _compute_shading(coefficients: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return the (3, *shape) gain whose logarithm is the polynomial with the (3, 7) `coefficients`."""
    coefficients = blend_color_channels(coefficients, _SHADING_COLOR_DIFFERENCE_GAIN)
    log_gain = torch.einsum("cp,pij->cij", coefficients, _build_polynomial_terms(*_SHADING_GRID, coefficients.device))
    return resize_grid((_SHADING_GAIN * log_gain).exp(), shape, align_corners=True)


def pad_centered(kernel: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return `kernel`, whose sides are odd, padded with zeros or cropped to the odd `shape` around its centre."""
    vertical = (shape[0] - kernel.shape[-2]) // 2
    horizontal = (shape[1] - kernel.shape[-1]) // 2
    return F.pad(kernel, (horizontal, horizontal, vertical, vertical))


def _compute_shift_spectrum(frequencies: Tensor, shift_pixels: Tensor) -> Tensor:
    """Return the spectrum of a sub-pixel shift. It falls to zero at the Nyquist frequency, where it would ring."""
    return torch.polar(1 - (2 * frequencies) ** 8, -2 * torch.pi * frequencies * shift_pixels)


def _compute_zero_sum_kernel(cumulative_sums: Tensor) -> Tensor:
    """Return a zero-sum kernel from its vertical and horizontal cumulative sums, which are stacked on axis 0.

    Differencing whitens a photograph's spectrum, so with this parameterization all frequencies converge equally fast.
    """
    vertical = F.pad(cumulative_sums[0, ..., 1:, :], (0, 0, 1, 1)).diff(dim=-2)
    horizontal = F.pad(cumulative_sums[1, ..., 1:], (1, 1)).diff(dim=-1)
    return vertical + horizontal
