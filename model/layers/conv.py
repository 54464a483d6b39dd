"""Convolutions that include their ReLU and their output's fake quantizer, so that each exports as one operator.

A convolution may be reparameterized for training. `weight` is then the learned parameter, and the kernel is the
effective weight that is applied to the input. Folding copies the kernel into `weight` for export.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .conv_gradient import convolve_with_matmul_gradient, has_slow_kernel_gradient
from .fake_quantize import FakeQuantize

_BATCH_NORM_MOMENTUM = 0.05
_BATCH_NORM_EPSILON = 1e-3
_MIN_KERNEL_MAGNITUDE = 1e-4
"""Keeps the scale of an all-zero output channel positive."""


class Conv(nn.Conv2d):
    """A zero-padded convolution whose output size is the input size divided by `stride`.

    Args:
        in_channels: As in `nn.Conv2d`, like `out_channels`, `kernel_size`, `stride`, `dilation` and `groups`.
        relu: Whether a ReLU follows.
        gain: The standard deviation of the initial weights, times the square root of the fan-in.
        basis: (in_channels, in_channels). If given, the weights are learned for `basis @ input`, at no cost in the
            exported graph.

    Attributes:
        range: The fake quantizer of the output.
    """

    basis: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        relu: bool = False,
        gain: float = 1,
        basis: Tensor | None = None,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        padding = dilation * (kernel_size - stride) // 2
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        self.has_relu = relu
        self.range = FakeQuantize()
        self.register_buffer("basis", basis, persistent=False)
        fan_in = self.weight[0].numel()
        nn.init.normal_(self.weight, std=gain * fan_in**-0.5)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def get_kernel(self) -> Tensor:
        """Return the effective weights that are applied to the input, in the shape of `weight`."""
        return self._compute_kernel(self.weight)

    @torch.no_grad()
    def set_kernel(self, kernel: Tensor) -> None:
        """Set `weight` so that `get_kernel` returns `kernel`."""
        self.weight.copy_(kernel if self.basis is None else _transform_input_channels(kernel, self.basis.inverse()))

    @torch.no_grad()
    def fold_parameters(self) -> None:
        """Fold the reparameterization into `weight`, which leaves a plain convolution for export."""
        self.weight.copy_(self.get_kernel())
        self.basis = None

    @torch.no_grad()
    def scale_output(self, factor: Tensor) -> None:
        """Multiply the output and its quantization scale by the scalar `factor`, which changes no INT8 value."""
        for parameter in self.parameters(recurse=False):
            parameter.mul_(factor)
        self.range.log_stretch.add_(factor.log())

    def forward(self, input: Tensor) -> Tensor:
        """Return the convolution of the (N, C, H, W) `input`, after the ReLU and the fake quantizer."""
        kernel = self.get_kernel()
        bias = self._compute_bias(kernel)
        keeps_size = self.stride[0] == 1 and self.padding == self.dilation
        is_dense_3x3 = keeps_size and self.kernel_size[0] == 3 and self.groups == 1
        if self.training and torch.is_grad_enabled() and is_dense_3x3 and has_slow_kernel_gradient(input):
            output = convolve_with_matmul_gradient(input, kernel, bias, self.dilation[0])
        else:
            output = self._conv_forward(input, kernel, bias)
        return self.range(F.relu(output) if self.has_relu else output)

    def _compute_kernel(self, weight: Tensor) -> Tensor:
        return weight if self.basis is None else _transform_input_channels(weight, self.basis)

    def _compute_bias(self, kernel: Tensor) -> Tensor | None:
        return self.bias


class NormConv(Conv):
    """Batch normalization and the 1x1 convolution after it, computed as one convolution.

    It uses the batch's statistics in training mode, unless its fake quantizer has a hook.

    Attributes:
        mean: (in_channels,), the running mean of the input.
        variance: (in_channels,), the running variance of the input.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, in_channels: int, out_channels: int, *, groups: int = 1) -> None:
        super().__init__(in_channels, out_channels, 1, groups=groups)
        self.register_buffer("mean", torch.zeros(in_channels))
        self.register_buffer("variance", torch.ones(in_channels))
        self._batch_statistics: tuple[Tensor, Tensor] | None = None
        self._is_folded = False

    def forward(self, input: Tensor) -> Tensor:
        """Return the convolution of the normalized (N, C, H, W) `input`."""
        if self.training and not self.range.activation_hook:
            mean = input.float().mean((0, 2, 3))
            variance = (input - mean[:, None, None]).square().mean((0, 2, 3))
            self._batch_statistics = mean, variance
            self.mean.lerp_(mean.detach(), _BATCH_NORM_MOMENTUM)
            self.variance.lerp_(variance.detach(), _BATCH_NORM_MOMENTUM)
        output = super().forward(input)
        self._batch_statistics = None
        return output

    @torch.no_grad()
    def set_kernel(self, kernel: Tensor) -> None:
        """Set `weight` so that `get_kernel` returns `kernel` with the current running statistics."""
        self.weight.copy_(kernel / self._compute_kernel(torch.ones_like(kernel)))

    @torch.no_grad()
    def fold_parameters(self) -> None:
        """Fold the running statistics into `weight` and `bias`, which leaves a plain convolution for export."""
        self.bias = nn.Parameter(self._compute_bias(self.get_kernel()), requires_grad=False)
        super().fold_parameters()
        self._is_folded = True

    def _expand_statistics(self) -> tuple[Tensor, ...]:
        """Return the mean and the variance, each in the shape of the kernel."""
        statistics = self._batch_statistics or (self.mean, self.variance)
        outputs_per_group = self.out_channels // self.groups
        return tuple(
            statistic.view(self.groups, -1, 1, 1).repeat_interleave(outputs_per_group, 0) for statistic in statistics
        )

    def _compute_kernel(self, weight: Tensor) -> Tensor:
        if self._is_folded:
            return weight
        _, variance = self._expand_statistics()
        return weight * (variance + _BATCH_NORM_EPSILON).rsqrt()

    def _compute_bias(self, kernel: Tensor) -> Tensor:
        assert self.bias is not None
        if self._is_folded:
            return self.bias
        mean, _ = self._expand_statistics()
        return self.bias - (kernel * mean).sum((1, 2, 3))


def compute_kernel_scale(kernel: Tensor) -> Tensor:
    """Return the symmetric INT8 scale of each output channel of `kernel`, as (out_channels, 1, 1, 1)."""
    return kernel.detach().abs().amax((1, 2, 3), keepdim=True).clamp_min(_MIN_KERNEL_MAGNITUDE) / 127


def _transform_input_channels(kernel: Tensor, matrix: Tensor) -> Tensor:
    with torch.autocast(kernel.device.type, enabled=False):
        return (kernel.movedim(1, -1) @ matrix).movedim(-1, 1)
