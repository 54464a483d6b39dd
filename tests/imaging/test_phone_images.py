"""Image files with the segments, boxes and trailers that phones add, assembled from the formats' specifications."""

import io
import json
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import IFD, Base
from skimage import data

import underglass
from underglass.core.errors import ImageError
from underglass.imaging.image_io import ImageData, read_image, write_image
from underglass.imaging.metrics import compute_psnr
from underglass.tests.imaging.image_files import (
    RESTORE_COMMAND,
    RESTORE_OPTIONS,
    SRGB_PROFILE,
    create_exif,
    insert_png_chunk,
)

PIXELS = np.asarray(Image.fromarray(data.chelsea()).resize((128, 64)))
VIDEO = b"\0\0\0\x18ftypisom\0\0\2\0isomiso2" + np.random.default_rng(0).bytes(3000)


def encode_test_image(image_format, pixels=PIXELS, **options):
    buffer = io.BytesIO()
    if image_format == "HEIC":
        heif = pillow_heif.from_pillow(Image.fromarray(pixels))
        heif.save(buffer, quality=80, enc_params={"preset": "ultrafast"}, **options)
    else:
        Image.fromarray(pixels).save(buffer, image_format, speed=10, **options)
    return buffer.getvalue()


def read_content(content):
    Path("input").write_bytes(content)
    return read_image(Path("input"), preserve_format=True)


def create_box(box_type, payload):
    return struct.pack(">I4s", 8 + len(payload), box_type) + payload


def create_segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, 2 + len(body)) + body


def insert_segments(jpeg, *segments):
    return jpeg[:2] + b"".join(segments) + jpeg[2:]


def create_samsung_trailer(name, payload):
    block = struct.pack("<HHI", 0, 0x0A30, len(name)) + name + payload
    index = b"SEFH" + struct.pack("<IIHHII", 107, 1, 0, 0x0A30, len(block), len(block))
    return block + index + struct.pack("<I", len(index)) + b"SEFT"


@pytest.mark.parametrize("source_format", ["JPEG", "HEIC"])
def test_exif_beyond_one_segment_loses_only_its_largest_value(run_cli, source_format):
    exif = create_exif(6, b"note" * 25_000)
    if source_format == "JPEG":
        segments = [create_segment(0xE1, b"Exif\0\0" + part) for part in (exif[6:65006], exif[65006:])]
        Path("input").write_bytes(insert_segments(encode_test_image("JPEG"), *segments))
    else:
        pillow_heif.encode("RGB", (128, 64), PIXELS.tobytes(), "input", exif=exif)
    cli_result = run_cli(*RESTORE_COMMAND, "input", "-o", "out.jpg")
    assert cli_result.exit_code == 0
    assert "EXIF MakerNote of 100000 bytes" in cli_result.stderr
    tags = Image.open("out.jpg").getexif()
    assert (tags[Base.Orientation], tags[Base.Make], tags.get_ifd(IFD.GPSInfo)) == (6, "Maker", {1: "N"})
    assert tags.get_ifd(IFD.Exif) == {Base.ISOSpeedRatings: 400}


def test_oversized_xmp_is_reported_and_a_large_profile_is_kept():
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="8" a="%b"/></x:xmpmeta>' % (b"a" * 70_000)
    profile = SRGB_PROFILE + bytes(1_500_000)
    assert write_image(Path("a.png"), ImageData(PIXELS, metadata={"xmp": xmp, "icc_profile": profile})) == ()
    dropped = write_image(Path("b.jpg"), read_image(Path("a.png")))
    assert dropped == (f"its XMP of {len(xmp)} bytes (too large for JPEG)",)
    image = Image.open("b.jpg")
    assert (image.info["icc_profile"], image.getexif()[Base.Orientation]) == (profile, 8)


JPEG_CODINGS = [{}, {"progressive": True}, {"restart_marker_rows": 1}]
TRAILERS = {
    "": b"",
    "motion photo video": create_samsung_trailer(b"Motion_Panorama_MP4_000", VIDEO),
    "its motion photo video": VIDEO,
    "its trailer": b"vendor text",
}


@pytest.mark.parametrize("coding", JPEG_CODINGS, ids=str)
@pytest.mark.parametrize("expected", TRAILERS)
def test_jpeg_without_an_end_marker_is_complete(coding, expected):
    jpeg = encode_test_image("JPEG", **coding)
    image = read_content(jpeg[:-2] + TRAILERS[expected])
    np.testing.assert_array_equal(image.pixels, Image.open(io.BytesIO(jpeg)))
    if expected:
        (description,) = image.dropped_content
        assert expected in description
    else:
        assert image.dropped_content == ()


@pytest.mark.parametrize("coding", JPEG_CODINGS, ids=str)
@pytest.mark.parametrize("trailer", [b"", bytes(9000), VIDEO, TRAILERS["motion photo video"]], ids=len)
def test_truncated_jpeg_is_rejected_with_any_trailer(coding, trailer):
    jpeg = encode_test_image("JPEG", **coding)
    last_marker_offset = max(jpeg.rfind(bytes([0xFF, marker])) for marker in (0xC4, *range(0xD0, 0xD8)))
    for size in (len(jpeg) // 2, len(jpeg) - 12, last_marker_offset):
        with pytest.raises(ImageError, match="input"):
            read_content(jpeg[:size] + trailer)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "BMP", "HEIC", "AVIF"])
def test_trailer_is_reported_and_padding_is_not(image_format):
    content = encode_test_image(image_format)
    assert read_content(content).dropped_content == read_content(content + bytes(100)).dropped_content == ()
    assert read_content(content + VIDEO).dropped_content == (f"its motion photo video (trailer of {len(VIDEO)} bytes)",)
    depth_trailer = create_samsung_trailer(b"DualShot_DepthMap_1", b"\1" * 50)
    assert read_content(content + depth_trailer).dropped_content == (
        f"its depth map (trailer of {len(depth_trailer)} bytes)",
    )


def test_unknown_segments_chunks_boxes_and_tags_are_reported():
    jpeg = insert_segments(encode_test_image("JPEG"), create_segment(0xE5, b"vendor"), create_segment(0xE6, bytes(20)))
    assert read_content(jpeg).dropped_content == ("its APP5 segment of 6 bytes",)
    assert read_content(insert_png_chunk(encode_test_image("PNG"), b"caBX", b"c2pa")).dropped_content == (
        "its caBX chunk of 4 bytes",
    )
    heic = encode_test_image("HEIC") + create_box(b"mpvd", VIDEO) + create_box(b"sefd", b"data")
    assert read_content(heic).dropped_content == (
        f"its motion photo video (mpvd box of {len(VIDEO)} bytes)",
        "its sefd box of 4 bytes",
    )
    tifffile.imwrite("a.tif", PIXELS, extratags=[(33550, 12, 3, (1.0, 1.0, 0.0))])
    assert read_image(Path("a.tif")).dropped_content == ("its TIFF tags ModelPixelScaleTag",)


def test_gain_map_and_a_video_after_it_are_both_reported():
    mpo = encode_test_image("MPO", save_all=True, append_images=[Image.fromarray(PIXELS[::2, ::2])])
    assert read_content(mpo + VIDEO).dropped_content == (
        "its gain map or other attached images",
        f"its motion photo video (trailer of {len(VIDEO)} bytes)",
    )


def test_heic_items_are_reported_but_not_tiles_alpha_or_thumbnails():
    rgba = np.dstack([PIXELS, PIXELS[..., 0]])
    assert (
        read_content(encode_test_image("HEIC", tile_size=64, thumbnails=[32], exif=create_exif(1))).dropped_content
        == ()
    )
    with_alpha = encode_test_image("HEIC", rgba)
    assert read_content(with_alpha).dropped_content == ()
    assert with_alpha.count(b"auxid:1") == 1
    assert read_content(with_alpha.replace(b"auxid:1", b"auxid:2")).dropped_content == ("its depth map",)
    item = {"type": "mime", "content_type": "video/mp4", "data": VIDEO}
    assert read_content(encode_test_image("HEIC", metadata=[item])).dropped_content == ("its video/mp4 item",)


def test_spatial_photo_gives_its_primary_image():
    second_eye = pillow_heif.from_pillow(Image.fromarray(PIXELS))[0]
    image = read_content(encode_test_image("HEIC", 255 - PIXELS, append_images=[second_eye], primary_index=1))
    assert compute_psnr(image.pixels, PIXELS) > 35
    assert image.dropped_content == ("its other image (such as the second eye of a spatial photo)",)


def test_heic_is_tiled_and_smaller_than_jpeg():
    pixels = np.asarray(Image.fromarray(data.chelsea()).resize((601, 401)))
    for name in ("a.heic", "a.jpg"):
        write_image(Path(name), ImageData(pixels))
    assert Path("a.heic").stat().st_size < 0.75 * Path("a.jpg").stat().st_size
    heif = pillow_heif.open_heif("a.heic")
    assert (heif.info["tiling"]["tile_width"], heif.info["tiling"]["tile_height"]) == (512, 512)
    assert compute_psnr(np.asarray(heif), pixels) > 40


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_p3_in_nclx_becomes_a_profile(suffix):
    image = read_content(encode_test_image("HEIC", color_primaries=12, transfer_characteristics=13))
    assert write_image(Path(f"a{suffix}"), image) == ()
    profile = io.BytesIO(Image.open(f"a{suffix}").info["icc_profile"])
    colors = Image.fromarray(np.array([[[255, 0, 0], [128, 128, 128]]], np.uint8))
    converted = ImageCms.profileToProfile(colors, io.BytesIO(SRGB_PROFILE), profile)
    # sRGB's red is color(display-p3 0.9175 0.2003 0.1386) in CSS.
    np.testing.assert_allclose(converted, [[[234, 51, 35], [128, 128, 128]]], atol=1)


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_avif_keeps_its_bit_depth_and_color_tags(bit_depth):
    max_value = 2**bit_depth - 1
    samples = np.rint(PIXELS * (max_value / 255)).astype(np.uint16)
    Path("a.avif").write_bytes(
        imagecodecs.avif_encode(samples, bitspersample=bit_depth, primaries=12, transfer=8, speed=10)
    )
    expected = underglass.restore(PIXELS.astype(np.uint16) * 257, **RESTORE_OPTIONS) / 257
    for name, white_level in (("b.avif", max_value), ("b.png", 65535)):
        (result,) = underglass.restore_files("a.avif", name, **RESTORE_OPTIONS)
        assert result.left_out == ()
        assert compute_psnr(imagecodecs.imread(name) * (255 / white_level), expected) > 35
    assert b"nclx" + struct.pack(">HH", 12, 8) in Path("b.avif").read_bytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_keeps_its_metadata_alpha_and_orientation(orientation):
    rgba = np.dstack([PIXELS, PIXELS[..., 0]])
    xmp = b"<x:xmpmeta/>"
    content = encode_test_image("AVIF", rgba, exif=create_exif(orientation), xmp=xmp, icc_profile=SRGB_PROFILE)
    assert write_image(Path("a.avif"), read_content(content)) == ()
    before = Image.open(io.BytesIO(content))
    after = Image.open("a.avif")
    assert (after.info["xmp"], after.info["icc_profile"], after.getexif()[Base.Make]) == (xmp, SRGB_PROFILE, "Maker")
    # Pillow takes the orientation from the `irot` and `imir` boxes.
    assert after.getexif().get(Base.Orientation, 1) == orientation
    assert compute_psnr(np.asarray(ImageOps.exif_transpose(after)), np.asarray(ImageOps.exif_transpose(before))) > 38


def create_hdr_profiles(code, name):
    """Return profiles that state HDR by their description, by their `cicp` tag and, for PQ, by their curve."""
    described = SRGB_PROFILE.replace("sRGB built-in".encode("utf-16-be"), f"2100 {name:8}".encode("utf-16-be"))
    tagged = bytearray(SRGB_PROFILE)
    entry_offset = tagged.index(b"chrm")
    tagged[entry_offset : entry_offset + 4] = b"cicp"
    data_offset = int.from_bytes(tagged[entry_offset + 4 : entry_offset + 8])
    tagged[data_offset : data_offset + 12] = b"cicp" + bytes([0, 0, 0, 0, 9, code, 0, 1])
    if name != "PQ":
        return [described, bytes(tagged)]
    root = np.linspace(0, 1, 1024) ** (1 / 78.84375)
    pq_curve = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    with_curve = imagecodecs.cms_profile(
        "gray", whitepoint=(0.3127, 0.329, 1), transferfunction=pq_curve.astype(np.float32)
    )
    return [described, bytes(tagged), with_curve]


@pytest.mark.parametrize(("code", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_is_rejected_with_the_name_of_its_transfer_function(run_cli, code, name):
    contents = [
        imagecodecs.avif_encode(PIXELS.astype(np.uint16) * 4, bitspersample=10, transfer=code, speed=10),
        encode_test_image("HEIC", color_primaries=9, transfer_characteristics=code, tile_size=64),
        insert_png_chunk(encode_test_image("PNG", icc_profile=SRGB_PROFILE), b"cICP", bytes([9, code, 0, 1])),
        *(encode_test_image("JPEG", icc_profile=profile) for profile in create_hdr_profiles(code, name)),
    ]
    for content in contents:
        Path("input").write_bytes(content)
        run_cli(*RESTORE_COMMAND, "input", "-o", "out.png", "--encoding", "srgb").assert_error(
            f"HDR transfer function {name}"
        )
    assert not Path("out.png").exists()


def write_camera_raw(path):
    """The first image is a preview that is not marked as reduced, and the mosaic follows it."""
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(PIXELS, subifds=1, extratags=[(Base.DNGVersion, 1, 4, (1, 4, 0, 0))])
        tiff.write(np.zeros((128, 256), np.uint16), photometric="cfa")


def test_each_file_of_a_directory_is_restored_or_listed(run_cli):
    Path("in/sub").mkdir(parents=True)
    formats = {"a.avif": "AVIF", "b.HIF": "HEIC", "c.jfif": "JPEG", "d.mpo": "JPEG", ".trashed.jpg": "JPEG"}
    for name, image_format in formats.items():
        Path("in", name).write_bytes(encode_test_image(image_format))
    write_camera_raw("in/sub/e.nef")
    for name in ("notes.txt", ".DS_Store", "._c.jfif", "Thumbs.db"):
        Path("in", name).touch()
    cli_result = run_cli(*RESTORE_COMMAND, "in", "-o", "out", "--json")
    results = json.loads(cli_result.stdout)
    expected_skipped = ["in/.trashed.jpg", "in/notes.txt", "in/sub/e.nef"]
    assert cli_result.exit_code == 0
    assert [result["output"] for result in results] == ["out/a.avif", "out/b.HIF", "out/c.jfif", "out/d.mpo"]
    assert [path for result in results for path in result["skipped"]] == expected_skipped
    (warning,) = cli_result.stderr.splitlines()
    assert warning.startswith("warning: skipped") and warning.endswith(", ".join(expected_skipped))
    run_cli(*RESTORE_COMMAND, "in/sub/e.nef", "-o", "raw").assert_error("e.nef", "camera raw")
    run_cli(*RESTORE_COMMAND, "in/sub", "-o", "raw").assert_error("in/sub", "no images", ".nef")
