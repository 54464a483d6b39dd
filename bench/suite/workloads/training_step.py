"""A workload that runs the real training loop, and times data synthesis and optimization separately.

Training reuses each synthesized batch `batch_repeats` times, but its first steps see only new batches. The mean step
time of a long run is therefore estimated from the two parts, not measured directly.
"""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from time import perf_counter

from msgspec.structs import replace

from ....artifacts.panel import Panel
from ....core.budget import Budget
from ....model.registry import build_network
from ....synthesis.samples import Batch
from ....training.dataset import Data
from ....training.loop import run_training_loop
from ....training.recipe import load_recipe
from ....training.train import TrainingJob
from ...latency.workloads import Workload
from ..results import round_significant


class TimedSampler:
    """Wraps the training loop's batch sampler. The loop must call `finish_step` after each step."""

    def __init__(self, sampler: Callable[[int, int, int], Batch]) -> None:
        """`sampler` takes the seed, the process index and the step, and returns the same object for a reused batch."""
        self._sampler = sampler
        self._seen_batches: list[Batch] = []
        self._synthesis_seconds: list[float] = []
        self._optimization_seconds: list[float] = []
        self._batch_ready_time = 0.0

    def __call__(self, seed: int, process_index: int, step: int) -> Batch:
        """Return the sampler's batch for `seed`, `process_index` and `step`, and record its time if it is new."""
        start_time = perf_counter()
        batch = self._sampler(seed, process_index, step)
        self._batch_ready_time = perf_counter()
        if not any(batch is seen for seen in self._seen_batches):
            self._seen_batches.append(batch)
            self._synthesis_seconds.append(self._batch_ready_time - start_time)
        return batch

    def finish_step(self, *_: object) -> None:
        """Record the time since the batch was ready. The arguments of the progress callback are ignored."""
        self._optimization_seconds.append(perf_counter() - self._batch_ready_time)

    def summarize_times(self, batch_repeats: int) -> dict[str, float]:
        """Estimate the times of a long run that uses each batch `batch_repeats` times.

        Returns:
            The results file's keys: `step_ms`, the mean step; `learning_ms`, its optimization part; `new_batch_ms`,
            the synthesis of one batch; `echo`, which is `batch_repeats`; and `synthesis_share`, the fraction of a
            step that is spent on synthesis.
        """
        synthesis_seconds = fmean(self._synthesis_seconds)
        # The first step also selects kernels and allocates the optimizer's state.
        optimization_seconds = fmean(self._optimization_seconds[1:] or self._optimization_seconds)
        step_seconds = optimization_seconds + synthesis_seconds / batch_repeats
        return {
            "step_ms": round_significant(1000 * step_seconds),
            "learning_ms": round_significant(1000 * optimization_seconds),
            "new_batch_ms": round_significant(1000 * synthesis_seconds),
            "echo": batch_repeats,
            "synthesis_share": round_significant(1 - optimization_seconds / step_seconds),
        }


def load_training(
    panel_directory: str, recipe_name: str, clean_directory: str, steps: int, run_directory: str
) -> Workload:
    """Return a workload that trains from random weights.

    Args:
        panel_directory: The panel to train for.
        recipe_name: A shipped recipe's name, or a TOML file.
        clean_directory: Clean images to synthesize from.
        steps: The number of steps.
        run_directory: The directory for logs and checkpoints.

    Returns:
        The workload. Its metadata is that of `TimedSampler.summarize_times`, plus the `bits` of the float type.
    """
    recipe = replace(load_recipe(recipe_name), budget=Budget(steps))
    network = build_network(recipe.network, recipe.config)
    job = TrainingJob(Panel.open(panel_directory), network, recipe, Data([clean_directory]), Path(run_directory))
    sampler = TimedSampler(job.sampler)
    metadata: dict[str, float] = {"bits": 32 if job.accelerator.mixed_precision == "no" else 16}

    def run_training() -> None:
        run_training_loop(job.accelerator, job.network, recipe, sampler, {}, {}, on_progress=sampler.finish_step)
        metadata.update(sampler.summarize_times(recipe.data.batch_repeats))

    return Workload(run_training, metadata)
