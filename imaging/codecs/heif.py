"""The HEIC codec (HEVC in a HEIF container), for 8, 10 and 12 bits. It uses libheif through pillow-heif."""

import io
from math import ceil
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..bit_depth import rescale_bit_depth
from ..color.stated_transfer import UNSPECIFIED_CODE
from ..exif import EXIF_HEADER, ImageMetadata, with_orientation
from ..orientation import find_orientation, invert_orientation
from ..white_level import has_alpha
from .base import DecodedImage, check_pixel_count, unpremultiply_alpha
from .heif_container import HeifContainer

_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_COMMON_METADATA_KEYS = ("exif", "xmp", "icc_profile")
_HEIC_ONLY_KEYS = (
    "pixel_aspect_ratio",
    "content_light_level",
    "mastering_display_colour_volume",
    "ambient_viewing_environment",
)
_MODE_BY_CHANNEL_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_QUALITY = 65
"""A photograph takes about half the bytes of our JPEG output. At 90 it takes more than the JPEG, and gains 2.5 dB."""
_LOSSLESS_QUALITY = -1
_DEFAULT_CHROMA = 420
_MIN_HIGH_BIT_DEPTH = 10
_BT601_MATRIX = 6
_TILE_SIZE = 512
"""Phones write tiles of this size, and their decoders limit the size of a coded image."""
_MAX_TILE_COUNT = 990
"""libheif reads at most 1000 items per file."""
_MAX_TILES_PER_SIDE = 256


def is_heif(header: bytes) -> bool:
    """Return whether `header`, the first bytes of a file, is an `ftyp` box whose major brand is a HEIF brand."""
    return header[4:8] == b"ftyp" and header[8:12] in _BRANDS


def read_heif(file: BinaryIO) -> DecodedImage:
    """Return the decoded primary image of the HEIC `file`. Samples of 10 or 12 bits are scaled to 16 bits.

    Raises:
        UnsupportedImageError: The container is damaged, or the image is too large.
    """
    import pillow_heif

    content = file.read()
    container = HeifContainer(content)
    # With `hdr_to_16bit`, pillow-heif would widen the samples by a bit shift, which leaves white below 65535.
    heif_file = pillow_heif.open_heif(io.BytesIO(content), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    image = heif_file[heif_file.primary_index]
    check_pixel_count(*image.size)
    info = image.info
    orientation = _read_orientation(image)
    samples = np.atleast_3d(np.asarray(image))
    if samples.itemsize > 1:
        samples = rescale_bit_depth(samples, info["bit_depth"], 16)
    if image.premultiplied_alpha:
        samples = unpremultiply_alpha(samples)

    metadata: ImageMetadata = {key: info[key] for key in _COMMON_METADATA_KEYS if info.get(key)}
    if "exif" in metadata:
        metadata["exif"] = EXIF_HEADER + metadata["exif"].removeprefix(EXIF_HEADER)
    metadata |= container.get_color_metadata()
    metadata["heic"] = {key: info[key] for key in _HEIC_ONLY_KEYS if key in info}
    metadata["coding"] = {key: info[key] for key in ("bit_depth", "chroma") if key in info}
    return DecodedImage(
        invert_orientation(samples, orientation),
        with_orientation(metadata, orientation),
        dropped_content=container.describe_dropped_content(),
    )


def write_heif(path: Path, samples: np.ndarray, metadata: ImageMetadata) -> None:
    """Write (H, W, C) uint8 or uint16 `samples` and `metadata` to `path` as HEIC.

    uint16 samples get the source's bit depth, and at least 10 bits. pillow-heif converts the EXIF orientation to the
    `irot` and `imir` boxes, which viewers follow.
    """
    import pillow_heif

    height, width, channel_count = samples.shape
    mode = _MODE_BY_CHANNEL_COUNT[channel_count]
    options = {"chroma": _DEFAULT_CHROMA, **metadata.get("coding", {})}
    source_bit_depth = options.pop("bit_depth", 0)
    if samples.itemsize > 1:
        bit_depth = max(source_bit_depth, _MIN_HIGH_BIT_DEPTH)
        samples = rescale_bit_depth(samples, 16, bit_depth)
        mode += f";{bit_depth}"
        options["bit_depth"] = bit_depth
    # Without explicit codes, libheif would tag an untagged image as sRGB.
    primaries, transfer = metadata.get("nclx", (UNSPECIFIED_CODE, UNSPECIFIED_CODE))
    options |= {"color_primaries": primaries, "transfer_characteristics": transfer}
    options |= metadata.get("heic", {})
    # The matrix and the range affect only the coding of the samples, so the source's values are not needed.
    options |= {"matrix_coefficients": _BT601_MATRIX, "full_range_flag": 1}
    pillow_heif.encode(
        mode,
        (width, height),
        np.ascontiguousarray(samples).data.cast("B"),
        path,
        quality=_LOSSLESS_QUALITY if has_alpha(samples) else _QUALITY,  # Lossy coding would change the alpha too.
        enc_params={"preset": "ultrafast"},
        tile_size=_choose_tile_size(width, height),
        **options,
        **{key: metadata[key] for key in _COMMON_METADATA_KEYS if key in metadata},
    )


def _choose_tile_size(width: int, height: int) -> int:
    tile_size = _TILE_SIZE
    while True:
        column_count = ceil(width / tile_size)
        row_count = ceil(height / tile_size)
        if column_count * row_count <= _MAX_TILE_COUNT and max(column_count, row_count) <= _MAX_TILES_PER_SIDE:
            return tile_size
        tile_size *= 2


def _read_orientation(image: Any) -> int:
    """Return the EXIF orientation that equals the `irot` and `imir` boxes. Viewers follow those and ignore the EXIF.

    libheif applies the boxes when it decodes, and pillow-heif has no public API to disable that or to list them.
    """

    def apply_boxes(pixels: np.ndarray) -> np.ndarray:
        for box_type, value, *_ in image._c_image.transformations:
            if box_type == "irot":
                pixels = np.rot90(pixels, value // 90)
            elif box_type == "imir":
                pixels = np.flip(pixels, value)
        return pixels

    return find_orientation(apply_boxes)
