"""The box hierarchy of an MP4, MOV or 3GP file. It holds offsets only; payloads are read on demand."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import BinaryIO

from .boxes import Box, InvalidBoxError, iterate_boxes

MAX_NODE_COUNT = 20_000
"""A track has about 30 boxes, whatever its duration."""
MAX_PAYLOAD_SIZE = 16 * 2**20
"""The number of bytes of a source's boxes that may be held in memory."""
HEADER_SIZE = 8
FULL_BOX_PREFIX_SIZE = 4
"""The version and flags at the start of a full box's payload."""

_CONTAINER_CHILDREN = {
    b"moov": {b"trak", b"udta", b"meta"},
    b"trak": {b"mdia", b"edts", b"tref", b"udta", b"meta"},
    b"mdia": {b"minf"},
    b"minf": {b"stbl"},
    b"stbl": {b"stsd"},
    b"udta": {b"meta"},
    b"meta": {b"ilst"},
}
"""For each parent, the children that contain boxes. The table has no cycle, which bounds the recursion."""
_REQUIRED_CONTAINERS = {b"moov", b"trak", b"edts", b"mdia", b"minf", b"stbl", b"stsd"}
"""Damage inside these makes the file invalid. Elsewhere, vendors also store data that is not boxes."""
_SAMPLE_DATA_TYPES = {b"mdat", b"moof", b"mfra", b"sidx", b"ssix", b"styp", b"prft"}
"""Top-level boxes whose number may grow with the duration, and which are therefore not stored."""
_STSD_PREFIX_SIZE = 8
_VIDEO_ENTRY_PREFIX_SIZE = 78
_AUDIO_ENTRY_PREFIX_SIZES = {0: 28, 1: 44, 2: 64}
"""For each version of QuickTime's sound description."""
_MAX_PADDING_SIZE = 2**16


@dataclass
class BoxNode:
    """A box in the hierarchy.

    Attributes:
        box: Its type and position.
        children: The boxes in its payload, if it is a known container.
        children_offset: The offset of the first child, or None if the box was not parsed as a container.
        unparsed_size: The number of bytes after the last child that are neither boxes nor padding.
    """

    box: Box
    children: list["BoxNode"] = field(default_factory=list)
    children_offset: int | None = None
    unparsed_size: int = 0

    @property
    def type(self) -> bytes:
        """The four-character type of the box."""
        return self.box.type

    def find_all(self, *path: bytes) -> list["BoxNode"]:
        """Return the descendants that `path`, one box type per level, leads to."""
        nodes = [self]
        for box_type in path:
            nodes = [child for node in nodes for child in node.children if child.type == box_type]
        return nodes

    def find_first(self, *path: bytes) -> "BoxNode | None":
        """Return the first descendant that `path` leads to, or None."""
        return next(iter(self.find_all(*path)), None)


def read_box_tree(file: BinaryIO) -> BoxNode:
    """Return the root node of `file`. Its children are the top-level boxes, and its `unparsed_size` is the trailer's.

    Raises:
        InvalidBoxError: The movie structure is damaged, or has over `MAX_NODE_COUNT` boxes.
    """
    return _TreeReader(file).read_root()


def read_payload(file: BinaryIO, node: BoxNode, max_size: int = MAX_PAYLOAD_SIZE) -> bytes:
    """Return the payload of `node` from `file`, truncated to `max_size` bytes."""
    file.seek(node.box.payload_offset)
    return file.read(min(node.box.payload_size, max_size))


def encode_box(box_type: bytes, payload: bytes) -> bytes:
    """Return the bytes of a box of `box_type` that contains `payload`, with a 32-bit size."""
    return struct.pack(">I4s", HEADER_SIZE + len(payload), box_type) + payload


def get_sample_entries(track: BoxNode) -> list[BoxNode]:
    """Return the sample descriptions of the `trak` node `track`."""
    return [entry for table in track.find_all(b"mdia", b"minf", b"stbl", b"stsd") for entry in table.children]


def read_field_after_times(file: BinaryIO, header: BoxNode) -> int:
    """Return the timescale of an `mvhd` or `mdhd` `header` in `file`, or the track ID of a `tkhd` one.

    Both are the 32-bit field that follows the modification time.
    """
    payload = read_payload(file, header, 24)
    offset = 20 if payload.startswith(b"\1") else 12
    return int.from_bytes(payload[offset : offset + 4])


def read_tracks(file: BinaryIO, root: BoxNode) -> dict[int, BoxNode]:
    """Return the `trak` nodes under `root` in the order of `file`, by track ID, which is also FFmpeg's stream ID."""
    return {
        read_field_after_times(file, header): track
        for track in root.find_all(b"moov", b"trak")
        for header in track.find_all(b"tkhd")
    }


class _TreeReader:
    """A recursive parser that counts its nodes and remembers the media type of the current track."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._node_counter = count(1)
        self._handler_type = b""

    def read_root(self) -> BoxNode:
        root = BoxNode(Box(b"", 0, self._file.seek(0, os.SEEK_END), 0), children_offset=0)
        for box in self._iterate_top_level(root):
            if box.type not in _SAMPLE_DATA_TYPES:
                root.children.append(self._read_node(box, 0 if box.type == b"moov" else None))
        return root

    def _iterate_top_level(self, root: BoxNode) -> Iterator[Box]:
        try:
            for box in iterate_boxes(self._file):
                if min(box.type) < ord(" "):
                    raise InvalidBoxError(box.offset, "has no valid type")
                yield box
        except InvalidBoxError as error:
            box_type = self._read_bytes(error.offset + 4, 4)
            if box_type == b"moof" or not root.find_first(b"moov"):
                raise
            # Whether a short `mdat` lacks samples is decided from the sample table.
            if box_type != b"mdat":
                root.unparsed_size = self._measure_unparsed(error.offset, root.box.end_offset)

    def _read_node(self, box: Box, prefix_size: int | None, is_sample_entry: bool = False) -> BoxNode:
        if next(self._node_counter) > MAX_NODE_COUNT:
            raise InvalidBoxError(box.offset, f"exceeds the limit of {MAX_NODE_COUNT} boxes")
        node = BoxNode(box)
        if prefix_size is None or prefix_size > box.payload_size:
            return node
        node.children_offset = box.payload_offset + prefix_size
        for child in self._iterate_children(node, node.children_offset):
            if box.type == b"mdia" and child.type == b"hdlr":
                self._handler_type = self._read_bytes(child.payload_offset + 8, 4)
            if is_sample_entry:
                node.children.append(self._read_node(child, None))
            elif box.type == b"stsd":
                node.children.append(self._read_node(child, self._get_entry_prefix_size(child), is_sample_entry=True))
            else:
                node.children.append(self._read_node(child, self._get_prefix_size(box.type, child)))
        return node

    def _iterate_children(self, node: BoxNode, start_offset: int) -> Iterator[Box]:
        try:
            for child in iterate_boxes(self._file, start_offset, node.box.end_offset):
                if child.type == bytes(4) and not self._measure_unparsed(child.offset, node.box.end_offset):
                    return
                yield child
        except InvalidBoxError as error:
            node.unparsed_size = self._measure_unparsed(error.offset, node.box.end_offset)
            if node.unparsed_size >= HEADER_SIZE and node.type in _REQUIRED_CONTAINERS:
                raise

    def _get_prefix_size(self, parent_type: bytes, box: Box) -> int | None:
        """Return the number of payload bytes before the first child, or None if `box` is not a container."""
        if box.type not in _CONTAINER_CHILDREN.get(parent_type, ()):
            return None
        if box.type == b"stsd":
            return _STSD_PREFIX_SIZE
        # `meta` is a full box in ISO BMFF, and a plain container in QuickTime and on Android.
        if box.type == b"meta" and self._read_bytes(box.payload_offset, 4) == bytes(4):
            return FULL_BOX_PREFIX_SIZE
        return 0

    def _get_entry_prefix_size(self, entry: Box) -> int | None:
        if self._handler_type == b"vide":
            return _VIDEO_ENTRY_PREFIX_SIZE
        if self._handler_type == b"soun":
            version = int.from_bytes(self._read_bytes(entry.payload_offset + 8, 2))
            return _AUDIO_ENTRY_PREFIX_SIZES.get(version)
        return None

    def _measure_unparsed(self, start_offset: int, end_offset: int) -> int:
        """Return the size of a byte range, or 0 if it is zero padding, with which QuickTime may end a container."""
        size = end_offset - start_offset
        is_padding = size <= _MAX_PADDING_SIZE and not any(self._read_bytes(start_offset, size))
        return 0 if is_padding else size

    def _read_bytes(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)
