"""Limiting the brightness jumps that restoration adds to a static scene.

In a small frame, the network estimates the glare from few feature map elements, and sensor noise occasionally moves
them by one quantization step. That changes the brightness of the entire frame. All thresholds are in 8-bit code values.
"""

from typing import NamedTuple

import numpy as np

from ...imaging.bit_depth import compute_luma, get_max_value

_MIN_ALLOWED_STEP = 0.25
"""The change of the output's mean luma between two frames that is always allowed."""
_INPUT_NOISE = 0.1
"""The change of the input's mean luma that noise explains."""
_MAX_GAIN = 8
"""The ratio of the allowed output change to the input change beyond `_INPUT_NOISE`. It exceeds every panel's gain."""
_MAX_CORRECTION = 2
"""It bounds the correction of one frame, so that a slow fade is never delayed for long."""
_MAX_STATIC_CHANGE = 0.5
"""A scene is static if the mean luma of each block of the input changes by less than this."""
_BLOCKS_PER_SIDE = 4


class _FrameLuma(NamedTuple):
    input_block_means: np.ndarray
    output_mean: float


class Deflicker:
    """A causal filter for the frames of one video. It changes a frame only if its brightness jumps without cause."""

    def __init__(self) -> None:
        self._previous: _FrameLuma | None = None

    def __call__(self, capture: np.ndarray, restored: np.ndarray) -> np.ndarray:
        """Return `restored`, or a copy with corrected brightness. It and the input `capture` are (H, W, 3)."""
        block_means = _compute_block_means(capture)
        mean = compute_mean_luma(restored)
        excess = self._compute_excess_step(block_means, mean)
        if excess and mean > _MAX_CORRECTION:
            restored = _scale_with_dither(restored, 1 - excess / mean)
            mean -= excess
        self._previous = _FrameLuma(block_means, mean)
        return restored

    def _compute_excess_step(self, input_block_means: np.ndarray, output_mean: float) -> float:
        """Return the part of the output's brightness change that the input's change does not explain."""
        if self._previous is None:
            return 0
        input_change = input_block_means - self._previous.input_block_means
        if np.abs(input_change).max() >= _MAX_STATIC_CHANGE:
            return 0
        allowed_step = _MIN_ALLOWED_STEP + _MAX_GAIN * max(0, abs(input_change.mean()) - _INPUT_NOISE)
        step = output_mean - self._previous.output_mean
        excess = step - np.clip(step, -allowed_step, allowed_step)
        return float(np.clip(excess, -_MAX_CORRECTION, _MAX_CORRECTION))


def compute_mean_luma(pixels: np.ndarray) -> float:
    """Return the mean luma of the (H, W, 3) uint8 or uint16 `pixels`, in 8-bit code values."""
    return float(_compute_column_means(pixels).mean())


def _compute_column_means(pixels: np.ndarray) -> np.ndarray:
    return compute_luma(pixels.sum(0, dtype=np.uint32) / len(pixels), pixels.dtype)


def _compute_block_means(pixels: np.ndarray) -> np.ndarray:
    blocks_per_side = min(_BLOCKS_PER_SIDE, *pixels.shape[:2])
    means = []
    for band in np.array_split(pixels, blocks_per_side):
        means += [block.mean() for block in np.array_split(_compute_column_means(band), blocks_per_side)]
    return np.array(means)


def _scale_with_dither(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Rounding would undo a change of less than one code value. The dither pattern is fixed, so it adds no flicker."""
    dither = np.random.default_rng(0).random((*pixels.shape[:2], 1), np.float32)
    return (pixels * np.float32(factor) + dither).clip(0, get_max_value(pixels.dtype)).astype(pixels.dtype)
