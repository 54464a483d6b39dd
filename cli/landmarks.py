"""The `landmarks` command, which prepares a directory of faces for training."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options
from .output import track_progress


def run_landmarks(
    faces: Annotated[Path, Argument(help="A directory of square face images, aligned as in the FFHQ dataset.")],
    white: options.WhiteLevel = None,
    face_models: options.FaceModels = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Detect the eyes, nose and mouth in a directory of aligned faces, and write them to its landmarks.json.

    `train` and `quantize` read that file to locate the components of each face in --faces. Without it, they assume
    the average positions.
    """
    from ..workflows.find_landmarks import find_landmarks

    with track_progress("Finding landmarks") as on_progress:
        landmarks_path, missed_images = find_landmarks(
            faces, white=white, face_models=face_models, overwrite=overwrite, on_progress=on_progress
        )
    for image in missed_images:
        print(f"{image}: no aligned face was detected; it gets the average landmarks")
    print(f"Wrote {landmarks_path}")
