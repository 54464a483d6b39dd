"""Reading and writing a network's weights: a safetensors file whose header names the network and its configuration."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from ..artifacts import safetensors_io
from ..artifacts.headers import WeightsHeader, decode_header
from ..core.errors import PanelError
from .base import Network
from .layers.fake_quantize import FakeQuantize
from .layers.traversal import get_fake_quantizers
from .registry import build_network, complete_stored_config


def save_weights(path: Path, name: str, network: Network, header: safetensors_io.Header) -> None:
    """Write the weights of `network` in FP16, and its activation ranges in FP32.

    Args:
        path: The output file.
        name: The network's name in the registry.
        network: The network.
        header: A `WeightsHeader` as JSON. Its keys that describe the network are set from `name` and `network`.
    """
    quantizer_paths = {prefix for prefix, module in network.named_modules() if isinstance(module, FakeQuantize)}
    arrays = {}
    for key, tensor in network.state_dict().items():
        module_path = key.rpartition(".")[0]
        arrays[key] = tensor.cpu().numpy().astype(np.float32 if module_path in quantizer_paths else np.float16)
    network_metadata = {
        "network": name,
        "config": asdict(network.config),
        "restores": network.signature.restores,
        "purpose": network.signature.purpose,
        "scale_range": network.signature.scale_range,
    }
    safetensors_io.write_file(path, "weights", arrays, {**header, **network_metadata})


@torch.no_grad()
def transfer_weights(source: Network, destination: Network) -> None:
    """Initialize `destination` from `source`, a network of the same class with another configuration.

    Each tensor that both have is copied as far as their shapes overlap: the first channels, and a kernel's centre.
    """
    source_tensors = source.state_dict()
    for name, tensor in destination.state_dict().items():
        source_tensor = source_tensors.get(name)
        if source_tensor is None or source_tensor.ndim != tensor.ndim:
            continue
        for axis, (size, source_size) in enumerate(zip(tensor.shape, source_tensor.shape, strict=True)):
            overlap = min(size, source_size)
            is_spatial = axis >= 2
            tensor = tensor.narrow(axis, is_spatial * (size - overlap) // 2, overlap)
            source_tensor = source_tensor.narrow(axis, is_spatial * (source_size - overlap) // 2, overlap)
        tensor.copy_(source_tensor)
    destination.adapt_weights(source)


def load_weights(path: Path) -> tuple[Network, safetensors_io.Header]:
    """Return the network in the weights file `path`, in evaluation mode, and the file's header as JSON.

    Raises:
        PanelError: The file is missing or damaged.
        RecipeError: Its header names an unknown network or an invalid configuration.
    """
    arrays, raw_header = safetensors_io.read_file(path, "weights")
    header = decode_header(WeightsHeader, raw_header, path)
    network = build_network(header.network, complete_stored_config(header.network, header.config))
    try:
        network.load_state_dict({key: torch.from_numpy(array) for key, array in arrays.items()})
    except RuntimeError as error:
        raise PanelError(
            f"{path} is damaged (its tensors do not match the config of network {header.network} in its header); "
            "replace it with an intact copy"
        ) from error
    network.signature = replace(network.signature, scale_range=header.scale_range)
    for layer_name, quantizer in get_fake_quantizers(network).items():
        quantizer.is_int16 = layer_name in header.int16_layers
    return network.eval(), raw_header
