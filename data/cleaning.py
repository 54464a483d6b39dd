"""Cleaning a user's pairs, each a capture through the panel and a reference without it.

Swapped images, camera motion and exposure changes are repaired. Pairs that are unreadable, of another size, or not
of one scene are skipped. Each repair and each skipped file produces a warning for the user.
"""

from collections import Counter
from collections.abc import Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..core.errors import ImageError
from ..core.files import StrPath
from ..imaging.bit_depth import get_max_value, round_to_dtype
from ..imaging.color.transfer import Encoding, from_linear, to_linear
from ..imaging.image_io import get_relative_stem
from .file_matching import match_files
from .pairs import Pair, check_sensor_size, is_mat_path, read_mat_pairs, read_pair
from .registration import EdgeMatcher, SimilarityTransform, is_featureless

MAX_SENSOR_PIXELS = 21_000_000
"""Calibration and training hold full frames in memory."""
MAX_DATASET_PIXELS = 500_000_000
"""3 GB of 8-bit pairs. A 16-bit pixel counts twice. A larger set is subsampled evenly."""
_THREAD_COUNT = 4

_MIN_SAME_SCENE_NCC = 0.3
"""Of a pair's edges. Real pairs have 0.7 and more, and unrelated scenes mostly under 0.2."""
_MAX_CONTRAST_RATIO = 0.8
"""Real captures keep up to 0.6 of the reference's contrast, and swapped ones appear to have 1 to 6 times it."""
_MAX_PANEL_SHIFT_PIXELS = 1.5
"""A shift up to this that all pairs have in common is caused by the panel, and belongs in its PSF."""
_MAX_PANEL_ROTATION_SCALE = 0.002
"""A PSF that varies over the frame resembles a zoom of up to this."""
_MAX_ROTATION_RESIDUAL_RATIO = 0.8
"""Rotation and scale are corrected only if they reduce 1 - NCC to this fraction of that of a pure shift."""
_NEGLIGIBLE_SHIFT_PIXELS = 0.6
_MAX_MOTION_FRACTION = 0.05
"""Of the frame's longer side."""
_ALWAYS_ALIGNABLE_PIXELS = 12

_NEGLIGIBLE_STOPS = 0.25
_MIN_EXPOSURE_PAIR_COUNT = 3
_MAD_TO_SIGMA = 1.48
"""The standard deviation of a normal distribution over its median absolute deviation."""
_OUTLIER_SIGMAS = 3.5
_MAX_EXPOSURE_SPAN_STOPS = 0.5
_MIN_TRIMMED_PAIR_COUNT = 8
_TRIMMED_QUANTILES = (0.15, 0.85)
_MIN_REFERENCE_MEAN = 0.02
"""In linear intensity. In a darker scene, the sensor's additive offset outweighs the transmitted light."""

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _RegisteredPair:
    """A pair with the `transform` between its images, which is None if the scene has no edges."""

    pair: Pair
    transform: SimilarityTransform | None = None
    contrast_ratio: float = 0


class PairCleaner:
    """Reads pairs, and repairs or skips the defective ones. Call `equalize_exposures` once the encoding is known.

    Args:
        source: A directory of pairs, or a .mat file of the UDC 2020 dataset.
        white: The white level of 16-bit and .npy files, by default the one that each states.

    Attributes:
        path: `source` as a path.
        pairs: The usable pairs, all of one size, in the right order and aligned.
        warnings: One sentence for each repair and each skipped file.

    Raises:
        ImageError: No pair is usable, or the images are too small or too large.
    """

    def __init__(self, source: StrPath, white: float | None = None) -> None:
        self._white_level = white
        self.path = Path(source)
        self.warnings: list[str] = []
        pairs = self._select_sensor_size(self._read_pairs())
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            registered_pairs = self._collect_warnings(list(pool.map(_register_pair, pairs)))
        self._check_not_empty(registered_pairs)
        self.pairs = self._align_references(self._repair_swapped_pairs(registered_pairs))

    def find_exposure_outliers(self, encoding: Encoding) -> dict[str, float]:
        """Return, by pair name, how many stops brighter than the median each outlying capture is under `encoding`."""
        stops_by_name = self._compute_exposures(encoding)
        if len(stops_by_name) < _MIN_EXPOSURE_PAIR_COUNT:
            return {}
        median = float(np.median(list(stops_by_name.values())))
        deviations = {name: stops - median for name, stops in stops_by_name.items()}
        # Flare makes some scenes brighter than others, which the network has to learn.
        sigma = _MAD_TO_SIGMA * float(np.median([abs(deviation) for deviation in deviations.values()]))
        threshold = max(_NEGLIGIBLE_STOPS, _OUTLIER_SIGMAS * sigma)
        return {name: deviation for name, deviation in deviations.items() if abs(deviation) > threshold}

    def equalize_exposures(self, encoding: Encoding) -> None:
        """In each exposure outlier under `encoding`, darken the brighter image, which clips no pixel."""
        outliers = self.find_exposure_outliers(encoding)
        for index, pair in enumerate(self.pairs):
            if stops := outliers.get(pair.name):
                side = "capture" if stops > 0 else "reference"
                max_value = get_max_value(pair.capture.dtype)
                darkened = to_linear(np.arange(max_value + 1) / max_value, encoding) * 2 ** -abs(stops)
                lookup_table = round_to_dtype(from_linear(darkened, encoding) * max_value, pair.capture.dtype)
                self.pairs[index] = replace(pair, **{side: lookup_table[getattr(pair, side)]})
                self.warnings.append(
                    f"The exposure changed in {pair.name}: its {side} was darkened by {abs(stops):.2f} stops."
                )
        span = _compute_exposure_span(list(self._compute_exposures(encoding).values()))
        if span > _MAX_EXPOSURE_SPAN_STOPS:
            self.warnings.append(
                f"The captures' brightness relative to their references varies by {span:.1f} stops. "
                "If the exposure was not locked, capture the pairs again: no network can learn that variation."
            )

    def _compute_exposures(self, encoding: Encoding) -> dict[str, float]:
        exposures = {pair.name: _compute_exposure_stops(pair, encoding) for pair in self.pairs}
        return {name: stops for name, stops in exposures.items() if stops is not None}

    def _collect_warnings(self, results: list[_Result | str]) -> list[_Result]:
        """Move the strings among `results` to `warnings`, and return the rest."""
        self.warnings += [result for result in results if isinstance(result, str)]
        return [result for result in results if not isinstance(result, str)]

    def _match_files(self) -> dict[str, tuple[Path, Path]]:
        match = match_files(self.path)
        captures, references = match.unmatched
        if match.files or len(captures) != len(references):
            self.warnings += [f"Skipped: {path} has no partner of that name." for path in match.unmatched_paths]
            return match.files
        self.warnings.append("No file names match, so the images were paired in the order of their names.")
        return {
            get_relative_stem(self.path, capture): (capture, reference)
            for capture, reference in zip(captures, references, strict=True)
        }

    def _read_pairs(self) -> list[Pair]:
        if is_mat_path(self.path):
            return read_mat_pairs(self.path)
        files = self._match_files()

        def try_read_pair(name: str) -> Pair | str:
            try:
                return read_pair(name, *files[name], white=self._white_level)
            except ImageError as error:
                return f"Skipped: {error}."

        names = list(files)
        first_pair = next((result for result in map(try_read_pair, names) if isinstance(result, Pair)), None)
        if first_pair:
            stride = ceil(len(names) * first_pair.size.pixel_count * first_pair.capture.itemsize / MAX_DATASET_PIXELS)
            names = names[::stride]
        if len(names) < len(files):
            self.warnings.append(f"Only {len(names)} of the {len(files)} pairs are used, to fit in memory.")
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            return self._collect_warnings(list(pool.map(try_read_pair, names)))

    def _select_sensor_size(self, pairs: list[Pair]) -> list[Pair]:
        """Return the pairs of the most common size, which is taken as the sensor's."""
        self._check_not_empty(pairs)
        sensor = Counter(pair.size for pair in pairs).most_common(1)[0][0]
        check_sensor_size(sensor)
        if sensor.pixel_count > MAX_SENSOR_PIXELS:
            raise ImageError(
                f"the pairs are {sensor}, above the limit of {MAX_SENSOR_PIXELS // 10**6} megapixels; downscale them"
            )
        self.warnings += [
            f"Skipped: {pair.name} is {pair.size}, but the sensor is {sensor}." for pair in pairs if pair.size != sensor
        ]
        return [pair for pair in pairs if pair.size == sensor]

    def _check_not_empty(self, usable_pairs: Sized) -> None:
        if not usable_pairs:
            raise ImageError(" ".join([f"{self.path} has no usable pair.", *self.warnings[-1:]]))

    def _repair_swapped_pairs(self, registered_pairs: list[_RegisteredPair]) -> list[_RegisteredPair]:
        """A panel reduces contrast, so the image with clearly more contrast is the reference."""
        ratios = [registered.contrast_ratio for registered in registered_pairs if registered.transform]
        is_majority_swapped = 2 * sum(ratio > _MAX_CONTRAST_RATIO for ratio in ratios) > len(ratios)
        repaired_pairs = []
        swapped_names = []
        for registered in registered_pairs:
            if is_majority_swapped or registered.contrast_ratio > _MAX_CONTRAST_RATIO:
                swapped = _register_pair(_swap_images(registered.pair))
                max_ratio = _MAX_CONTRAST_RATIO * registered.contrast_ratio
                if isinstance(swapped, _RegisteredPair) and swapped.contrast_ratio < max_ratio:
                    registered = swapped
                    swapped_names.append(registered.pair.name)
            repaired_pairs.append(registered)
        if len(swapped_names) == len(registered_pairs):
            self.warnings.append(
                "The directories are swapped: the references have less contrast than the captures. They were exchanged."
            )
        else:
            self.warnings += [f"The images of {name} are swapped, and were exchanged." for name in swapped_names]
        return repaired_pairs

    def _align_references(self, registered_pairs: list[_RegisteredPair]) -> list[Pair]:
        """The reference is the image that is warped, since the capture's defects are fixed to the sensor."""
        panel_shift = _estimate_panel_shift(registered_pairs)
        pairs = []
        for registered in registered_pairs:
            pair = registered.pair
            if registered.transform:
                transform = replace(registered.transform, shift=registered.transform.shift - panel_shift)
                displacement = transform.compute_max_displacement(pair.size)
                if displacement > _NEGLIGIBLE_SHIFT_PIXELS:
                    pair = replace(pair, reference=transform.warp_reference(pair.reference))
                    self.warnings.append(
                        f"The camera moved in {pair.name}: its reference was aligned by {displacement:.1f} px."
                    )
            pairs.append(pair)
        return pairs


def _register_pair(pair: Pair) -> _RegisteredPair | str:
    """Return `pair` with its transform, or the warning that says why it is skipped."""
    if np.array_equal(pair.capture, pair.reference):
        return f"Skipped: the two images of {pair.name} are identical."
    if is_featureless(pair.reference):
        return _RegisteredPair(pair)
    matcher = EdgeMatcher(pair.capture, pair.reference)
    transform = matcher.estimate_transform(allow_rotation_scale=False)
    similarity = matcher.estimate_transform(allow_rotation_scale=True)
    if abs(similarity.rotation_scale) > _MAX_PANEL_ROTATION_SCALE:
        max_residual = _MAX_ROTATION_RESIDUAL_RATIO * (1 - matcher.compute_ncc(transform))
        if 1 - matcher.compute_ncc(similarity) < max_residual:
            transform = similarity
    max_displacement = max(_ALWAYS_ALIGNABLE_PIXELS, _MAX_MOTION_FRACTION * max(pair.size))
    is_too_far = transform.compute_max_displacement(pair.size) > max_displacement
    if is_too_far or matcher.compute_ncc(transform) < _MIN_SAME_SCENE_NCC:
        return f"Skipped: the images of {pair.name} show different scenes, or are too far apart to align."
    return _RegisteredPair(pair, transform, matcher.compute_contrast_ratio(transform))


def _swap_images(pair: Pair) -> Pair:
    return replace(
        pair,
        capture=pair.reference,
        reference=pair.capture,
        transfers=pair.transfers[::-1],
        camera_colors=pair.camera_colors and pair.camera_colors[::-1],
    )


def _estimate_panel_shift(registered_pairs: list[_RegisteredPair]) -> complex:
    """Return the median shift if it is small enough to be caused by the panel, and otherwise 0."""
    shifts = np.array([registered.transform.shift for registered in registered_pairs if registered.transform] or [0j])
    median = complex(np.median(shifts.real), np.median(shifts.imag))
    return median if abs(median) <= _MAX_PANEL_SHIFT_PIXELS else 0


def _compute_exposure_stops(pair: Pair, encoding: Encoding) -> float | None:
    """Return log2 of the capture's mean intensity over the reference's, or None if the scene is too dark."""
    max_value = get_max_value(pair.capture.dtype)
    capture_mean = to_linear(pair.capture[::5, ::5] / max_value, encoding).mean((0, 1))
    reference_mean = to_linear(pair.reference[::5, ::5] / max_value, encoding).mean((0, 1))
    if reference_mean.min() <= _MIN_REFERENCE_MEAN:
        return None
    return float(np.log2((capture_mean + 1e-4) / reference_mean).mean())


def _compute_exposure_span(stops: list[float]) -> float:
    """Return the range of `stops`, without the extremes if there are many values."""
    if len(stops) >= _MIN_TRIMMED_PAIR_COUNT:
        return float(np.ptp(np.quantile(stops, _TRIMMED_QUANTILES)))
    return float(np.ptp(stops)) if stops else 0
