"""Reading and editing the EXIF and XMP metadata of an image.

EXIF is a TIFF structure: a chain of image file directories (IFDs), each a list of 12-byte entries that hold a tag, a
type, a count, and a value or its offset. Where possible it is patched in place, because serializing it again would
break the absolute offsets inside maker notes.
"""

import re
import struct
from collections.abc import Sized
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image
from PIL.ExifTags import IFD, TAGS, Base

from .orientation import ORIENTATIONS

ImageMetadata = dict[str, Any]
"""The metadata of an image. Every key is optional:

- `exif`, `xmp`, `icc_profile` and `dpi`: as in Pillow. `exif` starts with `EXIF_HEADER`.
- `jpeg`, `png`, `tiff` and `heic`: the segments, chunks, tags or properties that only that format can hold.
- `nclx`: from HEIC and AVIF, the ITU-T H.273 codes of the color primaries and the transfer function.
- `coding`: from HEIC and AVIF, the bit depth and the chroma subsampling.
- `scale`: for the PNG and TIFF writers, the `SampleScale` of 16-bit samples.
"""

EXIF_HEADER = b"Exif\0\0"
"""Precedes the TIFF structure. Offsets within EXIF count from its end."""

_FIRST_IFD_POINTER_OFFSET = len(EXIF_HEADER) + 4
_ENTRY_SIZE = 12
_ENTRY_TYPE_OFFSET = 2
_ENTRY_VALUE_OFFSET = 8
_POINTER_SIZE = 4
_INTEGER_FORMATS = {3: "H", 4: "I"}
"""The `struct` formats of the TIFF types SHORT and LONG."""
_JPEG_SIGNATURE = b"\xff\xd8"

_XMP_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))(\d)""")
_ATTACHMENT_PROPERTY_NAMES = (
    rb"(?:hdrgm|GDepth|GImage):\w+|G?Camera:(?:MotionPhoto|MicroVideo)\w*"
    rb"|G?Container:Directory|xmp:Thumbnails|xmpNote:HasExtendedXMP"
)
"""The XMP properties that describe attachments of a file: gain maps, motion photo videos, depth maps and thumbnails."""
_XMP_ATTACHMENT_ATTRIBUTE = rb"""\s(?:%b)=(?:"[^"]*"|'[^']*')""" % _ATTACHMENT_PROPERTY_NAMES
_XMP_ATTACHMENT_ELEMENT = rb"<(%b)(?:\s[^<>]*)?(?<!/)>.*?</\1>" % _ATTACHMENT_PROPERTY_NAMES
_XMP_ATTACHMENT = re.compile(_XMP_ATTACHMENT_ATTRIBUTE + b"|" + _XMP_ATTACHMENT_ELEMENT, re.DOTALL)


class _Ifd(NamedTuple):
    """The layout of an image file directory. Offsets count from the start of `EXIF_HEADER`."""

    byte_order: str
    entry_offsets: dict[int, int]
    """By tag."""
    next_pointer_offset: int
    """Where the pointer to the next IFD is stored."""


class _IntegerField(NamedTuple):
    struct_format: str
    offset: int


def get_orientation(metadata: ImageMetadata) -> int:
    """Return the orientation, 1 to 8, in the EXIF or else the XMP of `metadata`, or 1 if it is absent or invalid."""
    orientation = None
    if field := _find_orientation_field(metadata.get("exif", b"")):
        (orientation,) = struct.unpack_from(field.struct_format, metadata["exif"], field.offset)
    elif match := _XMP_ORIENTATION.search(metadata.get("xmp", b"")):
        orientation = int(match[2])
    return orientation if orientation in ORIENTATIONS else 1


def with_orientation(metadata: ImageMetadata, orientation: int) -> ImageMetadata:
    """Return a copy of `metadata` whose EXIF and XMP state `orientation`. An EXIF tag is added only if it is needed."""
    updated = dict(metadata)
    exif = bytearray(metadata.get("exif", b""))
    if field := _find_orientation_field(exif):
        struct.pack_into(field.struct_format, exif, field.offset, orientation)
        updated["exif"] = bytes(exif)
    elif orientation != 1:
        tags = parse_exif(metadata)
        tags[Base.Orientation] = orientation
        updated["exif"] = serialize_exif(tags)
    if "xmp" in metadata:
        updated["xmp"] = _XMP_ORIENTATION.sub(rb"\g<1>%d" % orientation, metadata["xmp"])
    return updated


def parse_exif(metadata: ImageMetadata) -> Image.Exif:
    """Return the EXIF tags of `metadata`, which are empty if the EXIF is absent or cannot be parsed."""
    tags = Image.Exif()
    try:
        tags.load(metadata.get("exif", b""))
    except (SyntaxError, struct.error):
        return Image.Exif()
    return tags


def serialize_exif(tags: Image.Exif) -> bytes:
    """Return `tags` as bytes that start with `EXIF_HEADER`. Non-ASCII text in `tags` is replaced by its bytes."""
    # Pillow decodes text as Latin-1, but encodes it as ASCII.
    tags.update(
        {tag: text.encode("latin-1") for tag, text in tags.items() if isinstance(text, str) and not text.isascii()}
    )
    return tags.tobytes()


def read_exif_value(metadata: ImageMetadata, *tags: int) -> int | bytes | None:
    """Read one EXIF value of up to 4 bytes. Unlike Pillow, this neither parses other tags nor warns of damaged ones.

    Args:
        metadata: The image's metadata.
        *tags: The tags of the nested IFDs that lead to the value, followed by the value's own tag.

    Returns:
        An integer for the types SHORT and LONG, 4 bytes for any other type, or None if the tag is absent.
    """
    exif = metadata.get("exif", b"")
    value_offset = _FIRST_IFD_POINTER_OFFSET
    with suppress(struct.error, KeyError):
        for tag in tags:
            ifd = _read_ifd(exif, value_offset)
            entry_offset = ifd.entry_offsets[tag]
            value_offset = entry_offset + _ENTRY_VALUE_OFFSET
        (field_type,) = struct.unpack_from(f"{ifd.byte_order}H", exif, entry_offset + _ENTRY_TYPE_OFFSET)
        return struct.unpack_from(ifd.byte_order + _INTEGER_FORMATS.get(field_type, "4s"), exif, value_offset)[0]
    return None


def shrink_exif(exif: bytes, max_size: int) -> tuple[bytes, list[str]]:
    """Serialize EXIF again, removing its largest values until it fits.

    Args:
        exif: The EXIF, starting with `EXIF_HEADER`.
        max_size: The maximum size of the result in bytes.

    Returns:
        The new EXIF, which is empty if `exif` is damaged, and a description of each part that was removed.
    """
    descriptions = []
    try:
        tags = Image.Exif()
        tags.load(exif)
        ifds: list[Any] = [tags, *(tags.get_ifd(tag) for tag in (IFD.Exif, IFD.GPSInfo) if tag in tags)]
        entries = [(ifd, tag, value) for ifd in ifds for tag, value in ifd.items() if isinstance(value, Sized)]
        entries.sort(key=lambda entry: len(entry[2]))
        while len(serialized := serialize_exif(tags)) > max_size:
            ifd, tag, value = entries.pop()
            del ifd[tag]
            tag_name = TAGS.get(tag, f"tag {tag:#06x}")
            descriptions.append(f"EXIF {tag_name} of {len(value)} bytes")
    except Exception:  # Pillow raises many exception types for damaged EXIF.
        return b"", [f"EXIF of {len(exif)} bytes"]
    return serialized, descriptions or ["EXIF data that no tag describes"]


def remove_stale_metadata(metadata: ImageMetadata) -> ImageMetadata:
    """Return a copy of `metadata` without the parts that are wrong for an output with new pixels.

    These are the EXIF thumbnail, which galleries would display instead of the new pixels, and the XMP properties that
    describe attachments, which are not copied.
    """
    updated = dict(metadata)
    if "exif" in metadata:
        updated["exif"] = _remove_thumbnail(metadata["exif"])
    if "xmp" in metadata:
        updated["xmp"] = _XMP_ATTACHMENT.sub(b"", metadata["xmp"])
    return updated


def _remove_thumbnail(exif: bytes) -> bytes:
    """Unlink the second IFD, which describes the thumbnail, and erase its JPEG data without moving any other byte."""
    try:
        first_ifd = _read_ifd(exif, _FIRST_IFD_POINTER_OFFSET)
        pointer_offset = first_ifd.next_pointer_offset
        has_second_ifd = _read_uint32(exif, first_ifd.byte_order, pointer_offset) != 0
    except struct.error:
        return exif
    if not has_second_ifd:
        return exif
    unlinked = exif[:pointer_offset] + bytes(_POINTER_SIZE) + exif[pointer_offset + _POINTER_SIZE :]
    try:
        byte_order, entry_offsets, _ = _read_ifd(exif, pointer_offset)
        tiff_offset = _read_uint32(exif, byte_order, entry_offsets[Base.JpegIFOffset] + _ENTRY_VALUE_OFFSET)
        size = _read_uint32(exif, byte_order, entry_offsets[Base.JpegIFByteCount] + _ENTRY_VALUE_OFFSET)
    except (struct.error, KeyError):
        return unlinked
    start_offset = len(EXIF_HEADER) + tiff_offset
    if not exif.startswith(_JPEG_SIGNATURE, start_offset):
        return unlinked
    following_bytes = unlinked[start_offset + size :]
    if not following_bytes:
        return unlinked[:start_offset]
    return unlinked[:start_offset] + bytes(size) + following_bytes


def _find_orientation_field(exif: bytes | bytearray) -> _IntegerField | None:
    with suppress(struct.error, KeyError):
        ifd = _read_ifd(exif, _FIRST_IFD_POINTER_OFFSET)
        entry_offset = ifd.entry_offsets[Base.Orientation]
        (field_type,) = struct.unpack_from(f"{ifd.byte_order}H", exif, entry_offset + _ENTRY_TYPE_OFFSET)
        return _IntegerField(ifd.byte_order + _INTEGER_FORMATS[field_type], entry_offset + _ENTRY_VALUE_OFFSET)
    return None


def _read_ifd(exif: bytes | bytearray, pointer_offset: int) -> _Ifd:
    """Return the IFD that the pointer at `pointer_offset` refers to. Raises `struct.error` if it is out of bounds."""
    byte_order = "<" if exif.startswith(EXIF_HEADER + b"II") else ">"
    ifd_offset = len(EXIF_HEADER) + _read_uint32(exif, byte_order, pointer_offset)
    (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, ifd_offset)
    start_offset = ifd_offset + 2
    end_offset = start_offset + _ENTRY_SIZE * entry_count
    entry_offsets = {}
    for offset in range(start_offset, end_offset, _ENTRY_SIZE):
        # The padding bytes make this fail unless the entry is complete.
        (tag,) = struct.unpack_from(f"{byte_order}H10x", exif, offset)
        entry_offsets[tag] = offset
    return _Ifd(byte_order, entry_offsets, end_offset)


def _read_uint32(exif: bytes | bytearray, byte_order: str, offset: int) -> int:
    return struct.unpack_from(f"{byte_order}I", exif, offset)[0]
