"""The `download` command, which fetches the face detector's model files."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options
from .output import print_json


def run_download(
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="The directory to write the model files to. Later commands take it as --face-models.",
            show_default="the user's cache directory",
        ),
    ] = None,
    face_models: options.FaceModels = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Download the face detector's model files with pip, so that later commands work offline."""
    from ..runtime.faces.download import download_face_models

    paths = download_face_models(output, face_models=face_models, overwrite=overwrite)
    if json:
        print_json({"files": paths})
        return
    print(f"The face detector is in {paths[0].parent}")
