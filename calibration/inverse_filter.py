"""The Wiener filter that inverts a panel's point spread function (PSF) on block means."""

from collections.abc import Callable

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional as F

from ..model.physics.optics import Optics

_NOISE_TO_SIGNAL_RATIO = 0.06
"""Relative to the mean transmittance."""
_NORMALIZATION_EXPONENT = 0.3
_PADDING_DIVISOR = 8


@torch.no_grad()
def build_inverse_filter(optics: Optics, shape: tuple[int, int], block_size: int) -> Callable[[Tensor], Tensor]:
    """Return a function that deconvolves images with the current PSF of `optics`, up to a constant factor.

    Args:
        optics: Supplies each colour's response to an impulse at the centre of the frame.
        shape: The rows and columns of the (N, 3, rows, columns) images, which are block means.
        block_size: The side of a block in pixels.
    """
    rows, columns = shape
    margin = optics.get_block_margin(block_size)
    impulse = optics.level.new_zeros(1, 3, rows + 2 * margin, columns + 2 * margin)
    impulse[..., margin + rows // 2, margin + columns // 2] = 1
    response = optics.apply_psf_to_blocks(impulse, block_size)

    top, left = (side // _PADDING_DIVISOR for side in shape)
    fft_shape = (next_fast_len(rows + 2 * top, real=True), next_fast_len(columns + 2 * left, real=True))
    magnitude = torch.fft.rfft2(response, fft_shape).abs()
    magnitude = magnitude / magnitude[..., 0, 0].mean()
    gain = magnitude / (magnitude.square() + _NOISE_TO_SIGNAL_RATIO**2)
    # The filter amplifies the noise too, which the priors must still outweigh. The exponent is from cross-validation.
    gain = gain / gain.square().mean() ** _NORMALIZATION_EXPONENT
    padding = (left, fft_shape[1] - columns - left, top, fft_shape[0] - rows - top)

    def deconvolve(images: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(F.pad(images, padding, mode="reflect"))
        return torch.fft.irfft2(spectrum * gain, fft_shape)[..., top : top + rows, left : left + columns]

    return deconvolve
