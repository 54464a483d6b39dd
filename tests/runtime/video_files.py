"""Writing and decoding test videos with PyAV, independently of the product's video code."""

from fractions import Fraction

import av
import numpy as np

BT709 = 1
UNSPECIFIED = 2
BT601 = 6
BT2020 = 9
LIMITED_RANGE = 1
FULL_RANGE = 2
_RED_AND_BLUE_WEIGHTS = {BT709: (0.2126, 0.0722), BT601: (0.299, 0.114), BT2020: (0.2627, 0.0593)}
"""The luma coefficients of each matrix, by its code in H.273."""
_MILLISECOND = Fraction(1, 1000)
_SWS_BILINEAR = 0x2
_SWS_FULL_CHR_H_INT = 0x2000
_SWS_ACCURATE_RND = 0x40000


def convert_to_ycbcr(pixels, matrix, is_full_range, bit_depth):
    """Return the Y, Cb and Cr planes of RGB `pixels` in 0..255 by the equations of H.273, not rounded."""
    red_weight, blue_weight = _RED_AND_BLUE_WEIGHTS[matrix]
    rgb = pixels / 255
    luma = rgb @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    blue_chroma = (rgb[..., 2] - luma) / (2 - 2 * blue_weight)
    red_chroma = (rgb[..., 0] - luma) / (2 - 2 * red_weight)
    step = 2 ** (bit_depth - 8)
    if is_full_range:
        luma_scale = chroma_scale = 2**bit_depth - 1
        luma_offset = 0
    else:
        luma_scale = 219 * step
        chroma_scale = 224 * step
        luma_offset = 16 * step
    chroma_offset = 128 * step
    return [
        luma * luma_scale + luma_offset,
        blue_chroma * chroma_scale + chroma_offset,
        red_chroma * chroma_scale + chroma_offset,
    ]


def get_plane_view(plane, bit_depth):
    """Return a writable (H, W) view of a PyAV plane."""
    samples = np.frombuffer(plane, np.uint8 if bit_depth == 8 else np.uint16)
    return samples.reshape(plane.height, -1)[:, : plane.width]


def write_video(
    name,
    frames,
    *,
    timestamps_ms=None,
    matrix=BT601,
    is_full_range=False,
    bit_depth=8,
    audio_codec=None,
    configure=None,
    movflags="+faststart",
):
    """Write RGB `frames` losslessly, except for 4:2:0 chroma subsampling at even widths.

    `configure` is called with the container and the video stream before the first frame is encoded.
    """
    height, width, _ = frames[0].shape
    chroma_factor = 1 if width % 2 else 2
    pixel_format = "yuv444p" if chroma_factor == 1 else "yuv420p"
    if bit_depth > 8:
        pixel_format += "10le"
    if name.endswith(".webm"):
        codec = "libvpx-vp9"
        codec_options = {"lossless": "1"}
    else:
        codec = "libx264"
        codec_options = {"qp": "0", "preset": "ultrafast"}
    container_options = {"movflags": movflags} if name.endswith((".mp4", ".mov")) else {}

    with av.open(f"file:{name}", "w", container_options=container_options) as container:
        video = container.add_stream(codec, 25, codec_options, width=width, height=height, time_base=_MILLISECOND)
        video.codec_context.pix_fmt = pixel_format
        video.codec_context.colorspace = matrix
        video.codec_context.color_range = FULL_RANGE if is_full_range else LIMITED_RANGE
        audio = container.add_stream(audio_codec, 48000, layout="mono") if audio_codec else None
        if configure:
            configure(container, video)
        for pixels, timestamp in zip(frames, timestamps_ms or range(0, 40 * len(frames), 40), strict=True):
            frame = av.VideoFrame(width, height, pixel_format)
            ycbcr = convert_to_ycbcr(pixels, matrix, is_full_range, bit_depth)
            for plane, values, factor in zip(frame.planes, ycbcr, (1, chroma_factor, chroma_factor), strict=True):
                subsampled = values.reshape(height // factor, factor, -1, factor).mean((1, 3))
                get_plane_view(plane, bit_depth)[:] = np.rint(subsampled)
            frame.pts = timestamp
            frame.time_base = _MILLISECOND
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if audio:
            tone = av.AudioFrame.from_ndarray(np.sin(np.arange(24000, dtype=np.float32) / 9)[None], "flt", "mono")
            tone.sample_rate = 48000
            tone.pts = 0
            container.mux([*audio.encode(tone), *audio.encode()])


def decode_frames(name):
    """Return the PyAV frames of the file `name`."""
    with av.open(f"file:{name}") as container:
        return list(container.decode(video=0))


def convert_to_rgb(frame):
    """Return a PyAV frame as (H, W, 3) full-range uint8."""
    flags = _SWS_BILINEAR | _SWS_FULL_CHR_H_INT | _SWS_ACCURATE_RND
    return frame.to_ndarray(format="rgb24", interpolation=flags, dst_color_range=FULL_RANGE)


def read_audio_packets(name):
    """Return the bytes and the timestamp of each audio packet of the file `name`."""
    with av.open(name) as container:
        return [(bytes(packet), packet.pts * packet.time_base) for packet in container.demux(audio=0) if packet.size]
