"""UDC-DMNet (Tan et al.): a network that learns a panel's degradation, from a clean image to a simulated capture.

Two U-Nets run in sequence. The first models colour attenuation with channel attention, and the second models
diffraction with spatial attention. A separate branch shapes white noise into sensor noise. `dmnet-paper` is the
published network, and `dmnet` a mobile variant that also reads conditioning maps from the panel model.

Features are (N, C, H, W). A packed image has each square block of pixels moved into channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ...artifacts.flat_field import BLOCK_SIZE, POSITION_CHANNELS
from ...artifacts.signature import CAPTURE, CLEAN, NOISE, Signature
from ..base import Network
from ..layers.blocks import FlatFieldCorrection, SigmoidGate, TransposedConv, build_dct_basis
from ..layers.conv import Conv
from ..layers.fake_quantize import FakeQuantize
from ..layers.ops import GlobalMean, build_packing_layers, crop_to_size, pad_to_multiple, resize_like

AttentionKind = Literal["channel", "spatial"]

_MOSAIC_CHANNELS = 12
"""Three colours at each of the four positions of the 2x2 Bayer mosaic."""
_NOISE_BASIS_GAIN = 0.02
_INITIAL_NOISE_STD = 0.004
_INITIAL_NOISE_GAIN_AT_BLACK = 0.55
_INITIAL_NOISE_GAIN_SLOPE = 1.4
_OUTPUT_BASIS_GAIN = 0.25
_INITIAL_TRANSMITTANCE = 0.5


@dataclass(frozen=True)
class DMNetConfig:
    """The size and the ablation switches of a `DMNet`.

    Attributes:
        block: The side of the pixel blocks that are packed into channels for the first level.
        widths: The channel count of each level.
        fields: Whether the network reads conditioning maps: each pixel's position on the sensor, and the panel
            model's flat field and additive offset (ghost).
        channel_attention: Whether the first stage has channel attention.
        spatial_attention: Whether the second stage has spatial attention.
        cross_stage: Whether the first stage's features modulate the second stage's encoder.
        fusion: Whether a `DegradationFusion` precedes the second stage.
        stages: The number of stages.
    """

    block: Literal[1, 2, 4]
    widths: tuple[int, int, int, int, int]
    fields: bool = False
    channel_attention: bool = True
    spatial_attention: bool = True
    cross_stage: bool = True
    fusion: bool = True
    stages: Literal[1, 2] = 2

    def __post_init__(self) -> None:
        if min(self.widths) < 1:
            raise ValueError(f"widths is {list(self.widths)}; expected positive values")
        if self.fields and self.block != BLOCK_SIZE:
            raise ValueError(f"block is {self.block}; expected {BLOCK_SIZE}, since fields is true")


class LevelFeatures(NamedTuple):
    """The outputs of a stage's encoder and decoder at one level."""

    encoded: Tensor
    decoded: Tensor


class AttentionBlock(nn.Module):
    """Three convolutions on `channels` channels, gated by `attention`, with a skip connection.

    It is the paper's residual channel attention block (RCAB) or residual spatial attention block (RSAB).

    Attributes:
        signal: Computes the gate's logits, or is None without attention.
        sum: The fake quantizer of the output.
    """

    def __init__(self, channels: int, attention: AttentionKind | None) -> None:
        super().__init__()
        self.body = nn.Sequential(
            Conv(channels, channels, 3, relu=True, gain=1.2),
            Conv(channels, channels, 1, relu=True, gain=1.4),
            Conv(channels, channels, 3, gain=0.4),
        )
        self.signal: nn.Module | None = None
        if attention == "channel":
            pooling = nn.Sequential(GlobalMean(), FakeQuantize(allow_clipping=False))
            self.signal = nn.Sequential(pooling, Conv(channels, channels, 1, relu=True), Conv(channels, channels, 1))
        elif attention == "spatial":
            self.signal = Conv(channels, 1, 3)
        self.gate = SigmoidGate() if attention else nn.Identity()
        self.sum = FakeQuantize()

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` plus its gated residual."""
        residual = self.body(x)
        if self.signal:
            residual = self.gate(residual, self.signal(residual))
        return self.sum(x + residual)


class CrossStageTransform(nn.Module):
    """The paper's cross-stage spatial feature transform (CSSFT, equations 3 and 4) on `channels` channels.

    Attributes:
        scaled: The fake quantizer of the product.
        sum: The fake quantizer of the output.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = Conv(channels, channels, 1, gain=0.1)
        self.shift = Conv(channels, channels, 1, gain=0.3)
        self.scale.bias = nn.Parameter(torch.ones(channels))
        self.scaled = FakeQuantize()
        self.sum = FakeQuantize()

    def forward(self, x: Tensor, encoded: Tensor, decoded: Tensor) -> Tensor:
        """Return `x * scale(encoded) + shift(decoded)`, for the first stage's encoder and decoder features."""
        return self.sum(self.scaled(x * self.scale(encoded)) + self.shift(decoded))


class DegradationFusion(nn.Module):
    """The paper's degradation fusion block (DFB): new features of the image, gated by those of the first stage.

    Args:
        basis: The basis in which the weights on the packed image are learned.
        channels: The channel count of the features.

    Attributes:
        picture: The 1x1 convolution on the packed image.
        signal: Computes the gate's logits.
        sum: The fake quantizer of the output.
    """

    def __init__(self, basis: Tensor, channels: int) -> None:
        super().__init__()
        self.picture = Conv(len(basis), channels, 1, basis=basis)
        self.signal = Conv(channels, channels, 1)
        self.gate = SigmoidGate()
        self.sum = FakeQuantize()

    def forward(self, x: Tensor, packed: Tensor) -> Tensor:
        """Return the first stage's features `x` plus the gated features of the `packed` image."""
        return self.sum(x + self.gate(self.picture(packed), self.signal(x)))


class Stage(nn.Module):
    """A U-Net of attention blocks. Its module lists are ordered from the finest level to the coarsest.

    Args:
        widths: The channel count of each level.
        attention: The attention of all blocks.
        is_guided: Whether the features of a previous stage modulate the encoder.

    Attributes:
        transforms: The cross-stage transforms. It is empty unless `is_guided`.
        joined: The fake quantizers of the skip connections.
    """

    def __init__(self, widths: Sequence[int], attention: AttentionKind | None, is_guided: bool) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(AttentionBlock(channels, attention) for channels in widths)
        self.transforms = nn.ModuleList(map(CrossStageTransform, widths[:-1]) if is_guided else [])
        self.down = nn.ModuleList(Conv(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(TransposedConv(coarse, fine) for fine, coarse in pairwise(widths))
        self.joined = nn.ModuleList(FakeQuantize() for _ in self.up)
        self.decoder = nn.ModuleList(AttentionBlock(channels, attention) for channels in widths[:-1])

    def forward(self, x: Tensor, guides: Sequence[LevelFeatures] = ()) -> list[LevelFeatures]:
        """Return the features of `x` at each level but the coarsest. `guides` is a previous stage's result."""
        encoded = []
        for level, down in enumerate(self.down):
            x = self.encoder[level](x)
            if self.transforms:
                x = self.transforms[level](x, *guides[level])
            encoded.append(x)
            x = down(x)
        x = self.encoder[-1](x)
        features = []
        for level in reversed(range(len(encoded))):
            x = self.decoder[level](self.joined[level](encoded[level] + self.up[level](x)))
            features.append(LevelFeatures(encoded[level], x))
        return features[::-1]


class NoiseBranch(nn.Module):
    """Turns white noise into correlated, signal-dependent sensor noise for a packed image of `packed_channels`.

    Attributes:
        colour: The filter that correlates the noise, on the 12 planes of the 2x2 mosaic.
        strength: Computes the noise's amplitude from the packed image.
        product: The fake quantizer of the output.
    """

    def __init__(self, packed_channels: int) -> None:
        super().__init__()
        self.pack, self.unpack = build_packing_layers(2)
        self.colour = Conv(_MOSAIC_CHANNELS, _MOSAIC_CHANNELS, 3, basis=_NOISE_BASIS_GAIN * torch.eye(_MOSAIC_CHANNELS))
        self.colour.set_kernel(_INITIAL_NOISE_STD * nn.init.dirac_(torch.empty_like(self.colour.weight)))
        self.strength = Conv(packed_channels, _MOSAIC_CHANNELS, 1)
        nn.init.constant_(self.strength.weight, _INITIAL_NOISE_GAIN_SLOPE / packed_channels)
        self.strength.bias = nn.Parameter(torch.full((_MOSAIC_CHANNELS,), _INITIAL_NOISE_GAIN_AT_BLACK))
        self.product = FakeQuantize()

    def forward(self, packed: Tensor, white_noise: Tensor) -> Tensor:
        """Return the sensor noise for the noise-free `packed` image, in the (N, 3, H, W) shape of `white_noise`."""
        noise = self.colour(self.pack(white_noise))
        amplitude = self.strength.range(resize_like(self.strength(packed), noise))
        return self.unpack(self.product(noise * amplitude))


class SensorFields(nn.Module):
    """Adds what a shift-invariant network cannot learn: each pixel's position, and the fixed pattern there.

    Attributes:
        place: The fake quantizer of the position map.
        embed: The 1x1 convolution from the position map to `channels` features.
        pattern: Computes the term that the flat field and the additive offset add.
        placed: The fake quantizer of the output of `add_position_embedding`.
        patterned: The fake quantizer of the output of `apply_fixed_pattern`.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.place = FakeQuantize(allow_clipping=False)
        self.embed = Conv(POSITION_CHANNELS, channels, 1, gain=0.1)
        self.pattern = FlatFieldCorrection()
        self.placed = FakeQuantize()
        self.patterned = FakeQuantize()

    def add_position_embedding(self, x: Tensor, position: Tensor) -> Tensor:
        """Return the features `x` plus an embedding of the low-resolution `position` map."""
        return self.placed(x + self.embed(self.place(resize_like(self.place(position), x))))

    def apply_fixed_pattern(self, packed: Tensor, shading: Tensor, ghost: Tensor) -> Tensor:
        """Return `packed * (1 + shading) + ghost`, with both maps resized to the size of the `packed` image."""
        return self.patterned(packed + self.pattern(packed, shading, ghost))


class DMNet(Network):
    """The degradation network.

    Attributes:
        sensor: Applies the conditioning maps, or is None.
        colour: The first stage.
        diffraction: The second stage, or None.
        bypass: A learned filter from the input to the output, since a panel transmits only part of the light.
        light: The fake quantizer of the noise-free output.
        grain: The noise branch.
    """

    def __init__(self, config: DMNetConfig) -> None:
        super().__init__()
        self.config = config
        channels = config.widths[0]
        basis = build_dct_basis(config.block)
        packed_channels = len(basis)
        self.signature = Signature(
            inputs=(CLEAN, NOISE),
            outputs=(CAPTURE,),
            multiple=config.block * 2 ** (len(config.widths) - 1),
            baseline=CLEAN.name,
            fields=("place", "shading", "ghost") if config.fields else (),
            purpose="degradation",
        )
        self.pack, self.unpack = build_packing_layers(config.block)
        self.stem = Conv(packed_channels, channels, 3, basis=basis)
        self.sensor = SensorFields(channels) if config.fields else None
        self.colour = Stage(config.widths, "channel" if config.channel_attention else None, is_guided=False)
        self.fusion: DegradationFusion | None = None
        self.diffraction: Stage | None = None
        if config.stages == 2:
            if config.fusion:
                self.fusion = DegradationFusion(basis, channels)
            self.diffraction = Stage(config.widths, "spatial" if config.spatial_attention else None, config.cross_stage)
        self.bypass = Conv(packed_channels, packed_channels, 3, basis=_OUTPUT_BASIS_GAIN * basis)
        self.bypass.set_kernel(_INITIAL_TRANSMITTANCE * nn.init.dirac_(torch.empty_like(self.bypass.weight)))
        self.head = Conv(channels, packed_channels, 1, gain=0.1, basis=_OUTPUT_BASIS_GAIN * torch.eye(channels))
        self.light = FakeQuantize()
        self.grain = NoiseBranch(packed_channels)

    def forward(self, clean: Tensor, noise: Tensor, *fields: Tensor) -> Tensor:
        """Return the simulated capture, (N, 3, H, W), not yet clamped.

        Args:
            clean: (N, 3, H, W), in the panel's encoding, 0..1.
            noise: White noise of the same shape, with mean 0 and variance 1.
            fields: If `config.fields` is set, the position, shading and ghost maps, each (1, C, rows, columns).
        """
        packed = self.pack(pad_to_multiple(clean, self.signature.multiple))
        noise = pad_to_multiple(noise, self.signature.multiple)
        x = self.stem(packed)
        if self.sensor:
            x = self.sensor.add_position_embedding(x, fields[0])
        features = self.colour(x)
        x = features[0].decoded
        if self.fusion:
            x = self.fusion(x, packed)
        if self.diffraction:
            x = self.diffraction(x, features)[0].decoded
        noise_free = self.light(self.bypass(packed) + self.head(x))
        if self.sensor:
            noise_free = self.sensor.apply_fixed_pattern(noise_free, *fields[1:])
        return crop_to_size(self.unpack(noise_free) + self.grain(noise_free, noise), *clean.shape[2:])


CONFIGS = {
    "dmnet": DMNetConfig(block=4, widths=(16, 32, 48, 48, 64), fields=True),
    "dmnet-paper": DMNetConfig(block=1, widths=(32, 64, 128, 192, 256)),
}
