"""Fits the physical panel model to pairs, by gradient descent through FFT convolutions.

A pair is a capture through the panel and a reference of the same scene without it. The model's smooth parts need many
steps to converge, and steps on block means are cheap. So the fit has three phases: on block means, at full resolution,
and on block means again. For a hazy panel, a phase that fits only the core PSF to random tiles may precede the
second. The demosaicing artifacts (zipper) and the noise are fitted in closed form.
"""

from collections.abc import Sequence
from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..artifacts.headers import FitScore
from ..core.budget import Budget, BudgetClock
from ..core.geometry import Size
from ..core.progress import ProgressCallback
from ..data.pairs import MIN_SENSOR_SIDE, Pair, check_sensor_size, find_stated_encoding
from ..imaging.color.transfer import Encoding, from_linear, to_linear
from ..imaging.metrics import compute_low_pass_psnr, compute_psnr
from ..model.physics.convolution import CORE_TILE_SIDE
from ..model.physics.optics import Optics
from ..model.physics.panel_model import Camera, PanelModel
from ..model.tensors import select_device, to_pixels, to_tensor
from .checkpoint import FitCheckpoint
from .flare_fit import fit_flare_model, has_flare, predict_flare_signal
from .initialization import initialize_optics, is_hazy
from .losses import LearnedPadding, LossFunction, build_block_loss, build_pixel_loss, build_tile_loss, recover_scene
from .regularization import compute_regularization, get_regularization_weight, smooth_lobe_gradients
from .sensor_fit import fit_noise, fit_zipper, remove_high_frequencies

_MAX_CPU_FRAME_PIXELS = 4_200_000
"""Of a sensor. At 12 megapixels, one step at full resolution takes over a minute."""
_MAX_STATISTICS_PIXELS = 4 * 2048 * 1024
"""The total size of the pairs that the initialization and the closed-form fits use."""
_MAX_BLOCK_PHASE_PIXELS = 24 * 2048 * 1024
"""The total size of the pairs that the phases on block means use."""
_BLOCKS_PER_FRAME = 20_000
_MIN_BLOCK_SIZE = 2

_MAX_BLOCK_STEPS = 600
_BLOCK_STEP_DIVISOR = 50
"""Per step at full resolution, the last phase has the cube of the block size divided by this many steps."""
_MIN_TILE_PHASE_SIDE = 4 * CORE_TILE_SIDE
"""Of a sensor. For a smaller one, a step on the entire frame costs no more than one on tiles."""
_LAST_PHASE_TIME_FRACTION = 0.18
"""The first phase gets half of the last one's time and steps. The phase on tiles gets half its time, and its steps."""
_PIXEL_PHASE_TIME_FRACTION = 0.64
_LAST_PHASE_LR_SCALE = 0.4

_CORE_PSF_LR = 4e-3
_COLOR_AND_SHADING_LR = 6e-3
_FAR_PSF_LR = 6e-2
_ADAM_BETAS = (0.9, 0.99)
_ADAM_EPSILON = 1e-12
_INITIAL_LR_FACTOR = 0.05
_LR_WARMUP_SLOPE = 15
_LR_DECAY_SLOPE = 1.4
_PROGRESS_INTERVAL_STEPS = 5

_TRIAL_MAX_PAIR_COUNT = 6
_TRIAL_LONG_SIDE = 256
_TRIAL_BLOCK_SIZE = 4
_TRIAL_BUDGET = Budget(steps=60)
_MAX_LINEAR_LOSS_RATIO = 0.9
"""The linear trial's loss divided by the sRGB trial's. Linear UDC 2020 pairs give 0.2 to 0.86. A phone's tone-mapped
pairs, which fit neither encoding, give 0.95 to 1.1."""


def fit_panel_model(
    pairs: Sequence[Pair],
    encoding: Encoding,
    budget: Budget,
    on_progress: ProgressCallback | None = None,
    checkpoint: FitCheckpoint | None = None,
    optics: Optics | None = None,
) -> tuple[PanelModel, BudgetClock]:
    """Fit a new panel model.

    Args:
        pairs: The calibration pairs, all of the sensor's size.
        encoding: The transfer function of their pixel values.
        budget: The number of full-resolution steps, and the time for all phases.
        on_progress: Called with the completed fraction of the full-resolution phase and a status line.
        checkpoint: Saves the state periodically, and restores the state of an interrupted fit.
        optics: New optics with a measured PSF, which the fit refines. By default the entire PSF is fitted.

    Returns:
        The frozen model, and the clock of the full-resolution phase.

    Raises:
        ImageError: The pairs are too small.
    """
    sensor = pairs[0].size
    check_sensor_size(sensor)
    if needs_wide_psf(pairs, encoding):
        return fit_flare_model(pairs, encoding, budget, on_progress, checkpoint, optics)
    device = select_device()
    model = PanelModel(sensor, encoding, optics=optics).to(device)
    padding = LearnedPadding(pairs).to(device)

    statistics_pairs = _subsample_pairs(pairs, _MAX_STATISTICS_PIXELS)
    captures = [to_linear(to_tensor(pair.capture, device), encoding) for pair in statistics_pairs]
    references = [to_linear(to_tensor(pair.reference, device), encoding) for pair in statistics_pairs]
    fit_zipper(model.reference_zipper, [remove_high_frequencies(reference) for reference in references], references)
    initialize_optics(model, torch.cat(captures), torch.cat(references))
    has_haze = is_hazy(model.optics)
    model.optics.finish_initialization()

    block_size = max(_MIN_BLOCK_SIZE, round((sensor.pixel_count / _BLOCKS_PER_FRAME) ** 0.5))
    block_pairs = _subsample_pairs(pairs, _MAX_BLOCK_PHASE_PIXELS)
    first_budget, pixel_budget, last_budget = _split_budget(budget, block_size)
    run_phase = partial(optimize_parameters, model, padding, len(pairs), checkpoint=checkpoint)
    build_loss_on_blocks = partial(build_block_loss, model, block_pairs, padding, block_size, deconvolve=has_haze)
    run_phase(build_loss_on_blocks(correct_bias=False), first_budget)
    pixel_parameters = None
    frozen_shapes = []
    if has_haze and min(sensor) >= _MIN_TILE_PHASE_SIDE:
        core_parameters = [model.optics.core_slopes, model.optics.drift_slopes]
        run_phase(
            build_tile_loss(model, statistics_pairs, padding),
            Budget(last_budget.steps, first_budget.minutes),
            is_full_resolution=True,
            trainable=core_parameters,
        )
        # Steps on one pair's pixels would disturb what the blocks determine, and steps on blocks the finest detail.
        fine_shapes = [model.optics.lobes_by_name[name].log_shape for name in ("near", "row", "column")]
        pixel_parameters = [*core_parameters, *fine_shapes, model.optics.shift, model.fixed.stripes]
        frozen_shapes = fine_shapes[:1]
    clock = run_phase(
        build_pixel_loss(model, pairs, padding),
        pixel_budget,
        is_full_resolution=True,
        trainable=pixel_parameters,
        on_progress=on_progress,
    )
    run_phase(build_loss_on_blocks(correct_bias=True), last_budget, frozen=frozen_shapes, lr_scale=_LAST_PHASE_LR_SCALE)

    model.requires_grad_(False)
    camera = model.build_camera()
    scenes = [recover_scene(model, pair.reference) for pair in statistics_pairs]
    signals = [_predict_signal(camera, scene) for scene in scenes]
    fit_zipper(model.capture_zipper, signals, captures)
    fit_noise(model.noise, [signal + model.capture_zipper(signal) for signal in signals], captures, scenes)
    return model, clock


def is_large_sensor(sensor: Size) -> bool:
    """Return whether full frames of `sensor` are too slow on this machine for the steps of a fit or of training."""
    return sensor.pixel_count > _MAX_CPU_FRAME_PIXELS and select_device().type != "cuda"


def needs_wide_psf(pairs: Sequence[Pair], encoding: Encoding) -> bool:
    """Return whether `pairs`, in `encoding`, are fitted with the wide PSF: for their flare, or for their size."""
    return bool(pairs) and (is_large_sensor(pairs[0].size) or has_flare(pairs, encoding))


def optimize_parameters(
    model: PanelModel,
    padding: LearnedPadding,
    pair_count: int,
    compute_loss: LossFunction,
    budget: Budget,
    *,
    is_full_resolution: bool = False,
    trainable: Sequence[nn.Parameter] | None = None,
    frozen: Sequence[nn.Parameter] = (),
    lr_scale: float = 1,
    on_progress: ProgressCallback | None = None,
    checkpoint: FitCheckpoint | None = None,
) -> BudgetClock:
    """Run one phase of Adam, with a linear warm-up and a linear decay of the learning rate.

    Args:
        model: The model, which is updated in place.
        padding: The scenes outside the frames, which are updated in place.
        pair_count: The number of calibration pairs, which sets the strength of the regularization.
        compute_loss: The data term.
        budget: The length of the phase.
        is_full_resolution: Whether `compute_loss` compares pixels instead of block means. It selects the parameters
            that are frozen.
        trainable: The only parameters of `model` that may change. The default is all of them.
        frozen: Further parameters that do not change.
        lr_scale: A factor on all learning rates.
        on_progress: Called with the completed fraction and a status line.
        checkpoint: Saves the state periodically, and restores the state of an interrupted phase.

    Returns:
        The phase's expired clock.
    """
    optics = model.optics
    # At full resolution, the gradient of the parameters that act before the far PSF would cost another FFT.
    before_far_psf = [optics.far_colour, optics.reach, optics.source_shading]
    smaller_than_blocks = [optics.core_slopes, optics.drift_slopes, model.fixed.stripes]
    model.requires_grad_(trainable is None)
    for parameter in trainable or ():
        parameter.requires_grad_(True)
    for parameter in (*frozen, *(before_far_psf if is_full_resolution else smaller_than_blocks)):
        parameter.requires_grad_(False)

    base_learning_rates = (_CORE_PSF_LR, _COLOR_AND_SHADING_LR, _FAR_PSF_LR, _COLOR_AND_SHADING_LR)
    color_parameters = [*optics.list_color_parameters(), *before_far_psf, optics.sink_shading]
    parameter_groups = [
        {"params": [optics.core_slopes, optics.drift_slopes]},
        {"params": [*color_parameters, *model.fixed.parameters(), padding.changes]},
        {"params": [optics.shift, *optics.lobes.parameters()]},
        # A checkpoint identifies parameters by their index, so those that earlier releases lack come last.
        {"params": [optics.core_shading]},
    ]
    optimizer = torch.optim.Adam(parameter_groups, betas=_ADAM_BETAS, eps=_ADAM_EPSILON)
    regularization_weight = get_regularization_weight(pair_count)

    modules = nn.ModuleList([model, padding])
    clock = checkpoint.start_phase(modules, optimizer, budget) if checkpoint else BudgetClock(budget)
    while (progress := clock.progress) < 1:
        lr_factor = min(_INITIAL_LR_FACTOR + progress * _LR_WARMUP_SLOPE, 1, _LR_DECAY_SLOPE * (1 - progress))
        for group, base_learning_rate in zip(optimizer.param_groups, base_learning_rates, strict=True):
            group["lr"] = lr_scale * base_learning_rate * lr_factor
        loss = compute_loss(clock.step)
        optimizer.zero_grad()
        (loss + regularization_weight * compute_regularization(model, pair_count)).backward()
        smooth_lobe_gradients(model, regularization_weight)
        optimizer.step()
        clock.step += 1
        if checkpoint:
            checkpoint.save_if_due(clock)
        if on_progress and clock.step % _PROGRESS_INTERVAL_STEPS == 0:
            on_progress(clock.progress, f"step {clock.step}, loss {loss.item():.2e}")
    return clock


def find_encoding(pairs: Sequence[Pair]) -> Encoding:
    """Return the encoding that the files of `pairs` are tagged with or, if they are untagged, the one that fits them.

    Blur is linear only after the correct transfer function is inverted, so a short trial fit reaches a lower loss with
    the correct one. A tie selects sRGB, the encoding of most untagged files.

    Raises:
        ImageError: The files' tags conflict, or the pairs are too small.
    """
    if stated_encoding := find_stated_encoding(pairs):
        return stated_encoding
    check_sensor_size(pairs[0].size)
    trial_pairs = pairs[:: ceil(len(pairs) / _TRIAL_MAX_PAIR_COUNT)]
    linear_loss = _run_trial_fit(trial_pairs, "linear")
    srgb_loss = _run_trial_fit(trial_pairs, "srgb")
    return "linear" if linear_loss < _MAX_LINEAR_LOSS_RATIO * srgb_loss else "srgb"


@torch.no_grad()
def compute_fit_metrics(model: PanelModel, pairs: Sequence[Pair]) -> tuple[FitScore, ...]:
    """Return, for each of `pairs`, the PSNR of the reference and of `model`'s prediction against the capture."""
    if not pairs:
        return ()
    camera = model.build_camera()
    scores = []
    for pair in pairs:
        if model.optics.flare:
            signal = predict_flare_signal(camera, pair)
        else:
            signal = _predict_signal(camera, recover_scene(model, pair.reference))
        encoded = from_linear(signal + model.capture_zipper(signal), model.encoding).clamp(0, 1)
        predicted = 255 * encoded[0].permute(1, 2, 0).cpu().numpy()
        score = FitScore(
            pair=pair.name,
            reference=round(compute_psnr(pair.reference, pair.capture), 2),
            model=round(compute_psnr(predicted, pair.capture), 2),
            low_pass=round(compute_low_pass_psnr(predicted, pair.capture), 2),
            simulated=bool(pair.simulation),
        )
        scores.append(score)
    return tuple(scores)


def _subsample_pairs(pairs: Sequence[Pair], max_pixel_count: int) -> Sequence[Pair]:
    """Return evenly spaced pairs, at least one, whose total size is at most about `max_pixel_count`."""
    return pairs[:: ceil(len(pairs) * pairs[0].size.pixel_count / max_pixel_count)]


def _split_budget(budget: Budget, block_size: int) -> tuple[Budget, Budget, Budget]:
    """Return the budgets of the first phase on block means, the full-resolution phase and the last phase."""
    block_steps = _MAX_BLOCK_STEPS
    if budget.steps is not None:
        block_steps = min(block_steps, budget.steps * block_size**3 // _BLOCK_STEP_DIVISOR)

    def get_minutes(fraction: float) -> float | None:
        return None if budget.minutes is None else fraction * budget.minutes

    return (
        Budget(block_steps // 2, get_minutes(_LAST_PHASE_TIME_FRACTION / 2)),
        Budget(budget.steps, get_minutes(_PIXEL_PHASE_TIME_FRACTION)),
        Budget(block_steps, get_minutes(_LAST_PHASE_TIME_FRACTION)),
    )


def _predict_signal(camera: Camera, linear_rgb: Tensor) -> Tensor:
    """Return the sensor's signal before demosaicing and noise, with replicate padding outside the frame."""
    return camera.apply_fixed_pattern(camera.apply_psf(camera.pad_scene(linear_rgb)))


def _run_trial_fit(pairs: Sequence[Pair], encoding: Encoding) -> float:
    """Return the loss after a short fit to downscaled copies of `pairs`, assuming that they are in `encoding`."""
    sensor = pairs[0].size
    factor = max(1, min(round(max(sensor) / _TRIAL_LONG_SIDE), min(sensor) // MIN_SENSOR_SIDE))

    def downsample_pixels(pixels: np.ndarray) -> np.ndarray:
        return to_pixels(from_linear(F.avg_pool2d(to_linear(to_tensor(pixels), encoding), factor), encoding))

    pairs = [Pair(pair.name, downsample_pixels(pair.capture), downsample_pixels(pair.reference)) for pair in pairs]
    model = PanelModel(pairs[0].size, encoding)
    padding = LearnedPadding(pairs)
    captures = to_linear(torch.cat([to_tensor(pair.capture) for pair in pairs]), encoding)
    references = to_linear(torch.cat([to_tensor(pair.reference) for pair in pairs]), encoding)
    initialize_optics(model, captures, references)
    if len(pairs) == 1:
        # The ghost, a free additive image, would absorb all the error of a single pair in either encoding.
        model.fixed.reflection.register_hook(torch.zeros_like)
    compute_loss = build_block_loss(model, pairs, padding, _TRIAL_BLOCK_SIZE, correct_bias=False)
    optimize_parameters(model, padding, pair_count=1, compute_loss=compute_loss, budget=_TRIAL_BUDGET)
    return compute_loss(0).item()
