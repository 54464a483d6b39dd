"""Iterating over the boxes of an ISO base media file (ISO/IEC 14496-12): MP4, MOV, 3GP, HEIC and AVIF.

A box has a header, with its size and four-character type, and a payload, which may consist of further boxes.
"""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_HEADER = struct.Struct(">I4s")
_LARGE_SIZE = struct.Struct(">Q")
_SIZE_TO_END = 0
_SIZE_IS_LARGE = 1

MAX_BOX_COUNT = 1_000_000
"""Per parent. A fragmented video has a few boxes per fragment; the limit bounds the time spent on any other file."""


class Box(NamedTuple):
    """The position of one box. Offsets count bytes from the start of the file, and `size` includes the header.

    The payload of a `uuid` box starts with its extended type, and that of a full box with its version and flags.
    """

    type: bytes
    offset: int
    size: int
    payload_offset: int

    @property
    def end_offset(self) -> int:
        """The offset of the first byte after the box."""
        return self.offset + self.size

    @property
    def payload_size(self) -> int:
        """The number of bytes after the header."""
        return self.end_offset - self.payload_offset


class InvalidBoxError(ValueError):
    """The bytes at `offset` are not a box that fits in its parent: the file is damaged, or has a trailer there."""

    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(f"the box at byte {offset} {reason}")
        self.offset = offset


def iterate_boxes(file: BinaryIO, start_offset: int = 0, end_offset: int | None = None) -> Iterator[Box]:
    """Yield the consecutive boxes in a byte range, reading only their headers.

    The caller may move the file position between two boxes.

    Args:
        file: A seekable binary file.
        start_offset: The offset of the first box. For the children of a box, its `payload_offset`.
        end_offset: The end of the range, by default that of the file. For the children of a box, its `end_offset`.

    Raises:
        InvalidBoxError: A header is incomplete, a size does not fit the range, or there are over `MAX_BOX_COUNT` boxes.
            The boxes before it have been yielded.
    """
    if end_offset is None:
        end_offset = file.seek(0, os.SEEK_END)
    offset = start_offset
    box_count = 0
    while offset < end_offset:
        if box_count == MAX_BOX_COUNT:
            raise InvalidBoxError(offset, f"exceeds the limit of {MAX_BOX_COUNT} boxes")
        box = _read_header(file, offset, end_offset)
        yield box
        offset = box.end_offset
        box_count += 1


def _read_header(file: BinaryIO, offset: int, end_offset: int) -> Box:
    available_size = end_offset - offset
    file.seek(offset)
    header = file.read(min(available_size, _HEADER.size + _LARGE_SIZE.size))
    header_size = _HEADER.size
    try:
        size, box_type = _HEADER.unpack_from(header)
        if size == _SIZE_IS_LARGE:
            (size,) = _LARGE_SIZE.unpack_from(header, _HEADER.size)
            header_size += _LARGE_SIZE.size
        elif size == _SIZE_TO_END:
            size = available_size
    except struct.error:
        raise InvalidBoxError(offset, "has an incomplete header") from None
    if not header_size <= size <= available_size:
        raise InvalidBoxError(offset, f"has size {size}, expected {header_size} to {available_size}")
    return Box(box_type, offset, size, offset + header_size)
