"""A panel directory: everything that Underglass knows about one display panel and the camera behind it.

The directory holds the panel model (`panel.safetensors`, the fitted physical model of the optics and the sensor) and,
for each network that was trained for it, `NETWORK.safetensors` and `NETWORK-int8.tflite`. Shipped panels are the
directories that are installed with the package.
"""

from dataclasses import dataclass
from functools import cached_property
from math import isqrt
from pathlib import Path

import numpy as np

from ..core.errors import ImageError, PanelError
from ..core.files import StrPath
from ..core.geometry import SensorRoi, Size
from ..imaging.color.transfer import Encoding
from . import safetensors_io
from .flat_field import FlatField
from .headers import PanelHeader, WeightsHeader, decode_header
from .migrations import SUPERSEDED_PANEL_MODELS

SHIPPED_PANELS_DIRECTORY = Path(__file__).parent.parent / "panels"
GENERIC_WEIGHTS = "generic"
"""The directory beside the shipped panels with weights that were pretrained on generated data. It is not a panel."""
PANEL_MODEL_FILE = "panel.safetensors"
_MAX_LOCAL_GLARE_FRACTION = 0.25
"""Up to this `broad_glare_fraction`, a crop of any size is restored. `toled` has 0.05, and `poled` 0.5."""
_BROAD_TERMS = ("middle", "wide", "flare")
_LOCAL_PSF_RADIUS = 64
"""In pixels. The light of a measured PSF beyond it counts as broad glare."""
_MAX_SENSOR_TO_CROP_RATIO = 12
"""By area. On `poled`, restoration makes some real crops worse that are smaller than this."""


def list_shipped_panels() -> list[str]:
    """Return the names of the shipped panels, sorted."""
    return sorted(path.parent.name for path in SHIPPED_PANELS_DIRECTORY.glob(f"*/{PANEL_MODEL_FILE}"))


def get_weights_file_name(network: str) -> str:
    """Return the name of `network`'s weights file in a panel directory."""
    return f"{network}.safetensors"


def get_shipped_weights_path(directory_name: str, network: str) -> Path:
    """Return the path of `network`'s weights for a shipped panel or `GENERIC_WEIGHTS`, whether or not they exist."""
    return SHIPPED_PANELS_DIRECTORY / directory_name / get_weights_file_name(network)


def get_int8_file_name(network: str) -> str:
    """Return the name of `network`'s INT8 file in a panel directory."""
    return f"{network}-int8.tflite"


@dataclass(frozen=True)
class Panel:
    """An opened panel directory. Create one with `Panel.open`.

    Attributes:
        directory: The panel directory.
        sensor: The sensor's size in pixels.
        encoding: The transfer function of the camera's pixel values, "linear" or "srgb".
        flat_field: The sensor's gain and offset maps.
        header: The panel model's header as a JSON object. `model_header` is its typed form.
        broad_glare_fraction: The fraction of the transmitted light that the far PSF spreads over most of the frame.
    """

    directory: Path
    sensor: Size
    encoding: Encoding
    flat_field: FlatField
    header: safetensors_io.Header
    broad_glare_fraction: float

    @classmethod
    def open(cls, panel: "PanelLike") -> "Panel":
        """Open a panel.

        Args:
            panel: A shipped panel's name, the path of a panel directory, or a `Panel`, which is returned as it is.

        Raises:
            PanelError: There is no such panel, the name is ambiguous, or the panel model is damaged.
        """
        if isinstance(panel, Panel):
            return panel
        model_path = _resolve_directory(panel) / PANEL_MODEL_FILE
        tensors, header = safetensors_io.read_file(model_path, "panel model")
        model_header = decode_header(PanelHeader, header, model_path)
        return cls(
            directory=model_path.parent,
            sensor=Size(*model_header.sensor),
            encoding=model_header.encoding,
            flat_field=FlatField(tensors["gain"], tensors["ghost"], model_header.encoding),
            header=header,
            broad_glare_fraction=_compute_glare_fraction(tensors),
        )

    @property
    def name(self) -> str:
        """The directory's base name."""
        return self.directory.resolve().name

    @cached_property
    def model_header(self) -> PanelHeader:
        """The panel model's header."""
        return PanelHeader.from_dict(self.header)

    @property
    def sha256(self) -> str:
        """The hash that identifies the panel model."""
        return self.model_header.sha256

    @property
    def networks(self) -> list[str]:
        """The names of the networks that have weights in the directory, sorted."""
        return sorted(path.stem for path in self.directory.glob("[!.]*.safetensors") if path.name != PANEL_MODEL_FILE)

    def accepts_files_of(self, panel_sha256: str) -> bool:
        """Return whether a file that was exported with the panel model `panel_sha256` is for this camera.

        It is if the model is this one, or one that an earlier release shipped in its place.
        """
        if panel_sha256 == self.sha256:
            return True
        successor = SUPERSEDED_PANEL_MODELS.get(panel_sha256)
        return successor is not None and Panel.open(SHIPPED_PANELS_DIRECTORY / successor).sha256 == self.sha256

    def get_weights_path(self, network: str) -> Path:
        """Return the path of `network`'s weights, whether or not they exist."""
        return self.directory / get_weights_file_name(network)

    def get_int8_path(self, network: str) -> Path:
        """Return the path of `network`'s INT8 TFLite file, whether or not it exists."""
        return self.directory / get_int8_file_name(network)

    def check_network(self, network: str) -> None:
        """Raise `PanelError` if the panel has no weights for `network`."""
        if network not in self.networks:
            available = ", ".join(self.networks) or "none yet"
            raise PanelError(
                f"panel {self.name} has no network {network!r} (it has: {available}); train it with `underglass train`"
            )

    def read_weights_header(self, network: str) -> WeightsHeader:
        """Return the header of `network`'s weights. Raises `PanelError` if they are missing or damaged."""
        return decode_header(WeightsHeader, self.read_raw_weights_header(network), self.get_weights_path(network))

    def read_raw_weights_header(self, network: str) -> safetensors_io.Header:
        """Return the header of `network`'s weights as a JSON object. Raises like `read_weights_header`."""
        self.check_network(network)
        return safetensors_io.read_header(self.get_weights_path(network), "weights")

    def is_quantized(self, network: str) -> bool:
        """Return whether `network`'s weights have INT8 ranges. Raises like `read_weights_header`."""
        return self.read_weights_header(network).is_quantized

    def check_coverage(self, sensor_roi: SensorRoi) -> None:
        """Raise `ImageError` if `sensor_roi` covers too little of the sensor to estimate this panel's glare."""
        min_pixel_count = self.sensor.pixel_count // _MAX_SENSOR_TO_CROP_RATIO
        if (
            self.broad_glare_fraction > _MAX_LOCAL_GLARE_FRACTION
            and sensor_roi.covered_size.pixel_count < min_pixel_count
        ):
            side = isqrt(min_pixel_count) + 1
            raise ImageError(
                f"a {sensor_roi.covered_size} window is too small for {self.name}, where "
                f"{self.broad_glare_fraction:.0%} of the light is glare from across the frame; expected the area of "
                f"at least {side}x{side} sensor pixels, so restore the full frame and crop afterwards"
            )


PanelLike = Panel | StrPath
"""A `Panel`, a shipped panel's name, or the path of a panel directory."""


def _resolve_directory(panel: StrPath) -> Path:
    directory = Path(panel)
    if isinstance(panel, str) and panel in list_shipped_panels():
        shipped_directory = SHIPPED_PANELS_DIRECTORY / panel
        if (directory / PANEL_MODEL_FILE).exists() and not directory.samefile(shipped_directory):
            raise PanelError(
                f"{panel} names both a shipped panel and a local directory; write ./{panel} or {shipped_directory}"
            )
        return shipped_directory
    if not (directory / PANEL_MODEL_FILE).exists():
        raise PanelError(
            f"unknown panel {str(panel)!r}; expected {', '.join(list_shipped_panels())} "
            f"or a directory that contains {PANEL_MODEL_FILE}"
        )
    return directory


def _compute_glare_fraction(tensors: dict[str, np.ndarray]) -> float:
    """Return the energy in the broad parts of the far PSF and of a measured PSF, as a fraction of all energy."""
    lobe_energy = {name: np.exp(values).sum() for name, values in tensors.items() if name.endswith("log_light")}
    broad_energy = sum(energy for name, energy in lobe_energy.items() if name.split(".")[-2] in _BROAD_TERMS)
    total_energy = (tensors["optics.level"] * tensors["optics.colour"]).sum() + sum(lobe_energy.values())
    if (kernels := tensors.get("optics.measured_kernels")) is not None:
        measured_energy = (tensors["optics.level"] * tensors["optics.measured_gain"]).sum()
        rows, columns = (np.abs(np.arange(side) - side // 2) <= _LOCAL_PSF_RADIUS for side in kernels.shape[2:])
        broad_energy += measured_energy * (1 - kernels[:, :, rows][..., columns].sum((2, 3)).mean())
        total_energy += measured_energy
    return float(broad_energy / total_energy)
