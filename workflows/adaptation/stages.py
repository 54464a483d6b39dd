"""The stages of an adaptation: calibration, the choice of a data source, training, quantization and verification.

Each stage runs through a `StageLog`, which gives it its minutes and skips it if it finished before a kill. A *source*
is where most training batches come from: the panel model, the real pairs, or the learned degradation network.
"""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ...artifacts.headers import RunRecord, read_weights_header
from ...artifacts.panel import GENERIC_WEIGHTS, Panel, get_shipped_weights_path, get_weights_file_name
from ...artifacts.roles import DEGRADATION_NETWORK, IMAGE_NETWORK, PHYSICS_METHOD, VIDEO_NETWORK
from ...bench.quality.restoration import evaluate
from ...calibration.calibrate import calibrate
from ...calibration.camera_spec import CameraSpec
from ...calibration.optics_fit import is_large_sensor, needs_wide_psf
from ...core.files import write_bytes
from ...core.geometry import Size
from ...core.progress import ProgressCallback
from ...data.splits import PairSplit
from ...export.pack import pack_panel
from ...export.verification.results import Verification
from ...imaging.color.transfer import Encoding
from ...model.checkpoint import CheckpointMismatchError
from ...quantize.qat import quantize_weights
from ...training.dataset import Data
from ...training.recipe import Recipe, apply_settings
from ...training.train import train
from . import auto_config, schedule
from .result import REAL_PAIRS_SOURCE, AdaptedModel, ScoredSet
from .scoring import FloatNetwork, compute_gain, is_improvement, mark_if_harmful
from .stage_log import StageLog
from .without_pairs import simulate_scored_pairs
from .workspace import Workspace

_MAX_CALIBRATION_STEPS = 600
_MAX_FLARE_CALIBRATION_STEPS = 280
_VERIFIED_TRAINING_PAIR_COUNT = 2
_FALLBACK_QUANTIZATION_SETTINGS = ("quantize.clipping_error_weight=1000",)
_FALLBACK_MAX_PSNR_DROP_DB = 0.12


class AdaptationStages:
    """Makes a panel in a workspace. Call `calibrate_panel`, `choose_source`, and then `create_models`.

    Args:
        workspace: Where the files are written.
        stage_log: Runs the stages. Its budgets are planned here.
        sensor: The sensor's size.
        split: The training and validation pairs. Either may be empty.
        data: The same pairs, with the clean images and the credit.
        from_scratch: Whether to start from the generic weights even if a shipped panel's are closer.

    Attributes:
        start: After calibration, `GENERIC_WEIGHTS` or the shipped panel whose weights are fine-tuned.
        scored_on: Which pairs the networks are scored on.
        scored_pairs: After calibration, those pairs.
    """

    def __init__(
        self, workspace: Workspace, stage_log: StageLog, sensor: Size, split: PairSplit, data: Data, from_scratch: bool
    ) -> None:
        self._workspace = workspace
        self._panel_directory = workspace.panel_directory
        self._stage_log = stage_log
        self._split = split
        self.scored_pairs = [pair.to_8_bits() for pair in split.validation or split.train]
        self.scored_on: ScoredSet = "held-out" if split.validation else "fitted" if split.train else "simulated"
        self._data = data
        self._from_scratch = from_scratch
        self._recipe_settings: list[str] = []
        self.start = GENERIC_WEIGHTS
        self._frame_seconds = schedule.measure_frame_seconds(sensor)
        self._plan_stages = partial(
            schedule.plan_main_stages,
            split,
            workspace.networks,
            self._frame_seconds,
            uses_windows=is_large_sensor(sensor),
        )
        stage_log.budgets |= self._plan_stages()

    def calibrate_panel(self, camera: CameraSpec | None, encoding: Encoding, licences: list[str]) -> None:
        """Run `calibrate` with `camera`, `encoding` and `licences`. Choose the settings and the initial weights."""
        is_flare_fit = needs_wide_psf(self._split.train, encoding)

        def run_calibration(minutes: float, on_progress: ProgressCallback) -> None:
            calibrate(
                self._data.pairs,
                self._panel_directory,
                camera=camera,
                encoding=encoding,
                validation=self._data.validation,
                steps=_MAX_FLARE_CALIBRATION_STEPS if is_flare_fit else _MAX_CALIBRATION_STEPS,
                minutes=minutes,
                credit=self._data.credit,
                licences=licences,
                overwrite=True,
                on_progress=on_progress,
            )

        self._stage_log.run_stage("calibrating", run_calibration)
        panel = Panel.open(self._panel_directory)
        self._recipe_settings = auto_config.build_recipe_settings(panel, bool(self._data.clean))
        self.scored_pairs = self.scored_pairs or simulate_scored_pairs(panel)
        if not self._from_scratch:
            # Validation pairs take no part in any choice of a panel that is made from a PSF alone.
            pairs = self._split.train or simulate_scored_pairs(panel)
            self.start = self._stage_log.run_stage(
                "choosing a start", lambda *_: auto_config.find_closest_weights(panel, pairs)
            )
        self._stage_log.budgets |= self._plan_stages(uses_widening=self._uses_widening)

    def choose_source(self) -> tuple[str, dict[str, float]]:
        """Return the source to train on, and each source's validation PSNR if they were compared.

        They are compared, by a short trial run of the video network on each, if the panel model fits poorly or there
        are many pairs, and if there are validation pairs and enough time.
        """
        if not self._split.train:
            return PHYSICS_METHOD, {}
        has_poor_fit = auto_config.has_poor_fit(Panel.open(self._panel_directory))
        if not has_poor_fit and len(self._split.train) < auto_config.LARGE_DATASET_PAIR_COUNT:
            return PHYSICS_METHOD, {}
        main_budgets = self._stage_log.budgets
        self._stage_log.budgets = main_budgets | schedule.plan_trial_stages(self._split, self._frame_seconds)
        if not self._stage_log.run_stage("planning", lambda *_: self._can_run_trials()):
            self._stage_log.budgets = main_budgets
            return (REAL_PAIRS_SOURCE if has_poor_fit else PHYSICS_METHOD), {}
        return self._compare_sources()

    def create_models(self, networks: Sequence[str], source: str) -> list[AdaptedModel]:
        """Make `networks`, of which the image network is first, from `source`. Return their outcomes in that order."""
        training_order = networks[::-1] if self._uses_widening else networks
        models = {network: self._create_model(network, source) for network in training_order}
        return [models[network] for network in networks]

    @property
    def _uses_widening(self) -> bool:
        """Whether the image network, for lack of initial weights, continues the adapted video network."""
        has_both_networks = {IMAGE_NETWORK, VIDEO_NETWORK} <= set(self._workspace.networks)
        return has_both_networks and not get_shipped_weights_path(self.start, IMAGE_NETWORK).exists()

    def _create_model(self, network: str, source: str) -> AdaptedModel:
        """Train `network` on `source`. If it improves the pairs, quantize, export and verify it. Return the outcome."""
        file_name = get_weights_file_name(network)
        float_directory = self._workspace.get_subdirectory("float")
        initial_weights = self._get_trial_directory(source) / file_name
        if network == IMAGE_NETWORK and self._uses_widening:
            initial_weights = float_directory / get_weights_file_name(VIDEO_NETWORK)

        def run_training(minutes: float, on_progress: ProgressCallback) -> float | None:
            psnr = self._train_network(
                minutes,
                on_progress,
                network=network,
                settings=auto_config.SOURCE_SETTINGS[source],
                panel_directory=self._panel_directory,
                output_directory=self._panel_directory,
                initial_weights=initial_weights if initial_weights.exists() else None,
            )
            # Quantization replaces the panel's weights.
            write_bytes(float_directory / file_name, (self._panel_directory / file_name).read_bytes())
            return psnr

        self._stage_log.run_stage(f"training {network}", run_training)
        model = self._run_scoring_stage(f"scoring {network}", partial(self._score_float_network, network))
        if model.is_harmful:
            del self._stage_log.budgets[f"quantizing {network}"]
            del self._stage_log.budgets[f"verifying {network}"]
            return model
        self._stage_log.run_stage(f"quantizing {network}", partial(self._quantize_network, network))
        return self._run_scoring_stage(f"verifying {network}", partial(self._export_and_verify, network))

    def _can_run_trials(self) -> bool:
        trial_seconds = 60 * self._stage_log.allocate_minutes(f"trying {REAL_PAIRS_SOURCE}")
        return bool(self._split.validation) and trial_seconds > schedule.MIN_TRIAL_FRAME_TIMES * self._frame_seconds

    def _compare_sources(self) -> tuple[str, dict[str, float]]:
        # The degradation network enters the panel only if it wins, so it is trained into a copy.
        degradation_directory = self._workspace.get_subdirectory(DEGRADATION_NETWORK)
        run_training = partial(
            self._train_network,
            network=DEGRADATION_NETWORK,
            settings=auto_config.DEGRADATION_NETWORK_SETTINGS,
            panel_directory=self._panel_directory,
            output_directory=degradation_directory,
        )
        self._stage_log.run_stage(f"training {DEGRADATION_NETWORK}", run_training)
        psnr_by_source = {}
        for source, settings in auto_config.SOURCE_SETTINGS.items():
            run_trial = partial(
                self._train_network,
                network=VIDEO_NETWORK,
                settings=settings,
                panel_directory=degradation_directory,
                output_directory=self._get_trial_directory(source),
            )
            psnr_by_source[source] = self._stage_log.run_stage(f"trying {source}", run_trial)
        best_source = max(psnr_by_source, key=psnr_by_source.__getitem__)
        if best_source == DEGRADATION_NETWORK:
            file_name = get_weights_file_name(DEGRADATION_NETWORK)
            write_bytes(self._panel_directory / file_name, (degradation_directory / file_name).read_bytes())
        return best_source, psnr_by_source

    def _get_trial_directory(self, source: str) -> Path:
        return self._workspace.get_subdirectory(f"from-{source}")

    def _find_shipped_weights(self, network: str) -> Path | None:
        """Return the weights that `network` starts from: its own, or the video network's to widen, or None."""
        path = get_shipped_weights_path(self.start, network)
        if not path.exists() and network == IMAGE_NETWORK:
            path = get_shipped_weights_path(self.start, VIDEO_NETWORK)
        return path if path.exists() else None

    def _train_network(
        self,
        minutes: float,
        on_progress: ProgressCallback,
        *,
        network: str,
        settings: Sequence[str],
        panel_directory: Path,
        output_directory: Path,
        initial_weights: Path | None = None,
    ) -> float | None:
        """Return the PSNR on the validation pairs, if there are any."""
        job = partial(
            train,
            network,
            panel=panel_directory,
            data=self._data,
            output=output_directory,
            init=initial_weights or self._find_shipped_weights(network),
            settings=[*self._recipe_settings, *settings],
            minutes=minutes,
            overwrite=True,
            on_progress=on_progress,
        )
        run_directory = self._workspace.get_subdirectory("runs") / f"{output_directory.name}-{network}"
        return read_training_run(run_or_restart(job, run_directory)).scores.get("unseen")

    def _quantize_network(
        self, network: str, minutes: float | None, on_progress: ProgressCallback | None, **options: Any
    ) -> None:
        # After a kill, the weights may be quantized already while the checkpoint of their run is still there.
        weights_sha256 = Panel.open(self._panel_directory).read_weights_header(network).sha256
        job = partial(
            quantize_weights,
            network,
            panel=self._panel_directory,
            data=self._data,
            minutes=minutes,
            overwrite=True,
            on_progress=on_progress,
            **options,
        )
        run_or_restart(job, self._workspace.get_subdirectory("runs") / f"{network}-{weights_sha256[:8]}")

    def _run_scoring_stage(self, name: str, score_model: Callable[[], AdaptedModel]) -> AdaptedModel:
        stored_model = self._stage_log.run_stage(name, lambda *_: msgspec.to_builtins(score_model()))
        return mark_if_harmful(msgspec.convert(stored_model, AdaptedModel), self.scored_on)

    def _score_float_network(self, network: str) -> AdaptedModel:
        panel = Panel.open(self._panel_directory)
        scores = FloatNetwork(panel, network).compute_scores(self.scored_pairs)
        return AdaptedModel(
            network=network,
            file=panel.get_int8_path(network).name,
            steps=read_training_run(panel.get_weights_path(network)).steps,
            faults=[],
            wide=[],
            checks=[],
            pictures=scores,
            gain=compute_gain(scores),
            precision="float",
        )

    def _export_and_verify(self, network: str) -> AdaptedModel:
        panel = Panel.open(self._panel_directory)
        training_run = read_training_run(panel.get_weights_path(network))
        verification = self._pack_network(network)
        # No precision helps where the float network itself fails to improve an image set.
        float_errors = [
            f"even in float it does not improve the {check.pictures} images"
            for check in verification.checks
            if not is_improvement(check.capture, check.pytorch)
        ]
        if verification.faults and not float_errors:
            # Retry with ranges that clip nothing, and with int16 in the layers where those are too coarse.
            recipe = apply_settings(msgspec.convert(training_run.recipe, Recipe), _FALLBACK_QUANTIZATION_SETTINGS)
            self._quantize_network(network, None, None, recipe=recipe, steps=0, max_loss=_FALLBACK_MAX_PSNR_DROP_DB)
            verification = self._pack_network(network)
        if verification.faults:
            scores = FloatNetwork(panel, network).compute_scores(self.scored_pairs)
        else:
            scores = evaluate(self.scored_pairs, panel=panel, network=network, faces=False).pictures
        return AdaptedModel(
            network=network,
            file=verification.path.name,
            steps=training_run.steps,
            faults=[*float_errors, *verification.faults] if verification.faults else [],
            wide=list(verification.description.wide),
            checks=verification.checks,
            pictures=scores,
            gain=compute_gain(scores),
            precision="float" if verification.faults else "INT8",
        )

    def _pack_network(self, network: str) -> Verification:
        pairs = self._split.train[:_VERIFIED_TRAINING_PAIR_COUNT]
        return pack_panel(self._panel_directory, networks=[network], pairs=pairs, validation=self._split.validation)[0]


def read_training_run(weights_path: Path) -> RunRecord:
    """Return the last training run of the weights at `weights_path`, which `train` wrote."""
    run = read_weights_header(weights_path).training
    assert run is not None
    return run


def run_or_restart(job: Callable[..., Path], run_directory: Path) -> Path:
    """Return `job(run=run_directory)`, restarting the job from its first step if the checkpoint there does not match.

    The stage log has shown that the arguments are the same, but an upgrade may change a recipe or the shipped weights.
    """
    try:
        return job(run=run_directory)
    except CheckpointMismatchError:
        shutil.rmtree(run_directory)
        return job(run=run_directory)
