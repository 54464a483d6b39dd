"""Each threshold of verification, on given metrics and without any weights."""

import math
from dataclasses import replace

import pytest

from underglass.artifacts.signature import CAPTURE, RESTORED, Signature
from underglass.export.verification.numerics import OutputMetrics, find_stress_failure, find_threshold_failure
from underglass.export.verification.thresholds import THRESHOLDS

RESTORER = Signature((CAPTURE,), (RESTORED,), multiple=1, baseline=CAPTURE.name, purpose="image_restoration")
PASSING_METRICS = OutputMetrics(
    pictures="test",
    capture=27,
    pytorch=35,
    file=34.9,
    loss=0.1,
    agreement=45,
    residual=17,
    largest_error=5,
    colour_shift=(0, 0, 0),
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"agreement": math.nan}, "not finite"),
        ({"agreement": 37.9}, "agreement with PyTorch is 37.9 dB"),
        ({"file": 34.7}, "PSNR drop is 0.30 dB"),
        ({"residual": 5}, "residual-to-error ratio is 5.0 dB"),
        ({"colour_shift": (0, -1.6, 0)}, "green channel is shifted by -1.60"),
        ({"capture": 34.9}, "does not improve its input"),
    ],
)
def test_missed_threshold_is_named(changes, expected):
    assert expected in find_threshold_failure(replace(PASSING_METRICS, **changes), THRESHOLDS["int8"], RESTORER)


@pytest.mark.parametrize(
    "changes",
    [{}, {"pytorch": 45, "file": 39.8}, {"agreement": 58, "residual": 0}],
    ids=["typical", "drop above the PSNR cap", "error of 8-bit rounding"],
)
def test_metrics_within_the_thresholds_pass(changes):
    assert find_threshold_failure(replace(PASSING_METRICS, **changes), THRESHOLDS["int8"], RESTORER) is None


def test_degradation_network_needs_more_agreement_and_has_no_drop_limit():
    degrader = replace(RESTORER, purpose="degradation")
    assert find_threshold_failure(replace(PASSING_METRICS, file=30), THRESHOLDS["int8"], degrader) is None
    assert "at least 40" in find_threshold_failure(replace(PASSING_METRICS, agreement=39), THRESHOLDS["int8"], degrader)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"agreement": 34}, "expected at least 35.0"),
        ({"pytorch": 20, "file": 20, "agreement": 25}, "expected at least 26.0"),
        ({"file": 34.3}, "PSNR drop is 0.70 dB"),
    ],
)
def test_missed_stress_threshold_is_named(changes, expected):
    assert expected in find_stress_failure(replace(PASSING_METRICS, **changes), THRESHOLDS["int8"], RESTORER)
