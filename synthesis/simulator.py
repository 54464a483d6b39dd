"""`Simulator`: turns a clean image into the capture that a camera behind a panel would record."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..artifacts.panel import Panel, PanelLike
from ..artifacts.roles import DEGRADATION_NETWORK, PHYSICS_METHOD
from ..core.errors import ImageError, PanelError
from ..core.framing import Framing, Rotation
from ..core.geometry import CropOrigin, Region, SensorRoi, Size
from ..imaging.color.transfer import Encoding, from_linear, to_linear
from ..imaging.face_alignment import FACE_CROP_SIZE
from ..model.physics.panel_model import PanelModel
from ..model.tensors import copy_to_device, select_device, to_pixels, to_tensor
from .hdr_scenes import create_lamp_sampler
from .pretrained import FrozenNetwork

MAX_SYNTHESIS_PIXELS = 64_000_000
"""The FFTs need about 200 bytes per pixel."""


class Simulator:
    """A callable that degrades images. It infers an image's position and scale on the sensor as `restore` does.

    Args:
        panel: A shipped panel's name, a panel directory or a `Panel`.
        method: "physics" for the physical panel model, or the name of one of the panel's degradation networks.

    Attributes:
        panel: The opened panel.
        sha256: The hash of the panel model or of the network's weights.

    Raises:
        PanelError: `panel` cannot be opened, or `method` is not one of its degradation networks.
    """

    def __init__(self, panel: PanelLike, *, method: str = PHYSICS_METHOD) -> None:
        self.panel = Panel.open(panel)
        self._device = select_device()
        self._model = PanelModel.from_panel(self.panel).to(self._device)
        self._get_camera = lru_cache(2)(self._model.build_camera)
        self._network = None
        if method != PHYSICS_METHOD:
            if self.panel.read_weights_header(method).restores:
                raise PanelError(
                    f"method {method!r} is a restoration network; expected {PHYSICS_METHOD!r} or a degradation "
                    f"network such as {DEGRADATION_NETWORK!r}"
                )
            self._network = FrozenNetwork(self.panel, method, self._device)
        self.sha256: str = self._network.sha256 if self._network else self.panel.sha256

    def __call__(
        self,
        clean: np.ndarray,
        *,
        seed: int = 0,
        window: CropOrigin | None = None,
        region: Region | None = None,
        encoding: Encoding | None = None,
        rotated: Rotation | None = None,
        mirrored: bool = False,
    ) -> np.ndarray:
        """Return the simulated uint8 capture of `clean`, with the same shape, orientation and encoding.

        Args:
            clean: (H, W, 3) uint8 RGB, or floats in which 1 is white and a lamp may be far brighter.
            seed: The seed of the noise.
            window: The origin of the image as an unscaled crop of the sensor, or "unknown".
            region: The rectangle of the sensor that the image covers, or "center".
            encoding: The transfer function of `clean`. The default is the panel's.
            rotated: How the image is rotated relative to the sensor. The default is no rotation.
            mirrored: Whether the image is mirrored horizontally relative to the sensor.

        Raises:
            ImageError: The image has more than 64 megapixels.
            UnderglassError: `window` or `region` does not fit the image or the sensor.
        """
        return self.degrade_pixels(clean, Framing(window, region, rotated, mirrored), encoding, seed)

    def degrade_pixels(self, clean: np.ndarray, framing: Framing, encoding: Encoding | None, seed: int) -> np.ndarray:
        """Return what calling the simulator with `clean`, `encoding`, `seed` and the fields of `framing` returns."""
        panel_encoding = self.panel.encoding
        image_encoding = encoding or panel_encoding
        sensor = self.panel.sensor
        size = Size.from_shape(clean.shape)
        if size == (FACE_CROP_SIZE, FACE_CROP_SIZE):
            framing = framing.with_aligned_face_defaults()
        # A clean image does not come from this sensor, so no rotation is inferred from its size.
        view = replace(framing, rotated=framing.rotated or "no").resolve_view(size, sensor)
        frame = view.sensor_roi.frame
        canvas = sensor
        if view.sensor_roi.kind == "unknown":
            canvas = Size(max(sensor.width, frame.width), max(sensor.height, frame.height))
        if max(canvas.pixel_count, frame.pixel_count) > MAX_SYNTHESIS_PIXELS:
            raise ImageError(
                f"image size {frame} exceeds the synthesis limit of {MAX_SYNTHESIS_PIXELS // 10**6} megapixels; "
                "downscale the image, or pass a smaller --size"
            )

        unscaled_roi = view.sensor_roi.with_scale(1)
        pixels = np.ascontiguousarray(view.to_sensor(clean))
        if pixels.dtype.kind == "f":
            image = copy_to_device(pixels.transpose(2, 0, 1)[None], self._device)
        else:
            image = to_tensor(pixels, self._device)
        linear_rgb = _resize_image(to_linear(image, image_encoding), unscaled_roi.frame)
        generator = torch.Generator(self._device).manual_seed(seed)
        if self._network:
            clipped = from_linear(linear_rgb.clamp_max(1), panel_encoding)
            capture = self._network.degrade_images(clipped, unscaled_roi, generator)
        else:
            capture = self._apply_panel_model(linear_rgb, unscaled_roi, canvas, generator)
        capture = from_linear(to_linear(_resize_image(capture, frame), panel_encoding), image_encoding)
        return view.from_sensor(to_pixels(capture))

    def expand_lamps(self, clean: np.ndarray, encoding: Encoding, seed: int) -> np.ndarray:
        """Return the uint8 `clean`, in `encoding`, as floats whose small white regions have a lamp's intensity.

        The intensities are drawn with `seed` from the calibrated ones. A panel without any returns `clean` itself.
        """
        if self._model.optics.flare is None or self._network:
            return clean
        linear_rgb = to_linear(to_tensor(clean), encoding)
        scene = create_lamp_sampler(self._model).expand_clipped_regions(linear_rgb, np.random.default_rng(seed))
        return from_linear(scene, encoding)[0].permute(1, 2, 0).numpy()

    def simulate_reference(self, clean: np.ndarray) -> np.ndarray:
        """Return `clean` as the camera records it without the panel, including its demosaicing artifacts.

        Both are (H, W, 3) uint8, at the sensor's scale and in the panel's encoding.
        """
        return to_pixels(self._model.simulate_reference(to_linear(to_tensor(clean, self._device), self.panel.encoding)))

    def _apply_panel_model(
        self, linear_rgb: Tensor, sensor_roi: SensorRoi, canvas: Size, generator: torch.Generator
    ) -> Tensor:
        """Simulate the entire `canvas`, which contains the unscaled frame, and return the frame's part of it."""
        frame = sensor_roi.frame
        is_position_unknown = sensor_roi.kind == "unknown"
        left, top = sensor_roi.corner
        if is_position_unknown:
            # Centred, at even offsets that keep the phase of the Bayer mosaic.
            left = (canvas.width - frame.width) // 4 * 2
            top = (canvas.height - frame.height) // 4 * 2
        if frame != canvas:
            # A crop also receives glare from the scene around it.
            linear_rgb = _pad_symmetrically(linear_rgb, 3, left, canvas.width)
            linear_rgb = _pad_symmetrically(linear_rgb, 2, top, canvas.height)
        camera = self._get_camera(canvas, average_fixed_pattern=is_position_unknown)
        capture = camera.record_capture(camera.apply_psf(camera.pad_scene(linear_rgb)), generator)
        return capture[..., top : top + frame.height, left : left + frame.width]


def _resize_image(image: Tensor, size: Size) -> Tensor:
    shape = (size.height, size.width)
    if image.shape[2:] == shape:
        return image
    clipped = image.clamp_max(1)
    resized = F.interpolate(clipped, shape, mode="bicubic", antialias=True).clamp(0, 1)
    if image.max() <= 1:
        return resized
    # Bicubic interpolation would ring around lamps.
    return resized + F.interpolate(image - clipped, shape, mode="bilinear", antialias=True)


def _pad_symmetrically(image: Tensor, axis: int, offset: int, padded_length: int) -> Tensor:
    """Return `image` at `offset` along `axis`, with as many reflections around it as fill `padded_length`."""
    length = image.shape[axis]
    indices = np.pad(np.arange(length), (offset, padded_length - offset - length), "symmetric")
    return image.index_select(axis, torch.from_numpy(indices).to(image.device))
