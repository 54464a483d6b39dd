"""The point spread function (PSF) of a display's pixel layout in front of an ideal lens, by Fourier optics.

The pupil is the lens's circular opening times the tiled layout. For a distant point, the intensity on the sensor is
the squared magnitude of the pupil's Fourier transform (Fraunhofer diffraction), which equals the transform of the
pupil's autocorrelation. Evaluating that as a matrix product gives any wavelength at the sensor's own pixels, and a sinc
factor on the autocorrelation integrates over each pixel exactly. Lengths are in micrometres.
"""

from dataclasses import dataclass
from math import ceil, isfinite
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.signal import fftconvolve

from ..core.errors import ImageError, UnderglassError
from ..core.files import StrPath
from ..core.geometry import Size
from ..imaging.bit_depth import get_max_value
from ..imaging.image_io import read_image

_PUPIL_SAMPLE_RANGE = (384, 768)
"""The number of samples across the lens's diameter."""
_ORDER_COUNT = 32
"""The kernel's radius in diffraction orders. Beyond it lies about 1% of the light of a slit that is 25% open."""
_RADIUS_RANGE = (32, 768)
_WAVELENGTHS_PER_COLOR = 21
_WAVELENGTH_RANGE_NM = (200, 2000)
_MAX_MASK_SIDE = 8192


@dataclass(frozen=True)
class Aperture:
    """A display's pixel layout and the camera behind it.

    Attributes:
        mask: One period of the layout with square samples, as the camera sees it: an image file, or an (H, W) array
            in 0..1. A value is the fraction of the intensity that passes, so white is open.
        pitch_um: The mask's width on the display.
        focal_length_mm: The lens's focal length.
        f_number: The lens's f-number.
        pixel_size_um: The side of an image pixel on the sensor, after any binning.
        wavelengths_nm: The peak of the sensor's red, green and blue response.
        bandwidth_nm: The full width at half maximum of each response, which is Gaussian. 0 is monochromatic.
    """

    mask: StrPath | np.ndarray
    pitch_um: float
    focal_length_mm: float
    f_number: float
    pixel_size_um: float
    wavelengths_nm: tuple[float, float, float] = (610, 530, 470)
    bandwidth_nm: float = 80

    def list_options(self) -> list[str]:
        """Return the command-line options that state every attribute but `mask`."""
        options = [f"{flag} {value:g}" for flag, value in self._get_dimensions().items()]
        wavelengths = ",".join(f"{wavelength:g}" for wavelength in self.wavelengths_nm)
        return [*options, f"--wavelengths {wavelengths}", f"--bandwidth {self.bandwidth_nm:g}"]

    def compute_kernel(self, sensor: Size) -> np.ndarray:
        """Return the PSF on a sensor of the size `sensor`, as (3, side, side) float32. Each plane sums to 1.

        Raises:
            UnderglassError: A dimension or a wavelength is out of range.
            ImageError: The mask is unreadable, too large or opaque, or is an array of another shape or range.
        """
        self._check_dimensions()
        focal_length = 1000 * self.focal_length_mm
        diameter = focal_length / self.f_number
        pupil, spacing = _sample_pupil(self._load_mask(), self.pitch_um, diameter)
        if not pupil.any():
            raise ImageError(f"{self._get_mask_name()} passes no light into the lens; expected white where it is open")
        autocorrelation = torch.from_numpy(fftconvolve(pupil, pupil[::-1, ::-1]))

        order_spacing = max(self.wavelengths_nm) / 1000 * focal_length / min(self.pitch_um, diameter)
        radius = min(int(np.clip(_ORDER_COUNT * order_spacing / self.pixel_size_um, *_RADIUS_RANGE)), max(sensor))
        # The response is sampled out to one bandwidth on each side, where it has fallen to 1/16.
        offsets = np.linspace(-1, 1, _WAVELENGTHS_PER_COLOR) if self.bandwidth_nm else np.zeros(1)
        kernel = torch.zeros(3, 2 * radius + 1, 2 * radius + 1, dtype=torch.float64)
        for plane, peak_nm in zip(kernel, self.wavelengths_nm, strict=True):
            for offset in offsets:
                wavelength = (peak_nm + offset * self.bandwidth_nm) / 1000
                frequency = spacing * self.pixel_size_um / (wavelength * focal_length)
                plane += 16 ** -(offset**2) * _compute_intensity(autocorrelation, frequency, radius)
        return (kernel / kernel.sum((1, 2), keepdim=True)).clamp_min(0).float().numpy()

    def _get_dimensions(self) -> dict[str, float]:
        return {
            "--pitch": self.pitch_um,
            "--focal-length": self.focal_length_mm,
            "--f-number": self.f_number,
            "--pixel-size": self.pixel_size_um,
        }

    def _check_dimensions(self) -> None:
        for flag, value in self._get_dimensions().items():
            if not (isfinite(value) and value > 0):
                raise UnderglassError(f"{flag} is {value:g}; expected a positive number")
        shortest, longest = _WAVELENGTH_RANGE_NM
        if len(self.wavelengths_nm) != 3 or not all(shortest <= value <= longest for value in self.wavelengths_nm):
            raise UnderglassError(
                f"--wavelengths is {self.wavelengths_nm}; expected R,G,B in nanometres, from {shortest} to {longest}"
            )
        max_bandwidth = min(self.wavelengths_nm) / 2
        if not 0 <= self.bandwidth_nm <= max_bandwidth:
            raise UnderglassError(f"--bandwidth is {self.bandwidth_nm:g}; expected 0 to {max_bandwidth:g} nanometres")

    def _get_mask_name(self) -> str:
        return "the aperture mask" if isinstance(self.mask, np.ndarray) else str(self.mask)

    def _load_mask(self) -> np.ndarray:
        """Return the (H, W) float32 intensity transmittance."""
        if isinstance(self.mask, np.ndarray):
            mask = self.mask
        else:
            pixels = read_image(Path(self.mask), preserve_format=True).pixels
            mask = pixels.mean(2, dtype=np.float32) / get_max_value(pixels.dtype)
        if mask.ndim != 2 or mask.size == 0 or max(mask.shape) > _MAX_MASK_SIDE:
            raise ImageError(
                f"{self._get_mask_name()} has shape {mask.shape}; expected (H, W), with sides up to {_MAX_MASK_SIDE}"
            )
        if mask.dtype.kind not in "buif" or not np.all((mask >= 0) & (mask <= 1)):
            raise ImageError(f"{self._get_mask_name()} has values outside 0..1; expected fractions of the intensity")
        return mask.astype(np.float32)


def _sample_pupil(mask: np.ndarray, pitch: float, diameter: float) -> tuple[np.ndarray, float]:
    """Return the pupil's amplitude on a square grid that is centred on a period of `mask`, and the grid's spacing."""
    min_sample_count, max_sample_count = _PUPIL_SAMPLE_RANGE
    period_count = diameter / pitch
    if not 1 / max_sample_count <= period_count <= max_sample_count / 4:
        raise UnderglassError(
            f"the lens's opening of {diameter:.4g} um spans {period_count:.3g} periods of the mask, expected "
            f"1/{max_sample_count} to {max_sample_count // 4}; give --pitch in micrometres and --focal-length in "
            "millimetres"
        )
    amplitude = np.sqrt(mask)
    if period_count * mask.shape[1] > max_sample_count:
        width = int(max_sample_count / period_count)
        size = (width, max(1, round(mask.shape[0] * width / mask.shape[1])))
        amplitude = np.asarray(Image.fromarray(amplitude).resize(size, Image.Resampling.BOX))
    # A whole number of pupil samples per mask sample keeps the mask's edges exact.
    oversampling = ceil(min_sample_count / (period_count * amplitude.shape[1]))
    spacing = pitch / amplitude.shape[1] / oversampling

    sample_count = ceil(diameter / spacing) + 2
    offsets = np.arange(sample_count) - sample_count // 2
    rows, columns = ((offsets + side * oversampling // 2) // oversampling % side for side in amplitude.shape)
    coverage = (diameter / 2 / spacing + 0.5 - np.hypot(offsets[:, None] + 0.5, offsets + 0.5)).clip(0, 1)
    return amplitude[np.ix_(rows, columns)] * coverage, spacing


def _compute_intensity(autocorrelation: torch.Tensor, frequency: float, radius: int) -> torch.Tensor:
    """Return the light of one wavelength in each pixel within `radius`, in a unit that all wavelengths share.

    Args:
        autocorrelation: The pupil's, with the zero lag in the middle.
        frequency: The cycles per sensor pixel that a lag of one pupil sample contributes.
        radius: The result has the side 2 * `radius` + 1.
    """
    max_lag = len(autocorrelation) // 2
    lags = torch.arange(max_lag + 1, dtype=torch.float64)
    pixels = torch.arange(radius + 1, dtype=torch.float64)[:, None]
    # The first sinc integrates over a sensor pixel, and the second is the diffraction of one square pupil sample.
    weights = frequency * torch.sinc(frequency * lags) * torch.sinc(frequency * pixels) ** 2
    weights[:, 0] /= 2
    phases = 2 * torch.pi * frequency * pixels * lags
    cosines = weights * phases.cos()
    sines = weights * phases.sin()

    # The autocorrelation and the intensity are point-symmetric, so two quadrants of each determine them.
    right = autocorrelation[max_lag:, max_lag:]
    left = autocorrelation[max_lag:, : max_lag + 1].flip(1)
    even_part = cosines @ (right + left) @ cosines.T
    odd_part = sines @ (right - left) @ sines.T
    lower_half = torch.cat([(even_part + odd_part)[:, 1:].flip(1), even_part - odd_part], 1)
    return torch.cat([lower_half[1:].flip(0, 1), lower_half])
