"""Videos as phones save them: edit lists, apertures, metadata boxes, side data and trailers."""

import struct
import time
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from scipy import signal

import underglass
from underglass.imaging.video.reader import VideoReader

WIDTH = 96
HEIGHT = 64
FRAME_RATE = 25
VIDEO_TIMESCALE = 12800
MOVIE_TIMESCALE = 48000
SAMPLE_RATE = 48000
LUMA_STEP = 2
"""Frame `index` has the luma `16 + LUMA_STEP * index`."""
CHIRP = 0.5 * signal.chirp(np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE, 200, 4, 3000).astype(np.float32)
"""No two parts of it are alike, so a correlation gives the position of any excerpt."""
VIDEO_ENTRY = "moov/trak/mdia/minf/stbl/stsd/avc1"
PREFIX_SIZES = {"stsd": 8, "avc1": 78, "mp4a": 28}
"""The payload bytes before a container's first child, from ISO/IEC 14496-12."""


@pytest.fixture(autouse=True)
def identity_network(monkeypatch):
    """Replaces inference with the identity, so that each output frame can be matched to its source frame."""
    monkeypatch.setattr(
        "underglass.runtime.tflite.session.InferenceSession.restore_pixels", lambda _, pixels, __: pixels
    )


def write_video(name, frame_count=2, audio_codec=None, prepare=None, encoder_options=None, layout="mono", **options):
    """Write H.264 with B-frames. In ISO BMFF, `moov` comes last, so that it can be edited without moving samples."""
    if not name.endswith(".mkv"):
        options["movie_timescale"] = str(MOVIE_TIMESCALE)
    with av.open(name, "w", container_options=options) as container:
        encoder_options = {"qp": "4", "g": "20", "x264-params": "b-adapt=0:scenecut=0", **(encoder_options or {})}
        video = container.add_stream("libx264", FRAME_RATE, encoder_options, width=WIDTH, height=HEIGHT)
        audio = audio_codec and container.add_stream(audio_codec, SAMPLE_RATE, layout=layout)
        packets = prepare(container, video) if prepare else None
        for index in range(frame_count):
            planes = np.full((HEIGHT * 3 // 2, WIDTH), 128, np.uint8)
            planes[:HEIGHT] = 16 + LUMA_STEP * index
            planes[16:24, 32:40] = 235
            container.mux(video.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux([*video.encode(), *(packets or [])])
        if audio:
            samples = CHIRP[None, : frame_count * SAMPLE_RATE // FRAME_RATE]
            frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            frame.sample_rate = SAMPLE_RATE
            frame.pts = 0
            container.mux([*audio.encode(frame), *audio.encode()])


def create_box(box_type, *parts):
    payload = b"".join(parts)
    return struct.pack(">I", 8 + len(payload)) + box_type.encode("latin-1") + payload


def locate_boxes(data, path, track_index=0):
    """Return the offset and size of each box along `path`. This parser shares no code with the product's."""
    locations = []
    offset = 0
    end_offset = len(data)
    for box_type in path.split("/"):
        matches = []
        while offset + 8 <= end_offset:
            (size,) = struct.unpack_from(">I", data, offset)
            assert 8 <= size <= end_offset - offset
            if data[offset + 4 : offset + 8] == box_type.encode("latin-1"):
                matches.append((offset, size))
            offset += size
        offset, size = matches[track_index if box_type == "trak" else 0]
        locations.append((offset, size))
        end_offset = offset + size
        offset += 8 + PREFIX_SIZES.get(box_type, 0)
    return locations


def read_box(name, path, track_index=0):
    data = Path(name).read_bytes()
    offset, size = locate_boxes(data, path, track_index)[-1]
    return data[offset : offset + size]


def replace_box(name, path, replacement, track_index=0):
    data = bytearray(Path(name).read_bytes())
    *parents, (offset, size) = locate_boxes(data, path, track_index)
    data[offset : offset + size] = replacement
    for parent_offset, parent_size in parents:
        struct.pack_into(">I", data, parent_offset, parent_size + len(replacement) - size)
    Path(name).write_bytes(data)


def append_box(name, parent_path, child, track_index=0):
    if not parent_path:
        Path(name).write_bytes(Path(name).read_bytes() + child)
        return
    parent = read_box(name, parent_path, track_index)
    replace_box(name, parent_path, create_box(parent_path[-4:], parent[8:], child), track_index)


def set_edits(name, edits, track_count=2):
    """Give every track the edits (media start or None for a gap, duration, rate), in seconds after its own delay."""
    for track_index in range(track_count):
        (timescale,) = struct.unpack_from(">I", read_box(name, "moov/trak/mdia/mdhd", track_index), 20)
        (delay,) = struct.unpack_from(">i", read_box(name, "moov/trak/edts/elst", track_index), 20)
        entries = [
            struct.pack(
                ">Iii",
                round(duration * MOVIE_TIMESCALE),
                -1 if start is None else delay + round(start * timescale),
                round(rate * 2**16),
            )
            for start, duration, rate in edits
        ]
        edit_list = create_box("elst", struct.pack(">II", 0, len(entries)), *entries)
        replace_box(name, "moov/trak/edts/elst", edit_list, track_index)


def restore_video(source, output, **options):
    """Return the content that the output drops."""
    (result,) = underglass.restore_files(source, output, panel="toled", **options)
    assert result.fault is None
    return result.left_out


def read_luma_planes(name):
    with av.open(name) as container:
        return [(frame.time, frame.to_ndarray()[: frame.height]) for frame in container.decode(video=0)]


def read_frame_indices(name):
    return [(round(seconds, 3), round((np.median(luma) - 16) / LUMA_STEP)) for seconds, luma in read_luma_planes(name)]


def read_audio(name, channel_index=0):
    """Return the samples of one channel, concatenated as a player does, from time 0."""
    with av.open(name) as container:
        resampler = av.AudioResampler("fltp")
        frames = [converted for frame in container.decode(audio=0) for converted in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[channel_index] for frame in frames])
    start_index = round(frames[0].time * SAMPLE_RATE)
    return np.pad(samples, (max(0, start_index), 0))[max(0, -start_index) :]


def find_source_time(samples, seconds):
    """Return the time in `CHIRP` of the audio at `seconds`."""
    excerpt = samples[round(seconds * SAMPLE_RATE) :][: SAMPLE_RATE // 10]
    return np.argmax(signal.correlate(CHIRP, excerpt, "valid")) / SAMPLE_RATE


def read_stream_side_data(name):
    with av.open(name) as container:
        return container.streams.video[0].codec_context.coded_side_data


@pytest.mark.parametrize(
    ("audio_codec", "layout", "source", "output"),
    [
        ("aac", "mono", "a.mov", "b.mov"),
        ("aac", "stereo", "a.mov", "b.mkv"),
        ("aac", "mono", "a.3gp", "b.3gp"),
        ("alac", "stereo", "a.mov", "b.mp4"),
        ("pcm_s24le", "stereo", "a.mov", "b.mov"),
        ("flac", "mono", "a.mp4", "b.mp4"),
        ("libopus", "stereo", "a.mp4", "b.webm"),
        ("libmp3lame", "mono", "a.mp4", "b.mp4"),
        ("ac3", "5.1(side)", "a.mp4", "b.mp4"),
    ],
)
def test_spliced_audio_and_video_stay_in_sync(audio_codec, layout, source, output):
    write_video(source, 100, audio_codec, layout=layout)
    media_starts = [0.2, 3.08, 1.24, 1.24]
    set_edits(source, [(start, 0.2, 1) for start in media_starts])
    assert restore_video(source, output) == ()
    indices = [round(start * FRAME_RATE) + offset for start in media_starts for offset in range(5)]
    assert read_frame_indices(output) == [(position / FRAME_RATE, index) for position, index in enumerate(indices)]
    with av.open(source) as expected, av.open(output) as actual:
        assert actual.streams.audio[0].name == expected.streams.audio[0].name
        assert actual.streams.audio[0].cctx.channels == expected.streams.audio[0].cctx.channels
    samples = read_audio(output, channel_index=2 if layout.startswith("5.1") else 0)
    assert len(samples) / SAMPLE_RATE == pytest.approx(0.8, abs=0.035)
    actual_times = [find_source_time(samples, 0.2 * index + 0.05) - 0.05 for index in range(4)]
    assert actual_times == pytest.approx(media_starts, abs=0.001)


def test_spliced_lossless_audio_keeps_its_samples():
    write_video("a.mov", 50, "alac")
    original = read_audio("a.mov")
    set_edits("a.mov", [(0.11, 0.2, 1), (1.5, 0.1, 1)])
    restore_video("a.mov", "b.mov")
    np.testing.assert_array_equal(read_audio("b.mov"), np.concatenate([original[5280:14880], original[72000:76800]]))


def test_gaps_slow_motion_and_held_frames_are_applied():
    write_video("a.mov", 50, "pcm_s16le")
    set_edits("a.mov", [(0, 0.08, 1), (None, 0.2, 1), (0.4, 0.32, 0.25), (1.01, 0.2, 0), (1.6, 0.12, 1)])
    restore_video("a.mov", "b.mov")
    expected = [(0, 0), (0.04, 1), (0.28, 10), (0.44, 11), (0.6, 25), (0.8, 40), (0.84, 41), (0.88, 42)]
    assert read_frame_indices("b.mov") == expected
    samples = read_audio("b.mov")
    assert not samples[round(0.08 * SAMPLE_RATE) : round(0.28 * SAMPLE_RATE)].any()
    assert samples[round(0.28 * SAMPLE_RATE) :: 4][100:3000] == pytest.approx(CHIRP[19300:22200], abs=0.01)
    assert find_source_time(samples, 0.8) == pytest.approx(1.6, abs=0.001)


@pytest.mark.parametrize("output", ["b.mp4", "b.mkv"])
@pytest.mark.parametrize("audio_codec", ["aac", "alac"])
def test_trimmed_start_stays_in_sync(audio_codec, output):
    write_video("a.mov", 75, audio_codec)
    set_edits("a.mov", [(1.48, 0.4, 1)])
    assert restore_video("a.mov", output) == ()
    assert read_frame_indices(output) == [(position / FRAME_RATE, 37 + position) for position in range(10)]
    assert find_source_time(read_audio(output), 0.1) == pytest.approx(1.58, abs=0.001)
    if output.endswith(".mkv"):
        with av.open(output) as container:
            assert next(container.demux(audio=0)).pts > -50, "the trimmed audio is still in the file"


def test_subtitles_follow_the_edits():
    def add_subtitles(container, _):
        stream = container.add_mux_stream("mov_text", time_base=Fraction(1, 1000))
        packets = []
        for index, text in enumerate([b"one", b"two", b"three"]):
            packet = av.Packet(struct.pack(">H", len(text)) + text)
            packet.stream = stream
            packet.time_base = Fraction(1, 1000)
            packet.pts = 400 * index
            packet.dts = packet.pts
            packet.duration = 400
            packets.append(packet)
        return packets

    write_video("a.mp4", 30, prepare=add_subtitles)
    set_edits("a.mp4", [(0, 0.2, 1), (1.0, 0.2, 1)])
    assert restore_video("a.mp4", "b.mp4") == ()
    with av.open("b.mp4") as container:
        packets = [packet for packet in container.demux(subtitles=0) if packet.size > 2]
        cues = [(float(packet.pts * packet.time_base), bytes(packet)[2:]) for packet in packets]
    assert cues == [(0, b"one"), (0.2, b"three")]


def write_video_with_aperture(name):
    """The 64x48 aperture's center is 4 pixels right of the frame's and 2 above: its corner is at (20, 6)."""
    write_video(name)
    append_box(name, VIDEO_ENTRY, create_box("clap", struct.pack(">8i", 64, 1, 48, 1, 4, 1, -2, 1)))
    header = read_box(name, "moov/trak/tkhd")
    replace_box(name, "moov/trak/tkhd", header[:-8] + struct.pack(">II", 64 << 16, 48 << 16))


def test_clean_aperture_is_kept():
    write_video_with_aperture("a.mov")
    append_box("a.mov", "moov/trak", create_box("tapt", create_box("clef", struct.pack(">3I", 0, 64 << 16, 48 << 16))))
    assert restore_video("a.mov", "b.mov") == ()
    assert struct.unpack("<4I", read_stream_side_data("b.mov")["frame_cropping"]) == (6, 10, 20, 12)
    assert read_luma_planes("b.mov")[0][1].shape == (HEIGHT, WIDTH)
    assert read_box("b.mov", "moov/trak/tapt") == read_box("a.mov", "moov/trak/tapt")
    assert read_box("b.mov", "moov/trak/tkhd")[-8:] == read_box("a.mov", "moov/trak/tkhd")[-8:]
    assert b"pasp" not in read_box("b.mov", VIDEO_ENTRY)


def test_matroska_and_comparisons_are_cropped_to_the_aperture():
    write_video_with_aperture("a.mov")
    assert restore_video("a.mov", "b.mkv") == ("the border outside its clean aperture",)
    expected = read_luma_planes("a.mov")[0][1][6:54, 20:84].astype(int)
    assert np.abs(read_luma_planes("b.mkv")[0][1] - expected).max() < 20
    restore_video("a.mov", "c.mov", compare=True)
    assert np.abs(read_luma_planes("c-compare.mov")[0][1] - np.hstack([expected, expected])).max() < 20
    assert "frame_cropping" not in read_stream_side_data("c-compare.mov")


def create_keyed_metadata(items):
    """Return a `meta` box as Android and Apple write it, from a key's name to its type code and value."""
    keys = [create_box("mdta", name.encode()) for name in items]
    values = [
        create_box(struct.pack(">I", index).decode("latin-1"), create_box("data", struct.pack(">II", code, 0), value))
        for index, (code, value) in enumerate(items.values(), 1)
    ]
    return create_box(
        "meta",
        create_box("hdlr", bytes(8), b"mdta", bytes(13)),
        create_box("keys", struct.pack(">II", 0, len(keys)), *keys),
        create_box("ilst", *values),
    )


LOCATION = create_box("©xyz", b"\0\x12\x15\xc7+10.5000+020.2500/")
PHONE_KEYS = create_keyed_metadata(
    {
        "com.android.version": (1, b"14"),
        "com.android.capture.fps": (23, struct.pack(">f", 240)),
        "com.example.identifier": (21, struct.pack(">q", 2**40 + 5)),
    }
)


def write_phone_video(name):
    def set_creation_time(container, _):
        container.metadata["creation_time"] = "2024-01-02T03:04:05Z"

    write_video(name, 2, "aac", set_creation_time)
    replace_box(name, "moov/udta", create_box("udta", LOCATION, create_box("smta", b"\1\2\3")) + PHONE_KEYS)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".3gp"])
def test_phone_metadata_survives_two_restores_byte_for_byte(suffix):
    write_phone_video("a.mp4")
    append_box("a.mp4", "moov/trak", create_keyed_metadata({"com.apple.quicktime.camera.lens_model": (1, b"front")}))
    assert restore_video("a.mp4", f"b{suffix}") == restore_video(f"b{suffix}", f"c{suffix}") == ()
    for output in (f"b{suffix}", f"c{suffix}"):
        for path in ("moov/udta", "moov/meta", "moov/trak/meta"):
            assert read_box(output, path) == read_box("a.mp4", path)
        for path in ("moov/mvhd", "moov/trak/tkhd", "moov/trak/mdia/mdhd"):
            assert read_box(output, path)[12:20] == read_box("a.mp4", path)[12:20] != bytes(8)
        data = Path(output).read_bytes()
        assert locate_boxes(data, "moov") < locate_boxes(data, "mdat")
        assert read_frame_indices(output) == [(0, 0), (0.04, 1)]


def test_64_bit_creation_time_is_kept():
    write_video("a.mp4")
    header = read_box("a.mp4", "moov/mvhd")
    seconds = int((datetime(2051, 1, 2, 3, 4, 5) - datetime(1904, 1, 1)).total_seconds())
    fields = struct.pack(">B3xQQIQ", 1, seconds, seconds, *struct.unpack_from(">II", header, 20))
    replace_box("a.mp4", "moov/mvhd", create_box("mvhd", fields, header[28:]))
    restore_video("a.mp4", "b.mp4")
    with av.open("b.mp4") as container:
        assert container.metadata["creation_time"] == "2051-01-02T03:04:05.000000Z"
        assert container.duration == 80_000


def test_matroska_reports_the_metadata_that_it_cannot_hold():
    write_phone_video("a.mp4")
    assert restore_video("a.mp4", "b.mkv") == (
        "its moov/udta/smta box",
        "the numeric type of its tag com.android.capture.fps",
        "its tag com.example.identifier",
    )
    with av.open("b.mkv") as container:
        tags = {key.lower(): value for key, value in container.metadata.items()}
    assert (tags["location"], tags["creation_time"][:19]) == ("+10.5000+020.2500/", "2024-01-02T03:04:05")
    assert "com.example.identifier" not in tags


SPHERICAL = create_box(
    "sv3d",
    create_box("svhd", bytes(5)),
    create_box("proj", create_box("prhd", bytes(16)), create_box("equi", bytes(20))),
)
SAMSUNG_METADATA = create_box("sefd", b"SlowMotion_Data100:300:3SEFT")


@pytest.mark.parametrize(
    ("parent_path", "box", "description"),
    [
        (VIDEO_ENTRY, create_box("st3d", b"\0\0\0\0\2"), "its stereo 3D layout"),
        (VIDEO_ENTRY, SPHERICAL, "its spherical projection"),
        (VIDEO_ENTRY, create_box("clli", struct.pack(">HH", 1000, 400)), "its HDR content light level"),
        (VIDEO_ENTRY, create_box("mdcv", bytes(range(1, 25))), "its HDR mastering display metadata"),
        (VIDEO_ENTRY, create_box("colr", b"prof", bytes(128)), "its ICC profile"),
        ("", SAMSUNG_METADATA, "its Samsung metadata (sefd), such as slow-motion ranges"),
    ],
)
def test_presentation_boxes_are_kept_in_mp4_and_reported_otherwise(parent_path, box, description):
    write_video("a.mp4")
    append_box("a.mp4", parent_path, box)
    assert restore_video("a.mp4", "b.mp4") == ()
    parent = read_box("b.mp4", parent_path) if parent_path else Path("b.mp4").read_bytes()
    assert parent.endswith(box)
    assert read_stream_side_data("b.mp4") == read_stream_side_data("a.mp4")
    assert restore_video("a.mp4", "b.mkv") == (description,)


@pytest.mark.parametrize(
    ("parent_path", "data", "expected"),
    [
        ("", create_box("abcd", b"data"), ("its abcd box",)),
        ("", create_box("uuid", bytes(range(16))), ("its uuid box 000102030405060708090a0b0c0d0e0f",)),
        ("", b"a vendor's trailer", ("its trailer of 18 bytes",)),
        ("", bytes(100), ()),
        ("", create_box("free", b"data"), ()),
        ("moov", create_box("ab\n\x1b"), ("its moov/ab?? box",)),
        ("moov/trak/mdia", create_box("abcd"), ("its moov/trak/mdia/abcd box",)),
        ("moov/udta", b"\xff\xff\xff\xf0abcd", ("8 bytes of its udta box",)),
        ("moov/udta", bytes(4), ()),
        (VIDEO_ENTRY, create_box("abcd"), (f"its {VIDEO_ENTRY}/abcd box",)),
        (VIDEO_ENTRY, create_box("dvvC", b"\1\0\x10\x0d\x20", bytes(19)), ("its Dolby Vision metadata",)),
    ],
)
def test_unknown_boxes_and_trailers_are_reported_and_padding_is_not(parent_path, data, expected):
    write_video("a.mp4")
    append_box("a.mp4", parent_path, data)
    assert restore_video("a.mp4", "b.mp4") == expected


def test_slow_motion_ranges_are_dropped_when_the_timeline_is_spliced():
    write_video("a.mp4", 10)
    set_edits("a.mp4", [(0, 0.08, 1), (0.2, 0.08, 1)], track_count=1)
    append_box("a.mp4", "", SAMSUNG_METADATA)
    assert restore_video("a.mp4", "b.mp4") == ("its Samsung metadata (sefd), such as slow-motion ranges",)


def test_side_data_in_the_bitstream_is_reported(run_cli):
    write_video("a.mkv", encoder_options={"x264-params": "frame-packing=3:cll=1000,400"})
    cli_result = run_cli("restore", "a.mkv", "--panel", "toled", "-o", "b.mp4")
    assert (
        "warning: b.mp4 omits this content of a.mkv: its HDR content light level, its stereo 3D layout"
        in cli_result.stderr
    )


@pytest.mark.parametrize(
    ("source", "output", "options"),
    [
        ("a.mov", "b.mp4", {}),
        ("a.mov", "b.mkv", {}),
        ("a.mp4", "b.mkv", {}),
        ("a.mkv", "b.mp4", {}),
        ("a.3g2", "b.3g2", {}),
        ("a.mp4", "b.mp4", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_ordinary_video_with_tags_and_chapters_gives_no_warning(source, output, options):
    def add_metadata(container, video):
        container.metadata.update(title="Title", creation_time="2024-01-02T03:04:05Z")
        video.set_display_rotation(90)
        chapter = {"id": 1, "start": 0, "end": 80, "time_base": Fraction(1, 1000), "metadata": {"title": "One"}}
        container.set_chapters([chapter])

    write_video(source, 2, "aac", add_metadata, **options)
    assert restore_video(source, output) == ()
    with av.open(output) as container:
        # FFmpeg does not read the title box of 3GPP.
        assert container.metadata.get("title") == "Title" or b"Title" in read_box(output, "moov/udta/titl")
        assert [chapter["metadata"]["title"] for chapter in container.chapters()] == ["One"]


def test_3gp_with_h263_and_amr_is_restored_from_a_directory():
    Path("in").mkdir()
    Path("a.amr").write_bytes(b"#!AMR\n" + (b"\x3c" + bytes(range(31))) * 4)
    with av.open("a.amr") as amr, av.open("in/a.3GP", "w", "3gp") as container:
        video = container.add_stream("h263", FRAME_RATE, width=176, height=144)
        audio = container.add_stream_from_template(amr.streams.audio[0])
        frame = av.VideoFrame.from_ndarray(np.full((144, 176, 3), 90, np.uint8))
        container.mux([*video.encode(frame), *video.encode()])
        for packet in amr.demux():
            if packet.size:
                packet.stream = audio
                container.mux(packet)
    assert restore_video("in", "out") == ()
    with av.open("out/a.3GP") as container:
        assert (container.metadata["major_brand"][:3], container.streams.video[0].name) == ("3gp", "h264")
        assert b"".join(map(bytes, container.demux(audio=0))) == Path("a.amr").read_bytes()[6:]
    (result,) = underglass.restore_files("in/a.3GP", "b.mp4", panel="toled")
    assert result.fault == "b.mp4 cannot hold the amrnb audio of in/a.3GP; use the output suffix .mov"


def write_video_with_transfer(name, code, in_bitstream):
    write_video(name, prepare=lambda _, video: setattr(video.codec_context, "color_trc", code if in_bitstream else 2))
    if not in_bitstream:
        append_box(name, VIDEO_ENTRY, create_box("colr", b"nclx", struct.pack(">HHHB", 1, code, 1, 0)))


@pytest.mark.parametrize(("source", "in_bitstream"), [("a.mp4", True), ("a.mp4", False), ("a.mkv", True)])
@pytest.mark.parametrize(("code", "name"), [(16, "PQ (smpte2084)"), (18, "HLG (arib-std-b67)")])
def test_pq_and_hlg_are_rejected_with_their_names(run_cli, source, in_bitstream, code, name):
    write_video_with_transfer(source, code, in_bitstream)
    run_cli("restore", source, "--panel", "toled", "-o", "b.mp4").assert_error(name)
    assert [path.name for path in Path().iterdir()] == [source]


@pytest.mark.parametrize("in_bitstream", [True, False])
@pytest.mark.parametrize(("code", "expected"), [(1, 1), (2, None), (8, 8), (13, 13)])
def test_stated_transfer_function_is_exposed_and_kept(code, expected, in_bitstream):
    write_video_with_transfer("a.mp4", code, in_bitstream)
    restore_video("a.mp4", "b.mp4")
    for name in ("a.mp4", "b.mp4"):
        with VideoReader(Path(name)) as reader:
            assert reader.transfer_characteristics == expected


@pytest.mark.parametrize(
    ("path", "replacement", "expected_substring"),
    [
        ("moov/trak/tkhd", b"\xff\xff\xff\xfftkhd", "has size 4294967295"),
        ("moov/trak/tkhd", b"\0\0\0\1tkhd" + b"\xff" * 8, "has size 18446744073709551615"),
        ("moov/trak/mdia/minf/stbl/stts", b"\0\0\0\4stts", "has size 4,"),
        ("moov/udta", create_box("abcd") * 100_000, "exceeds the limit"),
        ("moov/trak/edts/elst", create_box("elst", bytes(4), b"\xff" * 4), "declares 4294967295 edits and holds 0"),
        ("moov/trak/edts/elst", create_box("elst", bytes(8 + 12 * 1001)), "has 1001 edits"),
    ],
    ids=["large", "64-bit", "small", "box-count", "edit-count", "stored-edit-count"],
)
def test_invalid_sizes_and_counts_are_rejected_quickly(run_cli, path, replacement, expected_substring):
    write_video("a.mp4")
    replace_box("a.mp4", path, replacement)
    start_time = time.process_time()
    run_cli("restore", "a.mp4", "--panel", "toled", "-o", "b.mp4").assert_error(expected_substring)
    assert time.process_time() - start_time < 5
    assert not Path("b.mp4").exists()


def test_gap_of_hours_is_rejected_instead_of_filled_with_silence():
    write_video("a.mp4", 10, "aac")
    set_edits("a.mp4", [(0, 0.08, 1), (None, 20_000, 1), (0.2, 0.08, 1)])
    (result,) = underglass.restore_files("a.mp4", "b.mp4", panel="toled")
    assert result.fault == "a.mp4 has an edit list that leaves over 3600 seconds without audio"
    assert [path.name for path in Path().iterdir()] == ["a.mp4"]
