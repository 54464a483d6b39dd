"""Identifying the transfer function of an ICC profile, and creating a profile for a transfer function.

A transfer function maps linear intensity to pixel values. Profiles are passed as their bytes.
"""

import io
import re
import struct
from functools import lru_cache

import numpy as np
from PIL import Image

from .stated_transfer import CODE_VALUES, TransferFunction, identify_code, identify_curve
from .transfer import to_linear

ICC_SOURCE = "ICC profile"

Chromaticities = tuple[float, ...]
"""The CIE x and y of white, red, green and blue."""

_D65 = (0.3127, 0.329)
_ILLUMINANT_C = (0.31, 0.316)
SRGB_CHROMATICITIES = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
CODE_CHROMATICITIES: dict[int, Chromaticities] = {
    1: SRGB_CHROMATICITIES,
    4: (*_ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    7: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
"""By the color primaries' code in ITU-T H.273."""

_TAG_COUNT_OFFSET = 128
_TAG_ENTRY = struct.Struct(">4sII")
_CICP_TRANSFER_OFFSET = 9
_CREATION_DATE = slice(24, 36)
_HDR_DESCRIPTION = re.compile(r"(?<![A-Z])(PQ|HLG)(?![A-Z])|(ST.?2084)", re.IGNORECASE)


@lru_cache(4)
def identify_profile(profile: bytes) -> TransferFunction | None:
    """Return the transfer function of a grayscale or RGB `profile`, or None if it is invalid, as viewers do."""
    from PIL import ImageCms

    try:
        parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # The curves of an HDR profile are often a rendering for SDR displays, so its tag or its name comes first.
        if stated_transfer := identify_code(_read_cicp_transfer(profile), ICC_SOURCE):
            return stated_transfer
        if match := _HDR_DESCRIPTION.search(parsed.profile.profile_description or ""):
            return TransferFunction((match[1] or "PQ").upper(), ICC_SOURCE, None)
        ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None])
        converted = ImageCms.profileToProfile(
            ramp if parsed.profile.xcolor_space == "GRAY" else ramp.convert("RGB"),
            parsed,
            ImageCms.createProfile("sRGB"),
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            outputMode="RGB",
            flags=ImageCms.Flags.NOOPTIMIZE | ImageCms.Flags.BLACKPOINTCOMPENSATION,
        )
    except (OSError, ImageCms.PyCMSError, struct.error, IndexError, UnicodeError):
        return None
    return identify_curve(to_linear(np.asarray(converted)[0, :, 1] / 255, "srgb"), ICC_SOURCE)


def create_profile(transfer: TransferFunction, chromaticities: Chromaticities, is_grayscale: bool) -> bytes | None:
    """Create an ICC profile that `identify_profile` reads as equivalent to a transfer function.

    Args:
        transfer: The transfer function, which must be a power law or close to sRGB.
        chromaticities: The white point and the primaries.
        is_grayscale: Whether the profile is for one channel instead of RGB.

    Returns:
        The profile, or None if the curve of `transfer` is unknown.
    """
    from imagecodecs import cms_profile

    if transfer.gamma is None and transfer.encoding is None:
        return None
    if transfer.gamma is None and chromaticities == SRGB_CHROMATICITIES and not is_grayscale:
        profile = bytearray(cms_profile("srgb"))
    else:
        xyy_coordinates = [(*chromaticities[index : index + 2], 1.0) for index in range(0, 8, 2)]
        white_point, *primaries = xyy_coordinates
        srgb_table = np.rint(to_linear(CODE_VALUES, "srgb") * 65535).astype(np.uint16)
        profile = bytearray(
            cms_profile(
                "gray" if is_grayscale else "rgb",
                whitepoint=white_point,
                primaries=None if is_grayscale else sum(primaries, ()),
                transferfunction=srgb_table if transfer.gamma is None else None,
                gamma=transfer.gamma,
            )
        )
    # Little CMS writes the current time, so equal inputs would give different files.
    profile[_CREATION_DATE] = struct.pack(">6H", 2000, 1, 1, 0, 0, 0)
    return bytes(profile)


def _read_cicp_transfer(profile: bytes) -> int:
    """Return the H.273 code in the `cicp` tag of ICC 4.4, which Pillow does not expose, or 0 without that tag."""
    (tag_count,) = struct.unpack_from(">I", profile, _TAG_COUNT_OFFSET)
    for index in range(tag_count):
        signature, offset, _ = _TAG_ENTRY.unpack_from(profile, _TAG_COUNT_OFFSET + 4 + index * _TAG_ENTRY.size)
        if signature == b"cicp":
            return profile[offset + _CICP_TRANSFER_OFFSET]
    return 0
