"""The `restore` command, which restores images, videos and raw frames."""

import signal
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from ..artifacts.roles import IMAGE_NETWORK, RAW_NETWORK, VIDEO_NETWORK
from . import options
from .output import exit_on_errors, print_json, print_warning, track_progress

if TYPE_CHECKING:
    from ..runtime.restore_outputs import RestoreResult
    from ..runtime.video.temporal_stats import TemporalStats

_SIGNAL_EXIT_CODE_BASE = 128


def run_restore(
    inputs: Annotated[
        list[Path], Argument(help="Images, DNG files, videos, .npy files of packed Bayer raw, or directories of them.")
    ],
    panel: options.PanelOption,
    # A `Path` would lose the trailing separator.
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The output directory or, for a single input, the output file. End a new directory's name with a "
            "slash if it contains a dot, as in my.photos/.",
        ),
    ],
    network: Annotated[
        str | None,
        Option(
            help="The name of the panel's network to run.",
            show_default=f"{IMAGE_NETWORK} for images, {VIDEO_NETWORK} for videos, {RAW_NETWORK} for raw",
        ),
    ] = None,
    model: options.ModelFile = None,
    faces: options.RefineFaces = None,
    face_models: options.FaceModels = None,
    window: options.WindowOption = None,
    region: options.RegionOption = None,
    encoding: options.ImageEncoding = None,
    rotated: options.Rotated = None,
    mirrored: options.Mirrored = False,
    bayer: Annotated[
        Literal["rggb", "grbg", "gbrg", "bggr"],
        Option(case_sensitive=False, help="The Bayer pattern of raw input: the colors of a .npy file's four planes."),
    ] = "rggb",
    white: options.WhiteLevel = None,
    black: Annotated[float, Option(min=0, help="The black level of a .npy file: its value without light.")] = 0,
    compare: Annotated[
        bool, Option("--compare", help="Also write each input beside its result, as a file named NAME-compare.")
    ] = False,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Restore images and videos from an under-display camera.

    A model fits only the panel that it was trained for. Repeat the command to resume an interrupted run.
    """
    from ..imaging.raw import RawFormat
    from ..runtime.restore_files import restore_files

    with ExitStack() as stack:
        # Unlike the default action of SIGTERM, an exception removes the temporary files.
        previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNAL_EXIT_CODE_BASE + number))
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        # Only videos report progress, and importing the progress bar would delay a single image.
        get_progress_callback = cache(lambda: stack.enter_context(track_progress("Restoring")))
        results = restore_files(
            inputs,
            output,
            panel=panel,
            network=network,
            model=model,
            faces=faces,
            face_models=face_models,
            raw=RawFormat(bayer, black=black),
            white=white,
            window=options.parse_window(window),
            region=options.parse_region(region),
            encoding=encoding,
            rotated=rotated,
            mirrored=mirrored,
            compare=compare,
            overwrite=overwrite,
            threads=threads,
            on_progress=lambda fraction, status: get_progress_callback()(fraction, status),
        )
    if json:
        print_json(results)
    for result in results:
        if result.placement and not json:
            print(f"{result.source} -> {result.output} ({'; '.join(_describe_result(result))})")
        if result.skipped:
            print_warning(f"skipped as unsupported or hidden: {', '.join(map(str, result.skipped))}")
        if result.left_out:
            print_warning(f"{result.output} omits this content of {result.source}: {', '.join(result.left_out)}")
    exit_on_errors([result.fault for result in results if result.fault])


def _describe_result(result: "RestoreResult") -> list[str]:
    assert result.placement
    rotation = "" if result.rotated == "no" else f" after undoing the rotation {result.rotated}"
    details = [
        f"{result.placement.frame}{rotation}, read as {result.placement}",
        f"encoding {result.encoding}: {result.encoding_reason}",
    ]
    if result.kept:
        details.append("kept from the interrupted run")
    if result.faces:
        details.append(f"faces refined: {result.faces}")
    details += result.skipped_faces
    if result.clip:
        details += _describe_temporal_stats(result.clip)
    return details


def _describe_temporal_stats(stats: "TemporalStats") -> list[str]:
    details = [f"frames: {stats.frames}"]
    if stats.noise_before is None:
        return [*details, "too little of the scene is static to measure the temporal noise"]
    details.append(
        f"temporal noise {stats.noise_before:.2f} of 255 before and {stats.noise_after:.2f} after, "
        f"in the {stats.still:.0%} of the scene that is static"
    )
    if stats.flicker_after is not None:
        details.append(f"mean brightness changes by at most {stats.flicker_after:.2f} of 255 between frames")
    return details
