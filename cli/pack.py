"""The `pack` command, which writes the INT8 files of a panel directory."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options
from .output import exit_on_errors, print_json
from .verification_output import format_export_errors, print_verifications


def run_pack(
    panel: Annotated[str, Option(help="The panel directory to update.")],
    network: Annotated[
        list[str] | None, Option(help="A quantized network to pack. Repeatable.", show_default="all of the panel's")
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(help="The directory of pairs that the networks were trained on, to score for the model card."),
    ] = None,
    validation: options.ValidationPairs = None,
    white: options.WhiteLevel = None,
    json: options.Json = False,
) -> None:
    """Convert a panel's quantized weights to the INT8 .tflite files that `restore` runs.

    The files are verified, and written into the panel directory along with their scores. `quantize` does this itself,
    so run it after `quantize --no-pack`, or to renew the files and the model card after an upgrade. For files to deploy
    elsewhere, use `export`; for the Android app's assets, `bundle`.
    """
    from ..export.pack import pack_panel

    results = pack_panel(panel, networks=network or (), pairs=pairs, validation=validation, white=white)
    if json:
        print_json(results)
    else:
        print_verifications(results)
    exit_on_errors(format_export_errors(results))
