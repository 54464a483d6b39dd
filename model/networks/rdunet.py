"""The residual dilated U-Net of Oh et al., which restores a Bayer raw capture to an RGB image.

The input has each 2x2 cell of an RGGB mosaic as four channels. The bottleneck has spatially adaptive normalization
(SPADE), conditioned on that input. `rdunet-paper` is the published network, and `rdunet` a mobile variant.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from scipy.linalg import hadamard
from torch import Tensor, nn
from torch.nn import functional as F

from ...artifacts.signature import RAW, RESTORED, Signature
from ...imaging.bayer import demosaic_bilinear
from ..base import Network
from ..layers.blocks import TransposedConv
from ..layers.conv import Conv, NormConv
from ..layers.fake_quantize import FakeQuantize, UnitFakeQuantize
from ..layers.ops import DepthToSpace, build_packing_layers, crop_to_size, pad_to_multiple

Upsampling = Literal["transposed", "pixelshuffle"]

# Stored weights are in bases with these gains, so the gains are part of their format.
_MEAN_BASIS_GAIN = 0.6
_DIFFERENCE_BASIS_GAIN = 3.0
_HEAD_BASIS_GAIN = 0.25
_BYPASS_BASIS_GAIN = 0.5


@dataclass(frozen=True)
class RDUNetConfig:
    """The size and the ablation switches of a `ResidualDilatedUNet`.

    Attributes:
        block: The side of the blocks of Bayer cells that are packed into channels for the first level.
        widths: The channel count of each level.
        spade_width: The channel count of SPADE's embedding of the input.
        dilations: The dilations of the two convolutions in each encoder block.
        spade: Whether the bottleneck has SPADE.
        upsampling: The decoder's upsampling operator.
        bypass: Whether one convolution, initialized to bilinear demosaicing, also connects the input to the output.
    """

    block: Literal[1, 2]
    widths: tuple[int, int, int, int, int]
    spade_width: int
    dilations: tuple[int, int] = (1, 2)
    spade: bool = True
    upsampling: Upsampling = "transposed"
    bypass: bool = False

    def __post_init__(self) -> None:
        if min(*self.widths, *self.dilations, self.spade_width) < 1:
            raise ValueError(
                f"widths is {list(self.widths)}, dilations is {list(self.dilations)} and spade_width is "
                f"{self.spade_width}; expected positive values"
            )


class EncoderBlock(nn.Module):
    """Two 3x3 convolutions with `dilations`, and a projected skip connection. Other arguments are those of `Conv`.

    Attributes:
        sum: The fake quantizer of the output.
    """

    def __init__(
        self, in_channels: int, out_channels: int, dilations: tuple[int, int], basis: Tensor | None = None
    ) -> None:
        super().__init__()
        self.first = Conv(in_channels, out_channels, 3, relu=True, gain=1.2, dilation=dilations[0], basis=basis)
        self.second = Conv(out_channels, out_channels, 3, gain=0.4, dilation=dilations[1])
        self.shortcut = Conv(in_channels, out_channels, 1, basis=basis)
        self.sum = FakeQuantize()

    def forward(self, x: Tensor) -> Tensor:
        """Return the projection of (N, C, H, W) `x` plus its residual."""
        return self.sum(self.shortcut(x) + self.second(self.first(x)))


class AveragePool(nn.Module):
    """2x2 average pooling. LiteRT requires its output to have the quantization parameters of its input."""

    def forward(self, x: Tensor, input_quantizer: FakeQuantize) -> Tensor:
        """Return (N, C, H, W) `x` at half the resolution, passed through the `input_quantizer` that produced `x`."""
        return input_quantizer(F.avg_pool2d(x, 2))


class Spade(nn.Module):
    """Spatially adaptive normalization (equations 2 to 4), conditioned on the network's own input.

    Args:
        condition_channels: The channel count of the conditioning input.
        hidden_channels: The channel count of its embedding.
        channels: The channel count of the features.
        pool_count: The number of 2x2 poolings that bring the conditioning input to the resolution of the features.

    Attributes:
        mask: The fake quantizer of the conditioning input.
        scaled: The fake quantizer of the normalized features times gamma.
        sum: The fake quantizer of the output.
    """

    def __init__(self, condition_channels: int, hidden_channels: int, channels: int, pool_count: int) -> None:
        super().__init__()
        self.pool_count = pool_count
        self.pool = AveragePool()
        self.mask = UnitFakeQuantize(255)
        self.norm = NormConv(channels, channels, groups=channels)
        nn.init.ones_(self.norm.weight)
        self.embed = Conv(condition_channels, hidden_channels, 3, relu=True, gain=2)
        self.gamma = Conv(hidden_channels, channels, 3, gain=0.2)
        self.beta = Conv(hidden_channels, channels, 3, gain=0.2)
        self.gamma.bias = nn.Parameter(torch.ones(channels))
        self.scaled = FakeQuantize()
        self.sum = FakeQuantize()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        """Return `norm(x) * gamma + beta`, where gamma and beta are computed from `condition`, in 0..1."""
        for _ in range(self.pool_count):
            condition = self.pool(condition, self.mask)
        embedding = self.embed(condition)
        return self.sum(self.scaled(self.norm(x) * self.gamma(embedding)) + self.beta(embedding))


class DecoderBlock(nn.Module):
    """`upsampling` from `coarse_channels` to `channels`, an additive skip connection and two 3x3 convolutions.

    Attributes:
        joined: The fake quantizer of the skip connection's sum.
    """

    def __init__(self, coarse_channels: int, channels: int, upsampling: Upsampling) -> None:
        super().__init__()
        self.up: nn.Module
        if upsampling == "transposed":
            self.up = TransposedConv(coarse_channels, channels)
        else:
            self.up = nn.Sequential(Conv(coarse_channels, 4 * channels, 3), DepthToSpace(2))
        self.joined = FakeQuantize()
        self.body = nn.Sequential(Conv(channels, channels, 3, relu=True, gain=1.4), Conv(channels, channels, 3))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        """Return features in the shape of `skip`, from `skip` and the features `x` at half its resolution."""
        return self.body(self.joined(skip + self.up(x)))


class ResidualDilatedUNet(Network):
    """The raw restoration network. Its module lists are ordered from the finest level to the coarsest."""

    def __init__(self, config: RDUNetConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        pixel_block_size = 2 * config.block
        in_channels = pixel_block_size**2
        out_channels = 3 * pixel_block_size**2
        pool_count = len(widths) - 1
        self.signature = Signature(
            inputs=(RAW,),
            outputs=(RESTORED,),
            multiple=pixel_block_size * 2**pool_count,
            baseline=RAW.name,
            purpose="raw_restoration",
        )
        self.pack, _ = build_packing_layers(config.block)
        basis = _build_hadamard_basis(in_channels)
        self.encoder = nn.ModuleList(
            EncoderBlock(previous_channels, channels, config.dilations, basis if level == 0 else None)
            for level, (previous_channels, channels) in enumerate(pairwise((in_channels, *widths)))
        )
        self.pool = AveragePool()
        self.spade = Spade(in_channels, config.spade_width, widths[-1], pool_count) if config.spade else None
        self.decoder = nn.ModuleList(DecoderBlock(coarse, fine, config.upsampling) for fine, coarse in pairwise(widths))
        self.head = Conv(widths[0], out_channels, 1, gain=0.05, basis=_HEAD_BASIS_GAIN * torch.eye(widths[0]))
        self.unpack = DepthToSpace(pixel_block_size)
        self.bypass = Conv(in_channels, out_channels, 3, basis=_BYPASS_BASIS_GAIN * basis) if config.bypass else None
        if self.bypass:
            self.bypass.set_kernel(_build_demosaicing_kernel(config.block))

    def forward(self, raw: Tensor) -> Tensor:
        """Return the restored (N, 3, H, W) image, not yet clamped, of (N, 4, H / 2, W / 2) `raw` in 0..1."""
        packed = self.pack(pad_to_multiple(raw, self.signature.multiple // 2))
        if self.spade:
            # This quantizer changes no value. Without it, the converter leaves the other consumers of a pooled tensor
            # in float.
            packed = self.spade.mask(packed)
        x = packed
        skips = []
        for block in self.encoder[:-1]:
            skips.append(block(x))
            x = self.pool(skips[-1], block.sum)
        x = self.encoder[-1](x)
        if self.spade:
            x = self.spade(x, packed)
        for block in self.decoder[::-1]:
            x = block(x, skips.pop())
        x = self.bypass(packed) + self.head(x) if self.bypass else self.head(x)
        return crop_to_size(self.unpack(x), 2 * raw.shape[2], 2 * raw.shape[3])


def _build_hadamard_basis(channels: int) -> Tensor:
    """Return a `Conv` basis of the packed samples' mean and their amplified differences."""
    gains = torch.full((channels, 1), _DIFFERENCE_BASIS_GAIN)
    gains[0] = _MEAN_BASIS_GAIN
    return gains * torch.from_numpy(hadamard(channels)).float() / channels**0.5


def _build_demosaicing_kernel(block_size: int) -> Tensor:
    """Return bilinear demosaicing as a 3x3 kernel on packed Bayer cells, from its impulse responses."""
    in_channels = 4 * block_size**2
    _, unpack_cells = build_packing_layers(block_size)
    pack_pixels, _ = build_packing_layers(2 * block_size)
    impulses = torch.zeros(in_channels, in_channels, 5, 5)
    impulses[:, :, 2, 2] = torch.eye(in_channels)
    raw_frames = unpack_cells(impulses).permute(0, 2, 3, 1).numpy()
    responses = torch.from_numpy(np.stack([demosaic_bilinear(raw) for raw in raw_frames])).permute(0, 3, 1, 2)
    return pack_pixels(responses)[..., 1:4, 1:4].flip(2, 3).transpose(0, 1)


CONFIGS = {
    "rdunet": RDUNetConfig(block=2, widths=(32, 48, 64, 96, 128), spade_width=32, bypass=True),
    "rdunet-paper": RDUNetConfig(block=1, widths=(64, 128, 256, 512, 1024), spade_width=88),
}
