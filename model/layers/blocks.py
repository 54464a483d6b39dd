"""Composite layers that several networks share, on (N, C, H, W) tensors.

A packed image has each square block of pixels moved into channels by `SpaceToDepth`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...artifacts.flat_field import BLOCK_SIZE, CORRECTION_CHANNELS
from .conv import Conv
from .fake_quantize import FakeQuantize, UnitFakeQuantize
from .ops import DepthToSpace, resize_like

_OPPONENT_COLORS = ((1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (1.0, -2.0, 1.0))
"""The RGB weights of luma and of two chroma components."""
_DCT_BASE_GAIN = 0.4
_DCT_CHROMA_GAIN = 0.8
_DCT_GAIN_PER_FREQUENCY = 1.8
_DCT_MAX_GAIN = 6


class FlatFieldCorrection(nn.Module):
    """Computes the term that a low-resolution gain map and offset map add to a packed image.

    Attributes:
        gain: The fake quantizer of the gain map, before and after resizing.
        offset: The same for the offset map.
        scaled: The fake quantizer of the image times the gain.
        sum: The fake quantizer of the output.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gain = FakeQuantize(allow_clipping=False)
        self.offset = FakeQuantize(allow_clipping=False)
        self.scaled = FakeQuantize()
        self.sum = FakeQuantize()

    def forward(self, x: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
        """Return `x * gain + offset`, with both maps resized to the size of `x`."""
        gain = self.gain(resize_like(self.gain(gain), x))
        offset = self.offset(resize_like(self.offset(offset), x))
        return self.sum(self.scaled(x * gain) + offset)


class BlockMeanCorrection(nn.Module):
    """Computes the flat-field correction of each block of a packed image, with one resize and one product.

    Attributes:
        summary: A 1x1 convolution, initially to the block's mean colour and five ones. Its product with the map
            `correction` is thus the colour times the gain, the offset, and the two values that describe the frame.
        map: The fake quantizer of the map, before and after resizing.
        product: The fake quantizer of the output.
    """

    def __init__(self) -> None:
        super().__init__()
        pixel_count = BLOCK_SIZE * BLOCK_SIZE
        self.summary = Conv(3 * pixel_count, CORRECTION_CHANNELS, 1, gain=0.01)
        assert self.summary.bias is not None
        with torch.no_grad():
            self.summary.weight[:3, :, 0, 0] = torch.eye(3).repeat(1, pixel_count) / pixel_count
            self.summary.bias[3:] = 1
        self.map = FakeQuantize(allow_clipping=False)
        self.product = FakeQuantize()

    def forward(self, x: Tensor, correction: Tensor) -> Tensor:
        """Return the summary of the packed image `x` times the map `correction`, resized to the size of `x`."""
        return self.product(self.summary(x) * self.map(resize_like(self.map(correction), x)))


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, with a ReLU between them and a skip connection around them.

    Args:
        channels: The channel count of the input and the output.
        hidden_channels: The channel count after the ReLU, by default `channels`.

    Attributes:
        sum: The fake quantizer of the output.
    """

    def __init__(self, channels: int, hidden_channels: int | None = None) -> None:
        super().__init__()
        hidden_channels = hidden_channels or channels
        self.first = Conv(channels, hidden_channels, 3, relu=True, gain=1.2)
        self.second = Conv(hidden_channels, channels, 3, gain=0.2)
        self.sum = FakeQuantize()

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` plus its residual."""
        return self.sum(x + self.second(self.first(x)))


class SigmoidGate(nn.Module):
    """Multiplies features by the sigmoid of a gating signal.

    Attributes:
        opening: The fake quantizer of the sigmoid.
        product: The fake quantizer of the output.
    """

    def __init__(self) -> None:
        super().__init__()
        self.opening = UnitFakeQuantize()
        self.product = FakeQuantize()

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        """Return `x * sigmoid(logits)`."""
        return self.product(x * self.opening(logits.sigmoid()))


class TransposedConv(nn.Sequential):
    """A transposed convolution whose kernel size is its `stride`, with a bias for each sub-pixel position.

    Some phone GPUs reject TRANSPOSE_CONV, so it is computed as a 1x1 convolution and a `DepthToSpace`. The other
    arguments are those of `Conv`.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int = 2, gain: float = 0.5) -> None:
        position_count = stride * stride
        conv = Conv(in_channels, position_count * out_channels, 1, gain=gain)
        # Equal initial weights for all sub-pixel positions avoid checkerboard artifacts.
        conv.set_kernel(conv.weight[:out_channels].repeat(position_count, 1, 1, 1))
        super().__init__(conv, DepthToSpace(stride))


def _compute_default_gains(frequency: Tensor, is_chroma: Tensor) -> Tensor:
    gains = _DCT_BASE_GAIN + _DCT_CHROMA_GAIN * is_chroma + _DCT_GAIN_PER_FREQUENCY * frequency
    return gains.clamp_max(_DCT_MAX_GAIN)


def build_dct_basis(
    block_size: int, compute_gains: Callable[[Tensor, Tensor], Tensor] = _compute_default_gains
) -> Tensor:
    """Return a `basis` for a `Conv` on packed RGB images: each block's DCT in opponent colours, with gains.

    Neighbouring pixels are nearly equal, which makes weights on them slow to learn. This basis decorrelates them, and
    amplifies the high frequencies, which are weak. Stored weights are in this basis, so it is part of their format.

    Args:
        block_size: The side of a packed block in pixels.
        compute_gains: Returns the gain of each basis vector from two integer tensors: the sum of its vertical and
            horizontal frequency index, and 0 for luma or 1 for chroma.

    Returns:
        A square matrix with 3 * `block_size`**2 rows.
    """
    index = torch.arange(block_size)
    channels = 3 * block_size * block_size
    cosines = F.normalize(torch.cos(index[:, None] * (index + 0.5) * torch.pi / block_size))
    colors = F.normalize(torch.tensor(_OPPONENT_COLORS))
    basis = torch.einsum("uy,vx,kc->uvkyxc", cosines, cosines, colors).reshape(channels, channels)
    frequency = (index[:, None] + index).flatten().repeat_interleave(3)
    is_chroma = (torch.arange(channels) % 3).clamp_max(1)
    return basis * compute_gains(frequency, is_chroma)[:, None]
