"""FFT convolution with kernels of any size and symmetry, one for each of several positions in the field of view.

Each scene point is blurred by a weighted mean of the kernels around it (Nagy and O'Leary, 1998). So the scene is
multiplied by each kernel's weight and convolved with that kernel, and the results are added.
"""

from dataclasses import dataclass

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional as F

from ...core.geometry import Size

_WEIGHT_RADIUS_FACTOR = 1.5
"""A kernel's weight ends at this multiple of the largest distance from any pixel to its nearest kernel."""
_COVERAGE_GRID_SIDE = 65
_MIN_DISTANCE = 1e-3
"""In pixels. It keeps an inverse distance finite."""


@dataclass(frozen=True)
class _Span:
    """One axis of one kernel's convolution.

    Attributes:
        source: The part of the scene, extended by the kernel's radius, where the kernel's weight is not zero.
        target: The part of the frame that it lights.
        result: Where `target` lies in the circular convolution.
        fft_length: A length at which no light wraps around into `result`.
    """

    source: slice
    target: slice
    result: slice
    fft_length: int

    @classmethod
    def from_support(cls, has_weight: Tensor, radius: int) -> "_Span":
        indices = has_weight.nonzero()[:, 0]
        start = int(indices[0])
        stop = int(indices[-1]) + 1
        frame_length = len(has_weight) - 2 * radius
        offset = start - 2 * radius
        target = slice(max(0, offset), min(frame_length, stop))
        result = slice(target.start - offset, target.stop - offset)
        min_length = max(result.stop, stop - start + 2 * radius - result.start)
        return cls(slice(start, stop), target, result, 2 * next_fast_len((min_length + 1) // 2, real=True))


@dataclass(frozen=True)
class _Term:
    """One kernel's part of the sum: its `rows` and `columns`, its `weight` over their sources, and its `otf`."""

    rows: _Span
    columns: _Span
    weight: Tensor | None
    otf: Tensor


class FieldConvolution:
    """Convolves scenes of one frame size with position-dependent kernels.

    Args:
        kernels: (K, 1 or 3, rows, columns) with odd sides, centred on their middle sample.
        positions: (K, 2), the x and y of each kernel as fractions of the frame's width and height.
        frame: The frame size.
    """

    def __init__(self, kernels: Tensor, positions: Tensor, frame: Size) -> None:
        self._frame = frame
        self._radii = (kernels.shape[2] // 2, kernels.shape[3] // 2)
        self._terms: list[_Term] = []
        if len(kernels) == 1:
            has_row = kernels.new_ones(frame.height + 2 * self._radii[0])
            has_column = kernels.new_ones(frame.width + 2 * self._radii[1])
            self._add_term(kernels[0], has_row, has_column, None)
            return
        for kernel, frame_weight in zip(kernels, compute_field_weights(positions, frame), strict=True):
            weight = self._extend_scene(frame_weight[None], margin=0)[0]
            self._add_term(kernel, weight.any(1), weight.any(0), weight)

    def __call__(self, scene: Tensor) -> Tensor:
        """Return the (N, 3, H, W) convolution of `scene`, which is the frame with a margin of any width on each side.

        Where a kernel reaches beyond the margin, the scene continues with the values at its edges.
        """
        width, height = self._frame
        margin = (scene.shape[2] - height) // 2
        planes = []
        for channel, scene_plane in enumerate(scene.unbind(1)):
            extended = self._extend_scene(scene_plane, margin)
            plane = scene.new_zeros(len(scene), height, width)
            for term in self._terms:
                source = extended[:, term.rows.source, term.columns.source]
                if term.weight is not None:
                    source = source * term.weight
                spectrum = torch.fft.rfft2(source, (term.rows.fft_length, term.columns.fft_length))
                rows = torch.fft.ifft(spectrum * term.otf[channel], dim=1)[:, term.rows.result]
                plane[:, term.rows.target, term.columns.target] += torch.fft.irfft(rows)[..., term.columns.result]
            planes.append(plane)
        return torch.stack(planes, 1)

    def _add_term(self, kernel: Tensor, has_row: Tensor, has_column: Tensor, weight: Tensor | None) -> None:
        if not has_row.any():
            return
        rows = _Span.from_support(has_row, self._radii[0])
        columns = _Span.from_support(has_column, self._radii[1])
        otf = torch.fft.rfft2(kernel, (rows.fft_length, columns.fft_length)).expand(3, -1, -1)
        if weight is not None:
            weight = weight[rows.source, columns.source].clone()
        self._terms.append(_Term(rows, columns, weight, otf))

    def _extend_scene(self, planes: Tensor, margin: int) -> Tensor:
        """Crop or pad the `margin` of (N, rows, columns) `planes` to the kernels' radius."""
        vertical = self._radii[0] - margin
        horizontal = self._radii[1] - margin
        return F.pad(planes, (horizontal, horizontal, vertical, vertical), mode="replicate")


def compute_field_weights(positions: Tensor, frame: Size) -> Tensor:
    """Return the (K, H, W) weight of each kernel at each pixel of `frame`, by Shepard's interpolation of finite radius.

    The weights are non-negative and sum to 1, and a kernel's is 1 at its own position. Unlike bilinear weights, they
    need no grid: the centre and the four corners will do. `positions` is as in `FieldConvolution`.
    """
    device = positions.device
    x, y = (positions * positions.new_tensor(frame))[..., None, None].unbind(1)
    probes = torch.linspace(0, 1, _COVERAGE_GRID_SIDE, device=device)
    probe_distances = torch.hypot(probes * frame.width - x, probes[:, None] * frame.height - y)
    radius = _WEIGHT_RADIUS_FACTOR * probe_distances.amin(0).max()

    columns = torch.arange(frame.width, device=device) + 0.5
    rows = torch.arange(frame.height, device=device)[:, None] + 0.5
    weights = torch.hypot(columns - x, rows - y).clamp_min_(_MIN_DISTANCE).reciprocal_().sub_(1 / radius).clamp_min_(0)
    return weights.div_(weights.sum(0))
