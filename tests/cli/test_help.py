"""The help texts, from which the manual's command reference is generated, and the cost of starting up."""

import subprocess
import sys
from typing import get_args

import pytest
from typer.main import get_command

from underglass.bench.android.benchmark import DEFAULT_SUSTAINED_SECONDS
from underglass.calibration.charts import DEFAULT_MONITOR_SIZE
from underglass.cli import app
from underglass.core.framing import Rotation
from underglass.imaging.color.transfer import Encoding
from underglass.imaging.raw import BayerPattern


def collect_commands(group, prefix=""):
    """Return the commands under `group` by their command line, such as "export onnx"."""
    commands = {}
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            commands |= collect_commands(command, f"{prefix}{name} ")
        else:
            commands[prefix + name] = command
    return commands


COMMANDS = collect_commands(get_command(app))


def get_parameter(command_name, parameter_name):
    return next(parameter for parameter in COMMANDS[command_name].params if parameter.name == parameter_name)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_and_each_of_its_parameters_has_help(name, run_cli):
    assert COMMANDS[name].help
    assert [parameter.name for parameter in COMMANDS[name].params if not parameter.help] == []
    assert run_cli(*name.split(), "--help").exit_code == 0


@pytest.mark.parametrize(
    ("command_name", "parameter_name", "literal_type"),
    [
        ("restore", "encoding", Encoding),
        ("calibrate", "encoding", Encoding),
        ("restore", "rotated", Rotation),
        ("restore", "bayer", BayerPattern),
    ],
)
def test_choices_match_the_library(command_name, parameter_name, literal_type):
    # The commands cannot import these types, since their modules load NumPy.
    assert tuple(get_parameter(command_name, parameter_name).type.choices) == get_args(literal_type)


def test_defaults_match_the_library():
    assert get_parameter("calibrate", "size").default == str(DEFAULT_MONITOR_SIZE)
    assert get_parameter("bench", "seconds").show_default == str(DEFAULT_SUSTAINED_SECONDS)


def test_start_up_imports_no_large_library():
    script = "import sys, underglass.cli; print(*sys.modules)"
    imported_modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert imported_modules & {"numpy", "torch", "rich", "msgspec", "ai_edge_litert"} == set()
