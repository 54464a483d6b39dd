"""Reading an image's color tags, and converting them to a form that another file format can store.

Color tags state the transfer function and the primaries. They are the ICC profile, the `nclx` codes of HEIC and AVIF,
the PNG chunks cICP, sRGB, gAMA and cHRM, and the EXIF tag ColorSpace.
"""

import struct
from contextlib import suppress

from PIL.ExifTags import IFD, Base, Interop

from ..exif import ImageMetadata, read_exif_value
from .icc import CODE_CHROMATICITIES, ICC_SOURCE, SRGB_CHROMATICITIES, Chromaticities, create_profile, identify_profile
from .stated_transfer import HDR_NAMES, UNSPECIFIED_CODE, TransferFunction, identify_code, identify_gamma
from .transfer import Encoding

_NCLX_SOURCE = "nclx box"
_CICP_SOURCE = "cICP chunk"
_GAMMA_SOURCE = "gAMA chunk"
_EXIF_SOURCE = "EXIF ColorSpace"
_PNG_COLOR_CHUNKS = (b"cICP", b"sRGB", b"gAMA", b"cHRM")
_PNG_FIXED_POINT = 100_000
_EXIF_SRGB = 1
_EXIF_ADOBE_RGB = 2
_EXIF_UNCALIBRATED = 0xFFFF
_ADOBE_RGB_GAMMA = 563 / 256
_DROPPED_COLOR_SPACE = "its color space"


def get_transfer(metadata: ImageMetadata) -> TransferFunction | None:
    """Return the transfer function that `metadata` states, or None for an untagged image.

    The order is that of viewers: cICP, the ICC profile, nclx, PNG's sRGB and gAMA, EXIF. PQ or HLG in any comes first.
    """
    chunks = dict(metadata.get("png", ()))
    candidates = []
    if len(chunks.get(b"cICP", b"")) == 4:
        candidates.append(identify_code(chunks[b"cICP"][1], _CICP_SOURCE))
    if "icc_profile" in metadata:
        candidates.append(identify_profile(bytes(metadata["icc_profile"])))
    if "nclx" in metadata:
        candidates.append(identify_code(metadata["nclx"][1], _NCLX_SOURCE))
    if b"sRGB" in chunks:
        candidates.append(TransferFunction("sRGB", "sRGB chunk", "srgb"))
    if encoding_exponent := int.from_bytes(chunks.get(b"gAMA", b"")[:4]):
        candidates.append(identify_gamma(_PNG_FIXED_POINT / encoding_exponent, _GAMMA_SOURCE))
    candidates.append(_get_exif_transfer(metadata))
    return min(filter(None, candidates), key=lambda transfer: transfer.name not in HDR_NAMES, default=None)


def convert_color_tags(
    metadata: ImageMetadata, *, supports_png_chunks: bool, supports_nclx: bool, is_grayscale: bool
) -> tuple[ImageMetadata, tuple[str, ...]]:
    """Replace the color tags that an output format cannot store with an equivalent ICC profile.

    Args:
        metadata: The image's metadata, which is not modified.
        supports_png_chunks: Whether the output format stores PNG's color chunks.
        supports_nclx: Whether it stores `nclx` codes.
        is_grayscale: Whether the image is written with one channel.

    Returns:
        The new metadata, and a description of the dropped color space if no profile can state it.
    """
    converted = _remove_tags(metadata, png_chunks=not supports_png_chunks, nclx=not supports_nclx)
    transfer = get_transfer(metadata)
    chromaticities = _get_chromaticities(metadata, transfer)
    if transfer is None:
        # A profile would add a transfer function that the input does not state.
        loses_primaries = chromaticities != _get_chromaticities(converted, None)
        return converted, (_DROPPED_COLOR_SPACE,) if loses_primaries else ()
    remaining = get_transfer(converted)
    if remaining == transfer or (remaining and remaining.source == ICC_SOURCE and remaining.tag == transfer.tag):
        return converted, ()
    if profile := create_profile(transfer, chromaticities, is_grayscale):
        return converted | {"icc_profile": profile}, ()
    return converted, (_DROPPED_COLOR_SPACE,)


def convert_grayscale_profile(metadata: ImageMetadata) -> ImageMetadata:
    """Return the `metadata` of a grayscale image for its RGB copy, which needs an RGB profile with the same curve."""
    converted = {key: value for key, value in metadata.items() if key != "icc_profile"}
    transfer = identify_profile(bytes(metadata["icc_profile"])) if "icc_profile" in metadata else None
    if transfer and (profile := create_profile(transfer, SRGB_CHROMATICITIES, is_grayscale=False)):
        converted["icc_profile"] = profile
    return converted


def with_encoding_profile(metadata: ImageMetadata, encoding: Encoding) -> ImageMetadata:
    """Return the `metadata` of an RGB image with an ICC profile that states `encoding`, in place of its color tags."""
    transfer = TransferFunction(encoding, ICC_SOURCE, encoding, 1.0 if encoding == "linear" else None)
    profile = create_profile(transfer, SRGB_CHROMATICITIES, is_grayscale=False)
    return _remove_tags(metadata, png_chunks=True, nclx=True) | {"icc_profile": profile}


def _remove_tags(metadata: ImageMetadata, *, png_chunks: bool, nclx: bool) -> ImageMetadata:
    remaining = dict(metadata)
    if png_chunks and "png" in metadata:
        remaining["png"] = [(kind, body) for kind, body in metadata["png"] if kind not in _PNG_COLOR_CHUNKS]
    if nclx:
        remaining.pop("nclx", None)
    return remaining


def _get_chromaticities(metadata: ImageMetadata, transfer: TransferFunction | None) -> Chromaticities:
    chunks = dict(metadata.get("png", ()))
    if transfer and transfer.source == _CICP_SOURCE:
        return CODE_CHROMATICITIES.get(chunks[b"cICP"][0], SRGB_CHROMATICITIES)
    if b"cHRM" in chunks and (transfer is None or transfer.source == _GAMMA_SOURCE):
        with suppress(struct.error):
            return tuple(value / _PNG_FIXED_POINT for value in struct.unpack(">8I", chunks[b"cHRM"]))
    primaries_code, _ = metadata.get("nclx", (UNSPECIFIED_CODE, UNSPECIFIED_CODE))
    return CODE_CHROMATICITIES.get(primaries_code, SRGB_CHROMATICITIES)


def _get_exif_transfer(metadata: ImageMetadata) -> TransferFunction | None:
    color_space = read_exif_value(metadata, IFD.Exif, Base.ColorSpace)
    if color_space == _EXIF_SRGB:
        return TransferFunction("sRGB", _EXIF_SOURCE, "srgb")
    # DCF states Adobe RGB as an uncalibrated color space with the interoperability index R03.
    index = read_exif_value(metadata, IFD.Exif, IFD.Interop, Interop.InteropIndex)
    if color_space == _EXIF_ADOBE_RGB or (color_space == _EXIF_UNCALIBRATED and index == b"R03\0"):
        return identify_gamma(_ADOBE_RGB_GAMMA, _EXIF_SOURCE)
    return None
