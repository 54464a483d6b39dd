"""The `train` command, which trains one float network for a panel."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..artifacts.roles import IMAGE_NETWORK
from . import options
from .licence_output import print_terms
from .output import is_main_process, print_json, print_table, track_progress


def run_train(
    recipe: Annotated[
        str,
        Argument(
            help="The recipe, which selects the network and how it is trained: a TOML file, or the name of a shipped "
            f"recipe. Each network has a shipped recipe of its own name, such as {IMAGE_NETWORK}."
        ),
    ],
    panel: options.PanelOption,
    clean: options.CleanDirectories = None,
    faces: options.FaceDirectories = None,
    references: options.ReferenceDirectories = None,
    pairs: options.TrainingPairs = None,
    validation: options.ValidationPairs = None,
    white: options.WhiteLevel = None,
    credit: options.Credit = "",
    init: Annotated[
        Path | None,
        Option(
            help="A .safetensors weights file to fine-tune, which may belong to another panel. Its architecture is "
            "kept, or pruned or widened to the recipe's config.",
            show_default="random weights",
        ),
    ] = None,
    settings: options.RecipeSettings = None,
    steps: options.Steps = None,
    minutes: options.Minutes = None,
    output: options.WeightsOutput = None,
    run: options.RunDirectory = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Train a network for a calibrated panel, on simulated captures and on any real pairs.

    At least one of --clean, --pairs and --faces is required. The result is a float weights file, which `quantize`
    converts for `restore`. Repeat the command to resume an interrupted run.
    """
    from ..artifacts.headers import read_weights_header
    from ..training.dataset import Data
    from ..training.train import train

    data = Data(
        clean=clean or (),
        pairs=pairs,
        validation=validation,
        credit=credit,
        faces=faces or (),
        references=references or (),
        white=white,
    )
    with track_progress("Training") as on_progress:
        weights_path = train(
            recipe,
            panel=panel,
            data=data,
            output=output,
            init=init,
            settings=settings or (),
            steps=steps,
            minutes=minutes,
            run=run,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    if not is_main_process():
        return
    header = read_weights_header(weights_path)
    record = header.training
    assert record is not None
    if json:
        print_json({"weights": weights_path, "licences": header.licences, **record.to_dict()})
        return
    print_table(("Images", "PSNR dB, float PyTorch"), record.scores.items())
    print(f"Wrote {weights_path} after {record.steps} steps. `underglass quantize` makes its INT8 file.")
    print_terms(weights_path.parent, record.get_datasets(), header.licences)
