"""The `bench` command, which times model files on this machine's CPU and on an Android phone."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from ..artifacts.roles import DEFAULT_PANEL, IMAGE_NETWORK, VIDEO_NETWORK
from . import options
from .output import exit_on_errors, print_json, print_table, print_warning, track_progress

if TYPE_CHECKING:
    from ..bench.android.benchmark import PhoneReport
    from ..bench.latency.host import HostTiming


def run_bench(
    files: Annotated[
        list[Path] | None,
        Argument(
            help="The .tflite or .onnx files to time. They may come from any tool.",
            show_default=f"{DEFAULT_PANEL}'s {IMAGE_NETWORK} and {VIDEO_NETWORK} in INT8",
        ),
    ] = None,
    threads: Annotated[int, Option(min=1, max=options.MAX_THREAD_COUNT, help="The number of inference threads.")] = 2,
    runs: Annotated[int, Option(min=1, max=100_000, help="The number of timed runs of each file.")] = 20,
    size: Annotated[
        str | None, Option(metavar="WxH", help="The input size for ONNX files whose height and width are dynamic.")
    ] = None,
    android: Annotated[
        bool,
        Option("--android", help="Also time the files on each accelerator of an Android phone connected over adb."),
    ] = False,
    seconds: Annotated[
        int | None,
        Option(
            min=0,
            max=3600,
            help="With --android, the duration of each sustained run, which reveals thermal throttling.",
            show_default="30",
        ),
    ] = None,
    serial: Annotated[
        str | None, Option(help="With --android, the phone's serial number, as `adb devices` lists it.")
    ] = None,
    apk: Annotated[
        Path | None,
        Option(help="With --android, the app that runs the benchmark.", show_default="the one that `make apk` builds"),
    ] = None,
    json: options.Json = False,
) -> None:
    """Measure the latency and peak memory of model files on this machine's CPU, or also on a phone.

    The files' runs are interleaved, so that their times are comparable. To run the project's entire benchmark suite
    instead, use `measure`.
    """
    input_size = options.parse_size(size)
    conditions = {"device": "host CPU", "threads": threads, "runs": runs}
    if not android:
        if seconds is not None or serial is not None or apk is not None:
            raise BadParameter("--seconds, --serial and --apk require --android")
        from ..bench.latency.host import benchmark

        timings = benchmark(files or (), threads=threads, runs=runs, size=input_size)
        if json:
            print_json({**conditions, "files": timings})
        else:
            _print_host_timings(timings, threads, runs)
        return

    from ..bench.android.benchmark import DEFAULT_SUSTAINED_SECONDS, benchmark_android

    with track_progress("Measuring") as on_progress:
        report = benchmark_android(
            files or (),
            threads=threads,
            runs=runs,
            seconds=DEFAULT_SUSTAINED_SECONDS if seconds is None else seconds,
            size=input_size,
            serial=serial,
            apk=apk,
            on_progress=on_progress,
        )
    if json:
        phone = {"serial": report.serial, "phone": report.phone, "timings": report.timings, "faults": report.faults}
        print_json({**conditions, "files": report.host, "android": phone})
    else:
        _print_host_timings(report.host, threads, runs)
        _print_phone_timings(report)
    for timing in report.timings:
        if timing.fault:
            print_warning(f"{timing.file} on the {timing.accelerator}: {timing.fault}")
    exit_on_errors(report.faults)


def _print_host_timings(timings: Sequence["HostTiming"], thread_count: int, run_count: int) -> None:
    rows = [
        (
            timing.file,
            timing.size,
            timing.median_ms,
            timing.p95_ms,
            timing.ms_per_megapixel,
            round(timing.peak_mb),
            f"{timing.speed:.2f}x",
        )
        for timing in timings
    ]
    print_table(("File", "Size", "Median ms", "p95 ms", "ms per MP", "Peak MB", "Speed"), rows)
    print(f"This machine's CPU, not a phone: {thread_count} threads, {run_count} runs each.")


def _print_phone_timings(report: "PhoneReport") -> None:
    phone = report.phone
    if not phone:
        return
    rows = []
    for timing in report.timings:
        last_interval = timing.sustained[-1] if timing.sustained else None
        rows.append(
            (
                timing.file,
                timing.accelerator,
                _round_optional(timing.start_ms),
                timing.median_ms,
                timing.p95_ms,
                _round_optional(timing.peak_mb),
                timing.agreement_db,
                timing.steps,
                last_interval.median_ms if last_interval else None,
                last_interval.thermal if last_interval else None,
            )
        )
    print()
    metric_columns = "Start ms", "Median ms", "p95 ms", "Peak MB", "Agreement dB", "Steps", "Sustained ms", "Throttling"
    print_table(("File", "Accelerator", *metric_columns), rows)
    print(f"{phone.model} ({phone.soc}), Android {phone.android}, runtime {phone.runtime}.")


def _round_optional(value: float | None) -> int | None:
    return None if value is None else round(value)
