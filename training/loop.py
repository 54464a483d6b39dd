"""The training loop that all networks share, on a CPU, a GPU or several processes under `torchrun`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast
from torch import Tensor, nn

from ..core.budget import BudgetClock
from ..core.errors import RecipeError
from ..core.progress import ProgressCallback
from ..imaging.metrics import convert_mse_to_psnr
from ..model.checkpoint import Checkpoint
from ..model.tensors import has_native_bf16, round_to_8_bits
from ..synthesis.samples import Batch
from .recipe import Recipe
from .trainer import Trainer

CHECKPOINT_FILE = "checkpoint.safetensors"

# The names of the sets that a run scores. They are stored with the scores in the header of the weights.
SIMULATED_SET = "simulated"
"""Simulated frames that are not trained on."""
TRAINING_PAIRS_SET = "fitted"
"""A few of the real pairs that are trained on."""
VALIDATION_PAIRS_SET = "unseen"
"""Real pairs that are held out. No decision may depend on them."""

ValidationSets = Mapping[str, Sequence[Batch]]
"""Batches by the name of their set."""
BatchSampler = Callable[[int, int, int], Batch]
"""Returns the batch for a seed, a process index and a step."""

_LOG_INTERVAL_STEPS = 20
_VALIDATION_COUNT = 8
_MIN_STEPS_PER_VALIDATION_BATCH = 10
"""With a budget in minutes, this limits the time that validation takes from training."""


@dataclass(frozen=True)
class TrainingResult:
    """The summary of a finished run. The field names are keys in the header of the weights.

    Attributes:
        steps: The number of optimizer steps, including those before a resumption.
        seconds: The duration of those steps.
        device: The number of processes and the name of their device, such as "2 x CPU".
        scores: The final mean PSNR in dB of each validation set.
    """

    steps: int
    seconds: float
    device: str
    scores: dict[str, float]


def create_accelerator(recipe: Recipe, run_directory: Path) -> Accelerator:
    """Return an `Accelerator` at the precision of `recipe` that writes TensorBoard logs under `run_directory`."""
    precision = _resolve_precision(recipe.precision)
    # Accelerate would otherwise keep the precision of the first run in this process.
    AcceleratorState._reset_state()
    return Accelerator(
        mixed_precision="no" if precision == "fp32" else precision,
        cpu=not torch.cuda.is_available(),
        log_with="tensorboard",
        project_dir=run_directory,
    )


@torch.no_grad()
def compute_validation_psnr(network: Callable[..., Tensor], sets: ValidationSets) -> dict[str, float]:
    """Score a network with its output rounded to 8 bits.

    Args:
        network: Maps the inputs of a batch to (N, 3, H, W) images in 0..1.
        sets: The batches to score. A face is scored only within the boxes of its eyes, nose and mouth.

    Returns:
        The mean PSNR in dB over the images of each set that is not empty.
    """
    scores = {}
    for name, batches in sets.items():
        psnrs = []
        for batch in batches:
            errors = batch.compute_component_mse(round_to_8_bits(network(*batch.inputs)))
            psnrs += [convert_mse_to_psnr(255**2 * error) for error in errors.tolist()]
        if psnrs:
            scores[name] = round(sum(psnrs) / len(psnrs), 3)
    return scores


def run_training_loop(
    accelerator: Accelerator,
    network: nn.Module,
    recipe: Recipe,
    sampler: BatchSampler,
    validation_sets: ValidationSets,
    identity: dict[str, Any],
    *,
    on_progress: ProgressCallback | None = None,
) -> TrainingResult:
    """Train until the recipe's budget is spent, resuming from the run directory's checkpoint if there is one.

    Args:
        accelerator: The result of `create_accelerator`.
        network: Trained in place. It ends in evaluation mode, with the moving average of its weights.
        recipe: Supplies the budget, the loss, the optimizer and the seed.
        sampler: Supplies the training batches.
        validation_sets: Scored at intervals and at the end.
        identity: The JSON values that a checkpoint must share with this run to be resumed.
        on_progress: Called on the main process after each step.

    Returns:
        The summary of the run.

    Raises:
        RecipeError: The checkpoint belongs to another run or differs between processes, or training diverged.
    """
    trainer = Trainer(accelerator, network, recipe)
    checkpoint = trainer.create_checkpoint(Path(accelerator.project_dir) / CHECKPOINT_FILE, identity)
    clock = _resume_clock(accelerator, checkpoint, recipe)
    accelerator.init_trackers("logs")
    schedule = _ValidationSchedule(recipe, validation_sets, clock.progress)
    saved_seconds = clock.elapsed_seconds
    scores: dict[str, float] = {}

    while (progress := _broadcast_progress(accelerator, clock.progress)) < 1:
        batch = sampler(recipe.seed, accelerator.process_index, clock.step)
        loss = trainer.run_step(batch, clock.step, progress)
        clock.step += 1

        if clock.step % _LOG_INTERVAL_STEPS == 0:
            _check_finite(loss, "the loss")
            accelerator.log({"loss": loss.item(), "rate": float(trainer.optimizer.param_groups[0]["lr"])}, clock.step)
        if not accelerator.is_main_process:
            continue
        if schedule.is_due(clock.step, progress):
            schedule.record_validation(clock.step, progress)
            scores = _validate_and_log(accelerator, trainer.ema_network, validation_sets, clock.step)
        if clock.elapsed_seconds - saved_seconds >= recipe.checkpoint_seconds:
            _check_finite(loss, "the loss")
            saved_seconds = clock.elapsed_seconds
            checkpoint.save_state(clock.step, saved_seconds)
        if on_progress:
            score_texts = [f"{name} {score:.2f} dB" for name, score in scores.items()]
            on_progress(progress, ", ".join([f"step {clock.step}", *score_texts]))

    seconds = clock.elapsed_seconds
    trainer.load_averaged_weights()
    scores = _validate_and_log(accelerator, network.eval(), validation_sets, clock.step)
    for tracker in accelerator.trackers:
        tracker.finish()
    weight_sum = torch.stack([parameter.detach().sum() for parameter in network.parameters()]).sum()
    _check_finite(weight_sum, "the sum of the weights")
    device_name = torch.cuda.get_device_name() if accelerator.device.type == "cuda" else "CPU"
    return TrainingResult(clock.step, round(seconds, 1), f"{accelerator.num_processes} x {device_name}", scores)


class _ValidationSchedule:
    """Divides the budget into `_VALIDATION_COUNT` intervals, with at most one validation in each."""

    def __init__(self, recipe: Recipe, validation_sets: ValidationSets, progress: float) -> None:
        self._last_interval = int(progress * _VALIDATION_COUNT)
        self._last_step = 0
        self._min_step_gap = 0
        if recipe.budget.minutes is not None:
            batch_count = sum(len(batches) for batches in validation_sets.values())
            self._min_step_gap = _MIN_STEPS_PER_VALIDATION_BATCH * batch_count

    def is_due(self, step: int, progress: float) -> bool:
        is_new_interval = int(progress * _VALIDATION_COUNT) > self._last_interval
        return is_new_interval and step >= self._last_step + self._min_step_gap

    def record_validation(self, step: int, progress: float) -> None:
        self._last_interval = int(progress * _VALIDATION_COUNT)
        self._last_step = step


def _resolve_precision(precision: str) -> str:
    if precision != "auto":
        return precision
    if torch.cuda.is_available():
        # FP16 keeps three more bits of a pixel value than bfloat16.
        return "fp16"
    return "bf16" if has_native_bf16() else "fp32"


def _resume_clock(accelerator: Accelerator, checkpoint: Checkpoint, recipe: Recipe) -> BudgetClock:
    """Load `checkpoint` if it exists, and return a clock that starts at its step and time."""
    clock = BudgetClock(recipe.budget, *checkpoint.restore_state())
    steps = accelerator.gather(torch.tensor([clock.step], device=accelerator.device))
    if (steps != clock.step).any():
        raise RecipeError(
            f"the processes would resume at different steps, {steps.tolist()}; "
            f"copy the same checkpoint {checkpoint.path} to every machine"
        )
    return clock


def _broadcast_progress(accelerator: Accelerator, progress: float) -> float:
    """Return the main process's `progress`, so that all processes use one learning rate and stop at the same step."""
    if accelerator.num_processes == 1:
        return progress
    return float(broadcast(torch.tensor(progress, dtype=torch.float64, device=accelerator.device)))


def _validate_and_log(
    accelerator: Accelerator, network: nn.Module, validation_sets: ValidationSets, step: int
) -> dict[str, float]:
    scores = compute_validation_psnr(network, validation_sets)
    accelerator.log({f"psnr/{name}": score for name, score in scores.items()}, step)
    return scores


def _check_finite(value: Tensor, description: str) -> None:
    if not math.isfinite(value.item()):
        raise RecipeError(
            f"training diverged: {description} is {value.item()}; lower optimizer.learning_rate in the recipe"
        )
