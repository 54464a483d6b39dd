"""The `synthesize` command and function, which write datasets of simulated pairs."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

import underglass
from underglass.data.pairs import PairSet
from underglass.imaging.metrics import compute_psnr
from underglass.tests.helpers import save_image


@pytest.fixture
def clean_directory(tmp_path):
    """Three faces in two subdirectories, as in FFHQ: 0000/0.png, 0000/1.png and 1000/2.png."""
    for index in range(3):
        pixels = data.astronaut()[index : 256 + index, 96:352]
        save_image(tmp_path / "ffhq" / f"{index // 2}000" / f"{index}.png", pixels)
    return tmp_path / "ffhq"


def read_png_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.png")}


@pytest.mark.slow
def test_interrupted_run_resumes_to_the_same_files(clean_directory, tmp_path, run_cli):
    def raise_after_half(progress, _):
        if progress > 0.5:
            raise KeyboardInterrupt

    resumed = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        underglass.synthesize(
            clean_directory, resumed, panel="poled", method="dmnet", size=(128, 128), on_progress=raise_after_half
        )
    (resumed / "LQ/0000/1.png").unlink()
    complete_capture_inode = (resumed / "LQ/0000/0.png").stat().st_ino

    arguments = ("synthesize", clean_directory, "--panel", "poled", "--with", "dmnet", "--size", "128x128")
    assert run_cli(*arguments, "-o", resumed).exit_code == 0
    assert run_cli(*arguments, "-o", "uninterrupted").exit_code == 0
    assert len(read_png_files(resumed)) == 6
    assert read_png_files(resumed) == read_png_files(tmp_path / "uninterrupted")
    assert (resumed / "LQ/0000/0.png").stat().st_ino == complete_capture_inode
    assert Image.open(resumed / "HQ/1000/2.png").size == (128, 128)


@pytest.mark.slow
def test_existing_pairs_with_other_inputs_are_an_error_and_stay_unchanged(clean_directory, tmp_path, run_cli):
    arguments = ("synthesize", clean_directory, "--panel", "poled", "--with", "dmnet", "-o", "output")
    assert run_cli(*arguments).exit_code == 0
    original_files = read_png_files(tmp_path / "output")
    run_cli(*arguments, "--seed", 1).assert_error("exists", "--overwrite")
    save_image(clean_directory / "0000/1.png", data.coffee())
    run_cli(*arguments).assert_error("1.png", "exists")
    assert read_png_files(tmp_path / "output") == original_files


def test_synthesized_pairs_match_the_calibrated_panels_real_pairs(
    calibrated_panel, validation_pairs, tmp_path, run_cli
):
    arguments = ("synthesize", validation_pairs / "HQ", "--panel", calibrated_panel.directory, "-o", "output")
    assert run_cli(*arguments).exit_code == 0
    (simulated,) = PairSet(tmp_path / "output")
    (real,) = PairSet(validation_pairs)
    np.testing.assert_array_equal(simulated.reference, real.reference)
    assert compute_psnr(simulated.capture, real.capture) > 37
    run_cli(*arguments, "--seed", 1).assert_error("exists")


def test_output_cannot_replace_the_clean_images(tmp_path, run_cli):
    save_image(tmp_path / "pairs/HQ/photo.png", data.coffee())
    result = run_cli("synthesize", "pairs/HQ", "--panel", "toled", "-o", "pairs", "--overwrite")
    result.assert_error("photo.png", "clean images")


def test_two_images_cannot_have_the_same_output_name(tmp_path, run_cli):
    save_image(tmp_path / "clean/photo.png", data.coffee())
    save_image(tmp_path / "clean/photo.jpg", data.coffee())
    run_cli("synthesize", "clean", "--panel", "toled", "-o", "output").assert_error("photo.jpg", "photo.png")


@pytest.mark.parametrize(("method", "expected_substring"), [("photo", "'photo' is a restoration"), ("gan", "gan")])
def test_method_must_be_a_degradation_network(clean_directory, run_cli, method, expected_substring):
    result = run_cli("synthesize", clean_directory, "--panel", "toled", "--with", method, "-o", "output")
    result.assert_error(expected_substring)
