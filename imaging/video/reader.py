"""Decoding a video file to RGB frames.

Frames are returned as stored: the rotation and the clean aperture (the region that players display) are reported but
not applied. An edit list is applied. Codes for color properties are those of ITU-T H.273.
"""

import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.rational import AVRational
from av.stream import Disposition
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from ...core.errors import ImageError
from ...core.geometry import MAX_FRAME_PIXELS
from ..codecs.base import TOO_LARGE_MESSAGE
from ..image_io import ImageData
from ..isobmff.boxes import InvalidBoxError
from ..isobmff.edit_list import EditListError, Span, is_spliced
from ..isobmff.movie import read_movie
from ..orientation import find_orientation
from .dropped_content import list_side_data
from .splicing import decode_spliced_video

ACCURATE_INTERPOLATION = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
"""The swscale flags for conversions between YUV and RGB. The default flags darken a frame by one code value."""

_LOCAL_FILE_OPTIONS = {"protocol_whitelist": "file", "format_whitelist": "mov,matroska"}
"""Without these, FFmpeg would open every URL in a playlist that has a video's suffix."""
_DEFAULT_TIME_BASE = Fraction(1, 1000)
_DEFAULT_FRAME_RATE = Fraction(30)
_DURATION_TOLERANCE_SECONDS = 0.25
"""The packets of a complete file may end this long before its stated duration."""

_RGB_MATRIX = 0
_BT709_MATRIX = 1
_UNSPECIFIED_MATRIX = 2
_BT601_MATRIX = 6
_MIN_HD_WIDTH = 1280
_MAX_SD_HEIGHT = 576
_UNSPECIFIED_CODES = (0, 2, 3)
"""The codes for color primaries and transfer characteristics that are unspecified or reserved."""
_PQ_TRANSFER = 16
_HLG_TRANSFER = 18
_HDR_TRANSFER_NAMES = {_PQ_TRANSFER: "PQ (smpte2084)", _HLG_TRANSFER: "HLG (arib-std-b67)"}
_DOLBY_VISION_PQ_PROFILE = b"\5"
"""Dolby Vision profile 5 is always PQ, and leaves the transfer characteristics unspecified."""

_INVALID_FILE_MESSAGE = "is truncated or damaged, or is not an MP4, MOV, 3GP, MKV or WebM video"


@dataclass(frozen=True)
class VideoFrame:
    """One decoded frame.

    Attributes:
        image: The RGB pixels, uint16 if the video has more than 8 bits and otherwise uint8.
        pts: The presentation timestamp, in units of the reader's `time_base`.
        duration: How long the frame is displayed, in the same units.
    """

    image: ImageData
    pts: int
    duration: int


def open_video(path: Path, ignore_edit_lists: bool = False) -> InputContainer:
    """Return the PyAV container of `path`. With `ignore_edit_lists`, it has all samples at their media times."""
    options = dict(_LOCAL_FILE_OPTIONS)
    if ignore_edit_lists:
        options["ignore_editlist"] = "1"
    return av.open(f"file:{path}", container_options=options)


class VideoReader(AbstractContextManager["VideoReader"]):
    """A context manager that can be iterated once, to yield each `VideoFrame` of a file.

    The constructor checks that the file is complete, so that a truncated one fails before any frame is processed.

    Attributes:
        path: The video file.
        movie: Its box structure, or None for Matroska.
        container: The open PyAV container.
        stream: Its first video stream that is not cover art.
        first_frame: The first decoded PyAV frame, which gives the size and the pixel format.
        frame_count: The number of frames that the stream's packets contain.
        frame_rate: The average number of frames per second.
        time_base: The unit of timestamps, in seconds.
        is_high_bit_depth: Whether the samples have more than 8 bits.
        transfer_characteristics: The code that the bitstream, or else the container, states, or None.
        color_primaries: The code of the primaries, selected in the same way.
        matrix_coefficients: The code of the YUV matrix for decoding and encoding. If the file states none, it is the
            one that players assume for the frame size.
        display_matrix: The nine fixed-point values of the transform that players apply, or None.
        aperture: The rows and columns of a frame that players display, or None if they display all.
        sample_aspect_ratio: The width of a pixel divided by its height.
        side_data_names: The kinds of side data of the video stream, and of the frames that have been read.

    Raises:
        ImageError: The file is unreadable, truncated, too large or HDR. Iteration also raises it for a damaged frame
            or a change of frame size.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.side_data_names: set[str] = set()
        with self.translate_errors():
            self.movie = read_movie(path)
            with open_video(path) as container:
                stream = self._select_stream(container)
                self.frame_count = self._scan_packets(container, stream)
                stream_index = stream.index
                spans = self.get_spans(stream.id)
            self.container = open_video(path, ignore_edit_lists=is_spliced(spans))
        try:
            (self.stream,) = (video for video in self.container.streams.video if video.index == stream_index)
            self.time_base = self.stream.time_base or _DEFAULT_TIME_BASE
            self.frame_rate = self.stream.average_rate or self.stream.guessed_rate or _DEFAULT_FRAME_RATE
            # Decoding replaces the container's values with the bitstream's, even if those are unspecified.
            container_transfer = self.stream.codec_context.color_trc
            container_primaries = self.stream.codec_context.color_primaries
            self._reject_hdr(container_transfer)
            if self.stream.codec_context.coded_side_data.get("dovi_conf", b"")[2:3] == _DOLBY_VISION_PQ_PROFILE:
                self._reject_hdr(_PQ_TRANSFER)
            self._decoded_frames = self._decode_frames(spans)
            with self.translate_errors():
                first_frame = next(self._decoded_frames, None)
            if first_frame is None:
                raise ImageError(f"{path} has no frame that can be decoded")
            self._reject_hdr(first_frame.color_trc)
        except BaseException:
            self.container.close()
            raise
        self.first_frame = first_frame
        self.transfer_characteristics: int | None = _select_specified_code(first_frame.color_trc, container_transfer)
        self.color_primaries = _select_specified_code(first_frame.color_primaries, container_primaries)
        self.aperture = self._get_aperture()
        self.sample_aspect_ratio = self._get_sample_aspect_ratio()
        self.is_high_bit_depth = first_frame.format.components[0].bits > 8
        self.matrix_coefficients = _select_matrix(first_frame)
        matrix_data = first_frame.side_data.get("DISPLAYMATRIX")
        self.display_matrix = None if matrix_data is None else np.frombuffer(bytes(matrix_data), np.int32).tolist()

    def __exit__(self, *_: object) -> None:
        self.container.close()

    def __iter__(self) -> Iterator[VideoFrame]:
        reformatter = VideoReformatter()
        default_duration = max(1, round(1 / (self.frame_rate * self.time_base)))
        previous_frame = None
        with self.translate_errors():
            for frame_number, frame in enumerate(chain([self.first_frame], self._decoded_frames), 1):
                self._check_frame(frame, frame_number)
                self.side_data_names |= list_side_data(self.stream, frame.side_data)
                pts = _repair_timestamp(frame.pts, previous_frame)
                image = self._convert_frame(frame, reformatter)
                previous_frame = VideoFrame(image, pts, frame.duration or default_duration)
                yield previous_frame

    @property
    def orientation(self) -> int:
        """The EXIF orientation, 1 to 8, that is nearest to `display_matrix`."""
        if not self.display_matrix:
            return 1
        # The matrix maps a stored (x, y) to (a x + c y, b x + d y).
        a, b, _, c, d, *_ = self.display_matrix
        is_transposed = abs(b) > abs(a)
        x_factor = c if is_transposed else a
        y_factor = b if is_transposed else d
        column_step = -1 if x_factor < 0 else 1
        row_step = -1 if y_factor < 0 else 1
        return find_orientation(lambda pixels: (pixels.T if is_transposed else pixels)[::row_step, ::column_step])

    def get_spans(self, stream_id: int) -> list[Span]:
        """Return the spans of the edit list of the stream `stream_id`, or an empty list if it has none."""
        return self.movie.spans.get(stream_id, []) if self.movie else []

    def crop_to_aperture(self, pixels: np.ndarray) -> np.ndarray:
        """Return the region of a frame's (H, W, 3) `pixels` that players display."""
        return pixels if self.aperture is None else pixels[self.aperture]

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert an error from reading the file, inside the block, to an `ImageError` that names the file."""
        try:
            yield
        except InvalidBoxError as error:
            raise ImageError(f"{self.path} {_INVALID_FILE_MESSAGE}: {error}") from error
        except EditListError as error:
            raise ImageError(f"{self.path} has an edit list that {error}") from error
        except (av.error.InvalidDataError, av.error.ArgumentError, av.error.EOFError) as error:
            raise ImageError(f"{self.path} {_INVALID_FILE_MESSAGE}") from error
        except (av.FFmpegError, OSError) as error:
            raise ImageError(f"{self.path} cannot be read: {error.strerror}") from error

    def _select_stream(self, container: InputContainer) -> av.VideoStream:
        streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
        if not streams:
            raise ImageError(f"{self.path} has no video stream")
        stream = streams[0]
        if stream.codec_context is None:
            raise ImageError(f"{self.path} has a video codec that FFmpeg cannot decode; convert it to H.264 or HEVC")
        if stream.codec_context.width * stream.codec_context.height > MAX_FRAME_PIXELS:
            raise ImageError(f"{self.path} {TOO_LARGE_MESSAGE}")
        return stream

    def _scan_packets(self, container: InputContainer, stream: av.VideoStream) -> int:
        """Return the frame count of `stream`, collect its side data and reject a truncated file, without decoding."""
        file_size = self.path.stat().st_size
        is_complete = all(entry.pos + entry.size <= file_size for entry in stream.index_entries)
        frame_count = 0
        end_seconds = Fraction(0)
        for packet in container.demux():
            if packet.is_corrupt:
                is_complete = False
            if packet.stream_index == stream.index:
                self.side_data_names.update(side_data.data_type for side_data in packet.iter_sidedata())
                if packet.size > 0 and not packet.is_discard:
                    frame_count += 1
            if packet.pts is not None:
                end_seconds = max(end_seconds, (packet.pts + (packet.duration or 0)) * packet.time_base)
        # Matroska has no table of all its packets, so only its duration shows that some are missing.
        if "matroska" in container.format.name and container.duration:
            frame_interval = 1 / (stream.guessed_rate or 1)
            if end_seconds + _DURATION_TOLERANCE_SECONDS + frame_interval < container.duration / av.time_base:
                is_complete = False
        if not is_complete:
            raise ImageError(
                f"{self.path} is truncated; to restore the remaining frames, remux it first with `ffmpeg -c copy`"
            )
        return frame_count

    def _decode_frames(self, spans: list[Span]) -> Iterator[av.VideoFrame]:
        if not is_spliced(spans):
            return self.container.decode(self.stream)
        frame_interval = Fraction(self.frame_rate.denominator, self.frame_rate.numerator)
        return decode_spliced_video(self.stream, spans, frame_interval)

    def _check_frame(self, frame: av.VideoFrame, frame_number: int) -> None:
        self._reject_hdr(frame.color_trc)
        if frame.is_corrupt:
            raise ImageError(f"{self.path} is damaged at frame {frame_number}")
        first_frame = self.first_frame
        if (frame.width, frame.height) != (first_frame.width, first_frame.height):
            raise ImageError(
                f"{self.path} changes its size at frame {frame_number}, from {first_frame.width}x{first_frame.height} "
                f"to {frame.width}x{frame.height}; split the video at that frame"
            )

    def _reject_hdr(self, transfer_characteristics: int) -> None:
        if name := _HDR_TRANSFER_NAMES.get(transfer_characteristics):
            raise ImageError(
                f"{self.path} has the HDR transfer function {name}, which is not supported; "
                "record with HDR off, or convert the video to SDR"
            )

    def _convert_frame(self, frame: av.VideoFrame, reformatter: VideoReformatter) -> ImageData:
        stated_matrix = frame.colorspace
        frame.colorspace = self.matrix_coefficients
        rgb_frame = reformatter.reformat(
            frame,
            format="rgb48le" if self.is_high_bit_depth else "rgb24",
            interpolation=ACCURATE_INTERPOLATION,
            dst_color_range=ColorRange.JPEG,
            threads=1,
        )
        frame.colorspace = stated_matrix
        return ImageData(rgb_frame.to_ndarray(), is_grayscale=self.first_frame.format.name.startswith("gray"))

    def _get_aperture(self) -> tuple[slice, slice] | None:
        margin_data = self.stream.codec_context.coded_side_data.get("frame_cropping")
        if margin_data is None:
            return None
        top, bottom, left, right = struct.unpack_from("<4I", margin_data)
        height = self.first_frame.height
        width = self.first_frame.width
        if not any((top, bottom, left, right)) or top + bottom >= height or left + right >= width:
            return None
        return slice(top, height - bottom), slice(left, width - right)

    def _get_sample_aspect_ratio(self) -> AVRational:
        # Without `pasp`, FFmpeg divides the track's size by the frame's, even if the former is that of the aperture.
        if self.aperture and self.movie and not self.movie.has_sample_entry_box(self.stream.id, b"pasp"):
            return self.stream.codec_context.sample_aspect_ratio
        return self.stream.sample_aspect_ratio


def _select_specified_code(*codes: int) -> int | None:
    return next((code for code in codes if code not in _UNSPECIFIED_CODES), None)


def _select_matrix(frame: av.VideoFrame) -> int:
    if frame.colorspace not in (_RGB_MATRIX, _UNSPECIFIED_MATRIX):
        return frame.colorspace
    is_high_definition = frame.width >= _MIN_HD_WIDTH or frame.height > _MAX_SD_HEIGHT
    return _BT709_MATRIX if frame.format.is_rgb or is_high_definition else _BT601_MATRIX


def _repair_timestamp(pts: int | None, previous_frame: VideoFrame | None) -> int:
    """Return `pts`, or a replacement if it is missing or is not later than that of `previous_frame`."""
    if previous_frame is None:
        return pts or 0
    if pts is None:
        return previous_frame.pts + previous_frame.duration
    return max(pts, previous_frame.pts + 1)
