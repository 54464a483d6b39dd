"""Training of one network for a panel, from the recipe and the images to the weights file.

A run has a run directory for its checkpoint and TensorBoard logs, and writes its weights into a panel directory. The
header of the weights records the run: its recipe, data, scores and licence terms.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import torch
from accelerate.utils import get_cpu_distributed_information
from msgspec.structs import replace

from ..artifacts import safetensors_io
from ..artifacts.headers import RunData, RunRecord, WeightsHeader, read_panel_header, read_weights_header
from ..artifacts.licences import resolve_licences
from ..artifacts.lineage import DataRecord, get_inherited_licences
from ..artifacts.migrations import FORMAT_2_CONFIGS
from ..artifacts.model_card import MODEL_CARD_FILE, SCORES_FILE, write_model_card
from ..artifacts.panel import (
    PANEL_MODEL_FILE,
    SHIPPED_PANELS_DIRECTORY,
    Panel,
    PanelLike,
    get_int8_file_name,
    get_weights_file_name,
)
from ..artifacts.signature import COARSE_OUTPUT
from ..core.errors import PanelError, RecipeError
from ..core.files import StrPath, check_output_path, ensure_list, remove_temporary_files, write_bytes
from ..core.output_lock import check_writable, lock_entry
from ..core.progress import ProgressCallback
from ..model.base import Network
from ..model.registry import build_network, complete_stored_config
from ..model.weights import load_weights, save_weights
from ..synthesis.samples import Batch
from . import loop
from .dataset import Data, TrainingDataset
from .distillation import DistillingSampler
from .output_directory import copy_networks, resolve_output_directory
from .pruning import match_inputs, prune_network
from .recipe import Recipe, apply_settings, load_recipe, serialize_recipe
from .sampling.crop_sampler import CropSampler
from .sampling.frame_generator import FrameGenerator
from .sampling.frame_sampler import FrameSampler
from .widening import can_widen, widen_network

_VALIDATION_SEED = 2**40
_MAX_SCORED_TRAINING_PAIRS = 2
_MAX_SCORED_VALIDATION_PAIRS = 30


def train(
    recipe: Recipe | StrPath,
    *,
    panel: PanelLike,
    data: Data,
    output: StrPath | None = None,
    init: StrPath | None = None,
    settings: Sequence[str] = (),
    steps: int | None = None,
    minutes: float | None = None,
    run: StrPath | None = None,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> Path:
    """Train a recipe's network for a panel. Repeating the call resumes an interrupted run.

    Args:
        recipe: The name of a shipped recipe, the path of a TOML file, or a `Recipe`.
        panel: The panel to train for: a shipped panel's name, a panel directory, or a `Panel`.
        data: The images to train and validate on.
        output: The panel directory that receives the weights, by default that of `panel`. A new directory gets a copy
            of the panel model. It is required for a shipped panel.
        init: A weights file of the recipe's network to start from. Its configuration is kept, except for the keys in
            the recipe's `config`; if those narrow it, the least useful channels are pruned.
        settings: `KEY=VALUE` overrides of recipe keys, such as "optimizer.learning_rate=1e-3".
        steps: The budget in optimizer steps. If this or `minutes` is given, they replace the recipe's budget.
        minutes: The budget in minutes, including the time spent before a resumption.
        run: The directory for the checkpoint and the TensorBoard logs, by default `runs/PANEL-NETWORK`.
        overwrite: Replace the network's weights if they exist.
        on_progress: Called after each step with the fraction of the budget that is spent and a status line.

    Returns:
        The path of the weights.

    Raises:
        RecipeError: The recipe or a setting is invalid, `run` holds a different unfinished run, or training diverged.
        PanelError: The panel or `init` is missing, damaged, or does not match the recipe.
        ImageError: There is no training data, or an image is invalid.
        OutputError: The weights exist, or a directory is in use or not writable.
    """
    resolved_recipe = apply_settings(load_recipe(recipe), ensure_list(settings))
    resolved_recipe = replace(resolved_recipe, budget=resolved_recipe.budget.with_overrides(steps, minutes))
    network_name = resolved_recipe.network
    opened_panel = Panel.open(panel)
    init_path = None if init is None else Path(init)
    initial_header = WeightsHeader() if init_path is None else read_weights_header(init_path)
    earlier_run = None if init_path is None else _get_earlier_run(init_path, initial_header)
    initial_records = [] if init_path is None else _collect_initial_records(init_path, initial_header)

    output_directory = resolve_output_directory(panel, opened_panel, output)
    run_directory = Path(run or f"runs/{output_directory.resolve().name}-{network_name}")
    network, initial_network = _create_network(resolved_recipe, init_path, run_directory / loop.CHECKPOINT_FILE)
    with lock_run(output_directory, network_name, run_directory):
        check_output_path(output_directory / get_weights_file_name(network_name), overwrite)
        job = TrainingJob(opened_panel, network, resolved_recipe, data, run_directory)
        if initial_network is not None:
            job.start_from_network(initial_network)
        record = job.run_training(initial_header.sha256 or None, on_progress)
        record = replace(record, earlier=earlier_run, inherited_data=(*record.inherited_data, *initial_records))
        if not isinstance(recipe, Recipe):
            record = replace(record, recipe_name=Path(recipe).name, settings=tuple(ensure_list(settings)))
        header = WeightsHeader(licences=initial_header.licences, training=record)
        return job.save_result(output_directory, network_name, header)


class TrainingJob:
    """One run of the training loop, with its data and its record. Training and quantization both use it.

    Args:
        panel: The panel to train for.
        network: The network to train in place. It is moved to the training device.
        recipe: The recipe to follow.
        data: The images to load.
        run_directory: The directory for the checkpoint and the logs.

    Attributes:
        accelerator: Selects the device and the precision, and connects the processes under `torchrun`.
        sampler: Supplies the training batches.
        validation_sets: The batches that are scored, by the set names in `loop`. A set may be empty.
    """

    def __init__(self, panel: Panel, network: Network, recipe: Recipe, data: Data, run_directory: Path) -> None:
        self.panel = panel
        self.network = network
        self.recipe = recipe
        self.run_directory = run_directory
        self._credit = data.credit

        dataset = TrainingDataset(data, panel, network.signature, recipe)
        self.accelerator = loop.create_accelerator(recipe, run_directory)
        device = self.accelerator.device
        network.to(device)
        pair_references = [pair.reference for pair in dataset.loaded_pairs if pair.size == panel.sensor]
        generator = FrameGenerator(
            panel,
            network.signature,
            recipe.data,
            dataset.tiles,
            device,
            dataset.references,
            dataset.hdr_images,
            pair_references,
        )
        self.sampler = _create_sampler(generator, dataset)
        self._sample_batch: loop.BatchSampler = self.sampler
        self.validation_sets = _create_validation_sets(self.sampler, dataset)

        self._data_counts = _count_data(dataset, generator, self.sampler)
        self._datasets = tuple(dataset.describe_sources())
        self._content_digests = dataset.compute_digests()
        self._dependency_headers = [panel.read_weights_header(name) for name in generator.dependency_hashes]

    def start_from_network(self, initial_network: Network) -> None:
        """Widen, prune or copy `initial_network` into the network, and make it the teacher if the recipe distils."""
        recipe = self.recipe
        if initial_network is self.network and not recipe.distillation_weight:
            return
        # Only the new network's conditioning maps are built, so the initial one must take those.
        initial_network = match_inputs(initial_network, self.network).to(self.accelerator.device)
        if initial_network.config != self.network.config and can_widen(initial_network, self.network):
            widen_network(initial_network, self.network)
        elif initial_network.config != self.network.config:
            # These hold only photographs. Graphics have such large activations that they would decide alone.
            batches = [*self.validation_sets[loop.SIMULATED_SET], *self.validation_sets[loop.TRAINING_PAIRS_SET]]
            if isinstance(self.sampler, FrameSampler):
                batches += self.sampler.create_resized_batches(_VALIDATION_SEED)
            prune_network(deepcopy(initial_network), self.network, batches)
        else:
            self.network.load_state_dict(initial_network.state_dict())
        if recipe.distillation_weight:
            self._sample_batch = DistillingSampler(self.sampler, initial_network, recipe.distillation_weight)

    def run_training(self, initial_sha256: str | None, on_progress: ProgressCallback | None) -> RunRecord:
        """Run the training loop.

        Args:
            initial_sha256: The hash of the weights that the network was loaded from, or None if it is untrained.
            on_progress: Called after each step.

        Returns:
            The record of the run, for the header of the weights.

        Raises:
            RecipeError: The run directory holds a different unfinished run, or training diverged.
        """
        recipe_values = serialize_recipe(self.recipe)
        identity = {
            "recipe": recipe_values,
            "panel": self.panel.sha256,
            # It is compared with decoded JSON, which has lists in place of tuples.
            "data": json.loads(json.dumps(self._data_counts.to_dict())),
            "start": initial_sha256,
            **self._content_digests,
        }
        result = loop.run_training_loop(
            self.accelerator,
            self.network,
            self.recipe,
            self._sample_batch,
            self.validation_sets,
            identity,
            on_progress=on_progress,
        )
        inherited_data = [self.panel.model_header.get_calibration_record()]
        for header in self._dependency_headers:
            inherited_data += header.collect_data_records()
        return RunRecord(
            recipe=recipe_values,
            panel=self.panel.sha256,
            data=self._data_counts,
            start=initial_sha256,
            steps=result.steps,
            seconds=result.seconds,
            device=result.device,
            scores=result.scores,
            credit=self._credit,
            datasets=self._datasets,
            inherited_data=tuple(inherited_data),
            draft_scores=self._score_coarse_output(),
        )

    def save_result(self, output_directory: Path, network_name: str, header: WeightsHeader) -> Path:
        """Write the weights and the model card. The checkpoint is deleted only once the weights are written.

        Args:
            output_directory: A panel directory. It gets a copy of the panel model, and of each network that the
                training data depends on, if it has none.
            network_name: The name to store the weights under.
            header: The header of the weights. The licences of everything that this run learned from are added to it.

        Returns:
            The path of the weights.
        """
        licences = [*self.panel.model_header.licences, *header.licences]
        for dependency_header in self._dependency_headers:
            licences += dependency_header.licences
        licences += get_inherited_licences(self._datasets)
        header = replace(header, licences=tuple(resolve_licences(licences)))

        weights_path = output_directory / get_weights_file_name(network_name)
        if self.accelerator.is_main_process:
            panel_model_path = output_directory / PANEL_MODEL_FILE
            if not panel_model_path.exists():
                write_bytes(panel_model_path, (self.panel.directory / PANEL_MODEL_FILE).read_bytes())
            copy_networks(self.panel, self._data_counts.networks, Panel.open(output_directory))
            save_weights(weights_path, network_name, self.network, header.to_dict())
            (self.run_directory / loop.CHECKPOINT_FILE).unlink(missing_ok=True)
            write_model_card(Panel.open(output_directory))
        self.accelerator.wait_for_everyone()
        return weights_path

    def _score_coarse_output(self) -> dict[str, float] | None:
        """Return the scores of the first-stage output that the network refines, or None if it refines none."""
        input_specs = self.network.signature.inputs
        if COARSE_OUTPUT not in input_specs:
            return None
        index = input_specs.index(COARSE_OUTPUT)
        return loop.compute_validation_psnr(lambda *inputs: inputs[index], self.validation_sets)


@contextmanager
def lock_run(panel_directory: Path, network_name: str, run_directory: Path) -> Iterator[None]:
    """Reserve a run's outputs, and remove the temporary files of a killed run.

    Other networks of the panel may train meanwhile. Under `torchrun`, the main process holds the locks for all.

    Args:
        panel_directory: The directory that receives the weights.
        network_name: The network whose files in `panel_directory` are locked.
        run_directory: The directory for the checkpoint and the logs.

    Raises:
        OutputError: A directory is in use or not writable.
    """
    if get_cpu_distributed_information().rank != 0:
        yield
        return
    weights_name = get_weights_file_name(network_name)
    output_names = [PANEL_MODEL_FILE, MODEL_CARD_FILE, SCORES_FILE, weights_name, get_int8_file_name(network_name)]
    with lock_entry(panel_directory, network_name), lock_entry(run_directory, "run"):
        check_writable(panel_directory, output_names)
        check_writable(run_directory, [loop.CHECKPOINT_FILE])
        remove_temporary_files(panel_directory / weights_name)
        remove_temporary_files(run_directory / loop.CHECKPOINT_FILE)
        yield


def _create_network(recipe: Recipe, init_path: Path | None, checkpoint_path: Path) -> tuple[Network, Network | None]:
    """Return the network to train, and the one in `init_path`. They are one object if their configurations are equal.

    The recipe's config overrides that of the checkpoint, or else that of the initial weights, or else the default.
    """
    initial_network, initial_header = (None, {}) if init_path is None else load_weights(init_path)
    is_same_network = initial_network is not None and _describes_weights(recipe, initial_header)
    stored_config = initial_header["config"] if is_same_network else None
    if checkpoint_path.exists():
        checkpoint_header = safetensors_io.read_header(checkpoint_path, "checkpoint")
        if checkpoint_header["identity"].get("recipe", {}).get("network") == recipe.network:
            stored_config = checkpoint_header["config"]
    base_config = {} if stored_config is None else complete_stored_config(recipe.network, stored_config)

    torch.manual_seed(recipe.seed)
    network = build_network(recipe.network, {**base_config, **recipe.config})
    if initial_network is None:
        if recipe.distillation_weight:
            raise RecipeError(f"distillation_weight is {recipe.distillation_weight}, which needs weights as --init")
    elif initial_network.config == network.config:
        network = initial_network
    elif not is_same_network and not can_widen(initial_network, network):
        raise PanelError(
            f"{init_path} has the configuration {initial_network.config}, but the recipe's {recipe.network} "
            f"expects {network.config}; pass matching weights as --init, or change the recipe's config"
        )
    if network.signature.fields:
        network.signature = dataclasses.replace(network.signature, scale_range=recipe.data.scale_range)
    return network, initial_network


def _describes_weights(recipe: Recipe, header: safetensors_io.Header) -> bool:
    """Return whether `recipe` names the network in the weights' `header`, or another with the same size."""
    config = {**FORMAT_2_CONFIGS.get(recipe.network, {}), **recipe.config}
    has_same_size = bool(config) and all(header["config"].get(key) == value for key, value in config.items())
    return header["network"] == recipe.network or has_same_size


def _create_sampler(generator: FrameGenerator, dataset: TrainingDataset) -> CropSampler | FrameSampler:
    if dataset.uses_crops:
        return CropSampler(generator, dataset.pairs, dataset.face_directories)
    return FrameSampler(generator, dataset.loaded_pairs)


def _create_validation_sets(sampler: CropSampler | FrameSampler, dataset: TrainingDataset) -> dict[str, list[Batch]]:
    return {
        loop.SIMULATED_SET: sampler.create_simulated_batches(_VALIDATION_SEED),
        loop.TRAINING_PAIRS_SET: sampler.create_pair_batches(dataset.pairs, _MAX_SCORED_TRAINING_PAIRS),
        loop.VALIDATION_PAIRS_SET: sampler.create_pair_batches(dataset.validation_pairs, _MAX_SCORED_VALIDATION_PAIRS),
    }


def _count_data(dataset: TrainingDataset, generator: FrameGenerator, sampler: CropSampler | FrameSampler) -> RunData:
    return RunData(
        clean=len(dataset.clean_directories),
        tiles=len(dataset.tiles),
        pairs=tuple(dataset.pairs.names) if dataset.pairs else (),
        faces=len(sampler.face_samples) if isinstance(sampler, CropSampler) else 0,
        references=len(dataset.references),
        networks=generator.dependency_hashes,
    )


def _get_earlier_run(weights_path: Path, header: WeightsHeader) -> RunRecord | None:
    """Return the last training run of the initial weights, with its panel's credit if that panel is beside them."""
    run = header.training
    panel_model_path = weights_path.parent / PANEL_MODEL_FILE
    if run is None or not panel_model_path.exists():
        return run
    panel_header = read_panel_header(panel_model_path)
    return replace(run, panel_credit=panel_header.credit) if panel_header.sha256 == run.panel else run


def _collect_initial_records(weights_path: Path, header: WeightsHeader) -> list[DataRecord]:
    """Return the data records of the initial weights that their chain of training runs lacks."""
    records = replace(header, training=None).collect_data_records()
    # The weights of earlier releases do not record their panel's calibration.
    panel_hashes = {run.panel for run in header.list_runs("training")}
    shipped_paths = sorted(SHIPPED_PANELS_DIRECTORY.glob(f"*/{PANEL_MODEL_FILE}"))
    for panel_model_path in (*weights_path.parent.glob(PANEL_MODEL_FILE), *shipped_paths):
        panel_header = read_panel_header(panel_model_path)
        if panel_header.sha256 in panel_hashes:
            records.append(panel_header.get_calibration_record())
    return list(dict.fromkeys(records))
