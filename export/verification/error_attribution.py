"""Attribute the error of an exported file, against the float network, to its layers.

The float network runs with each activation replaced by the file's, which isolates the error that each layer adds. One
backward pass then weights those errors by their effect on the output. Large tensors wait in temporary files.
"""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from ...artifacts.quantization_params import QuantizationParams
from ...core import spill
from ...core.errors import ModelError
from ...core.spill import SpilledArray
from ...quantize.sensitivity import compute_error_fractions
from .cases import VerificationCase
from .reference import FloatReference
from .runners.base import ModelRunner, dequantize_array

MAX_ACTIVATION_ELEMENTS = 1_200_000_000
"""At this count, the activations take about 5 GB of temporary files."""
MAX_RESIDENT_ELEMENTS = 250_000_000
"""Up to this count, the tensors for the backward pass stay in memory, where they take about 2 GB."""
MAX_GROUP_BYTES = 1_000_000_000
"""The file is executed once for each group of activations of this size."""


def attribute_error_to_layers(
    runner: ModelRunner,
    activation_names: set[str],
    reference: FloatReference,
    case: VerificationCase,
    output: np.ndarray,
    simulate_fp16: bool,
) -> dict[str, float]:
    """Return each layer's fraction of the squared error, in execution order.

    Args:
        runner: Runs the file.
        activation_names: The activations that both the file and the float network have.
        reference: The float network.
        case: The test case.
        output: The file's output for `case`, (H, W, 3) in 0..255.
        simulate_fp16: Whether `output` was computed with each activation rounded to FP16.

    Raises:
        ModelError: The error cannot be attributed. The message says why.
    """
    if not activation_names:
        raise ModelError("no tensor in the file has the name of a layer")
    element_count = sum(reference.activation_sizes.values())
    if element_count > MAX_ACTIVATION_ELEMENTS:
        raise ModelError(
            f"the activations have {element_count:,} elements, expected at most {MAX_ACTIVATION_ELEMENTS:,}; "
            "export a smaller --size"
        )
    if not np.isfinite(output).all():
        raise ModelError("the output is not finite")
    sizes = {name: size for name, size in reference.activation_sizes.items() if name in activation_names}
    file_activations: dict[str, tuple[SpilledArray, QuantizationParams | None]] = {}
    for names in _iter_name_groups(sizes, MAX_GROUP_BYTES // runner.activation_itemsize):
        file_activations |= {
            name: (SpilledArray(values), params)
            for name, values, params in runner.iter_activations(case.inputs, names, simulate_fp16)
        }

    def replace_activation(name: str, activation: Tensor) -> Tensor:
        if name not in file_activations:
            return activation
        stored_values, params = file_activations.pop(name)
        values = stored_values.load()
        real_values = torch.from_numpy(dequantize_array(values, params) if params else values)
        return _match_layout(real_values.nan_to_num_(0, 0, 0), activation)

    network = reference.source.folded_network
    expected = _to_tensor(case.expected)
    is_large = element_count > MAX_RESIDENT_ELEMENTS
    with saved_tensors_hooks(_spill_tensor, _load_tensor) if is_large else nullcontext():
        return compute_error_fractions(network, case.arguments, expected, replace_activation, _to_tensor(output))


def _iter_name_groups(sizes: Mapping[str, int], max_element_count: int) -> Iterator[set[str]]:
    """Yield consecutive names of `sizes`, in groups that have at most `max_element_count` elements or one name."""
    group: set[str] = set()
    element_count = 0
    for name, size in sizes.items():
        if group and element_count + size > max_element_count:
            yield group
            group = set()
            element_count = 0
        group.add(name)
        element_count += size
    yield group


def _spill_tensor(tensor: Tensor) -> Tensor | SpilledArray:
    """Move a large `tensor` out of memory, as bfloat16. Its rounding errors cancel in the sum over an activation."""
    if tensor.dtype != torch.float32 or tensor.nbytes <= spill.MAX_RESIDENT_BYTES:
        return tensor.detach()
    # NumPy has no bfloat16.
    return SpilledArray(tensor.detach().bfloat16().view(torch.int16).numpy())


def _load_tensor(saved: Tensor | SpilledArray) -> Tensor:
    """Return the tensor for which `_spill_tensor` returned `saved`."""
    return saved if isinstance(saved, Tensor) else torch.from_numpy(saved.load()).view(torch.bfloat16).float()


def _match_layout(file_activation: Tensor, activation: Tensor) -> Tensor:
    """Return `file_activation` in the layout of `activation`, or `activation` if no layout has its shape.

    A file holds a feature map as NHWC or NCHW, and the operands of a matrix product as PyTorch does.
    """
    layouts = [file_activation]
    if file_activation.ndim == 4:
        layouts += [file_activation.permute(0, 3, 1, 2), file_activation.permute(0, 2, 3, 1)]
    candidates = [candidate for candidate in layouts if candidate.shape == activation.shape] or [activation]
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda candidate: float(F.mse_loss(candidate, activation)))


def _to_tensor(image: np.ndarray) -> Tensor:
    """Convert (H, W, 3) in 0..255 to (1, 3, H, W) in 0..1."""
    return torch.from_numpy(image / 255).permute(2, 0, 1)[None]
