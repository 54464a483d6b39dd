"""Measure the latency of .tflite files on each accelerator of an Android phone.

The demo app does the timing. This module installs it, copies the models to the phone, and starts the app's
`HeadlessBenchmark` instrumentation once per model and accelerator. The app (`core/benchmark/Benchmark.kt`) reports
`Phone` and `PhoneTiming` as JSON, so their field names are shared with it. After the short runs, a sustained run
repeats each model for a fixed time, to reveal thermal throttling.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...core.errors import ModelError, format_exception_message
from ...core.files import StrPath
from ...core.progress import ProgressCallback
from ..latency.host import HostTiming, benchmark, resolve_model_paths
from .adb import AdbDevice, AdbResult, PhoneError
from .golden_data import write_golden_data

ACCELERATORS = ("NPU", "GPU", "CPU")
DEFAULT_SUSTAINED_SECONDS = 30
DEFAULT_APK_PATH = Path(__file__).parents[2] / "android_demo/build/underglass.apk"
STARTUP_TIMEOUT_SECONDS = 300
"""The time allowed for a delegate to compile a model."""
RUN_TIMEOUT_SECONDS = 10
"""The time allowed for each timed run."""

_APP_ID = "org.underglass.demo"
_REMOTE_DIRECTORY = "/data/local/tmp/underglass-bench"
_SUCCESS_MARKER = "INSTRUMENTATION_CODE: -1"
_StructT = TypeVar("_StructT", bound=Struct)


class Phone(Struct, frozen=True):
    """The phone, as the app describes it.

    Attributes:
        model: The model name.
        soc: The system on a chip.
        android: The Android version.
        runtime: The version of the app's TFLite runtime.
    """

    model: str
    soc: str
    android: str
    runtime: str


class SustainedInterval(Struct, frozen=True):
    """One interval of a sustained run.

    Attributes:
        seconds: The end of the interval, in seconds since the start of the sustained run.
        runs: The number of runs in the interval.
        median_ms: Their median latency, in milliseconds.
        thermal: Android's thermal status, from "none" to "shutdown".
        headroom: Android's thermal headroom, where 1 means severe throttling. None if it is unavailable.
    """

    seconds: float
    runs: int
    median_ms: float
    thermal: str
    headroom: float | None = None


class PhoneTiming(Struct, frozen=True):
    """The measurements of one file on one accelerator. Those that an error prevented are None.

    Attributes:
        accelerator: "NPU", "GPU" or "CPU".
        file: The model's path on the host.
        start_ms: The time for loading, compiling and the first run, in milliseconds.
        median_ms: The median latency, in milliseconds.
        p95_ms: The 95th percentile of the latency, in milliseconds.
        peak_mb: The peak memory, in MB.
        agreement_db: PSNR between the phone's output and the host's.
        steps: The length of the execution plan: one per delegated partition, and one per operator left on the CPU.
        sustained: The intervals of the sustained run.
        fault: The error that ended the measurement, or None.
    """

    accelerator: str
    file: str = ""
    start_ms: float | None = None
    median_ms: float | None = None
    p95_ms: float | None = None
    peak_mb: float | None = None
    agreement_db: float | None = None
    steps: int | None = None
    sustained: tuple[SustainedInterval, ...] = ()
    fault: str | None = None


@dataclass
class PhoneReport:
    """The result of `benchmark_android`.

    Attributes:
        serial: The phone's serial number.
        host: The measurements of the same files on the host CPU.
        phone: The phone's description, or None if the app never reported.
        timings: The measurements of each .tflite file on each accelerator.
        faults: The errors that left the report incomplete. The failure of one accelerator is in `timings` instead.
    """

    serial: str
    host: list[HostTiming]
    phone: Phone | None = None
    timings: list[PhoneTiming] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def benchmark_android(
    files: Sequence[StrPath] = (),
    *,
    threads: int = 2,
    runs: int = 20,
    seconds: int = DEFAULT_SUSTAINED_SECONDS,
    size: tuple[int, int] | None = None,
    serial: str | None = None,
    apk: StrPath | None = None,
    on_progress: ProgressCallback | None = None,
) -> PhoneReport:
    """Time model files on the host CPU, and the .tflite ones on each accelerator of a connected phone.

    Args:
        files: .tflite or .onnx files. By default, the INT8 files of `toled`'s `photo` and `preview` networks.
        threads: The thread count for CPU inference.
        runs: The number of timed runs of each file.
        seconds: The duration of each sustained run on the phone. 0 omits them.
        size: The input (width, height) for ONNX files with a dynamic size.
        serial: The phone's serial number. By default, ANDROID_SERIAL or the only connected phone.
        apk: The app to install. By default, the one that `make apk` builds.
        on_progress: Called with the completed fraction and a status line.

    Returns:
        The measurements. Once the host has been timed, errors are recorded in `faults` and not raised.

    Raises:
        UnderglassError: A file does not run, none is a .tflite file, or the phone or the app is missing.
    """
    paths = resolve_model_paths(files)
    tflite_paths = [path for path in paths if path.suffix.lower() == ".tflite"]
    if not tflite_paths:
        raise ModelError("the app runs only .tflite files, and none was given; pass one, or omit --android")
    device = AdbDevice.find_connected(serial)
    apk_path = Path(apk or DEFAULT_APK_PATH)
    if not apk_path.is_file():
        raise PhoneError(f"{apk_path}: no such file; build the app with `make apk`, or pass its path with --apk")
    with TemporaryDirectory() as temporary_directory:
        models_directory = Path(temporary_directory) / "models"
        _write_models(models_directory, tflite_paths)
        report = PhoneReport(device.serial, benchmark(paths, threads=threads, runs=runs, size=size))
        try:
            device.install_apk(apk_path)
            device.run_shell("rm", "-rf", _REMOTE_DIRECTORY)
            device.push_directory(models_directory, _REMOTE_DIRECTORY)
            # The app runs as another user than adb's shell.
            device.run_shell("chmod", "-R", "a+rX", _REMOTE_DIRECTORY)
            for fraction, status in _measure_models(device, report, tflite_paths, threads, runs, seconds):
                if on_progress:
                    on_progress(fraction, status)
        except PhoneError as error:
            report.faults.append(str(error))
        except KeyboardInterrupt:
            report.faults.append("interrupted")
        finally:
            device.run_shell("am", "force-stop", _APP_ID)
            device.run_shell("rm", "-rf", _REMOTE_DIRECTORY)
    return report


def _write_models(output_directory: Path, paths: list[Path]) -> None:
    """Write each model with its golden data into a subdirectory that is named by its index in `paths`."""
    for index, path in enumerate(paths):
        try:
            write_golden_data(output_directory / str(index), path.read_bytes())
        except (ModelError, RuntimeError) as error:
            raise ModelError(f"{path} does not run: {format_exception_message(error)}") from error


def _measure_models(
    device: AdbDevice, report: PhoneReport, paths: list[Path], threads: int, run_count: int, sustained_seconds: int
) -> Iterator[tuple[float, str]]:
    """Fill in `report`, and yield the completed fraction and a status line before each step."""
    cases = list(product(range(len(paths)), ACCELERATORS))
    # All short runs come first, since the sustained runs heat the phone.
    phases = (False, True) if sustained_seconds else (False,)
    steps = list(product(phases, range(len(cases))))
    for step_index, (is_sustained, case_index) in enumerate(steps):
        if is_sustained and report.timings[case_index].fault:
            continue
        model_index, accelerator = cases[case_index]
        path = paths[model_index]
        status = f"{'stress-testing' if is_sustained else 'timing'} {path.name} on the {accelerator}"
        yield step_index / len(steps), status

        if is_sustained:
            result = _run_app(device, model_index, accelerator, threads, 0, sustained_seconds)
        else:
            result = _run_app(device, model_index, accelerator, threads, run_count, 0)
        report.phone = _parse_last_status(result.output, "phone", Phone) or report.phone
        timing = _parse_last_status(result.output, "measurement", PhoneTiming) or PhoneTiming(accelerator)
        has_finished = _SUCCESS_MARKER in result.output
        if not has_finished:
            timing = replace(timing, fault=timing.fault or _describe_failure(result))
        if is_sustained:
            short_timing = report.timings[case_index]
            report.timings[case_index] = replace(short_timing, sustained=timing.sustained, fault=timing.fault)
        else:
            report.timings.append(replace(timing, file=str(path)))
        if not has_finished:
            device.check_connected(status)
            device.run_shell("am", "force-stop", _APP_ID)
    timed_files = {timing.file for timing in report.timings if timing.median_ms is not None}
    report.faults += [
        f"{path} runs on none of the phone's accelerators" for path in paths if str(path) not in timed_files
    ]


def _run_app(
    device: AdbDevice, model_index: int, accelerator: str, threads: int, run_count: int, sustained_seconds: int
) -> AdbResult:
    options = {
        "folder": f"{_REMOTE_DIRECTORY}/{model_index}",
        "accelerator": accelerator,
        "threads": threads,
        "runs": run_count,
        "seconds": sustained_seconds,
    }
    arguments = ["am", "instrument", "-w", "-r"]
    for name, value in options.items():
        arguments += ["-e", name, str(value)]
    timeout_seconds = STARTUP_TIMEOUT_SECONDS + sustained_seconds + RUN_TIMEOUT_SECONDS * run_count
    return device.run_shell(*arguments, f"{_APP_ID}/.HeadlessBenchmark", timeout_seconds=timeout_seconds)


def _parse_last_status(output: str, key: str, struct_type: type[_StructT]) -> _StructT | None:
    """Return the last valid status for `key`. Each includes the earlier ones; a disconnect can truncate the last."""
    for line in reversed(re.findall(f"^INSTRUMENTATION_STATUS: {key}=(.*)$", output, re.MULTILINE)):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(line, type=struct_type)
    return None


def _describe_failure(result: AdbResult) -> str:
    if result.exit_code is None:
        return "the app timed out"
    if match := re.search(r"^INSTRUMENTATION_RESULT: shortMsg=(.*)$", result.output, re.MULTILINE):
        return f"the app crashed ({match[1].rstrip('.')}); see `adb logcat -b crash -d`"
    if match := re.search(r"^INSTRUMENTATION_(?:STATUS: Error=|FAILED: )(.*)$", result.output, re.MULTILINE):
        return f"the app did not start: {match[1]}"
    return "the app's output ended before the measurement finished"
