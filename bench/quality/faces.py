"""Per-face quality metrics of a restored image against its reference.

A face's components are its eyes, nose and mouth, each enclosed by a box.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...core.files import StrPath
from ...data.pairs import Pair
from ...imaging.color.transfer import Encoding
from ...imaging.face_alignment import FACE_CROP_SIZE, Face
from ...imaging.metrics import compute_psnr
from ...runtime.faces.detector import FaceDetector
from .arcface import IdentityAngleMetric

ImageMetric = Callable[[np.ndarray, np.ndarray], float | None]
"""Scores an image against its reference, both (H, W, 3) uint8. Returns None if they are too small."""


@dataclass(frozen=True)
class FaceScore:
    """The scores of one face, or a summary of several.

    Attributes:
        name: The pair's name, followed by "#1", "#2" and so on from left to right if it has several faces.
        component_psnr: PSNR in dB within the boxes of the eyes, the nose and the mouth.
        landmark_distance: The mean displacement of the face mesh's vertices, in pixels of a 512x512 aligned face.
        lpips: LPIPS of the rectangle that encloses the boxes, if requested.
        identity_angle: The angle in degrees between the ArcFace embeddings, if requested.
    """

    name: str
    component_psnr: float
    landmark_distance: float
    lpips: float | None
    identity_angle: float | None


class FaceScorer:
    """Detects the faces of a pair and scores their restoration."""

    def __init__(
        self,
        lpips: ImageMetric | None,
        arcface_path: StrPath | None,
        threads: int | None,
        face_models: StrPath | None = None,
    ) -> None:
        """Load the face detector and the optional metrics.

        Args:
            lpips: The LPIPS metric, or None to omit it.
            arcface_path: An ArcFace ONNX file, or None to omit the identity angle.
            threads: The detector's thread count. None uses all cores.
            face_models: The location of the detector's model files. None uses the cache.
        """
        self._lpips = lpips
        self._identity_angle = IdentityAngleMetric(Path(arcface_path)) if arcface_path else None
        self._detector = FaceDetector(threads, face_models)

    def __call__(self, pair: Pair, restored: np.ndarray, encoding: Encoding) -> list[FaceScore]:
        """Return a score for each face of `pair` in `restored`, (H, W, 3) uint8 in `encoding`, from left to right."""
        faces = self._detect_faces(pair, encoding)
        if len(faces) == 1:
            return [self._score_face(pair.name, faces[0], restored, pair)]
        return [
            self._score_face(f"{pair.name} #{number}", face, restored, pair) for number, face in enumerate(faces, 1)
        ]

    def _detect_faces(self, pair: Pair, encoding: Encoding) -> list[Face]:
        """Detect in the reference, so that every restoration of a pair is scored on the same faces."""
        aligned_face = None
        if pair.size.width == pair.size.height:
            aligned_face = self._detector.find_near(pair.reference, Face.from_aligned_image(pair.size))
        faces = [aligned_face] if aligned_face else self._detector(pair.reference, encoding)
        visible_faces = [face for face in faces if face.get_component_mask(pair.size).any()]
        return sorted(visible_faces, key=lambda face: face.center.real)

    def _score_face(self, name: str, face: Face, restored: np.ndarray, pair: Pair) -> FaceScore:
        reference = pair.reference
        mask = face.get_component_mask(pair.size)
        rows = np.flatnonzero(mask.any(axis=1))
        columns = np.flatnonzero(mask.any(axis=0))
        bounding_box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        restored_vertices = self._detector.compute_mesh_vertices(restored, face)
        reference_vertices = self._detector.compute_mesh_vertices(reference, face)
        mean_displacement = np.abs(restored_vertices - reference_vertices).mean()
        return FaceScore(
            name=name,
            component_psnr=compute_psnr(restored[mask], reference[mask]),
            landmark_distance=float(mean_displacement * FACE_CROP_SIZE / face.side_length),
            lpips=self._lpips(restored[bounding_box], reference[bounding_box]) if self._lpips else None,
            identity_angle=self._identity_angle(restored, reference, face) if self._identity_angle else None,
        )
