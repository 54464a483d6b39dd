"""The storage that bounds the memory of verification does not change its results. Lowered limits activate it."""

import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

import underglass
from underglass.core import spill
from underglass.export.verification import error_attribution
from underglass.export.verification.cases import CompactArray
from underglass.export.verification.numerics import compute_output_metrics
from underglass.tests.export.helpers import PREVIEW_SIZE, build_graph, save_graph

FLOAT_IMAGE_BYTES = PREVIEW_SIZE.pixel_count * 3 * 4


@pytest.fixture(autouse=True)
def temporary_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lower_limits(monkeypatch):
    """A function that makes verification treat a frame of `PREVIEW_SIZE` as a large one."""

    def apply_limits():
        monkeypatch.setattr(spill, "MAX_RESIDENT_BYTES", FLOAT_IMAGE_BYTES // 10)
        monkeypatch.setattr(error_attribution, "MAX_RESIDENT_ELEMENTS", 0)
        monkeypatch.setattr(error_attribution, "MAX_GROUP_BYTES", 2 * FLOAT_IMAGE_BYTES)

    return apply_limits


@pytest.mark.parametrize("extra_value", [0, 0.5, -1 / 255, 256 / 255, np.nan, np.inf])
def test_compact_array_loses_nothing(extra_value):
    values = np.append(np.arange(256, dtype=np.float32) / 255, np.float32(extra_value))
    compact = CompactArray(values, 255)
    np.testing.assert_array_equal(compact.load(), values, strict=True)
    np.testing.assert_array_equal(compact.load_code_values(), 255 * values, strict=True)


def test_metrics_from_strips_equal_those_of_the_whole_image():
    """The last strip is shorter, and the error grows with the row index."""
    rng = np.random.default_rng(0)
    baseline, expected, ground_truth = rng.uniform(0, 255, (3, 70, 9, 3)).astype(np.float32)
    output = expected + np.arange(70, dtype=np.float32)[:, None, None]
    case = SimpleNamespace(baseline=baseline, expected=expected, ground_truth=ground_truth, face_mask=None)
    metrics = compute_output_metrics("test", [case], [output])
    compute_psnr = partial(peak_signal_noise_ratio, data_range=255)
    assert metrics.agreement == pytest.approx(compute_psnr(expected, output))
    assert metrics.residual == pytest.approx(compute_psnr(expected, output) - compute_psnr(expected, baseline))
    expected_psnrs = [compute_psnr(ground_truth, np.rint(image)) for image in (baseline, expected, output)]
    assert [metrics.capture, metrics.pytorch, metrics.file] == pytest.approx(expected_psnrs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "file_name"), [("int8", "file.tflite"), ("fp16", "file.tflite"), ("int8", "file.onnx")]
)
def test_large_frame_has_the_same_metrics_and_diagnosis(single_test_image, lower_limits, precision, file_name):
    save_graph(build_graph(precision), file_name)
    expected = underglass.verify(file_name)
    lower_limits()
    actual = underglass.verify(file_name)
    assert (actual.runs, actual.peak, actual.faults) == (expected.runs, expected.peak, [])
    assert len(expected.layers) > 20
    assert actual.layers == pytest.approx(expected.layers, abs=0.002)


@pytest.mark.slow
def test_arrays_of_only_one_test_image_are_in_memory(lower_limits):
    """The 10 test images have 40 float arrays. NumPy reports its allocations to `tracemalloc`."""
    file_name = save_graph(build_graph("int8"))
    # The first run fills the caches of modules and simulated pairs.
    underglass.verify(file_name)
    lower_limits()
    tracemalloc.start()
    try:
        underglass.verify(file_name)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 16 * FLOAT_IMAGE_BYTES
