"""Pillow's global limits: Underglass's apply during its reads, and the application's at all other times."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from underglass.core.errors import ImageError
from underglass.imaging.codecs.pillow_limits import override_pillow_limits
from underglass.imaging.image_io import read_image
from underglass.tests.imaging.image_files import CAPTURE, SUFFIXES, create_png_chunk, write_test_image

APPLICATION_LIMITS = (100, 10)

IMPORT_SCRIPT = """
import warnings
import numpy
from PIL import Image, PngImagePlugin

def get_settings():
    return Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, list(warnings.filters)

expected = get_settings()
import underglass.imaging.image_io
assert get_settings() == expected
"""


def get_limits():
    return Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK


@pytest.fixture
def application_limits(monkeypatch):
    max_pixels, max_text_size = APPLICATION_LIMITS
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", max_pixels)
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", max_text_size)


@pytest.mark.slow
def test_import_changes_no_limit_or_warning_filter():
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], check=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_ignores_and_restores_the_limits_of_the_application(application_limits, suffix):
    write_test_image(f"a{suffix}", CAPTURE)
    assert read_image(Path(f"a{suffix}")).pixels.shape == CAPTURE.shape
    assert get_limits() == APPLICATION_LIMITS


def test_failed_read_restores_the_limits(application_limits):
    Path("a.png").touch()
    with pytest.raises(ImageError):
        read_image(Path("a.png"))
    assert get_limits() == APPLICATION_LIMITS


def test_overlapping_reads_restore_the_limits_when_the_last_one_ends(application_limits):
    first_read = override_pillow_limits()
    first_read.__enter__()
    with override_pillow_limits():
        first_read.__exit__(None, None, None)
        assert Image.MAX_IMAGE_PIXELS == 250_000_000
    assert get_limits() == APPLICATION_LIMITS


@pytest.mark.filterwarnings("error")
def test_250_megapixels_opens_without_a_warning():
    write_test_image("a.png", np.zeros((1, 1), np.uint8))
    content = bytearray(Path("a.png").read_bytes())
    content[8:33] = create_png_chunk(b"IHDR", (25_000).to_bytes(4) + (10_000).to_bytes(4) + content[24:29])
    with override_pillow_limits():
        assert Image.open(io.BytesIO(content)).size == (25_000, 10_000)
