"""The like-for-like speed baseline: a plain residual U-Net of 20.7k multiply-adds per pixel, in stock PyTorch layers.

It shares no layer with `model/`, so that it stays the same when those are tuned. It is never trained.
"""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from ....model.layers.ops import crop_to_size, pad_to_multiple

_STEM_STRIDE = 4
_WIDTHS = (64, 96, 128, 128, 128)
_SIZE_MULTIPLE = _STEM_STRIDE * 2 ** (len(_WIDTHS) - 1)


class _ResidualBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1))

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class _UNetLevel(nn.Module):
    """One resolution of the U-Net, which wraps all coarser ones."""

    def __init__(self, width: int, coarse_width: int, coarse_levels: nn.Module) -> None:
        super().__init__()
        self.encoder = _ResidualBlock(width)
        self.decoder = _ResidualBlock(width)
        self.coarse_path = nn.Sequential(
            nn.Conv2d(width, coarse_width, 2, 2), coarse_levels, nn.Conv2d(coarse_width, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.encoder(x)
        return self.decoder(x + F.interpolate(self.coarse_path(x), scale_factor=2.0, mode="bilinear"))


class ReferenceUNet(nn.Module):
    """A stride-4 stem, five resolutions of 64 to 128 channels, and a pixel-shuffle head."""

    def __init__(self) -> None:
        super().__init__()
        body: nn.Module = nn.Sequential(_ResidualBlock(_WIDTHS[-1]), _ResidualBlock(_WIDTHS[-1]))
        for coarse_width, width in pairwise(reversed(_WIDTHS)):
            body = _UNetLevel(width, coarse_width, body)
        self.residual = nn.Sequential(
            nn.Conv2d(3, _WIDTHS[0], 2 * _STEM_STRIDE, _STEM_STRIDE, _STEM_STRIDE // 2),
            body,
            nn.Conv2d(_WIDTHS[0], 3 * _STEM_STRIDE**2, 3, padding=1),
            nn.PixelShuffle(_STEM_STRIDE),
        )

    def forward(self, image: Tensor) -> Tensor:
        """Return `image`, (N, 3, H, W) in 0..1, plus the predicted residual."""
        height, width = image.shape[2:]
        return image + crop_to_size(self.residual(pad_to_multiple(image, _SIZE_MULTIPLE)), height, width)
