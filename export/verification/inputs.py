"""The inputs on which an exported file is verified: pairs cropped to its frame, and synthetic stress patterns.

A pair is a capture through the panel and a reference image of the same scene without it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from ...artifacts.panel import Panel
from ...artifacts.signature import BOXES, NOISE, Signature
from ...core.errors import ImageError
from ...core.files import StrPath
from ...core.geometry import CropOrigin, SensorRoi, Size, has_same_aspect_ratio, resolve_sensor_roi
from ...data.pairs import Pair, PairSet, PairSource
from ...imaging.face_alignment import Face
from ...imaging.image_io import resize_pixels
from ...synthesis.face_compositing import crop_aligned_faces
from ...synthesis.pretrained import FrozenNetwork
from ...synthesis.sample_images import PortraitPair
from ...synthesis.samples import Sample
from ...training.sampling.framing_sampler import sample_even_origin
from .thresholds import SIMULATED_SET

PairSets = Mapping[str, Sequence[Pair] | None]
"""Pairs by the name that their set has in a report. None stands for sample photos through the panel model."""
SIMULATED_PAIR_SETS: PairSets = {SIMULATED_SET: None}

_PAIR_SET_PIXEL_BUDGET = 20_000_000
_CROP_PIXEL_BUDGET = 250_000
"""A small frame is cropped from each pair repeatedly, up to this many pixels and `_MAX_CROP_COUNT` crops."""
_MAX_CROP_COUNT = 128
_RAMP_VALUE_COUNT = 21
_CHECKERBOARD_CELL_SIDE = 16
_POINT_LIGHT_RADIUS = 2


def load_pair_sets(pairs: StrPath | None, panel: Panel, white: float | None) -> PairSets:
    """Return the set `given`, read from `pairs` as by `load_verification_pairs`, or the simulated set for None."""
    if pairs is None:
        return SIMULATED_PAIR_SETS
    return {"given": load_verification_pairs(pairs, panel, white)}


def load_verification_pairs(source: PairSource, panel: Panel, white: float | None = None) -> list[Pair]:
    """Return the first pairs of `source`, up to and including the one that reaches 20 megapixels in total.

    Args:
        source: The directory of pairs.
        panel: The panel through which they were captured.
        white: The white level of 16-bit and .npy files.
    """
    pairs = []
    pixel_count = 0
    for pair in PairSet(source, white=white, panel=panel):
        pairs.append(pair)
        pixel_count += pair.size.pixel_count
        if pixel_count >= _PAIR_SET_PIXEL_BUDGET:
            break
    return pairs


def iter_stress_patterns(signature: Signature, size: Size) -> Iterator[tuple[str, Sample]]:
    """Yield the name and sample of each extreme input of `size` for `signature`, to provoke an FP16 overflow.

    The patterns bypass the panel model, so they have no ground truth.
    """
    rows = torch.arange(size.height)[:, None]
    columns = torch.arange(size.width)
    squared_radius = (rows - size.height // 2) ** 2 + (columns - size.width // 2) ** 2
    patterns = {
        "black": torch.tensor(0),
        "white": torch.tensor(255),
        "ramp": columns * _RAMP_VALUE_COUNT // size.width,
        "checkerboard": (rows // _CHECKERBOARD_CELL_SIDE + columns // _CHECKERBOARD_CELL_SIDE) % 2 * 255,
        "point light": torch.where(squared_radius <= _POINT_LIGHT_RADIUS**2, 255, 0),
    }
    shape = (1, 3, size.height, size.width)
    boxes = None
    if BOXES in signature.inputs:
        boxes = torch.from_numpy(Face.from_aligned_image(size).get_component_boxes())[None]
    noise = None
    if NOISE in signature.inputs:
        noise = _sample_noise(shape, torch.Generator().manual_seed(0))
    for name, code_values in patterns.items():
        image = (code_values / 255).expand(shape)
        yield name, Sample(image, image, noise, image, boxes)


def _sample_noise(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Return Gaussian noise that is quantized as an INT8 file's input is, so that every precision gets the same."""
    scale, _ = NOISE.quantization_params
    return (torch.randn(shape, generator=generator).clamp(*NOISE.range) / scale).round() * scale


def iter_samples(pairs: Iterable[Pair], signature: Signature, panel: Panel, sensor_roi: SensorRoi) -> Iterator[Sample]:
    """Yield the test samples that `pairs` give for one file.

    Args:
        pairs: Captures and their references.
        signature: The file's inputs. A face network gets aligned crops, and any other full frames.
        panel: Holds the network whose output a face network refines.
        sensor_roi: The part of the sensor that the file's frame shows.

    Raises:
        ImageError: A pair cannot be cropped to `sensor_roi`.
    """
    if signature.purpose == "face_refinement":
        for pair in pairs:
            yield from _iter_face_samples(pair, signature, panel)
        return
    generator = torch.Generator().manual_seed(0)
    for pair in iter_cropped_pairs(pairs, sensor_roi):
        sample = Sample.from_pair(pair)
        if NOISE in signature.inputs:
            sample = replace(sample, noise=_sample_noise(sample.clean.shape, generator))
        yield sample


def _iter_face_samples(pair: Pair, signature: Signature, panel: Panel) -> Iterator[Sample]:
    sample = Sample.from_pair(pair)
    if signature.refines:
        # A square pair is taken to be an aligned face.
        is_aligned_face = pair.size.width == pair.size.height and pair.size != panel.sensor
        crop_origin: CropOrigin | None = "unknown" if is_aligned_face else None
        first_stage = FrozenNetwork(panel, signature.refines, torch.device("cpu"))
        sample = first_stage.add_coarse_output(sample, resolve_sensor_roi(pair.size, panel.sensor, crop_origin))
    faces = pair.faces if isinstance(pair, PortraitPair) else [Face.from_aligned_image(pair.size)]
    for crop in crop_aligned_faces(sample, faces):
        yield crop.map_images(lambda image: image / 255)


def iter_cropped_pairs(pairs: Iterable[Pair], sensor_roi: SensorRoi) -> Iterator[Pair]:
    """Yield each of `pairs` cropped and scaled to `sensor_roi`.

    A small frame at an unknown position is cropped from each pair many times, at seeded random positions.

    Raises:
        ImageError: A pair is smaller than such a frame, or has neither the frame's size nor the sensor's aspect ratio.
    """
    rng = np.random.default_rng(0)
    frame = sensor_roi.frame
    for pair in pairs:
        if pair.size == frame and frame != sensor_roi.sensor:
            yield pair
        elif sensor_roi.kind != "unknown":
            yield _crop_and_resize_pair(pair, sensor_roi)
        elif frame.width > pair.size.width or frame.height > pair.size.height:
            raise ImageError(f"pair {pair.name} is {pair.size}, too small; expected at least the file's size {frame}")
        else:
            crop_count = min(_MAX_CROP_COUNT, max(1, _CROP_PIXEL_BUDGET // frame.pixel_count))
            for _ in range(crop_count):
                yield _crop_pair(pair, sample_even_origin(pair.size, frame, rng), frame)


def _crop_and_resize_pair(pair: Pair, sensor_roi: SensorRoi) -> Pair:
    """Return the part `sensor_roi` of `pair`, which shows the full sensor at any scale."""
    frame = sensor_roi.frame
    if not has_same_aspect_ratio(pair.size, sensor_roi.sensor):
        raise ImageError(
            f"pair {pair.name} is {pair.size}; expected the file's {frame} "
            f"or the aspect ratio of the {sensor_roi.sensor} sensor"
        )
    scale = pair.size.width / sensor_roi.sensor.width
    left, top = sensor_roi.corner
    width, height = sensor_roi.covered_size
    crop_size = Size(max(1, round(scale * width)), max(1, round(scale * height)))
    crop = _crop_pair(pair, (round(scale * left), round(scale * top)), crop_size)
    return Pair(crop.name, resize_pixels(crop.capture, frame), resize_pixels(crop.reference, frame))


def _crop_pair(pair: Pair, origin: tuple[int, int], size: Size) -> Pair:
    left, top = origin
    region = np.s_[top : top + size.height, left : left + size.width]
    return Pair(pair.name, pair.capture[region], pair.reference[region])
