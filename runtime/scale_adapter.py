"""Running a network on frames whose scale or size it is not trained for, and which it would otherwise make worse.

A frame's *scale* is its number of pixels per sensor pixel, along one axis. A frame at an unsuitable scale is resized,
and the network's *residual* (output minus input) is resized back and added to the original. A narrow window, which is
a small unscaled crop, is padded by reflection and gets only a fraction of the residual.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image

from ..core.geometry import SensorRoi, Size
from ..imaging.bit_depth import round_to_dtype
from ..imaging.image_io import resize_pixels

_MIN_DIRECT_SCALE = 0.9
"""A smaller frame is enlarged towards the sensor's scale, where `toled` gains 1 to 3 dB more."""
_MAX_DIRECT_SCALE = 1.125
"""A frame that is enlarged further is restored faster at the sensor's scale, and has no more detail."""
_MAX_ENLARGEMENT = 2.2
"""It bounds the cost of a small frame, except that no frame runs below `_MIN_INFERENCE_SCALE`."""
_MIN_INFERENCE_SCALE = 0.5

_MIN_DIRECT_WINDOW_SIDE = 192
_PADDED_WINDOW_SIDE = 256
_FADE_IN_WINDOW_SIDES = (16, 112)
"""The shorter sides at which a window gets none and all of the residual. They were tuned on real `toled` crops."""

_BAND_PIXELS = 2**18
"""The residual is resized in bands of rows with about this area, which stay in the CPU cache."""
_MIN_BAND_HEIGHT = 64

RunNetwork = Callable[[np.ndarray, SensorRoi], np.ndarray]
"""Takes (H, W, 3) pixels and their ROI, and returns restored pixels of the same shape and dtype."""


def run_at_trained_scale(
    run_network: RunNetwork,
    pixels: np.ndarray,
    sensor_roi: SensorRoi,
    scale_range: tuple[float, float],
    is_exported_size: bool = False,
) -> np.ndarray:
    """Restore a frame, resized or padded for inference if the network restores it better that way.

    Args:
        run_network: Runs the network at any size.
        pixels: (H, W, 3) uint8 or uint16.
        sensor_roi: The part of the sensor that `pixels` shows.
        scale_range: The lowest and highest scale that the network was trained on.
        is_exported_size: Whether the model was exported for `sensor_roi`. If so, it runs unchanged, as it would on a
            device, at any scale in `scale_range`.

    Returns:
        An array with the shape and dtype of `pixels`.
    """
    min_scale, max_scale = scale_range
    direct_range = scale_range
    if not is_exported_size:
        direct_range = (max(min_scale, _MIN_DIRECT_SCALE), min(max_scale, _MAX_DIRECT_SCALE))
    if not sensor_roi.is_within_scales(direct_range):
        return _restore_resized(run_network, pixels, sensor_roi, max(min_scale, _MIN_INFERENCE_SCALE))

    is_narrow_window = sensor_roi.kind in ("window", "unknown") and min(sensor_roi.frame) < _MIN_DIRECT_WINDOW_SIDE
    if is_narrow_window and not is_exported_size:
        return _restore_narrow_window(run_network, pixels, sensor_roi)
    return run_network(pixels, sensor_roi)


def _restore_resized(
    run_network: RunNetwork, pixels: np.ndarray, sensor_roi: SensorRoi, min_scale: float
) -> np.ndarray:
    scale = float(np.clip(_MAX_ENLARGEMENT * sensor_roi.scale, min_scale, 1))
    resized_roi = sensor_roi.with_scale(scale)
    resized = resize_pixels(pixels, resized_roi.frame)
    restored = run_network(resized, resized_roi)
    # Only the residual is resized back, so that a large frame keeps its own fine detail.
    return _add_resized_residual(pixels, np.subtract(restored, resized, dtype=np.float32))


def _restore_narrow_window(run_network: RunNetwork, pixels: np.ndarray, sensor_roi: SensorRoi) -> np.ndarray:
    """Most of such a window's blur comes from pixels outside it, so the residual is less reliable."""
    frame = sensor_roi.frame
    x_margin = _compute_margin(frame.width)
    y_margin = _compute_margin(frame.height)
    padded = np.pad(pixels, ((y_margin, y_margin), (x_margin, x_margin), (0, 0)), "symmetric")
    left, top = sensor_roi.corner
    padded_roi = replace(sensor_roi, frame=Size.from_shape(padded.shape), corner=(left - x_margin, top - y_margin))
    restored = run_network(padded, padded_roi)
    restored = restored[y_margin : y_margin + frame.height, x_margin : x_margin + frame.width]
    strength = np.interp(min(frame), _FADE_IN_WINDOW_SIDES, (0, 1))
    return round_to_dtype(pixels + strength * np.subtract(restored, pixels, dtype=np.float32), pixels.dtype)


def _compute_margin(side: int) -> int:
    """Return the padding at each end that extends `side` to `_PADDED_WINDOW_SIDE` or more.

    It is even, which keeps the phase of the Bayer mosaic.
    """
    return max(0, _PADDED_WINDOW_SIDE - side + 3) // 4 * 2


def _add_resized_residual(pixels: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Return the (H, W, 3) `pixels` plus the float32 `residual`, which is resized to their size."""
    width, height = Size.from_shape(pixels.shape)
    residual_height = residual.shape[0]
    row_scale = residual_height / height
    band_height = max(_MIN_BAND_HEIGHT, _BAND_PIXELS // width)
    result = np.empty(pixels.shape, pixels.dtype)
    for channel in range(3):
        plane = Image.fromarray(residual[..., channel]).resize((width, residual_height))
        for top in range(0, height, band_height):
            bottom = min(top + band_height, height)
            source_box = (0, top * row_scale, width, min(bottom * row_scale, residual_height))
            band = np.asarray(plane.resize((width, bottom - top), box=source_box))
            result[top:bottom, :, channel] = round_to_dtype(band + pixels[top:bottom, :, channel], pixels.dtype)
    return result
