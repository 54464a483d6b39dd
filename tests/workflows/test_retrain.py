"""Retraining all networks of a panel."""

import pytest

from underglass import Panel

SETTINGS = ["--set", "data.batch_megapixels=0.02", "--set", "quantize.calibration_batch_count=4"]


def test_retraining_continues_from_the_weights_and_resumes(trained_panel, pairs, run_cli, tmp_path):
    arguments = ["retrain", "--panel", trained_panel.directory, "--pairs", pairs, "-o", "new", "--minutes", "0.01"]
    assert run_cli(*arguments, *SETTINGS, "--no-pack").exit_code == 0
    header = Panel.open(tmp_path / "new").read_weights_header("preview")
    initial_header = trained_panel.read_weights_header("preview")
    assert header.is_quantized
    assert header.config == initial_header.config
    assert header.training.start == initial_header.sha256
    assert header.training.recipe["budget"]["minutes"] + header.quantization.recipe["budget"]["minutes"] == (
        pytest.approx(0.01)
    )

    assert run_cli(*arguments, *SETTINGS, "--no-pack").exit_code == 0
    assert Panel.open(tmp_path / "new").read_weights_header("preview").sha256 == header.sha256


def test_weights_of_another_origin_are_not_taken_as_results(toled_copy, pairs, run_cli):
    result = run_cli("retrain", "--panel", "toled", "--pairs", pairs, "-o", toled_copy, "--network", "photo")
    result.assert_error("photo.safetensors", "new directory")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [([], "--faces"), (["--network", "other"], "no network 'other'"), (["--minutes", "0"], "minutes")],
)
def test_invalid_arguments_are_rejected_before_any_training(arguments, expected_text, pairs, run_cli, tmp_path):
    run_cli("retrain", "--panel", "toled", "--pairs", pairs, "-o", "new", *arguments).assert_error(expected_text)
    assert not (tmp_path / "new").exists()
