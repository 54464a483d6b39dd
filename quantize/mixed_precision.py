"""Selection of the layers whose activations an INT8 model keeps in int16, to limit its loss of quality."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..model.base import Network
from ..model.layers.traversal import get_fake_quantizers, get_layer_name, simulate_int8
from ..synthesis.samples import Batch
from ..synthesis.stress_scenes import MAX_STRESS_PSNR_DROP, PSNR_CAP, compute_psnr_drop
from ..training.loop import VALIDATION_PAIRS_SET, ValidationSets, compute_validation_psnr
from .sensitivity import compute_error_fractions

_MAX_PRUNED_LAYER_COUNT = 24
"""With more int16 layers than this, testing each one's removal would take long and save little."""
_STRESS_THRESHOLD_FRACTION = 0.6
"""A safety margin on verification's threshold: the stress batches are crops, and PyTorch only simulates the file."""
_MIN_AGREEMENT_DB = 41
"""The lowest PSNR against the float output. A network that restores poorly hides much rounding in its own error, yet
its exported file must match PyTorch."""


def select_int16_layers(
    network: Network, sets: ValidationSets, max_loss: float, stress_batches: Sequence[Batch] = ()
) -> list[str]:
    """Mark a minimal set of layers as int16, so that the simulated INT8 network stays close to the float one.

    The layers are ranked by their fraction of the quantization error, and a binary search finds how many of the first
    are needed. Each of those that proves unnecessary is then removed again.

    Args:
        network: A calibrated network. It is left simulating INT8, with `is_int16` set on the selected layers.
        sets: The batches to score. The held-out validation pairs are ignored.
        max_loss: The largest PSNR drop against the float network on any set, in dB.
        stress_batches: Stress scenes, each of which must also meet verification's threshold, with a margin.

    Returns:
        The names of the selected layers. If no selection meets the limits, those of all layers.
    """
    sets = {name: batches for name, batches in sets.items() if batches and name != VALIDATION_PAIRS_SET}
    simulate_int8(network, False)
    checker = _QualityChecker(network, sets, stress_batches, max_loss)
    all_batches = [batch for batches in sets.values() for batch in batches]
    ranked_layers = _rank_layers(network, [*all_batches, *stress_batches])

    def is_sufficient(int16_layers: Collection[str]) -> bool:
        _set_int16_layers(network, int16_layers)
        return checker.is_within_limits()

    if is_sufficient([]):
        return []
    count = bisect_left(range(len(ranked_layers)), True, lo=1, key=lambda count: is_sufficient(ranked_layers[:count]))
    selected = ranked_layers[:count]
    if len(selected) <= _MAX_PRUNED_LAYER_COUNT:
        # The search has shown that the last layer is needed.
        for name in reversed(selected[:-1]):
            remaining = [other for other in selected if other != name]
            if is_sufficient(remaining):
                selected = remaining
    _set_int16_layers(network, selected)
    return selected


class _QualityChecker:
    """Compares a network with its own scores and outputs at construction, when it must be running in float."""

    @torch.no_grad()
    def __init__(
        self, network: Network, sets: ValidationSets, stress_batches: Sequence[Batch], max_loss: float
    ) -> None:
        self._network = network
        self._sets = sets
        self._max_loss = max_loss
        self._stress_sets = {str(index): [batch] for index, batch in enumerate(stress_batches)}
        self._float_scores = compute_validation_psnr(network, sets)
        self._float_stress_scores = compute_validation_psnr(network, self._stress_sets)
        self._float_reference_sets = {
            name: [replace(batch, target=network(*batch.inputs).clamp(0, 1)) for batch in batches]
            for name, batches in sets.items()
        }

    def is_within_limits(self) -> bool:
        scores = compute_validation_psnr(self._network, self._sets)
        if not all(self._float_scores[name] - score <= self._max_loss for name, score in scores.items()):
            return False
        agreements = compute_validation_psnr(self._network, self._float_reference_sets)
        if any(agreement < _MIN_AGREEMENT_DB for agreement in agreements.values()):
            return False
        max_stress_drop = _STRESS_THRESHOLD_FRACTION * MAX_STRESS_PSNR_DROP
        return all(
            compute_psnr_drop(self._float_stress_scores[name], score, PSNR_CAP) <= max_stress_drop
            for name, score in compute_validation_psnr(self._network, self._stress_sets).items()
        )


def _set_int16_layers(network: Network, int16_layers: Collection[str]) -> None:
    for name, quantizer in get_fake_quantizers(network).items():
        quantizer.is_int16 = name in int16_layers
    simulate_int8(network)


@torch.no_grad()
def _rank_layers(network: Network, batches: Sequence[Batch]) -> list[str]:
    """Return the layers of the float `network`, starting with the one whose rounding adds the most output error."""
    quantizers = get_fake_quantizers(network)

    def round_activation(name: str, activation: Tensor) -> Tensor:
        scale, zero_point = quantizers[get_layer_name(name)].get_quantization_params()
        return torch.fake_quantize_per_tensor_affine(activation, scale, zero_point, -128, 127)

    total_fractions: Counter[str] = Counter()
    for batch in batches:
        float_output = network(*batch.inputs).clamp(0, 1)
        total_fractions.update(compute_error_fractions(network, batch.inputs, float_output, round_activation))
    return [name for name, _ in total_fractions.most_common() if name in quantizers]
