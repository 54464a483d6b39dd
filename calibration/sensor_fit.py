"""Closed-form fits of the sensor's noise and of the zipper, the artifact that demosaicing leaves on edges.

Images are (1, 3, H, W), linear, 0..1. The 12 mosaic planes of an image are its three colours at each of the four
positions of the 2x2 Bayer mosaic.
"""

from collections.abc import Sequence

import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn import functional as F

from ..model.physics.sensor import MOSAIC_PLANE_COUNT, NoiseModel, ZipperFilter

_CODE_VALUE = 1 / 255
_LOW_PASS_PADDING = 8

_PATCH_SIDE = 6
_PATCH_LENGTH = 3 * _PATCH_SIDE**2
_FILTER_SIDE = 5
_STRIP_HEIGHT = 64
"""The number of mosaic rows whose patches are unfolded at once, which bounds the memory."""
_RIDGE_PER_SAMPLE = (_CODE_VALUE / 2) ** 2

_RESIDUAL_HIGH_PASS_SIDE = 21
_SATURATION_THRESHOLD = 0.99
_TEXTURE_HIGH_PASS_SIDE = 5
_TEXTURE_WINDOW_SIDE = 9
_TEXTURE_INTENSITY_OFFSET = 0.02
_VARIANCE_BIN_COUNT = 24
_MIN_VARIANCE_SAMPLE_COUNT = 240
_MIN_VARIANCE = (_CODE_VALUE / 20) ** 2
_MAD_TO_SIGMA = 1.4826
"""A Gaussian's standard deviation divided by its median absolute deviation."""
_OUTLIER_SIGMAS = 5
_HOT_PIXEL_SIGMAS = 8
_HOT_PIXEL_WINDOW_SIDE = 5
_MAX_COVARIANCE_LAG = 3
_COVARIANCE_FFT_SIDE = 16


def remove_high_frequencies(image: Tensor) -> Tensor:
    """Return `image` without the zipper's frequencies. The gain falls from 1 at 0.2 to 0 at 0.3 cycles per pixel."""

    def compute_gain(frequencies: Tensor) -> Tensor:
        return (3 - 10 * frequencies.abs()).clamp(0, 1)

    padded = F.pad(image, (_LOW_PASS_PADDING,) * 4, mode="reflect")
    height, width = padded.shape[2:]
    row_gain = compute_gain(torch.fft.fftfreq(height, device=image.device))
    column_gain = compute_gain(torch.fft.rfftfreq(width, device=image.device))
    filtered = torch.fft.irfft2(torch.fft.rfft2(padded) * row_gain[:, None] * column_gain, (height, width))
    return filtered[..., _LOW_PASS_PADDING:-_LOW_PASS_PADDING, _LOW_PASS_PADDING:-_LOW_PASS_PADDING]


def fit_zipper(zipper: ZipperFilter, clean_images: Sequence[Tensor], observed_images: Sequence[Tensor]) -> None:
    """Set the kernel of `zipper` by ridge regression from `clean_images` to their difference to `observed_images`."""
    device = zipper.kernel.device
    gram = torch.zeros(_PATCH_LENGTH, _PATCH_LENGTH, dtype=torch.float64, device=device)
    cross_moment = torch.zeros(_PATCH_LENGTH, MOSAIC_PLANE_COUNT, dtype=torch.float64, device=device)
    sample_count = 0
    for clean, observed in zip(clean_images, observed_images, strict=True):
        artifact = _to_mosaic_planes(observed - clean)[0, :, 1:-1, 1:-1]
        for top in range(0, artifact.shape[1], _STRIP_HEIGHT):
            bottom = top + _STRIP_HEIGHT
            strip = clean[..., 2 * top : 2 * (bottom - 1) + _PATCH_SIDE, :]
            patches = F.unfold(strip, _PATCH_SIDE, stride=2)[0].double()
            gram += patches @ patches.T
            cross_moment += patches @ artifact[:, top:bottom].flatten(1).double().T
            sample_count += patches.shape[1]
    # The ridge term suppresses the filter at frequencies that the images lack.
    gram += sample_count * _RIDGE_PER_SAMPLE * torch.eye(_PATCH_LENGTH, device=device)

    # Each of the four mosaic positions reads the 5x5 pixels of the patch that are centred on it.
    patch_indices = torch.arange(_PATCH_LENGTH, device=device).view(3, _PATCH_SIDE, _PATCH_SIDE)
    tap_indices = [
        patch_indices[:, y : y + _FILTER_SIDE, x : x + _FILTER_SIDE].flatten() for y in (0, 1) for x in (0, 1)
    ]
    filters = torch.stack(
        [
            torch.linalg.solve(gram[taps][:, taps], cross_moment[taps, position::4]).T
            for position, taps in enumerate(tap_indices)
        ]
    )
    # The mean filter of the four positions is a blur, not a zipper.
    filters = filters - filters.mean(0)
    for position, taps in enumerate(tap_indices):
        zipper.kernel.view(MOSAIC_PLANE_COUNT, _PATCH_LENGTH)[position::4, taps] = filters[position].float()


def fit_noise(
    noise: NoiseModel, signals: Sequence[Tensor], captures: Sequence[Tensor], scenes: Sequence[Tensor]
) -> None:
    """Fit the noise to the residual of the rest of the model. Only flat regions count, since edges add model error.

    Args:
        noise: The noise model, which is set in place.
        signals: The noise-free predictions of the captures.
        captures: The captures.
        scenes: Their references, in which the flat regions are found.
    """
    residuals = [
        _apply_high_pass(capture - signal, _RESIDUAL_HIGH_PASS_SIDE)
        for signal, capture in zip(signals, captures, strict=True)
    ]
    masks = [
        _find_flat_regions(scene) & (capture < _SATURATION_THRESHOLD)
        for scene, capture in zip(scenes, captures, strict=True)
    ]
    for channel in range(3):
        channel_masks = [mask[:, channel] for mask in masks]
        signal_values = _select_values([signal[:, channel] for signal in signals], channel_masks)
        residual_values = _select_values([residual[:, channel] for residual in residuals], channel_masks)
        noise.variance[:, channel] = _fit_variance_line(signal_values, residual_values)

    z_scores = [
        residual / noise.compute_standard_deviation(signal) for residual, signal in zip(residuals, signals, strict=True)
    ]
    clamped_z_scores = [z_score.clamp(-_OUTLIER_SIGMAS, _OUTLIER_SIGMAS) for z_score in z_scores]
    noise.kernel.copy_(_fit_noise_shaping_filter(clamped_z_scores, masks))

    hot_masks = [_find_hot_pixels(z_score) & mask for z_score, mask in zip(z_scores, masks, strict=True)]
    excess = _select_values(residuals, hot_masks)
    if len(excess):
        noise.hot[0] = len(excess) / sum(int(mask.sum()) for mask in masks)
        noise.hot[1] = excess.mean()


def _select_values(tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor[mask] for tensor, mask in zip(tensors, masks, strict=True)])


def _to_mosaic_planes(image: Tensor) -> Tensor:
    return F.pixel_unshuffle(image[..., : image.shape[2] // 2 * 2, : image.shape[3] // 2 * 2], 2)


def apply_box_filter(image: Tensor, side: int) -> Tensor:
    """Return the mean of `image` over a square of the odd `side` around each pixel."""
    image = F.avg_pool2d(image, (side, 1), stride=1, padding=(side // 2, 0), count_include_pad=False)
    return F.avg_pool2d(image, (1, side), stride=1, padding=(0, side // 2), count_include_pad=False)


def _apply_high_pass(image: Tensor, side: int) -> Tensor:
    return image - apply_box_filter(image, side)


def _find_flat_regions(scene: Tensor) -> Tensor:
    """Return a mask of the half of `scene` that has the least texture relative to its brightness."""
    gray = scene.mean(1, keepdim=True)
    texture = apply_box_filter(_apply_high_pass(gray, _TEXTURE_HIGH_PASS_SIDE).abs(), _TEXTURE_WINDOW_SIDE)
    brightness = apply_box_filter(gray, _TEXTURE_WINDOW_SIDE).clamp_min(0)
    relative_texture = texture / (brightness + _TEXTURE_INTENSITY_OFFSET)
    return relative_texture <= relative_texture.median()


def _find_hot_pixels(z_score: Tensor) -> Tensor:
    local_max = F.max_pool2d(z_score, _HOT_PIXEL_WINDOW_SIDE, stride=1, padding=_HOT_PIXEL_WINDOW_SIDE // 2)
    return (z_score > _HOT_PIXEL_SIGMAS) & (z_score == local_max)


def _fit_variance_line(signal: Tensor, residual: Tensor) -> Tensor:
    """Return (a, b) of variance = a + b * signal, fitted to equally populated bins of `signal`.

    A bin's variance comes from its median absolute residual, which hot pixels do not affect.
    """
    if len(signal) < _MIN_VARIANCE_SAMPLE_COUNT:
        return torch.tensor([_MIN_VARIANCE, 0])
    bins = signal.argsort().chunk(_VARIANCE_BIN_COUNT)
    means = torch.stack([signal[indices].mean().clamp_min(0) for indices in bins]).cpu()
    variances = torch.stack([(_MAD_TO_SIGMA * residual[indices].abs().median()) ** 2 for indices in bins]).cpu()
    # Dividing each equation by its variance minimizes the relative error.
    design_matrix = torch.stack([torch.ones_like(means), means], 1) / (variances + _MIN_VARIANCE)[:, None]
    dark_variance, variance_slope = nnls(design_matrix.numpy(), torch.ones_like(means).numpy())[0]
    return torch.tensor([max(dark_variance, _MIN_VARIANCE), variance_slope])


def _fit_noise_shaping_filter(z_scores: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor:
    """Return the (12, 12, 5, 5) filter that gives white noise the covariance of `z_scores` within `masks`.

    It is the matrix square root of the mosaic planes' cross-spectrum.
    """
    lag_shape = (_COVARIANCE_FFT_SIDE, _COVARIANCE_FFT_SIDE)
    product_sums = torch.zeros(*lag_shape, MOSAIC_PLANE_COUNT, MOSAIC_PLANE_COUNT, dtype=torch.float64)
    sample_counts = torch.zeros(*lag_shape, 1, 1)
    lags = range(-_MAX_COVARIANCE_LAG, _MAX_COVARIANCE_LAG + 1)
    for z_score, mask in zip(z_scores, masks, strict=True):
        cell_mask = _to_mosaic_planes(mask.float())[0].amin(0)
        planes = _to_mosaic_planes(z_score)[0] * cell_mask
        for y in lags:
            for x in lags:
                product_sums[y, x] += (planes.flatten(1) @ planes.roll((-y, -x), (1, 2)).flatten(1).T).cpu()
                sample_counts[y, x] += float((cell_mask * cell_mask.roll((-y, -x), (0, 1))).sum())
    cross_spectrum = torch.fft.fft2(product_sums / sample_counts.clamp_min(1), dim=(0, 1))
    eigenvalues, eigenvectors = torch.linalg.eigh(cross_spectrum)
    square_root = (eigenvectors * eigenvalues.clamp_min(0).sqrt()[..., None, :]) @ eigenvectors.mH
    centered_filter = torch.fft.ifft2(square_root, dim=(0, 1)).real.roll((2, 2), (0, 1))
    return centered_filter[:5, :5].permute(2, 3, 0, 1)
