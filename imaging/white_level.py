"""The white level of 16-bit PNG and TIFF files, whose samples often have only 10, 12 or 14 significant bits.

The white level is the sample value of a saturated pixel. Samples are (H, W, C) uint16 arrays: grayscale or RGB,
optionally followed by alpha. They are scaled to the full range, 0..65535, for processing, and back for writing.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..core.errors import ImageError
from .bit_depth import rescale_bit_depth

FULL_RANGE = 65535
MAX_OVERSHOOT = 1.1
"""The factor by which samples may exceed the white level, which is often slightly below a sensor's largest value."""

_SENSOR_BIT_DEPTHS = (10, 12, 14)
_SCALE_FROM_8_BITS = 257


@dataclass(frozen=True)
class SampleScale:
    """How a file's samples relate to the full range, 0..65535.

    Attributes:
        white_level: The decoded sample value of a saturated pixel.
        is_stated: Whether the file states the scale.
        bit_depth: If below 16, the samples have this many bits and were scaled up to 16, by a PNG's writer or by the
            TIFF decoder.
        is_packed: Whether the file stores only `bit_depth` bits per sample.
        includes_alpha: Whether `white_level` is also the alpha value of an opaque pixel.
    """

    white_level: int = FULL_RANGE
    is_stated: bool = False
    bit_depth: int = 16
    is_packed: bool = False
    includes_alpha: bool = False

    @property
    def max_value(self) -> int:
        """The largest value of `bit_depth` bits."""
        return 2**self.bit_depth - 1

    def with_white_level(self, stored_value: float) -> "SampleScale":
        """Return this scale with the white level `stored_value`, which is in the range of `bit_depth` bits."""
        return replace(self, white_level=round(min(stored_value / self.max_value, 1) * FULL_RANGE))

    def to_full_range(self, samples: np.ndarray) -> np.ndarray:
        """Return the decoded `samples` scaled so that the white level becomes 65535."""
        return self._scale_samples(samples, FULL_RANGE / self.white_level)

    def from_full_range(self, samples: np.ndarray) -> np.ndarray:
        """Return the full-range `samples` scaled so that 65535 becomes the white level."""
        return self._scale_samples(samples, self.white_level / FULL_RANGE)

    def _scale_samples(self, samples: np.ndarray, factor: float) -> np.ndarray:
        if factor == 1:
            return samples
        lookup_table = np.rint(np.arange(FULL_RANGE + 1) * factor).clip(0, FULL_RANGE).astype(np.uint16)
        scaled = lookup_table[samples]
        if has_alpha(samples) and not self.includes_alpha:
            scaled[..., -1] = samples[..., -1]
        return scaled


class AmbiguousWhiteLevelError(ImageError):
    """The samples may be a dark 16-bit image or an image of fewer bits. Callers prefix the message with its name."""


def has_alpha(samples: np.ndarray) -> bool:
    """Return whether the last channel of the (H, W, C) `samples` is alpha, which is so if C is 2 or 4."""
    return samples.shape[2] % 2 == 0


def resolve_scale(samples: np.ndarray, stated_scale: SampleScale, white_level: float | None) -> SampleScale:
    """Determine the scale of 16-bit samples.

    Args:
        samples: The decoded samples.
        stated_scale: What their file states. Its white level is ignored if the samples exceed it.
        white_level: The value of the --white option, which takes precedence, or None.

    Returns:
        The scale with which to convert `samples` to the full range.

    Raises:
        ImageError: `white_level` does not fit the samples. Callers prefix the message with the image's name.
        AmbiguousWhiteLevelError: No white level is given or stated, and all samples fit in 14 bits.
    """
    colors = _get_color_channels(samples)
    max_sample = int(colors.max(initial=0))
    scale = stated_scale
    if white_level is not None:
        if not 1 <= white_level <= FULL_RANGE:
            raise ImageError(f"has 16-bit samples, so --white must be from 1 to {FULL_RANGE}, not {white_level:g}")
        scale = stated_scale.with_white_level(white_level)
        if max_sample > MAX_OVERSHOOT * scale.white_level:
            max_stored_value = round(max_sample * stated_scale.max_value / FULL_RANGE)
            raise ImageError(
                f"has values up to {max_stored_value}, above --white {white_level:g}; pass its actual white level"
            )
        scale = replace(scale, is_stated=stated_scale.is_stated and scale == stated_scale)
    elif not stated_scale.is_stated or max_sample > MAX_OVERSHOOT * stated_scale.white_level:
        scale = replace(stated_scale, white_level=FULL_RANGE, is_stated=False)
        _check_full_range(colors, max_sample)
    return replace(scale, includes_alpha=has_alpha(samples) and int(samples[..., -1].max()) <= scale.white_level)


def infer_png_scale(samples: np.ndarray, bit_depth: int) -> SampleScale:
    """Return the scale of a PNG's `samples`, whose sBIT chunk states that the colors have `bit_depth` bits.

    The specification requires writers to scale such samples up to 16 bits, but some store them unscaled.
    """
    colors = _get_color_channels(samples)
    scale = SampleScale(is_stated=True, bit_depth=bit_depth)
    if bit_depth == 16 or colors.max() > scale.max_value:
        return scale
    # Scaling up fills the low bits with zeros, or with approximately the high bits.
    values = np.unique(colors)
    high_bits = values >> (16 - bit_depth)
    is_shifted = np.array_equal(high_bits << (16 - bit_depth), values)
    replicated = (high_bits.astype(np.uint32) * (2**32 // scale.max_value)) >> 16
    is_scaled = np.isin(values, [rescale_bit_depth(high_bits, bit_depth, 16), replicated]).all()
    return scale if is_shifted or is_scaled else SampleScale(scale.max_value, is_stated=True)


def get_bit_depth(white_level: int) -> int | None:
    """Return the number of bits whose largest value is `white_level`, or None if there is none."""
    bit_depth = white_level.bit_length()
    return bit_depth if white_level == 2**bit_depth - 1 else None


def _get_color_channels(samples: np.ndarray) -> np.ndarray:
    return samples[..., :-1] if has_alpha(samples) else samples


def _check_full_range(colors: np.ndarray, max_sample: int) -> None:
    """Raise if `colors` fit a sensor's bit depth, unless they are 8-bit values that were scaled to 16 bits."""
    bit_depth = next((depth for depth in _SENSOR_BIT_DEPTHS if max_sample < 2**depth), None)
    if bit_depth and (colors % _SCALE_FROM_8_BITS).any():
        raise AmbiguousWhiteLevelError(
            f"has 16-bit samples that reach only {max_sample}, and states no white level; "
            f"pass --white {2**bit_depth - 1} for {bit_depth}-bit data, or --white {FULL_RANGE} for a dark 16-bit image"
        )
