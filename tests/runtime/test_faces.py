"""Face detection, cropping and blending, and when the face stage is enabled."""

import json
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import underglass
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.imaging.face_alignment import FACE_CROP_SIZE, FFHQ_TEMPLATE, Face, FaceCrop
from underglass.model.registry import build_network
from underglass.model.tensors import to_tensor
from underglass.model.weights import load_weights, save_weights
from underglass.runtime.faces.detector import FaceDetector
from underglass.runtime.faces.refiner import FaceRefiner, refine_faces, should_refine_faces
from underglass.synthesis.face_compositing import FaceCompositor, crop_aligned_faces, find_face_samples
from underglass.synthesis.samples import Sample
from underglass.tests.helpers import save_image
from underglass.tests.runtime.sample_inputs import SENSOR, compute_gain, create_face_image

ASTRONAUT_EYES = np.array([204 + 102j, 246 + 105j])
"""Measured by hand in `data.astronaut()`."""


@pytest.fixture(scope="module")
def detector():
    return FaceDetector()


@given(st.floats(150, 1280), st.floats(-np.pi, np.pi), st.floats(0, 1500), st.floats(0, 900))
def test_face_crop_is_upright_and_transforms_landmarks_like_pixels(side, roll, x, y):
    frame_size = Size(1501, 901)
    frame = np.zeros((frame_size.height, frame_size.width, 3), np.uint8)
    frame[int(y), int(x)] = 255
    nose_centered_template = FFHQ_TEMPLATE - FFHQ_TEMPLATE[2]
    face = Face(nose_centered_template * side / FACE_CROP_SIZE * np.exp(1j * roll) + complex(x, y))

    crop = FaceCrop.from_face(face, frame_size)
    cropped_pixels = crop.extract_pixels(frame)
    cropped_face = crop.transform_face(face)

    assert abs(np.angle(cropped_face.pose)) <= np.pi / 4 + 1e-6
    nose = cropped_face.points[2]
    assert cropped_pixels[max(0, int(nose.imag) - 1) :, max(0, int(nose.real) - 1) :][:3, :3].any()
    np.testing.assert_array_equal(crop.to_frame_region(cropped_pixels, frame_size), frame[crop.slices])


@pytest.mark.parametrize("degrees", [0, 30, 90, 180, 270])
@pytest.mark.parametrize(("encoding", "gamma"), [("srgb", 1), ("linear", 2.2)])
def test_face_is_detected_at_any_roll_in_either_encoding(detector, degrees, encoding, gamma):
    image = Image.fromarray(data.astronaut()).rotate(degrees).point(lambda value: 255 * (value / 255) ** gamma)
    (face,) = detector(np.asarray(image), encoding)
    center = 256 + 256j
    expected = (ASTRONAUT_EYES - center) * np.exp(-1j * np.radians(degrees)) + center
    assert np.abs(face.points[:2] - expected).max() < 3


def test_landmarks_of_pasted_faces_match_the_detected_ones(detector, tmp_path, run_cli):
    save_image(Path("faces/her.png"), np.asarray(create_face_image(512).rotate(8)))
    save_image(Path("faces/.hidden.png"), data.coffee())
    assert run_cli("landmarks", "faces").exit_code == 0
    run_cli("landmarks", "faces").assert_error("exists")

    canvas = torch.zeros(1, 3, 1088, 2112)
    faces = FaceCompositor(find_face_samples([tmp_path / "faces"])).paste_faces(canvas, 32, np.random.default_rng(3))
    pixels = (255 * canvas[0, :, 32:-32, 32:-32]).byte().permute(1, 2, 0).contiguous().numpy()
    relative_errors = [
        np.abs(detected.points - face.points).mean() / face.side_length
        for face in faces
        if (detected := detector.find_near(pixels, face))
    ]
    assert len(relative_errors) > 4
    assert np.median(relative_errors) < 0.015


class FakeFaceNetwork:
    """Adds `offset` to the coarse output, and records the capture and the boxes of each call."""

    def __init__(self, offset):
        self.metadata = SimpleNamespace(signature=get_face_signature())
        self.offset = offset
        self.calls = []

    def __call__(self, sensor_roi, capture, coarse_output, boxes):
        self.calls.append((capture, boxes))
        return coarse_output + self.offset


@cache
def get_face_signature():
    return build_network("dgformer").signature


def create_face(side, center, roll=0):
    template = Face(FFHQ_TEMPLATE)
    return Face((template.points - template.center) * side / FACE_CROP_SIZE * np.exp(1j * roll) + center)


def test_blend_has_no_seam():
    gray = np.full((1024, 2048, 3), 100, np.uint8)
    faces = [create_face(768, 684 + 535j), create_face(512, 956 + 590j), create_face(800, 1812 + 280j)]
    blended = refine_faces(FakeFaceNetwork(60), gray, gray, faces).astype(int)
    assert all(blended[int(face.center.imag), int(face.center.real), 0] == 160 for face in faces)
    assert (blended.max(), blended[-1, 0, 0]) == (160, 100)
    assert max(np.abs(np.diff(blended, axis=axis)).max() for axis in (0, 1)) <= 4


@pytest.mark.parametrize(
    ("side", "roll", "reduction", "expected_offset"), [(900, 0, 1, 30), (1500, np.pi / 2, 1, 30), (700, np.pi, 2, 60)]
)
def test_large_face_is_corrected_uniformly_and_keeps_its_detail(side, roll, reduction, expected_offset):
    texture = np.random.default_rng(0).integers(150, size=(901, 1501, 3), dtype=np.uint8)
    face = create_face(side, 800 + 400j, roll)
    capture = np.zeros_like(texture)
    capture[face.get_component_mask(Size(1501, 901))] = 255
    network = FakeFaceNetwork(60)

    offsets = refine_faces(network, capture, texture, [face], reduction=reduction)[..., 0] - texture[..., 0].astype(int)

    rows, columns = np.indices(offsets.shape)
    assert (offsets[np.hypot(columns - 800, rows - 400) < 0.4 * side] == expected_offset).all()
    assert max(np.abs(np.diff(offsets, axis=axis)).max() for axis in (0, 1)) <= 2
    box_values = [
        crop[int(y), int(x), 0]
        for crop, boxes in network.calls
        for x, y in boxes.reshape(4, 2, 2).mean(1)
        if min(x, y) >= 0 and max(x, y) < FACE_CROP_SIZE
    ]
    assert len(box_values) >= 4
    assert set(box_values) == {255}


@pytest.mark.parametrize(
    ("sensor_side", "face_sides", "expected_count", "expected_reasons"),
    [
        (320, [150, 100.5], 1, ["face at 90,70 skipped: its size is 100 pixels, expected at least 144"]),
        (160, [300, 200.5], 1, ["face at 90,70 skipped: its size is 200 pixels, expected at least 288"]),
        (320, [150] * 17, 16, ["face at 90,70 skipped: only the 16 largest faces are refined"]),
        (1280, [300], 0, ["face detection skipped: the frame's scale is 0.25, expected at least 0.5"]),
    ],
)
def test_skipped_faces_are_reported(monkeypatch, sensor_side, face_sides, expected_count, expected_reasons):
    faces = [create_face(side, 90 + 70j) for side in face_sides]
    monkeypatch.setattr("underglass.runtime.faces.refiner.FaceDetector", lambda *_: lambda *_, max_count: faces)
    pixels = np.zeros((160, 320, 3), np.uint8)
    sensor_roi = resolve_sensor_roi(Size(320, 160), Size(sensor_side, sensor_side // 2))
    refinement = FaceRefiner(lambda: FakeFaceNetwork(1), "srgb", 1, True)(pixels, pixels, sensor_roi, False)
    assert (len(refinement.faces), refinement.skip_reasons) == (expected_count, expected_reasons)


@pytest.mark.parametrize("frame_size", [Size(700, 601), Size(190, 120)])
def test_training_crops_equal_those_of_restore(frame_size):
    pixels = np.random.default_rng(0).integers(256, size=(frame_size.height, frame_size.width, 3), dtype=np.uint8)
    face = create_face(300, 0.8 * complex(*frame_size), roll=1.4)
    (crop,) = crop_aligned_faces(Sample(to_tensor(pixels), to_tensor(255 - pixels)), [face])
    expected = FaceCrop.from_face(face, frame_size).extract_pixels(pixels)
    np.testing.assert_array_equal(crop.capture[0].permute(1, 2, 0), expected)
    np.testing.assert_array_equal(crop.clean[0].permute(1, 2, 0), 255 - expected)


@pytest.mark.slow
@pytest.mark.parametrize("panel", ["toled", "poled"])
def test_refinement_improves_rotated_large_and_partial_faces_and_skips_tiny_ones(panel):
    half_occluded_face = create_face_image(480).resize((300, 480)).crop((0, 0, 170, 480))
    scene = Image.fromarray(data.coffee()).resize(SENSOR)
    scene.paste(create_face_image(256), (300, 60))
    scene.paste(create_face_image(300).rotate(90), (700, 600))
    scene.paste(create_face_image(700), (1200, 60))
    scene.paste(create_face_image(320), (-70, 500))
    scene.paste(create_face_image(48), (900, 100))
    scene.paste(half_occluded_face, (450, 500))
    simulator = underglass.Simulator(panel)
    capture = simulator(np.asarray(scene))
    reference = simulator.simulate_reference(np.asarray(scene))

    restorer = underglass.Restorer(panel)
    refined = restorer(capture)
    unrefined = underglass.restore(capture, panel=panel, faces=False)

    assert 4 <= len(restorer.faces) <= 5
    masks = [face.get_component_mask(SENSOR) for face in restorer.faces]
    gains = [compute_gain(refined[mask], unrefined[mask], reference[mask]) for mask in masks]
    assert min(gains) > -0.4
    assert np.mean(gains) > 0.05
    assert all("expected at least 144" in reason for reason in restorer.skipped_faces)
    np.testing.assert_array_equal(refined[100:148, 900:948], unrefined[100:148, 900:948])


def test_image_without_a_face_is_unchanged_by_the_face_stage(run_cli):
    capture = data.coffee()[:350] // 2
    save_image(Path("in.png"), capture)
    result = run_cli("restore", "in.png", "--panel", "toled", "-o", "out.png", "--faces")
    assert "faces" not in result.stdout
    np.testing.assert_array_equal(Image.open("out.png"), underglass.restore(capture, panel="toled", faces=False))


def test_face_stage_is_off_by_default_after_other_first_stage_weights(toled_copy):
    assert should_refine_faces(underglass.Panel.open(toled_copy), "photo")
    assert not should_refine_faces(underglass.Panel.open(toled_copy), "preview")
    network, header = load_weights(toled_copy / "photo.safetensors")
    network.head.bias.data += 0.01
    save_weights(toled_copy / "photo.safetensors", "photo", network, header)
    assert not should_refine_faces(underglass.Panel.open(toled_copy), "photo")


def test_face_stage_is_off_by_default_if_it_scored_worse(toled_copy):
    network, header = load_weights(toled_copy / "dgformer.safetensors")
    header["quantization"]["draft_scores"]["simulated"] += 5
    save_weights(toled_copy / "dgformer.safetensors", "dgformer", network, header)
    assert not should_refine_faces(underglass.Panel.open(toled_copy), "photo")


@pytest.mark.slow
def test_face_network_trains_on_aligned_pairs_and_must_then_be_quantized(tmp_path, run_cli):
    save_image(Path("clean/nested/her.jpg"), np.asarray(create_face_image(1024)))
    underglass.synthesize("clean", "pairs", panel="poled", size=(512, 512))
    panel = shutil.copytree(underglass.Panel.open("poled").directory, tmp_path / "mine")
    command = ("train", "dgformer", "--panel", panel, "--overwrite", "--init", panel / "dgformer.safetensors", "--json")
    run_cli(*command, "--clean", "pairs").assert_error("--faces")

    result = run_cli(*command, "--pairs", "pairs", "--steps", 12, "--set", "optimizer.learning_rate=1e-3")
    training = json.loads(result.stdout)
    assert training["scores"]["fitted"] > training["draft_scores"]["fitted"]
    assert not should_refine_faces(underglass.Panel.open(panel), "photo")
    run_cli("restore", "pairs/LQ", "--panel", panel, "-o", "out", "--faces").assert_error("underglass quantize")
