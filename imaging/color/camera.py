"""Rendering camera RGB for display.

Camera RGB is the linear response of the sensor's three color filters, with 0 at the black level and the dtype's
maximum at the white level. Rendering applies the white balance, the color matrix and the sRGB curve, and no tone curve.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..bit_depth import round_to_dtype
from .transfer import convert_transfer

ColorSpace = Literal["camera", "balanced", "srgb"]
"""The stages of rendering, in order: camera RGB, the same after white balance, and sRGB."""

_STRIP_HEIGHT = 256
"""The number of rows that are converted at once, which bounds the memory."""


@dataclass(frozen=True)
class CameraColor:
    """The parameters that convert one image's camera RGB to sRGB.

    Attributes:
        white_balance: (3,), the gain of each channel. The smallest is 1, so that a saturated pixel becomes white.
        matrix: (3, 3), from white-balanced camera RGB to linear sRGB. Each row sums to 1.
        exposure_gain: The factor by which the camera's maker states that the image is to be brightened.
    """

    white_balance: np.ndarray
    matrix: np.ndarray
    exposure_gain: float = 1

    def convert_pixels(self, pixels: np.ndarray, source_space: ColorSpace, target_space: ColorSpace) -> np.ndarray:
        """Apply the steps of rendering that lie between two color spaces.

        Args:
            pixels: (H, W, 3) uint16 in `source_space`.
            source_space: The color space of `pixels`.
            target_space: The color space of the result, which must not precede `source_space`.

        Returns:
            An array with the shape and dtype of `pixels`.
        """
        if source_space == target_space:
            return pixels
        if source_space == "camera":
            # Rounding also clips, without which the unequal gains would turn saturated pixels magenta.
            pixels = _apply_matrix(pixels, np.diag(self.white_balance))
        if target_space == "srgb":
            pixels = convert_transfer(_apply_matrix(pixels, self.exposure_gain * self.matrix), "linear", "srgb")
        return pixels


def _apply_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    result = np.empty(pixels.shape, pixels.dtype)
    for top in range(0, len(pixels), _STRIP_HEIGHT):
        rows = slice(top, top + _STRIP_HEIGHT)
        result[rows] = round_to_dtype(pixels[rows].astype(np.float32) @ matrix.T.astype(np.float32), pixels.dtype)
    return result
