"""The registry of networks: builds a network from its name, and the constant inputs that it needs from a panel."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from typing import Any

import msgspec
import torch
from torch import Tensor

from ..artifacts.flat_field import FlatField
from ..artifacts.signature import Signature
from ..core.errors import RecipeError
from ..core.geometry import SensorRoi
from .base import Network
from .networks import dgformer, dmnet, rdunet, unet

_CONFIGS_BY_CLASS: dict[Any, Mapping[str, Any]] = {
    unet.ResidualUNet: unet.CONFIGS,
    dgformer.DGFormer: dgformer.CONFIGS,
    dmnet.DMNet: dmnet.CONFIGS,
    rdunet.ResidualDilatedUNet: rdunet.CONFIGS,
}
NETWORKS = {
    name: (network_class, config)
    for network_class, configs in _CONFIGS_BY_CLASS.items()
    for name, config in configs.items()
}
"""The class and the default configuration of each network name."""


def build_network(name: str, config_overrides: Mapping[str, Any] | None = None) -> Network:
    """Return a randomly initialized network.

    Args:
        name: A key of `NETWORKS`.
        config_overrides: Values that replace fields of the network's default configuration.

    Raises:
        RecipeError: `name` is unknown, or `config_overrides` has an unknown key or an invalid value.
    """
    if name not in NETWORKS:
        raise RecipeError(f"unknown network {name!r}; expected one of {', '.join(NETWORKS)}")
    network_class, default_config = NETWORKS[name]
    defaults = asdict(default_config)
    overrides = config_overrides or {}
    for key in overrides:
        if key not in defaults:
            raise RecipeError(f"network {name} has no config key {key!r}; expected one of {', '.join(defaults)}")
    try:
        config = msgspec.convert({**defaults, **overrides}, type(default_config))
    except msgspec.ValidationError as error:
        raise RecipeError(f"invalid config for network {name}: {error}") from error
    return network_class(config)


def complete_stored_config(name: str, stored_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `stored_config` of network `name`, with a value for each key that was added after it was written.

    That value is the default of the configuration's class, which keeps the architecture that the key replaced.
    """
    config_fields = fields(NETWORKS[name][1]) if name in NETWORKS else ()
    return {**{field.name: field.default for field in config_fields if field.default is not MISSING}, **stored_config}


def build_field_tensors(signature: Signature, flat_field: FlatField, sensor_roi: SensorRoi) -> tuple[Tensor, ...]:
    """Return the conditioning maps (fields) that follow a network's inputs in its `forward`.

    Args:
        signature: The network's signature, which names the maps.
        flat_field: The panel's gain and additive offset over the sensor.
        sensor_roi: The position and scale of the frame on the sensor.

    Returns:
        One (1, C, rows, columns) tensor for each name in `signature.fields`.
    """
    maps = flat_field.build_conditioning_maps(sensor_roi, signature)
    return tuple(torch.from_numpy(array).permute(0, 3, 1, 2) for array in maps.values())
