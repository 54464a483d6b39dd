"""The files of an .mlpackage: its manifest, its model protobuf and its weight files.

coremltools' own reader rewrites the manifest of each package that it opens, and does not say what is wrong with one.
A "blob" is the data of one constant in a weight file, after a header that gives its type and size.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from coremltools.proto import MIL_pb2, Model_pb2

from ....core.errors import ModelError

_MODEL_DIRECTORY_PREFIX = "@model_path/"
_STORAGE_HEADER = struct.Struct("<4xI56x")
"""The start of a weight file, of which only the version is read."""
_STORAGE_VERSION = 2
_BLOB_HEADER = struct.Struct("<IIQQ40x")
"""Sentinel, data type, size of the data in bytes, and its offset in the file."""
_BLOB_SENTINEL = 0xDEADBEEF
_BLOB_ALIGNMENT = 64
_BLOB_TYPES = {MIL_pb2.FLOAT16: (1, 2), MIL_pb2.FLOAT32: (2, 4), MIL_pb2.UINT8: (3, 1), MIL_pb2.INT8: (4, 1)}
"""The code in a blob's header and the bytes per element, for each data type that a blob can have up to iOS 17."""


class _ManifestItem(msgspec.Struct):
    path: str
    name: str
    author: str
    description: str


class _Manifest(msgspec.Struct, rename="camel"):
    file_format_version: Literal["1.0.0"]
    item_info_entries: dict[str, _ManifestItem]
    root_model_identifier: str


@dataclass(frozen=True)
class CoremlPackage:
    """The content of an .mlpackage directory.

    Attributes:
        model: The `Model` message of Model.proto, as it was saved.
        model_directory: The directory of the file that holds `model`.
        item_paths: The files and directories that the manifest lists.
    """

    model: Any
    model_directory: Path
    item_paths: tuple[Path, ...]

    @property
    def weights_directory(self) -> Path:
        """The directory of the weight files."""
        return self.model_directory / "weights"

    def find_blob_error(self, value: Any) -> str | None:
        """Return why the `blobFileValue` of the MIL `value` does not refer to data of its type and shape, or None."""
        file_name = value.blobFileValue.fileName
        offset = value.blobFileValue.offset
        path = (self.model_directory / file_name.removeprefix(_MODEL_DIRECTORY_PREFIX)).resolve()
        is_listed = any(path.is_relative_to(item_path) for item_path in self.item_paths)
        if not (file_name.startswith(_MODEL_DIRECTORY_PREFIX) and is_listed and path.is_file()):
            return f"refers to {file_name!r}, which is not a file that the manifest lists"
        file_size = path.stat().st_size
        if offset % _BLOB_ALIGNMENT or not _STORAGE_HEADER.size <= offset <= file_size - _BLOB_HEADER.size:
            return f"has blob offset {offset}, expected a multiple of {_BLOB_ALIGNMENT} within {file_size} bytes"
        with path.open("rb") as file:
            (version,) = _STORAGE_HEADER.unpack(file.read(_STORAGE_HEADER.size))
            file.seek(offset)
            sentinel, type_code, data_size, data_offset = _BLOB_HEADER.unpack(file.read(_BLOB_HEADER.size))
        if version != _STORAGE_VERSION:
            return f"is in a weight file of version {version}, expected {_STORAGE_VERSION}"
        if sentinel != _BLOB_SENTINEL:
            return f"has blob offset {offset}, where {path.name} has no blob header"
        if data_offset % _BLOB_ALIGNMENT or not offset < data_offset <= file_size - data_size:
            return f"has {data_size} bytes of data at offset {data_offset}, unaligned or outside {path.name}"
        tensor_type = value.type.tensorType
        if tensor_type.dataType not in _BLOB_TYPES:
            return None
        expected_code, element_size = _BLOB_TYPES[tensor_type.dataType]
        if type_code != expected_code:
            type_name = MIL_pb2.DataType.Name(tensor_type.dataType)
            return f"has a blob of data type {type_code}, expected {expected_code} for {type_name}"
        expected_size = element_size * math.prod(dimension.constant.size for dimension in tensor_type.dimensions)
        if data_size != expected_size:
            return f"has a blob of {data_size} bytes, expected {expected_size}"
        return None


def read_package(path: Path) -> CoremlPackage:
    """Read the .mlpackage at `path`. Raise `ModelError` if its manifest is invalid or its model is no protobuf."""

    def make_error(cause: str) -> ModelError:
        return ModelError(f"{path} is damaged or not a Core ML package ({cause}); export it again")

    manifest_path = path / "Manifest.json"
    if not manifest_path.is_file():
        raise make_error("it has no Manifest.json")
    try:
        manifest = msgspec.json.decode(manifest_path.read_bytes(), type=_Manifest)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise make_error(f"Manifest.json: {error}") from error
    data_directory = (path / "Data").resolve()
    item_paths = {}
    for identifier, item in manifest.item_info_entries.items():
        item_path = data_directory / item.path
        if not (item_path.exists() and item_path.resolve().is_relative_to(data_directory)):
            raise make_error(f"Manifest.json lists {item.path!r}, which is not in its Data directory")
        item_paths[identifier] = item_path.resolve()
    model_path = item_paths.get(manifest.root_model_identifier)
    if model_path is None or not model_path.is_file():
        raise make_error(f"rootModelIdentifier {manifest.root_model_identifier!r} names no file in Manifest.json")
    content = model_path.read_bytes()
    try:
        model = Model_pb2.Model.FromString(content)
    except Exception as error:  # `DecodeError` belongs to protobuf, which is not a direct dependency.
        raise make_error(f"{model_path.name} is not a Model protobuf") from error
    return CoremlPackage(model, model_path.parent, tuple(item_paths.values()))
