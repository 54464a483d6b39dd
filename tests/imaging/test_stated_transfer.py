"""The transfer function that a file states, in each command that reads images."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin
from PIL.ExifTags import IFD, Base
from skimage import data

import underglass
from underglass.calibration.optics_fit import find_encoding
from underglass.core.errors import ImageError
from underglass.data.encoding_selection import choose_encoding
from underglass.data.pairs import Pair, PairSet, list_tags
from underglass.imaging.image_io import read_image, write_image
from underglass.imaging.metrics import compute_psnr
from underglass.tests.imaging.image_files import SRGB_PROFILE

LINEAR_PIXELS = np.asarray(Image.fromarray(data.chelsea()).resize((128, 64))) // 3
RESTORE_OPTIONS = {"panel": "poled", "network": "preview"}
RESTORE_COMMAND = ("restore", "--panel", "poled", "--network", "preview")


def convert_to_srgb(pixels):
    """Return the linear uint8 `pixels` in sRGB, by the formula of IEC 61966-2-1."""
    linear_rgb = pixels / 255
    encoded = np.where(linear_rgb <= 0.0031308, 12.92 * linear_rgb, 1.055 * linear_rgb ** (1 / 2.4) - 0.055)
    return np.rint(255 * encoded).astype(np.uint8)


def create_profile(gamma, color_space="rgb"):
    primaries = (0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1) if color_space == "rgb" else None
    return imagecodecs.cms_profile(color_space, whitepoint=(0.3127, 0.329, 1), primaries=primaries, gamma=gamma)


def create_chunks(**bodies):
    chunks = PngImagePlugin.PngInfo()
    for chunk_type, body in bodies.items():
        chunks.add(chunk_type.encode(), body)
    return chunks


def create_exif(color_space, interoperability_index):
    tags = Image.Exif()
    tags[IFD.Exif] = {Base.ColorSpace: color_space, IFD.Interop: {1: interoperability_index}}
    return tags.tobytes()


def write_tagged_image(name, pixels=LINEAR_PIXELS, **options):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".heic":
        pillow_heif.encode("RGB", pixels.shape[1::-1], pixels.tobytes(), path, **options)
    else:
        Image.fromarray(pixels).save(path, **options)
    return path


def read_transfer(**options):
    return read_image(write_tagged_image("tagged.png", **options)).transfer


TAGGED_FILES = {
    "untagged.jpg": ({}, None),
    "untagged.png": ({}, None),
    "unspecified.heic": ({"color_primaries": 2, "transfer_characteristics": 2}, None),
    "uncalibrated.jpg": ({"exif": create_exif(0xFFFF, "R98")}, None),
    "invalid-profile.jpg": ({"icc_profile": b"invalid"}, None),
    "profile.jpg": ({"icc_profile": SRGB_PROFILE}, "srgb"),
    "gamma-profile.tif": ({"icc_profile": create_profile(2.2)}, "srgb"),
    "profile-over-exif.jpg": ({"icc_profile": create_profile(1.0), "exif": create_exif(1, "R98")}, "linear"),
    "gray.png": ({"pixels": LINEAR_PIXELS[..., 0], "icc_profile": create_profile(1.0, "gray")}, "linear"),
    "gray-chunk.png": ({"pixels": LINEAR_PIXELS[..., 0], "pnginfo": create_chunks(sRGB=b"\0")}, "srgb"),
    "exif.jpg": ({"exif": create_exif(1, "R98")}, "srgb"),
    "adobe-rgb.jpg": ({"exif": create_exif(0xFFFF, "R03")}, "srgb"),
    "chunk.png": ({"pnginfo": create_chunks(sRGB=b"\0", gAMA=struct.pack(">I", 100_000))}, "srgb"),
    "gamma.png": ({"pnginfo": create_chunks(gAMA=struct.pack(">I", 100_000))}, "linear"),
    "cicp.png": ({"pnginfo": create_chunks(cICP=bytes([1, 8, 0, 1])), "icc_profile": SRGB_PROFILE}, "linear"),
    "srgb.heic": ({"color_primaries": 1, "transfer_characteristics": 13}, "srgb"),
    "bt709.heic": ({"color_primaries": 1, "transfer_characteristics": 1}, "srgb"),
    "prophoto.png": ({"icc_profile": create_profile(1.8)}, "gamma 1.8"),
}


@pytest.mark.parametrize("name", TAGGED_FILES)
def test_tag_is_read_and_survives_each_output_format(name):
    options, expected_tag = TAGGED_FILES[name]
    image = read_image(write_tagged_image(name, **options), preserve_format=True)
    assert (image.transfer and image.transfer.tag) == expected_tag
    for suffix in (".png", ".jpg", ".webp", ".tif", ".heic", ".avif"):
        assert write_image(Path(f"out{suffix}"), image) == ()
        transfer = read_image(Path(f"out{suffix}")).transfer
        assert (transfer and transfer.tag) == expected_tag, suffix


def test_srgb_file_restores_like_its_linear_original(run_cli):
    write_tagged_image("in/linear.png")
    write_tagged_image("in/srgb.png", convert_to_srgb(LINEAR_PIXELS), icc_profile=SRGB_PROFILE)
    results = json.loads(run_cli(*RESTORE_COMMAND, "in", "-o", "out", "--json").stdout)
    assert [(result["encoding"], result["encoding_reason"]) for result in results] == [
        ("linear", "the panel's, as the file is untagged"),
        ("srgb", "the file states sRGB in its ICC profile"),
    ]
    expected = convert_to_srgb(np.asarray(Image.open("out/linear.png")))
    np.testing.assert_array_equal(Image.open("out/srgb.png"), expected)
    np.testing.assert_array_equal(underglass.restore("in/srgb.png", **RESTORE_OPTIONS), expected)


def test_unsupported_curve_is_rejected_unless_the_option_overrides_it(run_cli):
    write_tagged_image("a.png", icc_profile=create_profile(1.8))
    run_cli(*RESTORE_COMMAND, "a.png", "-o", "b.png").assert_error("a.png", "gamma 1.8", "--encoding")
    assert (
        "encoding linear: set by --encoding"
        in run_cli(*RESTORE_COMMAND, "a.png", "-o", "b.png", "--encoding", "linear").stdout
    )
    np.testing.assert_array_equal(Image.open("b.png"), underglass.restore(LINEAR_PIXELS, **RESTORE_OPTIONS))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ({}, "srgb"),
        ({"sha256": "own", "calibration_tags": []}, "srgb"),
        ({"sha256": "own", "calibration_tags": ["srgb"]}, "linear"),
        ({"sha256": "own"}, "linear"),
    ],
    ids=["shipped", "untagged-calibration", "tagged-calibration", "no-record"],
)
def test_calibration_files_decide_what_an_srgb_tag_means_for_a_linear_panel(header, expected):
    shipped = underglass.Panel.open("toled")
    panel = replace(shipped, header=shipped.header | header)
    assert choose_encoding(panel, read_transfer(icc_profile=SRGB_PROFILE), None).encoding == expected


@pytest.mark.parametrize(("code", "expected"), [(2, "linear"), (1, "srgb"), (8, "linear"), (13, "srgb")])
def test_video_is_restored_in_its_stated_transfer(code, expected):
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=128, height=64)
        stream.codec_context.color_trc = code
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(LINEAR_PIXELS, "rgb24")), *stream.encode()])
    (result,) = underglass.restore_files("a.mp4", "default.mp4", **RESTORE_OPTIONS)
    underglass.restore_files("a.mp4", "stated.mp4", encoding=expected, **RESTORE_OPTIONS)
    assert result.encoding == expected
    assert Path("default.mp4").read_bytes() == Path("stated.mp4").read_bytes()


def test_eval_and_training_read_each_side_of_a_pair_by_its_tag():
    reference = LINEAR_PIXELS * 3
    write_tagged_image("pairs/LQ/a.png", convert_to_srgb(LINEAR_PIXELS), icc_profile=SRGB_PROFILE)
    write_tagged_image("pairs/HQ/a.png", reference)
    expected = compute_psnr(
        convert_to_srgb(underglass.restore(LINEAR_PIXELS, **RESTORE_OPTIONS)), convert_to_srgb(reference)
    )
    assert underglass.evaluate("pairs", **RESTORE_OPTIONS).mean.psnr == pytest.approx(expected)
    (pair,) = PairSet("pairs", panel=underglass.Panel.open("poled"))
    np.testing.assert_array_equal([pair.capture, pair.reference], [LINEAR_PIXELS, reference])


@pytest.mark.slow
def test_synthesized_pairs_are_tagged_with_the_encoding_of_their_synthesis(calibrated_panel):
    panel = replace(calibrated_panel, header=calibrated_panel.header | {"calibration_tags": []})
    clean = convert_to_srgb(LINEAR_PIXELS)
    write_tagged_image("tagged/a.png", clean, pnginfo=create_chunks(sRGB=b"\0"))
    write_tagged_image("untagged/a.png", clean)
    captures = []
    for source, encoding, expected in (
        ("tagged", None, "srgb"),
        ("untagged", "srgb", "srgb"),
        ("tagged", "linear", "linear"),
    ):
        underglass.synthesize(source, "pairs", panel=panel, encoding=encoding, overwrite=True)
        (pair,) = PairSet("pairs")
        assert [transfer.encoding for transfer in pair.transfers] == [expected] * 2
        captures.append(pair.capture)
    np.testing.assert_array_equal(captures[0], captures[1])
    assert not np.array_equal(captures[0], captures[2])


def test_calibration_uses_the_tags_and_rejects_conflicting_ones():
    srgb = read_transfer(icc_profile=SRGB_PROFILE)
    linear = read_transfer(icc_profile=create_profile(1.0))

    def create_pairs(*transfers):
        return [
            Pair("a", LINEAR_PIXELS // 2, LINEAR_PIXELS, transfers=transfers),
            Pair("untagged", LINEAR_PIXELS // 2, LINEAR_PIXELS),
        ]

    assert find_encoding(create_pairs(srgb, None)) == "srgb"
    assert find_encoding(create_pairs(linear, linear)) == "linear"
    assert list_tags(create_pairs(srgb, linear)) == ["linear", "srgb"]
    with pytest.raises(ImageError, match=r"capture of pair a states sRGB .* reference of pair a states linear"):
        find_encoding(create_pairs(srgb, linear))


@pytest.mark.slow
def test_trial_fit_detects_linear_encoding_from_a_single_pair(pairs):
    assert find_encoding([PairSet(pairs)[0]]) == "linear"


@pytest.mark.slow
def test_encoding_is_srgb_if_both_trial_fits_are_poor():
    """Each capture has its own local tone mapping, as from a phone's automatic processing."""
    generator = np.random.default_rng(0)
    reference = LINEAR_PIXELS + 80
    offsets = [np.kron(generator.integers(-30, 30, (4, 8, 1)), np.ones((16, 16, 1))) for _ in range(3)]
    assert find_encoding([Pair("a", (reference + offset).astype(np.uint8), reference) for offset in offsets]) == "srgb"
