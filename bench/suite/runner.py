"""Time benchmark cases in small groups, each interleaved with the unit: the model whose run time normalizes all others.

Every case of a group keeps its worker process alive, so a group ends once their memory reaches a limit.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from ...core.geometry import Size
from ..latency.timer import LimitError, ResourceLimits, Task, TaskError, Timer, run_interleaved
from .results import BenchmarkResult, Latency, round_significant

_UNIT_WARMUP_RUN_COUNT = 2
_MAX_WARMUP_SECONDS = 3.0
"""After a longer first run, the effect of warming up is negligible."""
_GROUP_MEMORY_MB = 2000
_CASE_MEMORY_GB = 7
_RUN_TIMEOUT_SECONDS = 90
_JOB_TIMEOUT_SECONDS = 600
_MAX_ERROR_LENGTH = 300
_DIRECTORY_PATTERN = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^/\\\s]+)+[/\\]")


@dataclass(frozen=True)
class BenchmarkCase:
    """One thing to time.

    Attributes:
        result: Its description, to which the runner adds the measurements.
        task: How to run it. None if `result` is already skipped or failed.
        is_long_job: Whether it runs only once, with a longer timeout.
    """

    result: BenchmarkResult
    task: Task | None = None
    is_long_job: bool = False

    @classmethod
    def from_skip_reason(cls, result: BenchmarkResult, reason: str) -> "BenchmarkCase":
        """Return a case that is not timed, and whose `result` is marked as skipped for `reason`."""
        return cls(replace(result, skipped=reason))


class BenchmarkRunner:
    """Times cases against the unit."""

    def __init__(
        self, unit_timer: Timer, threads: int, max_runs: int, max_seconds: float, on_start: Callable[[str], None]
    ) -> None:
        """Warm up the unit.

        Args:
            unit_timer: The unit's worker.
            threads: The number of cores for each case.
            max_runs: The number of timed runs of each case.
            max_seconds: A slow case gets only as many runs as fit in this time, and at least one.
            on_start: Called with a status line before each case.
        """
        self._unit_timer = unit_timer
        self._threads = threads
        self._max_runs = max_runs
        self._max_seconds = max_seconds
        self._on_start = on_start
        self._unit_seconds: list[float] = []
        run_interleaved({unit_timer: _UNIT_WARMUP_RUN_COUNT})

    def time_cases(self, cases: Iterable[BenchmarkCase], run_multiplier: int = 1) -> list[BenchmarkResult]:
        """Return the result of each of `cases`, in order. `run_multiplier` scales `max_runs` and `max_seconds`."""
        results: list[BenchmarkResult] = []
        remaining_cases = iter(cases)
        while group_results := self._time_group(remaining_cases, run_multiplier):
            results += group_results
        return results

    def run_conversion(self, result: BenchmarkResult, task: Task) -> BenchmarkResult:
        """Run a `task` that only writes model files. Return `result`, marked as skipped or failed if the task was."""
        self._on_start(f"converting {result.name}")
        try:
            with self._start_timer(BenchmarkCase(result, task, is_long_job=True)) as timer:
                timer.time_run()
        except TaskError as error:
            return _record_error(result, error)
        return result

    def compute_unit_latency(self) -> Latency | None:
        """Return the unit's latency over all groups so far, or None if none was timed."""
        if not self._unit_seconds:
            return None
        return _compute_latency(self._unit_seconds, self._unit_seconds, self._unit_timer)

    def _time_group(self, cases: Iterator[BenchmarkCase], run_multiplier: int) -> list[BenchmarkResult]:
        """Take from `cases` until their workers reach the group's memory limit, and time those."""
        max_runs = run_multiplier * self._max_runs
        max_seconds = run_multiplier * self._max_seconds
        results: list[BenchmarkResult] = []
        result_indices: dict[Timer, int] = {}
        run_counts = {self._unit_timer: max_runs}
        seconds: dict[Timer, list[float]] = {}
        with ExitStack() as stack:
            for index, case in enumerate(cases):
                results.append(case.result)
                if case.task is None:
                    continue
                self._on_start(f"{case.result.label} {case.result.size or ''}")
                timer = stack.enter_context(self._start_timer(case))
                try:
                    trial_seconds = _time_trial_run(timer, case)
                except TaskError as error:
                    results[index] = _record_error(case.result, error)
                    continue
                result_indices[timer] = index
                run_count = min(max_runs, int(max_seconds / trial_seconds))
                if run_count > 1 and not case.is_long_job:
                    run_counts[timer] = run_count
                else:
                    seconds[timer] = [trial_seconds]
                    timer.close()
                if sum(open_timer.peak_mb for open_timer in run_counts) > _GROUP_MEMORY_MB:
                    break
            if result_indices:
                seconds |= run_interleaved(run_counts)
                self._unit_seconds += seconds[self._unit_timer]
        for timer, index in result_indices.items():
            latency = _compute_latency(seconds[timer], seconds[self._unit_timer], timer)
            results[index] = _record_latency(results[index], latency, timer)
        return results

    def _start_timer(self, case: BenchmarkCase) -> Timer:
        assert case.task
        timeout_seconds = _JOB_TIMEOUT_SECONDS if case.is_long_job else _RUN_TIMEOUT_SECONDS
        return Timer(case.result.label, case.task, ResourceLimits(self._threads, timeout_seconds, _CASE_MEMORY_GB))


def _time_trial_run(timer: Timer, case: BenchmarkCase) -> float:
    """Return the duration of one run, after a warm-up run where that makes a difference."""
    first_seconds = timer.time_run()
    if case.is_long_job or case.result.interface == "command" or first_seconds > _MAX_WARMUP_SECONDS:
        return first_seconds
    return timer.time_run()


def _compute_latency(seconds: list[float], unit_seconds: list[float], timer: Timer) -> Latency:
    return Latency(
        median_ms=round_significant(1000 * median(seconds)),
        runs=len(seconds),
        units=round_significant(median(seconds) / median(unit_seconds)),
        peak_mb=round(timer.peak_mb),
    )


def _record_latency(result: BenchmarkResult, latency: Latency, timer: Timer) -> BenchmarkResult:
    metadata = dict(timer.metadata)
    input_size = metadata.pop("size", None)
    if result.size is None and input_size:
        result = replace(result, size=Size(*input_size))
    return replace(result, time=latency, facts=metadata)


def _record_error(result: BenchmarkResult, error: TaskError) -> BenchmarkResult:
    # Results get published, so remove the local directories that a runtime's message names.
    message = _DIRECTORY_PATTERN.sub("", error.cause)[:_MAX_ERROR_LENGTH]
    if isinstance(error, LimitError):
        return replace(result, skipped=message)
    return replace(result, fault=message)
