"""The parts of the panel model that follow the blur: fixed patterns, demosaicing artifacts and noise.

Images are (N, 3, H, W), linear, 0..1. The 12 mosaic planes of an image are its three colours at each of the four
positions of the 2x2 Bayer mosaic, in the order of `F.pixel_unshuffle`.

Stored parameters are defined relative to the gains in this module, so those are part of the file format.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...artifacts.flat_field import GAIN_GRID, GHOST_GRID
from .grids import blend_color_channels, resize_grid

MOSAIC_PLANE_COUNT = 12

_SHADING_GRID = (5, 9)
_STRIPE_ROW_COUNT = 8
_MIN_STRIPE_WIDTH = 4
"""In pixels."""
_STRIPE_HIGH_PASS_WIDTH = 25
"""In cells of the stripes' grid."""
_STRIPE_GAIN = 0.3
_COLOR_DIFFERENCE_GAIN = 0.4
_GHOST_GAIN = 0.02
_MAX_HOT_PIXEL_FRACTION = 1e-3


class FixedPattern(nn.Module):
    """The flat field, a multiplicative gain, and the ghost, an additive image of stray light, over a sensor.

    Args:
        sensor_width: The sensor's width in pixels.

    Attributes:
        shading: The smooth part of the logarithmic gain.
        stripes: The vertical stripes in the logarithmic gain.
        reflection: The spatially varying part of the ghost.
        black: (3, 1, 1), the constant part of the ghost.
    """

    def __init__(self, sensor_width: int) -> None:
        super().__init__()
        stripe_count = min(GAIN_GRID[1], sensor_width // _MIN_STRIPE_WIDTH)
        self.shading = nn.Parameter(torch.zeros(3, *_SHADING_GRID))
        self.stripes = nn.Parameter(torch.zeros(3, _STRIPE_ROW_COUNT, stripe_count))
        self.reflection = nn.Parameter(torch.zeros(3, *GHOST_GRID))
        self.black = nn.Parameter(torch.zeros(3, 1, 1))

    def compute_fine_stripes(self) -> Tensor:
        """Return the stripes' logarithmic gain, high-pass filtered: broad stripes would absorb the scenes' glare."""
        stripes = blend_color_channels(self.stripes, _COLOR_DIFFERENCE_GAIN)
        local_mean = F.avg_pool1d(
            stripes, _STRIPE_HIGH_PASS_WIDTH, stride=1, padding=_STRIPE_HIGH_PASS_WIDTH // 2, count_include_pad=False
        )
        return _STRIPE_GAIN * (stripes - local_mean)

    def compute_gain(self) -> Tensor:
        """Return the flat field as a (3, *GAIN_GRID) grid over the sensor."""
        shading = resize_grid(blend_color_channels(self.shading, _COLOR_DIFFERENCE_GAIN), GAIN_GRID, align_corners=True)
        shading = shading - shading.mean((1, 2), keepdim=True)
        return (shading + resize_grid(self.compute_fine_stripes(), GAIN_GRID)).exp()

    def compute_ghost(self) -> Tensor:
        """Return the ghost as a (3, *GHOST_GRID) grid over the sensor, in linear light."""
        return _GHOST_GAIN * (self.reflection + self.reflection.mean(0) + self.black)


class ZipperFilter(nn.Module):
    """The zipper artifact that demosaicing leaves on edges: a linear filter that differs at each mosaic position.

    Attributes:
        kernel: (12, 3, 6, 6), a convolution with stride 2 from the image to the artifact's mosaic planes.
    """

    kernel: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("kernel", torch.zeros(MOSAIC_PLANE_COUNT, 3, 6, 6))

    def forward(self, images: Tensor) -> Tensor:
        """Return the artifact that demosaicing adds to `images`."""
        height, width = images.shape[2:]
        padded = F.pad(images, (2, 2 + width % 2, 2, 2 + height % 2), mode="replicate")
        return F.pixel_shuffle(F.conv2d(padded, self.kernel, stride=2), 2)[..., :height, :width]


class NoiseModel(nn.Module):
    """Signal-dependent sensor noise, correlated between pixels and colours, with hot pixels.

    Attributes:
        variance: (2, 3), each colour's variance at zero signal, and the variance's slope with the signal.
        kernel: (12, 12, 5, 5), the filter on the mosaic planes that gives white noise the sensor's correlation.
        hot: (2,), the fraction of samples that are hot, and their mean excess signal.
    """

    variance: Tensor
    kernel: Tensor
    hot: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("variance", torch.zeros(2, 3))
        self.register_buffer("kernel", F.pad(torch.eye(MOSAIC_PLANE_COUNT)[..., None, None], (2, 2, 2, 2)))
        self.register_buffer("hot", torch.zeros(2))

    def compute_standard_deviation(self, signal: Tensor) -> Tensor:
        """Return the noise's standard deviation at each sample of `signal`."""
        dark_variance, variance_slope = self.variance[..., None, None]
        return torch.addcmul(dark_variance, variance_slope, signal.clamp_min(0)).sqrt_()

    @staticmethod
    def sample_white_noise(signal: Tensor, generator: torch.Generator) -> Tensor:
        """Return the mosaic planes of white noise for the shape of `signal`: `forward`'s first use of `generator`."""
        batch_size, _, height, width = signal.shape
        shape = (batch_size, MOSAIC_PLANE_COUNT, (height + 1) // 2, (width + 1) // 2)
        return torch.randn(shape, generator=generator, device=signal.device)

    def forward(self, signal: Tensor, generator: torch.Generator) -> Tensor:
        """Return noise to add to the noise-free images `signal`, drawn from `generator`."""
        height, width = signal.shape[2:]
        white_noise = self.sample_white_noise(signal, generator)
        unit_noise = F.pixel_shuffle(F.conv2d(white_noise, self.kernel, padding=2), 2)[..., :height, :width]
        return self._add_hot_pixels((unit_noise * self.compute_standard_deviation(signal)).contiguous(), generator)

    def _add_hot_pixels(self, noise: Tensor, generator: torch.Generator) -> Tensor:
        device = noise.device
        batch_size, _, height, width = noise.shape
        hot_fraction, mean_excess = self.hot
        # Drawing a fixed number of candidates, of which some are hot, avoids a GPU synchronization for a random count.
        shape = (int(noise.numel() * _MAX_HOT_PIXEL_FRACTION), 1, 1)
        plane_index = torch.randint(3 * batch_size, shape, generator=generator, device=device)
        y = torch.randint(height, shape, generator=generator, device=device)
        x = torch.randint(width, shape, generator=generator, device=device)
        selection, quantile = torch.rand((2, *shape), generator=generator, device=device)
        is_hot = selection < hot_fraction / _MAX_HOT_PIXEL_FRACTION
        # Half of the mean excess is constant, and half is exponentially distributed.
        excess = torch.where(is_hot, mean_excess * (0.5 - 0.5 * (1 - quantile).log()), 0)
        # Bilinear demosaicing spreads each hot sample over its 3x3 neighbourhood.
        offsets = torch.arange(-1, 2, device=device)
        taps = 1 - offsets.abs() / 2
        indices = (plane_index, (y + offsets[:, None]).clamp(0, height - 1), (x + offsets).clamp(0, width - 1))
        noise.view(-1, height, width).index_put_(indices, excess * taps[:, None] * taps, accumulate=True)
        return noise
