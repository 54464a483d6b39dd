"""Reading pairs: the same scene photographed through the panel (the capture) and without it (the reference).

An encoding is the transfer function of pixel values, "linear" or "srgb". A file is tagged if its metadata states one.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..artifacts.lineage import Simulation
from ..artifacts.panel import Panel
from ..core.errors import ImageError
from ..core.files import StrPath
from ..core.geometry import Size
from ..imaging.bit_depth import to_bit_depth
from ..imaging.color.camera import CameraColor
from ..imaging.color.stated_transfer import CAMERA_RAW, TransferFunction
from ..imaging.color.transfer import Encoding
from ..imaging.dng import is_dng_path, read_dng
from ..imaging.image_io import read_image
from ..imaging.npy import is_npy_path
from .encoding_selection import check_processed_input, convert_to_panel_encoding, get_color_space, get_stated_encoding
from .file_matching import match_files
from .provenance import read_simulation
from .registration import MAX_SHIFT_PIXELS, find_shift
from .udc import SYNTH_TONE_CURVE, is_synth_file, read_synth, read_udc2020, read_udc_sit

MIN_SENSOR_SIDE = 64
"""The smallest width and height that calibration accepts, in pixels."""


@dataclass(frozen=True)
class Pair:
    """One scene with and without the panel.

    Attributes:
        name: The name that the two files share.
        capture: The image through the panel, (H, W, 3) in the full range of uint8 or uint16.
        reference: The image without the panel, with the same shape and dtype.
        simulation: What simulated the capture. None for a real pair.
        transfers: The transfer function that the capture's and the reference's file state. None for an untagged file.
        camera_colors: For DNG files, what renders the capture's and the reference's camera RGB as sRGB.
    """

    name: str
    capture: np.ndarray
    reference: np.ndarray
    simulation: Simulation | None = field(default=None, kw_only=True)
    transfers: tuple[TransferFunction | None, TransferFunction | None] = field(default=(None, None), kw_only=True)
    camera_colors: tuple[CameraColor, CameraColor] | None = field(default=None, kw_only=True)

    @property
    def size(self) -> Size:
        """The size of both images."""
        return Size.from_shape(self.capture.shape)

    def to_8_bits(self) -> "Pair":
        """Return this pair with uint8 images, which are what an INT8 file takes."""
        return replace(self, capture=to_bit_depth(self.capture, 8), reference=to_bit_depth(self.reference, 8))


class _PairImage(NamedTuple):
    """One decoded file of a pair."""

    pixels: np.ndarray
    transfer: TransferFunction | None = None
    camera_color: CameraColor | None = None


PairSource = StrPath | Sequence[Pair]
"""A directory of pairs, a .mat file of the UDC 2020 dataset, or pairs in memory."""


class PairSet:
    """An indexable set of pairs. A directory's files are read only when they are accessed.

    Args:
        source: A directory of pairs (see `match_files`), a .mat file of the UDC 2020 dataset, or pairs in memory.
        white: The white level of 16-bit and .npy files, by default the one that each states.
        panel: Convert the pairs to what this panel's networks take: uint8, in its encoding. By default they keep their
            bit depth and encoding.

    Attributes:
        names: The pairs' names, in the order of their indices.
        path: `source` as a path, or the current directory for pairs in memory.
        reference_directory: The directory that contains all references.

    Raises:
        ImageError: `source` is missing or has no pairs, or one of its files has no partner.
    """

    def __init__(self, source: PairSource, *, white: float | None = None, panel: Panel | None = None) -> None:
        self._white_level = white
        self._panel = panel
        self._is_from_files = isinstance(source, str | PathLike)
        self._loaded_pairs: Sequence[Pair] = ()
        self._files: dict[str, tuple[Path, Path]] = {}
        self.path = Path(source) if isinstance(source, str | PathLike) else Path()
        self.reference_directory = self.path.parent
        if not isinstance(source, str | PathLike):
            self._loaded_pairs = source
        elif is_mat_path(self.path):
            self._loaded_pairs = read_mat_pairs(self.path)
        else:
            match = match_files(self.path)
            if match.unmatched_paths:
                raise ImageError(f"{match.unmatched_paths[0]} has no partner of that name; add one or remove the file")
            self._files = match.files
            self.reference_directory = match.reference_directory
        self.names = [*self._files, *(pair.name for pair in self._loaded_pairs)]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Pair]:
        """Yield each pair. Raises `ImageError` for a pair from files that is misaligned."""
        for index in range(len(self)):
            pair = self[index]
            if self._is_from_files:
                self._check_alignment(pair)
            yield pair

    def __getitem__(self, index: int) -> Pair:
        if self._loaded_pairs:
            pair = self._loaded_pairs[index]
        else:
            name = self.names[index]
            pair = read_pair(name, *self._files[name], white=self._white_level)
        if self._panel is None:
            return pair
        pair = self._match_color_space(pair, self._panel, None)
        if any(pair.transfers):
            pair = _convert_pair(pair, self._panel)
        return pair.to_8_bits()

    def iter_for_scoring(self, panel: Panel, encoding: Encoding | None) -> Iterator[Pair]:
        """Yield each pair in the form in which `panel` restores it and it is scored.

        That is as it is stored, with two exceptions: DNG files are converted to the panel's color space, and SYNTH
        files are rounded to 8 bits, as that benchmark does.

        Args:
            panel: The panel that restores the captures.
            encoding: The user's encoding, if any.

        Raises:
            ImageError: A pair is unreadable or misaligned, or does not suit a panel that was calibrated on DNG files.
        """
        for pair in self:
            pair = self._match_color_space(pair, panel, encoding)
            yield pair.to_8_bits() if SYNTH_TONE_CURVE in pair.transfers else pair

    def get_paths(self, index: int) -> tuple[Path, Path] | None:
        """Return the capture's and the reference's file of the pair at `index`, or None if it is held in memory."""
        return self._files.get(self.names[index])

    def _match_color_space(self, pair: Pair, panel: Panel, encoding: Encoding | None) -> Pair:
        if pair.camera_colors:
            capture_color, reference_color = pair.camera_colors
            capture = capture_color.convert_pixels(pair.capture, "camera", get_color_space(panel))
            reference = reference_color.convert_pixels(pair.reference, "camera", get_color_space(panel))
            return replace(pair, capture=capture, reference=reference, camera_colors=None)
        if self._is_from_files and not pair.simulation:
            with name_pair_in_errors(pair):
                check_processed_input(panel, pair.transfers[0], encoding)
        return pair

    def _check_alignment(self, pair: Pair) -> None:
        shift_x, shift_y = find_shift(pair.capture, pair.reference)
        if max(abs(shift_x), abs(shift_y)) <= MAX_SHIFT_PIXELS:
            return
        if self._loaded_pairs:
            subject = f"image {pair.name} of {self.path} and its partner"
        else:
            subject = " and ".join(map(str, self._files[pair.name]))
        raise ImageError(
            f"{subject} are misaligned or show different scenes: they match best {shift_x} px across and "
            f"{shift_y} px down; align them to within {MAX_SHIFT_PIXELS} px, as `underglass adapt` does"
        )


def read_pair(name: str, capture_path: Path, reference_path: Path, *, white: float | None = None) -> Pair:
    """Read two files as a pair, in the encoding that they are stored in. It is uint16 if either has over 8 bits.

    Args:
        name: The pair's name.
        capture_path: An image or DNG file, or a .npy file of the UDC-SIT or the SYNTH dataset.
        reference_path: The same for the reference.
        white: The white level of 16-bit and .npy files, by default the one that each states.

    Raises:
        ImageError: A file is unreadable, the two differ in size, or only one is a DNG file.
    """
    if is_dng_path(capture_path) != is_dng_path(reference_path):
        raise ImageError(f"only one of {capture_path} and {reference_path} is a DNG file; use DNG for both or neither")
    capture = _read_pair_image(capture_path, white)
    reference = _read_pair_image(reference_path, white)
    capture_size = Size.from_shape(capture.pixels.shape)
    reference_size = Size.from_shape(reference.pixels.shape)
    if capture_size != reference_size:
        raise ImageError(f"{capture_path} is {capture_size}, but {reference_path} is {reference_size}")
    bit_depth = 8 * max(capture.pixels.itemsize, reference.pixels.itemsize)
    camera_colors = None
    if capture.camera_color and reference.camera_color:
        camera_colors = (capture.camera_color, reference.camera_color)
    return Pair(
        name,
        to_bit_depth(capture.pixels, bit_depth),
        to_bit_depth(reference.pixels, bit_depth),
        simulation=read_simulation(capture_path, reference_path),
        transfers=(capture.transfer, reference.transfer),
        camera_colors=camera_colors,
    )


def is_mat_path(path: Path) -> bool:
    """Return whether `path` names a MATLAB file."""
    return path.suffix.lower() == ".mat"


def read_mat_pairs(path: Path) -> list[Pair]:
    """Return the pairs of the UDC 2020 .mat file at `path` and its partner file, named by their indices."""
    captures, references = read_udc2020(path)
    return [
        Pair(str(index), np.ascontiguousarray(capture), np.ascontiguousarray(reference))
        for index, (capture, reference) in enumerate(zip(captures, references, strict=True))
    ]


def read_sensor_pairs(
    source: PairSource, sensor: Size | None = None, *, white: float | None = None, panel: Panel | None = None
) -> list[Pair]:
    """Read pairs that must each cover the full sensor.

    Args:
        source: The pairs.
        sensor: The sensor's size, by default that of the first pair.
        white: The white level of 16-bit and .npy files, by default the one that each states.
        panel: Convert the pairs to uint8 in this panel's encoding. By default they are left as stored.

    Raises:
        ImageError: A pair is unreadable, misaligned or of another size.
    """
    pair_set = PairSet(source, white=white, panel=panel)
    pairs = []
    for pair in pair_set:
        sensor = sensor or pair.size
        if pair.size != sensor:
            raise ImageError(f"{pair_set.path}: pair {pair.name} is {pair.size}, but the sensor is {sensor}")
        pairs.append(pair)
    return pairs


def check_sensor_size(sensor: Size) -> None:
    """Raise `ImageError` if `sensor` is too small to calibrate."""
    if min(sensor) < MIN_SENSOR_SIDE:
        raise ImageError(f"the pairs are {sensor}; calibration needs at least {MIN_SENSOR_SIDE} pixels on each side")


def check_same_color_space(pairs: Iterable[Pair]) -> None:
    """Raise `ImageError` if some of `pairs` are from DNG files and some are not, since no panel fits both."""
    names = {CAMERA_RAW in pair.transfers: pair.name for pair in pairs}
    if len(names) > 1:
        raise ImageError(
            f"pair {names[True]} is from DNG files, but pair {names[False]} is not; use DNG for all pairs or for none"
        )


def list_tags(pairs: Iterable[Pair]) -> list[str]:
    """Return the distinct tags of the files of `pairs`, for `PanelHeader.calibration_tags`."""
    return sorted({transfer.tag for pair in pairs for transfer in pair.transfers if transfer})


def find_stated_encoding(pairs: Iterable[Pair]) -> Encoding | None:
    """Return the encoding that the tagged files of `pairs` state, or None if all are untagged.

    Raises:
        ImageError: They state different encodings, or a curve that is neither linear nor close to sRGB.
    """
    examples: dict[Encoding, str] = {}
    for pair in pairs:
        for side, transfer in zip(("capture", "reference"), pair.transfers, strict=True):
            if transfer:
                with name_pair_in_errors(pair):
                    encoding = get_stated_encoding(transfer)
                examples.setdefault(encoding, f"the {side} of pair {pair.name} states {transfer}")
    if len(examples) > 1:
        raise ImageError(f"{', but '.join(examples.values())}; convert one, or pass --encoding to ignore the tags")
    return next(iter(examples), None)


@contextmanager
def name_pair_in_errors(pair: Pair) -> Iterator[None]:
    """Prefix the message of any `ImageError` in the block with the name of `pair`."""
    try:
        yield
    except ImageError as error:
        raise ImageError(f"pair {pair.name}: {error}") from error


def _read_pair_image(path: Path, white_level: float | None) -> _PairImage:
    if is_dng_path(path):
        dng = read_dng(path)
        return _PairImage(dng.pixels, CAMERA_RAW, dng.color)
    if not is_npy_path(path):
        image = read_image(path, preserve_bit_depth=True, white_level=white_level)
        return _PairImage(image.pixels, image.transfer)
    if is_synth_file(path):
        return _PairImage(read_synth(path), SYNTH_TONE_CURVE)
    return _PairImage(read_udc_sit(path, white_level))


def _convert_pair(pair: Pair, panel: Panel) -> Pair:
    with name_pair_in_errors(pair):
        capture = convert_to_panel_encoding(pair.capture, pair.transfers[0], panel)
        reference = convert_to_panel_encoding(pair.reference, pair.transfers[1], panel)
    return replace(pair, capture=capture, reference=reference, transfers=(None, None))
