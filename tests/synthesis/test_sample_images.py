"""The cache of simulated sample pairs."""

import shutil

from underglass import Panel
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.model.physics.panel_model import PanelModel
from underglass.synthesis.sample_images import simulate_sample_pairs

SENSOR = Size(96, 64)


def simulate_pairs(panel_directory):
    return simulate_sample_pairs(Panel.open(panel_directory), resolve_sensor_roi(SENSOR, SENSOR))


def test_copies_of_a_panel_share_cached_pairs_and_another_encoding_does_not(tmp_path):
    for encoding in ("linear", "srgb"):
        (tmp_path / encoding).mkdir()
        PanelModel(SENSOR, encoding).write_file(tmp_path / encoding, {"licences": []})
    pairs = simulate_pairs(tmp_path / "linear")
    assert [pair.size for pair in pairs] == [SENSOR, SENSOR]
    assert simulate_pairs(shutil.copytree(tmp_path / "linear", tmp_path / "copy")) is pairs
    assert simulate_pairs(tmp_path / "srgb") is not pairs
