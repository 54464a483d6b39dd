"""The charts that are shown on a monitor to capture calibration pairs."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

from underglass.calibration.charts import draw_charts
from underglass.core.geometry import Size


@pytest.mark.slow
def test_charts_are_written_at_the_monitor_size_and_not_overwritten(run_cli, tmp_path):
    command = ("calibrate", "--charts", "charts", "--size", "640x400")
    assert run_cli(*command).exit_code == 0
    assert [Image.open(path).size for path in (tmp_path / "charts").iterdir()] == [(640, 400)] * 8
    run_cli(*command).assert_error("exists")


@pytest.mark.parametrize(
    ("arguments", "expected_substring"),
    [
        (["--charts", "charts", "--size", "64x40"], "64x40"),
        (["pairs", "--charts", "charts"], "--charts"),
        ([], "PAIRS"),
    ],
)
def test_invalid_chart_arguments_are_rejected(run_cli, arguments, expected_substring):
    run_cli("calibrate", *arguments).assert_error(expected_substring)


@pytest.mark.slow
def test_charts_vary_the_colour_channels_more_independently_than_photographs():
    def compute_min_contrast(images):
        """Return the standard deviation of 16x16 block means, along the colour direction that has the least."""
        means = np.concatenate([np.asarray(Image.fromarray(image).reduce(16)).reshape(-1, 3) for image in images])
        return np.linalg.eigvalsh(np.cov(means.T))[0] ** 0.5

    charts = draw_charts(Size(512, 256)).values()
    assert compute_min_contrast(charts) > 5 * compute_min_contrast([data.astronaut(), data.coffee()])
