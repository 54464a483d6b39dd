"""Stress scenes: fixed solid colours, text and barcodes, whose extreme activations test the ranges of an INT8 file.

On each of them, the file's PSNR must stay within `MAX_STRESS_PSNR_DROP` of its float network's.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..core.geometry import Size

MAX_STRESS_PSNR_DROP = 0.6
"""In dB, against the float network."""
PSNR_CAP = 40.0
"""In dB. A higher score counts as this one when an 8-bit file is compared with its float network."""

_SOLID_COLORS = {"black": (0, 0, 0), "white": (255, 255, 255), "orange": (255, 128, 0), "magenta": (255, 0, 255)}
_SENTENCE = "The quick brown fox jumps over the lazy dog, 0123456789. "
_FONT_SIZE = 28
_LINE_HEIGHT = 42
_CHARACTER_SHIFT_PER_LINE = 7
_BAR_WIDTH = 5
_MATRIX_CELL_SIDE = 8
_CHECKERBOARD_CELL_SIDE = 16


def compute_psnr_drop(float_psnr: float, quantized_psnr: float, psnr_cap: float) -> float:
    """Return `float_psnr` minus `quantized_psnr` in dB, after limiting both to `psnr_cap`."""
    return min(float_psnr, psnr_cap) - min(quantized_psnr, psnr_cap)


def render_stress_scenes(size: Size) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the (H, W, 3) uint8 pixels of each scene at `size`."""
    shape = (size.height, size.width, 3)
    for name, color in _SOLID_COLORS.items():
        yield name, np.full(shape, color, np.uint8)
    yield "text", _render_text_page(size)
    rows, columns = np.ogrid[: size.height, : size.width]
    cells = np.random.default_rng(0).integers(2, size=[side // _MATRIX_CELL_SIDE + 1 for side in shape[:2]])
    bars = np.random.default_rng(1).integers(2, size=size.width // _BAR_WIDTH + 1)
    masks = {
        "barcode": bars[columns // _BAR_WIDTH].repeat(size.height, 0),
        "matrix code": cells[rows // _MATRIX_CELL_SIDE, columns // _MATRIX_CELL_SIDE],
        "checkerboard": (rows // _CHECKERBOARD_CELL_SIDE + columns // _CHECKERBOARD_CELL_SIDE) % 2,
    }
    for name, mask in masks.items():
        yield name, (255 * mask).astype(np.uint8)[..., None].repeat(3, 2)


def _render_text_page(size: Size) -> np.ndarray:
    """Render black text on white, in a font that the training scenes do not use."""
    page = Image.new("RGB", size, "white")
    font = ImageFont.load_default(_FONT_SIZE)
    line = _SENTENCE * (2 + size.width // round(font.getlength(_SENTENCE)))
    for index, top in enumerate(range(0, size.height, _LINE_HEIGHT)):
        start = _CHARACTER_SHIFT_PER_LINE * index % len(_SENTENCE)
        ImageDraw.Draw(page).text((0, top), line[start:], "black", font)
    return np.array(page)
