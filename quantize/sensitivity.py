"""Attribution of the error at a network's output to the layers that cause it.

Each activation is replaced by its quantized or exported value. Since every layer then continues from replaced inputs,
the difference at a layer is the error e that this layer alone adds. With the Jacobian J from there to the output, whose
error is d, the layer's fraction of the squared error is (d . J e) / (d . d). One backward pass gives all fractions.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..model.layers.traversal import get_layer_name, hook_activations

OUTPUT_LAYER = "output"
"""The name for what follows the last layer: the final addition, and the rounding to 8 bits."""


def compute_error_fractions(
    network: nn.Module,
    inputs: Sequence[Tensor],
    expected: Tensor,
    replace_activation: Callable[[str, Tensor], Tensor],
    actual: Tensor | None = None,
) -> dict[str, float]:
    """Compute each layer's fraction of the squared error of the output.

    Args:
        network: The float network.
        inputs: The arguments of its `forward`.
        expected: Its (N, 3, H, W) output, clamped to 0..1.
        replace_activation: Given an activation's name and float value, returns the value in the quantized model.
        actual: The output of an exported file, like `expected`. By default, the output with the replaced activations.

    Returns:
        The fraction of each layer in execution order, and then that of `OUTPUT_LAYER`. The positive ones add up to 1.
        A layer whose error cancels that of others has a negative one.
    """
    # Each error is multiplied by a factor of 1, whose gradient is d . J e.
    error_factors: dict[str, Tensor] = {}

    def inject_error(name: str, activation: Tensor) -> Tensor:
        error_factors[name] = activation.new_ones((), requires_grad=True)
        with torch.no_grad():
            error = replace_activation(name, activation) - activation
        return torch.addcmul(activation, error, error_factors[name])

    height, width = expected.shape[2:]
    with torch.enable_grad(), hook_activations(network, inject_error):
        output = network(*inputs)[..., :height, :width]
    simulated = output.detach().clamp(0, 1)
    if actual is None:
        actual = simulated
    output_error = actual - expected
    with torch.enable_grad():
        gradients = torch.autograd.grad((output * output_error).sum(), list(error_factors.values()))

    contributions: dict[str, float] = defaultdict(float)
    for name, gradient in zip(error_factors, gradients, strict=True):
        contributions[get_layer_name(name)] += gradient.item()
    contributions[OUTPUT_LAYER] = (output_error * (actual - simulated)).sum().item()
    # For large errors the network is not linear, and the contributions exceed d . d, so their own sum is the divisor.
    total = sum(contribution for contribution in contributions.values() if contribution > 0)
    return {name: contribution / total if total else 0.0 for name, contribution in contributions.items()}
