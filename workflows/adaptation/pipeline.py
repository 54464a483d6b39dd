"""`adapt`: clean the pairs, calibrate, choose the training data, fine-tune, quantize, export, verify and report.

A pair is one scene photographed through the display panel (the capture) and without it (the reference).
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...artifacts.panel import Panel
from ...artifacts.roles import ADAPTED_NETWORKS, FACE_NETWORK, IMAGE_NETWORK
from ...calibration.calibrate import check_calibration_inputs
from ...calibration.camera_spec import CameraSpec, PsfModelBuilder
from ...calibration.optics_fit import find_encoding
from ...core.errors import ImageError, RecipeError
from ...core.files import StrPath, ensure_list
from ...core.geometry import Size
from ...core.progress import ProgressCallback
from ...data.cleaning import PairCleaner
from ...data.dataset_records import NamedPairs, compute_images_digest, compute_pixel_checksum
from ...data.splits import PairSplit, split_pairs
from ...imaging.color.transfer import Encoding
from ...imaging.hdr_io import find_clean_images
from ...imaging.image_io import find_images
from ...training.dataset import Data
from ...training.sampling.reference_sampler import read_reference
from .auto_config import compute_fit_psnr
from .face_stage import FaceStage, check_face_directories
from .report import describe_terms, write_adaptation_report
from .result import FAILURE_REPORT_FILE, REPORT_FILE, AdaptationResult, AdaptedModel
from .stages import AdaptationStages, read_training_run
from .without_pairs import (
    GENERATED_SCENES_DIRECTORY,
    GENERATED_SCENES_WARNING,
    SIMULATED_GAIN_WARNING,
    write_generated_scenes,
)
from .workspace import open_workspace

_MAX_MINUTES = 10**5
_MIN_RECOMMENDED_STEPS = 200


def adapt(
    pairs: StrPath | None,
    output: StrPath,
    *,
    camera: CameraSpec | None = None,
    minutes: float = 20,
    networks: Sequence[str] = (),
    clean: Sequence[StrPath] = (),
    faces: Sequence[StrPath] = (),
    references: Sequence[StrPath] = (),
    validation: StrPath | None = None,
    encoding: Encoding | None = None,
    white: float | None = None,
    from_scratch: bool = False,
    credit: str = "",
    licences: Sequence[str] = (),
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> AdaptationResult:
    """Make a panel with verified INT8 files from pairs, a PSF or both. Repeating the call resumes a stopped run.

    A network that fails has `faults` in the result, and no INT8 file. If it does not improve the held-out pairs, its
    weights are not installed either. A run with any failure leaves an earlier panel in `output` unchanged.

    Args:
        pairs: A directory of pairs, or a .mat file of the UDC 2020 dataset. It may be None if there is a `camera`.
        output: The panel directory to write.
        camera: A measured PSF or an aperture, which `pairs` refine. Without any pairs, the gain is measured on
            simulated captures.
        minutes: The approximate time budget for all stages.
        networks: Which of `photo` and `preview` to make, by default both.
        clean: Directories of clean images to simulate training data from, by default the pairs' references
            and generated scenes.
        faces: Directories of clean faces, aligned as in FFHQ. With them, `dgformer` is made too, after `photo`. It is
            installed only if it improves held-out faces; see `face_model` in the result.
        references: Directories of full frames from the same camera without the panel, which need no captures.
        validation: Pairs to score on, by default about a seventh of the scenes of `pairs`.
        encoding: The transfer function of the pixel values, "linear" or "srgb". By default it is detected from `pairs`.
        white: The white level of 16-bit and .npy files, by default the one that each states.
        from_scratch: Use no shipped panel's weights, which are for research only, even if they are closer to the
            pairs than the generic weights.
        credit: The attribution of the images, for the model card.
        licences: The licence terms of the new panel, which are stored in its weights and exported files.
        overwrite: Replace an earlier panel in `output`, or discard an unfinished run with other arguments.
        on_progress: Called with the fraction of the budget that is spent, and a status line.

    Returns:
        The outcome for each network, the warnings, and the choices that were made.

    Raises:
        RecipeError: `minutes` or `networks` is invalid.
        ImageError: There is no usable pair, `validation` or `references` has another size, or the PSF is invalid.
        UnderglassError: An argument is missing, or a value in `camera` is out of range.
        OutputError: `output` is in use or unwritable, or holds files that may not be replaced.
    """
    start_time = time.monotonic()
    clean = ensure_list(clean)
    references = ensure_list(references)
    licences = ensure_list(licences)
    if not 0 < minutes <= _MAX_MINUTES:
        raise RecipeError(f"--minutes is {minutes}, expected more than 0 and at most {_MAX_MINUTES}")
    faces = ensure_list(faces)
    networks = _resolve_networks(networks, bool(faces))
    face_warnings = check_face_directories(faces)
    check_calibration_inputs(pairs, camera, encoding)

    with open_workspace(Path(output), [*networks, FACE_NETWORK] if faces else networks, overwrite) as workspace:
        clean_image_counts = {
            str(Path(directory).resolve()): len(find_clean_images(Path(directory))) for directory in clean
        }
        cleaner = None if pairs is None else PairCleaner(pairs, white)
        given_pairs = cleaner.pairs if cleaner else []
        builder = camera and PsfModelBuilder(camera, given_pairs[0].size if given_pairs else None)
        sensor = builder.sensor if builder else given_pairs[0].size
        _check_references(references, sensor, white)
        validation_cleaner = None if validation is None else _read_validation_pairs(validation, white, sensor)
        # The keys are stored, and name the changed argument in an error message.
        identity = {
            "pairs": compute_pixel_checksum(given_pairs),
            "the PSF": builder and builder.compute_checksum(),
            "--validation": compute_pixel_checksum(validation_cleaner.pairs) if validation_cleaner else None,
            "--minutes": minutes,
            "--network": networks,
            "--clean": clean_image_counts,
            "the images of --clean": compute_images_digest(clean),
            "--faces": compute_images_digest(faces, with_landmarks=True) if faces else None,
            "the images of --references": compute_images_digest(references),
            "--encoding": encoding,
            "--from-scratch": from_scratch,
            "--credit": credit,
            "--licence": licences,
        }
        stage_log = workspace.open_stage_log(identity, minutes, on_progress)
        stage_log.add_elapsed_seconds(time.monotonic() - start_time)

        panel_encoding = stage_log.run_stage("finding the encoding", lambda *_: encoding or _detect_encoding(cleaner))
        warnings = [*face_warnings]
        for present_cleaner in filter(None, (cleaner, validation_cleaner)):
            present_cleaner.equalize_exposures(panel_encoding)
            warnings += present_cleaner.warnings
        split = _split_cleaned_pairs(cleaner, validation_cleaner)
        if not clean and not split.train:
            clean = [workspace.get_subdirectory(GENERATED_SCENES_DIRECTORY)]
            stage_log.run_stage("generating scenes", lambda *_: write_generated_scenes(Path(clean[0])))
            warnings.append(GENERATED_SCENES_WARNING)
        data = Data(
            clean=clean,
            pairs=None if pairs is None else NamedPairs(split.train, pairs),
            validation=NamedPairs(split.validation, validation or pairs or "") if split.validation else None,
            credit=credit,
            references=references,
            white=white,
        )

        stages = AdaptationStages(workspace, stage_log, sensor, split, data, from_scratch)
        stages.calibrate_panel(camera, panel_encoding, licences)
        source, trials = stages.choose_source()
        models = stages.create_models(networks, source)

        installed_networks = workspace.select_networks_to_install(models)
        models = [
            replace(model, is_installed=model.network in installed_networks and not model.faults) for model in models
        ]
        face_model = None
        if faces:
            face_stage = FaceStage(workspace, stage_log, replace(data, faces=faces), stages.start)
            face_model = face_stage.create_model(models)
            if not face_model.faults:
                installed_networks.append(FACE_NETWORK)
        report_name = FAILURE_REPORT_FILE if workspace.has_earlier_panel and not installed_networks else REPORT_FILE
        panel = Panel.open(workspace.panel_directory)
        effective_licences = list(panel.read_weights_header(networks[0]).licences)
        datasets = list(read_training_run(panel.get_weights_path(networks[0])).get_datasets())
        result = AdaptationResult(
            panel=Path(output),
            sensor=str(panel.sensor),
            encoding=panel_encoding,
            fitted=[pair.name for pair in split.train],
            held_out=[pair.name for pair in split.validation],
            notes=[*warnings, *_list_training_warnings(models)],
            doubts=split.validation_warnings,
            explained=compute_fit_psnr(panel),
            start=stages.start,
            source=source,
            trials=trials,
            models=models,
            licences=effective_licences,
            seconds=stage_log.stage_seconds,
            minutes=round(stage_log.elapsed_seconds / 60, 1),
            datasets=datasets,
            terms=describe_terms(panel, effective_licences, stages.start, datasets),
            installed_networks=installed_networks,
            report=Path(output) / report_name,
            scored_on=stages.scored_on,
            face_model=face_model,
        )
        write_adaptation_report(result, panel, stages.scored_pairs)
        if installed_networks:
            workspace.install_panel(installed_networks)
        else:
            workspace.install_report(report_name)
    return result


def _resolve_networks(networks: Sequence[str], has_faces: bool) -> list[str]:
    """Return the requested `networks` in training order. The face network is replaced by the one that it refines."""
    requested = ensure_list(networks) or ADAPTED_NETWORKS
    if FACE_NETWORK in requested and not has_faces:
        raise RecipeError(f"--network is {FACE_NETWORK!r}, which trains on faces; pass aligned faces as --faces")
    if has_faces:
        requested = [IMAGE_NETWORK, *(network for network in requested if network != FACE_NETWORK)]
    if unsupported := [network for network in requested if network not in ADAPTED_NETWORKS]:
        raise RecipeError(
            f"--network is {unsupported[0]!r}, but adapt supports only {' and '.join(ADAPTED_NETWORKS)}, "
            f"and {FACE_NETWORK} with --faces; "
            "train any other network with `underglass train`"
        )
    return [network for network in ADAPTED_NETWORKS if network in requested]


def _read_validation_pairs(source: StrPath, white_level: float | None, sensor: Size) -> PairCleaner:
    cleaner = PairCleaner(source, white_level)
    size = cleaner.pairs[0].size
    if size != sensor:
        raise ImageError(f"the pairs of {source} are {size}, but the sensor is {sensor}")
    return cleaner


def _check_references(directories: Sequence[StrPath], sensor: Size, white_level: float | None) -> None:
    """Check the first frame of each directory now, since training reads them only after the calibration."""
    for directory in directories:
        read_reference(find_images(Path(directory))[0], sensor, white_level)


def _split_cleaned_pairs(cleaner: PairCleaner | None, validation_cleaner: PairCleaner | None) -> PairSplit:
    if not cleaner and not validation_cleaner:
        return PairSplit([], [], [SIMULATED_GAIN_WARNING])
    return split_pairs(cleaner.pairs if cleaner else (), validation_cleaner.pairs if validation_cleaner else ())


def _detect_encoding(cleaner: PairCleaner | None) -> Encoding:
    """Detect it without the pairs whose exposure is an outlier under both encodings."""
    assert cleaner is not None
    outliers = cleaner.find_exposure_outliers("linear").keys() & cleaner.find_exposure_outliers("srgb").keys()
    return find_encoding([pair for pair in cleaner.pairs if pair.name not in outliers])


def _list_training_warnings(models: Sequence[AdaptedModel]) -> list[str]:
    return [
        f"{model.network} was trained for only {model.steps} steps; more --minutes or a GPU would improve it."
        for model in models
        if model.steps < _MIN_RECOMMENDED_STEPS
    ]
