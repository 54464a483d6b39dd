"""Running the stages of a job under one time budget, so that a killed job resumes without repeating a stage.

The log is a JSON file. It holds the job's `identity` (its arguments and digests of its data) and, for each stage that
has started, its allotted `minutes` and, once it has finished, its `result` and its duration in `seconds`.
"""

import gc
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...core.files import write_bytes
from ...core.heap import trim_heap
from ...core.progress import ProgressCallback
from .schedule import StageBudget, allocate_minutes

_MAX_REPORTED_PROGRESS = 0.99


class StageLog:
    """Runs stages and records their results.

    Args:
        path: The log file. If it exists, the job that wrote it is continued.
        identity: The job's identity, which is stored if the log is new.
        minutes: The time budget for all stages.
        on_progress: Called with the fraction of the budget that is spent, and a status line.

    Attributes:
        budgets: The budgets of the planned stages, by name. Any other stage gets 0 minutes.
    """

    def __init__(
        self, path: Path, identity: Mapping[str, Any], minutes: float, on_progress: ProgressCallback | None
    ) -> None:
        self._path = path
        self._total_seconds = 60 * minutes
        self._on_progress = on_progress
        stored: dict[str, Any] = {"identity": identity, "stages": {}}
        if path.exists():
            stored = json.loads(path.read_bytes())
        self._identity: Mapping[str, Any] = stored["identity"]
        self._stages: dict[str, dict[str, Any]] = stored["stages"]
        self._start_time = time.monotonic() - sum(self.stage_seconds.values())
        self.budgets: dict[str, StageBudget] = {}

    @property
    def identity(self) -> dict[str, Any]:
        """The identity of the job that created the log."""
        return dict(self._identity)

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The duration of each finished stage, by name."""
        return {name: stage["seconds"] for name, stage in self._stages.items() if "seconds" in stage}

    @property
    def elapsed_seconds(self) -> float:
        """The time that is spent, including the stages that earlier processes finished."""
        return time.monotonic() - self._start_time

    def add_elapsed_seconds(self, seconds: float) -> None:
        """Count `seconds` that were spent outside of this log against the budget."""
        self._start_time -= seconds

    def allocate_minutes(self, name: str) -> float:
        """Return the minutes that stage `name` would get if it started now."""
        return allocate_minutes(name, self.budgets, self.stage_seconds, self._total_seconds, self.elapsed_seconds)

    def run_stage(self, name: str, function: Callable[[float, ProgressCallback], Any]) -> Any:
        """Run a stage unless it has finished already, and return its result.

        Args:
            name: The stage's name.
            function: Called with the stage's minutes, which are the same when it resumes, and a progress callback.
                It must return a JSON value.
        """
        if name in self.stage_seconds:
            return self._stages[name]["result"]
        start_time = time.monotonic()
        is_resumed = name in self._stages
        stage = self._stages.setdefault(name, {"minutes": self.allocate_minutes(name)})
        self._write_log()
        self._report_progress(name)
        result = function(stage["minutes"], lambda _, status: self._report_progress(f"{name}, {status}"))
        # A sampler's caches are in reference cycles. At 12 megapixels they hold gigabytes, which the next stage needs.
        gc.collect()
        trim_heap()
        seconds = time.monotonic() - start_time
        if is_resumed:
            # The part of its minutes that it did not use now was used before the kill.
            earlier_seconds = max(0, 60 * stage["minutes"] - seconds)
            self.add_elapsed_seconds(earlier_seconds)
            seconds += earlier_seconds
        stage |= {"result": result, "seconds": round(seconds, 1)}
        self._write_log()
        return result

    def _report_progress(self, status: str) -> None:
        if self._on_progress:
            self._on_progress(min(_MAX_REPORTED_PROGRESS, self.elapsed_seconds / self._total_seconds), status)

    def _write_log(self) -> None:
        write_bytes(self._path, json.dumps({"identity": self._identity, "stages": self._stages}).encode())
