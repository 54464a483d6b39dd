"""Training losses. Outputs and targets are (N, 3, H, W) images in 0..1."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from ..model.vgg import VGGFeatures
from ..synthesis.samples import Batch
from .recipe import Recipe

_MSE_FLOOR = (1.5 / 255) ** 2
"""Added to an MSE before its logarithm, so that nearly perfect images do not dominate the gradient."""
_LOW_PASS_MSE_FLOOR = (0.5 / 255) ** 2
_LOW_PASS_BLOCK_SIZE = 16
_HIGH_PASS_BLOCK_SIZE = 8
_LEAKY_RELU_SLOPE = 0.2
_CLIPPED_THRESHOLD = 254.5 / 255
_LAMP_OUTPUT_RANGE = (1.04, 1.2)


def compute_floored_mse(output: Tensor, target: Tensor) -> Tensor:
    """Return the (N,) mean squared errors between `output` and `target`, plus that of 1.5 8-bit code values."""
    return (output - target).square().mean((1, 2, 3)) + _MSE_FLOOR


def compute_log_mse_loss(output: Tensor, target: Tensor) -> Tensor:
    """Return the PSNR loss of `output` against `target`: the mean logarithm of the floored MSE, 0.23 per dB."""
    return compute_floored_mse(output, target).log().mean()


def compute_low_pass_loss(output: Tensor, target: Tensor) -> Tensor:
    """Return the PSNR loss of `output` against `target` on block means, where noise does not mask glare and shading."""
    error = F.avg_pool2d(output - target, _LOW_PASS_BLOCK_SIZE, ceil_mode=True)
    return (error.square().mean((1, 2, 3)) + _LOW_PASS_MSE_FLOOR).log().mean()


def compute_high_pass_loss(output: Tensor, target: Tensor) -> Tensor:
    """Return the PSNR loss of `output` against `target` after the error's local mean is subtracted."""
    block_means = F.avg_pool2d((output - target).detach(), _HIGH_PASS_BLOCK_SIZE, ceil_mode=True)
    return compute_log_mse_loss(output, target + F.interpolate(block_means, target.shape[2:], mode="bilinear"))


def weight_lamp_error(output: Tensor, target: Tensor, weight: float) -> Tensor:
    """Return the error of `output`, whose square counts `1 + weight` times where `target` is clipped at white.

    There, the error is relative to a range just above white, all of which gives the same image after clipping.
    """
    lamp_error = (1 + weight) ** 0.5 * (output - output.detach().clamp(*_LAMP_OUTPUT_RANGE))
    return torch.where(target > _CLIPPED_THRESHOLD, lamp_error, output - target)


_MAIN_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"psnr": compute_log_mse_loss, "l1": F.l1_loss}


class PatchDiscriminator(nn.Sequential):
    """Isola et al.'s 70x70 PatchGAN. It maps (N, 3, H, W) images to the (N, 1, h, w) logits that a patch is real."""

    def __init__(self) -> None:
        layers: list[nn.Module] = [
            nn.Conv2d(3, 64, kernel_size=4, stride=2, padding=1),
            nn.LeakyReLU(_LEAKY_RELU_SLOPE),
        ]
        for channels, stride in ((64, 2), (128, 2), (256, 1)):
            layers.append(nn.Conv2d(channels, 2 * channels, kernel_size=4, stride=stride, padding=1, bias=False))
            layers.append(nn.InstanceNorm2d(2 * channels))
            layers.append(nn.LeakyReLU(_LEAKY_RELU_SLOPE))
        layers.append(nn.Conv2d(512, 1, kernel_size=4, stride=1, padding=1))
        super().__init__(*layers)


class TrainingLoss:
    """A recipe's main loss plus its auxiliary terms.

    With an adversarial term, the discriminator's own loss is added too, so that one backward pass trains both networks.

    Args:
        recipe: Supplies `loss` and `auxiliary_loss`.
        device: The device of the VGG network and the discriminator.

    Attributes:
        discriminator: The discriminator that the caller must optimize, or None without an adversarial term.
        uses_random_numbers: Whether a term is computed on a random patch.
    """

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        config = recipe.auxiliary_loss
        self._config = config
        self._compute_main_loss = _MAIN_LOSSES[recipe.loss]
        self._vgg = VGGFeatures(config.vgg).to(device) if config.perceptual_weight else None
        self.discriminator = PatchDiscriminator().to(device) if config.adversarial_weight else None
        self.uses_random_numbers = bool(config.perceptual_weight or config.adversarial_weight)

    def __call__(
        self, network: nn.Module, wrapped_discriminator: nn.Module | None, batch: Batch, random: np.random.Generator
    ) -> Tensor:
        """Run `network` on `batch` and compute the loss.

        Args:
            network: The network that is trained.
            wrapped_discriminator: `discriminator` as Accelerate wraps it, which synchronizes its gradients.
            batch: The inputs and the target.
            random: Selects the patch of the perceptual and adversarial terms, and seeds any noise input.

        Returns:
            The scalar loss.
        """
        config = self._config
        output = network(*batch.inputs)
        target = batch.target
        weighted_output = output
        if config.lamp_weight:
            weighted_output = target + weight_lamp_error(output, target, config.lamp_weight)
        loss = self._compute_main_loss(weighted_output, target)
        if config.high_pass_weight:
            loss = loss + config.high_pass_weight * compute_high_pass_loss(weighted_output, target)
        if config.component_weight:
            loss = loss + config.component_weight * (batch.compute_component_mse(output) + _MSE_FLOOR).log().mean()
        if config.low_pass_weight:
            loss = loss + config.low_pass_weight * compute_low_pass_loss(output, target)
        if not self.uses_random_numbers:
            return loss

        patch = _sample_patch(target, config.patch_size, random)
        if self._vgg is not None:
            loss = loss + config.perceptual_weight * F.l1_loss(self._vgg(output[patch]), self._vgg(target[patch]))
        if self.discriminator is None or wrapped_discriminator is None:
            return loss

        if batch.unknown_noise_index is not None:
            # Only the discriminator gets noise that differs from the target's. The other terms would suppress it.
            output = network(*_build_noisy_inputs(batch, batch.unknown_noise_index, random))
        frozen_parameters = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        generator_logits = functional_call(self.discriminator, frozen_parameters, output[patch])
        real_logits, fake_logits = wrapped_discriminator(torch.cat([target[patch], output[patch].detach()])).chunk(2)
        loss = loss + config.adversarial_weight * F.softplus(-generator_logits).mean()
        return loss + (F.softplus(-real_logits) + F.softplus(fake_logits)).mean()


def _sample_patch(images: Tensor, patch_size: int | None, random: np.random.Generator) -> tuple[slice, ...]:
    """Return the index of a random square of `patch_size` in `images`, or of all pixels if that is None."""
    slices = [slice(None), slice(None)]
    for image_side in images.shape[2:]:
        patch_side = min(image_side, patch_size or image_side)
        start = random.integers(image_side - patch_side + 1)
        slices.append(slice(start, start + patch_side))
    return tuple(slices)


def _build_noisy_inputs(batch: Batch, noise_index: int, random: np.random.Generator) -> list[Tensor]:
    """Return the inputs of `batch` with standard normal noise at `noise_index`."""
    device = batch.target.device
    generator = torch.Generator(device).manual_seed(int(random.integers(2**62)))
    inputs = list(batch.inputs)
    inputs[noise_index] = torch.randn(batch.target.shape, generator=generator, device=device)
    return inputs
