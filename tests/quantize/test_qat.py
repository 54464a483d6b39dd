"""The `quantize` command, from float weights to the INT8 file."""

import json

import pytest

import underglass


@pytest.mark.slow
def test_float_weights_must_be_quantized_before_use(trained_panel, validation_pairs, run_cli):
    result = run_cli("eval", validation_pairs, "--panel", trained_panel.directory, "--network", "preview")
    result.assert_error("underglass quantize")


@pytest.mark.slow
def test_quantize_writes_a_file_that_scores_as_simulated(trained_panel, pairs, validation_pairs, tmp_path, run_cli):
    arguments = ["quantize", "--panel", trained_panel.directory, "--network", "preview", "-o", "int8", "--steps", 40]
    record = json.loads(run_cli(*arguments, "--pairs", pairs, "--validation", validation_pairs, "--json").stdout)
    psnr = underglass.evaluate(validation_pairs, panel=tmp_path / "int8", network="preview").mean.psnr
    assert psnr == pytest.approx(record["scores"]["unseen"], abs=0.03)
    assert psnr > record["float_scores"]["unseen"] - 0.25
    assert f"| {psnr:.2f} |" in (tmp_path / "int8" / "MODEL_CARD.md").read_text()
    (backup_path,) = (tmp_path / "runs").rglob("before-*")
    assert backup_path.read_bytes() == trained_panel.get_weights_path("preview").read_bytes()


def test_quantized_weights_are_replaced_only_with_overwrite(toled_copy, pairs, run_cli):
    result = run_cli("quantize", "--panel", toled_copy, "--network", "preview", "--pairs", pairs)
    result.assert_error("already quantized", "--overwrite")
