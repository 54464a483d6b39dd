"""The result type, the error type and the helpers that the image codecs share."""

from dataclasses import dataclass

import numpy as np

from ...core.errors import ImageError
from ...core.geometry import MAX_FRAME_PIXELS
from ..bit_depth import get_max_value, round_to_dtype
from ..exif import ImageMetadata
from ..white_level import SampleScale

TOO_LARGE_MESSAGE = f"exceeds the limit of {MAX_FRAME_PIXELS // 10**6} megapixels; downscale or crop it"


class UnsupportedImageError(ImageError):
    """A codec cannot read a file. The message has no subject: `read_image` prefixes it with the file's path."""


@dataclass(frozen=True)
class DecodedImage:
    """What a codec reads from a file.

    Attributes:
        samples: (H, W, C) uint8 or uint16, without the orientation applied. The channels are grayscale or RGB,
            optionally followed by an alpha that is not premultiplied.
        metadata: EXIF, XMP, the ICC profile and the format's own tags.
        image_count: The number of pages or frames in the file. `samples` is the primary one.
        dropped_content: A description of each other part of the file, such as "its depth map".
        scale: What a 16-bit PNG or TIFF states about its white level. If None, the samples use the full range of their
            dtype.
    """

    samples: np.ndarray
    metadata: ImageMetadata
    image_count: int = 1
    dropped_content: tuple[str, ...] = ()
    scale: SampleScale | None = None


def check_pixel_count(width: int, height: int) -> None:
    """Raise `UnsupportedImageError` if `width` times `height` exceeds `MAX_FRAME_PIXELS`."""
    if width * height > MAX_FRAME_PIXELS:
        raise UnsupportedImageError(TOO_LARGE_MESSAGE)


def drop_single_channel_axis(samples: np.ndarray) -> np.ndarray:
    """Return (H, W, C) `samples` as (H, W) if C is 1, as encoders expect grayscale, and otherwise unchanged."""
    return samples[..., 0] if samples.shape[2] == 1 else samples


def unpremultiply_alpha(samples: np.ndarray) -> np.ndarray:
    """Return a copy of the (H, W, C) integer `samples` whose colors are divided by the alpha in the last channel."""
    result = samples.copy()
    factor = get_max_value(samples.dtype) / samples[..., -1].clip(1).astype(np.float32)
    for channel in range(samples.shape[2] - 1):
        result[..., channel] = round_to_dtype(samples[..., channel] * factor, samples.dtype)
    return result
