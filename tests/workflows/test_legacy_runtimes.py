"""Compatibility with onnx2tf, TensorFlow and tflite-runtime."""

import json
from pathlib import Path

import pytest

ENVIRONMENT = Path(__file__).parents[2] / ".venv/compat"


def test_directory_without_onnx2tf_is_rejected(run_cli, tmp_path):
    run_cli("compat", tmp_path).assert_error("make compat")


@pytest.mark.slow
@pytest.mark.skipif(not ENVIRONMENT.exists(), reason="`make compat` builds the environment")
def test_legacy_tools_agree_with_pytorch(run_cli, tmp_path):
    result = run_cli("compat", ENVIRONMENT, "--network", "preview", "--size", "854x480", "--json", "-o", "kept")
    routes = json.loads(result.stdout)
    assert result.exit_code == 0
    assert len(routes) == 10
    assert min(route["agreement"] for route in routes) > 45
    assert len(list((tmp_path / "kept/preview").glob("*.tflite"))) == 2
