"""Measuring a video's temporal noise and flicker before and after restoration, where the scene is static.

Luma is sampled in a grid of square *patches*, each of which is divided into *cells*. A patch is static if its change
between frames looks like noise, which averages out within a cell. Values are in 8-bit code values.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from ...imaging.bit_depth import compute_luma
from .deflicker import compute_mean_luma

_PATCH_SIDE = 32
_CELL_SIDE = 8
_MAX_PATCHES_PER_SIDE = 12
_MAX_CELL_MEAN_RATIO = 0.4
"""Averaging a cell leaves less than this fraction of noise, and more of a moving scene, which the panel has blurred."""
_MAX_NEGLIGIBLE_CHANGE = 0.25
"""A smaller change counts as static, whatever its shape. Compression leaves such artifacts."""
_HISTORY_LENGTH = 8
"""The number of frames over which a patch must be static. Haze hides a small motion, but motion accumulates."""
_MIN_STATIC_FRACTION_FOR_NOISE = 0.25
_MIN_STATIC_FRACTION_FOR_FLICKER = 0.9


@dataclass(frozen=True)
class TemporalStats:
    """Temporal noise and flicker in 8-bit code values of luma, measured before the output is compressed.

    The noise and flicker values are None if too much of the scene moves to measure them.

    Attributes:
        frames: The number of frames.
        still: The fraction of the patches that were static from one frame to the next.
        noise_before: The temporal standard deviation of an input pixel, from frame differences in static patches.
        noise_after: The same for the output.
        flicker_before: The largest change of the input's mean luma between two frames of an almost static video.
        flicker_after: The same for the output.
    """

    frames: int
    still: float
    noise_before: float | None
    noise_after: float | None
    flicker_before: float | None
    flicker_after: float | None


class TemporalStatsAccumulator:
    """Accumulates the `TemporalStats` of one video. The first axis of each of its arrays is (input, output)."""

    def __init__(self) -> None:
        self._frame_count = 0
        self._compared_patch_count = 0
        self._static_patch_count = 0
        self._variance_sums = np.zeros(2)
        self._max_luma_steps = np.zeros(2)
        self._previous_mean_lumas = np.zeros(2)
        self._patch_history: deque[np.ndarray] = deque(maxlen=_HISTORY_LENGTH)

    def add_frame(self, capture: np.ndarray, restored: np.ndarray) -> None:
        """Add the next frame's input `capture` and output `restored`, each (H, W, 3) uint8 or uint16."""
        patches = np.stack([_extract_luma_patches(capture), _extract_luma_patches(restored)])
        mean_lumas = np.array([compute_mean_luma(capture), compute_mean_luma(restored)])
        if self._patch_history:
            change = patches - self._patch_history[-1]
            long_term_input_change = patches[0] - self._patch_history[0][0]
            is_static = _is_noise(change[0]) & _is_noise(long_term_input_change)
            self._compared_patch_count += is_static.size
            self._static_patch_count += int(is_static.sum())
            # A difference has the noise variance of two frames.
            self._variance_sums += np.square(change[:, is_static]).sum((1, 2, 3, 4, 5)) / (2 * _PATCH_SIDE**2)
            self._max_luma_steps = np.maximum(self._max_luma_steps, np.abs(mean_lumas - self._previous_mean_lumas))
        self._patch_history.append(patches)
        self._previous_mean_lumas = mean_lumas
        self._frame_count += 1

    def compute_stats(self) -> TemporalStats:
        """Return the statistics of the frames so far."""
        static_fraction = self._static_patch_count / max(self._compared_patch_count, 1)
        noise_before = noise_after = None
        if static_fraction >= _MIN_STATIC_FRACTION_FOR_NOISE:
            noise_before, noise_after = np.sqrt(self._variance_sums / self._static_patch_count).tolist()
        flicker_before = flicker_after = None
        if static_fraction >= _MIN_STATIC_FRACTION_FOR_FLICKER:
            flicker_before, flicker_after = self._max_luma_steps.tolist()
        return TemporalStats(
            self._frame_count, static_fraction, noise_before, noise_after, flicker_before, flicker_after
        )


def _is_noise(change: np.ndarray) -> np.ndarray:
    """Return one boolean per patch of `change`, which has the layout of `_extract_luma_patches`."""
    pixel_power = np.square(change).mean((1, 2, 3, 4))
    cell_mean_power = np.square(change.mean((2, 4))).mean((1, 2))
    return np.asarray(cell_mean_power <= np.maximum(_MAX_CELL_MEAN_RATIO**2 * pixel_power, _MAX_NEGLIGIBLE_CHANGE**2))


def _extract_luma_patches(pixels: np.ndarray) -> np.ndarray:
    """Return luma with the axes (patch, cell row, row in the cell, cell column, column in the cell)."""
    tops = _get_patch_offsets(pixels.shape[0])
    lefts = _get_patch_offsets(pixels.shape[1])
    patches = np.array([pixels[top : top + _PATCH_SIDE, left : left + _PATCH_SIDE] for top in tops for left in lefts])
    cells_per_side = _PATCH_SIDE // _CELL_SIDE
    return compute_luma(patches.reshape(-1, cells_per_side, _CELL_SIDE, cells_per_side, _CELL_SIDE, 3), pixels.dtype)


def _get_patch_offsets(length: int) -> np.ndarray:
    patch_count = min(length // _PATCH_SIDE, _MAX_PATCHES_PER_SIDE)
    return np.linspace(0, length - _PATCH_SIDE, patch_count, dtype=int)
