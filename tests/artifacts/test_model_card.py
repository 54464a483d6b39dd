"""The sections of a model card."""

import html
import shutil

import pytest
from markdown_it import MarkdownIt

import underglass
from underglass import Panel
from underglass.artifacts import safetensors_io
from underglass.artifacts.licences import RESEARCH_ONLY, UNKNOWN_TERMS
from underglass.artifacts.lineage import DataRecord, Dataset
from underglass.artifacts.model_card import MODEL_CARD_FILE, read_scores, render_model_card, write_scores
from underglass.artifacts.model_card_data import build_data_tables
from underglass.artifacts.panel import list_shipped_panels
from underglass.runtime.tflite.graph import read_model

FORMER_RESEARCH_ONLY = "Non-commercial research use only; see panels/LICENSE."


def update_header(directory, name, **changes):
    path = directory / f"{name}.safetensors"
    kind = "panel model" if name == "panel" else "weights"
    tensors, header = safetensors_io.read_file(path, kind)
    safetensors_io.write_file(path, kind, tensors, header | changes)


def keep_networks(directory, *networks):
    for network in set(Panel.open(directory).networks) - set(networks):
        (directory / f"{network}.safetensors").unlink()


def render_sections(directory):
    """Return the text of each section by its heading."""
    sections = render_model_card(Panel.open(directory)).split("\n## ")[1:]
    return {heading: text.strip() for heading, _, text in (section.partition("\n") for section in sections)}


@pytest.mark.parametrize("name", list_shipped_panels())
def test_shipped_card_is_up_to_date(name):
    panel = Panel.open(name)
    assert (panel.directory / MODEL_CARD_FILE).read_text("utf-8") == render_model_card(panel)


def test_card_without_networks_has_only_the_calibration(toled_copy):
    keep_networks(toled_copy)
    sections = render_sections(toled_copy)
    assert list(sections) == ["Intended use", "Licence", "Data of this panel", "Panel model", "Commands"]
    assert "The network" not in sections["Intended use"]
    assert sections["Commands"].count("\nunderglass ") == 1


def test_intended_use_describes_each_network():
    intended_use = render_sections("toled")["Intended use"]
    assert "rdunet restores Bayer raw" in intended_use
    assert "dmnet simulates" in intended_use
    assert intended_use.count("- The network") == 5


def test_face_scores_are_explained_only_with_a_face_network(toled_copy):
    assert "differs from the table above" in render_sections(toled_copy)["Scores"]
    keep_networks(toled_copy, "photo")
    scores = render_sections(toled_copy)["Scores"]
    assert "| photo | unseen |" in scores
    assert "refinement" not in scores


def test_face_scores_need_no_int8_file(toled_copy):
    (toled_copy / "scores.json").unlink()
    scores = render_sections(toled_copy)["Scores"]
    assert "| dgformer |" in scores
    assert "table above" not in scores


def test_scores_of_replaced_weights_are_omitted(toled_copy):
    panel = Panel.open(toled_copy)
    scores = read_scores(panel)
    scores["photo"]["weights"] = "the hash of other weights"
    write_scores(panel, scores)
    section = render_sections(toled_copy)["Scores"]
    assert "| preview |" in section
    assert "photo" not in section


def test_unquantized_network_has_no_quantize_command(toled_copy):
    keep_networks(toled_copy, "preview")
    update_header(toled_copy, "preview", quantization=None)
    sections = render_sections(toled_copy)
    assert "| not quantized |" in sections["Training"]
    assert "underglass train preview" in sections["Commands"]
    assert "underglass quantize" not in sections["Commands"]


def test_each_licence_paragraph_appears_once_with_its_files(toled_copy):
    keep_networks(toled_copy, "photo", "preview", "rdunet")
    update_header(toled_copy, "photo", licences=[RESEARCH_ONLY, UNKNOWN_TERMS])
    update_header(toled_copy, "rdunet", licences=[])
    exports = "and every file exported from them"
    assert render_sections(toled_copy)["Licence"].split("\n\n") == [
        f"For the panel model, and for the weights of photo, preview {exports}: {RESEARCH_ONLY}",
        f"For the weights of photo {exports}: {UNKNOWN_TERMS}",
        f"For the weights of rdunet {exports}: Not stated.",
    ]


def test_overridden_licence_is_stated_once_with_its_scope(toled_copy):
    update_header(toled_copy, "panel", licences=["MIT"], stated_licences=["MIT"])
    section = render_sections(toled_copy)["Licence"]
    assert section.count("MIT") == section.count(RESEARCH_ONLY) == 1
    assert '"MIT", then covers only the panel model' in section


def test_licences_that_cannot_be_ranked_apply_together(toled_copy):
    keep_networks(toled_copy)
    update_header(toled_copy, "panel", licences=["MIT", "CC0", "MIT"])
    assert render_sections(toled_copy)["Licence"] == 'All of these apply together: "MIT", "CC0".'


def test_former_licence_wording_is_read_as_the_current_terms(toled_copy):
    update_header(toled_copy, "preview", licences=["MIT", FORMER_RESEARCH_ONLY])
    panel = Panel.open(toled_copy)
    card = render_model_card(panel)
    assert panel.read_weights_header("preview").licences == (RESEARCH_ONLY,)
    assert read_model(panel.get_int8_path("preview"))[1].licences == (RESEARCH_ONLY,)
    assert "LICENSE" not in card
    assert card.count(RESEARCH_ONLY) == card.count("CID22") == card.count("Peterson") == 1


def test_overlapping_credits_are_listed_once():
    credits = [
        "Scenes: A (CC0). Faces, every sixth of: B et al. 2022 (CC BY).",
        "Scenes: A (CC0), C (CC0).",
        "Faces: B et al. 2022 (CC BY).",
        "Ann",
        "Anna",
    ]
    records = [DataRecord("own", "training", "photo", (Dataset("face", 1),), credit) for credit in credits]
    own_data, inherited_data = build_data_tables("own", records)
    assert own_data.credits == {1: "Scenes: A (CC0), C (CC0).", 2: "Faces: B et al. 2022 (CC BY).", 3: "Ann", 4: "Anna"}
    assert inherited_data.rows == []


@pytest.mark.slow
def test_card_contains_no_markup_from_users(pairs, recipe, tmp_path):
    markup = "<b>*x*[y](z)"
    for side in ("LQ", "HQ"):
        (tmp_path / markup / side).mkdir(parents=True)
        shutil.copy(pairs / side / "coffee.png", tmp_path / markup / side / f"{markup}.png")
    text = f"{markup}\n# heading \udcff"
    output = tmp_path / f"panel{markup}"
    underglass.calibrate(tmp_path / markup, output, encoding="linear", steps=0, credit=text, licences=[text])
    options = {"settings": ["seed=1 # <b>\n\n# heading"], "steps": 0, "run": tmp_path / "run"}
    underglass.train(recipe, panel=output, data=underglass.Data(pairs=pairs), **options)

    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    rendered = markdown.render((output / MODEL_CARD_FILE).read_text())
    assert rendered.count(html.escape(markup)) == 5
    assert rendered.count("<h1>") == 1
    for unexpected in ("<b>", "<em>x", "<a "):
        assert unexpected not in rendered
