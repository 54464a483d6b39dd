"""The kinds of file that `restore` accepts, which their suffixes identify, and reading the single-frame ones."""

from pathlib import Path
from typing import Literal

from ..artifacts.panel import Panel
from ..data.encoding_selection import EncodingChoice, check_processed_input, choose_encoding
from ..data.provenance import is_marked_as_simulated
from ..imaging.color.stated_transfer import CAMERA_RAW
from ..imaging.color.transfer import Encoding
from ..imaging.dng import DngImage, is_dng_path, read_dng
from ..imaging.image_io import ImageData, read_image
from ..imaging.npy import is_npy_path
from ..imaging.raw import Raw, RawFormat, read_raw
from ..imaging.video.formats import is_video_path

InputKind = Literal["image", "raw", "video"]
"""`raw` is a .npy file of packed Bayer raw. A DNG file is demosaiced when it is read, so it is an `image`."""
ImageInput = ImageData | DngImage | Raw
"""A decoded single-frame input."""


def get_input_kind(path: Path) -> InputKind:
    """Return the kind of the file at `path`. One with an unknown suffix is taken to be an image."""
    if is_video_path(path):
        return "video"
    if is_npy_path(path):
        return "raw"
    return "image"


def read_image_input(path: Path, raw_format: RawFormat | None, white_level: float | None = None) -> ImageInput:
    """Read an image at its own bit depth, a DNG file, or a .npy file of packed raw.

    Args:
        path: The file.
        raw_format: The Bayer pattern, black level and white level of a .npy file.
        white_level: The sample value of white, which overrides the one that the file or `raw_format` states. A DNG
            file ignores it.

    Raises:
        ImageError: The file cannot be decoded.
    """
    if is_npy_path(path):
        return read_raw(path, raw_format, white_level)
    if is_dng_path(path):
        return read_dng(path)
    return read_image(path, preserve_format=True, white_level=white_level)


def choose_input_encoding(panel: Panel, image: ImageInput, encoding: Encoding | None) -> EncodingChoice:
    """Return the transfer function to read `image` in: `encoding`, or else one chosen from its tags and `panel`.

    Raises:
        ImageError: The image's tags, or their absence, do not suit `panel`.
    """
    if isinstance(image, Raw):
        return choose_encoding(panel, None, encoding)
    if isinstance(image, DngImage):
        return choose_encoding(panel, CAMERA_RAW, encoding)
    if not is_marked_as_simulated(image):
        check_processed_input(panel, image.transfer, encoding)
    return choose_encoding(panel, image.transfer, encoding)
