"""`calibrate` from a measured PSF or an aperture, with and without pairs."""

import json
import re
import shlex
from functools import partial

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage, signal
from skimage import data

import underglass
from underglass.calibration import calibrate as calibrate_module
from underglass.calibration.psf_files import load_kernel
from underglass.core.errors import ImageError, UnderglassWarning
from underglass.core.geometry import Size
from underglass.tests.helpers import save_image
from underglass.tests.imaging.test_hdr_io import encode_exr

SENSOR = Size(192, 128)
SENSOR_OPTIONS = ("--sensor", SENSOR, "--encoding", "linear", "-o", "panel")
LENS_OPTIONS = ("--pitch", 100, "--focal-length", 2, "--f-number", 2, "--pixel-size", 4)


@pytest.fixture
def skip_plot(monkeypatch):
    monkeypatch.setattr(calibrate_module, "plot_panel_model", lambda *_: None)


def build_comet_psf():
    """Return a (41, 61, 3) PSF in arbitrary units, with a tail on one side that differs between the colours."""
    psf = np.zeros((41, 61, 3))
    psf[20, 30] = 50
    steps = np.arange(1, 20)
    psf[20 - steps, 30 + steps] = [1, 2, 3]
    return ndimage.gaussian_filter(psf, (0.7, 0.7, 0))


def write_exr(path, psf):
    path.write_bytes(encode_exr(dict(zip("RGB", np.float32(psf).transpose(2, 0, 1), strict=True))))


def load_scene(load_image=data.astronaut):
    return np.asarray(Image.fromarray(load_image()).resize(SENSOR))


def convolve_with_scipy(scene, psf):
    padded = np.pad(scene, [(side // 2, side // 2) for side in psf.shape[:2]] + [(0, 0)], "edge")
    return signal.fftconvolve(padded, psf / psf.sum((0, 1)), "valid", axes=(0, 1))


def calibrate_camera(output_directory, psf, encoding="linear", **options):
    camera = underglass.CameraSpec(psf, SENSOR, **{"full_well": np.inf, **options})
    return underglass.calibrate(None, output_directory, camera=camera, encoding=encoding)


@pytest.mark.slow
def test_command_writes_a_panel_that_simulates_scipys_convolution(run_cli, tmp_path):
    np.save(tmp_path / "psf.npy", build_comet_psf())
    options = ("--transmittance", "0.9,0.7,0.5", "--full-well", "inf")
    result = run_cli("calibrate", "--psf", "psf.npy", *options, *SENSOR_OPTIONS)
    assert result.exit_code == 0
    assert "not checked against any capture" in result.stdout
    assert "1 measured PSF" in result.stdout
    assert {path.name for path in (tmp_path / "panel").iterdir()} == {
        "MODEL_CARD.md",
        "calibration.png",
        "panel.safetensors",
    }
    expected = convolve_with_scipy(load_scene(), build_comet_psf()) * [0.9, 0.7, 0.5]
    assert np.abs(underglass.Simulator(tmp_path / "panel")(load_scene()) - expected).max() < 0.51


def test_srgb_panel_convolves_in_linear_light(tmp_path, skip_plot):
    values = load_scene() / 255
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    blurred = convolve_with_scipy(linear, build_comet_psf()).clip(0)
    expected = 255 * np.where(blurred <= 0.0031308, 12.92 * blurred, 1.055 * blurred ** (1 / 2.4) - 0.055)
    panel = calibrate_camera(tmp_path, build_comet_psf(), "srgb")
    assert np.abs(underglass.Simulator(panel)(load_scene()) - expected).max() < 0.52


def test_noise_follows_the_full_well_and_the_read_noise(tmp_path, skip_plot):
    simulate = underglass.Simulator(calibrate_camera(tmp_path, np.ones((1, 1)), full_well=1000, read_noise=15))
    for value in (40, 200):
        capture = simulate(np.full((128, 192, 3), value, np.uint8))
        assert capture.std() == pytest.approx(255 * np.sqrt(15**2 + 1000 * value / 255) / 1000, rel=0.02)


def test_each_field_position_has_its_own_psf(tmp_path, skip_plot):
    psfs = {(30, 40): np.ones((1, 5)), (160, 90): np.ones((5, 1, 3))}
    scene = np.zeros((128, 192, 3), np.uint8)
    scene[40, 30] = scene[90, 160] = 250
    expected = np.zeros_like(scene)
    expected[40, 28:33] = expected[88:93, 160] = 50
    np.testing.assert_array_equal(underglass.Simulator(calibrate_camera(tmp_path, psfs))(scene), expected)


def test_wide_psf_counts_as_broad_glare(tmp_path, skip_plot):
    psf = np.zeros((1, 201))
    psf[0, [100, 190]] = 0.7, 0.3
    assert calibrate_camera(tmp_path, psf).broad_glare_fraction == pytest.approx(0.3)


@pytest.mark.parametrize(
    "source_options",
    [
        ("--psf", "a b.npy", "--psf", "c.npy", "--psf-position", "9,9", "--psf-position", "150,99", "--center-psf"),
        ("--aperture", "mask.png", *LENS_OPTIONS, "--bandwidth", 0, "--transmittance", 0.3, "--read-noise", 2),
    ],
)
def test_model_card_command_reproduces_the_panel(source_options, run_cli, tmp_path, skip_plot):
    np.save(tmp_path / "a b.npy", build_comet_psf()[5:])
    np.save(tmp_path / "c.npy", np.eye(3))
    save_image(tmp_path / "mask.png", np.uint8([[255, 0, 0]]))
    assert json.loads(run_cli("calibrate", *source_options, *SENSOR_OPTIONS, "--json").stdout)["fitted"] == []
    card = (tmp_path / "panel" / "MODEL_CARD.md").read_text().replace("\\\n", "")
    assert "not compared with any capture" in card
    command = re.search("^underglass (calibrate .*)", card, re.MULTILINE)[1]
    assert run_cli(*shlex.split(command.replace("$NEW_PANEL", "copy").replace("$OPTICS", "."))).exit_code == 0
    assert underglass.Panel.open(tmp_path / "copy").sha256 == underglass.Panel.open(tmp_path / "panel").sha256


@pytest.mark.slow
def test_pairs_refine_a_psf_that_lacks_the_haze_and_the_transmittance(tmp_path, skip_plot):
    loaders = (data.astronaut, data.coffee, data.immunohistochemistry, data.chelsea)
    for directory, load_image in zip(("pairs", "pairs", "pairs", "unseen"), loaders, strict=True):
        scene = load_scene(load_image)
        haze = ndimage.gaussian_filter(scene.astype(float), (9, 9, 0), mode="nearest")
        capture = convolve_with_scipy(scene, build_comet_psf()) * [0.6, 0.7, 0.5] + 0.15 * haze
        save_image(tmp_path / directory / "HQ" / f"{load_image.__name__}.png", scene)
        save_image(tmp_path / directory / "LQ" / f"{load_image.__name__}.png", capture.round().astype(np.uint8))

    def compute_unseen_psnr(name, pairs, camera):
        options = {"encoding": "linear", "validation": tmp_path / "unseen", "steps": 15}
        return underglass.calibrate(pairs, tmp_path / name, camera=camera, **options).model_header.fit.unseen[0].model

    camera = underglass.CameraSpec(build_comet_psf(), SENSOR)
    refined = compute_unseen_psnr("both", tmp_path / "pairs", camera)
    assert refined > compute_unseen_psnr("psf", None, camera) + 15
    assert refined > compute_unseen_psnr("fitted", tmp_path / "pairs", None) + 3


def test_all_file_formats_and_layouts_give_the_same_kernel(tmp_path):
    psf = np.rint(build_comet_psf() * 100)
    np.save(tmp_path / "planar.npy", psf.transpose(2, 0, 1))
    tifffile.imwrite(tmp_path / "integer.tif", psf.astype(np.uint16), photometric="rgb", compression="zlib")
    tifffile.imwrite(tmp_path / "float.TIFF", psf.astype(np.float32), photometric="rgb")
    write_exr(tmp_path / "psf.exr", psf)
    expected = (psf / psf.sum((0, 1))).transpose(2, 0, 1)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(load_kernel(path, SENSOR), expected, rtol=1e-6, err_msg=path.name)


@pytest.mark.parametrize("peak_index", [3, 4])
def test_even_size_is_centred_on_whichever_middle_sample_is_the_peak(peak_index):
    psf = np.ones((8, 8))
    psf[peak_index, peak_index] = 9
    kernel = load_kernel(psf, SENSOR)
    assert kernel.shape == (1, 9, 9)
    assert kernel[0, 4, 4] == pytest.approx(9 / 72)


def test_displaced_peak_is_kept_with_a_warning_or_centred_on_request():
    psf = np.zeros((21, 21))
    psf[4, 13] = 1
    with pytest.warns(UnderglassWarning, match="x=3, y=-6.*--center-psf"):
        assert load_kernel(psf, SENSOR)[0, 4, 13] == 1
    kernel = load_kernel(psf, SENSOR, center_on_peak=True)[0]
    assert kernel[kernel.shape[0] // 2, kernel.shape[1] // 2] == 1


def test_zero_mean_measurement_noise_adds_no_haze():
    psf = np.random.default_rng(0).normal(0, 1e-4, (101, 101))
    psf[50, 50] = 1
    assert load_kernel(psf, SENSOR)[0, 50, 50] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("psf", "expected_message"),
    [
        (np.array([[1, np.nan], [np.inf, 1]]), "NaN or infinity in 2"),
        (np.zeros((5, 5)), "has no energy"),
        (-np.ones((5, 5)), "has no energy"),
        (np.ones((5, 5, 3)) * [1, 0, 1], "no energy in channel G"),
        (np.ones(5), "shape (5,)"),
        (np.ones((2, 5, 5, 3)), "shape (2, 5, 5, 3)"),
        (np.ones((5, 5, 4)), "shape (5, 5, 4)"),
        (np.ones((0, 5)), "shape (0, 5)"),
        (np.ones((2, 4098)), "at most 4097"),
        (np.ones((5, 5), complex), "dtype complex128"),
        (np.array([[None]]), "not a valid .npy"),
    ],
)
@pytest.mark.parametrize("command", ["calibrate", "adapt"])
def test_invalid_psf_gets_one_line_and_writes_nothing(command, psf, expected_message, run_cli, tmp_path):
    np.save(tmp_path / "psf.npy", psf)
    run_cli(command, "--psf", "psf.npy", *SENSOR_OPTIONS).assert_error("psf.npy", expected_message)
    assert not list(tmp_path.glob("panel/*"))


@pytest.mark.parametrize("suffix", [".npy", ".tif", ".exr"])
def test_truncated_file_is_refused(suffix, tmp_path):
    path = tmp_path / f"psf{suffix}"
    write_tiff = partial(tifffile.imwrite, photometric="rgb")
    {".npy": np.save, ".tif": write_tiff, ".exr": write_exr}[suffix](path, np.float32(build_comet_psf()))
    content = path.read_bytes()
    for length in (0, 6, 40, len(content) // 2, len(content) - 9):
        path.write_bytes(content[:length])
        with pytest.raises(ImageError, match=path.name):
            load_kernel(path, SENSOR)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--psf psf.npy --encoding srgb", "--sensor is required"),
        ("--psf psf.npy --sensor 99x99", "--encoding is required"),
        ("--psf psf.npy --sensor 9000x9000 --encoding srgb", "at most 64 megapixels"),
        ("--psf missing.npy CAMERA", "missing.npy: no such file"),
        ("--psf psf.npy CAMERA --transmittance 20", "--transmittance is 20"),
        ("--psf psf.npy CAMERA --transmittance 1,1", "expected numbers as T or R,G,B"),
        ("--psf psf.npy CAMERA --full-well 0", "--full-well is 0"),
        ("--psf psf.npy CAMERA --read-noise nan", "--read-noise is nan"),
        ("--psf psf.npy CAMERA --psf psf.npy", "one for each --psf"),
        ("--psf psf.npy CAMERA --psf-position 5,500", "a pixel of the 99x99 sensor"),
        ("--psf psf.npy CAMERA --pitch 100", "only with --aperture"),
        ("--psf psf.npy CAMERA --aperture mask.png", "conflicts with --psf"),
        ("--aperture mask.png CAMERA --pitch 100 --f-number 2", "needs --focal-length, --pixel-size"),
        ("PAIRS --read-noise 0", "only with --psf or --aperture"),
        ("PAIRS --psf psf.npy --sensor 99x99", "the pairs are 192x128"),
        ("PAIRS --psf psf.npy --transmittance 0.5", "conflicts with the pairs"),
    ],
)
def test_invalid_options_get_one_line(options, expected_message, run_cli, tmp_path, pairs):
    np.save(tmp_path / "psf.npy", np.ones((3, 3)))
    arguments = options.replace("CAMERA", "--sensor 99x99 --encoding srgb").replace("PAIRS", str(pairs)).split()
    run_cli("calibrate", *arguments, "-o", "panel").assert_error(expected_message)
