"""Panel directories."""

from underglass import Panel
from underglass.artifacts.migrations import SUPERSEDED_PANEL_MODELS


def test_only_the_successor_accepts_files_of_a_superseded_panel_model():
    ((former_sha256, successor),) = SUPERSEDED_PANEL_MODELS.items()
    assert Panel.open(successor).accepts_files_of(former_sha256)
    assert not Panel.open("toled").accepts_files_of(former_sha256)
    assert not Panel.open(successor).accepts_files_of(Panel.open("toled").sha256)
