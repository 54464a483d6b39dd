"""The landmarks of a face, and the square crop of a frame that a face network takes as input.

A point is a complex number x + iy in pixels, where the center of the top left pixel is 0.5 + 0.5i. FFHQ is the
Flickr-Faces-HQ dataset, whose images all show a face at the same position and scale. The components of a face are its
two eyes, its nose and its mouth.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..core.geometry import Size

FACE_CROP_SIZE = 512
"""The width and height of a face crop in pixels."""
MAX_SINGLE_CROP_FACE_SIDE = 832
"""The side of the largest face whose components fit into one crop."""
FFHQ_TEMPLATE = np.array([193.5 + 243j, 318.5 + 243j, 256 + 309j, 198.5 + 371j, 313.5 + 371j])
"""The landmarks in an FFHQ image of `FACE_CROP_SIZE`: the eyes, the tip of the nose and the corners of the mouth."""

_CROP_CENTER = FACE_CROP_SIZE / 2 * (1 + 1j)
_TEMPLATE_FACE_CENTER = 256 + 290j
_COMPONENT_BOX_SIZES = np.array([88 + 64j, 88 + 64j, 96 + 96j, 144 + 80j])
"""The width + i * height of each component's box, at the template's scale."""
_NOSE_BOX_OFFSET = 14j
"""From the center of the nose's box to the tip of the nose, at the template's scale."""


def fit_similarity_transform(source: np.ndarray, target: np.ndarray) -> tuple[complex, complex]:
    """Fit the rotation, scale and translation that map one set of points to another, by least squares.

    Args:
        source: (N,) complex points.
        target: The corresponding (N,) complex points.

    Returns:
        The `rotation_scale` and `translation` for which `rotation_scale * source + translation` is nearest to `target`.
    """
    centered = source - source.mean()
    rotation_scale = complex(np.vdot(centered, target) / np.vdot(centered, centered))
    translation = complex(target.mean() - rotation_scale * source.mean())
    return rotation_scale, translation


@dataclass(frozen=True)
class Face:
    """The position of a face in an image.

    Attributes:
        points: (5,) complex landmarks, in the order of `FFHQ_TEMPLATE`.
    """

    points: np.ndarray

    @classmethod
    def from_aligned_image(cls, size: Size) -> "Face":
        """Return the average face of an image of `size` whose central square is aligned as in FFHQ."""
        return cls((FFHQ_TEMPLATE - _CROP_CENTER) * min(size) / FACE_CROP_SIZE + complex(*size) / 2)

    @property
    def pose(self) -> complex:
        """The scale (magnitude) and the roll (angle) of the face relative to the template."""
        rotation_scale, _ = fit_similarity_transform(FFHQ_TEMPLATE, self.points)
        return rotation_scale

    @property
    def side_length(self) -> float:
        """The side, in pixels, of the square that FFHQ's alignment would crop around the face."""
        return FACE_CROP_SIZE * abs(self.pose)

    @property
    def center(self) -> complex:
        """The point on which a crop of the face is centered."""
        rotation_scale, translation = fit_similarity_transform(FFHQ_TEMPLATE, self.points)
        return rotation_scale * _TEMPLATE_FACE_CENTER + translation

    def get_component_boxes(self) -> np.ndarray:
        """Return (4, 4) float32 pixel coordinates: left, top, right and bottom of each eye, the nose and the mouth."""
        pose = self.pose
        left_eye, right_eye, nose_tip, *mouth_corners = self.points
        centers = np.array([left_eye, right_eye, nose_tip - _NOSE_BOX_OFFSET * pose, np.mean(mouth_corners)])
        sizes = _COMPONENT_BOX_SIZES
        is_sideways = abs(pose.imag) > abs(pose.real)
        if is_sideways:
            sizes = 1j * sizes.conj()  # Swaps width and height.
        half_sizes = abs(pose) * sizes / 2
        top_left = centers - half_sizes
        bottom_right = centers + half_sizes
        return np.stack([top_left.real, top_left.imag, bottom_right.real, bottom_right.imag], 1, dtype=np.float32)

    def get_component_mask(self, size: Size) -> np.ndarray:
        """Return an (H, W) bool mask, for an image of `size`, that is true inside the component boxes."""
        mask = np.zeros(size[::-1], bool)
        for left, top, right, bottom in np.rint(self.get_component_boxes()).clip(0).astype(int):
            mask[top:bottom, left:right] = True
        return mask


@dataclass(frozen=True)
class FaceCrop:
    """A square around a face, rotated upright by a multiple of 90 degrees and reduced to `FACE_CROP_SIZE`.

    Any other rotation, or a fractional scale, would interpolate the pixels and blur the detail that is to be restored.
    The network gets the remaining scale and roll from the component boxes.

    Attributes:
        left: The frame column of the square's left edge.
        top: The frame row of its top edge.
        rot90_count: The number of counterclockwise rotations of 90 degrees from the frame to the crop.
        reduction: The side of the block of frame pixels whose mean is one pixel of the crop. It exceeds 1 only
            in a frame that is enlarged relative to the sensor.
    """

    left: int
    top: int
    rot90_count: int
    reduction: int = 1

    @classmethod
    def from_face(cls, face: Face, frame_size: Size, reduction: int = 1, center: complex | None = None) -> "FaceCrop":
        """Return the crop of `face` with `reduction`, shifted where possible to lie inside a frame of `frame_size`.

        It is centered on `center`, by default the face's.
        """
        center = face.center if center is None else center
        return cls(
            left=_compute_crop_start(center.real, reduction * FACE_CROP_SIZE, frame_size[0]),
            top=_compute_crop_start(center.imag, reduction * FACE_CROP_SIZE, frame_size[1]),
            rot90_count=round(np.angle(face.pose) / (np.pi / 2)) % 4,
            reduction=reduction,
        )

    @property
    def side_length(self) -> int:
        """The side of the square in frame pixels."""
        return self.reduction * FACE_CROP_SIZE

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of the frame that the crop covers."""
        return slice(self.top, self.top + self.side_length), slice(self.left, self.left + self.side_length)

    def extract_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the upright (512, 512, 3) crop of a frame's (H, W, 3) `pixels`, mirrored beyond the frame's edges."""
        region = pixels[self.slices]
        height, width = region.shape[:2]
        square = np.pad(region, [(0, self.side_length - height), (0, self.side_length - width), (0, 0)], "symmetric")
        if self.reduction > 1:
            row_sums = square.reshape(FACE_CROP_SIZE, self.reduction, -1).sum(1, np.uint32)
            block_sums = row_sums.reshape(FACE_CROP_SIZE, FACE_CROP_SIZE, self.reduction, -1).sum(2)
            square = np.rint(block_sums / self.reduction**2).astype(pixels.dtype)
        return np.ascontiguousarray(np.rot90(square, self.rot90_count))

    def transform_face(self, face: Face) -> Face:
        """Return `face`, which is in frame coordinates, in the coordinates of the upright crop."""
        centered_points = (face.points - complex(self.left, self.top)) / self.reduction - _CROP_CENTER
        return Face(centered_points * (-1j) ** self.rot90_count + _CROP_CENTER)

    def to_frame_region(self, crop: np.ndarray, frame_size: Size) -> np.ndarray:
        """Return the part of an upright `crop` that belongs at `slices` in a frame of `frame_size`.

        `crop` is (512, 512, C). If `reduction` exceeds 1, it is enlarged by that factor, and the result is float32.
        """
        region = np.rot90(crop, -self.rot90_count)
        if self.reduction > 1:
            size = (self.side_length, self.side_length)
            planes = [Image.fromarray(plane) for plane in np.moveaxis(region, 2, 0).astype(np.float32)]
            region = np.dstack([np.asarray(plane.resize(size, Image.Resampling.BICUBIC)) for plane in planes])
        return region[: frame_size.height - self.top, : frame_size.width - self.left]


def _compute_crop_start(center: float, crop_length: int, frame_length: int) -> int:
    """Return the first row or column of a crop. It is even, which keeps the phase of the Bayer mosaic."""
    max_start = max(0, frame_length - crop_length + 1)
    return int(np.clip(center - crop_length / 2, 0, max_start)) // 2 * 2
