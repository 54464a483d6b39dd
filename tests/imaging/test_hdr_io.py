"""Tests of the HDR readers, against files that are written here from the formats' specifications."""

import struct
from pathlib import Path

import numpy as np
import pytest

from underglass.core.errors import ImageError
from underglass.imaging.hdr_io import read_exr, read_hdr_image

SCENE = np.exp(np.random.default_rng(0).uniform(-6, 8, (5, 7, 3))).astype(np.float32)


def encode_exr(planes: dict[str, np.ndarray]) -> bytes:
    """Return an uncompressed scanline OpenEXR file of float16 or float32 `planes`."""
    names = sorted(planes)
    height, width = planes[names[0]].shape
    channels = [name.encode() + struct.pack("<xi4xii", planes[name].itemsize // 2, 1, 1) for name in names]
    window = struct.pack("<4i", 0, 0, width - 1, height - 1)
    attributes = [
        (b"channels\0chlist", b"".join(channels) + b"\0"),
        (b"compression\0compression", b"\0"),
        (b"dataWindow\0box2i", window),
        (b"displayWindow\0box2i", window),
        (b"lineOrder\0lineOrder", b"\0"),
    ]
    header = b"v/1\x01\x02\0\0\0"
    header += b"".join(key + struct.pack("<xi", len(value)) + value for key, value in attributes) + b"\0"
    rows = [b"".join(planes[name][y].tobytes() for name in names) for y in range(height)]
    blocks = [struct.pack("<ii", y, len(row)) + row for y, row in enumerate(rows)]
    offsets = len(header) + 8 * height + len(blocks[0]) * np.arange(height, dtype="<u8")
    return header + offsets.tobytes() + b"".join(blocks)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("names", ["RGB", "RGBA", "Y", "YA"])
def test_exr_samples_are_exact(tmp_path: Path, dtype: type, names: str) -> None:
    samples = SCENE.astype(dtype)
    path = tmp_path / "scene.exr"
    path.write_bytes(encode_exr({name: samples[..., index % 3] for index, name in enumerate(names)}))
    np.testing.assert_array_equal(read_exr(path), samples[..., : len(names.rstrip("A"))])
    assert read_hdr_image(path).shape == SCENE.shape


def test_radiance_mantissas_are_scaled_by_the_exponent(tmp_path: Path) -> None:
    path = tmp_path / "scene.hdr"
    pixels = bytes([128, 64, 32, 129, 200, 100, 0, 138])
    path.write_bytes(b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 1 +X 2\n" + pixels)
    np.testing.assert_allclose(read_hdr_image(path), [[[1, 0.5, 0.25], [800, 400, 0]]])


def test_npy_keeps_its_range_and_clips_negative_samples(tmp_path: Path) -> None:
    np.save(tmp_path / "scene.npy", SCENE - 1)
    np.testing.assert_array_equal(read_hdr_image(tmp_path / "scene.npy"), np.maximum(SCENE - 1, 0))


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("empty.exr", b"", "empty.exr"),
        ("cut.exr", encode_exr({"Y": SCENE[..., 0]})[:-40], "not a valid OpenEXR"),
        ("text.hdr", b"ENVI\nsamples = 3", "not a valid Radiance"),
        ("cut.hdr", b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 2 +X 2\n\x80", "not a valid Radiance"),
        ("nan.npy", SCENE * np.nan, "105 NaN or infinite"),
        ("integer.npy", SCENE.astype(int), "array of floats"),
        ("planes.npy", SCENE[..., :2], "array of floats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_refused(tmp_path: Path, name: str, content: bytes | np.ndarray, expected_message: str) -> None:
    path = tmp_path / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        np.save(path, content)
    with pytest.raises(ImageError, match=expected_message):
        read_hdr_image(path)
