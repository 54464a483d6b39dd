"""Readers for the file formats of three public under-display camera datasets.

UDC 2020 (Zhou et al., CVPR 2021) stores its validation and test images in two MATLAB files, one of captures and one
of references. UDC-SIT (Ahn et al., NeurIPS 2023) stores each image as a .npy file of 10-bit Bayer planes. SYNTH (Feng
et al., CVPR 2021) and MIPI 2022 store each as a .npy file of linear HDR floats, and are scored after a tone curve.
"""

from pathlib import Path

import numpy as np

from ..core.errors import ImageError
from ..imaging.bit_depth import round_to_dtype
from ..imaging.color.stated_transfer import TransferFunction
from ..imaging.hdr_io import read_hdr_image
from ..imaging.npy import open_array, read_bayer_planes
from ..imaging.white_level import FULL_RANGE, MAX_OVERSHOOT

SYNTH_TONE_CURVE = TransferFunction("x / (x + 0.25)", "SYNTH format", "srgb")
"""The transfer function of what `read_synth` returns. Of the two encodings, sRGB is the nearer one."""
_SYNTH_HALF_INTENSITY = 0.25

_UDC_SIT_WHITE_LEVEL = 1023


def is_synth_file(path: Path) -> bool:
    """Return whether the .npy file at `path` holds (H, W, 3) floats. Raises `ImageError` if it is invalid."""
    array = open_array(path)
    return array.ndim == 3 and array.shape[2] == 3 and array.dtype.kind == "f" and array.size > 0


def read_synth(path: Path) -> np.ndarray:
    """Read a SYNTH file, and apply that benchmark's tone curve, x / (x + 0.25).

    Args:
        path: A .npy file of (H, W, 3) linear floats. Negative values are read as 0.

    Returns:
        (H, W, 3) uint16.

    Raises:
        ImageError: The file is too large, or holds a value that is not finite.
    """
    linear_rgb = np.ascontiguousarray(read_hdr_image(path))
    return round_to_dtype(linear_rgb / (linear_rgb + _SYNTH_HALF_INTENSITY) * FULL_RANGE, np.uint16)


def read_udc_sit(path: Path, white_level: float | None = None) -> np.ndarray:
    """Read a UDC-SIT file as an RGB image with one pixel for each Bayer cell.

    Args:
        path: A .npy file of four planes in the order Gr, R, B, Gb.
        white_level: The saturated value, by default 1023.

    Returns:
        (H, W, 3) uint16.

    Raises:
        ImageError: The file is unreadable, or its values do not fit the white level.
    """
    planes = read_bayer_planes(path).astype(np.float32)
    if white_level is None:
        white_level = _UDC_SIT_WHITE_LEVEL
        is_in_range = planes.min() >= 0 and planes.max() <= white_level
        is_normalized = 0 < planes.max() <= 1
        if is_normalized or not is_in_range:
            raise ImageError(
                f"{path} does not hold UDC-SIT's 10-bit values, 0 to {white_level}; for another range, pass --white"
            )
    elif not (white_level > 0 and planes.max() <= MAX_OVERSHOOT * white_level):
        raise ImageError(f"{path} has values up to {planes.max():g}, above --white {white_level:g}")
    first_green, red, blue, second_green = planes.transpose(2, 0, 1).clip(0, white_level) * (FULL_RANGE / white_level)
    return round_to_dtype(np.stack([red, (first_green + second_green) / 2, blue], 2), np.uint16)


def read_udc2020(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read a UDC 2020 file and its partner.

    Args:
        path: Either of NAME_display.mat and NAME_gt.mat, which are in one directory.

    Returns:
        The captures and the references, each (N, H, W, 3) uint8.

    Raises:
        ImageError: A file is missing, misnamed or unreadable, or the two differ in shape.
    """
    prefix, _, side = path.stem.rpartition("_")
    if side not in ("display", "gt"):
        raise ImageError(f"{path} is not named like UDC 2020's toled_test_display.mat and toled_test_gt.mat")
    captures = _read_image_stack(path.with_stem(f"{prefix}_display"), "display")
    references = _read_image_stack(path.with_stem(f"{prefix}_gt"), "gt")
    if captures.shape != references.shape:
        raise ImageError(f"{path} and its partner hold {captures.shape} captures but {references.shape} references")
    return captures, references


def _read_image_stack(path: Path, side: str) -> np.ndarray:
    from scipy.io import loadmat

    if not path.is_file():
        raise ImageError(f"{path}: no such file")
    variable_names = (f"val_{side}", f"test_{side}")
    try:
        variables = loadmat(path, variable_names=variable_names)
    except Exception as error:  # SciPy raises many unrelated exception types for a damaged file.
        raise ImageError(f"{path} cannot be read: {error}") from error
    for name in variables.keys() & variable_names:
        stack: np.ndarray = variables[name]
        if stack.dtype == np.uint8 and stack.ndim == 4 and stack.shape[3] == 3:
            return stack
    raise ImageError(f"{path} has no {' or '.join(variable_names)} of shape (N, H, W, 3) and type uint8")
