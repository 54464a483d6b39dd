"""The released commands, Python names, JSON keys and recipe keys still exist, with the same defaults."""

import json
import typing

import msgspec
import pytest

import underglass
from underglass.tests.released import interface
from underglass.training.recipe import load_recipe

RECIPE_KEYS = interface.read_snapshot("recipe_keys")
MINIMAL_RECIPE = {"network": "preview", "budget.steps": 8, "budget.minutes": 3.0}

# The attributes of each function's result that the manual of release 0.1.0 names.
DOCUMENTED_ATTRIBUTES = {
    "adapt": "models.file models.gain models.is_installed models.faults notes doubts source trials licences datasets "
    "report",
    "benchmark": "median_ms p95_ms ms_per_megapixel peak_mb",
    "benchmark_android": "host phone timings faults",
    "bundle_panels": "models",
    "calibrate": "sensor encoding networks header",
    "evaluate": "pictures.psnr pictures.ssim pictures.lpips mean.psnr faces face_mean face_worst_tenth",
    "evaluate_degradation": "low_pass noise physics_low_pass physics_noise",
    "measure": "figures networks baselines jobs quality faults",
    "render_results": "figures networks baselines jobs quality faults",
    "restore_files": "source output faces rotated left_out encoding encoding_reason kept placement fault skipped "
    "clip.frames clip.still clip.noise_before clip.noise_after clip.flicker_before clip.flicker_after",
    "verify": "faults unchecked checks runs layers peak",
    **dict.fromkeys(("pack_panel", "export_tflite", "export_coreml", "export_onnx"), "path faults checks runs"),
}


def assert_descriptions_preserved(expected, actual):
    assert sorted(expected.keys() - actual.keys()) == []
    assert {name: {key: actual[name].get(key) for key in entry} for name, entry in expected.items()} == expected


def assert_keys_preserved(expected, actual):
    assert [f"{name}: {key}" for name, keys in expected.items() for key in keys if key not in actual[name]] == []


def has_attribute(annotation, dotted_name):
    """Return whether a record type in `annotation` has the field or property `dotted_name`."""
    name, _, remainder = dotted_name.partition(".")
    for record_type in interface.find_record_types(annotation):
        field_types = typing.get_type_hints(record_type)
        if remainder and has_attribute(field_types.get(name), remainder):
            return True
        if not remainder and (name in field_types or hasattr(record_type, name)):
            return True
    return False


def flatten_tables(table, prefix=""):
    values = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values |= flatten_tables(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values


def load_recipe_values(directory, overrides):
    """Write a TOML recipe with the released keys in `overrides`, and return its loaded values by current key."""
    path = directory / "recipe.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in (MINIMAL_RECIPE | overrides).items()))
    return flatten_tables(json.loads(msgspec.json.encode(load_recipe(path))))


def find_changed_values(before, after):
    return {key: (before.get(key), value) for key, value in after.items() if before.get(key) != value}


def test_commands_keep_their_flags_and_defaults():
    assert_descriptions_preserved(interface.read_snapshot("commands"), interface.describe_commands())


def test_public_callables_keep_their_parameters_and_defaults():
    assert_descriptions_preserved(interface.read_snapshot("parameters"), interface.describe_parameters())


def test_result_types_keep_their_json_keys():
    assert_keys_preserved(interface.read_snapshot("result_keys"), interface.describe_result_keys())


@pytest.mark.slow
def test_command_outputs_and_written_files_keep_their_json_keys(tmp_path):
    assert_keys_preserved(interface.read_snapshot("output_keys"), interface.describe_output_keys(tmp_path))


@pytest.mark.parametrize("function_name", DOCUMENTED_ATTRIBUTES)
def test_results_keep_their_documented_attributes(function_name):
    return_type = interface.get_return_type(getattr(underglass, function_name))
    assert [name for name in DOCUMENTED_ATTRIBUTES[function_name].split() if not has_attribute(return_type, name)] == []


@pytest.mark.parametrize("key", RECIPE_KEYS)
def test_released_recipe_key_sets_one_value_and_keeps_its_default(key, tmp_path):
    example = RECIPE_KEYS[key]["example"]
    changes = find_changed_values(load_recipe_values(tmp_path, {}), load_recipe_values(tmp_path, {key: example}))
    assert list(changes.values()) == [(RECIPE_KEYS[key]["default"], example)]


def test_released_recipe_keys_set_distinct_values(tmp_path):
    examples = {key: entry["example"] for key, entry in RECIPE_KEYS.items()}
    changes = find_changed_values(load_recipe_values(tmp_path, {}), load_recipe_values(tmp_path, examples))
    assert len(changes) == len(examples)


@pytest.mark.parametrize(
    ("key", "choices"),
    [
        ("loss", "psnr l1"),
        ("precision", "auto fp32 bf16 fp16"),
        ("terms.vgg", "vgg16 vgg19"),
        ("data.source", "physics dmnet dmnet-paper"),
        ("data.augment", "none flips turns"),
        ("optimiser.name", "muon adamw"),
        ("optimiser.schedule", "linear cosine halving"),
    ],
)
def test_released_recipe_choices_load_as_distinct_values(key, choices, tmp_path):
    recipes = [load_recipe_values(tmp_path, {key: choice, "optimiser.final_rate": 1e-5}) for choice in choices.split()]
    assert len({json.dumps(recipe) for recipe in recipes}) == len(recipes)
