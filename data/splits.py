"""Splitting pairs into a training set and a validation set, so that no scene is in both."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

from ..imaging.bit_depth import to_bit_depth
from .pairs import Pair

MIN_VALIDATION_SCENES = 3
"""For a reliable score. The PSNR gain differs by several dB between scenes."""
_RECOMMENDED_SCENE_COUNT = 18
"""The fewest scenes of which `_VALIDATION_FRACTION` rounds to `MIN_VALIDATION_SCENES`."""
_VALIDATION_FRACTION = 0.14
_MAX_VALIDATION_SCENES = 12
_MIN_SAME_SCENE_CORRELATION = 0.75
"""Of two high-pass filtered thumbnails."""
_THUMBNAIL_SIZE = (24, 24)
_THUMBNAIL_SHADING_SIGMA = 3


@dataclass(frozen=True)
class PairSplit:
    """The result of `split_pairs`.

    Attributes:
        train: The pairs to calibrate and train on.
        validation: The pairs to score on. Empty if there is only one scene.
        validation_warnings: Each reason why the validation score is unreliable, as a sentence.
    """

    train: list[Pair]
    validation: list[Pair]
    validation_warnings: list[str]


def split_pairs(pairs: Sequence[Pair], validation_pairs: Sequence[Pair] = ()) -> PairSplit:
    """Hold out complete scenes of `pairs`, evenly spaced from dim to bright, unless `validation_pairs` are given."""
    all_labels = _label_scenes([*pairs, *validation_pairs])
    labels = all_labels[: len(pairs)]
    scene_count = len(set(labels))
    warnings = []
    if scene_count < len(pairs) * 2 / 3:
        warnings.append(
            f"The pairs are too similar: the {len(pairs)} pairs show only {_format_count(scene_count, 'scene')}."
        )

    if validation_pairs:
        train = list(pairs)
        validation = list(validation_pairs)
        validation_labels = all_labels[len(pairs) :]
        unseen_scenes = set(validation_labels) - set(labels)
        leaked_names = [pair.name for pair, label in zip(validation, validation_labels, strict=True) if label in labels]
        if leaked_names:
            warnings.append(f"These validation pairs show a scene of the training pairs: {', '.join(leaked_names)}.")
    else:
        unseen_scenes = _select_validation_scenes(pairs, labels)
        train = [pair for pair, label in zip(pairs, labels, strict=True) if label not in unseen_scenes]
        validation = [pair for pair, label in zip(pairs, labels, strict=True) if label in unseen_scenes]

    if len(unseen_scenes) < MIN_VALIDATION_SCENES:
        warnings.append(
            f"There are too few scenes for a reliable gain: {_format_count(len(unseen_scenes), 'unseen scene')} to "
            f"score on, where {MIN_VALIDATION_SCENES} are needed. Capture {_RECOMMENDED_SCENE_COUNT} different scenes, "
            "or pass more with --validation."
        )
    if simulated_count := sum(pair.simulation is not None for pair in validation or train):
        warnings.append(
            f"The gain is measured on {_format_count(simulated_count, 'simulated pair')}, "
            "and says little about real captures."
        )
    return PairSplit(train, validation, warnings)


def _select_validation_scenes(pairs: Sequence[Pair], labels: list[int]) -> set[int]:
    brightness = {
        label: to_bit_depth(pair.reference[::8, ::8], 8).mean() for pair, label in zip(pairs, labels, strict=True)
    }
    scenes = sorted(brightness, key=brightness.__getitem__)
    count = min(_MAX_VALIDATION_SCENES, max(1, round(_VALIDATION_FRACTION * len(scenes))), len(scenes) - 1)
    # The darkest and the brightest scene are trained on, since they show the offset and the flat field best.
    return {scenes[int((index + 0.5) * len(scenes) / count)] for index in range(count)}


def _label_scenes(pairs: Sequence[Pair]) -> list[int]:
    """Return a label for each pair, which is the same for all pairs that show one scene."""
    references = (Image.fromarray(to_bit_depth(pair.reference, 8)) for pair in pairs)
    images = [reference.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX) for reference in references]
    thumbnails = np.stack([np.asarray(image, np.float32) for image in images])
    shading = ndimage.gaussian_filter(thumbnails, (0, _THUMBNAIL_SHADING_SIGMA, _THUMBNAIL_SHADING_SIGMA, 0))
    features = (thumbnails - shading).reshape(len(pairs), -1)
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-3
    _, labels = connected_components(features @ features.T > _MIN_SAME_SCENE_CORRELATION)
    return list(labels)


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
