"""`adapt` from end to end, its choices, and its checks of the arguments."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from skimage import data

import underglass
from underglass.artifacts.licences import RESEARCH_ONLY
from underglass.data.pairs import Pair
from underglass.imaging.color.transfer import convert_transfer
from underglass.model.physics.panel_model import PanelModel
from underglass.tests.calibration.test_flare_fit import simulate_pair
from underglass.tests.helpers import save_image
from underglass.tests.workflows.adapt_helpers import add_recipe_settings, create_interrupter, use_fixed_steps
from underglass.workflows.adaptation import auto_config, stages
from underglass.workflows.adaptation.stages import AdaptationStages, run_or_restart


@pytest.mark.slow
def test_interrupted_run_resumes_to_a_verified_panel(pairs, validation_pairs, tmp_path, run_cli, monkeypatch):
    calls = use_fixed_steps(monkeypatch)
    # So short a run is close to the agreement threshold, below which it is quantized again. That has its own test.
    add_recipe_settings(monkeypatch, "quantize.clipping_error_weight=1000")
    shutil.copytree(pairs / "LQ", "swapped/GT")
    shutil.copytree(pairs / "HQ", "swapped/Input")
    (tmp_path / "swapped/GT/<b>.png").touch()
    output = tmp_path / "mine"
    command = ("adapt", "swapped", "-o", "mine", "--network", "preview", "--validation", validation_pairs)

    interrupt = create_interrupter("training preview, step 3")
    with pytest.raises(KeyboardInterrupt):
        underglass.adapt("swapped", "mine", networks="preview", validation=validation_pairs, on_progress=interrupt)
    assert [path.name for path in output.iterdir()] == [".adapt"]
    run_cli(*command, "--minutes", 5).assert_error("unfinished", "--minutes")
    result = json.loads(run_cli(*command, "--json").stdout)

    assert calls == ["calibrate", "train", "train", "quantize_weights"]
    assert (result["encoding"], result["source"], result["held_out"]) == ("linear", "physics", ["chelsea"])
    (model,) = result["models"]
    score = underglass.evaluate(validation_pairs, panel="mine", network="preview").mean
    assert model["gain"] == pytest.approx(score.psnr - score.capture_psnr, abs=0.01)
    assert model["gain"] > 5
    assert not underglass.verify("mine/preview-int8.tflite").faults

    report = (output / "report.html").read_text()
    for expected in ("are swapped", "too few", "inherit", "&lt;b&gt;.png", f"{model['gain']:.2f} dB"):
        assert expected in report
    own_data, inherited_data = (output / "MODEL_CARD.md").read_text().split("## Inherited data")
    assert RESEARCH_ONLY in own_data
    assert '3 real pairs from "swapped"' in own_data
    assert "UDC 2020" in inherited_data
    assert "UDC 2020" not in own_data
    assert not (output / ".adapt").exists()
    run_cli(*command).assert_error("exists", "--overwrite")


@pytest.fixture(scope="module")
def compared_sources(pairs, tmp_path_factory):
    """The result of a run from scratch in which the trial on the degradation network gets the most steps."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_fixed_steps(monkeypatch, lambda options: 12 if options["output"].name in ("dmnet", "from-dmnet") else 1)
        monkeypatch.setattr(auto_config, "MIN_GOOD_FIT_PSNR", 99)
        # Quantization and export take most of the time, and do not depend on the source.
        monkeypatch.setattr(AdaptationStages, "_quantize_network", lambda *_: None)
        monkeypatch.setattr(AdaptationStages, "_export_and_verify", AdaptationStages._score_float_network)
        output = tmp_path_factory.mktemp("sources") / "mine"
        options = {"networks": ["preview"], "encoding": "linear", "from_scratch": True, "licences": ["Ours."]}
        return underglass.adapt(pairs, output, **options)


@pytest.mark.slow
def test_source_with_the_best_trial_is_trained_on(compared_sources):
    result = compared_sources
    assert (len(result.fitted), len(result.held_out)) == (2, 1)
    assert result.trials["dmnet"] > max(result.trials["real"], result.trials["physics"])
    assert result.source == "dmnet"
    panel = underglass.Panel.open(result.panel)
    run = panel.read_weights_header("preview").training
    assert run.data.networks == {"dmnet": panel.read_weights_header("dmnet").sha256}
    assert list(run.data.pairs) == result.fitted


@pytest.mark.slow
def test_training_from_scratch_inherits_no_terms(compared_sources):
    result = compared_sources
    assert result.start == "generic"
    assert result.licences == ["Ours."]
    first_run = underglass.Panel.open(result.panel).read_weights_header("preview").list_runs("training")[0]
    assert (first_run.start, first_run.panel) == (None, "")
    own_data, inherited_data = (result.panel / "MODEL_CARD.md").read_text().split("## Inherited data")
    assert "research" not in own_data + inherited_data
    assert "procedural panels" in inherited_data


@pytest.mark.slow
def test_photo_continues_the_adapted_preview_and_both_use_the_references(pairs, tmp_path, monkeypatch):
    use_fixed_steps(monkeypatch, training_steps=1, calibration_steps=2)
    monkeypatch.setattr(auto_config, "MIN_GOOD_FIT_PSNR", 0)
    monkeypatch.setattr(stages, "mark_if_harmful", lambda model, _: model)
    monkeypatch.setattr(AdaptationStages, "_quantize_network", lambda *_: None)
    monkeypatch.setattr(AdaptationStages, "_export_and_verify", AdaptationStages._score_float_network)
    result = underglass.adapt(pairs, tmp_path / "mine", references=pairs / "HQ", encoding="linear", from_scratch=True)
    assert [model.network for model in result.models] == ["photo", "preview"]
    photo, preview = map(underglass.Panel.open(result.panel).read_weights_header, ("photo", "preview"))
    assert photo.training.start == preview.sha256
    assert photo.training.data.references == preview.training.data.references == 3


def test_references_of_another_size_are_rejected_before_anything_is_written(pairs, run_cli, tmp_path):
    save_image(tmp_path / "frames/small.png", data.coffee()[:40, :48])
    run_cli("adapt", pairs, "-o", "mine", "--references", "frames").assert_error("small.png is 48x40", "--clean")
    assert not (tmp_path / "mine").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["toled", "poled"])
def test_closest_shipped_panel_is_found(name):
    scene = np.asarray(Image.fromarray(data.coffee()).resize((1024, 512)))
    dimmed_capture = (0.8 * underglass.Simulator(name)(scene)).astype(np.uint8)
    pairs = [Pair("", dimmed_capture, scene)]
    assert auto_config.find_closest_weights(underglass.Panel.open(name), pairs) == name


@pytest.mark.slow
def test_generic_weights_are_closest_to_an_srgb_panel_with_flare(tmp_path):
    linear_pair = simulate_pair(2)
    images = (convert_transfer(image, "linear", "srgb") for image in (linear_pair.capture, linear_pair.reference))
    pairs = [Pair("", *images)]
    PanelModel(pairs[0].size, "srgb").write_file(tmp_path, {})
    assert auto_config.find_closest_weights(underglass.Panel.open(tmp_path), pairs) == "generic"


@pytest.mark.slow
def test_run_does_not_resume_on_other_clean_images(pairs, tmp_path, run_cli):
    save_image(tmp_path / "clean/scene.png", data.coffee()[:64, :64])
    with pytest.raises(KeyboardInterrupt):
        underglass.adapt(pairs, "mine", clean="clean", on_progress=create_interrupter())
    save_image(tmp_path / "clean/scene.png", data.chelsea()[:64, :64])
    run_cli("adapt", pairs, "-o", "mine", "--clean", "clean").assert_error("unfinished", "images of --clean")


@pytest.mark.slow
def test_stage_restarts_if_an_upgrade_changed_its_recipe(calibrated_panel, recipe, pairs, tmp_path):
    def train_network(**options):
        training_data = underglass.Data(pairs=pairs)
        output = tmp_path / "mine"
        return underglass.train(recipe, panel=calibrated_panel, data=training_data, output=output, steps=2, **options)

    with pytest.raises(KeyboardInterrupt):
        train_network(run=tmp_path / "run", settings=["seed=1"], on_progress=create_interrupter())
    assert run_or_restart(train_network, tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("option", "value", "expected_substring"),
    [
        ("--network", "rdunet", "photo and preview"),
        ("--network", "dgformer", "--faces"),
        ("--clean", "missing", "missing"),
        ("--minutes", "nan", "minutes"),
    ],
)
def test_invalid_option_is_rejected_before_anything_is_written(
    pairs, run_cli, tmp_path, option, value, expected_substring
):
    run_cli("adapt", pairs, "-o", "mine", option, value).assert_error(expected_substring)
    assert not (tmp_path / "mine").exists()


def test_unusable_pairs_are_rejected_before_anything_is_written(pairs, run_cli, tmp_path):
    run_cli("adapt", "missing", "-o", "mine").assert_error("missing", "no such directory")
    for side in ("LQ", "HQ"):
        shutil.copytree(pairs / "HQ", tmp_path / "same" / side)
    run_cli("adapt", "same", "-o", "mine").assert_error("no usable pair", "are identical")
    assert not (tmp_path / "mine").exists()


def test_output_with_weights_of_other_networks_is_rejected(pairs, toled_copy, run_cli):
    run_cli("adapt", pairs, "-o", toled_copy, "--overwrite").assert_error("new directory")
