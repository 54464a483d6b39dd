"""DGFormer (Tan et al.): a dictionary-guided transformer that restores an aligned face.

The face has four components: two eyes, the nose and the mouth. Each has a bounding box, and a learned dictionary of
keys and values in each of five stages, which form a U-Net with three levels. The paper's abbreviations are:

- DTB, dictionary transform block: `DictionaryTransform`.
- DGMA, dictionary-guided multi-head attention: `ChannelAttention` whose guide is the output of a DTB.
- GFFN, gated feed-forward network: `GatedFeedForward`.
- DGTB, dictionary-guided transformer block: one stage, a `BlockSequence` that starts with DGMA and GFFN.

`dgformer-paper` is the published network. `dgformer` is a mobile variant that refines the coarse output of `photo`.
Features are (N, C, H, W). Boxes are (N, 4, 4): the left, top, right and bottom of each component, in pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ...artifacts.roles import IMAGE_NETWORK
from ...artifacts.signature import BOXES, CAPTURE, COARSE_OUTPUT, RESTORED, Signature
from ...imaging.face_alignment import FACE_CROP_SIZE
from ..base import Network
from ..layers.blocks import ResidualBlock, SigmoidGate, TransposedConv, build_dct_basis
from ..layers.conv import Conv, NormConv
from ..layers.fake_quantize import FakeQuantize, SaturatingFakeQuantize, UnitFakeQuantize
from ..layers.ops import ChannelConcat, MatMul, build_packing_layers, crop_to_size, pad_to_multiple
from ..layers.roi_align import ReverseRoIAlign, RoIAlign

Guidance = Literal["dictionary", "plain", "none"]

_COMPONENT_COUNT = 4
_STAGE_LEVELS = (0, 1, 2, 1, 0)
_BOTTLENECK_INDEX = 2
_BOTTLENECK_STRIDE = 4
"""The resolution of the first level divided by that of the last."""
_DETAIL_PATH_STRIDE = 4
_FEATURE_LIMIT = 3.0
"""The magnitude at which the mobile network's first features saturate. Faces seldom reach it. An image full of hard
edges reaches twenty times as much, and the unnormalized products of attention and gates would then overflow FP16."""
_MEAN_ATTENUATION = 0.95
"""The fraction of the response to a constant image that `DetailExtractor` subtracts from its weights."""
_REFINEMENT_HEAD_GAIN = 0.03
"""A correction of the coarse output is a few code values at most. With this basis, an optimizer step is smaller."""


@dataclass(frozen=True)
class DGFormerConfig:
    """The size and the ablation switches of a `DGFormer`.

    Attributes:
        block: The side of the pixel blocks that are packed into channels for the shallow feature extractor.
        widths: The channel count of each level.
        blocks: The number of transformer blocks after the first one in each stage: two stages in the encoder, the
            bottleneck, and two in the decoder.
        heads: The number of attention heads in each stage.
        coarse_blocks: The number of blocks in the paper's UDC restoration module (UDCRM), before the stages.
        final_blocks: The number of blocks in the paper's image reconstruction module (IRM), after the stages.
        entries: The number of keys and values in each dictionary.
        bins: The side of a component after RoIAlign, at the first level. It halves with each level.
        detail: The channel count of the residual blocks at the extractor's resolution, and their number before and
            after the transformer. If given, the transformer works at a quarter of that resolution.
        refines: The network whose output is a second input. If None, the capture is the only image input.
        guidance: The attention in each stage's first block: DGMA, DGMA without its DTB, or self-attention.
        body: The type of the other blocks. `guided` makes those in the five stages the same as the first block.
    """

    block: Literal[1, 2, 4]
    widths: tuple[int, int, int]
    blocks: tuple[int, int, int, int, int]
    heads: tuple[int, int, int, int, int]
    coarse_blocks: int
    final_blocks: int
    entries: int
    bins: int
    detail: tuple[int, int, int] | None = None
    refines: str | None = None
    guidance: Guidance = "dictionary"
    body: Literal["transformer", "residual", "guided"] = "transformer"

    def __post_init__(self) -> None:
        if min(*self.widths, *self.heads, self.entries) < 1:
            raise ValueError(
                f"widths is {list(self.widths)}, heads is {list(self.heads)} and entries is {self.entries}; "
                "expected positive values"
            )
        if self.bins < _BOTTLENECK_STRIDE:
            raise ValueError(f"bins is {self.bins}; expected at least {_BOTTLENECK_STRIDE}")
        if self.detail and self.detail[0] < 1:
            raise ValueError(f"detail is {list(self.detail)}; expected a positive channel count as its first value")
        for level, head_count in zip(_STAGE_LEVELS, self.heads, strict=True):
            if self.widths[level] % head_count:
                raise ValueError(f"widths[{level}] is {self.widths[level]}; expected a multiple of {head_count} heads")


@dataclass(frozen=True)
class StageConfig:
    """The dimensions of one stage.

    Attributes:
        channels: The channel count of the features.
        head_count: The number of attention heads.
        stride: The number of image pixels per feature cell, along each axis.
        bin_count: The side of a component after RoIAlign.
        entry_count: The number of keys and values in each dictionary.
    """

    channels: int
    head_count: int
    stride: int
    bin_count: int
    entry_count: int


def _to_tokens(x: Tensor) -> Tensor:
    """Return (N, C, H, W) `x` as (N, H * W, C)."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _from_tokens(tokens: Tensor, like: Tensor) -> Tensor:
    """Return (N, H * W, C) `tokens` in the (N, C, H, W) shape of `like`."""
    return tokens.reshape(len(like), *like.shape[2:], like.shape[1]).permute(0, 3, 1, 2)


class Projection(nn.Module):
    """Batch normalization, a 1x1 convolution from `in_channels` to `out_channels`, and a 3x3 depthwise convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.pixelwise = NormConv(in_channels, out_channels)
        self.depthwise = Conv(out_channels, out_channels, 3, groups=out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return the projection of the features `x`."""
        return self.depthwise(self.pixelwise(x))


class ChannelAttention(nn.Module):
    """Multi-head attention across channels (equation 11), with a skip connection.

    Attributes:
        log_sharpness: The logarithm of the learned inverse temperature.
        compare: The matrix product of the queries and the keys.
        mix: The matrix product of the attention weights and the values.
        scores: The fake quantizer of the attention logits.
        shares: The fake quantizer of the attention weights.
        mixed: The fake quantizer of the weighted values.
        sum: The fake quantizer of the output.
        own_head: (1, C, C), the block-diagonal mask that is 1 for two channels of the same head.
    """

    own_head: Tensor

    def __init__(self, stage: StageConfig) -> None:
        super().__init__()
        channels = stage.channels
        self.head_count = stage.head_count
        self.query = Projection(channels, channels)
        self.key = Projection(channels, channels)
        self.value = Projection(channels, channels)
        self.out = Conv(channels, channels, 1, gain=0.2)
        self.log_sharpness = nn.Parameter(torch.ones(()))
        self.compare = MatMul(transpose_a=True)
        self.mix = MatMul(transpose_b=True)
        self.scores = FakeQuantize()
        self.shares = UnitFakeQuantize()
        self.mixed = FakeQuantize()
        self.sum = FakeQuantize()
        head_index = torch.arange(channels) // (channels // stage.head_count)
        self.register_buffer("own_head", (head_index[:, None] == head_index)[None].float(), persistent=False)
        self._exported_token_count = (FACE_CROP_SIZE // stage.stride) ** 2
        self._is_folded = False

    def fold_parameters(self) -> None:
        """Move the scale of the logits into the queries and keys.

        If it is applied after their product, the product overflows FP16 and the GPU computes wrong results.
        """
        factor = (self.log_sharpness.detach().exp() / self._exported_token_count).sqrt()
        self.query.depthwise.scale_output(factor)
        self.key.depthwise.scale_output(factor)
        self._is_folded = True

    def forward(self, x: Tensor, guide: Tensor) -> Tensor:
        """Return `x` plus the attention of queries from `x` over keys and values from `guide`."""
        query = _to_tokens(self.query(x))
        key = _to_tokens(self.key(guide))
        value = _to_tokens(self.value(guide))
        if self._is_folded:
            logits = self.compare(query, key)
        else:
            with torch.autocast(x.device.type, enabled=False):
                logits = self.compare(query.float(), key.float()) * (self.log_sharpness.exp() / query.shape[1])
        # All heads share one product, whose off-diagonal blocks are masked: separate products would need transposes.
        attention_weights = self.shares(self.scores(logits).unflatten(2, (self.head_count, -1)).softmax(3))
        attention_weights = self.shares(attention_weights.flatten(2) * self.shares(self.own_head))
        attended = _from_tokens(self.mixed(self.mix(value, attention_weights)), x)
        return self.sum(x + self.out(attended))


class GatedFeedForward(nn.Module):
    """The gated feed-forward network (GFFN) on `channels` channels, with a skip connection.

    Attributes:
        local: Computes the features that are gated.
        signal: Computes the gate's logits.
        sum: The fake quantizer of the output.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = 2 * channels
        self.local = Projection(channels, hidden_channels)
        self.signal = NormConv(channels, hidden_channels)
        self.gate = SigmoidGate()
        self.out = Conv(hidden_channels, channels, 1, gain=0.2)
        self.sum = FakeQuantize()

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` plus its gated residual."""
        return self.sum(x + self.out(self.gate(self.local(x), self.signal(x))))


class DictionaryTransform(nn.Module):
    """The DTB (equation 10): each channel of each face component is a query into that component's dictionary.

    Attributes:
        cut: Extracts the components from the feature map.
        paste: Writes their residuals back to a feature map.
        keys: (4, bins * bins, entries), the dictionaries' keys, with the fake quantizer `key_range`.
        values: The dictionaries' values in the same shape, with the fake quantizer `value_range`.
        compare: The matrix product of the queries and the keys.
        mix: The matrix product of the attention weights and the values.
        scores: The fake quantizer of the attention logits.
        shares: The fake quantizer of the attention weights.
        mixed: The fake quantizer of the retrieved values.
        own: The 1x1 convolution on the components' features.
        found: The 1x1 convolution on the retrieved values.
        fused: The fake quantizer of the rectified sum of those two.
        sum: The fake quantizer of the output.
    """

    def __init__(self, stage: StageConfig) -> None:
        super().__init__()
        channels = stage.channels
        dictionary_shape = (_COMPONENT_COUNT, stage.bin_count**2, stage.entry_count)
        self.stride = stage.stride
        self.cut = RoIAlign(stage.bin_count)
        self.paste = ReverseRoIAlign(stage.bin_count)
        self.query = Projection(channels, channels)
        self.keys = nn.Parameter(torch.randn(dictionary_shape) / stage.bin_count)
        self.values = nn.Parameter(torch.randn(dictionary_shape) / 2)
        self.compare = MatMul(transpose_a=True)
        self.mix = MatMul(transpose_b=True)
        self.key_range = FakeQuantize(allow_clipping=False)
        self.value_range = FakeQuantize(allow_clipping=False)
        self.scores = FakeQuantize()
        self.shares = UnitFakeQuantize()
        self.mixed = FakeQuantize()
        self.own = NormConv(channels, channels)
        self.found = Conv(channels, channels, 1)
        self.fused = FakeQuantize()
        self.out = Conv(channels, channels, 1, gain=0.2)
        self.sum = FakeQuantize()

    def forward(self, x: Tensor, boxes: Tensor) -> Tensor:
        """Return the features `x` plus a residual from the dictionaries inside each of the `boxes`."""
        boxes = boxes * (1 / self.stride)
        components = self.cut(x, boxes)
        query = _to_tokens(self.query(components)).unflatten(1, (_COMPONENT_COUNT, -1))
        logits = self.scores(self.compare(query, self.key_range(self.keys[None])))
        attention_weights = self.shares(logits.softmax(3))
        retrieved_tokens = self.mixed(self.mix(self.value_range(self.values[None]), attention_weights))
        retrieved = _from_tokens(retrieved_tokens, components)
        residual = self.out(self.fused((self.own(components) + self.found(retrieved)).relu()))
        return self.sum(x + self.paste(residual, boxes, *x.shape[2:]))


class TransformerBlock(nn.Module):
    """Channel attention followed by a GFFN. `guidance` selects the source of the attention's keys and values.

    Attributes:
        dictionary: The DTB that computes the guide if `guidance` is "dictionary", and otherwise None.
        plain: Computes the guide without a dictionary: a residual block for "plain", and the identity for "none".
    """

    def __init__(self, stage: StageConfig, guidance: Guidance = "none") -> None:
        super().__init__()
        self.dictionary = DictionaryTransform(stage) if guidance == "dictionary" else None
        self.plain = ResidualBlock(stage.channels) if guidance == "plain" else nn.Identity()
        self.attention = ChannelAttention(stage)
        self.feed_forward = GatedFeedForward(stage.channels)

    def forward(self, x: Tensor, boxes: Tensor) -> Tensor:
        """Return the transformed features `x`. Only a dictionary reads the component `boxes`."""
        guide = self.dictionary(x, boxes) if self.dictionary else self.plain(x)
        return self.feed_forward(self.attention(x, guide))


class BlockSequence(nn.ModuleList):
    """Transformer blocks or residual blocks that are applied in order."""

    def forward(self, x: Tensor, boxes: Tensor) -> Tensor:
        """Return `x` after all blocks. Transformer blocks also get the component `boxes`."""
        for block in self:
            x = block(x, boxes) if isinstance(block, TransformerBlock) else block(x)
        return x


class DetailExtractor(Conv):
    """The shallow feature extractor of a network that refines a coarse output.

    Its input is the capture and the coarse output, packed with `block_size` and concatenated. The remaining error is
    small compared with the images' brightness, so the weights are learned for amplified differences. The output's
    border is set to zero, since zero padding of the input would be the strongest edge in the image.

    Attributes:
        border: Pads the output of the unpadded convolution with zeros.
        flat: (in_channels, 1, 1), the fraction of the weights' spatial mean that is subtracted. It is nonzero for the
            DC coefficients of both images.
    """

    flat: Tensor

    def __init__(self, block_size: int, out_channels: int) -> None:
        # Stored weights are in this basis, so its gains are part of their format.
        gain_at_dc = 3.6
        gain_per_frequency = 7.2 * (4 / block_size)
        max_capture_gain = 10
        max_coarse_output_gain = 18

        def compute_capture_gains(frequency: Tensor, is_chroma: Tensor) -> Tensor:
            return (gain_at_dc + gain_per_frequency * frequency).clamp_max(max_capture_gain) * (1 - is_chroma / 2)

        def compute_coarse_output_gains(frequency: Tensor, is_chroma: Tensor) -> Tensor:
            return (gain_at_dc + gain_per_frequency * frequency).clamp_max(max_coarse_output_gain) * (1 + is_chroma / 2)

        basis = torch.block_diag(
            build_dct_basis(block_size, compute_capture_gains), build_dct_basis(block_size, compute_coarse_output_gains)
        )
        super().__init__(len(basis), out_channels, 3, gain=2.5, basis=basis)
        self.range = SaturatingFakeQuantize(_FEATURE_LIMIT)
        self.padding = (0, 0)
        self.border = nn.ZeroPad2d(1)
        is_dc = (torch.arange(len(basis) // 2) < 3).repeat(2)
        self.register_buffer("flat", _MEAN_ATTENUATION * is_dc[:, None, None], persistent=False)

    @torch.no_grad()
    def set_kernel(self, kernel: Tensor) -> None:
        """Set `weight` so that `get_kernel` returns `kernel`."""
        super().set_kernel(kernel)
        self.weight += self.flat / (1 - self.flat) * self.weight.mean((2, 3), keepdim=True)

    def forward(self, input: Tensor) -> Tensor:
        """Return the features of the packed images `input`, with a zero border of one cell."""
        return self.border(super().forward(input))

    def _compute_kernel(self, weight: Tensor) -> Tensor:
        if self.basis is None:
            return weight
        return super()._compute_kernel(weight - self.flat * weight.mean((2, 3), keepdim=True))


class DetailPath(nn.Module):
    """Residual blocks around the transformer, which then runs at a quarter of their resolution to suit a phone.

    Args:
        channels: The channel count of the residual blocks.
        blocks_before: The number of residual blocks before the transformer.
        blocks_after: The number after it.
        transformer_channels: The channel count of the transformer's input and output.

    Attributes:
        sum: The fake quantizer of the skip connection around the transformer.
    """

    def __init__(self, channels: int, blocks_before: int, blocks_after: int, transformer_channels: int) -> None:
        super().__init__()
        self.before = nn.Sequential(*(ResidualBlock(channels) for _ in range(blocks_before)))
        self.after = nn.Sequential(*(ResidualBlock(channels) for _ in range(blocks_after)))
        self.down = Conv(channels, transformer_channels, _DETAIL_PATH_STRIDE, stride=_DETAIL_PATH_STRIDE)
        self.down.range = SaturatingFakeQuantize(_FEATURE_LIMIT)
        for block in self.before:
            block.sum = SaturatingFakeQuantize(_FEATURE_LIMIT)
        self.up = TransposedConv(transformer_channels, channels, _DETAIL_PATH_STRIDE, gain=0.1)
        self.sum = FakeQuantize()

    def forward(self, x: Tensor, transformer: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the features `x` after the residual blocks, with the output of `transformer` added in between."""
        x = self.before(x)
        return self.after(self.sum(x + self.up(transformer(self.down(x)))))


class DGFormer(Network):
    """The face restoration network. It predicts a residual on its last image input.

    Attributes:
        stack: Concatenates the packed capture and coarse output.
        shallow: The shallow feature extractor.
        detail: The `DetailPath`, or None.
        coarse: The blocks before the stages (UDCRM).
        joined: The fake quantizers of the decoder's skip connections.
        final: The blocks after the stages (IRM).
    """

    def __init__(self, config: DGFormerConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        packed_channels = 3 * config.block**2
        if config.detail:
            stride = config.block * _DETAIL_PATH_STRIDE
            outer_channels = config.detail[0]
        else:
            stride = config.block
            outer_channels = widths[0]
        image_specs = (CAPTURE, COARSE_OUTPUT) if config.refines else (CAPTURE,)
        self.signature = Signature(
            inputs=(*image_specs, BOXES),
            outputs=(RESTORED,),
            multiple=_BOTTLENECK_STRIDE * stride,
            baseline=image_specs[-1].name,
            size=(FACE_CROP_SIZE, FACE_CROP_SIZE),
            refines=config.refines,
            purpose="face_refinement",
        )
        stages = [
            StageConfig(widths[level], head_count, stride * 2**level, config.bins // 2**level, config.entries)
            for level, head_count in zip(_STAGE_LEVELS, config.heads, strict=True)
        ]

        def build_blocks(stage: StageConfig, count: int, guidance: Guidance = "none") -> list[nn.Module]:
            if config.body == "residual":
                return [ResidualBlock(stage.channels) for _ in range(count)]
            return [TransformerBlock(stage, guidance) for _ in range(count)]

        self.pack, self.unpack = build_packing_layers(config.block)
        self.stack = ChannelConcat()
        self.shallow = (
            DetailExtractor(config.block, outer_channels)
            if config.refines
            else Conv(packed_channels, outer_channels, 3)
        )
        self.detail = DetailPath(*config.detail, widths[0]) if config.detail else None
        self.coarse = BlockSequence(build_blocks(stages[0], config.coarse_blocks))
        body_guidance = config.guidance if config.body == "guided" else "none"
        self.stages = nn.ModuleList(
            BlockSequence([TransformerBlock(stage, config.guidance), *build_blocks(stage, count, body_guidance)])
            for stage, count in zip(stages, config.blocks, strict=True)
        )
        self.down = nn.ModuleList(Conv(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(TransposedConv(coarse, fine) for coarse, fine in pairwise(widths[::-1]))
        self.joined = nn.ModuleList(FakeQuantize() for _ in self.up)
        self.final = BlockSequence(build_blocks(stages[-1], config.final_blocks))
        head_basis = _REFINEMENT_HEAD_GAIN * torch.eye(outer_channels) if config.refines else None
        self.head = Conv(outer_channels, packed_channels, 3, gain=0.01, basis=head_basis)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the restored face, (N, 3, H, W), not yet clamped.

        Args:
            inputs: The capture, the coarse output if `config.refines` is set, and the component boxes. The images
                are (N, 3, H, W), 0..1.
        """
        *images, boxes = inputs
        packed = [self.pack(pad_to_multiple(image, self.signature.multiple)) for image in images]
        x = self.shallow(self.stack(*packed) if len(packed) > 1 else packed[0])
        transformer = partial(self._run_transformer, boxes=boxes)
        x = self.detail(x, transformer) if self.detail else transformer(x)
        return crop_to_size(self.unpack(packed[-1] + self.head(x)), *images[0].shape[2:])

    def _run_transformer(self, x: Tensor, boxes: Tensor) -> Tensor:
        x = self.coarse(x, boxes)
        skips = []
        for index, down in enumerate(self.down):
            skips.append(self.stages[index](x, boxes))
            x = down(skips[-1])
        x = self.stages[_BOTTLENECK_INDEX](x, boxes)
        for index, (up, quantizer) in enumerate(zip(self.up, self.joined, strict=True), _BOTTLENECK_INDEX + 1):
            x = self.stages[index](quantizer(skips.pop() + up(x)), boxes)
        return self.final(x, boxes)


CONFIGS = {
    "dgformer": DGFormerConfig(
        block=2,
        widths=(32, 64, 96),
        blocks=(0, 1, 1, 1, 0),
        heads=(2, 4, 6, 4, 2),
        coarse_blocks=1,
        final_blocks=1,
        entries=32,
        bins=8,
        detail=(24, 1, 2),
        refines=IMAGE_NETWORK,
    ),
    "dgformer-paper": DGFormerConfig(
        block=1,
        widths=(48, 96, 192),
        blocks=(6, 6, 8, 6, 6),
        heads=(2, 4, 8, 4, 2),
        coarse_blocks=4,
        final_blocks=4,
        entries=128,
        bins=64,
    ),
}
