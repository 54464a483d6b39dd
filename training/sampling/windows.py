"""Windows of a large sensor, which stand in for full frames when a full frame is too slow to train on.

A window is presented to the network as the complete frame of a smaller sensor, whose flat field is the matching part
of the real one. As a crop it would be marked in the conditioning maps, and the network would not learn from it to
restore full frames.
"""

import torch

from ...artifacts.signature import Signature
from ...core.geometry import SensorRoi, Size
from ...synthesis.pretrained import BatchBuilder
from ...synthesis.samples import Sample
from .frame_generator import FrameGenerator

_SIDE_MULTIPLE = 64


def get_window_size(sensor: Size, signature: Signature, megapixels: float | None) -> Size:
    """Return a size with about the aspect ratio of `sensor` and the area `megapixels`, or `sensor` for None.

    A network whose `signature` has the map `place` learns what differs between positions, so it needs full frames.
    """
    if megapixels is None or "place" in signature.fields:
        return sensor
    scale = (1e6 * megapixels / sensor.pixel_count) ** 0.5
    if scale >= 1:
        return sensor
    return Size(*(min(side, _SIDE_MULTIPLE * max(1, round(scale * side / _SIDE_MULTIPLE))) for side in sensor))


def get_center_origin(outer: Size, inner: Size) -> tuple[int, int]:
    """Return the top left corner that centres `inner` in `outer`. It is even, which keeps the Bayer mosaic's phase."""
    return (outer.width - inner.width) // 4 * 2, (outer.height - inner.height) // 4 * 2


def crop_window(sample: Sample, size: Size, origin: tuple[int, int]) -> Sample:
    """Return a window of `size` at `origin` that does not keep the full frames of `sample` in memory."""
    if Size.from_shape(sample.clean.shape[2:]) == size:
        return sample
    return sample.crop_region(*origin, *size).map_images(torch.clone)


def create_window_builder(generator: FrameGenerator, size: Size, origin: tuple[int, int]) -> BatchBuilder:
    """Return the batch builder for which the window of `size` at `origin` in `generator`'s sensor is the sensor."""
    panel = generator.panel
    if size == panel.sensor:
        return generator.build_batch
    flat_field = panel.flat_field.crop_window(SensorRoi(panel.sensor, size, "window", origin))
    return BatchBuilder(generator.signature, flat_field, generator.device)
