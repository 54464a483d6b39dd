"""Sizes, and the sensor ROI that a frame's size implies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from underglass import UnderglassError
from underglass.core.geometry import Size, resolve_sensor_roi

SENSOR = Size(2048, 1024)


@pytest.mark.parametrize("text", ["1920x1080", " 1920 X 1080", "1920\u00d71080"])
def test_size_parses_common_spellings(text):
    assert Size.parse(text) == (1920, 1080)


@given(st.integers(64, 9000), st.integers(64, 9000), st.floats(0.1, 1.5))
def test_scaled_sensor_is_recognized_despite_rounding(width, height, scale):
    frame = Size(round(width * scale), round(height * scale))
    assert resolve_sensor_roi(frame, Size(width, height)).kind == "whole"


def test_stated_window_is_never_scaled():
    sensor_roi = resolve_sensor_roi(Size(1024, 512), SENSOR, (100, 50))
    assert (sensor_roi.kind, sensor_roi.scale, sensor_roi.corner) == ("window", 1, (100, 50))


@pytest.mark.parametrize("corner", [(-1, 0), (1025, 0), (0, 513)])
def test_window_outside_the_sensor_is_rejected(corner):
    with pytest.raises(UnderglassError, match=f"1024x512 window at {corner[0]},{corner[1]} .* 2048x1024"):
        resolve_sensor_roi(Size(1024, 512), SENSOR, corner)


@pytest.mark.parametrize(
    ("frame", "corner", "extent"),
    [
        ((1920, 1080), (114, 0), (1820, 1024)),
        ((854, 480), (113, 0), (1822, 1024)),
        ((960, 720), (341, 0), (1365, 1024)),
        ((4032, 3024), (341, 0), (1365, 1024)),
        ((720, 720), (512, 0), (1024, 1024)),
        ((1600, 720), (0, 51), (2048, 922)),
        ((2100, 700), (0, 170), (2048, 683)),
    ],
)
def test_camera_formats_are_center_crops(frame, corner, extent):
    sensor_roi = resolve_sensor_roi(Size(*frame), SENSOR)
    assert (sensor_roi.kind, sensor_roi.corner, sensor_roi.extent) == ("region", corner, extent)


@given(st.integers(1, 6000), st.integers(1, 6000))
def test_inferred_roi_never_exceeds_the_sensor(width, height):
    sensor_roi = resolve_sensor_roi(Size(width, height), SENSOR)
    left, top = sensor_roi.corner
    assert left + sensor_roi.covered_size.width <= SENSOR.width
    assert top + sensor_roi.covered_size.height <= SENSOR.height


@pytest.mark.parametrize(
    ("frame", "window", "expected"),
    [
        ((2048, 1024), None, "the whole sensor"),
        ((1200, 600), None, "the sensor scaled by 0.586"),
        ((1920, 1080), None, "the 1820x1024 region at 114,0 of the sensor, scaled by 1.05"),
        ((543, 337), (700, 300), "a window at 700,300"),
        ((543, 337), None, "a window at an unknown place on the 2048x1024 sensor: mean correction"),
    ],
)
def test_serialized_roi_is_the_text_that_released_files_store(frame, window, expected):
    assert resolve_sensor_roi(Size(*frame), SENSOR, window).serialize() == expected
