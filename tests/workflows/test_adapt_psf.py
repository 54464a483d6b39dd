"""`adapt` from a measured PSF, without training pairs and with them."""

import numpy as np
import pytest
from scipy import ndimage

import underglass
from underglass.core.errors import OutputError
from underglass.data.pairs import PairSet
from underglass.tests.workflows.adapt_helpers import PREVIEW_OPTIONS, create_interrupter, use_fixed_steps
from underglass.workflows.adaptation import without_pairs
from underglass.workflows.adaptation.scoring import FloatNetwork, compute_gain
from underglass.workflows.adaptation.stages import AdaptationStages

pytestmark = pytest.mark.slow


def build_known_psf():
    """Return about the PSF of `simulate_known_panel`."""
    impulse = np.pad([[1.0]], 40)
    return 0.43 * ndimage.gaussian_filter(impulse, (0.7, 1.8)) + 0.25 * ndimage.gaussian_filter(impulse, 14)


@pytest.fixture(autouse=True)
def use_few_scenes(monkeypatch):
    monkeypatch.setattr(without_pairs, "_GENERATED_SCENE_COUNT", 3)


def test_psf_alone_gives_a_model_that_improves_captures_and_is_labelled_as_simulated(
    run_cli, tmp_path, monkeypatch, validation_pairs
):
    use_fixed_steps(monkeypatch)
    # Quantization and export take most of the time, and do not depend on where the panel model came from.
    monkeypatch.setattr(AdaptationStages, "_quantize_network", lambda *_: None)
    monkeypatch.setattr(AdaptationStages, "_export_and_verify", AdaptationStages._score_float_network)
    np.save(tmp_path / "psf.npy", build_known_psf())
    camera_options = ("--psf", "psf.npy", "--sensor", "192x128", "--transmittance", "0.75,0.7,0.6")
    result = run_cli("adapt", *camera_options, *PREVIEW_OPTIONS, "-o", "panel")
    assert result.exit_code == 0, result.stderr
    for text in ("2 simulated", "measured on simulated captures", "only generated shapes"):
        assert text in result.stdout
    assert "dB on the simulated pairs" in (tmp_path / "panel" / "report.html").read_text()
    network = FloatNetwork(underglass.Panel.open(tmp_path / "panel"), "preview")
    assert compute_gain(network.compute_scores(PairSet(validation_pairs))) > 5


def test_pairs_refine_the_psf_and_another_psf_does_not_resume_the_run(tmp_path, monkeypatch, pairs):
    use_fixed_steps(monkeypatch, calibration_steps=2)
    options = {"networks": ["preview"], "encoding": "linear", "on_progress": create_interrupter("training")}
    with pytest.raises(KeyboardInterrupt):
        underglass.adapt(pairs, tmp_path / "panel", camera=underglass.CameraSpec(build_known_psf()), **options)
    header = underglass.Panel.open(tmp_path / "panel" / ".adapt" / "panel" / "panel").model_header
    assert [dataset.kind for dataset in header.get_datasets()] == ["measured PSF", "real pair", "real pair"]
    assert header.steps == 2
    with pytest.raises(OutputError, match="differs in the PSF"):
        underglass.adapt(pairs, tmp_path / "panel", camera=underglass.CameraSpec(np.ones((3, 3))), **options)
