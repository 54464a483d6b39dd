"""Verify one exported file against the float network: static checks, runs on the CPU and on accelerators, diagnosis."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...artifacts.model_metadata import ModelMetadata
from ...core.errors import ModelError
from ...core.files import ensure_list
from ...core.heap import trim_heap
from ..backends.translator import UnsignedQuantization
from ..choices import TARGETS
from .accelerators import AcceleratorCheck, NotCheckedError, iter_accelerator_checks
from .cases import CompactArray, VerificationCase
from .error_attribution import attribute_error_to_layers
from .numerics import compute_output_metrics, find_failure_cause, find_stress_failure, find_threshold_failure
from .reference import FloatReference
from .results import TargetRun, Verification
from .runners.base import ModelRunner, format_abbreviated_list
from .static_checks import find_operator_errors, find_quantization_errors
from .thresholds import FP16_MAX, THRESHOLDS, Thresholds

_MAX_REPORTED_LAYERS = 3
_MAX_LAYER_ERROR_RATIO = 20
"""A failure message omits a layer whose error is this many times smaller than the largest."""


class Example(NamedTuple):
    """A test `case`, with the file's `output` for it on the CPU, (H, W, 3) in 0..255."""

    case: VerificationCase
    output: CompactArray


def parse_targets(targets: Sequence[str]) -> list[str]:
    """Return `targets`, one name or several, as a list in lower case. Raise `ModelError` for an unknown name."""
    names = [name.lower() for name in ensure_list(targets)]
    for name in names:
        if name not in TARGETS:
            raise ModelError(f"unknown --target {name!r}; expected one of {', '.join(TARGETS)}")
    return names


class Verifier:
    """Collects the verification of one file.

    Attributes:
        reference: The float network and its test cases.
        result: The results so far.
        operator_errors: The failure messages about operators that an accelerator would reject.
        examples: The first case of each set and stress image, by name. Filled by `verify`.
    """

    def __init__(self, runner: ModelRunner, metadata: ModelMetadata, reference: FloatReference, path: Path) -> None:
        """Prepare to verify a file.

        Args:
            runner: Runs the file.
            metadata: What the file is expected to be.
            reference: The float network and its test cases.
            path: The path that the file has in the result. The runner may hold it under a temporary path.
        """
        self.reference = reference
        self.result = Verification(path, runner.file_size, metadata)
        self._runner = runner
        self._metadata = metadata
        self._cases = reference.get_cases(metadata.precision)
        # The simulation of the test images leaves about 0.5 GB of free heap.
        trim_heap()
        self._operations = runner.list_operations()
        self.operator_errors = list(find_operator_errors(self._operations, metadata))
        self.examples: dict[str, Example] = {}
        self._activation_maxima: dict[str, float] = {}
        self._failed_cpu_sets: list[str] = []

    def verify(self, targets: Sequence[str] = ()) -> Verification:
        """Run all checks on the CPU and on each of `targets`, and return `result`. Call it once."""
        result = self.result
        activation_quantizations = self._run_static_checks()

        # A phone's GPU computes an FP16 file in FP16, even if this CPU's runtime does not.
        simulate_fp16 = self._metadata.precision == "fp16" and self._runner.computes_fp16_in_fp32
        if simulate_fp16:
            self._run_on_cpu(simulate_fp16=False, record_maxima=False)
        self._run_on_cpu(simulate_fp16, record_maxima=not self._metadata.has_integer_activations)
        result.checks = result.runs[-1].checks
        self._check_fp16_overflow(activation_quantizations)
        self._diagnose_layers(set(activation_quantizations), simulate_fp16)

        # Accelerators compute any float file in FP16.
        accelerator_precision = "fp16" if self._metadata.precision == "fp32" else self._metadata.precision
        for target in dict.fromkeys(targets):
            if target != "cpu":
                for check in iter_accelerator_checks(target, self._runner, result.path.name, self._metadata):
                    self.run_check(target, check, THRESHOLDS[accelerator_precision])
        if not self._runner.checksum_ok:
            result.faults.append("the constants do not match the stored checksum")
        return result

    def run_check(self, target: str, check: AcceleratorCheck, thresholds: Thresholds | None = None) -> TargetRun:
        """Run the file in another tool, and add the run to `result`.

        Args:
            target: The run's name in the result.
            check: The tool.
            thresholds: The limits on its outputs, by default those of the file's precision.

        Returns:
            The run.
        """
        run = TargetRun(target, check.tool, check.file_name, check.executes_file)
        self.result.runs.append(run)
        try:
            tool_result = check.run([case.inputs for case in self._cases])
            run.operators = tool_result.operator_count
            run.offloaded = tool_result.offloaded_count
            run.fallbacks = tool_result.fallbacks
            if run.fallbacks:
                run.faults.append(f"these operators fall back to the CPU: {format_abbreviated_list(run.fallbacks)}")
            if tool_result.outputs:
                self._score_outputs(run, tool_result.outputs, thresholds or THRESHOLDS[self._metadata.precision])
        except NotCheckedError as error:
            run.status = "not checked"
            run.faults = [str(error)]
            self.result.unchecked.append(f"{target} was not checked: {error}")
            return run
        except ModelError as error:
            run.faults.append(str(error))
        self._finish_run(run, f"on {target}, ")
        return run

    def _run_static_checks(self) -> dict[str, UnsignedQuantization | None]:
        """Check the format, operators and scales. Return the quantization of each activation that the file names."""
        activation_names = self.reference.activation_sizes.keys()
        trained_names = self.reference.source.get_quantizations(self._metadata.precision).keys()
        quantizations = self._runner.read_quantizations({*trained_names, *activation_names})
        self.result.operators = dict(Counter(operation.kind for operation in self._operations).most_common())
        self.result.faults += self._runner.format_errors
        self.result.faults += self.operator_errors
        self.result.faults += find_quantization_errors(quantizations, self._metadata, self.reference)
        return {name: quantization for name, quantization in quantizations.items() if name in activation_names}

    def _run_on_cpu(self, simulate_fp16: bool, record_maxima: bool) -> None:
        tool = self._runner.runtime_name
        message_prefix = ""
        if simulate_fp16:
            tool += ", each result rounded to FP16"
            message_prefix = "in FP16 arithmetic, "
        run = TargetRun("cpu", tool, self.result.path.name, executed=True)
        self.result.runs.append(run)
        try:
            if record_maxima:
                outputs = (self._run_and_record_maxima(case, simulate_fp16) for case in self._cases)
            else:
                outputs = (self._runner.run(case.inputs) for case in self._cases)
            self._score_outputs(run, outputs, THRESHOLDS[self._metadata.precision])
        except ModelError as error:
            run.faults.append(str(error))
        self._runner.unload_runtime()
        trim_heap()
        self._finish_run(run, message_prefix)

    def _run_and_record_maxima(self, case: VerificationCase, simulate_fp16: bool) -> np.ndarray:
        output, maxima = self._runner.run_with_activation_max(case.inputs, simulate_fp16)
        for name, maximum in maxima.items():
            self._activation_maxima[name] = np.fmax(maximum, self._activation_maxima.get(name, 0)).item()
        return output

    def _score_outputs(self, run: TargetRun, outputs: Iterable[np.ndarray], thresholds: Thresholds) -> None:
        """Add the metrics and failures of `outputs`, one per test case, to `run`."""
        image_sets = self.reference.image_sets
        stress_sets = self.reference.get_stress_cases(self._metadata.precision)
        signature = self.reference.source.signature
        remaining_outputs = iter(outputs)
        failed_sets: list[str] = []
        if run.target == "cpu":
            self._failed_cpu_sets = failed_sets
        for case_sets, is_stress in ((image_sets, False), (stress_sets, True)):
            for name, cases in case_sets.items():
                example = Example(cases[0], CompactArray(next(remaining_outputs)))
                set_outputs = chain([example.output.load()], islice(remaining_outputs, len(cases) - 1))
                with np.errstate(invalid="ignore", over="ignore"):
                    metrics = compute_output_metrics(name, cases, set_outputs)
                if run.target == "cpu":
                    self.examples[name] = example
                if is_stress:
                    run.stress.append(metrics)
                    failure = find_stress_failure(metrics, thresholds, signature)
                else:
                    run.checks.append(metrics)
                    failure = find_threshold_failure(metrics, thresholds, signature)
                if failure is None:
                    continue
                # Only the first failure is described in full.
                if not failed_sets:
                    if not is_stress and (cause := find_failure_cause(example.case, example.output.load())):
                        run.faults.append(cause)
                    run.faults.append(failure)
                failed_sets.append(name)
        if len(failed_sets) > 1:
            run.faults.append(f"the file also fails on {', '.join(failed_sets[1:])}")

    def _finish_run(self, run: TargetRun, message_prefix: str) -> None:
        """Set the status of `run`, and add the failures that no earlier run has to `result`."""
        run.status = "failed" if run.faults else "passed"
        earlier_failures = {message for earlier_run in self.result.runs[:-1] for message in earlier_run.faults}
        new_failures = [message for message in run.faults if message not in earlier_failures]
        if new_failures:
            self.result.faults += [message_prefix + new_failures[0], *new_failures[1:]]

    def _check_fp16_overflow(self, quantizations: Mapping[str, UnsignedQuantization | None]) -> None:
        """An integer activation's maximum is the end of its range, which a GPU holds in FP16 too."""
        range_ends = {name: quantization.max_magnitude for name, quantization in quantizations.items() if quantization}
        maxima = self._activation_maxima | range_ends
        self.result.peak = max(maxima.items(), key=lambda item: item[1], default=None)
        for name, maximum in maxima.items():
            if maximum > FP16_MAX:
                self.result.faults.append(f"{name} overflows FP16: it reaches {maximum:.3g}, above {FP16_MAX}")
                break

    def _diagnose_layers(self, activation_names: set[str], simulate_fp16: bool) -> None:
        """Attribute the error on the first failed set, or else the first set, to layers.

        A diagnosis that is impossible does not fail a file. It is recorded, and is mentioned with any other failure.
        """
        result = self.result
        if not self.examples:
            result.diagnosis_error = "the file gave no output to compare"
            return
        set_name = next(iter(self._failed_cpu_sets or self.examples))
        case, output = self.examples[set_name]
        try:
            result.layers = attribute_error_to_layers(
                self._runner, activation_names, self.reference, case, output.load(), simulate_fp16
            )
        except ModelError as error:
            result.diagnosis_error = str(error)
            if self._failed_cpu_sets:
                result.faults.append(f"the error cannot be attributed to layers: {error}")
            return
        result.diagnosed = set_name
        if self._failed_cpu_sets:
            result.faults.append(f"the layers with the largest error are {_format_largest_errors(result.layers)}")


def _format_largest_errors(error_fractions: Mapping[str, float]) -> str:
    largest = sorted(error_fractions.items(), key=lambda item: -item[1])[:_MAX_REPORTED_LAYERS]
    _, largest_fraction = largest[0]
    min_fraction = largest_fraction / _MAX_LAYER_ERROR_RATIO
    return ", ".join(f"{name} ({fraction:.0%})" for name, fraction in largest if fraction > min_fraction)
