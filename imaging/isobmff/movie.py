"""Reading the parts of an MP4, MOV or 3GP file that FFmpeg does not expose as streams or tags.

These are the edit lists, the IDs of the chapter tracks, and the optional boxes, such as vendor metadata.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .box_tree import BoxNode, get_sample_entries, read_box_tree, read_payload, read_tracks
from .edit_list import Span, is_spliced, read_spans

_MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
_STRUCTURE_TYPES = frozenset(
    b"ftyp pdin free skip wide moov mvhd iods mvex trak tkhd tref edts elst mdia mdhd hdlr minf vmhd smhd nmhd sthd "
    b"gmhd dinf stbl stsd stts ctts cslg stss stps stsh sdtp stdp padb stsc stsz stz2 stco co64 sgpd sbgp subs "
    b"chpl".split()
)
"""Boxes that describe the file layout, the samples or the chapters. The muxer writes its own."""
_CODEC_TYPES = frozenset(
    b"avcC hvcC vvcC av1C vpcC apvC d263 esds glbl btrt m4ds pasp fiel chrm "
    b"wave chan chnl srat pcmC alac damr dawp dac3 dec3 dOps dfLa dmlp ddts dqcp devc".split()
)
"""Boxes of a sample entry that configure the decoder. The muxer writes its own."""
_CODE_POINT_COLOR_TYPES = (b"nclx", b"nclc")
_MAX_CHAPTER_REFERENCE_SIZE = 4096


class OptionalBox(NamedTuple):
    """A box that the muxer does not regenerate: it is lost unless it is copied or converted.

    Attributes:
        node: The box.
        ancestors: The boxes that contain it, from the top level to its parent.
        track_id: The ID of the track that contains it, or None.
    """

    node: BoxNode
    ancestors: tuple[BoxNode, ...]
    track_id: int | None

    @property
    def parent_type(self) -> bytes | None:
        """The type of the parent box, or None at the top level."""
        return self.ancestors[-1].type if self.ancestors else None

    @property
    def is_in_sample_entry(self) -> bool:
        """Whether the parent is a sample entry, which describes how a track is coded and presented."""
        return len(self.ancestors) > 1 and self.ancestors[-2].type == b"stsd"


@dataclass(frozen=True)
class Movie:
    """The structure of one file. Track IDs are FFmpeg's stream IDs.

    Attributes:
        root: The parent of the top-level boxes.
        tracks: The `trak` boxes by track ID.
        spans: The edit list of each track by track ID.
        chapter_track_ids: The IDs of the tracks that hold chapter titles.
        optional_boxes: The boxes that the muxer does not regenerate, in file order.
    """

    root: BoxNode
    tracks: dict[int, BoxNode]
    spans: dict[int, list[Span]]
    chapter_track_ids: frozenset[int]
    optional_boxes: tuple[OptionalBox, ...]

    @property
    def spliced_track_ids(self) -> set[int]:
        """The tracks whose edit lists FFmpeg must not apply."""
        return {track_id for track_id, spans in self.spans.items() if is_spliced(spans)}

    def has_sample_entry_box(self, track_id: int, box_type: bytes) -> bool:
        """Return whether a sample entry of the track `track_id` has a child of type `box_type`."""
        track = self.tracks.get(track_id)
        return track is not None and any(entry.find_first(box_type) for entry in get_sample_entries(track))


def read_movie(path: Path) -> Movie | None:
    """Return the structure of the video file at `path`, or None if it is Matroska.

    Raises:
        InvalidBoxError: The structure is damaged.
        EditListError: An edit list is invalid.
    """
    with path.open("rb") as file:
        if file.read(len(_MATROSKA_SIGNATURE)) == _MATROSKA_SIGNATURE:
            return None
        root = read_box_tree(file)
        tracks = read_tracks(file, root)
        spans = {track_id: read_spans(file, root, track) for track_id, track in tracks.items()}
        track_id_by_offset = {track.box.offset: track_id for track_id, track in tracks.items()}
        chapter_track_ids = frozenset(_read_chapter_track_ids(file, root))
        optional_boxes = []
        for node, ancestors in _find_optional_boxes(file, root, ()):
            # A track is a child of `moov`, and so is the second ancestor of the boxes in it.
            track_id = track_id_by_offset.get(ancestors[1].box.offset) if len(ancestors) > 1 else None
            optional_boxes.append(OptionalBox(node, ancestors, track_id))
        return Movie(root, tracks, spans, chapter_track_ids, tuple(optional_boxes))


def _read_chapter_track_ids(file: BinaryIO, root: BoxNode) -> Iterator[int]:
    for reference in root.find_all(b"moov", b"trak", b"tref", b"chap"):
        payload = read_payload(file, reference, _MAX_CHAPTER_REFERENCE_SIZE)
        for offset in range(0, len(payload), 4):
            yield int.from_bytes(payload[offset : offset + 4])


def _is_structure(parent: BoxNode, node: BoxNode) -> bool:
    if node.type == b"udta":
        # It is parsed in a movie or a track, where its children can be copied one by one.
        return node.children_offset is not None
    return parent.type == b"stsd" or node.type in _STRUCTURE_TYPES


def _find_optional_boxes(
    file: BinaryIO, parent: BoxNode, ancestors: tuple[BoxNode, ...]
) -> Iterator[tuple[BoxNode, tuple[BoxNode, ...]]]:
    is_sample_entry = len(ancestors) > 1 and ancestors[-2].type == b"stsd"
    for node in parent.children:
        if is_sample_entry:
            has_code_points = node.type == b"colr" and read_payload(file, node, 4) in _CODE_POINT_COLOR_TYPES
            if node.type not in _CODEC_TYPES | {b"free", b"skip"} and not has_code_points:
                yield node, ancestors
        elif not _is_structure(parent, node):
            yield node, ancestors
        elif node.type != b"tref":
            yield from _find_optional_boxes(file, node, (*ancestors, node))
