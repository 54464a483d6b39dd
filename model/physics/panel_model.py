"""The physical model of a camera behind a display panel. In linear light:

    capture = (core PSF + far PSF)(scene) * flat field + ghost + zipper + noise

The two point spread functions (PSFs) are the blur and the glare. The flat field is a gain per pixel, the ghost is a
fixed image of stray light, and the zipper is the artifact that demosaicing leaves on edges. A reference is an image
from the same camera without the panel.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...artifacts import safetensors_io
from ...artifacts.flat_field import GAIN_GRID
from ...artifacts.panel import PANEL_MODEL_FILE, Panel
from ...core.geometry import Size
from ...imaging.color.transfer import Encoding, from_linear
from ..tensors import round_to_8_bits
from .auto_exposure import apply_auto_exposure
from .convolution import PsfOperator
from .grids import resize_grid
from .measured_optics import MeasuredOptics
from .optics import Optics
from .sensor import FixedPattern, NoiseModel, ZipperFilter

_MAX_SIGNAL = 2
"""A brighter sample is white with any noise. The limit keeps the zipper of a lamp out of the pixels around it."""


class PanelModel(nn.Module):
    """All parameters of the model.

    Args:
        sensor: The sensor's size.
        encoding: The transfer function of the camera's pixel values.
        margin: The width in pixels of the band around the frame that contributes glare. None selects the default.
        optics: The optics to use in place of a new `Optics` with `margin`.

    Attributes:
        optics: The PSFs.
        fixed: The flat field and the ghost.
        noise: The noise of a capture.
        capture_zipper: The zipper of a capture.
        reference_zipper: The zipper of a reference.
    """

    def __init__(
        self, sensor: Size, encoding: Encoding, margin: int | None = None, optics: Optics | None = None
    ) -> None:
        super().__init__()
        self.sensor = sensor
        self.encoding = encoding
        self.optics = optics or Optics(sensor, margin)
        self.fixed = FixedPattern(sensor.width)
        self.noise = NoiseModel()
        self.capture_zipper = ZipperFilter()
        self.reference_zipper = ZipperFilter()

    @classmethod
    def from_panel(cls, panel: Panel) -> "PanelModel":
        """Return the frozen model that is stored in `panel`. Raises `PanelError` if its file is damaged."""
        arrays, header = safetensors_io.read_file(panel.directory / PANEL_MODEL_FILE, "panel model")
        optics = None
        if "optics.measured_kernels" in arrays:
            kernels = torch.from_numpy(arrays["optics.measured_kernels"])
            positions = torch.from_numpy(arrays["optics.measured_positions"])
            optics = MeasuredOptics(panel.sensor, header["margin"], kernels, positions)
        model = cls(panel.sensor, panel.encoding, header["margin"], optics)
        if "optics.flare.log_light" in arrays:
            model.optics.enable_flare()
        model.load_state_dict({name: torch.from_numpy(arrays[name]) for name in model.state_dict()})
        return model.requires_grad_(False)

    def write_file(self, panel_directory: Path, header: safetensors_io.Header) -> None:
        """Write the model into `panel_directory`, with its sensor size, encoding and margin added to `header`.

        The flat field and the ghost are also stored evaluated, so that they can be read without PyTorch. That
        flat field includes the mean effect of the core PSF's gain, so that the networks' conditioning maps remove it.
        """
        gain = self.fixed.compute_gain() * self.optics.compute_uniform_gain(GAIN_GRID)
        tensors = {**self.state_dict(), "gain": gain, "ghost": self.fixed.compute_ghost()}
        arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
        metadata = {"sensor": self.sensor, "encoding": self.encoding, "margin": self.optics.margin}
        safetensors_io.write_file(panel_directory / PANEL_MODEL_FILE, "panel model", arrays, {**metadata, **header})

    def build_camera(self, frame: Size | None = None, *, average_fixed_pattern: bool = False) -> "Camera":
        """Return the model evaluated for one frame size.

        Args:
            frame: The frame size. The default is the sensor's. The spatial maps are stretched over a larger frame.
            average_fixed_pattern: Whether the flat field and the ghost are replaced by their spatial means, for a
                crop at an unknown position.
        """
        frame = frame or self.sensor
        gain = self.fixed.compute_gain()
        ghost = self.fixed.compute_ghost()
        if average_fixed_pattern:
            gain = gain.mean((1, 2), keepdim=True)
            ghost = ghost.mean((1, 2), keepdim=True)
        else:
            gain = resize_grid(gain, (frame.height, frame.width))
            ghost = resize_grid(ghost, (frame.height, frame.width))
        return Camera(self, self.optics.build_psf_operator(frame), gain, ghost)

    def simulate_reference(self, linear_rgb: Tensor) -> Tensor:
        """Return the noise-free reference of (N, 3, H, W) `linear_rgb`, in the panel's encoding, 0..1."""
        return from_linear(linear_rgb + self.reference_zipper(linear_rgb), self.encoding).clamp(0, 1)


@dataclass(frozen=True)
class Camera:
    """The panel model, evaluated for one frame size.

    Images are (N, 3, H, W) in linear light. A scene also has a margin of `psf_operator.margin` pixels on each side.

    Attributes:
        model: The panel model.
        psf_operator: Its PSFs.
        gain: Its flat field, (3, H, W) or (3, 1, 1).
        ghost: Its ghost, in the same shape.
    """

    model: PanelModel
    psf_operator: PsfOperator
    gain: Tensor
    ghost: Tensor

    def pad_scene(self, linear_rgb: Tensor) -> Tensor:
        """Return a scene for the images `linear_rgb`, with a margin that replicates their edges."""
        return F.pad(linear_rgb, (self.psf_operator.margin,) * 4, mode="replicate")

    def apply_psf(self, scene: Tensor) -> Tensor:
        """Return the images that `scene` forms after the core PSF and the far PSF, at the camera's exposure."""
        blurred = self.psf_operator.apply_core_psf(scene) + self.psf_operator.apply_far_psf(scene)
        return self.apply_exposure(blurred, scene)

    def apply_exposure(self, blurred: Tensor, scene: Tensor) -> Tensor:
        """Return the images `blurred` of `scene` with the gain of any automatic exposure that was fitted with flare."""
        flare = self.model.optics.flare
        if flare is None:
            return blurred
        margin = self.psf_operator.margin
        return apply_auto_exposure(blurred, scene[..., margin:-margin, margin:-margin], *flare.auto_exposure)

    def apply_fixed_pattern(self, blurred: Tensor) -> Tensor:
        """Return the sensor's signal before demosaicing and noise, for the result `blurred` of `apply_psf`."""
        return torch.addcmul(self.ghost, blurred, self.gain)

    def record_capture(self, blurred: Tensor, generator: torch.Generator, noise_scale: float = 1.0) -> Tensor:
        """Return the capture in the panel's encoding, 0..1, rounded to 8 bits.

        Args:
            blurred: The result of `apply_psf`.
            generator: The source of the noise.
            noise_scale: A factor on the noise's amplitude.
        """
        signal = self.apply_fixed_pattern(blurred).clamp_max_(_MAX_SIGNAL)
        capture = signal + self.model.capture_zipper(signal)
        capture.add_(self.model.noise(signal, generator), alpha=noise_scale)
        return round_to_8_bits(from_linear(capture, self.model.encoding))
