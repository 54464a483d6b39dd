"""Fake quantizers: modules that hold the INT8 range of one activation and can simulate its rounding in float.

A network has one after each operation whose output is a tensor of the exported INT8 file. The quantization parameters
are a scale and a zero point: real value = scale * (int8 value - zero point).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...artifacts.quantization_params import QuantizationParams

_INT8_MIN = -128
_INT8_MAX = 127
_MIN_RANGE_WIDTH = 0.01
"""XNNPACK rejects the addition of tensors whose scales differ by a factor of more than 2^10."""
_CLIPPING_PENALTY = 1 / 128
"""Per quantization step beyond the range, as a fraction of the magnitude of a clipped value's gradient."""

ActivationHook = Callable[["FakeQuantize", Tensor], Tensor]
"""Takes a fake quantizer and its input, and returns its output."""


class _LearnableFakeQuantize(torch.autograd.Function):
    """8-bit rounding with straight-through gradients for the input and the scale (LSQ, by Esser et al.).

    A clipped value also gets a gradient towards the range, in proportion to its effect on the loss. The network would
    otherwise learn to rely on the clipping, which its float exports lack.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, log_scale_factor: Tensor, base_scale: Tensor, zero_point: Tensor) -> Tensor:
        scale = base_scale * log_scale_factor.exp()
        steps = (x / scale).round_()
        clipped_steps = steps.clamp(_INT8_MIN - zero_point, _INT8_MAX - zero_point)
        excess_steps = steps.sub_(clipped_steps)
        rounded = clipped_steps.mul_(scale)
        ctx.save_for_backward(x, rounded, excess_steps)
        return rounded

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rounded, excess_steps = ctx.saved_tensors
        x_grad = torch.where(excess_steps == 0, grad, grad.abs() * excess_steps * _CLIPPING_PENALTY)
        # Multiplying the input and the scale by one factor multiplies the output by that factor.
        log_scale_factor_grad = (grad * rounded - x_grad * x).sum(dtype=torch.float32)
        return x_grad, log_scale_factor_grad, None, None


class FakeQuantize(nn.Module):
    """The 8-bit range of one activation. It is the identity until `activation_hook` is set.

    Attributes:
        bounds: (2,), the calibrated minimum and maximum.
        log_stretch: The logarithm of a learned factor on the calibrated scale.
        allow_clipping: Whether the range may clip rare values to get a smaller scale. Otherwise it covers all values
            that calibration observed.
        is_int16: Whether an INT8 file keeps this activation at 16 bits. A weights header lists those as `wide`.
        activation_hook: Computes the output, to simulate rounding or to observe the activation.
    """

    bounds: Tensor

    def __init__(self, *, allow_clipping: bool = True) -> None:
        super().__init__()
        self.allow_clipping = allow_clipping
        self.is_int16 = False
        self.register_buffer("bounds", torch.tensor([0.0, 1.0]))
        self.log_stretch = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.activation_hook: ActivationHook | None = None

    def get_quantization_params(self) -> QuantizationParams:
        """Return the scale, including the learned factor, and the int8 zero point."""
        scale, zero_point = self._get_calibrated_params()
        return QuantizationParams(float(scale * self.log_stretch.detach().exp()), int(zero_point))

    def build_rounding_hook(self) -> ActivationHook:
        """Return an `activation_hook` that rounds with the current `bounds` and gives `log_stretch` a gradient."""
        scale, zero_point = self._get_calibrated_params()
        return lambda quantizer, x: _LearnableFakeQuantize.apply(x, quantizer.log_stretch, scale, zero_point)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x`, passed through `activation_hook` if it is set."""
        return self.activation_hook(self, x) if self.activation_hook else x

    def _get_calibrated_params(self) -> tuple[Tensor, Tensor]:
        low = self.bounds[0].clamp_max(0)
        high = self.bounds[1].clamp_min(0)
        scale = (high - low).clamp_min(_MIN_RANGE_WIDTH) / (_INT8_MAX - _INT8_MIN)
        return scale, (-low / scale).round().int() + _INT8_MIN


class FixedFakeQuantize(FakeQuantize):
    """A fake quantizer whose `scale` and int8 `zero_point` are changed by neither calibration nor training."""

    def __init__(self, scale: float, zero_point: int) -> None:
        super().__init__(allow_clipping=False)
        self._scale = scale
        self._zero_point = zero_point

    def get_quantization_params(self) -> QuantizationParams:
        """Return the fixed scale and int8 zero point."""
        return QuantizationParams(self._scale, self._zero_point)

    def _get_calibrated_params(self) -> tuple[Tensor, Tensor]:
        return self.bounds.new_tensor(self._scale), self.bounds.new_tensor(self._zero_point, dtype=torch.int32)


class UnitFakeQuantize(FixedFakeQuantize):
    """The range 0..1 in `step_count` steps. LiteRT prescribes 256 for a sigmoid or a softmax; an image has 255."""

    def __init__(self, step_count: int = 256) -> None:
        super().__init__(1 / step_count, _INT8_MIN)


class SaturatingFakeQuantize(FixedFakeQuantize):
    """The range -`limit`..`limit`, which also clips in float precisions. In an integer file the clipping is free."""

    def __init__(self, limit: float) -> None:
        super().__init__(limit / -_INT8_MIN, 0)
        self.limit = limit

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` clamped to the range, and then passed through `activation_hook` if it is set."""
        return super().forward(x.clamp(-self.limit, self.limit))
