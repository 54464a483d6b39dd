"""Lamps: the regions in which a reference image is clipped, so that the scene's true intensity there is unknown."""

import numpy as np

from .bit_depth import to_bit_depth
from .metrics import compute_psnr

LAMP_THRESHOLD = 244.5 / 255
"""A pixel belongs to a lamp if its largest channel exceeds this fraction of white, which is 245 or more in 8 bits."""
LAMP_RADIUS = 32
"""The distance in pixels from a lamp within which flare is scored."""


def find_lamp_surroundings(reference: np.ndarray) -> np.ndarray:
    """Return the (H, W) mask of the pixels within `LAMP_RADIUS` of a lamp in the (H, W, 3) integer `reference`."""
    from scipy import ndimage

    is_lamp = to_bit_depth(reference, 8).max(2) > 255 * LAMP_THRESHOLD
    if not is_lamp.any():
        return is_lamp
    return ndimage.distance_transform_edt(~is_lamp) <= LAMP_RADIUS


def compute_lamp_psnrs(images: list[np.ndarray], reference: np.ndarray) -> list[float | None]:
    """Return the PSNR in dB of each of `images` around the lamps of `reference`, or None if that has no lamp."""
    mask = find_lamp_surroundings(reference)
    return [compute_psnr(image[mask], reference[mask]) if mask.any() else None for image in images]
