"""Conversion of the recipes, headers and metadata of earlier releases. `tests/released` has real files of those."""

import json
import re
from copy import deepcopy

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from underglass.artifacts import safetensors_io
from underglass.artifacts.migrations import (
    RENAMED_RECIPE_KEYS,
    migrate_header,
    migrate_model_metadata,
    migrate_recipe,
    migrate_setting,
)
from underglass.artifacts.model_metadata import ModelMetadata
from underglass.artifacts.panel import Panel, list_shipped_panels
from underglass.core.errors import ModelError, PanelError, RecipeError
from underglass.model.registry import NETWORKS, build_network, complete_stored_config
from underglass.training.recipe import Recipe, apply_settings, load_recipe, serialize_recipe

OLD_RECIPE = {
    "network": "photo",
    "budget": {"steps": 5},
    "config": {"rate": 1},
    "terms": {"low_pass": 1, "vgg": "vgg16"},
    "data": {"doubt": 0.5, "vivid": 0.2, "augment": "turns"},
    "optimiser": {"name": "adamw", "rate": 0.01},
    "quantize": {"rate": 0.02, "vivid": 0.3},
}
CURRENT_RECIPE = {
    "network": "photo",
    "budget": {"steps": 5},
    "config": {"rate": 1},
    "auxiliary_loss": {"low_pass_weight": 1, "vgg": "vgg16"},
    "data": {"psf_jitter": 0.5, "high_contrast_probability": 0.2, "augment": "flips_and_rotations"},
    "optimizer": {"name": "adamw", "learning_rate": 0.01},
    "quantize": {"learning_rate": 0.02, "high_contrast_probability": 0.3},
}


def write_recipe(directory, text):
    path = directory / "recipe.toml"
    path.write_text('network = "photo"\nbudget = { steps = 5 }\n' + text)
    return path


def write_header_only_file(path, header):
    save_file({"tensor": np.zeros(1)}, path, {"underglass": json.dumps(header)})
    return path


def test_recipe_gets_current_keys_and_values_and_is_not_modified():
    recipe = deepcopy(OLD_RECIPE)
    assert migrate_recipe(recipe) == CURRENT_RECIPE
    assert recipe == OLD_RECIPE


def test_current_recipe_is_unchanged():
    values = serialize_recipe(load_recipe("photo"))
    assert migrate_recipe(values) == values


@pytest.mark.parametrize(("old_key", "current_key"), RENAMED_RECIPE_KEYS.items())
def test_old_key_in_a_setting_is_rejected_with_a_key_that_exists(old_key, current_key):
    recipe = load_recipe("photo")
    *table_names, name = current_key.split(".")
    table = getattr(recipe, table_names[0]) if table_names else recipe
    assert name in table.__struct_fields__
    with pytest.raises(RecipeError, match=re.escape(f"write '{current_key}=1'")):
        apply_settings(recipe, [f"{old_key}=1"])


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("optimiser.rate=5e-4", "optimizer.learning_rate=5e-4"),
        ("optimiser.weight_decay = 0.05", "optimizer.weight_decay=0.05"),
        ("optimizer.rate=1", "optimizer.learning_rate=1"),
        ("data.crops=[64, 96]", "data.crop_sizes=[64, 96]"),
        ("data.augment=turns", 'data.augment="flips_and_rotations"'),
        ("optimiser={name='adamw', plain=true}", 'optimizer={name = "adamw", uniform_param_groups = true}'),
        ("config.rate = nan", "config.rate = nan"),
        ("seed=1 # data.echo", "seed=1 # data.echo"),
    ],
)
def test_setting_is_migrated(setting, expected):
    assert migrate_setting(setting) == expected
    assert migrate_setting(expected) == expected


def test_toml_file_with_old_keys_loads(tmp_path):
    recipe = load_recipe(write_recipe(tmp_path, "[data]\necho = 2\npsf_jitter = 3\n[optimiser]\nrate = 0.01"))
    assert recipe.data.batch_repeats == 2
    assert recipe.data.psf_jitter == 3
    assert recipe.optimizer.learning_rate == 0.01


@pytest.mark.parametrize(
    ("text", "old_key", "current_key"),
    [
        ("[data]\necho = 2\nbatch_repeats = 2", "data.echo", "data.batch_repeats"),
        ("[optimizer]\nname = 'muon'\n[optimiser]\nrate = 1", "optimiser", "optimizer"),
    ],
)
def test_toml_file_with_both_spellings_of_a_key_is_rejected(tmp_path, text, old_key, current_key):
    with pytest.raises(RecipeError, match=rf"recipe\.toml: both {current_key} .* {old_key} "):
        load_recipe(write_recipe(tmp_path, text))


@pytest.mark.parametrize("stage", ["training", "quantization"])
def test_weights_header_is_migrated_in_every_earlier_run(tmp_path, stage):
    def build_history(recipe, setting):
        run = None
        for steps in range(3):
            run = {"recipe": recipe, "settings": [setting], "steps": steps, "data": {"real": 1}, "earlier": run}
        return run

    stored = {"kind": "weights", "format": 1, "network": "photo", stage: build_history(OLD_RECIPE, "data.echo=2")}
    header = safetensors_io.read_header(write_header_only_file(tmp_path / "weights", stored), "weights")
    assert header[stage] == build_history(CURRENT_RECIPE, "data.batch_repeats=2")


def test_checkpoint_identity_is_migrated(tmp_path):
    stored = {"kind": "checkpoint", "format": 1, "identity": {"recipe": OLD_RECIPE, "start": None}}
    header = safetensors_io.read_header(write_header_only_file(tmp_path / "checkpoint", stored), "checkpoint")
    assert header["identity"] == {"recipe": CURRENT_RECIPE, "start": None}


@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
def test_new_files_have_format_3_and_later_formats_are_rejected(tmp_path, kind):
    safetensors_io.write_file(tmp_path / "current", kind, {}, {"network": "photo"})
    assert safetensors_io.read_header(tmp_path / "current", kind)["format"] == 3
    with pytest.raises(PanelError, match="format 4"):
        safetensors_io.read_header(write_header_only_file(tmp_path / "later", {"kind": kind, "format": 4}), kind)


@pytest.mark.parametrize("panel_name", list_shipped_panels())
def test_every_run_of_the_shipped_weights_has_a_valid_recipe_and_valid_settings(panel_name):
    panel = Panel.open(panel_name)
    for network in panel.networks:
        header = panel.read_weights_header(network)
        for run in (*header.list_runs("training"), *header.list_runs("quantization")):
            apply_settings(msgspec.convert(run.recipe, Recipe), run.settings or ())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if "paper" in name else []) for name in NETWORKS]
)
def test_inferred_purpose_is_the_one_that_the_network_declares(name):
    signature = build_network(name).signature
    stored_signature = msgspec.to_builtins(signature)
    del stored_signature["purpose"]
    assert migrate_model_metadata({"signature": stored_signature})["signature"]["purpose"] == signature.purpose
    assert migrate_header({"kind": "weights", "format": 1, "network": name})["purpose"] == signature.purpose


@pytest.mark.parametrize("text", ["[]", "{}", '{"signature": 1}', '{"signature": {"inputs": [1]}}'])
def test_malformed_metadata_is_reported_as_damaged(text):
    with pytest.raises(ModelError, match="damaged"):
        ModelMetadata.from_json(text)


def test_new_panel_models_have_format_4_and_later_formats_are_rejected(tmp_path):
    safetensors_io.write_file(tmp_path / "current", "panel model", {}, {})
    assert safetensors_io.read_header(tmp_path / "current", "panel model")["format"] == 4
    later_path = write_header_only_file(tmp_path / "later", {"kind": "panel model", "format": 5})
    with pytest.raises(PanelError, match="format 5"):
        safetensors_io.read_header(later_path, "panel model")


def test_checkpoint_of_format_2_keeps_the_default_architecture_of_its_release(tmp_path):
    identity = {"recipe": {"network": "photo", "config": {"head": 3}}}
    path = write_header_only_file(tmp_path / "old", {"kind": "checkpoint", "format": 2, "identity": identity})
    config = complete_stored_config("photo", safetensors_io.read_header(path, "checkpoint")["config"])
    assert msgspec.to_builtins(build_network("photo", config).config) == {
        "widths": (64, 96, 128, 128, 128),
        "encoder": (0, 2, 1, 1, 2),
        "decoder": (1, 1, 1, 1),
        "head": 3,
        "hidden": (),
        "correction": "pixel",
    }
