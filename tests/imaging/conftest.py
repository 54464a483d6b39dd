"""Fixtures for the tests of `imaging`."""

import pytest

import underglass
from underglass.tests.imaging.image_files import RESTORE_OPTIONS


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Runs each test in its own empty directory, so that it can use relative paths."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def restorer():
    return underglass.Restorer(**RESTORE_OPTIONS)
