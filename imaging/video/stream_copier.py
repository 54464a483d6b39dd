"""Copying the audio, subtitles, attachments and chapters of a source video into an output container.

Packets are copied without decoding, unless the stream needs splicing: its edit list is applied by `splicing`.
"""

import heapq
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from io import BytesIO
from math import inf
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer, OutputContainer

from ...core.errors import OutputError
from ..isobmff.edit_list import is_spliced
from .dropped_content import remove_stale_tags
from .formats import ISO_FORMATS, VIDEO_FORMATS
from .reader import VideoReader, open_video
from .splicing import add_audio_encoder, demux_spliced_subtitles, encode_spliced_audio

_MAX_CODEC_DELAY_SECONDS = 0.1
"""An edit list that skips more at the start is a trim. AAC encoders add about 2100 samples."""


class StreamCopier:
    """Adds the source's other streams to an output container, and copies their packets in step with the video.

    It opens the source file again, so it can run in another thread than the reader.

    Args:
        container: The output.
        output_path: The output's final path, whose suffix gives its format.
        source: The video to copy from.
        exit_stack: Closes the files that the copier opens.

    Attributes:
        copied_streams: The source streams that the output has, in its order.
        dropped_streams: The source streams that the container cannot store.
        drops_chapters: Whether the chapters are dropped, because splicing invalidates their times.

    Raises:
        OutputError: The container cannot store the source's audio.
    """

    def __init__(
        self, container: OutputContainer, output_path: Path, source: VideoReader, exit_stack: ExitStack
    ) -> None:
        self.copied_streams: list[Any] = []
        self.dropped_streams: list[Any] = []
        self._container = container
        self._output_path = output_path
        self._format_name = VIDEO_FORMATS[output_path.suffix.lower()]
        self._source = source
        self._exit_stack = exit_stack
        self._copied_seconds: Fraction | float = -inf

        input_container = exit_stack.enter_context(open_video(source.path))
        movie = source.movie
        self.drops_chapters = movie is not None and not movie.chapter_track_ids.isdisjoint(movie.spliced_track_ids)
        if not self.drops_chapters:
            container.set_chapters(input_container.chapters())
        self._packets = self._add_streams(input_container)

    def copy_packets(self, end_seconds: Fraction | float) -> None:
        """Write the pending packets, up to and including the first one that is later than `end_seconds`."""
        while self._copied_seconds <= end_seconds:
            with self._source.translate_errors():
                packet = next(self._packets, None)
            if packet is None:
                return
            self._copied_seconds = _get_packet_time(packet)
            self._container.mux(packet)

    def _add_streams(self, input_container: InputContainer) -> Iterator[av.Packet]:
        """Add the streams that the container can store, and return their packets in time order."""
        source = self._source
        chapter_track_ids = source.movie.chapter_track_ids if source.movie else frozenset()
        output_by_index = {}
        spliced_packets = []
        for stream in input_container.streams:
            # The muxer writes timecode and chapter tracks from the video's tag and the chapter list.
            is_regenerated = stream.type == "data" and ("timecode" in stream.metadata or stream.id in chapter_track_ids)
            if stream.index == source.stream.index or is_regenerated:
                continue
            needs_splicing = self._should_splice(stream)
            output_stream = self._add_stream(stream, needs_splicing)
            if output_stream is None:
                self.dropped_streams.append(stream)
                continue
            self.copied_streams.append(stream)
            if needs_splicing:
                spliced_packets.append(self._iterate_spliced_packets(stream, output_stream))
            else:
                output_by_index[stream.index] = output_stream
        packets: Iterator[av.Packet] = iter(())
        if output_by_index:
            packets = input_container.demux([input_container.streams[index] for index in output_by_index])
        return heapq.merge(_assign_streams(packets, output_by_index), *spliced_packets, key=_get_packet_time)

    def _should_splice(self, stream: Any) -> bool:
        spans = self._source.get_spans(stream.id)
        # Matroska has no edit list to hide trimmed samples, and not every player skips them as codec delay.
        is_trimmed = any(span.media_start > _MAX_CODEC_DELAY_SECONDS for span in spans)
        return is_spliced(spans) or (is_trimmed and self._format_name not in ISO_FORMATS)

    def _add_stream(self, stream: Any, needs_splicing: bool) -> Any:
        """Add and return the output stream for `stream`, or return None if it is dropped."""
        is_attachment = stream.type == "attachment" and self._format_name == "matroska"
        if not is_attachment and (stream.type not in ("audio", "subtitle") or stream.codec_context is None):
            return None
        try:
            if needs_splicing and stream.type == "audio":
                output_stream = add_audio_encoder(self._container, stream)
            else:
                output_stream = self._container.add_stream_from_template(stream)
        except ValueError:
            if stream.type != "audio":
                return None
            suffix = _find_supporting_suffix(stream.name)
            remedy = f"use the output suffix {suffix}" if suffix else "convert the audio to AAC first"
            raise OutputError(
                f"{self._output_path} cannot hold the {stream.name} audio of {self._source.path}; {remedy}"
            ) from None
        output_stream.metadata.update(remove_stale_tags(stream.metadata))
        output_stream.disposition = stream.disposition
        return output_stream

    def _iterate_spliced_packets(self, stream: Any, output_stream: Any) -> Iterator[av.Packet]:
        # Splicing seeks, so each stream needs its own container.
        unedited_container = self._exit_stack.enter_context(open_video(self._source.path, ignore_edit_lists=True))
        unedited_stream = unedited_container.streams[stream.index]
        spans = self._source.get_spans(stream.id)
        if stream.type == "audio":
            return encode_spliced_audio(unedited_stream, spans, output_stream)
        return _assign_streams(demux_spliced_subtitles(unedited_stream, spans), {stream.index: output_stream})


def _find_supporting_suffix(codec_name: str) -> str | None:
    """Return the suffix of a container that supports the codec `codec_name`, or None."""
    for suffix in (".mkv", ".mov"):
        with av.open(BytesIO(), "w", VIDEO_FORMATS[suffix]) as container:
            if codec_name in container.supported_codecs:
                return suffix
    return None


def _get_packet_time(packet: av.Packet) -> Fraction:
    return (packet.pts or 0) * packet.time_base


def _assign_streams(packets: Iterator[av.Packet], output_by_index: dict[int, Any]) -> Iterator[av.Packet]:
    """Yield the packets that have data, each assigned to the output stream for its input stream's index."""
    for packet in packets:
        if packet.size:
            packet.stream = output_by_index[packet.stream_index]
            yield packet
