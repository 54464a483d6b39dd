"""Quantization of a panel's network: range calibration, quantization-aware training (QAT) and kernel rounding.

QAT fine-tunes the weights and the ranges with the activations rounded to 8 bits, on the shared training loop.
"""

from collections.abc import Iterator
from copy import deepcopy
from itertools import chain
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from ..artifacts.headers import RunRecord, WeightsHeader
from ..artifacts.panel import Panel, PanelLike
from ..core.errors import OutputError, RecipeError
from ..core.files import StrPath, check_output_path, write_bytes
from ..core.progress import ProgressCallback
from ..model.layers.traversal import get_fake_quantizers, simulate_int8
from ..model.weights import load_weights
from ..synthesis.samples import Batch, is_solid_color
from ..training.dataset import Data
from ..training.loop import TRAINING_PAIRS_SET, VALIDATION_PAIRS_SET, compute_validation_psnr
from ..training.output_directory import resolve_output_directory
from ..training.recipe import Recipe, load_recipe
from ..training.train import TrainingJob, lock_run
from .equalization import equalize_streams
from .gptq import quantize_kernels
from .mixed_precision import select_int16_layers
from .range_calibration import calibrate_ranges, widen_learned_ranges

_CALIBRATION_PROCESS_INDEX = 2**40
"""No real process has this index, so the calibration batches differ from all training batches."""
_EQUALIZATION_BATCH_DIVISOR = 4
"""Equalization needs only a quarter of the calibration batches."""


def quantize_weights(
    network: str,
    *,
    panel: PanelLike,
    data: Data,
    recipe: Recipe | StrPath | None = None,
    output: StrPath | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    max_loss: float | None = None,
    run: StrPath | None = None,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> Path:
    """Quantize a network's weights and activations to INT8. Repeating the call resumes an interrupted run.

    The result is a weights file with rounded kernels and activation ranges. `pack_panel` then writes the INT8 TFLite
    file. A copy of the previous weights is kept in the run directory.

    Args:
        network: The name of one of the panel's networks.
        panel: A shipped panel's name, a panel directory, or a `Panel`.
        data: The images to calibrate, train and validate on.
        recipe: The recipe to follow, by default the one that the weights were trained with.
        output: The panel directory that receives the weights, by default that of `panel`. It is required for a shipped
            panel.
        steps: The budget of quantization-aware training (QAT) in steps; 0 skips it. If this or `minutes` is given,
            they replace `quantize.budget`.
        minutes: The budget of QAT in minutes.
        max_loss: The largest PSNR drop against the float network, in dB. The fewest layers that meet it are kept in
            int16. By default all layers are int8.
        run: The directory for the checkpoint and the TensorBoard logs, by default `runs/PANEL-NETWORK-int8`.
        overwrite: Replace weights that are already quantized, or that exist in `output`.
        on_progress: Called after each step with the fraction of the budget that is spent and a status line.

    Returns:
        The path of the weights.

    Raises:
        PanelError: The panel or its weights for `network` are missing or damaged.
        RecipeError: The recipe is invalid, `run` holds a different unfinished run, or training diverged.
        ImageError: There is no training data, or an image is invalid.
        OutputError: The output exists, or a directory is in use or not writable.
    """
    opened_panel = Panel.open(panel)
    header = opened_panel.read_weights_header(network)
    source_path = opened_panel.get_weights_path(network)
    module, _ = load_weights(source_path)
    for quantizer in get_fake_quantizers(module).values():
        quantizer.is_int16 = False
    training_recipe = _get_stored_recipe(header, source_path) if recipe is None else load_recipe(recipe)
    qat_recipe = _derive_qat_recipe(training_recipe, steps, minutes)

    output_directory = resolve_output_directory(panel, opened_panel, output)
    run_directory = Path(run or f"runs/{output_directory.resolve().name}-{network}-int8")
    with lock_run(output_directory, network, run_directory):
        if not output_directory.samefile(opened_panel.directory):
            check_output_path(output_directory / source_path.name, overwrite)
        elif header.is_quantized and not overwrite:
            raise OutputError(f"{source_path} is already quantized; pass --overwrite to quantize it again")
        job = TrainingJob(opened_panel, module, qat_recipe, data, run_directory)
        if job.accelerator.is_main_process:
            write_bytes(run_directory / f"before-{header.sha256[:8]}.safetensors", source_path.read_bytes())
        record = _run_quantization(job, header.sha256, max_loss, on_progress)
        record = replace(record, earlier=header.quantization)
        return job.save_result(output_directory, network, replace(header, quantization=record))


def _get_stored_recipe(header: WeightsHeader, weights_path: Path) -> Recipe:
    if header.training is None:
        raise RecipeError(f"{weights_path} records no training recipe; pass one as --recipe")
    return msgspec.convert(header.training.recipe, Recipe)


def _derive_qat_recipe(recipe: Recipe, steps: int | None, minutes: float | None) -> Recipe:
    """Return `recipe` with its `[quantize]` table applied, a new seed, and neither weight decay nor averaging."""
    config = recipe.quantize
    # bfloat16 has only 8 significant bits, so it would add its own rounding to the one that is simulated.
    can_use_half_precision = torch.cuda.is_available() and recipe.precision != "bf16"
    return replace(
        recipe,
        seed=recipe.seed + 1,
        budget=config.budget.with_overrides(steps, minutes),
        data=replace(
            recipe.data,
            high_contrast_probability=config.high_contrast_probability,
            graphics_probability=config.graphics_probability,
        ),
        optimizer=replace(recipe.optimizer, learning_rate=config.learning_rate, weight_decay=0, ema_fraction=0),
        precision=recipe.precision if can_use_half_precision else "fp32",
    )


def _run_quantization(
    job: TrainingJob, initial_sha256: str, max_loss: float | None, on_progress: ProgressCallback | None
) -> RunRecord:
    """Quantize `job.network` in place, and return the record of the run."""
    network = job.network
    config = job.recipe.quantize
    validation_sets = job.validation_sets
    float_scores = compute_validation_psnr(network, validation_sets)
    stress_batches = list(job.sampler.generate_stress_batches())
    extreme_batches = [*job.sampler.generate_extreme_batches(), *stress_batches]

    def generate_batches(random_batch_count: int) -> Iterator[Batch]:
        for index in range(random_batch_count):
            yield job.sampler(job.recipe.seed, _CALIBRATION_PROCESS_INDEX, index)
        yield from extreme_batches

    def generate_calibration_batches() -> Iterator[Batch]:
        return chain(generate_batches(config.calibration_batch_count), validation_sets[TRAINING_PAIRS_SET])

    equalize_streams(network, generate_batches(config.calibration_batch_count // _EQUALIZATION_BATCH_DIVISOR))
    calibrate_ranges(network, generate_calibration_batches(), config.clipping_error_weight)
    simulate_int8(network)
    record = _train_or_revert(job, initial_sha256, on_progress)
    quantize_kernels(network, generate_calibration_batches())
    widen_learned_ranges(network, [batch for batch in extreme_batches if is_solid_color(batch.target)])
    if max_loss is not None:
        int16_layers = select_int16_layers(network, validation_sets, max_loss, stress_batches)
        record = replace(record, max_loss=max_loss, wide=tuple(int16_layers))
    return replace(record, float_scores=float_scores, scores=compute_validation_psnr(network, validation_sets))


def _train_or_revert(job: TrainingJob, initial_sha256: str, on_progress: ProgressCallback | None) -> RunRecord:
    """Run QAT, and restore the calibrated weights if it lowered the scores.

    A short run can disturb a converged network more than it adapts it to the rounding.
    """
    calibrated_scores = compute_validation_psnr(job.network, job.validation_sets)
    calibrated_state = deepcopy(job.network.state_dict())
    record = job.run_training(initial_sha256, on_progress)
    gain_db = sum(
        record.scores[name] - score for name, score in calibrated_scores.items() if name != VALIDATION_PAIRS_SET
    )
    if gain_db < 0:
        job.network.load_state_dict(calibrated_state)
    return replace(record, calibrated_scores=calibrated_scores, is_training_kept=gain_db >= 0)
