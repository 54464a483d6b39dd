"""Records of the data that a run is trained on.

The `describe_*` functions list the datasets for the header of the weights. The `compute_*` functions hash the data's
content for the checkpoint, so that a run is not resumed on different data.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import SEEK_END, fsencode
from pathlib import Path

import numpy as np

from ..artifacts.lineage import Dataset, Simulation, replace_invalid_utf8
from ..core.files import StrPath
from ..imaging.hdr_io import find_clean_images
from .landmarks import LANDMARKS_FILE
from .pairs import Pair, PairSet, PairSource
from .provenance import read_simulation

_MAX_HASHED_BYTES = 2**31
"""Per digest, which then takes seconds. In a larger set, each file's size, start and end are hashed."""
_THREAD_COUNT = 4


class NamedPairs(list[Pair]):
    """A list of `pairs` in memory that remembers the `path` that they were read from."""

    def __init__(self, pairs: Iterable[Pair], path: StrPath) -> None:
        super().__init__(pairs)
        self.path = path


def describe_pairs(pairs: PairSource | None, *, is_validation: bool = False) -> list[Dataset]:
    """Return a dataset for the real ones among `pairs`, and one for those of each simulator.

    Args:
        pairs: The pairs, or None for no dataset.
        is_validation: Whether they are only scored, and not trained on.
    """
    if pairs is None:
        return []
    path = pairs.path if isinstance(pairs, NamedPairs) else pairs
    directory = "" if isinstance(path, Sequence) and not isinstance(path, str) else _get_base_name(path)
    pair_set = PairSet(pairs)
    counts = Counter(_read_pair_simulation(pair_set, index) for index in range(len(pair_set)))
    return [
        Dataset("simulated pair" if simulation else "real pair", count, directory, simulation, is_validation)
        for simulation, count in counts.items()
    ]


def describe_images(kind: str, directories: Sequence[StrPath]) -> list[Dataset]:
    """Return a dataset for each of `directories`. `kind` is a singular noun, such as "clean image"."""
    return [Dataset(kind, len(find_clean_images(Path(path))), _get_base_name(path)) for path in directories]


def compute_images_digest(directories: Sequence[StrPath], *, with_landmarks: bool = False) -> str:
    """Return a digest of the images in `directories`, and of their landmark files if `with_landmarks`.

    It does not depend on their location or modification time.
    """
    paths = [path for directory in directories for path in find_clean_images(Path(directory))]
    if with_landmarks:
        paths += _find_landmark_files(directories)
    return _compute_files_digest(paths)


def compute_pairs_digest(pair_set: PairSet | None, *, with_landmarks: bool = False) -> str:
    """Return a digest of the files of `pair_set`, or of its pixels if it is held in memory, or "" without pairs.

    If `with_landmarks`, it includes the landmark file of the references.
    """
    if not pair_set:
        return ""
    indices = range(len(pair_set))
    paths = [path for index in indices for path in pair_set.get_paths(index) or ()]
    checksum = 0 if paths else compute_pixel_checksum(pair_set[index] for index in indices)
    if with_landmarks:
        paths += _find_landmark_files([pair_set.reference_directory])
    return f"{checksum:08x}{_compute_files_digest(paths)}"


def compute_pixel_checksum(pairs: Iterable[Pair]) -> int:
    """Return the CRC-32 of all pixels of `pairs`."""
    checksum = 0
    for pair in pairs:
        for pixels in (pair.capture, pair.reference):
            checksum = zlib.crc32(np.ascontiguousarray(pixels).data, checksum)
    return checksum


def _read_pair_simulation(pair_set: PairSet, index: int) -> Simulation | None:
    paths = pair_set.get_paths(index)
    return read_simulation(*paths) if paths else pair_set[index].simulation


def _get_base_name(path: StrPath) -> str:
    name = Path(path).name
    return replace_invalid_utf8(Path(path).resolve().name if name in ("", "..") else name)


def _find_landmark_files(directories: Sequence[StrPath]) -> list[Path]:
    return [path for directory in directories if (path := Path(directory) / LANDMARKS_FILE).is_file()]


def _compute_files_digest(paths: Sequence[Path]) -> str:
    fits_limit = sum(path.stat().st_size for path in paths) <= _MAX_HASHED_BYTES
    max_bytes = _MAX_HASHED_BYTES if fits_limit else _MAX_HASHED_BYTES // len(paths)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return hashlib.sha256(b"".join(pool.map(partial(_hash_file, max_bytes=max_bytes), paths))).hexdigest()


def _hash_file(path: Path, max_bytes: int) -> bytes:
    # Not CRC-32: a PNG chunk ends in its own CRC-32, which would cancel that of its content.
    size = path.stat().st_size
    digest = hashlib.sha256(b"%s %d " % (fsencode(path.name), size))
    with path.open("rb") as file:
        if size > max_bytes:
            digest.update(file.read(max_bytes // 2))
            file.seek(-(max_bytes // 2), SEEK_END)
        digest.update(file.read())
    return digest.digest()
