"""Applying an edit list of several spans, so that the output has one continuous timeline.

An edit list selects the spans of a track's stored media that are presented, and their order and speed.
FFmpeg's demuxer shifts the video of later spans by the reordering delay, repeats audio timestamps and ignores rates.
Each function here takes a stream of a container that was opened with `ignore_editlist`, and seeks in it.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av
from av.container import OutputContainer
from av.filter import Graph

from ..isobmff.edit_list import EditListError, Span

_PREROLL_SECONDS = 1
"""Decoding starts this long before a span, to cover frame reordering and the overlap of audio frames."""
_AUDIO_ENCODERS = {"mp3": "libmp3lame", "opus": "libopus", "ac3": "ac3", "eac3": "eac3", "alac": "alac", "flac": "flac"}
"""PCM also keeps its codec. Any other becomes AAC."""
_MIN_BIT_RATE_PER_CHANNEL = 96_000
_MAX_SILENCE_SECONDS = 3600
_SILENCE_FRAME_SIZE = 4096


def decode_spliced_video(stream: Any, spans: list[Span], frame_interval: Fraction) -> Iterator[av.VideoFrame]:
    """Yield the frames that `spans` present, with their presentation timestamps and durations.

    Args:
        stream: A video stream.
        spans: Its edit list.
        frame_interval: The usual number of seconds between two frames.
    """
    for span in spans:
        for index, frame in enumerate(_select_frames(stream, span, frame_interval)):
            media_time = frame.pts * stream.time_base
            media_end = media_time + (frame.duration * stream.time_base or frame_interval)
            start = span.start if index == 0 else span.map_time(media_time)
            frame.pts = round(start / stream.time_base)
            frame.duration = max(1, round(span.map_time(media_end) / stream.time_base) - frame.pts)
            yield frame


def demux_spliced_subtitles(stream: Any, spans: list[Span]) -> Iterator[av.Packet]:
    """Yield the packets of the subtitle stream `stream` that `spans` present, shortened to each span."""
    for span in spans:
        _seek_before(stream, span)
        for packet in stream.container.demux(stream):
            if not packet.size or packet.pts * stream.time_base >= span.media_end:
                break
            start = round(span.map_time(packet.pts * stream.time_base) / stream.time_base)
            end = round(span.map_time((packet.pts + packet.duration) * stream.time_base) / stream.time_base)
            if end > start:
                packet.pts = start
                packet.dts = start
                packet.duration = end - start
                yield packet


def add_audio_encoder(container: OutputContainer, stream: Any) -> Any:
    """Add a stream to `container` that encodes audio like that of `stream`, and return it.

    Raises:
        ValueError: The container does not support the codec.
    """
    decoder = stream.codec_context
    codec_name = decoder.codec.canonical_name
    encoder_name = codec_name if codec_name.startswith("pcm_") else _AUDIO_ENCODERS.get(codec_name, "aac")
    # Encoders reject a layout that has a channel count and no channel order.
    is_unordered = decoder.layout.name.endswith(" channels")
    layout = f"{decoder.channels}c" if is_unordered else decoder.layout.name
    output: Any = container.add_stream(encoder_name, decoder.sample_rate, layout=layout)
    encoder = output.codec_context
    for sample_format in encoder.codec.audio_formats:
        if sample_format.packed.name == decoder.format.packed.name:
            encoder.format = sample_format
    encoder.bit_rate = max(decoder.bit_rate or 0, _MIN_BIT_RATE_PER_CHANNEL * decoder.channels)
    return output


def encode_spliced_audio(stream: Any, spans: list[Span], output: Any) -> Iterator[av.Packet]:
    """Yield the audio of `stream` that `spans` present, cut at the exact samples and encoded for the stream `output`.

    Copied packets could be cut only at their boundaries, and would click there and drift from the video.

    Raises:
        EditListError: The spans leave more than `_MAX_SILENCE_SECONDS` without audio.
    """
    encoder = output.codec_context
    sample_count = 0
    silent_sample_count = 0

    def encode_frames(frames: Iterator[av.AudioFrame]) -> Iterator[av.Packet]:
        nonlocal sample_count
        for frame in frames:
            frame.pts = sample_count
            frame.time_base = Fraction(1, encoder.sample_rate)
            sample_count += frame.samples
            yield from output.encode(frame)

    for span in spans:
        if span.rate == 0:
            continue
        gap_size = max(0, round(span.start * encoder.sample_rate) - sample_count)
        silent_sample_count += gap_size
        if silent_sample_count > _MAX_SILENCE_SECONDS * encoder.sample_rate:
            raise EditListError(f"leaves over {_MAX_SILENCE_SECONDS} seconds without audio")
        yield from encode_frames(_create_silence(encoder, gap_size))
        span_size = round(span.end * encoder.sample_rate) - sample_count
        if span_size > 0:
            yield from encode_frames(_decode_audio_span(stream, span, encoder, span_size))
    yield from output.encode(None)


def _seek_before(stream: Any, span: Span) -> None:
    stream.container.seek(int(max(0, span.media_start - _PREROLL_SECONDS) / stream.time_base), stream=stream)


def _select_frames(stream: Any, span: Span, frame_interval: Fraction) -> Iterator[av.VideoFrame]:
    """Yield the frames that start in `span`, after the preceding one if that stays visible for a frame interval."""
    _seek_before(stream, span)
    preceding_frame = None
    for frame in stream.container.decode(stream):
        media_time = frame.pts * stream.time_base
        if media_time <= span.media_start:
            preceding_frame = frame
            continue
        has_ended = media_time >= span.media_end
        if preceding_frame is not None:
            is_aligned = preceding_frame.pts * stream.time_base == span.media_start
            if is_aligned or has_ended or media_time - span.media_start >= frame_interval:
                yield preceding_frame
            preceding_frame = None
        if has_ended:
            return
        yield frame
    if preceding_frame is not None:
        media_end = (preceding_frame.pts + preceding_frame.duration) * stream.time_base
        if media_end > span.media_start:
            yield preceding_frame


def _decode_audio_span(stream: Any, span: Span, encoder: Any, max_sample_count: int) -> Iterator[av.AudioFrame]:
    """Yield the audio of `span` in the format of `encoder`. A rate other than 1 changes the pitch too."""
    graph = Graph()
    graph.link_nodes(
        graph.add_abuffer(template=stream),
        graph.add("atrim", start=f"{float(span.media_start):.6f}"),
        graph.add("asetrate", str(max(1, round(encoder.sample_rate * span.rate)))),
        graph.add(
            "aformat",
            sample_fmts=encoder.format.name,
            sample_rates=str(encoder.sample_rate),
            channel_layouts=encoder.layout.name,
        ),
        graph.add("atrim", end_sample=str(max_sample_count)),
        graph.add("abuffersink"),
    ).configure()
    _seek_before(stream, span)
    frames = stream.container.decode(stream)
    while True:
        try:
            frame = graph.pull()
        except av.BlockingIOError:
            graph.push(next(frames, None))
        except av.EOFError:
            return
        else:
            assert isinstance(frame, av.AudioFrame)
            yield frame


def _create_silence(encoder: Any, sample_count: int) -> Iterator[av.AudioFrame]:
    # Unsigned 8-bit samples are centered on 128.
    silent_byte = b"\x80" if encoder.format.bytes == 1 else b"\0"
    for offset in range(0, sample_count, _SILENCE_FRAME_SIZE):
        frame = av.AudioFrame(encoder.format, encoder.layout, min(_SILENCE_FRAME_SIZE, sample_count - offset))
        frame.sample_rate = encoder.sample_rate
        for plane in frame.planes:
            plane.update(silent_byte * plane.buffer_size)
        yield frame
