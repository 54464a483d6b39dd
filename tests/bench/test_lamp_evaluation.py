"""`eval` scores the surroundings of lamps separately."""

import json

import numpy as np
import pytest

from underglass.tests.helpers import save_image


@pytest.mark.slow
def test_eval_reports_the_psnr_at_lamps_only_for_pairs_that_have_one(tmp_path, run_cli):
    for name, peak in (("lamp", 255), ("plain", 200)):
        reference = np.full((128, 256, 3), 100, np.uint8)
        reference[64, 50] = peak
        capture = reference.copy()
        capture[:, :128] -= 10
        save_image(tmp_path / "pairs" / "HQ" / f"{name}.png", reference)
        save_image(tmp_path / "pairs" / "LQ" / f"{name}.png", capture)
    arguments = ("eval", "pairs", "--panel", "toled", "--network", "preview", "--window", "0,0")
    report = json.loads(run_cli(*arguments, "--json").stdout)
    with_lamp, without_lamp = report["pictures"]
    assert with_lamp["capture_lamp_psnr"] == pytest.approx(20 * np.log10(255 / 10))
    assert without_lamp["lamp_psnr"] is None
    assert report["mean"]["lamp_psnr"] == with_lamp["lamp_psnr"] != with_lamp["psnr"]
    assert "lamps" in run_cli(*arguments).stdout
