"""Restoring a video file frame by frame. Decoding and encoding overlap inference, with three frames in memory."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...core.errors import DownloadError, ImageError, UnderglassError
from ...core.framing import Rotation
from ...core.geometry import SensorRoi
from ...imaging.image_io import ImageData
from ...imaging.orientation import stack_side_by_side
from ...imaging.video.reader import VideoFrame, VideoReader
from ...imaging.video.writer import VideoWriter, open_video_writer
from ..output_paths import get_comparison_path
from ..pipeline import IoPipeline
from ..restorer import RestoredFrame
from .deflicker import Deflicker
from .temporal_stats import TemporalStats, TemporalStatsAccumulator


class RestoredVideo(NamedTuple):
    """The result of `restore_video`.

    Attributes:
        sensor_roi: The part of the sensor that the frames show.
        rotation: The rotation of the stored frames relative to the sensor.
        stats: The temporal noise and flicker.
        dropped_content: Descriptions of the streams and metadata that the output lacks.
    """

    sensor_roi: SensorRoi
    rotation: Rotation
    stats: TemporalStats
    dropped_content: tuple[str, ...]


def restore_video(
    source: Path,
    output: Path,
    restore_frame: Callable[[ImageData], RestoredFrame],
    compare: bool,
    on_frame: Callable[[int, int], None],
) -> RestoredVideo:
    """Restore and deflicker a video, and copy its other streams and its metadata.

    Args:
        source: The input video.
        output: The output video. Its suffix selects the container.
        restore_frame: Restores one frame.
        compare: Whether to also write a side-by-side video to `get_comparison_path(output)`.
        on_frame: Called with the number of restored frames and the total number.

    Raises:
        UnderglassError: `source` cannot be decoded or restored, or `output` cannot be written.
    """
    with ExitStack() as stack:
        reader = stack.enter_context(VideoReader(source))
        comparison_writer = None
        if compare:
            comparison_path = get_comparison_path(output)
            comparison_writer = stack.enter_context(open_video_writer(comparison_path, reader, is_comparison=True))
        writer = stack.enter_context(open_video_writer(output, reader))
        sink = _FrameSink(reader, writer, comparison_writer)

        frame_count = 0
        with IoPipeline(reader) as pipeline:
            for frame in pipeline:
                try:
                    restored = restore_frame(frame.image)
                except DownloadError:
                    raise
                except UnderglassError as error:
                    raise ImageError(f"{source}: {error}") from error
                pipeline.submit_write(sink.write_frame, frame, restored.pixels)
                frame_count += 1
                on_frame(frame_count, max(frame_count, reader.frame_count))
        # The frame count of a spliced video is an estimate.
        if frame_count < reader.frame_count:
            on_frame(frame_count, frame_count)
    # `VideoReader` rejects a video without frames, so `restored` is set.
    return RestoredVideo(restored.sensor_roi, restored.rotation, sink.stats.compute_stats(), writer.dropped_content)


class _FrameSink:
    """Deflickers, measures and encodes the restored frames, in order."""

    def __init__(self, reader: VideoReader, writer: VideoWriter, comparison_writer: VideoWriter | None) -> None:
        self.stats = TemporalStatsAccumulator()
        self._deflicker = Deflicker()
        self._reader = reader
        self._writer = writer
        self._comparison_writer = comparison_writer

    def write_frame(self, frame: VideoFrame, restored: np.ndarray) -> None:
        capture = frame.image.pixels
        restored = self._deflicker(capture, restored)
        self.stats.add_frame(capture, restored)
        self._writer.write_frame(frame, restored)
        if self._comparison_writer:
            reader = self._reader
            comparison = stack_side_by_side(
                reader.crop_to_aperture(capture), reader.crop_to_aperture(restored), reader.orientation
            )
            self._comparison_writer.write_frame(frame, comparison)
