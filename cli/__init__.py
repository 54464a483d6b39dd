"""The `underglass` command line, built with Typer.

Each command has a module, whose function parses the options, calls one library function and prints the result. The
function's docstring and the options' help texts are the command's help, from which the manual's reference is generated.
`options` has the options that commands share; `output`, `terms` and `verification_output` format results.

Only this package prints. A module imports its library code inside the command, so that start-up stays fast.
"""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence

import typer

from ..core.errors import OUT_OF_MEMORY_MESSAGE, UnderglassError, is_out_of_memory
from . import (
    adapt,
    bench,
    bundle,
    calibrate,
    compat,
    demo,
    download,
    evaluate,
    export,
    landmarks,
    measure,
    pack,
    quantize,
    restore,
    retrain,
    synthesize,
    train,
    verify,
)

_ERROR_EXIT_CODE = 1
_USAGE_EXIT_CODE = 2

app = typer.Typer(
    help="Restore images from under-display cameras, and calibrate, train and export the models that do it.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _register_command(name: str, function: Callable[..., None]) -> None:
    # Typer keeps a docstring's line breaks, which would leave ragged lines in a narrower terminal.
    paragraphs = (function.__doc__ or "").split("\n\n")
    help_text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    app.command(name, help=help_text)(function)


_register_command("restore", restore.run_restore)
_register_command("eval", evaluate.run_eval)
_register_command("bench", bench.run_bench)
_register_command("measure", measure.run_measure)
_register_command("adapt", adapt.run_adapt)
_register_command("calibrate", calibrate.run_calibrate)
_register_command("synthesize", synthesize.run_synthesize)
_register_command("landmarks", landmarks.run_landmarks)
_register_command("train", train.run_train)
_register_command("quantize", quantize.run_quantize)
_register_command("retrain", retrain.run_retrain)
_register_command("pack", pack.run_pack)
app.add_typer(export.app, name="export")
_register_command("verify", verify.run_verify)
_register_command("compat", compat.run_compat)
_register_command("bundle", bundle.run_bundle)
_register_command("download", download.run_download)
_register_command("demo", demo.run_demo)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. Invalid input is reported as one line on standard error, without a traceback.

    Args:
        arguments: The command line without the program's name, by default that of this process.

    Raises:
        SystemExit: Always. The status is 0 on success, 1 after an error, and 2 for an invalid command line.
    """
    _configure_process()
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        sys.exit(app(list(arguments) or ["--help"], prog_name="underglass", standalone_mode=False))
    except typer.TyperException as error:
        print(f"error: {' '.join(error.format_message().split())}", file=sys.stderr)
        sys.exit(_USAGE_EXIT_CODE)
    except Exception as error:
        if is_out_of_memory(error):
            message = OUT_OF_MEMORY_MESSAGE
        elif isinstance(error, UnderglassError | OSError):
            message = str(error)
        else:
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(_ERROR_EXIT_CODE)


def _configure_process() -> None:
    # Huge pages halve the time that torch spends on frame-sized tensors on a CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # No command gives NumPy large matrices, and its idle threads would spin while the first image is decoded.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    # A file name may not be UTF-8, or may have characters that the terminal's encoding lacks.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
