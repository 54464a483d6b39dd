"""Sensors that are too large for full-frame steps on a CPU. The limits are lowered to the size of the test pairs."""

import pytest
import torch

import underglass
from underglass.calibration import calibrate, optics_fit
from underglass.model.physics.panel_model import PanelModel
from underglass.training.recipe import apply_settings, load_recipe
from underglass.workflows.adaptation.auto_config import build_recipe_settings


@pytest.mark.slow
def test_large_sensor_is_fitted_with_the_wide_psf_and_trained_on_windows_without_lamps(
    pairs, validation_pairs, tmp_path, monkeypatch
):
    monkeypatch.setattr(optics_fit, "_MAX_CPU_FRAME_PIXELS", 10_000)
    monkeypatch.setattr(optics_fit, "select_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(calibrate, "plot_panel_model", lambda *_: None)
    panel = underglass.calibrate(pairs, tmp_path, encoding="linear", validation=validation_pairs, steps=20)
    fit = panel.model_header.fit
    assert len(fit.fitted) == 2
    assert fit.unseen[0].model > fit.unseen[0].reference + 15
    optics = PanelModel.from_panel(panel).optics
    assert optics.flare is not None
    assert not optics.expects_lamps
    recipe = apply_settings(load_recipe("photo"), build_recipe_settings(panel, False))
    assert recipe.data.window_megapixels
    assert not recipe.auxiliary_loss.lamp_weight
