"""Workloads that convert or run the baseline models.

A stock conversion uses litert-torch and ai-edge-quantizer with their default settings. It must run in a fresh process,
since `export/conversion/converter.py` changes those settings.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ....artifacts.panel import Panel
from ....core.geometry import Size, resolve_sensor_roi
from ....export.verification.inputs import iter_stress_patterns
from ....imaging.image_io import read_image
from ....model.base import Network, fold_network
from ....model.registry import build_field_tensors, build_network
from ....model.tensors import to_tensor
from ....model.weights import load_weights
from ....synthesis.samples import Sample
from ...latency.workloads import Workload
from ..results import REFERENCE_NETWORK
from .reference_unet import ReferenceUNet

_ONNX_OPSET = 17


class _ConditionedNetwork(nn.Module):
    """A network with the panel's conditioning maps as constants, as in our own exported files."""

    def __init__(self, network: Network, conditioning_maps: Sequence[Tensor]) -> None:
        super().__init__()
        self.network = network
        self.conditioning_maps = nn.ParameterList(conditioning_maps).requires_grad_(False)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(*inputs, *self.conditioning_maps)


def get_stock_path(directory: str | Path, network_name: str, precision: str) -> Path:
    """Return the path in `directory` of the stock conversion of `network_name` at `precision`."""
    return Path(directory, f"stock-{network_name}-{precision}.tflite")


def load_stock_conversions(
    panel_directory: str, network_names: list[str], image_path: str, output_directory: str
) -> Workload:
    """Return a workload that writes an FP32 and an INT8 stock conversion of each network.

    Args:
        panel_directory: The panel that holds the weights.
        network_names: Networks of the panel, or `REFERENCE_NETWORK`.
        image_path: A capture, which sets the input size and calibrates the INT8 ranges.
        output_directory: Where to write the files. `get_stock_path` returns their paths.
    """
    import litert_torch
    from ai_edge_quantizer import Quantizer, recipe

    panel = Panel.open(panel_directory)
    capture = to_tensor(read_image(Path(image_path)).pixels)

    def convert_networks() -> None:
        for name in network_names:
            network, inputs = _prepare_network(panel, name, capture)
            fp32_path = str(get_stock_path(output_directory, name, "fp32"))
            litert_torch.convert(network.eval(), inputs).export(fp32_path)
            quantizer = Quantizer(fp32_path, recipe.static_wi8_ai8())
            sample = {f"args_{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
            ranges = quantizer.calibrate({"serving_default": [sample]}, num_threads=torch.get_num_threads())
            get_stock_path(output_directory, name, "int8").write_bytes(quantizer.quantize(ranges).quantized_model)

    return Workload(convert_networks)


def load_untrained(network_name: str, size: Sequence[int]) -> Workload:
    """Return a workload that runs `network_name` with random weights in PyTorch, at `size` (width, height)."""
    network, inputs = _build_untrained(network_name, Size(*size))
    # Training uses this memory layout, which is the faster one on a CPU.
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Workload(torch.inference_mode()(lambda: network(*inputs)))


def load_onnx_conversion(network_name: str, size: Sequence[int], output_path: str) -> Workload:
    """Return a workload that writes `network_name` with random weights, at `size`, to the ONNX file `output_path`.

    It traces one forward pass, since our own ONNX export takes minutes for the papers' configurations.
    """
    network, inputs = _build_untrained(network_name, Size(*size))
    torch.onnx.register_custom_op_symbolic("aten::mT", _emit_matrix_transpose, _ONNX_OPSET)

    def convert_network() -> None:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, inputs, output_path, dynamo=False, opset_version=_ONNX_OPSET)

    return Workload(convert_network)


def _prepare_network(panel: Panel, name: str, capture: Tensor) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Return the module to convert, and its inputs for the (1, 3, H, W) `capture`."""
    if name == REFERENCE_NETWORK:
        torch.manual_seed(0)
        return ReferenceUNet(), (capture,)
    network = fold_network(load_weights(panel.get_weights_path(name))[0])
    sensor_roi = resolve_sensor_roi(Size.from_shape(capture.shape[2:]), panel.sensor)
    conditioning_maps = build_field_tensors(network.signature, panel.flat_field, sensor_roi)
    inputs = Sample(capture, capture).to_batch(network.signature, ()).inputs
    return _ConditionedNetwork(network, conditioning_maps), inputs


def _emit_matrix_transpose(graph: Any, matrices: Any) -> Any:
    """Translate `Tensor.mT`, which the tracing ONNX exporter does not support."""
    *batch_axes, row_axis, column_axis = range(matrices.type().dim())
    return graph.op("Transpose", matrices, perm_i=[*batch_axes, column_axis, row_axis])


def _build_untrained(network_name: str, size: Size) -> tuple[Network, tuple[Tensor, ...]]:
    """Return a network with random weights, and random inputs for it."""
    torch.manual_seed(0)
    network = fold_network(build_network(network_name))
    _, sample = next(iter_stress_patterns(network.signature, size))
    random_sample = sample.map_images(lambda image: torch.rand(image.shape))
    return network, random_sample.to_batch(network.signature, ()).inputs
