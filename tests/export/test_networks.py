"""The export of each network family. The slow conversions are cached per process, so their tests share this file."""

import json

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from skimage import data

import underglass
from underglass.cli.verification_output import print_verifications
from underglass.core.geometry import Size
from underglass.export.conversion import builder
from underglass.export.conversion.source import ExportSource
from underglass.export.exporter import write_verified_file
from underglass.export.formats import COREML, ONNX, TFLITE
from underglass.export.verification.reference import FloatReference
from underglass.imaging.bayer import mosaic_image
from underglass.imaging.face_alignment import FFHQ_TEMPLATE, Face
from underglass.imaging.metrics import compute_low_pass_psnr, compute_psnr
from underglass.model.layers.traversal import simulate_int8
from underglass.model.registry import NETWORKS, build_network
from underglass.model.tensors import to_pixels, to_tensor
from underglass.model.weights import load_weights, save_weights
from underglass.runtime.tflite.graph import Graph, read_model
from underglass.runtime.tflite.interpreter import ImageModel
from underglass.runtime.tflite.tensor_names import CONDITIONING_MAP_PREFIX, IO_OPS_PREFIX
from underglass.tests.export.helpers import ODD_SIZE, TOLED, simulate_capture

pytestmark = pytest.mark.slow

CLEAN = data.coffee()[: ODD_SIZE.height, : ODD_SIZE.width]
FIRST_NETWORK_OF_EACH_FAMILY = sorted({family: name for name, (family, _) in reversed(NETWORKS.items())}.values())
SMALL_PAPER_CONFIG = {"widths": [8, 8, 16, 16, 16], "spade_width": 8}


@pytest.fixture(scope="module")
def default_paths(tmp_path_factory):
    """The files of a default export, by network and precision."""
    results = underglass.export_tflite(size=ODD_SIZE, output=tmp_path_factory.mktemp("default"))
    assert [result.faults for result in results] == [[]] * 6
    return {(result.description.network, result.description.precision): result.path for result in results}


@pytest.fixture
def without_packed_graphs(monkeypatch):
    """Make export use the converter."""
    monkeypatch.setattr(builder, "_find_packed_graph", lambda *_: None)


def test_default_export_writes_three_networks_in_two_precisions(default_paths):
    stems = f"photo-{ODD_SIZE}", "dgformer-512x512", f"dmnet-{ODD_SIZE}"
    expected = [f"toled-{stem}-{precision}.tflite" for stem in stems for precision in ("int8", "fp16")]
    assert [path.name for path in default_paths.values()] == expected


@pytest.mark.parametrize("network_name", FIRST_NETWORK_OF_EACH_FAMILY)
def test_converted_graph_matches_pytorch(network_name, without_packed_graphs, single_test_image):
    source = ExportSource(TOLED, network_name, ODD_SIZE)
    content, route = builder.build_tflite_with_route(source, builder.create_metadata(source, "fp32"))
    assert route == "converted"
    (case,) = FloatReference(source).image_sets["simulated"]
    run_file = Interpreter(model_content=content).get_signature_runner()
    (output,) = run_file(**{spec.name: values[None] for spec, values in case.inputs.items()}).values()
    assert compute_psnr(255 * output[0], case.expected) > 90


def convert_to_first_release(path):
    """Rewrite a packed file without layer names, and with conditioning maps that are plain constants."""
    graph = Graph(path.read_bytes())
    map_operators = [
        operator
        for operator in graph.operators
        if graph.get_tensor_name(operator.outputs[0]).startswith(IO_OPS_PREFIX + CONDITIONING_MAP_PREFIX)
    ]
    additions = [operator for operator in map_operators if graph.get_operator_name(operator) == "ADD"]
    graph.redirect_tensors({operator.outputs[0]: operator.inputs[1] for operator in additions})
    graph.operators[:] = [operator for operator in graph.operators if operator not in map_operators]
    graph.prune_unused()
    kept_prefixes = IO_OPS_PREFIX, CONDITIONING_MAP_PREFIX, "capture", "restored"
    for index, tensor in enumerate(graph.tensors):
        if not graph.get_tensor_name(index).startswith(kept_prefixes):
            tensor.name = f"t{index}".encode()
    graph.set_metadata(graph.get_metadata())
    path.write_bytes(graph.to_bytes())


def test_panel_with_a_file_of_the_first_release_restores_and_exports(toled_copy, single_test_image, tmp_path):
    convert_to_first_release(toled_copy / "photo-int8.tflite")
    capture = simulate_capture(ODD_SIZE)
    restored = underglass.restore(capture, panel=toled_copy, faces=False)
    np.testing.assert_array_equal(restored, underglass.restore(capture, panel="toled", faces=False))
    (result,) = underglass.export_tflite(
        toled_copy, networks="photo", precisions="int8", size=ODD_SIZE, output=tmp_path
    )
    np.testing.assert_array_equal(ImageModel(result.path.read_bytes())(capture), restored)


def test_converted_dgformer_file_follows_its_boxes(default_paths, toled_copy, without_packed_graphs, capsys):
    (result,) = underglass.pack_panel(toled_copy, networks="dgformer")
    assert result.faults == []
    _, metadata = read_model(result.path)
    assert metadata.graph_route == "converted"
    print_verifications([result])
    assert "Graph converted from PyTorch: copy's dgformer." in capsys.readouterr().out

    network, _ = load_weights(TOLED.get_weights_path("dgformer"))
    simulate_int8(network)
    face = Image.fromarray(data.astronaut()[26:190, 142:306]).resize((512, 512))
    capture = underglass.Simulator(TOLED)(np.asarray(face))
    coarse_output = underglass.restore(capture, panel="toled", faces=False)
    run_converted = Interpreter(str(result.path)).get_signature_runner()
    run_reused = ImageModel(default_paths["dgformer", "int8"].read_bytes())
    outputs = []
    # Landmarks are x + iy: a subpixel shift to the right, and a large one downwards.
    for shift in (0.3, 120j):
        boxes = Face(FFHQ_TEMPLATE + shift).get_component_boxes()
        output = run_converted(capture=capture[None], draft=coarse_output[None], boxes=boxes[None])["restored"][0]
        with torch.no_grad():
            expected = network(to_tensor(capture), to_tensor(coarse_output), torch.tensor(boxes[None]))
        assert compute_psnr(output, to_pixels(expected)) > 52
        np.testing.assert_array_equal(run_reused(capture, coarse_output, boxes), output)
        outputs.append(output)
    assert (outputs[0] != outputs[1]).any()


def test_only_the_box_arithmetic_of_dgformer_is_float(default_paths):
    graph = Graph(default_paths["dgformer", "int8"].read_bytes())
    float_operators = {
        graph.get_operator_name(operator)
        for operator in graph.operators
        if graph.tensors[operator.outputs[0]].type == schema.TensorType.FLOAT32
        # XNNPACK fuses the uint8 conversions through float into lookup tables.
        and not graph.get_tensor_name(operator.outputs[0]).startswith(IO_OPS_PREFIX)
    }
    assert float_operators <= {"SLICE", "RESHAPE", "SUB", "ADD", "MUL", "DIV", "ABS", "CONCATENATION"}
    assert graph.get_metadata().signature.refines == "photo"


def test_dmnet_file_degrades_like_the_panel_model_with_the_given_noise(default_paths):
    run_file = Interpreter(str(default_paths["dmnet", "int8"])).get_signature_runner()
    noises = np.rint(128 + 32 * np.random.default_rng(0).standard_normal((2, 1, *CLEAN.shape))).clip(0, 255)

    def degrade_image(noise):
        return run_file(clean=CLEAN[None], noise=noise.astype(np.uint8))["capture"][0]

    capture = degrade_image(noises[0])
    np.testing.assert_array_equal(degrade_image(noises[0]), capture)
    simulator = underglass.Simulator(TOLED)
    physical_captures = [simulator(CLEAN, seed=seed) for seed in (0, 1)]
    assert compute_psnr(capture, degrade_image(noises[1])) == pytest.approx(compute_psnr(*physical_captures), abs=2)
    assert compute_low_pass_psnr(capture, physical_captures[0]) > compute_low_pass_psnr(CLEAN, physical_captures[0]) + 4


@pytest.fixture(scope="module")
def dmnet_reference():
    return FloatReference(ExportSource(TOLED, "dmnet", ODD_SIZE))


@pytest.mark.parametrize("export_format", [ONNX, COREML], ids=["onnx", "coreml"])
def test_dmnet_passes_in_another_format(dmnet_reference, export_format, tmp_path):
    metadata = builder.create_metadata(dmnet_reference.source, "int8")
    verifier = write_verified_file(export_format, tmp_path / f"file{export_format.suffix}", dmnet_reference, metadata)
    assert verifier.result.faults == []


def test_eval_runs_a_dmnet_file_at_another_size(default_paths, validation_pairs, run_cli):
    arguments = "eval", validation_pairs, "--panel", "toled", "--json"
    file_mean = json.loads(run_cli(*arguments, "--model", default_paths["dmnet", "fp16"]).stdout)[-1]
    network_mean = json.loads(run_cli(*arguments, "--network", "dmnet").stdout)[-1]
    assert file_mean["low_pass"] == pytest.approx(network_mean["low_pass"], abs=0.05)


def test_restore_rejects_a_dmnet_file(default_paths, validation_pairs, run_cli):
    options = "--panel", "toled", "--model", default_paths["dmnet", "fp16"], "-o", "out"
    run_cli("restore", validation_pairs / "LQ", *options).assert_error("synthesize")


def test_rdunet_file_matches_restore_and_is_fully_delegated_to_xnnpack(tmp_path):
    (result,) = underglass.export_tflite(networks="rdunet", precisions="int8", size=ODD_SIZE, output=tmp_path)
    assert result.faults == []
    model = ImageModel(result.path.read_bytes())
    expected = underglass.restore(CLEAN, panel="toled", network="rdunet")
    np.testing.assert_array_equal(model(mosaic_image(CLEAN)), expected)
    assert [operator["op_name"] for operator in model._interpreter._get_ops_details()].count("DELEGATE") == 1


def test_paper_configuration_exports_to_each_format(toled_copy, tmp_path):
    torch.manual_seed(0)
    network = build_network("rdunet-paper", SMALL_PAPER_CONFIG)
    network.head.bias.data += 0.5
    save_weights(toled_copy / "rdunet-paper.safetensors", "rdunet-paper", network, {"licences": []})
    reference = FloatReference(ExportSource(underglass.Panel.open(toled_copy), "rdunet-paper", ODD_SIZE))
    for export_format, precision in ((TFLITE, "fp16"), (COREML, "w8"), (ONNX, "fp32")):
        metadata = builder.create_metadata(reference.source, precision)
        verifier = write_verified_file(export_format, tmp_path / f"file{export_format.suffix}", reference, metadata)
        # Random weights restore nothing. That threshold is checked last, so the file has met all the others.
        assert "does not improve its input" in verifier.result.faults[0]


def test_last_layer_may_have_the_quantization_of_the_output(toled_copy, single_test_image, tmp_path):
    """The head of `rdunet-paper` is only rearranged into the output."""
    torch.manual_seed(0)
    network = build_network("rdunet-paper", SMALL_PAPER_CONFIG)
    network.head.range.log_stretch.data += 1
    save_weights(toled_copy / "rdunet-paper.safetensors", "rdunet-paper", network, {"licences": [], "quantization": {}})
    (result,) = underglass.export_tflite(
        toled_copy, networks="rdunet-paper", precisions="int8", size=Size(256, 128), output=tmp_path
    )
    assert "head" in result.layers
    assert not any("wrong scale" in message for message in result.faults)
