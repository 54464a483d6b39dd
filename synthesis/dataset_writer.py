"""`synthesize`: writes a dataset of simulated pairs from clean images, and resumes an interrupted run.

The dataset has each simulated capture in `LQ/`, and its clean image under the same name in `HQ/`. A log in the output
directory has a line for each pair that was started: a checksum of its inputs, a space, and its name. A run keeps or
replaces the pairs whose line matches its own inputs. It replaces other files only with `overwrite`.
"""

import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image, ImageOps

from ..artifacts.panel import Panel, PanelLike
from ..artifacts.roles import PHYSICS_METHOD
from ..core.errors import ImageError, OutputError
from ..core.files import StrPath, check_output_path, lock_path, write_bytes
from ..core.framing import Framing, Rotation
from ..core.geometry import CropOrigin, Region, Size, resolve_sensor_roi
from ..core.progress import ProgressCallback
from ..data.encoding_selection import choose_encoding
from ..data.landmarks import LANDMARKS_FILE
from ..data.provenance import SYNTHESIS_LOG_FILE, describe_simulation, mark_as_simulated
from ..imaging.color.tags import with_encoding_profile
from ..imaging.color.transfer import Encoding, from_linear, to_uint8
from ..imaging.hdr_io import find_clean_images, is_hdr_path, read_hdr_image
from ..imaging.image_io import ImageData, read_image, write_image
from .simulator import Simulator

_CAPTURE_DIRECTORY = "LQ"
_REFERENCE_DIRECTORY = "HQ"
_LOG_NAME_OFFSET = 9
"""A log line starts with eight hexadecimal digits and a space."""


def synthesize(
    clean: StrPath,
    output: StrPath,
    *,
    panel: PanelLike,
    method: str = PHYSICS_METHOD,
    size: tuple[int, int] | None = None,
    seed: int = 0,
    window: CropOrigin | None = None,
    region: Region | None = None,
    encoding: Encoding | None = None,
    white: float | None = None,
    rotated: Rotation | None = None,
    mirrored: bool = False,
    overwrite: bool = False,
    on_progress: ProgressCallback | None = None,
) -> tuple[list[Path], list[str]]:
    """Simulate a capture of each clean image, and write the pairs as `LQ/NAME.png` and `HQ/NAME.png`.

    Pairs that the same call has already written are kept. Both files of a pair have 8 bits, in the clean image's
    encoding, and are tagged so that `restore` and `evaluate` read them in that encoding.

    Args:
        clean: An image file, or a directory that is searched recursively. An .exr, .hdr or float .npy file is in
            linear light with white at 1, and is clipped only after the blur.
        output: The output directory.
        panel: A shipped panel's name, a panel directory or a `Panel`.
        method: "physics" for the physical panel model, or the name of one of the panel's degradation networks.
        size: The width and height to which each image is first cropped and resized.
        seed: The seed of the noise. An image's noise also depends on its name, but not on the other images.
        window: The origin of the images as unscaled crops of the sensor, or "unknown".
        region: The rectangle of the sensor that the images cover, or "center".
        encoding: The transfer function of the images. By default it follows their tags, or else the panel.
        white: The sample value that stands for white, for files that do not use their data type's full range.
        rotated: How the images are rotated relative to the sensor.
        mirrored: Whether the images are mirrored horizontally relative to the sensor.
        overwrite: Whether to write all pairs again, replacing existing files.
        on_progress: Called with the completed fraction and the name of the last pair.

    Returns:
        The paths of the captures, and an error message for each image that could not be read.

    Raises:
        OutputError: Two images map to one output name, or an output path is a clean image. Without `overwrite`, also
            if an output file exists that has other inputs.
        PanelError: `panel` cannot be opened, or `method` is not one of its degradation networks.
        ImageError: `clean` has no images, or an image is too large.
    """
    clean_path = Path(clean)
    output_directory = Path(output)
    simulator = Simulator(panel, method=method)
    simulation = describe_simulation(simulator.panel, method)
    framing = Framing(window, region, rotated, mirrored)
    if size:
        # Rejects an invalid size before any file is written.
        resolve_sensor_roi(Size(*size), simulator.panel.sensor)

    source_paths = _map_names_to_sources(clean_path, output_directory)
    settings = msgspec.json.encode([simulator.sha256, size, seed, framing, encoding, white])
    log_lines = {name: _format_log_line(name, source_path, settings) for name, source_path in source_paths.items()}
    log_path = output_directory / SYNTHESIS_LOG_FILE
    resumable_names = set() if overwrite else _find_logged_names(log_path, log_lines)
    for name in sorted(source_paths.keys() - resumable_names):
        for path in _get_pair_paths(output_directory, name):
            check_output_path(path, overwrite)

    capture_paths = []
    errors = []
    for number, (name, source_path) in enumerate(source_paths.items(), 1):
        capture_path, reference_path = _get_pair_paths(output_directory, name)
        is_complete = name in resumable_names and capture_path.exists() and reference_path.exists()
        if not is_complete:
            image_seed = zlib.crc32(bytes(name), seed)
            try:
                if is_hdr_path(source_path):
                    image_encoding = encoding or simulator.panel.encoding
                    scene, reference = _read_hdr_scene(source_path, size, image_encoding)
                else:
                    image, image_encoding = _read_clean_image(source_path, simulator.panel, encoding, white)
                    reference = _crop_and_resize(image, size)
                    scene = simulator.expand_lamps(reference.pixels, image_encoding, image_seed)
            except ImageError as error:
                errors.append(str(error))
                continue
            pixels = simulator.degrade_pixels(scene, framing, image_encoding, image_seed)
            capture = mark_as_simulated(replace(reference, pixels=pixels), simulation)
            can_replace = overwrite or name in resumable_names
            _write_pair(output_directory, name, capture, reference, log_lines[name], can_replace)
        capture_paths.append(capture_path)
        if on_progress:
            on_progress(number / len(source_paths), str(name))
    _copy_landmarks(clean_path, output_directory, overwrite)
    return capture_paths, errors


def _get_pair_paths(output_directory: Path, name: Path) -> tuple[Path, Path]:
    return output_directory / _CAPTURE_DIRECTORY / name, output_directory / _REFERENCE_DIRECTORY / name


def _map_names_to_sources(clean_path: Path, output_directory: Path) -> dict[Path, Path]:
    """Return the path of each clean image by the name of its pair, which is a relative path to a PNG file."""
    paths = [clean_path] if clean_path.is_file() else find_clean_images(clean_path)
    root_directory = clean_path.parent if clean_path.is_file() else clean_path
    source_paths: dict[Path, Path] = {}
    for path in paths:
        name = path.relative_to(root_directory).with_suffix(".png")
        if name in source_paths:
            raise OutputError(f"{path} and {source_paths[name]} have the same output name {name}; rename one of them")
        source_paths[name] = path
    resolved_paths = {path.resolve() for path in paths}
    for name in source_paths:
        for output_path in _get_pair_paths(output_directory, name):
            if output_path.resolve() in resolved_paths:
                raise OutputError(
                    f"output file {output_path} is one of the clean images; pass another directory to --output"
                )
    return source_paths


def _format_log_line(name: Path, source_path: Path, settings: bytes) -> bytes:
    file_status = source_path.stat()
    checksum = zlib.crc32(b"%s %d %d" % (settings, file_status.st_size, file_status.st_mtime_ns))
    return b"%08x %s" % (checksum, bytes(name))


def _find_logged_names(log_path: Path, expected_lines: dict[Path, bytes]) -> set[Path]:
    """Return the names whose last line in the log is the expected one."""
    if not log_path.exists():
        return set()
    last_lines = {line[_LOG_NAME_OFFSET:]: line for line in log_path.read_bytes().splitlines()}
    return {name for name, line in expected_lines.items() if last_lines.get(bytes(name)) == line}


def _read_clean_image(
    path: Path, panel: Panel, encoding: Encoding | None, white_level: float | None
) -> tuple[ImageData, Encoding]:
    """Return the image and its encoding. If `encoding` overrides the image's tags, it gets a matching tag."""
    image = read_image(path, white_level=white_level)
    if encoding is None:
        try:
            return image, choose_encoding(panel, image.transfer, None).encoding
        except ImageError as error:
            raise ImageError(f"{path}: {error}") from error
    with suppress(ImageError):
        if choose_encoding(panel, image.transfer, None).encoding == encoding:
            return image, encoding
    return replace(image, metadata=with_encoding_profile(image.metadata, encoding)), encoding


def _read_hdr_scene(path: Path, size: tuple[int, int] | None, encoding: Encoding) -> tuple[np.ndarray, ImageData]:
    """Return the HDR image at `path` in `size` and `encoding`: as unclipped floats, and as a clipped reference."""
    linear_rgb = read_hdr_image(path)
    if size:
        planes = [Image.fromarray(plane) for plane in linear_rgb.transpose(2, 0, 1)]
        linear_rgb = np.stack([np.asarray(ImageOps.fit(plane, size, Image.Resampling.BILINEAR)) for plane in planes], 2)
    scene = from_linear(linear_rgb, encoding)
    return scene, ImageData(to_uint8(scene), metadata=with_encoding_profile({}, encoding))


def _crop_and_resize(image: ImageData, size: tuple[int, int] | None) -> ImageData:
    if size is None or image.size == size:
        return image
    pixels = np.asarray(ImageOps.fit(Image.fromarray(image.pixels), size))
    alpha = ImageOps.fit(image.alpha, size) if image.alpha else None
    return ImageData(pixels, alpha, image.metadata)


def _write_pair(
    output_directory: Path, name: Path, capture: ImageData, reference: ImageData, log_line: bytes, overwrite: bool
) -> None:
    """Write the log line, the reference and last the capture, whose presence marks the pair as complete."""
    capture_path, reference_path = _get_pair_paths(output_directory, name)
    log_path = output_directory / SYNTHESIS_LOG_FILE
    if overwrite:
        capture_path.unlink(missing_ok=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    # A concurrent run may have written this pair since the first check, and then it must not be logged as this run's.
    with lock_path(log_path):
        check_output_path(reference_path, overwrite)
        with log_path.open("ab") as log_file:
            log_file.write(log_line + b"\n")
        write_image(reference_path, reference, overwrite=overwrite)
    write_image(capture_path, capture, overwrite=overwrite)


def _copy_landmarks(clean_path: Path, output_directory: Path, overwrite: bool) -> None:
    source_path = clean_path / LANDMARKS_FILE
    output_path = output_directory / _REFERENCE_DIRECTORY / LANDMARKS_FILE
    if source_path.is_file() and (overwrite or not output_path.exists()):
        write_bytes(output_path, source_path.read_bytes(), overwrite=overwrite)
