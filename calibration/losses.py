"""The data terms of the panel model's fit: the error of the predicted captures, per pixel or on block means.

A pair is a capture through the panel and a reference without it. The model predicts the capture from a scene, which is
the reference in linear light plus a margin around the frame. The loss on block means is much faster.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.pairs import Pair
from ..imaging.color.transfer import Encoding, from_linear, to_linear
from ..model.physics.convolution import (
    CORE_FFT_SIDE,
    CORE_TILE_HALO,
    CORE_TILE_SIDE,
    compute_cropped_irfft2,
    compute_otf,
    compute_tile_otfs,
    filter_tile_spectra,
)
from ..model.physics.grids import resize_grid
from ..model.physics.panel_model import PanelModel
from ..model.tensors import to_tensor
from .inverse_filter import build_inverse_filter
from .sensor_fit import remove_high_frequencies

_PIXELS_PER_STEP = 280_000
_TILES_PER_STEP = 12
_BLOCKS_PER_STEP = 200_000
_MAX_CACHED_PIXELS = 16 * 2048 * 1024
_SMOOTH_L1_BETA = 0.02

_PADDING_CELLS_PER_LONG_SIDE = 36
_PADDING_COLOR_MEAN_GAIN = 3
"""Makes the padding's brightness converge faster than its colour."""
_PADDING_INTENSITY_OFFSET = 0.02
"""Lets the learned gain also brighten the padding next to a black edge."""
_PADDING_PRIOR_WEIGHT = 8e-3

LossFunction = Callable[[int], Tensor]
"""Takes the index of an optimization step, which selects the batch, and returns the scalar loss."""


class LearnedPadding(nn.Module):
    """The scene just outside the frame of each of `pairs`, which is observed only through its glare.

    With replicate padding alone, the ghost (the fixed stray light) and the far PSF would absorb the padding's error.

    Attributes:
        changes: (pair count, 3, rows, columns), a low-resolution logarithmic gain on the replicate padding.
    """

    def __init__(self, pairs: Sequence[Pair]) -> None:
        super().__init__()
        self._indices_by_id = {id(pair): index for index, pair in enumerate(pairs)}
        sensor = pairs[0].size
        row_count = ceil(sensor.height / max(sensor) * _PADDING_CELLS_PER_LONG_SIDE) + 2
        column_count = ceil(sensor.width / max(sensor) * _PADDING_CELLS_PER_LONG_SIDE) + 2
        self.changes = nn.Parameter(torch.zeros(len(pairs), 3, row_count, column_count))

    def forward(self, linear_rgb: Tensor, pairs: Sequence[Pair], margin: int) -> Tensor:
        """Return the (N, 3, H, W) images `linear_rgb` of the N `pairs`, padded by `margin` on each side."""
        padded = F.pad(linear_rgb, (margin,) * 4, mode="replicate")
        margin_mask = F.pad(torch.zeros_like(linear_rgb[0, 0]), (margin,) * 4, value=1)
        log_gains = self._select_log_gains(pairs)
        log_gains = (_PADDING_COLOR_MEAN_GAIN * log_gains.mean(1, keepdim=True) + log_gains).flatten(0, 1)
        # The change is proportional to the scene, so that a constant lamp beside the monitor is left to the ghost.
        relative_change = resize_grid(log_gains.exp() - 1, (padded.shape[2], padded.shape[3])).view(padded.shape)
        return padded.addcmul(relative_change, (padded + _PADDING_INTENSITY_OFFSET) * margin_mask)

    def compute_prior(self, pairs: Sequence[Pair]) -> Tensor:
        """Return the L2 penalty on the learned padding of `pairs`."""
        return _PADDING_PRIOR_WEIGHT * self._select_log_gains(pairs).square().mean()

    def _select_log_gains(self, pairs: Sequence[Pair]) -> Tensor:
        return self.changes[[self._indices_by_id[id(pair)] for pair in pairs]]


def build_pixel_loss(model: PanelModel, pairs: Sequence[Pair], padding: LearnedPadding) -> LossFunction:
    """Return the full-resolution loss of `model` on batches of `pairs`. It gives `padding` no gradient."""
    batch_size = min(len(pairs), ceil(_PIXELS_PER_STEP / model.sensor.pixel_count))

    @lru_cache(max(1, _MAX_CACHED_PIXELS // model.sensor.pixel_count))
    def prepare_pair(index: int) -> tuple[Tensor, Tensor]:
        pair = pairs[index]
        scene = padding(recover_scene(model, pair.reference), [pair], model.optics.margin).detach()
        return scene, to_tensor(pair.capture, scene.device)

    def compute_loss(step: int) -> Tensor:
        batch = [prepare_pair((step * batch_size + offset) % len(pairs)) for offset in range(batch_size)]
        scenes = torch.cat([scene for scene, _ in batch])
        captures = torch.cat([capture for _, capture in batch])
        camera = model.build_camera()
        return _compare_pixels(camera.apply_fixed_pattern(camera.apply_psf(scenes)), captures, model.encoding)

    return compute_loss


@torch.no_grad()
def build_tile_loss(model: PanelModel, pairs: Sequence[Pair], padding: LearnedPadding) -> LossFunction:
    """Return the full-resolution loss on random tiles of `pairs`, as a function of the core PSF of `model` alone.

    The frames are predicted once. A step adds the effect of the core PSF's change since then, and so needs no far PSF.
    Each side of the sensor must be at least `CORE_TILE_SIDE`.
    """
    optics = model.optics
    camera = model.build_camera()
    scenes = torch.cat([padding(recover_scene(model, pair.reference), [pair], optics.margin) for pair in pairs])
    signals = torch.cat([camera.apply_fixed_pattern(camera.apply_psf(scene[None])) for scene in scenes])
    captures = torch.cat([to_tensor(pair.capture, scenes.device) for pair in pairs])
    gains = (camera.gain * camera.psf_operator.core_gain).expand_as(signals)
    scenes = F.pad(scenes, (CORE_TILE_HALO - optics.margin,) * 4)
    initial_core_psf = optics.compute_core_psf()
    initial_drift_psf = optics.compute_drift_psf()
    drift_weights = optics.compute_drift_weights(model.sensor)
    tile_counts = (len(pairs), model.sensor.height // CORE_TILE_SIDE, model.sensor.width // CORE_TILE_SIDE)

    def compute_loss(step: int) -> Tensor:
        indices = np.random.default_rng(step).integers(tile_counts, size=(_TILES_PER_STEP, 3))
        pair_indices, rows, columns = torch.from_numpy(indices).to(scenes.device).unbind(1)

        def select_tiles(images: Tensor, side: int = CORE_TILE_SIDE) -> Tensor:
            """Return (1, 3, tile count, 1, `side`, `side`): the tiles as one column of a frame."""
            tiles = images.unfold(2, side, CORE_TILE_SIDE).unfold(3, side, CORE_TILE_SIDE)
            return tiles[pair_indices, :, rows, columns].transpose(0, 1)[None, :, :, None]

        core_otf = compute_otf(optics.compute_core_psf() - initial_core_psf, (CORE_FFT_SIDE, CORE_FFT_SIDE))
        drift_change = optics.compute_drift_psf() - initial_drift_psf
        tile_otfs = compute_tile_otfs(drift_change, drift_weights[:, rows, columns, None])
        spectra = filter_tile_spectra(torch.fft.rfft2(select_tiles(scenes, CORE_FFT_SIDE)), core_otf, tile_otfs)
        change = compute_cropped_irfft2(spectra, CORE_TILE_HALO, (CORE_TILE_SIDE, CORE_TILE_SIDE))
        signal = select_tiles(signals).addcmul(change, select_tiles(gains))
        return _compare_pixels(signal, select_tiles(captures), model.encoding)

    return compute_loss


def _compare_pixels(signal: Tensor, captures: Tensor, encoding: Encoding) -> Tensor:
    """Return the loss of the predicted linear `signal` against `captures`, which are in `encoding`."""
    predicted = from_linear(signal, encoding)
    # A saturated sample gives only a lower bound on the light.
    predicted = torch.where(captures < 1, predicted, predicted.clamp_max(1))
    return F.smooth_l1_loss(predicted, captures, beta=_SMOOTH_L1_BETA)


@torch.no_grad()
def build_block_loss(
    model: PanelModel,
    pairs: Sequence[Pair],
    padding: LearnedPadding,
    block_size: int,
    correct_bias: bool,
    deconvolve: bool = False,
) -> LossFunction:
    """Return the loss on block means, including the prior of `padding`.

    Args:
        model: The model to fit.
        pairs: The pairs that the batches are taken from.
        padding: The scenes outside the frames.
        block_size: The side of a block in pixels.
        correct_bias: Whether the approximate prediction on blocks is offset to equal the block means of the full
            model at its current parameters, as in multigrid methods.
        deconvolve: Whether the error is deconvolved, so that it counts as in a restored image. Behind a hazy panel,
            the glare from outside the frame otherwise outweighs the faint detail that restoration amplifies. Behind
            a clear one, deconvolution amplifies the pairs' misregistration, which the ghost then absorbs.
    """
    device = model.optics.level.device
    camera = model.build_camera()

    def compute_block_means(images: Tensor) -> Tensor:
        return F.avg_pool2d(images, block_size, ceil_mode=True)

    scene_means = []
    capture_means = []
    saturated_fractions = []
    full_prediction_means = []
    for pair in pairs:
        if correct_bias:
            scene = recover_scene(model, pair.reference)
            blurred = camera.apply_psf(padding(scene, [pair], model.optics.margin))
            full_prediction_means.append(compute_block_means(camera.apply_fixed_pattern(blurred)))
        else:
            scene = to_linear(to_tensor(pair.reference, device), model.encoding)
        capture = to_linear(to_tensor(pair.capture, device), model.encoding)
        scene_means.append(compute_block_means(scene))
        capture_means.append(compute_block_means(capture))
        saturated_fractions.append(compute_block_means((capture >= 1).float()))
    scenes = torch.cat(scene_means)
    targets = from_linear(torch.cat(capture_means), model.encoding)
    has_saturation = torch.cat(saturated_fractions) > 0
    grid_shape = (scenes.shape[2], scenes.shape[3])

    def predict_blocks(batch: slice) -> Tensor:
        gain = resize_grid(model.fixed.compute_gain(), grid_shape)
        ghost = resize_grid(model.fixed.compute_ghost(), grid_shape)
        padded_scenes = padding(scenes[batch], pairs[batch], model.optics.get_block_margin(block_size))
        return torch.addcmul(ghost, model.optics.apply_psf_to_blocks(padded_scenes, block_size), gain)

    if correct_bias:
        offsets = torch.cat(full_prediction_means) - predict_blocks(slice(None))
    else:
        offsets = torch.zeros_like(scenes)
    weight_error = build_inverse_filter(model.optics, grid_shape, block_size) if deconvolve else nn.Identity()
    batch_count = min(len(pairs), ceil(targets[:, 0].numel() / _BLOCKS_PER_STEP))

    def compute_loss(step: int) -> Tensor:
        batch = slice(step % batch_count, None, batch_count)
        target = targets[batch]
        predicted = from_linear(predict_blocks(batch) + offsets[batch], model.encoding)
        predicted = torch.where(has_saturation[batch], predicted.minimum(target), predicted)
        error = weight_error(predicted - target)
        loss = F.smooth_l1_loss(error, torch.zeros_like(error), beta=_SMOOTH_L1_BETA)
        return loss + padding.compute_prior(pairs[batch])

    return compute_loss


def recover_scene(model: PanelModel, reference: np.ndarray) -> Tensor:
    """Return an (H, W, 3) uint8 `reference` as (1, 3, H, W) linear light, without `model`'s demosaicing artifacts."""
    linear_rgb = to_linear(to_tensor(reference, model.optics.level.device), model.encoding)
    return linear_rgb - model.reference_zipper(remove_high_frequencies(linear_rgb))
