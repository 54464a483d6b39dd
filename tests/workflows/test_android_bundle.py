"""The model assets of the Android app."""

import json
import shutil

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from underglass import Panel
from underglass.cli import main
from underglass.imaging.metrics import compute_psnr
from underglass.runtime.tflite.graph import read_model
from underglass.workflows import android_bundle

SHELL_SENSITIVE_NAME = "my $(panel)'s"


def copy_photo_panel(directory):
    """Return a copy of `toled` with only the network `photo`."""
    other_networks = shutil.ignore_patterns("dgformer*", "dmnet*", "preview*", "rdunet*")
    return shutil.copytree(Panel.open("toled").directory, directory, ignore=other_networks)


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    """A bundle of a panel with only `photo`, written by the command over an earlier bundle and a user's file."""
    root = tmp_path_factory.mktemp("bundle")
    directory = root / "assets"
    (directory / "panel7").mkdir(parents=True)
    for name in (".underglass-bundle", "catalog.json", "notes.txt"):
        (directory / name).write_text("earlier")
    panel_directory = copy_photo_panel(root / SHELL_SENSITIVE_NAME)
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SystemExit) as exit_info:
        # Exporting `dmnet` is slow, and the build of the APK covers it.
        monkeypatch.setattr(android_bundle, "_export_simulator", lambda panel, size: None)
        main(["bundle", "--panel", str(panel_directory), "-o", str(directory)])
    assert not exit_info.value.code
    return directory


def read_catalog(assets):
    return json.loads((assets / "catalog.json").read_text())["panels"]


@pytest.mark.slow
def test_earlier_bundle_is_replaced_and_other_files_are_kept(assets):
    assert (assets / "notes.txt").exists()
    assert not (assets / "panel7").exists()


@pytest.mark.slow
def test_photo_fills_both_roles_and_the_default_panel_is_added(assets):
    own, shipped = read_catalog(assets)
    assert (own["name"], shipped["name"]) == (SHELL_SENSITIVE_NAME, "toled")
    roles = {role: (model["network"], model["size"]) for role, model in own["models"].items()}
    assert roles == {"viewfinder": ("photo", [1024, 512]), "still": ("photo", [2048, 1024])}
    assert [shipped["models"][role]["network"] for role in ("viewfinder", "faces")] == ["preview", "dgformer"]


@pytest.mark.slow
@pytest.mark.parametrize("role", ["viewfinder", "faces"])
def test_other_kernels_reproduce_the_golden_data(assets, role):
    """Kernels other than XNNPACK's represent a working accelerator, which must pass the app's check."""
    model = read_catalog(assets)[1]["models"][role]
    directory = assets / model["folder"]
    assert list(read_model(directory / "model.tflite")[1].size) == model["size"]
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(directory / "model.tflite"), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for index, details in enumerate(interpreter.get_input_details()):
        values = np.fromfile(directory / f"input{index}", details["dtype"])
        interpreter.set_tensor(details["index"], np.resize(values, details["shape"]))
    interpreter.invoke()

    golden_data = json.loads((directory / "probe.json").read_text())
    output = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    actual = output.ravel()[:: golden_data["outputs"][0]["stride"]]
    assert compute_psnr(actual, np.fromfile(directory / "output0", np.uint8)) > golden_data["least_db"]


def test_directory_with_other_files_is_not_replaced(run_cli, tmp_path):
    (tmp_path / "catalog.json").write_text("someone else's")
    run_cli("bundle", "--panel", "toled", "-o", tmp_path).assert_error("is not a bundle")


def test_unusable_panels_are_rejected_before_anything_is_written(run_cli, tmp_path):
    run_cli("bundle", "--panel", "missing", "-o", "assets").assert_error("unknown panel")
    run_cli("bundle", "--panel", copy_photo_panel(tmp_path / "a/toled"), "-o", "assets").assert_error(
        "two panels", "toled"
    )
    panel_directory = copy_photo_panel(tmp_path / "mine")
    (panel_directory / "photo-int8.tflite").unlink()
    run_cli("bundle", "--panel", panel_directory, "-o", "assets").assert_error("no INT8 file", "photo")
    assert not (tmp_path / "assets").exists()
