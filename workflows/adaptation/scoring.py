"""Scoring an adapted network on the user's pairs, and deciding whether it improves them."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from ...artifacts.panel import Panel
from ...bench.quality.restoration import ImageScore, score_image
from ...core.geometry import resolve_sensor_roi
from ...data.pairs import Pair
from ...model.tensors import select_device, to_pixels
from ...synthesis.pretrained import FrozenNetwork
from ...synthesis.samples import Sample
from .result import AdaptedModel, ScoredSet


class FloatNetwork:
    """Runs `panel`'s network `network_name` in PyTorch, for when it has no INT8 file. Pairs must cover the sensor."""

    def __init__(self, panel: Panel, network_name: str) -> None:
        self._device = select_device()
        self._network = FrozenNetwork(panel, network_name, self._device)
        self._sensor_roi = resolve_sensor_roi(panel.sensor, panel.sensor)

    def restore_capture(self, pair: Pair) -> np.ndarray:
        """Return the restored capture of `pair`, as (H, W, 3) uint8."""
        return to_pixels(self._network(Sample.from_pair(pair, self._device), self._sensor_roi))

    def compute_scores(self, pairs: Sequence[Pair]) -> list[ImageScore]:
        """Return the PSNR and SSIM of each of `pairs`, before and after restoration."""
        return [score_image(pair.name, pair.capture, self.restore_capture(pair), pair.reference) for pair in pairs]


def compute_gain(scores: Sequence[ImageScore]) -> float:
    """Return the mean increase in PSNR over `scores`, in dB."""
    return round(fmean(score.psnr - score.capture_psnr for score in scores), 2)


def is_improvement(psnr_before: float | None, psnr_after: float | None) -> bool:
    """Return whether `psnr_after` exceeds `psnr_before`. True if either is unknown."""
    return psnr_before is None or psnr_after is None or psnr_after > psnr_before


def mark_if_harmful(model: AdaptedModel, scored_on: ScoredSet) -> AdaptedModel:
    """Return `model`, with `is_harmful` set and the cause among its `faults` if it does not improve the scored pairs.

    Args:
        model: The scored network.
        scored_on: The pairs that it was scored on.
    """
    if model.gain is not None and not model.gain > 0:
        psnr_before = fmean(score.capture_psnr for score in model.pictures)
        psnr_after = fmean(score.psnr for score in model.pictures)
        detail = f"in {model.precision}, their mean PSNR goes from {psnr_before:.2f} to {psnr_after:.2f} dB"
    else:
        set_name = "unseen" if scored_on == "held-out" else scored_on
        check = next((check for check in model.checks if check.pictures == set_name), None)
        if check is None or is_improvement(check.capture, check.file):
            return model
        detail = f"in INT8, their pooled PSNR goes from {check.capture:.2f} to {check.file:.2f} dB"
    cause = f"{model.network} does not improve the {scored_on} pairs ({detail})"
    return replace(model, faults=[cause, *model.faults], is_harmful=True)
