"""Functions that act on all fake quantizers, or on all batch normalizations, of a network.

A layer name is the module path of a fake quantizer, or of the convolution that owns it. An activation name is the
layer name, followed by `#2`, `#3` and so on for each further call of that quantizer in one forward pass. Exported files
use activation names as tensor names.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from .conv import NormConv
from .fake_quantize import FakeQuantize


def get_fake_quantizers(network: nn.Module) -> dict[str, FakeQuantize]:
    """Return the fake quantizers of `network` by layer name."""
    modules = network.named_modules()
    return {name.removesuffix(".range"): module for name, module in modules if isinstance(module, FakeQuantize)}


def get_layer_name(activation_name: str) -> str:
    """Return the name of the layer that computes the activation `activation_name`."""
    return activation_name.partition("#")[0]


def simulate_int8(network: nn.Module, enabled: bool = True) -> None:
    """Make `network` round its activations as its INT8 file does, or stop doing so if `enabled` is false.

    While enabled, the scale of each quantizer that allows clipping is trainable. Kernels are not rounded here, since
    quantization stores them rounded.
    """
    for quantizer in get_fake_quantizers(network).values():
        quantizer.activation_hook = quantizer.build_rounding_hook() if enabled and not quantizer.is_int16 else None
        quantizer.log_stretch.requires_grad_(enabled and quantizer.allow_clipping)


@contextmanager
def hook_activations(network: nn.Module, hook: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Within the context, replace each activation of `network` by `hook(activation_name, activation)`.

    The names are valid for one forward pass. The quantizers' previous hooks are restored on exit.
    """
    call_counts: Counter[str] = Counter()

    def call_hook(layer_name: str, _: FakeQuantize, activation: Tensor) -> Tensor:
        call_counts[layer_name] += 1
        call_count = call_counts[layer_name]
        return hook(layer_name if call_count == 1 else f"{layer_name}#{call_count}", activation)

    quantizers = get_fake_quantizers(network)
    previous_hooks = {quantizer: quantizer.activation_hook for quantizer in quantizers.values()}
    for layer_name, quantizer in quantizers.items():
        quantizer.activation_hook = partial(call_hook, layer_name)
    try:
        yield
    finally:
        for quantizer, previous_hook in previous_hooks.items():
            quantizer.activation_hook = previous_hook


def get_running_statistics(network: nn.Module) -> list[Tensor]:
    """Return the running mean and variance buffers of each batch normalization in `network`."""
    layers = [module for module in network.modules() if isinstance(module, NormConv)]
    return [buffer for layer in layers for buffer in (layer.mean, layer.variance)]


def disable_statistics_updates(network: nn.Module) -> None:
    """Make `network` normalize with its running statistics during training, as its exported file does."""
    for module in network.modules():
        if isinstance(module, NormConv):
            module.eval()
