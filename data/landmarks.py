"""Reading `landmarks.json`, the stored landmarks of a directory of aligned face images.

`underglass landmarks` writes the file, so that training needs no face detector and thus no LiteRT. It maps each
image's relative path, without the extension, to five [x, y] as fractions of the width and height: the eye on the left,
the other eye, the tip of the nose, and the left and right corner of the mouth.
"""

import json
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from ..core.errors import ImageError
from ..core.geometry import Size
from ..imaging.face_alignment import Face

LANDMARKS_FILE = "landmarks.json"

_Coordinate = Annotated[float, msgspec.Meta(ge=-1, le=2)]
_Point = tuple[_Coordinate, _Coordinate]
_PointsByName = dict[str, tuple[_Point, _Point, _Point, _Point, _Point]]


class LandmarkTable:
    """The landmarks of the images in `directory`, if it has the file. Raises `ImageError` if it is damaged."""

    def __init__(self, directory: Path) -> None:
        path = directory / LANDMARKS_FILE
        try:
            self._points = msgspec.convert(json.loads(path.read_bytes()), _PointsByName) if path.exists() else {}
        except (ValueError, msgspec.ValidationError) as error:
            raise ImageError(f"{path} is damaged ({error}); write it again with `underglass landmarks`") from error

    def get_face(self, name: str, size: Size) -> Face:
        """Return the face in image `name` of `size`. An unlisted image is assumed to be aligned like FFHQ's faces."""
        if name not in self._points:
            return Face.from_aligned_image(size)
        return Face(np.array([complex(x * size.width, y * size.height) for x, y in self._points[name]]))
