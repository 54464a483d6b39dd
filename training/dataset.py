"""The images that a training run uses: their description (`Data`) and their loaded form (`TrainingDataset`).

A pair is a capture through the panel and a reference image of the same scene without it. A clean image has no capture;
it is split into tiles, from which scenes are composed and their captures simulated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ..artifacts.lineage import Dataset
from ..artifacts.panel import Panel
from ..artifacts.signature import Signature
from ..core.errors import ImageError
from ..core.files import StrPath, ensure_list
from ..data.dataset_records import compute_images_digest, compute_pairs_digest, describe_images, describe_pairs
from ..data.pairs import Pair, PairSet, PairSource, read_sensor_pairs
from ..synthesis.dead_leaves import generate_tiles
from ..synthesis.hdr_scenes import read_hdr_scenes
from ..synthesis.scenes import MAX_TILE_COUNT, TILE_SIDE, read_tiles, split_into_tiles
from .recipe import Recipe
from .sampling.reference_sampler import read_references

_MAX_PRELOADED_PAIRS = 64
"""When training on crops, the pairs may have any size and need not fit in memory."""


@dataclass(frozen=True)
class Data:
    """The images that `train` and `quantize_weights` use. At least one of `clean`, `pairs` and `faces` is required.

    Attributes:
        clean: Directories of clean images to simulate captures from. Without any, the references of `pairs` are used,
            or else `faces`.
        pairs: Real pairs of a capture and its reference, to train on.
        validation: Real pairs that are scored and never trained on.
        credit: The origin and licence of the images, for the model card.
        faces: Directories of clean, aligned faces. A face network needs them, unless `pairs` are such faces. Any other
            network treats them as `clean`.
        references: Directories of full frames from the same camera without the panel. They need no matching captures.
        white: The saturated value of 16-bit files, by default the one that each file states.
    """

    clean: Sequence[StrPath] = ()
    pairs: PairSource | None = None
    validation: PairSource | None = None
    credit: str = ""
    faces: Sequence[StrPath] = ()
    references: Sequence[StrPath] = ()
    white: float | None = None


class TrainingDataset:
    """The images of a `Data`, loaded for one network.

    Args:
        data: The images to load.
        panel: Supplies the sensor's size and the encoding.
        signature: The signature of the network.
        recipe: Selects crops or full frames, and the number of generated tiles.

    Attributes:
        uses_crops: Whether the network trains on crops instead of full frames.
        clean_directories: The directories of clean images.
        face_directories: The directories of faces. Empty unless the network is a face network.
        pairs: The training pairs, which are read on demand, or None.
        validation_pairs: The validation pairs, which are read on demand, or None.
        loaded_pairs: The training pairs in memory: all for full frames, and only the first ones for crops.
        tiles: (H, W, 3) uint8 tiles to compose scenes from.
        hdr_images: (H, W, 3) float32, the HDR images among the clean ones.
        references: (H, W, 3) uint8 unpaired reference frames.

    Raises:
        ImageError: There are no images to train on, or an image is invalid.
    """

    def __init__(self, data: Data, panel: Panel, signature: Signature, recipe: Recipe) -> None:
        self._data = data
        self._is_face_network = signature.purpose == "face_refinement"
        self.uses_crops = bool(recipe.data.crop_sizes or signature.size)
        self.clean_directories = ensure_list(data.clean)
        self.face_directories = ensure_list(data.faces)
        if self._is_face_network and not self.face_directories and data.pairs is None:
            raise ImageError(f"network {recipe.network} trains on faces; pass a directory of aligned faces as --faces")
        if not self.clean_directories and not self.face_directories and data.pairs is None:
            raise ImageError("there is no training data; pass clean images as --clean, or real pairs as --pairs")
        if not self._is_face_network:
            self.clean_directories = self.clean_directories + self.face_directories
            self.face_directories = []

        self.pairs = _open_pairs(data.pairs, data.white, panel)
        self.loaded_pairs = self._load_pairs(panel)
        self.validation_pairs = _open_pairs(data.validation, data.white, panel)
        self.tiles = self._load_tiles()
        self.tiles += generate_tiles(self.tiles, recipe.data.generated_tile_count, TILE_SIDE)
        self.hdr_images = read_hdr_scenes(self.clean_directories)
        self.references = read_references(ensure_list(data.references), panel, data.white)

    def describe_sources(self) -> list[Dataset]:
        """Return a record of each directory of images or pairs, for the header of the weights."""
        data = self._data
        return [
            *describe_images("clean image", ensure_list(data.clean)),
            *describe_images("face", ensure_list(data.faces)),
            *describe_images("reference frame", ensure_list(data.references)),
            *describe_pairs(data.pairs),
            *describe_pairs(data.validation, is_validation=True),
        ]

    def compute_digests(self) -> dict[str, str]:
        """Return hashes of the content that is trained on. They and their keys are stored in checkpoints."""
        return {
            "set of clean images": compute_images_digest(self.clean_directories),
            "set of faces or landmarks": compute_images_digest(self.face_directories, with_landmarks=True),
            "set of references": compute_images_digest(ensure_list(self._data.references)),
            "set of pairs": compute_pairs_digest(self.pairs, with_landmarks=self._is_face_network),
        }

    def _load_pairs(self, panel: Panel) -> list[Pair]:
        if self._data.pairs is None:
            return []
        if self.uses_crops:
            return list(islice(self.pairs or (), _MAX_PRELOADED_PAIRS))
        return read_sensor_pairs(self._data.pairs, panel.sensor, white=self._data.white, panel=panel)

    def _load_tiles(self) -> list[np.ndarray]:
        """Return tiles of the clean images, or else of the pairs' references, or else of the faces."""
        if not self.loaded_pairs:
            return read_tiles(self.clean_directories or self.face_directories, self._data.white)
        if tiles := read_tiles(self.clean_directories, self._data.white):
            return tiles
        tiles_per_pair = max(1, MAX_TILE_COUNT // len(self.loaded_pairs))
        pairs = self.loaded_pairs[:MAX_TILE_COUNT]
        return [tile for pair in pairs for tile in split_into_tiles(pair.reference, tiles_per_pair)]


def _open_pairs(source: PairSource | None, white_level: float | None, panel: Panel) -> PairSet | None:
    return None if source is None else PairSet(source, white=white_level, panel=panel)
