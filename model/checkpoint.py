"""Checkpoints from which an interrupted optimization resumes bit for bit.

The whole state is one safetensors file, so nothing is unpickled and a killed process leaves no partial checkpoint. A
run's identity is a JSON object with everything that a resumed run must share with the interrupted one, such as the
recipe and the checksums of the data.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..artifacts import safetensors_io
from ..core.errors import RecipeError

_SPARSE_RECIPE_SECTIONS = ("budget", "config")
"""In these sections an absent key is the user's choice, and not a key that an earlier release lacked."""
_MODULES_PREFIX = "modules"
"""The prefix of the modules' tensors. An optimizer's tensor has the index of its parameter as the prefix."""


class CheckpointMismatchError(RecipeError):
    """A checkpoint belongs to a run with another identity."""


def find_changed_keys(stored_identity: Mapping[str, Any], identity: Mapping[str, Any]) -> list[str]:
    """Return the keys of `identity` whose values differ in `stored_identity`.

    Keys that an earlier release did not store, in the identity or in its recipe, count as unchanged.
    """
    stored = _fill_missing_keys(stored_identity, identity)
    if "recipe" in identity:
        recipe = identity["recipe"]
        stored_recipe = _fill_missing_keys(stored["recipe"], recipe)
        for name, section in recipe.items():
            if isinstance(section, dict) and name not in _SPARSE_RECIPE_SECTIONS:
                stored_recipe[name] = _fill_missing_keys(stored_recipe[name], section)
        stored["recipe"] = stored_recipe
    return [key for key, value in identity.items() if stored[key] != value]


def _fill_missing_keys(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    return {**current, **stored}


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file and the objects whose state it stores.

    Attributes:
        path: The safetensors file.
        identity: The JSON values that a resumed run must share with the interrupted one.
        modules: The modules that are optimized.
        optimizer: Their optimizer.
        scaler: The gradient scaler of FP16 training, if any.
        config: The configuration of the network that is trained, if any. A resumed run builds the network from it.
    """

    path: Path
    identity: dict[str, Any]
    modules: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None
    config: dict[str, Any] | None = None

    def save_state(self, step: int, elapsed_seconds: float) -> None:
        """Write the current state to `path`, with the number of completed steps `step` and `elapsed_seconds`."""
        tensors = {f"{_MODULES_PREFIX}/{name}": tensor for name, tensor in self.modules.state_dict().items()}
        for parameter_index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{parameter_index}/{name}": tensor for name, tensor in state.items()}
        header = {
            "identity": self.identity,
            "config": self.config,
            "step": step,
            "seconds": elapsed_seconds,
            "scaler": self.scaler.state_dict() if self.scaler else None,
        }
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        safetensors_io.write_file(self.path, "checkpoint", arrays, header)

    def restore_state(self) -> tuple[int, float]:
        """Load the state in `path`, if the file exists.

        Returns:
            The number of completed steps and the elapsed seconds. Both are 0 without a file.

        Raises:
            CheckpointMismatchError: The file belongs to a run with another identity.
        """
        if not self.path.exists():
            return 0, 0.0
        arrays, header = safetensors_io.read_file(self.path, "checkpoint")
        if changed_keys := find_changed_keys(header["identity"], self.identity):
            raise CheckpointMismatchError(
                f"{self.path.parent} holds an unfinished run with another {' and '.join(changed_keys)}; "
                "repeat its command to resume it, or pass another directory to --run"
            )
        tensors_by_prefix: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, array in arrays.items():
            prefix, name = key.split("/")
            tensors_by_prefix[prefix][name] = torch.from_numpy(array)
        self.modules.load_state_dict(tensors_by_prefix.pop(_MODULES_PREFIX))

        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        optimizer_state = {}
        for prefix, tensors in tensors_by_prefix.items():
            index = int(prefix)
            optimizer_state[index] = {
                name: _match_memory_format(tensor, parameters[index]) for name, tensor in tensors.items()
            }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": optimizer_state})
        if self.scaler and header["scaler"]:
            self.scaler.load_state_dict(header["scaler"])
        return header["step"], header["seconds"]


def _match_memory_format(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Give `tensor` the strides of `parameter`. Other strides would select other kernels, which round differently."""
    return torch.empty_like(parameter).copy_(tensor) if tensor.shape == parameter.shape else tensor
