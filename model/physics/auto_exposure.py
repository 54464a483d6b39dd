"""Automatic exposure: a phone meters the light that reaches its sensor, so flare darkens the rest of a capture.

If the exposure was not locked between the two images of a pair, their ratio depends on the scene, and predictably so:

    log exposure = offset - strength * log(metered capture / metered reference)

A strength of 0 is a locked exposure. At 1, each capture is metered like its reference, up to the offset.
"""

import torch
from torch import Tensor

_CENTER_WEIGHT_EXPONENT = 1.5
"""The weight at the middle of the frame's edge is exp(-1.5) of that at its centre. It is part of the file format."""
_METERED_SIDE = 256
_MIN_METERED_INTENSITY = 1e-3
_MAX_LOG_EXPOSURE = 0.7
_MIN_FITTED_PAIR_COUNT = 4
_RIDGE_VARIANCE = 0.05**2
"""Pairs whose metering errors vary by less than 5% say little about the strength, which then stays near 0."""


def compute_metering_error(signal: Tensor, reference: Tensor) -> Tensor:
    """Return the (N,) logarithmic ratios of the centre-weighted means of two (N, 3, H, W) linear images, clipped."""
    return (_meter_images(signal) / _meter_images(reference)).log()


def apply_auto_exposure(signal: Tensor, reference: Tensor, strength: Tensor | float, offset: Tensor | float) -> Tensor:
    """Return the (N, 3, H, W) linear `signal` at the exposure that metering gives it relative to `reference`."""
    log_exposure = offset - strength * compute_metering_error(signal, reference)
    return signal * log_exposure.clamp(-_MAX_LOG_EXPOSURE, _MAX_LOG_EXPOSURE).exp()[:, None, None, None]


def fit_auto_exposure(metering_errors: Tensor, log_exposures: Tensor) -> Tensor:
    """Return the (2,) strength, in 0..1, and offset that predict the pairs' exposures. Both are 0 for too few pairs.

    Args:
        metering_errors: (N,), from `compute_metering_error` for each pair's prediction at an exposure of 1.
        log_exposures: (N,), the logarithm of each capture's fitted exposure.
    """
    if len(log_exposures) < _MIN_FITTED_PAIR_COUNT:
        return log_exposures.new_zeros(2)
    covariance = torch.stack([metering_errors, log_exposures]).cov(correction=0)
    strength = (-covariance[0, 1] / (covariance[0, 0] + _RIDGE_VARIANCE)).clamp(0, 1)
    return torch.stack([strength, (log_exposures + strength * metering_errors).quantile(0.5)])


def _meter_images(images: Tensor) -> Tensor:
    stride = max(1, max(images.shape[2:]) // _METERED_SIDE)
    intensity = images[..., ::stride, ::stride].clamp(0, 1).mean(1)
    y, x = (torch.linspace(-1, 1, side, device=images.device) for side in intensity.shape[1:])
    weights = (-_CENTER_WEIGHT_EXPONENT * (y[:, None] ** 2 + x**2)).exp()
    return (intensity * weights).sum((1, 2)) / weights.sum() + _MIN_METERED_INTENSITY
