"""Render a report as a self-contained HTML page, with its images embedded as data URLs."""

import base64
import io
from pathlib import Path

import jinja2
import numpy as np
from matplotlib import colormaps
from PIL import Image

from ...core.files import write_bytes

MAX_IMAGE_SIDE = 2048
_JPEG_QUALITY = 90
_COLORBAR_STOP_COUNT = 9
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_PACKAGE_DIRECTORY), autoescape=True, undefined=jinja2.StrictUndefined
)


def write_html_page(
    path: Path, template: str, *, title: str, generator: str, image_size: tuple[int, int], **values: object
) -> None:
    """Render a template that extends `templates/base.html`.

    Args:
        path: The output file.
        template: The template's path, relative to the `underglass` package.
        title: The page's title.
        generator: The content of the `generator` meta tag, by which a later run recognizes the page as its own.
        image_size: The width and height of the images in comparison sliders.
        **values: The template's other variables.
    """
    stops = apply_error_colormap(np.linspace(0, 1, _COLORBAR_STOP_COUNT))
    colorbar_stops = [f"#{red:02x}{green:02x}{blue:02x}" for red, green, blue in stops]
    page = _TEMPLATES.get_template(template).render(
        title=title, generator=generator, image_size=image_size, colorbar_stops=colorbar_stops, **values
    )
    write_bytes(path, page.encode(errors="backslashreplace"))


def apply_error_colormap(fractions: np.ndarray) -> np.ndarray:
    """Return the uint8 RGB colour, along a new last axis, of each of `fractions` in 0..1."""
    return np.asarray(colormaps["inferno"](fractions, bytes=True))[..., :3]


def encode_data_url(pixels: np.ndarray, max_side: int = MAX_IMAGE_SIDE) -> str:
    """Return `pixels`, (H, W, 3) in 0..255, as a JPEG data URL, scaled down to fit a square of `max_side`."""
    image = Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8))
    image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
