"""`adapt` after a kill, and after an INT8 file fails verification. All tests continue copies of one run."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import underglass
from underglass.artifacts import safetensors_io
from underglass.data.pairs import PairSet
from underglass.export.verification.thresholds import THRESHOLDS
from underglass.model.layers.traversal import get_fake_quantizers
from underglass.quantize import qat
from underglass.tests.workflows.adapt_helpers import (
    PREVIEW_OPTIONS,
    QUANTIZATION_STEP_COUNT,
    add_recipe_settings,
    create_interrupter,
    use_fixed_steps,
)
from underglass.workflows.adaptation import stages

pytestmark = pytest.mark.slow

WORKING_PANEL = ".adapt/panel/mine"


def run_adapt(pairs, output, **options):
    return underglass.adapt(pairs, output, networks="preview", encoding="linear", **options)


def interrupt_adapt(pairs, output, owner, function_name, should_interrupt=lambda *_: True, **options):
    """Run `adapt` until it calls a function of `owner` with arguments for which `should_interrupt` is true."""
    function = getattr(owner, function_name)

    def interrupt_call(*arguments, **keywords):
        if should_interrupt(*arguments):
            raise KeyboardInterrupt
        return function(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(owner, function_name, interrupt_call)
        run_adapt(pairs, output, **options)


def create_temporary_file(directory):
    """A kill, unlike an exception, leaves the hidden file that was being written."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / ".123-panel.safetensors").touch()


@pytest.fixture(scope="module")
def snapshots(pairs, tmp_path_factory):
    """A directory with two states of one run's output, which was first killed while it wrote the panel model.

    In `quantizing`, the quantized weights are written but their checkpoint is still there and the stage is unfinished.
    In `verifying`, only the last stage remains.
    """
    root = tmp_path_factory.mktemp("snapshots")
    output = root / "mine"
    write_file = safetensors_io.write_file

    def write_and_copy(path, kind, tensors, header):
        write_file(path, kind, tensors, header)
        if header.get("quantization"):
            shutil.copytree(output, root / "quantizing")

    with pytest.MonkeyPatch.context() as monkeypatch:
        use_fixed_steps(monkeypatch)
        interrupt_adapt(pairs, output, stages, "calibrate")
        create_temporary_file(output / WORKING_PANEL)
        monkeypatch.setattr(safetensors_io, "write_file", write_and_copy)
        add_recipe_settings(monkeypatch, "checkpoint_seconds=0")
        with pytest.raises(KeyboardInterrupt):
            run_adapt(pairs, output, on_progress=create_interrupter("verifying preview"))
    output.rename(root / "verifying")
    return root


@pytest.fixture
def calls(monkeypatch):
    """The stages' calls. Equalization is skipped, since it is slow and the snapshots' weights have had it."""
    monkeypatch.setattr(qat, "equalize_streams", lambda *_: None)
    return use_fixed_steps(monkeypatch)


def test_kill_before_the_quantization_checkpoint_is_removed(snapshots, calls, pairs, tmp_path):
    output = shutil.copytree(snapshots / "quantizing", tmp_path / "mine")
    assert list(output.glob(".adapt/runs/preview-*/checkpoint*"))
    (model,) = run_adapt(pairs, output).models
    assert calls[0] == "quantize_weights"
    assert model.is_installed


def test_kills_during_installation_do_not_block_the_next_run(snapshots, calls, pairs, tmp_path):
    output = shutil.copytree(snapshots / "verifying", tmp_path / "mine")
    interrupt_adapt(pairs, output, Path, "replace", lambda _, target: target == output / "calibration.png")
    create_temporary_file(output)
    interrupt_adapt(pairs, output, shutil, "rmtree", lambda path: path == output / ".adapt")

    assert [path.name for path in output.glob(".*")] == [".adapt"]
    assert underglass.restore(PairSet(pairs)[0].capture, panel=output, network="preview").shape == (128, 192, 3)
    with pytest.raises(underglass.UnderglassError, match="exists"):
        run_adapt(pairs, output)
    # The next run starts without the remainder of this one.
    interrupt_adapt(pairs, output, stages, "calibrate", overwrite=True)
    assert not (output / ".adapt/runs").exists()


def test_failed_file_is_quantized_again_with_wider_ranges_and_int16_layers(
    snapshots, calls, pairs, tmp_path, monkeypatch
):
    calibrate_ranges = qat.calibrate_ranges

    def calibrate_with_coarse_stem(network, *arguments, **options):
        calibrate_ranges(network, *arguments, **options)
        get_fake_quantizers(network)["stem.first"].bounds.mul_(24)

    output = shutil.copytree(snapshots / "verifying", tmp_path / "mine")
    weights_path = output / WORKING_PANEL / "preview.safetensors"
    tensors, header = safetensors_io.read_file(weights_path, "weights")
    tensors["stem.first.range.bounds"] = 24 * tensors["stem.first.range.bounds"]
    safetensors_io.write_file(weights_path, "weights", tensors, header)
    monkeypatch.setattr(qat, "calibrate_ranges", calibrate_with_coarse_stem)

    (model,) = run_adapt(pairs, output).models

    assert calls == ["quantize_weights"]
    assert model.faults == []
    assert "stem.first" in model.wide
    run = underglass.Panel.open(output).read_weights_header("preview").quantization
    assert run.recipe["quantize"]["clipping_error_weight"] == 1000
    assert (run.steps, run.earlier.steps) == (0, QUANTIZATION_STEP_COUNT)
    assert not underglass.verify(output / model.file).faults


def test_file_that_fails_twice_is_not_written(snapshots, pairs, tmp_path, monkeypatch, run_cli):
    output = shutil.copytree(snapshots / "verifying", tmp_path / "mine")
    # No quantization could meet this threshold, so the second one is only counted.
    monkeypatch.setitem(THRESHOLDS, "int8", replace(THRESHOLDS["int8"], min_agreement_db=200))
    retries = []
    monkeypatch.setattr(stages, "quantize_weights", lambda network, **_: retries.append(network))

    result = run_cli("adapt", pairs, "-o", "mine", *PREVIEW_OPTIONS)

    assert retries == ["preview"]
    assert result.exit_code == 1
    assert "preview-int8.tflite was not written" in result.stderr
    assert "200" in result.stderr
    assert not list(output.glob("*.tflite"))
    assert "failed its verification" in (output / "report.html").read_text()
    assert underglass.Panel.open(output).networks == ["preview"]
    assert "kept for export" in result.stdout
    assert "Verified" not in result.stdout
