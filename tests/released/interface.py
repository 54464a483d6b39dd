"""Describe the public interface of the importable `underglass`, for comparison with the stored snapshots.

`snapshots/*.json` were written by running this file against the released code (commit 0292c3c). The tests require
every recorded entry to be present and unchanged, and allow additions. After a release, record the additions with
`python -m underglass.tests.released.interface`, and check that the diff removes nothing.
"""

import dataclasses
import inspect
import io
import json
import shutil
import tarfile
import typing
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import pytest
import typer.main
from safetensors import safe_open

import underglass
from underglass.cli import app, main
from underglass.workflows.export_table import build_export_table
from underglass.workflows.legacy_runtimes import check_compatibility

FIXTURES = Path(__file__).resolve().parent / "fixtures"
SNAPSHOTS = Path(__file__).resolve().parent / "snapshots"

PUBLIC_METHODS = ("Panel.open", "Restorer.__call__", "Restorer.from_raw", "Restorer.place", "Simulator.__call__")

# Each command runs with --json in a copy of `fixtures/`, in this order.
JSON_COMMANDS = {
    "calibrate --charts": "calibrate --charts charts --size 640x480",
    "calibrate": "calibrate pairs -o panel --encoding linear --steps 2 --validation pairs --credit Ours",
    "train": "train recipe.toml --panel panel --pairs pairs --validation pairs --steps 1 "
    "--init panel_v2/preview.safetensors",
    "quantize": "quantize --panel panel --network preview --pairs pairs --validation pairs --steps 1 --no-pack",
    "pack": "pack --panel panel --pairs pairs --validation pairs",
    "export": "export onnx --panel panel --network preview --precision int8 -o out",
    "verify": "verify panel/preview-int8.tflite --panel panel",
    "restore": "restore pairs/LQ --panel panel --network preview -o restored",
    "eval": "eval pairs --panel panel --network preview",
    "bench": "bench panel/preview-int8.tflite --runs 1 --threads 1",
    "demo": "demo --panel panel --model panel/preview-int8.tflite",
    "download": "download",
}


def describe_commands(command=None, name="underglass"):
    """Return the arguments and options of `command` (default: the root) and its subcommands, by command line."""
    command = command or typer.main.get_command(app)
    descriptions = {}
    argument_index = 0
    for parameter in command.params:
        description = {
            "default": to_json_value(parameter.default),
            "required": parameter.required,
            "repeatable": parameter.multiple or parameter.nargs == -1,
            "is_flag": getattr(parameter, "is_flag", False),
        }
        if choices := getattr(parameter.type, "choices", None):
            description["choices"] = sorted(map(str, choices))
        if parameter.param_type_name == "argument":
            descriptions[f"{name} <{argument_index}>"] = description
            argument_index += 1
        else:
            descriptions |= {f"{name} {flag}": description for flag in (*parameter.opts, *parameter.secondary_opts)}
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        descriptions |= describe_commands(subcommand, f"{name} {subcommand_name}")
    return descriptions


def describe_parameters():
    """Return the position and default of each parameter of the public callables, by `function(parameter)`."""
    descriptions = {}
    # `Panel` is constructed by `Panel.open`, and an exception has no signature.
    names = sorted(set(underglass.__all__) - {"Panel", "UnderglassError"})
    for name in (*names, *PUBLIC_METHODS):
        function = underglass
        for attribute in name.split("."):
            function = getattr(function, attribute)
        descriptions[name] = {}
        for index, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind is parameter.VAR_KEYWORD:
                # `**options: Unpack[SomeTypedDict]` gives the keywords, but not their defaults.
                (options_type,) = typing.get_args(parameter.annotation)
                descriptions |= {f"{name}({keyword})": {} for keyword in options_type.__annotations__}
                continue
            description = {"default": "required"}
            if parameter.default is not parameter.empty:
                description["default"] = to_json_value(parameter.default)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                description["position"] = index
            descriptions[f"{name}({parameter.name})"] = description
    return descriptions


def describe_result_keys():
    """Return the JSON key paths of each result type that `--json` or a stored file serializes as a whole."""
    names = (
        "adapt",
        "benchmark",
        "benchmark_android",
        "bundle_panels",
        "evaluate",
        "evaluate_degradation",
        "measure",
        "restore_files",
        "verify",
    )
    functions = {name: getattr(underglass, name) for name in names}
    functions |= {"compat": check_compatibility, "export table": build_export_table}
    return {name: sorted(list_type_keys(get_return_type(function))) for name, function in functions.items()}


def get_return_type(function):
    """Return the evaluated return annotation of `function`."""
    annotation = inspect.signature(function).return_annotation
    return eval(annotation, function.__globals__) if isinstance(annotation, str) else annotation


def find_record_types(annotation):
    """Return the dataclasses and structs in `annotation`, looking inside unions and containers."""
    if isinstance(annotation, type) and (
        dataclasses.is_dataclass(annotation) or issubclass(annotation, msgspec.Struct)
    ):
        return [annotation]
    return [record_type for argument in typing.get_args(annotation) for record_type in find_record_types(argument)]


def list_type_keys(annotation, prefix=""):
    """Return the dotted paths of the JSON keys that a value of type `annotation` can have."""
    paths = set()
    for record_type in find_record_types(annotation):
        field_types = typing.get_type_hints(record_type)
        if dataclasses.is_dataclass(record_type):
            json_keys = {field.name: field.name for field in dataclasses.fields(record_type)}
        else:
            json_keys = {field.name: field.encode_name for field in msgspec.structs.fields(record_type)}
        for name, key in json_keys.items():
            paths |= {prefix + key, *list_type_keys(field_types[name], f"{prefix}{key}.")}
    return paths


def list_value_keys(value, prefix=""):
    """Return the dotted paths of the keys in the JSON `value`, except those inside recipes and per-layer tables."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= list_value_keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            paths.add(prefix + key)
            if key not in ("recipe", "layers", "operators"):
                paths |= list_value_keys(item, f"{prefix}{key}.")
    return paths


def describe_output_keys(working_directory):
    """Run `JSON_COMMANDS` in `working_directory`. Return the key paths of each output and of each file written."""
    extract_fixtures(working_directory)
    with chdir(working_directory):
        values = {name: run_json_command(command_line) for name, command_line in JSON_COMMANDS.items()}
        values["panel model header"] = read_raw_header("panel/panel.safetensors")
        values["weights header"] = read_raw_header("panel/preview.safetensors")
        values["scores.json"] = json.loads(Path("panel/scores.json").read_bytes())
        (report_path,) = Path("out").glob("*.json")
        values["export report"] = json.loads(report_path.read_bytes())
        values["checkpoint header"] = read_raw_header(write_checkpoint())
    return {name: sorted(list_value_keys(value)) for name, value in values.items()}


def extract_fixtures(output_directory):
    """Copy `fixtures/` into `output_directory`, and unpack the model files there."""
    shutil.copytree(FIXTURES, output_directory, dirs_exist_ok=True)
    with tarfile.open(FIXTURES / "models.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")


def write_checkpoint():
    """Interrupt a training run in a copy of `fixtures/` after one step, and return its checkpoint's path."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    data = underglass.Data(pairs="pairs")
    with pytest.raises(KeyboardInterrupt):
        underglass.train("recipe.toml", panel="panel_v1", data=data, run="interrupted", on_progress=raise_interrupt)
    return "interrupted/checkpoint.safetensors"


def run_json_command(command_line):
    """Run `underglass COMMAND_LINE --json` in this process, and return its parsed output."""
    with redirect_stdout(io.StringIO()) as stdout, pytest.raises(SystemExit) as exit_info:
        main([*command_line.split(), "--json"])
    assert not exit_info.value.code, command_line
    return json.loads(stdout.getvalue())


def read_raw_header(path):
    """Return the `underglass` metadata of the safetensors file `path` as stored, without any migration."""
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["underglass"])


def to_json_value(value):
    """Return `value` as JSON would store it, with unknown types as strings."""
    return json.loads(json.dumps(value, default=str))


def read_snapshot(name):
    """Return the content of `snapshots/NAME.json`."""
    return json.loads((SNAPSHOTS / f"{name}.json").read_bytes())


def write_snapshot(name, entries):
    """Write the dictionary `entries` to `snapshots/NAME.json`, one entry per line."""
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    SNAPSHOTS.mkdir(exist_ok=True)
    (SNAPSHOTS / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_snapshots():
    """Record every snapshot but `recipe_keys.json`, whose keys are those of release 0.1.0."""
    write_snapshot("commands", describe_commands())
    write_snapshot("parameters", describe_parameters())
    write_snapshot("result_keys", describe_result_keys())
    with TemporaryDirectory() as working_directory:
        write_snapshot("output_keys", describe_output_keys(working_directory))


if __name__ == "__main__":
    write_snapshots()
