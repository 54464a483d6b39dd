"""Conversions between NumPy images and tensors, and the choice of the compute device."""

import numpy as np
import torch
from torch import Tensor

from ..imaging.bit_depth import get_max_value
from ..imaging.color.transfer import to_uint8


def to_tensor(pixels: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """Return (H, W, 3) uint8 or uint16 `pixels` as a (1, 3, H, W) float tensor in 0..1 on `device`."""
    if pixels.dtype == np.uint16:
        # Torch has few operators for uint16.
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        return torch.from_numpy(planes)[None].to(device).div_(get_max_value(pixels.dtype))
    return torch.tensor(pixels, device=device).permute(2, 0, 1)[None].contiguous() / 255


def to_pixels(images: Tensor) -> np.ndarray:
    """Return the first of the (N, 3, H, W) `images`, in 0..1, as an (H, W, 3) uint8 array."""
    return to_uint8(images[0].detach().permute(1, 2, 0).float().contiguous().cpu().numpy())


def round_to_8_bits(images: Tensor) -> Tensor:
    """Return `images` clamped to 0..1 and rounded to multiples of 1/255."""
    return images.clamp(0, 1).mul_(255).round_().div_(255)


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a float32 tensor on `device`, without making the host wait for a GPU's queue."""
    tensor = torch.from_numpy(array.astype(np.float32))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def select_device() -> torch.device:
    """Return the CUDA device if one is available, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_native_bf16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Other CPUs emulate them slowly."""
    return torch.cpu._is_avx512_bf16_supported()
