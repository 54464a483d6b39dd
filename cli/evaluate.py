"""The `eval` command, which scores a network on pairs."""

from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import options
from .output import print_json, print_table

if TYPE_CHECKING:
    from ..bench.quality.restoration import Evaluation

_DEGRADATION_COLUMNS = "Image", "Physics, low-pass dB", "Network, low-pass dB", "Physics, noise", "Network, noise"


def run_eval(
    pairs: Annotated[Path, Argument(help=f"{options.PAIRS_HELP} Or a .mat file of the UDC 2020 dataset.")],
    panel: options.PanelOption,
    network: options.Network = None,
    model: options.ModelFile = None,
    faces: options.RefineFaces = None,
    face_models: options.FaceModels = None,
    window: options.WindowOption = None,
    region: options.RegionOption = None,
    encoding: options.ImageEncoding = None,
    white: options.WhiteLevel = None,
    rotated: options.Rotated = None,
    mirrored: options.Mirrored = False,
    threads: options.Threads = None,
    lpips: Annotated[
        bool,
        Option(
            "--lpips",
            help="Also compute LPIPS, a perceptual distance. It needs the package extra `faces`, and downloads VGG-16.",
        ),
    ] = False,
    face_scores: Annotated[
        bool,
        Option(
            "--face-scores",
            help="Also score each face: the PSNR around its eyes, nose and mouth, and the mean distance in pixels "
            "between its landmarks and the reference's.",
        ),
    ] = False,
    arcface: Annotated[
        Path | None,
        Option(
            help="An ArcFace face recognition model in ONNX format. It adds the angle between the identity embeddings "
            "of each restored face and its reference, and implies --face-scores."
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """Restore the captures in a set of pairs, and report PSNR and SSIM against their references.

    If a reference has lamps, which are its clipped regions, the PSNR within 32 pixels of them is reported too.

    With a degradation network, this instead simulates a capture of each reference, and compares it with the real one.
    """
    from ..bench.quality.degradation import evaluate_degradation, is_degradation_network
    from ..bench.quality.restoration import evaluate

    if is_degradation_network(panel, network, model):
        scores = evaluate_degradation(
            pairs, panel=panel, network=network or "", model=model, encoding=encoding, white=white
        )
        if json:
            print_json(scores)
        else:
            print_table(_DEGRADATION_COLUMNS, [astuple(score) for score in scores])
        return

    result = evaluate(
        pairs,
        panel=panel,
        network=network,
        model=model,
        faces=faces,
        face_models=face_models,
        white=white,
        window=options.parse_window(window),
        region=options.parse_region(region),
        encoding=encoding,
        rotated=rotated,
        mirrored=mirrored,
        threads=threads,
        lpips=lpips,
        face_scores=face_scores,
        arcface=arcface,
    )
    if json:
        print_json(result)
        return
    print(f"{result.panel} {result.network} {result.precision}")
    _print_image_scores(result, lpips)
    _print_face_scores(result, were_requested=face_scores or arcface is not None)


def _print_image_scores(result: "Evaluation", has_lpips: bool) -> None:
    columns = ["Image", "Capture dB", "Restored dB", "Capture SSIM", "Restored SSIM"]
    has_lamps = result.mean.lamp_psnr is not None
    if has_lamps:
        columns += ["Capture dB at lamps", "Restored dB at lamps"]
    if has_lpips:
        columns.append("LPIPS")
    rows = []
    for score in (*result.pictures, result.mean):
        row = [score.name, score.capture_psnr, score.psnr, _format_score(score.capture_ssim), _format_score(score.ssim)]
        if has_lamps:
            row += [score.capture_lamp_psnr, score.lamp_psnr]
        if has_lpips:
            row.append(_format_score(score.lpips))
        rows.append(row)
    print_table(columns, rows)


def _print_face_scores(result: "Evaluation", were_requested: bool) -> None:
    if not result.face_mean or not result.face_worst_tenth:
        if were_requested:
            print("No face was found in the references.")
        return
    rows = [
        (score.name, score.component_psnr, score.landmark_distance, _format_score(score.lpips), score.identity_angle)
        for score in (*result.faces, result.face_mean, result.face_worst_tenth)
    ]
    print()
    print_table(("Face", "Components dB", "Landmark distance", "LPIPS", "Identity angle"), rows)


def _format_score(value: float | None) -> str | None:
    """Return an SSIM or LPIPS `value` with four decimals, where a table would show two."""
    return None if value is None else f"{value:.4f}"
