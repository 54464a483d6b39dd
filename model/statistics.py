"""Second moments of a network's activations and gradients, from which pruning and quantization rank their choices.

The gradient g is that of a random projection of the output. An error e in an activation adds (g . e)^2 to the output's
squared error, on average.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .base import Network
from .layers.conv import Conv
from .layers.traversal import get_fake_quantizers, get_layer_name, hook_activations

DAMPING = 1e-3
"""The relative power added in each direction of channel space. It bounds the condition number of a moment."""


@dataclass(frozen=True)
class StreamStatistics:
    """The statistics of a linear stream with C channels. Each list has one item for each of its activations.

    Attributes:
        samples: (N, C), the values at random positions.
        gradient_moments: (C, C), the second moment of the gradient.
    """

    samples: list[Tensor]
    gradient_moments: list[Tensor]


def collect_stream_statistics(
    network: Network, batch_inputs: Iterable[Sequence[Tensor]], samples_per_batch: int
) -> list[StreamStatistics]:
    """Return the statistics of each linear stream of `network`, on the CPU.

    Args:
        network: The network.
        batch_inputs: The arguments of `forward` for each batch.
        samples_per_batch: The number of positions to sample from each activation of each batch.
    """
    streams = network.get_linear_streams()
    quantizers = get_fake_quantizers(network)
    stream_quantizers = {quantizer for stream in streams for quantizer in stream.quantizers}
    samples: dict[str, list[Tensor]] = defaultdict(list)
    gradient_moments: dict[str, list[Tensor]] = defaultdict(list)
    position_generator = torch.Generator().manual_seed(0)

    def record_gradient(name: str, gradient: Tensor) -> None:
        rows = gradient.movedim(1, -1).flatten(0, 2)
        gradient_moments[name].append(rows.T @ rows / output.numel())

    def record_activation(name: str, activation: Tensor) -> Tensor:
        if quantizers[get_layer_name(name)] in stream_quantizers:
            rows = activation.detach().movedim(1, -1).flatten(0, 2)
            positions = torch.randint(len(rows), (samples_per_batch,), generator=position_generator)
            samples[name].append(rows[positions.to(rows.device, non_blocking=True)])
            activation.register_hook(partial(record_gradient, name))
        return activation

    for seed, inputs in enumerate(batch_inputs):
        image = inputs[0].detach().requires_grad_()
        with hook_activations(network, record_activation):
            output = network(image, *inputs[1:])
        generator = torch.Generator(output.device).manual_seed(seed)
        projection = torch.randn(output.shape, generator=generator, device=output.device)
        torch.autograd.grad(output, image, projection)

    statistics = []
    for stream in streams:
        names = [name for name in samples if quantizers[get_layer_name(name)] in stream.quantizers]
        stream_samples = [torch.cat(samples[name]).cpu() for name in names]
        stream_moments = [torch.stack(gradient_moments[name]).mean(0).cpu() for name in names]
        statistics.append(StreamStatistics(stream_samples, stream_moments))
    return statistics


@torch.no_grad()
def collect_input_moments(
    network: nn.Module, batch_inputs: Iterable[Sequence[Tensor]], layers: Iterable[Conv], patches_per_batch: int
) -> dict[Conv, Tensor]:
    """Return the (groups, inputs, inputs) second moment of the input patches of each of `layers`.

    Args:
        network: The network that holds `layers`.
        batch_inputs: The arguments of `forward` for each batch.
        layers: The convolutions to observe.
        patches_per_batch: The approximate number of patches to sample for each layer from each batch.
    """
    moments: dict[Conv, Tensor] = {}

    def accumulate_moment(layer: Conv, inputs: tuple[Tensor]) -> None:
        patches = _extract_patches(layer, inputs[0].float(), patches_per_batch)
        moments[layer] = patches @ patches.mT + moments.get(layer, 0)

    hooks = [layer.register_forward_pre_hook(accumulate_moment) for layer in layers]
    for inputs in batch_inputs:
        network(*inputs)
    for hook in hooks:
        hook.remove()
    return moments


def add_damping(moment: Tensor) -> Tensor:
    """Return the square matrix `moment` with `DAMPING` times its mean diagonal added to its diagonal."""
    return moment + DAMPING * moment.diagonal().mean() * torch.eye(len(moment))


def compute_matrix_power(matrix: Tensor, exponent: float) -> Tensor:
    """Return the symmetric positive definite `matrix` to the power `exponent`."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix)
    return (eigenvectors * eigenvalues**exponent) @ eigenvectors.T


def _extract_patches(layer: Conv, features: Tensor, patch_count: int) -> Tensor:
    """Return (groups, weights per kernel, positions) patches of `features` on a regular grid of positions."""
    # An odd stride visits every phase of the Bayer mosaic.
    sampling_stride = ceil(sqrt(features[:, 0].numel() / patch_count)) | 1
    stride = max(sampling_stride, layer.stride[0])
    patches = F.unfold(features, layer.kernel_size, layer.dilation, int(layer.padding[0]), stride)
    return patches.transpose(0, 1).reshape(layer.groups, layer.weight[0].numel(), -1)
