"""Matching the files of a directory into pairs, under the naming schemes that people and datasets use.

Each file belongs to one side: the captures (through the panel) or the references (without it). A side keyword, such
as LQ or GT in the name of a directory or of the file, identifies the side. The rest of the path is the pair's name.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from os.path import commonpath
from pathlib import Path

from ..core.errors import ImageError
from ..imaging.dng import is_dng_path
from ..imaging.image_io import find_images, get_relative_stem, is_image_path
from ..imaging.npy import is_npy_path

_CAPTURE_KEYWORDS = (
    "lq", "input", "inputs", "udc", "capture", "captures", "display", "degraded", "blur", "blurred", "low", "with",
)  # fmt: skip
_REFERENCE_KEYWORDS = (
    "hq", "gt", "groundtruth", "target", "ref", "reference", "references", "clean", "sharp", "high", "without",
)  # fmt: skip
_STANDARD_DIRECTORY_NAMES = (("lq", "hq"), ("input", "gt"))
_THUMBNAIL_DIRECTORY_NAMES = {"@eadir", "__macosx"}
_SEPARATOR_PATTERN = r"[\s_.()-]"

_NamedPaths = list[tuple[str, Path]]
"""The files of one side, each with its pair's name."""


@dataclass(frozen=True)
class FileMatch:
    """The result of `match_files`.

    Attributes:
        files: Each pair's capture and reference, by the pair's name.
        unmatched: The captures and the references that have no partner, each in natural sort order.
        reference_directory: The directory that contains all references.
    """

    files: dict[str, tuple[Path, Path]]
    unmatched: tuple[list[Path], list[Path]]
    reference_directory: Path

    @property
    def unmatched_paths(self) -> list[Path]:
        """The files of both sides that have no partner."""
        return [*self.unmatched[0], *self.unmatched[1]]


def match_files(directory: Path) -> FileMatch:
    """Match the image, DNG and .npy files in `directory` and its subdirectories into pairs.

    Raises:
        ImageError: `directory` is missing or lacks one of the sides, or two files of one side have the same name.
    """
    if not directory.is_dir():
        raise ImageError(f"{directory}: no such directory")
    children = {child.name.lower(): child for child in directory.iterdir() if child.is_dir()}
    for capture_name, reference_name in _STANDARD_DIRECTORY_NAMES:
        if capture_name in children and reference_name in children:
            captures = _list_named_files(children[capture_name])
            references = _list_named_files(children[reference_name])
            return _match_names(captures, references, children[reference_name])

    captures, references = _split_by_keywords(directory)
    if not captures or not references:
        raise ImageError(
            f"{directory} needs the subdirectories LQ (through the panel) and HQ (without it), or input and GT"
        )
    return _match_names(captures, references, Path(commonpath(path.parent for _, path in references)))


def _find_files_of_one_kind(directory: Path) -> list[Path]:
    """Return the DNG files if they outnumber the other images, or else those images, or else the .npy files.

    A camera may save a JPEG beside each DNG file, and a .npy file beside images may hold unrelated data.
    """
    paths = find_images(directory, predicate=lambda path: is_image_path(path) or is_dng_path(path) or is_npy_path(path))
    image_paths = [path for path in paths if is_image_path(path)]
    dng_paths = [path for path in paths if is_dng_path(path)]
    return max(image_paths, dng_paths, key=len) or paths


def _list_named_files(directory: Path) -> _NamedPaths:
    return [
        (get_relative_stem(directory, path), path)
        for path in _find_files_of_one_kind(directory)
        if _THUMBNAIL_DIRECTORY_NAMES.isdisjoint(part.lower() for part in path.relative_to(directory).parts)
    ]


def _split_by_keywords(directory: Path) -> tuple[_NamedPaths, _NamedPaths]:
    """Return the captures and the references.

    Scenes have names like "high street" too, so the two keywords that match the most files are used.
    """
    files = _list_named_files(directory) if any(directory.iterdir()) else []
    all_names = "\n".join(re.sub(_SEPARATOR_PATTERN, "", name.lower()) for name, _ in files)

    def list_candidates(keywords: tuple[str, ...]) -> list[_NamedPaths]:
        return [_select_by_keyword(files, keyword, directory.name) for keyword in keywords if keyword in all_names]

    def score_sides(sides: tuple[_NamedPaths, _NamedPaths]) -> tuple[int, int]:
        captures, references = sides
        capture_names = {_normalize_name(name) for name, _ in captures}
        reference_names = {_normalize_name(name) for name, _ in references}
        return len(capture_names & reference_names), min(len(captures), len(references))

    candidates = product(list_candidates(_CAPTURE_KEYWORDS), list_candidates(_REFERENCE_KEYWORDS))
    return max(candidates, key=score_sides, default=([], []))


def _select_by_keyword(files: _NamedPaths, keyword: str, default_name: str) -> _NamedPaths:
    """Return the `files` whose name contains `keyword`, each renamed to the rest, or to `default_name` if none."""
    keyword_pattern = keyword.replace("groundtruth", f"ground{_SEPARATOR_PATTERN}?truth")
    pattern = re.compile(rf"{_SEPARATOR_PATTERN}*(?<![a-z]){keyword_pattern}(?![a-z])\)?", re.IGNORECASE)
    selected = []
    for name, path in files:
        remainder, match_count = pattern.subn("", name)
        if match_count:
            parts = [part.strip(" _.-") for part in remainder.split("/")]
            selected.append(("/".join(filter(None, parts)) or default_name, path))
    return selected


def _match_names(named_captures: _NamedPaths, named_references: _NamedPaths, reference_directory: Path) -> FileMatch:
    captures = _index_by_name(named_captures)
    references = _index_by_name(named_references)
    files: dict[str, tuple[Path, Path]] = {}
    # Identical names match first. A match is made only where it is unambiguous.
    for get_key in (str, _simplify_name):
        reference_groups = _group_names(references, get_key)
        for key, capture_names in _group_names(captures, get_key).items():
            reference_names = reference_groups.get(key, [])
            if len(capture_names) == 1 and len(reference_names) == 1:
                files[capture_names[0]] = (captures.pop(capture_names[0]), references.pop(reference_names[0]))
    unmatched_captures = sorted(captures.values(), key=_get_natural_sort_key)
    unmatched_references = sorted(references.values(), key=_get_natural_sort_key)
    return FileMatch(files, (unmatched_captures, unmatched_references), reference_directory)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _simplify_name(name: str) -> str:
    """Return `name` without letter case, separators, leading zeros and side keywords."""
    words = re.findall(r"[^\W\d_]+|\d+", _normalize_name(name))
    return " ".join(word.lstrip("0") for word in words if word not in _CAPTURE_KEYWORDS + _REFERENCE_KEYWORDS)


def _group_names(paths_by_name: dict[str, Path], get_key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in paths_by_name:
        groups[get_key(name)].append(name)
    return groups


def _index_by_name(files: _NamedPaths) -> dict[str, Path]:
    paths_by_name: dict[str, Path] = {}
    for name, path in files:
        if paths_by_name.setdefault(name, path) != path:
            raise ImageError(f"{path} and {paths_by_name[name]} have the same name; remove one of them")
    return paths_by_name


def _get_natural_sort_key(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), _normalize_name(str(path)))
