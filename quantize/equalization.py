"""A change of channel basis in each residual stream that lowers its rounding noise and keeps the float output.

A stream is a set of activations that are only added, resized and convolved, so that an invertible transform of their
channels can be folded into the convolutions that write and read them.

One 8-bit range serves all channels of an activation. Hard edges and saturated colors have large amplitudes in a few
directions of channel space, which determine the scale, while the output is most sensitive to other directions. After a
transform T, an activation x adds rounding noise in proportion to range(T x)² tr(T⁻ᵀ H T⁻¹), where H is the second
moment of the output's gradient. The sum over a stream's activations is minimized.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..model.base import Network
from ..model.statistics import DAMPING, add_damping, collect_stream_statistics, compute_matrix_power
from ..synthesis.samples import Batch

_SAMPLES_PER_BATCH = 256
_ITERATION_COUNT = 60


def equalize_streams(network: Network, batches: Iterable[Batch]) -> None:
    """Transform the weights around each of a network's linear streams, in place.

    Args:
        network: The float network. One without linear streams is left unchanged.
        batches: The inputs on which the activations and gradients are measured.
    """
    streams = network.get_linear_streams()
    if not streams:
        return
    statistics = collect_stream_statistics(network, (batch.inputs for batch in batches), _SAMPLES_PER_BATCH)
    for stream, measured in zip(streams, statistics, strict=True):
        if all(values.any() for values in (*measured.samples, *measured.gradient_moments)):
            stream.apply_transform(optimize_transform(measured.samples, measured.gradient_moments))


def optimize_transform(samples: Sequence[Tensor], gradient_moments: Sequence[Tensor]) -> Tensor:
    """Find the (C, C) transform with the least rounding noise, scaled to keep the power of the activations.

    Args:
        samples: For each tensor of a stream, (N, C) activations.
        gradient_moments: For each tensor, the (C, C) second moment of the output's gradient.

    Returns:
        The matrix T that maps a column vector of channels to the new basis.
    """
    activations = torch.stack(list(samples))
    dither = torch.randn(activations.shape, generator=torch.Generator().manual_seed(0))
    activations += dither * (DAMPING * activations.square().mean((1, 2), keepdim=True)).sqrt()
    sensitivities = torch.stack([add_damping(moment) for moment in gradient_moments])
    initial = _solve_for_gaussian((activations.mT @ activations).mean(0), sensitivities.mean(0))
    # In this basis the problem is well conditioned.
    whitened = activations @ initial.T
    whitened = whitened / whitened.square().mean().sqrt()
    sensitivities = initial.inverse().T @ sensitivities @ initial.inverse()
    refinement = torch.eye(len(initial), requires_grad=True)
    optimizer = torch.optim.LBFGS([refinement], max_iter=_ITERATION_COUNT, line_search_fn="strong_wolfe")

    def compute_noise() -> Tensor:
        optimizer.zero_grad()
        # The 8-norm approximates the range: it is differentiable, and ignores the rare values that calibration clips.
        squared_ranges = _compute_eighth_moments(whitened, refinement) ** (1 / 4)
        inverse = refinement.inverse()
        noise = (squared_ranges * (sensitivities @ inverse * inverse).sum((1, 2))).sum().log()
        noise.backward()
        return noise

    optimizer.step(compute_noise)
    transform = refinement.detach() @ initial
    return transform * (activations.norm() / (activations @ transform.T).norm())


def _compute_eighth_moments(samples: Tensor, transform: Tensor) -> Tensor:
    """Return `((samples @ transform.T) ** 8).mean((1, 2))` for (T, N, C) `samples`, differentiable in `transform`.

    Autograd would make several times as many passes over the samples.
    """
    transformed = samples @ transform.detach().T
    seventh_powers = transformed.square().pow_(3).mul_(transformed)
    gradients = 8 * (seventh_powers.mT @ samples) / samples[0].numel()
    # The moments are homogeneous of degree 8, so this is 8 times their value, and it has their gradient.
    linearized = (gradients * transform).sum((1, 2))
    return linearized - 7 / 8 * linearized.detach()


def _solve_for_gaussian(activation_moment: Tensor, gradient_moment: Tensor) -> Tensor:
    """Return the optimal T for one Gaussian activation with the second moment A.

    TᵀT is the geometric mean of A⁻¹ and H, and all transformed channels have equal power.
    """
    activation = activation_moment.double()
    gradient = gradient_moment.double() / gradient_moment.trace()
    root = compute_matrix_power(activation, 0.5)
    transform = compute_matrix_power(root @ gradient @ root, 0.25) @ compute_matrix_power(activation, -0.5)
    eigenvectors = torch.linalg.eigh(transform @ activation @ transform.T).eigenvectors
    # The Hartley transform spreads each principal component evenly over the channels.
    spectrum = torch.fft.fft(eigenvectors.T @ transform, dim=0, norm="ortho")
    return (spectrum.real - spectrum.imag).float()
