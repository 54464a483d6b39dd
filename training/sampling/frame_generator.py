"""Simulation of full-sensor training frames.

A scene is an image that covers the sensor and a margin around it, from which glare also reaches the frame. It is made
of clean images, unpaired reference frames or generated graphics. The panel model, or a trained degradation network,
turns it into a sample: a capture through the panel and the matching clean image.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...artifacts.panel import Panel
from ...artifacts.roles import PHYSICS_METHOD
from ...artifacts.signature import NOISE, Signature
from ...core.errors import RecipeError
from ...core.geometry import SensorRoi, Size, resolve_sensor_roi
from ...imaging.color.transfer import from_linear, to_linear
from ...model.physics.panel_model import PanelModel
from ...model.tensors import copy_to_device, to_tensor
from ...synthesis.graphics import paste_graphic, sample_graphic_scene
from ...synthesis.hdr_scenes import HdrSceneGenerator
from ...synthesis.pretrained import BatchBuilder, FrozenNetwork
from ...synthesis.samples import Sample
from ...synthesis.scenes import SceneGenerator
from ...synthesis.stress_scenes import render_stress_scenes
from ..recipe import DataConfig
from .reference_sampler import ReferenceSampler

_PASTED_GRAPHIC_PROBABILITY = 0.2
"""Probability that a graphic is pasted into a photograph instead of filling the scene."""
_FLARE_PANEL_LAMP_PROBABILITY = 0.9
_HDR_IMAGE_LAMP_PROBABILITY = 0.5
_NOISE_STRENGTH_RANGE = (0.9, 1.1)

# The perturbation of the point spread function (PSF) at a `psf_jitter` of 1.
_PSF_GAIN_STD = 0.012
_MAX_GAIN_STD_FACTOR = 1.7
_CHANNEL_GAIN_WEIGHT = 0.6
_CORE_GAIN_GRID = (1, 2)
_FAR_GAIN_GRID = (5, 9)
_GAIN_GRID_UPSAMPLING = 8
_MARGIN_EXTENT_JITTER = 0.25


class FrameGenerator:
    """Generates scenes and simulates their captures. Images are (N, 3, H, W) in 0..1, in the panel's encoding.

    Args:
        panel: Supplies the panel model and the weights of any other network that takes part.
        signature: The signature of the network that is trained.
        config: The recipe's `[data]` table.
        tiles: (H, W, 3) uint8 tiles of clean images.
        device: The device that simulates the frames.
        references: (H, W, 3) uint8 frames of the sensor's size from the same camera without the panel.
        hdr_images: (H, W, 3) float32 clean images in linear light.
        pair_references: The references of the training pairs, which scenes with lamps are also made of.

    Attributes:
        camera: The panel model at the sensor's size.
        full_sensor_roi: The region of a frame that shows the entire sensor, unscaled.
        margin: The width in pixels by which a scene exceeds the sensor on each side.
        build_batch: Converts a sample and its sensor region to a batch for the network.

    Raises:
        PanelError: The panel lacks the weights of the degradation network, or of the network that this one refines.
        RecipeError: `config.degradation_model` names a network that does not degrade.
    """

    def __init__(
        self,
        panel: Panel,
        signature: Signature,
        config: DataConfig,
        tiles: Sequence[np.ndarray],
        device: torch.device,
        references: Sequence[np.ndarray] = (),
        hdr_images: Sequence[np.ndarray] = (),
        pair_references: Sequence[np.ndarray] = (),
    ) -> None:
        self.panel = panel
        self.signature = signature
        self.config = config
        self.device = device
        self.camera = PanelModel.from_panel(panel).to(device).build_camera()
        self.full_sensor_roi = resolve_sensor_roi(panel.sensor, panel.sensor)
        self.margin = self.camera.psf_operator.margin
        self.build_batch = BatchBuilder(signature, panel.flat_field, device)
        self._scene_generator = SceneGenerator(tiles, device)
        self._reference_sampler = ReferenceSampler(references, self.camera.model) if references else None
        self._lamp_probability = _resolve_lamp_probability(config, self.camera.model, bool(hdr_images))
        self._hdr_generator = None
        if self._lamp_probability:
            self._hdr_generator = HdrSceneGenerator(self.camera.model, hdr_images, [*references, *pair_references])
        self._frozen_networks: dict[str, FrozenNetwork] = {}
        if signature.refines:
            self._frozen_networks[signature.refines] = FrozenNetwork(panel, signature.refines, device)
        if config.degradation_model != PHYSICS_METHOD:
            _check_degradation_network(panel, config.degradation_model)
            self._frozen_networks[config.degradation_model] = FrozenNetwork(panel, config.degradation_model, device)

    @property
    def dependency_hashes(self) -> dict[str, str]:
        """The SHA-256 of the weights of each other network that takes part in the simulation, by its name."""
        return {name: network.sha256 for name, network in self._frozen_networks.items()}

    def sample_scene(self, random: np.random.Generator, *, photographs_only: bool = False) -> Tensor:
        """Generate a random scene.

        Args:
            random: The source of all random draws.
            photographs_only: Use no graphics or unpaired references except in scenes with lamps, so
                that validation scores are comparable between recipes.

        Returns:
            A (1, 3, H, W) image of the sensor's size plus `margin` on each side. Its lamps exceed 1.
        """
        sensor = self.panel.sensor
        size = Size(sensor.width + 2 * self.margin, sensor.height + 2 * self.margin)
        if self._hdr_generator and random.random() < self._lamp_probability:
            scene = self._hdr_generator.sample_scene(random, lambda: self._sample_photographic_scene(size, random))
            return from_linear(scene, self.panel.encoding)
        if photographs_only:
            return self._sample_photographic_scene(size, random)
        has_graphics = random.random() < self.config.graphics_probability
        if has_graphics and random.random() >= _PASTED_GRAPHIC_PROBABILITY:
            return sample_graphic_scene(size, random, self.device)
        if self._reference_sampler and random.random() < self.config.reference_probability:
            scene = self._reference_sampler.sample_scene(random)
        else:
            scene = self._sample_photographic_scene(size, random)
        if has_graphics:
            paste_graphic(scene, random)
        return scene

    def simulate_capture(self, scenes: Tensor, random: np.random.Generator) -> Sample:
        """Pass scenes through the recipe's degradation model.

        Args:
            scenes: (N, 3, H, W) results of `sample_scene`.
            random: Perturbs the PSF and seeds the noise.

        Returns:
            A sample of the sensor's size. If the network has a noise input and the panel model made the capture, it
            includes the white noise that the capture's noise was derived from.
        """
        camera = self.camera
        margin = self.margin
        linear_scenes = to_linear(scenes, self.panel.encoding)
        clean = camera.model.simulate_reference(linear_scenes[..., margin:-margin, margin:-margin].clamp_max(1))
        if self.config.degradation_model != PHYSICS_METHOD:
            network = self._frozen_networks[self.config.degradation_model]
            generator = self._create_generator(int(random.integers(2**62)))
            return Sample(network.degrade_images(clean, self.full_sensor_roi, generator), clean)

        blurred = camera.apply_exposure(self._apply_perturbed_psf(linear_scenes, random), linear_scenes)
        noise_seed = int(random.integers(2**62))
        noise_strength = random.uniform(*_NOISE_STRENGTH_RANGE)
        capture = camera.record_capture(blurred, self._create_generator(noise_seed), noise_strength)
        if NOISE not in self.signature.inputs:
            return Sample(capture, clean)
        # With the capture's own noise as an input, a network can learn the noise model from the squared error alone.
        packed_noise = camera.model.noise.sample_white_noise(blurred, self._create_generator(noise_seed))
        white_noise = noise_strength * F.pixel_shuffle(packed_noise, 2)
        height, width = blurred.shape[2:]
        return Sample(capture, clean, white_noise[..., :height, :width].clamp(*NOISE.range))

    def synthesize_frames(
        self, random: np.random.Generator, count: int = 1, *, photographs_only: bool = False
    ) -> Sample:
        """Return one sample with the captures of `count` scenes. See `sample_scene` for the other parameters."""
        scenes = [self.sample_scene(random, photographs_only=photographs_only) for _ in range(count)]
        return self.simulate_capture(torch.cat(scenes), random)

    def simulate_stress_scenes(self) -> Iterator[Sample]:
        """Yield a sample of each stress scene: the solid colors and fine patterns that verification also tests."""
        for _, pixels in render_stress_scenes(self.panel.sensor):
            yield self._simulate_unperturbed_capture(to_tensor(pixels, self.device))

    def simulate_color_corners(self) -> Iterator[Sample]:
        """Yield a sample of a solid scene at each corner of the RGB cube, black first."""
        width, height = self.panel.sensor
        for color in product((0.0, 1.0), repeat=3):
            pixel = torch.tensor(color, device=self.device).view(1, 3, 1, 1)
            yield self._simulate_unperturbed_capture(pixel.expand(1, 3, height, width))

    def add_coarse_output(self, sample: Sample, sensor_roi: SensorRoi) -> Sample:
        """Return `sample`, located at `sensor_roi`, with the output of the first-stage network if there is one."""
        if not self.signature.refines:
            return sample
        return self._frozen_networks[self.signature.refines].add_coarse_output(sample, sensor_roi)

    def _sample_photographic_scene(self, size: Size, random: np.random.Generator) -> Tensor:
        config = self.config
        if config.high_contrast_probability and random.random() < config.high_contrast_probability:
            return self._scene_generator.sample_high_contrast_scene(size, random, config.zoom_range)
        return self._scene_generator.sample_scene(size, random, config.zoom_range, config.gamma_range)

    def _apply_perturbed_psf(self, linear_scenes: Tensor, random: np.random.Generator) -> Tensor:
        """Return the linear intensity on the sensor, with the PSF varied by `psf_jitter`.

        A few calibration scenes leave the glare uncertain by a percent or two. A network that is trained only on the
        fitted PSF overfits it, and turns that error into colored blotches.
        """
        psf_operator = self.camera.psf_operator
        jitter = self.config.psf_jitter
        gain_std = _PSF_GAIN_STD * jitter
        count = len(linear_scenes)

        core_gain = self._sample_gain_perturbation(random, count, gain_std, _CORE_GAIN_GRID)
        core = psf_operator.apply_core_psf(linear_scenes) * core_gain
        # How far the lit scene extends past each edge of the frame varies between scenes.
        extent_noise = random.standard_normal(2).repeat(2) + random.uniform(-1, 1, 4)
        extent_offsets = _MARGIN_EXTENT_JITTER * min(1, jitter) * extent_noise
        glare = psf_operator.apply_far_psf(linear_scenes, copy_to_device(extent_offsets, self.device))
        return core.addcmul(glare, self._sample_gain_perturbation(random, count, gain_std, _FAR_GAIN_GRID))

    def _sample_gain_perturbation(
        self, random: np.random.Generator, count: int, gain_std: float, grid_shape: tuple[int, int]
    ) -> Tensor:
        """Return a smooth (count, 3, H, W) random gain around 1, mostly common to the color channels."""
        common_noise = random.standard_normal((count, 1, *grid_shape))
        channel_noise = random.standard_normal((count, 3, *grid_shape))
        strength = gain_std * random.uniform(0, _MAX_GAIN_STD_FACTOR, (count, 1, 1, 1))
        gain = copy_to_device(1 + strength * (common_noise + _CHANNEL_GAIN_WEIGHT * channel_noise), self.device)
        gain = F.interpolate(gain, scale_factor=_GAIN_GRID_UPSAMPLING, mode="bicubic")
        return F.interpolate(gain, self.panel.sensor[::-1], mode="bilinear")

    def _simulate_unperturbed_capture(self, image: Tensor) -> Sample:
        """Return the sample of a (1, 3, H, W) `image` of the sensor's size, through the panel model as calibrated."""
        camera = self.camera
        linear_rgb = to_linear(image, self.panel.encoding)
        capture = camera.record_capture(camera.apply_psf(camera.pad_scene(linear_rgb)), self._create_generator(0))
        return Sample(capture, camera.model.simulate_reference(linear_rgb))

    def _create_generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)


def _resolve_lamp_probability(config: DataConfig, model: PanelModel, has_hdr_images: bool) -> float:
    if config.lamp_probability is not None:
        return config.lamp_probability
    if model.optics.expects_lamps:
        return _FLARE_PANEL_LAMP_PROBABILITY
    return _HDR_IMAGE_LAMP_PROBABILITY if has_hdr_images else 0


def _check_degradation_network(panel: Panel, network_name: str) -> None:
    if panel.read_weights_header(network_name).restores:
        raise RecipeError(
            f"data.degradation_model is {network_name!r}, which restores images; "
            f"expected {PHYSICS_METHOD!r} or a degradation network of panel {panel.name}"
        )
