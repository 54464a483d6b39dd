"""The export commands and scripts: their options, their output paths, and what happens to a file that fails."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from skimage import data

import underglass
from underglass.core.geometry import Size
from underglass.export.formats import COREML, ONNX
from underglass.model.weights import load_weights, save_weights
from underglass.tests.export.helpers import PREVIEW_SIZE, TOLED, build_graph, save_graph
from underglass.tests.helpers import save_image

EXPORT_DIRECTORY = Path(__file__).parents[2] / "export"
SCRIPT_SIZE = Size(543, 337)


@pytest.fixture(scope="module")
def toled_pairs(tmp_path_factory):
    """One pair of `SCRIPT_SIZE`, so that a subprocess does not have to simulate full frames."""
    directory = tmp_path_factory.mktemp("toled_pairs")
    scene = np.ascontiguousarray(data.coffee()[: SCRIPT_SIZE.height, : SCRIPT_SIZE.width])
    simulator = underglass.Simulator(TOLED)
    save_image(directory / "HQ/0.png", simulator.simulate_reference(scene))
    save_image(directory / "LQ/0.png", simulator(scene))
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_name", "precision", "suffix"),
    [("tflite", "fp32", ".tflite"), ("onnx", "fp32", ".onnx"), ("coreml", "fp16", ".mlpackage")],
)
def test_script_exports_and_verifies_its_format(toled_pairs, tmp_path, format_name, precision, suffix):
    options = ["--network", "preview", "--precision", precision, "--size", str(SCRIPT_SIZE), "--pairs", toled_pairs]
    command = [sys.executable, EXPORT_DIRECTORY / f"to_{format_name}.py", *options, "--json"]
    (result,) = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert result["faults"] == []
    assert result["path"] == f"out/toled-preview-{SCRIPT_SIZE}-{precision}{suffix}"
    assert (tmp_path / result["path"]).exists()


@pytest.mark.slow
def test_failed_file_is_reported_and_not_written(toled_copy, tmp_path, run_cli):
    network, header = load_weights(toled_copy / "preview.safetensors")
    network.stem.sum.log_stretch.data += 3
    save_weights(toled_copy / "preview.safetensors", "preview", network, header)
    options = "--panel", toled_copy, "--network", "preview", "--precision", "int8", "--size", PREVIEW_SIZE
    result = run_cli("export", "tflite", *options)
    result.assert_error("was not written", "dB", "largest error are stem.sum")
    assert "FAILED" in result.stdout
    assert sorted(path.suffix for path in (tmp_path / "out").iterdir()) == [".html", ".json"]


@pytest.fixture
def trained_export_arguments(trained_panel, validation_pairs):
    """The arguments that export the `preview` of a trained but unquantized panel."""
    options = "--panel", trained_panel.directory, "--network", "preview", "--pairs", validation_pairs, "--json"
    return "export", "tflite", *options


@pytest.mark.slow
def test_int8_export_requires_quantized_weights(trained_export_arguments, run_cli):
    run_cli(*trained_export_arguments).assert_error("no INT8 ranges", "underglass quantize")


@pytest.mark.slow
def test_export_scores_given_pairs_as_eval_does(trained_export_arguments, trained_panel, validation_pairs, run_cli):
    (result,) = json.loads(run_cli(*trained_export_arguments, "--precision", "fp32").stdout)
    evaluation = underglass.evaluate(validation_pairs, panel=trained_panel, model=result["path"])
    assert result["checks"][0]["file"] == pytest.approx(evaluation.mean.psnr, abs=1e-3)


@pytest.mark.slow
def test_verify_asks_for_a_panel_that_it_cannot_find(trained_panel, run_cli):
    (result,) = underglass.export_onnx(trained_panel, networks="preview", precisions="fp32")
    run_cli("verify", result.path).assert_error(trained_panel.name, "--panel")
    assert run_cli("verify", result.path, "--panel", trained_panel.directory).exit_code == 0


@pytest.mark.parametrize("suffix", [".tflite", ".tflite.html", ".tflite.json"])
def test_export_keeps_an_unrelated_file(run_cli, tmp_path, suffix):
    path = tmp_path / f"toled-preview-{PREVIEW_SIZE}-fp32{suffix}"
    path.write_text("unrelated")
    options = "--network", "preview", "--precision", "fp32", "--size", PREVIEW_SIZE, "-o", tmp_path
    run_cli("export", "tflite", *options).assert_error(f"{path.name} exists")
    assert path.read_text() == "unrelated"


@pytest.mark.slow
def test_only_the_same_package_is_replaced_without_overwrite(run_cli, single_test_image, tmp_path):
    arguments = "export", "coreml", "--network", "preview", "--precision", "fp16", "--size", PREVIEW_SIZE
    package = tmp_path / f"out/toled-preview-{PREVIEW_SIZE}-fp16.mlpackage"
    package.mkdir(parents=True)
    (package / "unrelated.txt").write_text("unrelated")
    run_cli(*arguments).assert_error("exists")
    assert run_cli(*arguments, "--overwrite").exit_code == 0
    assert run_cli(*arguments).exit_code == 0
    assert sorted(path.name for path in package.iterdir()) == ["Data", "Manifest.json"]
    assert len(list(package.parent.iterdir())) == 3


@pytest.mark.slow
def test_export_with_edited_constants_is_not_replaced_without_overwrite(run_cli, single_test_image, tmp_path):
    arguments = "export", "onnx", "--network", "preview", "--precision", "fp32", "--size", PREVIEW_SIZE, "-o", tmp_path
    file_name = save_graph(build_graph("fp32"), f"toled-preview-{PREVIEW_SIZE}-fp32.onnx")
    assert run_cli(*arguments).exit_code == 0
    model = onnx.load(file_name)
    model.graph.initializer.pop()
    onnx.save(model, file_name)
    run_cli(*arguments).assert_error("fp32.onnx exists")


@pytest.mark.parametrize(
    ("arguments", "expected_substrings"),
    [
        ("tflite --size 1920", ["WxH"]),
        ("tflite --size 0x5", ["1x1"]),
        ("tflite --precision int4", ["int4"]),
        ("tflite --network x", ["photo"]),
        ("tflite --target tpu", ["hexagon"]),
        ("tflite --network dgformer --size 640x480", ["640x480", "512x512"]),
        ("onnx --precision fp16", ["ONNX", "fp32, int8"]),
    ],
)
def test_invalid_option_is_rejected(run_cli, arguments, expected_substrings):
    run_cli("export", *arguments.split()).assert_error(*expected_substrings)


def hide_library(monkeypatch, library_name, runner_module_name):
    """Make `library_name` fail to import, and make the runner module import it again."""
    monkeypatch.setitem(sys.modules, library_name, None)
    monkeypatch.delitem(sys.modules, f"underglass.export.verification.runners.{runner_module_name}", raising=False)


def test_missing_coremltools_names_the_extra(monkeypatch):
    hide_library(monkeypatch, "coremltools", "coreml_runner")
    with pytest.raises(underglass.UnderglassError, match=r"coremltools.*underglass\[coreml\]"):
        COREML.import_runner()


def test_missing_onnx_does_not_name_the_coreml_extra(monkeypatch):
    hide_library(monkeypatch, "onnx", "onnx_runner")
    with pytest.raises(ModuleNotFoundError, match="onnx"):
        ONNX.import_runner()
