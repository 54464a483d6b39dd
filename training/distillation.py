"""Knowledge distillation: training on the output of a frozen network, the teacher, in place of the ground truth."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..model.base import Network
from ..synthesis.samples import Batch
from .loop import BatchSampler


class DistillingSampler:
    """Blends the target of each batch from `sampler` with the output of `teacher`, which gets the fraction `weight`."""

    def __init__(self, sampler: BatchSampler, teacher: Network, weight: float) -> None:
        self._sampler = sampler
        self._teacher = teacher.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._weight = weight
        # A sampler may return a batch several times.
        self._targets: WeakKeyDictionary[Batch, Tensor] = WeakKeyDictionary()

    @torch.no_grad()
    def __call__(self, seed: int, process_index: int, step: int) -> Batch:
        """Return the batch of `step`, as the sampler does for `seed` and `process_index`, with the blended target."""
        batch = self._sampler(seed, process_index, step)
        if batch not in self._targets:
            self._targets[batch] = batch.target.lerp(self._teacher(*batch.inputs), self._weight)
        return replace(batch, target=self._targets[batch])
