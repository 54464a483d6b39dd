"""Reading, writing and finding still images: PNG, JPEG, HEIC, AVIF, WebP, TIFF and BMP.

An image is read with its alpha channel and metadata, so that writing it with new pixels preserves them. Whatever
cannot be preserved is reported as dropped content: phrases for warnings, such as "its alpha".
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from ..core.errors import ImageError, OutputError, UnderglassError, format_exception_message, is_out_of_memory
from ..core.files import write_atomically
from ..core.geometry import Size
from .bit_depth import round_to_dtype, to_bit_depth
from .codecs import avif, heif, jpeg, pillow, png, tiff
from .codecs.base import DecodedImage
from .codecs.jpeg_layout import START_OF_IMAGE
from .codecs.pillow_limits import override_pillow_limits
from .codecs.trailer import DEPTH_MAP, MOTION_VIDEO
from .color.stated_transfer import HDR_NAMES, TransferFunction
from .color.tags import convert_color_tags, convert_grayscale_profile, get_transfer
from .exif import ImageMetadata, get_orientation, remove_stale_metadata
from .orientation import apply_orientation
from .white_level import SampleScale, get_bit_depth, has_alpha, resolve_scale

_HEADER_SIZE = 64
"""The number of bytes from which a file's format is detected."""
_XMP_ATTACHMENTS = {
    MOTION_VIDEO: re.compile(rb"""Camera:(?:MotionPhoto|MicroVideo)(?:=["']|>)1"""),
    DEPTH_MAP: re.compile(rb"GDepth:Data"),
    "its second image in XMP": re.compile(rb"GImage:Data"),
}


@dataclass(frozen=True)
class ImageData:
    """The pixels of an image, and everything else that is needed to write it again.

    Attributes:
        pixels: (H, W, 3) RGB in the full range of uint8 or uint16. The EXIF orientation stays in `metadata` and is not
            applied, because the panel's blur is fixed relative to the sensor.
        alpha: The alpha channel, not premultiplied and in the full range of its type, or None.
        metadata: EXIF, XMP, the ICC profile and the format's own tags.
        is_grayscale: Whether the three channels are equal and are written as one.
        dropped_content: A description of each part of the source file that was not read.
        transfer: The transfer function that the source file states, or None if it is untagged.
        scale: How a 16-bit PNG or TIFF source stores its samples, or None.
    """

    pixels: np.ndarray
    alpha: Image.Image | None = None
    metadata: ImageMetadata = field(default_factory=dict)
    is_grayscale: bool = False
    dropped_content: tuple[str, ...] = ()
    transfer: TransferFunction | None = None
    scale: SampleScale | None = None

    @property
    def size(self) -> Size:
        """The width and height of `pixels`."""
        return Size.from_shape(self.pixels.shape)


@dataclass(frozen=True)
class _ImageFormat:
    """The writer of a file format, and what that format can store."""

    write: Callable[[Path, np.ndarray, ImageMetadata], None]
    metadata_key: str = ""
    """The key in `ImageMetadata` of the tags that only this format can store, if there are any."""
    supports_high_bit_depth: bool = True
    supports_alpha: bool = True
    supports_grayscale: bool = True
    supports_metadata: bool = True
    supports_nclx: bool = False
    supports_sample_scale: bool = False


_PNG = _ImageFormat(png.write_png, "png", supports_sample_scale=True)
_JPEG = _ImageFormat(jpeg.write_jpeg, "jpeg", supports_high_bit_depth=False, supports_alpha=False)
_HEIC = _ImageFormat(heif.write_heif, "heic", supports_nclx=True)
_AVIF = _ImageFormat(avif.write_avif, supports_nclx=True)
_TIFF = _ImageFormat(tiff.write_tiff, "tiff", supports_sample_scale=True)
_WEBP = _ImageFormat(
    partial(pillow.write_with_pillow, format_name="WEBP"), supports_high_bit_depth=False, supports_grayscale=False
)
_BMP = _ImageFormat(
    partial(pillow.write_with_pillow, format_name="BMP"),
    supports_high_bit_depth=False,
    supports_alpha=False,
    supports_metadata=False,
)
_FORMAT_BY_SUFFIX = {
    ".png": _PNG,
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"), _JPEG),
    **dict.fromkeys((".heic", ".heif", ".hif"), _HEIC),
    ".avif": _AVIF,
    ".webp": _WEBP,
    **dict.fromkeys((".tif", ".tiff"), _TIFF),
    ".bmp": _BMP,
}


def read_image(
    path: Path, *, preserve_format: bool = False, preserve_bit_depth: bool = False, white_level: float | None = None
) -> ImageData:
    """Read an image file, by default as 8-bit RGB.

    Args:
        path: The file. Its format is detected from its content, since apps save one format under another's suffix.
        preserve_format: Keep 16-bit samples and `is_grayscale`, and reject a file that has several pages or frames.
        preserve_bit_depth: Keep 16-bit samples, also without `preserve_format`.
        white_level: The white level of a 16-bit PNG or TIFF, by default the one that it states. Other files ignore it.

    Returns:
        The file's primary image.

    Raises:
        ImageError: The file is damaged, unsupported, too large or HDR, or its white level is ambiguous.
    """
    with report_read_errors(path):
        with path.open("rb") as file, override_pillow_limits():
            decoded = _decode_file(file)
        scale = resolve_scale(decoded.samples, decoded.scale, white_level) if decoded.scale else None
    if preserve_format and decoded.image_count > 1:
        raise ImageError(f"{path} has {decoded.image_count} pages or frames, expected 1; save each as a separate file")
    transfer = get_transfer(decoded.metadata)
    if transfer and transfer.name in HDR_NAMES:
        raise ImageError(f"{path} states the HDR transfer function {transfer}; convert it to SDR first")

    samples = scale.to_full_range(decoded.samples) if scale else decoded.samples
    if not preserve_format and not preserve_bit_depth:
        samples = to_bit_depth(samples, 8)
        scale = None
    is_grayscale = samples.shape[2] < 3
    image = ImageData(
        pixels=samples[..., :1].repeat(3, axis=2) if is_grayscale else np.ascontiguousarray(samples[..., :3]),
        alpha=Image.fromarray(samples[..., -1]) if has_alpha(samples) else None,
        metadata=decoded.metadata,
        is_grayscale=is_grayscale,
        dropped_content=_list_dropped_content(decoded),
        transfer=transfer,
        scale=scale,
    )
    return image if preserve_format else _convert_to_rgb(image)


def write_image(path: Path, image: ImageData, *, overwrite: bool = True) -> tuple[str, ...]:
    """Write an image file atomically.

    Args:
        path: The output file. Its suffix selects the format.
        image: The pixels, alpha and metadata to write.
        overwrite: Whether to replace an existing file.

    Returns:
        A description of each part of `image` that the format cannot store.

    Raises:
        OutputError: The suffix is unsupported, the file exists and `overwrite` is false, or writing failed.
    """
    if not is_image_path(path):
        raise OutputError(f"{path} has the suffix {path.suffix!r}; expected one of {', '.join(_FORMAT_BY_SUFFIX)}")
    with report_write_errors(path), write_atomically(path, overwrite=overwrite) as temporary_path:
        return encode_image(temporary_path, image)


def encode_image(path: Path, image: ImageData) -> tuple[str, ...]:
    """Write an image file directly, for callers that use their own temporary file and `report_write_errors`.

    Args:
        path: The output file, for which `is_image_path` must be true.
        image: The pixels, alpha and metadata to write.

    Returns:
        A description of each part of `image` that the format cannot store.
    """
    image_format = _FORMAT_BY_SUFFIX[path.suffix.lower()]
    if not image_format.supports_grayscale:
        image = _convert_to_rgb(image)
    samples, dropped_content = _convert_samples(image, image_format)
    metadata, dropped_tags = convert_color_tags(
        remove_stale_metadata(image.metadata),
        supports_png_chunks=image_format is _PNG,
        supports_nclx=image_format.supports_nclx,
        is_grayscale=image.is_grayscale,
    )
    dropped_content += dropped_tags
    if image_format.supports_sample_scale and image.scale:
        samples = image.scale.from_full_range(samples)
        metadata["scale"] = image.scale
        # PNG's sBIT chunk can state only a white level of the form 2**n - 1.
        if image_format is _PNG and image.scale.is_stated and not get_bit_depth(image.scale.white_level):
            dropped_content.append("the tag that states its white level")
    if image_format is _JPEG:
        metadata, oversized_parts = jpeg.remove_oversized_metadata(metadata)
        dropped_content += oversized_parts
    if not image_format.supports_metadata and metadata.keys() & {"exif", "xmp", "icc_profile"}:
        samples = apply_orientation(samples, get_orientation(metadata))
        dropped_content.append("its metadata and color space" if get_transfer(metadata) else "its metadata")
    for other_format in (_PNG, _JPEG, _HEIC, _TIFF):
        if other_format is not image_format and metadata.get(other_format.metadata_key):
            dropped_content.append(f"the tags that only {other_format.metadata_key.upper()} has")
    image_format.write(path, samples, metadata)
    return tuple(dropped_content)


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Convert an error of a decoder or the filesystem to an `ImageError` whose message starts with `path`."""
    try:
        yield
    except ImageError as error:
        raise ImageError(f"{path} {error}") from error
    except Exception as error:  # Decoders raise many exception types for a damaged file.
        if is_out_of_memory(error):
            raise
        raise ImageError(f"{path} cannot be read: {_describe_error(error)}") from error


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an error of an encoder or the filesystem, inside the block, to an `OutputError` that names `path`."""
    try:
        yield
    except Exception as error:  # Each encoder has its own limits, and its own exception types for them.
        if isinstance(error, UnderglassError) or is_out_of_memory(error):
            raise
        raise OutputError(f"{path} cannot be written: {_describe_error(error)}") from error


def resize_pixels(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Return (H, W, 3) uint8 or uint16 `pixels` resized to `size` by bicubic interpolation, with the same dtype."""
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).resize(size))
    # Pillow has no 16-bit RGB mode.
    planes = (Image.fromarray(plane.astype(np.float32)).resize(size) for plane in pixels.transpose(2, 0, 1))
    return np.dstack([round_to_dtype(np.array(plane), pixels.dtype) for plane in planes])


def is_image_path(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format, in any letter case."""
    return path.suffix.lower() in _FORMAT_BY_SUFFIX


def get_relative_stem(directory: Path, path: Path) -> str:
    """Return `path` relative to `directory`, with forward slashes and no suffix. It names an image in any format."""
    return path.relative_to(directory).with_suffix("").as_posix()


def find_images(
    directory: Path, excluded_directory: Path | None = None, predicate: Callable[[Path], bool] = is_image_path
) -> list[Path]:
    """Find image files recursively, skipping hidden files and hidden directories.

    Args:
        directory: The directory to search.
        excluded_directory: A directory whose files are skipped, such as an output directory inside `directory`.
        predicate: Selects the files by their paths.

    Returns:
        The sorted paths.

    Raises:
        ImageError: `directory` does not exist, or contains no such file.
    """
    if not directory.is_dir():
        raise ImageError(f"{directory}: no such directory")
    paths = sorted(
        path
        for path in directory.rglob("*")
        if predicate(path)
        and path.is_file()
        and not (excluded_directory and path.resolve().is_relative_to(excluded_directory.resolve()))
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )
    if not paths:
        raise ImageError(f"{directory} contains no images; expected files that end in {', '.join(_FORMAT_BY_SUFFIX)}")
    return paths


def _decode_file(file: BinaryIO) -> DecodedImage:
    header = file.read(_HEADER_SIZE)
    file.seek(0)
    if header.startswith(START_OF_IMAGE):
        return jpeg.read_jpeg(file)
    if header.startswith(png.PNG_SIGNATURE):
        return png.read_png(file)
    if header.startswith(tiff.TIFF_SIGNATURES):
        return tiff.read_tiff(file)
    # An AVIF file may also have a HEIF brand, so it is tested first.
    if avif.is_avif(header):
        return avif.read_avif(file)
    if heif.is_heif(header):
        return heif.read_heif(file)
    return pillow.read_with_pillow(file)


def _list_dropped_content(decoded: DecodedImage) -> tuple[str, ...]:
    """Return the content that the codec dropped, followed by any other attachment that the XMP contains or declares."""
    xmp = decoded.metadata.get("xmp", b"")
    reported = " ".join(decoded.dropped_content)
    attachments = [name for name, pattern in _XMP_ATTACHMENTS.items() if pattern.search(xmp) and name not in reported]
    return (*decoded.dropped_content, *attachments)


def _convert_samples(image: ImageData, image_format: _ImageFormat) -> tuple[np.ndarray, list[str]]:
    """Return the (H, W, C) samples of `image` that `image_format` can store, and a description of what is dropped."""
    dropped_content = []
    samples = image.pixels[..., :1] if image.is_grayscale else image.pixels
    if samples.itemsize > 1 and not image_format.supports_high_bit_depth:
        samples = to_bit_depth(samples, 8)
        dropped_content.append("its bits beyond 8")
    if image.alpha and image_format.supports_alpha:
        samples = np.dstack([samples, to_bit_depth(np.asarray(image.alpha), 8 * samples.itemsize)])
    elif image.alpha:
        dropped_content.append("its alpha")
    return samples, dropped_content


def _convert_to_rgb(image: ImageData) -> ImageData:
    """Mark a grayscale `image` as RGB, and replace its ICC profile, which is not valid for three channels."""
    if not image.is_grayscale:
        return image
    return replace(image, is_grayscale=False, metadata=convert_grayscale_profile(image.metadata))


def _describe_error(error: Exception) -> str:
    """Return the cause of `error` on one line. `strerror` is preferred, since it does not repeat the file name."""
    return getattr(error, "strerror", None) or format_exception_message(error) or type(error).__name__
