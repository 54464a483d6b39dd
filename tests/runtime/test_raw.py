"""Restoring packed Bayer raw frames."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import underglass
from underglass.imaging.bayer import demosaic_bilinear, mosaic_image
from underglass.imaging.metrics import compute_psnr
from underglass.imaging.raw import Raw
from underglass.model.registry import build_network
from underglass.synthesis.sample_images import render_sample_scene
from underglass.tests.helpers import save_image
from underglass.tests.runtime.sample_inputs import SENSOR, create_8_bit_image


def pack_bayer(pixels, pattern="rggb"):
    """Return the (H/2, W/2, 4) samples that a sensor with `pattern` keeps of the RGB `pixels`."""
    planes = []
    for (row, column), color in zip([(0, 0), (0, 1), (1, 0), (1, 1)], pattern, strict=True):
        planes.append(pixels[row::2, column::2, "rgb".index(color)])
    return np.stack(planes, 2)


@pytest.fixture(scope="module")
def capture():
    return underglass.Simulator("toled")(np.asarray(Image.fromarray(data.coffee()).resize((602, 322))))


@pytest.fixture(scope="module")
def restored(capture):
    return underglass.restore(capture, panel="toled", network="rdunet")


@given(st.sampled_from(["rggb", "grbg", "gbrg", "bggr"]), st.integers(2, 9), st.integers(2, 9))
def test_demosaicing_reproduces_a_ramp_from_any_pattern(pattern, row_count, column_count):
    y, x = np.mgrid[: 2 * row_count, : 2 * column_count]
    ramp = np.stack([4 * x + 2 * y, 200 - 6 * y, 20 + 2 * x], 2).astype(np.uint8)
    np.testing.assert_array_equal(Raw(pack_bayer(ramp, pattern), pattern).to_rgb()[1:-1, 1:-1], ramp[1:-1, 1:-1])


def test_raw_network_bypass_is_initialized_to_bilinear_demosaicing():
    network = build_network("rdunet")
    raw = mosaic_image(data.astronaut()[:64, :64]) / np.float32(255)
    with torch.no_grad():
        output = network.unpack(network.bypass(network.pack(torch.from_numpy(raw).permute(2, 0, 1)[None])))
    np.testing.assert_allclose(output[0].permute(1, 2, 0)[1:-1, 1:-1], demosaic_bilinear(raw)[1:-1, 1:-1], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "options"),
    [
        pytest.param(lambda cells: cells, (), id="uint8"),
        pytest.param(lambda cells: cells.transpose(2, 0, 1), (), id="channels_first"),
        pytest.param(lambda cells: cells / 255, (), id="float"),
        pytest.param(lambda cells: cells.astype(">u2") * 4 + 64, ("--white", 1084, "--black", 64), id="uint16"),
    ],
)
def test_common_array_layouts_give_the_same_output(capture, restored, run_cli, convert, options):
    np.save("raw.npy", convert(pack_bayer(capture)))
    assert run_cli("restore", "raw.npy", "--panel", "toled", "-o", "out", "--compare", *options).exit_code == 0
    np.testing.assert_array_equal(Image.open("out/raw.png"), restored)


@pytest.mark.slow
def test_other_bayer_pattern_gives_a_similar_output(capture, restored):
    np.save("raw.npy", pack_bayer(capture, "gbrg"))
    actual = underglass.restore("raw.npy", panel="toled", raw=underglass.RawFormat("gbrg"))
    assert compute_psnr(actual, restored) > 28


@pytest.mark.parametrize(
    ("array", "options", "expected_substring"),
    [
        (np.zeros((8, 8, 3), np.uint8), (), "(8, 8, 3)"),
        (np.zeros((8, 8, 4), np.uint16), (), "--white"),
        (np.full((8, 8, 4), 1023.0), (), "--white"),
        (np.full((8, 8, 4), np.nan), (), "nan"),
        (np.array([{}]), (), "not a valid numeric .npy"),
        (np.zeros((8, 8, 4), np.uint8), ("--network", "photo"), "rdunet"),
    ],
)
def test_invalid_raw_file_is_named_in_the_error(run_cli, array, options, expected_substring):
    np.save("x.npy", array)
    run_cli("restore", "x.npy", "--panel", "toled", "-o", "x.png", *options).assert_error("x.npy", expected_substring)
    assert not Path("x.png").exists()


@pytest.mark.parametrize("size", [(1, 1), (7, 130), (129, 65)])
def test_raw_network_accepts_rgb_images_of_any_size(size):
    pixels = create_8_bit_image(*size)
    assert underglass.restore(pixels, panel="toled", network="rdunet").shape == pixels.shape


@pytest.mark.slow
@pytest.mark.parametrize(("panel", "min_gain"), [("toled", 4), ("poled", 8)])
def test_shipped_raw_network_scores_higher_than_bilinear_demosaicing(panel, min_gain, run_cli):
    save_image(Path("scene.png"), render_sample_scene(SENSOR), compress_level=0)
    assert run_cli("synthesize", "scene.png", "--panel", panel, "-o", "pairs").exit_code == 0
    mean = json.loads(run_cli("eval", "pairs", "--panel", panel, "--network", "rdunet", "--json").stdout)["mean"]
    assert mean["psnr"] > mean["capture_psnr"] + min_gain
