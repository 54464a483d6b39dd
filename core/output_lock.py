"""Exclusive use of a long job's output directory.

A job locks either the entire directory, or one named entry of it, such as one network of a panel. Jobs that lock
different entries can run at the same time. A lock ends with its process, also after SIGKILL.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import OutputError
from .file_lock import LockTimeoutError, hold_lock

_DIRECTORY_LOCK_NAME = ".job.lock"
_ENTRY_LOCK_TEMPLATE = ".job-{}.lock"
_DIRECTORY_LOCK_TIMEOUT_SECONDS = 0.5
"""`lock_entry` holds the directory's lock briefly, which must not make another job fail."""


def check_writable(directory: Path, file_names: Iterable[str] = ()) -> None:
    """Create `directory`, and raise `OutputError` unless files with `file_names` can be written there."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # Mode bits do not show a read-only mount, and do not apply to root.
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OutputError(f"{directory} is not a writable directory ({error.strerror}); name another") from error
    for name in file_names:
        if (directory / name).is_dir():
            raise OutputError(f"{directory / name} is a directory, expected a file; name another output")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude every other job from `directory`. If this call creates it and it stays empty, it is removed again.

    Raises:
        OutputError: `directory` is in use or not writable.
    """
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    try:
        check_writable(directory)
        with _hold_job_lock(directory / _DIRECTORY_LOCK_NAME, _DIRECTORY_LOCK_TIMEOUT_SECONDS):
            for entry_lock_file in directory.glob(_ENTRY_LOCK_TEMPLATE.format("*")):
                # This fails for a running job's entry lock, and removes a killed job's.
                with _hold_job_lock(entry_lock_file):
                    pass
            yield
    finally:
        for path in missing_directories:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def lock_entry(directory: Path, name: str) -> Iterator[None]:
    """Exclude from `directory` the jobs that lock the same `name` or the entire directory.

    Raises:
        OutputError: The entry or `directory` is in use, or `directory` is not writable.
    """
    check_writable(directory)
    with ExitStack() as stack:
        with _hold_job_lock(directory / _DIRECTORY_LOCK_NAME, _DIRECTORY_LOCK_TIMEOUT_SECONDS):
            stack.enter_context(_hold_job_lock(directory / _ENTRY_LOCK_TEMPLATE.format(name)))
        yield


@contextmanager
def _hold_job_lock(lock_file: Path, timeout_seconds: float = 0) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(lock_file, timeout_seconds))
        except LockTimeoutError:
            raise OutputError(
                f"{lock_file.parent} is in use by another run; wait for it or name another directory"
            ) from None
        yield
