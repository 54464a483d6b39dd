"""The mapping between a stored frame and the sensor: position, scale, rotation and mirroring.

`Framing` is what the caller states. `SensorView` is the result for one frame size, with everything else inferred.
"""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from .errors import ImageError
from .geometry import (
    CropOrigin,
    Region,
    SensorRoi,
    Size,
    has_same_aspect_ratio,
    is_center_crop,
    is_transposed,
    resolve_sensor_roi,
)

Rotation = Literal["cw", "ccw", "180", "no"]
"""How a frame's pixels were rotated after they left the sensor. `cw` and `ccw` are by 90 degrees."""
_ROT90_COUNTS: dict[Rotation, int] = {"no": 0, "ccw": 1, "180": 2, "cw": 3}
_SIDE_SWAPPING_ROTATIONS = ("cw", "ccw")


@dataclass(frozen=True)
class Framing:
    """The options `--window`, `--region`, `--rotated` and `--mirrored`. A None is inferred from the frame's size.

    Attributes:
        window: The sensor position of an unscaled crop.
        region: The sensor pixels that a scaled frame shows.
        rotated: The rotation of the stored pixels relative to the sensor.
        mirrored: Whether left and right were swapped after the rotation, as in a selfie that is saved as previewed.

    Raises:
        ImageError: `rotated` is not a `Rotation`.
    """

    window: CropOrigin | None = None
    region: Region | None = None
    rotated: Rotation | None = None
    mirrored: bool = False

    def __post_init__(self) -> None:
        if self.rotated is not None and self.rotated not in get_args(Rotation):
            raise ImageError(f"unknown rotation {self.rotated!r}; expected one of {', '.join(get_args(Rotation))}")

    @property
    def has_position(self) -> bool:
        """Whether `window` or `region` is stated."""
        return self.window is not None or self.region is not None

    def with_video_defaults(self) -> "Framing":
        """Return this framing for a video, which is a centre crop unless a position is stated."""
        return self if self.has_position else replace(self, region="center")

    def with_aligned_face_defaults(self) -> "Framing":
        """Return this framing for an aligned face, which is an unscaled window unless a position is stated."""
        return self if self.has_position else replace(self, window="unknown")

    def resolve_view(self, frame: Size, sensor: Size) -> "SensorView":
        """Return how a frame of the stored size `frame` maps to a sensor of the size `sensor`.

        Raises:
            ImageError: The frame is evidently rotated by 90 degrees, and `rotated` does not give the direction.
            UnderglassError: `window` or `region` does not fit the frame or the sensor.
        """
        rotation = self._resolve_rotation(frame, sensor)
        if rotation in _SIDE_SWAPPING_ROTATIONS:
            frame = frame.swap_sides()
        return SensorView(resolve_sensor_roi(frame, sensor, self.window, self.region), rotation, self.mirrored)

    def is_rotated(self, frame: Size, sensor: Size) -> bool:
        """Return whether `frame` is the size of a camera's frame that is rotated by 90 degrees against `sensor`."""
        return self._is_camera_frame(frame.swap_sides(), sensor) and is_transposed(frame, self._get_extent(sensor))

    def _resolve_rotation(self, frame: Size, sensor: Size) -> Rotation:
        if self.rotated is None:
            if self.is_rotated(frame, sensor):
                raise ImageError(
                    f"the {frame} frame is rotated by 90 degrees against the {sensor} sensor, and the blur and shading "
                    "depend on the direction; pass --rotated cw or ccw, or --rotated no if it is not rotated"
                )
            return "no"
        # A directory mixes portraits with landscapes, and a 90-degree rotation can apply to only one of the two.
        has_sensor_orientation = self.is_rotated(frame.swap_sides(), sensor)
        if has_sensor_orientation and self.rotated in _SIDE_SWAPPING_ROTATIONS:
            return "no"
        return self.rotated

    def _is_camera_frame(self, frame: Size, sensor: Size) -> bool:
        """Return whether `frame` would be read as a scaled part of the sensor. A window has no usual orientation."""
        if self.has_position:
            return self.region is not None
        if has_same_aspect_ratio(frame, sensor) or is_center_crop(frame, sensor):
            return True
        return frame.height > sensor.width or frame.width > sensor.height

    def _get_extent(self, sensor: Size) -> Size:
        if self.region is None or self.region == "center":
            return sensor
        _, _, width, height = self.region
        return Size(width, height)


@dataclass(frozen=True)
class SensorView:
    """How one frame maps to the sensor.

    Attributes:
        sensor_roi: The part of the sensor that the frame shows, in the sensor's orientation.
        rotation: The rotation of the stored pixels relative to the sensor.
        mirrored: Whether left and right were swapped after the rotation.
    """

    sensor_roi: SensorRoi
    rotation: Rotation
    mirrored: bool

    def to_sensor(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of the stored (H, W, C) `pixels` in the sensor's orientation."""
        if self.mirrored:
            pixels = pixels[:, ::-1]
        return np.rot90(pixels, -_ROT90_COUNTS[self.rotation])

    def from_sensor(self, pixels: np.ndarray) -> np.ndarray:
        """Return the (H, W, C) `pixels` in the stored orientation, as a contiguous array. It inverts `to_sensor`."""
        pixels = np.rot90(pixels, _ROT90_COUNTS[self.rotation])
        if self.mirrored:
            pixels = pixels[:, ::-1]
        return np.ascontiguousarray(pixels)
