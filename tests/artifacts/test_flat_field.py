"""The conditioning maps that a flat field gives for a sensor ROI."""

import numpy as np
import pytest

from underglass.artifacts.flat_field import GAIN_GRID, GHOST_GRID, FlatField
from underglass.artifacts.signature import Signature
from underglass.core.geometry import Size, resolve_sensor_roi

SIGNATURE = Signature((), (), 64, "capture", ("gain", "offset"), purpose="image_restoration")
SENSOR = Size(2048, 1024)


def compute_gain(x):
    return 0.8 + 0.4 * x / SENSOR.width


def compute_offset(y):
    return 0.03 * y / SENSOR.height


def get_cell_centers(cell_count, length):
    return (np.arange(cell_count) + 0.5) * length / cell_count


@pytest.mark.parametrize(
    ("frame", "corner", "scale"),
    [
        ((2048, 1024), (0, 0), 1),
        ((1200, 600), (0, 0), 1200 / 2048),
        ((543, 337), (700, 300), 1),
        ((640, 360), (200, 100), 0.5),
    ],
)
def test_maps_invert_the_flat_field_of_the_covered_region(frame, corner, scale):
    gain = np.broadcast_to(compute_gain(get_cell_centers(GAIN_GRID[1], SENSOR.width)), (3, *GAIN_GRID))
    offset = np.broadcast_to(compute_offset(get_cell_centers(GHOST_GRID[0], SENSOR.height))[:, None], (3, *GHOST_GRID))
    frame = Size(*frame)
    left, top = corner
    region = (left, top, round(frame.width / scale), round(frame.height / scale))
    sensor_roi = resolve_sensor_roi(frame, SENSOR, region=region)
    maps = FlatField(gain, offset, "linear").build_conditioning_maps(sensor_roi, SIGNATURE)

    width, height = frame.pad_to_multiple(64)
    x = (left + get_cell_centers(GAIN_GRID[1], width) / scale).clip(max=SENSOR.width)
    np.testing.assert_allclose(maps["gain"][0, 5, :, 7], 1 / compute_gain(x) - 1, atol=1e-3)
    y = (top + get_cell_centers(GHOST_GRID[0], height) / scale).clip(max=SENSOR.height)
    first_column_gain = compute_gain(left + get_cell_centers(GHOST_GRID[1], width)[0] / scale)
    np.testing.assert_allclose(maps["offset"][0, :, 0].mean(1), -compute_offset(y) / first_column_gain, atol=4e-4)


def test_window_at_an_unknown_position_gets_the_mean_correction():
    rng = np.random.default_rng(0)
    flat_field = FlatField(rng.uniform(1, 1.5, (3, *GAIN_GRID)), rng.uniform(0, 0.1, (3, *GHOST_GRID)), "linear")
    maps = flat_field.build_conditioning_maps(resolve_sensor_roi(Size(543, 337), SENSOR), SIGNATURE)
    np.testing.assert_allclose(maps["gain"], 1 / 1.25 - 1, atol=3e-3)
    np.testing.assert_allclose(maps["offset"].mean(3), -0.05 / 1.25, atol=1e-3)
