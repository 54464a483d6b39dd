"""Training data for the face network: pastes face images into scenes, and crops them out again as `restore` does.

A face has five landmarks, as complex numbers x + iy: the two eyes, the nose tip and the two corners of the mouth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.files import StrPath
from ..core.geometry import Size
from ..data.landmarks import LandmarkTable
from ..imaging.face_alignment import MAX_SINGLE_CROP_FACE_SIDE, Face, FaceCrop
from ..imaging.image_io import find_images, get_relative_stem, read_image
from ..model.tensors import copy_to_device
from .samples import Sample

_FACE_SIDE_RANGES = ((176, 416), (416, 608), (512, 512), (608, 768), (768, 1280), (1280, 2048))
"""The ranges of the side in pixels to which a face image is scaled."""
_FACE_SIDE_PROBABILITIES = (0.24, 0.27, 0.37, 0.07, 0.045, 0.005)
"""The probability of each range, per column of faces. A column of large faces covers much more of the frame."""
_MAX_FACE_SIDE_RATIO = 2
"""The largest side of a face, relative to the frame's shorter side. The components still fit into the frame."""
_PATCH_WIDTH_FRACTION_RANGE = (0.66, 0.9)
_PATCH_HEIGHT_FRACTION_RANGE = (0.8, 1)
_OVERHANG_RANGE = (-32, 96)
"""How many pixels before the frame's edge the first column, and the first patch of a column, starts."""
_MIN_REMAINING_WIDTH = 200
_MIN_VISIBLE_HEIGHT_FRACTION = 0.7
_MEAN_COLUMN_GAP = 40

_DEFOCUS_PROBABILITY = 0.2
_DEFOCUS_SCALE_RANGE = (0.45, 0.8)
_MIRROR_PROBABILITY = 0.5
_MIRRORED_LANDMARK_ORDER = [1, 0, 2, 4, 3]
_ROT90_PROBABILITIES = (0.82, 0.08, 0.02, 0.08)
_TILT_PROBABILITY = 0.25
_TILT_STD_DEGREES = 14
_STRETCH_PROBABILITY = 0.3
_LOG_STRETCH_STD = 0.06
"""Of the factor on a face's width alone, which gives it other proportions."""
_LANDMARK_STD_FRACTION = 0.004
"""The error of landmarks that are detected in a restored image, as a fraction of the face's side."""

_UNIT_GAMMA_PROBABILITY = 0.5
_GAMMA_RANGE = (0.9, 2.2)
_EXPOSURE_RANGE = (0.55, 1.2)
"""Values above 1 are clipped to 1."""
_LOG_COLOR_GAIN_STD = 0.04
_SATURATION_RANGE = (0.75, 1.2)

_MAX_CACHED_PIXELS = 250_000_000
"""About 950 faces of 512x512, in 750 MB."""


@dataclass(frozen=True)
class FaceSample:
    """An image file that shows one face.

    Attributes:
        path: The file.
        name: Its key in `landmarks`.
        landmarks: The landmarks of the images in its directory.
    """

    path: Path
    name: str
    landmarks: LandmarkTable

    def read_face(self) -> tuple[np.ndarray, Face]:
        """Return the (H, W, 3) uint8 pixels and the face in them. Raises `ImageError` if the file is unreadable."""
        image = read_image(self.path)
        return image.pixels, self.landmarks.get_face(self.name, image.size)


def find_face_samples(directories: Sequence[StrPath]) -> list[FaceSample]:
    """Return a sample for each image in `directories`. Raises `ImageError` for no images or damaged landmarks."""
    face_samples = []
    for directory in map(Path, directories):
        paths = find_images(directory)
        landmarks = LandmarkTable(directory)
        face_samples += [FaceSample(path, get_relative_stem(directory, path), landmarks) for path in paths]
    return face_samples


class FaceCompositor:
    """Pastes augmented faces into scenes. The first images that it reads stay cached on the scenes' device.

    Args:
        face_samples: The faces to draw from.
    """

    def __init__(self, face_samples: Sequence[FaceSample]) -> None:
        self._face_samples = face_samples
        self._cache: dict[int, tuple[Tensor, Face]] = {}
        self._cached_pixel_count = 0

    def paste_faces(self, scene: Tensor, margin: int, rng: np.random.Generator) -> list[Face]:
        """Fill a scene with columns of augmented faces.

        Args:
            scene: (1, 3, H, W), 0..1, modified in place: the frame, with `margin` pixels on each side.
            margin: The width of the margin.
            rng: The source of the layout and the augmentations.

        Returns:
            The pasted faces, at least one, in the frame's coordinates.
        """
        height, width = scene.shape[2:]
        frame = Size(width - 2 * margin, height - 2 * margin)
        frame_right = margin + frame.width
        frame_bottom = margin + frame.height
        faces: list[Face] = []
        left = margin - int(rng.integers(*_OVERHANG_RANGE))
        while not faces or left < frame_right - _MIN_REMAINING_WIDTH:
            face_side = _sample_face_side(frame, rng)
            top = margin - int(rng.integers(*_OVERHANG_RANGE))
            # Only the centre of each image is pasted, so that a frame holds more faces for the same simulation cost.
            patch_width = min(frame.width, int(face_side * rng.uniform(*_PATCH_WIDTH_FRACTION_RANGE)))
            patch_height = min(frame.height, int(face_side * rng.uniform(*_PATCH_HEIGHT_FRACTION_RANGE)))
            # The frame's edge may cut a face, but no face may lie entirely outside, even on a small sensor.
            top = max(min(top, frame_bottom - patch_height), margin - patch_height // 4)
            if not faces:
                left = max(min(left, frame_right - patch_width), margin - patch_width // 4)
            elif left + patch_width // 2 > frame_right:
                break
            while top + _MIN_VISIBLE_HEIGHT_FRACTION * patch_height < frame_bottom:
                image, face = self._load_face(int(rng.integers(len(self._face_samples))), scene.device)
                patch, face = _augment_geometry(image / 255, face, face_side, Size(patch_width, patch_height), rng)
                _paste_patch(scene, _augment_lighting(patch, rng), left, top)
                faces.append(Face(face.points + complex(left - margin, top - margin)))
                top += patch_height
            left += patch_width + int(rng.exponential(_MEAN_COLUMN_GAP))
        return faces

    def _load_face(self, index: int, device: torch.device) -> tuple[Tensor, Face]:
        """Return the (1, 3, H, W) uint8 image `index` on `device`, and the face in it."""
        if index in self._cache:
            return self._cache[index]
        pixels, face = self._face_samples[index].read_face()
        image = torch.tensor(pixels).to(device, non_blocking=True).permute(2, 0, 1)[None]
        if self._cached_pixel_count < _MAX_CACHED_PIXELS:
            self._cache[index] = image, face
            self._cached_pixel_count += pixels.shape[0] * pixels.shape[1]
        return image, face


def crop_aligned_faces(sample: Sample, faces: Sequence[Face], rng: np.random.Generator | None = None) -> list[Sample]:
    """Return, for each of `faces` in the single frame of `sample`, the face network's crops and its boxes.

    The crops are uint8 and on the device of `sample`, and have the values of `FaceCrop.extract_pixels`. The boxes are
    on the CPU. With `rng`, a face that exceeds one crop is cropped around a random landmark instead of its center.
    """
    frame = Size.from_shape(sample.clean.shape[2:])
    images = [image for image in (sample.capture, sample.clean, sample.draft) if image is not None]
    code_values = torch.cat([image[:1] for image in images]).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
    crops = []
    for face in faces:
        is_tiled = face.side_length > MAX_SINGLE_CROP_FACE_SIDE
        center = complex(rng.choice(face.points)) if rng and is_tiled else None
        face_crop = FaceCrop.from_face(face, frame, center=center)
        capture, clean, *draft = _extract_crop(code_values, face_crop).split(1)
        boxes = torch.from_numpy(face_crop.transform_face(face).get_component_boxes())[None]
        crops.append(Sample(capture, clean, draft=draft[0] if draft else None, boxes=boxes))
    return crops


def _extract_crop(code_values: Tensor, crop: FaceCrop) -> Tensor:
    """Return `crop`, which has no reduction, of the (N, 3, H, W) `code_values`."""
    square = code_values[..., crop.slices[0], crop.slices[1]]
    for axis in (2, 3):
        while square.shape[axis] < crop.side_length:
            square = torch.cat([square, square.flip(axis)], axis)
        square = square.narrow(axis, 0, crop.side_length)
    return square.rot90(crop.rot90_count, (2, 3)).clone()


def _sample_face_side(frame: Size, rng: np.random.Generator) -> int:
    low, high = _FACE_SIDE_RANGES[rng.choice(len(_FACE_SIDE_RANGES), p=_FACE_SIDE_PROBABILITIES)]
    return min(int(rng.integers(low, high, endpoint=True)), _MAX_FACE_SIDE_RATIO * min(frame))


def _paste_patch(scene: Tensor, patch: Tensor, left: int, top: int) -> None:
    """Copy `patch` into `scene` at (`left`, `top`), without the parts that lie outside `scene`."""
    x = max(0, left)
    y = max(0, top)
    region = scene[..., y : top + patch.shape[2], x : left + patch.shape[3]]
    region.copy_(patch[..., y - top :, x - left :][..., : region.shape[2], : region.shape[3]])


def _augment_geometry(
    image: Tensor, face: Face, face_side: int, patch_size: Size, rng: np.random.Generator
) -> tuple[Tensor, Face]:
    """Scale the shorter side to `face_side`, randomly blur, stretch, mirror and rotate, and crop to `patch_size`."""
    size = Size.from_shape(image.shape[2:])
    scale = face_side / min(size)
    stretch = np.exp(rng.normal(0, _LOG_STRETCH_STD)) if rng.random() < _STRETCH_PROBABILITY else 1
    scaled_size = Size(round(size.width * scale * stretch), round(size.height * scale))
    points = (face.points - complex(*size) / 2) * scale
    points = points.real * stretch + 1j * points.imag
    if rng.random() < _DEFOCUS_PROBABILITY:
        lengths = [max(1, round(length * rng.uniform(*_DEFOCUS_SCALE_RANGE))) for length in scaled_size]
        image = _resize_image(image, Size(*lengths))
    image = _resize_image(image, scaled_size)
    if rng.random() < _MIRROR_PROBABILITY:
        image = image.flip(3)
        points = -points.conj()[_MIRRORED_LANDMARK_ORDER]

    rotation = (-1j) ** int(rng.choice(4, p=_ROT90_PROBABILITIES))
    if rng.random() < _TILT_PROBABILITY:
        rotation *= np.exp(1j * np.radians(rng.normal(0, _TILT_STD_DEGREES)))
    patch, image_center = _rotate_and_crop(image, rotation, patch_size)
    landmark_errors = _LANDMARK_STD_FRACTION * face_side * (rng.standard_normal(5) + 1j * rng.standard_normal(5))
    return patch, Face(points * rotation + image_center + landmark_errors)


def _resize_image(image: Tensor, size: Size) -> Tensor:
    if Size.from_shape(image.shape[2:]) == size:
        return image
    return F.interpolate(image, (size.height, size.width), mode="bicubic", antialias=True)


def _rotate_and_crop(image: Tensor, rotation: complex, patch_size: Size) -> tuple[Tensor, complex]:
    """Return the central patch of `image` after the unit complex `rotation`, and the image's centre in that patch.

    The centre is placed so that a multiple of 90 degrees maps pixels onto pixels, without blurring them.
    """
    height, width = image.shape[2:]
    is_sideways = abs(rotation.imag) > abs(rotation.real)
    rotated_size = Size(height, width) if is_sideways else Size(width, height)
    center = complex(
        patch_size.width // 2 + rotated_size.width % 2 / 2, patch_size.height // 2 + rotated_size.height % 2 / 2
    )
    x = torch.arange(patch_size.width, device=image.device) + (0.5 - center.real)
    y = torch.arange(patch_size.height, device=image.device)[:, None] + (0.5 - center.imag)
    cosine = float(rotation.real)
    sine = float(rotation.imag)
    grid = torch.stack([(x * cosine + y * sine) * (2 / width), (y * cosine - x * sine) * (2 / height)], 2)
    mode = "bicubic" if cosine and sine else "nearest"
    return F.grid_sample(image, grid[None], mode, padding_mode="reflection", align_corners=False), center


def _augment_lighting(patch: Tensor, rng: np.random.Generator) -> Tensor:
    gamma = 1 if rng.random() < _UNIT_GAMMA_PROBABILITY else rng.uniform(*_GAMMA_RANGE)
    exposure = min(1, rng.uniform(*_EXPOSURE_RANGE))
    gains = exposure * np.exp(_LOG_COLOR_GAIN_STD * rng.standard_normal((3, 1, 1)))
    patch = patch.mean(1, keepdim=True).lerp(patch, rng.uniform(*_SATURATION_RANGE)).clamp_(0, 1)
    return (patch**gamma * copy_to_device(gains, patch.device)).clamp_(0, 1)
