"""The commands in a model card run as printed."""

import shutil
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
from msgspec.structs import replace

import underglass
from underglass import Panel
from underglass.artifacts import safetensors_io
from underglass.artifacts.model_card import render_model_card
from underglass.artifacts.panel import list_shipped_panels
from underglass.model.registry import build_network
from underglass.model.weights import load_weights
from underglass.training.recipe import apply_settings, load_recipe


def expand_commands(panel):
    """Run the card's script in a shell that rejects undefined variables, and return each command's arguments."""
    script = render_model_card(panel).split("```sh\n")[1].split("\n```")[0]
    prelude = "set -eu; underglass() { printf '%s\\0' \"$@\" END; }\n"
    output = subprocess.check_output(["bash", "-c", prelude + script], text=True)
    return [command.split("\0") for command in output.split("\0END\0")[:-1]]


@pytest.mark.slow
def test_script_repeats_a_panel(pairs, recipe, run_cli, monkeypatch):
    # Equalization takes most of the time of a quantization, and no argument affects it.
    monkeypatch.setattr("underglass.quantize.qat.equalize_streams", lambda *_: None)
    original = underglass.calibrate(pairs, "original", encoding="linear", steps=1)
    data = underglass.Data(pairs=pairs, clean=[pairs / "HQ"], references=[pairs / "HQ"])
    settings = ["data.zoom_range=[1, 2]", "quantize.calibration_batch_count=1"]
    initial_weights = underglass.train(recipe, panel=original, data=data, output="initial_panel", steps=20)
    underglass.train(recipe, panel=original, data=data, init=initial_weights, settings=settings, steps=2)
    underglass.quantize_weights("preview", panel=original, data=data, steps=0, max_loss=1.5)
    shutil.copytree(pairs, "pairs")
    shutil.copytree(pairs / "HQ", "clean")
    shutil.copytree(pairs / "HQ", "references")
    Path("recipes").mkdir()
    shutil.copy(recipe, "recipes/preview.toml")

    commands = expand_commands(original)
    assert [arguments[0] for arguments in commands] == ["calibrate", "train", "quantize"]
    for arguments in commands:
        result = run_cli(*arguments)
        assert result.exit_code == 0, result.stderr

    repeated = Panel.open("new_panel")
    assert repeated.sha256 == original.sha256
    assert repeated.read_weights_header("preview").sha256 == original.read_weights_header("preview").sha256
    assert repeated.read_weights_header("preview").quantization.max_loss == 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", list_shipped_panels())
def test_shipped_script_passes_valid_arguments(name, run_cli, monkeypatch):
    """The shipped runs take hours, so each command is stopped once its arguments are checked."""
    panel = Panel.open(name)
    Path("initial_panel").symlink_to(panel.directory)
    calls = []

    def record_call(subject, *_, **options):
        calls.append((subject, options))
        raise underglass.UnderglassError("stopped by the test")

    for function in ("calibration.calibrate.calibrate", "training.train.train", "quantize.qat.quantize_weights"):
        monkeypatch.setattr(f"underglass.{function}", record_call)
    trained_networks = []
    for arguments in expand_commands(panel):
        run_cli(*arguments).assert_error("stopped by the test")
        if arguments[0] == "train":
            recipe_name, options = calls[-1]
            recipe = apply_settings(load_recipe(recipe_name), options["settings"])
            if options["init"]:
                config = load_weights(options["init"])[0].config
                assert build_network(recipe.network, {**asdict(config), **recipe.config}).config == config
            trained_networks.append(recipe.network)
    assert sorted(trained_networks) == panel.networks


def test_network_is_trained_after_those_that_make_its_inputs(toled_copy):
    panel = Panel.open(toled_copy)
    header = panel.read_weights_header("photo")
    run = replace(header.training, data=replace(header.training.data, networks={"dmnet": ""}))
    tensors, _ = safetensors_io.read_file(panel.get_weights_path("photo"), "weights")
    safetensors_io.write_file(
        panel.get_weights_path("photo"), "weights", tensors, replace(header, training=run).to_dict()
    )

    order = [arguments[2] for arguments in expand_commands(panel) if arguments[0] == "quantize"]
    assert order.index("dmnet") < order.index("photo") < order.index("dgformer")
