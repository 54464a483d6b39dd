"""Simulates the artifacts of JPEG compression with tensor operations, so that it runs on the training device."""

import io
from functools import lru_cache

import numpy as np
import torch
from PIL import Image, JpegImagePlugin
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional as F

from ..model.layers.ops import crop_to_size
from ..model.tensors import copy_to_device, round_to_8_bits

_BLOCK_SIDE = 8
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_CENTER_VALUE = 128


def simulate_jpeg(images: Tensor, quality: int, subsample_chroma: bool) -> Tensor:
    """Return `images` as they decode after libjpeg has encoded them.

    Args:
        images: (N, 3, H, W), 0..1.
        quality: libjpeg's quality setting, from 1 to 100.
        subsample_chroma: Whether the chroma has half the resolution (4:2:0) instead of the full one (4:4:4).
    """
    height, width = images.shape[2:]
    padding = (0, -width % (2 * _BLOCK_SIDE), 0, -height % (2 * _BLOCK_SIDE))
    centered_rgb = F.pad(images, padding, "replicate") * 255 - _CENTER_VALUE
    luma, chroma = _transform_colors(_RGB_TO_YCBCR, centered_rgb).round_().split([1, 2], 1)
    luma_steps, chroma_steps = copy_to_device(_get_quantization_tables(quality), images.device)
    if subsample_chroma:
        chroma = _quantize_blocks(F.avg_pool2d(chroma, 2), chroma_steps)
        chroma = F.interpolate(chroma, scale_factor=2, mode="bilinear")
    else:
        chroma = _quantize_blocks(chroma, chroma_steps)
    luma = _quantize_blocks(luma, luma_steps)
    centered_rgb = _transform_colors(np.linalg.inv(_RGB_TO_YCBCR), torch.cat([luma, chroma], 1))
    return round_to_8_bits(crop_to_size(centered_rgb + _CENTER_VALUE, height, width) / 255)


def _transform_colors(matrix: np.ndarray, images: Tensor) -> Tensor:
    return (copy_to_device(matrix, images.device) @ images.flatten(2)).view(images.shape)


def _quantize_blocks(planes: Tensor, steps: Tensor) -> Tensor:
    """Round the DCT coefficients of each 8x8 block of (N, C, H, W) `planes` to multiples of the 64 `steps`."""
    basis = dct(np.eye(_BLOCK_SIDE), norm="ortho", axis=0)
    transform = copy_to_device(np.kron(basis, basis), planes.device)
    blocks = F.pixel_unshuffle(planes[:, :, None], _BLOCK_SIDE).movedim(2, -1)
    coefficients = (blocks @ transform.T / steps).round_() * steps
    return F.pixel_shuffle((coefficients @ transform).movedim(-1, 2), _BLOCK_SIDE)[:, :, 0].round_()


@lru_cache(100)
def _get_quantization_tables(quality: int) -> np.ndarray:
    """Return libjpeg's (2, 64) luma and chroma tables, in row-major order."""
    file = io.BytesIO()
    Image.new("RGB", (_BLOCK_SIDE, _BLOCK_SIDE)).save(file, "JPEG", quality=quality)
    file.seek(0)
    return np.array(list(JpegImagePlugin.JpegImageFile(file).quantization.values()))
