"""Describing data in an image file that is not part of the image, for the warning that it is dropped.

A trailer is the data after the end of the image. Phones store motion photo videos and depth maps there.
"""

import re

MOTION_VIDEO = "its motion photo video"
DEPTH_MAP = "its depth map"
VIDEO_SIGNATURE = re.compile(rb"ftyp(?:iso|mp4|qt  |3gp|avc|M4V|MSNV)")
"""Starts at byte 4 of an MP4 or MOV file."""

_PADDING_BYTES = b"\0\xff\r\n "
_SIGNATURE_BY_DESCRIPTION = {MOTION_VIDEO: VIDEO_SIGNATURE, DEPTH_MAP: re.compile(rb"Depth[ _]?Map")}


def is_padding(content: bytes) -> bool:
    """Return whether `content` consists only of 0x00, 0xFF, spaces and line breaks."""
    return not content.strip(_PADDING_BYTES)


def describe_block(content: bytes, name: str) -> str:
    """Return a description of the dropped `content`, where `name` is its role in the file, such as `trailer`."""
    block = f"{name} of {len(content)} bytes"
    matches = [description for description, signature in _SIGNATURE_BY_DESCRIPTION.items() if signature.search(content)]
    return f"{' and '.join(matches)} ({block})" if matches else f"its {block}"


def describe_trailer(trailer: bytes) -> tuple[str, ...]:
    """Return one description of the bytes `trailer`, or an empty tuple if they are padding."""
    return () if is_padding(trailer) else (describe_block(trailer, "trailer"),)


def format_identifier(identifier: bytes) -> str:
    """Return `identifier`, such as the type of a box or chunk, as printable ASCII text."""
    return re.sub(rb"[^ -~]", b"?", identifier).decode().strip()
