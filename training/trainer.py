"""One training step: the loss and its gradients, the optimizer's update, and the moving average of the weights."""

from collections import Counter
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..model.base import Network
from ..model.checkpoint import Checkpoint
from ..model.layers.traversal import disable_statistics_updates, get_running_statistics
from ..synthesis.samples import Batch
from .cuda_graphs import WARMUP_CALL_COUNT, GraphCache
from .losses import TrainingLoss
from .optimizer import build_optimizer, set_learning_rate
from .recipe import Recipe

_MAX_GRADIENT_NORM = 1.0
_CALLS_BEFORE_COMPILATION = WARMUP_CALL_COUNT - 2
"""The compiled code must run before a CUDA graph captures it."""


class Trainer:
    """The state that a step updates: the network, its moving average, any discriminator, and the optimizer.

    Args:
        accelerator: Supplies the device and the precision.
        network: The network to train in place.
        recipe: Supplies the loss, the optimizer and the seed.

    Attributes:
        ema_network: The moving average of the network, in evaluation mode.
    """

    def __init__(self, accelerator: Accelerator, network: nn.Module, recipe: Recipe) -> None:
        network.to(accelerator.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self._accelerator = accelerator
        self._network = network
        self._recipe = recipe
        self.ema_network = deepcopy(network).requires_grad_(False).eval()
        self._loss = TrainingLoss(recipe, accelerator.device)

        # One optimizer steps the network and the discriminator. The keys are tensor prefixes in checkpoints.
        discriminator = self._loss.discriminator
        self._trainable_modules = nn.ModuleDict({"network": network})
        if discriminator is not None:
            self._trainable_modules["critic"] = discriminator
        optimizer = build_optimizer(self._trainable_modules, recipe.optimizer)
        self._wrapped_network, self.optimizer = accelerator.prepare(network, optimizer)
        self._wrapped_discriminator = None if discriminator is None else accelerator.prepare(discriminator)

        is_gpu = accelerator.device.type == "cuda"
        self._graphs = None
        is_capturable = recipe.optimizer.name == "muon" and not self._loss.uses_random_numbers
        if recipe.cuda_graphs and is_gpu and is_capturable and accelerator.num_processes == 1:
            self._graphs = GraphCache()
            for group in self.optimizer.param_groups:
                group["lr"] = torch.zeros((), device=accelerator.device)
        # Weights keep their recipe, and may be quantized on a CPU that has no compiler.
        self._compiled_loss = torch.compile(self._loss, dynamic=False) if recipe.compile and is_gpu else None
        self._compiled_shapes: Hashable = None
        self._shape_counts: Counter[Hashable] = Counter()

        self._parameters: list[Tensor] = list(network.parameters())
        self._ema_parameters: list[Tensor] = list(self.ema_network.parameters())
        self._statistics = get_running_statistics(network)
        self._ema_statistics = get_running_statistics(self.ema_network)

    def create_checkpoint(self, path: Path, identity: dict[str, Any]) -> Checkpoint:
        """Return the checkpoint of this state at `path`, which only a run with the same `identity` resumes."""
        accelerator = self._accelerator
        return Checkpoint(
            path,
            {**identity, "number of processes": accelerator.num_processes},
            nn.ModuleDict({**self._trainable_modules, "average": self.ema_network}),
            self.optimizer,
            accelerator.scaler,
            asdict(self._network.config) if isinstance(self._network, Network) else None,
        )

    def run_step(self, batch: Batch, step: int, progress: float) -> Tensor:
        """Take optimizer step number `step` on `batch`, at the fraction `progress` of the budget; return the loss."""
        config = self._recipe.optimizer
        set_learning_rate(self.optimizer, config, progress)
        has_frozen_statistics = bool(self._statistics) and progress >= config.batch_norm_update_fraction
        if has_frozen_statistics:
            disable_statistics_updates(self._network)
        random = np.random.default_rng((self._recipe.seed, step))
        tensors = [batch.target, *batch.inputs, *([] if batch.boxes is None else [batch.boxes])]
        shapes = tuple(tensor.shape for tensor in tensors)
        compute_loss = self._select_loss_function(shapes)

        def compute_gradients(target: Tensor, *others: Tensor) -> Tensor:
            boxes = None if batch.boxes is None else others[-1]
            static_batch = replace(batch, target=target, inputs=others[: len(batch.inputs)], boxes=boxes)
            loss = compute_loss(self._wrapped_network, self._wrapped_discriminator, static_batch, random)
            self._accelerator.backward(loss)
            return loss.detach()

        if self._graphs is None:
            loss: Tensor | None = compute_gradients(*tensors)
            self._update_weights()
        else:
            key = (shapes, batch.unknown_noise_index, has_frozen_statistics)
            loss = self._graphs.run_function(key, compute_gradients, tensors)
            self._graphs.run_function("update", self._update_weights)
        self._update_average(1 / (1 + step * config.ema_fraction))
        assert loss is not None
        return loss

    def load_averaged_weights(self) -> None:
        """Replace the network's weights with their moving average."""
        network = self._accelerator.unwrap_model(self._wrapped_network, keep_fp32_wrapper=False)
        network.load_state_dict(self.ema_network.state_dict())
        network.zero_grad()

    def _select_loss_function(self, shapes: Hashable) -> Callable[..., Tensor]:
        """Return the compiled loss for the first `shapes` that recur often. Each compilation takes about a minute."""
        if self._compiled_loss is None:
            return self._loss
        self._shape_counts[shapes] += 1
        if self._compiled_shapes is None and self._shape_counts[shapes] > _CALLS_BEFORE_COMPILATION:
            self._compiled_shapes = shapes
        return self._compiled_loss if shapes == self._compiled_shapes else self._loss

    def _update_weights(self) -> None:
        if self._recipe.optimizer.uniform_param_groups:
            self._accelerator.unscale_gradients()
        else:
            self._accelerator.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        self.optimizer.step()
        # The graphs accumulate into the same gradient tensors at each replay.
        self.optimizer.zero_grad(set_to_none=self._graphs is None)

    @torch.no_grad()
    def _update_average(self, update_weight: float) -> None:
        torch._foreach_lerp_(self._ema_parameters, self._parameters, update_weight)
        if self._statistics:
            torch._foreach_copy_(self._ema_statistics, self._statistics)
