"""The `verify` command, which compares an exported file with PyTorch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..export.choices import FORMAT_SPECS
from . import options
from .output import exit_on_errors, print_json
from .verification_output import format_verification_errors, print_runs

_SUFFIXES = ", ".join(spec.suffix for spec in FORMAT_SPECS.values())


def run_verify(
    file: Annotated[Path, Argument(help=f"The exported model to verify ({_SUFFIXES}).")],
    target: options.Targets = None,
    panel: Annotated[
        str | None,
        Option(
            help="The panel with the weights that the file was exported from: a shipped panel's name, or a directory.",
            show_default="found by the name in the file's metadata",
        ),
    ] = None,
    pairs: options.VerificationPairs = None,
    white: options.WhiteLevel = None,
    like: Annotated[
        Path | None,
        Option(
            help="If another tool converted FILE, which then lacks Underglass's metadata: the original export that it "
            "was converted from. Its metadata is used instead."
        ),
    ] = None,
    report: Annotated[
        Path | None, Option("--report", "-o", help="A directory to write a report to, as JSON and as HTML.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Run an exported model, and compare its output with that of the float network in PyTorch.

    The exit status is 0 only if the file meets every accuracy threshold of its precision, and every --target could be
    checked.
    """
    from ..export.verification.verify import verify

    result = verify(
        file, targets=target or (), panel=panel, pairs=pairs, white=white, like=like, report=report, overwrite=overwrite
    )
    if json:
        print_json(result)
    else:
        print_runs(result)
    exit_on_errors(format_verification_errors([result]))
