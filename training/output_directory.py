"""Selection of the panel directory that `train`, `quantize` and `pack` write to, and its initial files."""

from collections.abc import Iterable
from pathlib import Path

from ..artifacts.model_card import read_scores, write_scores
from ..artifacts.panel import PANEL_MODEL_FILE, Panel, PanelLike, list_shipped_panels
from ..core.errors import OutputError
from ..core.files import StrPath, write_bytes
from ..core.output_lock import check_writable


def resolve_output_directory(panel_argument: PanelLike, panel: Panel, output: StrPath | None) -> Path:
    """Return the directory that receives a network's new files.

    Args:
        panel_argument: The panel as the user named it. A shipped panel's name is never written to.
        panel: That panel, opened.
        output: A new directory, or one with the same panel model. None selects the panel's own directory.

    Raises:
        OutputError: The directory is a shipped panel, holds a different panel model, or is not writable.
    """
    if output is None:
        if panel_argument in list_shipped_panels():
            raise OutputError(
                f"{panel_argument} is a shipped panel, which is read-only; "
                f"use a copy of {panel.directory}, or train or quantize into a new directory with -o"
            )
        return panel.directory
    output_directory = Path(output)
    if (output_directory / PANEL_MODEL_FILE).exists() and Panel.open(output_directory).sha256 != panel.sha256:
        raise OutputError(f"{output_directory} holds a different panel model than {panel.name}; pass a new directory")
    check_writable(output_directory)
    return output_directory


def copy_networks(panel: Panel, network_names: Iterable[str], output_panel: Panel) -> None:
    """Copy the weights, INT8 file and scores of each of `network_names` that `output_panel` lacks from `panel`."""
    for name in network_names:
        if output_panel.get_weights_path(name).exists():
            continue
        if panel.get_int8_path(name).exists():
            write_bytes(output_panel.get_int8_path(name), panel.get_int8_path(name).read_bytes())
        if scores := read_scores(panel).get(name):
            write_scores(output_panel, {**read_scores(output_panel), name: scores})
        # Last, so that an interrupted copy is repeated.
        write_bytes(output_panel.get_weights_path(name), panel.get_weights_path(name).read_bytes())
