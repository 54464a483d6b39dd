"""The AVIF codec (AV1 in a HEIF container), for 8, 10 and 12 bits.

Pillow reads the metadata and 8-bit samples. imagecodecs decodes higher bit depths, and encodes all of them.
"""

import io
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..bit_depth import rescale_bit_depth
from ..color.stated_transfer import UNSPECIFIED_CODE
from ..exif import ImageMetadata
from . import pillow
from .avif_muxer import add_metadata
from .base import DecodedImage, drop_single_channel_axis
from .heif_container import HeifContainer

_BRANDS = (b"avif", b"avis")
_QUALITY = 90
_SPEED = 9
_BT601_MATRIX = 6
_MIN_HIGH_BIT_DEPTH = 10
_HIGH_BIT_DEPTH_FLAG = 0x40
_TWELVE_BIT_FLAG = 0x20


def is_avif(header: bytes) -> bool:
    """Return whether `header`, the first bytes of a file, is an `ftyp` box that lists an AVIF brand."""
    brand_offsets = range(8, min(int.from_bytes(header[:4]), len(header)), 4)
    return header[4:8] == b"ftyp" and any(header[offset : offset + 4] in _BRANDS for offset in brand_offsets)


def read_avif(file: BinaryIO) -> DecodedImage:
    """Return the decoded primary image of the AVIF `file`. Samples of 10 or 12 bits are scaled to 16 bits.

    Raises:
        UnsupportedImageError: The container is damaged, or the image is too large.
    """
    content = file.read()
    container = HeifContainer(content)
    image = pillow.open_image(io.BytesIO(content))
    bit_depth = _get_bit_depth(container)
    if bit_depth == 8:
        samples = pillow.decode_samples(image)
    else:
        from imagecodecs import avif_decode

        samples = rescale_bit_depth(np.atleast_3d(avif_decode(content, index=0)), bit_depth, 16)
    if aperture := container.primary_item.get_property(b"clap"):
        samples = _crop_to_aperture(samples, aperture)
    metadata = pillow.extract_metadata(image) | container.get_color_metadata() | {"coding": {"bit_depth": bit_depth}}
    return DecodedImage(samples, metadata, pillow.get_frame_count(image), container.describe_dropped_content())


def write_avif(path: Path, samples: np.ndarray, metadata: ImageMetadata) -> None:
    """Write (H, W, C) uint8 or uint16 `samples` and `metadata` to `path` as AVIF.

    uint16 samples get the source's bit depth, and at least 10 bits.
    """
    from imagecodecs import avif_encode

    bit_depth = 8
    if samples.itemsize > 1:
        bit_depth = max(metadata.get("coding", {}).get("bit_depth", 0), _MIN_HIGH_BIT_DEPTH)
        samples = rescale_bit_depth(samples, 16, bit_depth)
    primaries, transfer = metadata.get("nclx", (UNSPECIFIED_CODE, UNSPECIFIED_CODE))
    content = avif_encode(
        np.ascontiguousarray(drop_single_channel_axis(samples)),
        level=_QUALITY,
        speed=_SPEED,
        bitspersample=bit_depth,
        primaries=primaries,
        transfer=transfer,
        matrix=_BT601_MATRIX,
    )
    path.write_bytes(add_metadata(bytes(content), metadata))


def _get_bit_depth(container: HeifContainer) -> int:
    """Return the bit depth in the AV1 configuration of the primary image or of its first tile."""
    item_id = container.primary_item.references.get(b"dimg", [container.primary_id])[0]
    configuration = container.items[item_id].get_property(b"av1C")
    flags = configuration[2] if configuration else 0
    if not flags & _HIGH_BIT_DEPTH_FLAG:
        return 8
    return 12 if flags & _TWELVE_BIT_FLAG else 10


def _crop_to_aperture(samples: np.ndarray, aperture: bytes) -> np.ndarray:
    """Apply a `clap` property, which libavif leaves to its caller: a size, and its center's offset, as fractions."""
    values = [numerator / denominator for numerator, denominator in struct.iter_unpack(">iI", aperture)]
    width, height, x_offset, y_offset = values
    top = max(0, int(y_offset + (samples.shape[0] - height) / 2))
    left = max(0, int(x_offset + (samples.shape[1] - width) / 2))
    return samples[top : top + round(height), left : left + round(width)]
