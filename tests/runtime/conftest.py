"""Fixtures for the tests of `runtime`."""

from functools import cache

import numpy as np
import pytest
from PIL import Image
from skimage import data

import underglass
from underglass.tests.runtime.sample_inputs import SENSOR


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Runs each test in its own empty directory, so that it can use relative paths."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def get_sensor_pair():
    """Maps a shipped panel's name to a full-sensor capture and reference of a scene that no network was trained on."""
    left, right, _ = data.stereo_motorcycle()
    scene = np.asarray(Image.fromarray(np.hstack([left, right[:, :259]])).resize(SENSOR)) // 5 * 4

    @cache
    def simulate_pair(panel):
        simulator = underglass.Simulator(panel)
        return simulator(scene), simulator.simulate_reference(scene)

    return simulate_pair
