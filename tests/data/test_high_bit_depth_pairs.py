"""Pairs of more than 8 bits: 16-bit images, DNG files and SYNTH's floats."""

import imagecodecs
import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

import underglass
from underglass.core.errors import ImageError
from underglass.data.cleaning import PairCleaner
from underglass.data.pairs import PairSet, find_stated_encoding
from underglass.data.splits import split_pairs
from underglass.imaging.metrics import compute_psnr
from underglass.tests.dng_files import NEUTRAL, write_dng
from underglass.tests.helpers import save_image
from underglass.tests.workflows.adapt_helpers import use_fixed_steps
from underglass.workflows.adaptation import auto_config, stages
from underglass.workflows.adaptation.stages import AdaptationStages


def write_png_pair(directory, name, capture, reference):
    for side, pixels in (("LQ", capture), ("HQ", reference)):
        (directory / side).mkdir(parents=True, exist_ok=True)
        imagecodecs.imwrite(directory / side / f"{name}.png", pixels, level=0)


def write_dng_pairs(directory, pairs):
    for pair in pairs:
        write_dng(directory / "LQ" / f"{pair.name}.dng", pair.capture / 255 * NEUTRAL)
        write_dng(directory / "HQ" / f"{pair.name}.dng", pair.reference / 255 * NEUTRAL)
    return directory


def write_npy_pair(directory, capture, reference):
    for side, values in (("input", capture), ("GT", reference)):
        (directory / side).mkdir(parents=True)
        np.save(directory / side / "0.npy", values)


def test_12_bit_pair_keeps_its_values_and_is_rounded_to_8_bits_for_a_panel(tmp_path):
    samples = np.random.default_rng(0).integers(4096, size=(64, 64, 3), dtype=np.uint16)
    write_png_pair(tmp_path, "a", samples, samples)
    (pair,) = PairSet(tmp_path, white=4095)
    np.testing.assert_array_equal(np.rint(pair.capture / 65535 * 4095), samples)
    (pair,) = PairSet(tmp_path, white=4095, panel=underglass.Panel.open("toled"))
    assert pair.capture.dtype == np.uint8
    np.testing.assert_array_equal(pair.capture, np.rint(samples / 4095 * 255))


def test_pair_of_two_bit_depths_gets_the_higher_one(tmp_path, loaded_pairs):
    reference = loaded_pairs[0].reference
    write_png_pair(tmp_path, "a", reference, reference * np.uint16(257))
    (pair,) = PairSet(tmp_path)
    np.testing.assert_array_equal(pair.capture, pair.reference)


def test_cleaning_aligns_and_darkens_16_bit_pairs_without_rounding_them_to_8_bits(tmp_path, loaded_pairs):
    for pair in loaded_pairs:
        capture = pair.capture * np.uint16(125 if pair.name != "2" else 250)
        reference = np.roll(pair.reference, (2, -5) if pair.name == "1" else 0, (0, 1)) * np.uint16(250)
        write_png_pair(tmp_path, pair.name, capture, reference)
    cleaner = PairCleaner(tmp_path, white=65535)
    cleaner.equalize_exposures("linear")
    aligned = cleaner.pairs[1].reference
    darkened = cleaner.pairs[2].capture
    assert compute_psnr(aligned[8:-8, 8:-8], loaded_pairs[1].reference[8:-8, 8:-8] * np.uint16(250)) > 38
    assert darkened.mean() / loaded_pairs[2].capture.mean() == pytest.approx(125, rel=0.1)
    assert (aligned % 257 != 0).mean() > 0.8
    assert (darkened % 257 != 0).mean() > 0.8
    assert len(split_pairs(cleaner.pairs).validation) == 1


@pytest.mark.slow
def test_calibration_fits_dark_pairs_more_closely_than_8_bits_could_represent(tmp_path, pairs):
    for pair in PairSet(pairs):
        write_png_pair(tmp_path / "pairs", pair.name, pair.capture * np.uint16(4), pair.reference * np.uint16(4))
    panel = underglass.calibrate(tmp_path / "pairs", tmp_path / "panel", encoding="linear", white=65535, steps=10)
    rounding_psnr = 10 * np.log10(12 * 255**2)
    assert min(score.model for score in panel.model_header.fit.fitted) > rounding_psnr + 3


def test_eval_scores_16_bit_pairs_without_rounding_and_states_the_precision(tmp_path, loaded_pairs):
    reference = loaded_pairs[0].reference * np.uint16(256)
    write_png_pair(tmp_path, "a", reference + np.uint16(16), reference)
    result = underglass.evaluate(tmp_path, panel="toled", network="preview")
    restored = underglass.restore(tmp_path / "LQ/a.png", panel="toled", network="preview")
    assert result.mean.capture_psnr == pytest.approx(20 * np.log10(65535 / 16), abs=0.01)
    assert result.mean.psnr == pytest.approx(peak_signal_noise_ratio(reference, restored), abs=0.001)
    assert result.precision == "int8 weights, float activations"


def test_dng_files_are_paired_only_if_they_outnumber_the_other_images(tmp_path, loaded_pairs):
    write_dng_pairs(tmp_path, loaded_pairs[:2])
    write_png_pair(tmp_path, "0", loaded_pairs[0].capture, loaded_pairs[0].reference)
    assert [path.suffix for path in PairSet(tmp_path).get_paths(0)] == [".dng", ".dng"]
    write_png_pair(tmp_path, "1", loaded_pairs[1].capture, loaded_pairs[1].reference)
    assert [path.suffix for path in PairSet(tmp_path).get_paths(0)] == [".png", ".png"]


def test_dng_capture_with_a_processed_reference_is_refused(tmp_path, loaded_pairs):
    write_dng(tmp_path / "LQ/a.dng", loaded_pairs[0].capture / 255)
    save_image(tmp_path / "HQ/a.png", loaded_pairs[0].reference)
    with pytest.raises(ImageError, match=r"only one of .* is a DNG file"):
        list(PairSet(tmp_path))


def test_calibrate_refuses_dng_validation_pairs_for_processed_pairs(tmp_path, pairs, validation_pairs, run_cli):
    write_dng_pairs(tmp_path / "raw", PairSet(validation_pairs))
    run_cli("calibrate", pairs, "--validation", "raw", "-o", "panel").assert_error("chelsea is from DNG files")


@pytest.mark.slow
def test_adapt_marks_a_panel_from_dng_pairs_and_scores_them_at_8_bits(tmp_path, pairs, monkeypatch):
    use_fixed_steps(monkeypatch, training_steps=1, calibration_steps=1)
    monkeypatch.setattr(auto_config, "MIN_GOOD_FIT_PSNR", 0)
    # Quantization and export take most of the time, and get the same 8-bit pairs as training.
    monkeypatch.setattr(AdaptationStages, "_quantize_network", lambda *_: None)
    monkeypatch.setattr(AdaptationStages, "_export_and_verify", AdaptationStages._score_float_network)
    monkeypatch.setattr(stages, "mark_if_harmful", lambda model, _: model)
    dng_pairs = write_dng_pairs(tmp_path / "pairs", PairSet(pairs))
    result = underglass.adapt(dng_pairs, tmp_path / "panel", networks=["preview"])

    header = underglass.Panel.open(result.panel).model_header
    assert (header.encoding, header.calibration_tags) == ("linear", ("camera raw",))
    (pair,) = (pair for pair in PairSet(dng_pairs) if pair.name in result.held_out)
    rounded_images = (np.rint(image / 257) for image in (pair.reference, pair.capture))
    expected_8_bit_psnr = peak_signal_noise_ratio(*rounded_images, data_range=255)
    assert result.models[0].pictures[0].capture_psnr == pytest.approx(expected_8_bit_psnr, abs=1e-5)
    assert result.report.exists()


def test_synth_pair_is_scored_at_8_bits_after_the_tone_curve(tmp_path, loaded_pairs):
    images = [
        (500 * (pixels / 255) ** 8).astype(np.float32)
        for pixels in (loaded_pairs[0].capture, loaded_pairs[0].reference)
    ]
    write_npy_pair(tmp_path, *images)
    capture, reference = (np.rint(255 * (image / (image + 0.25))).astype(np.uint8) for image in images)
    restored = underglass.restore(capture, panel="toled", network="preview", encoding="srgb")
    result = underglass.evaluate(tmp_path, panel="toled", network="preview")
    assert result.mean.capture_psnr == pytest.approx(peak_signal_noise_ratio(reference, capture), abs=0.001)
    assert result.mean.psnr == pytest.approx(peak_signal_noise_ratio(reference, restored), abs=0.001)
    assert result.precision == "int8"


def test_synth_pair_keeps_16_bits_for_calibration(tmp_path):
    values = np.broadcast_to(np.array([-0.25, 0.25, 500], np.float32), (16, 16, 3))
    write_npy_pair(tmp_path, values, values)
    (pair,) = PairSet(tmp_path)
    assert pair.capture[0, 0].tolist() == [0, 32768, 65502]
    assert find_stated_encoding([pair]) == "srgb"


def test_synth_file_with_nan_is_refused(tmp_path, run_cli):
    write_npy_pair(tmp_path / "pairs", np.full((16, 16, 3), np.nan), np.ones((16, 16, 3)))
    run_cli("eval", "pairs", "--panel", "toled").assert_error("input/0.npy", "NaN")
