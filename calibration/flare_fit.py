"""Fits the panel model to pairs whose lamps cause flare, together with each pair's latent variables.

A pair is a capture through the panel and a reference without it. In linear light, with * for convolution:

    scene = reference + lamps
    capture = clip(exposure * (flat field * (core PSF * scene + wide PSF * (scene + outside light)) + ghost))

The fit runs at the wide PSF's working resolution. For a larger sensor, a second phase fits the core PSF on crops.
"""

from collections.abc import Callable, Sequence
from math import ceil, log

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..core.budget import Budget, BudgetClock
from ..core.progress import ProgressCallback
from ..data.pairs import Pair
from ..imaging.color.transfer import Encoding, from_linear, to_linear
from ..imaging.lamps import LAMP_THRESHOLD
from ..model.physics.auto_exposure import compute_metering_error, fit_auto_exposure
from ..model.physics.convolution import CORE_TILE_HALO, PsfOperator
from ..model.physics.flare import LAMP_QUANTILE_COUNT, MAX_WORKING_SIDE, FlarePsf, add_outside_light, get_block_size
from ..model.physics.grids import resize_grid
from ..model.physics.optics import Optics
from ..model.physics.panel_model import Camera, PanelModel
from ..model.tensors import select_device, to_tensor
from .checkpoint import FitCheckpoint
from .latents import PairLatents
from .sensor_fit import apply_box_filter, fit_noise

_MAX_BLOOM_REFERENCE = 0.5
_BLOOM_FACTOR = 2
_MIN_BLOOM_FRACTION = 3e-4
_MIN_BLOOMING_PAIR_FRACTION = 0.25
_BRIGHTNESS_EPSILON = 1e-3

_MAX_PAIR_COUNT = 24
"""More pairs leave too few steps for each pair's latents, and hardly improve the model."""
_MAX_NOISE_PIXELS = 2048 * 1024
_NOISE_HIGH_PASS_SIDE = 5
_INITIAL_CORE_FRACTION = 0.5
_HUBER_DELTA = 0.03
_EXPOSURE_PRIOR_WEIGHT = 5e-3
_PYRAMID_DECAY_WEIGHT = 3e-4
_SHADING_CURVATURE_WEIGHT = 0.1
_GLARE_SHADING_WEIGHT = 2e-4
_MIN_LAMP_INTENSITY = 2.0
"""A dimmer clipped region is a lit surface, not a source."""

_COLOR_AND_SHADING_LR = 4e-3
_PSF_LR = 2e-2
_LATENT_LR = 0.12
_REFIT_LR = 0.25
_ADAM_BETAS = (0.9, 0.99)
_LATENT_BETAS = (0.7, 0.95)
_ADAM_EPSILON = 1e-10
_INITIAL_LR_FACTOR = 0.2
_LR_WARMUP_SLOPE = 15
_LR_DECAY_SLOPE = 1.6
_PROGRESS_INTERVAL_STEPS = 5
_REFIT_BUDGET = Budget(steps=40)

_CROP_PHASE_TIME_FRACTION = 0.2
_FIT_TIME_FRACTION = 0.9
_CROP_SIDE = 192
_CROPS_PER_PAIR = 8


def has_flare(pairs: Sequence[Pair], encoding: Encoding) -> bool:
    """Return whether the lamps in `pairs`, whose transfer function is `encoding`, are much brighter than white.

    The evidence is blooming: pixels that are dark in a reference with clipped regions, but brighter in its capture than
    an entirely white scene would make them. White content on a monitor cannot cause that.
    """
    blooming_count = 0
    for pair in pairs:
        stride = ceil(max(pair.size) / MAX_WORKING_SIDE)
        reference = to_tensor(pair.reference[::stride, ::stride].copy())
        if reference.max() <= LAMP_THRESHOLD:
            continue
        reference = to_linear(reference, encoding).mean(1)
        capture = to_linear(to_tensor(pair.capture[::stride, ::stride].copy()), encoding).mean(1)
        transmittance = float(capture.mean() / (reference.mean() + _BRIGHTNESS_EPSILON))
        white_response = min(_BLOOM_FACTOR * transmittance, float(to_linear(torch.tensor(LAMP_THRESHOLD), encoding)))
        is_blooming = (capture > white_response) & (reference < _MAX_BLOOM_REFERENCE)
        blooming_count += bool(is_blooming.float().mean() > _MIN_BLOOM_FRACTION)
    return blooming_count >= _MIN_BLOOMING_PAIR_FRACTION * len(pairs)


def fit_flare_model(
    pairs: Sequence[Pair],
    encoding: Encoding,
    budget: Budget,
    on_progress: ProgressCallback | None = None,
    checkpoint: FitCheckpoint | None = None,
    optics: Optics | None = None,
) -> tuple[PanelModel, BudgetClock]:
    """Fit a new panel model with a wide PSF. The parameters and the result are those of `fit_panel_model`."""
    pairs = pairs[:: ceil(len(pairs) / _MAX_PAIR_COUNT)]
    sensor = pairs[0].size
    block_size = get_block_size(sensor)
    # A measured PSF already has its core at full resolution.
    has_crop_phase = block_size > 1 and optics is None
    model = PanelModel(sensor, encoding, optics=optics)
    optics = model.optics
    flare = optics.enable_flare()
    all_latents = [PairLatents(pair, encoding, block_size) for pair in pairs]
    _initialize_light(model, all_latents)
    optics.finish_initialization()
    modules = nn.ModuleList([model, *all_latents]).to(select_device())

    def compute_loss(step: int) -> Tensor:
        latents = all_latents[step % len(pairs)]
        loss = _compute_pair_loss(model.optics.build_psf_operator(sensor), model, latents)
        loss = loss + _EXPOSURE_PRIOR_WEIGHT * latents.compute_log_exposure().square().mean()
        loss = loss + _PYRAMID_DECAY_WEIGHT * sum(level.square().mean() for level in flare.pyramid[1:])
        return loss + _compute_shading_prior(model)

    # The ghost stays uniform, since it would absorb the flare of lamps that several scenes have at one position.
    smooth_parameters = [*optics.list_color_parameters(), optics.far_colour, optics.source_shading, optics.sink_shading]
    parameter_groups = [
        {"params": [*smooth_parameters, model.fixed.shading, model.fixed.black], "lr": _COLOR_AND_SHADING_LR},
        {"params": list(flare.parameters()), "lr": _PSF_LR},
        {"params": list(modules[1:].parameters()), "lr": _LATENT_LR, "betas": _LATENT_BETAS},
    ]
    crop_fraction = _CROP_PHASE_TIME_FRACTION if has_crop_phase else 0
    main_budget = _scale_minutes(budget, _FIT_TIME_FRACTION - crop_fraction)
    clock = _minimize_loss(modules, parameter_groups, compute_loss, main_budget, on_progress, checkpoint)
    if has_crop_phase:
        core_group = {"params": [flare.log_core], "lr": _PSF_LR}
        crop_loss = _build_crop_loss(model, pairs, all_latents)
        _minimize_loss(modules, [core_group], crop_loss, _scale_minutes(budget, crop_fraction), None, checkpoint)

    _fit_sensor_noise(model, pairs, all_latents)
    log_exposures = _store_median_exposure(model, all_latents)
    _store_outside_light(flare, all_latents)
    if has_flare(pairs, encoding):
        _store_auto_exposure(model, all_latents, log_exposures)
        _store_lamp_intensities(flare, all_latents)
    return model, clock


def predict_flare_signal(camera: Camera, pair: Pair) -> Tensor:
    """Return the (1, 3, H, W) linear signal that the frozen `camera` predicts for `pair`, after fitting its latents."""
    model = camera.model
    latents = PairLatents(pair, model.encoding, get_block_size(model.sensor)).to(camera.gain.device)
    group = {"params": list(latents.parameters()), "lr": _REFIT_LR, "betas": _LATENT_BETAS}
    with torch.enable_grad():
        _minimize_loss(
            latents, [group], lambda _: _compute_pair_loss(camera.psf_operator, model, latents), _REFIT_BUDGET
        )
    return _predict_pixels(camera, pair, latents)


def _minimize_loss(
    modules: nn.Module,
    parameter_groups: list[dict],
    compute_loss: Callable[[int], Tensor],
    budget: Budget,
    on_progress: ProgressCallback | None = None,
    checkpoint: FitCheckpoint | None = None,
) -> BudgetClock:
    """Run Adam on `parameter_groups`, which have their peak learning rates. Freeze `modules` afterwards."""
    modules.requires_grad_(False)
    for group in parameter_groups:
        for parameter in group["params"]:
            parameter.requires_grad_(True)
    peak_learning_rates = [group["lr"] for group in parameter_groups]
    optimizer = torch.optim.Adam(parameter_groups, betas=_ADAM_BETAS, eps=_ADAM_EPSILON)
    clock = checkpoint.start_phase(modules, optimizer, budget) if checkpoint else BudgetClock(budget)
    while (progress := clock.progress) < 1:
        lr_factor = min(_INITIAL_LR_FACTOR + progress * _LR_WARMUP_SLOPE, 1, _LR_DECAY_SLOPE * (1 - progress))
        for group, peak_learning_rate in zip(optimizer.param_groups, peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * lr_factor
        loss = compute_loss(clock.step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        clock.step += 1
        if checkpoint:
            checkpoint.save_if_due(clock)
        if on_progress and clock.step % _PROGRESS_INTERVAL_STEPS == 0:
            on_progress(clock.progress, f"step {clock.step}, loss {loss.item():.2e}")
    modules.requires_grad_(False)
    return clock


def _scale_minutes(budget: Budget, fraction: float) -> Budget:
    return Budget(budget.steps, None if budget.minutes is None else fraction * budget.minutes)


@torch.no_grad()
def _initialize_light(model: PanelModel, all_latents: Sequence[PairLatents]) -> None:
    """Divide the transmittance between the core and the wide PSF. Medians estimate it, since lamps dominate means."""
    ratios = [
        (latents.capture.median() + _BRIGHTNESS_EPSILON) / (latents.reference.median() + _BRIGHTNESS_EPSILON)
        for latents in all_latents
    ]
    transmittance = float(torch.stack(ratios).quantile(0.25))
    optics = model.optics
    assert optics.flare is not None
    optics.level.fill_(_INITIAL_CORE_FRACTION * transmittance)
    optics.flare.log_light.fill_(log((1 - _INITIAL_CORE_FRACTION) * transmittance))


def _compute_shading_prior(model: PanelModel) -> Tensor:
    """Penalize uneven gains, which would otherwise absorb the light outside the frames."""
    optics = model.optics
    shading = model.fixed.shading
    curvature = shading.diff(n=2, dim=1).square().mean() + shading.diff(n=2, dim=2).square().mean()
    glare_shading = optics.source_shading.square().sum() + optics.sink_shading.square().sum()
    return _SHADING_CURVATURE_WEIGHT * curvature + _GLARE_SHADING_WEIGHT * glare_shading


def _compute_glare(psf_operator: PsfOperator, latents: PairLatents, frame: Tensor) -> Tensor:
    """Return the wide PSF's light at the working resolution, for the unclipped block means `frame`."""
    margin = ceil(psf_operator.margin / get_block_size(psf_operator.frame))
    scene = F.pad(frame, (margin,) * 4, mode="replicate")
    return psf_operator.apply_flare(add_outside_light(scene, latents.compute_outside_light(), margin))


def _compute_blurred_blocks(psf_operator: PsfOperator, model: PanelModel, latents: PairLatents) -> Tensor:
    """Return the light on the sensor at the working resolution, before the flat field and the pair's exposure."""
    frame = latents.reference + latents.compute_lamp_image()
    if get_block_size(model.sensor) == 1:
        direct = psf_operator.apply_core_psf(F.pad(frame, (psf_operator.margin,) * 4, mode="replicate"))
    else:
        direct = model.optics.apply_core_to_blocks(frame, get_block_size(model.sensor))
    return direct + _compute_glare(psf_operator, latents, frame)


def _compute_pair_loss(psf_operator: PsfOperator, model: PanelModel, latents: PairLatents) -> Tensor:
    blurred = _compute_blurred_blocks(psf_operator, model, latents)
    shape = (blurred.shape[2], blurred.shape[3])
    gain = resize_grid(model.fixed.compute_gain(), shape)
    signal = torch.addcmul(resize_grid(model.fixed.compute_ghost(), shape), blurred, gain)
    signal = signal * latents.compute_log_exposure().exp()
    return _compute_clipped_loss(signal, latents.capture, latents.is_clipped, model.encoding)


def _compute_clipped_loss(signal: Tensor, capture: Tensor, is_clipped: Tensor, encoding: Encoding) -> Tensor:
    """Return the Huber loss between two linear images in `encoding`. A clipped sample is only a lower bound."""
    error = from_linear(signal, encoding) - from_linear(capture, encoding)
    error = torch.where(is_clipped, error.clamp_max(0), error)
    return F.smooth_l1_loss(error, torch.zeros_like(error), beta=_HUBER_DELTA)


@torch.no_grad()
def _build_full_scene(camera: Camera, pair: Pair, latents: PairLatents) -> tuple[Tensor, Tensor]:
    """Return the unclipped frame of `pair`, and the wide PSF's light in it, both (1, 3, H, W)."""
    reference = to_linear(to_tensor(pair.reference, camera.gain.device), camera.model.encoding)
    lamps = latents.compute_lamp_image()
    glare = _compute_glare(camera.psf_operator, latents, latents.reference + lamps)
    shape = reference.shape[2:]
    return reference + F.interpolate(lamps, shape), F.interpolate(glare, shape, mode="bilinear")


@torch.no_grad()
def _predict_pixels(camera: Camera, pair: Pair, latents: PairLatents) -> Tensor:
    frame, glare = _build_full_scene(camera, pair, latents)
    blurred = camera.psf_operator.apply_core_psf(camera.pad_scene(frame)) + glare
    return camera.apply_fixed_pattern(blurred) * latents.compute_log_exposure().exp()


@torch.no_grad()
def _build_crop_loss(
    model: PanelModel, pairs: Sequence[Pair], all_latents: Sequence[PairLatents]
) -> Callable[[int], Tensor]:
    """Return the loss of the core PSF on full-resolution crops, with everything else at its current value."""
    camera = model.build_camera()
    side = min(_CROP_SIDE, *model.sensor)
    random = np.random.default_rng(0)
    crops = []
    for pair, latents in zip(pairs, all_latents, strict=True):
        frame, glare = _build_full_scene(camera, pair, latents)
        exposure = latents.compute_log_exposure().exp()
        capture = to_tensor(pair.capture, frame.device)
        images = (frame, exposure * camera.gain[None], exposure * camera.apply_fixed_pattern(glare), capture)
        for left, top in random.integers(np.subtract(model.sensor, side - 1), size=(_CROPS_PER_PAIR, 2)):
            crops.append(torch.cat([image[..., top : top + side, left : left + side] for image in images]))
    order = random.permutation(len(crops))

    def compute_loss(step: int) -> Tensor:
        crop = crops[order[step % len(crops)]]
        kernel = model.optics.compute_core_psf().flip(2, 3)
        direct = F.conv2d(crop[:1], kernel, padding="same")
        interior = (..., slice(CORE_TILE_HALO, -CORE_TILE_HALO), slice(CORE_TILE_HALO, -CORE_TILE_HALO))
        _, gain, offset, capture = crop[interior].split(1)
        signal = torch.addcmul(offset, direct[interior], gain)
        return _compute_clipped_loss(
            signal, to_linear(capture, model.encoding), capture > LAMP_THRESHOLD, model.encoding
        )

    return compute_loss


def _fit_sensor_noise(model: PanelModel, pairs: Sequence[Pair], all_latents: Sequence[PairLatents]) -> None:
    camera = model.build_camera()
    device = camera.gain.device
    indices = range(0, len(pairs), ceil(len(pairs) * model.sensor.pixel_count / _MAX_NOISE_PIXELS))
    signals = []
    captures = []
    references = []
    # Of a large frame, a central band is enough. It starts on an even row, which keeps the Bayer mosaic's phase.
    top = max(0, model.sensor.height - _MAX_NOISE_PIXELS // model.sensor.width) // 4 * 2
    rows = slice(top, model.sensor.height - top)
    for index in indices:
        capture = to_linear(to_tensor(pairs[index].capture[rows], device), model.encoding)
        signal = _predict_pixels(camera, pairs[index], all_latents[index])[..., rows, :].clamp(0, 1)
        # The smooth part of the residual is model error, which would be simulated as blotchy noise.
        signals.append(signal + apply_box_filter(capture - signal, _NOISE_HIGH_PASS_SIDE))
        captures.append(capture)
        references.append(to_linear(to_tensor(pairs[index].reference[rows], device), model.encoding))
    fit_noise(model.noise, signals, captures, references)
    # The model's errors at small lamps and reflections are indistinguishable from hot pixels.
    model.noise.hot.zero_()


def _store_median_exposure(model: PanelModel, all_latents: Sequence[PairLatents]) -> Tensor:
    """Move the pairs' median exposure into `model`, and return the (N,) logarithms of theirs relative to it."""
    optics = model.optics
    assert optics.flare is not None
    log_exposures = torch.stack([latents.compute_log_exposure() for latents in all_latents])
    log_exposure = log_exposures.quantile(0.5, 0)
    for parameter in optics.list_color_parameters():
        parameter.mul_(log_exposure.exp()[..., 0])
    optics.flare.log_light.add_(log_exposure)
    return (log_exposures - log_exposure).mean((1, 2, 3))


def _store_auto_exposure(model: PanelModel, all_latents: Sequence[PairLatents], log_exposures: Tensor) -> None:
    assert model.optics.flare is not None
    psf_operator = model.optics.build_psf_operator(model.sensor)
    metering_errors = [
        compute_metering_error(_compute_blurred_blocks(psf_operator, model, latents), latents.reference)
        for latents in all_latents
    ]
    model.optics.flare.auto_exposure.copy_(fit_auto_exposure(torch.cat(metering_errors), log_exposures))


def _store_outside_light(flare: FlarePsf, all_latents: Sequence[PairLatents]) -> None:
    outside_lights = [
        latents.compute_outside_light().mean(0) / (latents.reference.mean() + _BRIGHTNESS_EPSILON)
        for latents in all_latents
    ]
    flare.outside_light.copy_(torch.stack(outside_lights).mean(0))


def _store_lamp_intensities(flare: FlarePsf, all_latents: Sequence[PairLatents]) -> None:
    intensities = torch.cat([latents.compute_lamp_intensities() for latents in all_latents])
    intensities = intensities[intensities > _MIN_LAMP_INTENSITY]
    if not len(intensities):
        intensities = intensities.new_tensor([_MIN_LAMP_INTENSITY])
    fractions = torch.linspace(0, 1, LAMP_QUANTILE_COUNT, device=intensities.device)
    flare.lamp_intensities.copy_(intensities.quantile(fractions))
