"""The supported video containers and their file name suffixes. Importing this module does not load PyAV."""

from pathlib import Path

VIDEO_FORMATS = {
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".mov": "mov",
    ".3gp": "3gp",
    ".3g2": "3g2",
    ".mkv": "matroska",
    ".webm": "webm",
}
"""The name of FFmpeg's muxer for each suffix."""

ISO_FORMATS = frozenset({"mp4", "mov", "3gp", "3g2"})
"""The muxers that write the ISO base media file format."""


def is_video_path(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported video container, in any letter case."""
    return path.suffix.lower() in VIDEO_FORMATS
