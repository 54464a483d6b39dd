"""The TIFF codec, for 8 to 16 bits.

Pillow decodes 8-bit samples. It has no 16-bit color mode, so tifffile decodes higher bit depths. tifffile cannot write
EXIF, but EXIF is itself a TIFF structure without pixels, so the writer has Pillow serialize the tags and appends the
samples to them.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from ..bit_depth import rescale_bit_depth
from ..exif import EXIF_HEADER, ImageMetadata, get_orientation, parse_exif, serialize_exif
from ..orientation import invert_orientation
from ..white_level import FULL_RANGE, SampleScale, get_bit_depth, has_alpha
from . import pillow
from .base import DecodedImage, UnsupportedImageError, check_pixel_count, unpremultiply_alpha

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_DESCRIPTIVE_TAGS = (
    *(Base.DocumentName, Base.ImageDescription, Base.Make, Base.Model, Base.Orientation, Base.Software),
    *(Base.XResolution, Base.YResolution, Base.ResolutionUnit, Base.DateTime, Base.Artist, Base.HostComputer),
    *(Base.Copyright, Base.Rating, Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
    *(IFD.Exif, IFD.GPSInfo),
)
"""The tags that do not depend on the layout of the samples. They are kept as EXIF."""
_TAG_BY_METADATA_KEY = {"icc_profile": Base.InterColorProfile, "xmp": Base.XMLPacket}
_TIFF_ONLY_TAGS = (Base.IPTCNAA, Base.ImageResources)
_SGI_LAYOUT_TAGS = (32995, 32996, 32997, 32998)
_HANDLED_TAGS = {
    *_DESCRIPTIVE_TAGS,
    *_TAG_BY_METADATA_KEY.values(),
    *_TIFF_ONLY_TAGS,
    *_SGI_LAYOUT_TAGS,
    Base.WhiteLevel,
}
_FIRST_PRIVATE_TAG = 32768

# Values of the PhotometricInterpretation tag.
_MIN_IS_WHITE = 0
_MIN_IS_BLACK = 1
_RGB = 2
COLOR_FILTER_ARRAY = 32803
_LINEAR_RAW = 34892
_COLOR_CHANNEL_COUNTS = {_MIN_IS_WHITE: 1, _MIN_IS_BLACK: 1, _RGB: 3}

# Values of the ExtraSamples, Compression and ResolutionUnit tags.
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2
_NO_COMPRESSION = 1
_INCH = 2

_CR2_SIGNATURE = b"CR\x02"
_CR2_SIGNATURE_OFFSET = 8

# tifffile logs an error before it raises the same error.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(file: BinaryIO) -> DecodedImage:
    """Return the decoded first page of the TIFF `file`.

    Raises:
        UnsupportedImageError: The file is camera raw or too large, or has an unsupported sample type or color space.
    """
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        check_pixel_count(page.imagewidth, page.imagelength)
        if _is_camera_raw(file, page):
            raise UnsupportedImageError(
                "is a camera raw file, or its first page is a preview; "
                "convert it to DNG with the suffix .dng, or export it as an RGB TIFF from a raw converter"
            )
        metadata = _read_metadata(file, tiff, page)
        page_count = _count_pages(tiff)
        dropped_content = _describe_dropped_tags(page)
        if np.max(page.bitspersample) > 8:
            samples = _decode_high_bit_depth(page)
            return DecodedImage(samples, metadata, page_count, dropped_content, _read_scale(page))
    image = pillow.open_image(file)
    # Pillow applies the orientation when it loads a TIFF, which it does for no other format.
    samples = invert_orientation(pillow.decode_samples(image), get_orientation(metadata))
    if image.mode in ("CMYK", "LAB"):
        metadata.pop("icc_profile", None)
        dropped_content = (pillow.describe_color_conversion(image), *dropped_content)
    return DecodedImage(samples, metadata, page_count, dropped_content)


def write_tiff(path: Path, samples: np.ndarray, metadata: ImageMetadata) -> None:
    """Write (H, W, C) uint8 or uint16 `samples` and `metadata` to `path`, as an uncompressed TIFF of one strip."""
    height, width, channel_count = samples.shape
    tags = _create_metadata_tags(metadata)
    scale: SampleScale = metadata.get("scale", SampleScale())
    if scale.is_packed:
        bit_depth = scale.bit_depth
        strip = _pack_rows(rescale_bit_depth(samples, 16, bit_depth), bit_depth)
    else:
        bit_depth = 8 * samples.itemsize
        strip = samples
    if scale.is_stated:
        white_level = round(scale.white_level * (2**bit_depth - 1) / FULL_RANGE)
        white_level_tag = Base.MaxSampleValue if get_bit_depth(white_level) else Base.WhiteLevel
        tags[white_level_tag] = (white_level,) * channel_count
    tags.update(
        {
            Base.ImageWidth: width,
            Base.ImageLength: height,
            Base.BitsPerSample: (bit_depth,) * channel_count,
            Base.Compression: _NO_COMPRESSION,
            Base.PhotometricInterpretation: _MIN_IS_BLACK if channel_count < 3 else _RGB,
            Base.StripOffsets: 0,  # Pillow adds the size of the serialized tags.
            Base.SamplesPerPixel: channel_count,
            Base.RowsPerStrip: height,
            Base.StripByteCounts: strip.nbytes,
        }
    )
    if has_alpha(samples):
        tags[Base.ExtraSamples] = _STRAIGHT_ALPHA
    with path.open("wb") as file:
        file.write(serialize_exif(tags).removeprefix(EXIF_HEADER))
        file.write(np.ascontiguousarray(strip, strip.dtype.newbyteorder("<")).data)


def read_descriptive_tags(file: BinaryIO, tiff: Any, page: Any) -> Image.Exif:
    """Return the tags that are kept as EXIF, of a `page` of the `tifffile.TiffFile` `tiff`, which reads `file`."""
    tags = Image.Exif()
    tags.bigtiff = tiff.is_bigtiff
    tags.endian = tiff.byteorder
    tags.load_from_fp(file, page.offset)
    return _select_descriptive_tags(tags)


def is_sensor_data(page: Any) -> bool:
    """Return whether the `tifffile.TiffPage` `page` holds a color mosaic or linear camera RGB."""
    return page.photometric in (COLOR_FILTER_ARRAY, _LINEAR_RAW)


def _read_metadata(file: BinaryIO, tiff: Any, page: Any) -> ImageMetadata:
    metadata: ImageMetadata = {"exif": serialize_exif(read_descriptive_tags(file, tiff, page))}
    for key, tag in _TAG_BY_METADATA_KEY.items():
        if tag in page.tags:
            metadata[key] = _read_tag_bytes(file, page.tags[tag])
    metadata["tiff"] = {tag: _read_tag_bytes(file, page.tags[tag]) for tag in _TIFF_ONLY_TAGS if tag in page.tags}
    return metadata


def _create_metadata_tags(metadata: ImageMetadata) -> Image.Exif:
    tags = _select_descriptive_tags(parse_exif(metadata))
    tags.update({tag: metadata[key] for key, tag in _TAG_BY_METADATA_KEY.items() if key in metadata})
    tags.update(metadata.get("tiff", {}))
    if "dpi" in metadata:
        tags[Base.XResolution] = metadata["dpi"][0]
        tags[Base.YResolution] = metadata["dpi"][1]
        tags[Base.ResolutionUnit] = _INCH
    return tags


def _select_descriptive_tags(tags: Image.Exif) -> Image.Exif:
    selected = Image.Exif()
    selected.endian = "<"
    for tag in _DESCRIPTIVE_TAGS:
        if tag in tags:
            selected[tag] = dict(tags.get_ifd(tag)) if isinstance(tag, IFD) else tags[tag]
    if IFD.Interop in selected.get(IFD.Exif, ()):
        selected[IFD.Exif][IFD.Interop] = tags.get_ifd(IFD.Interop)
    # tifffile and ImageJ store the array's shape in the description, and would misread a file of another shape.
    if str(selected.get(Base.ImageDescription)).startswith(('{"shape":', "ImageJ=")):
        del selected[Base.ImageDescription]
    return selected


def _read_tag_bytes(file: BinaryIO, tag: Any) -> bytes:
    """Return the stored bytes of a tag's value, whichever TIFF type its writer declared."""
    file.seek(tag.valueoffset)
    return file.read(tag.valuebytecount)


def _count_pages(tiff: Any) -> int:
    """Return the number of pages that are neither previews nor masks."""
    pages = (page.aspage() for page in tiff.pages)
    return sum(1 for page in pages if not page.is_reduced and not page.is_mask)


def _decode_high_bit_depth(page: Any) -> np.ndarray:
    """Return the samples of a page that has 9 to 16 bits, as (H, W, C) uint16 that is scaled to 16 bits."""
    if page.dtype != np.uint16:
        raise UnsupportedImageError(pillow.UNSUPPORTED_DTYPE_MESSAGE)
    color_channel_count = _COLOR_CHANNEL_COUNTS.get(page.photometric)
    if color_channel_count is None or page.imagedepth > 1 or page.samplesperpixel - color_channel_count not in (0, 1):
        raise UnsupportedImageError(
            "has more than 8 bits per sample and is neither grayscale nor RGB; convert it to one of those"
        )
    samples = page.asarray(maxworkers=1)
    is_planar = page.axes == "SYX"
    if is_planar:
        samples = np.moveaxis(samples, 0, 2)
    samples = rescale_bit_depth(np.atleast_3d(samples), page.bitspersample, 16)
    if page.photometric == _MIN_IS_WHITE:
        samples[..., 0] = ~samples[..., 0]
    return unpremultiply_alpha(samples) if page.extrasamples == (_PREMULTIPLIED_ALPHA,) else samples


def _read_scale(page: Any) -> SampleScale:
    is_packed = page.bitspersample < 16
    scale = SampleScale(is_stated=is_packed, bit_depth=page.bitspersample, is_packed=is_packed)
    for tag in (Base.WhiteLevel, Base.MaxSampleValue, Base.SMaxSampleValue):
        white_level = int(np.ravel(page.tags.valueof(tag, 0))[0])
        # Some writers store the image's largest sample in the last two tags, so there only 2**n - 1 is accepted.
        if white_level > 0 and (tag == Base.WhiteLevel or get_bit_depth(white_level)):
            return replace(scale.with_white_level(white_level), is_stated=True)
    return scale


def _pack_rows(samples: np.ndarray, bit_depth: int) -> np.ndarray:
    """Return uint8 rows that hold the low `bit_depth` bits of each of the (H, W, C) uint16 `samples`."""
    row_bits = (np.unpackbits(row.astype(">u2").reshape(-1, 1).view(np.uint8), axis=1) for row in samples)
    return np.stack([np.packbits(bits[:, -bit_depth:]) for bits in row_bits])


def _is_camera_raw(file: BinaryIO, page: Any) -> bool:
    """Return whether the first `page` is sensor data or only a preview of it."""
    file.seek(_CR2_SIGNATURE_OFFSET)
    is_cr2 = file.read(len(_CR2_SIGNATURE)) == _CR2_SIGNATURE
    if is_cr2 or page.is_reduced or Base.DNGVersion in page.tags:
        return True
    images = (page, *(page.pages or ()))
    return any(is_sensor_data(image.aspage()) for image in images)


def _describe_dropped_tags(page: Any) -> tuple[str, ...]:
    """Describe the private tags, which hold data such as layers and map coordinates, and any full-size subimages."""
    names = [tag.name for tag in page.tags if tag.code >= _FIRST_PRIVATE_TAG and tag.code not in _HANDLED_TAGS]
    if any(not image.aspage().is_reduced for image in page.pages or ()):
        names.append("SubIFDs")
    return (f"its TIFF tags {' and '.join(names)}",) if names else ()
