"""The `synthesize` command, which writes a dataset of simulated pairs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..artifacts.roles import DEGRADATION_NETWORK, PHYSICS_METHOD
from . import options
from .output import exit_on_errors, track_progress


def run_synthesize(
    clean: Annotated[Path, Argument(help="A clean image, or a directory of them.")],
    panel: options.PanelOption,
    output: Annotated[
        Path, Option("--output", "-o", help="The directory to write, with captures in LQ/ and references in HQ/.")
    ],
    method: Annotated[
        str,
        Option(
            "--with",
            metavar=f"{PHYSICS_METHOD}|NETWORK",
            help=f"What simulates the captures: `{PHYSICS_METHOD}` for the calibrated panel model, or the name of a "
            f"degradation network that the panel has weights for, such as {DEGRADATION_NETWORK}.",
        ),
    ] = PHYSICS_METHOD,
    size: Annotated[
        str | None,
        Option(metavar="WxH", help="Crop and resize each clean image to this size first.", show_default="its own size"),
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="The random seed. An image's noise depends on it and the file name.")
    ] = 0,
    window: options.WindowOption = None,
    region: options.RegionOption = None,
    encoding: options.ImageEncoding = None,
    white: options.WhiteLevel = None,
    rotated: options.Rotated = None,
    mirrored: options.Mirrored = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate captures of clean images through a panel, and write them as a dataset of pairs.

    `train` simulates its own captures, and does not need this step. Repeat the command to resume an interrupted run.
    """
    frame_size = options.parse_size(size)
    from ..synthesis.dataset_writer import synthesize

    with track_progress("Synthesizing") as on_progress:
        written_pairs, errors = synthesize(
            clean,
            output,
            panel=panel,
            method=method,
            size=frame_size,
            seed=seed,
            window=options.parse_window(window),
            region=options.parse_region(region),
            encoding=encoding,
            white=white,
            rotated=rotated,
            mirrored=mirrored,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    if written_pairs:
        print(f"{output} holds {len(written_pairs)} simulated pairs")
    exit_on_errors(errors)
