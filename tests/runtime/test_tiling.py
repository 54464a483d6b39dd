"""Tiled inference gives the same output as untiled inference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import underglass
from underglass.runtime.tflite import session, tiling
from underglass.runtime.tflite.interpreter import load_interpreter
from underglass.tests.runtime.sample_inputs import create_8_bit_image, create_16_bit_image


@pytest.mark.parametrize(
    ("panel", "network", "size", "bit_depth", "window", "max_error"),
    [
        pytest.param("poled", "photo", (533, 340), 8, None, 0, marks=pytest.mark.slow),
        pytest.param("poled", "preview", (1400, 200), 8, None, 0, marks=pytest.mark.slow),
        ("toled", "rdunet", (333, 270), 8, None, 0),
        ("toled", "preview", (333, 270), 16, (1000, 500), 0.25),
    ],
)
def test_tiled_output_matches_the_untiled_output(monkeypatch, panel, network, size, bit_depth, window, max_error):
    capture = create_16_bit_image(*size) if bit_depth == 16 else create_8_bit_image(*size)
    options = {"panel": panel, "network": network, "window": window, "faces": False}
    expected = underglass.restore(capture, **options)
    tile_widths = []

    def load_and_record_width(content, threads):
        interpreter = load_interpreter(content, threads)
        tile_widths.append(interpreter.get_output_details()[0]["shape"][2])
        return interpreter

    monkeypatch.setattr(session, "MAX_UNTILED_PIXELS", 0)
    monkeypatch.setattr(tiling, "TILE_SIDE", 192)
    monkeypatch.setattr(tiling, "load_interpreter", load_and_record_width)
    actual = underglass.restore(capture, **options)

    assert tile_widths[-1] < size[0]
    to_8_bit_scale = 255 / (2**bit_depth - 1)
    assert np.abs(actual.astype(int) - expected).max() * to_8_bit_scale <= max_error


@given(st.integers(1, 400), st.sampled_from([16, 64]), st.integers(0, 600), st.sampled_from([192, 2048]))
def test_tiles_cover_an_axis_once_and_overlap_by_the_radius(block_count, multiple, radius, tile_side):
    length = block_count * multiple
    tile_length, spans = tiling.compute_tile_spans(length, tile_side, radius, multiple)
    assert [span.valid_start for span in spans] == [0, *(span.valid_end for span in spans[:-1])]
    assert spans[-1].valid_end == length
    assert tile_length <= tile_side + 2 * radius + 3 * multiple
    assert tile_length % multiple == 0
    for span in spans:
        assert 0 <= span.start <= max(span.valid_start - radius, 0)
        assert min(span.valid_end + radius, length) <= span.start + tile_length <= length
        assert span.start % multiple == 0
