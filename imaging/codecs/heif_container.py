"""Parsing the structure of a HEIF file (ISO/IEC 23008-12), which is the container of both HEIC and AVIF.

Its `meta` box lists items: coded images, tiles, auxiliary images such as alpha or depth, EXIF and XMP. An item has
properties, such as its color tags, and references to other items. The primary item is the image that viewers display.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..exif import ImageMetadata
from ..isobmff.boxes import Box, InvalidBoxError, iterate_boxes
from .base import UnsupportedImageError
from .trailer import DEPTH_MAP, describe_block, describe_trailer, format_identifier

XMP_CONTENT_TYPE = b"application/rdf+xml"
FULL_BOX_HEADER_SIZE = 4

_STRUCTURAL_BOXES = (b"ftyp", b"meta", b"mdat", b"free", b"skip", b"etyp")
_IMAGE_TYPES = (b"hvc1", b"av01", b"avc1", b"jpeg", b"grid", b"iden", b"iovl", b"lhv1", b"unci")
_ALPHA_URNS = (b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
_GAIN_MAP = "its gain map"
_AUXILIARY_NAMES = {b"auxid:2": DEPTH_MAP, b"depth": DEPTH_MAP, b"gainmap": _GAIN_MAP}
"""By a part of the URN in an auxiliary image's `auxC` property."""


class Property(NamedTuple):
    """A property of an item: the `type` and `payload` of its box, and whether a reader must understand it."""

    type: bytes
    payload: bytes
    is_essential: bool = False


@dataclass
class Item:
    """An entry of the `meta` box, without its data.

    Attributes:
        type: The four-character item type, such as `hvc1`, `grid` or `Exif`.
        content_type: The MIME type of a `mime` item, or the URI of a `uri ` item.
        properties: The properties that are associated with it, in order.
        references: The IDs of the items that it refers to, by the type of the reference.
    """

    type: bytes
    content_type: bytes = b""
    properties: list[Property] = field(default_factory=list)
    references: dict[bytes, list[int]] = field(default_factory=dict)

    def get_property(self, property_type: bytes, prefix: bytes = b"") -> bytes | None:
        """Return the payload of the first property of `property_type` that starts with `prefix`, or None."""
        payloads = (entry.payload for entry in self.properties if entry.type == property_type)
        return next((payload for payload in payloads if payload.startswith(prefix)), None)


class HeifContainer:
    """The parsed structure of a HEIF file.

    Args:
        content: All bytes of the file.

    Attributes:
        items: The items by their IDs.
        primary_id: The ID of the primary item.
        primary_item: That item.
        end_offset: The offset of the trailer, or the file's size if there is none.

    Raises:
        UnsupportedImageError: The `meta` box is missing or damaged.
    """

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._file = io.BytesIO(content)
        self._boxes = list(self._iterate_top_level())
        self.end_offset = self._boxes[-1].end_offset if self._boxes else 0
        self.items: dict[int, Item] = {}
        try:
            (meta,) = (box for box in self._boxes if box.type == b"meta")
            self._meta_boxes = {box.type: box for box in self._iterate_children(meta, FULL_BOX_HEADER_SIZE)}
            self.primary_id = int.from_bytes(self.get_meta_payload(b"pitm")[FULL_BOX_HEADER_SIZE:])
            self._read_items(self._meta_boxes[b"iinf"])
            self._read_properties(self._meta_boxes[b"iprp"])
            if b"iref" in self._meta_boxes:
                self._read_references(self._meta_boxes[b"iref"])
            self.primary_item = self.items[self.primary_id]
        except (ValueError, LookupError, struct.error) as error:
            raise UnsupportedImageError(
                "has no valid HEIF meta box: it is damaged or truncated, or is only an image sequence"
            ) from error

    def get_meta_payload(self, box_type: bytes) -> bytes:
        """Return the payload of the child of `meta` that has `box_type`."""
        return self._get_payload(self._meta_boxes[box_type])

    def get_color_metadata(self) -> ImageMetadata:
        """Return metadata with the `nclx` color codes of the primary image or its tiles, or empty metadata."""
        for item_id in (self.primary_id, *self.primary_item.references.get(b"dimg", ())):
            if item_id in self.items and (payload := self.items[item_id].get_property(b"colr", b"nclx")):
                return {"nclx": struct.unpack_from(">HH", payload, 4)}
        return {}

    def describe_dropped_content(self) -> tuple[str, ...]:
        """Return a description of each part except the primary image, its alpha, EXIF, XMP and thumbnails."""
        dropped = list(self._describe_items())
        for box in self._boxes:
            if box.type == b"moov":
                dropped.append("its image sequence or video track")
            elif box.type not in _STRUCTURAL_BOXES:
                dropped.append(describe_block(self._get_payload(box), f"{format_identifier(box.type)} box"))
        return (*dict.fromkeys(dropped), *describe_trailer(self._content[self.end_offset :]))

    def _describe_items(self) -> Iterator[str]:
        # Tiles belong to the image that is derived from them, and a `tmap` derives from the primary and its gain map.
        input_ids = {item_id for item in self.items.values() for item_id in item.references.get(b"dimg", ())}
        image_count = 0
        for item_id, item in self.items.items():
            if item_id == self.primary_id or item_id in input_ids or b"thmb" in item.references:
                continue
            if auxiliary_type := item.get_property(b"auxC"):
                urn = auxiliary_type[FULL_BOX_HEADER_SIZE:].partition(b"\0")[0]
                if urn not in _ALPHA_URNS:
                    names = (name for part, name in _AUXILIARY_NAMES.items() if part in urn)
                    yield next(names, f"its auxiliary image {format_identifier(urn.rpartition(b':')[2])}")
            elif item.type == b"tmap":
                yield _GAIN_MAP
            elif item.type in _IMAGE_TYPES:
                image_count += 1
            elif item.type != b"Exif" and item.content_type != XMP_CONTENT_TYPE:
                yield f"its {format_identifier(item.content_type or item.type)} item"
        if image_count:
            others = "other image" if image_count == 1 else f"{image_count} other images"
            yield f"its {others} (such as the second eye of a spatial photo)"

    def _iterate_top_level(self) -> Iterator[Box]:
        try:
            for box in iterate_boxes(self._file):
                # A second file that is appended, or padding, which reads as a box that has the type 0.
                if box.offset and box.type in (b"ftyp", bytes(4)):
                    return
                yield box
        except InvalidBoxError:
            return

    def _iterate_children(self, box: Box, header_size: int = 0) -> Iterator[Box]:
        return iterate_boxes(self._file, box.payload_offset + header_size, box.end_offset)

    def _get_payload(self, box: Box) -> bytes:
        return self._content[box.payload_offset : box.end_offset]

    def _get_version(self, box: Box) -> int:
        return self._content[box.payload_offset]

    def _read_items(self, iinf: Box) -> None:
        count_size = 4 if self._get_version(iinf) else 2
        for entry in self._iterate_children(iinf, FULL_BOX_HEADER_SIZE + count_size):
            header = struct.Struct(">4xI2x4s" if self._get_version(entry) > 2 else ">4xH2x4s")
            payload = self._get_payload(entry)
            item_id, item_type = header.unpack_from(payload)
            _name, content_type, *_ = (payload[header.size :] + b"\0").split(b"\0")
            self.items[item_id] = Item(item_type, content_type)

    def _read_references(self, iref: Box) -> None:
        id_format = "I" if self._get_version(iref) else "H"
        header = struct.Struct(f">{id_format}H")
        for box in self._iterate_children(iref, FULL_BOX_HEADER_SIZE):
            payload = self._get_payload(box)
            item_id, count = header.unpack_from(payload)
            if item_id in self.items:
                target_ids = struct.unpack_from(f">{count}{id_format}", payload, header.size)
                self.items[item_id].references.setdefault(box.type, []).extend(target_ids)

    def _read_properties(self, iprp: Box) -> None:
        ipco, *children = self._iterate_children(iprp)
        properties = [Property(box.type, self._get_payload(box)) for box in self._iterate_children(ipco)]
        for ipma in (box for box in children if box.type == b"ipma"):
            payload = self._get_payload(ipma)
            version, flags, entry_count = struct.unpack_from(">B2xBI", payload)
            header = struct.Struct(">IB" if version else ">HB")
            index_format, essential_bit = ("H", 0x8000) if flags & 1 else ("B", 0x80)
            offset = FULL_BOX_HEADER_SIZE + 4
            for _ in range(entry_count):
                item_id, count = header.unpack_from(payload, offset)
                associations = struct.Struct(f">{count}{index_format}")
                for association in associations.unpack_from(payload, offset + header.size):
                    index = association & ~essential_bit
                    if index and item_id in self.items:
                        entry = properties[index - 1]._replace(is_essential=bool(association & essential_bit))
                        self.items[item_id].properties.append(entry)
                offset += header.size + associations.size
