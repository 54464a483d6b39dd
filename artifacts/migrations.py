"""The one step that converts data written for earlier releases to the current format.

It covers the headers and tensors of safetensors files, the metadata of exported models, and training recipes, both
those stored in headers and users' TOML files. Each function returns current data unchanged, and none modifies its
argument. A setting is a `KEY=VALUE` string that overrides one recipe key, as `train --set` takes it.
"""

import json
import tomllib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import RecipeError
from .licences import resolve_licences
from .signature import Purpose

RENAMED_RECIPE_KEYS = {
    "terms": "auxiliary_loss",
    "terms.components": "auxiliary_loss.component_weight",
    "terms.low_pass": "auxiliary_loss.low_pass_weight",
    "terms.perceptual": "auxiliary_loss.perceptual_weight",
    "terms.adversarial": "auxiliary_loss.adversarial_weight",
    "terms.patch": "auxiliary_loss.patch_size",
    "data.megapixels": "data.batch_megapixels",
    "data.echo": "data.batch_repeats",
    "data.real": "data.real_pair_probability",
    "data.blend": "data.mixup_probability",
    "data.shake": "data.jitter_strength",
    "data.generated": "data.generated_tile_count",
    "data.scaled": "data.resize_probability",
    "data.windows": "data.crop_probability",
    "data.vivid": "data.high_contrast_probability",
    "data.zoom": "data.zoom_range",
    "data.gamma": "data.gamma_range",
    "data.doubt": "data.psf_jitter",
    "data.source": "data.degradation_model",
    "data.crops": "data.crop_sizes",
    "data.batch": "data.batch_size",
    "data.reuse": "data.steps_per_frame",
    "optimiser": "optimizer",
    "optimiser.rate": "optimizer.learning_rate",
    "optimiser.final_rate": "optimizer.final_learning_rate",
    "optimiser.warmup": "optimizer.warmup_fraction",
    "optimiser.average": "optimizer.ema_fraction",
    "optimiser.plain": "optimizer.uniform_param_groups",
    "optimiser.batch_statistics": "optimizer.batch_norm_update_fraction",
    "quantize.batches": "quantize.calibration_batch_count",
    "quantize.caution": "quantize.clipping_error_weight",
    "quantize.rate": "quantize.learning_rate",
    "quantize.vivid": "quantize.high_contrast_probability",
}
"""Old dotted key to current dotted key. The other keys of a renamed table keep their names."""

RENAMED_RECIPE_VALUES = {("data.augment", "turns"): "flips_and_rotations"}
"""Current dotted key and old value to current value."""

_CURRENT_NAMES = {
    (new_key.rpartition(".")[0], old_key.rpartition(".")[2]): new_key.rpartition(".")[2]
    for old_key, new_key in RENAMED_RECIPE_KEYS.items()
}
"""A table's current name ("" for the top level) and an old name within it, to the current name."""

_FORMAT_1_PURPOSES: dict[str, Purpose] = {
    "dgformer": "face_refinement",
    "dgformer-paper": "face_refinement",
    "dmnet": "degradation",
    "dmnet-paper": "degradation",
    "rdunet": "raw_restoration",
    "rdunet-paper": "raw_restoration",
}
"""The networks in weights of format 1 that do not restore RGB images. Later formats store the purpose."""

FORMAT_2_CONFIGS: dict[str, dict[str, Any]] = {
    "photo": {"widths": [64, 96, 128, 128, 128], "encoder": [0, 2, 1, 1, 2], "decoder": [1, 1, 1, 1], "head": 1},
    "preview": {"widths": [32, 64, 96, 96, 128], "encoder": [0, 1, 1, 1, 1], "decoder": [1, 1, 0, 0], "head": 1},
    "dgformer": {
        "block": 2,
        "widths": [32, 64, 96],
        "blocks": [0, 1, 1, 1, 0],
        "heads": [2, 4, 6, 4, 2],
        "coarse_blocks": 1,
        "final_blocks": 1,
        "entries": 32,
        "bins": 8,
        "detail": [24, 1, 2],
        "refines": "photo",
        "guidance": "dictionary",
        "body": "transformer",
    },
    "dmnet": {
        "block": 4,
        "widths": [16, 32, 48, 48, 64],
        "fields": True,
        "channel_attention": True,
        "spatial_attention": True,
        "cross_stage": True,
        "fusion": True,
        "stages": 2,
    },
    "rdunet": {
        "block": 2,
        "widths": [32, 48, 64, 96, 128],
        "spade_width": 32,
        "dilations": [1, 2],
        "spade": True,
        "upsampling": "transposed",
        "bypass": True,
    },
}
"""The default configurations that checkpoints up to format 2 imply. Later formats store the configuration."""

SUPERSEDED_PANEL_MODELS = {"92e0d200da638cd6157c109e8f26725fddaa0e55579529c2cb6041dabc8ca0fa": "poled"}
"""The hash of each panel model that an earlier release shipped, to the name of the shipped panel that replaces it."""


def migrate_header(header: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `header` of a panel model, weights or a checkpoint with current keys.

    Its `format` remains the version of the file that it was read from.
    """
    migrated = dict(header)
    if "licences" in header:
        migrated["licences"] = resolve_licences(header["licences"])
    if header["kind"] == "panel model" and header["format"] == 1:
        migrated["margin"] = max(16, max(header["sensor"]) // 64 * 2)
    elif header["kind"] == "weights":
        migrated.setdefault("restores", True)
        migrated.setdefault("scale_range", [0.5, 1.0])
        migrated.setdefault("purpose", _FORMAT_1_PURPOSES.get(header["network"], "image_restoration"))
    elif header["kind"] == "checkpoint" and header["format"] <= 2 and "recipe" in header["identity"]:
        recipe = header["identity"]["recipe"]
        migrated["config"] = {**FORMAT_2_CONFIGS.get(recipe["network"], {}), **recipe["config"]}
    for key in ("training", "quantization", "identity"):
        if header.get(key):
            migrated[key] = _migrate_run(header[key])
    return migrated


def migrate_tensors(tensors: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return a file's `tensors`, with a neutral value for each tensor that the format in its `header` lacks."""
    migrated = dict(tensors)
    if header["kind"] == "panel model" and header["format"] == 1:
        migrated["optics.far_colour"] = np.eye(3, dtype=np.float32)
    # A calibration's checkpoint holds a panel model too, under a prefix.
    for name in tensors:
        if name.endswith("optics.flare.log_light"):
            migrated.setdefault(name.removesuffix("log_light") + "auto_exposure", np.zeros(2, np.float32))
        if name.endswith("optics.core_slopes"):
            migrated.setdefault(name.removesuffix("slopes") + "shading", np.zeros((1, 17, 33), np.float32))
    return migrated


def migrate_model_metadata(metadata: Any) -> Any:
    """Return the decoded JSON `metadata` of an exported model, with a `purpose` in its signature.

    Malformed metadata is returned unchanged, so that the caller's validation reports it.
    """
    try:
        signature = metadata["signature"]
        if "purpose" in signature:
            return metadata
        purpose = _infer_purpose({tensor["name"] for tensor in signature["inputs"]})
    except (KeyError, TypeError):
        return metadata
    return {**metadata, "signature": {**signature, "purpose": purpose}}


def migrate_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return `recipe`, a mapping as TOML or JSON decodes it, with current keys and values.

    Raises:
        RecipeError: The recipe has both the old and the current spelling of a key.
    """
    return _migrate_table("", recipe)


def migrate_setting(setting: str) -> str:
    """Return a `KEY=VALUE` `setting` with the current key and value, or the same string if it is current.

    Raises:
        RecipeError: The value is a table with both the old and the current spelling of a key.
    """
    key, value = parse_setting(setting)
    current_key = ""
    for name in key.split("."):
        current_key = _join_key(current_key, _CURRENT_NAMES.get((current_key, name), name))
    current_value = _migrate_value(current_key, value)
    # The text is compared, since a NaN is unequal to itself.
    if repr(current_value) != repr(value):
        return f"{current_key}={_format_toml_value(current_value)}"
    if current_key != key:
        return f"{current_key}={setting.partition('=')[2].strip()}"
    return setting


def parse_setting(setting: str) -> tuple[str, Any]:
    """Return the dotted key and the value of a `KEY=VALUE` `setting`. A value that is not valid TOML is a string."""
    key, _, text = setting.partition("=")
    try:
        value = tomllib.loads(f"value = {text.strip()}")["value"]
    except tomllib.TOMLDecodeError:
        value = text.strip()
    return key.strip(), value


def _migrate_run(run: Mapping[str, Any]) -> dict[str, Any]:
    """Migrate the record of a run and the chain of its earlier runs, or a checkpoint's identity."""
    migrated = dict(run)
    if "recipe" in run:
        migrated["recipe"] = migrate_recipe(run["recipe"])
    if "settings" in run:
        migrated["settings"] = [migrate_setting(setting) for setting in run["settings"]]
    if run.get("earlier"):
        migrated["earlier"] = _migrate_run(run["earlier"])
    return migrated


def _migrate_table(table_key: str, table: Mapping[str, Any]) -> dict[str, Any]:
    migrated = {}
    for name, value in table.items():
        current_name = _CURRENT_NAMES.get((table_key, name), name)
        current_key = _join_key(table_key, current_name)
        if current_name != name and current_name in table:
            old_key = _join_key(table_key, name)
            raise RecipeError(f"both {current_key} and its old name {old_key} are set; keep only {current_key}")
        migrated[current_name] = _migrate_value(current_key, value)
    return migrated


def _migrate_value(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return _migrate_table(key, value)
    if isinstance(value, str):
        return RENAMED_RECIPE_VALUES.get((key, value), value)
    return value


def _join_key(table_key: str, name: str) -> str:
    return f"{table_key}.{name}" if table_key else name


def _format_toml_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name} = {_format_toml_value(item)}" for name, item in value.items()) + "}"
    # JSON and TOML write a recipe's strings, numbers, booleans and arrays alike.
    return json.dumps(value, default=str)


def _infer_purpose(input_names: set[str]) -> Purpose:
    if "boxes" in input_names:
        return "face_refinement"
    if "raw" in input_names:
        return "raw_restoration"
    if "clean" in input_names:
        return "degradation"
    return "image_restoration"
