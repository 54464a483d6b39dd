"""Layers that an INT8 model keeps in int16: their selection and their export."""

import json

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import underglass
from underglass.artifacts import safetensors_io
from underglass.core.geometry import Size
from underglass.export.conversion.source import ExportSource
from underglass.export.verification.reference import FloatReference
from underglass.model.layers.traversal import get_fake_quantizers
from underglass.quantize.mixed_precision import select_int16_layers
from underglass.synthesis.samples import Batch

pytestmark = pytest.mark.slow

FRAME_SIZE = Size(576, 320)
COARSE_LAYERS = ["encoder.1.0.first", "merge.0.sum"]


def write_coarse_weights(panel_directory, int16_layers):
    """Make the ranges of `COARSE_LAYERS` 15 times too wide in the panel's `preview`, and mark `int16_layers`."""
    path = panel_directory / "preview.safetensors"
    tensors, header = safetensors_io.read_file(path, "weights")
    for name in tensors:
        if name.removesuffix(".log_stretch").removesuffix(".range") in COARSE_LAYERS:
            tensors[name] = tensors[name] + np.float32(2.7)
    header["quantization"]["wide"] = int16_layers
    safetensors_io.write_file(path, "weights", tensors, header)


def export_int8(export_function, panel_directory):
    options = {"networks": "preview", "precisions": "int8", "size": FRAME_SIZE, "output": panel_directory.parent}
    (result,) = export_function(panel_directory, **options)
    return result


def test_only_the_layers_with_coarse_ranges_are_selected(toled_copy):
    write_coarse_weights(toled_copy, [])
    source = ExportSource(underglass.Panel.open(toled_copy), "preview", FRAME_SIZE)
    batches = [
        Batch(case.arguments, torch.tensor(case.ground_truth).permute(2, 0, 1)[None] / 255)
        for case in FloatReference(source).image_sets["simulated"]
    ]
    assert sorted(select_int16_layers(source.network, {"simulated": batches}, 0.2)) == COARSE_LAYERS
    quantizers = get_fake_quantizers(source.network)
    assert [name for name, quantizer in quantizers.items() if quantizer.is_int16] == COARSE_LAYERS


def test_export_fails_and_names_the_coarse_layers_if_they_are_int8(toled_copy):
    write_coarse_weights(toled_copy, [])
    result = export_int8(underglass.export_tflite, toled_copy)
    assert all(name in result.faults[-1] for name in COARSE_LAYERS)


def test_tflite_export_passes_with_only_the_selected_layers_in_int16(toled_copy):
    write_coarse_weights(toled_copy, COARSE_LAYERS)
    result = export_int8(underglass.export_tflite, toled_copy)
    assert result.faults == []
    dtypes = {tensor["name"]: tensor["dtype"] for tensor in Interpreter(str(result.path)).get_tensor_details()}
    quantizers = get_fake_quantizers(ExportSource(underglass.Panel.open(toled_copy), "preview").network)
    assert [name for name in quantizers if dtypes.get(name) == np.int16] == COARSE_LAYERS


@pytest.mark.parametrize("function_name", ["export_onnx", "export_coreml"])
def test_other_formats_pass_with_the_selected_layers_in_16_bits(toled_copy, function_name):
    write_coarse_weights(toled_copy, COARSE_LAYERS)
    assert export_int8(getattr(underglass, function_name), toled_copy).faults == []


def test_max_loss_is_met_by_the_file_that_restore_runs(trained_panel, pairs, run_cli):
    arguments = "quantize", "--panel", trained_panel.directory, "--network", "preview", "--pairs", pairs, "--json"
    record = json.loads(run_cli(*arguments, "--steps", 0, "--max-loss", 0.004, "-o", "mixed").stdout)
    (verification,) = record["files"]
    assert verification["faults"] == []
    assert 0 < len(record["wide"]) == len(verification["description"]["wide"])
    assert verification["checks"][1]["loss"] < 0.01
    assert run_cli("restore", pairs / "LQ", "--panel", "mixed", "--network", "preview", "-o", "restored").exit_code == 0
