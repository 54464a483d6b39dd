"""The shell script in a model card, which repeats the calibration and each network's last training and quantization.

Headers do not record users' paths, so the script starts by assigning an example path to a variable for each.
"""

from collections.abc import Mapping
from pathlib import Path

from ..core.markdown import quote_shell_argument
from .headers import PanelHeader, RunRecord, WeightsHeader
from .panel import get_weights_file_name

_VARIABLE_DESCRIPTIONS = {
    "NEW_PANEL": "The panel directory to write",
    "PAIRS": "Pairs, in the subdirectories LQ (captures) and HQ (references)",
    "OPTICS": "A directory with the files of the measured PSF or of the aperture mask",
    "CLEAN": "Clean images to simulate captures from",
    "FACES": "Clean, aligned face images",
    "REFERENCES": "Frames from the same camera without the panel, which need no matching captures",
    "RECIPES": "A directory with the TOML recipe of each network that did not use a shipped recipe",
    "INITIAL_PANEL": "A panel directory with the weights to start from, such as a copy of this one",
}
_MAX_LINE_LENGTH = 100


class _Script:
    """Collects commands, and the variables that they use."""

    def __init__(self) -> None:
        self._used_variables: set[str] = set()
        self._commands: list[str] = []

    def format_path(self, variable: str, file_name: str = "") -> str:
        """Return the shell word for the directory in `variable`, or for `file_name` within it."""
        self._used_variables.add(variable)
        return f'"${variable}"/{quote_shell_argument(file_name)}' if file_name else f'"${variable}"'

    def add_command(self, arguments: list[str]) -> None:
        """Add an `underglass` command. Each of `arguments` is quoted shell text that stays on one line."""
        lines = ["underglass"]
        for argument in arguments:
            if len(f"{lines[-1]} {argument}") > _MAX_LINE_LENGTH:
                lines.append(f"    {argument}")
            else:
                lines[-1] += f" {argument}"
        self._commands.append(" \\\n".join(lines))

    def format_script(self) -> str:
        assignments = [
            f"{variable}={variable.lower()}  # {description}"
            for variable, description in _VARIABLE_DESCRIPTIONS.items()
            if variable in self._used_variables
        ]
        return "\n".join([*assignments, "", *self._commands])


def format_reproduction_script(panel_header: PanelHeader, weights_headers: Mapping[str, WeightsHeader]) -> str:
    """Return the script for a panel.

    Args:
        panel_header: The header of the panel model.
        weights_headers: Each network's header by name, in the order in which they are to be trained.
    """
    script = _Script()
    panel_path = script.format_path("NEW_PANEL")
    script.add_command(["calibrate", *_list_calibration_arguments(script, panel_header)])
    for network, header in weights_headers.items():
        if run := header.training:
            recipe = quote_shell_argument(run.recipe_name or network)
            if Path(run.recipe_name or "").suffix:
                recipe = script.format_path("RECIPES", f"{network}.toml")
            arguments = ["train", recipe, f"--panel {panel_path}"]
            if run.start is not None:
                arguments.append(f"--init {script.format_path('INITIAL_PANEL', get_weights_file_name(network))}")
            script.add_command([*arguments, *_list_run_options(script, run)])
        if run := header.quantization:
            arguments = ["quantize", f"--network {quote_shell_argument(network)}", f"--panel {panel_path}"]
            script.add_command([*arguments, *_list_run_options(script, run)])
    return script.format_script()


def _list_calibration_arguments(script: _Script, header: PanelHeader) -> list[str]:
    arguments = [f"-o {script.format_path('NEW_PANEL')}", f"--encoding {header.encoding}"]
    if header.fit.fitted or not header.psf:
        arguments = [script.format_path("PAIRS"), *arguments, f"--steps {header.steps}"]
    if psf := header.psf:
        flag, suffix = ("--aperture", "png") if psf.source == "aperture" else ("--psf", "npy")
        for index, file_name in enumerate(psf.files):
            arguments.append(f"{flag} {script.format_path('OPTICS', file_name or f'{index}.{suffix}')}")
        arguments += [" ".join(map(quote_shell_argument, option.split())) for option in psf.options]
    return arguments


def _list_run_options(script: _Script, run: RunRecord) -> list[str]:
    amounts = {
        "clean": run.data.clean,
        "faces": run.data.faces,
        "references": run.data.references,
        "pairs": len(run.data.pairs),
    }
    options = [f"--{name} {script.format_path(name.upper())}" for name, amount in amounts.items() if amount]
    options += [f"--set {quote_shell_argument(setting)}" for setting in run.settings or ()]
    if run.max_loss is not None:
        options.append(f"--max-loss {run.max_loss}")
    return [*options, f"--steps {run.steps}"]
