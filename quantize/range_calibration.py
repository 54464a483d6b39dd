"""Calibration of the 8-bit range of each activation, by the error that it causes at the network's output.

A narrow range clips, and a wide one rounds coarsely. A percentile cannot distinguish a harmless outlier from a bright
region whose clipping ruins the image, nor a layer whose rounding is visible from one whose rounding is not. The
gradient g of a random projection of the output can: an error e in an activation adds (g . e)^2 to the output's squared
error, on average. One backward pass per image thus gives the cost of every candidate range of every activation.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.layers.fake_quantize import FakeQuantize
from ..model.layers.traversal import get_fake_quantizers, get_layer_name, hook_activations
from ..synthesis.samples import Batch
from ..training.losses import compute_floored_mse

_MIN_LIMIT_LOG2 = -7
_MAX_LIMIT_LOG2 = 9
_LIMITS_PER_OCTAVE = 12
_CANDIDATE_LIMITS = F.pad(
    2
    ** (torch.arange(_MIN_LIMIT_LOG2 * _LIMITS_PER_OCTAVE, _MAX_LIMIT_LOG2 * _LIMITS_PER_OCTAVE) / _LIMITS_PER_OCTAVE),
    (1, 0),
)
"""The candidate magnitudes for each end of a range: zero, then steps of 6%."""
_MAX_HEADROOM = 1.5
"""A range may exceed the observed extremes by this factor."""
_GPU_HISTOGRAM_COPIES = 256
_STRIP_COUNT = 8
"""One projection underestimates an error a hundredfold in one case of twelve. The sum over image strips does not."""
_MAX_BASELINE_MSE = 10**-3.4
"""34 dB. An image that is restored worse would hide clipping in its own error, yet the export must match PyTorch."""
_MIN_BASELINE_FRACTION = 0.25
"""The baseline is at least this fraction of an image's real error. Text is restored to about 20 dB, and matching
PyTorch there as closely as on a photograph would take ranges too coarse for photographs."""
_NEGLIGIBLE_COST = 1e-4
"""A relative squared error of 0.0004 dB. The widest range within this of the optimum is chosen."""
_CLIPPED_FRACTION = 1e-3
"""The fraction of a solid scene's activations that may clip at each end. It excludes the frame's border."""
_QUANTILE_SAMPLE_COUNT = 50_000


class _RangeStatistics:
    """The statistics of one activation on one image.

    Attributes:
        max_magnitudes: (2,) the magnitudes of the most negative and of the most positive value.
        histograms: (2, strips, 2, candidates) the sums of g, and of g times the magnitude, within each horizontal
            strip, over the negative and over the positive values that lie just beyond each candidate limit.
        sensitivity: g . g, the squared output error per unit variance of rounding noise.
    """

    def __init__(self, device: torch.device) -> None:
        self.max_magnitudes = torch.zeros(2, device=device)
        self.histograms = torch.zeros(2, _STRIP_COUNT, 2, len(_CANDIDATE_LIMITS), device=device)
        self.sensitivity = torch.zeros((), device=device)

    def observe_values(self, activation: Tensor) -> None:
        minimum, maximum = activation.detach().aminmax()
        self.max_magnitudes = self.max_magnitudes.maximum(torch.stack([-minimum, maximum]))

    def accumulate_gradient(self, activation: Tensor, gradient: Tensor) -> None:
        values = activation.movedim(1, -1).flatten().float()
        gradient = gradient.movedim(1, -1).flatten().float()
        self.sensitivity += gradient.dot(gradient)

        # A value's bin is the number of nonzero limits below its magnitude. Positive values have a second set of bins.
        limit_count = len(_CANDIDATE_LIMITS)
        magnitudes = values.abs()
        bins = magnitudes.log2().add_(-_MIN_LIMIT_LOG2).mul_(_LIMITS_PER_OCTAVE).ceil_().clamp_(0, limit_count - 1)
        bins = bins.add_(values > 0, alpha=limit_count)
        self.histograms += _compute_strip_histograms(bins, [gradient, gradient * magnitudes], is_parallel=bins.is_cuda)

    def move_to_cpu(self) -> None:
        self.max_magnitudes = self.max_magnitudes.cpu()
        self.histograms = self.histograms.cpu()
        self.sensitivity = self.sensitivity.cpu()

    def estimate_clipping_errors(self) -> Tensor:
        """Return the (2, candidates) squared output error of clipping on the negative and on the positive side."""
        gradient_sums, moment_sums = self.histograms.flip(3).cumsum(3).flip(3)
        # g . e within each strip, for clipping at each candidate limit.
        projections = moment_sums - _CANDIDATE_LIMITS * gradient_sums
        squared_errors = projections.sum(0).square().maximum(projections.square().sum(0))
        # A projection may happen to cancel at some limit, but a tighter limit never clips less.
        return squared_errors.flip(1).cummax(1).values.flip(1)


@dataclass(frozen=True)
class _ImageStatistics:
    """The statistics of all activations on one image, and the float network's summed squared error on it."""

    activations: dict[FakeQuantize, _RangeStatistics]
    baseline_error: float


def calibrate_ranges(network: nn.Module, batches: Iterable[Batch], clipping_error_weight: float = 1) -> None:
    """Set the bounds of every `FakeQuantize` module in `network`, in place.

    A module with `allow_clipping` gets the range that minimizes the estimated mean PSNR drop at the output. Any other
    gets the observed minimum and maximum. Every range includes zero. Learned scale factors are reset, and the network
    is left running in float.

    Args:
        network: The float network. Its output is (N, 3, H, W) in 0..1.
        batches: Calibration inputs and their targets.
        clipping_error_weight: Weight of the clipping error relative to the rounding error. Larger values widen the
            ranges.
    """
    quantizers = [module for module in network.modules() if isinstance(module, FakeQuantize)]
    images: list[_ImageStatistics] = []
    for batch in batches:
        for index, target in enumerate(batch.target.split(1)):
            # A conditioning map has a batch size of 1, and is shared by all images.
            inputs = [tensor[index : index + 1] if len(tensor) > 1 else tensor for tensor in batch.inputs]
            images.append(_collect_image_statistics(network, quantizers, inputs, target, seed=len(images)))

    for quantizer in quantizers:
        max_magnitudes = torch.stack([image.activations[quantizer].max_magnitudes for image in images]).amax(0)
        negative_limit, positive_limit = max_magnitudes
        if quantizer.allow_clipping and not max_magnitudes.any():
            # A dead ReLU can have any range, and XNNPACK rejects a convolution into a much finer one than its input's.
            positive_limit = torch.ones(())
        elif quantizer.allow_clipping:
            negative_limit, positive_limit = _select_limits(quantizer, images, max_magnitudes, clipping_error_weight)
        quantizer.activation_hook = None
        quantizer.log_stretch.data.zero_()
        quantizer.bounds.copy_(torch.stack([-negative_limit, positive_limit]))


@torch.no_grad()
def widen_learned_ranges(network: nn.Module, batches: Iterable[Batch]) -> None:
    """Widen the ranges that training has narrowed, as far as `batches` need and at most to their calibrated width.

    A short training run sees few solid colors, so it narrows the ranges that only they fill.

    Args:
        network: The trained network. The learned scale factors of its `FakeQuantize` modules are changed in place.
        batches: Inputs whose activations must not clip.
    """
    quantizers = get_fake_quantizers(network)
    generator = torch.Generator().manual_seed(0)

    def widen_range(name: str, activation: Tensor) -> Tensor:
        quantizer = quantizers[get_layer_name(name)]
        scale, zero_point = quantizer.get_quantization_params()
        indices = torch.randint(activation.numel(), (_QUANTILE_SAMPLE_COUNT,), generator=generator)
        values = activation.movedim(1, -1).flatten()[indices].float()
        # `quantile` would sort all values.
        rank = round(_CLIPPED_FRACTION * _QUANTILE_SAMPLE_COUNT) + 1
        low, high = (values.topk(rank, largest=is_high).values[-1].item() for is_high in (False, True))
        negative_limit = scale * max(1, 128 + zero_point)
        positive_limit = scale * max(1, 127 - zero_point)
        required_factor = max(1, -low / negative_limit, high / positive_limit)
        log_factor = quantizer.log_stretch
        log_factor.copy_((log_factor + math.log(required_factor)).clamp_max(log_factor.clamp_min(0)))
        return activation

    for batch in batches:
        with hook_activations(network, widen_range):
            network(*batch.inputs)


def _collect_image_statistics(
    network: nn.Module, quantizers: Sequence[FakeQuantize], inputs: Sequence[Tensor], target: Tensor, seed: int
) -> _ImageStatistics:
    """Run one image forward, and a random projection of its output backward."""
    activations = {quantizer: _RangeStatistics(target.device) for quantizer in quantizers}

    def observe_activation(quantizer: FakeQuantize, activation: Tensor) -> Tensor:
        statistics = activations[quantizer]
        statistics.observe_values(activation)
        if quantizer.allow_clipping:
            activation.register_hook(partial(statistics.accumulate_gradient, activation.detach()))
        return activation

    for quantizer in quantizers:
        quantizer.activation_hook = observe_activation
    image = inputs[0].detach().requires_grad_()
    output = network(image, *inputs[1:]).clamp(0, 1)
    generator = torch.Generator(output.device).manual_seed(seed)
    projection = torch.randn(output.shape, generator=generator, device=output.device)
    torch.autograd.grad(output, image, projection)

    for statistics in activations.values():
        statistics.move_to_cpu()
    mse = float(compute_floored_mse(output.detach(), target))
    baseline_mse = max(min(mse, _MAX_BASELINE_MSE), _MIN_BASELINE_FRACTION * mse)
    return _ImageStatistics(activations, baseline_mse * output.numel())


def _select_limits(
    quantizer: FakeQuantize, images: Sequence[_ImageStatistics], max_magnitudes: Tensor, clipping_error_weight: float
) -> tuple[Tensor, Tensor]:
    """Return the magnitudes of the lower and upper bound that minimize the estimated mean PSNR drop."""
    negative_limits = _CANDIDATE_LIMITS[_MAX_HEADROOM * max_magnitudes[0] >= _CANDIDATE_LIMITS]
    positive_limits = _CANDIDATE_LIMITS[_MAX_HEADROOM * max_magnitudes[1] >= _CANDIDATE_LIMITS]
    widths = negative_limits[:, None] + positive_limits
    costs = torch.zeros_like(widths)
    for image in images:
        statistics = image.activations[quantizer]
        negative_errors, positive_errors = statistics.estimate_clipping_errors()
        clipping_errors = negative_errors[: len(negative_limits), None] + positive_errors[: len(positive_limits)]
        # Uniform rounding noise has a variance of a twelfth of the squared step.
        rounding_errors = statistics.sensitivity * (widths / 255) ** 2 / 12
        total_errors = clipping_error_weight * clipping_errors + rounding_errors
        costs += torch.log1p(total_errors / image.baseline_error) / len(images)
    best_index = int(torch.where(costs <= costs.min() + _NEGLIGIBLE_COST, widths, -1).argmax())
    negative_index, positive_index = divmod(best_index, len(positive_limits))
    return negative_limits[negative_index], positive_limits[positive_index]


def _compute_strip_histograms(bins: Tensor, weight_sets: Sequence[Tensor], *, is_parallel: bool) -> Tensor:
    """Return the (sets, strips, 2, candidates) sums of each set of weights, by the strip and bin of each element."""
    bin_count = 2 * len(_CANDIDATE_LIMITS)
    if not is_parallel:
        strip_bins = bins.short().tensor_split(_STRIP_COUNT)
        histograms = [
            torch.bincount(indices, strip_weights, bin_count)
            for weights in weight_sets
            for indices, strip_weights in zip(strip_bins, weights.tensor_split(_STRIP_COUNT), strict=True)
        ]
        return torch.stack(histograms).view(len(weight_sets), _STRIP_COUNT, 2, -1)
    # `bincount` synchronizes with the host. Neighbouring threads add to different copies, so that they rarely collide.
    positions = torch.arange(len(bins), device=bins.device)
    copies = positions * _STRIP_COUNT // len(bins) * _GPU_HISTOGRAM_COPIES + positions % _GPU_HISTOGRAM_COPIES
    indices = bins.long().add_(copies, alpha=bin_count)
    sums = bins.new_zeros(len(weight_sets), _STRIP_COUNT * _GPU_HISTOGRAM_COPIES * bin_count)
    for row, weights in zip(sums, weight_sets, strict=True):
        row.index_add_(0, indices, weights)
    return sums.view(len(weight_sets), _STRIP_COUNT, _GPU_HISTOGRAM_COPIES, 2, -1).sum(2)
