"""Describing the metadata of a source video that its output lacks, in phrases for a warning, such as "its tag title".

Metadata has three forms: the boxes of an MP4, MOV or 3GP file; FFmpeg's side data, which is typed data attached to a
stream or a frame; and FFmpeg's tags, which are pairs of strings.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from av.container import InputContainer

from ..isobmff.box_tree import HEADER_SIZE, BoxNode, read_payload
from ..isobmff.movie import Movie, OptionalBox

_DESCRIPTIONS = {
    "its stereo 3D layout": ("st3d", "stereo3d"),
    "its second view": ("lhvC", "viewid", "hevcconf", "3dreferencedisplays", "threedreferencedisplays"),
    "its spherical projection": ("sv3d", "spherical"),
    "its spatial audio layout": ("SA3D", "SAND"),
    "its HDR mastering display metadata": ("mdcv", "SmDm", "masteringdisplaymetadata"),
    "its HDR content light level": ("clli", "CoLL", "contentlightlevel"),
    "its ambient viewing environment": ("amve", "ambientviewingenvironment"),
    "its Dolby Vision metadata": ("dvcC", "dvvC", "dvwC", "doviconf", "dovirpubuffer", "dovimetadata"),
    "its HDR10+ metadata": ("dynamichdrplus", "dynamichdr10plus"),
    "its ICC profile": ("colr", "iccprofile"),
    "its closed captions": ("a53cc",),
    "its Samsung metadata (sefd), such as slow-motion ranges": ("sefd",),
}
"""The box types and side data names of each known feature, so that it is named once. Others are named as they are."""
_DESCRIPTION_BY_NAME = {name: description for description, names in _DESCRIPTIONS.items() for name in names}
_CODING_SIDE_DATA = frozenset(
    {
        "displaymatrix",
        "framecropping",
        "palette",
        "skipsamples",
        "goptimecode",
        "panscan",
        "seiunregistered",
        "cpbproperties",
        "newextradata",
        "paramchange",
    }
)
"""Side data that is applied, or that describes only the source's encoding."""
_APERTURE_TYPES = (b"clap", b"tapt")
"""Where these boxes are not copied, the frames are cropped."""
_STALE_TAGS = frozenset(
    {
        "major_brand",
        "minor_version",
        "compatible_brands",
        "encoder",
        "vendor_id",
        "duration",
        "bps",
        "number_of_frames",
        "number_of_bytes",
        "_statistics_writing_app",
        "_statistics_writing_date_utc",
        "_statistics_tags",
    }
)
"""Tags about the bytes of the source."""
_CONVERTED_BOX_TYPES = frozenset({b"covr", b"loci", b"\xa9too", b"\xa9swr", b"\xa9enc"})
"""User data that FFmpeg reads as a stream, as a stale tag, or as a tag whose text is not in the box."""
_UTF8_TYPE = 1
_ITEM_VALUE_OFFSET = 16
"""An `ilst` item holds a `data` box: its header, the value's type, a locale and the value."""
_TEXT_OFFSETS = (0, 4, 6, _ITEM_VALUE_OFFSET)
"""Where the text starts in a track name, in QuickTime user data, in 3GPP user data and in an `ilst` item."""
_MAX_CONVERTED_NUMBER_SIZE = 4
"""FFmpeg truncates or skips numbers with more bytes."""
_MAX_TAG_SIZE = 2**16
_MAX_NAME_LENGTH = 80
_MAX_NAME_COUNT = 20


class TypedKey(NamedTuple):
    """A QuickTime metadata key whose value is not text.

    Attributes:
        name: The key, such as `com.android.capture.fps`.
        is_convertible: Whether FFmpeg's string for it, if there is one, has the right value.
    """

    name: str
    is_convertible: bool


def remove_stale_tags(tags: dict[str, str]) -> dict[str, str]:
    """Return `tags` without those that describe the source's encoding. Matroska may append a language to a key."""
    return {key: value for key, value in tags.items() if key.lower().partition("-")[0] not in _STALE_TAGS}


def list_side_data(stream: Any, frame_side_data: Iterable[Any] = ()) -> set[str]:
    """Return the names of the side data of the video stream `stream`, and of a frame's `frame_side_data`."""
    return {*stream.codec_context.coded_side_data, *(side_data_type.name for side_data_type in frame_side_data)}


def describe_dropped_side_data(source_names: set[str], output_names: set[str]) -> list[str]:
    """Return a description of each kind of side data in `source_names` that is not in `output_names`."""

    def describe_all(names: set[str]) -> dict[str, str]:
        # FFmpeg spells one kind differently in streams and in frames: stereo_3d and STEREO3D.
        spellings = {name.lower().replace("_", ""): name.lower() for name in sorted(names)}
        return {
            _DESCRIPTION_BY_NAME.get(key, key): _DESCRIPTION_BY_NAME.get(key, f"its {name} side data")
            for key, name in spellings.items()
            if key not in _CODING_SIDE_DATA
        }

    kept_descriptions = describe_all(output_names)
    return [description for key, description in describe_all(source_names).items() if key not in kept_descriptions]


def describe_dropped_tags(source_tags: list[dict[str, str]], output: InputContainer) -> Iterator[str]:
    """Yield a description of each tag whose key is not in the same dictionary of `output`, nor its value in any.

    Args:
        source_tags: The tags of the source container, then those for each output stream.
        output: The written file.
    """
    output_values = {"", "und", *_list_tag_values(output)}
    output_tags = [output.metadata, *(stream.metadata for stream in output.streams)]
    for tags, kept_tags in zip(source_tags, output_tags, strict=False):
        output_keys = {key.lower() for key in kept_tags}
        for key, value in remove_stale_tags(tags).items():
            if key.lower() not in output_keys and value not in output_values:
                yield f"its tag {_format_name(key)}"


def describe_dropped_boxes(
    path: Path, movie: Movie, track_ids: list[int], copied_boxes: list[OptionalBox], output: InputContainer
) -> Iterator[str]:
    """Yield a description of each box and each unparsed byte range of `movie` that the output does not have.

    Args:
        path: The file that `movie` was read from.
        movie: The source's structure.
        track_ids: The source tracks that the output has. The boxes of any other track are not listed one by one.
        copied_boxes: The boxes that were copied.
        output: The written file, whose tags show which other boxes were converted.
    """
    copied_offsets = {box.node.box.offset for box in copied_boxes}
    tag_values = {value.encode(errors="replace") for value in _list_tag_values(output) if value}
    with path.open("rb") as file:
        for box in movie.optional_boxes:
            if box.node.box.offset in copied_offsets or box.track_id not in (None, *track_ids):
                continue
            if box.node.type in _APERTURE_TYPES:
                continue
            if box.node.type == b"meta" and box.node.find_first(b"ilst") and "matroska" in output.format.name:
                yield from _describe_dropped_items(file, box, tag_values, output.metadata)
            elif box.parent_type != b"udta" or not _is_converted(file, box.node, tag_values):
                yield _describe_box(file, (*box.ancestors, box.node))
    parents = [*movie.root.find_all(b"moov"), *(movie.tracks[key] for key in track_ids if key in movie.tracks)]
    for user_data in (node for parent in parents for node in parent.find_all(b"udta") if node.unparsed_size):
        yield f"{user_data.unparsed_size} bytes of its udta box"
    if movie.root.unparsed_size:
        yield f"its trailer of {movie.root.unparsed_size} bytes"


def read_typed_keys(path: Path, movie: Movie) -> list[TypedKey]:
    """Return the metadata keys of `movie`, which was read from `path`, whose values are not text."""
    with path.open("rb") as file:
        return [
            TypedKey(name, _is_convertible_number(item))
            for box in movie.optional_boxes
            for name, item in _iterate_items(file, box.node)
            if name is not None and not _is_text(file, item)
        ]


def summarize_descriptions(descriptions: Iterable[str]) -> tuple[str, ...]:
    """Return `descriptions` without duplicates, and with a count in place of those beyond `_MAX_NAME_COUNT`."""
    unique_descriptions = tuple(dict.fromkeys(descriptions))
    if len(unique_descriptions) <= _MAX_NAME_COUNT:
        return unique_descriptions
    return (*unique_descriptions[:_MAX_NAME_COUNT], f"{len(unique_descriptions) - _MAX_NAME_COUNT} more items")


def _list_tag_values(container: InputContainer) -> list[str]:
    stream_values = [value for stream in container.streams for value in stream.metadata.values()]
    return [*container.metadata.values(), *stream_values]


def _describe_dropped_items(
    file: BinaryIO, box: OptionalBox, tag_values: set[bytes], output_tags: dict[str, str]
) -> Iterator[str]:
    output_keys = {key.lower() for key in output_tags}
    for name, item in _iterate_items(file, box.node):
        if name is None:
            if not _is_converted(file, item, tag_values):
                yield _describe_box(file, (*box.ancestors, box.node, item))
        elif _is_text(file, item):
            if name.lower() not in _STALE_TAGS | output_keys and not _is_converted(file, item, tag_values):
                yield f"its tag {_format_name(name)}"
        elif name.lower() in output_keys:
            yield f"the numeric type of its tag {_format_name(name)}"
        else:
            yield f"its tag {_format_name(name)}"
    if any(part.unparsed_size for part in (box.node, *box.node.children)):
        yield "the damaged part of its meta box"


def _iterate_items(file: BinaryIO, meta: BoxNode) -> Iterator[tuple[str | None, BoxNode]]:
    """Yield each item of a `meta` box with its key, or with None if its box type is not an index into `keys`."""
    names = []
    if keys := meta.find_first(b"keys"):
        payload = read_payload(file, keys, _MAX_TAG_SIZE)
        offset = HEADER_SIZE
        while (size := int.from_bytes(payload[offset : offset + 4])) >= HEADER_SIZE:
            names.append(payload[offset + HEADER_SIZE : offset + size].decode(errors="replace"))
            offset += size
    for item_list in meta.find_all(b"ilst"):
        for item in item_list.children:
            index = int.from_bytes(item.type) - 1
            yield (names[index] if 0 <= index < len(names) else None), item


def _is_text(file: BinaryIO, item: BoxNode) -> bool:
    return int.from_bytes(read_payload(file, item, HEADER_SIZE + 4)[HEADER_SIZE:]) == _UTF8_TYPE


def _is_convertible_number(item: BoxNode) -> bool:
    return item.box.payload_size - _ITEM_VALUE_OFFSET <= _MAX_CONVERTED_NUMBER_SIZE


def _is_converted(file: BinaryIO, node: BoxNode, tag_values: set[bytes]) -> bool:
    """Return whether the text in the box is the value of a tag of the output."""
    payload = read_payload(file, node, _MAX_TAG_SIZE).rstrip(b"\0")
    return node.type in _CONVERTED_BOX_TYPES or any(payload[offset:] in tag_values for offset in _TEXT_OFFSETS)


def _describe_box(file: BinaryIO, nodes: tuple[BoxNode, ...]) -> str:
    types = [node.type.decode("latin-1") for node in nodes]
    if description := _DESCRIPTION_BY_NAME.get(types[-1]):
        return description
    extended_type = f" {read_payload(file, nodes[-1], 16).hex()}" if types[-1] == "uuid" else ""
    return f"its {_format_name('/'.join(types))} box{extended_type}"


def _format_name(name: str) -> str:
    """Return a name from the file in a form that is safe to print on one line."""
    return "".join(character if character.isprintable() else "?" for character in name[:_MAX_NAME_LENGTH])
