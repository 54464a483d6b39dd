"""Encoding RGB frames as a video stream that has the timing, bit depth and color properties of a source video."""

from typing import Any

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, VideoReformatter

from ..color.stated_transfer import UNSPECIFIED_CODE
from .dropped_content import remove_stale_tags
from .reader import ACCURATE_INTERPOLATION, VideoFrame, VideoReader

# B-frames are off: with them, MP4 loses the frame durations of a variable frame rate, and x265 fails on two frames.
_ENCODER_OPTIONS = {
    "libx264": {"crf": "17", "preset": "veryfast", "bf": "0"},
    "libx265": {"crf": "17", "preset": "ultrafast", "x265-params": "log-level=none:bframes=0"},
    "libvpx-vp9": {"crf": "20", "deadline": "realtime", "cpu-used": "7", "row-mt": "1"},
}


class VideoEncoder:
    """Adds a video stream to an output container, and encodes frames into it.

    The codec is VP9 in WebM. Elsewhere it is H.264, or HEVC for a source of more than 8 bits if the container allows.

    Args:
        container: The output. Its header is written with the first frame, so add all other streams before that.
        source: The video whose properties the stream gets.
    """

    def __init__(self, container: OutputContainer, source: VideoReader) -> None:
        self._container = container
        self._source = source
        self._is_webm = container.format.name == "webm"
        self._duration_by_pts: dict[int | None, int] = {}
        self._reformatters = (VideoReformatter(), VideoReformatter())
        self._stream = self._add_stream()
        self._codec_context = self._stream.codec_context

    def encode_frame(self, frame: VideoFrame, pixels: np.ndarray) -> None:
        """Encode (H, W, 3) RGB `pixels` at the time of the source's `frame`. The first call fixes H and W."""
        if not self._codec_context.is_open:
            self._start_encoding(*pixels.shape[:2])
        yuv_frame = self._convert_to_yuv(pixels)
        yuv_frame.pts = frame.pts
        yuv_frame.time_base = self._source.time_base
        self._duration_by_pts[frame.pts] = frame.duration
        self._mux_packets(self._stream.encode(yuv_frame))

    def flush_frames(self) -> None:
        """Write the frames that the encoder still buffers, which ends the stream."""
        self._mux_packets(self._stream.encode(None))

    def _choose_encoder(self) -> str:
        if self._is_webm:
            return "libvpx-vp9"
        # Few players support 10-bit H.264.
        if self._source.is_high_bit_depth and "libx265" in self._container.supported_codecs:
            return "libx265"
        return "libx264"

    def _add_stream(self) -> Any:
        source = self._source
        encoder_name = self._choose_encoder()
        stream: Any = self._container.add_stream(
            encoder_name, source.frame_rate, dict(_ENCODER_OPTIONS[encoder_name]), time_base=source.time_base
        )
        context = stream.codec_context
        if encoder_name == "libx265" and self._container.format.name != "matroska":
            context.codec_tag = "hvc1"  # Apple's players accept no other tag.
        if source.first_frame.format.is_rgb:
            context.colorspace = source.matrix_coefficients
            context.color_range = ColorRange.JPEG
        else:
            context.colorspace = source.first_frame.colorspace
            context.color_range = source.first_frame.color_range
        context.color_primaries = source.color_primaries or UNSPECIFIED_CODE
        context.color_trc = source.transfer_characteristics or UNSPECIFIED_CODE
        if source.sample_aspect_ratio:
            context.sample_aspect_ratio = source.sample_aspect_ratio
        context.thread_type = "AUTO"
        stream.set_display_matrix(source.display_matrix)
        stream.metadata.update(remove_stale_tags(source.stream.metadata))
        stream.disposition = source.stream.disposition
        return stream

    def _start_encoding(self, height: int, width: int) -> None:
        pixel_format = f"yuv{self._choose_chroma_subsampling(height, width)}p"
        if self._source.is_high_bit_depth:
            pixel_format += "10le"
        self._codec_context.width = width
        self._codec_context.height = height
        self._codec_context.pix_fmt = pixel_format
        self._container.start_encoding()

    def _choose_chroma_subsampling(self, height: int, width: int) -> str:
        # H.264 and HEVC subsample the chroma only if the width and height are even.
        if (width % 2 or height % 2) and not self._is_webm:
            return "444"
        source_format = self._source.first_frame.format
        if source_format.is_rgb or "444" in source_format.name:
            return "444"
        return "422" if "422" in source_format.name else "420"

    def _convert_to_yuv(self, pixels: np.ndarray) -> av.VideoFrame:
        is_high_bit_depth = self._source.is_high_bit_depth
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb48le" if is_high_bit_depth else "rgb24")
        frame.colorspace = self._source.matrix_coefficients
        is_full_range = self._codec_context.color_range == ColorRange.JPEG
        pixel_formats = [self._codec_context.pix_fmt]
        if is_full_range and not is_high_bit_depth:
            # Converting to full range, swscale leaves the chroma half a code value too low. At 12 bits that is small.
            pixel_formats.insert(0, f"{self._codec_context.pix_fmt}12le")
        for reformatter, pixel_format in zip(self._reformatters, pixel_formats, strict=False):
            frame = reformatter.reformat(
                frame,
                format=pixel_format,
                interpolation=ACCURATE_INTERPOLATION,
                dst_color_range=ColorRange.JPEG if is_full_range else ColorRange.MPEG,
                threads=1,
            )
        return frame

    def _mux_packets(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = self._duration_by_pts.pop(packet.pts, 0)
            self._container.mux(packet)
