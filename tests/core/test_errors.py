"""The helpers that build error messages."""

from pathlib import Path

import pytest

from underglass.core.errors import PanelError, check_format_version, format_exception_message


def test_exception_message_is_one_line_and_never_empty():
    assert format_exception_message(ValueError(" first\n\tsecond ")) == "first second"
    assert format_exception_message(MemoryError()) == "MemoryError"


def test_only_a_later_format_version_is_rejected():
    for version in (1, 2):
        check_format_version(Path("a.bin"), version, 2, PanelError)
    with pytest.raises(PanelError, match=r"a\.bin has format 3.* 2; upgrade"):
        check_format_version(Path("a.bin"), 3, 2, PanelError)
