"""Structured pruning: initializes a narrower U-Net from a trained one, so that a short run recovers its quality.

Two kinds of channel are removed, each by the squared error that their removal causes at the network's output:

- A linear stream is rotated so that its channels are uncorrelated and sorted by that error, and the last are dropped.
- The hidden channels of a residual block are removed one at a time, and the block's second convolution is refitted by
  least squares to those that remain (Hassibi and Stork's Optimal Brain Surgeon, on groups of weights).
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..model.base import LinearStream, Network
from ..model.layers.conv import Conv
from ..model.statistics import (
    add_damping,
    collect_input_moments,
    collect_stream_statistics,
    compute_matrix_power,
)
from ..model.weights import transfer_weights
from ..synthesis.samples import Batch

_SAMPLES_PER_BATCH = 2048
_PATCHES_PER_BATCH = 8192


def match_inputs(source: Network, destination: Network) -> Network:
    """Return a copy of `source` that takes the conditioning maps of `destination`, a network of the same class."""
    changes = {key: getattr(destination.config, key) for key in destination.input_config_keys}
    converted = type(source)(replace(source.config, **changes))
    transfer_weights(source, converted)
    return converted.eval()


def prune_network(source: Network, destination: Network, batches: Sequence[Batch]) -> None:
    """Initialize `destination` from `source`, keeping the most useful channels wherever it has fewer.

    Args:
        source: The trained network. Its channels are reordered in place, and some are zeroed.
        destination: A network of the same class. Its other tensors are set by `transfer_weights`.
        batches: Inputs for `source`, on which the channels are ranked.
    """
    inputs = [batch.inputs for batch in batches]
    streams = source.get_linear_streams()
    if not streams or source.signature.fields != destination.signature.fields:
        transfer_weights(source, destination)
        return
    names = {module: name for name, module in source.named_modules()}
    destination_modules = dict(destination.named_modules())
    hidden_widths = {}
    for first, second in source.get_hidden_layers():
        counterpart = destination_modules.get(names[first])
        if isinstance(counterpart, Conv) and counterpart.out_channels < first.out_channels:
            hidden_widths[first, second] = counterpart.out_channels

    input_moments = collect_input_moments(source, inputs, [second for _, second in hidden_widths], _PATCHES_PER_BATCH)
    statistics = collect_stream_statistics(source, inputs, _SAMPLES_PER_BATCH)
    for stream, stream_statistics, narrow_stream in zip(
        streams, statistics, destination.get_linear_streams(), strict=False
    ):
        gradient_moment = torch.stack(stream_statistics.gradient_moments).sum(0).double()
        for (first, second), width in hidden_widths.items():
            if second in stream.producers:
                _prune_hidden_channels(first, second, width, input_moments[second][0], gradient_moment)
        if narrow_stream.channel_count < stream.channel_count:
            _sort_stream_channels(stream, torch.cat(stream_statistics.samples).double(), gradient_moment)
    transfer_weights(source, destination)


def _sort_stream_channels(stream: LinearStream, samples: Tensor, gradient_moment: Tensor) -> None:
    """Rotate `stream` so that the error of dropping a channel falls with its index."""
    activation_moment = add_damping(samples.T @ samples / len(samples))
    root = compute_matrix_power(activation_moment, 0.5)
    directions = torch.linalg.eigh(root @ gradient_moment @ root).eigenvectors.flip(1)
    transform = directions.T @ compute_matrix_power(activation_moment, -0.5)
    stream.apply_transform((transform / transform.norm(dim=1, keepdim=True)).float())


@torch.no_grad()
def _prune_hidden_channels(
    first: Conv, second: Conv, width: int, input_moment: Tensor, gradient_moment: Tensor
) -> None:
    """Move the `width` best channels between `first` and `second` to the front, and refit `second` to them alone."""
    kernel = second.get_kernel()
    channel_count = second.in_channels
    tap_count = kernel[0, 0].numel()
    weights = kernel.flatten(1).double().cpu()
    inverse = add_damping(input_moment.double().cpu()).inverse()
    kept = list(range(channel_count))
    while len(kept) > width:
        groups = weights.view(len(weights), channel_count, tap_count).transpose(0, 1)[kept]
        blocks = inverse.view(channel_count, tap_count, channel_count, tap_count).diagonal(dim1=0, dim2=2)
        errors = (groups @ blocks.permute(2, 0, 1)[kept].inverse() * (gradient_moment @ groups)).sum((1, 2))
        channel = kept.pop(int(errors.argmin()))
        taps = slice(channel * tap_count, (channel + 1) * tap_count)
        compensation = torch.linalg.solve(inverse[taps, taps], inverse[taps])
        weights = weights - weights[:, taps] @ compensation
        inverse = (inverse - inverse[:, taps] @ compensation).contiguous()

    order = kept + [channel for channel in range(channel_count) if channel not in kept]
    second.set_kernel(weights.view(kernel.shape).to(kernel)[:, order])
    for parameter in first.parameters(recurse=False):
        parameter.copy_(parameter[order])
