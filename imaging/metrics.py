"""PSNR and SSIM, computed as in the published under-display camera benchmarks.

Images are (H, W, 3) arrays with values in 0..65535 for uint16, and in 0..255 for any other dtype. Errors are always
in units of 1/255. The reference is the ground truth.
"""

import math

import numpy as np

from .bit_depth import get_max_value

MAX_PSNR = 140.0
"""The PSNR of identical images, in dB. It is finite, so that means and JSON stay valid."""
_PEAK_VALUE = 255
_LOW_PASS_BLOCK_SIZE = 16
_SSIM_WINDOW_SIZE = 11


def compute_mse(image: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean squared error between `image` and `reference`."""
    return float(np.square(_compute_error(image, reference)).mean(dtype=np.float64))


def convert_mse_to_psnr(mse: float) -> float:
    """Return the PSNR in dB, at most `MAX_PSNR`, for the mean squared error `mse` of values in 0..255."""
    if mse == 0:
        return MAX_PSNR
    return min(10 * (math.log10(_PEAK_VALUE**2) - math.log10(mse)), MAX_PSNR)


def compute_psnr(image: np.ndarray, reference: np.ndarray) -> float:
    """Return the PSNR of `image` against `reference` in dB, at most `MAX_PSNR`."""
    return convert_mse_to_psnr(compute_mse(image, reference))


def compute_low_pass_psnr(image: np.ndarray, reference: np.ndarray) -> float:
    """Return the PSNR in dB between the 16x16 block means of `image` and `reference`, which excludes most noise.

    Incomplete blocks at the right and bottom edges are ignored. A side shorter than 16 pixels is one block.
    """
    error = _compute_error(image, reference)
    height, width = error.shape[:2]
    block_height = min(height, _LOW_PASS_BLOCK_SIZE)
    block_width = min(width, _LOW_PASS_BLOCK_SIZE)
    row_count = height // block_height
    column_count = width // block_width
    cropped = error[: row_count * block_height, : column_count * block_width]
    block_means = cropped.reshape(row_count, block_height, column_count, block_width, -1).mean((1, 3))
    return convert_mse_to_psnr(float(np.square(block_means).mean()))


def compute_ssim(image: np.ndarray, reference: np.ndarray) -> float | None:
    """Return the SSIM of `image` against `reference`, or None if they are smaller than the 11x11 window.

    It uses Gaussian weights and the population covariance, as Wang et al. (2004) do.
    """
    from skimage.metrics import structural_similarity

    if min(image.shape[:2]) < _SSIM_WINDOW_SIZE:
        return None
    return float(
        structural_similarity(
            _to_8_bit_range(image).astype(np.float32),
            _to_8_bit_range(reference).astype(np.float32),
            data_range=_PEAK_VALUE,
            channel_axis=2,
            gaussian_weights=True,
            use_sample_covariance=False,
        )
    )


def _compute_error(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return np.subtract(_to_8_bit_range(image), _to_8_bit_range(reference), dtype=np.float32)


def _to_8_bit_range(image: np.ndarray) -> np.ndarray:
    """Return `image` with values in 0..255, without rounding."""
    return image / np.float32(get_max_value(np.uint16) / _PEAK_VALUE) if image.dtype == np.uint16 else image
