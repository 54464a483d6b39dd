"""`SpilledArray` frees the memory of a large array, and returns the same array."""

import errno
import tempfile
import weakref

import numpy as np
import pytest

from underglass.core import spill
from underglass.core.spill import SpilledArray


@pytest.fixture(autouse=True)
def small_resident_limit(monkeypatch):
    monkeypatch.setattr(spill, "MAX_RESIDENT_BYTES", 100)


@pytest.fixture
def temporary_files(monkeypatch):
    """The list of the temporary files that the test has created."""
    files = []
    create_file = tempfile.TemporaryFile

    def record_file():
        files.append(create_file())
        return files[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", record_file)
    return files


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_large_array_is_freed_and_keeps_its_values_and_strides(axes):
    expected = np.random.default_rng(0).random((4, 5, 6), np.float32).transpose(axes)
    array = expected.copy("K")
    array_reference = weakref.ref(array)
    spilled = SpilledArray(array)
    del array
    assert array_reference() is None
    for actual in (spilled.load(), spilled.load()):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.strides == expected.strides


def test_small_array_needs_no_file(temporary_files):
    array = np.zeros(100, np.uint8)
    assert SpilledArray(array).load() is array
    assert temporary_files == []


def test_file_is_closed_with_its_owner(temporary_files):
    spilled = SpilledArray(np.zeros(101, np.uint8))
    (file,) = temporary_files
    assert not file.closed
    del spilled
    assert file.closed


def test_array_stays_in_memory_if_the_disk_is_full(temporary_files, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", raise_disk_full)
    array = np.ones(101, np.uint8)
    assert SpilledArray(array).load() is array
    assert [file.closed for file in temporary_files] == [True]
