"""Suppressing what native libraries write to standard error."""

import os

from underglass.core.stderr import suppress_stderr


def test_stderr_is_restored_after_blocks_that_overlap_as_those_of_two_threads_do(capfd):
    first = suppress_stderr()
    second = suppress_stderr()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    os.write(2, b"suppressed")
    second.__exit__(None, None, None)
    os.write(2, b"visible")
    assert capfd.readouterr().err == "visible"
