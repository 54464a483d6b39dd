"""The `adapt` command, which runs calibration, training, quantization and verification within one time budget."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..artifacts.roles import ADAPTED_NETWORKS
from . import options, psf_options
from .output import exit_on_errors, print_json, print_table, track_progress

if TYPE_CHECKING:
    from ..workflows.adaptation.result import AdaptationResult


def run_adapt(
    pairs: Annotated[Path | None, Argument(help=f"{options.PAIRS_HELP} Optional with --psf or --aperture.")] = None,
    *,
    output: Annotated[Path, Option("--output", "-o", help="The panel directory to create.")],
    minutes: Annotated[float, Option(min=0.001, help="The time budget in minutes for all stages together.")] = 20,
    network: Annotated[
        list[str] | None, Option(help="A network to train. Repeatable.", show_default=", ".join(ADAPTED_NETWORKS))
    ] = None,
    clean: options.CleanDirectories = None,
    faces: Annotated[
        list[Path] | None,
        Option(
            help="A directory of clean faces, aligned as in the FFHQ dataset. With it, the face network is trained "
            "too, after photo. Repeatable."
        ),
    ] = None,
    references: options.ReferenceDirectories = None,
    validation: Annotated[
        Path | None,
        Option(
            help="A directory of capture and reference pairs that are scored but never fitted.",
            show_default="a seventh of the scenes in PAIRS",
        ),
    ] = None,
    encoding: options.PanelEncoding = None,
    white: options.WhiteLevel = None,
    from_scratch: Annotated[
        bool,
        Option(
            "--from-scratch",
            help="Use no shipped panel's weights, whose licence allows only non-commercial research. Start from the "
            "generic weights, which were pretrained on generated data, even if a panel's are closer.",
        ),
    ] = False,
    credit: options.Credit = "",
    licence: options.Licence = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    psf: psf_options.PsfFiles = None,
    psf_position: psf_options.PsfPositions = None,
    center_psf: psf_options.CenterPsf = False,
    aperture: psf_options.ApertureFile = None,
    pitch: psf_options.Pitch = None,
    focal_length: psf_options.FocalLength = None,
    f_number: psf_options.FNumber = None,
    pixel_size: psf_options.PixelSize = None,
    wavelengths: psf_options.Wavelengths = None,
    bandwidth: psf_options.Bandwidth = None,
    sensor: psf_options.SensorSize = None,
    transmittance: psf_options.Transmittance = None,
    full_well: psf_options.FullWell = None,
    read_noise: psf_options.ReadNoise = None,
) -> None:
    """Make verified INT8 models for a new panel from pairs of images taken with and without it, or from its PSF.

    This aligns the pairs, and then runs `calibrate`, `train` and `quantize` within one time budget. Repeat the command
    to resume an interrupted run.
    """
    camera = psf_options.PsfOptions(
        psf=psf,
        psf_position=psf_position,
        center_psf=center_psf,
        aperture=aperture,
        pitch=pitch,
        focal_length=focal_length,
        f_number=f_number,
        pixel_size=pixel_size,
        wavelengths=wavelengths,
        bandwidth=bandwidth,
        sensor=sensor,
        transmittance=transmittance,
        full_well=full_well,
        read_noise=read_noise,
    ).parse_camera()
    from ..workflows.adaptation.pipeline import adapt

    with track_progress("Adapting") as on_progress:
        result = adapt(
            pairs,
            output,
            camera=camera,
            minutes=minutes,
            networks=network or (),
            clean=clean or (),
            faces=faces or (),
            references=references or (),
            validation=validation,
            encoding=encoding,
            white=white,
            from_scratch=from_scratch,
            credit=credit,
            licences=[licence] if licence else [],
            overwrite=overwrite,
            on_progress=on_progress,
        )
    if json:
        print_json(result)
    else:
        _print_summary(result, output)
    failed_models = [model for model in (*result.models, result.face_model) if model and model.faults]
    exit_on_errors([f"{output / model.file} was not written: {'; '.join(model.faults)}" for model in failed_models])


def _print_summary(result: "AdaptationResult", output_directory: Path) -> None:
    print(*result.notes, result.origin, result.data_summary, sep="\n")
    scored_pairs = f"{len(result.models[0].pictures)} {result.scored_on.replace('-', ' ')}"
    rows = [(output_directory / model.file, scored_pairs, model.gain) for model in result.models if model.is_installed]
    if rows:
        print_table(("Verified INT8 file", "Pairs", "Gain dB"), rows)
    if result.face_model and not result.face_model.faults:
        print(result.face_model.summary)
    for line in (*result.doubts, result.terms, result.outcome):
        if line:
            print(line)
    print(f"It took {result.minutes} minutes. The report is {result.report}")
