"""Copying metadata boxes, byte for byte, from a source into the MP4, MOV or 3GP file that FFmpeg wrote.

FFmpeg reads metadata as strings and writes them to boxes of its own choice, where phones do not look for them.
"""

import os
import struct
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO

from .box_tree import (
    HEADER_SIZE,
    MAX_PAYLOAD_SIZE,
    BoxNode,
    encode_box,
    get_sample_entries,
    read_box_tree,
    read_payload,
    read_tracks,
)
from .movie import Movie, OptionalBox

_DISPLAY_TYPES = frozenset(b"clap colr gama st3d sv3d vexu hfov mdcv clli amve SmDm CoLL SA3D SAND".split())
"""Boxes of a sample entry that say how decoded samples are presented, and so still apply after re-encoding."""
_COPIED_CHILD_TYPES = {b"moov": {b"meta", b"uuid"}, b"trak": {b"meta", b"uuid", b"tapt"}, b"mdia": {b"elng"}}
_XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_RESERVE_PER_TRACK = 128
"""Bytes for a new `udta` header and for 64-bit header times. The movie itself needs as many."""
_HEADER_FORMATS = {b"mvhd": ("II4sI", "QQ4sQ"), b"mdhd": ("II4sI", "QQ4sQ"), b"tkhd": ("II8sI", "QQ8sQ")}
"""For versions 0 and 1: the creation time, the modification time, other fields and the duration."""
_TRACK_SIZE_LENGTH = 8
"""`tkhd` ends with the width and height."""


def select_copied_boxes(path: Path, movie: Movie, track_ids: list[int]) -> list[OptionalBox]:
    """Return the optional boxes of `movie` that stay valid in a re-encoded file, up to `MAX_PAYLOAD_SIZE` in total.

    Args:
        path: The file that `movie` was read from.
        movie: The source's structure.
        track_ids: The source tracks that the output has, with the video first.
    """
    selected_boxes = []
    total_size = 0
    with path.open("rb") as file:
        for optional_box in movie.optional_boxes:
            size = optional_box.node.box.size
            has_destination = optional_box.track_id is None or optional_box.track_id in track_ids
            if has_destination and total_size + size <= MAX_PAYLOAD_SIZE and _is_portable(file, movie, optional_box):
                selected_boxes.append(optional_box)
                total_size += size
    return selected_boxes


def create_placeholder_tags(boxes: list[OptionalBox], track_count: int) -> dict[str, str]:
    """Return container tags that make the muxer reserve the bytes that `copy_boxes` needs.

    `moov` precedes the samples, so it could not grow without moving all of them.

    Args:
        boxes: The result of `select_copied_boxes`.
        track_count: The number of tracks that the output has.
    """
    size = sum(box.node.box.size for box in boxes if box.ancestors) + _RESERVE_PER_TRACK * (track_count + 1)
    return {"title": "x" * size}


def copy_boxes(
    source_path: Path, movie: Movie, boxes: list[OptionalBox], track_ids: list[int], output_path: Path
) -> None:
    """Replace the placeholder tags of the file at `output_path` with `boxes` and the source's header times, in place.

    Args:
        source_path: The file that `movie` was read from.
        movie: The source's structure.
        boxes: The result of `select_copied_boxes`.
        track_ids: The source track of each output track, in order.
        output_path: A file that was muxed with the tags of `create_placeholder_tags`.
    """
    with source_path.open("rb") as source, output_path.open("r+b") as output:
        output_root = read_box_tree(output)
        (output_moov,) = output_root.find_all(b"moov")
        editor = _MovieEditor(source, output)
        editor.copy_header(movie.root.find_first(b"moov", b"mvhd"), output_moov.find_first(b"mvhd"))
        editor.copy_children([box for box in boxes if box.ancestors and box.track_id is None], output_moov)
        # The muxer appends chapter and timecode tracks after those that it was given.
        for track_id, output_track in zip(track_ids, read_tracks(output, output_root).values(), strict=False):
            if source_track := movie.tracks.get(track_id):
                editor.copy_track(source_track, [box for box in boxes if box.track_id == track_id], output_track)
        moov = editor.encode_node(output_moov)
        output.seek(output_moov.box.offset)
        output.write(moov + encode_box(b"free", bytes(output_moov.box.size - len(moov) - HEADER_SIZE)))
        output.seek(0, os.SEEK_END)
        for box in boxes:
            if not box.ancestors:
                output.write(_read_box(source, box.node))


def _is_portable(file: BinaryIO, movie: Movie, optional_box: OptionalBox) -> bool:
    """Return whether the box is known not to depend on file offsets or on the encoded samples."""
    node = optional_box.node
    if optional_box.parent_type is None:
        if node.type == b"sefd":
            # Samsung's offsets count from the end of the box, but its slow-motion ranges depend on the timeline.
            return not movie.spliced_track_ids and node is movie.root.children[-1]
        return node.type == b"uuid" and read_payload(file, node, len(_XMP_UUID)) == _XMP_UUID
    if optional_box.is_in_sample_entry:
        entry = optional_box.ancestors[-1]
        # The second view of a spatial video is a layer (`lhvC`) that is not decoded.
        describes_dropped_view = node.type in (b"vexu", b"hfov") and entry.find_first(b"lhvC") is not None
        is_first_entry = entry is optional_box.ancestors[-2].children[0]
        return node.type in _DISPLAY_TYPES and is_first_entry and not describes_dropped_view
    if node.type == b"meta":
        is_damaged = any(part.unparsed_size for part in (node, *node.children))
        if is_damaged or node.find_first(b"iloc"):
            return False
    return optional_box.parent_type == b"udta" or node.type in _COPIED_CHILD_TYPES.get(optional_box.parent_type, ())


def _read_box(file: BinaryIO, node: BoxNode) -> bytes:
    return encode_box(node.type, read_payload(file, node, node.box.payload_size))


class _MovieEditor:
    """Collects changes to the output's boxes, by their offsets, and encodes the result."""

    def __init__(self, source: BinaryIO, output: BinaryIO) -> None:
        self._source = source
        self._output = output
        self._replacements: dict[int, bytes] = {}
        self._additions: dict[int, list[bytes]] = defaultdict(list)

    def copy_track(self, source_track: BoxNode, boxes: list[OptionalBox], output_track: BoxNode) -> None:
        """Copy the header times of `source_track`, and its optional `boxes`, to `output_track`."""
        entry_boxes = [box for box in boxes if box.is_in_sample_entry]
        has_aperture = any(box.node.type == b"clap" for box in entry_boxes)
        self.copy_header(
            source_track.find_first(b"tkhd"), output_track.find_first(b"tkhd"), copy_track_size=has_aperture
        )
        self.copy_header(source_track.find_first(b"mdia", b"mdhd"), output_track.find_first(b"mdia", b"mdhd"))
        self.copy_children([box for box in boxes if box.parent_type in (b"trak", b"udta")], output_track)
        for media in output_track.find_all(b"mdia"):
            self.copy_children([box for box in boxes if box.parent_type == b"mdia"], media)
        for entry in get_sample_entries(output_track)[:1]:
            self.copy_children(entry_boxes, entry)

    def copy_children(self, boxes: list[OptionalBox], parent: BoxNode) -> None:
        """Add `boxes` to `parent`, in place of its children of the same types and of its user data."""
        children = [box.node for box in boxes if box.parent_type != b"udta"]
        user_data = [_read_box(self._source, box.node) for box in boxes if box.parent_type == b"udta"]
        user_data += [_read_box(self._output, chapters) for chapters in parent.find_all(b"udta", b"chpl")]
        # A `colr` with an ICC profile accompanies the muxer's `colr` with code points.
        replaced_types = {b"udta", *(child.type for child in children)} - {b"colr"}
        for child in parent.children:
            if child.type in replaced_types:
                self._replacements[child.box.offset] = b""
        additions = self._additions[parent.box.offset]
        if user_data:
            additions.append(encode_box(b"udta", b"".join(user_data)))
        additions.extend(_read_box(self._source, child) for child in children)

    def copy_header(self, source: BoxNode | None, output: BoxNode | None, copy_track_size: bool = False) -> None:
        """Copy the creation and modification times of an `mvhd`, `tkhd` or `mdhd` box, widening it if necessary."""
        if source is None or output is None:
            return
        formats = [struct.Struct(f">B3s{fields}") for fields in _HEADER_FORMATS[output.type]]
        source_payload = read_payload(self._source, source)
        source_version = 1 if source_payload.startswith(b"\1") else 0
        source_format = formats[source_version]
        if len(source_payload) < source_format.size:
            return
        _, _, creation_time, modification_time, _, _ = source_format.unpack_from(source_payload)
        payload = read_payload(self._output, output)
        version, flags, _, _, other_fields, duration = formats[payload[0]].unpack_from(payload)
        remainder = payload[formats[version].size :]
        if copy_track_size:
            remainder = remainder[:-_TRACK_SIZE_LENGTH] + source_payload[-_TRACK_SIZE_LENGTH:]
        if max(creation_time, modification_time) >= 2**32:
            version = 1
        fields = formats[version].pack(version, flags, creation_time, modification_time, other_fields, duration)
        self._replacements[output.box.offset] = encode_box(output.type, fields + remainder)

    def encode_node(self, node: BoxNode) -> bytes:
        """Return the output's box `node` with all changes applied."""
        box = node.box
        if box.offset in self._replacements:
            return self._replacements[box.offset]
        if node.children_offset is None:
            return _read_box(self._output, node)
        prefix = read_payload(self._output, node, node.children_offset - box.payload_offset)
        self._output.seek(node.children[-1].box.end_offset if node.children else node.children_offset)
        suffix = self._output.read(box.end_offset - self._output.tell())
        children = [self.encode_node(child) for child in node.children]
        return encode_box(node.type, b"".join([prefix, *children, *self._additions[box.offset], suffix]))
