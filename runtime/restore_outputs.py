"""The results of `restore_files`, and the writing of its output files.

Each output is written atomically, replaces an existing file only with `--overwrite`, and is recorded in a journal so
that an interrupted run can resume.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ..core.errors import OutputError, UnderglassError
from ..core.files import check_output_path, hash_name, remove_stale_files, write_atomically
from ..core.framing import Rotation
from ..core.geometry import SensorRoi
from ..imaging.color.transfer import Encoding
from .output_paths import RestoreJob, RestorePlan, get_comparison_path, get_output_paths
from .restore_journal import RestoreJournal
from .video.temporal_stats import TemporalStats


@dataclass(frozen=True)
class RestoreResult:
    """The result for one input file. The field names are the keys of `restore --json`.

    Attributes:
        source: The input file.
        output: The output file.
        placement: The part of the sensor that the frame shows. None if the file was not restored.
        fault: The error message if the file was not restored, or else None.
        faces: The number of faces that were refined in an image. 0 for a video.
        rotated: The rotation that was undone for inference and then applied again.
        left_out: Descriptions of the content of `source` that `output` lacks, such as metadata or streams.
        clip: For a video, its temporal noise and flicker.
        encoding: The transfer function in which the pixel values were read and written.
        encoding_reason: Why that one was chosen.
        kept: Whether an interrupted run of the same command had already written the output.
        skipped: In the first result of each input directory, the files in that directory that are not inputs.
        skipped_faces: A message for each face that was not refined, with the reason.
    """

    source: Path
    output: Path
    placement: SensorRoi | None = None
    fault: str | None = None
    faces: int = 0
    rotated: Rotation = "no"
    left_out: tuple[str, ...] = ()
    clip: TemporalStats | None = None
    encoding: Encoding | None = None
    encoding_reason: str | None = None
    kept: bool = False
    skipped: tuple[Path, ...] = ()
    skipped_faces: tuple[str, ...] = ()


class RestoreOutputs:
    """Writes the output files of one run. Creating it checks their paths and removes killed runs' temporary files.

    Args:
        plan: The run's jobs.
        settings: A value whose `repr` holds everything, except for the input file, that determines an output.
        compare: Whether each job also writes a comparison file.
        overwrite: Whether existing files may be replaced.

    Raises:
        OutputError: An output exists, `overwrite` is false, and no interrupted run of the same command wrote it.
    """

    def __init__(self, plan: RestorePlan, settings: object, *, compare: bool, overwrite: bool) -> None:
        self._compare = compare
        self._overwrite = overwrite
        self._journal = RestoreJournal(plan.output_directory)
        self._is_resumable = len(plan.jobs) > 1
        self._fingerprints = {job: hash_name(repr((settings, get_file_stamp(job.source)))) for job in plan.jobs}
        for job in plan.jobs:
            for path in get_output_paths(job.output, compare):
                check_output_path(path, self._can_replace(job, path))
        for directory in {plan.output_directory, *(job.output.parent for job in plan.jobs)}:
            remove_stale_files(directory)

    def find_kept_result(self, job: RestoreJob) -> RestoreResult | None:
        """Return the result of `job` if an interrupted run of the same command wrote all its outputs, or else None."""
        paths = get_output_paths(job.output, self._compare)
        records = [self._journal.find_result(path, self._fingerprints[job]) for path in paths]
        if not all(records):
            return None
        result = msgspec.convert(records[0], RestoreResult, dec_hook=lambda _, name: Path(name))
        return replace(result, source=job.source, output=job.output, kept=True)

    def write_job(self, job: RestoreJob, write: Callable[[Path], RestoreResult]) -> RestoreResult:
        """Write the outputs of `job` atomically, and return the result of `write`.

        Args:
            job: A job of the plan.
            write: Writes the output to the temporary path that it is given, and any comparison to that path's
                `get_comparison_path`.

        Raises:
            OutputError: An output cannot be written, or has appeared since the run began and may not be replaced.
        """
        try:
            with ExitStack() as stack:
                temporary_paths = {
                    path: stack.enter_context(write_atomically(path, overwrite=self._can_replace(job, path)))
                    for path in get_output_paths(job.output, self._compare)
                }
                temporary_path = temporary_paths[job.output]
                try:
                    result = write(temporary_path)
                except UnderglassError as error:
                    # The video writer's messages name the path that it was given, which is in the staging directory.
                    error.args = (str(error).replace(f"{temporary_path.parent.name}/", ""),)
                    raise
                if self._compare:
                    get_comparison_path(temporary_path).replace(temporary_paths[get_comparison_path(job.output)])
                if self._is_resumable:
                    # The paths are omitted, since JSON holds only names that are UTF-8.
                    record = msgspec.to_builtins(replace(result, source=Path(), output=Path()), enc_hook=str)
                    self._journal.add_outputs(temporary_paths, self._fingerprints[job], record)
        except OSError as error:
            raise OutputError(f"{job.output} cannot be written: {error.strerror or error}") from error
        return result

    def finish_run(self, results: Iterable[RestoreResult]) -> None:
        """Remove the successful `results` from the journal, so that repeating the command needs `--overwrite`."""
        written_paths: list[Path] = []
        for result in results:
            if not result.fault:
                written_paths += get_output_paths(result.output, self._compare)
        self._journal.remove_outputs(written_paths)

    def _can_replace(self, job: RestoreJob, path: Path) -> bool:
        return self._overwrite or self._journal.find_result(path, self._fingerprints[job]) is not None


def get_file_stamp(path: Path) -> tuple[str, int, int]:
    """Return the resolved path, size and modification time of `path`. One changes if it is edited or replaced."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns
