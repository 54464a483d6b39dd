"""The `retrain` command, which fine-tunes, quantizes and packs all networks of a panel."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options
from .output import exit_on_errors, print_json, track_progress
from .verification_output import format_export_errors, print_verifications


def run_retrain(
    panel: options.PanelOption,
    output: Annotated[Path, Option("--output", "-o", help="The new panel directory.")],
    minutes: Annotated[
        float, Option(min=0.001, help="The total time of all optimizer steps, which the networks share.")
    ] = 60,
    networks: Annotated[
        list[str] | None, Option("--network", help="A network to retrain. Repeatable.", show_default="all")
    ] = None,
    clean: options.CleanDirectories = None,
    faces: options.FaceDirectories = None,
    references: options.ReferenceDirectories = None,
    pairs: options.TrainingPairs = None,
    validation: options.ValidationPairs = None,
    white: options.WhiteLevel = None,
    credit: options.Credit = "",
    settings: options.RecipeSettings = None,
    pack: Annotated[bool, Option(help="Export and verify the INT8 files, which needs LiteRT.")] = True,
    json: options.Json = False,
) -> None:
    """Fine-tune and quantize all networks of a panel within one time budget, each from its present weights.

    Repeat the command to resume an interrupted run.
    """
    from ..training.dataset import Data
    from ..workflows.retrain import retrain

    data = Data(
        clean=clean or (),
        pairs=pairs,
        validation=validation,
        credit=credit,
        faces=faces or (),
        references=references or (),
        white=white,
    )
    with track_progress("Retraining") as on_progress:
        weights_paths = retrain(
            panel,
            output,
            data=data,
            minutes=minutes,
            networks=networks or (),
            settings=settings or (),
            on_progress=on_progress,
        )
    packed_files = []
    if pack:
        from ..export.pack import pack_panel

        names = [path.stem for path in weights_paths]
        packed_files = pack_panel(output, networks=names, pairs=pairs, validation=validation, white=white)
    if json:
        print_json({"weights": weights_paths, "files": packed_files})
    else:
        print(f"Wrote {', '.join(map(str, weights_paths))}.")
        if packed_files:
            print_verifications(packed_files)
    exit_on_errors(format_export_errors(packed_files))
