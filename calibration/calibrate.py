"""`calibrate`: makes the physical panel model from pairs, a given PSF or both, and writes a panel directory.

A pair is a capture through the panel and a reference of the same scene without it.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ..artifacts.headers import FitScores, PanelHeader
from ..artifacts.licences import resolve_licences
from ..artifacts.lineage import get_inherited_licences
from ..artifacts.model_card import MODEL_CARD_FILE, write_model_card
from ..artifacts.panel import PANEL_MODEL_FILE, Panel
from ..core.budget import Budget
from ..core.errors import OutputError, UnderglassError
from ..core.files import StrPath, check_output_path, ensure_list, remove_temporary_files
from ..core.output_lock import check_writable, lock_directory
from ..core.progress import ProgressCallback
from ..data.dataset_records import compute_pixel_checksum, describe_pairs
from ..data.pairs import PairSource, check_same_color_space, list_tags, read_sensor_pairs
from ..imaging.color.transfer import Encoding
from .camera_spec import CameraSpec, PsfModelBuilder
from .checkpoint import FitCheckpoint
from .optics_fit import compute_fit_metrics, find_encoding, fit_panel_model
from .plot import plot_panel_model

DEFAULT_BUDGET = Budget(steps=1500, minutes=20)
FIGURE_FILE = "calibration.png"
_CHECKPOINT_DIRECTORY = ".calibrate"
_OUTPUT_FILES = (PANEL_MODEL_FILE, MODEL_CARD_FILE, FIGURE_FILE)


def calibrate(
    pairs: PairSource | None,
    output: StrPath,
    *,
    camera: CameraSpec | None = None,
    encoding: Encoding | None = None,
    white: float | None = None,
    validation: PairSource | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    credit: str = "",
    licences: Sequence[str] = (),
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> Panel:
    """Make the physical panel model from `pairs`, `camera` or both, and write it with a plot and a model card.

    Repeating the call resumes an interrupted run.

    Args:
        pairs: The calibration pairs, all of the sensor's size, or None if there is a `camera`.
        output: The panel directory to write.
        camera: A measured PSF or an aperture. Without `pairs` nothing is fitted, and with them it is refined.
        encoding: The transfer function of the pixel values. By default it is read from the files' tags or, for
            untagged files, estimated from the pairs. It is required without `pairs`.
        white: The sample value that stands for white, for files that do not use their data type's full range.
        validation: Pairs that are scored but not fitted.
        steps: The maximum number of optimization steps at full resolution.
        minutes: The time limit. Without `steps` and `minutes`, the fit stops after 1500 steps or 20 minutes.
        credit: The attribution of the pairs, for the model card.
        licences: The licence terms of the new panel, which are stored in its weights and exported files.
        overwrite: Whether to replace an existing panel model, or an unfinished run that has other arguments.
        on_progress: Called with the completed fraction and a status line.

    Returns:
        The new panel. Its `header["fit"]` has the PSNR of the model's prediction for each pair.

    Raises:
        ImageError: A pair cannot be read, or has another size than the first, or the PSF is invalid.
        UnderglassError: An argument is missing, or a value in `camera` is out of range.
        OutputError: `output` is unwritable or in use, or it contains weights. Without `overwrite`, also if it contains
            a panel model or an unfinished run with other arguments.
    """
    output_directory = Path(output)
    budget = DEFAULT_BUDGET.with_overrides(steps, minutes)
    licences = ensure_list(licences)
    with lock_directory(output_directory):
        _check_output_directory(output_directory, overwrite)
        check_calibration_inputs(pairs, camera, encoding)
        train_pairs = [] if pairs is None else read_sensor_pairs(pairs, white=white)
        builder = camera and PsfModelBuilder(camera, train_pairs[0].size if train_pairs else None)
        sensor = builder.sensor if builder else train_pairs[0].size
        validation_pairs = []
        if validation is not None:
            validation_pairs = read_sensor_pairs(validation, sensor, white=white)
        check_same_color_space([*train_pairs, *validation_pairs])
        datasets = (*describe_pairs(pairs), *describe_pairs(validation, is_validation=True))
        if builder:
            datasets = (builder.describe().get_dataset(), *datasets)
        psf_checksum = builder and builder.compute_checksum()
        encoding = encoding or find_encoding(train_pairs)

        identity = {
            "pairs": compute_pixel_checksum(train_pairs),
            "the PSF": psf_checksum,
            "--validation": compute_pixel_checksum(validation_pairs),
            "--encoding": encoding,
            "--steps": budget.steps,
            "--minutes": budget.minutes,
            "--credit": credit,
            "--licence": licences,
        }
        checkpoint_directory = output_directory / _CHECKPOINT_DIRECTORY
        checkpoint = FitCheckpoint(checkpoint_directory, identity)
        if changed_keys := checkpoint.find_changed_keys():
            check_unfinished_run(output_directory, changed_keys, overwrite)
            shutil.rmtree(checkpoint_directory)
        check_writable(checkpoint_directory)
        if builder and not train_pairs:
            model = builder.build_model(encoding)
            step_count = 0
        else:
            optics = builder.build_optics() if builder else None
            model, clock = fit_panel_model(train_pairs, encoding, budget, on_progress, checkpoint, optics)
            step_count = clock.step

        header = PanelHeader(
            licences=tuple(resolve_licences([*licences, *get_inherited_licences(datasets)])),
            stated_licences=tuple(licences),
            credit=credit,
            datasets=datasets,
            calibration_tags=tuple(list_tags([*train_pairs, *validation_pairs])),
            steps=step_count,
            psf=builder.describe() if builder else None,
            fit=FitScores(compute_fit_metrics(model, train_pairs), compute_fit_metrics(model, validation_pairs)),
        )
        for file_name in _OUTPUT_FILES:
            remove_temporary_files(output_directory / file_name)
        # The plot is slow, so it comes first: a run that is killed once the model exists needs --overwrite to resume.
        plot_panel_model(model.cpu(), output_directory / FIGURE_FILE)
        model.write_file(output_directory, header.to_dict())
        panel = Panel.open(output_directory)
        write_model_card(panel)
        shutil.rmtree(checkpoint_directory, ignore_errors=True)
    return panel


def check_calibration_inputs(pairs: PairSource | None, camera: CameraSpec | None, encoding: Encoding | None) -> None:
    """Raise `UnderglassError` unless there are `pairs`, or else a `camera` and an `encoding`."""
    if pairs is None and camera is None:
        raise UnderglassError("there is nothing to calibrate from; pass pairs, or a PSF as --psf or --aperture")
    if pairs is None and encoding is None:
        raise UnderglassError("--encoding is required without pairs; pass linear or srgb, as the camera writes pixels")


def check_unfinished_run(directory: Path, changed_keys: Sequence[str], overwrite: bool) -> None:
    """Raise `OutputError` for an unfinished run in `directory` that differs in `changed_keys`, unless `overwrite`."""
    if not overwrite:
        raise OutputError(
            f"{directory} holds an unfinished run that differs in {' and '.join(changed_keys)}; "
            "repeat its command to resume it, or pass --overwrite to discard it"
        )


def _check_output_directory(directory: Path, overwrite: bool) -> None:
    check_writable(directory, _OUTPUT_FILES)
    check_output_path(directory / PANEL_MODEL_FILE, overwrite)
    weights_names = sorted(path.name for path in directory.glob("[!.]*.safetensors") if path.name != PANEL_MODEL_FILE)
    if weights_names:
        raise OutputError(
            f"{directory} holds weights ({', '.join(weights_names)}) that were trained for another panel model; "
            "pass another directory to --output"
        )
