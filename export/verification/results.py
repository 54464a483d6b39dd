"""The result of verifying an exported file. The field names are the keys of `--json` and of the JSON report."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ...artifacts.model_metadata import ModelMetadata
from .numerics import OutputMetrics


@dataclass
class TargetRun:
    """The result of running or compiling a file with one tool.

    Attributes:
        target: "cpu", "gpu", "hexagon", or the name of another TFLite runtime.
        tool: A description of the tool.
        file: The name of the file that the tool was given.
        executed: Whether the tool executes the file. Otherwise it only compiles it.
        status: "not checked" if the tool is missing or does not take this format.
        operators: The number of operators in the file. None on the CPU.
        offloaded: The number of them that the accelerator takes. None on the CPU.
        fallbacks: The operators that the accelerator leaves to the CPU.
        checks: The metrics of each set of pairs.
        stress: The metrics of each stress image.
        faults: The failure messages, or the reason why the target was not checked.
    """

    target: str
    tool: str
    file: str
    executed: bool
    status: Literal["passed", "failed", "not checked"] = "passed"
    operators: int | None = None
    offloaded: int | None = None
    fallbacks: list[str] = field(default_factory=list)
    checks: list[OutputMetrics] = field(default_factory=list)
    stress: list[OutputMetrics] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


@dataclass
class Verification:
    """The result of verifying one file. It has passed if `faults` and `unchecked` are empty.

    Attributes:
        path: The file's path.
        bytes: Its size.
        description: Its metadata.
        checks: The metrics of the last run on the CPU, which for an FP16 file is in FP16 arithmetic.
        faults: The failure messages.
        unchecked: A message for each requested target that could not be checked.
        runs: The result of each tool, the CPU's first.
        operators: The number of operators of each kind, the most frequent first.
        peak: The name and the largest magnitude of the largest activation.
        layers: Each layer's fraction of the squared error against the float network.
        diagnosed: The name of the set whose first image `layers` was computed on.
        report: The path of the HTML report, if one was written.
        diagnosis_error: Why `layers` is empty, or None if it was computed.
    """

    path: Path
    bytes: int
    description: ModelMetadata
    checks: list[OutputMetrics] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    runs: list[TargetRun] = field(default_factory=list)
    operators: dict[str, int] = field(default_factory=dict)
    peak: tuple[str, float] | None = None
    layers: dict[str, float] = field(default_factory=dict)
    diagnosed: str | None = None
    report: Path | None = None
    diagnosis_error: str | None = None
