"""Reading and writing of panel models, weights and checkpoints.

Each is a safetensors file with a header: a JSON object in the metadata entry "underglass". Besides the caller's keys,
the header has `kind`, the `format` version, and `sha256`, the checksum of the tensors. A file of an earlier format is
converted by `migrations` as it is read. `headers` has typed forms of the headers.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from ..core.errors import PanelError, check_format_version
from ..core.files import write_bytes
from .migrations import migrate_header, migrate_tensors

FileKind = Literal["panel model", "weights", "checkpoint"]
Header = dict[str, Any]
"""A header as JSON decodes it."""

FORMAT_VERSIONS: dict[FileKind, int] = {"panel model": 4, "weights": 3, "checkpoint": 3}
"""The version that this release writes, and the latest that it reads."""
_METADATA_KEY = "underglass"


def write_file(path: Path, kind: FileKind, tensors: Mapping[str, np.ndarray], header: Header) -> None:
    """Write a file atomically, in the current format.

    Args:
        path: The file to create or replace.
        kind: What the file holds.
        tensors: The arrays by name.
        header: JSON values to store. `kind`, `format` and `sha256` are set here.
    """
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    header = {**header, "kind": kind, "format": FORMAT_VERSIONS[kind], "sha256": _compute_sha256(arrays)}
    write_bytes(path, save(arrays, {_METADATA_KEY: json.dumps(header)}))


def read_header(path: Path, kind: FileKind) -> Header:
    """Read a file's header without loading or checking its tensors.

    Args:
        path: The safetensors file.
        kind: What the file is expected to hold.

    Returns:
        The header with current keys. Its `format` is the version of the file.

    Raises:
        PanelError: The file is missing, damaged, of another kind, or of a later format.
    """
    if not path.is_file():
        raise PanelError(f"{path}: no such file")
    try:
        with safe_open(path, "numpy") as file:
            header: Header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
    except (SafetensorError, ValueError) as error:
        raise PanelError(f"{path} is damaged ({error}); replace it with an intact copy") from error
    if header.get("kind") != kind:
        raise PanelError(f"{path} has kind {header.get('kind')!r} in its header, expected an Underglass {kind} file")
    check_format_version(path, header["format"], FORMAT_VERSIONS[kind], PanelError)
    return migrate_header(header)


def read_file(path: Path, kind: FileKind) -> tuple[dict[str, np.ndarray], Header]:
    """Read a file and verify its checksum.

    Args:
        path: The safetensors file.
        kind: What the file is expected to hold.

    Returns:
        The tensors by name, and the header as `read_header` returns it.

    Raises:
        PanelError: The file is missing, damaged, of another kind, or of a later format.
    """
    header = read_header(path, kind)
    tensors = load_file(path)
    if _compute_sha256(tensors) != header["sha256"]:
        raise PanelError(f"{path} is damaged (its checksum does not match); replace it with an intact copy")
    return migrate_tensors(tensors, header), header


def _compute_sha256(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()
