"""Atomic file writes."""

import stat
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from underglass.core.errors import OutputError
from underglass.core.files import remove_stale_files, write_atomically, write_bytes


def test_interrupted_write_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "output"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("output", "old")]


def test_exactly_one_concurrent_writer_succeeds(tmp_path):
    path = tmp_path / "out" / "file"
    writer_count = 8
    barrier = Barrier(writer_count)

    def try_write(index):
        barrier.wait()
        try:
            write_bytes(path, bytes([index]), overwrite=False)
        except OutputError:
            return None
        return bytes([index])

    with ThreadPoolExecutor(writer_count) as executor:
        written = list(filter(None, executor.map(try_write, range(writer_count))))
    assert written == [path.read_bytes()]
    assert list(path.parent.iterdir()) == [path]


def test_cleanup_keeps_the_temporary_file_of_a_running_writer(tmp_path):
    with write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("new")
        remove_stale_files(tmp_path)
    assert (tmp_path / "file").read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "file"
    path.touch()
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.stat().st_mode & 0o077 & ~mode == 0
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text()) == (mode, "new")
