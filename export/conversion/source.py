"""The input of an export: one network of one panel, at one frame size."""

from functools import cached_property

from ...artifacts.model_metadata import Precision
from ...artifacts.panel import Panel
from ...core.errors import ModelError
from ...core.geometry import SensorRoi, Size, resolve_sensor_roi
from ...model.base import Network, fold_network
from ...model.registry import build_field_tensors
from ...model.weights import load_weights
from .precision import ActivationQuantization, get_activation_quantizations

MAX_EXPORT_PIXELS = 64_000_000
"""The largest frame that can be exported. Verification runs the float network on it without tiling."""


class ExportSource:
    """A panel's network with its weights loaded, and the frame for which it is exported.

    Attributes:
        panel: The panel that holds the weights.
        network_name: The name of the network within `panel`.
        network: The float network, without gradients.
        header: The header of its weights file.
        signature: Its inputs and outputs.
        size: The frame size of the exported file.
        sensor_roi: The part of the sensor that the frame shows.
        conditioning_maps: The network's constant inputs for `sensor_roi`, each (1, C, rows, columns).
    """

    def __init__(
        self, panel: Panel, network_name: str, size: Size | None = None, sensor_roi: SensorRoi | None = None
    ) -> None:
        """Load the weights of `network_name` from `panel`.

        Args:
            panel: The panel that holds the weights.
            network_name: The network to export.
            size: The frame size, by default the sensor's. A network with a fixed size ignores it and `sensor_roi`.
            sensor_roi: Replaces the region that `restore` infers from `size`.

        Raises:
            PanelError: `panel` has no weights for `network_name`.
            ModelError: The frame has more than `MAX_EXPORT_PIXELS`.
        """
        self.header = panel.read_weights_header(network_name)
        self.panel = panel
        self.network_name = network_name
        self.network, _ = load_weights(panel.get_weights_path(network_name))
        self.network.requires_grad_(False)
        self.signature = self.network.signature
        self.size = Size(*(self.signature.size or size or panel.sensor))
        if self.signature.size:
            sensor_roi = resolve_sensor_roi(self.size, panel.sensor, "unknown")
        self.sensor_roi = sensor_roi or resolve_sensor_roi(self.size, panel.sensor)
        if self.size.pixel_count > MAX_EXPORT_PIXELS:
            raise ModelError(
                f"size {self.size} exceeds the export limit of {MAX_EXPORT_PIXELS // 10**6} megapixels; "
                "pass a smaller --size"
            )
        self.conditioning_maps = build_field_tensors(self.signature, panel.flat_field, self.sensor_roi)

    @cached_property
    def folded_network(self) -> Network:
        """A copy of `network` in the form that its exported files have, with normalization folded into kernels."""
        return fold_network(self.network)

    def get_quantizations(self, precision: Precision) -> dict[str, ActivationQuantization]:
        """Return the trained quantization of each layer, input and output in a file of `precision`, by name."""
        return get_activation_quantizations(self.folded_network, precision)
