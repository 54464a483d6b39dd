"""The JSON results file of `underglass measure`. Field names are its keys.

The *unit* is one run of a fixed INT8 model, usually `photo`. Its runs are interleaved with those of every case, and
each time is also stored as a multiple of it, which cancels most drift in the machine's load and clock speed.
"""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...core.errors import UnderglassError, check_format_version
from ...core.files import write_bytes
from ...core.geometry import Size

FORMAT_VERSION = 1
REFERENCE_NETWORK = "reference"
"""The name, among the baselines, of a plain U-Net with about as many multiply-adds as `photo`."""
BATCH_IMAGE_COUNT = 20
"""The number of JPEG files that the `restore` command among the baselines processes."""

Interface = Literal["file", "api", "command"]
"""How a case runs: a model directly in its runtime, a call of the Python API, or a whole `underglass` process."""
Origin = Literal["ours", "stock", "untrained", "given"]
"""A model's source: our export, our weights through the stock converter, random weights, or the user's file."""

_LEGACY_INT8_IO_NOTE = "with int8 ports, as `restore` runs it"
"""Files of release 0.1.0 have this `note` instead of `has_int8_io`."""


class _Record(Struct, frozen=True, omit_defaults=True):
    pass


class Latency(_Record, frozen=True):
    """The measurements of one case.

    Attributes:
        median_ms: The median duration of a run, in milliseconds.
        runs: The number of timed runs.
        units: `median_ms` divided by the median of the unit's runs that were interleaved with these.
        peak_mb: The peak resident memory, in MB.
    """

    median_ms: float
    runs: int
    units: float
    peak_mb: int


class BenchmarkResult(_Record, frozen=True):
    """The description of one case. After the run, it also has one of `time`, `skipped` and `fault`.

    Attributes:
        name: The network, command or file.
        format: The model format or framework, such as "TFLite". Empty if none applies.
        precision: The numeric precision, such as "int8". Empty if it is unknown.
        size: The image size.
        interface: How the case runs.
        origin: Where its model comes from.
        has_int8_io: Whether our file's uint8 input and output conversions were removed, as `restore` does.
        note: A description for readers.
        multiply_adds: The multiply-adds of one run, if they could be counted.
        facts: Further values that the workload reported, such as the number of `faces`.
        time: The measurements.
        skipped: Why the case was not timed.
        fault: The error with which the case failed.
    """

    name: str
    format: str = ""
    precision: str = ""
    size: Size | None = None
    interface: Interface = "file"
    origin: Origin = "ours"
    has_int8_io: bool = False
    note: str = ""
    multiply_adds: int | None = None
    facts: dict[str, float] = {}
    time: Latency | None = None
    skipped: str = ""
    fault: str = ""

    @property
    def label(self) -> str:
        """The name, format and precision, as in "photo TFLite INT8"."""
        return " ".join(filter(None, (self.name, self.format, self.precision.upper())))


class ExportScore(_Record, frozen=True):
    """The mean `psnr` in dB of the network `name` in one `format` and `precision`, or why it was `skipped`."""

    name: str
    format: str
    precision: str
    psnr: float | None = None
    skipped: str = ""


class QualityResults(_Record, frozen=True):
    """The image quality of the exported files.

    Attributes:
        pictures: Whether the test pairs were given by the user or simulated.
        count: The number of pairs.
        size: Their size.
        capture_psnr: The mean PSNR of the unrestored captures, in dB.
        scores: The score of each exported file.
    """

    pictures: Literal["given", "simulated"]
    count: int
    size: Size
    capture_psnr: float
    scores: list[ExportScore]


class TargetMetric(_Record, frozen=True):
    """A summary metric with the project's speed targets for it.

    Attributes:
        title: What is measured.
        kind: "share" for a fraction, "ratio" for a quotient of times.
        required: The value that the project requires.
        aim: The value that it aims for.
        value: The measured value, or None if a case that it needs was not timed.
    """

    title: str
    kind: Literal["share", "ratio"]
    required: float
    aim: float
    value: float | None

    @property
    def table_row(self) -> list[str]:
        """The title, followed by the formatted `value`, `required` and `aim`."""
        number_format = "{:.0%}" if self.kind == "share" else "{:.2f}x"
        value = "not measured" if self.value is None else number_format.format(self.value)
        return [self.title, value, number_format.format(self.required), number_format.format(self.aim)]


class Machine(_Record, frozen=True):
    """The host: its `processor`, its operating `system`, the `threads` used, and the libraries' `versions`."""

    processor: str
    system: str
    threads: int
    versions: dict[str, str]


class SuiteResults(Struct, kw_only=True):
    """Everything that one run measured.

    Attributes:
        format: The version of the file format.
        panel: The panel's name.
        machine: The host.
        unit: The model whose run time is the unit of `Latency.units`.
        peak: One large INT8 convolution, whose rate stands for the CPU's peak throughput.
        figures: The summary metrics.
        networks: The panel's networks, by format, precision, size and interface.
        baselines: Other models, and ours for comparison, at the base size.
        jobs: The long-running commands, and a training step.
        quality: The image quality of the exported files.
    """

    format: int = FORMAT_VERSION
    panel: str
    machine: Machine
    unit: BenchmarkResult
    peak: BenchmarkResult | None = None
    figures: list[TargetMetric] = []
    networks: list[BenchmarkResult] = []
    baselines: list[BenchmarkResult] = []
    jobs: list[BenchmarkResult] = []
    quality: QualityResults | None = None

    @property
    def faults(self) -> list[str]:
        """One error message for each case that failed."""
        return [
            f"{result.label} ({result.interface}) does not run: {result.fault}"
            for result in (self.peak, *self.networks, *self.baselines, *self.jobs)
            if result and result.fault
        ]

    def find_int8_baseline(
        self, name: str, *, origin: Origin = "ours", interface: Interface = "file", has_int8_io: bool = False
    ) -> BenchmarkResult | None:
        """Return the INT8 entry of `baselines` with this `name`, `origin`, `interface` and `has_int8_io`, if any."""
        expected = (name, "int8", origin, interface, has_int8_io)
        for result in self.baselines:
            if (result.name, result.precision, result.origin, result.interface, result.has_int8_io) == expected:
                return result
        return None

    def compute_peak_fraction(self, result: BenchmarkResult | None) -> float | None:
        """Return the multiply-add rate of an INT8 `result` as a fraction of that of `peak`, if both are known."""
        if result is None or result.precision != "int8":
            return None
        throughput = _compute_throughput(result)
        peak_throughput = _compute_throughput(self.peak)
        return throughput / peak_throughput if throughput and peak_throughput else None

    def write_file(self, path: Path) -> None:
        """Write the results to `path` as JSON."""
        write_bytes(path, msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    @classmethod
    def from_file(cls, path: Path) -> "SuiteResults":
        """Read the results file at `path`. Raises `UnderglassError` if it is missing, invalid or of a later format."""
        if not path.is_file():
            raise UnderglassError(f"{path}: no such file")
        try:
            results = msgspec.json.decode(path.read_bytes(), type=cls)
        except msgspec.MsgspecError as error:
            raise UnderglassError(f"{path} is not a results file of `underglass measure` ({error})") from error
        check_format_version(path, results.format, FORMAT_VERSION)
        results.baselines = [
            replace(result, has_int8_io=True, note="") if result.note == _LEGACY_INT8_IO_NOTE else result
            for result in results.baselines
        ]
        return results


def compute_time_ratio(numerator: BenchmarkResult | None, denominator: BenchmarkResult | None) -> float | None:
    """Return the time of `numerator` divided by that of `denominator`, both in units, or None if either has none."""
    if numerator and numerator.time and denominator and denominator.time:
        return numerator.time.units / denominator.time.units
    return None


def round_significant(value: float) -> float:
    """Return `value` rounded to four significant digits. More would be measurement noise."""
    return float(f"{value:.4g}")


def _compute_throughput(result: BenchmarkResult | None) -> float | None:
    if result and result.time and result.multiply_adds:
        return result.multiply_adds / result.time.units
    return None
