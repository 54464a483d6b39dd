"""Atomic file writes, and helpers for paths and file names.

An output is written in a hidden staging directory beside it and then renamed, under a lock for its path. So a reader
never sees a partial file, and a failed or killed writer leaves the previous file intact.
"""

import glob
import hashlib
import os
import shutil
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import OutputError
from .file_lock import LockTimeoutError, hold_lock

StrPath = str | os.PathLike[str]

HIDDEN_PREFIX = ".underglass-"
"""Starts the name of each lock file, staging directory and journal."""
_LOCK_SUFFIX = ".lock"
_STAGING_SUFFIX = ".tmp"
_NAME_HASH_LENGTH = 16


def ensure_list(value: object) -> list[Any]:
    """Return the items of the iterable `value`, or `[value]` if it is a string, a path or another scalar."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raise `OutputError` if `path` exists, even as a broken symbolic link, and `overwrite` is false."""
    if os.path.lexists(path) and not overwrite:
        raise OutputError(f"{path} exists; name another output or pass --overwrite")


def normalize_name(name: str) -> str:
    """Return `name` in a form that ignores case and Unicode composition, as many filesystems do."""
    return unicodedata.normalize("NFC", name).casefold()


def hash_name(name: str) -> str:
    """Return 16 hexadecimal digits that identify the file name `name`, which need not be UTF-8."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:_NAME_HASH_LENGTH]


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Wait until no other thread or process holds the lock for `path`, and hold it. Its directory must exist."""
    with hold_lock(_get_lock_path(path)):
        yield


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path with the same base name as `path`, and rename it to `path` if the block succeeds.

    The block may create a file or a directory there, and scratch files beside it. A file that replaces another gets
    that file's mode. Writers of the same `path` are serialized, so the block must not write `path` atomically again.

    Args:
        path: The output path. Missing parent directories are created.
        overwrite: Whether an existing `path` may be replaced.

    Raises:
        OutputError: `overwrite` is false, and `path` exists before or after the block.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = _get_staging_directory(_get_lock_path(path))
    temporary_path = staging_directory / path.name
    with lock_path(path):
        check_output_path(path, overwrite)
        # If it exists, its owner was killed, or it would still hold the lock.
        _remove_path(staging_directory)
        try:
            staging_directory.mkdir(mode=stat.S_IRWXU)
            if path.is_file():
                temporary_path.touch(stat.S_IMODE(path.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
            yield temporary_path
            # Other programs do not take the lock.
            check_output_path(path, overwrite)
            _replace_path(temporary_path, path)
        finally:
            _remove_path(staging_directory)


def write_bytes(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write `content` to `path` atomically. Raises `OutputError` if `path` exists and `overwrite` is false."""
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(content)


def remove_stale_files(directory: Path) -> None:
    """Remove the lock files and staging directories that killed processes left in `directory`."""
    for lock_file in directory.glob(f"{HIDDEN_PREFIX}*{_LOCK_SUFFIX}"):
        # A lock that is held, or that belongs to another user, is skipped.
        with suppress(LockTimeoutError, PermissionError), hold_lock(lock_file, timeout_seconds=0):
            _remove_path(_get_staging_directory(lock_file))


def remove_temporary_files(path: Path) -> None:
    """Remove what killed writers of `path` left, also under the names `.PID-NAME` that earlier releases used."""
    remove_stale_files(path.parent)
    for temporary_path in path.parent.glob(f".[0-9]*-{glob.escape(path.name)}"):
        _remove_path(temporary_path)


def _get_lock_path(path: Path) -> Path:
    # A hash, since the name itself may have the maximum length.
    return path.with_name(f"{HIDDEN_PREFIX}{hash_name(normalize_name(path.name))}{_LOCK_SUFFIX}")


def _get_staging_directory(lock_file: Path) -> Path:
    return lock_file.with_suffix(_STAGING_SUFFIX)


def _replace_path(temporary_path: Path, path: Path) -> None:
    if path.exists() and path.is_dir() == temporary_path.is_dir():
        shutil.copymode(path, temporary_path)
    if temporary_path.is_dir() and path.exists():
        # A rename cannot replace a non-empty directory, so that is first moved into the staging directory.
        path.rename(temporary_path.with_name(hash_name(path.name)))
    temporary_path.replace(path)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
