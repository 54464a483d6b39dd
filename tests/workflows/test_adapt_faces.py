"""Training the face network for a user's panel, with `adapt` and with `train`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import underglass
from underglass.tests.helpers import save_image
from underglass.tests.runtime.sample_inputs import create_face_image


@pytest.fixture
def faces(tmp_path):
    for index, side in enumerate((160, 170)):
        save_image(tmp_path / f"faces/{index}.png", np.asarray(create_face_image(side)))
    return tmp_path / "faces"


def test_adapt_rejects_a_single_face(faces, pairs, run_cli):
    (faces / "1.png").unlink()
    run_cli("adapt", pairs, "-o", "mine", "--faces", faces).assert_error("--faces holds 1 image", "at least 2")


@pytest.mark.slow
def test_training_into_a_new_directory_copies_the_first_stage(faces, calibrated_panel, run_cli):
    shutil.copytree(calibrated_panel.directory, "source")
    for file_name in ("photo.safetensors", "photo-int8.tflite", "scores.json"):
        shutil.copy(underglass.Panel.open("toled").directory / file_name, "source")

    options = ("--faces", faces, "--steps", 1, "--set", "data.crop_sizes=[64]", "--set", "data.batch_size=1")
    assert run_cli("train", "dgformer", "--panel", "source", "-o", "mine", *options).exit_code == 0

    for file_name in ("photo.safetensors", "photo-int8.tflite"):
        assert Path("mine", file_name).read_bytes() == Path("source", file_name).read_bytes()
    assert "dgformer" in underglass.Panel.open("mine").networks
