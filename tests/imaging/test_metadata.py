"""Preserving EXIF, XMP, ICC profiles and format-specific tags, and reporting what is dropped."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.ExifTags import IFD, Base

import underglass
from underglass.imaging.exif import get_orientation, remove_stale_metadata
from underglass.imaging.image_io import read_image, write_image
from underglass.imaging.metrics import compute_psnr
from underglass.tests.imaging.image_files import (
    CAPTURE,
    CAPTURE_16_BIT,
    MAKER_NOTE,
    RESTORE_COMMAND,
    RESTORE_OPTIONS,
    SUFFIXES,
    XMP,
    create_exif,
    create_png_chunk,
    open_image,
    read_displayed_pixels,
    write_16_bit_png,
    write_test_image,
)

P3_PROFILE = imagecodecs.cms_profile(
    "rgb", whitepoint=(0.3127, 0.329, 1), primaries=(0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1), gamma=2.2
)


def assert_has_metadata(name, orientation):
    image = open_image(name)
    assert image.info["icc_profile"] == P3_PROFILE
    assert image.info["xmp"] == XMP
    tags = image.getexif()
    assert tags[Base.Make] == "Maker"
    assert tags[Base.Orientation] == orientation
    assert tags.get_ifd(IFD.GPSInfo) == {1: "N"}
    assert tags.get_ifd(IFD.Exif) == {Base.ISOSpeedRatings: 400, Base.MakerNote: MAKER_NOTE}


def create_exif_chunk(orientation):
    return create_png_chunk(b"eXIf", create_exif(orientation).removeprefix(b"Exif\0\0"))


def restore_file(input_name, output_name):
    """Return the content that the output drops."""
    (result,) = underglass.restore_files(input_name, output_name, **RESTORE_OPTIONS)
    return result.left_out


@pytest.mark.parametrize(("suffix", "other_suffix"), list(zip(SUFFIXES, [*SUFFIXES[1:], ".jpg"], strict=True)))
def test_profile_exif_and_xmp_are_kept_within_and_between_formats(run_cli, suffix, other_suffix):
    write_test_image(f"a{suffix}", CAPTURE, exif=create_exif(6), icc_profile=P3_PROFILE, xmp=XMP)
    for name in (f"b{suffix}", f"b{other_suffix}"):
        assert run_cli(*RESTORE_COMMAND, f"a{suffix}", "-o", name).stderr == ""
        assert_has_metadata(name, orientation=6)


def test_16_bit_image_keeps_its_metadata():
    color_chunks = create_png_chunk(b"gAMA", struct.pack(">I", 45455)) + create_png_chunk(b"cICP", bytes([12, 4, 0, 1]))
    leading_chunks = [
        color_chunks,
        create_png_chunk(b"iCCP", b"P3\0\0" + zlib.compress(P3_PROFILE)),
        create_png_chunk(b"pHYs", struct.pack(">IIB", 11811, 11811, 1)),
    ]
    trailing_chunks = [
        create_exif_chunk(8),
        create_png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        create_png_chunk(b"tEXt", b"Title\0Cat"),
    ]
    write_16_bit_png("a.png", CAPTURE_16_BIT, b"".join(leading_chunks), b"".join(trailing_chunks))
    for input_name, output_name in (("a.png", "b.png"), ("a.png", "b.tif"), ("b.tif", "c.tif")):
        restore_file(input_name, output_name)
        assert_has_metadata(output_name, orientation=8)
        assert open_image(output_name).info["dpi"] == pytest.approx((300, 300), abs=0.01)
        assert imagecodecs.imread(output_name).dtype == np.uint16
    assert color_chunks in Path("b.png").read_bytes()
    assert open_image("b.png").info["Title"] == "Cat"


def test_exif_after_the_pixel_data_of_an_8_bit_png_is_kept():
    write_test_image("a.png", CAPTURE)
    content = Path("a.png").read_bytes()
    end_chunk = create_png_chunk(b"IEND", b"")
    Path("a.png").write_bytes(content.removesuffix(end_chunk) + create_exif_chunk(6) + end_chunk)
    write_image(Path("b.png"), read_image(Path("a.png")))
    assert open_image("b.png").getexif()[Base.Orientation] == 6


def test_tiff_keeps_iptc_and_non_ascii_text():
    keywords = b"\x1c\x02\x19\x00\x03cat"
    artist = "Jürgen 猫"
    tags = [(Base.IPTCNAA, 4, 2, struct.unpack("<2I", keywords)), (Base.Artist, 2, 0, artist.encode())]
    tifffile.imwrite("a.tif", CAPTURE_16_BIT, extratags=tags)
    assert restore_file("a.tif", "b.tif") == ()
    with tifffile.TiffFile("b.tif") as tiff:
        assert tiff.pages[0].tags[Base.IPTCNAA].value == keywords
        assert tiff.pages[0].tags[Base.Artist].value == artist
    assert restore_file("a.tif", "b.png") == ("the tags that only TIFF has",)


def test_jpeg_keeps_its_comment_and_drops_its_unrestored_thumbnail():
    write_test_image("thumbnail.jpg", CAPTURE[:8, :8])
    thumbnail = Path("thumbnail.jpg").read_bytes()
    first_ifd = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, Base.Orientation, 3, 1, 6, 26)
    thumbnail_ifd = struct.pack(
        "<HHHIIHHIII", 2, Base.JpegIFOffset, 4, 1, 56, Base.JpegIFByteCount, 4, 1, len(thumbnail), 0
    )
    write_test_image("a.jpg", CAPTURE, exif=first_ifd + thumbnail_ifd + thumbnail, comment="Mine", dpi=(300, 300))
    assert open_image("a.jpg").getexif().get_ifd(IFD.IFD1)
    restore_file("a.jpg", "b.jpg")
    image = open_image("b.jpg")
    assert dict(image.getexif()) == {Base.Orientation: 6}
    assert image.getexif().get_ifd(IFD.IFD1) == {}
    assert image.info["comment"] == b"Mine"
    assert image.info["dpi"] == (300, 300)
    assert thumbnail not in Path("b.jpg").read_bytes()


@given(st.integers(0, len(create_exif())), st.binary(max_size=6), st.booleans())
def test_damaged_exif_keeps_a_valid_orientation(offset, damage, is_truncated):
    exif = create_exif(6)
    remainder = b"" if is_truncated else exif[offset + len(damage) :]
    metadata = {"exif": exif[:offset] + damage + remainder}
    assert get_orientation(metadata) in range(1, 9)
    assert get_orientation(remove_stale_metadata(metadata)) == get_orientation(metadata)


def restore_with_warning(run_cli, input_name, output_name):
    """Return the only line of stderr, which must be a warning."""
    result = run_cli(*RESTORE_COMMAND, input_name, "-o", output_name)
    assert result.exit_code == 0
    (warning,) = result.stderr.splitlines()
    assert warning.startswith("warning: ")
    return warning


def test_attachments_in_xmp_are_reported_and_their_properties_removed(run_cli):
    directory = b"<Container:Directory><rdf:Seq><rdf:li/></rdf:Seq></Container:Directory></rdf:Description>"
    xmp = XMP.replace(b"/>", b' GCamera:MotionPhoto="1" hdrgm:Version="1.0">' + directory)
    write_test_image("a.jpg", CAPTURE, xmp=xmp)
    assert "motion photo video" in restore_with_warning(run_cli, "a.jpg", "b.jpg")
    assert open_image("b.jpg").info["xmp"] == XMP.replace(b"/>", b"></rdf:Description>")


def test_attached_images_and_cmyk_are_reported_and_the_primary_image_is_restored(run_cli):
    image = Image.fromarray(CAPTURE)
    image.save("multiple.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    image.convert("CMYK").save("cmyk.jpg")
    assert "attached images" in restore_with_warning(run_cli, "multiple.jpg", "a.jpg")
    assert "CMYK" in restore_with_warning(run_cli, "cmyk.jpg", "b.jpg")
    assert compute_psnr(read_displayed_pixels("a.jpg"), read_displayed_pixels("b.jpg")) > 28


def test_jpeg_output_reports_the_dropped_bit_depth_and_alpha():
    write_16_bit_png("a.png", np.dstack([CAPTURE_16_BIT, CAPTURE_16_BIT[..., 0]]))
    assert restore_file("a.png", "b.jpg") == ("its bits beyond 8", "its alpha")
