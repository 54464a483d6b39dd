"""The `restore` command and its Python API: inputs, outputs and errors."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import underglass
from underglass.artifacts import safetensors_io
from underglass.core.framing import Framing
from underglass.tests.helpers import save_image
from underglass.tests.runtime.sample_inputs import create_8_bit_image

CAPTURE = create_8_bit_image(140, 100)
RESTORE_COMMAND = ("restore", "--panel", "toled")


@pytest.fixture
def image_path():
    return save_image(Path("in/capture.png"), CAPTURE)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(1, 300), st.integers(1, 300))
def test_output_has_the_shape_of_any_input(width, height):
    capture = create_8_bit_image(width, height)
    assert underglass.restore(capture, panel="toled", network="preview", rotated="no").shape == capture.shape


def test_call_sets_the_attributes_that_restore_frame_returns():
    restorer = underglass.Restorer("toled", network="preview")
    frame = restorer.restore_frame(CAPTURE, Framing(window=(10, 20), rotated="180"), None)
    assert (frame.sensor_roi.corner, frame.rotation, frame.faces) == ((10, 20), "180", [])
    assert (restorer.placement, restorer.rotated) == (None, "no")

    np.testing.assert_array_equal(restorer(CAPTURE, window=(10, 20), rotated="180"), frame.pixels)
    assert (restorer.placement, restorer.rotated, restorer.faces) == (frame.sensor_roi, "180", [])


@pytest.mark.slow
def test_command_imports_neither_torch_nor_the_libraries_of_other_formats(image_path):
    command = [sys.executable, "-X", "importtime", "-m", "underglass", *RESTORE_COMMAND, image_path, "-o", "out.png"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    unneeded_modules = {"torch", "scipy", "skimage", "av", "pillow_heif", "imagecodecs", "tifffile", "rich", "tabulate"}
    assert "ai_edge_litert" in imported_modules
    assert not imported_modules & unneeded_modules
    assert "a window at an unknown position" in process.stdout
    np.testing.assert_array_equal(Image.open("out.png"), underglass.restore(image_path, panel="toled"))


def test_damaged_file_does_not_stop_the_rest_of_a_directory(image_path, run_cli):
    save_image(Path("in/nested/capture.JPG"), CAPTURE[:50])
    Path("in/cut.png").write_bytes(image_path.read_bytes()[:2000])
    run_cli(*RESTORE_COMMAND, "in", "-o", "out", "--compare").assert_error("cut.png", "truncated")
    written = {path.relative_to("out").as_posix() for path in Path("out").rglob("*.*")}
    assert written == {"capture.png", "capture-compare.png", "nested/capture.JPG", "nested/capture-compare.JPG"}


def test_comparison_shows_the_input_and_the_output_side_by_side(image_path, run_cli):
    run_cli(*RESTORE_COMMAND, image_path, "-o", "out.png", "--compare")
    left, right = np.hsplit(np.asarray(Image.open("out-compare.png")), 2)
    np.testing.assert_array_equal(left, CAPTURE)
    np.testing.assert_array_equal(right, Image.open("out.png"))


def test_existing_output_is_replaced_only_with_overwrite(image_path, run_cli):
    Path("out.png").write_text("mine")
    run_cli(*RESTORE_COMMAND, image_path, "-o", "out.png").assert_error("exists")
    assert Path("out.png").read_text() == "mine"
    assert run_cli(*RESTORE_COMMAND, image_path, "-o", "out.png", "--overwrite").exit_code == 0


def test_input_is_never_overwritten(image_path, run_cli):
    original = image_path.read_bytes()
    run_cli(*RESTORE_COMMAND, "in", "-o", "in", "--overwrite").assert_error("never overwritten")
    Path("link.png").hardlink_to(image_path)
    run_cli(*RESTORE_COMMAND, image_path, "-o", "link.png", "--overwrite").assert_error("never overwritten")
    assert image_path.read_bytes() == original


def test_outputs_inside_the_input_directory_are_not_restored_again(image_path, run_cli):
    for _ in range(2):
        assert len(run_cli(*RESTORE_COMMAND, "in", "-o", "in/done", "--overwrite").stdout.splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "expected_substring"),
    [
        ("nothing.png --panel toled -o out.png", "no such file"),
        ("text.png --panel toled -o out.png", "not a PNG"),
        ("in --panel qled -o out", "unknown panel 'qled'"),
        ("in -o out", "--panel"),
        ("in --panel toled -o out.png", "name a directory"),
        ("in/capture.png --panel toled -o out.gif", "neither a directory"),
        ("in --panel toled -o out --network nafnet", "dgformer, dmnet, photo"),
        ("in --panel toled -o out --window 2000,0", "does not lie on"),
        ("in --panel toled -o out --window left", "X,Y"),
        ("in --panel toled -o out --model text.png", "not a .tflite"),
        ("in --panel poled -o out --model copy/photo-int8.tflite", "for the panel toled"),
    ],
)
def test_invalid_argument_gives_one_error_and_no_output(image_path, toled_copy, run_cli, arguments, expected_substring):
    Path("text.png").write_text("not an image")
    run_cli("restore", *arguments.split()).assert_error(expected_substring)
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("name", ["panel.safetensors", "photo.safetensors", "photo-int8.tflite"])
@pytest.mark.parametrize("damage", ["truncated", "overwritten"])
def test_damaged_panel_file_is_named_in_the_error(toled_copy, image_path, run_cli, name, damage):
    content = bytearray((toled_copy / name).read_bytes())
    middle = len(content) // 2
    if damage == "truncated":
        del content[middle:]
    else:
        content[middle : middle + 999] = b"\x01" * 999
    (toled_copy / name).write_bytes(content)
    # `restore` reads only the header of the weights.
    command = ("export", "tflite") if name == "photo.safetensors" else ("restore", image_path, "-o", "out")
    run_cli(*command, "--panel", toled_copy).assert_error(name, "damaged")


def test_int8_file_of_other_weights_is_rejected(toled_copy, image_path, run_cli):
    tensors, header = safetensors_io.read_file(toled_copy / "photo.safetensors", "weights")
    tensors["head.bias"] = tensors["head.bias"] + 1
    safetensors_io.write_file(toled_copy / "photo.safetensors", "weights", tensors, header)
    run_cli("restore", image_path, "--panel", toled_copy, "-o", "out").assert_error("other weights", "underglass pack")


def test_later_format_version_is_rejected(toled_copy, image_path, run_cli, monkeypatch):
    tensors, header = safetensors_io.read_file(toled_copy / "panel.safetensors", "panel model")
    with monkeypatch.context() as patch:
        patch.setitem(safetensors_io.FORMAT_VERSIONS, "panel model", 99)
        safetensors_io.write_file(toled_copy / "panel.safetensors", "panel model", tensors, header)
    run_cli("restore", image_path, "--panel", toled_copy, "-o", "out").assert_error("format 99", "upgrade")
