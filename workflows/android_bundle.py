"""`bundle`: the model assets of the Android app.

A bundle is a directory with `catalog.json`, the face detection models, and a subdirectory for each panel and role.
That holds an INT8 file at the size at which the app runs it, and its golden data: a known input and output, with which
the app checks an accelerator. The field names of the dataclasses here are the catalog's keys.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..artifacts.panel import SHIPPED_PANELS_DIRECTORY, Panel, PanelLike
from ..artifacts.roles import (
    DEFAULT_BUNDLE_PANELS,
    DEFAULT_PANEL,
    DEGRADATION_NETWORK,
    FACE_NETWORK,
    IMAGE_NETWORK,
    VIDEO_NETWORK,
)
from ..bench.android.golden_data import BAND_HEIGHT, create_sample_band, write_golden_data
from ..core.errors import ModelError, OutputError, PanelError
from ..core.files import StrPath, ensure_list
from ..core.geometry import Size, resolve_sensor_roi
from ..core.progress import ProgressCallback
from ..data.encoding_selection import choose_encoding
from ..export.exporter import export_tflite
from ..imaging.color.stated_transfer import TransferFunction
from ..imaging.color.transfer import Encoding, convert_transfer
from ..imaging.face_alignment import FACE_CROP_SIZE
from ..runtime.faces.download import DETECTOR_MODEL, MESH_MODEL, load_face_model
from ..runtime.faces.refiner import should_refine_faces
from ..runtime.tflite.reshape import reshape_model
from ..runtime.tflite.session import InferenceSession
from ..synthesis.simulator import Simulator

CATALOG_FILE = "catalog.json"
_MARKER_FILE = ".underglass-bundle"
"""Identifies a directory as a bundle, which may be replaced."""


@dataclass(frozen=True)
class BundledModel:
    """One model of a bundle: its `network`, its frame `size`, and its directory (`folder`) within the bundle."""

    network: str
    size: Size
    folder: str


@dataclass(frozen=True)
class BundledPanel:
    """One panel of a bundle.

    Attributes:
        name: The panel's name.
        encoding: The transfer function of its pixel values.
        licences: The licence terms of its models.
        models: Its models by role: `viewfinder` and `still` and, if the panel has the networks for them, `faces`,
            `viewfinder_simulator` and `still_simulator`.
        follows_srgb_tag: Whether an imported capture that states sRGB is read as sRGB.
    """

    name: str
    encoding: Encoding
    licences: list[str]
    models: dict[str, BundledModel]
    follows_srgb_tag: bool


def bundle_panels(
    panels: Sequence[PanelLike] = (), *, output: StrPath, on_progress: ProgressCallback | None = None
) -> list[BundledPanel]:
    """Write the Android app's assets for some panels.

    Args:
        panels: The panels, by default the shipped ones. The app starts by simulating a panel, so the default panel is
            added if none of them has a quantized degradation network.
        output: The directory to write. An earlier bundle there is replaced, and other files beside it are kept.
        on_progress: Called with the fraction of the panels that is done, and the next one's name.

    Returns:
        The catalog's entry for each panel.

    Raises:
        OutputError: `output` is neither empty nor a bundle.
        UnderglassError: Two panels have the same name, or one has no valid INT8 file of the image network.
    """
    opened_panels = _open_panels(panels)
    output_directory = Path(output).resolve()
    _check_output_directory(output_directory)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".bundle-", dir=output_directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory)
        entries = []
        for index, panel in enumerate(opened_panels):
            if on_progress:
                on_progress(index / len(opened_panels), panel.name)
            entries.append(_write_panel(panel, staging_directory, f"panel{index}"))
        if any("faces" in entry.models for entry in entries):
            (staging_directory / "face_detector.tflite").write_bytes(load_face_model(DETECTOR_MODEL))
            (staging_directory / "face_mesh.tflite").write_bytes(load_face_model(MESH_MODEL))
        (staging_directory / CATALOG_FILE).write_text(json.dumps({"panels": entries}, default=vars, indent=1))
        _install_bundle(staging_directory, output_directory)
    return entries


def _open_panels(panels: Sequence[PanelLike]) -> list[Panel]:
    default_panels = [SHIPPED_PANELS_DIRECTORY / name for name in DEFAULT_BUNDLE_PANELS]
    opened_panels = [Panel.open(panel) for panel in ensure_list(panels) or default_panels]
    if not any(map(_has_simulator, opened_panels)):
        opened_panels.append(Panel.open(SHIPPED_PANELS_DIRECTORY / DEFAULT_PANEL))
    names = [panel.name for panel in opened_panels]
    for panel in opened_panels:
        if names.count(panel.name) > 1:
            raise PanelError(f"two panels of the bundle are named {panel.name}; rename the directory of one")
        _check_int8_file(panel, IMAGE_NETWORK)
    return opened_panels


def _check_output_directory(directory: Path) -> None:
    if not directory.exists() or (directory / _MARKER_FILE).is_file():
        return
    if directory.is_file() or any(directory.iterdir()):
        raise OutputError(f"{directory} exists and is not a bundle; choose an empty or new output directory")


def _install_bundle(staging_directory: Path, output_directory: Path) -> None:
    """Replace only the bundle's own files, since any others among the app's assets are the user's."""
    output_directory.mkdir(exist_ok=True)
    (output_directory / _MARKER_FILE).touch()
    (output_directory / CATALOG_FILE).unlink(missing_ok=True)
    for panel_directory in output_directory.glob("panel[0-9]*"):
        shutil.rmtree(panel_directory)
    # The catalog is moved last, so that a bundle that has one is complete.
    for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == CATALOG_FILE):
        path.replace(output_directory / path.name)


def _has_simulator(panel: Panel) -> bool:
    return DEGRADATION_NETWORK in panel.networks and panel.is_quantized(DEGRADATION_NETWORK)


def _write_panel(panel: Panel, bundle_directory: Path, directory_name: str) -> BundledPanel:
    models: dict[str, BundledModel] = {}

    def add_model(role: str, network: str, size: Size, content: bytes, *input_images: np.ndarray) -> None:
        models[role] = BundledModel(network, size, f"{directory_name}/{role}")
        write_golden_data(bundle_directory / directory_name / role, content, input_images)

    # Every network is trained for frames of half the sensor's size.
    viewfinder_size = Size(panel.sensor.width // 2, panel.sensor.height // 2)
    viewfinder_network = VIDEO_NETWORK if panel.get_int8_path(VIDEO_NETWORK).exists() else IMAGE_NETWORK
    simulator = Simulator(panel)
    simulator_content = _export_simulator(panel, viewfinder_size) if _has_simulator(panel) else None
    capture_bands = {}
    for role, network, size in (
        ("viewfinder", viewfinder_network, viewfinder_size),
        ("still", IMAGE_NETWORK, panel.sensor),
    ):
        # A golden input is a band of rows, which the app repeats to fill the frame.
        clean_band = convert_transfer(create_sample_band(size.width), "srgb", panel.encoding)
        capture = simulator(np.resize(clean_band, (size.height, size.width, 3)), seed=0)
        middle_band_top = size.height // BAND_HEIGHT // 2 * BAND_HEIGHT
        capture_bands[role] = capture[middle_band_top : middle_band_top + BAND_HEIGHT]
        sensor_roi = resolve_sensor_roi(size, panel.sensor)
        content = reshape_model(_read_int8_file(panel, network), panel.flat_field, sensor_roi)
        add_model(role, network, size, content, capture_bands[role])
        if simulator_content:
            content = reshape_model(simulator_content, panel.flat_field, sensor_roi)
            add_model(f"{role}_simulator", DEGRADATION_NETWORK, size, content, clean_band)
    if should_refine_faces(panel, IMAGE_NETWORK):
        columns = (np.arange(FACE_CROP_SIZE) + panel.sensor.width // 3) % panel.sensor.width
        band = capture_bands["still"][:, columns]
        face_size = Size(FACE_CROP_SIZE, FACE_CROP_SIZE)
        add_model("faces", FACE_NETWORK, face_size, _read_int8_file(panel, FACE_NETWORK), band, band)

    licences = [text for model in models.values() for text in panel.read_weights_header(model.network).licences]
    srgb_choice = choose_encoding(panel, TransferFunction("sRGB", "ICC profile", "srgb"), None)
    follows_srgb_tag = srgb_choice.encoding == "srgb"
    return BundledPanel(panel.name, panel.encoding, list(dict.fromkeys(licences)), models, follows_srgb_tag)


def _check_int8_file(panel: Panel, network: str) -> None:
    """Opening a session raises an error for a file that is missing, damaged or exported from other weights."""
    InferenceSession.from_network(panel, network, None)


def _read_int8_file(panel: Panel, network: str) -> bytes:
    _check_int8_file(panel, network)
    return panel.get_int8_path(network).read_bytes()


def _export_simulator(panel: Panel, size: Size) -> bytes:
    """Earlier releases packed no INT8 file of the degradation network, so it is exported here."""
    with TemporaryDirectory() as directory:
        (result,) = export_tflite(
            [panel], networks=[DEGRADATION_NETWORK], precisions=["int8"], size=size, output=directory
        )
        if result.faults:
            raise ModelError(f"{panel.name}'s {DEGRADATION_NETWORK} failed verification: {'; '.join(result.faults)}")
        return result.path.read_bytes()
