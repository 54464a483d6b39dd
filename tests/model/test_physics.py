"""The physical panel model: its convolutions against SciPy's, and its file format."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import fftconvolve

from underglass.artifacts import safetensors_io
from underglass.artifacts.panel import Panel
from underglass.core.geometry import Size
from underglass.model.physics.optics import Optics
from underglass.model.physics.panel_model import PanelModel

sensor_sizes = st.builds(Size, st.integers(64, 300), st.integers(64, 300))


def build_random_optics(sensor):
    torch.manual_seed(sensor.width)
    optics = Optics(sensor).requires_grad_(False)
    for parameter in (optics.core_slopes, optics.colour, optics.far_colour, *optics.lobes.parameters()):
        parameter.normal_(std=0.3)
    return optics


def sample_scene(sensor, margin):
    return torch.rand(1, 3, sensor.height + 2 * margin, sensor.width + 2 * margin)


def crop_margin(plane, margin):
    return plane[margin:-margin, margin:-margin]


@settings(max_examples=8)
@given(sensor_sizes)
def test_core_psf_convolution_matches_scipy(sensor):
    optics = build_random_optics(sensor)
    scene = sample_scene(sensor, optics.margin)
    core_psf = optics.compute_core_psf().numpy()
    expected_green = sum(fftconvolve(scene[0, channel], core_psf[1, channel], "same") for channel in range(3))
    actual_green = optics.build_psf_operator(sensor).apply_core_psf(scene)[0, 1]
    np.testing.assert_allclose(actual_green, crop_margin(expected_green, optics.margin), atol=1e-3)


@settings(max_examples=8)
@given(sensor_sizes)
def test_far_psf_convolution_matches_scipy_with_a_lit_and_a_dark_margin(sensor):
    optics = build_random_optics(sensor)
    margin = optics.margin
    scene = sample_scene(sensor, margin)
    operator = optics.build_psf_operator(sensor)
    blue_psf = optics.compute_far_psf()[2].numpy()
    with_lit_margin = np.tensordot(optics.far_colour[2].numpy(), scene[0].numpy(), 1)
    with_dark_margin = np.pad(crop_margin(with_lit_margin, margin), margin)
    for extent_offset, source in ((9, with_lit_margin), (-9, with_dark_margin)):
        expected_blue = crop_margin(fftconvolve(source, blue_psf, "same"), margin)
        actual_blue = operator.apply_far_psf(scene, extent_offset)[0, 2]
        np.testing.assert_allclose(actual_blue, expected_blue, rtol=1e-2, atol=1e-2)


@settings(max_examples=8)
@given(sensor_sizes)
def test_far_psf_is_non_negative_and_point_symmetric(sensor):
    far_psf = build_random_optics(sensor).compute_far_psf().numpy()
    assert far_psf.min() >= 0
    np.testing.assert_allclose(far_psf, far_psf[:, ::-1, ::-1], atol=1e-6)


def test_stored_flat_field_is_the_image_of_a_uniform_scene_under_core_shading(tmp_path):
    sensor = Size(128, 64)
    model = PanelModel(sensor, "linear").requires_grad_(False)
    model.optics.core_shading.copy_(torch.linspace(-0.3, 0.3, 33))
    model.optics.reach.fill_(9)
    for name, lobe in model.optics.lobes.items():
        lobe.log_light.fill_(1 if name == "near" else -30)
    model.write_file(tmp_path, {"licences": []})
    camera = model.build_camera()
    image = camera.apply_psf(camera.pad_scene(torch.ones(1, 3, 64, 128)))

    # Only the middle columns receive all the light of the near lobe.
    expected = image[0, :, 32, 48:80] / (1 + np.e)
    actual = Panel.open(tmp_path).flat_field.gain[:, 8, 194:322:4]
    assert expected[0, -1] > 1.03 * expected[0, 0]
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("format_version", [1, 3])
def test_panel_model_in_an_earlier_format_loads_with_the_same_output(tmp_path, monkeypatch, format_version):
    torch.manual_seed(0)
    model = PanelModel(Size(1024, 128), "linear", margin=32).requires_grad_(False)
    for lobe in model.optics.lobes.values():
        lobe.log_light.normal_(-3, 0.3)
    model.write_file(tmp_path, {"licences": []})
    path = tmp_path / "panel.safetensors"
    tensors, header = safetensors_io.read_file(path, "panel model")
    del tensors["optics.core_shading"]
    if format_version == 1:
        del tensors["optics.far_colour"]
        del header["margin"]
    with monkeypatch.context() as patch:
        patch.setitem(safetensors_io.FORMAT_VERSIONS, "panel model", format_version)
        safetensors_io.write_file(path, "panel model", tensors, header)

    image = torch.rand(1, 3, 128, 1024)
    original = model.build_camera()
    loaded = PanelModel.from_panel(Panel.open(tmp_path)).build_camera()
    assert torch.equal(loaded.apply_psf(loaded.pad_scene(image)), original.apply_psf(original.pad_scene(image)))
