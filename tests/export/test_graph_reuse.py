"""Export reuses a packed graph only if the network's operators and the conversion code are the same."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import underglass
from underglass.artifacts.panel import SHIPPED_PANELS_DIRECTORY
from underglass.core.geometry import Size
from underglass.export.conversion import builder, fingerprint
from underglass.export.conversion.source import ExportSource
from underglass.export.formats import ONNX, load_runner
from underglass.imaging.metrics import compute_psnr
from underglass.model.base import fold_network
from underglass.model.layers.blocks import ResidualBlock
from underglass.model.layers.conv import Conv
from underglass.model.layers.fake_quantize import FakeQuantize
from underglass.model.networks.dgformer import DictionaryTransform
from underglass.model.registry import build_network
from underglass.model.weights import save_weights
from underglass.runtime.tflite.graph import Graph, read_model
from underglass.tests.export.helpers import TOLED

SIZE = Size(128, 64)
TINY_CONFIG = {"widths": [8], "encoder": [1], "decoder": []}
SHIPPED_FILES = sorted(SHIPPED_PANELS_DIRECTORY.glob("*/*-int8.tflite"))


def load_source(panel, network_name="preview"):
    return ExportSource(panel, network_name, SIZE)


def get_fingerprint(panel, network_name="preview"):
    return builder.create_metadata(load_source(panel, network_name), "fp32").graph_fingerprint


def build_and_compare(panel):
    """Build `preview` in FP32. Return the graph's route, the file's output, and its PSNR against PyTorch."""
    source = load_source(panel)
    content, route = builder.build_tflite_with_route(source, builder.create_metadata(source, "fp32"))
    capture = np.random.default_rng(0).random((1, SIZE.height, SIZE.width, 3), np.float32)
    actual = Interpreter(model_content=content).get_signature_runner()(capture=capture)["restored"]
    expected = source.network(torch.from_numpy(capture).permute(0, 3, 1, 2), *source.conditioning_maps).clamp(0, 1)
    return route, 255 * actual, compute_psnr(255 * actual, 255 * expected.permute(0, 2, 3, 1).numpy())


def save_tiny_weights(panel, seed):
    torch.manual_seed(seed)
    network = build_network("preview", TINY_CONFIG)
    # The initial head is so small that it would hide the layers before it.
    network.head.weight.data *= 20
    save_weights(panel.get_weights_path("preview"), "preview", network, {"licences": [], "quantization": {}})


@pytest.fixture
def tiny_panel(tmp_path, monkeypatch):
    """A panel with a small `preview` that has a constant, and the packed INT8 file of that network."""
    monkeypatch.setattr(ResidualBlock, "forward", lambda self, x: self.sum(x + 0.5 * self.second(self.first(x))))
    (tmp_path / "tiny").mkdir()
    shutil.copy(TOLED.directory / "panel.safetensors", tmp_path / "tiny")
    panel = underglass.Panel.open(tmp_path / "tiny")
    save_tiny_weights(panel, seed=0)
    source = load_source(panel)
    panel.get_int8_path("preview").write_bytes(builder.build_tflite(source, builder.create_metadata(source, "int8")))
    return panel


def edit_operator(monkeypatch):
    monkeypatch.setattr(ResidualBlock, "forward", lambda self, x: self.sum(x - 0.5 * self.second(self.first(x))))


def edit_constant(monkeypatch):
    monkeypatch.setattr(ResidualBlock, "forward", lambda self, x: self.sum(x + 3.0 * self.second(self.first(x))))


def edit_dilation(monkeypatch):
    initialize = ResidualBlock.__init__

    def initialize_dilated(self, width, hidden_width):
        initialize(self, width, hidden_width)
        self.first = Conv(width, hidden_width, 3, relu=True, dilation=2)

    monkeypatch.setattr(ResidualBlock, "__init__", initialize_dilated)


@pytest.mark.slow
@pytest.mark.parametrize("edit", [edit_operator, edit_constant, edit_dilation])
def test_an_edited_network_is_exported_as_edited(tiny_panel, monkeypatch, edit):
    """The unedited graph is both in the packed file and in the cache of this process."""
    route, unedited_output, _ = build_and_compare(tiny_panel)
    assert route == "reused"
    edit(monkeypatch)
    route, output, psnr_vs_pytorch = build_and_compare(tiny_panel)
    assert route == "converted"
    assert psnr_vs_pytorch > 100
    assert compute_psnr(output, unedited_output) < 50


@pytest.mark.slow
def test_other_weights_reuse_the_graph(tiny_panel):
    save_tiny_weights(tiny_panel, seed=1)
    route, _, psnr_vs_pytorch = build_and_compare(tiny_panel)
    assert route == "reused"
    assert psnr_vs_pytorch > 100


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"graph_fingerprint": None}, {"precision": "w8a16"}, {"wide": ("head",)}])
def test_a_file_without_a_fingerprint_or_with_16_bit_layers_is_not_reused(tiny_panel, changes):
    path = tiny_panel.get_int8_path("preview")
    graph = Graph(path.read_bytes())
    graph.set_metadata(replace(graph.get_metadata(), **changes))
    path.write_bytes(graph.to_bytes())
    assert build_and_compare(tiny_panel)[0] == "converted"


def compute_tiny_fingerprint(monkeypatch, forward, **attributes):
    """Return the fingerprint of the tiny network whose residual block has `forward` and further `attributes`."""
    monkeypatch.setattr(ResidualBlock, "forward", forward)
    network = build_network("preview", TINY_CONFIG)
    for name, value in attributes.items():
        setattr(network.encoder[0][0], name, value)
    fields = [torch.zeros(1, 8, 4, 4)]
    return fingerprint.compute_graph_fingerprint(fold_network(network), fields, SIZE)


def zero_first_channel(self, x):
    x[:, 0] = 0
    return self.sum(x + self.second(self.first(x)))


def test_each_kind_of_edit_has_its_own_fingerprint(monkeypatch):
    def scale_input(self, x):
        return self.sum(x * self.factor)

    forwards = [
        ResidualBlock.forward,
        lambda self, x: self.sum(x + self.first(self.second(x))),
        lambda self, x: self.sum((y := self.first(x)) + self.second(y)),
        lambda self, x: x + self.second(self.first(x)),
        lambda self, x: self.sum(torch.add(x, self.second(self.first(x)), alpha=2)),
        lambda self, x: self.sum(torch.add(x, self.second(self.first(x)), alpha=3)),
        zero_first_channel,
    ]
    fingerprints = [compute_tiny_fingerprint(monkeypatch, forward) for forward in forwards]
    # Export does not overwrite a parameter that passes no `FakeQuantize`, so its value is part of the graph.
    factors = [torch.tensor(2.0), torch.tensor(3.0), *(torch.nn.Parameter(torch.tensor(x)) for x in (4.0, 5.0))]
    fingerprints += [compute_tiny_fingerprint(monkeypatch, scale_input, factor=factor) for factor in factors]
    for name in ("one_name", "another_name"):
        attributes = {name: FakeQuantize()}
        fingerprints.append(compute_tiny_fingerprint(monkeypatch, lambda s, x, n=name: getattr(s, n)(x), **attributes))
    assert len(set(fingerprints)) == len(fingerprints)


@pytest.mark.slow
def test_the_fingerprint_ignores_dictionaries_and_not_box_arithmetic(monkeypatch):
    source = load_source(TOLED, "dgformer")
    original = builder.create_metadata(source, "fp32").graph_fingerprint
    for module in source.folded_network.modules():
        if isinstance(module, DictionaryTransform):
            module.keys += 1
    assert builder.create_metadata(source, "fp32").graph_fingerprint == original
    monkeypatch.setattr(
        "underglass.model.layers.roi_align._get_cell_centers", lambda count, like: torch.arange(count) + 0.25
    )
    assert builder.create_metadata(source, "fp32").graph_fingerprint != original


@pytest.mark.slow
def test_the_fingerprint_is_the_same_in_another_process_with_other_cpu_kernels():
    script = (
        "from underglass import Panel\n"
        "from underglass.export.conversion.builder import ExportSource, create_metadata\n"
        "print(create_metadata(ExportSource(Panel.open('poled'), 'dgformer'), 'int8').graph_fingerprint)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7", "ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    stdout = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert stdout.strip() == get_fingerprint(TOLED, "dgformer")


def test_the_fingerprint_follows_the_conversion_code_but_not_its_comments(monkeypatch, tmp_path):
    original = get_fingerprint(TOLED)
    for directory in ("export", "runtime"):
        shutil.copytree(SHIPPED_PANELS_DIRECTORY.parent / directory, tmp_path / directory)
    monkeypatch.setattr(fingerprint, "_PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(fingerprint, "hash_conversion_code", fingerprint.hash_conversion_code.__wrapped__)
    path = tmp_path / "export/conversion/converter.py"
    path.write_text("# A comment.\n" + path.read_text().replace('"""Convert ', '"""An edited docstring. Convert '))
    assert get_fingerprint(TOLED) == original
    path.write_text(path.read_text().replace("GREEDY", "MINCUT"))
    assert get_fingerprint(TOLED) != original


@pytest.mark.parametrize("path", SHIPPED_FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_export_reuses_each_shipped_file(path):
    _, metadata = read_model(path)
    source = load_source(underglass.Panel.open(path.parent), metadata.network)
    remedy = f"export would run the converter; pack {path.parent} again with `underglass pack`"
    assert metadata.graph_fingerprint == builder.create_metadata(source, "int8").graph_fingerprint, remedy
    assert not metadata.wide, "export cannot reuse a file with 16-bit layers"


@pytest.mark.slow
def test_the_route_is_recorded_and_only_the_same_graph_is_replaced_without_overwrite(
    run_cli, single_test_image, monkeypatch, tmp_path
):
    source = ExportSource(TOLED, "preview", Size(576, 320))
    metadata = builder.create_metadata(source, "fp32")
    path = tmp_path / "toled-preview-576x320-fp32.onnx"
    ONNX.write_model(path, builder.build_tflite(source, metadata), replace(metadata, graph_route="converted"))
    arguments = "export", "onnx", "--network", "preview", "--precision", "fp32", "--size", "576x320", "-o", tmp_path

    result = run_cli(*arguments)
    assert result.exit_code == 0
    assert "Graph reused from a packed INT8 file: toled's preview." in result.stdout
    assert load_runner(path).metadata.graph_route == "reused"
    assert json.loads(path.with_suffix(".onnx.json").read_text())["description"]["graph_route"] == "reused"
    assert "<td>Graph<td>reused" in path.with_suffix(".onnx.html").read_text()

    edit_operator(monkeypatch)
    run_cli(*arguments).assert_error("exists", "--overwrite")
