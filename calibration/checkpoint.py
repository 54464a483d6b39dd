"""Checkpoints of the panel model's fit, which has several consecutive phases of gradient descent."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..artifacts import safetensors_io
from ..core.budget import Budget, BudgetClock
from ..model.checkpoint import Checkpoint, find_changed_keys

SAVE_INTERVAL_SECONDS = 10.0


class FitCheckpoint:
    """One checkpoint file per phase. Finished phases keep theirs, since a phase's loss depends on its initial state.

    Args:
        directory: The directory of the files.
        identity: The JSON values that a resumed run must share with the interrupted one.
    """

    def __init__(self, directory: Path, identity: dict[str, Any]) -> None:
        self._directory = directory
        self._identity = identity
        self._phase_count = 0

    def find_changed_keys(self) -> list[str]:
        """Return the keys of the identity in which the saved run differs. The list is empty if no run is saved."""
        path = next(self._directory.glob("phase-*.safetensors"), None)
        if path is None:
            return []
        return find_changed_keys(safetensors_io.read_header(path, "checkpoint")["identity"], self._identity)

    def start_phase(self, modules: nn.Module, optimizer: torch.optim.Optimizer, budget: Budget) -> BudgetClock:
        """Load the next phase's saved state, if any, into `modules` and `optimizer`. Return its clock for `budget`."""
        self._phase_count += 1
        path = self._directory / f"phase-{self._phase_count}.safetensors"
        self._checkpoint = Checkpoint(path, self._identity, modules, optimizer, scaler=None)
        step, self._saved_seconds = self._checkpoint.restore_state()
        return BudgetClock(budget, step, self._saved_seconds)

    def save_if_due(self, clock: BudgetClock) -> None:
        """Save the current phase if its `clock` has expired, or `SAVE_INTERVAL_SECONDS` after the last save."""
        if clock.progress >= 1 or clock.elapsed_seconds - self._saved_seconds >= SAVE_INTERVAL_SECONDS:
            self._saved_seconds = clock.elapsed_seconds
            self._checkpoint.save_state(clock.step, self._saved_seconds)
