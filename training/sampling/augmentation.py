"""Augmentation of real pairs by mixup and by jitter of exposure, color and position, against overfitting.

No pair is flipped or rotated, because the panel's point spread function is fixed to the sensor.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.pairs import Pair
from ...imaging.color.transfer import Encoding, from_linear, to_linear
from ...model.tensors import copy_to_device, round_to_8_bits
from ...synthesis.samples import Sample
from ..recipe import DataConfig

_SATURATION_THRESHOLD = 0.98
"""A brighter pixel is taken as clipped. Its true intensity is unknown, so no gain is applied to it."""

# At a `jitter_strength` of 1.
_LOG_EXPOSURE_STD = 0.3
_LOG_CHANNEL_GAIN_STD = 0.06
_MAX_SHIFT_FRACTION = 0.075


def augment_pair(
    pairs: Sequence[Pair],
    index: int,
    config: DataConfig,
    encoding: Encoding,
    device: torch.device,
    random: np.random.Generator,
) -> Sample:
    """Apply the same random augmentation to the capture and the reference of one pair.

    Args:
        pairs: Pairs of one size. Mixup draws its second pair from them.
        index: The index of the pair to augment.
        config: Supplies `mixup_probability` and `jitter_strength`. If both are 0, the pair is returned unchanged.
        encoding: The transfer function of the pixel values.
        device: The device of the result.
        random: The source of all random draws.

    Returns:
        A sample of (1, 3, H, W) images in 0..1, rounded to 8 bits.
    """
    if not config.mixup_probability and not config.jitter_strength:
        return Sample.from_pair(pairs[index], device)

    linear_rgb = _stack_linear_rgb(pairs[index], encoding, device)
    if random.random() < config.mixup_probability:
        # The panel is linear in intensity, so a blend of two pairs is a valid pair.
        other_pair = pairs[int(random.integers(len(pairs)))]
        other_weight = random.random() ** 2 / 2
        linear_rgb = linear_rgb.lerp(_stack_linear_rgb(other_pair, encoding, device), other_weight)
    if config.jitter_strength:
        # This also scales and shifts the flat field and the stray light. It suits a panel whose flare outweighs them.
        linear_rgb = _apply_random_gain(linear_rgb, config.jitter_strength, random)
        linear_rgb = _apply_random_shift(linear_rgb, config.jitter_strength, random)
    capture, clean = round_to_8_bits(from_linear(linear_rgb, encoding)).split(1)
    return Sample(capture, clean)


def _stack_linear_rgb(pair: Pair, encoding: Encoding, device: torch.device) -> Tensor:
    """Return the capture and the reference of `pair` as one (2, 3, H, W) tensor of linear intensity."""
    sample = Sample.from_pair(pair, device)
    return to_linear(torch.cat([sample.capture, sample.clean]), encoding)


def _apply_random_gain(linear_rgb: Tensor, strength: float, random: np.random.Generator) -> Tensor:
    log_exposure = _LOG_EXPOSURE_STD * random.standard_normal()
    log_channel_gain = _LOG_CHANNEL_GAIN_STD * random.standard_normal((3, 1, 1))
    gain = copy_to_device(np.exp(strength * (log_exposure + log_channel_gain)), linear_rgb.device)
    return torch.where(linear_rgb > _SATURATION_THRESHOLD, linear_rgb, linear_rgb * gain).clamp_max(1)


def _apply_random_shift(images: Tensor, strength: float, random: np.random.Generator) -> Tensor:
    height, width = images.shape[2:]
    max_shift = round(_MAX_SHIFT_FRACTION * strength * min(height, width))
    left, top = random.integers(2 * max_shift + 1, size=2)
    padded = F.pad(images, (max_shift,) * 4, "reflect")
    return padded[..., top : top + height, left : left + width]
