"""Suppression of the logs that native libraries write directly to file descriptor 2, with no option to disable them."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STDERR_DESCRIPTOR = 2


class _Redirection:
    """Points the descriptor at the null device while any thread is inside `suppress_stderr`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._saved_descriptor = -1

    def acquire(self) -> None:
        with self._lock:
            if not self._user_count:
                sys.stderr.flush()
                with Path(os.devnull).open("wb") as null_device:
                    self._saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
                    os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
            self._user_count += 1

    def release(self) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                sys.stderr.flush()
                os.dup2(self._saved_descriptor, _STDERR_DESCRIPTOR)
                os.close(self._saved_descriptor)


_redirection = _Redirection()


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard everything that any thread writes to standard error during the block. Threads' blocks may overlap."""
    _redirection.acquire()
    try:
        yield
    finally:
        _redirection.release()
