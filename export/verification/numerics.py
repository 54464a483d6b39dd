"""Compare a file's outputs with the float network's, and apply the thresholds. This module does not import torch.

All images are (H, W, 3) arrays in 0..255. `thresholds` defines agreement, PSNR drop and residual.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import TYPE_CHECKING

import numpy as np

from ...artifacts.signature import Signature
from ...core.errors import ModelError
from ...imaging.metrics import compute_mse, convert_mse_to_psnr
from ...synthesis.stress_scenes import MAX_STRESS_PSNR_DROP, PSNR_CAP, compute_psnr_drop
from .thresholds import MIN_DEGRADATION_AGREEMENT_DB, MIN_FACE_GAIN_DB, MIN_RESIDUAL_DB, SIMULATED_SET, Thresholds

if TYPE_CHECKING:
    from .cases import VerificationCase

_ROUNDING_MSE = 1 / 12
"""The mean squared error of rounding to integers."""
_ROUNDING_MSE_ALLOWANCE = 1.5 * _ROUNDING_MSE
_STRIP_ROW_COUNT = 32
"""Errors are computed in strips of this height, whose temporary arrays fit into a CPU's cache."""
_IDENTITY_ERROR_RATIO = 10
"""An output is a copy of the input if its MSE against that is below 1, and this many times smaller than its error."""
_CHANNEL_SWAP_ERROR_RATIO = 3
"""Channels are swapped if another order of them has an MSE that is this many times smaller."""


@dataclass(frozen=True)
class OutputMetrics:
    """A file's results on one set of images, from their pooled errors. The field names are JSON keys.

    A stress pattern has no ground truth, so `capture`, `pytorch`, `file`, `loss` and `residual` are None for it.

    Attributes:
        pictures: The name of the set.
        capture: The PSNR against the ground truth, in dB, of the input from which the residual is measured.
        pytorch: The same of the float network's output.
        file: The same of the file's output.
        loss: The PSNR drop, `pytorch` minus `file`.
        agreement: The PSNR of the file's output against the float network's, in dB.
        residual: The power of the float network's residual over that of the file's error, in dB. A file that returns
            its input has 0.
        largest_error: The largest absolute difference from the float network's output, in 8-bit code values.
        colour_shift: The mean difference in red, green and blue, in 8-bit code values.
    """

    pictures: str
    capture: float | None
    pytorch: float | None
    file: float | None
    loss: float | None
    agreement: float
    residual: float | None
    largest_error: float
    colour_shift: tuple[float, float, float]

    @property
    def capped_loss(self) -> float | None:
        """The PSNR drop with both scores limited to `PSNR_CAP`, 40 dB."""
        if self.pytorch is None or self.file is None:
            return None
        return compute_psnr_drop(self.pytorch, self.file, PSNR_CAP)


def compute_output_metrics(
    set_name: str, cases: Sequence["VerificationCase"], outputs: Iterable[np.ndarray]
) -> OutputMetrics:
    """Return the metrics of the set `set_name`, for the file's `outputs` on `cases`, which are read one at a time.

    Raises:
        ModelError: An output does not have the expected shape.
    """
    results = [_compare_output(case, output) for case, output in zip(cases, outputs, strict=True)]
    largest_errors, case_statistics = zip(*results, strict=True)
    red, green, blue, error_mse, residual_mse, *ground_truth_mses = np.mean(case_statistics, 0).tolist()
    agreement = convert_mse_to_psnr(error_mse)
    baseline_psnr = pytorch_psnr = file_psnr = psnr_drop = residual = None
    if ground_truth_mses:
        baseline_psnr, pytorch_psnr, file_psnr = map(convert_mse_to_psnr, ground_truth_mses)
        psnr_drop = pytorch_psnr - file_psnr
        residual = agreement - convert_mse_to_psnr(residual_mse)
    return OutputMetrics(
        pictures=set_name,
        capture=baseline_psnr,
        pytorch=pytorch_psnr,
        file=file_psnr,
        loss=psnr_drop,
        agreement=agreement,
        residual=residual,
        largest_error=float(np.max(largest_errors)),
        colour_shift=(red, green, blue),
    )


def _compare_output(case: "VerificationCase", output: np.ndarray) -> tuple[float, list[float]]:
    """Return the largest error of `output`, and the statistics that `compute_output_metrics` averages over cases."""
    expected = case.expected
    if output.shape != expected.shape:
        raise ModelError(f"the output has the shape {output.shape}, expected {expected.shape}")
    error = output - expected
    largest_error = np.maximum(error.max(), -error.min())
    # Summing over rows in float32 first is fast, and accurate enough.
    channel_means = error.sum(0).sum(0, np.float64) * 3 / error.size
    del error
    baseline = case.baseline
    ground_truth = case.ground_truth
    strip_mses = []
    row_counts = []
    for top in range(0, len(output), _STRIP_ROW_COUNT):
        rows = np.s_[top : top + _STRIP_ROW_COUNT]
        mses = [compute_mse(image[rows], expected[rows]) for image in (output, baseline)]
        if ground_truth is not None:
            mses += [compute_mse(np.rint(image[rows]), ground_truth[rows]) for image in (baseline, expected, output)]
        strip_mses.append(mses)
        row_counts.append(len(output[rows]))
    mses = list(np.average(strip_mses, 0, row_counts))
    if ground_truth is not None and (mask := case.face_mask) is not None:
        mses[2:] = [compute_mse(np.rint(image[mask]), ground_truth[mask]) for image in (baseline, expected, output)]
    return largest_error, [*channel_means, *mses]


def find_stress_failure(metrics: OutputMetrics, thresholds: Thresholds, signature: Signature) -> str | None:
    """Return a message for the first of `thresholds` that the `metrics` of a stress image miss, or None.

    The comparison is with the unclipped float network. Only a `signature` that restores has a limit on the PSNR drop.
    """
    subject = f"on the stress image '{metrics.pictures}'"
    min_agreement = thresholds.min_stress_agreement_db
    if metrics.pytorch is not None and thresholds.psnr_cap < math.inf:
        min_agreement = min(min_agreement, metrics.pytorch + MIN_RESIDUAL_DB)
    if not math.isfinite(metrics.agreement):
        return f"the output is not finite {subject}"
    if metrics.agreement < min_agreement:
        return _format_agreement_failure(metrics, subject, min_agreement)
    if signature.restores and (metrics.capped_loss or 0) > MAX_STRESS_PSNR_DROP:
        return f"the PSNR drop is {metrics.capped_loss:.2f} dB {subject}, expected at most {MAX_STRESS_PSNR_DROP}"
    return None


def find_threshold_failure(metrics: OutputMetrics, thresholds: Thresholds, signature: Signature) -> str | None:
    """Return a message for the first of `thresholds` that the `metrics` of a set of pairs miss, or None.

    `signature` selects the limits that apply to the network's purpose.
    """
    assert metrics.capture is not None and metrics.pytorch is not None and metrics.file is not None
    assert metrics.residual is not None
    subject = f"on the {metrics.pictures} images"
    if not math.isfinite(metrics.agreement):
        return f"the output is not finite {subject}"

    min_agreement = thresholds.min_agreement_db
    if not signature.restores:
        min_agreement = max(min_agreement, MIN_DEGRADATION_AGREEMENT_DB)
    if metrics.agreement < min_agreement:
        return _format_agreement_failure(metrics, subject, min_agreement)

    psnr_drop = compute_psnr_drop(metrics.pytorch, metrics.file, thresholds.psnr_cap)
    if signature.restores and psnr_drop > thresholds.max_psnr_drop_db:
        return f"the PSNR drop is {psnr_drop:.2f} dB {subject}, expected at most {thresholds.max_psnr_drop_db}"

    max_error_mse = _convert_psnr_to_mse(metrics.agreement - metrics.residual + MIN_RESIDUAL_DB)
    if _convert_psnr_to_mse(metrics.agreement) > max_error_mse + _ROUNDING_MSE_ALLOWANCE:
        return (
            f"the residual-to-error ratio is {metrics.residual:.1f} dB {subject}, expected at least {MIN_RESIDUAL_DB}"
        )

    shift = max(metrics.colour_shift, key=abs)
    if abs(shift) > thresholds.max_color_shift:
        channel = ("red", "green", "blue")[metrics.colour_shift.index(shift)]
        return (
            f"the {channel} channel is shifted by {shift:+.2f} code values {subject}, "
            f"expected at most {thresholds.max_color_shift}"
        )

    # A refining network's baseline is another network's output, which it improves only on faces.
    if signature.refines and metrics.pictures == SIMULATED_SET and metrics.file < metrics.capture + MIN_FACE_GAIN_DB:
        return (
            f"the file does not improve the eyes, nose and mouth {subject}: the PSNR is {metrics.file:.2f} dB, "
            f"expected at least {MIN_FACE_GAIN_DB} dB more than the {metrics.capture:.2f} of {signature.refines}"
        )
    if not signature.refines and metrics.file <= metrics.capture:
        return (
            f"the file does not improve its input {subject}: "
            f"the PSNR is {metrics.file:.2f} dB, expected more than {metrics.capture:.2f}"
        )
    return None


def find_failure_cause(case: "VerificationCase", output: np.ndarray) -> str | None:
    """Return a message if the failed `output` for `case` is the input, is constant, or has swapped channels."""
    expected = case.expected
    error_mse = compute_mse(output, expected)
    if compute_mse(output, case.baseline) < min(error_mse / _IDENTITY_ERROR_RATIO, 1):
        return "the file is an identity graph: it returns its input unchanged"
    if np.ptp(output) < 1 < np.ptp(expected):
        return "the output is black" if output.max() < 1 else "the output is constant"
    mse_by_order = {order: compute_mse(output, expected[..., order]) for order in permutations(range(3))}
    best_order = min(mse_by_order, key=mse_by_order.__getitem__)
    if mse_by_order[best_order] < error_mse / _CHANNEL_SWAP_ERROR_RATIO:
        order_name = "".join("RGB"[channel] for channel in best_order)
        return f"the colour channels are swapped: the output is {order_name}, expected RGB"
    return None


def _format_agreement_failure(metrics: OutputMetrics, subject: str, min_agreement: float) -> str:
    return f"the agreement with PyTorch is {metrics.agreement:.1f} dB {subject}, expected at least {min_agreement:.1f}"


def _convert_psnr_to_mse(psnr: float) -> float:
    return float(255**2 * 10 ** (-psnr / 10))
