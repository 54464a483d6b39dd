"""The WebP and BMP codec, and the Pillow helpers that the other codecs use for 8-bit samples and metadata.

Samples are (H, W, C) uint8 arrays: grayscale or RGB, optionally followed by alpha. Call the reading functions inside
`pillow_limits.override_pillow_limits`, which sets the size limits.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from ..exif import EXIF_HEADER, ImageMetadata
from .base import TOO_LARGE_MESSAGE, DecodedImage, UnsupportedImageError, drop_single_channel_axis
from .trailer import describe_block, describe_trailer, format_identifier

UNSUPPORTED_DTYPE_MESSAGE = "has signed, float or 32-bit samples; save it with 8 or 16 unsigned bits per channel"

_COMMON_METADATA_KEYS = ("exif", "xmp", "icc_profile", "dpi")
_HANDLED_WEBP_CHUNKS = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ICCP", b"EXIF", b"XMP ", b"ANIM", b"ANMF")
_RIFF_CHUNK_HEADER = struct.Struct("<4sI")
"""The chunk's type and the size of its body."""
_WEBP_FILE_HEADER_SIZE = 12
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    # The lowest compression effort is 18 times faster than the default, for 6% more bytes.
    "WEBP": {"lossless": True, "method": 0, "quality": 0, "exact": True},
}


def read_with_pillow(file: BinaryIO) -> DecodedImage:
    """Return the decoded content of `file`, which is WebP, BMP or another 8-bit format that Pillow reads.

    Raises:
        UnsupportedImageError: The format or the sample type is unsupported, or the image is too large.
    """
    image = open_image(file)
    samples = decode_samples(image)
    metadata = extract_metadata(image)
    dropped_content = [describe_color_conversion(image)] if image.mode == "CMYK" else []
    file.seek(0)
    if image.format == "WEBP":
        dropped_content += _describe_unknown_webp_data(file.read())
    elif image.format == "BMP":
        dropped_content += _describe_bmp_trailer(file.read())
    return DecodedImage(samples, metadata, get_frame_count(image), tuple(dropped_content))


def write_with_pillow(path: Path, samples: np.ndarray, metadata: ImageMetadata, format_name: str) -> None:
    """Write `samples` and `metadata` to `path`, in the format that Pillow calls `format_name`."""
    common_metadata = {key: metadata[key] for key in _COMMON_METADATA_KEYS if key in metadata}
    options = _SAVE_OPTIONS.get(format_name, {})
    to_pillow_image(samples).save(path, format_name, **options, **common_metadata, extra=metadata.get("jpeg", b""))


def open_image(file: BinaryIO) -> Image.Image:
    """Return the Pillow image of `file`, whose pixels are not decoded yet.

    Raises:
        UnsupportedImageError: The format is unknown, or the image is too large.
    """
    try:
        return Image.open(file)
    except Image.DecompressionBombError as error:
        raise UnsupportedImageError(TOO_LARGE_MESSAGE) from error
    except UnidentifiedImageError as error:
        raise UnsupportedImageError("is not a PNG, JPEG, HEIC, AVIF, WebP, TIFF or BMP image") from error


def decode_samples(image: Image.Image) -> np.ndarray:
    """Return the samples of `image`. Palettes and other color spaces become RGB, and transparency becomes alpha.

    Raises:
        UnsupportedImageError: The samples are signed integers or floats.
    """
    if image.mode.startswith(("I", "F")):
        raise UnsupportedImageError(UNSUPPORTED_DTYPE_MESSAGE)
    image.load()
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def extract_metadata(image: Image.Image) -> ImageMetadata:
    """Return the EXIF, XMP, ICC profile and resolution of `image` that are valid for the result of `decode_samples`."""
    metadata = {key: image.info[key] for key in _COMMON_METADATA_KEYS if image.info.get(key)}
    if "Raw profile type exif" in image.info:
        metadata.setdefault("exif", image.getexif().tobytes())
    if "exif" in metadata:
        metadata["exif"] = EXIF_HEADER + metadata["exif"].removeprefix(EXIF_HEADER)
    # Pillow reports 72 dpi for a JPEG that has EXIF and states no resolution.
    is_jpeg = hasattr(image, "applist")
    if is_jpeg and not image.info.get("jfif_unit"):
        metadata.pop("dpi", None)
    if image.mode in ("CMYK", "LAB"):
        metadata.pop("icc_profile", None)
    return metadata


def get_frame_count(image: Image.Image) -> int:
    """Return the number of frames of `image`, which is 1 unless it is animated."""
    return getattr(image, "n_frames", 1)


def describe_color_conversion(image: Image.Image) -> str:
    """Return the description of the dropped color space of a CMYK or LAB `image`."""
    return f"its {image.mode} colors (converted to RGB)"


def to_pillow_image(samples: np.ndarray) -> Image.Image:
    """Return `samples` as a Pillow image of mode L, LA, RGB or RGBA."""
    return Image.fromarray(drop_single_channel_axis(samples))


def _describe_unknown_webp_data(content: bytes) -> Iterator[str]:
    _, riff_size = _RIFF_CHUNK_HEADER.unpack_from(content)
    end_offset = min(_RIFF_CHUNK_HEADER.size + riff_size, len(content))
    offset = _WEBP_FILE_HEADER_SIZE
    while offset + _RIFF_CHUNK_HEADER.size <= end_offset:
        chunk_type, size = _RIFF_CHUNK_HEADER.unpack_from(content, offset)
        body_offset = offset + _RIFF_CHUNK_HEADER.size
        if chunk_type not in _HANDLED_WEBP_CHUNKS:
            yield describe_block(content[body_offset : body_offset + size], f"{format_identifier(chunk_type)} chunk")
        # Chunks are padded to an even size.
        offset = body_offset + size + size % 2
    yield from describe_trailer(content[end_offset:])


def _describe_bmp_trailer(content: bytes) -> tuple[str, ...]:
    file_size, pixel_offset = struct.unpack_from("<2xI4xI", content)
    # Some writers leave the size at 0.
    return describe_trailer(content[file_size:]) if file_size > pixel_offset else ()
