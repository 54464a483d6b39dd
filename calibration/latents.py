"""What a pair does not show of its scene: the intensity of its lamps, the light outside the frame, and its exposure.

A pair is a capture through the panel and a reference without it. The reference is clipped at each lamp, so it has lost
the energy that causes the flare. These latent variables are fitted per pair, and are no part of the panel model.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.pairs import Pair
from ..imaging.color.transfer import Encoding, to_linear
from ..imaging.lamps import LAMP_THRESHOLD
from ..model.physics.flare import OUTSIDE_GRID
from ..model.physics.grids import blend_color_channels
from ..model.tensors import to_tensor

_INITIAL_LOG_INTENSITY = 3.0
_INITIAL_PROFILE = (3.0, 0.5, 0.0, 0.0)
"""The weights of the features of `_describe_lamp_pixels`."""
_MAX_LOG_INTENSITY = 9
_LAMP_COLOR_GAIN = 0.3
_INITIAL_OUTSIDE_LOG_INTENSITY = -2.0
_OUTSIDE_COLOR_GAIN = 0.2
_EXPOSURE_GAIN = 0.1
_EXPOSURE_COLOR_GAIN = 0.5
_MIN_LAMP_AREA = 4
"""In blocks. The energy of a smaller lamp is too weakly observed for its intensity to count in the statistics."""


class PairLatents(nn.Module):
    """A pair as means over blocks, and its latent variables.

    Args:
        pair: The pair.
        encoding: The transfer function of its pixel values.
        block_size: The side of a block in pixels.

    Attributes:
        reference: (1, 3, rows, columns), in linear light.
        capture: The same for the capture.
        is_clipped: Where a block of the capture contains a clipped sample.
        log_intensities: (3, lamp count), each lamp's colour and its intensity above white.
        profiles: (lamp count, 4), how the logarithm of that intensity varies within each lamp.
        outside: (3, 7, 7), the logarithm of the light that is added to the margin around the frame.
        exposure: (3, 1, 1), the logarithmic gain of the capture relative to the reference.
    """

    reference: Tensor
    capture: Tensor
    is_clipped: Tensor
    _pixel_indices: Tensor
    _lamp_indices: Tensor
    _features: Tensor

    def __init__(self, pair: Pair, encoding: Encoding, block_size: int) -> None:
        super().__init__()
        shape = (-(-pair.size.height // block_size), -(-pair.size.width // block_size))
        reference = to_tensor(pair.reference)
        capture = to_tensor(pair.capture)
        is_lamp = F.adaptive_max_pool2d(reference.amax(1), shape)[0] > LAMP_THRESHOLD
        is_white = F.adaptive_max_pool2d(reference.amin(1), shape)[0] > LAMP_THRESHOLD
        labels, lamp_count = ndimage.label(is_lamp.numpy(), np.ones((3, 3)))
        buffers = {
            "reference": F.adaptive_avg_pool2d(to_linear(reference, encoding), shape),
            "capture": F.adaptive_avg_pool2d(to_linear(capture, encoding), shape),
            "is_clipped": F.adaptive_max_pool2d(capture, shape) > LAMP_THRESHOLD,
            "_pixel_indices": torch.from_numpy(np.flatnonzero(labels)),
            "_lamp_indices": torch.from_numpy(labels[labels > 0] - 1).long(),
            "_features": torch.from_numpy(_describe_lamp_pixels(labels, is_white.numpy())).float(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.log_intensities = nn.Parameter(torch.zeros(3, lamp_count))
        self.profiles = nn.Parameter(torch.tensor(_INITIAL_PROFILE).repeat(lamp_count, 1))
        self.outside = nn.Parameter(torch.zeros(3, *OUTSIDE_GRID))
        self.exposure = nn.Parameter(torch.zeros(3, 1, 1))

    def compute_lamp_image(self) -> Tensor:
        """Return the light that the reference lost by clipping, in the shape of `reference`."""
        image = torch.zeros_like(self.reference).view(3, -1)
        return image.index_add(1, self._pixel_indices, self._compute_lamp_pixels()).view_as(self.reference)

    def compute_outside_light(self) -> Tensor:
        """Return the (3, 7, 7) light of the sources outside the frame, for `add_outside_light`."""
        return (_INITIAL_OUTSIDE_LOG_INTENSITY + blend_color_channels(self.outside, _OUTSIDE_COLOR_GAIN)).exp()

    def compute_log_exposure(self) -> Tensor:
        """Return the (3, 1, 1) logarithm of the capture's gain."""
        return _EXPOSURE_GAIN * blend_color_channels(self.exposure, _EXPOSURE_COLOR_GAIN)

    @torch.no_grad()
    def compute_lamp_intensities(self) -> Tensor:
        """Return the mean intensity, where white is 1, of each lamp that is large enough to measure."""
        areas = self._lamp_indices.bincount(minlength=len(self.profiles))
        energies = self.profiles.new_zeros(len(areas))
        energies.index_add_(0, self._lamp_indices, self._compute_lamp_pixels().mean(0))
        return (1 + energies / areas)[areas >= _MIN_LAMP_AREA]

    def _compute_lamp_pixels(self) -> Tensor:
        log_intensities = _INITIAL_LOG_INTENSITY + blend_color_channels(self.log_intensities, _LAMP_COLOR_GAIN)
        log_profile = (self.profiles.index_select(0, self._lamp_indices) * self._features).sum(1)
        return (log_intensities.index_select(1, self._lamp_indices) + log_profile).clamp_max(_MAX_LOG_INTENSITY).exp()


def _describe_lamp_pixels(labels: np.ndarray, is_white: np.ndarray) -> np.ndarray:
    """Return four features of each labelled pixel, in row-major order.

    They are -1 unless all its channels are clipped, its depth inside its lamp, and its row and column in that lamp.
    """
    features = np.zeros((*labels.shape, 4))
    features[..., 0] = is_white - 1.0
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        mask = labels[box] == label
        depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1][mask]
        rows, columns = np.nonzero(mask)
        geometry = np.stack([2 * depth / depth.max(), 2 * rows / mask.shape[0], 2 * columns / mask.shape[1]], 1)
        features[box][mask, 1:] = geometry - geometry.mean(0)
    return features[labels > 0]
