"""The face stage: running the face network on each face of a restored frame, and blending its output in.

The *coarse output* is the frame as the first-stage network restored it. The face network takes an upright square crop
of both the capture and the coarse output. A face that exceeds one crop is refined in overlapping tiles, since the
network knows the panel's blur and noise only at the sensor's scale.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import ceil

import numpy as np

from ...artifacts.panel import Panel
from ...artifacts.roles import FACE_NETWORK
from ...artifacts.signature import BOXES, CAPTURE, COARSE_OUTPUT
from ...core.errors import DownloadError, UnderglassWarning
from ...core.files import StrPath
from ...core.geometry import SensorRoi, Size
from ...imaging.bit_depth import get_max_value, to_bit_depth
from ...imaging.color.transfer import Encoding
from ...imaging.face_alignment import FACE_CROP_SIZE, MAX_SINGLE_CROP_FACE_SIDE, Face, FaceCrop
from ..tflite.session import InferenceSession
from .detector import MAX_FACE_COUNT, FaceDetector
from .download import get_local_source

_MIN_FACE_SIDE = 144
"""The smallest face that the face network improves, by the side of its FFHQ square in pixels of the crop."""
_MIN_FRAME_SCALE = 0.5
_MAX_CROP_SCALE = 1.125
"""The largest scale of a crop relative to the sensor. A frame with a larger one is reduced by an integer factor."""
_TILED_CORRECTION_STRENGTH = 0.5
"""A face that needs several crops is softer than the faces that the network is trained on, so the full correction
oversharpens it."""
_FADE_START_RADIUS = 0.42
_FADE_END_RADIUS = 0.62
"""The distances from a face's centre, in side lengths, between which the blend weight falls from 1 to 0."""
_BORDER_FADE_PIXELS = 40
"""The width of the band along the crop's edge, in pixels of the crop, in which the blend weight falls to 0."""
_MAX_TILE_STRIDE = FACE_CROP_SIZE - _BORDER_FADE_PIXELS - 2
"""Neighbouring crops overlap by at least that band, also after their origins are rounded to even numbers."""
_VALIDATION_SET = "simulated"
"""The key of the stored scores on faces that the face network was not trained on."""


@dataclass(frozen=True)
class FaceRefinement:
    """The outcome of the face stage for one frame.

    Attributes:
        pixels: The frame, (H, W, 3).
        faces: The faces that were refined.
        skip_reasons: A message for each face that was not refined, or one for a frame that was not searched.
    """

    pixels: np.ndarray
    faces: list[Face] = field(default_factory=list)
    skip_reasons: list[str] = field(default_factory=list)


class FaceRefiner:
    """Detects and refines the faces of a frame. Its models are loaded when they are first needed.

    Args:
        load_network: Returns the face network.
        encoding: The transfer function of the frames.
        threads: The number of CPU threads, or None for all CPUs.
        is_required: Whether an unavailable detector is an error. Otherwise it is a warning, and no face is found.
        face_models: A directory with the detector's models or their wheel. By default they come from the cache.
    """

    def __init__(
        self,
        load_network: Callable[[], InferenceSession],
        encoding: Encoding,
        threads: int | None,
        is_required: bool,
        face_models: StrPath | None = None,
    ) -> None:
        self._load_network = load_network
        self._encoding = encoding
        self._threads = threads
        self._face_models = get_local_source(face_models)
        # A local source that lacks the models is invalid input.
        self._is_required = is_required or self._face_models is not None

    def __call__(
        self, capture: np.ndarray, coarse_output: np.ndarray, sensor_roi: SensorRoi, is_aligned_face: bool
    ) -> FaceRefinement:
        """Return the refined frame, with the faces that were refined and the reasons for skipping others.

        Args:
            capture: The input frame, (H, W, 3) uint8 or uint16.
            coarse_output: The restored frame, with the same shape and dtype.
            sensor_roi: The part of the sensor that the frame shows.
            is_aligned_face: Whether the entire frame is one FFHQ-aligned face.

        Raises:
            DownloadError: The detector is required and unavailable.
        """
        if not is_aligned_face and not sensor_roi.is_within_scales((_MIN_FRAME_SCALE, np.inf)):
            reason = f"the frame's scale is {sensor_roi.scale:.2f}, expected at least {_MIN_FRAME_SCALE}"
            return FaceRefinement(coarse_output, skip_reasons=[f"face detection skipped: {reason}"])
        reduction = _compute_reduction(sensor_roi)
        skip_reasons: list[str] = []
        if is_aligned_face:
            faces = [self._locate_aligned_face(coarse_output, sensor_roi.frame)]
        else:
            faces, skip_reasons = _select_faces(self._detect_faces(coarse_output), reduction * _MIN_FACE_SIDE)
        if not faces:
            return FaceRefinement(coarse_output, faces, skip_reasons)
        pixels = refine_faces(
            self._network, capture, coarse_output, faces, fade=not is_aligned_face, reduction=reduction
        )
        return FaceRefinement(pixels, faces, skip_reasons)

    @cached_property
    def _network(self) -> InferenceSession:
        return self._load_network()

    @cached_property
    def _detector(self) -> FaceDetector | None:
        try:
            return FaceDetector(self._threads, self._face_models)
        except DownloadError as error:
            if self._is_required:
                raise
            warnings.warn(f"face detection is skipped: {error}", UnderglassWarning, stacklevel=2)
            return None

    def _locate_aligned_face(self, pixels: np.ndarray, frame: Size) -> Face:
        template_face = Face.from_aligned_image(frame)
        if self._detector is None:
            return template_face
        return self._detector.find_near(to_bit_depth(pixels, 8), template_face) or template_face

    def _detect_faces(self, pixels: np.ndarray) -> list[Face]:
        if min(pixels.shape[:2]) < _MIN_FACE_SIDE // 2 or self._detector is None:
            return []
        return self._detector(to_bit_depth(pixels, 8), self._encoding, max_count=None)


def _compute_reduction(sensor_roi: SensorRoi) -> int:
    """Return the smallest integer factor that reduces the frame to `_MAX_CROP_SCALE` or less."""
    if sensor_roi.is_within_scales((0, _MAX_CROP_SCALE)):
        return 1
    return ceil(sensor_roi.scale / _MAX_CROP_SCALE)


def _select_faces(faces: Sequence[Face], min_side: int) -> tuple[list[Face], list[str]]:
    """Return those of `faces`, which are sorted largest first, that are to be refined, and a message for each other."""
    selected: list[Face] = []
    skip_reasons = []
    for face in faces:
        subject = f"face at {face.center.real:.0f},{face.center.imag:.0f} skipped"
        if face.side_length < min_side:
            skip_reasons.append(f"{subject}: its size is {int(face.side_length)} pixels, expected at least {min_side}")
        elif len(selected) == MAX_FACE_COUNT:
            skip_reasons.append(f"{subject}: only the {MAX_FACE_COUNT} largest faces are refined")
        else:
            selected.append(face)
    return selected, skip_reasons


def should_refine_faces(panel: Panel, network: str) -> bool:
    """Return whether the face stage follows `network` by default.

    It does if `panel` has a face network that was quantized on the output of exactly these weights of `network`, and
    that scored higher than that output on validation faces.
    """
    if not panel.get_int8_path(FACE_NETWORK).exists() or FACE_NETWORK not in panel.networks:
        return False
    run = panel.read_weights_header(FACE_NETWORK).quantization
    if run is None or run.data.networks.get(network) != panel.read_weights_header(network).sha256:
        return False
    if _VALIDATION_SET not in run.scores or run.draft_scores is None:
        return False
    return run.scores[_VALIDATION_SET] > run.draft_scores[_VALIDATION_SET]


def refine_faces(
    network: InferenceSession,
    capture: np.ndarray,
    coarse_output: np.ndarray,
    faces: Sequence[Face],
    *,
    fade: bool = True,
    reduction: int = 1,
) -> np.ndarray:
    """Return a copy of `coarse_output` with the face network's output for each face blended in.

    Args:
        network: The face network.
        capture: The input frame, (H, W, 3) uint8 or uint16.
        coarse_output: The restored frame, with the same shape and dtype.
        faces: The faces to refine, in blending order.
        fade: Whether the blend weight falls with the distance from the face. Otherwise the entire crop is used.
        reduction: The factor by which the crops are reduced. Only the network's correction is enlarged again, so the
            finer detail of `coarse_output` is kept.
    """
    frame = Size.from_shape(coarse_output.shape)
    result = coarse_output.copy()
    for face in faces:
        is_tiled = face.side_length > reduction * MAX_SINGLE_CROP_FACE_SIDE
        crops = _list_tiles(face, frame, reduction) if is_tiled else [FaceCrop.from_face(face, frame, reduction)]
        correction, weights = _compute_correction(network, capture, coarse_output, face, crops)
        if is_tiled:
            correction *= _TILED_CORRECTION_STRENGTH
        left = crops[0].left
        top = crops[0].top
        height, width = weights.shape[:2]
        if fade:
            weights *= _compute_radial_weights(face, left, top, Size(width, height))
        slices = np.s_[top : top + height, left : left + width]
        refined = (coarse_output[slices] + correction).clip(0, get_max_value(result.dtype))
        result[slices] = np.rint(result[slices] + weights * (refined - result[slices]))
    return result


def _list_tiles(face: Face, frame: Size, reduction: int) -> list[FaceCrop]:
    """Return a grid of overlapping crops that covers `face` within `frame`, from the top left to the bottom right."""
    radius = _FADE_END_RADIUS * face.side_length
    half_side = reduction * FACE_CROP_SIZE / 2
    centers_by_axis = []
    for face_center, frame_length in zip((face.center.real, face.center.imag), frame, strict=True):
        first = max(0, face_center - radius) + half_side
        last = max(first, min(frame_length + 1, face_center + radius) - half_side)
        centers_by_axis.append(np.linspace(first, last, 1 + ceil((last - first) / (reduction * _MAX_TILE_STRIDE))))
    return [FaceCrop.from_face(face, frame, reduction, complex(x, y)) for x, y in product(*centers_by_axis)]


def _compute_correction(
    network: InferenceSession, capture: np.ndarray, coarse_output: np.ndarray, face: Face, crops: Sequence[FaceCrop]
) -> tuple[np.ndarray, np.ndarray]:
    """Run `network` on each of the `crops` of `face`, and cross-fade its corrections of `coarse_output`.

    Returns:
        The (H, W, 3) correction of the part of the frame from the first crop to the last, and (H, W, 1) weights that
        fall from 1 to 0 towards the edge of that part.
    """
    frame = Size.from_shape(coarse_output.shape)
    first = crops[0]
    rows, columns = crops[-1].slices
    correction = np.zeros(coarse_output[first.top : rows.stop, first.left : columns.stop].shape, np.float32)
    weight_sum = np.zeros_like(correction[..., :1])
    for crop in crops:
        inputs = {
            CAPTURE.name: crop.extract_pixels(capture),
            COARSE_OUTPUT.name: crop.extract_pixels(coarse_output),
            BOXES.name: crop.transform_face(face).get_component_boxes(),
        }
        output = network(None, *(inputs[spec.name] for spec in network.metadata.signature.inputs))
        difference = np.subtract(output, inputs[COARSE_OUTPUT.name], dtype=np.float32)
        row_weights = _compute_border_weights(crop.top, crop.reduction, frame.height)
        column_weights = _compute_border_weights(crop.left, crop.reduction, frame.width)
        weights = np.outer(row_weights, column_weights)[..., None]
        slices = replace(crop, left=crop.left - first.left, top=crop.top - first.top).slices
        correction[slices] += weights * crop.to_frame_region(difference, frame)
        weight_sum[slices] += weights
    correction /= weight_sum
    return correction, weight_sum.clip(max=1)


def _compute_radial_weights(face: Face, left: int, top: int, size: Size) -> np.ndarray:
    """Return (H, W, 1) weights that fall from 1 to 0 around `face`, for the region of `size` at (`left`, `top`)."""
    x = np.arange(size.width, dtype=np.float32) + (left + 0.5 - face.center.real)
    y = np.arange(size.height, dtype=np.float32) + (top + 0.5 - face.center.imag)
    radius = np.hypot(x, y[:, None])[..., None] / face.side_length
    return _apply_smoothstep((_FADE_END_RADIUS - radius) / (_FADE_END_RADIUS - _FADE_START_RADIUS))


def _compute_border_weights(start: int, reduction: int, frame_length: int) -> np.ndarray:
    """Return the weights of the pixels along one axis of a crop that begins at `start`."""
    end = start + reduction * FACE_CROP_SIZE
    centers = np.arange(start, min(end, frame_length), dtype=np.float32) + 0.5
    # Where the crop ends at the frame's edge, there is no seam to hide.
    distance_from_start = centers - start if start else np.inf
    distance_to_end = end - centers if end < frame_length else np.full_like(centers, np.inf)
    return _apply_smoothstep(np.minimum(distance_from_start, distance_to_end) / (reduction * _BORDER_FADE_PIXELS))


def _apply_smoothstep(x: np.ndarray) -> np.ndarray:
    x = x.clip(0, 1)
    return x * x * (3 - 2 * x)
