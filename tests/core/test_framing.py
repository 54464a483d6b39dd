"""Inferring a frame's position and rotation from its size and the stated options."""

import pytest

from underglass import UnderglassError
from underglass.core.framing import Framing
from underglass.core.geometry import Size

SENSOR = Size(2048, 1024)


@pytest.mark.parametrize("frame", [(543, 337), (2048, 1000), (512, 512), (256, 256), (100, 230)])
def test_size_that_is_no_camera_format_is_a_window_except_in_a_video(frame):
    assert Framing().resolve_view(Size(*frame), SENSOR).sensor_roi.kind == "unknown"
    assert Framing(rotated="no").with_video_defaults().resolve_view(Size(*frame), SENSOR).sensor_roi.kind == "region"


@pytest.mark.parametrize("frame", [(1080, 1920), (480, 854), (720, 960), (512, 1024), (700, 1100)])
def test_portrait_frame_requires_the_direction_of_its_rotation(frame):
    with pytest.raises(UnderglassError, match="--rotated cw or ccw"):
        Framing().resolve_view(Size(*frame), SENSOR)
    assert Framing(rotated="cw").resolve_view(Size(*frame), SENSOR).sensor_roi.frame == frame[::-1]
    assert Framing(rotated="cw").resolve_view(Size(*frame[::-1]), SENSOR).rotation == "no"


def test_stated_window_is_not_taken_to_be_rotated():
    assert Framing(window=(0, 0)).resolve_view(Size(512, 1024), SENSOR).rotation == "no"
    assert Framing(rotated="no").resolve_view(Size(512, 1024), SENSOR).sensor_roi.kind == "unknown"


def test_square_sensor_is_rotated_only_as_stated():
    sensor = Size(1000, 1000)
    assert Framing().resolve_view(Size(600, 900), sensor).rotation == "no"
    assert Framing(rotated="cw").resolve_view(sensor, sensor).rotation == "cw"
