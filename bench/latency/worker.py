"""The worker process behind `timer.Timer`: it loads one workload, and times a run of it on request.

The only command-line argument is a JSON object of the parameters of `main`. Each line on stdin requests one run.
Each reply is a line of JSON on stdout, with the keys `seconds`, `peak_bytes` and `metadata`, or else with `error` or
`exceeded_limit`, after which the worker exits.
"""

import json
import os
import pkgutil
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from typing import Any, TextIO

import psutil

from ...core.errors import format_exception_message
from .workloads import Workload

_MONITORED_RUN_COUNT = 2
"""ONNX Runtime plans its memory in the second run. Later runs are not monitored, which would disturb their timing."""
_SAMPLING_INTERVAL_SECONDS = 0.004


class _ResourceMonitor(threading.Thread):
    """Samples the workload's resident memory, and terminates the worker if it exceeds a limit."""

    def __init__(self, reply_stream: TextIO, timeout_seconds: float | None, memory_gb: float | None) -> None:
        super().__init__(daemon=True)
        self._reply_stream = reply_stream
        self._timeout_seconds = timeout_seconds
        self._memory_gb = memory_gb
        self._process = psutil.Process()
        self._idle_bytes = self._process.memory_info().rss
        self._start_time = time.monotonic()
        self._is_active = threading.Event()
        self.workload: Workload | None = None
        self.peak_bytes = 0

    def start_sampling(self) -> None:
        self._start_time = time.monotonic()
        self._is_active.set()

    def stop_sampling(self) -> None:
        self._is_active.clear()
        self._sample_memory()

    def run(self) -> None:
        while self._is_active.wait():
            self._sample_memory()
            if self._memory_gb and self.peak_bytes > self._memory_gb * 1e9:
                self._stop_worker(f"it exceeded the memory limit of {self._memory_gb:g} GB")
            if self._timeout_seconds and time.monotonic() - self._start_time > self._timeout_seconds:
                self._stop_worker(f"it exceeded the time limit of {self._timeout_seconds:g} s")
            time.sleep(_SAMPLING_INTERVAL_SECONDS)

    def _sample_memory(self) -> None:
        child = self.workload and self.workload.child_process
        with suppress(psutil.Error):  # The child may have exited.
            used_bytes = child.memory_info().rss if child else self._process.memory_info().rss - self._idle_bytes
            self.peak_bytes = max(self.peak_bytes, used_bytes)

    def _stop_worker(self, reason: str) -> None:
        if self.workload and self.workload.child_process:
            with suppress(psutil.Error):
                self.workload.child_process.kill()
        _send_reply(self._reply_stream, {"exceeded_limit": reason})
        os._exit(1)


def main(
    loader_name: str,
    arguments: list[Any],
    preloaded_module: str | None,
    core_count: int | None,
    timeout_seconds: float | None,
    memory_gb: float | None,
) -> None:
    """Serve requests until stdin closes.

    Args:
        loader_name: The function that returns the workload, as "module:function".
        arguments: That function's arguments.
        preloaded_module: A module to import before the idle memory is measured.
        core_count: The number of cores to restrict the process to.
        timeout_seconds: The time limit of each monitored run.
        memory_gb: The memory limit during the monitored runs.
    """
    # Redirect stdout to stderr, so that what a library prints is not read as a reply.
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if core_count and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    if preloaded_module:
        import_module(preloaded_module, __package__)
    load_workload = pkgutil.resolve_name(loader_name)
    monitor = _ResourceMonitor(reply_stream, timeout_seconds, memory_gb)
    monitor.start()
    try:
        for run_index, _ in enumerate(sys.stdin):
            if run_index < _MONITORED_RUN_COUNT:
                monitor.start_sampling()
            if monitor.workload is None:
                monitor.workload = load_workload(*arguments)
            start_time = time.perf_counter()
            monitor.workload.run()
            seconds = time.perf_counter() - start_time
            monitor.stop_sampling()
            reply = {"seconds": seconds, "peak_bytes": monitor.peak_bytes, "metadata": monitor.workload.metadata}
            _send_reply(reply_stream, reply)
    except Exception as error:  # Each runtime has its own exception types. The parent raises it as `TaskError`.
        _send_reply(reply_stream, {"error": format_exception_message(error)})


def _send_reply(reply_stream: TextIO, reply: dict[str, Any]) -> None:
    reply_stream.write(json.dumps(reply) + "\n")
    reply_stream.flush()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
