"""The JPEG codec.

Additional images in a JPEG file are gain maps, depth maps, previews or second views. They are reported as dropped
content, not counted as pages. A file without an end marker, as some phones write, is accepted if it is complete.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..exif import EXIF_HEADER, ImageMetadata, get_orientation, shrink_exif, with_orientation
from . import pillow
from .base import DecodedImage, UnsupportedImageError
from .jpeg_layout import END_OF_IMAGE, START_OF_IMAGE, find_image_end, find_known_trailer
from .trailer import describe_block, describe_trailer, is_padding

_COPIED_MARKERS = {"COM": b"\xff\xfe", "APP13": b"\xff\xed"}
"""The segments of comments and IPTC, by Pillow's names for them."""
_XMP_IDENTIFIER = b"http://ns.adobe.com/xap/1.0/\0"
_EXTENDED_XMP_IDENTIFIER = b"http://ns.adobe.com/xmp/extension/\0"
_HANDLED_IDENTIFIERS = {
    "APP0": (b"JFIF", b"JFXX"),
    "APP1": (EXIF_HEADER, _XMP_IDENTIFIER),
    "APP2": (b"ICC_PROFILE\0", b"MPF\0"),
    "APP14": (b"Adobe",),
}
"""The segments that are written again, that describe the coding, or whose content is reported by another name."""
_ATTACHED_IMAGES = "its gain map or other attached images"
_LENGTH_FIELD_SIZE = 2
_MAX_SEGMENT_SIZE = 65535 - _LENGTH_FIELD_SIZE
_MAX_XMP_SIZE = _MAX_SEGMENT_SIZE - len(_XMP_IDENTIFIER)
_MAX_PROFILE_SEGMENT_COUNT = 255
_PROFILE_SEGMENT_HEADER_SIZE = 14
_MAX_PROFILE_SIZE = _MAX_PROFILE_SEGMENT_COUNT * (_MAX_SEGMENT_SIZE - _PROFILE_SEGMENT_HEADER_SIZE)
_FILLER = b"".join(b"\xa5\x5a" * 64 + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8))
"""Arbitrary entropy-coded data between each of the restart markers."""
_MIN_TRAILER_SIZE = 8
_PADDED_START_OF_IMAGE = re.compile(rb"[\0\xff]*?" + START_OF_IMAGE)


def read_jpeg(file: BinaryIO) -> DecodedImage:
    """Return the decoded first image of the JPEG `file`.

    Raises:
        UnsupportedImageError: The file is truncated, or the image is too large.
    """
    content = file.read()
    end = find_image_end(content)
    if end is None or end.has_marker:
        end_offset = end.offset if end else len(content)
        image = pillow.open_image(io.BytesIO(content))
        samples = pillow.decode_samples(image)
    else:
        end_offset = min(end.offset, find_known_trailer(content))
        image = pillow.open_image(io.BytesIO(content[:end_offset] + END_OF_IMAGE))
        samples = pillow.decode_samples(image)
        # The start of an unknown trailer cannot be distinguished from entropy-coded data.
        if _contains_all_blocks(content[: end_offset - _MIN_TRAILER_SIZE], samples):
            end_offset -= _MIN_TRAILER_SIZE
        elif not _contains_all_blocks(content[:end_offset], samples):
            raise UnsupportedImageError("is truncated or damaged: its data ends before its last pixel")
    segments: list[tuple[str, bytes]] = image.applist  # type: ignore[attr-defined]
    metadata = pillow.extract_metadata(image)
    metadata["jpeg"] = _pack_copied_segments(segments)
    dropped_content = [pillow.describe_color_conversion(image)] if image.mode == "CMYK" else []
    dropped_content += _describe_appended_data(content, end_offset)
    dropped_content += _describe_unknown_segments(segments)
    return DecodedImage(samples, metadata, dropped_content=tuple(dict.fromkeys(dropped_content)))


def write_jpeg(path: Path, samples: np.ndarray, metadata: ImageMetadata) -> None:
    """Write (H, W, 1 or 3) uint8 `samples` to `path` as JPEG, with `metadata` from `remove_oversized_metadata`."""
    pillow.write_with_pillow(path, samples, metadata, "JPEG")


def remove_oversized_metadata(metadata: ImageMetadata) -> tuple[ImageMetadata, tuple[str, ...]]:
    """Return `metadata` without the parts that exceed JPEG's segment size, and a description of each removed part."""
    remaining = dict(metadata)
    descriptions = []
    for key, name, max_size in (("xmp", "XMP", _MAX_XMP_SIZE), ("icc_profile", "ICC profile", _MAX_PROFILE_SIZE)):
        size = len(remaining.get(key, b""))
        if size > max_size:
            del remaining[key]
            descriptions.append(f"{name} of {size} bytes")
    if len(remaining.get("exif", b"")) > _MAX_SEGMENT_SIZE:
        remaining["exif"], tag_descriptions = shrink_exif(remaining["exif"], _MAX_SEGMENT_SIZE)
        descriptions += tag_descriptions
    orientation = get_orientation(metadata)
    if get_orientation(remaining) != orientation:
        remaining = with_orientation(remaining, orientation)
    return remaining, tuple(f"its {description} (too large for JPEG)" for description in descriptions)


def _contains_all_blocks(content: bytes, samples: np.ndarray) -> bool:
    """Return whether `content`, which has no end marker, determines all of `samples`.

    libjpeg fills in missing blocks without an error. If none is missing, it never reads what follows `content`.
    """
    image = pillow.open_image(io.BytesIO(content + _FILLER + END_OF_IMAGE))
    return np.array_equal(samples, pillow.decode_samples(image))


def _pack_copied_segments(segments: list[tuple[str, bytes]]) -> bytes:
    return b"".join(
        _COPIED_MARKERS[name] + (_LENGTH_FIELD_SIZE + len(body)).to_bytes(_LENGTH_FIELD_SIZE) + body
        for name, body in segments
        if name in _COPIED_MARKERS
    )


def _describe_appended_data(content: bytes, offset: int) -> Iterator[str]:
    while match := _PADDED_START_OF_IMAGE.match(content, offset):
        end = find_image_end(content, match.end() - len(START_OF_IMAGE))
        if end is None or not end.has_marker:
            break
        yield _ATTACHED_IMAGES
        offset = end.offset
    yield from describe_trailer(content[offset:])


def _describe_unknown_segments(segments: list[tuple[str, bytes]]) -> Iterator[str]:
    bodies_by_name: dict[str, list[bytes]] = {}
    for name, body in segments:
        is_handled = name in _COPIED_MARKERS or body.startswith(_HANDLED_IDENTIFIERS.get(name, ()))
        if body.startswith(_EXTENDED_XMP_IDENTIFIER):
            yield "its extended XMP"
        elif not is_handled and not is_padding(body):
            bodies_by_name.setdefault(name, []).append(body)
    for name, bodies in bodies_by_name.items():
        yield describe_block(b"".join(bodies), f"{name} segment" if len(bodies) == 1 else f"{name} segments")
