"""Long jobs check and lock their output directories before they start."""

import subprocess
import sys

import pytest

import underglass
from underglass.core.output_lock import lock_directory
from underglass.training.train import lock_run

pytestmark = pytest.mark.slow


@pytest.fixture
def commands(trained_panel, recipe, pairs):
    """The arguments of each long-running command, without its output."""
    common = "--panel", trained_panel.directory, "--pairs", pairs
    return {
        "adapt": ("adapt", pairs),
        "calibrate": ("calibrate", pairs),
        "train": ("train", recipe, *common),
        "quantize": ("quantize", "--network", "preview", *common),
    }


@pytest.mark.parametrize("name", ["adapt", "calibrate", "train", "quantize"])
def test_unwritable_output_is_rejected_before_any_image_is_read(name, commands, tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr("underglass.data.pairs.read_image", lambda *_, **__: pytest.fail("an image was read"))
    (tmp_path / "file").touch()
    run_cli(*commands[name], "-o", "file/mine").assert_error("file/mine", "not a writable directory")
    (tmp_path / "mine/MODEL_CARD.md").mkdir(parents=True)
    run_cli(*commands[name], "-o", "mine", "--overwrite").assert_error("MODEL_CARD.md", "is a directory")
    if name in ("train", "quantize"):
        run_cli(*commands[name], "-o", "other", "--run", "file").assert_error("file", "not a writable directory")


def test_running_job_excludes_only_jobs_that_share_its_files(
    commands, calibrated_panel, recipe, pairs, tmp_path, run_cli
):
    started_networks = []

    def start_other_jobs(*_):
        for command in commands.values():
            run_cli(*command, "-o", "mine").assert_error("mine is in use")
        run_cli(*commands["train"], "-o", "other", "--run", "run").assert_error("run is in use")
        with lock_run(tmp_path / "mine", "photo", tmp_path / "second"):
            started_networks.append("photo")

    options = {"output": "mine", "run": "run", "steps": 1, "on_progress": start_other_jobs}
    underglass.train(recipe, panel=calibrated_panel, data=underglass.Data(pairs=pairs), **options)
    assert started_networks == ["photo"]
    file_names = sorted(path.name for path in (tmp_path / "mine").iterdir())
    assert file_names == ["MODEL_CARD.md", "panel.safetensors", "preview.safetensors"]


def test_lock_is_released_when_its_process_is_killed(commands, tmp_path, run_cli):
    script = (
        "from pathlib import Path; from underglass.core.output_lock import lock_directory\n"
        "with lock_directory(Path('mine')): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        for name in ("calibrate", "train"):
            run_cli(*commands[name], "-o", "mine").assert_error("mine is in use")
        process.kill()
    with lock_directory(tmp_path / "mine"):
        pass
    assert list((tmp_path / "mine").iterdir()) == []
