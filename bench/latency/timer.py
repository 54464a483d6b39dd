"""Time tasks, each in its own worker process, with the runs of several tasks interleaved.

A separate process isolates the task's memory, and turns a crash of its runtime into an exception.
`worker.py` is the other end, and describes the protocol.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ...core.errors import ModelError
from ...core.geometry import Size
from .workloads import Workload, load_onnx, load_tflite


@dataclass(frozen=True)
class Task:
    """How a worker process creates the workload that it times.

    Attributes:
        loader: A module-level function that returns the workload.
        arguments: The arguments of `loader`. They are sent as JSON, so paths arrive as strings.
        preloaded_module: A module that the worker imports first, so that its memory is not attributed to the task.
            A relative name is resolved from this package.
    """

    loader: Callable[..., Workload]
    arguments: Sequence[object]
    preloaded_module: str | None = None

    @classmethod
    def from_file(cls, path: Path, threads: int, size: Size | None = None) -> "Task":
        """Return the task of running the model at `path` on `threads` threads. `size` fixes a dynamic ONNX input."""
        if path.suffix.lower() == ".onnx":
            return cls(load_onnx, (path, threads, size), "onnxruntime")
        return cls(load_tflite, (path, threads), "...runtime.tflite.interpreter")


@dataclass(frozen=True)
class ResourceLimits:
    """Limits on a worker process. None means no limit.

    Attributes:
        core_count: The number of CPU cores that it may use, where the system supports CPU affinity.
        timeout_seconds: The time allowed for loading plus the first run, and again for the second run.
        memory_gb: The resident memory allowed during those two runs.
    """

    core_count: int | None = None
    timeout_seconds: float | None = None
    memory_gb: float | None = None


class TaskError(ModelError):
    """A task failed to load or run.

    Attributes:
        cause: The reason, without the task's name.
    """

    def __init__(self, task_name: object, cause: str) -> None:
        super().__init__(f"{task_name} does not run: {cause}")
        self.cause = cause


class LimitError(TaskError):
    """A task was terminated for exceeding its `ResourceLimits`."""


class Timer:
    """A worker process for one task, which it loads at the first run. Use it as a context manager.

    Attributes:
        metadata: The workload's metadata after the latest run.
        peak_mb: The peak resident memory that the task added to the worker, or that of a command's own process.
    """

    def __init__(self, task_name: object, task: Task, limits: ResourceLimits | None = None) -> None:
        """Start the worker for `task` under `limits`. `task_name` appears in error messages."""
        limits = limits or ResourceLimits()
        self._task_name = task_name
        self.metadata: dict[str, Any] = {}
        self.peak_mb = 0.0
        request = {
            "loader_name": f"{task.loader.__module__}:{task.loader.__name__}",
            "arguments": task.arguments,
            "preloaded_module": task.preloaded_module,
            **asdict(limits),
        }
        environment = dict(os.environ)
        if limits.core_count:
            # PyTorch must neither start a thread for each of the other cores nor use a GPU.
            environment |= {"OMP_NUM_THREADS": str(limits.core_count), "CUDA_VISIBLE_DEVICES": ""}
        self._worker = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", json.dumps(request, default=str)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the worker, and wait for it to exit."""
        self._worker.kill()
        self._worker.__exit__(None, None, None)

    def time_run(self) -> float:
        """Run the task once, and return the duration in seconds.

        Raises:
            LimitError: The task exceeded its limits.
            TaskError: The task raised an exception, or the worker crashed.
        """
        assert self._worker.stdin and self._worker.stdout
        try:
            self._worker.stdin.write(b"\n")
            reply = json.loads(self._worker.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            reply = {"error": "the worker process crashed"}
        if "exceeded_limit" in reply:
            raise LimitError(self._task_name, reply["exceeded_limit"])
        if "error" in reply:
            raise TaskError(self._task_name, reply["error"])
        self.metadata = reply["metadata"]
        self.peak_mb = reply["peak_bytes"] / 1e6
        return float(reply["seconds"])


def run_interleaved(run_counts: Mapping[Timer, int]) -> dict[Timer, list[float]]:
    """Run each timer as often as `run_counts` says, and return the durations of its runs in seconds.

    Each timer's runs are spread evenly over the schedule, so that all see the same load and clock speed.
    """
    schedule = [((index + 0.5) / count, timer) for timer, count in run_counts.items() for index in range(count)]
    seconds: dict[Timer, list[float]] = {timer: [] for timer in run_counts}
    for _, timer in sorted(schedule, key=lambda entry: entry[0]):
        seconds[timer].append(timer.time_run())
    return seconds
