"""Finding faces and their five landmarks with MediaPipe's face detector and face mesh.

The detector proposes candidates, and the mesh confirms each and locates its landmarks. Points are complex numbers
x + iy in pixels, so a similarity transform is `scale_rotation * point + translation`.
"""

from collections.abc import Iterator
from itertools import product
from math import ceil

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from ...core.files import StrPath
from ...imaging.codecs.pillow_limits import override_pillow_limits
from ...imaging.color.transfer import Encoding, convert_transfer
from ...imaging.face_alignment import FACE_CROP_SIZE, FFHQ_TEMPLATE, Face, fit_similarity_transform
from ..tflite.interpreter import load_interpreter
from .download import DETECTOR_MODEL, MESH_MODEL, load_face_model

MAX_FACE_COUNT = 16
_MAX_CANDIDATE_COUNT = 32 * MAX_FACE_COUNT
_MIN_FACE_DISTANCE = 0.25
"""Two faces whose centres are closer than this fraction of the larger one's side are the same face."""

_INPUT_SIDE = 192
"""The side of both models' square input."""
_MAX_TILES_PER_SIDE = 8
"""A detector tile covers the image's short side, but at least the long side divided by this."""
_ANCHORS_PER_SIDE = 48
_ANCHOR_COORDINATES = np.arange(_ANCHORS_PER_SIDE) + 0.5
_ANCHORS = (_ANCHOR_COORDINATES + 1j * _ANCHOR_COORDINATES[:, None]).ravel() * _INPUT_SIDE / _ANCHORS_PER_SIDE
# After its box, each detection has the x and y offsets of the eyes, the nose and the centre of the mouth.
_KEYPOINT_X_COLUMNS = slice(4, 12, 2)
_KEYPOINT_Y_COLUMNS = slice(5, 12, 2)

_LANDMARK_VERTICES = ((33, 133), (362, 263), (4, 4), (61, 61), (291, 291))
"""For each landmark of the FFHQ template, the two mesh vertices whose midpoint it is."""
_MESH_CROP_FRACTION = 0.92
"""The fraction of the side of a face's FFHQ square that the mesh model sees."""
_MESH_PASS_COUNT = 2
"""The second pass is cropped by the first one's landmarks, which are more accurate than the detector's."""


class FaceDetector:
    """Finds faces in (H, W, 3) uint8 images. Use one per thread.

    Args:
        threads: The number of CPU threads, or None for all CPUs.
        face_models: A directory with the two models or their wheel. By default they come from the user's cache.

    Raises:
        DownloadError: The models are unavailable.
    """

    def __init__(self, threads: int | None = None, face_models: StrPath | None = None) -> None:
        self._detector = load_interpreter(load_face_model(DETECTOR_MODEL, face_models), threads)
        self._mesh = load_interpreter(load_face_model(MESH_MODEL, face_models), threads)

    def __call__(
        self, pixels: np.ndarray, encoding: Encoding = "srgb", max_count: int | None = MAX_FACE_COUNT
    ) -> list[Face]:
        """Return the faces at any roll angle in `pixels`, whose transfer function is `encoding`, largest first.

        At most `max_count` are returned, or all if it is None.
        """
        image = Image.fromarray(pixels)
        candidates = sorted(self._detect_candidates(image, encoding), key=lambda candidate: -candidate[0])
        faces: list[Face] = []
        for _, estimate in candidates[:_MAX_CANDIDATE_COUNT]:
            if not _is_new_face(estimate, faces):
                continue
            face = self._confirm_face(image, estimate)
            if face and _is_new_face(face, faces):
                faces.append(face)
        return sorted(faces, key=lambda face: -face.side_length)[:max_count]

    def find_near(self, pixels: np.ndarray, estimate: Face) -> Face | None:
        """Return the face in `pixels` at about the position of `estimate`, or None if there is none."""
        return self._confirm_face(Image.fromarray(pixels), estimate)

    def compute_mesh_vertices(self, pixels: np.ndarray, face: Face) -> np.ndarray:
        """Return the 468 mesh vertices, as complex points, in the part of `pixels` that `face` covers."""
        vertices, _ = self._fit_mesh(Image.fromarray(pixels), face)
        return vertices

    def _confirm_face(self, image: Image.Image, face: Face) -> Face | None:
        for _ in range(_MESH_PASS_COUNT):
            vertices, logit = self._fit_mesh(image, face)
            if logit < 0:
                return None
            face = Face(vertices[np.array(_LANDMARK_VERTICES)].mean(1))
        return face

    def _fit_mesh(self, image: Image.Image, face: Face) -> tuple[np.ndarray, float]:
        """Return the mesh vertices in `image`, and the logit of the probability that the crop shows a face."""
        scale_rotation = face.pose * FACE_CROP_SIZE * _MESH_CROP_FRACTION / _INPUT_SIDE
        translation = face.center - scale_rotation * _INPUT_SIDE / 2 * (1 + 1j)
        crop = np.asarray(warp_similarity(image, scale_rotation, translation, _INPUT_SIDE), np.float32)
        # The mesh model fails on dark images, which most linear ones are, so the crop is normalized to its maximum.
        vertices, logit = _run_model(self._mesh, crop / max(crop.max(), 1))
        x, y, _ = vertices.reshape(-1, 3).T
        return scale_rotation * (x + 1j * y) + translation, logit.item()

    def _detect_candidates(self, image: Image.Image, encoding: Encoding) -> Iterator[tuple[float, Face]]:
        """Yield the logit and the face of each detection in square tiles that overlap by half or more."""
        tile_side = max(min(image.size), ceil(max(image.size) / _MAX_TILES_PER_SIDE))
        scale = tile_side / _INPUT_SIDE
        downscaled = image.resize([max(1, round(length / scale)) for length in image.size], reducing_gap=2)
        for left, top in product(_get_tile_offsets(downscaled.width), _get_tile_offsets(downscaled.height)):
            tile = np.asarray(downscaled.crop((left, top, left + _INPUT_SIDE, top + _INPUT_SIDE)))
            for logit, keypoints in self._detect_in_tile(convert_transfer(tile, encoding, "srgb")):
                yield logit, _fit_face((keypoints + complex(left, top)) * scale)

    def _detect_in_tile(self, tile: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each detection's logit and keypoints. All four rotations are tried: a sensor is seldom upright."""
        center = _INPUT_SIDE / 2 * (1 + 1j)
        for rot90_count in range(4):
            offsets, logits = _run_model(self._detector, np.rot90(tile, rot90_count) / np.float32(127.5) - 1)
            for index in np.flatnonzero(logits > 0):
                keypoints = offsets[index, _KEYPOINT_X_COLUMNS] + 1j * offsets[index, _KEYPOINT_Y_COLUMNS]
                keypoints = keypoints + _ANCHORS[index]
                yield logits[index].item(), (keypoints - center) * 1j**rot90_count + center


def warp_similarity(image: Image.Image, scale_rotation: complex, translation: complex, side: int) -> Image.Image:
    """Return a square of `side` pixels whose point p shows `image` at `scale_rotation * p + translation`.

    If that shrinks the image, it is first reduced by an integer factor, which prevents aliasing.
    """
    corners = scale_rotation * side * np.array([0, 1, 1j, 1 + 1j]) + translation
    # The bounding box, with a margin for the interpolation.
    left = int(corners.real.min()) - 2
    top = int(corners.imag.min()) - 2
    right = int(corners.real.max()) + 3
    bottom = int(corners.imag.max()) + 3
    factor = max(1, int(abs(scale_rotation)))
    with override_pillow_limits():
        reduced = image.crop((left, top, right, bottom)).reduce(factor)

    linear = scale_rotation / factor
    offset = (translation - complex(left, top)) / factor
    matrix = (linear.real, -linear.imag, offset.real, linear.imag, linear.real, offset.imag)
    return reduced.transform((side, side), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


def _get_tile_offsets(length: int) -> list[int]:
    max_offset = max(0, length - _INPUT_SIDE)
    tile_count = ceil(max_offset / _INPUT_SIDE * 2) + 1
    offsets: list[int] = np.linspace(0, max_offset, tile_count, dtype=int).tolist()
    return offsets


def _fit_face(keypoints: np.ndarray) -> Face:
    """Return the FFHQ template, fitted to the detector's four `keypoints`."""
    mouth_center = FFHQ_TEMPLATE[3:].mean()
    scale_rotation, translation = fit_similarity_transform(np.append(FFHQ_TEMPLATE[:3], mouth_center), keypoints)
    return Face(scale_rotation * FFHQ_TEMPLATE + translation)


def _is_new_face(face: Face, known_faces: list[Face]) -> bool:
    return all(
        abs(face.center - other.center) > _MIN_FACE_DISTANCE * max(face.side_length, other.side_length)
        for other in known_faces
    )


def _run_model(interpreter: Interpreter, image: np.ndarray) -> list[np.ndarray]:
    """Return the model's outputs for one float `image`, without their batch axis."""
    interpreter.tensor(interpreter.get_input_details()[0]["index"])()[0] = image
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"])[0] for details in interpreter.get_output_details()]
