"""The choices that `adapt` makes for the user: the recipe's settings, and which shipped weights to start from.

A *setting* is a `KEY=VALUE` override of a shipped recipe. A *source* is where most training batches come from: the
physical panel model, the real pairs, or the learned degradation network.
"""

from collections.abc import Sequence
from math import ceil
from statistics import fmean

import torch

from ...artifacts.panel import GENERIC_WEIGHTS, Panel, get_shipped_weights_path, list_shipped_panels
from ...artifacts.roles import DEGRADATION_NETWORK, PHYSICS_METHOD, VIDEO_NETWORK
from ...calibration.optics_fit import is_large_sensor
from ...core.geometry import resolve_sensor_roi
from ...data.pairs import Pair
from ...model.physics.panel_model import PanelModel
from ...model.tensors import select_device
from ...model.weights import load_weights
from ...synthesis.pretrained import BatchBuilder
from ...synthesis.samples import Sample
from .result import REAL_PAIRS_SOURCE

LARGE_DATASET_PAIR_COUNT = 12
"""From this many training pairs, training on the real pairs may beat simulation even if the panel model fits well."""
MIN_GOOD_FIT_PSNR = 35.0
"""Of the panel model, low-pass. The shipped panels have 45 dB on unseen pairs, and a phone's flare leaves 22 dB."""

MIN_SHIPPED_PANEL_ADVANTAGE_DB = 2.0
"""Over the generic weights, to justify a research licence. On their own pairs, the shipped panels lead by 6 or more."""

SOURCE_SETTINGS = {
    PHYSICS_METHOD: ("data.real_pair_probability=0.1",),
    REAL_PAIRS_SOURCE: ("data.real_pair_probability=0.95", "data.batch_repeats=1"),
    DEGRADATION_NETWORK: (
        "data.real_pair_probability=0.6",
        "data.batch_repeats=1",
        f"data.degradation_model={DEGRADATION_NETWORK}",
    ),
}
"""The settings for training a restoration network on each source."""
DEGRADATION_NETWORK_SETTINGS = (
    "data.real_pair_probability=0.85",
    "data.batch_repeats=1",
    "data.crop_probability=0",
    "data.resize_probability=0",
    "optimizer.learning_rate=4e-3",
)
"""The settings for training the degradation network itself."""

_FLARE_SETTINGS = ("auxiliary_loss.lamp_weight=2", "data.batch_repeats=2")
"""For a panel that was calibrated on lamps, or made from a PSF alone."""

_CPU_BATCH_PIXELS = 300_000
_GPU_BATCH_PIXELS = 2_100_000
_WINDOW_REPEAT_COUNT = 2
"""Simulating the frame that 16 windows share costs about as much as ten steps."""
_CPU_RANGE_CALIBRATION_PIXELS = 3_000_000
_MIN_RANGE_CALIBRATION_BATCHES = 2
_MAX_RANGE_CALIBRATION_BATCHES = 24
_GENERATED_TILE_COUNT = 24
_FINE_TUNING_LEARNING_RATE = 1.5e-3

_UNZOOMED_SENSOR_SIDE = 1024
_MAX_CLEAN_IMAGE_ZOOM = 2
_REFERENCE_ZOOM = 1.25
_ZOOM_RANGE_FACTORS = (0.65, 1.6)

_COMPARISON_PIXELS = 2_000_000
_MIN_COMPARISON_PAIRS = 2


def build_recipe_settings(panel: Panel, has_clean_images: bool) -> list[str]:
    """Return the settings that suit a shipped recipe to a short run.

    Args:
        panel: The calibrated panel.
        has_clean_images: Whether the user gave clean images. Otherwise scenes are made from the pairs' references.
    """
    is_gpu = select_device().type == "cuda"
    batch_pixels = max(panel.sensor.pixel_count, _GPU_BATCH_PIXELS if is_gpu else _CPU_BATCH_PIXELS)
    if is_large_sensor(panel.sensor):
        batch_pixels = _CPU_BATCH_PIXELS
    calibration_batch_count = _MAX_RANGE_CALIBRATION_BATCHES
    if not is_gpu:
        affordable_count = max(_MIN_RANGE_CALIBRATION_BATCHES, _CPU_RANGE_CALIBRATION_PIXELS // batch_pixels)
        calibration_batch_count = min(calibration_batch_count, affordable_count)

    # Photographs are sharper than a large sensor's pixels and not linear, whereas references already match the sensor.
    zoom = _REFERENCE_ZOOM
    if has_clean_images:
        zoom = min(max(max(panel.sensor) / _UNZOOMED_SENSOR_SIDE, 1), _MAX_CLEAN_IMAGE_ZOOM)
    zoom_range = ", ".join(f"{factor * zoom:.2f}" for factor in _ZOOM_RANGE_FACTORS)
    needs_linearization = has_clean_images and panel.encoding == "linear"

    # The 0.001 keeps rounding from leaving the batch one frame short.
    settings = [f"data.batch_megapixels={batch_pixels / 1e6 + 0.001:.3f}", f"data.zoom_range=[{zoom_range}]"]
    if not needs_linearization:
        settings.append("data.gamma_range=[0.8, 1.5]")
    has_flare = PanelModel.from_panel(panel).optics.expects_lamps
    if has_flare:
        settings += _FLARE_SETTINGS
    if is_large_sensor(panel.sensor):
        settings += [f"data.window_megapixels={batch_pixels / 1e6}", f"data.batch_repeats={_WINDOW_REPEAT_COUNT}"]
    return [
        *settings,
        f"data.generated_tile_count={0 if has_clean_images else _GENERATED_TILE_COUNT}",
        "data.mixup_probability=0.4",
        f"data.jitter_strength={1 if has_flare or has_poor_fit(panel) else 0}",
        "data.resize_probability=0.1",
        "data.crop_probability=0.05",
        f"optimizer.learning_rate={_FINE_TUNING_LEARNING_RATE}",
        f"quantize.calibration_batch_count={calibration_batch_count}",
        "checkpoint_seconds=20",
    ]


def compute_fit_psnr(panel: Panel) -> float | None:
    """Return the mean low-pass PSNR of `panel`'s model on its unseen or else its fitted pairs, or None without any."""
    scores = panel.model_header.fit.unseen or panel.model_header.fit.fitted
    return fmean(score.low_pass for score in scores) if scores else None


def has_poor_fit(panel: Panel) -> bool:
    """Return whether `panel`'s model predicts the captures too poorly to rely on its simulations."""
    psnr = compute_fit_psnr(panel)
    return psnr is not None and psnr < MIN_GOOD_FIT_PSNR


@torch.no_grad()
def find_closest_weights(panel: Panel, pairs: Sequence[Pair]) -> str:
    """Return `GENERIC_WEIGHTS`, or the shipped panel whose video network restores `panel`'s `pairs` clearly better.

    The comparison ignores brightness and colour, which fine-tuning corrects quickly.
    """
    max_pair_count = max(_MIN_COMPARISON_PAIRS, _COMPARISON_PIXELS // panel.sensor.pixel_count)
    sampled_pairs = pairs[:: ceil(len(pairs) / max_pair_count)]

    def compute_similarity_db(shipped_name: str) -> float:
        network, _ = load_weights(get_shipped_weights_path(shipped_name, VIDEO_NETWORK))
        build_batch = BatchBuilder(network.signature, panel.flat_field, torch.device("cpu"))
        similarity = 0.0
        for pair in sampled_pairs:
            batch = build_batch(Sample.from_pair(pair), resolve_sensor_roi(pair.size, panel.sensor))
            planes = torch.cat([network(*batch.inputs).clamp(0, 1), batch.target], 1)[0, :, ::3, ::3].flatten(1)
            # Each colour of the output against the same colour of the target.
            correlations = planes.corrcoef().nan_to_num().diagonal(3)
            similarity -= 10 * float((1.0001 - correlations).log10().mean())
        return similarity / len(sampled_pairs)

    scores = {name: compute_similarity_db(name) for name in (GENERIC_WEIGHTS, *list_shipped_panels())}
    scores[GENERIC_WEIGHTS] += MIN_SHIPPED_PANEL_ADVANTAGE_DB
    return max(scores, key=scores.__getitem__)
