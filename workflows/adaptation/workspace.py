"""The working directory of an adaptation, and installing its result.

All work happens in `OUTPUT/.adapt`. The files of `OUTPUT` itself, which may hold an earlier panel, change only at the
end. A run that is killed at any point, also while it installs, can be resumed.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ...artifacts.model_card import MODEL_CARD_FILE, SCORES_FILE, read_scores, write_model_card, write_scores
from ...artifacts.panel import (
    PANEL_MODEL_FILE,
    SHIPPED_PANELS_DIRECTORY,
    Panel,
    get_int8_file_name,
    get_weights_file_name,
)
from ...artifacts.roles import DEGRADATION_NETWORK
from ...calibration.calibrate import FIGURE_FILE, check_unfinished_run
from ...core.errors import OutputError
from ...core.files import check_output_path, remove_temporary_files, write_atomically, write_bytes
from ...core.output_lock import check_writable, lock_directory
from ...core.progress import ProgressCallback
from ...model.checkpoint import find_changed_keys
from .report import is_failure_report
from .result import FAILURE_REPORT_FILE, REPORT_FILE, AdaptedModel
from .stage_log import StageLog


@contextmanager
def open_workspace(output_directory: Path, networks: Sequence[str], overwrite: bool) -> Iterator["Workspace"]:
    """Lock `output_directory`, and yield its workspace for making `networks`.

    Raises:
        OutputError: The directory is in use, unwritable or among the shipped panels, or it holds the weights of
            other networks. Without `overwrite`, also if it holds a file that the run would replace.
    """
    if output_directory.is_file():
        raise OutputError(f"{output_directory} is a file; expected a directory for the panel")
    if output_directory.resolve().is_relative_to(SHIPPED_PANELS_DIRECTORY.resolve()):
        raise OutputError(f"{output_directory} is among the shipped panels; choose another output directory")
    with lock_directory(output_directory):
        yield Workspace(output_directory, networks, overwrite)


class Workspace:
    """The working directory of one run. Create it with `open_workspace`.

    Attributes:
        networks: The restoration networks that the run makes.
        panel_directory: The panel while it is being made. It has the output's base name, which its files record.
    """

    def __init__(self, output_directory: Path, networks: Sequence[str], overwrite: bool) -> None:
        self.networks = networks
        self._output_directory = output_directory
        self._overwrite = overwrite
        self._root = output_directory / ".adapt"
        self._log_path = self._root / "journal.json"
        self._installation_marker = self._root / "delivering"
        self.panel_directory = self._root / "panel" / output_directory.resolve().name
        self._output_names = [PANEL_MODEL_FILE, MODEL_CARD_FILE, SCORES_FILE, FIGURE_FILE, REPORT_FILE]
        self._output_names += map(get_weights_file_name, [*networks, DEGRADATION_NETWORK])
        self._output_names += map(get_int8_file_name, networks)
        self._check_output_directory()

    @property
    def has_earlier_panel(self) -> bool:
        """Whether the output directory holds a panel from another run."""
        return (self._output_directory / PANEL_MODEL_FILE).exists() and not self._installation_marker.exists()

    def get_subdirectory(self, name: str) -> Path:
        """Return the path of the subdirectory `name`, for intermediate files."""
        return self._root / name

    def open_stage_log(
        self, identity: Mapping[str, Any], minutes: float, on_progress: ProgressCallback | None
    ) -> StageLog:
        """Return the log of the unfinished run if it has the same identity, or else a new one.

        The arguments are those of `StageLog`.

        Raises:
            OutputError: An unfinished run has another identity, and `overwrite` is not set.
        """
        stored_identity = StageLog(self._log_path, identity, minutes, None).identity
        if changed_keys := find_changed_keys(stored_identity, identity):
            check_unfinished_run(self._output_directory, changed_keys, self._overwrite)
            self._log_path.unlink()
        # Without a log, the working directory is the remainder of a run that has ended.
        if self._root.exists() and not self._log_path.exists():
            shutil.rmtree(self._root)
        return StageLog(self._log_path, identity, minutes, on_progress)

    def select_networks_to_install(self, models: Sequence[AdaptedModel]) -> list[str]:
        """Return the networks of `models` that improve the pairs. With an earlier panel, none unless all succeeded."""
        if self.has_earlier_panel and any(model.faults for model in models):
            return []
        return [model.network for model in models if not model.is_harmful]

    def install_panel(self, networks: Sequence[str]) -> None:
        """Replace the output's files by the new panel with only `networks`, and remove the working directory."""
        staging_directory = self._create_staging_copy(networks)
        staged_names = [name for name in self._output_names if (staging_directory / name).exists()]
        # All files are copied before the first is renamed, so that a full disk leaves an earlier panel intact.
        with ExitStack() as stack:
            for name in self._output_names:
                remove_temporary_files(self._output_directory / name)
            for name in staged_names:
                temporary_path = stack.enter_context(write_atomically(self._output_directory / name))
                shutil.copyfile(staging_directory / name, temporary_path)
            self._installation_marker.touch()
        for name in {*self._output_names, FAILURE_REPORT_FILE}.difference(staged_names):
            (self._output_directory / name).unlink(missing_ok=True)
        self._remove_root()

    def install_report(self, file_name: str) -> None:
        """Copy only the report into the output, as `file_name`, and remove the working directory."""
        write_bytes(self._output_directory / file_name, (self.panel_directory / REPORT_FILE).read_bytes())
        self._remove_root()

    def _check_output_directory(self) -> None:
        for path in self._output_directory.glob("[!.]*.safetensors"):
            if path.name not in self._output_names:
                raise OutputError(
                    f"{self._output_directory} holds {path.name}, which would not fit a new panel model; "
                    "choose a new directory"
                )
        names = [*self._output_names, FAILURE_REPORT_FILE]
        check_writable(self._output_directory, names)
        # A run that was killed while it installed its files has left some of them.
        if self._installation_marker.exists() and self._log_path.exists():
            return
        for name in names:
            path = self._output_directory / name
            check_output_path(path, self._overwrite or is_failure_report(path))

    def _create_staging_copy(self, networks: Sequence[str]) -> Path:
        """Return a copy of the new panel with only `networks`. The original stays complete, for a run that resumes."""
        staging_directory = self._root / "staging" / self.panel_directory.name
        excluded_names = [SCORES_FILE]
        for network in set(self.networks) - set(networks):
            excluded_names += [get_weights_file_name(network), get_int8_file_name(network)]
        shutil.rmtree(staging_directory, ignore_errors=True)
        shutil.copytree(self.panel_directory, staging_directory, ignore=shutil.ignore_patterns(*excluded_names))
        staged_panel = Panel.open(staging_directory)
        all_scores = read_scores(Panel.open(self.panel_directory))
        if scores := {network: record for network, record in all_scores.items() if network in networks}:
            write_scores(staged_panel, scores)
        write_model_card(staged_panel)
        return staging_directory

    def _remove_root(self) -> None:
        self._log_path.unlink()
        shutil.rmtree(self._root)
