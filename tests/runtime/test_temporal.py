"""Deflickering, and the measurement of temporal noise."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

import underglass
from underglass.runtime.video.deflicker import Deflicker
from underglass.runtime.video.temporal_stats import TemporalStatsAccumulator
from underglass.tests.runtime.sample_inputs import SENSOR
from underglass.tests.runtime.video_files import decode_frames, get_plane_view, write_video

FRAME = np.asarray(Image.fromarray(data.chelsea()).resize((96, 72))) // 2


def read_luma(name):
    """Return the (T, H, W) luma of a limited-range 8-bit video, scaled to full-range code values."""
    return np.array([get_plane_view(frame.planes[0], 8) for frame in decode_frames(name)]) * (255 / 219)


def convert_to_gray_rgb(luma):
    return np.dstack([np.rint(luma).astype(np.uint8)] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("panel", ["toled", "poled"])
def test_static_noisy_scene_keeps_its_brightness_and_its_noise_is_reported(run_cli, panel):
    # Small frames flicker the most. The noise is added to one simulated capture, since each takes a second.
    scene = np.asarray(Image.fromarray(data.coffee()).resize(SENSOR))
    capture = underglass.Simulator(panel)(scene)[400:496, 800:928]
    rng = np.random.default_rng(0)
    write_video("a.mp4", [(capture + rng.normal(0, 1.5, (96, 128, 1))).clip(0, 255) for _ in range(16)])

    (result,) = json.loads(run_cli("restore", "a.mp4", "--panel", panel, "-o", "b.mp4", "--json").stdout)

    stats = result["clip"]
    input_luma = read_luma("a.mp4")
    output_luma = read_luma("b.mp4")
    assert np.abs(np.diff(output_luma.mean((1, 2)))).max() < 0.5
    assert stats["flicker_after"] < 0.5
    assert stats["noise_before"] == pytest.approx(np.sqrt(input_luma.var(0, ddof=1).mean()), rel=0.05)
    assert stats["noise_after"] == pytest.approx(np.sqrt(output_luma.var(0, ddof=1).mean()), rel=0.25)


def test_deflicker_limits_an_unexplained_jump_but_not_a_fade_or_a_cut():
    deflicker = Deflicker()
    assert deflicker(FRAME, FRAME) is FRAME
    assert deflicker(FRAME, FRAME + 1).mean() - FRAME.mean() == pytest.approx(0.25, abs=0.05)

    faded_input = FRAME + (np.arange(96) % 3 == 0).astype(np.uint8)[:, None]
    faded_output = FRAME + 2
    assert deflicker(faded_input, faded_output) is faded_output
    cut_output = FRAME + 30
    assert deflicker(faded_input[::-1], cut_output) is cut_output


@pytest.mark.parametrize("moving_fraction", [0, 0.5, 1])
def test_motion_is_not_reported_as_noise(moving_fraction):
    scene = ndimage.gaussian_filter(data.gravel().astype(float), 2)
    moving_row_count = int(256 * moving_fraction)
    rng = np.random.default_rng(0)
    accumulator = TemporalStatsAccumulator()
    for index in range(4):
        frame = scene[:256, :256].copy()
        frame[:moving_row_count] = scene[:moving_row_count, 9 * index : 9 * index + 256]
        noise = rng.standard_normal(frame.shape)
        accumulator.add_frame(convert_to_gray_rgb(frame + 2 * noise), convert_to_gray_rgb(frame + 4 * noise))

    stats = accumulator.compute_stats()
    expected_noise = (None, None) if moving_fraction == 1 else pytest.approx((2, 4), rel=0.1)
    assert stats.still == pytest.approx(1 - moving_fraction, abs=0.2)
    assert (stats.flicker_after is None) == (moving_fraction > 0)
    assert (stats.noise_before, stats.noise_after) == expected_noise
