"""Classifying the files in an input directory into those that `restore` processes and those that it skips."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..core.files import HIDDEN_PREFIX
from ..imaging.dng import is_dng_path
from ..imaging.image_io import is_image_path
from ..imaging.npy import is_npy_path
from ..imaging.video.formats import is_video_path

_SYSTEM_FILE_NAMES = ("thumbs.db", "desktop.ini")
_APPLE_DOUBLE_PREFIX = "._"


class DirectoryScan(NamedTuple):
    """The files of an input directory, each list sorted.

    Attributes:
        inputs: The images, videos and raw files to restore.
        skipped: The other files, to be reported. It omits the files that operating systems create, and hidden files
            whose suffix is not that of an input.
    """

    inputs: list[Path]
    skipped: list[Path]


def scan_directory(directory: Path, excluded_directory: Path | None) -> DirectoryScan:
    """Classify the files in `directory` and its subdirectories, except for those in `excluded_directory`."""
    if excluded_directory:
        excluded_directory = excluded_directory.resolve()
    inputs = []
    skipped = []
    for path in sorted(_iterate_entries(directory, excluded_directory)):
        is_supported = is_image_path(path) or is_dng_path(path) or is_video_path(path) or is_npy_path(path)
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if is_hidden:
            if is_supported:
                skipped.append(path)
        elif is_supported and path.is_file():
            inputs.append(path)
        elif path.name.lower() not in _SYSTEM_FILE_NAMES:
            skipped.append(path)
    # Beside images, .npy files could hold anything.
    if any(is_image_path(path) or is_dng_path(path) for path in inputs):
        skipped += [path for path in inputs if is_npy_path(path)]
        inputs = [path for path in inputs if not is_npy_path(path)]
    return DirectoryScan(inputs, sorted(skipped))


def _iterate_entries(directory: Path, excluded_directory: Path | None) -> Iterator[Path]:
    """Yield each file, and each directory that is not entered: a symbolic link, or one that cannot be read."""
    with os.scandir(directory) as iterator:
        entries = [entry for entry in iterator if not entry.name.startswith((HIDDEN_PREFIX, _APPLE_DOUBLE_PREFIX))]
    for entry in entries:
        path = Path(entry.path)
        if excluded_directory and path.resolve().is_relative_to(excluded_directory):
            continue
        if entry.is_dir(follow_symlinks=False) and os.access(path, os.R_OK | os.X_OK):
            yield from _iterate_entries(path, excluded_directory)
        else:
            yield path
