"""Convert a network with litert-torch to a float .tflite graph in which each activation has its layer's name.

The result is the network body only: it has NHWC tensors, and no operators that pad, crop or convert its inputs and
outputs.
"""

import gc
import warnings

import litert_torch
import torch
from torch import Tensor, nn

from ...core.geometry import Size
from ...core.stderr import suppress_stderr
from ...model.base import Network, fold_network
from ...model.layers.traversal import hook_activations
from ...runtime.tflite.graph import Graph
from ...runtime.tflite.tensor_names import CONDITIONING_MAP_PREFIX
from .custom_ops import label_activation, replace_with_native_operators


class _NhwcWrapper(nn.Module):
    """Gives a network NHWC inputs and outputs with the names in its signature, and labels its activations."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, **tensors: Tensor) -> dict[str, Tensor]:
        signature = self.network.signature
        input_names = [spec.name for spec in signature.inputs] + list(signature.fields)
        inputs = [tensors[name] for name in input_names]
        nchw_inputs = [tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for tensor in inputs]
        with hook_activations(self.network, label_activation):
            output = self.network(*nchw_inputs)
        return {signature.outputs[0].name: output.permute(0, 2, 3, 1)}


def convert_network(network: Network, conditioning_maps: tuple[Tensor, ...], size: Size) -> bytes:
    """Return the float network body of `network` as the content of a .tflite file.

    Args:
        network: The network. It is not modified.
        conditioning_maps: Its constant inputs, (1, C, rows, columns). Only their shapes are used.
        size: A frame size that needs no padding.
    """
    signature = network.signature
    folded_network = fold_network(network)
    replace_with_native_operators(folded_network)
    sample_inputs = {spec.name: torch.zeros(spec.get_shape(size)) for spec in signature.inputs}
    for name, conditioning_map in zip(signature.fields, conditioning_maps, strict=True):
        sample_inputs[name] = conditioning_map.permute(0, 2, 3, 1)
    graph = _run_converter(_NhwcWrapper(folded_network).eval(), sample_inputs)
    _rename_tensors(graph)
    # The conditioning maps stop being inputs. `reshape_model` finds them by their prefix and makes them constants.
    inputs, outputs = graph.get_io_tensors()
    for name in signature.fields:
        graph.tensors[inputs[name]].name = f"{CONDITIONING_MAP_PREFIX}{name}".encode()
    graph.set_io_tensors({spec.name: inputs[spec.name] for spec in signature.inputs}, outputs)
    graph.prune_unused()
    return graph.to_bytes()


def _run_converter(module: nn.Module, sample_inputs: dict[str, Tensor]) -> Graph:
    litert_torch.config.show_progress = False
    # The default partitioner leaves a tensor in NCHW where both layouts have the same cost.
    litert_torch.config.layout_optimize_partitioner = "GREEDY"
    # Tracing allocates millions of objects and little garbage, so collections only cost time.
    gc.disable()
    try:
        with suppress_stderr(), warnings.catch_warnings(action="ignore"):
            return Graph(litert_torch.convert(module, sample_kwargs=sample_inputs).model_content())
    finally:
        gc.enable()


def _rename_tensors(graph: Graph) -> None:
    """Name each labelled tensor after its label, number the others, and remove the label operators.

    The converter's own names are complete call stacks.
    """
    for index, tensor in enumerate(graph.tensors):
        tensor.name = f"t{index}".encode()
    labelled_by_output: dict[int, int] = {}
    for operator in graph.operators:
        if graph.get_operator_name(operator) == "CUSTOM":
            (input_index,) = operator.inputs
            (output_index,) = operator.outputs
            # Labels can follow each other directly.
            labelled_index = labelled_by_output.get(input_index, input_index)
            labelled_by_output[output_index] = labelled_index
            graph.tensors[labelled_index].name = graph.model.operatorCodes[operator.opcodeIndex].customCode
    graph.operators[:] = [operator for operator in graph.operators if operator.outputs[0] not in labelled_by_output]
    graph.redirect_tensors(labelled_by_output)
    for indices_by_name in graph.get_io_tensors():
        for name, index in indices_by_name.items():
            graph.tensors[index].name = name.encode()
