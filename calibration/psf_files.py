"""Reading and checking a measured point spread function (PSF), and turning it into a centred kernel."""

import struct
import warnings
from pathlib import Path

import numpy as np
import tifffile

from ..core.errors import ImageError, UnderglassWarning, format_exception_message
from ..core.files import StrPath
from ..core.geometry import Size
from ..imaging.hdr_io import read_exr

PsfSamples = StrPath | np.ndarray
"""An array of linear intensities, (H, W), (H, W, 3) or (3, H, W), or a .npy, .exr or TIFF file that holds one."""

MAX_PSF_SIDE = 4097
_CHANNEL_COUNTS = (1, 3)
_MAX_NEGATIVE_TO_POSITIVE_RATIO = 0.9
"""Of the sums of a colour's samples. Subtracting a dark frame leaves negative samples, but a clearly positive sum."""
_MAX_PEAK_OFFSET = 2
"""In pixels from the array's centre."""


def load_kernel(psf: PsfSamples, sensor: Size, *, center_on_peak: bool = False) -> np.ndarray:
    """Return a measured PSF as a kernel.

    Args:
        psf: The PSF in any unit, sampled at the sensor's pixel pitch. Negative samples are kept, since clipping the
            noise of a measurement would add haze.
        sensor: The sensor's size. Samples that are farther than that from the origin are dropped.
        center_on_peak: Whether the origin is the brightest pixel, and not the array's centre.

    Returns:
        (1 or 3, rows, columns) float32 with odd sides and the origin in the middle. Each plane sums to 1.

    Raises:
        ImageError: The PSF is unreadable, too large, or of another shape, or a colour is not finite or has no energy.
    """
    if isinstance(psf, np.ndarray):
        name = "the PSF array"
        _check_layout(name, psf.shape, psf.dtype)
        samples = psf
    else:
        name = str(psf)
        samples = _read_samples(Path(psf))
    if samples.ndim == 2:
        samples = samples[None]
    elif samples.shape[2] in _CHANNEL_COUNTS:
        samples = samples.transpose(2, 0, 1)
    planes = samples.astype(np.float64)
    if invalid_count := np.count_nonzero(~np.isfinite(planes)):
        raise ImageError(f"{name} has NaN or infinity in {invalid_count} of its samples; expected finite intensities")
    _check_energy(name, planes)

    origin = _find_origin(name, planes, center_on_peak)
    for axis, sensor_side in enumerate((sensor.height, sensor.width)):
        planes = _center_axis(planes, axis + 1, origin[axis], sensor_side)
    _check_energy(f"the part of {name} that reaches a {sensor} sensor", planes)
    return (planes / planes.sum((1, 2), keepdims=True)).astype(np.float32)


def _read_samples(path: Path) -> np.ndarray:
    """Return the array in `path`, after `_check_layout`."""
    if not path.is_file():
        raise ImageError(f"{path}: no such file")
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".exr", ".tif", ".tiff"):
        raise ImageError(f"{path} has the suffix {suffix!r}; expected a PSF in linear light as .npy, .exr or .tiff")
    try:
        if suffix in (".tif", ".tiff"):
            with tifffile.TiffFile(path) as file:
                series = file.series[0]
                _check_layout(str(path), series.shape, series.dtype)
                return series.asarray()
        samples = read_exr(path) if suffix == ".exr" else np.lib.format.open_memmap(path, "r")
    # The decoders of compressed TIFF raise subclasses of RuntimeError.
    except (OSError, ValueError, LookupError, RuntimeError, struct.error) as error:
        raise ImageError(f"{path} is not a valid {suffix} file: {format_exception_message(error)}") from error
    _check_layout(str(path), samples.shape, samples.dtype)
    return samples


def _check_layout(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    has_channel_axis = len(shape) == 3 and (shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS)
    if not (len(shape) == 2 or has_channel_axis) or 0 in shape:
        raise ImageError(f"{name} has shape {shape}; expected a PSF of shape (H, W), (H, W, 3) or (3, H, W)")
    if dtype.kind not in "uif":
        raise ImageError(f"{name} has dtype {dtype}; expected intensities as integers or floats")
    if max(shape) > MAX_PSF_SIDE:
        raise ImageError(f"{name} has shape {shape}; expected at most {MAX_PSF_SIDE} samples on each side, so crop it")


def _check_energy(name: str, planes: np.ndarray) -> None:
    for channel, plane in enumerate(planes):
        negative_sum = -plane.clip(max=0).sum()
        if not negative_sum < _MAX_NEGATIVE_TO_POSITIVE_RATIO * plane.clip(min=0).sum():
            location = f" in channel {'RGB'[channel]}" if len(planes) > 1 else ""
            raise ImageError(
                f"{name} has no energy{location}: its samples sum to {plane.sum():.3g}, and the negative ones to "
                f"{0 - negative_sum:.3g}; expected linear intensities with a positive sum"
            )


def _find_origin(name: str, planes: np.ndarray, center_on_peak: bool) -> tuple[int, int]:
    """Return the row and column at which a point source would be imaged without the panel."""
    shape = np.array(planes.shape[1:])
    intensity = planes.sum(0)
    peak = np.array(np.unravel_index(intensity.argmax(), intensity.shape))
    # An even side has two middle samples. `fftshift` centres on the second, and SciPy's `convolve` on the first.
    center = (shape - 1) // 2
    if center_on_peak or np.all((center <= peak) & (peak <= shape // 2)):
        return int(peak[0]), int(peak[1])
    if np.abs(peak - center).max() > _MAX_PEAK_OFFSET and intensity[*peak] > intensity[*center]:
        down, right = peak - center
        warnings.warn(
            f"the brightest pixel of {name} is offset by x={right}, y={down} from the array's centre, so restoration "
            "will shift images back by as much; if the panel does not displace them, pass --center-psf",
            UnderglassWarning,
            stacklevel=2,
        )
    return int(center[0]), int(center[1])


def _center_axis(planes: np.ndarray, axis: int, origin: int, max_radius: int) -> np.ndarray:
    """Pad and crop `axis` so that the index `origin` is its middle."""
    length = planes.shape[axis]
    radius = min(max(origin, length - 1 - origin), max_radius, MAX_PSF_SIDE // 2)
    padding = [(0, 0)] * planes.ndim
    padding[axis] = (max(0, radius - origin), max(0, origin + radius + 1 - length))
    kept_indices = np.arange(max(0, origin - radius), min(length, origin + radius + 1))
    return np.pad(planes.take(kept_indices, axis), padding)
