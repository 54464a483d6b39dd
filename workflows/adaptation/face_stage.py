"""The face stage of an adaptation: training, quantizing and verifying the face network on the new image network."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from ...artifacts.panel import Panel, get_int8_file_name, get_shipped_weights_path
from ...artifacts.roles import FACE_NETWORK, IMAGE_NETWORK
from ...core.errors import ImageError
from ...core.files import StrPath
from ...core.progress import ProgressCallback
from ...data.landmarks import LANDMARKS_FILE
from ...export.pack import pack_panel
from ...quantize.qat import quantize_weights
from ...synthesis.face_compositing import find_face_samples
from ...training.dataset import Data
from ...training.loop import SIMULATED_SET
from ...training.train import train
from . import auto_config
from .result import AdaptedFaceModel, AdaptedModel
from .stage_log import StageLog
from .stages import read_training_run, run_or_restart
from .workspace import Workspace

_MIN_FACE_COUNT = 2
"""One face is held out."""
_SCENE_SETTING_KEYS = ("data.zoom_range", "data.gamma_range", "data.generated_tile_count", "checkpoint_seconds")
"""Those of the frame networks' settings that also apply to crops."""
_FINE_TUNING_SETTINGS = ("optimizer.learning_rate=1.5e-3", "optimizer.batch_norm_update_fraction=0")


def check_face_directories(directories: Sequence[StrPath]) -> list[str]:
    """Return a warning for each of `directories` that has no landmarks.

    Raises:
        ImageError: A directory has no images or damaged landmarks, or there are too few faces.
    """
    face_count = len(find_face_samples(directories))
    if directories and face_count < _MIN_FACE_COUNT:
        raise ImageError(
            f"--faces holds {face_count} image; expected at least {_MIN_FACE_COUNT}, since one is held out"
        )
    return [
        f"{directory} has no {LANDMARKS_FILE}, so its faces got the mean boxes; `underglass landmarks` writes it."
        for directory in directories
        if not (Path(directory) / LANDMARKS_FILE).exists()
    ]


class FaceStage:
    """Makes the face network of the panel in a workspace, after its image network.

    Args:
        workspace: Where the files are written.
        stage_log: Runs the stages, whose budgets it already has.
        data: The pairs, the clean images and the faces.
        start: The shipped directory whose face network is fine-tuned. If it has none, the weights start random.
    """

    def __init__(self, workspace: Workspace, stage_log: StageLog, data: Data, start: str) -> None:
        self._workspace = workspace
        self._panel_directory = workspace.panel_directory
        self._stage_log = stage_log
        self._data = data
        self._start = start

    def create_model(self, frame_models: Sequence[AdaptedModel]) -> AdaptedFaceModel:
        """Train, quantize and verify the face network, unless the image network among `frame_models` has failed."""
        model = AdaptedFaceModel(FACE_NETWORK, get_int8_file_name(FACE_NETWORK))
        if not any(frame_model.network == IMAGE_NETWORK and frame_model.is_installed for frame_model in frame_models):
            return replace(model, faults=[f"it refines the output of {IMAGE_NETWORK}, which was not installed"])
        run_stage = self._stage_log.run_stage
        # Training scores the held-out faces itself.
        del self._stage_log.budgets[f"scoring {FACE_NETWORK}"]
        run_stage(f"training {FACE_NETWORK}", self._train_network)
        run_stage(f"quantizing {FACE_NETWORK}", self._quantize_network)
        stored_model = run_stage(f"verifying {FACE_NETWORK}", lambda *_: msgspec.to_builtins(self._verify_model(model)))
        return msgspec.convert(stored_model, AdaptedFaceModel)

    def _train_network(self, minutes: float, on_progress: ProgressCallback) -> None:
        panel = Panel.open(self._panel_directory)
        frame_settings = auto_config.build_recipe_settings(panel, bool(self._data.clean))
        settings = [setting for setting in frame_settings if setting.startswith(_SCENE_SETTING_KEYS)]
        initial_weights = get_shipped_weights_path(self._start, FACE_NETWORK)
        if initial_weights.exists():
            settings += _FINE_TUNING_SETTINGS
        job = partial(
            train,
            FACE_NETWORK,
            panel=self._panel_directory,
            data=self._data,
            init=initial_weights if initial_weights.exists() else None,
            settings=settings,
            minutes=minutes,
            overwrite=True,
            on_progress=on_progress,
        )
        run_or_restart(job, self._workspace.get_subdirectory("runs") / FACE_NETWORK)

    def _quantize_network(self, minutes: float, on_progress: ProgressCallback) -> None:
        job = partial(
            quantize_weights,
            FACE_NETWORK,
            panel=self._panel_directory,
            data=self._data,
            minutes=minutes,
            overwrite=True,
            on_progress=on_progress,
        )
        run_or_restart(job, self._workspace.get_subdirectory("runs") / f"{FACE_NETWORK}-int8")

    def _verify_model(self, model: AdaptedFaceModel) -> AdaptedFaceModel:
        panel = Panel.open(self._panel_directory)
        run = panel.read_weights_header(FACE_NETWORK).quantization
        assert run is not None and run.draft_scores is not None
        coarse_psnr = run.draft_scores[SIMULATED_SET]
        psnr = run.scores[SIMULATED_SET]
        if psnr > coarse_psnr:
            faults = pack_panel(self._panel_directory, networks=[FACE_NETWORK])[0].faults
        else:
            faults = [
                f"it does not improve the held-out faces (their PSNR goes from {coarse_psnr:.2f} to {psnr:.2f} dB)"
            ]
        steps = read_training_run(panel.get_weights_path(FACE_NETWORK)).steps
        return replace(model, steps=steps, gain=round(psnr - coarse_psnr, 2), faults=faults)
