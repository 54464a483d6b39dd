"""`demo`: a before-and-after image, made from a simulated capture so that it needs no input."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ..artifacts.panel import PanelLike
from ..artifacts.roles import DEFAULT_PANEL
from ..core.files import StrPath, check_output_path
from ..imaging.image_io import ImageData, write_image
from ..imaging.metrics import compute_psnr
from ..runtime.restorer import Restorer
from ..synthesis.sample_images import render_sample_scene
from ..synthesis.simulator import Simulator

_MIN_FONT_SIZE = 10
_WIDTH_TO_FONT_SIZE_RATIO = 48


@dataclass(frozen=True)
class DemoResult:
    """The `path` of the demo image, and the PSNR in dB before (`capture_psnr`) and after (`restored_psnr`)."""

    path: Path
    capture_psnr: float
    restored_psnr: float


def write_demo_image(
    output: StrPath = "out/demo.png",
    *,
    panel: PanelLike = DEFAULT_PANEL,
    model: StrPath | None = None,
    overwrite: bool = False,
) -> DemoResult:
    """Simulate a capture of public-domain photographs, restore it, and write both as one labelled image.

    Args:
        output: The image file to write.
        panel: The panel to simulate and to restore for.
        model: An exported TFLite file to restore with, by default the panel's own.
        overwrite: Replace an existing `output`.

    Raises:
        OutputError: `output` exists and `overwrite` is not set.
    """
    path = Path(output)
    check_output_path(path, overwrite)
    restorer = Restorer(panel, model=model)
    simulator = Simulator(restorer.panel)
    scene = render_sample_scene(restorer.panel.sensor)
    capture = simulator(scene)
    reference = simulator.simulate_reference(scene)
    restored = restorer(capture)
    result = DemoResult(path, compute_psnr(capture, reference), compute_psnr(restored, reference))

    metadata = restorer.metadata
    labels = [
        f"Simulated {restorer.panel.name} capture, {result.capture_psnr:.1f} dB",
        f"Restored by {metadata.network} {metadata.precision.upper()}, {result.restored_psnr:.1f} dB",
    ]
    write_image(path, ImageData(_stack_with_labels([capture, restored], labels)), overwrite=overwrite)
    return result


def _stack_with_labels(images: list[np.ndarray], labels: list[str]) -> np.ndarray:
    """Return equally sized `images` one below the other, each with its label at the bottom left."""
    height, width = images[0].shape[:2]
    canvas = Image.fromarray(np.vstack(images))
    draw = ImageDraw.Draw(canvas)
    font_size = max(_MIN_FONT_SIZE, width // _WIDTH_TO_FONT_SIZE_RATIO)
    for index, label in enumerate(labels):
        origin = (font_size // 2, (index + 1) * height - 3 * font_size // 2)
        draw.text(origin, label, fill="white", font_size=font_size, stroke_width=font_size // 10, stroke_fill="black")
    return np.asarray(canvas)
