"""A .tflite file as an editable graph, with the `ModelMetadata` that Underglass embeds in it.

Tensors are identified by their index in `Graph.tensors`. A *constant* is a tensor with stored data, and an
*activation* one that is computed.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, DTypeLike

from ...artifacts.model_metadata import METADATA_KEY, ModelMetadata
from ...artifacts.quantization_params import QuantizationParams, quantize_array
from ...core.errors import ModelError

TENSOR_DTYPES = {
    getattr(schema.TensorType, name.upper()): np.dtype(name)
    for name in ("float32", "float16", "uint8", "int8", "int16", "int32", "int64")
}
"""The NumPy dtype of each supported `schema.TensorType`."""
_TENSOR_TYPES = {dtype: tensor_type for tensor_type, dtype in TENSOR_DTYPES.items()}

_FILE_IDENTIFIER = b"TFL3"
_FILE_IDENTIFIER_BYTES = slice(4, 8)
_METADATA_NAME = METADATA_KEY.encode()
_BUFFER_ALIGNMENT = 16
_STRUCTURE_BYTES_ESTIMATE = 2**17
"""The initial capacity that the writer gets for everything but the buffers."""
_MAX_DEPRECATED_BUILTIN_CODE = 127

# `flatbuffer_utils.opcode_to_name` scans all names on each call, and every pass of `restore`'s start-up looks up
# each operator.
_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


class _OperatorVersions(NamedTuple):
    """The version that LiteRT prescribes for an operator, by the dtype of its first input."""

    other: int
    int8: int
    int16: int


_OPERATOR_VERSIONS = {
    "ADD": _OperatorVersions(1, 2, 4),
    "AVERAGE_POOL_2D": _OperatorVersions(1, 2, 3),
    "BATCH_MATMUL": _OperatorVersions(1, 2, 3),
    "CONCATENATION": _OperatorVersions(1, 2, 3),
    "CONV_2D": _OperatorVersions(1, 3, 4),
    "DEPTH_TO_SPACE": _OperatorVersions(1, 2, 3),
    "DEPTHWISE_CONV_2D": _OperatorVersions(1, 3, 5),
    "DEQUANTIZE": _OperatorVersions(3, 2, 3),
    "LOGISTIC": _OperatorVersions(1, 2, 3),
    "MEAN": _OperatorVersions(1, 2, 3),
    "MUL": _OperatorVersions(1, 2, 4),
    "PAD": _OperatorVersions(1, 2, 3),
    "RESIZE_BILINEAR": _OperatorVersions(3, 3, 3),
    "SLICE": _OperatorVersions(1, 2, 4),
    "SOFTMAX": _OperatorVersions(1, 2, 3),
    "SPACE_TO_DEPTH": _OperatorVersions(1, 2, 3),
}


class _AlignedBuffer(schema.BufferT):
    """The schema requires 16-byte alignment, which the generated Python writer omits."""

    def __init__(self, data: np.ndarray) -> None:
        super().__init__()
        self.data = data

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_BUFFER_ALIGNMENT, len(self.data))
        return int(super().Pack(builder))


class Graph:
    """The single subgraph of a TFLite model.

    Args:
        content: The bytes of a .tflite file.

    Attributes:
        model: The `schema.ModelT`.
        subgraph: Its first `schema.SubGraphT`.
        tensors: The subgraph's list of `schema.TensorT`. Edit it in place.
        operators: The subgraph's list of `schema.OperatorT`, in execution order. Edit it in place.
    """

    def __init__(self, content: bytes) -> None:
        self.model = schema.ModelT.InitFromPackedBuf(content)
        self.subgraph = self.model.subgraphs[0]
        self.tensors: list[Any] = self.subgraph.tensors
        self.operators: list[Any] = self.subgraph.operators
        self.model.metadata = self.model.metadata or []

    def get_constant_bytes(self, tensor: Any) -> np.ndarray | None:
        """Return the stored bytes of the `schema.TensorT` `tensor` as uint8, or None if it is an activation."""
        data: np.ndarray | None = self.model.buffers[tensor.buffer].data
        return data

    def get_tensor_name(self, index: int) -> str:
        """Return the name of tensor `index`, which may be empty."""
        return str((self.tensors[index].name or b"").decode())

    def get_shape(self, index: int) -> list[int]:
        """Return the shape of tensor `index`. Feature maps are (N, H, W, C)."""
        shape = self.tensors[index].shape
        return [] if shape is None else [int(side) for side in shape]

    def get_dtype(self, index: int) -> np.dtype:
        """Return the dtype of tensor `index`."""
        return TENSOR_DTYPES[self.tensors[index].type]

    def get_constant(self, index: int) -> np.ndarray | None:
        """Return the stored values of tensor `index`, not dequantized, or None if it is an activation."""
        data = self.get_constant_bytes(self.tensors[index])
        if data is None:
            return None
        return data.view(self.get_dtype(index)).reshape(self.get_shape(index))

    def get_quantization(self, index: int) -> QuantizationParams | None:
        """Return the scale and zero point of tensor `index`, or None if it is float or quantized per channel."""
        quantization = self.tensors[index].quantization
        if quantization is None or quantization.scale is None or len(quantization.scale) != 1:
            return None
        return QuantizationParams(float(quantization.scale[0]), int(quantization.zeroPoint[0]))

    def add_buffer(self, values: np.ndarray) -> int:
        """Append a buffer with the bytes of `values`, and return its index."""
        self.model.buffers.append(_AlignedBuffer(np.ascontiguousarray(values).view(np.uint8).ravel()))
        return len(self.model.buffers) - 1

    def add_tensor(
        self, name: str, shape: Sequence[int], dtype: DTypeLike, quantization: tuple[float, int] | None = None
    ) -> int:
        """Append an activation with `name`, `shape`, `dtype` and `quantization`, and return its index."""
        self.tensors.append(schema.TensorT(name=name.encode(), shape=list(shape), hasRank=True))
        index = len(self.tensors) - 1
        self.set_dtype(index, dtype, quantization)
        return index

    def add_constant(
        self, name: str, values: ArrayLike, dtype: DTypeLike, quantization: tuple[float, int] | None = None
    ) -> int:
        """Append a constant `name` that stores the real `values` in `dtype` and `quantization`. Return its index."""
        index = self.add_tensor(name, np.shape(values), dtype, quantization)
        self.set_constant(index, values)
        return index

    def set_dtype(self, index: int, dtype: DTypeLike, quantization: tuple[float, int] | None = None) -> None:
        """Give tensor `index` a `dtype` and a `quantization` (scale, zero point). Its data is not converted."""
        tensor = self.tensors[index]
        tensor.type = _TENSOR_TYPES[np.dtype(dtype)]
        if quantization is None:
            tensor.quantization = None
        else:
            scale, zero_point = quantization
            tensor.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point])

    def set_constant(self, index: int, values: ArrayLike) -> None:
        """Make tensor `index` a constant of the real `values`, quantized if it has a scale and a zero point."""
        dtype = self.get_dtype(index)
        if quantization := self.get_quantization(index):
            values = quantize_array(values, quantization, dtype)
        self.tensors[index].buffer = self.add_buffer(np.asarray(values).astype(dtype))

    def get_operator_name(self, operator: Any) -> str:
        """Return the name of the `schema.OperatorT` `operator` in `schema.BuiltinOperator`, such as "CONV_2D"."""
        return _OPERATOR_NAMES[_get_builtin_code(self.model.operatorCodes[operator.opcodeIndex])]

    def create_operator(self, name: str, inputs: Sequence[int], output: int, options: Any = None) -> Any:
        """Return a new `schema.OperatorT`. The caller inserts it into `operators`.

        Args:
            name: Its name in `schema.BuiltinOperator`.
            inputs: The indices of its input tensors.
            output: The index of its output tensor.
            options: Its builtin options, such as a `schema.AddOptionsT`.
        """
        opcode_index = self._register_operator_code(getattr(schema.BuiltinOperator, name))
        operator = schema.OperatorT(
            opcodeIndex=opcode_index, inputs=list(inputs), outputs=[output], builtinOptions=options
        )
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        return operator

    def clamp_output(self, operator: Any, low: float | None, high: float) -> list[Any]:
        """Clamp the output of a float operator.

        Args:
            operator: The operator. It gets a new output tensor.
            low: The lower bound, or None for no lower bound.
            high: The upper bound.

        Returns:
            `operator` and the clamping operators, of which the last writes the original output tensor. They replace
            `operator` in `operators`.
        """
        operators = [operator]
        (output,) = operator.outputs
        output_name = self.get_tensor_name(output)
        for number, operator_name, bound in ((1, "MAXIMUM", low), (2, "MINIMUM", high)):
            if bound is not None:
                unclamped = self.add_tensor(f"{output_name}/{number}", self.get_shape(output), np.float32)
                limit = self.add_constant(f"{output_name}/limit", bound, np.float32)
                operators[-1].outputs = [unclamped]
                operators.append(self.create_operator(operator_name, [unclamped, limit], output))
        return operators

    def get_io_tensors(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return the tensor indices of the model's inputs and of its outputs, each by its name in the signature."""
        signature = self.model.signatureDefs[0]
        inputs = {entry.name.decode(): entry.tensorIndex for entry in signature.inputs}
        outputs = {entry.name.decode(): entry.tensorIndex for entry in signature.outputs}
        return inputs, outputs

    def set_io_tensors(self, inputs: dict[str, int], outputs: dict[str, int]) -> None:
        """Set the model's `inputs` and `outputs`, each a tensor index by its name in the signature."""
        self.subgraph.inputs = list(inputs.values())
        self.subgraph.outputs = list(outputs.values())
        signature = self.model.signatureDefs[0]
        signature.inputs = _create_tensor_maps(inputs)
        signature.outputs = _create_tensor_maps(outputs)

    def redirect_tensors(self, replacements: Mapping[int, int]) -> None:
        """Apply `replacements`, from old to new tensor index, to all operators' inputs and to the model's I/O."""
        for operator in self.operators:
            operator.inputs = [replacements.get(index, index) for index in operator.inputs]
        inputs, outputs = self.get_io_tensors()
        self.set_io_tensors(
            {name: replacements.get(index, index) for name, index in inputs.items()},
            {name: replacements.get(index, index) for name, index in outputs.items()},
        )

    def prune_unused(self) -> None:
        """Remove unused tensors and operator codes, which renumbers the others, and set each code's version."""
        self._prune_tensors()
        self._prune_operator_codes()
        self._update_operator_versions()

    def compute_checksum(self) -> int:
        """Return the CRC-32 of all constants."""
        checksum = 0
        for tensor in self.tensors:
            if (data := self.get_constant_bytes(tensor)) is not None:
                checksum = zlib.crc32(data.data, checksum)
        return checksum

    def get_metadata(self) -> ModelMetadata | None:
        """Return the embedded metadata, or None if Underglass did not export the model."""
        for entry in self.model.metadata:
            if entry.name == _METADATA_NAME:
                return ModelMetadata.from_json(self.model.buffers[entry.buffer].data.tobytes())
        return None

    def require_metadata(self) -> ModelMetadata:
        """Return the embedded metadata. Raises `ModelError` if Underglass did not export the model."""
        metadata = self.get_metadata()
        if metadata is None:
            raise ModelError(f"the model has no metadata entry {METADATA_KEY!r}; export it with Underglass")
        return metadata

    def set_metadata(self, metadata: ModelMetadata) -> None:
        """Embed `metadata`, with the checksum of the current constants."""
        encoded = replace(metadata, crc32=self.compute_checksum()).to_json()
        entry = schema.MetadataT(name=_METADATA_NAME, buffer=self.add_buffer(np.frombuffer(encoded, np.uint8)))
        other_entries = [other for other in self.model.metadata if other.name != _METADATA_NAME]
        self.model.metadata = [*other_entries, entry]

    def to_bytes(self) -> bytes:
        """Return the content of the .tflite file. Buffers that nothing refers to are removed from the model."""
        self._prune_buffers()
        data_size = sum(len(buffer.data) for buffer in self.model.buffers[1:])
        builder = flatbuffers.Builder(data_size + _STRUCTURE_BYTES_ESTIMATE)
        builder.Finish(self.model.Pack(builder), file_identifier=_FILE_IDENTIFIER)
        return bytes(builder.Output())

    def _register_operator_code(self, builtin_code: int) -> int:
        """Return the index of `builtin_code` in the model's operator codes, to which it is added if necessary."""
        operator_codes = self.model.operatorCodes
        for index, operator_code in enumerate(operator_codes):
            if _get_builtin_code(operator_code) == builtin_code:
                return index
        deprecated_code = min(builtin_code, _MAX_DEPRECATED_BUILTIN_CODE)
        operator_codes.append(schema.OperatorCodeT(builtinCode=builtin_code, deprecatedBuiltinCode=deprecated_code))
        return len(operator_codes) - 1

    def _prune_tensors(self) -> None:
        used_indices = set(self.subgraph.inputs)
        for operator in self.operators:
            # -1 stands for an omitted optional input.
            used_indices.update(index for index in (*operator.inputs, *operator.outputs) if index >= 0)
        new_indices = {old_index: new_index for new_index, old_index in enumerate(sorted(used_indices))}
        self.tensors[:] = [self.tensors[old_index] for old_index in new_indices]
        self.redirect_tensors(new_indices)
        for operator in self.operators:
            operator.outputs = [new_indices[index] for index in operator.outputs]

    def _prune_operator_codes(self) -> None:
        used_indices = sorted({operator.opcodeIndex for operator in self.operators})
        self.model.operatorCodes = [self.model.operatorCodes[index] for index in used_indices]
        for operator in self.operators:
            operator.opcodeIndex = used_indices.index(operator.opcodeIndex)

    def _update_operator_versions(self) -> None:
        """Give each operator code the highest version that one of its operators needs."""
        max_versions: dict[int, int] = {}
        for operator in self.operators:
            if versions := _OPERATOR_VERSIONS.get(self.get_operator_name(operator)):
                dtype_name = self.get_dtype(operator.inputs[0]).name
                version = {"int8": versions.int8, "int16": versions.int16}.get(dtype_name, versions.other)
                max_versions[operator.opcodeIndex] = max(version, max_versions.get(operator.opcodeIndex, 1))
        for opcode_index, version in max_versions.items():
            self.model.operatorCodes[opcode_index].version = version

    def _prune_buffers(self) -> None:
        old_buffers = self.model.buffers
        # Buffer 0 is the empty one that all activations refer to.
        self.model.buffers = [schema.BufferT()]
        new_indices: dict[int, int] = {}
        for owner in (*self.tensors, *self.model.metadata):
            if owner.buffer not in new_indices:
                data = old_buffers[owner.buffer].data
                new_indices[owner.buffer] = 0 if data is None else self.add_buffer(data)
            owner.buffer = new_indices[owner.buffer]


class GraphFile(NamedTuple):
    """A parsed .tflite file.

    Attributes:
        content: The file's bytes.
        graph: Its graph.
        metadata: Its embedded metadata, or None if Underglass did not export it.
        checksum_ok: False if the constants do not have the checksum that `metadata` states.
    """

    content: bytes
    graph: Graph
    metadata: ModelMetadata | None
    checksum_ok: bool


def read_graph(path: Path) -> GraphFile:
    """Read and parse any .tflite file at `path`.

    Raises:
        ModelError: The file is missing, is not a .tflite file, or cannot be parsed.
    """
    if not path.is_file():
        raise ModelError(f"{path}: no such file")
    content = path.read_bytes()
    if content[_FILE_IDENTIFIER_BYTES] != _FILE_IDENTIFIER:
        raise ModelError(f"{path} is not a .tflite file: it lacks the identifier {_FILE_IDENTIFIER.decode()}")
    try:
        graph = Graph(content)
        metadata = graph.get_metadata()
        checksum = graph.compute_checksum()
    except Exception as error:  # The generated reader raises many types of exception for a damaged file.
        raise ModelError(f"{path} is damaged or truncated; export it again") from error
    return GraphFile(content, graph, metadata, checksum_ok=metadata is None or metadata.crc32 == checksum)


def read_model(path: Path) -> tuple[bytes, ModelMetadata]:
    """Return the content and the metadata of the .tflite file that Underglass exported to `path`.

    Raises:
        ModelError: The file is missing or damaged, has no metadata, or has a later format.
    """
    content, _, metadata, checksum_ok = read_graph(path)
    if metadata is None:
        raise ModelError(f"{path} was not exported by Underglass: it has no metadata entry {METADATA_KEY!r}")
    metadata.check_format(path)
    if not checksum_ok:
        raise ModelError(f"{path} is damaged (its checksum does not match); export it again")
    return content, metadata


def _get_builtin_code(operator_code: Any) -> int:
    """Files of old converters set only the deprecated field, which cannot hold codes above 127."""
    return int(max(operator_code.builtinCode, operator_code.deprecatedBuiltinCode))


def _create_tensor_maps(indices_by_name: dict[str, int]) -> list[Any]:
    return [schema.TensorMapT(name=name.encode(), tensorIndex=index) for name, index in indices_by_name.items()]
