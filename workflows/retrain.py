"""Retraining of all networks of a panel within one time budget, each from its present weights."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..artifacts.panel import Panel, PanelLike, get_weights_file_name
from ..artifacts.roles import DEGRADATION_NETWORK, FACE_NETWORK, IMAGE_NETWORK, RAW_NETWORK, VIDEO_NETWORK
from ..core.errors import ImageError, OutputError
from ..core.files import StrPath, ensure_list
from ..core.progress import ProgressCallback
from ..quantize.qat import quantize_weights
from ..training.dataset import Data
from ..training.train import train

_TIME_WEIGHTS = {IMAGE_NETWORK: 8, VIDEO_NETWORK: 4, RAW_NETWORK: 3, DEGRADATION_NETWORK: 2, FACE_NETWORK: 3}
"""Each network's part of the budget, in the order of training. The face network needs the image network's result."""
_QUANTIZATION_FRACTION = 0.12


def retrain(
    panel: PanelLike,
    output: StrPath,
    *,
    data: Data,
    minutes: float,
    networks: Sequence[str] = (),
    settings: Sequence[str] = (),
    on_progress: ProgressCallback | None = None,
) -> list[Path]:
    """Fine-tune and quantize the networks of a panel with their shipped recipes. Repeating the call resumes it.

    Args:
        panel: Supplies the panel model and the initial weights: a shipped panel's name, a directory, or a `Panel`.
        output: The new panel directory. `pack_panel` then writes its INT8 files.
        data: The images to train and validate on. The face network needs `faces`.
        minutes: The total time of all optimizer steps. Loading data and calibrating ranges come on top.
        networks: The networks to retrain, by default all of the panel's that have a shipped role.
        settings: `KEY=VALUE` overrides of every network's recipe.
        on_progress: Called after each step with the fraction of the budget that is spent and a status line.

    Returns:
        The paths of the quantized weights.

    Raises:
        PanelError: The panel lacks one of `networks`, or is damaged.
        RecipeError: A setting or `minutes` is invalid, or training diverged.
        ImageError: Data that a network needs is missing, or an image is invalid.
        OutputError: `output` holds weights of another origin, or is in use or not writable.
    """
    source = Panel.open(panel)
    output_directory = Path(output)
    time_weights = _select_networks(source, ensure_list(networks))
    if FACE_NETWORK in time_weights and not data.faces:
        raise ImageError(f"network {FACE_NETWORK} trains on faces; pass --faces, or name other networks with --network")
    for network in time_weights:
        _check_existing_weights(source, output_directory, network)

    total_weight = sum(time_weights.values())
    start_fraction = 0.0
    for network, time_weight in time_weights.items():
        fraction = time_weight / total_weight
        training_fraction = fraction * (1 - _QUANTIZATION_FRACTION)
        run_directory = output_directory / ".runs" / network
        if not (output_directory / get_weights_file_name(network)).exists():
            is_dependency_retrained = network == FACE_NETWORK and IMAGE_NETWORK in time_weights
            train(
                network,
                panel=output_directory if is_dependency_retrained else source,
                data=data,
                output=output_directory,
                init=source.get_weights_path(network),
                settings=settings,
                minutes=minutes * training_fraction,
                run=run_directory / "float",
                on_progress=partial(_report_progress, on_progress, network, start_fraction, training_fraction),
            )
        start_fraction += training_fraction
        if not Panel.open(output_directory).is_quantized(network):
            quantization_fraction = fraction - training_fraction
            quantize_weights(
                network,
                panel=output_directory,
                data=data,
                minutes=minutes * quantization_fraction,
                run=run_directory / "int8",
                on_progress=partial(_report_progress, on_progress, network, start_fraction, quantization_fraction),
            )
        start_fraction += fraction - training_fraction
    return [output_directory / get_weights_file_name(network) for network in time_weights]


def _select_networks(panel: Panel, networks: Sequence[str]) -> dict[str, int]:
    """Return the time weight of each of `networks`, or else of each of the panel's, in the order of training."""
    for network in networks or ([] if _TIME_WEIGHTS.keys() & panel.networks else [IMAGE_NETWORK]):
        panel.check_network(network)
    weights = {**_TIME_WEIGHTS, **{name: _TIME_WEIGHTS.get(name, _TIME_WEIGHTS[IMAGE_NETWORK]) for name in networks}}
    return {name: weight for name, weight in weights.items() if name in (networks or panel.networks)}


def _check_existing_weights(source: Panel, output_directory: Path, network: str) -> None:
    """Raise `OutputError` if the output has weights of `network` that were not trained from those of `source`."""
    path = output_directory / get_weights_file_name(network)
    if path.exists():
        run = Panel.open(output_directory).read_weights_header(network).training
        if run is None or run.start != source.read_weights_header(network).sha256:
            raise OutputError(f"{path} exists and was not trained from panel {source.name}; pass a new directory as -o")


def _report_progress(
    on_progress: ProgressCallback | None, network: str, start: float, length: float, progress: float, status: str
) -> None:
    if on_progress:
        on_progress(start + length * progress, f"{network}, {status}")
