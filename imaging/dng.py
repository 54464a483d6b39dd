"""Reading DNG files as camera RGB (see `color.camera`).

LibRaw, through rawpy, decodes the samples, applies the black and white levels, and demosaics. It accepts some damaged
files silently, so tifffile checks the structure first. Both are imported only when a DNG file is read.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL.ExifTags import Base

from ..core.geometry import Size
from ..core.stderr import suppress_stderr
from .codecs.base import UnsupportedImageError, check_pixel_count
from .codecs.tiff import COLOR_FILTER_ARRAY, TIFF_SIGNATURES, is_sensor_data, read_descriptive_tags
from .color.camera import CameraColor
from .color.tags import with_encoding_profile
from .exif import ImageMetadata, get_orientation, serialize_exif, with_orientation
from .image_io import ImageData, report_read_errors
from .orientation import apply_orientation
from .white_level import SampleScale

_BAYER_PATTERNS = ((0, 1, 1, 2), (1, 0, 2, 1), (1, 2, 0, 1), (2, 1, 1, 0))
"""Values of the CFAPattern tag, in which 0 is red, 1 green and 2 blue."""
_SUPPORTED_COMPRESSIONS = (1, 7)
"""Uncompressed, and lossless JPEG."""
_OPCODE_TAGS = (Base.OpcodeList1, Base.OpcodeList2, Base.OpcodeList3)
_OPCODE_COUNT_BYTES = 4
"""An opcode list starts with its length, which may be 0."""
_RATIONAL_TYPES = (5, 10)
_MAX_BASELINE_STOPS = 16
_TRUNCATED_REMEDY = "copy the file again"
_UNSUPPORTED_REMEDY = "convert it to an uncompressed Bayer or linear DNG"


@dataclass(frozen=True)
class DngImage:
    """A decoded DNG file.

    Attributes:
        pixels: (H, W, 3) uint16 camera RGB of the file's default crop, in the sensor's orientation.
        color: The file's white balance, color matrix and baseline exposure.
        metadata: The EXIF tags, including the orientation.
        dropped_content: A description of each part of the file that was not applied.
    """

    pixels: np.ndarray
    color: CameraColor
    metadata: ImageMetadata
    dropped_content: tuple[str, ...] = ()

    @property
    def size(self) -> Size:
        """The width and height of `pixels`."""
        return Size.from_shape(self.pixels.shape)

    def orient_upright(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of (H, W, 3) `pixels`, which are in the sensor's orientation, in the file's orientation."""
        return apply_orientation(pixels, get_orientation(self.metadata))

    def to_rgb(self) -> np.ndarray:
        """Return the image for display, as upright uint16 sRGB."""
        return self.orient_upright(self.color.convert_pixels(self.pixels, "camera", "srgb"))

    def create_output(self, srgb_pixels: np.ndarray) -> ImageData:
        """Return an image to write: the upright uint16 `srgb_pixels`, with this file's EXIF and an sRGB profile."""
        metadata = with_encoding_profile(with_orientation(self.metadata, 1), "srgb")
        return ImageData(
            srgb_pixels, metadata=metadata, dropped_content=self.dropped_content, scale=SampleScale(is_stated=True)
        )


class _Crop(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class _Tags(NamedTuple):
    exif: bytes
    exposure_gain: float
    crop: _Crop
    has_opcodes: bool


def is_dng_path(path: Path) -> bool:
    """Return whether `path` has the suffix .dng, in any letter case."""
    return path.suffix.lower() == ".dng"


def read_dng(path: Path) -> DngImage:
    """Read a DNG file that holds a Bayer mosaic or linear RGB.

    Args:
        path: The file.

    Returns:
        Its main image, demosaiced.

    Raises:
        ImageError: The file is not a DNG, or is truncated, damaged, too large or of an unsupported kind.
    """
    with report_read_errors(path), path.open("rb") as file:
        if not file.read(len(TIFF_SIGNATURES[0])).startswith(TIFF_SIGNATURES):
            raise UnsupportedImageError("is not a DNG file: it does not start with a TIFF header")
        tags = _read_tags(file, path.stat().st_size)
        pixels, color = _decode_samples(file, tags)
    dropped_content = ("its opcodes, such as lens shading correction",) if tags.has_opcodes else ()
    return DngImage(pixels, color, {"exif": tags.exif}, dropped_content)


def _read_tags(file: BinaryIO, file_size: int) -> _Tags:
    """Check the structure of `file`, and read the tags that rawpy omits or rounds."""
    import tifffile

    file.seek(0)
    try:
        with tifffile.TiffFile(file) as tiff:
            page = _find_raw_page(tiff)
            _check_raw_page(page, file_size)
            (baseline_stops,) = _read_numbers(tiff.pages.first, Base.BaselineExposure, (0,))
            return _Tags(
                exif=serialize_exif(read_descriptive_tags(file, tiff, tiff.pages.first)),
                exposure_gain=2 ** float(np.clip(baseline_stops, -_MAX_BASELINE_STOPS, _MAX_BASELINE_STOPS)),
                crop=_read_default_crop(page),
                has_opcodes=any(any(page.tags.valueof(tag, b"")[:_OPCODE_COUNT_BYTES]) for tag in _OPCODE_TAGS),
            )
    except (tifffile.TiffFileError, struct.error, ValueError, IndexError) as error:
        raise UnsupportedImageError(f"is truncated or damaged ({error}); {_TRUNCATED_REMEDY}") from error


def _find_raw_page(tiff: Any) -> Any:
    """Return the page of the main image. The first page is often a preview, and has it as a subimage."""
    for top_page in tiff.pages:
        for page in (image.aspage() for image in (top_page, *(top_page.aspage().pages or ()))):
            if is_sensor_data(page) and not page.is_reduced and Base.DNGVersion in tiff.pages.first.tags:
                return page
    raise UnsupportedImageError(f"has no DNG sensor data, so it is truncated or of another format; {_TRUNCATED_REMEDY}")


def _check_raw_page(page: Any, file_size: int) -> None:
    check_pixel_count(page.imagewidth, page.imagelength)
    required_size = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    if required_size > file_size:
        raise UnsupportedImageError(
            f"is truncated: it has {file_size} bytes, expected at least {required_size}; {_TRUNCATED_REMEDY}"
        )
    if page.compression not in _SUPPORTED_COMPRESSIONS:
        name = getattr(page.compression, "name", page.compression)
        raise UnsupportedImageError(
            f"has the compression {name}, expected none or lossless JPEG; {_UNSUPPORTED_REMEDY}"
        )
    if page.dtype not in (np.uint8, np.uint16):
        raise UnsupportedImageError(
            f"has {page.dtype} samples, expected integers of up to 16 bits; {_UNSUPPORTED_REMEDY}"
        )
    is_mosaic = page.photometric == COLOR_FILTER_ARRAY
    if is_mosaic and (pattern := tuple(page.tags.valueof("CFAPattern", ()))) not in _BAYER_PATTERNS:
        raise UnsupportedImageError(f"has the CFAPattern {pattern}, expected a 2x2 Bayer mosaic; {_UNSUPPORTED_REMEDY}")
    if not is_mosaic and page.samplesperpixel != 3:
        raise UnsupportedImageError(f"has {page.samplesperpixel} samples per pixel, expected a Bayer mosaic or RGB")


def _read_numbers(page: Any, tag_code: int, default: tuple[float, ...]) -> tuple[float, ...]:
    """Return the values of an integer or rational tag. Some cameras write 0/0 for zero."""
    tag = page.tags.get(tag_code)
    if tag is None:
        return default
    values = np.ravel(tag.value)
    if tag.dtype in _RATIONAL_TYPES:
        values = values[::2] / np.maximum(values[1::2], 1)
    return tuple(values.tolist())


def _read_default_crop(page: Any) -> _Crop:
    """Return the part of the stored samples that the camera's own JPEG files show."""
    full_area = (0, 0, page.imagelength, page.imagewidth)
    active_top, active_left, active_bottom, active_right = _read_numbers(page, Base.ActiveArea, full_area)
    x, y = _read_numbers(page, Base.DefaultCropOrigin, (0, 0))
    width, height = _read_numbers(page, Base.DefaultCropSize, (active_right - active_left, active_bottom - active_top))
    left = round(active_left + x)
    top = round(active_top + y)
    return _Crop(left, top, left + round(width), top + round(height))


def _decode_samples(file: BinaryIO, tags: _Tags) -> tuple[np.ndarray, CameraColor]:
    """Return the (H, W, 3) uint16 camera RGB of the default crop, and the parameters that render it."""
    import rawpy

    file.seek(0)
    try:
        with rawpy.imread(file) as raw:
            with suppress_stderr():  # LibRaw prints each data error, and then raises it.
                raw.unpack()
            color = CameraColor(_get_white_balance(raw), _get_color_matrix(raw), tags.exposure_gain)
            # The result starts at these margins: the corner of the active area, rounded up to even numbers.
            left_margin = raw.sizes.left_margin
            top_margin = raw.sizes.top_margin
            pixels = raw.postprocess(
                # The panel model describes demosaicing as a linear filter.
                demosaic_algorithm=rawpy.DemosaicAlgorithm.LINEAR,
                output_color=rawpy.ColorSpace.raw,
                output_bps=16,
                gamma=(1, 1),
                user_wb=[1, 1, 1, 1],
                user_sat=_get_signal_range(raw),
                user_flip=0,
                no_auto_bright=True,
            )
    except rawpy.LibRawError as error:
        raise UnsupportedImageError(
            f"is damaged or unsupported (LibRaw reports {type(error).__name__}); "
            f"{_TRUNCATED_REMEDY}, or {_UNSUPPORTED_REMEDY}"
        ) from error
    rows = slice(max(tags.crop.top - top_margin, 0), tags.crop.bottom - top_margin)
    columns = slice(max(tags.crop.left - left_margin, 0), tags.crop.right - left_margin)
    cropped = np.ascontiguousarray(pixels[rows, columns])
    if not cropped.size:
        raise UnsupportedImageError(f"has an empty default crop {tuple(tags.crop)}; {_UNSUPPORTED_REMEDY}")
    return cropped, color


def _get_signal_range(raw: Any) -> int:
    """Return the white level minus the largest black level, which the DNG specification maps to 1.

    LibRaw's default subtracts the smallest of four black levels, and that is 0 in a file of three channels.
    """
    black_level = max(raw.black_level_per_channel)
    if raw.white_level <= black_level:
        raise UnsupportedImageError(
            f"has the WhiteLevel {raw.white_level}, expected more than its BlackLevel {black_level}; correct its tags"
        )
    return int(raw.white_level - black_level)


def _get_white_balance(raw: Any) -> np.ndarray:
    """Return the gains as shot or, if the file states none, those for daylight."""
    for candidate in (raw.camera_whitebalance, raw.daylight_whitebalance):
        gains = np.array(candidate[:3])
        if np.isfinite(gains).all() and gains.min() > 0:
            return gains / gains.min()
    return np.ones(3)


def _get_color_matrix(raw: Any) -> np.ndarray:
    """Return the matrix that LibRaw derives from the ColorMatrix tags, or the identity if the file has none."""
    matrix = raw.color_matrix[:, :3]
    return matrix if matrix.any() and np.isfinite(matrix).all() else np.eye(3)
