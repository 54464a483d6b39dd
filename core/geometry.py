"""Image sizes, and the region of interest (ROI) of the sensor that a frame shows.

A panel's blur and shading vary over the sensor, so restoring a frame needs its position and scale. A frame is the full
sensor or a *region* of it, both at any scale, or a *window*: an unscaled crop, as the option `--window` states it.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .errors import UnderglassError

MAX_FRAME_PIXELS = 250_000_000
CAMERA_ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 16 / 10, 5 / 3, 848 / 480, 16 / 9, 2, 19.5 / 9, 20 / 9, 21 / 9)
"""The long side over the short side, in the formats that phone cameras offer."""
MAX_SQUARE_WINDOW_SIDE = 512
"""A square up to this side is an aligned face or a patch. A camera's square photos are larger."""
_REGION_ASPECT_TOLERANCE = 0.02
"""The relative difference that is allowed between the aspect ratios of a frame and of its stated region."""

CropOrigin = tuple[int, int] | Literal["unknown"]
"""The sensor column and row of a window's top left pixel."""
Region = tuple[int, int, int, int] | Literal["center"]
"""The left, top, width and height of the sensor pixels that a frame shows at any scale. `center` is the largest
centred region with the frame's aspect ratio."""


class Size(NamedTuple):
    """A width and a height in pixels. Its `str` is WxH."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @classmethod
    def parse(cls, text: str) -> "Size":
        """Return the size that `text` states as WxH. Raises `UnderglassError` for any other text."""
        match = re.fullmatch(r"\s*(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})\s*", text)
        if not match:
            raise UnderglassError(f"{text!r} is not a size; expected WxH, as in 1920x1080")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Size":
        """Return the size of an array whose `shape` is (H, W, ...)."""
        return cls(int(shape[1]), int(shape[0]))

    @property
    def pixel_count(self) -> int:
        """The area."""
        return self.width * self.height

    def pad_to_multiple(self, multiple: int) -> "Size":
        """Return this size with each side rounded up to a multiple of `multiple`."""
        return Size(self.width + -self.width % multiple, self.height + -self.height % multiple)

    def swap_sides(self) -> "Size":
        """Return the size after a rotation by 90 degrees."""
        return Size(self.height, self.width)


@dataclass(frozen=True)
class SensorRoi:
    """The part of the sensor that a frame shows.

    The field names and the values of `kind` are stored in exported files and printed by `--json`.

    Attributes:
        sensor: The sensor's size.
        frame: The frame's size.
        kind: `whole` is the full sensor and `region` a part of it, both at any scale. `window` is an unscaled crop at
            a known position, and `unknown` one at an unknown position, which gets the sensor's mean correction.
        corner: The sensor column and row of the top left pixel of a `region` or a `window`.
        extent: The size of a `region` in sensor pixels.
    """

    sensor: Size
    frame: Size
    kind: Literal["whole", "region", "window", "unknown"]
    corner: tuple[int, int] = (0, 0)
    extent: Size | None = None

    @property
    def covered_size(self) -> Size:
        """The size of the frame in sensor pixels."""
        if self.kind == "whole":
            return self.sensor
        return self.extent or self.frame

    @property
    def scale(self) -> float:
        """The number of frame pixels per sensor pixel, along one axis."""
        return self.frame.width / self.covered_size.width

    def is_within_scales(self, scale_range: tuple[float, float]) -> bool:
        """Return whether the scale lies in `scale_range`, allowing one pixel for the rounding of the frame's width."""
        min_width = scale_range[0] * self.covered_size.width
        max_width = scale_range[1] * self.covered_size.width
        return min_width - 1 < self.frame.width < max_width + 1

    def with_scale(self, scale: float) -> "SensorRoi":
        """Return the ROI of the same `whole` or `region` in a frame that is resized to `scale`."""
        width = max(1, round(self.covered_size.width * scale))
        height = max(1, round(self.covered_size.height * scale))
        return replace(self, frame=Size(width, height))

    def serialize(self) -> str:
        """Return the text that exported files store under the metadata key `placement`.

        It is part of the file format, since earlier releases compare it to decide whether to reshape a file.
        """
        left, top = self.corner
        if self.kind == "window":
            return f"a window at {left},{top}"
        if self.kind == "unknown":
            return f"a window at an unknown place on the {self.sensor} sensor: mean correction"
        if self.kind == "region":
            return f"the {self.extent} region at {left},{top} of the sensor, scaled by {self.scale:.3g}"
        if self.frame == self.sensor:
            return "the whole sensor"
        return f"the sensor scaled by {self.scale:.3g}"

    def __str__(self) -> str:
        """Return a description for display. Nothing stores or parses it."""
        if self.kind == "unknown":
            return f"a window at an unknown position on the {self.sensor} sensor, with the mean flat-field correction"
        if self.kind == "whole" and self.frame == self.sensor:
            return "the full sensor"
        return self.serialize()


def resolve_sensor_roi(
    frame: Size, sensor: Size, window: CropOrigin | None = None, region: Region | None = None
) -> SensorRoi:
    """Return the part of the sensor that a frame shows.

    Without `window` and `region`, a frame with the sensor's aspect ratio is the full sensor, a frame for which
    `is_center_crop` holds is a scaled centre crop, and any other is a window at an unknown position.

    Args:
        frame: The frame's size, in the sensor's orientation.
        sensor: The sensor's size.
        window: The position of an unscaled frame.
        region: The sensor pixels that a scaled frame shows.

    Raises:
        UnderglassError: `frame` is empty or too large, both `window` and `region` are given, or one of them does not
            fit the frame or the sensor.
    """
    if min(frame) < 1 or frame.pixel_count > MAX_FRAME_PIXELS:
        raise UnderglassError(f"the size {frame} is not between 1x1 and {MAX_FRAME_PIXELS // 10**6} megapixels")
    if window is not None and region is not None:
        raise UnderglassError("--window states an unscaled crop and --region a scaled one; pass only one of them")
    if window is not None:
        return _resolve_window(frame, sensor, window)
    if region is None and not has_same_aspect_ratio(frame, sensor) and not is_center_crop(frame, sensor):
        return SensorRoi(sensor, frame, "unknown")
    return _resolve_region(frame, sensor, region or "center")


def has_same_aspect_ratio(frame: Size, sensor: Size) -> bool:
    """Return whether `frame` has the aspect ratio of `sensor` to within a pixel, since scaling rounds each side."""
    return abs(frame.width * sensor.height - frame.height * sensor.width) < max(sensor)


def is_transposed(frame: Size, sensor: Size) -> bool:
    """Return whether one of `frame` and `sensor` is a portrait and the other a landscape."""
    return (frame.width - frame.height) * (sensor.width - sensor.height) < 0


def is_center_crop(frame: Size, sensor: Size) -> bool:
    """Return whether `frame` exceeds `sensor`, or has a camera's aspect ratio in the sensor's orientation."""
    if frame.width > sensor.width or frame.height > sensor.height:
        return True
    if is_transposed(frame, sensor) or frame.width == frame.height <= MAX_SQUARE_WINDOW_SIDE:
        return False
    return any(abs(max(frame) / ratio - min(frame)) < 1 for ratio in CAMERA_ASPECT_RATIOS)


def get_center_region(frame: Size, sensor: Size) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the largest centred region of `sensor` with `frame`'s aspect ratio."""
    if has_same_aspect_ratio(frame, sensor):
        return 0, 0, sensor.width, sensor.height
    scale = max(frame.width / sensor.width, frame.height / sensor.height)
    width = max(1, round(frame.width / scale))
    height = max(1, round(frame.height / scale))
    return (sensor.width - width) // 2, (sensor.height - height) // 2, width, height


def _resolve_window(frame: Size, sensor: Size, window: CropOrigin) -> SensorRoi:
    if window == "unknown":
        return SensorRoi(sensor, frame, "whole" if frame == sensor else "unknown")
    left, top = window
    if not _is_inside_sensor((left, top), frame, sensor):
        raise UnderglassError(f"a {frame} window at {left},{top} does not lie on the {sensor} sensor; correct --window")
    return SensorRoi(sensor, frame, "whole" if frame == sensor else "window", (left, top))


def _resolve_region(frame: Size, sensor: Size, region: Region) -> SensorRoi:
    left, top, width, height = get_center_region(frame, sensor) if region == "center" else region
    extent = Size(width, height)
    if not _is_inside_sensor((left, top), extent, sensor):
        raise UnderglassError(
            f"the {extent} region at {left},{top} does not lie on the {sensor} sensor; correct --region"
        )
    aspect_error = abs(frame.width * height / (frame.height * width) - 1)
    if region != "center" and aspect_error > _REGION_ASPECT_TOLERANCE and not has_same_aspect_ratio(frame, extent):
        raise UnderglassError(
            f"the {frame} frame does not have the aspect ratio of the {extent} region; "
            "state --region in sensor pixels and in the sensor's orientation"
        )
    if extent == sensor:
        return SensorRoi(sensor, frame, "whole")
    return SensorRoi(sensor, frame, "region", (left, top), extent)


def _is_inside_sensor(corner: tuple[int, int], size: Size, sensor: Size) -> bool:
    return all(0 <= start < start + side <= limit for start, side, limit in zip(corner, size, sensor, strict=True))
