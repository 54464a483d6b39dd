"""The flat field of a sensor, and the conditioning maps that give it to a network.

The flat field holds the defects that are fixed to the sensor: a multiplicative gain (shading) and an additive offset
(stray light, stored as `ghost`). A conditioning map is a small constant input that the network resizes to the frame,
to remove these defects or to add them. `Signature.fields` names the maps that a network takes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..core.geometry import SensorRoi
from ..imaging.color.transfer import Encoding
from .signature import Signature

BLOCK_SIZE = 4
"""Networks work on blocks of 4x4 pixels, packed into 48 channels in the order row, column, colour."""
GAIN_GRID = (16, 512)
"""The rows and columns of the gain maps."""
GHOST_GRID = (64, 128)
"""The rows and columns of the offset maps."""
POSITION_CHANNELS = 8
"""The channels of the map `place`."""
_POSITION_GRID = (16, 32)
CORRECTION_CHANNELS = 8
"""The channels of the map `correction`."""
_CORRECTION_GRID = (GHOST_GRID[0], GAIN_GRID[1])
_FRAMING_AMPLITUDE = 1 / 32
"""The factor on the scale and the crop flag in the map `correction`, which shares one 8-bit range with the offsets."""

# Under the sRGB curve a gain remains a gain, with this exponent, and an offset is scaled by the slope at mid-grey.
_SRGB_EXPONENT = 1 / 2.2
_SRGB_SLOPE = 1.15

# Two faint patterns, finer than any detail that passes a panel, tell the network at no cost how far the frame is
# downscaled and whether it is a crop. Stored weights were trained on exactly these.
_SCALE_PATTERN = np.outer([1, -1, 1, -1], [1, -1, 1, -1]) * 2 / 255
_CROP_PATTERN = np.outer([1, -1, -1, 1], [1, -1, 1, -1]) * 2 / 255

_BLOCK_COLORS = np.tile(np.eye(3), BLOCK_SIZE * BLOCK_SIZE)
_FRAMING_PATTERNS = np.stack([_SCALE_PATTERN.repeat(3), _CROP_PATTERN.repeat(3)]) / _FRAMING_AMPLITUDE
CORRECTION_TO_PACKED = np.concatenate([_BLOCK_COLORS, _BLOCK_COLORS, _FRAMING_PATTERNS]).T
"""(48, 8), what each channel of the map `correction` is in the maps `gain` and `offset`."""


@dataclass(frozen=True)
class FlatField:
    """The sensor's fixed defects: capture = light * gain + ghost.

    Attributes:
        gain: A (3, rows, columns) grid over the sensor, in linear intensity.
        ghost: The additive offset, likewise.
        encoding: The transfer function of the panel's pixel values, to which the conditioning maps are converted.
    """

    gain: np.ndarray
    ghost: np.ndarray
    encoding: Encoding

    def crop_window(self, sensor_roi: SensorRoi) -> "FlatField":
        """Return the flat field of a sensor that consists of the part `sensor_roi` of this one."""
        gain = _resample_to_frame(self.gain, GAIN_GRID, sensor_roi, multiple=1)
        ghost = _resample_to_frame(self.ghost, GHOST_GRID, sensor_roi, multiple=1)
        return FlatField(gain, ghost, self.encoding)

    def build_conditioning_maps(self, sensor_roi: SensorRoi, signature: Signature) -> dict[str, np.ndarray]:
        """Build the maps that `signature.fields` names, for a frame that covers `sensor_roi`.

        - `gain` and `offset` remove the defects: corrected = capture * (1 + gain) + offset.
        - `correction` has the RGB gain, the RGB offset, the frame's scale and whether it is a crop, in one map.
        - `shading` and `ghost` add them: capture = light * (1 + shading) + ghost.
        - `place` encodes each pixel's position on the sensor, the frame's scale, and whether it is a crop.

        Returns:
            Each map by name, as a (1, rows, columns, C) float32 grid over the padded frame.
        """
        is_linear = self.encoding == "linear"
        exponent = 1 if is_linear else _SRGB_EXPONENT
        slope = 1 if is_linear else _SRGB_SLOPE
        resample = partial(_resample_to_frame, sensor_roi=sensor_roi, multiple=signature.multiple)
        gain = resample(self.gain, GAIN_GRID)
        ghost = slope * resample(self.ghost, GHOST_GRID)
        scale_amplitude = _encode_scale(sensor_roi.scale, signature.scale_range)
        is_crop = float(sensor_roi.kind != "whole")
        patterns = (scale_amplitude * _SCALE_PATTERN + is_crop * _CROP_PATTERN).repeat(3).astype(np.float32)

        def build_position_map() -> np.ndarray:
            row_count, column_count = _POSITION_GRID
            coordinates = np.meshgrid(np.linspace(-1, 1, column_count), np.linspace(-1, 1, row_count))
            x, y = resample(np.stack(coordinates), _POSITION_GRID)
            is_position_unknown = float(sensor_roi.kind == "unknown")
            planes = np.broadcast_arrays(x, y, x * x, y * y, x * y, scale_amplitude, is_crop, is_position_unknown)
            return np.stack(planes, 2, dtype=np.float32)[None]

        def build_correction_map() -> np.ndarray:
            fine_gain = resample(self.gain, _CORRECTION_GRID)
            offset = -slope * resample(self.ghost, _CORRECTION_GRID) / fine_gain
            framing = _FRAMING_AMPLITUDE * np.array([scale_amplitude, is_crop])
            planes = np.broadcast_arrays(*(fine_gain**-exponent - 1), *offset, *framing)
            return np.stack(planes, 2, dtype=np.float32)[None]

        builders: dict[str, Callable[[], np.ndarray]] = {
            "gain": lambda: _pack_blocks(gain**-exponent - 1),
            "offset": lambda: _pack_blocks(-ghost / resample(self.gain, GHOST_GRID)) + patterns,
            "correction": build_correction_map,
            "shading": lambda: _pack_blocks(gain**exponent - 1),
            "ghost": lambda: _pack_blocks(ghost),
            "place": build_position_map,
        }
        return {name: builders[name]() for name in signature.fields}


def interpolate_axis(grid: np.ndarray, axis: int, positions: np.ndarray) -> np.ndarray:
    """Sample the three-dimensional `grid` linearly along `axis`, at `positions` from 0 to 1 (its outer edges)."""
    last_index = grid.shape[axis] - 1
    coordinates = (positions * (last_index + 1) - 0.5).clip(0, last_index)
    lower = coordinates.astype(int)
    upper = np.minimum(lower + 1, last_index)
    weight = np.expand_dims(coordinates - lower, tuple({0, 1, 2} - {axis}))
    return grid.take(lower, axis) * (1 - weight) + grid.take(upper, axis) * weight


def _encode_scale(scale: float, scale_range: tuple[float, float]) -> float:
    """Return the amplitude of the scale pattern: 0 at the sensor's scale, 1 at half of it, and -1 at twice it."""
    scale = float(np.clip(scale, *scale_range))
    return 2 * (1 - scale) if scale <= 1 else 2 * (1 / scale - 1)


def _resample_to_frame(grid: np.ndarray, shape: tuple[int, int], sensor_roi: SensorRoi, multiple: int) -> np.ndarray:
    """Sample a `grid` over the sensor at the cell centres of a grid of `shape` over the padded frame."""
    if sensor_roi.kind == "unknown":
        return np.broadcast_to(grid.mean((1, 2), keepdims=True), (len(grid), *shape))
    padded_size = sensor_roi.frame.pad_to_multiple(multiple)
    # Arrays have their rows first, and sizes their width.
    for axis, side in ((1, 1), (2, 0)):
        cell_count = shape[axis - 1]
        frame_pixels = (np.arange(cell_count) + 0.5) * padded_size[side] / cell_count
        sensor_pixels = frame_pixels * sensor_roi.covered_size[side] / sensor_roi.frame[side] + sensor_roi.corner[side]
        grid = interpolate_axis(grid, axis, sensor_pixels / sensor_roi.sensor[side])
    return grid


def _pack_blocks(grid: np.ndarray) -> np.ndarray:
    """Convert (3, rows, columns) to (1, rows, columns, 48), with the same colours for each pixel of a block."""
    return np.tile(grid.transpose(1, 2, 0).astype(np.float32), BLOCK_SIZE * BLOCK_SIZE)[None]
