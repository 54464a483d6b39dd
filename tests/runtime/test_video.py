"""Restoring video files: network selection, and the preservation of timing, audio, colour and metadata."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

import underglass
from underglass.imaging.metrics import compute_psnr
from underglass.runtime.tflite.session import InferenceSession
from underglass.tests.helpers import save_image
from underglass.tests.runtime.video_files import (
    BT601,
    BT709,
    BT2020,
    FULL_RANGE,
    LIMITED_RANGE,
    UNSPECIFIED,
    convert_to_rgb,
    decode_frames,
    get_plane_view,
    read_audio_packets,
    write_video,
)

FRAME = np.asarray(Image.fromarray(data.chelsea()).resize((96, 72))) // 2
RESTORE_COMMAND = ("restore", "--panel", "toled")
DISPLAY_P3_PRIMARIES = 12
SRGB_TRANSFER = 13


@pytest.fixture
def network_inputs(monkeypatch):
    """Replaces the network with the identity, so that only decoding and encoding remain, and lists its inputs."""
    inputs = []

    def record_input(_session, pixels, _sensor_roi):
        inputs.append(pixels)
        return pixels

    monkeypatch.setattr(InferenceSession, "restore_pixels", record_input)
    return inputs


def read_frame_timing(name):
    return [(frame.time, frame.rotation, frame.duration * frame.time_base) for frame in decode_frames(name)]


@pytest.mark.slow
def test_video_is_restored_frame_by_frame_with_the_preview_network(run_cli):
    write_video("a.mp4", [np.roll(FRAME, 5 * index, 1) for index in range(3)])
    result = run_cli(*RESTORE_COMMAND, "a.mp4", "-o", "b.mp4", "--window", "0,0")
    assert "frames: 3" in result.stdout
    assert "100%: a.mp4, frame 3 of 3" in result.stderr
    preview = underglass.Restorer("toled", network="preview", faces=False)
    photo = underglass.Restorer("toled", network="photo", faces=False)
    for input_frame, output_frame in zip(decode_frames("a.mp4"), decode_frames("b.mp4"), strict=True):
        capture = convert_to_rgb(input_frame)
        actual = convert_to_rgb(output_frame)
        preview_psnr = compute_psnr(actual, preview(capture, window=(0, 0)))
        assert preview_psnr > compute_psnr(actual, photo(capture, window=(0, 0))) + 3


def test_panel_without_the_preview_network_uses_photo(toled_copy):
    write_video("a.mp4", [FRAME])
    for path in toled_copy.glob("preview*"):
        path.unlink()
    underglass.restore_files("a.mp4", "b.mp4", panel=toled_copy, window=(0, 0))
    underglass.restore_files("a.mp4", "c.mp4", panel="toled", network="photo", window=(0, 0))
    assert Path("b.mp4").read_bytes() == Path("c.mp4").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "audio_codec"), [(".mp4", "aac"), (".mov", "aac"), (".mkv", "aac"), (".webm", "libopus")]
)
def test_audio_timestamps_rotation_and_tags_are_preserved(network_inputs, suffix, audio_codec):
    def configure(container, video):
        container.metadata.update({"title": "Küche", "creation_time": "2024-05-06T07:08:09.000000Z"})
        video.set_display_rotation(-90)
        video.codec_context.sample_aspect_ratio = Fraction(4, 3)

    source = f"a{suffix}"
    output = f"b{suffix}"
    timestamps_ms = [100, 133, 140, 260, 301, 420]
    write_video(source, [FRAME] * 6, timestamps_ms=timestamps_ms, audio_codec=audio_codec, configure=configure)

    (result,) = underglass.restore_files(source, output, panel="toled")

    assert (result.fault, result.left_out, result.clip.frames) == (None, (), 6)
    assert network_inputs[0].shape == FRAME.shape
    assert read_frame_timing(output) == read_frame_timing(source)
    frames = decode_frames(output)
    assert frames[3].time - frames[2].time == pytest.approx(0.12)
    assert frames[0].rotation == -90
    assert read_audio_packets(output) == read_audio_packets(source)
    with av.open(output) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
        assert container.metadata["title"] == "Küche"
        assert container.metadata["creation_time"].startswith("2024-05-06T07:08:09")


def test_tag_that_is_not_utf8_is_tolerated(network_inputs):
    write_video("a.mp4", [FRAME], configure=lambda container, _: container.metadata.update(title="Kuche"))
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes().replace(b"Kuche", "Küche".encode("latin-1")))
    (result,) = underglass.restore_files("a.mp4", "b.mp4", panel="toled")
    assert (result.fault, len(decode_frames("b.mp4"))) == (None, 1)


def test_vendor_tags_are_preserved(network_inputs):
    tags = {"com.android.version": "14", "location": "+48.1000+011.5000/"}
    write_video(
        "a.mp4", [FRAME], configure=lambda container, _: container.metadata.update(tags), movflags="use_metadata_tags"
    )
    underglass.restore_files("a.mp4", "b.mp4", panel="toled")
    with av.open("b.mp4") as container:
        assert tags.items() <= container.metadata.items()


@pytest.mark.parametrize(
    ("matrix", "is_full_range", "bit_depth", "width"),
    [
        (BT709, False, 8, 96),
        (BT709, True, 8, 96),
        (BT601, True, 8, 95),
        (BT2020, False, 10, 96),
        (BT2020, True, 10, 95),
    ],
)
def test_colors_and_color_tags_are_preserved(network_inputs, matrix, is_full_range, bit_depth, width):
    def configure(_, video):
        video.codec_context.color_primaries = DISPLAY_P3_PRIMARIES
        video.codec_context.color_trc = SRGB_TRANSFER

    height = width - 24
    pixels = np.rint(ndimage.gaussian_filter(FRAME * [1.9, 1.0, 0.6], (3, 3, 0)))[:height, :width]
    write_video(
        "a.mp4", [pixels] * 2, matrix=matrix, is_full_range=is_full_range, bit_depth=bit_depth, configure=configure
    )

    (result,) = underglass.restore_files("a.mp4", "b.mp4", panel="toled", encoding="linear")

    assert result.fault is None
    decoded = network_inputs[0]
    assert decoded.dtype == (np.uint8 if bit_depth == 8 else np.uint16)
    decoded_mean = decoded.mean((0, 1)) * 255 / np.iinfo(decoded.dtype).max
    assert decoded_mean == pytest.approx(pixels.mean((0, 1)), rel=0.005, abs=0.1)

    expected = decode_frames("a.mp4")[0]
    actual = decode_frames("b.mp4")[0]
    assert (actual.colorspace, actual.color_range) == (matrix, FULL_RANGE if is_full_range else LIMITED_RANGE)
    assert (actual.color_primaries, actual.color_trc) == (DISPLAY_P3_PRIMARIES, SRGB_TRANSFER)
    assert (actual.width, actual.height, actual.format.name) == (width, height, expected.format.name)
    # Some of swscale's conversions take 65280 as 16-bit white.
    tolerance = 1 / 512 if bit_depth == 8 else 1 / 256
    for expected_plane, actual_plane in zip(expected.planes, actual.planes, strict=True):
        expected_mean = get_plane_view(expected_plane, bit_depth).mean()
        assert get_plane_view(actual_plane, bit_depth).mean() == pytest.approx(expected_mean, rel=tolerance)


def test_untagged_hd_video_is_read_as_bt709_and_stays_untagged(network_inputs):
    def remove_matrix_tag(_, video):
        video.codec_context.colorspace = UNSPECIFIED

    pixels = np.full((64, 1280, 3), (200, 40, 90))
    write_video("a.mp4", [pixels], matrix=BT709, configure=remove_matrix_tag)
    underglass.restore_files("a.mp4", "b.mp4", panel="toled")
    np.testing.assert_allclose(network_inputs[0], pixels, atol=1)
    assert decode_frames("b.mp4")[0].colorspace == UNSPECIFIED


@pytest.mark.parametrize(("degrees", "is_mirrored"), [(-90, False), (180, False), (90, True)])
def test_displayed_comparison_has_the_input_on_the_left(degrees, is_mirrored):
    def render_frame(frame):
        pixels = np.rot90(convert_to_rgb(frame), degrees // 90)
        return pixels[:, ::-1] if is_mirrored else pixels

    write_video("a.mp4", [FRAME], configure=lambda _, video: video.set_display_rotation(degrees, hflip=is_mirrored))
    underglass.restore_files("a.mp4", "b.mp4", panel="toled", window=(0, 0), compare=True)
    frames = [decode_frames(name)[0] for name in ("a.mp4", "b.mp4", "b-compare.mp4")]
    assert len({bytes(frame.side_data.get("DISPLAYMATRIX") or b"") for frame in frames}) == 1
    capture, restored, comparison = map(render_frame, frames)
    swapped_psnr = compute_psnr(comparison, np.hstack([restored, capture]))
    assert compute_psnr(comparison, np.hstack([capture, restored])) > swapped_psnr + 4


def test_invalid_videos_do_not_stop_the_other_files_of_a_directory(run_cli):
    save_image(Path("in/a.png"), FRAME)
    write_video("in/a.MOV", [FRAME] * 2)
    noise_frames = list(np.random.default_rng(0).integers(0, 255, (30, 16, 16, 3)))
    for name, movflags in (("in/cut.mp4", "+faststart"), ("in/cut.mkv", "0"), ("in/unfinished.mp4", "0")):
        write_video(name, noise_frames, movflags=movflags)
        content = Path(name).read_bytes()
        Path(name).write_bytes(content[: len(content) // 2])
    with av.open("in/sound.mp4", "w") as container:
        audio = container.add_stream("aac")
        silence = av.AudioFrame.from_ndarray(np.zeros((2, 4096), np.float32), "fltp")
        silence.sample_rate = 48000
        container.mux([*audio.encode(silence), *audio.encode()])

    result = run_cli(*RESTORE_COMMAND, "in", "-o", "out")

    error_lines = [line for line in result.stderr.splitlines() if not line.startswith("Restoring")]
    expected_substrings = ("cut.mkv is truncated", "cut.mp4 is truncated", "no video", "unfinished.mp4 is truncated")
    for line, expected_substring in zip(error_lines, expected_substrings, strict=True):
        assert line.startswith("error: in")
        assert expected_substring in line
    assert result.exit_code == 1
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.MOV", "a.png"]


@pytest.mark.parametrize(
    ("arguments", "expected_substrings"),
    [
        ("a.mp4 -o b.png", ("a.mp4", "b.png", "expected a video suffix")),
        ("a.mp4 -o b.webm", ("b.webm", "aac audio")),
        ("a.mp4 -o a.mp4 --overwrite", ("never overwritten",)),
        ("a.mp4 -o b.mp4 --window 2000,0", ("a.mp4: a 96x72 window",)),
        ("list.mp4 -o b.mp4", ("not an MP4",)),
    ],
)
def test_invalid_argument_gives_one_error_and_no_output(run_cli, arguments, expected_substrings):
    write_video("a.mp4", [FRAME], audio_codec="aac")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    run_cli(*RESTORE_COMMAND, *arguments.split()).assert_error(*expected_substrings)
    assert sorted(path.name for path in Path().iterdir()) == ["a.mp4", "list.mp4"]


def test_file_name_is_never_parsed_as_an_ffmpeg_protocol(network_inputs):
    write_video("concat:a 猫.mp4", [FRAME])
    underglass.restore_files("concat:a 猫.mp4", "concat:b.mp4", panel="toled")
    assert len(decode_frames("concat:b.mp4")) == 1
