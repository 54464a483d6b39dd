"""What `adapt` installs when a network does not improve the pairs."""

import shutil

import numpy as np
import pytest
from skimage import data

import underglass
from underglass.artifacts import safetensors_io
from underglass.artifacts.licences import RESEARCH_ONLY
from underglass.artifacts.roles import ADAPTED_NETWORKS
from underglass.calibration import checkpoint as calibration_checkpoint
from underglass.tests.helpers import save_image
from underglass.tests.workflows.adapt_helpers import PREVIEW_OPTIONS, read_directory, use_fixed_steps
from underglass.workflows.adaptation.result import AdaptedModel
from underglass.workflows.adaptation.workspace import open_workspace

HARMFUL_AND_PASSING_MODELS = [
    AdaptedModel("photo", "photo-int8.tflite", 1, ["It lowers the PSNR."], [], [], [], gain=-5, is_harmful=True),
    AdaptedModel("preview", "preview-int8.tflite", 1, [], [], [], [], gain=5),
]


@pytest.fixture
def harmful_training(monkeypatch):
    """Makes training store a network that ruins every image."""
    write_file = safetensors_io.write_file

    def write_harmful_weights(path, kind, tensors, header):
        if kind == "weights":
            head = tensors["head.weight"]
            tensors = {**tensors, "head.weight": np.random.default_rng(0).normal(0, 5, head.shape).astype(head.dtype)}
        write_file(path, kind, tensors, header)

    monkeypatch.setattr(safetensors_io, "write_file", write_harmful_weights)


@pytest.mark.slow
def test_harmful_model_is_reported_and_not_installed(harmful_training, tmp_path, run_cli, monkeypatch):
    calls = use_fixed_steps(monkeypatch, training_steps=2, calibration_steps=2)
    save_image(tmp_path / "clean/coffee.png", data.coffee()[:128, :192])
    underglass.synthesize("clean", "simulated", panel="toled")

    result = run_cli("adapt", "simulated", "-o", "mine", *PREVIEW_OPTIONS, "--from-scratch", "--licence", "MIT")

    assert result.exit_code == 1
    assert "preview does not improve the fitted pairs" in result.stderr
    assert "quantize_weights" not in calls
    assert list(read_directory(tmp_path / "mine")) == ["report.html"]
    for text in (result.stdout, (tmp_path / "mine/report.html").read_text()):
        assert "verified" not in text.lower()
        for expected in (RESEARCH_ONLY, "1 simulated pair from", "covers only", "Nothing was installed"):
            assert expected in text
    run_cli("restore", "simulated/LQ", "--panel", "mine", "-o", "out").assert_error("unknown panel")
    # The report of a failure does not block the next run.
    with open_workspace(tmp_path / "mine", ["preview"], overwrite=False) as workspace:
        assert not workspace.has_earlier_panel


@pytest.mark.slow
def test_failed_run_leaves_an_earlier_panel_unchanged(
    trained_panel, harmful_training, pairs, run_cli, tmp_path, monkeypatch
):
    use_fixed_steps(monkeypatch, training_steps=2)
    monkeypatch.setattr(calibration_checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    output = shutil.copytree(trained_panel.directory, tmp_path / "mine")
    (output / "report.html").write_text("The earlier report")
    expected_files = read_directory(output)
    statuses = []

    def interrupt_first_calibration(_, status):
        statuses.append(status)
        if status.startswith("calibrating, step 35") and statuses.count("calibrating") == 1:
            run_cli("adapt", pairs, "-o", output, *PREVIEW_OPTIONS, "--overwrite").assert_error("mine", "in use")
            raise KeyboardInterrupt

    options = {"networks": "preview", "encoding": "linear", "clean": pairs / "HQ", "overwrite": True}
    with pytest.raises(KeyboardInterrupt):
        underglass.adapt(pairs, output, **options, on_progress=interrupt_first_calibration)
    result = underglass.adapt(pairs, output, **options, on_progress=interrupt_first_calibration)

    assert sum(status.startswith("calibrating, step 5,") for status in statuses) == 1
    (model,) = result.models
    assert model.is_harmful
    assert model.gain < 0
    assert not model.is_installed
    actual_files = read_directory(output)
    assert b"does not improve the held-out pairs" in actual_files.pop(result.report.name)
    assert actual_files == expected_files


def test_only_the_passing_network_is_installed(tmp_path, run_cli, validation_pairs):
    with open_workspace(tmp_path / "mine", ADAPTED_NETWORKS, overwrite=False) as workspace:
        workspace.open_stage_log({}, 1, None).run_stage("training", lambda *_: None)
        other_networks = shutil.ignore_patterns("dgformer*", "dmnet*", "rdunet*")
        shutil.copytree(underglass.Panel.open("toled").directory, workspace.panel_directory, ignore=other_networks)
        workspace.install_panel(workspace.select_networks_to_install(HARMFUL_AND_PASSING_MODELS))

    files = read_directory(tmp_path / "mine")
    assert not [name for name in files if name.startswith(("photo", "."))]
    assert b"| photo" not in files["MODEL_CARD.md"]
    assert b"photo" not in files["scores.json"]
    command = ("restore", validation_pairs / "LQ", "--panel", "mine", "--no-faces", "-o", "out")
    assert "no network 'photo' (it has: preview)" in run_cli(*command).stderr
    assert run_cli(*command, "--network", "preview").exit_code == 0


def test_nothing_replaces_an_earlier_panel_if_one_network_fails(tmp_path):
    shutil.copy(underglass.Panel.open("toled").directory / "panel.safetensors", tmp_path)
    with open_workspace(tmp_path, ADAPTED_NETWORKS, overwrite=True) as workspace:
        assert workspace.select_networks_to_install(HARMFUL_AND_PASSING_MODELS) == []
