"""Locks on files, output directories and their entries."""

import threading

import pytest

from underglass.core.errors import OutputError
from underglass.core.file_lock import LockTimeoutError, hold_lock
from underglass.core.output_lock import lock_directory, lock_entry


def test_held_lock_times_out_and_stays_held(tmp_path):
    lock_file = tmp_path / "lock"
    with hold_lock(lock_file):
        for timeout_seconds in (0, 0.1):
            with pytest.raises(LockTimeoutError), hold_lock(lock_file, timeout_seconds):
                pass
    assert not lock_file.exists()


def test_lock_that_is_released_before_the_timeout_is_acquired(tmp_path):
    lock_file = tmp_path / "lock"
    is_held = threading.Event()

    def hold_briefly():
        with hold_lock(lock_file):
            is_held.set()
            threading.Event().wait(0.1)

    thread = threading.Thread(target=hold_briefly)
    thread.start()
    is_held.wait()
    with hold_lock(lock_file, timeout_seconds=20):
        thread.join()
        assert lock_file.exists()


def test_entry_lock_excludes_the_same_entry_and_the_directory_only(tmp_path):
    with lock_entry(tmp_path, "photo"), lock_entry(tmp_path, "preview"):
        for conflicting_lock in (lock_entry(tmp_path, "photo"), lock_directory(tmp_path)):
            with pytest.raises(OutputError, match="in use"), conflicting_lock:
                pass
    assert list(tmp_path.iterdir()) == []


def test_directory_lock_excludes_entries_and_removes_the_directories_that_it_created(tmp_path):
    directory = tmp_path / "new" / "panel"
    with lock_directory(directory), pytest.raises(OutputError, match="in use"), lock_entry(directory, "photo"):
        pass
    assert list(tmp_path.iterdir()) == []
