"""The summary of the data and the licence terms that `calibrate`, `train` and `quantize` print."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..artifacts.lineage import Dataset


def print_terms(panel_directory: Path, datasets: Sequence["Dataset"], licences: Sequence[str]) -> None:
    """Print what a new file was made from, and the terms that bind it.

    Args:
        panel_directory: The panel directory that holds the file.
        datasets: The data of the calibration or the run.
        licences: The file's effective terms. If they override the user's stated licence, a line explains its scope.
    """
    from ..artifacts.licences import describe_stated_scope, format_licences
    from ..artifacts.lineage import describe_datasets
    from ..artifacts.panel import Panel

    panel_header = Panel.open(panel_directory).model_header
    stated_licences = panel_header.get_calibration_record().licences
    print(f"Data: {describe_datasets(datasets)}.")
    print(f"Licence: {format_licences(licences)}")
    if scope := describe_stated_scope(stated_licences, panel_header.licences, licences):
        print(scope)
