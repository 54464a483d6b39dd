"""An exclusive lock between threads and processes, based on `flock` on a lock file.

`flock` needs no hard links, and the kernel releases it when its process ends, also after SIGKILL. The `filelock`
package is not used, since importing it would add 75 ms to each command's start-up.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_POLL_INTERVAL_SECONDS = 0.05


class LockTimeoutError(Exception):
    """Another thread or process holds the lock."""


@contextmanager
def hold_lock(lock_file: Path, timeout_seconds: float | None = None) -> Iterator[None]:
    """Hold a lock during the block. It is not reentrant.

    Args:
        lock_file: The file that identifies the lock. It is created, and deleted afterwards. Its directory must exist.
        timeout_seconds: How long to wait for the current holder. None waits indefinitely.

    Raises:
        LockTimeoutError: The lock is still held after `timeout_seconds`.
    """
    deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
    while True:
        with lock_file.open("ab") as file:
            if not _try_lock(file.fileno(), deadline):
                raise LockTimeoutError(f"{lock_file} is still locked after {timeout_seconds} s")
            # The previous holder has deleted the file that this call waited for.
            if not _is_same_file(lock_file, file.fileno()):
                continue
            try:
                yield
            finally:
                lock_file.unlink(missing_ok=True)
            return


def _try_lock(descriptor: int, deadline: float | None) -> bool:
    """Return whether the lock was acquired before `deadline`, a value of `time.monotonic`."""
    if deadline is None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return True
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_INTERVAL_SECONDS)
        else:
            return True


def _is_same_file(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
