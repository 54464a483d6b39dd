"""Pack a panel directory: write the INT8 files that `restore` runs and export reuses, and record their scores."""

from collections.abc import Sequence
from dataclasses import asdict

from ..artifacts.model_card import read_scores, write_model_card, write_scores
from ..artifacts.panel import Panel, PanelLike
from ..core.errors import PanelError
from ..core.files import ensure_list
from ..data.pairs import PairSource
from ..training.output_directory import resolve_output_directory
from .conversion.builder import create_metadata
from .conversion.source import ExportSource
from .exporter import write_verified_file
from .formats import TFLITE
from .verification.inputs import SIMULATED_PAIR_SETS, load_verification_pairs
from .verification.reference import FloatReference
from .verification.results import Verification


def pack_panel(
    panel: PanelLike,
    *,
    networks: Sequence[str] = (),
    pairs: PairSource | None = None,
    validation: PairSource | None = None,
    white: float | None = None,
) -> list[Verification]:
    """Export a panel's networks as INT8 files into its own directory, verify them, and update its model card.

    Args:
        panel: A panel directory or a `Panel`.
        networks: The networks to pack, by default all that the panel has.
        pairs: The training pairs, which are scored as the set "fitted". Simulated captures are always scored.
        validation: The validation pairs, which are scored as the set "unseen".
        white: The white level of 16-bit and .npy files among the pairs.

    Returns:
        One result per network. A file whose result has `faults` is not written.

    Raises:
        PanelError: The panel has no networks, or a network has no weights or no INT8 ranges.
    """
    opened_panel = Panel.open(panel)
    # This rejects a shipped panel that is given by name.
    resolve_output_directory(panel, opened_panel, None)
    if not opened_panel.networks:
        raise PanelError(f"panel {opened_panel.name} has no networks to pack; run `underglass train` first")
    pair_sets = dict(SIMULATED_PAIR_SETS)
    for set_name, pair_source in (("fitted", pairs), ("unseen", validation)):
        if pair_source:
            pair_sets[set_name] = load_verification_pairs(pair_source, opened_panel, white)

    results = []
    for network_name in ensure_list(networks) or opened_panel.networks:
        source = ExportSource(opened_panel, network_name)
        path = opened_panel.get_int8_path(network_name)
        metadata = create_metadata(source, "int8")
        result = write_verified_file(TFLITE, path, FloatReference(source, pair_sets), metadata).result
        if not result.faults:
            _record_scores(opened_panel, result)
        results.append(result)
    return results


def _record_scores(panel: Panel, result: Verification) -> None:
    metadata = result.description
    scores = read_scores(panel)
    scores[metadata.network] = {
        "weights": metadata.weights_sha256,
        "rows": [asdict(metrics) for metrics in result.checks],
    }
    write_scores(panel, scores)
    write_model_card(panel)
