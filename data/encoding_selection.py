"""Choosing the encoding in which a file's pixel values are read for a panel.

An encoding is a transfer function, "linear" or "srgb". A panel has the encoding of its calibration images. A file is
tagged if its metadata, such as an ICC profile, states a transfer function. Many programs add an sRGB tag to any file
that they save, so a tag is not always true.

A DNG file holds camera RGB, which is linear and has neither white balance nor a color matrix applied. Any other image
may have been processed, so a panel that was calibrated on DNG files does not accept it by default.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..artifacts.headers import read_panel_header
from ..artifacts.migrations import SUPERSEDED_PANEL_MODELS
from ..artifacts.panel import PANEL_MODEL_FILE, SHIPPED_PANELS_DIRECTORY, Panel, list_shipped_panels
from ..core.errors import ImageError
from ..imaging.color.camera import ColorSpace
from ..imaging.color.stated_transfer import CAMERA_RAW, TransferFunction, identify_code
from ..imaging.color.transfer import Encoding, convert_transfer

_DNG_ROUTES: dict[ColorSpace, str] = {
    "camera": "the DNG is restored as camera RGB, and then rendered to sRGB",
    "balanced": "the DNG is white-balanced, restored, and then rendered to sRGB",
    "srgb": "the DNG is rendered to sRGB, and then restored",
}


class EncodingChoice(NamedTuple):
    """The `encoding` to read a file in, and the `reason` for it in words."""

    encoding: Encoding
    reason: str


def choose_encoding(panel: Panel, transfer: TransferFunction | None, encoding: Encoding | None) -> EncodingChoice:
    """Return the user's `encoding`, or else the one of the file's `transfer`, or else that of `panel`.

    A file that is tagged like the panel's calibration files is in the panel's encoding, whatever the tag says. So
    is a DNG file, whatever `encoding` says, once it is converted to `get_color_space(panel)`.

    Raises:
        ImageError: `transfer` decides, and is neither linear nor close to sRGB.
    """
    if transfer == CAMERA_RAW:
        return EncodingChoice(panel.encoding, f"the panel's; {_DNG_ROUTES[get_color_space(panel)]}")
    if encoding is not None:
        return EncodingChoice(encoding, "set by --encoding")
    if transfer is None:
        return EncodingChoice(panel.encoding, "the panel's, as the file is untagged")
    if transfer.tag in (panel.model_header.calibration_tags or ()):
        return EncodingChoice(panel.encoding, "the panel's, as the file is tagged like its calibration files")
    # Such a panel's files may have had any tag that programs add by default, and `linear` is never one of those.
    if transfer.encoding not in ("linear", panel.encoding) and not _has_known_tags(panel):
        reason = (
            f"the panel's, as it has no record of its calibration files' tags; pass --encoding to follow {transfer}"
        )
        return EncodingChoice(panel.encoding, reason)
    return EncodingChoice(get_stated_encoding(transfer), f"the file states {transfer}")


def choose_video_encoding(panel: Panel, transfer_code: int | None, encoding: Encoding | None) -> EncodingChoice:
    """Like `choose_encoding`, for a video with the H.273 `transfer_code`."""
    transfer = None if transfer_code is None else identify_code(transfer_code, "video stream")
    check_processed_input(panel, transfer, encoding)
    return choose_encoding(panel, transfer, encoding)


def get_color_space(panel: Panel) -> ColorSpace:
    """Return the stage of rendering at which `panel` restores a DNG file: that of its calibration images.

    Linear images that were not DNG files are taken to be white-balanced, as those of the shipped panels are.
    """
    if CAMERA_RAW.tag in (panel.model_header.calibration_tags or ()):
        return "camera"
    return "balanced" if panel.encoding == "linear" else "srgb"


def check_processed_input(panel: Panel, transfer: TransferFunction | None, encoding: Encoding | None) -> None:
    """Check that a real capture's file suits `panel`.

    Args:
        panel: The panel.
        transfer: The transfer function that the file states.
        encoding: The user's encoding, which overrides this check.

    Raises:
        ImageError: `panel` was calibrated on DNG files, and the file is neither a DNG nor tagged as linear.
    """
    is_linear = transfer is not None and transfer.encoding == "linear"
    if get_color_space(panel) == "camera" and encoding is None and not is_linear:
        description = f"states {transfer}" if transfer else "is untagged"
        raise ImageError(
            f"panel {panel.name} was calibrated on DNG files, but this file {description}; "
            "use the camera's DNG file, or state --encoding in `restore` or `eval`: linear for camera RGB, "
            "or srgb for an approximate result on a processed image"
        )


def convert_to_panel_encoding(pixels: np.ndarray, transfer: TransferFunction | None, panel: Panel) -> np.ndarray:
    """Return the uint8 or uint16 `pixels` of a file that states `transfer`, in the panel's encoding."""
    return convert_transfer(pixels, choose_encoding(panel, transfer, None).encoding, panel.encoding)


def get_stated_encoding(transfer: TransferFunction) -> Encoding:
    """Return the encoding of `transfer`. Raises `ImageError` if it is neither linear nor close to sRGB."""
    if transfer.encoding is None:
        raise ImageError(
            f"the file states {transfer}, expected linear or a curve close to sRGB; convert it to sRGB, "
            "or pass --encoding to ignore the tag"
        )
    return transfer.encoding


def _has_known_tags(panel: Panel) -> bool:
    """Some shipped panel models, and so their copies, have no list of tags but were calibrated on untagged files."""
    return panel.model_header.calibration_tags is not None or panel.sha256 in _read_shipped_checksums()


@cache
def _read_shipped_checksums() -> set[str]:
    paths = [SHIPPED_PANELS_DIRECTORY / name / PANEL_MODEL_FILE for name in list_shipped_panels()]
    return {*SUPERSEDED_PANEL_MODELS, *(read_panel_header(path).sha256 for path in paths)}
