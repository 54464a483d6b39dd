"""Iterating over the boxes of an ISO base media file."""

import struct
from io import BytesIO

import pytest

from underglass.imaging.isobmff.boxes import Box, InvalidBoxError, iterate_boxes


def test_compact_large_and_open_ended_sizes_are_read():
    file = BytesIO(
        b"\0\0\0\x0aftypab" + b"\0\0\0\1moov" + struct.pack(">Q", 24) + b"\0\0\0\x08free" + b"\0\0\0\0mdatabc"
    )
    boxes = list(iterate_boxes(file))
    assert boxes == [Box(b"ftyp", 0, 10, 8), Box(b"moov", 10, 24, 26), Box(b"mdat", 34, 11, 42)]
    assert list(iterate_boxes(file, boxes[1].payload_offset, boxes[1].end_offset)) == [Box(b"free", 26, 8, 34)]


@pytest.mark.parametrize("invalid_box", [b"\0\0", b"\0\0\0\x07free", b"\0\0\0\x09free", b"\0\0\0\1free" + b"\xff" * 8])
def test_invalid_size_raises_after_the_valid_boxes(invalid_box):
    boxes = iterate_boxes(BytesIO(b"\0\0\0\x08free" + invalid_box))
    assert next(boxes).type == b"free"
    with pytest.raises(InvalidBoxError) as raised:
        next(boxes)
    assert raised.value.offset == 8
