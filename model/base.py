"""The base class of all networks, and the conversion of a network to the form that is exported."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..artifacts.signature import Signature
from .layers.conv import Conv
from .layers.fake_quantize import FakeQuantize


@dataclass(frozen=True)
class LinearStream:
    """Activations that are only added, resized and convolved, so that they can share any change of channel basis.

    Attributes:
        producers: The convolutions without a ReLU that write to the stream.
        consumers: The convolutions that read from the stream.
        quantizers: The fake quantizers of the stream's activations.
    """

    producers: list[Conv]
    consumers: list[Conv]
    quantizers: list[FakeQuantize]

    @property
    def channel_count(self) -> int:
        """The number of channels of each activation."""
        return self.consumers[0].in_channels

    @torch.no_grad()
    def apply_transform(self, transform: Tensor) -> None:
        """Fold the invertible (C, C) `transform` into the producers, and its inverse into the consumers."""
        weight = self.producers[0].weight
        forward = transform.to(weight)
        inverse = transform.double().inverse().to(weight)
        for layer in self.producers:
            assert layer.bias is not None
            layer.set_kernel(torch.einsum("no,oihw->nihw", forward, layer.get_kernel()))
            layer.bias.copy_(forward @ layer.bias)
        for layer in self.consumers:
            layer.set_kernel(torch.einsum("oihw,in->onhw", layer.get_kernel(), inverse))


class Network(nn.Module):
    """A network whose `forward` takes `signature.inputs`, with images as (N, C, H, W), and then `signature.fields`.

    Attributes:
        config: The frozen dataclass that the network was built from. It is stored with the weights.
        signature: The network's inputs, outputs and size requirements.
        input_config_keys: The keys of `config` that select the conditioning maps.
    """

    config: Any
    signature: Signature
    input_config_keys: ClassVar[tuple[str, ...]] = ()

    def get_linear_streams(self) -> list[LinearStream]:
        """Return the streams whose channel basis quantization may change."""
        return []

    def get_hidden_layers(self) -> list[tuple[Conv, Conv]]:
        """Return each convolution with a ReLU that only one other reads, with that one, which writes to a stream."""
        return []

    def adapt_weights(self, source: "Network") -> None:
        """Set the weights that need more than a copy to compute what `source`, of another configuration, computes."""


def fold_network(network: Network) -> Network:
    """Return a frozen copy of `network` for export, with each training-time reparameterization folded into weights.

    A module takes part by defining `fold_parameters`. The copy computes the same function in evaluation mode.
    """
    network = deepcopy(network).requires_grad_(False).eval()
    for module in network.modules():
        if fold_parameters := getattr(module, "fold_parameters", None):
            fold_parameters()
    return network
