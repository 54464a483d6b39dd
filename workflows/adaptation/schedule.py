"""Dividing an adaptation's time budget among its stages.

A stage runs an optimization loop for the minutes that it is given, and needs an overhead beyond them to load data,
validate and export. The overheads of the unfinished stages are subtracted from the remaining time, and the rest is
divided by weight. Overheads are estimated in *frame times*: the time that the image network takes for one frame on
this CPU. The constants are empirical.
"""

import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from ...artifacts.flat_field import FlatField
from ...artifacts.roles import DEGRADATION_NETWORK, FACE_NETWORK, IMAGE_NETWORK, VIDEO_NETWORK
from ...core.geometry import Size, resolve_sensor_roi
from ...data.splits import PairSplit
from ...model.registry import build_field_tensors, build_network
from .auto_config import LARGE_DATASET_PAIR_COUNT, SOURCE_SETTINGS

MIN_TRIAL_FRAME_TIMES = 25
"""The shortest trial run that can compare data sources. A step of the video network takes one or two frame times."""


@dataclass(frozen=True)
class StageBudget:
    """A stage's `weight` in the division of the remaining time, and the `overhead_seconds` that it needs besides."""

    weight: float
    overhead_seconds: float = 0


@dataclass(frozen=True)
class _Overhead:
    """An overhead of `seconds`, plus `frame_times`, plus `frame_times_per_image` for each image that it processes."""

    seconds: float
    frame_times: float
    frame_times_per_image: float

    def estimate_seconds(self, frame_seconds: float, image_count: int) -> float:
        return self.seconds + frame_seconds * (self.frame_times + self.frame_times_per_image * image_count)


_FULL_FRAME_OVERHEADS = {
    "calibrating": _Overhead(seconds=3, frame_times=30, frame_times_per_image=2),
    "training": _Overhead(seconds=2, frame_times=8, frame_times_per_image=1),
    "scoring": _Overhead(seconds=0, frame_times=0, frame_times_per_image=1),
    "quantizing": _Overhead(seconds=10, frame_times=58, frame_times_per_image=6),
    "verifying": _Overhead(seconds=4, frame_times=30, frame_times_per_image=5),
}
_WINDOW_OVERHEADS = {
    "calibrating": _Overhead(seconds=3, frame_times=9, frame_times_per_image=0.5),
    "training": _Overhead(seconds=2, frame_times=5, frame_times_per_image=0),
    "scoring": _Overhead(seconds=0, frame_times=0, frame_times_per_image=1),
    "quantizing": _Overhead(seconds=10, frame_times=24, frame_times_per_image=0),
    "verifying": _Overhead(seconds=4, frame_times=20, frame_times_per_image=3),
}
"""For a large sensor, which is trained on windows. They are mostly simulation, which is equal for all networks."""
_RELATIVE_FRAME_TIMES = {IMAGE_NETWORK: 1, VIDEO_NETWORK: 0.6, FACE_NETWORK: 1.5}
_MAX_SCORED_VALIDATION_PAIRS = 30
_OTHER_SCORED_IMAGES = 4
"""The number of simulated images and training pairs that are scored in addition to the validation pairs."""

_SMALL_DATASET_CALIBRATION_WEIGHT = 0.22
_LARGE_DATASET_CALIBRATION_WEIGHT = 0.05
_TRAINING_WEIGHTS = {IMAGE_NETWORK: 0.56, VIDEO_NETWORK: 0.12, FACE_NETWORK: 0.2}
_WIDENING_TRAINING_WEIGHTS = _TRAINING_WEIGHTS | {IMAGE_NETWORK: 0.38, VIDEO_NETWORK: 0.34}
_QUANTIZATION_TO_TRAINING_RATIO = 0.14
_DEGRADATION_TRAINING_WEIGHT = 0.05
_TRIAL_WEIGHT = 0.025

_MIN_DIVIDED_FRACTION = 0.15
"""The fraction of the budget that is divided among the stages, however long the overheads are."""
_MIN_STAGE_MINUTES = 0.001

_TIMING_SIZE = Size(512, 256)
_TIMING_RUN_COUNT = 3


@torch.no_grad()
def measure_frame_seconds(sensor: Size) -> float:
    """Return the frame time for `sensor` in seconds, extrapolated from a small frame."""
    network = build_network(IMAGE_NETWORK)
    flat_field = FlatField(np.ones((3, 1, 1)), np.zeros((3, 1, 1)), "linear")
    sensor_roi = resolve_sensor_roi(_TIMING_SIZE, _TIMING_SIZE)
    conditioning_maps = build_field_tensors(network.signature, flat_field, sensor_roi)
    capture = torch.zeros(1, 3, _TIMING_SIZE.height, _TIMING_SIZE.width)
    durations = []
    for _ in range(_TIMING_RUN_COUNT):
        start_time = time.monotonic()
        network(capture, *conditioning_maps)
        durations.append(time.monotonic() - start_time)
    return min(durations) * sensor.pixel_count / _TIMING_SIZE.pixel_count


def plan_main_stages(
    split: PairSplit,
    networks: Iterable[str],
    frame_seconds: float,
    *,
    uses_windows: bool = False,
    uses_widening: bool = False,
) -> dict[str, StageBudget]:
    """Return the budgets, by stage name, for calibrating on `split` and making `networks`, given `frame_seconds`.

    `uses_windows` tells whether the sensor is so large that they are trained on windows, and `uses_widening` whether
    the image network continues the training of the video network.
    """
    training_weights = _WIDENING_TRAINING_WEIGHTS if uses_widening else _TRAINING_WEIGHTS
    overheads = _WINDOW_OVERHEADS if uses_windows else _FULL_FRAME_OVERHEADS
    is_large_dataset = len(split.train) >= LARGE_DATASET_PAIR_COUNT
    weight = _LARGE_DATASET_CALIBRATION_WEIGHT if is_large_dataset else _SMALL_DATASET_CALIBRATION_WEIGHT
    if not split.train:
        weight = 0
    overhead_seconds = overheads["calibrating"].estimate_seconds(frame_seconds, len(split.train))
    budgets = {"calibrating": StageBudget(weight, overhead_seconds)}

    image_count = min(len(split.validation), _MAX_SCORED_VALIDATION_PAIRS) + _OTHER_SCORED_IMAGES
    for network in networks:
        network_frame_seconds = frame_seconds * (1 if uses_windows else _RELATIVE_FRAME_TIMES[network])
        for stage, weight in (
            ("training", training_weights[network]),
            ("scoring", 0),
            ("quantizing", _QUANTIZATION_TO_TRAINING_RATIO * _TRAINING_WEIGHTS[network]),
            ("verifying", 0),
        ):
            overhead_seconds = overheads[stage].estimate_seconds(network_frame_seconds, image_count)
            budgets[f"{stage} {network}"] = StageBudget(weight, overhead_seconds)
    return budgets


def plan_trial_stages(split: PairSplit, frame_seconds: float) -> dict[str, StageBudget]:
    """Return the budgets, by stage name, for comparing the data sources on `split`, given `frame_seconds`."""
    overhead_seconds = _FULL_FRAME_OVERHEADS["training"].estimate_seconds(frame_seconds, len(split.validation))
    budgets = {f"training {DEGRADATION_NETWORK}": StageBudget(_DEGRADATION_TRAINING_WEIGHT, overhead_seconds)}
    return budgets | {f"trying {source}": StageBudget(_TRIAL_WEIGHT, overhead_seconds) for source in SOURCE_SETTINGS}


def allocate_minutes(
    stage: str,
    budgets: Mapping[str, StageBudget],
    finished_stages: Collection[str],
    total_seconds: float,
    elapsed_seconds: float,
) -> float:
    """Return the minutes for the optimization loop of a stage.

    Args:
        stage: The stage's name. One without a budget or with a weight of 0 gets 0 minutes.
        budgets: The budgets of all planned stages, by name.
        finished_stages: The names of the stages that need no more time.
        total_seconds: The time budget of the adaptation.
        elapsed_seconds: How much of it is spent.
    """
    if stage not in budgets or not budgets[stage].weight:
        return 0
    pending = [budget for name, budget in budgets.items() if name not in finished_stages]
    pending_weight = sum(budget.weight for budget in pending)
    total_weight = sum(budget.weight for budget in budgets.values())
    available_seconds = total_seconds - elapsed_seconds - sum(budget.overhead_seconds for budget in pending)
    min_seconds = _MIN_DIVIDED_FRACTION * total_seconds * pending_weight / total_weight
    stage_seconds = max(min_seconds, available_seconds) * budgets[stage].weight / pending_weight
    return max(_MIN_STAGE_MINUTES, round(stage_seconds / 60, 3))
