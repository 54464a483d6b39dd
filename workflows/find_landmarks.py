"""`landmarks`: detect the landmarks of aligned face images once, so that training needs no face detector."""

import json
from pathlib import Path

import numpy as np

from ..core.files import StrPath, check_output_path, write_bytes
from ..core.progress import ProgressCallback
from ..data.landmarks import LANDMARKS_FILE
from ..imaging.face_alignment import Face
from ..imaging.image_io import find_images, get_relative_stem, read_image
from ..runtime.faces.detector import FaceDetector


def find_landmarks(
    faces: StrPath,
    *,
    white: float | None = None,
    face_models: StrPath | None = None,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> tuple[Path, list[Path]]:
    """Write `landmarks.json` into a directory of face images, with five landmarks for each.

    Args:
        faces: The directory. Each image shows one face, aligned approximately as in the FFHQ dataset.
        white: The white level of 16-bit files, by default the one that each states.
        face_models: The directory of the face detector and the face mesh, by default the download cache.
        overwrite: Replace an existing `landmarks.json`.
        on_progress: Called with the fraction of the images that is done, and the last one's name.

    Returns:
        The path of the file, and the images in which no aligned face was found.

    Raises:
        ImageError: The directory has no images, or one is unreadable.
        OutputError: The file exists and `overwrite` is not set.
    """
    directory = Path(faces)
    image_paths = find_images(directory)
    output_path = directory / LANDMARKS_FILE
    check_output_path(output_path, overwrite)
    detector = FaceDetector(face_models=face_models)
    points_by_name = {}
    paths_without_face = []
    for index, path in enumerate(image_paths, 1):
        image = read_image(path, white_level=white)
        if face := detector.find_near(image.pixels, Face.from_aligned_image(image.size)):
            relative_points = np.stack([face.points.real, face.points.imag], 1) / image.size
            points_by_name[get_relative_stem(directory, path)] = relative_points.round(4).tolist()
        else:
            paths_without_face.append(path)
        if on_progress:
            on_progress(index / len(image_paths), path.name)
    # Unlike msgspec, `json` escapes the names that are not UTF-8.
    write_bytes(output_path, json.dumps(points_by_name, separators=(",", ":")).encode(), overwrite=overwrite)
    return output_path, paths_without_face
