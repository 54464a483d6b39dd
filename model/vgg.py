"""VGG features for the perceptual loss and LPIPS, with torchvision's ImageNet weights from a file or a download."""

import logging
import os
from typing import cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..core.errors import DownloadError, ModelError, require_extra

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def load_pretrained_features(name: str) -> nn.Sequential:
    """Return the convolutional layers of the pretrained model `name`, such as "vgg19".

    The environment variable `UNDERGLASS_VGG19_WEIGHTS`, or its like for another `name`, selects a local safetensors
    file with torchvision's tensor names. Without it, the weights are downloaded.

    Raises:
        ModelError: The local file is unreadable, or does not hold that model.
        DownloadError: The weights are not cached and cannot be downloaded.
        UnderglassError: The extra `faces` is not installed.
    """
    with require_extra("faces", "VGG"):
        import timm

    variable = f"UNDERGLASS_{name.upper()}_WEIGHTS"
    remedy = f"set {variable} to a copy of model.safetensors from huggingface.co/timm/{name}.tv_in1k"
    if path := os.environ.get(variable):
        # The meta device skips the initialization of the classifier's 120 million weights.
        with torch.device("meta"):
            features = cast(nn.Sequential, timm.create_model(name).get_submodule("features"))
        try:
            with safe_open(path, "pt") as file:
                state = {key: file.get_tensor(f"features.{key}").float() for key in features.state_dict()}
            features.load_state_dict(state, assign=True)
        except (OSError, RuntimeError, SafetensorError) as error:
            cause = str(error).splitlines()[0]
            raise ModelError(f"{path} is not a safetensors file of {name} ({cause}); {remedy}") from error
        return features

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        model = timm.create_model(f"{name}.tv_in1k", pretrained=True)
    except (OSError, RuntimeError) as error:
        raise DownloadError(
            f"timm/{name}.tv_in1k could not be downloaded from the Hugging Face Hub; "
            f"check the network connection, or {remedy}"
        ) from error
    return cast(nn.Sequential, model.get_submodule("features"))


class VGGFeatures(nn.Module):
    """The frozen, pretrained VGG model `name` up to its last convolution, which is conv5_4 in VGG-19."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.layers = load_pretrained_features(name)[:-2].requires_grad_(False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        """Return the last convolution's output, before its ReLU, for (N, 3, H, W) `images` in 0..1."""
        mean, std = images.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None]
        return self.layers((images - mean) / std)
