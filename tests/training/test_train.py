"""Training from the command line and the API: results, logs, budgets, several processes and rejected input."""

import json
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import underglass
from underglass.artifacts import safetensors_io
from underglass.data.pairs import PairSet


def get_capture_psnr(panel):
    """Return the PSNR of the unrestored validation capture."""
    return panel.model_header.fit.unseen[0].reference


@pytest.mark.slow
def test_training_on_simulated_pairs_restores_a_validation_capture(trained_panel):
    record = trained_panel.read_weights_header("preview").training
    assert record.steps == 150
    assert record.scores["unseen"] > get_capture_psnr(trained_panel) + 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "expected_text", ["one camera behind one display panel", "Ours.", "scikit-image", "--steps 150"]
)
def test_model_card_describes_the_run(trained_panel, expected_text):
    assert expected_text in (trained_panel.directory / "MODEL_CARD.md").read_text()


@pytest.mark.slow
def test_tensorboard_log_has_the_loss_and_the_validation_scores(trained_panel):
    events = EventAccumulator(str(trained_panel.directory.parent / "run" / "logs")).Reload()
    scores = [event.value for event in events.Scalars("psnr/unseen")]
    assert len(events.Scalars("loss")) > 5
    assert scores[-1] > scores[0]


@pytest.mark.slow
def test_two_processes_share_one_run(calibrated_panel, recipe, pairs, tmp_path, run_cli):
    arguments = ["train", recipe, "--panel", calibrated_panel.directory, "--pairs", pairs, "--steps", "20", "--json"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "underglass"]
    record = json.loads(subprocess.check_output([*launcher, *arguments, "-o", "distributed"]))
    assert record["device"] == "2 x CPU"
    assert record["steps"] == 20

    def read_head_weight(directory_name):
        tensors, _ = safetensors_io.read_file(tmp_path / directory_name / "preview.safetensors", "weights")
        return tensors["head.weight"]

    # The first process draws the batches of a single one, so any difference comes from the second one's gradients.
    assert run_cli(*arguments, "-o", "single").exit_code == 0
    difference = read_head_weight("distributed") - read_head_weight("single")
    assert 0.1 < np.linalg.norm(difference) / np.linalg.norm(read_head_weight("single")) < 1.2


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["precision=bf16", "loss=l1"])
def test_budget_in_minutes_ends_a_run_from_initial_weights(trained_panel, recipe, pairs, run_cli, setting):
    arguments = ["train", recipe, "--panel", trained_panel.directory, "--clean", pairs / "HQ", "-o", "tuned", "--json"]
    arguments += ["--init", trained_panel.get_weights_path("preview"), "--minutes", 0.02]
    arguments += ["--set", setting, "--set", "optimizer.name=adamw", "--set", "optimizer.learning_rate=1e-5"]
    record = json.loads(run_cli(*arguments).stdout)
    initial_scores = trained_panel.read_weights_header("preview").training.scores
    assert record["steps"] >= 1
    assert record["seconds"] >= 1.2
    assert record["scores"]["simulated"] == pytest.approx(initial_scores["simulated"], abs=1)


@pytest.mark.slow
class TestDegradationNetwork:
    @pytest.fixture(scope="class")
    @staticmethod
    def dmnet_panel(calibrated_panel, pairs, tmp_path_factory):
        """A panel with a small `dmnet`, trained in both of its stages."""
        root = tmp_path_factory.mktemp("dmnet")
        settings = ["data.batch_megapixels=0.02", "config.widths=[16,16,16,16,16]"]
        options = {"data": underglass.Data(pairs=pairs), "run": root / "run"}
        weights_path = underglass.train(
            "dmnet", panel=calibrated_panel, output=root / "panel", settings=settings, steps=200, **options
        )
        settings.append("auxiliary_loss.perceptual_weight=0")
        underglass.train(
            "dmnet-real", panel=root / "panel", init=weights_path, settings=settings, steps=3, overwrite=True, **options
        )
        return underglass.Panel.open(root / "panel")

    def test_model_card_has_the_command_of_the_second_stage(self, dmnet_panel):
        expected = 'train dmnet-real --panel "$NEW_PANEL" --init "$INITIAL_PANEL"/dmnet.safetensors'
        assert expected in (dmnet_panel.directory / "MODEL_CARD.md").read_text()

    def test_captures_match_the_real_ones(self, dmnet_panel, validation_pairs, run_cli):
        result = run_cli("eval", validation_pairs, "--panel", dmnet_panel.directory, "--network", "dmnet", "--json")
        mean_score = json.loads(result.stdout)[-1]
        assert mean_score["low_pass"] > 33
        assert 0.8 < mean_score["physics_noise"] < 1.25

    def test_noise_has_the_strength_of_the_panel_model(self, dmnet_panel, validation_pairs):
        (pair,) = PairSet(validation_pairs)

        def measure_noise(method):
            simulator = underglass.Simulator(dmnet_panel, method=method)
            return np.std(simulator(pair.reference, seed=0) - simulator(pair.reference, seed=1).astype(int))

        assert measure_noise("dmnet") == pytest.approx(measure_noise("physics"), rel=0.25)

    def test_restore_rejects_it(self, dmnet_panel, validation_pairs, run_cli):
        options = "--panel", dmnet_panel.directory, "--network", "dmnet", "-o", "out"
        run_cli("restore", validation_pairs / "LQ", *options).assert_error("synthesize")

    def test_restorer_learns_from_its_captures_alone(self, dmnet_panel, recipe, pairs, validation_pairs, run_cli):
        arguments = ["train", recipe, "--panel", dmnet_panel.directory, "-o", "restorer", "--steps", 60, "--json"]
        arguments += ["--pairs", pairs, "--validation", validation_pairs]
        arguments += ["--set", "data.degradation_model=dmnet", "--set", "data.real_pair_probability=0"]
        record = json.loads(run_cli(*arguments).stdout)
        assert record["scores"]["unseen"] > get_capture_psnr(dmnet_panel) + 4


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected_text"), [("preview", "data.degradation_model"), ("absent", "no network")])
def test_degradation_model_must_be_a_degradation_network_of_the_panel(
    trained_panel, recipe, pairs, run_cli, name, expected_text
):
    arguments = "train", recipe, "--panel", trained_panel.directory, "--pairs", pairs, "-o", "mine"
    run_cli(*arguments, "--set", f"data.degradation_model={name}").assert_error(name, expected_text)


@pytest.mark.parametrize(("recipe_name", "expected_flag"), [("preview", "--clean"), ("dgformer", "--faces")])
def test_missing_training_data_is_reported(run_cli, recipe_name, expected_flag):
    run_cli("train", recipe_name, "--panel", "toled", "-o", "mine").assert_error(expected_flag)


def test_shipped_panel_is_not_written_to(pairs, run_cli):
    run_cli("train", "photo", "--panel", "toled", "--clean", pairs, "--overwrite").assert_error("shipped", "-o")
