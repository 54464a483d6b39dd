"""Training scenes made from unpaired reference frames.

A reference frame comes from the same camera without the panel. Unlike a photograph from elsewhere, it has that
camera's sharpness, exposure and vignetting.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from ...artifacts.panel import Panel
from ...calibration.losses import recover_scene
from ...core.errors import ImageError
from ...core.files import StrPath
from ...core.geometry import Size
from ...data.encoding_selection import convert_to_panel_encoding
from ...imaging.color.transfer import from_linear
from ...imaging.image_io import ImageData, find_images, read_image
from ...model.physics.panel_model import PanelModel
from ...model.tensors import copy_to_device

_MAX_TOTAL_PIXELS = 250_000_000
"""1.5 GB in FP16. A larger collection is subsampled evenly."""
_MAX_SHIFT_FRACTION = 0.25
_BLEND_PROBABILITY = 0.3
_MAX_BLEND_WEIGHT = 0.4
_SPLICE_PROBABILITY = 0.3
_SATURATION_RANGE = (0.7, 1.4)
_LOG_EXPOSURE_RANGE = (-0.4, 0.35)
_LOG_CHANNEL_GAIN_STD = 0.08
_CHANNEL_SHUFFLE_PROBABILITY = 0.15
_GAMMA_RANGE = (0.8, 1.25)


def read_references(directories: Sequence[StrPath], panel: Panel, white_level: float | None = None) -> list[np.ndarray]:
    """Read reference frames.

    Args:
        directories: Directories of frames.
        panel: Supplies the expected size, and the encoding to convert to.
        white_level: The saturated value of 16-bit files, by default the one that each file states.

    Returns:
        (H, W, 3) uint8 frames. Above 250 megapixels in total, they are an evenly spaced subset.

    Raises:
        ImageError: A frame cannot be read, or does not have the sensor's size.
    """
    sensor = panel.sensor
    paths = [path for directory in directories for path in find_images(Path(directory))]
    stride = 1 + len(paths) * sensor.pixel_count // _MAX_TOTAL_PIXELS
    frames = []
    for path in paths[::stride]:
        image = read_reference(path, sensor, white_level)
        frames.append(convert_to_panel_encoding(image.pixels, image.transfer, panel))
    return frames


def read_reference(path: Path, sensor: Size, white_level: float | None) -> ImageData:
    """Return the frame at `path`, read with `white_level`. Raises `ImageError` unless it has the size `sensor`."""
    image = read_image(path, white_level=white_level)
    if image.size != sensor:
        raise ImageError(f"reference {path} is {image.size}, expected the sensor's {sensor}; pass it as --clean")
    return image


class ReferenceSampler:
    """Makes scenes by flipping, shifting, blending, splicing and recoloring reference frames.

    Args:
        frames: The result of `read_references`.
        model: The panel model, on the device that the scenes are made on.
    """

    def __init__(self, frames: Sequence[np.ndarray], model: PanelModel) -> None:
        self._encoding = model.encoding
        self._margin = model.optics.margin
        # Zipper artifacts depend on the phase of the Bayer mosaic, so they are removed before any flip or shift.
        self._linear_frames = [recover_scene(model, frame).half() for frame in frames]

    def sample_scene(self, random: np.random.Generator) -> Tensor:
        """Return a `random` (1, 3, H, W) scene over the sensor and its margin, in 0..1 and the panel's encoding."""
        linear_rgb = self._sample_frame(random)
        if random.random() < _BLEND_PROBABILITY:
            linear_rgb.lerp_(self._sample_frame(random), random.uniform(0, _MAX_BLEND_WEIGHT))
        if random.random() < _SPLICE_PROBABILITY:
            # Glare depends on the layout of the entire frame, which a band from another frame changes.
            left, right = np.sort(random.integers(linear_rgb.shape[3], size=2))
            linear_rgb[..., left:right] = self._sample_frame(random)[..., left:right]
        color_matrix = copy_to_device(_sample_color_matrix(random), linear_rgb.device)
        linear_rgb = (color_matrix @ linear_rgb.flatten(2)).view(linear_rgb.shape).clamp_(0, 1)
        return from_linear(linear_rgb.pow_(random.uniform(*_GAMMA_RANGE)), self._encoding)

    def _sample_frame(self, random: np.random.Generator) -> Tensor:
        """Return a random frame in linear intensity: flipped, shifted, and padded by the margin."""
        frame = self._linear_frames[int(random.integers(len(self._linear_frames)))].float()
        frame = frame.flip([axis for axis in (2, 3) if random.random() < 0.5])
        max_shift = int(_MAX_SHIFT_FRACTION * min(frame.shape[2:]) * random.random())
        shift_x, shift_y = random.integers(-max_shift, max_shift + 1, size=2).tolist()
        shifted = F.pad(frame, (shift_x, -shift_x, shift_y, -shift_y), "reflect")
        return F.pad(shifted, (self._margin,) * 4, "replicate")


def _sample_color_matrix(random: np.random.Generator) -> np.ndarray:
    """Return a (3, 3) matrix that changes saturation, exposure and white balance, and may permute the channels."""
    saturation = random.uniform(*_SATURATION_RANGE)
    color_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    log_exposure = random.uniform(*_LOG_EXPOSURE_RANGE)
    color_matrix *= np.exp(log_exposure + _LOG_CHANNEL_GAIN_STD * random.standard_normal((3, 1)))
    if random.random() < _CHANNEL_SHUFFLE_PROBABILITY:
        random.shuffle(color_matrix)
    return color_matrix
