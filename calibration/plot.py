"""The plot of a fitted panel model: its point spread functions (PSFs), flat field, ghost (stray light) and noise."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ..core.files import write_atomically
from ..core.geometry import Size
from ..model.physics.measured_optics import MeasuredOptics
from ..model.physics.optics import pad_centered
from ..model.physics.panel_model import PanelModel
from ..model.physics.sensor import NoiseModel
from ..model.tensors import to_pixels

_DECADE_COUNT = 5
"""The dynamic range at which the far PSF is shown."""
_CENTER_HALF_HEIGHT = 48
_CENTER_HALF_WIDTH = 96


@torch.no_grad()
def plot_panel_model(model: PanelModel, path: Path) -> None:
    """Write a 1600x800 plot of `model`, which must be on the CPU, to the image file `path`."""
    figure = Figure(figsize=(16, 8), layout="constrained")
    (core_axes, center_axes, far_axes), (gain_axes, ghost_axes, noise_axes) = figure.subplots(2, 3)

    core_psf = model.optics.compute_core_psf().sum(1)
    far_psf = model.optics.compute_far_psf()
    far_name = "Far PSF"
    far_title = f"{far_name}: transmits {_format_sums(far_psf)}"
    if isinstance(model.optics, MeasuredOptics):
        measured_psf = model.optics.compute_measured_psf()
        core_psf = core_psf + pad_centered(measured_psf, (core_psf.shape[1], core_psf.shape[2]))
        far_name = "Given PSF"
        far_title = f"{far_name}: transmits {_format_sums(measured_psf)}\nFitted haze: {_format_sums(far_psf)}"
        far_psf = measured_psf
    _plot_kernel(core_axes, core_psf / core_psf.max(), f"Core PSF: transmits {_format_sums(core_psf)} of R, G, B")

    log_far_psf = 1 + (far_psf / far_psf.max()).clamp_min(1e-12).log10() / _DECADE_COUNT
    center_y = far_psf.shape[1] // 2
    center_x = far_psf.shape[2] // 2
    rows = slice(max(0, center_y - _CENTER_HALF_HEIGHT), center_y + _CENTER_HALF_HEIGHT + 1)
    columns = slice(max(0, center_x - _CENTER_HALF_WIDTH), center_x + _CENTER_HALF_WIDTH + 1)
    _plot_kernel(center_axes, log_far_psf[:, rows, columns], f"{far_name}, centre ({_DECADE_COUNT} decades)")
    _plot_kernel(far_axes, log_far_psf, far_title)
    if model.optics.flare and model.optics.flare.block_size > 1:
        for axes in (center_axes, far_axes):
            axes.set_xlabel(f"blocks of {model.optics.flare.block_size} pixels")

    gain_limit = _plot_signed_map(gain_axes, model.fixed.compute_gain() - 1, model.sensor)
    gain_axes.set_title(f"Flat field: grey is 1, white is {1 + gain_limit:.2f}")
    ghost_limit = _plot_signed_map(ghost_axes, model.fixed.compute_ghost(), model.sensor)
    ghost_axes.set_title(f"Ghost (stray light): grey is 0, white is {255 * ghost_limit:.1f} / 255")

    _plot_noise(noise_axes, model.noise)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)


def _plot_kernel(axes: Axes, kernel: Tensor, title: str) -> None:
    half_height = kernel.shape[1] / 2
    half_width = kernel.shape[2] / 2
    axes.imshow(to_pixels(kernel[None]), extent=(-half_width, half_width, half_height, -half_height))
    axes.set(title=title, xlabel="pixels")


def _plot_signed_map(axes: Axes, grid: Tensor, sensor: Size) -> float:
    """Show a (3, rows, columns) `grid` over the sensor with zero as mid-grey. Return the value that is white."""
    limit = float(grid.abs().max()) + 1e-6
    axes.imshow(to_pixels(grid[None] / limit / 2 + 0.5), extent=(0, sensor.width, sensor.height, 0))
    axes.set(xlabel="pixels")
    return limit


def _plot_noise(axes: Axes, noise: NoiseModel) -> None:
    signal = np.linspace(0, 1, 128, dtype=np.float32)
    for color, deviation in zip("rgb", noise.compute_standard_deviation(torch.from_numpy(signal)), strict=True):
        axes.plot(255 * signal, 255 * deviation[0].numpy(), color)
    axes.set(
        title=f"Noise: {1e6 * float(noise.hot[0]):.0f} hot samples per million",
        xlabel="linear signal / 255",
        ylabel="standard deviation / 255",
        ylim=(0, None),
    )


def _format_sums(kernel: Tensor) -> str:
    return ", ".join(f"{total:.0%}" for total in kernel.sum((1, 2)).tolist())
