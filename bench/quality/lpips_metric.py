"""LPIPS (Zhang et al., CVPR 2018), version 0.1 on VGG-16: a perceptual distance between images. Lower is better."""

import warnings
from itertools import pairwise, product
from math import ceil

import numpy as np
import torch
from torch import nn

from ...core.errors import require_extra
from ...model.tensors import select_device, to_tensor
from ...model.vgg import load_pretrained_features

_MAX_TILE_SIDE = 1024
_MIN_IMAGE_SIDE = 16
"""VGG-16 halves the resolution four times before the last layer that LPIPS uses."""


class LpipsMetric:
    """The LPIPS distance. It needs the `faces` extra, and downloads the VGG-16 weights on first use."""

    def __init__(self) -> None:
        with require_extra("faces", "LPIPS"):
            import lpips

        # The library would download VGG from torchvision's own host. `load_pretrained_features` has the same weights.
        with warnings.catch_warnings(action="ignore"):
            self._metric: nn.Module = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
        vgg_weights = load_pretrained_features("vgg16").state_dict()
        backbone = self._metric.get_submodule("net")
        backbone.load_state_dict({name: vgg_weights[name.partition(".")[2]] for name in backbone.state_dict()})
        self._metric.to(select_device(), memory_format=torch.channels_last)

    @torch.no_grad()
    def __call__(self, image: np.ndarray, reference: np.ndarray) -> float | None:
        """Return the distance of `image` from `reference`, both (H, W, 3) uint8, or None if a side is under 16.

        To bound memory, a large image is split into tiles, and the result is their mean.
        """
        height, width = image.shape[:2]
        if min(height, width) < _MIN_IMAGE_SIDE:
            return None
        distances = []
        for tile in product(_split_axis(height), _split_axis(width)):
            image_tile = to_tensor(image[tile], select_device())
            reference_tile = to_tensor(reference[tile], select_device())
            distances.append(float(self._metric(image_tile, reference_tile, normalize=True)))
        return float(np.mean(distances))


def _split_axis(length: int) -> list[slice]:
    edges = np.linspace(0, length, ceil(length / _MAX_TILE_SIDE) + 1, dtype=int)
    return [slice(start, stop) for start, stop in pairwise(edges)]
