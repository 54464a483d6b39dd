"""Packed Bayer raw in any of the four 2x2 color patterns, and its conversion to the RGGB order that networks take.

Packed raw has the shape (H / 2, W / 2, 4). Its planes are the top left, top right, bottom left and bottom right sample
of each 2x2 cell of the sensor.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from ..core.errors import ImageError
from ..core.geometry import Size
from .bayer import demosaic_bilinear
from .color.transfer import Encoding, from_linear, to_linear, to_uint8
from .npy import read_bayer_planes
from .white_level import MAX_OVERSHOOT

BayerPattern = Literal["rggb", "grbg", "gbrg", "bggr"]


@dataclass(frozen=True)
class RawFormat:
    """How to interpret the values of a .npy file of packed Bayer raw.

    Attributes:
        pattern: The colors of the four planes, which are a cell's top left, top right, bottom left and bottom right.
        white: The white level, which is the value of a saturated sample. The default is 255 for uint8 and 1 for
            floats. Other dtypes have no default.
        black: The black level, which is the value of an unexposed sample.
    """

    pattern: BayerPattern = "rggb"
    white: float | None = None
    black: float = 0


@dataclass(frozen=True)
class Raw:
    """One frame of packed Bayer raw.

    Attributes:
        cells: (H / 2, W / 2, 4), either uint8 in 0..255 or floats in 0..1.
        pattern: The colors of the four planes, which are a cell's top left, top right, bottom left and bottom right.

    Raises:
        ImageError: `cells` has another shape or dtype, or `pattern` is unknown.
    """

    cells: np.ndarray
    pattern: BayerPattern = "rggb"

    def __post_init__(self) -> None:
        cells = self.cells
        has_valid_dtype = cells.dtype == np.uint8 or cells.dtype.kind == "f"
        if cells.ndim != 3 or cells.shape[2] != 4 or not has_valid_dtype:
            raise ImageError(
                f"raw cells have shape {cells.shape} and dtype {cells.dtype}; "
                "expected an (H / 2, W / 2, 4) uint8 or float array"
            )
        if self.pattern not in get_args(BayerPattern):
            raise ImageError(
                f"unknown Bayer pattern {self.pattern!r}; expected one of {', '.join(get_args(BayerPattern))}"
            )

    @property
    def size(self) -> Size:
        """The width and height of the frame in sensor pixels."""
        return Size(2 * self.cells.shape[1], 2 * self.cells.shape[0])

    def to_rggb(self, source_encoding: Encoding, target_encoding: Encoding) -> tuple[np.ndarray, tuple[slice, slice]]:
        """Convert the frame to the RGGB pattern, by padding the mosaic so that it starts on a red sample.

        Args:
            source_encoding: The transfer function of `cells`.
            target_encoding: The transfer function of the result.

        Returns:
            Packed RGGB raw, float32 in 0..1, and the row and column slices of the original frame within the
            full-resolution padded image.
        """
        cells = self.cells / np.float32(255) if self.cells.dtype == np.uint8 else self.cells
        cells = cells.astype(np.float32)
        if source_encoding != target_encoding:
            cells = from_linear(to_linear(cells, source_encoding), target_encoding)
        red_row, red_column = divmod(self.pattern.index("r"), 2)
        width, height = self.size
        # Reflecting about the outermost sample adds a sample of the color that the mosaic would have there.
        mosaic = np.pad(_unpack_cells(cells), ((red_row, red_row), (red_column, red_column)), "reflect")
        frame_slices = (slice(red_row, red_row + height), slice(red_column, red_column + width))
        return _pack_cells(mosaic), frame_slices

    def to_rgb(self) -> np.ndarray:
        """Return the bilinearly demosaiced frame as (H, W, 3) uint8, with the transfer function of `cells`."""
        cells, frame_slices = self.to_rggb("linear", "linear")
        return to_uint8(demosaic_bilinear(cells)[frame_slices])


def read_raw(path: Path, raw_format: RawFormat | None = None, white_level: float | None = None) -> Raw:
    """Read packed raw and normalize it to 0..1.

    Args:
        path: A .npy file of shape (H / 2, W / 2, 4) or (4, H / 2, W / 2).
        raw_format: The pattern, white level and black level. The default is `RawFormat()`.
        white_level: The white level to use if `raw_format` has none.

    Returns:
        The frame, with float32 cells.

    Raises:
        ImageError: The file is invalid, or the white level is missing or does not fit the black level or the values.
    """
    planes = read_bayer_planes(path)
    raw_format = raw_format or RawFormat()
    black_level = raw_format.black
    white_level = raw_format.white or white_level or _get_default_white_level(planes.dtype)
    if white_level is None:
        raise ImageError(
            f"{path} has dtype {planes.dtype}, which has no default white level; pass one, such as --white 1023"
        )
    if white_level <= black_level:
        raise ImageError(f"white level {white_level:g} must be greater than black level {black_level:g}")
    # The comparison is negated so that NaN fails it.
    if not planes.max() <= MAX_OVERSHOOT * white_level:
        raise ImageError(
            f"{path} has values up to {planes.max():g}, above the white level {white_level:g}; "
            "pass its actual white level with --white"
        )
    cells = (planes.astype(np.float32) - black_level) / (white_level - black_level)
    return Raw(cells.clip(0, 1), raw_format.pattern)


def _get_default_white_level(dtype: np.dtype) -> int | None:
    if dtype == np.uint8:
        return 255
    return 1 if dtype.kind == "f" else None


def _unpack_cells(cells: np.ndarray) -> np.ndarray:
    """Return the (H, W) mosaic of (H / 2, W / 2, 4) `cells`."""
    row_count, column_count = cells.shape[:2]
    return cells.reshape(row_count, column_count, 2, 2).transpose(0, 2, 1, 3).reshape(2 * row_count, 2 * column_count)


def _pack_cells(mosaic: np.ndarray) -> np.ndarray:
    """Return the (H / 2, W / 2, 4) cells of an (H, W) `mosaic`."""
    row_count = mosaic.shape[0] // 2
    return mosaic.reshape(row_count, 2, -1, 2).transpose(0, 2, 1, 3).reshape(row_count, -1, 4)
