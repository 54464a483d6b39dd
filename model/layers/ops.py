"""Operators without weights, on (N, C, H, W) tensors.

Some are modules so that an export back end can replace each with its native operator.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SpaceToDepth(nn.Module):
    """Packs each square of `block_size` pixels into channels, in LiteRT's order: row, column, channel."""

    def __init__(self, block_size: int) -> None:
        super().__init__()
        self.block_size = block_size

    def forward(self, x: Tensor) -> Tensor:
        """Return (N, C, H, W) `x` as (N, C * B * B, H / B, W / B), where B is `block_size`."""
        batch_size, _, height, width = x.shape
        size = self.block_size
        blocks = x.reshape(batch_size, -1, height // size, size, width // size, size).permute(0, 2, 4, 3, 5, 1)
        return blocks.flatten(3).permute(0, 3, 1, 2)


class DepthToSpace(nn.Module):
    """The inverse of `SpaceToDepth` with the same `block_size`."""

    def __init__(self, block_size: int) -> None:
        super().__init__()
        self.block_size = block_size

    def forward(self, x: Tensor) -> Tensor:
        """Return (N, C * B * B, H, W) `x` as (N, C, H * B, W * B), where B is `block_size`."""
        batch_size, _, height, width = x.shape
        size = self.block_size
        blocks = x.permute(0, 2, 3, 1).reshape(batch_size, height, width, size, -1).transpose(2, 3)
        return blocks.reshape(batch_size, height * size, width * size, -1).permute(0, 3, 1, 2)


class GlobalMean(nn.Module):
    """Global average pooling."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the (N, C, 1, 1) spatial mean of (N, C, H, W) `x`."""
        return x.mean((2, 3), keepdim=True)


class ChannelConcat(nn.Module):
    """Concatenation along the channel axis."""

    def forward(self, *tensors: Tensor) -> Tensor:
        """Return the (N, C, H, W) `tensors` concatenated along C."""
        return torch.cat(tensors, 1)


class MatMul(nn.Module):
    """A batched matrix product that can read either operand transposed, so that an export needs no transpose."""

    def __init__(self, transpose_a: bool = False, transpose_b: bool = False) -> None:
        super().__init__()
        self.transpose_a = transpose_a
        self.transpose_b = transpose_b

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a @ b`, after swapping the last two axes of `a` if `transpose_a` and of `b` if `transpose_b`."""
        return (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)


def build_packing_layers(block_size: int) -> tuple[nn.Module, nn.Module]:
    """Return a `SpaceToDepth` and a `DepthToSpace` for `block_size`, or two identities if it is 1."""
    if block_size > 1:
        return SpaceToDepth(block_size), DepthToSpace(block_size)
    return nn.Identity(), nn.Identity()


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Return `x` zero-padded at the bottom and right, so that its height and width are multiples of `multiple`."""
    bottom = -x.shape[2] % multiple
    right = -x.shape[3] % multiple
    return F.pad(x, (0, right, 0, bottom)) if bottom or right else x


def crop_to_size(x: Tensor, height: int, width: int) -> Tensor:
    """Return the top-left `height` by `width` pixels of `x`."""
    return x if x.shape[2:] == (height, width) else x[..., :height, :width]


def resize_like(x: Tensor, target: Tensor) -> Tensor:
    """Return `x` resized bilinearly to the height and width of `target`. Autocast does not change its dtype."""
    with torch.autocast(x.device.type, enabled=False):
        return F.interpolate(x, target.shape[2:], mode="bilinear")
