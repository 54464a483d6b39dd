"""Restoring image, raw and video files and directories of them: the implementation of `underglass restore`.

LiteRT and PyAV are imported only when they are needed, since start-up is most of the time for a single image.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..artifacts.panel import Panel, PanelLike
from ..core.errors import OUT_OF_MEMORY_MESSAGE, DownloadError, ImageError, UnderglassError, is_out_of_memory
from ..core.files import StrPath, ensure_list
from ..core.framing import Framing, Rotation
from ..core.geometry import CropOrigin, Region
from ..core.progress import ProgressCallback
from ..data.encoding_selection import choose_video_encoding
from ..imaging.color.transfer import Encoding
from ..imaging.dng import DngImage
from ..imaging.exif import get_orientation
from ..imaging.image_io import ImageData, encode_image, report_write_errors
from ..imaging.orientation import stack_side_by_side
from ..imaging.raw import Raw, RawFormat
from .inputs import ImageInput, InputKind, choose_input_encoding, get_input_kind, read_image_input
from .output_paths import RestoreJob, get_comparison_path, plan_jobs
from .pipeline import IoPipeline
from .restore_outputs import RestoreOutputs, RestoreResult, get_file_stamp

if TYPE_CHECKING:
    from .restorer import Restorer

_MAX_PIPELINED_COMPARISON_PIXELS = 25_000_000
"""Restoring a larger image while the previous one's comparison is being written would take too much memory."""


@dataclass(frozen=True)
class _Options:
    """The arguments of `restore_files`. The `repr` holds those that determine an output, and is hashed to resume."""

    network: str | None
    faces: bool | None
    raw: RawFormat | None
    white: float | None
    framing: Framing
    encoding: Encoding | None
    compare: bool
    model: StrPath | None = field(repr=False)
    face_models: StrPath | None = field(repr=False)
    threads: int | None = field(repr=False)


def restore_files(
    inputs: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    panel: PanelLike,
    network: str | None = None,
    model: StrPath | None = None,
    faces: bool | None = None,
    face_models: StrPath | None = None,
    raw: RawFormat | None = None,
    white: float | None = None,
    window: CropOrigin | None = None,
    region: Region | None = None,
    encoding: Encoding | None = None,
    rotated: Rotation | None = None,
    mirrored: bool = False,
    compare: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    on_progress: ProgressCallback | None = None,
) -> list[RestoreResult]:
    """Restore images, DNG files, videos, .npy files of packed raw, and directories of them.

    An invalid file does not stop the others. After an interruption, the same call keeps the outputs already written.

    Args:
        inputs: One or several files or directories. Directories are searched recursively.
        output: A directory or, for one input file, a file. A string that ends in a separator is a directory.
        panel: A shipped panel's name, a panel directory or a `Panel`.
        network: The name of one of the panel's networks. By default it depends on the kind of each input.
        model: An exported .tflite file to run instead of `network`.
        faces: Whether to refine faces. By default, in images, if that measured better for the panel.
        face_models: A directory with the face detector's files or their wheel, so that nothing is downloaded.
        raw: The Bayer pattern, black level and white level of .npy files.
        white: The sample value of white in high-bit-depth images and raw files. By default, what each file states.
        window: The sensor column and row of an unscaled crop's top left pixel, or "unknown".
        region: The left, top, width and height of the sensor pixels that a scaled frame shows, or "center".
        encoding: The transfer function of the inputs and outputs. By default it is chosen from each file's tags and
            the panel.
        rotated: How the pixels were rotated after they left the sensor: "cw", "ccw", "180" or "no".
        mirrored: Whether left and right were swapped after that rotation.
        compare: Whether to also write NAME-compare files, with the input and the output side by side.
        overwrite: Whether existing outputs may be replaced. Inputs never are.
        threads: The number of CPU threads for inference. By default, all CPUs.
        on_progress: Called with the completed fraction of the videos and a status. Images are restored before them.

    Returns:
        One result per input file, in order. That of a file that could not be restored has a `fault`.

    Raises:
        UnderglassError: An input is missing, an output exists, or the panel, the model or an option is invalid.
    """
    options = _Options(
        network=network,
        faces=faces,
        raw=raw,
        white=white,
        framing=Framing(window, region, rotated, mirrored),
        encoding=encoding,
        compare=compare,
        model=model,
        face_models=face_models,
        threads=threads,
    )
    plan = plan_jobs([Path(source) for source in ensure_list(inputs)], output, compare)
    panel = Panel.open(panel)
    settings = (options, panel.sha256, _get_model_stamps(panel, model))
    outputs = RestoreOutputs(plan, settings, compare=compare, overwrite=overwrite)

    results = _JobRunner(panel, options, outputs).run_jobs(plan.jobs, on_progress)
    outputs.finish_run(results)
    skipped_by_source = dict(plan.skipped)
    return [replace(result, skipped=tuple(skipped_by_source.pop(result.source, ()))) for result in results]


def _get_model_stamps(panel: Panel, model: StrPath | None) -> list[tuple[str, int, int]]:
    """Return the stamps of all model files that the run may use."""
    paths = sorted(panel.directory.glob("*.tflite"))
    if model is not None:
        paths.insert(0, Path(model))
    return [get_file_stamp(path) for path in paths if path.exists()]


class _DecodedJob(NamedTuple):
    job: RestoreJob
    image: ImageInput | None
    """None if the file could not be read."""


class _JobRunner:
    """Runs the jobs of one `restore_files` call, and collects a result for each."""

    def __init__(self, panel: Panel, options: _Options, outputs: RestoreOutputs) -> None:
        self._panel = panel
        self._options = options
        self._outputs = outputs
        self._restorers: dict[InputKind, Restorer] = {}
        self._results: dict[RestoreJob, RestoreResult] = {}
        self._out_of_memory_jobs: list[RestoreJob] = []

    def run_jobs(self, jobs: list[RestoreJob], on_progress: ProgressCallback | None) -> list[RestoreResult]:
        for job in jobs:
            if result := self._outputs.find_kept_result(job):
                self._results[job] = result
        pending_jobs = [job for job in jobs if job not in self._results]
        image_jobs = [job for job in pending_jobs if get_input_kind(job.source) != "video"]
        video_jobs = [job for job in pending_jobs if get_input_kind(job.source) == "video"]

        self._restore_images(image_jobs, kinds_to_load={get_input_kind(job.source) for job in pending_jobs})
        # Three images are in memory at a time, so one that ran out of memory may succeed on its own.
        if len(image_jobs) > 1:
            for job in list(self._out_of_memory_jobs):
                self._restore_images([job], kinds_to_load=set())

        for index, job in enumerate(video_jobs):
            progress = _VideoProgress(on_progress, job.source.name, index, len(video_jobs))
            with self._record_errors(job):
                self._results[job] = self._outputs.write_job(job, partial(self._restore_video, job, progress))
        return [self._results[job] for job in jobs]

    def _restore_images(self, jobs: list[RestoreJob], kinds_to_load: set[InputKind]) -> None:
        with IoPipeline(map(self._read_image, jobs), self._is_large_comparison) as pipeline:
            # The models load while the first image is decoded.
            self._load_restorers(kinds_to_load)
            for job, image in pipeline:
                if image is not None:
                    with self._record_errors(job, message_prefix=f"{job.source}: "):
                        self._restore_image(job, image, pipeline)

    def _load_restorers(self, kinds: set[InputKind]) -> None:
        from .restorer import create_restorer

        options = self._options
        for kind in sorted(kinds):
            self._restorers[kind] = create_restorer(
                kind,
                self._panel,
                network=options.network,
                model=options.model,
                faces=options.faces,
                threads=options.threads,
                face_models=options.face_models,
            )

    def _read_image(self, job: RestoreJob) -> _DecodedJob:
        image = None
        with self._record_errors(job):
            image = read_image_input(job.source, self._options.raw, self._options.white)
        return _DecodedJob(job, image)

    def _is_large_comparison(self, decoded_job: _DecodedJob) -> bool:
        if not self._options.compare or decoded_job.image is None:
            return False
        return decoded_job.image.size.pixel_count > _MAX_PIPELINED_COMPARISON_PIXELS

    def _restore_image(self, job: RestoreJob, image: ImageInput, pipeline: IoPipeline[_DecodedJob]) -> None:
        options = self._options
        choice = choose_input_encoding(self._panel, image, options.encoding)
        restorer = self._restorers[get_input_kind(job.source)]
        frame = restorer.restore_image(image, framing=options.framing, encoding=choice.encoding)
        result = RestoreResult(
            job.source,
            job.output,
            frame.sensor_roi,
            faces=len(frame.faces),
            skipped_faces=frame.skipped_faces,
            rotated=frame.rotation,
            encoding=choice.encoding,
            encoding_reason=choice.reason,
        )
        restored = _create_output_image(image, frame.pixels)
        # Without a comparison, the input's pixels are freed before the output is written.
        pipeline.submit_write(self._write_image, job, result, restored, image if options.compare else None)

    def _write_image(
        self, job: RestoreJob, result: RestoreResult, restored: ImageData, compared_input: ImageInput | None
    ) -> None:
        with self._record_errors(job):
            self._results[job] = self._outputs.write_job(
                job, partial(_encode_outputs, result, restored, compared_input)
            )

    def _restore_video(self, job: RestoreJob, progress: "_VideoProgress", temporary_path: Path) -> RestoreResult:
        from ..imaging.video.reader import VideoReader
        from .video.restore import restore_video

        options = self._options
        with VideoReader(job.source) as reader:
            transfer_code = reader.transfer_characteristics
        try:
            choice = choose_video_encoding(self._panel, transfer_code, options.encoding)
        except ImageError as error:
            raise ImageError(f"{job.source}: {error}") from error
        framing = options.framing.with_video_defaults()
        restore_frame = partial(self._restorers["video"].restore_image, framing=framing, encoding=choice.encoding)
        video = restore_video(job.source, temporary_path, restore_frame, options.compare, progress.report_frame)
        return RestoreResult(
            job.source,
            job.output,
            video.sensor_roi,
            rotated=video.rotation,
            left_out=video.dropped_content,
            clip=video.stats,
            encoding=choice.encoding,
            encoding_reason=choice.reason,
        )

    @contextmanager
    def _record_errors(self, job: RestoreJob, message_prefix: str = "") -> Iterator[None]:
        """Store an error that concerns only `job` as its result. Any other error ends the run."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self._out_of_memory_jobs.append(job)
                message = f"{job.source}: {OUT_OF_MEMORY_MESSAGE}"
            elif isinstance(error, UnderglassError) and not isinstance(error, DownloadError):
                message = f"{message_prefix}{error}"
            else:
                raise
            self._results[job] = RestoreResult(job.source, job.output, fault=message)


@dataclass(frozen=True)
class _VideoProgress:
    """Reports one video's frames as a fraction of all videos of the run."""

    on_progress: ProgressCallback | None
    file_name: str
    video_index: int
    video_count: int

    def report_frame(self, frame_number: int, frame_count: int) -> None:
        if self.on_progress:
            fraction = (self.video_index + frame_number / frame_count) / self.video_count
            self.on_progress(fraction, f"{self.file_name}, frame {frame_number} of {frame_count}")


def _create_output_image(image: ImageInput, restored_pixels: np.ndarray) -> ImageData:
    if isinstance(image, Raw):
        return ImageData(restored_pixels)
    if isinstance(image, DngImage):
        return image.create_output(restored_pixels)
    return replace(image, pixels=restored_pixels)


def _encode_outputs(
    result: RestoreResult, restored: ImageData, compared_input: ImageInput | None, temporary_path: Path
) -> RestoreResult:
    """Encode `restored` and any comparison, and return `result` with the content that the format dropped."""
    with report_write_errors(result.output):
        dropped_content = encode_image(temporary_path, restored)
    if compared_input is not None:
        capture = compared_input.pixels if isinstance(compared_input, ImageData) else compared_input.to_rgb()
        comparison = stack_side_by_side(capture, restored.pixels, get_orientation(restored.metadata))
        with report_write_errors(get_comparison_path(result.output)):
            encode_image(get_comparison_path(temporary_path), replace(restored, pixels=comparison, alpha=None))
    return replace(result, left_out=restored.dropped_content + dropped_content)
