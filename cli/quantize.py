"""The `quantize` command, which converts a trained network to INT8."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..artifacts.roles import IMAGE_NETWORK
from . import options
from .licence_output import print_terms
from .output import exit_on_errors, is_main_process, print_json, print_table, track_progress
from .verification_output import format_export_errors, print_verifications

if TYPE_CHECKING:
    from ..artifacts.headers import RunRecord


def run_quantize(
    panel: options.PanelOption,
    network: Annotated[str, Option(help="The name of the panel's network to quantize.")] = IMAGE_NETWORK,
    clean: options.CleanDirectories = None,
    faces: options.FaceDirectories = None,
    references: options.ReferenceDirectories = None,
    pairs: options.TrainingPairs = None,
    validation: options.ValidationPairs = None,
    white: options.WhiteLevel = None,
    credit: options.Credit = "",
    recipe: Annotated[
        str | None,
        Option(
            help="The training recipe to follow: a TOML file, or the name of a shipped recipe.",
            show_default="the one that the weights were trained with",
        ),
    ] = None,
    steps: options.Steps = None,
    minutes: options.Minutes = None,
    max_loss: Annotated[
        float | None,
        Option(
            min=0,
            metavar="DB",
            help="The largest PSNR drop against the float network, in dB. The fewest layers that meet it are kept in "
            "16 bits, which is slower on a CPU.",
            show_default="all layers are INT8",
        ),
    ] = None,
    output: options.WeightsOutput = None,
    run: options.RunDirectory = None,
    pack: Annotated[
        bool,
        Option(
            help="Also write the panel's INT8 .tflite file. On a machine without LiteRT, pass --no-pack, and run "
            "`underglass pack` elsewhere."
        ),
    ] = True,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Quantize a trained network to INT8, and write the file that `restore` runs.

    This calibrates the activation ranges, fine-tunes the network with simulated rounding, and rounds the kernels.
    --steps 0 skips the fine-tuning. Repeat the command to resume an interrupted run.
    """
    from ..artifacts.headers import read_weights_header
    from ..quantize.qat import quantize_weights
    from ..training.dataset import Data

    data = Data(
        clean=clean or (),
        pairs=pairs,
        validation=validation,
        credit=credit,
        faces=faces or (),
        references=references or (),
        white=white,
    )
    with track_progress("Quantizing") as on_progress:
        weights_path = quantize_weights(
            network,
            panel=panel,
            data=data,
            recipe=recipe,
            output=output,
            steps=steps,
            minutes=minutes,
            max_loss=max_loss,
            run=run,
            overwrite=overwrite,
            on_progress=on_progress,
        )
    if not is_main_process():
        return
    header = read_weights_header(weights_path)
    record = header.quantization
    assert record is not None
    packed_files = []
    if pack:
        from ..export.pack import pack_panel

        packed_files = pack_panel(
            weights_path.parent, networks=[network], pairs=pairs, validation=validation, white=white
        )
    if json:
        print_json({"weights": weights_path, "licences": header.licences, **record.to_dict(), "files": packed_files})
    else:
        _print_summary(weights_path, record, header.licences)
        if packed_files:
            print_verifications(packed_files)
    exit_on_errors(format_export_errors(packed_files))


def _print_summary(weights_path: Path, record: "RunRecord", licences: tuple[str, ...]) -> None:
    assert record.float_scores is not None and record.calibrated_scores is not None
    rows = [
        (name, record.float_scores[name], record.calibrated_scores[name], score)
        for name, score in record.scores.items()
    ]
    print_table(("Images", "Float dB", "Calibrated dB", "Trained dB"), rows)
    print(f"INT8 as PyTorch simulates it. Wrote {weights_path} after {record.steps} steps.")
    print_terms(weights_path.parent, record.get_datasets(), licences)
    if not record.is_training_kept:
        print("Training lowered the score, so the calibrated weights were kept.")
    if record.wide is not None:
        print(f"Kept at 16 bits: {', '.join(record.wide) or 'no layer'}.")
