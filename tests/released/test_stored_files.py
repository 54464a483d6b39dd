"""Files that released code wrote still open, and give the recorded values. `record_fixtures.py` made them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import underglass
from underglass.model.physics.panel_model import PanelModel
from underglass.model.weights import load_weights
from underglass.tests.released.interface import FIXTURES, extract_fixtures, read_raw_header

EXPECTED_PSNR = json.loads((FIXTURES / "expected/verify_psnr.json").read_bytes())


@pytest.fixture(autouse=True)
def fixture_directory(tmp_path, monkeypatch):
    """Run each test in its own copy of the stored files."""
    extract_fixtures(tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_matches_image(pixels, expected_name):
    """Allow isolated differences of one code value, since CPUs round differently."""
    difference = np.abs(pixels.astype(int) - np.asarray(Image.open(f"expected/{expected_name}.png")))
    assert difference.max() <= 1
    assert difference.mean() < 0.02


def assert_tensors_loaded(module, stored_tensors):
    state = module.state_dict()
    for name, array in stored_tensors.items():
        np.testing.assert_array_equal(state[name].numpy(), array, err_msg=name)


@pytest.mark.parametrize("version", [1, 2])
def test_panel_model_loads_every_tensor_and_simulates_the_recorded_capture(version):
    name = f"panel_v{version}"
    assert read_raw_header(f"{name}/panel.safetensors")["format"] == version
    panel = underglass.Panel.open(name)
    assert (panel.sensor, panel.encoding) == ((64, 64), "linear")
    assert [row["pair"] for row in panel.header["fit"]["fitted"]] == ["0", "1"]
    tensors = load_file(f"{name}/panel.safetensors")
    del tensors["gain"], tensors["ghost"]  # Derived from the other tensors, for the runtime.
    assert_tensors_loaded(PanelModel.from_panel(panel), tensors)
    assert_matches_image(underglass.Simulator(panel)(np.asarray(Image.open("pairs/HQ/0.png"))), f"simulated_{name}")


@pytest.mark.parametrize("name", ["panel_v1/photo", "panel_v2/photo", "panel_v2/preview"])
def test_weights_load_every_tensor(name):
    path = Path(f"{name}.safetensors")
    assert_tensors_loaded(load_weights(path)[0], load_file(path))


@pytest.mark.slow
@pytest.mark.parametrize("panel", ["panel_v1", "panel_v2"])
def test_training_continues_from_stored_weights_and_keeps_their_record(panel):
    weights_path = underglass.train(
        "recipe.toml",
        panel=panel,
        data=underglass.Data(pairs="pairs"),
        init=f"{panel}/photo.safetensors",
        output="continued",
        steps=1,
    )
    header = read_raw_header(weights_path)
    assert header["training"]["earlier"]["steps"] == 8
    assert "Test data." in header["licences"]
    assert "Test data." in Path("continued/MODEL_CARD.md").read_text("utf-8")


@pytest.mark.slow
def test_quantization_follows_the_recipe_in_stored_weights():
    weights_path = underglass.quantize_weights("photo", panel="panel_v2", data=underglass.Data(pairs="pairs"), steps=0)
    assert "quantization" in read_raw_header(weights_path)


@pytest.mark.slow
def test_checkpoint_resumes_to_the_recorded_weights():
    statuses = []
    weights_path = underglass.train(
        "recipe.toml",
        panel="panel_v2",
        data=underglass.Data(pairs="pairs"),
        run="run",
        overwrite=True,
        on_progress=lambda _, status: statuses.append(status),
    )
    assert len(statuses) == 4  # The checkpoint is at step 4 of 8.
    expected = np.load("expected/resumed_stem_weight.npy")
    np.testing.assert_allclose(load_file(weights_path)["stem.second.weight"], expected, atol=5e-4)


def test_packed_int8_file_restores_the_recorded_image():
    restorer = underglass.Restorer("panel_v2", network="preview")
    assert_matches_image(restorer(np.asarray(Image.open("pairs/LQ/0.png"))), "restored_int8")
    assert (restorer.faces, restorer.rotated) == ([], "no")
    assert restorer.placement == restorer.place(restorer.panel.sensor)


def test_exported_fp16_file_restores_the_recorded_image():
    (path,) = Path("exports").glob("*.tflite")
    assert_matches_image(underglass.restore("pairs/LQ/0.png", panel="panel_v2", model=path), "restored_fp16")


@pytest.mark.slow
@pytest.mark.parametrize("path", EXPECTED_PSNR)
def test_exported_file_verifies_with_the_recorded_psnr(path):
    result = underglass.verify(path, panel="panel_v2", pairs="pairs")
    assert result.faults == []
    check = result.checks[0]
    assert {"pytorch": check.pytorch, "file": check.file} == pytest.approx(EXPECTED_PSNR[path], abs=0.01)
