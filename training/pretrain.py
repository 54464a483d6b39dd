"""Pretraining of generic weights, on generated scenes through procedural panels.

No image and no calibration enters them, so they pass on no licence terms. They are a starting point for `train` and
`adapt`, and not a panel: they restore no particular camera.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from msgspec.structs import replace

from ..artifacts.headers import RunData, RunRecord, WeightsHeader
from ..artifacts.lineage import Dataset
from ..artifacts.panel import get_weights_file_name
from ..core.errors import RecipeError
from ..core.files import StrPath, check_output_path, ensure_list
from ..core.progress import ProgressCallback
from ..model.registry import build_network
from ..model.weights import save_weights
from ..synthesis.procedural_panels import PANEL_COUNT
from ..synthesis.procedural_scenes import TILE_COUNT
from . import loop
from .recipe import Recipe, apply_settings, load_recipe, serialize_recipe
from .sampling.procedural_sampler import ProceduralSampler
from .train import lock_run

_SETTINGS = (
    "data.batch_megapixels=2.1",
    "data.batch_repeats=1",
    "auxiliary_loss.lamp_weight=2",
    "auxiliary_loss.high_pass_weight=0.5",
    "optimizer.learning_rate=3e-3",
)
_VALIDATION_SEED = 2**40
_CREDIT = "Generic weights: Underglass, pretrained on generated data only (Apache License 2.0)."


def pretrain(
    recipe: Recipe | StrPath,
    output: StrPath,
    *,
    settings: Sequence[str] = (),
    steps: int | None = None,
    minutes: float | None = None,
    run: StrPath | None = None,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> Path:
    """Train a recipe's network from random weights on generated data. Repeating the call resumes an interrupted run.

    Args:
        recipe: The name of a shipped recipe, the path of a TOML file, or a `Recipe`, for a network that restores RGB
            images. Its batch size, learning rate and loss weights are replaced by those that suit pretraining. Of
            its `[data]` table, only `batch_megapixels` and `batch_repeats` have an effect.
        output: The directory that receives `NETWORK.safetensors`.
        settings: `KEY=VALUE` overrides of recipe keys, which are applied last.
        steps: The budget in optimizer steps. If this or `minutes` is given, they replace the recipe's budget.
        minutes: The budget in minutes, including the time spent before a resumption.
        run: The directory for the checkpoint and the TensorBoard logs, by default `runs/OUTPUT-NETWORK`.
        overwrite: Replace the weights if they exist.
        on_progress: Called after each step with the fraction of the budget that is spent and a status line.

    Returns:
        The path of the weights, which `train` takes as `init`.

    Raises:
        RecipeError: The recipe or a setting is invalid, its network has another purpose, `run` holds a different
            unfinished run, or training diverged.
        OutputError: The weights exist, or a directory is in use or not writable.
    """
    recipe = apply_settings(load_recipe(recipe), [*_SETTINGS, *ensure_list(settings)])
    recipe = replace(recipe, budget=recipe.budget.with_overrides(steps, minutes))
    torch.manual_seed(recipe.seed)
    network = build_network(recipe.network, recipe.config)
    if network.signature.purpose != "image_restoration":
        raise RecipeError(
            f"network {recipe.network} has the purpose {network.signature.purpose}, but pretraining expects "
            "image_restoration; train it for a panel with `underglass train`"
        )
    network.signature = dataclasses.replace(network.signature, scale_range=recipe.data.scale_range)

    weights_path = Path(output) / get_weights_file_name(recipe.network)
    run_directory = Path(run or f"runs/{Path(output).resolve().name}-{recipe.network}")
    with lock_run(Path(output), recipe.network, run_directory):
        check_output_path(weights_path, overwrite)
        accelerator = loop.create_accelerator(recipe, run_directory)
        sampler = ProceduralSampler(network.signature, recipe.data, accelerator.device)
        validation_sets = {loop.SIMULATED_SET: sampler.create_simulated_batches(_VALIDATION_SEED)}
        recipe_values = serialize_recipe(recipe)
        identity = {"recipe": recipe_values, "panel": None}
        result = loop.run_training_loop(
            accelerator, network, recipe, sampler, validation_sets, identity, on_progress=on_progress
        )
        panel_count = PANEL_COUNT * len(sampler.formats)
        record = RunRecord(
            recipe=recipe_values,
            data=RunData(tiles=TILE_COUNT),
            steps=result.steps,
            seconds=result.seconds,
            device=result.device,
            scores=result.scores,
            credit=_CREDIT,
            datasets=(Dataset("generated tile", TILE_COUNT), Dataset("procedural panel", panel_count)),
        )
        if accelerator.is_main_process:
            save_weights(weights_path, recipe.network, network, WeightsHeader(training=record).to_dict())
            (run_directory / loop.CHECKPOINT_FILE).unlink(missing_ok=True)
        accelerator.wait_for_everyone()
    return weights_path
