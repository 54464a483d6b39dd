"""Marking a capture as simulated, and reading that mark.

A simulated capture inherits the licence terms of the panel model or network that made it. Its `Simulation` record is
a PNG text chunk, so it survives copying and renaming. Earlier releases wrote no such chunk; their files are recognized
by the log that `synthesize` keeps in its output directory.
"""

from dataclasses import replace
from functools import lru_cache
from os import fsdecode
from pathlib import Path

import msgspec
from PIL.PngImagePlugin import PngImageFile

from ..artifacts.licences import resolve_licences
from ..artifacts.lineage import (
    UNKNOWN_SIMULATION,
    Simulation,
    get_simulations,
    replace_invalid_utf8,
)
from ..artifacts.panel import Panel
from ..artifacts.roles import PHYSICS_METHOD
from ..core.errors import ImageError
from ..imaging.codecs.pillow_limits import override_pillow_limits
from ..imaging.codecs.png import PNG_SIGNATURE
from ..imaging.image_io import ImageData

SYNTHESIS_LOG_FILE = ".synthesis"
"""A line for each pair that `synthesize` began: a hash of its inputs, a space, and its name."""
_KEYWORD = "underglass:simulation"
_CHUNK_PREFIX = _KEYWORD.encode() + bytes(5)
"""Of an iTXt chunk, which holds UTF-8. The empty fields are the compression, language and translated keyword."""


def describe_simulation(panel: Panel, method: str) -> Simulation:
    """Return the record for captures from `panel`'s model (`method` "physics") or from its network `method`."""
    records = [panel.model_header.get_calibration_record()]
    licences = list(panel.model_header.licences)
    sha256 = panel.sha256
    if method != PHYSICS_METHOD:
        weights_header = panel.read_weights_header(method)
        records += weights_header.collect_data_records()
        licences += weights_header.licences
        sha256 = weights_header.sha256
    credits = []
    for record in records:
        credits.append(record.credit)
        credits += [credit for simulation in get_simulations(record.datasets) for credit in simulation.credits]
    return Simulation(
        panel=replace_invalid_utf8(panel.name),
        method=method,
        sha256=sha256,
        licences=tuple(map(replace_invalid_utf8, resolve_licences(licences))),
        credits=tuple(replace_invalid_utf8(credit) for credit in dict.fromkeys(credits) if credit),
    )


def mark_as_simulated(image: ImageData, simulation: Simulation) -> ImageData:
    """Return `image` with `simulation` in its PNG metadata, replacing any earlier record."""
    chunks = [(kind, body) for kind, body in image.metadata.get("png", ()) if not body.startswith(_CHUNK_PREFIX)]
    chunks.append((b"iTXt", _CHUNK_PREFIX + msgspec.json.encode(simulation)))
    return replace(image, metadata={**image.metadata, "png": chunks})


def is_marked_as_simulated(image: ImageData) -> bool:
    """Return whether the metadata of `image` holds a record from `mark_as_simulated`."""
    return any(body.startswith(_CHUNK_PREFIX) for _, body in image.metadata.get("png", ()))


def read_simulation(*paths: Path) -> Simulation | None:
    """Return the record in a pair's files at `paths`, without decoding their pixels, or None for a real pair.

    Raises:
        ImageError: The record is damaged.
    """
    for path in paths:
        if simulation := _read_text_chunk(path):
            return simulation
    return UNKNOWN_SIMULATION if any(map(_is_in_synthesis_log, paths)) else None


def _read_text_chunk(path: Path) -> Simulation | None:
    with path.open("rb") as file:
        if file.read(len(PNG_SIGNATURE)) != PNG_SIGNATURE:
            return None
        file.seek(0)
        try:
            with override_pillow_limits():
                text = PngImageFile(file).info.get(_KEYWORD)
            return None if text is None else msgspec.json.decode(str(text), type=Simulation)
        except (SyntaxError, ValueError, OSError, msgspec.DecodeError) as error:
            raise ImageError(f"{path} has damaged PNG metadata: {error}") from error


def _is_in_synthesis_log(path: Path) -> bool:
    """Return whether `path` was made by a release of `synthesize` that wrote no text chunks."""
    path = path.resolve()
    for side_directory in path.parents:
        log_path = side_directory.parent / SYNTHESIS_LOG_FILE
        if not log_path.is_file():
            continue
        names = _parse_synthesis_log(log_path.read_bytes())
        if path.relative_to(side_directory).with_suffix(".png").as_posix() in names:
            return True
        # An unlisted file is real only if it cannot be a listed one that was renamed.
        if side_directory.name == "LQ" and not all((side_directory / name).exists() for name in names):
            return True
    return False


@lru_cache(4)
def _parse_synthesis_log(content: bytes) -> frozenset[str]:
    return frozenset(fsdecode(line.partition(b" ")[2]) for line in content.splitlines())
