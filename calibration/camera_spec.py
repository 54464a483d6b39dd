"""`CameraSpec`: a panel model from what an optics team has, a point spread function (PSF) and sensor data."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from ..artifacts.headers import PsfRecord
from ..artifacts.lineage import replace_invalid_utf8
from ..core.errors import ImageError, UnderglassError
from ..core.geometry import Size
from ..data.pairs import MIN_SENSOR_SIDE
from ..imaging.color.transfer import Encoding
from ..model.physics.measured_optics import MeasuredOptics
from ..model.physics.optics import pad_centered
from ..model.physics.panel_model import PanelModel
from ..synthesis.simulator import MAX_SYNTHESIS_PIXELS
from .aperture import Aperture
from .psf_files import MAX_PSF_SIDE, PsfSamples, load_kernel

# These give about the noise that was fitted for the shipped panel `toled`.
DEFAULT_FULL_WELL = 6000
DEFAULT_READ_NOISE = 10

_MAX_POSITION_COUNT = 25
_MAX_SAMPLE_COUNT = 3 * MAX_PSF_SIDE**2
_MAX_TRANSMITTANCE = 4
"""A capture may be exposed longer than its reference."""
_MIN_TRANSMITTANCE = 0.001


@dataclass(frozen=True)
class CameraSpec:
    """What is known of a camera behind a panel without calibration pairs. `calibrate` and `adapt` take it.

    Pairs determine the transmittance and the noise, so with pairs those three attributes must be None.

    Attributes:
        psf: A measured PSF in linear light at the sensor's pixel pitch: an array of shape (H, W), (H, W, 3) or
            (3, H, W), or a .npy, .exr or TIFF file. Or a mapping to such PSFs from the sensor pixel (x, y) at which
            each was measured. Or an `Aperture`, from which the PSF is computed. Each colour is normalized to sum to 1.
        sensor: The sensor's width and height in pixels, by default those of the pairs.
        transmittance: The brightness of a capture relative to the restored image: one number, or one each for red,
            green and blue. The default is 1, for a camera whose exposure and white balance compensate for the panel.
        full_well: The electrons that a pixel collects at white, which set the shot noise. The default is 6000, and
            infinity turns all noise off.
        read_noise: The standard deviation of the noise in the dark, in electrons. The default is 10.
        center_on_peak: Whether a measured PSF's origin is its brightest pixel, and not the array's centre.
    """

    psf: PsfSamples | Mapping[tuple[float, float], PsfSamples] | Aperture
    sensor: tuple[int, int] | None = None
    transmittance: float | tuple[float, float, float] | None = None
    full_well: float | None = None
    read_noise: float | None = None
    center_on_peak: bool = False


class PsfModelBuilder:
    """Checks a `CameraSpec`, and builds its optics or its complete panel model. The PSFs are loaded on first use.

    Args:
        spec: The user's description.
        pair_size: The size of the calibration pairs, or None if there are none.

    Attributes:
        sensor: The sensor's size.

    Raises:
        UnderglassError: An attribute of `spec` is missing, out of range, or conflicts with the pairs.
    """

    def __init__(self, spec: CameraSpec, pair_size: Size | None) -> None:
        self._spec = spec
        self.sensor = _resolve_sensor(spec.sensor, pair_size)
        self._sensor_options = _list_sensor_options(spec)
        if pair_size and self._sensor_options:
            raise UnderglassError(f"{self._sensor_options[0]} conflicts with the pairs, which determine it; omit it")
        self._psfs = list(spec.psf.values()) if isinstance(spec.psf, Mapping) else [spec.psf]
        self._positions = list(spec.psf) if isinstance(spec.psf, Mapping) else []
        if isinstance(spec.psf, Mapping):
            _check_positions(self._positions, self.sensor)

    def build_optics(self) -> MeasuredOptics:
        """Return new optics for a fit to refine. Raises `UnderglassError` for an invalid PSF or aperture."""
        positions = torch.tensor(self._positions or [(0, 0)]).add(0.5) / torch.tensor(self.sensor)
        return MeasuredOptics(self.sensor, None, self._kernels, positions)

    def build_model(self, encoding: Encoding) -> PanelModel:
        """Return the frozen panel model without pairs, for pixel values in `encoding`. Raises like `build_optics`."""
        spec = self._spec
        optics = self.build_optics()
        transmittance = 1 if spec.transmittance is None else spec.transmittance
        optics.remove_correction(torch.tensor(transmittance, dtype=torch.float32).expand(3))
        model = PanelModel(self.sensor, encoding, optics=optics).requires_grad_(False)
        full_well = spec.full_well or DEFAULT_FULL_WELL
        read_noise = DEFAULT_READ_NOISE if spec.read_noise is None else spec.read_noise
        model.noise.variance.copy_(torch.tensor([[(read_noise / full_well) ** 2], [1 / full_well]]))
        return model

    def compute_checksum(self) -> int:
        """Return a CRC-32 of everything that `build_model` depends on. Raises like `build_optics`."""
        return zlib.crc32(self._kernels.numpy().data, zlib.crc32(" ".join(self.describe().options).encode()))

    def describe(self) -> PsfRecord:
        """Return the record for the panel model's header."""
        psf = self._spec.psf
        options = [f"--psf-position {x:g},{y:g}" for x, y in self._positions]
        if isinstance(psf, Aperture):
            options += psf.list_options()
        elif self._spec.center_on_peak:
            options.append("--center-psf")
        sources = [source.mask if isinstance(source, Aperture) else source for source in self._psfs]
        return PsfRecord(
            source="aperture" if isinstance(psf, Aperture) else "measurement",
            files=tuple(
                "" if isinstance(path, np.ndarray) else replace_invalid_utf8(Path(path).name) for path in sources
            ),
            options=(*options, f"--sensor {self.sensor}", *self._sensor_options),
        )

    @cached_property
    def _kernels(self) -> torch.Tensor:
        """(K, 1 or 3, rows, columns), each padded to the largest."""
        kernels: list[np.ndarray] = []
        shape = np.ones(3, int)
        for psf in self._psfs:
            if isinstance(psf, Aperture):
                kernels.append(psf.compute_kernel(self.sensor))
            else:
                kernels.append(load_kernel(psf, self.sensor, center_on_peak=self._spec.center_on_peak))
            shape = np.maximum(shape, kernels[-1].shape)
            if len(self._psfs) * shape.prod() > _MAX_SAMPLE_COUNT:
                raise ImageError(
                    f"{len(self._psfs)} PSFs of shape {tuple(shape.tolist())} exceed the limit of "
                    f"{_MAX_SAMPLE_COUNT // 10**6} million samples in all; crop them, or pass fewer"
                )
        channel_count, height, width = shape.tolist()
        padded = [pad_centered(torch.from_numpy(kernel), (height, width)) for kernel in kernels]
        return torch.stack([kernel.expand(channel_count, -1, -1) for kernel in padded])


def _resolve_sensor(stated_size: tuple[int, int] | None, pair_size: Size | None) -> Size:
    sensor = Size(*stated_size) if stated_size else pair_size
    if sensor is None:
        raise UnderglassError("--sensor is required without pairs; pass the sensor's size, such as 4000x3000")
    if pair_size and sensor != pair_size:
        raise ImageError(f"--sensor is {sensor}, but the pairs are {pair_size}; they must show the full sensor")
    if min(sensor) < MIN_SENSOR_SIDE or sensor.pixel_count > MAX_SYNTHESIS_PIXELS:
        raise UnderglassError(
            f"--sensor is {sensor}; expected at least {MIN_SENSOR_SIDE} pixels on each side, and at most "
            f"{MAX_SYNTHESIS_PIXELS // 10**6} megapixels"
        )
    return sensor


def _list_sensor_options(spec: CameraSpec) -> list[str]:
    """Check the transmittance and the noise of `spec`, and return the options for those that it states."""
    options = []
    if spec.transmittance is not None:
        values = np.ravel(spec.transmittance)
        text = ",".join(f"{value:g}" for value in values)
        if len(values) not in (1, 3) or not np.all((values >= _MIN_TRANSMITTANCE) & (values <= _MAX_TRANSMITTANCE)):
            raise UnderglassError(
                f"--transmittance is {text}; expected one fraction or R,G,B, each from {_MIN_TRANSMITTANCE} to "
                f"{_MAX_TRANSMITTANCE}"
            )
        options.append(f"--transmittance {text}")
    if spec.full_well is not None:
        if not spec.full_well >= 1:
            raise UnderglassError(f"--full-well is {spec.full_well:g}; expected at least 1 electron")
        options.append(f"--full-well {spec.full_well:g}")
    if spec.read_noise is not None:
        if not 0 <= spec.read_noise < (spec.full_well or DEFAULT_FULL_WELL):
            raise UnderglassError(
                f"--read-noise is {spec.read_noise:g}; expected 0 or more electrons, below --full-well"
            )
        options.append(f"--read-noise {spec.read_noise:g}")
    return options


def _check_positions(positions: list[tuple[float, float]], sensor: Size) -> None:
    if not 1 <= len(positions) <= _MAX_POSITION_COUNT:
        raise UnderglassError(f"there are {len(positions)} PSF positions; expected 1 to {_MAX_POSITION_COUNT}")
    for x, y in positions:
        if not (0 <= x <= sensor.width and 0 <= y <= sensor.height):
            raise UnderglassError(f"--psf-position is {x:g},{y:g}; expected a pixel of the {sensor} sensor")
