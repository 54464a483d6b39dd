"""The HTML report of an adaptation, rendered from `report.html`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...artifacts.licences import RESEARCH_ONLY, describe_stated_scope, format_licences
from ...artifacts.lineage import Dataset, get_inherited_licences
from ...artifacts.panel import GENERIC_WEIGHTS, Panel
from ...artifacts.roles import VIDEO_NETWORK
from ...bench.quality.restoration import ImageScore
from ...calibration.calibrate import FIGURE_FILE
from ...data.pairs import Pair
from ...export.reports.html import encode_data_url, write_html_page
from ...imaging.color.transfer import convert_transfer
from ...imaging.image_io import read_image
from ...runtime.restorer import Restorer
from .result import REPORT_FILE, AdaptationResult, AdaptedModel
from .scoring import FloatNetwork

_GENERATOR = "underglass adaptation report"
_FAILURE_GENERATOR = f"{_GENERATOR}, nothing installed"
_GENERATOR_SEARCH_BYTES = 200
"""The page's `generator` meta tag lies within this prefix."""


@dataclass(frozen=True)
class _Example:
    """One pair that the report shows, with each image as a data URL."""

    model: AdaptedModel
    score: ImageScore
    capture_url: str
    restored_url: str
    reference_url: str


def describe_terms(panel: Panel, licences: Sequence[str], start: str, datasets: Sequence[Dataset]) -> str:
    """Return a paragraph on the terms of adapted weights, their origin, and what the user's own licence covers.

    Args:
        panel: The adapted panel.
        licences: The effective terms of the weights.
        start: `GENERIC_WEIGHTS` or the shipped panel whose weights were fine-tuned.
        datasets: The data that the weights were trained on.
    """
    sentences = [f"Licence of the weights: {format_licences(licences)}"]
    pair_licences = get_inherited_licences(datasets)
    if pair_licences:
        sentences.append("They inherit the terms of the simulated pairs, also with --from-scratch.")
    if start != GENERIC_WEIGHTS:
        remedy = "" if RESEARCH_ONLY in pair_licences else ", which --from-scratch avoids"
        sentences.append(f"They inherit the research licence of {start}'s weights{remedy}.")
    elif not pair_licences:
        sentences.append("They started from the generic weights, which no dataset's licence binds.")
    stated_licences = panel.model_header.get_calibration_record().licences
    if scope := describe_stated_scope(stated_licences, panel.model_header.licences, licences):
        sentences.append(scope)
    return " ".join(sentences)


def is_failure_report(path: Path) -> bool:
    """Return whether `path` is the report of a run that installed nothing, which needs no --overwrite to replace."""
    if path.suffix != ".html" or not path.is_file():
        return False
    return _FAILURE_GENERATOR.encode() in path.read_bytes()[:_GENERATOR_SEARCH_BYTES]


def write_adaptation_report(result: AdaptationResult, panel: Panel, scored_pairs: Sequence[Pair]) -> None:
    """Write `report.html` into a panel directory.

    Args:
        result: What to report.
        panel: The adapted panel, with the files of all of `result.models`.
        scored_pairs: The pairs of each model's `pictures`, in the same order.
    """
    write_html_page(
        panel.directory / REPORT_FILE,
        "workflows/adaptation/report.html",
        title=panel.name,
        generator=_GENERATOR if result.installed_networks else _FAILURE_GENERATOR,
        image_size=panel.sensor,
        result=result,
        examples=_build_examples(result.models, panel, scored_pairs),
        calibration_url=encode_data_url(read_image(panel.directory / FIGURE_FILE).pixels),
        trial_network=VIDEO_NETWORK,
    )


def _build_examples(models: Sequence[AdaptedModel], panel: Panel, scored_pairs: Sequence[Pair]) -> list[_Example]:
    """Return the pairs with the lowest, median and highest gain, for the first model that failed or else the first."""
    model = next((model for model in models if model.faults), models[0])
    order = np.argsort([score.psnr - score.capture_psnr for score in model.pictures])
    indices = list(dict.fromkeys(order[[0, len(order) // 2, -1]]))
    restored_images = _restore_captures(panel, model, [scored_pairs[index] for index in indices])
    examples = []
    for index, restored in zip(indices, restored_images, strict=True):
        images = (scored_pairs[index].capture, restored, scored_pairs[index].reference)
        urls = [encode_data_url(convert_transfer(pixels, panel.encoding, "srgb")) for pixels in images]
        examples.append(_Example(model, model.pictures[index], *urls))
    return examples


def _restore_captures(panel: Panel, model: AdaptedModel, pairs: Sequence[Pair]) -> list[np.ndarray]:
    if model.precision == "float":
        network = FloatNetwork(panel, model.network)
        return [network.restore_capture(pair) for pair in pairs]
    restorer = Restorer(panel, network=model.network, faces=False)
    return [restorer(pair.capture) for pair in pairs]
