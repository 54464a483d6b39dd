"""Resizing and padding frames whose scale or size the network is not trained for."""

import numpy as np
import pytest
from PIL import Image

from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.runtime.scale_adapter import run_at_trained_scale
from underglass.tests.runtime.sample_inputs import create_8_bit_image

SCALE_RANGE = (0.5, 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_residual_of_an_enlarged_frame_is_resized_without_band_seams(dtype):
    frame = Size(1400, 700)
    sensor = Size(200, 100)
    pixels = create_8_bit_image(*frame).astype(dtype)
    residual = create_8_bit_image(*sensor)[::-1].astype(dtype) // 2
    sensor_roi = resolve_sensor_roi(frame, sensor)
    actual = run_at_trained_scale(lambda resized, _: resized + residual, pixels, sensor_roi, SCALE_RANGE)
    enlarged_residual = np.asarray(Image.fromarray(residual[..., 1].astype(np.float32)).resize(frame))
    np.testing.assert_allclose(actual[..., 1], (pixels[..., 1] + enlarged_residual).clip(0), atol=0.51)


@pytest.mark.parametrize(
    ("frame", "is_exported_size", "expected_inference_size"),
    [
        pytest.param((400, 200), False, (400, 200), id="sensor_scale"),
        pytest.param((200, 100), False, (400, 200), id="half_scale"),
        pytest.param((200, 100), True, (200, 100), id="exported_half_scale"),
        pytest.param((40, 20), True, (200, 100), id="exported_untrained_scale"),
        pytest.param((300, 50), False, (300, 258), id="narrow_window"),
        pytest.param((300, 50), True, (300, 50), id="exported_narrow_window"),
    ],
)
def test_network_runs_at_the_expected_size(frame, is_exported_size, expected_inference_size):
    inference_sizes = []

    def run_identity(pixels, sensor_roi):
        assert sensor_roi.frame == Size.from_shape(pixels.shape)
        inference_sizes.append(sensor_roi.frame)
        return pixels

    pixels = create_8_bit_image(*frame)
    sensor_roi = resolve_sensor_roi(Size(*frame), Size(400, 200))
    actual = run_at_trained_scale(run_identity, pixels, sensor_roi, SCALE_RANGE, is_exported_size)
    assert inference_sizes == [expected_inference_size]
    np.testing.assert_array_equal(actual, pixels)
