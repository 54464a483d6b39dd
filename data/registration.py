"""Registration: estimating the camera motion between a pair's capture and its reference.

The capture is hazy, blurred and noisy, so both images are band-pass filtered and compared by their edges. Positions
and shifts are complex numbers x + iy in pixels, with y pointing down. Images are (H, W, 3) uint8 or uint16.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import fft, ndimage
from scipy.optimize import least_squares

from ..core.geometry import Size
from ..imaging.bit_depth import round_to_dtype, to_bit_depth

MAX_SHIFT_PIXELS = 3
"""The largest misalignment of a usable pair. Calibration absorbs a smaller shift into the PSF."""

_MIN_BLOCK_CONTRAST = 1.0
"""The RMS difference between the means of neighbouring 8x8 blocks, in 8-bit code values."""
_CORRELATION_PEAK_FREQUENCY = 0.1
"""In cycles per pixel. Haze dominates the lower frequencies, and noise the higher ones."""
_AMBIGUOUS_PEAK_RATIO = 0.85
"""A panel's side lobes and a scene's repetitions cause secondary correlation peaks of up to this relative height."""

_MATCHING_SIDE = 1024
"""Larger images are reduced to about this longer side, which still locates an edge to a tenth of a pixel."""
_MAX_SAMPLE_COUNT = 6000
_SAMPLE_BORDER = 4
_COARSE_SIGMA = 3
_FINE_SIGMA = 1.2
_BAND_SIGMA_RATIO = 2.5
_EDGE_STRENGTH_QUANTILES = (0.7, 0.999)
_MAX_EDGE_STRENGTH_RATIO = 20
"""A sampled edge is above the first quantile, and at most this many times weaker than the second."""


def find_shift(capture: np.ndarray, reference: np.ndarray) -> tuple[int, int]:
    """Return by how many pixels `capture` lies to the right of and below `reference`, by cross-correlation.

    The result is (0, 0) unless a shift matches clearly better than all shifts up to `MAX_SHIFT_PIXELS`.
    """
    if is_featureless(reference):
        return 0, 0
    height, width = capture.shape[:2]
    window = np.outer(np.hanning(height), np.hanning(width)).astype(np.float32)

    def compute_spectrum(image: np.ndarray) -> np.ndarray:
        gray = image.sum(2, dtype=np.float32)
        return np.asarray(fft.rfft2((gray - gray.mean()) * window))

    frequency = np.hypot(fft.fftfreq(height)[:, None], fft.rfftfreq(width)).astype(np.float32)
    band_pass = frequency**2 * np.exp(-((frequency / _CORRELATION_PEAK_FREQUENCY) ** 2))
    capture_spectrum = compute_spectrum(capture)
    reference_spectrum = compute_spectrum(reference)
    correlation = fft.irfft2(capture_spectrum * reference_spectrum.conj() * band_pass, (height, width))
    y, x = np.unravel_index(correlation.argmax(), correlation.shape)
    small_shifts = np.arange(-MAX_SHIFT_PIXELS, MAX_SHIFT_PIXELS + 1)
    small_shift_peak = correlation[np.ix_(small_shifts % height, small_shifts % width)].max()
    if small_shift_peak >= _AMBIGUOUS_PEAK_RATIO * correlation[y, x]:
        return 0, 0
    return int((x + width // 2) % width - width // 2), int((y + height // 2) % height - height // 2)


def is_featureless(image: np.ndarray) -> bool:
    """Return whether `image` has no edges to align by, like one of a blank wall or of the lens cap."""
    block_means = np.asarray(Image.fromarray(to_bit_depth(image, 8)).convert("L").reduce(8), np.float32)
    gradient_energy = sum(np.square(np.diff(block_means, axis=axis)).sum() for axis in (0, 1))
    return bool(gradient_energy < _MIN_BLOCK_CONTRAST**2 * block_means.size)


@dataclass(frozen=True)
class SimilarityTransform:
    """Maps a position z in the capture to z * (1 + rotation_scale) + shift in the reference.

    Positions are relative to the image's center.

    Attributes:
        shift: The translation in pixels.
        rotation_scale: For small values, the real part is the scale minus 1 and the imaginary part the angle.
    """

    shift: complex = 0
    rotation_scale: complex = 0

    def compute_max_displacement(self, size: Size) -> float:
        """Return an upper bound on how many pixels any point of an image of `size` moves."""
        return abs(self.shift) + abs(self.rotation_scale) * abs(complex(*size)) / 2

    def warp_reference(self, reference: np.ndarray) -> np.ndarray:
        """Return `reference` resampled to align with its capture. Pixels from outside repeat the border."""
        size = Size.from_shape(reference.shape)
        factor = 1 + self.rotation_scale
        padding = int(self.compute_max_displacement(size)) + 3
        center = complex(*size) / 2
        origin = center * (1 - factor) + self.shift + padding * (1 + 1j)
        matrix = (factor.real, -factor.imag, origin.real, factor.imag, factor.real, origin.imag)
        padded = np.pad(reference, ((padding, padding), (padding, padding), (0, 0)), "edge")

        def warp_array(array: np.ndarray) -> np.ndarray:
            image = Image.fromarray(array)
            return np.array(image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC))

        if reference.dtype == np.uint8:
            return warp_array(padded)
        # Pillow has no 16-bit RGB mode.
        planes = (warp_array(plane.astype(np.float32)) for plane in padded.transpose(2, 0, 1))
        return np.dstack([round_to_dtype(plane, reference.dtype) for plane in planes])


class EdgeMatcher:
    """Compares a `capture` with its `reference` at a fixed random sample of the reference's edge points."""

    def __init__(self, capture: np.ndarray, reference: np.ndarray) -> None:
        size = Size.from_shape(capture.shape)
        self._reduction = max(1, round(max(size) / _MATCHING_SIDE))
        images = (Image.fromarray(to_bit_depth(pixels, 8)) for pixels in (capture, reference))
        reduced_images = [np.asarray(image.reduce(self._reduction)) for image in images]
        self._initial_shift = -complex(*find_shift(*reduced_images))
        self._center = (complex(*size) / self._reduction - 1 - 1j) / 2
        # Each of these lists holds the capture, then the reference.
        self._grays = [image.mean(2, dtype=np.float32) for image in reduced_images]
        self._coarse_bands = [_filter_band(gray, _COARSE_SIGMA) for gray in self._grays]
        self._fine_bands = [_filter_band(gray, _FINE_SIGMA) for gray in self._grays]
        self._points = _sample_edge_points(self._fine_bands[1]) - self._center - self._initial_shift

    def estimate_transform(self, allow_rotation_scale: bool) -> SimilarityTransform:
        """Return the least-squares transform, which is a pure shift unless `allow_rotation_scale`.

        The search starts from the best integer shift, and fits broad edges before fine ones.
        """
        # Dividing by the radius gives all parameters the unit of pixels.
        radius = abs(self._center)

        def build_transform(parameters: np.ndarray) -> SimilarityTransform:
            return SimilarityTransform(complex(*parameters[:2]) * self._reduction, complex(*parameters[2:]) / radius)

        def compute_residuals(parameters: np.ndarray, bands: list[np.ndarray]) -> np.ndarray:
            capture, reference = self._sample_bands(bands, build_transform(parameters))
            return np.asarray(_normalize_samples(capture) - _normalize_samples(reference))

        parameters = np.array([self._initial_shift.real, self._initial_shift.imag])
        if allow_rotation_scale:
            parameters = np.append(parameters, [0, 0])
        for bands in (self._coarse_bands, self._fine_bands):
            solution = least_squares(compute_residuals, parameters, args=(bands,), xtol=1e-2, ftol=1e-4, max_nfev=12)
            parameters = solution.x
        return build_transform(parameters)

    def compute_ncc(self, transform: SimilarityTransform) -> float:
        """Return the normalized cross-correlation of the edges under `transform`, which is at most 1."""
        capture, reference = self._sample_bands(self._fine_bands, transform)
        return float(np.mean(_normalize_samples(capture) * _normalize_samples(reference)))

    def compute_contrast_ratio(self, transform: SimilarityTransform) -> float:
        """Return the capture's edge contrast over the reference's, under `transform`.

        A panel lowers it. It is a regression slope, so noise in the capture does not raise it.
        """
        capture, reference = self._sample_bands(self._fine_bands, transform)
        capture = capture / (self._grays[0].mean() + 1)
        reference = reference / (self._grays[1].mean() + 1)
        return float(capture @ reference / (reference @ reference + 1e-12))

    def _sample_bands(self, bands: list[np.ndarray], transform: SimilarityTransform) -> tuple[np.ndarray, np.ndarray]:
        reference_points = self._points * (1 + transform.rotation_scale) + transform.shift / self._reduction
        return (
            _interpolate_points(bands[0], self._points + self._center),
            _interpolate_points(bands[1], reference_points + self._center),
        )


def _sample_edge_points(band: np.ndarray) -> np.ndarray:
    """Return random positions near the strong edges of a band-pass filtered image."""
    interior = slice(_SAMPLE_BORDER, -_SAMPLE_BORDER)
    strength = ndimage.maximum_filter(np.abs(band), 3)[interior, interior]
    texture_strength, peak_strength = np.quantile(strength[::3, ::3], _EDGE_STRENGTH_QUANTILES)
    y, x = np.nonzero(strength >= max(texture_strength, peak_strength / _MAX_EDGE_STRENGTH_RATIO))
    indices = np.random.default_rng(0).permutation(len(x))[:_MAX_SAMPLE_COUNT]
    return np.asarray(x[indices] + _SAMPLE_BORDER + 1j * (y[indices] + _SAMPLE_BORDER))


def _interpolate_points(band: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.asarray(ndimage.map_coordinates(band, [points.imag, points.real], np.float64, order=1, mode="nearest"))


def _normalize_samples(values: np.ndarray) -> np.ndarray:
    """Scale to mean 0 and variance 1. Outliers are compressed first, as saturated lights flare far past their edges."""
    values = np.tanh(values / (3 * np.abs(values).mean() + 1e-6))
    return np.asarray((values - values.mean()) / (values.std() + 1e-6))


def _filter_band(gray: np.ndarray, sigma: float) -> np.ndarray:
    """Return the difference of Gaussians."""
    background = ndimage.gaussian_filter(gray, _BAND_SIGMA_RATIO * sigma, truncate=3)
    return np.asarray(ndimage.gaussian_filter(gray, sigma) - background)
