"""The shipped INT8 files on LiteRT for ARM64, under qemu. `make arm64-test` builds the environment and runs this."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from underglass import Panel
from underglass.artifacts.panel import list_shipped_panels
from underglass.bench.android.golden_data import write_golden_data
from underglass.imaging.metrics import compute_mse
from underglass.runtime.tflite.graph import read_model

ARM64_ROOT = Path(__file__).parents[2] / "android_demo/build/arm64"
ARM64_SYSROOT = ARM64_ROOT / "aarch64-conda-linux-gnu/sysroot"
ARM64_PYTHON = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ARM64_SYSROOT, ARM64_ROOT / "bin/python3.11"]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ARM64_ROOT / ".ready").exists(), reason="`make arm64-test` builds the environment"),
]

INFERENCE_SCRIPT = """
import platform
import numpy as np
from ai_edge_litert.interpreter import Interpreter

model = Interpreter("model.tflite", num_threads=2)
model.allocate_tensors()
for index, tensor in enumerate(model.get_input_details()):
    model.set_tensor(tensor["index"], np.resize(np.fromfile(f"input{index}", tensor["dtype"]), tensor["shape"]))
model.invoke()
np.save(platform.machine(), model.get_tensor(model.get_output_details()[0]["index"]))
"""
MODEL_PATHS = [
    path for name in list_shipped_panels() for path in sorted(Panel.open(name).directory.glob("*-int8.tflite"))
]


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_arm64_output_matches_x86(path, tmp_path):
    directory = tmp_path / "golden_data"
    write_golden_data(directory, path.read_bytes())
    for python in ([sys.executable], ARM64_PYTHON):
        subprocess.run([*python, "-I", "-c", INFERENCE_SCRIPT], cwd=directory, check=True)
    x86_output = np.load(directory / "x86_64.npy")
    arm64_output = np.load(directory / "aarch64.npy")
    assert x86_output.std() > 1
    if read_model(path)[1].signature.purpose == "face_refinement":
        # The face network is not bit-exact across architectures. Its RMS difference must stay under one code value.
        assert compute_mse(arm64_output, x86_output) < 1
    else:
        np.testing.assert_array_equal(arm64_output, x86_output)
