"""Planning a `restore` run: finding its input files, and giving each a distinct output path.

With `--compare`, each output also has a *comparison* file, which shows the input and the output side by side.
"""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ..core.errors import ImageError, OutputError
from ..core.files import StrPath, hash_name, normalize_name
from ..imaging.dng import is_dng_path
from ..imaging.image_io import is_image_path
from ..imaging.npy import is_npy_path
from ..imaging.video.formats import is_video_path
from .directory_scan import DirectoryScan, scan_directory
from .inputs import get_input_kind

_MAX_NAME_BYTES = 255
_NAME_HASH_LENGTH = 8
_DEFAULT_OUTPUT_SUFFIX = ".png"


class RestoreJob(NamedTuple):
    """One input file, `source`, and the path of its `output`."""

    source: Path
    output: Path


class RestorePlan(NamedTuple):
    """The work of one run.

    Attributes:
        jobs: One job per input file, in the order of the sources.
        output_directory: The directory that contains all outputs, some perhaps in subdirectories.
        skipped: The skipped files of each input directory, by the first input file in it.
    """

    jobs: list[RestoreJob]
    output_directory: Path
    skipped: dict[Path, list[Path]]


def get_comparison_path(output: Path) -> Path:
    """Return the path of the comparison file that belongs to `output`."""
    return _join_name(output.parent, output.stem, f"-compare{output.suffix}")


def get_output_paths(output: Path, compare: bool) -> tuple[Path, ...]:
    """Return `output` and, if `compare` is true, its comparison file."""
    return (output, get_comparison_path(output)) if compare else (output,)


def plan_jobs(sources: list[Path], output: StrPath, compare: bool) -> RestorePlan:
    """Find the input files and name their outputs. Nothing is written.

    Args:
        sources: Files and directories.
        output: A directory or, for one source file, an image or video path. A string that ends in a separator is
            always a directory.
        compare: Whether comparison files are written, whose names must be distinct too.

    Raises:
        ImageError: A source is missing, or there is no input file.
        OutputError: `output` does not suit the sources, or an output is an input.
    """
    for source in sources:
        if not source.exists():
            raise ImageError(f"{source}: no such file or directory")
    output_path = Path(output)
    is_directory = output_path.is_dir() or os.fspath(output).endswith((os.sep, f"{os.sep}."))
    if not is_directory and (is_image_path(output_path) or is_video_path(output_path)):
        plan = _plan_single_file(sources, output_path)
    else:
        _check_output_directory(output_path, is_directory)
        plan = _plan_directory(sources, output_path, compare)
    _check_inputs_are_not_outputs(plan.jobs, compare)
    return plan


def _plan_single_file(sources: list[Path], output: Path) -> RestorePlan:
    if len(sources) != 1 or sources[0].is_dir():
        raise OutputError(f"the output {output} is a single file; for several inputs, name a directory")
    (source,) = sources
    if is_video_path(source) != is_video_path(output):
        expected = "a video" if is_video_path(source) else "an image"
        raise OutputError(
            f"the {get_input_kind(source)} file {source} cannot be restored to {output}; expected {expected} suffix"
        )
    return RestorePlan([RestoreJob(source, output)], output.parent, skipped={})


def _check_output_directory(output: Path, is_directory: bool) -> None:
    has_file_suffix = output.suffix[1:].isalpha()
    if output.is_file() or (has_file_suffix and not is_directory):
        remedy = "" if output.exists() else f"; for a directory, write {output}{os.sep}"
        raise OutputError(
            f"the output {output} is neither a directory nor a PNG, JPEG, HEIC, AVIF, WebP, TIFF, BMP, MP4, MOV, 3GP, "
            f"MKV or WebM file name{remedy}"
        )


def _plan_directory(sources: list[Path], output_directory: Path, compare: bool) -> RestorePlan:
    if not sources:
        raise ImageError("inputs is empty; expected at least one image, video or directory")
    jobs = []
    skipped = {}
    for source in sources:
        if source.is_dir():
            scan = _scan_source_directory(source, output_directory)
            skipped[scan.inputs[0]] = scan.skipped
            for path in scan.inputs:
                jobs.append(RestoreJob(path, _with_output_suffix(output_directory / path.relative_to(source))))
        else:
            jobs.append(RestoreJob(source, _with_output_suffix(output_directory / source.name)))
    distinct_jobs = list({(job.source.resolve(), job.output): job for job in jobs}.values())
    return RestorePlan(_rename_colliding_outputs(distinct_jobs, compare), output_directory, skipped)


def _scan_source_directory(source: Path, output_directory: Path) -> DirectoryScan:
    # An output directory inside the input holds results, which must not be restored a second time.
    is_nested = source.resolve() in output_directory.resolve().parents
    scan = scan_directory(source, output_directory if is_nested else None)
    if not scan.inputs:
        suffixes = ", ".join(sorted({path.suffix.lower() or path.name for path in scan.skipped}))
        skipped_note = f"; its {len(scan.skipped)} other files ({suffixes}) are skipped" if scan.skipped else ""
        raise ImageError(f"{source} contains no images or videos{skipped_note}")
    return scan


def _with_output_suffix(path: Path) -> Path:
    """Return `path` with the suffix of a format that can be written."""
    if is_npy_path(path) or is_dng_path(path):
        return path.with_suffix(_DEFAULT_OUTPUT_SUFFIX)
    if is_image_path(path) or is_video_path(path):
        return path
    return _join_name(path.parent, path.name, _DEFAULT_OUTPUT_SUFFIX)


def _join_name(directory: Path, stem: str, ending: str) -> Path:
    """Join `stem` and `ending`. If the name would be too long, a hash of `stem` replaces the end of `stem`."""
    if len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
        ending = f"~{hash_name(stem)[:_NAME_HASH_LENGTH]}{ending}"
        while stem and len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
            stem = stem[:-1]
    return directory / (stem + ending)


def _rename_colliding_outputs(jobs: list[RestoreJob], compare: bool) -> list[RestoreJob]:
    """Of the jobs whose output names collide, the first keeps its name and the others get an unused number."""
    reserved_names: set[str] = set()
    colliding_indices = []
    # The result of a.png keeps its name, although that of a.dng would have it too and is sorted first.
    for index, job in sorted(enumerate(jobs), key=lambda item: is_dng_path(item[1].source)):
        if not _try_reserve_names(reserved_names, job.output, compare):
            colliding_indices.append(index)

    renamed_jobs = list(jobs)
    # One iterator per name, so that many collisions of the same name do not each count up from 2.
    numbered_paths = {job.output: _iterate_numbered_paths(job.output) for job in jobs}
    for index in colliding_indices:
        source, output = jobs[index]
        for candidate in numbered_paths[output]:
            if _try_reserve_names(reserved_names, candidate, compare):
                renamed_jobs[index] = RestoreJob(source, candidate)
                break
    return renamed_jobs


def _iterate_numbered_paths(path: Path) -> Iterator[Path]:
    for number in count(2):
        yield _join_name(path.parent, path.stem, f"-{number}{path.suffix}")


def _try_reserve_names(reserved_names: set[str], output: Path, compare: bool) -> bool:
    """Add the names of `output` and its comparison to `reserved_names`, or return False if one is there already."""
    names = {normalize_name(str(path)) for path in get_output_paths(output, compare)}
    if not reserved_names.isdisjoint(names):
        return False
    reserved_names.update(names)
    return True


def _check_inputs_are_not_outputs(jobs: list[RestoreJob], compare: bool) -> None:
    input_ids = {_get_file_id(job.source) for job in jobs}
    for job in jobs:
        for path in get_output_paths(job.output, compare):
            if path.exists() and _get_file_id(path) in input_ids:
                raise OutputError(f"{path} is an input, and inputs are never overwritten; name another output")


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return a value that is the same for each name and link of a file."""
    status = path.stat()
    return status.st_dev, status.st_ino
