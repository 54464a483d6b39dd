"""Input images and reference computations that several test files of `runtime` share."""

import numpy as np
from PIL import Image
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from underglass.core.geometry import Size

SENSOR = Size(2048, 1024)
"""The sensor of both shipped panels."""


def compute_gain(restored, capture, reference):
    """Return by how many dB the PSNR of `restored` exceeds that of `capture`."""
    return peak_signal_noise_ratio(reference, restored) - peak_signal_noise_ratio(reference, capture)


def create_face_image(side):
    """Return a square Pillow image of the astronaut's face, framed about as in FFHQ."""
    return Image.fromarray(data.astronaut()).resize((side, side), Image.Resampling.LANCZOS, (142, 26, 306, 190))


def create_16_bit_image(width, height):
    """Return (height, width, 3) uint16 pixels in the lower half of the range, with random low bits."""
    scene = np.asarray(Image.fromarray(data.astronaut()).resize((width, height))).astype(np.uint16)
    return scene * 128 + np.random.default_rng(0).integers(0, 128, scene.shape, np.uint16)


def create_8_bit_image(width, height):
    """Return the high bytes of `create_16_bit_image` as uint8."""
    return (create_16_bit_image(width, height) >> 8).astype(np.uint8)
