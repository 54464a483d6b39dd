"""Adding metadata to an encoded AVIF file, by rebuilding its `meta` box.

imagecodecs encodes 10 and 12 bits but writes no metadata, while Pillow writes metadata but encodes only 8 bits.
"""

import struct

from ..exif import EXIF_HEADER, ImageMetadata, get_orientation
from .heif_container import FULL_BOX_HEADER_SIZE, XMP_CONTENT_TYPE, HeifContainer, Item, Property

_VERSION_0 = bytes(FULL_BOX_HEADER_SIZE)
_ILOC_HEADER = _VERSION_0 + b"\x44\x00"
"""Offsets and lengths have 4 bytes, and there is no base offset."""
_ILOC_ENTRY = struct.Struct(">H2xHII")
"""The item ID, the extent count, and the offset and length of the only extent."""
_ESSENTIAL_FLAG = 0x80
_ROTATIONS = {3: 2, 5: 1, 6: 3, 7: 3, 8: 1}
"""By EXIF orientation: the counterclockwise rotations of 90 degrees in the `irot` property."""
_MIRROR_AXES = {2: 1, 4: 0, 5: 0, 7: 0}
"""By EXIF orientation: the `imir` property, which follows the rotation. 1 swaps left and right."""


def add_metadata(content: bytes, metadata: ImageMetadata) -> bytes:
    """Return the AVIF file `content`, as libavif wrote it, with the EXIF, XMP, profile and orientation of `metadata`.

    Raises:
        ValueError: The file's `iloc` box has an unexpected layout.
    """
    container = HeifContainer(content)
    items = container.items
    locations = container.get_meta_payload(b"iloc")
    if not locations.startswith(_ILOC_HEADER):
        raise ValueError(
            f"libavif wrote an iloc box that starts with {locations[:6].hex()}, expected {_ILOC_HEADER.hex()}"
        )
    entries = _ILOC_ENTRY.iter_unpack(locations[len(_ILOC_HEADER) + 2 :])
    payloads = {item_id: content[offset : offset + length] for item_id, _, offset, length in entries}

    if "icc_profile" in metadata:
        container.primary_item.properties.append(Property(b"colr", b"prof" + metadata["icc_profile"]))
    orientation = get_orientation(metadata)
    for item in items.values():
        for property_type, values in ((b"irot", _ROTATIONS), (b"imir", _MIRROR_AXES)):
            if orientation in values:
                item.properties.append(Property(property_type, bytes([values[orientation]]), is_essential=True))

    def add_item(item_type: bytes, content_type: bytes, payload: bytes) -> None:
        item_id = max(items) + 1
        items[item_id] = Item(item_type, content_type, references={b"cdsc": [container.primary_id]})
        payloads[item_id] = payload

    if "exif" in metadata:
        # The payload starts with the offset of the TIFF header.
        add_item(b"Exif", b"", bytes(4) + metadata["exif"].removeprefix(EXIF_HEADER))
    if "xmp" in metadata:
        add_item(b"mime", XMP_CONTENT_TYPE, metadata["xmp"])

    file_type = content[: int.from_bytes(content[:4])]
    empty_header = file_type + _pack_meta(container, payloads, 0) + _pack_box(b"mdat")
    return file_type + _pack_meta(container, payloads, len(empty_header)) + _pack_box(b"mdat", *payloads.values())


def _pack_box(box_type: bytes, *parts: bytes) -> bytes:
    payload = b"".join(parts)
    return struct.pack(">I4s", 8 + len(payload), box_type) + payload


def _pack_meta(container: HeifContainer, payloads: dict[int, bytes], data_offset: int) -> bytes:
    """Return the `meta` box for item `payloads` that follow each other from `data_offset`."""
    locations = []
    for item_id, payload in payloads.items():
        locations.append(_ILOC_ENTRY.pack(item_id, 1, data_offset, len(payload)))
        data_offset += len(payload)
    entries = []
    references = []
    for item_id, item in container.items.items():
        strings = b"\0" + (item.content_type + b"\0" if item.content_type else b"")
        entries.append(_pack_box(b"infe", struct.pack(">B3xH2x4s", 2, item_id, item.type), strings))
        for reference_type, target_ids in item.references.items():
            payload = struct.pack(f">{2 + len(target_ids)}H", item_id, len(target_ids), *target_ids)
            references.append(_pack_box(reference_type, payload))
    return _pack_box(
        b"meta",
        _VERSION_0,
        _pack_box(b"hdlr", container.get_meta_payload(b"hdlr")),
        _pack_box(b"pitm", container.get_meta_payload(b"pitm")),
        _pack_box(b"iloc", _ILOC_HEADER, len(locations).to_bytes(2), *locations),
        _pack_box(b"iinf", _VERSION_0, len(entries).to_bytes(2), *entries),
        _pack_box(b"iref", _VERSION_0, *references) if references else b"",
        _pack_properties(container.items),
    )


def _pack_properties(items: dict[int, Item]) -> bytes:
    properties = []
    associations = []
    for item_id, item in items.items():
        indices = bytearray()
        for entry in item.properties:
            properties.append(_pack_box(entry.type, entry.payload))
            index = len(properties)
            indices.append(index | _ESSENTIAL_FLAG if entry.is_essential else index)
        if indices:
            associations.append(struct.pack(">HB", item_id, len(indices)) + indices)
    ipma = _pack_box(b"ipma", _VERSION_0, len(associations).to_bytes(4), *associations)
    return _pack_box(b"iprp", _pack_box(b"ipco", *properties), ipma)
