"""Test images, and functions that write and read image files without the product's codecs."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.ExifTags import IFD, Base
from skimage import data

CAPTURE = np.asarray(Image.fromarray(data.chelsea()).resize((96, 72))) // 2
CAPTURE_16_BIT = CAPTURE.astype(np.uint16) * 257 + np.random.default_rng(0).integers(0, 128, CAPTURE.shape, np.uint16)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description xmp:Rating="5"/></x:xmpmeta>'
MAKER_NOTE = b"note" * 5
SUFFIXES = [".jpg", ".png", ".heic", ".webp", ".tif"]

# The fastest shipped network, for the API and for the command line.
RESTORE_OPTIONS = {"panel": "toled", "network": "preview"}
RESTORE_COMMAND = ("restore", "--panel", "toled", "--network", "preview")

_PNG_IHDR_END_OFFSET = 33
_PNG_COLOR_TYPE_BY_CHANNEL_COUNT = {1: 0, 2: 4, 3: 2, 4: 6}
_MODE_BY_CHANNEL_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def create_exif(orientation=1, maker_note=MAKER_NOTE):
    """Return EXIF bytes with `orientation`, a make, an ISO speed, `maker_note` and a GPS tag."""
    tags = Image.Exif()
    tags.update({Base.Orientation: orientation, Base.Make: "Maker"})
    tags[IFD.Exif] = {Base.ISOSpeedRatings: 400, Base.MakerNote: maker_note}
    tags[IFD.GPSInfo] = {1: "N"}
    return tags.tobytes()


def write_test_image(name, pixels, **metadata):
    """Write `pixels` and Pillow-style `metadata` to the file `name` at the highest quality, creating its directory."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.lower().endswith(".heic"):
        _write_heic(name, pixels, metadata)
    elif name.endswith(".png") and "xmp" in metadata:
        text_chunks = PngImagePlugin.PngInfo()
        text_chunks.add_itxt("XML:com.adobe.xmp", metadata.pop("xmp"))
        Image.fromarray(pixels).save(name, pnginfo=text_chunks, **metadata)
    elif name.endswith(".tif") and "xmp" in metadata:
        tags = Image.Exif()
        tags.load(metadata.pop("exif"))
        tags[Base.XMLPacket] = metadata.pop("xmp")
        Image.fromarray(pixels).save(name, exif=tags, **metadata)
    else:
        Image.fromarray(pixels).save(name, quality=100, subsampling=0, lossless=True, **metadata)


def open_image(name):
    """Return the file `name` as a Pillow image with its metadata in `info`."""
    content = io.BytesIO(Path(name).read_bytes())
    if not name.lower().endswith(".heic"):
        return Image.open(content)
    heif_file = pillow_heif.open_heif(content)
    image = heif_file.to_pillow()
    image.info = heif_file.info
    return image


def read_displayed_pixels(name):
    """Return the pixels of the file `name` with its orientation applied, as a viewer displays them."""
    image = open_image(name)
    # libheif has already applied the orientation.
    return np.asarray(image if name.endswith(".heic") else ImageOps.exif_transpose(image))


def create_png_chunk(chunk_type, body):
    """Return the bytes of a PNG chunk of `chunk_type` that contains `body`."""
    return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))


def insert_png_chunk(content, chunk_type, body):
    """Return the PNG file `content` with a chunk of `chunk_type` and `body` after IHDR."""
    return content[:_PNG_IHDR_END_OFFSET] + create_png_chunk(chunk_type, body) + content[_PNG_IHDR_END_OFFSET:]


def write_16_bit_png(name, samples, leading_chunks=b"", trailing_chunks=b""):
    """Write uint16 `samples` to the file `name` as the PNG specification describes, between the two sets of chunks."""
    height, width, channel_count = np.atleast_3d(samples).shape
    header = struct.pack(">IIBBBBB", width, height, 16, _PNG_COLOR_TYPE_BY_CHANNEL_COUNT[channel_count], 0, 0, 0)
    compressed_rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    parts = [
        b"\x89PNG\r\n\x1a\n",
        create_png_chunk(b"IHDR", header),
        leading_chunks,
        create_png_chunk(b"IDAT", compressed_rows),
        trailing_chunks,
        create_png_chunk(b"IEND", b""),
    ]
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(b"".join(parts))


def _write_heic(name, pixels, metadata):
    mode = _MODE_BY_CHANNEL_COUNT[np.atleast_3d(pixels).shape[2]]
    if pixels.dtype == np.uint16:
        mode += ";16"
    lossless_options = {"quality": -1, "chroma": 444, "enc_params": {"preset": "ultrafast"}}
    # Without explicit codes, libheif would tag the file as sRGB.
    metadata = {"color_primaries": 2, "transfer_characteristics": 2, "full_range_flag": 1} | metadata
    pillow_heif.encode(mode, pixels.shape[1::-1], pixels.tobytes(), name, **lossless_options, **metadata)
