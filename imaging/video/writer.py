"""Writing a copy of a source video that has new frames, and keeps the source's other streams and metadata.

Between MP4, MOV and 3GP files, metadata boxes are copied byte for byte after muxing. In every other case metadata goes
through FFmpeg's string tags. The output is then compared with the source, to report the content that it dropped.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Disposition

from ...core.errors import OutputError
from ...core.files import write_atomically
from ..isobmff.box_copier import copy_boxes, create_placeholder_tags, select_copied_boxes
from ..isobmff.movie import OptionalBox
from .dropped_content import (
    describe_dropped_boxes,
    describe_dropped_side_data,
    describe_dropped_tags,
    list_side_data,
    read_typed_keys,
    remove_stale_tags,
    summarize_descriptions,
)
from .encoder import VideoEncoder
from .formats import ISO_FORMATS, VIDEO_FORMATS
from .reader import VideoFrame, VideoReader, open_video
from .stream_copier import StreamCopier

_STANDARD_MP4_TAGS = frozenset(
    {"title", "artist", "album", "comment", "copyright", "date", "description", "genre", "creation_time"}
)
"""The tags for which MP4 has a dedicated box."""
_MOVIE_TIMESCALE = 90_000


@contextmanager
def open_video_writer(path: Path, source: VideoReader, is_comparison: bool = False) -> Iterator["VideoWriter"]:
    """Yield a writer of a video file, which is created atomically when the block ends without an error.

    Args:
        path: The output file. Its suffix selects the container.
        source: The video whose other streams and metadata are copied.
        is_comparison: Whether the frames are side-by-side comparisons, to which the source's boxes do not apply.

    Raises:
        OutputError: The file cannot be written, or its container cannot hold the source's audio.
    """
    try:
        with write_atomically(path) as temporary_path:
            with ExitStack() as exit_stack:
                writer = VideoWriter(path, temporary_path, source, is_comparison, exit_stack)
                yield writer
                writer.finish_streams()
            writer.finalize_metadata()
    except (av.FFmpegError, OSError) as error:
        raise OutputError(f"{path} cannot be written: {error.strerror or error}") from error


class VideoWriter:
    """Encodes frames and interleaves the source's other streams with them. Create it with `open_video_writer`.

    Attributes:
        dropped_content: A description of each part of the source that the output lacks. It is set when the block of
            `open_video_writer` ends.
    """

    def __init__(
        self, path: Path, temporary_path: Path, source: VideoReader, is_comparison: bool, exit_stack: ExitStack
    ) -> None:
        self.dropped_content: tuple[str, ...] = ()
        self._temporary_path = temporary_path
        self._source = source
        format_name = VIDEO_FORMATS[path.suffix.lower()]
        self._copies_boxes = source.movie is not None and format_name in ISO_FORMATS and not is_comparison

        tags = {} if self._copies_boxes else _convert_container_tags(source)
        muxer_options = _get_muxer_options(format_name, tags)
        container: OutputContainer = exit_stack.enter_context(
            av.open(f"file:{temporary_path}", "w", format_name, container_options=muxer_options)
        )
        self._encoder = VideoEncoder(container, source)
        self._stream_copier = StreamCopier(container, path, source, exit_stack)
        source_streams = [source.stream, *self._stream_copier.copied_streams]
        self._track_ids = [stream.id for stream in source_streams]
        self._source_tags = [tags, *(dict(stream.metadata) for stream in source_streams)]

        self._copied_boxes: list[OptionalBox] = []
        if source.movie and self._copies_boxes:
            self._copied_boxes = select_copied_boxes(source.path, source.movie, self._track_ids)
            tags = create_placeholder_tags(self._copied_boxes, len(self._track_ids))
        container.metadata.update(tags)
        # The streams cannot be inspected after `exit_stack` has closed their container.
        self._dropped_stream_descriptions = list(self._describe_dropped_streams())
        keeps_aperture = any(box.node.type == b"clap" for box in self._copied_boxes)
        self._crops_frames = source.aperture is not None and not keeps_aperture and not is_comparison

    def write_frame(self, frame: VideoFrame, pixels: np.ndarray) -> None:
        """Write the next frame, and the packets of the other streams up to its time.

        Args:
            frame: The source frame, which gives the timestamp and the duration.
            pixels: (H, W, 3) RGB with the dtype of the source frame.
        """
        if self._crops_frames:
            pixels = self._source.crop_to_aperture(pixels)
        self._encoder.encode_frame(frame, pixels)
        self._stream_copier.copy_packets(frame.pts * self._source.time_base)

    def finish_streams(self) -> None:
        """Write the buffered frames and the remaining packets of the other streams."""
        self._encoder.flush_frames()
        self._stream_copier.copy_packets(inf)

    def finalize_metadata(self) -> None:
        """Copy the source's boxes into the closed file, then compare the two files and set `dropped_content`."""
        source = self._source
        if source.movie and self._copies_boxes:
            copy_boxes(source.path, source.movie, self._copied_boxes, self._track_ids, self._temporary_path)
        with open_video(self._temporary_path) as output:
            self.dropped_content = summarize_descriptions(self._describe_dropped_content(output))

    def _describe_dropped_streams(self) -> Iterator[str]:
        if self._stream_copier.drops_chapters:
            yield "its chapters"
        # FFmpeg presents the cover art in an item list as a stream.
        keeps_cover = any(box.node.find_first(b"ilst", b"covr") for box in self._copied_boxes)
        for stream in self._stream_copier.dropped_streams:
            if not (keeps_cover and stream.disposition == Disposition.attached_pic):
                yield f"its {stream.type} stream {stream.index}"

    def _describe_dropped_content(self, output: InputContainer) -> Iterator[str]:
        source = self._source
        yield from self._dropped_stream_descriptions
        if any(component.is_alpha for component in source.first_frame.format.components):
            yield "its alpha"
        if self._crops_frames:
            yield "the border outside its clean aperture"
        if source.first_frame.interlaced_frame:
            yield "its interlacing flag"
        yield from describe_dropped_side_data(source.side_data_names, list_side_data(output.streams.video[0]))
        if source.movie:
            yield from describe_dropped_boxes(source.path, source.movie, self._track_ids, self._copied_boxes, output)
        if not self._copies_boxes:
            yield from describe_dropped_tags(self._source_tags, output)


def _convert_container_tags(source: VideoReader) -> dict[str, str]:
    """Return the container tags of `source`, without those whose values FFmpeg misreads."""
    tags = remove_stale_tags(source.container.metadata)
    if source.movie:
        for key in read_typed_keys(source.path, source.movie):
            if not key.is_convertible:
                tags.pop(key.name, None)
    # FFmpeg joins the header's time and a key of the same name with a semicolon, which no muxer parses.
    if "creation_time" in tags:
        tags["creation_time"] = tags["creation_time"].partition(";")[0]
    return tags


def _get_muxer_options(format_name: str, tags: dict[str, str]) -> dict[str, str]:
    if format_name not in ISO_FORMATS:
        return {"avoid_negative_ts": "disabled"}
    flags = "+faststart"
    # Any other tag needs QuickTime's keyed metadata, which fewer programs read.
    if any(key.lower() not in _STANDARD_MP4_TAGS and not key.startswith("location") for key in tags):
        flags += "+use_metadata_tags"
    return {"movflags": flags, "movie_timescale": str(_MOVIE_TIMESCALE)}
