"""The face metrics of `eval`: identity angle, LPIPS, component PSNR and landmark distance."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

import underglass
from underglass.bench.quality.arcface import IdentityAngleMetric
from underglass.bench.quality.lpips_metric import LpipsMetric
from underglass.data.pairs import PairSet
from underglass.imaging.face_alignment import FFHQ_TEMPLATE, Face
from underglass.model.tensors import to_tensor
from underglass.runtime.faces.detector import FaceDetector
from underglass.tests.helpers import save_image
from underglass.tests.runtime.sample_inputs import create_face_image

PSNR_TOLERANCE = 2e-5


@pytest.fixture(scope="module")
def aligned_pairs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("aligned")
    save_image(directory / "clean" / "nested" / "her.jpg", np.asarray(create_face_image(1024)))
    underglass.synthesize(directory / "clean", directory / "pairs", panel="poled", size=(512, 512))
    return directory / "pairs"


def write_embedding_model(path, normalizes_input):
    """Write a substitute for ArcFace: a fixed projection, after mapping 0..255 to -1..1 if `normalizes_input`."""
    constants = {
        "matrix": np.random.default_rng(0).standard_normal((3 * 112 * 112, 64)),
        "offset": 127.5,
        "scale": 1 / 127.5,
    }
    nodes = []
    if normalizes_input:
        nodes.append(helper.make_node("Sub", ["image", "offset"], ["centered"]))
        nodes.append(helper.make_node("Mul", ["centered", "scale"], ["normalized"]))
    nodes.append(helper.make_node("Flatten", ["normalized" if normalizes_input else "image"], ["flat"]))
    nodes.append(helper.make_node("MatMul", ["flat", "matrix"], ["embedding"]))
    graph = helper.make_graph(
        nodes,
        "embedder",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["N", 3, 112, 112])],
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ["N", 64])],
        [numpy_helper.from_array(np.float32(value), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def compute_component_psnr(pairs_directory, **restore_options):
    (pair,) = PairSet(pairs_directory)
    mask = FaceDetector().find_near(pair.reference, Face(FFHQ_TEMPLATE)).get_component_mask(pair.size)
    restored = underglass.restore(pair.capture, panel="poled", **restore_options)
    return peak_signal_noise_ratio(pair.reference[mask], restored[mask])


@pytest.mark.parametrize("normalizes_input", [False, True])
def test_identity_angle_is_0_for_the_same_face_and_180_for_its_negative(tmp_path, normalizes_input):
    metric = IdentityAngleMetric(write_embedding_model(tmp_path / "a.onnx", normalizes_input))
    pixels = np.asarray(create_face_image(1024))
    face = Face(FFHQ_TEMPLATE + 256 + 256j)
    assert metric(pixels, pixels, face) == 0
    assert metric(255 - pixels, pixels, face) == pytest.approx(180, abs=2)


@pytest.mark.slow
def test_lpips_is_the_weighted_distance_of_normalized_features(random_vgg):
    import lpips

    images = (data.astronaut()[:64, :64], data.astronaut()[8:72, :64])
    mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    deviation = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    batch = (torch.cat([to_tensor(image) for image in images]) - mean) / deviation
    layers = random_vgg("vgg16")
    channel_weights = torch.load(f"{lpips.__path__[0]}/weights/v0.1/vgg.pth", "cpu")
    expected = 0
    for index, layer_count in enumerate((4, 9, 16, 23, 30)):
        first, second = torch.nn.functional.normalize(layers[:layer_count](batch).detach())
        expected += (channel_weights[f"lin{index}.model.1.weight"][0] * (first - second) ** 2).sum(0).mean().item()
    assert LpipsMetric()(*images) == pytest.approx(expected, rel=1e-2)


@pytest.mark.slow
def test_eval_reports_all_metrics_of_an_aligned_face(aligned_pairs, tmp_path, run_cli, random_vgg):
    arcface = write_embedding_model(tmp_path / "a.onnx", normalizes_input=False)
    options = ("--panel", "poled", "--json", "--network", "dgformer", "--arcface", arcface, "--lpips")
    report = json.loads(run_cli("eval", aligned_pairs, *options).stdout)
    (face,) = report["faces"]
    assert (face["name"], report["network"]) == ("nested/her", "dgformer")
    expected_psnr = compute_component_psnr(aligned_pairs, network="dgformer")
    assert face["component_psnr"] == pytest.approx(expected_psnr, abs=PSNR_TOLERANCE)
    assert report["mean"]["psnr"] > report["mean"]["capture_psnr"] + 8
    assert 0 < face["landmark_distance"] < 5
    assert 0 < face["identity_angle"] < 90
    assert min(face["lpips"], report["mean"]["lpips"]) > 0


@pytest.mark.slow
def test_eval_with_no_faces_scores_the_unrefined_output(aligned_pairs, run_cli):
    options = ("--panel", "poled", "--json", "--no-faces", "--face-scores")
    (face,) = json.loads(run_cli("eval", aligned_pairs, *options).stdout)["faces"]
    unrefined_psnr = compute_component_psnr(aligned_pairs, faces=False)
    refined_psnr = compute_component_psnr(aligned_pairs, network="dgformer")
    assert face["component_psnr"] == pytest.approx(unrefined_psnr, abs=PSNR_TOLERANCE)
    # Otherwise the assertion above could not distinguish the two outputs.
    assert abs(refined_psnr - unrefined_psnr) > 10 * PSNR_TOLERANCE


@pytest.mark.slow
def test_eval_names_an_invalid_arcface_file(aligned_pairs, tmp_path, run_cli):
    (tmp_path / "bad.onnx").write_bytes(b"junk")
    run_cli("eval", aligned_pairs, "--panel", "poled", "--arcface", "bad.onnx").assert_error("bad.onnx")
