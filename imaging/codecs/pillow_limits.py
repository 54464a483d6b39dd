"""Applying Underglass's size limits to Pillow for the duration of a read.

By default Pillow warns above 89 megapixels, rejects an image above 179 megapixels, and rejects a PNG whose ICC profile
or XMP exceeds 1 MB. These limits are module globals, with no per-call option. They belong to the application that
imports Underglass, so they are overridden only while a read is in progress.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, PngImagePlugin

from ...core.geometry import MAX_FRAME_PIXELS


class _HardPixelLimit(int):
    """A value for `Image.MAX_IMAGE_PIXELS` above which Pillow raises, and below which it does not warn.

    Pillow warns above the limit and raises above `2 * limit`. Here that product is the limit itself. The alternative,
    `warnings.catch_warnings`, is not thread-safe, and images are read in background threads.
    """

    def __rmul__(self, factor: int) -> int:
        return int(self)


class _LimitOverride:
    """Counts the active reads of all threads. The first overrides the limits, and the last restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._saved_max_pixels: int | None = None
        self._saved_max_text_size = 0

    def acquire_limits(self) -> None:
        with self._lock:
            if self._reader_count == 0:
                self._saved_max_pixels = Image.MAX_IMAGE_PIXELS
                self._saved_max_text_size = PngImagePlugin.MAX_TEXT_CHUNK
                Image.MAX_IMAGE_PIXELS = _HardPixelLimit(MAX_FRAME_PIXELS)
                PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
            self._reader_count += 1

    def release_limits(self) -> None:
        with self._lock:
            self._reader_count -= 1
            if self._reader_count == 0:
                Image.MAX_IMAGE_PIXELS = self._saved_max_pixels
                PngImagePlugin.MAX_TEXT_CHUNK = self._saved_max_text_size


_OVERRIDE = _LimitOverride()


@contextmanager
def override_pillow_limits() -> Iterator[None]:
    """Make Pillow accept up to `MAX_FRAME_PIXELS` without a warning, and PNG metadata up to 64 MB, inside the block.

    Blocks may be nested and may overlap between threads. While one is active, the limits apply to all threads.
    """
    _OVERRIDE.acquire_limits()
    try:
        yield
    finally:
        _OVERRIDE.release_limits()
