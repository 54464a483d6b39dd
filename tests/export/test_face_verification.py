"""A face network is verified on faces."""

import pytest

from underglass.export.conversion.source import ExportSource
from underglass.export.verification.numerics import compute_output_metrics, find_threshold_failure
from underglass.export.verification.reference import FloatReference
from underglass.export.verification.thresholds import THRESHOLDS
from underglass.tests.export.helpers import TOLED


@pytest.mark.slow
@pytest.mark.parametrize("is_identity", [False, True])
def test_exact_export_passes_only_if_the_network_improves_faces(is_identity, single_test_image):
    source = ExportSource(TOLED, "dgformer")
    if is_identity:
        source.network.head.weight.zero_()
        source.network.head.bias.zero_()
    cases = FloatReference(source).image_sets["simulated"]
    metrics = compute_output_metrics("simulated", cases, [case.expected + 0.001 for case in cases])
    failure = find_threshold_failure(metrics, THRESHOLDS["fp32"], source.signature)
    if is_identity:
        assert "does not improve the eyes, nose and mouth" in failure
    else:
        assert failure is None
