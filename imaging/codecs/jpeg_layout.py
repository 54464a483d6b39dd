"""Finding where a JPEG image ends, from its markers (ITU-T T.81, annex B).

A trailer, such as a motion photo's video, may follow the image, and some phones omit the end marker before it.
"""

import re
import struct
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from .trailer import VIDEO_SIGNATURE

START_OF_IMAGE = b"\xff\xd8\xff"
END_OF_IMAGE = b"\xff\xd9"

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
"""Any marker but a restart marker. In entropy-coded data, a zero follows each other 0xFF."""
_START_OF_SCAN = 0xDA
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAME_MARKERS = frozenset({0xC2, 0xC6, 0xCA, 0xCE})
_COEFFICIENTS = range(64)


class ImageEnd(NamedTuple):
    """The end of a JPEG image.

    Attributes:
        offset: The offset after the end marker. Without a marker, an upper bound of the end of the last scan.
        has_marker: Whether the image has an end marker.
    """

    offset: int
    has_marker: bool


def find_image_end(content: bytes, start_offset: int = 0) -> ImageEnd | None:
    """Return the end of the image at `start_offset` in `content`, or None if it lacks both an end marker and a scan."""
    offset = start_offset + 2
    is_progressive = False
    # The pairs of a component and a coefficient whose last bit no scan has coded yet. None before the frame header.
    pending_coefficients: set[tuple[int, int]] | None = None
    while match := _MARKER.search(content, offset):
        if match[0] == END_OF_IMAGE:
            return ImageEnd(match.end(), has_marker=True)
        if pending_coefficients is not None and not pending_coefficients:
            return ImageEnd(match.start(), has_marker=False)
        marker = match[0][1]
        offset = match.end() + int.from_bytes(content[match.end() : match.end() + 2])
        body = content[match.end() + 2 : offset]
        if marker in _FRAME_MARKERS and pending_coefficients is None:
            is_progressive = marker in _PROGRESSIVE_FRAME_MARKERS
            pending_coefficients = set(product(body[6::3], _COEFFICIENTS))
        elif marker == _START_OF_SCAN and pending_coefficients and len(body) > 3:
            first_coefficient, last_coefficient, approximation = body[-3:]
            if not is_progressive:
                pending_coefficients -= set(product(body[1:-3:2], _COEFFICIENTS))
            elif approximation & 0x0F == 0:
                pending_coefficients -= set(product(body[1:-3:2], range(first_coefficient, last_coefficient + 1)))
    if pending_coefficients is None or pending_coefficients:
        return None
    # An interrupted copy leaves zeros, which are valid entropy-coded data.
    return ImageEnd(len(content.rstrip(b"\0")), has_marker=False)


def find_known_trailer(content: bytes) -> int:
    """Return the offset in `content` of a trailer that is recognizable without an end marker, or else its size."""
    # Samsung's panoramas have no end marker, and end with an index of their trailer's blocks.
    if content.endswith(b"SEFT"):
        index_offset = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
        with suppress(struct.error, ValueError):
            distances = [distance for (distance,) in struct.iter_unpack("<4xI4x", content[index_offset + 12 : -8])]
            if content.startswith(b"SEFH", index_offset) and max(distances) < index_offset:
                return index_offset - max(distances)
    video = VIDEO_SIGNATURE.search(content)
    return video.start() - 4 if video else len(content)
