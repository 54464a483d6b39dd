"""The PNG codec, for 8 and 16 bits.

Pillow has no 16-bit color mode, so imagecodecs codes those samples. In both cases Pillow parses and serializes the
metadata, through a placeholder image of one pixel whose chunks are moved to or from the real file.
"""

import io
import logging
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from ..bit_depth import rescale_bit_depth
from ..exif import ImageMetadata
from ..white_level import SampleScale, get_bit_depth, has_alpha, infer_png_scale
from . import pillow
from .base import DecodedImage, drop_single_channel_axis
from .trailer import describe_block, describe_trailer, format_identifier

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_BIT_DEPTH_OFFSET = 24
_IHDR_END_OFFSET = 33
_CHUNK_HEADER = struct.Struct(">I4s")
"""The size of the chunk's body, and its type."""
_CRC_SIZE = 4
_XMP_KEYWORD = "XML:com.adobe.xmp"
_PARSED_TEXT_KEYWORDS = (_XMP_KEYWORD.encode(), b"Raw profile type exif")
"""Text chunks with these keywords are written from the `xmp` and `exif` metadata, and so are not copied."""
_COPIED_CHUNKS = {b"cHRM", b"cICP", b"cLLI", b"gAMA", b"mDCV", b"sRGB", b"tIME", b"iTXt", b"tEXt", b"zTXt"}
"""The chunks that stay valid for new pixels, and that no other format has."""
_METADATA_CHUNKS = {b"eXIf", b"iCCP", b"pHYs", b"iTXt", b"tEXt", b"zTXt"}
"""The chunks in which Pillow reads and writes EXIF, XMP, the ICC profile and the resolution."""
_CODING_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"sBIT", b"acTL", b"fcTL", b"fdAT"}
_HINT_CHUNKS = {b"bKGD", b"hIST", b"sPLT", b"iDOT", b"vpAg", b"caNv", b"orNT"}
"""Hints for decoders that encoders add by default. Dropping them loses no content."""
_KNOWN_CHUNKS = _COPIED_CHUNKS | _METADATA_CHUNKS | _CODING_CHUNKS | _HINT_CHUNKS

# libpng logs warnings for harmless conditions, such as interlacing.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


class _Chunk(NamedTuple):
    type: bytes
    body: bytes


def read_png(file: BinaryIO) -> DecodedImage:
    """Return the decoded content of the PNG `file`.

    Raises:
        UnsupportedImageError: The header is invalid, or the image is too large.
    """
    image = pillow.open_image(file)
    chunks = list(_iterate_chunks(file))
    trailer = file.read()
    file.seek(0)
    bit_depth = file.read(_IHDR_END_OFFSET)[_BIT_DEPTH_OFFSET]
    if bit_depth == 16:
        from imagecodecs import png_decode

        file.seek(0)
        samples = np.atleast_3d(png_decode(file.read()))
        scale = _read_scale(samples, dict(chunks).get(b"sBIT", b""))
        metadata = _parse_metadata(chunks)
    else:
        samples = pillow.decode_samples(image)
        scale = None
        metadata = pillow.extract_metadata(image)
    metadata["png"] = [
        chunk for chunk in chunks if chunk.type in _COPIED_CHUNKS and not chunk.body.startswith(_PARSED_TEXT_KEYWORDS)
    ]
    dropped_content = (*_describe_unknown_chunks(chunks), *describe_trailer(trailer))
    return DecodedImage(samples, metadata, pillow.get_frame_count(image), dropped_content, scale)


def write_png(path: Path, samples: np.ndarray, metadata: ImageMetadata) -> None:
    """Write (H, W, C) uint8 or uint16 `samples` and `metadata` to `path` as PNG."""
    scale: SampleScale = metadata.get("scale", SampleScale())
    if scale.bit_depth < 16:
        # Round to the number of significant bits that the sBIT chunk states.
        samples = rescale_bit_depth(rescale_bit_depth(samples, 16, scale.bit_depth), scale.bit_depth, 16)
    content = _encode_samples(samples)
    chunks = [chunk for chunk in _iterate_chunks(_create_placeholder(metadata)) if chunk.type in _METADATA_CHUNKS]
    chunks += metadata.get("png", ())
    if scale.is_stated and (bit_depth := get_bit_depth(scale.white_level)):
        channel_bit_depths = [min(bit_depth, scale.bit_depth)] * samples.shape[2]
        if has_alpha(samples) and not scale.includes_alpha:
            channel_bit_depths[-1] = 16
        chunks.append(_Chunk(b"sBIT", bytes(channel_bit_depths)))
    with path.open("wb") as file:
        file.writelines((content[:_IHDR_END_OFFSET], _pack_chunks(chunks), content[_IHDR_END_OFFSET:]))


def _encode_samples(samples: np.ndarray) -> memoryview:
    """Return a PNG file without metadata."""
    # On photographs, Huffman coding alone is five times faster than the default strategy, and no larger.
    if samples.dtype == np.uint8:
        buffer = io.BytesIO()
        pillow.to_pillow_image(samples).save(buffer, "PNG", compress_type=zlib.Z_HUFFMAN_ONLY)
        return buffer.getbuffer()

    from imagecodecs import PNG, png_encode

    contiguous_samples = np.ascontiguousarray(drop_single_channel_axis(samples))
    content = png_encode(contiguous_samples, level=1, strategy=PNG.STRATEGY.HUFFMAN_ONLY, filter=PNG.FILTER.SUB)
    return memoryview(content)


def _read_scale(samples: np.ndarray, significant_bits: bytes) -> SampleScale:
    """Return the scale of 16-bit `samples`, given the body of the sBIT chunk, which is empty if there is none."""
    color_channel_count = 1 if samples.shape[2] < 3 else 3
    bit_depth = max(significant_bits[:color_channel_count], default=0)
    return infer_png_scale(samples, bit_depth) if 1 <= bit_depth <= 16 else SampleScale()


def _parse_metadata(chunks: list[_Chunk]) -> ImageMetadata:
    placeholder = _create_placeholder({}).getvalue()
    metadata_chunks = _pack_chunks(chunk for chunk in chunks if chunk.type in _METADATA_CHUNKS)
    content = placeholder[:_IHDR_END_OFFSET] + metadata_chunks + placeholder[_IHDR_END_OFFSET:]
    return pillow.extract_metadata(Image.open(io.BytesIO(content)))


def _create_placeholder(metadata: ImageMetadata) -> io.BytesIO:
    """Return a PNG file of one pixel that has the EXIF, XMP, ICC profile and resolution of `metadata`."""
    text_chunks = PngImagePlugin.PngInfo()
    if "xmp" in metadata:
        text_chunks.add_itxt(_XMP_KEYWORD, metadata["xmp"])
    options = {key: metadata.get(key) for key in ("exif", "icc_profile", "dpi")}
    buffer = io.BytesIO()
    Image.new("L", (1, 1)).save(buffer, "PNG", pnginfo=text_chunks, **options)
    return buffer


def _describe_unknown_chunks(chunks: list[_Chunk]) -> Iterator[str]:
    bodies_by_type: dict[bytes, list[bytes]] = {}
    for chunk in chunks:
        if chunk.type not in _KNOWN_CHUNKS:
            bodies_by_type.setdefault(chunk.type, []).append(chunk.body)
    for chunk_type, bodies in bodies_by_type.items():
        yield describe_block(b"".join(bodies), f"{format_identifier(chunk_type)} chunk")


def _iterate_chunks(file: BinaryIO) -> Iterator[_Chunk]:
    """Yield each chunk except IDAT, and leave the position of `file` at the end of IEND."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(len(PNG_SIGNATURE))
    chunk_type = b""
    while chunk_type != b"IEND" and len(header := file.read(_CHUNK_HEADER.size)) == _CHUNK_HEADER.size:
        body_size, chunk_type = _CHUNK_HEADER.unpack(header)
        end_offset = file.tell() + body_size + _CRC_SIZE
        if chunk_type != b"IDAT":
            yield _Chunk(chunk_type, file.read(min(body_size, file_size)))
        file.seek(end_offset)


def _pack_chunks(chunks: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join(
        _CHUNK_HEADER.pack(len(body), chunk_type) + body + zlib.crc32(chunk_type + body).to_bytes(_CRC_SIZE)
        for chunk_type, body in chunks
    )
