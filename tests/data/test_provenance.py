"""Licence terms and credits follow the data through simulation, calibration, training and quantization."""

import shutil

import numpy as np
import pytest
from PIL import Image
from skimage import data

import underglass
from underglass.artifacts.headers import read_weights_header
from underglass.artifacts.licences import RESEARCH_ONLY, UNKNOWN_TERMS
from underglass.artifacts.lineage import UNKNOWN_SIMULATION
from underglass.data.pairs import PairSet
from underglass.tests.helpers import save_image

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def simulated_pairs(tmp_path_factory):
    root = tmp_path_factory.mktemp("synthesis")
    save_image(root / "clean/coffee.png", np.asarray(Image.fromarray(data.coffee()).resize((192, 128))))
    underglass.synthesize(root / "clean", root / "simulated", panel="toled", method="dmnet", window="unknown")
    return root / "simulated"


def read_card(directory):
    return (directory / "MODEL_CARD.md").read_text()


def test_renamed_simulated_pair_passes_on_its_terms(simulated_pairs, pairs, tmp_path, run_cli):
    mixed = shutil.copytree(pairs, tmp_path / "mixed")
    for side in ("LQ", "HQ"):
        shutil.copy(simulated_pairs / side / "coffee.png", mixed / side / "renamed.png")
    result = run_cli("calibrate", mixed, "-o", "mine", "--encoding", "linear", "--steps", 1, "--licence", "MIT")

    assert underglass.Panel.open("mine").header["licences"] == [RESEARCH_ONLY]
    own_data, inherited_data = read_card(tmp_path / "mine").split("## Inherited data")
    for text in (result.stdout, own_data):
        assert '3 real pairs from "mixed"; 1 simulated pair from "mixed" (made by toled\'s dmnet)' in text
        assert RESEARCH_ONLY in text
        assert '"MIT", then covers only the author\'s own images' in text
    assert "UDC 2020" in inherited_data
    assert "| renamed | fitted, simulated |" in inherited_data
    assert set(Image.open(mixed / "LQ/renamed.png").info) == {"underglass:simulation"}


def test_pairs_with_only_a_synthesis_log_have_unknown_terms(simulated_pairs, pairs, tmp_path):
    directory = shutil.copytree(simulated_pairs, tmp_path / "former")
    Image.open(simulated_pairs / "LQ/coffee.png").save(directory / "LQ/coffee.png")
    for side in ("LQ", "HQ"):
        shutil.copy(pairs / side / "astronaut.png", directory / side)
    assert [pair.simulation for pair in PairSet(directory)] == [None, UNKNOWN_SIMULATION]
    for side in ("LQ", "HQ"):
        (directory / side / "coffee.png").rename(directory / side / "renamed.png")
    assert PairSet(directory)[1].simulation == UNKNOWN_SIMULATION

    panel = underglass.calibrate(directory, tmp_path / "mine", encoding="linear", steps=0, licences="MIT")
    assert panel.header["licences"] == [UNKNOWN_TERMS]


def test_each_run_adds_its_data_and_terms(trained_panel, simulated_pairs, recipe, pairs, tmp_path, run_cli):
    for name in ("scenes", "frames", "later"):
        shutil.copytree(pairs / "HQ", tmp_path / name)
    directory = shutil.copytree(trained_panel.directory, tmp_path / "mine")
    (tmp_path / "recipe.toml").write_text(recipe.read_text() + "quantize = { calibration_batch_count = 1 }")
    options = ("--panel", directory, "--steps", 0, "--overwrite")
    data_options = ("--clean", tmp_path / "scenes", "--references", "frames", "--pairs", simulated_pairs)

    result = run_cli(
        "quantize", "--network", "preview", "--recipe", "recipe.toml", "--no-pack", *options, *data_options
    )
    assert RESEARCH_ONLY in result.stdout
    assert run_cli("train", recipe, *options, "--init", "mine/preview.safetensors", "--clean", "later").exit_code == 0

    header = underglass.Panel.open(directory).read_raw_weights_header("preview")
    card = read_card(directory)
    assert header["licences"] == [RESEARCH_ONLY]
    assert '3 clean images from "scenes"; 3 reference frames from "frames"; 1 simulated pair' in card
    assert '3 clean images from "later"' in card
    assert '"Ours.", then covers only the panel model' in card
    assert card.count("Ours.") == card.count("scikit-image") == card.count("\n| preview |") == 1
    assert str(tmp_path.parent) not in card + str(header)
    assert "tiny.toml" not in card


def test_frozen_network_passes_on_its_terms_and_credits(calibrated_panel, recipe, pairs, tmp_path):
    directory = shutil.copytree(calibrated_panel.directory, tmp_path / "with_dmnet")
    shutil.copy(underglass.Panel.open("toled").get_weights_path("dmnet"), directory)
    weights_path = underglass.train(
        recipe,
        panel=directory,
        data=underglass.Data(pairs=pairs),
        output=tmp_path / "mine",
        settings=["data.degradation_model=dmnet"],
        steps=0,
        run=tmp_path / "run",
    )

    assert read_weights_header(weights_path).licences == (RESEARCH_ONLY,)
    own_data, inherited_data = read_card(weights_path.parent).split("## Inherited data")
    assert "CID22" in inherited_data
    assert "CID22" not in own_data
