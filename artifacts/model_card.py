"""A panel's model card: its intended use, licence, data, scores and commands, as a Markdown page.

The page is rendered from `templates/model_card.md.jinja`, with the values that the panel's headers and `scores.json`
record. Text that users supplied is escaped, so that it cannot add markup.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from ..core.files import write_bytes
from ..core.markdown import escape_text, format_markdown_table
from .headers import PanelHeader, WeightsHeader
from .licences import describe_stated_scope, format_licences, resolve_licences, select_stated_licences
from .model_card_commands import format_reproduction_script
from .model_card_data import build_data_tables
from .panel import Panel
from .roles import VIDEO_NETWORK

MODEL_CARD_FILE = "MODEL_CARD.md"
SCORES_FILE = "scores.json"

_TEMPLATE_PATH = Path(__file__).parent / "templates" / "model_card.md.jinja"

_WeightsHeaders = Mapping[str, WeightsHeader]
_TableRows = list[tuple[object, ...]]


def read_scores(panel: Panel) -> dict[str, Any]:
    """Return the content of `panel`'s `scores.json`, or an empty dictionary if there is none.

    For each network it has `weights`, the hash of the weights that the INT8 file was exported from, and `rows`, that
    file's scores on each image set.
    """
    path = panel.directory / SCORES_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_scores(panel: Panel, scores: Mapping[str, Any]) -> None:
    """Replace `panel`'s `scores.json` by `scores`, which has the form that `read_scores` returns."""
    write_bytes(panel.directory / SCORES_FILE, json.dumps(scores, indent=1).encode() + b"\n")


def write_model_card(panel: Panel) -> None:
    """Write `MODEL_CARD.md` into `panel`'s directory, from the headers and scores that are there."""
    write_bytes(panel.directory / MODEL_CARD_FILE, render_model_card(panel).encode(errors="backslashreplace"))


def render_model_card(panel: Panel) -> str:
    """Return `panel`'s model card as Markdown."""
    headers = _sort_by_dependencies({network: panel.read_weights_header(network) for network in panel.networks})
    records = [panel.model_header.get_calibration_record()]
    records += [record for header in headers.values() for record in header.collect_data_records()]
    own_data, inherited_data = build_data_tables(panel.sha256, records)
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["escape_text"] = escape_text
    return environment.from_string(_TEMPLATE_PATH.read_text(encoding="utf-8")).render(
        format_table=format_markdown_table,
        panel=panel,
        purposes={network: header.purpose for network, header in headers.items()},
        video_network=VIDEO_NETWORK,
        licence_statements=_list_licence_statements(panel.model_header, headers),
        own_data=own_data,
        inherited_data=inherited_data,
        fit_rows=get_fit_rows(panel),
        training_rows=_list_training_rows(panel, headers),
        score_rows=_list_score_rows(panel, headers),
        face_rows=_list_face_rows(headers),
        script=format_reproduction_script(panel.model_header, headers),
    )


def get_fit_rows(panel: Panel) -> list[tuple[str, str, float, float, float]]:
    """Return a row for each of `panel`'s calibration pairs: its name, its use, and the three PSNRs of `FitScore`."""
    fit = panel.model_header.fit
    return [
        (score.pair, f"{use}, simulated" if score.simulated else use, score.reference, score.model, score.low_pass)
        for use, scores in (("fitted", fit.fitted), ("unseen", fit.unseen))
        for score in scores
    ]


def _sort_by_dependencies(headers: _WeightsHeaders) -> dict[str, WeightsHeader]:
    """Put each network after those that made inputs for its training, so that the commands run in their order."""

    def compute_depth(network: str, dependents: frozenset[str] = frozenset()) -> int:
        run = headers[network].training if network in headers else None
        if run is None or network in dependents:
            return 0
        return max((1 + compute_depth(name, dependents | {network}) for name in run.data.networks), default=0)

    return {network: headers[network] for network in sorted(headers, key=compute_depth)}


def _list_licence_statements(panel_header: PanelHeader, headers: _WeightsHeaders) -> list[str]:
    """Return each licence paragraph once. Unless all files have the same terms, each names the files it applies to."""
    stated_licences = panel_header.get_calibration_record().licences
    all_licences = [*panel_header.licences, *(text for header in headers.values() for text in header.licences)]
    scope = describe_stated_scope(stated_licences, panel_header.licences, resolve_licences(all_licences))
    scope_statements = [scope] if scope else []
    if all(header.licences == panel_header.licences for header in headers.values()):
        return [format_licences(panel_header.licences), *scope_statements]

    networks_by_paragraph: dict[str, list[str]] = defaultdict(list)
    for network, header in headers.items():
        for paragraph in _split_licences(header.licences):
            networks_by_paragraph[paragraph].append(network)
    is_panel_licence_in_scope = bool(scope) and panel_header.licences == stated_licences
    panel_paragraphs = [] if is_panel_licence_in_scope else _split_licences(panel_header.licences)

    statements = []
    for paragraph in dict.fromkeys([*networks_by_paragraph, *panel_paragraphs]):
        subjects = ["the panel model"] if paragraph in panel_paragraphs else []
        if networks := networks_by_paragraph.get(paragraph):
            subjects.append(f"the weights of {', '.join(networks)} and every file exported from them")
        statements.append(f"For {', and for '.join(subjects)}: {paragraph}")
    return [*statements, *scope_statements]


def _split_licences(licences: tuple[str, ...]) -> list[str]:
    """Underglass's own terms are a paragraph each, while users' licences are stated together."""
    if licences and not select_stated_licences(licences):
        return list(licences)
    return [format_licences(licences)]


def _list_training_rows(panel: Panel, headers: _WeightsHeaders) -> _TableRows:
    rows: _TableRows = []
    for network, header in headers.items():
        training_runs = header.list_runs("training")
        quantization_runs = header.list_runs("quantization")
        all_runs = training_runs + quantization_runs
        own_steps = sum(run.steps for run in training_runs if run.panel == panel.sha256)
        inherited_steps = sum(run.steps for run in training_runs) - own_steps
        quantization_steps = sum(run.steps for run in quantization_runs) if quantization_runs else "not quantized"
        minutes = sum(run.seconds for run in all_runs) / 60
        devices = ", ".join(dict.fromkeys(run.device for run in all_runs))
        rows.append((network, own_steps, inherited_steps, quantization_steps, minutes, devices))
    return rows


def _list_score_rows(panel: Panel, headers: _WeightsHeaders) -> _TableRows:
    """Return the INT8 files' scores, without those of weights that have since been replaced."""
    return [
        (network, row["pictures"], row["capture"], row["pytorch"], row["file"])
        for network, scores in read_scores(panel).items()
        if network in headers and scores["weights"] == headers[network].sha256
        for row in scores["rows"]
    ]


def _list_face_rows(headers: _WeightsHeaders) -> _TableRows:
    """Return each refining network's score on held-out faces, after that of its input."""
    return [
        (network, run.draft_scores["simulated"], run.scores["simulated"])
        for network, header in headers.items()
        if (run := header.quantization) and run.draft_scores and "simulated" in run.scores
    ]
