"""Random resizing and cropping of full-sensor frames, as a phone's camera pipeline delivers them.

Each result comes with its `SensorRoi`: the part of the sensor that it shows, and at which scale.
"""

from math import ceil

import numpy as np
from torch.nn import functional as F

from ...artifacts.signature import Signature
from ...core.geometry import CAMERA_ASPECT_RATIOS, SensorRoi, Size, get_center_region, resolve_sensor_roi
from ...model.tensors import round_to_8_bits
from ...synthesis.samples import Sample

_MAX_COMMON_SCALE = 1.125
_LARGE_SCALE_PROBABILITY = 0.1
_PRESET_SCALE_PROBABILITY = 0.25

_ASPECT_RATIO_CROP_PROBABILITY = 0.65
_COMMON_ASPECT_RATIOS = (16 / 9, 4 / 3)
_COMMON_ASPECT_RATIO_PROBABILITY = 0.7
_DIGITAL_ZOOM_PROBABILITY = 0.1
_DIGITAL_ZOOM_RANGE = (1, 2)
_MAX_PIXEL_RATIO = 1.5
"""An enlarged frame is cropped to this multiple of the sensor's pixel count, which bounds the memory of a step."""

_CROP_SIDE_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 4, 1 / 2, 1 / 2, 3 / 4, 7 / 8, 1)
_MIN_CROP_SIDE = 32
_SQUARE_CROP_PROBABILITY = 0.3
_KNOWN_ORIGIN_PROBABILITY = 0.3
_TOTAL_CROP_AREA_FRACTION = 0.25
"""Small crops at unknown positions are batched until they add up to this fraction of the sensor's area."""
_MAX_CROP_COUNT = 16


def sample_scaled_frame(sample: Sample, signature: Signature, random: np.random.Generator) -> tuple[Sample, SensorRoi]:
    """Resize full-sensor frames to a random scale, with a random interpolation.

    Args:
        sample: (N, 3, H, W) images of the sensor's size, in 0..1.
        signature: Supplies the range of scales. If it has conditioning maps, which tell the network the sensor region,
            the frames may be cropped too.
        random: The source of all random draws.

    Returns:
        The resized sample and its sensor region.
    """
    sensor = Size.from_shape(sample.clean.shape[2:])
    scale = _sample_scale(signature.scale_range, random)
    region = _sample_region(sensor, scale, random) if signature.fields else (0, 0, sensor.width, sensor.height)
    _, _, width, height = region
    frame_size = Size(max(1, round(width * scale)), max(1, round(height * scale)))
    mode = random.choice(["bilinear", "bicubic", "bicubic", "area" if scale < 1 else "bicubic"])
    cropped = sample.crop_region(*region)
    capture = F.interpolate(cropped.capture, frame_size[::-1], mode=mode, antialias=mode != "area")
    clean = F.interpolate(cropped.clean, frame_size[::-1], mode=mode, antialias=mode != "area")
    sensor_roi = resolve_sensor_roi(frame_size, sensor, region=region)
    return Sample(round_to_8_bits(capture), clean.clamp(0, 1)), sensor_roi


def sample_crops(sample: Sample, signature: Signature, random: np.random.Generator) -> tuple[Sample, SensorRoi]:
    """Take unscaled crops of a random size from full-sensor frames.

    Args:
        sample: (N, 3, H, W) images of the sensor's size.
        signature: Supplies the multiple to which the network pads its input.
        random: The source of all random draws.

    Returns:
        One crop of each frame and its sensor region, or several crops and a region whose position is unknown.
    """
    sensor = Size.from_shape(sample.clean.shape[2:])
    side_fraction = random.choice(_CROP_SIDE_FRACTIONS)
    width = max(int(sensor.width * side_fraction), min(sensor.width, _MIN_CROP_SIDE))
    height = max(int(sensor.height * side_fraction), min(sensor.height, _MIN_CROP_SIDE))
    if random.random() < _SQUARE_CROP_PROBABILITY:
        width = height = min(max(width, height), *sensor)
    # The network sees every amount of padding, while a GPU sees only a few padded shapes.
    width -= int(random.integers(min(signature.multiple, width // 2)))
    height -= int(random.integers(min(signature.multiple, height // 2)))
    size = Size(width, height)

    if random.random() < _KNOWN_ORIGIN_PROBABILITY:
        origin = sample_even_origin(sensor, size, random)
        return sample.crop_region(*origin, *size), SensorRoi(sensor, size, "window", origin)
    crop_count = min(_MAX_CROP_COUNT, ceil(_TOTAL_CROP_AREA_FRACTION / side_fraction**2))
    crops = [sample.crop_region(*sample_even_origin(sensor, size, random), *size) for _ in range(crop_count)]
    return Sample.concat_samples(crops), SensorRoi(sensor, size, "unknown")


def sample_even_origin(outer: Size, inner: Size, random: np.random.Generator) -> tuple[int, int]:
    """Return a `random` top left corner of `inner` within `outer`. It is even, which keeps the Bayer mosaic's phase."""
    left = int(random.integers(outer.width - inner.width + 1)) // 2 * 2
    top = int(random.integers(outer.height - inner.height + 1)) // 2 * 2
    return left, top


def _sample_scale(scale_range: tuple[float, float], random: np.random.Generator) -> float:
    low, high = scale_range
    if high > _MAX_COMMON_SCALE and random.random() < _LARGE_SCALE_PROBABILITY:
        return float(random.uniform(max(low, _MAX_COMMON_SCALE), high))
    if random.random() < _PRESET_SCALE_PROBABILITY:
        # The camera preview runs at half of the sensor's size, and `restore` resizes to the ends of the range.
        return float(np.clip(random.choice([0.5, 0.5, 1, low]), low, high))
    return float(random.uniform(low, max(low, min(high, _MAX_COMMON_SCALE))))


def _sample_region(sensor: Size, scale: float, random: np.random.Generator) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the entire sensor, of a center crop, or of a digital zoom."""
    size = sensor
    if random.random() < _ASPECT_RATIO_CROP_PROBABILITY:
        size = _sample_center_crop_size(sensor, random)
    zoom = random.uniform(*_DIGITAL_ZOOM_RANGE) if random.random() < _DIGITAL_ZOOM_PROBABILITY else 1
    min_zoom = scale * (size.pixel_count / sensor.pixel_count / _MAX_PIXEL_RATIO) ** 0.5
    zoom = max(zoom, min_zoom)
    size = Size(round(size.width / zoom), round(size.height / zoom))
    if zoom > 1:
        left, top = sample_even_origin(sensor, size, random)
    else:
        left = (sensor.width - size.width) // 2
        top = (sensor.height - size.height) // 2
    return left, top, size.width, size.height


def _sample_center_crop_size(sensor: Size, random: np.random.Generator) -> Size:
    """Return the size of the largest crop of `sensor` that has a random camera aspect ratio."""
    is_common = random.random() < _COMMON_ASPECT_RATIO_PROBABILITY
    aspect_ratio = random.choice(_COMMON_ASPECT_RATIOS if is_common else CAMERA_ASPECT_RATIOS)
    short_side = min(sensor)
    long_side = round(aspect_ratio * short_side)
    frame_size = Size(long_side, short_side) if sensor.width > sensor.height else Size(short_side, long_side)
    _, _, width, height = get_center_region(frame_size, sensor)
    return Size(width, height)
