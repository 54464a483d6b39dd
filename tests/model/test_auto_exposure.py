"""The model of a camera's automatic exposure."""

import pytest
import torch

from underglass.artifacts import safetensors_io
from underglass.artifacts.panel import Panel
from underglass.core.geometry import Size
from underglass.model.physics.auto_exposure import fit_auto_exposure
from underglass.model.physics.panel_model import PanelModel

METERING_ERRORS = torch.tensor([-0.4, -0.2, 0.0, 0.1, 0.5])


def create_flare_model():
    model = PanelModel(Size(48, 40), "linear")
    model.optics.enable_flare()
    return model.requires_grad_(False)


def compute_center_intensity(model):
    camera = model.build_camera()
    return float(camera.apply_psf(camera.pad_scene(torch.full((1, 3, 40, 48), 0.2)))[..., 20, 24].mean())


@pytest.mark.parametrize(("strength", "offset"), [(0, 0), (0.8, -0.1)])
def test_fit_recovers_the_strength_and_the_offset(strength, offset):
    parameters = fit_auto_exposure(METERING_ERRORS, offset - strength * METERING_ERRORS)
    assert parameters.tolist() == pytest.approx([strength, offset], abs=0.03)


def test_three_pairs_give_a_locked_exposure():
    assert fit_auto_exposure(METERING_ERRORS[:3], -METERING_ERRORS[:3]).tolist() == [0, 0]


def test_full_strength_gives_a_capture_the_brightness_of_its_scene():
    model = create_flare_model()
    model.optics.level.fill_(0.5)
    model.optics.flare.log_light.fill_(-8)
    assert compute_center_intensity(model) == pytest.approx(0.1, rel=0.02)
    model.optics.flare.auto_exposure[0] = 1
    assert compute_center_intensity(model) == pytest.approx(0.2, rel=0.02)


def test_panel_model_of_format_3_has_a_locked_exposure(tmp_path, monkeypatch):
    create_flare_model().write_file(tmp_path, {"licences": []})
    path = tmp_path / "panel.safetensors"
    tensors, header = safetensors_io.read_file(path, "panel model")
    del tensors["optics.flare.auto_exposure"]
    with monkeypatch.context() as patch:
        patch.setitem(safetensors_io.FORMAT_VERSIONS, "panel model", 3)
        safetensors_io.write_file(path, "panel model", tensors, header)
    assert PanelModel.from_panel(Panel.open(tmp_path)).optics.flare.auto_exposure.tolist() == [0, 0]
