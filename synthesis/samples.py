"""`Sample`, the images of a scene that any network might read, and `Batch`, one network's inputs and target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..artifacts.signature import NOISE, RAW, Signature, TensorSpec
from ..data.pairs import Pair
from ..imaging.bayer import get_bayer_planes
from ..model.tensors import to_tensor

_MAX_SOLID_STD = 0.1
_IMAGE_FIELDS = ("capture", "clean", "noise", "draft")


def is_solid_color(images: Tensor) -> bool:
    """Return whether each of the (N, 3, H, W) `images`, in 0..1, has a nearly uniform colour."""
    return bool(images.std((2, 3)).max() < _MAX_SOLID_STD)


@dataclass(frozen=True, eq=False)
class Batch:
    """The inputs and the target of one forward pass.

    Attributes:
        inputs: The arguments of the network's `forward`.
        target: (N, 3, H, W), 0..1, the expected output.
        unknown_noise_index: The index of the noise input, if that is zero because the target's noise is unknown.
        boxes: (N, K, 4), the left, top, right and bottom of each face component, in pixels.
    """

    inputs: tuple[Tensor, ...]
    target: Tensor
    unknown_noise_index: int | None = None
    boxes: Tensor | None = None

    def compute_component_mse(self, output: Tensor) -> Tensor:
        """Return the (N,) mean squared errors of `output` within `boxes`, or over all pixels if there are none."""
        squared_error = (output - self.target).square().mean(1)
        if self.boxes is None:
            return squared_error.mean((1, 2))
        mask = self.compute_component_mask()
        return (squared_error * mask).sum((1, 2)) / mask.sum((1, 2)).clamp_min(1)

    def compute_component_mask(self) -> Tensor:
        """Return the (N, H, W) bool mask of the pixels of `target` within `boxes`, which must not be None."""
        assert self.boxes is not None
        left, top, right, bottom = self.boxes[..., None].unbind(2)
        y = torch.arange(self.target.shape[2], device=self.target.device) + 0.5
        x = torch.arange(self.target.shape[3], device=self.target.device) + 0.5
        row_mask = (top < y) & (y < bottom)
        column_mask = (left < x) & (x < right)
        return (row_mask[..., None] & column_mask[:, :, None]).any(1)


@dataclass(frozen=True)
class Sample:
    """N scenes as (N, 3, H, W) images in 0..1. Each field has the name of the network input that reads it.

    Attributes:
        capture: The images through the panel.
        clean: The images without the panel.
        noise: The white noise, with variance 1, from which the noise of `capture` was computed, if it is known.
        draft: The coarse output of the first-stage network, for a network that refines it.
        boxes: (N, K, 4), the left, top, right and bottom of each face component, in pixels.
    """

    capture: Tensor
    clean: Tensor
    noise: Tensor | None = None
    draft: Tensor | None = None
    boxes: Tensor | None = None

    @classmethod
    def from_pair(cls, pair: Pair, device: torch.device | str = "cpu") -> "Sample":
        """Return the capture and the reference of `pair` as a sample on `device`."""
        return cls(to_tensor(pair.capture, device), to_tensor(pair.reference, device))

    @classmethod
    def concat_samples(cls, samples: Sequence["Sample"]) -> "Sample":
        """Return `samples` concatenated along the batch axis. A field that any of them lacks is None."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            tensors = [getattr(sample, field.name) for sample in samples]
            if all(tensor is not None for tensor in tensors):
                values[field.name] = torch.cat(tensors)
        return cls(**values)

    def map_images(self, transform: Callable[[Tensor], Tensor]) -> "Sample":
        """Return a copy with `transform` applied to each image field. `boxes` is unchanged."""
        images = {name: getattr(self, name) for name in _IMAGE_FIELDS}
        return replace(self, **{name: transform(image) for name, image in images.items() if image is not None})

    def crop_region(self, left: int, top: int, width: int, height: int) -> "Sample":
        """Return the crop of `width` by `height` pixels at (`left`, `top`), with `boxes` relative to it."""
        sample = self.map_images(lambda image: image[..., top : top + height, left : left + width])
        if self.boxes is None:
            return sample
        return replace(sample, boxes=self.boxes - self.boxes.new_tensor([left, top, left, top]))

    def to_batch(self, signature: Signature, conditioning_maps: tuple[Tensor, ...]) -> Batch:
        """Return the batch for a network with `signature`, with `conditioning_maps` as its last inputs."""
        sample = self
        unknown_noise_index = None
        if signature.purpose == "raw_restoration":
            sample = self.map_images(_pad_to_even_size)
        if signature.purpose == "degradation" and self.noise is None:
            sample = replace(self, noise=torch.zeros_like(self.clean))
            unknown_noise_index = signature.inputs.index(NOISE)
        inputs = [sample._get_input(spec) for spec in signature.inputs]
        target = sample.clean if signature.restores else sample.capture
        return Batch((*inputs, *conditioning_maps), target, unknown_noise_index, self.boxes)

    def _get_input(self, spec: TensorSpec) -> Tensor:
        if spec == RAW:
            return torch.stack(get_bayer_planes(self.capture), 1)
        return getattr(self, spec.name)


def _pad_to_even_size(images: Tensor) -> Tensor:
    return F.pad(images, (0, images.shape[3] % 2, 0, images.shape[2] % 2), "replicate")
