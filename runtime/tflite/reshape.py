"""Changing the frame size and sensor ROI of an exported .tflite file, without torch or the converter.

A file consists of a fully convolutional body, the I/O ops around it (see `io_ops`), and conditioning maps: constants
that hold the panel's flat-field correction for one sensor ROI. Reshaping replaces the maps, scales the shapes of the
body's tensors and rebuilds the I/O ops. Export produces its files with this same code.
"""

from dataclasses import replace

import numpy as np

from ...artifacts.flat_field import FlatField
from ...core.geometry import SensorRoi, Size
from .graph import Graph
from .io_ops import add_io_ops, remove_io_ops
from .tensor_names import CONDITIONING_MAP_PREFIX

_OUTPUT_SHAPE_AXES = {"RESIZE_BILINEAR": slice(1, 3), "RESHAPE": slice(4)}
"""For the operators whose second input states their output's shape, the axes that it lists."""


def reshape_model(content: bytes, flat_field: FlatField, sensor_roi: SensorRoi) -> bytes:
    """Return the .tflite file `content` after `reshape_graph` with `flat_field` and `sensor_roi`."""
    graph = Graph(content)
    reshape_graph(graph, flat_field, sensor_roi)
    return graph.to_bytes()


def reshape_graph(graph: Graph, flat_field: FlatField, sensor_roi: SensorRoi) -> None:
    """Reshape an exported graph in place, and update its metadata.

    Args:
        graph: A graph that Underglass exported.
        flat_field: The panel's flat field, from which the conditioning maps are built.
        sensor_roi: The new frame size and its position on the sensor.
    """
    metadata = graph.require_metadata()
    signature = metadata.signature
    old_size = Size(*metadata.size).pad_to_multiple(signature.multiple)
    new_size = sensor_roi.frame.pad_to_multiple(signature.multiple)

    remove_io_ops(graph)
    conditioning_maps = _set_conditioning_maps(graph, flat_field.build_conditioning_maps(sensor_roi, signature))
    if new_size != old_size:
        resize_body(graph, conditioning_maps, old_size, new_size)
    add_io_ops(graph, signature, sensor_roi.frame)

    # A network with a fixed size takes aligned faces, and its file says so instead of naming a position.
    roi_text = metadata.placement if signature.size else sensor_roi.serialize()
    graph.set_metadata(replace(metadata, size=sensor_roi.frame, placement=roi_text, sensor_roi=sensor_roi))


def find_spatial_tensors(graph: Graph, conditioning_maps: set[int]) -> set[int]:
    """Return the indices of the tensors whose height and width are proportional to the frame's.

    Args:
        graph: A network body.
        conditioning_maps: The indices of its conditioning maps. Their size is fixed, but they are resized to the frame.
    """
    spatial_tensors = set(graph.subgraph.inputs)
    for operator in graph.operators:
        has_spatial_input = any(index in spatial_tensors or index in conditioning_maps for index in operator.inputs)
        # The tensors after a global mean have a fixed size, until they are combined with a spatial tensor again.
        if has_spatial_input and graph.get_operator_name(operator) != "MEAN":
            spatial_tensors.update(operator.outputs)
    return spatial_tensors


def resize_body(graph: Graph, conditioning_maps: set[int], old_size: Size, new_size: Size) -> None:
    """Scale the shapes of a network body's tensors, in place.

    Args:
        graph: A network body.
        conditioning_maps: The indices of its conditioning maps.
        old_size: Its current padded frame size.
        new_size: Its new padded frame size.
    """
    for index in find_spatial_tensors(graph, conditioning_maps):
        batch_size, height, width, channels = graph.get_shape(index)
        height = height * new_size.height // old_size.height
        width = width * new_size.width // old_size.width
        graph.tensors[index].shape = [batch_size, height, width, channels]
    for operator in graph.operators:
        if axes := _OUTPUT_SHAPE_AXES.get(graph.get_operator_name(operator)):
            graph.set_constant(operator.inputs[1], graph.get_shape(operator.outputs[0])[axes])


def _set_conditioning_maps(graph: Graph, maps_by_name: dict[str, np.ndarray]) -> set[int]:
    """Store each map in its constant, and return the indices of those constants."""
    maps_by_tensor_name = {f"{CONDITIONING_MAP_PREFIX}{name}".encode(): values for name, values in maps_by_name.items()}
    indices = {index for index, tensor in enumerate(graph.tensors) if tensor.name in maps_by_tensor_name}
    for index in indices:
        graph.set_constant(index, maps_by_tensor_name[graph.tensors[index].name])
    return indices
