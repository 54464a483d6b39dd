"""Widening: initializing a network from a smaller one of its class, so that it starts with the same function.

On a CPU, a short run gains most from the steps that the small network can afford. The large one then continues it.
"""

import torch

from ..model.base import Network
from ..model.layers.conv import Conv
from ..model.weights import transfer_weights


def can_widen(source: Network, destination: Network) -> bool:
    """Return whether `destination` has the class and the inputs of `source`, and room for each of its tensors."""
    if type(source) is not type(destination) or source.signature.fields != destination.signature.fields:
        return False
    shapes = {name: tensor.shape for name, tensor in destination.state_dict().items()}
    return all(
        name in shapes and all(size <= limit for size, limit in zip(tensor.shape, shapes[name], strict=True))
        for name, tensor in source.state_dict().items()
    )


@torch.no_grad()
def widen_network(source: Network, destination: Network) -> None:
    """Copy `source` into the first channels of the randomly initialized `destination`, for which `can_widen` holds.

    The other channels and the added blocks keep their random weights, but start with no effect on the output.
    """
    source_layers = dict(source.named_modules())
    block_outputs = [second for _, second in destination.get_hidden_layers()]
    for name, layer in destination.named_modules():
        if isinstance(layer, Conv) and name in source_layers:
            layer.weight[: source_layers[name].out_channels] = 0
        elif isinstance(layer, Conv) and layer in block_outputs:
            layer.weight.zero_()
    transfer_weights(source, destination)
