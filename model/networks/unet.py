"""The networks `photo` and `preview`: a residual U-Net that restores an RGB capture, from operators that every NPU has.

It works on packed images, in which each block of 4x4 pixels is 48 channels. A conditioning map describes the
panel's flat field and stray light at the frame's position on the sensor.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ...artifacts.flat_field import BLOCK_SIZE, CORRECTION_CHANNELS, CORRECTION_TO_PACKED
from ...artifacts.signature import CAPTURE, RESTORED, Signature
from ..base import LinearStream, Network
from ..layers.blocks import (
    BlockMeanCorrection,
    FlatFieldCorrection,
    ResidualBlock,
    build_dct_basis,
)
from ..layers.conv import Conv
from ..layers.fake_quantize import FakeQuantize
from ..layers.ops import DepthToSpace, SpaceToDepth, crop_to_size, pad_to_multiple, resize_like

_PACKED_CHANNELS = 3 * BLOCK_SIZE * BLOCK_SIZE
_CORRECTION_GAIN = 4
"""The weights on the flat-field correction, which is small, are learned for the correction times this factor."""


@dataclass(frozen=True)
class ResidualUNetConfig:
    """The size of a `ResidualUNet`.

    Attributes:
        widths: The channel count of each level: at 1/4 of the image's resolution, at 1/8, and so on.
        encoder: The number of residual blocks in each level of the encoder, after the stem.
        decoder: The same for the decoder, which lacks the coarsest level.
        head: The kernel size of the last convolution.
        hidden: For the finest levels, the channel count after each ReLU, if it is lower than the level's width.
        correction: What the flat-field correction is computed from: each `pixel`, or each block's mean colour, which
            is as accurate and takes a sixth of the channels.
    """

    widths: tuple[int, ...]
    encoder: tuple[int, ...]
    decoder: tuple[int, ...]
    head: Literal[1, 3]
    hidden: tuple[int, ...] = ()
    correction: Literal["pixel", "block"] = "pixel"

    def __post_init__(self) -> None:
        if not len(self.widths) == len(self.encoder) == len(self.decoder) + 1:
            raise ValueError(
                f"widths, encoder and decoder have {len(self.widths)}, {len(self.encoder)} and {len(self.decoder)} "
                "values; each scale needs a width, an encoder depth and, except for the last, a decoder depth"
            )
        for name, values in (("widths", self.widths), ("hidden", self.hidden)):
            if min(values, default=1) < 1:
                raise ValueError(f"{name} is {list(values)}; expected positive values")

    def get_hidden_width(self, level: int) -> int:
        """Return the channel count after each ReLU of `level`."""
        return min((self.widths[level], *self.hidden[level : level + 1]))


class Stem(nn.Module):
    """Adds features of the flat-field correction to features of the capture.

    Sharpening a tensor also amplifies its 8-bit rounding error. So the first 3x3 convolution reads the capture's exact
    code values, and the correction, which is smooth, is added afterwards with a small quantization scale of its own.

    Attributes:
        side: The convolution on the correction.
        sum: The fake quantizer of the output.
    """

    def __init__(self, channels: int, hidden_channels: int, correction_channels: int) -> None:
        super().__init__()
        self.first = Conv(_PACKED_CHANNELS, hidden_channels, 3, relu=True, gain=1.2, basis=build_dct_basis(BLOCK_SIZE))
        self.second = Conv(hidden_channels, channels, 3, gain=0.8)
        basis = _CORRECTION_GAIN * torch.eye(correction_channels)
        self.side = Conv(correction_channels, channels, 1, gain=0.5, basis=basis)
        self.sum = FakeQuantize()

    def forward(self, packed: Tensor, correction: Tensor) -> Tensor:
        """Return the features of the `packed` capture and its `correction`, both (N, C, H / 4, W / 4)."""
        return self.sum(self.second(self.first(packed)) + self.side(correction))


class SkipMerge(nn.Module):
    """Upsamples the features of a coarser level and adds them to a skip connection.

    Attributes:
        narrow: The 1x1 convolution from `coarse_channels` to `fine_channels`, before upsampling.
        sum: The fake quantizer of the output.
    """

    def __init__(self, coarse_channels: int, fine_channels: int) -> None:
        super().__init__()
        self.narrow = Conv(coarse_channels, fine_channels, 1, gain=0.5)
        self.sum = FakeQuantize()

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        """Return `skip` plus the coarser features `x`, projected and resized to its shape."""
        return self.sum(skip + self.narrow.range(resize_like(self.narrow(x), skip)))


class ResidualUNet(Network):
    """The U-Net. Its module lists are ordered from the finest level to the coarsest.

    Attributes:
        correction: Applies the conditioning maps to the capture.
        bypass: A 1x1 convolution from the capture to the output, initially the identity.
        down: The strided convolutions between the encoder's levels.
        merge: The skip connections into the decoder's levels.
    """

    input_config_keys = ("correction",)

    def __init__(self, config: ResidualUNetConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        uses_block_means = config.correction == "block"
        self.signature = Signature(
            inputs=(CAPTURE,),
            outputs=(RESTORED,),
            multiple=BLOCK_SIZE * 2 ** (len(widths) - 1),
            baseline=CAPTURE.name,
            fields=("correction",) if uses_block_means else ("gain", "offset"),
            purpose="image_restoration",
        )
        self.pack = SpaceToDepth(BLOCK_SIZE)
        self.unpack = DepthToSpace(BLOCK_SIZE)
        self.correction = BlockMeanCorrection() if uses_block_means else FlatFieldCorrection()
        correction_channels = CORRECTION_CHANNELS if uses_block_means else _PACKED_CHANNELS
        self.stem = Stem(widths[0], config.get_hidden_width(0), correction_channels)
        # An identity skip connection would carry the capture's noise to the output, and the narrow first level would
        # spend half its channels on cancelling it.
        self.bypass = Conv(_PACKED_CHANNELS, _PACKED_CHANNELS, 1)
        nn.init.dirac_(self.bypass.weight)
        self.encoder = _build_stages(config, config.encoder)
        self.down = nn.ModuleList(Conv(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.merge = nn.ModuleList(SkipMerge(coarse, fine) for fine, coarse in pairwise(widths))
        self.decoder = _build_stages(config, config.decoder)
        self.head = Conv(widths[0], _PACKED_CHANNELS, config.head, gain=0.01)

    def forward(self, capture: Tensor, *conditioning_maps: Tensor) -> Tensor:
        """Return the restored image, (N, 3, H, W), not yet clamped.

        Args:
            capture: (N, 3, H, W), in the panel's encoding, 0..1.
            conditioning_maps: (1, C, rows, columns) each, those that `signature.fields` names.
        """
        height, width = capture.shape[2:]
        packed = self.pack(pad_to_multiple(capture, self.signature.multiple))

        x = self.encoder[0](self.stem(packed, self.correction(packed, *conditioning_maps)))
        skips = []
        for level, down in enumerate(self.down, 1):
            skips.append(x)
            x = self.encoder[level](down(x))
        for level in reversed(range(len(skips))):
            x = self.decoder[level](self.merge[level](x, skips[level]))

        return crop_to_size(self.unpack(self.bypass(packed) + self.head(x)), height, width)

    def get_linear_streams(self) -> list[LinearStream]:
        """Return one stream per level."""
        return [self._get_linear_stream(level) for level in range(len(self.encoder))]

    def get_hidden_layers(self) -> list[tuple[Conv, Conv]]:
        """Return the two convolutions of the stem and of each residual block."""
        return [(block.first, block.second) for block in self.modules() if isinstance(block, Stem | ResidualBlock)]

    @torch.no_grad()
    def adapt_weights(self, source: Network) -> None:
        """Convert the weights of `source` on a correction of each pixel to those on a correction of each block."""
        assert isinstance(source, ResidualUNet)
        if (source.config.correction, self.config.correction) == ("pixel", "block"):
            kernel = source.stem.side.get_kernel()[: self.config.widths[0], :, 0, 0]
            block_kernel = self.stem.side.get_kernel()
            block_kernel[: len(kernel), :, 0, 0] = kernel @ kernel.new_tensor(CORRECTION_TO_PACKED)
            self.stem.side.set_kernel(block_kernel)

    def _get_linear_stream(self, level: int) -> LinearStream:
        downs = [layer for layer in self.down if isinstance(layer, Conv)]
        merges = [layer for layer in self.merge if isinstance(layer, SkipMerge)]
        if level == 0:
            producers = [self.stem.second, self.stem.side]
            consumers = [self.head]
        else:
            producers = [downs[level - 1]]
            consumers = [merges[level - 1].narrow]

        has_decoder = level < len(self.decoder)
        stages = [self.encoder[level], self.decoder[level]] if has_decoder else [self.encoder[level]]
        blocks = [block for stage in stages for block in stage.children() if isinstance(block, ResidualBlock)]
        producers += [block.second for block in blocks]
        consumers += [block.first for block in blocks]
        sum_quantizers = [block.sum for block in blocks]
        if has_decoder:
            producers.append(merges[level].narrow)
            consumers.append(downs[level])
            sum_quantizers.append(merges[level].sum)
        if level == 0:
            sum_quantizers.append(self.stem.sum)
        return LinearStream(producers, consumers, [layer.range for layer in producers] + sum_quantizers)


def _build_stages(config: ResidualUNetConfig, block_counts: tuple[int, ...]) -> nn.ModuleList:
    """Return a sequence of residual blocks for each level that `block_counts` covers."""
    stages = nn.ModuleList()
    for level, block_count in enumerate(block_counts):
        blocks = [ResidualBlock(config.widths[level], config.get_hidden_width(level)) for _ in range(block_count)]
        stages.append(nn.Sequential(*blocks))
    return stages


CONFIGS = {
    "photo": ResidualUNetConfig(
        widths=(64, 96, 128, 128, 128),
        encoder=(0, 2, 1, 1, 2),
        decoder=(1, 1, 1, 1),
        head=1,
        hidden=(48, 80),
        correction="block",
    ),
    "preview": ResidualUNetConfig(
        widths=(32, 48, 64, 64, 64),
        encoder=(0, 1, 1, 1, 1),
        decoder=(1, 1, 0, 0),
        head=1,
        hidden=(32, 40, 48),
        correction="block",
    ),
}
