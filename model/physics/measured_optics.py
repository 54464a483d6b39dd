"""Optics whose point spread function (PSF) was measured, or computed from the panel's aperture.

The measured PSF is one more additive term. Without calibration pairs it is the only one. With pairs, the terms of
`Optics` are fitted as its correction: the signed core PSF changes its centre, and the far PSF adds the faint haze that
a measurement loses in its noise.
"""

from dataclasses import dataclass, fields
from math import log

import torch
from torch import Tensor, nn

from ...core.geometry import Size
from .convolution import PsfOperator
from .field_convolution import FieldConvolution
from .optics import Optics

_NO_LIGHT = -30.0
"""A `log_light` whose light is far below the resolution of float32."""
_INITIAL_CORRECTION_FRACTION = 0.05
"""Of the light that a fit's initialization gives each term of the far PSF."""


@dataclass(frozen=True, kw_only=True)
class MeasuredPsfOperator(PsfOperator):
    """A `PsfOperator` whose core PSF includes the measured PSF.

    Attributes:
        convolve_measured: The convolution with the measured PSF.
        transmittance: (3, 1, 1), the factor on its result.
        has_correction: Whether the other terms carry any light. Otherwise their convolutions are skipped.
    """

    convolve_measured: FieldConvolution
    transmittance: Tensor
    has_correction: bool

    def apply_core_psf(self, scene: Tensor) -> Tensor:
        """Return the (N, 3, H, W) convolution of `scene` with the measured PSF and the core PSF."""
        blurred = self.convolve_measured(scene) * self.transmittance
        return blurred + super().apply_core_psf(scene) if self.has_correction else blurred

    def apply_far_psf(self, scene: Tensor, extent_offset: Tensor | float = 0) -> Tensor:
        """Return the (N, 3, H, W) convolution of `scene` with the far PSF. `extent_offset` adds to `margin_extent`."""
        if self.has_correction:
            return super().apply_far_psf(scene, extent_offset)
        return scene.new_zeros(len(scene), 3, self.frame.height, self.frame.width)


class MeasuredOptics(Optics):
    """The measured PSF and its correction. Call `remove_correction` or, in a fit, `finish_initialization`.

    Args:
        sensor: The sensor's size.
        margin: As in `Optics`.
        kernels: (K, 1 or 3, rows, columns) with odd sides. Each plane sums to 1, and is centred on its middle sample.
        positions: (K, 2), the x and y of each kernel as fractions of the sensor's width and height.

    Attributes:
        measured_kernels: The `kernels`.
        measured_positions: The `positions`.
        measured_gain: (3, 1), the fraction of the light in the measured PSF, relative to `level`.
        has_correction: Whether the terms of `Optics` are in use.
    """

    measured_kernels: Tensor
    measured_positions: Tensor
    has_correction: Tensor

    def __init__(self, sensor: Size, margin: int | None, kernels: Tensor, positions: Tensor) -> None:
        super().__init__(sensor, margin)
        self.register_buffer("measured_kernels", kernels)
        self.register_buffer("measured_positions", positions)
        self.register_buffer("has_correction", torch.tensor(True))
        self.measured_gain = nn.Parameter(torch.ones(3, 1))
        self._convolutions: dict[int, tuple[tuple[Size, torch.device], FieldConvolution]] = {}

    @torch.no_grad()
    def remove_correction(self, transmittance: Tensor) -> None:
        """Make the measured PSF the only term, with the (3,) `transmittance`."""
        for log_light in self._list_log_lights():
            log_light.fill_(_NO_LIGHT)
        self._set_measured_light(transmittance)
        self.has_correction.fill_(False)

    @torch.no_grad()
    def finish_initialization(self) -> None:
        """Move nearly all the light that a fit's initialization has distributed into the measured PSF."""
        transmittance = self.level * self.colour.sum(1)
        for log_light in self._list_log_lights():
            transmittance += (1 - _INITIAL_CORRECTION_FRACTION) * log_light.exp().flatten()
            log_light.add_(log(_INITIAL_CORRECTION_FRACTION))
        self._set_measured_light(transmittance)

    def list_color_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that are proportional to the light of the core PSF, with the output colour first."""
        return [self.colour, self.measured_gain]

    def compute_measured_psf(self) -> Tensor:
        """Return the (3, rows, columns) measured PSF, averaged over its positions, times its transmittance."""
        return self._compute_transmittance() * self.measured_kernels.mean(0)

    def build_psf_operator(self, frame: Size) -> PsfOperator:
        """Return the differentiable operator that convolves scenes of the frame size `frame` with the current PSF."""
        correction = super().build_psf_operator(frame)
        return MeasuredPsfOperator(
            **{field.name: getattr(correction, field.name) for field in fields(correction)},
            convolve_measured=self._get_convolution(frame, block_size=1),
            transmittance=self._compute_transmittance(),
            has_correction=bool(self.has_correction),
        )

    def apply_core_to_blocks(self, frame: Tensor, block_size: int) -> Tensor:
        """Approximate the measured and the core PSF on `frame`, (N, 3, rows, columns) means of `block_size` blocks."""
        convolve = self._get_convolution(Size.from_shape(frame.shape[2:]), block_size)
        return super().apply_core_to_blocks(frame, block_size) + convolve(frame) * self._compute_transmittance()

    def _compute_transmittance(self) -> Tensor:
        return self.level * self.measured_gain[..., None]

    def _set_measured_light(self, transmittance: Tensor) -> None:
        self.colour.zero_()
        self.level.copy_(transmittance.mean())
        self.measured_gain.copy_(transmittance[:, None] / self.level)

    def _list_log_lights(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.named_parameters() if name.endswith("log_light")]

    def _get_convolution(self, frame: Size, block_size: int) -> FieldConvolution:
        """The kernels are constant, so the last convolution of each `block_size` is kept for the next step of a fit."""
        kernels = self.measured_kernels
        key = (frame, kernels.device)
        if block_size not in self._convolutions or self._convolutions[block_size][0] != key:
            if block_size > 1:
                kernels = _bin_axis(_bin_axis(kernels, block_size).mT, block_size).mT
            self._convolutions[block_size] = (key, FieldConvolution(kernels, self.measured_positions, frame))
        return self._convolutions[block_size][1]


def _bin_axis(kernels: Tensor, block_size: int) -> Tensor:
    """Convert the last axis of `kernels` from offsets between pixels to offsets between blocks of `block_size`."""
    radius = kernels.shape[-1] // 2
    block_radius = -(-radius // block_size)
    pixel_offsets = torch.arange(-radius, radius + 1, device=kernels.device)
    block_offsets = torch.arange(-block_radius, block_radius + 1, device=kernels.device)
    return kernels @ (1 - (pixel_offsets[:, None] / block_size - block_offsets).abs()).clamp_min(0)
