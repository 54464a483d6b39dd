"""Score how closely simulated captures match real ones.

A degradation network turns a clean reference into a simulated capture through the display panel. It is scored next
to the physical panel model ("physics"). Noise is random, so a per-pixel comparison would not be meaningful: the
scores are the PSNR of low-pass filtered images, and the noise level relative to the real capture's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import ndimage

from ...artifacts.panel import Panel, PanelLike
from ...artifacts.roles import DEGRADATION_NETWORK
from ...core.errors import ModelError
from ...core.files import StrPath
from ...core.geometry import Size, resolve_sensor_roi
from ...data.pairs import Pair, PairSet
from ...imaging.color.transfer import Encoding, convert_transfer
from ...imaging.image_io import resize_pixels
from ...imaging.metrics import compute_low_pass_psnr
from ...runtime.tflite.graph import read_model
from ...runtime.tflite.session import InferenceSession

_MIN_NOISE_LEVEL = 1e-6
_NOISE_FILTER_SHAPE = (5, 5, 1)
_GRADIENT_SIGMA = 1.5
_DETAIL_FILTER_SIZE = 15
_FLAT_PIXEL_FRACTION = 0.25


@dataclass(frozen=True)
class DegradationScore:
    """The scores of one pair, or their mean.

    Attributes:
        name: The pair's name, or "mean".
        physics_low_pass: PSNR in dB of the panel model's output against the capture, on 16x16 block means.
        low_pass: The same PSNR for the network.
        physics_noise: The noise level of the panel model's output divided by the capture's. 1 is a match.
        noise: The same ratio for the network.
    """

    name: str
    physics_low_pass: float
    low_pass: float
    physics_noise: float
    noise: float


def is_degradation_network(panel: PanelLike, network: str | None, model: StrPath | None) -> bool:
    """Return whether the .tflite file `model`, or else the `network` of `panel`, degrades rather than restores."""
    if model is not None:
        return not read_model(Path(model))[1].signature.restores
    return network is not None and not Panel.open(panel).read_weights_header(network).restores


def evaluate_degradation(
    pairs: StrPath,
    *,
    panel: PanelLike,
    network: str = DEGRADATION_NETWORK,
    model: StrPath | None = None,
    encoding: Encoding | None = None,
    white: float | None = None,
) -> list[DegradationScore]:
    """Degrade the reference of each pair, and compare the result with the real capture, in the panel's encoding.

    Args:
        pairs: A directory with the subdirectories LQ (captures) and HQ (references).
        panel: A shipped panel's name, a panel directory or a `Panel`.
        network: The panel's degradation network, which runs in PyTorch.
        model: An exported .tflite file to run instead of `network`.
        encoding: The transfer function of the pairs. By default, the one that their color tags state.
        white: The white level of 16-bit files. By default, the one that each file states.

    Returns:
        The scores of each pair, followed by their mean.

    Raises:
        UnderglassError: The pairs or the panel cannot be read, or `model` is not a degradation network of `panel`.
    """
    from ...synthesis.simulator import Simulator

    simulate_physics = Simulator(panel)
    panel = simulate_physics.panel
    simulate_learned = Simulator(panel, method=network) if model is None else _load_exported_model(panel, Path(model))
    scores = []
    for pair in map(Pair.to_8_bits, PairSet(pairs, white=white, panel=None if encoding else panel)):
        capture = convert_transfer(pair.capture, encoding or panel.encoding, panel.encoding)
        reference = convert_transfer(pair.reference, encoding or panel.encoding, panel.encoding)
        physics_output = simulate_physics(reference)
        network_output = simulate_learned(reference)
        flat_mask = _find_flat_regions(reference)
        capture_noise = max(estimate_noise_level(capture, flat_mask), _MIN_NOISE_LEVEL)
        scores.append(
            DegradationScore(
                name=pair.name,
                physics_low_pass=compute_low_pass_psnr(physics_output, capture),
                low_pass=compute_low_pass_psnr(network_output, capture),
                physics_noise=estimate_noise_level(physics_output, flat_mask) / capture_noise,
                noise=estimate_noise_level(network_output, flat_mask) / capture_noise,
            )
        )
    mean = DegradationScore(
        name="mean",
        physics_low_pass=fmean(score.physics_low_pass for score in scores),
        low_pass=fmean(score.low_pass for score in scores),
        physics_noise=fmean(score.physics_noise for score in scores),
        noise=fmean(score.noise for score in scores),
    )
    return [*scores, mean]


def estimate_noise_level(pixels: np.ndarray, mask: np.ndarray) -> float:
    """Return the RMS difference of `pixels`, (H, W, 3), from its 5x5 local mean, where the (H, W) `mask` is true."""
    values = pixels.astype(np.float32)
    high_pass = values - ndimage.uniform_filter(values, _NOISE_FILTER_SHAPE)
    return float(np.sqrt(np.square(high_pass)[mask].mean()))


def _find_flat_regions(reference: np.ndarray) -> np.ndarray:
    """Return an (H, W) mask of the pixels with the least detail, where fine structure in a capture is noise."""
    gradient = ndimage.gaussian_gradient_magnitude(reference.mean(2, dtype=np.float32), _GRADIENT_SIGMA)
    detail = ndimage.uniform_filter(gradient, _DETAIL_FILTER_SIZE)
    return detail <= np.quantile(detail, _FLAT_PIXEL_FRACTION)


def _load_exported_model(panel: Panel, path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that degrades an (H, W, 3) image with the .tflite file at `path`."""
    content, metadata = read_model(path)
    if not panel.accepts_files_of(metadata.panel_sha256) or metadata.signature.restores:
        raise ModelError(
            f"{path} holds the network {metadata.network!r} of the panel {metadata.panel!r}; "
            f"expected a degradation network of the panel {panel.name!r}"
        )
    session = InferenceSession(panel, content, metadata, None)
    generator = np.random.default_rng(0)

    def degrade_image(clean: np.ndarray) -> np.ndarray:
        # Like `Simulator`, degrade at the sensor's scale.
        size = Size.from_shape(clean.shape)
        sensor_roi = resolve_sensor_roi(size, panel.sensor).with_scale(1)
        scene = resize_pixels(clean, sensor_roi.frame)
        noise = generator.standard_normal(scene.shape, np.float32)
        return resize_pixels(session(sensor_roi, scene, noise), size)

    return degrade_image
