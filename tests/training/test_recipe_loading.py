"""Reading of recipe files and `--set` overrides."""

import ast
import inspect
from itertools import pairwise

import pytest

from underglass.training import recipe as recipe_module
from underglass.training.recipe import RECIPE_DIRECTORY, apply_settings, load_recipe


@pytest.mark.parametrize("path", sorted(RECIPE_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_byte_order_mark_and_crlf_are_accepted(path, tmp_path):
    (tmp_path / "recipe.toml").write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(tmp_path / "recipe.toml") == load_recipe(path.stem)


@pytest.mark.parametrize(
    ("original", "replacement", "expected_text"),
    [
        ("steps", "setps", "setps"),
        ("optimizer", "optimzer", "optimzer"),
        ("widths", "width", "'width'"),
        ('"preview"', '"prevue"', "unknown network"),
        ("4e-3", "-1", "optimizer.learning_rate"),
        ("decoder = [0]", "decoder = []", "each scale needs"),
        ("= 150", "= ", "line 5"),
        ("steps = 150", "", "steps or minutes"),
    ],
)
def test_invalid_recipe_is_reported(recipe, pairs, tmp_path, run_cli, original, replacement, expected_text):
    (tmp_path / "recipe.toml").write_text(recipe.read_text().replace(original, replacement))
    run_cli("train", "recipe.toml", "--panel", "toled", "--pairs", pairs, "-o", "mine").assert_error(expected_text)


@pytest.mark.parametrize(
    ("setting", "expected_text"),
    [
        ("config.fusoin=false", "fusoin"),
        ("data.crop_sizes", "KEY=VALUE"),
        ("dta.batch_size=1", "no table dta"),
        ("seed=-1", "seed"),
        ("data.crop_probability=0.95", "add up to more than 1"),
        ("optimizer.schedule=halving", "final_learning_rate"),
    ],
)
def test_invalid_setting_is_reported(pairs, run_cli, setting, expected_text):
    arguments = "train", "dmnet", "--panel", "toled", "--pairs", pairs, "-o", "mine"
    run_cli(*arguments, "--set", setting).assert_error(expected_text)


def test_settings_are_toml_values_applied_in_order():
    recipe = apply_settings(load_recipe("photo"), ["seed=1", "seed = 2", "loss=l1", "data.crop_sizes=[64, 96]"])
    assert recipe.seed == 2
    assert recipe.loss == "l1"
    assert recipe.data.crop_sizes == (64, 96)


def test_every_recipe_key_has_a_docstring_for_the_manual():
    module = ast.parse(inspect.getsource(recipe_module))
    undocumented_keys = []
    for class_node in (node for node in module.body if isinstance(node, ast.ClassDef)):
        for statement, following in pairwise([*class_node.body, None]):
            if isinstance(statement, ast.AnnAssign) and not isinstance(following, ast.Expr):
                undocumented_keys.append(statement.target.id)
    assert undocumented_keys == []
