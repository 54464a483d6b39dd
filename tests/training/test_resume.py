"""Resuming of interrupted calibration and training runs."""

import shutil
import subprocess
import sys
import time
from functools import partial

import pytest

import underglass
from underglass.artifacts import safetensors_io
from underglass.calibration import checkpoint as calibration_checkpoint
from underglass.calibration import optics_fit
from underglass.data.pairs import PairSet
from underglass.model.checkpoint import find_changed_keys
from underglass.tests.helpers import save_image


def raise_interrupt(*_):
    raise KeyboardInterrupt


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.slow
def test_calibration_resumes_bit_for_bit_in_each_phase(pairs, validation_pairs, tmp_path, monkeypatch, run_cli):
    calibrate = partial(underglass.calibrate, pairs, encoding="linear", steps=25)
    compute_regularization = optics_fit.compute_regularization
    step_count = 0
    interrupted_steps = set()

    def count_step(*arguments):
        nonlocal step_count
        if step_count in interrupted_steps:
            interrupted_steps.remove(step_count)
            raise KeyboardInterrupt
        step_count += 1
        return compute_regularization(*arguments)

    monkeypatch.setattr(optics_fit, "compute_regularization", count_step)
    expected = calibrate("uninterrupted")
    expected_step_count = step_count
    step_count = 0
    interrupted_steps.update({1, 12, expected_step_count - 2})
    monkeypatch.setattr(calibration_checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            calibrate("mine")
    assert len(list_names(tmp_path / "mine/.calibrate")) == 3

    options = "-o", "mine", "--encoding", "linear", "--steps"
    run_cli("calibrate", validation_pairs, *options, 25).assert_error("unfinished", "pairs")
    run_cli("calibrate", pairs, *options, 26).assert_error("unfinished", "--steps")
    shutil.copytree("mine", "discarded")
    assert calibrate("mine").header == expected.header
    assert step_count == expected_step_count
    assert list_names(tmp_path / "mine") == ["MODEL_CARD.md", "calibration.png", "panel.safetensors"]
    assert calibrate("discarded", steps=0, overwrite=True).header["steps"] == 0


@pytest.mark.slow
def test_killed_training_resumes_bit_for_bit(trained_panel, calibrated_panel, recipe, pairs, tmp_path, run_cli):
    arguments = ["train", recipe, "--panel", calibrated_panel.directory, "--pairs", pairs, "-o", "mine", "--run", "run"]
    checkpoint_path = tmp_path / "run" / "checkpoint.safetensors"
    with subprocess.Popen([sys.executable, "-m", "underglass", *arguments], stderr=subprocess.DEVNULL) as process:
        while not checkpoint_path.exists() or safetensors_io.read_header(checkpoint_path, "checkpoint")["step"] < 37:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    assert not (tmp_path / "mine" / "preview.safetensors").exists()

    # A checkpoint of an earlier release may lack recipe keys that were added since.
    tensors, header = safetensors_io.read_file(checkpoint_path, "checkpoint")
    stored_recipe = header["identity"]["recipe"]
    del stored_recipe["auxiliary_loss"]
    del stored_recipe["optimizer"]["schedule"]
    safetensors_io.write_file(checkpoint_path, "checkpoint", tensors, header)

    run_cli(*arguments, "--steps", 99).assert_error("unfinished run", "recipe")
    resumed = run_cli(*arguments)
    assert "Training 10%" not in resumed.stderr
    expected_sha256 = trained_panel.read_weights_header("preview").sha256
    assert underglass.Panel.open(tmp_path / "mine").read_weights_header("preview").sha256 == expected_sha256
    run_cli(*arguments).assert_error("exists", "--overwrite")


@pytest.fixture
def resume_training(calibrated_panel, recipe, pairs, tmp_path, monkeypatch):
    """Interrupt a run of three steps after the first, and return the function that resumes it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pairs, "pairs")
    for name in ("clean", "faces", "references"):
        save_image(tmp_path / name / "coffee.png", PairSet(pairs)[1].reference)
    data = underglass.Data(clean="clean", pairs="pairs", faces="faces", references="references")
    train = partial(underglass.train, recipe, panel=calibrated_panel, data=data, output="mine", steps=3, run="run")
    with pytest.raises(KeyboardInterrupt):
        train(on_progress=raise_interrupt)
    return train


@pytest.mark.slow
@pytest.mark.parametrize(
    ("directory", "expected_set"),
    [("clean", "clean images"), ("faces", "clean images"), ("references", "references"), ("pairs/LQ", "pairs")],
)
def test_training_does_not_resume_on_changed_images(resume_training, pairs, tmp_path, directory, expected_set):
    save_image(tmp_path / directory / "coffee.png", PairSet(pairs)[1].capture // 2)
    with pytest.raises(underglass.UnderglassError, match=f"unfinished run .* set of {expected_set};"):
        resume_training()


@pytest.mark.slow
def test_training_resumes_from_a_checkpoint_without_digests_and_newer_recipe_keys(resume_training, tmp_path):
    checkpoint_path = tmp_path / "run/checkpoint.safetensors"
    tensors, header = safetensors_io.read_file(checkpoint_path, "checkpoint")
    identity = {key: header["identity"][key] for key in ("recipe", "panel", "data", "start", "number of processes")}
    del identity["recipe"]["data"]["graphics_probability"]
    safetensors_io.write_file(checkpoint_path, "checkpoint", tensors, header | {"identity": identity})
    statuses = []
    resume_training(settings=["data.graphics_probability=0.25"], on_progress=lambda _, status: statuses.append(status))
    assert [status.split(",")[0] for status in statuses] == ["step 2", "step 3"]
    assert list_names(tmp_path / "run") == ["logs"]


@pytest.mark.parametrize("change", [{"budget": {"steps": 5, "minutes": 1}}, {"config": {"fusion": False}}])
def test_added_budget_limit_or_network_override_is_a_change(change):
    stored = {"recipe": {"budget": {"steps": 5}, "config": {}}}
    assert find_changed_keys(stored, {"recipe": stored["recipe"] | change}) == ["recipe"]
