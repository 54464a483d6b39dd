"""Running a U-Net in tiles, with the same result, on a frame that is too large to run in one piece.

Glare makes each output pixel depend on inputs 500 pixels away, so tiles of the entire network would mostly be overlap.
But the fine scales, which take the memory, have a receptive field of a few dozen pixels, and the coarse scales are
small. So the graph is split into three stages (the encoder's fine scales, the coarse scales, and the decoder's fine
scales), and each runs on tiles with the overlap that its own receptive field needs.

The *stride* of a feature map is the number of frame pixels per element, along one axis.
"""

from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...artifacts.flat_field import interpolate_axis
from ...core.geometry import Size
from .graph import Graph
from .interpreter import load_interpreter, read_output_tensor, write_input_tensor
from .io_ops import remove_io_ops
from .reshape import find_spatial_tensors, resize_body
from .tensor_names import CONDITIONING_MAP_PREFIX

TILE_SIDE = 2048
"""The side of a tile of the fine stages in frame pixels, without its overlap."""
_TILE_SIDE_STRIDE = 4
"""The tiles of a stage whose finest feature map has a larger stride than this are proportionally larger."""
_MIN_COARSE_STRIDE = 16
"""The stride from which a feature map belongs to the middle stage."""


class TileSpan(NamedTuple):
    """A tile's position along one axis, in frame pixels.

    Attributes:
        start: The start of the tile, including its overlap.
        valid_start: The start of the part whose output is kept.
        valid_end: The end of that part, exclusive.
    """

    start: int
    valid_start: int
    valid_end: int


class _Stage(NamedTuple):
    operator_indices: list[int]
    outputs: list[int]
    """The indices of the tensors that later stages or the caller need."""


def compute_tile_spans(length: int, tile_side: int, radius: int, multiple: int) -> tuple[int, list[TileSpan]]:
    """Cover one axis with overlapping tiles of equal length. All values are in frame pixels.

    Args:
        length: The length of the axis, a multiple of `multiple`.
        tile_side: The maximum length of a tile without its overlap.
        radius: The receptive-field radius, which is the minimum overlap on each side of a tile's valid part.
        multiple: The number that each returned value is a multiple of.

    Returns:
        The length of each tile, and the tiles' spans. Their valid parts cover the axis exactly once.
    """
    tile_count = _divide_rounding_up(length, tile_side)
    overlap = _divide_rounding_up(radius, multiple) * multiple
    total_length = length + 2 * overlap * (tile_count - 1)
    tile_length = min(length, _divide_rounding_up(total_length, tile_count * multiple) * multiple)
    spans = []
    valid_start = 0
    while valid_start < length:
        start = min(max(valid_start - overlap, 0), length - tile_length)
        end = start + tile_length
        valid_end = length if end == length else end - overlap
        spans.append(TileSpan(start, valid_start, valid_end))
        valid_start = valid_end
    return tile_length, spans


class TiledModel:
    """Runs an exported U-Net stage by stage, in tiles.

    Args:
        graph: A graph with one input that is reshaped to the entire frame. It is modified and kept.
        threads: The number of CPU threads, or None for all CPUs.
    """

    def __init__(self, graph: Graph, threads: int | None) -> None:
        metadata = graph.require_metadata()
        remove_io_ops(graph)
        self._graph = graph
        self._threads = threads
        self._frame_size = Size(*metadata.size)
        self._padded_size = self._frame_size.pad_to_multiple(metadata.signature.multiple)
        (self._input,) = graph.subgraph.inputs
        (self._output,) = graph.subgraph.outputs
        self._conditioning_maps = {
            index
            for index in range(len(graph.tensors))
            if graph.get_tensor_name(index).startswith(CONDITIONING_MAP_PREFIX)
        }
        self._strides = {
            index: self._padded_size.height // graph.get_shape(index)[1]
            for index in find_spatial_tensors(graph, self._conditioning_maps)
        }
        self._body_content = graph.to_bytes()

    def __call__(self, pixels: np.ndarray, *, dtype: DTypeLike) -> np.ndarray:
        """Run the network on the (H, W, C) code values `pixels`, and return (H, W, 3) code values of `dtype`."""
        feature_maps = {self._input: pixels}
        stages = self._split_stages()
        for stage_index, stage in enumerate(stages):
            for index in stage.outputs:
                feature_maps[index] = self._allocate_feature_map(index, dtype)
            self._run_stage(stage, feature_maps)
            needed_tensors = {self._output}
            for later_stage in stages[stage_index + 1 :]:
                needed_tensors |= self._get_inputs(later_stage.operator_indices)
            feature_maps = {index: values for index, values in feature_maps.items() if index in needed_tensors}
        return feature_maps[self._output]

    def _allocate_feature_map(self, index: int, output_dtype: DTypeLike) -> np.ndarray:
        if index == self._output:
            return np.empty((self._frame_size.height, self._frame_size.width, 3), output_dtype)
        dtype = self._graph.get_dtype(index)
        # The maps between the stages take most of the memory, and half precision is sufficient for them.
        return np.empty(self._graph.get_shape(index)[1:], np.float16 if dtype == np.float32 else dtype)

    def _split_stages(self) -> list[_Stage]:
        graph = self._graph
        coarse_tensors = {index for index, stride in self._strides.items() if stride >= _MIN_COARSE_STRIDE}
        fine_tensors = self._strides.keys() - coarse_tensors
        coarse_inputs = set()
        coarse_outputs: set[int] = set()
        for operator in graph.operators:
            if operator.outputs[0] in coarse_tensors and fine_tensors.intersection(operator.inputs):
                coarse_inputs.add(operator.outputs[0])
            if operator.outputs[0] in fine_tensors:
                coarse_outputs |= coarse_tensors.intersection(operator.inputs)

        encoder_operators = self._find_required_operators(coarse_inputs, set())
        other_operators = set(range(len(graph.operators))) - set(encoder_operators)
        # Repeating SPACE_TO_DEPTH on the input costs less than storing its output.
        encoder_tensors = {
            graph.operators[index].outputs[0]
            for index in encoder_operators
            if graph.get_operator_name(graph.operators[index]) != "SPACE_TO_DEPTH"
        }
        encoder_outputs = encoder_tensors & self._strides.keys() & self._get_inputs(other_operators)

        stages = [
            self._create_stage(encoder_outputs, available_tensors=set()),
            self._create_stage(coarse_outputs - encoder_outputs, available_tensors=encoder_outputs),
            self._create_stage({self._output}, available_tensors=encoder_outputs | coarse_outputs),
        ]
        return [stage for stage in stages if stage.outputs]

    def _create_stage(self, outputs: set[int], available_tensors: set[int]) -> _Stage:
        return _Stage(self._find_required_operators(outputs, available_tensors), sorted(outputs))

    def _find_required_operators(self, outputs: set[int], available_tensors: set[int]) -> list[int]:
        """Return the indices of the operators that compute `outputs` from the input and `available_tensors`."""
        required_tensors = set(outputs)
        operator_indices = []
        for operator_index, operator in reversed(list(enumerate(self._graph.operators))):
            if operator.outputs[0] in required_tensors and operator.outputs[0] not in available_tensors:
                required_tensors.update(operator.inputs)
                operator_indices.append(operator_index)
        return operator_indices[::-1]

    def _get_inputs(self, operator_indices: Iterable[int]) -> set[int]:
        operators = self._graph.operators
        return {index for operator_index in operator_indices for index in operators[operator_index].inputs}

    def _compute_receptive_radius(self, stage: _Stage) -> int:
        """Return the distance in frame pixels up to which an output of `stage` depends on its inputs."""
        graph = self._graph
        radii = dict.fromkeys(self._strides, 0)
        for operator_index in stage.operator_indices:
            operator = graph.operators[operator_index]
            name = graph.get_operator_name(operator)
            kernel_radius = 0
            if name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
                options = operator.builtinOptions
                kernel_height = graph.get_shape(operator.inputs[1])[1]
                kernel_radius = (kernel_height - options.strideH) // 2 * options.dilationHFactor
            elif name == "RESIZE_BILINEAR":
                kernel_radius = 1
            input_radius = max(radii.get(index, 0) for index in operator.inputs)
            radii[operator.outputs[0]] = input_radius + kernel_radius * self._strides.get(operator.inputs[0], 0)
        return max(radii.values())

    def _plan_tiles(self, stage: _Stage) -> tuple[Size, list[TileSpan], list[TileSpan]]:
        """Return the tile size of `stage`, and the spans of its rows and of its columns."""
        spatial_inputs = self._get_inputs(stage.operator_indices) & self._strides.keys()
        strides = [self._strides[index] for index in spatial_inputs.union(stage.outputs)]
        tile_side = TILE_SIDE * max(1, min(strides) // _TILE_SIDE_STRIDE)
        radius = self._compute_receptive_radius(stage)
        width, columns = compute_tile_spans(self._padded_size.width, tile_side, radius, max(strides))
        height, rows = compute_tile_spans(self._padded_size.height, tile_side, radius, max(strides))
        return Size(width, height), rows, columns

    def _run_stage(self, stage: _Stage, feature_maps: dict[int, np.ndarray]) -> None:
        """Fill the outputs of `stage` in `feature_maps`, which holds full-frame (H, W, C) arrays by tensor index."""
        used_tensors = self._get_inputs(stage.operator_indices)
        inputs = sorted(used_tensors & (feature_maps.keys() - set(stage.outputs)))
        conditioning_maps = sorted(used_tensors & self._conditioning_maps)
        tile_size, rows, columns = self._plan_tiles(stage)

        content = self._extract_stage_model(stage, inputs, conditioning_maps, tile_size)
        interpreter = load_interpreter(content, self._threads)
        io_details = (*interpreter.get_input_details(), *interpreter.get_output_details())
        # LiteRT does not run while a view of its memory exists, so these functions create one for each access.
        view_getters: dict[int, Callable[[], np.ndarray]] = {
            index: interpreter.tensor(details["index"])
            for index, details in zip((*inputs, *conditioning_maps, *stage.outputs), io_details, strict=True)
        }

        for row, column in product(rows, columns):
            origin = (column.start, row.start)
            for index in inputs:
                self._write_tile(index, feature_maps[index], view_getters[index]()[0], origin, tile_size)
            for index in conditioning_maps:
                view_getters[index]()[0] = self._crop_conditioning_map(index, origin, tile_size)
            interpreter.invoke()
            for index in stage.outputs:
                self._read_tile(index, view_getters[index]()[0], feature_maps[index], row, column)

    def _write_tile(
        self, index: int, feature_map: np.ndarray, tensor: np.ndarray, origin: tuple[int, int], tile_size: Size
    ) -> None:
        """Copy the tile at `origin` (left, top) from `feature_map` into the interpreter's `tensor`."""
        left, top = origin
        rows = self._to_slice(index, top, top + tile_size.height)
        columns = self._to_slice(index, left, left + tile_size.width)
        tile = feature_map[rows, columns]
        if index != self._input:
            tensor[:] = tile
            return
        # The frame is not padded, unlike the feature maps.
        margins = np.subtract(tensor.shape, tile.shape)
        if margins.any():
            tile = np.pad(tile, [(0, margin) for margin in margins])
        write_input_tensor(tensor, tile, self._graph.get_quantization(index))

    def _read_tile(
        self, index: int, tensor: np.ndarray, feature_map: np.ndarray, row: TileSpan, column: TileSpan
    ) -> None:
        """Copy the valid part of the interpreter's `tensor` into `feature_map`."""
        target = feature_map[
            self._to_slice(index, row.valid_start, row.valid_end),
            self._to_slice(index, column.valid_start, column.valid_end),
        ]
        tile = tensor[
            self._to_slice(index, row.valid_start - row.start, row.valid_end - row.start),
            self._to_slice(index, column.valid_start - column.start, column.valid_end - column.start),
        ]
        # The output frame is not padded.
        tile = tile[: target.shape[0], : target.shape[1]]
        if index == self._output:
            tile = read_output_tensor(tile, self._graph.get_quantization(index), target.dtype)
        target[:] = tile

    def _to_slice(self, index: int, start: int, end: int) -> slice:
        """Convert a range of frame pixels to a range of the elements of tensor `index`."""
        return slice(start // self._strides[index], end // self._strides[index])

    def _extract_stage_model(
        self, stage: _Stage, inputs: list[int], conditioning_maps: list[int], tile_size: Size
    ) -> bytes:
        """Return a .tflite file that runs `stage` on one tile. It takes the conditioning maps after its `inputs`."""
        graph = Graph(self._body_content)
        resize_body(graph, self._conditioning_maps, self._padded_size, tile_size)
        graph.operators[:] = [graph.operators[index] for index in stage.operator_indices]
        for index in conditioning_maps:
            graph.tensors[index].buffer = 0  # The empty buffer, which makes it an activation.
        graph.set_io_tensors(
            {str(index): index for index in (*inputs, *conditioning_maps)},
            {str(index): index for index in stage.outputs},
        )
        graph.prune_unused()
        return graph.to_bytes()

    def _crop_conditioning_map(self, index: int, origin: tuple[int, int], tile_size: Size) -> np.ndarray:
        """Resample a conditioning map of the entire frame to one of the same shape for the tile at `origin`."""
        frame_map = self._graph.get_constant(index)
        assert frame_map is not None
        tile_map = frame_map[0].astype(np.float32)
        left, top = origin
        axes = ((top, tile_size.height, self._padded_size.height), (left, tile_size.width, self._padded_size.width))
        for axis, (start, tile_length, frame_length) in enumerate(axes):
            cell_count = tile_map.shape[axis]
            cell_centers = (np.arange(cell_count) + 0.5) * tile_length / cell_count + start
            tile_map = interpolate_axis(tile_map, axis, cell_centers / frame_length)
        return np.rint(tile_map) if self._graph.get_quantization(index) else tile_map


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
