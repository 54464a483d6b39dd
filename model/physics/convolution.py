"""FFT convolution of scenes with a panel's point spread function (PSF).

The PSF is the sum of a small core PSF, which varies over the frame, and a far PSF as wide as the frame, which causes
glare. An OTF (optical transfer function) is the `rfft2` of a PSF. A scene is (N, 3, H + 2 * margin, W + 2 * margin) in
linear light: the frame, and a margin around it that also contributes light.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional as F

from ...core.geometry import Size
from .grids import resize_grid

CORE_TILE_SIDE = 128
"""The core PSF is constant within tiles of this side. That costs one FFT of the frame, not one per basis kernel."""
CORE_TILE_HALO = 16
"""The pixels around a tile that the core PSF reads."""
CORE_FFT_SIDE = CORE_TILE_SIDE + 2 * CORE_TILE_HALO
_MARGIN_MASK_SHARPNESS = 16
"""The slope of the sigmoid at the end of the lit part of the margin, per margin width."""


def compute_otf(kernel: Tensor, fft_shape: tuple[int, int]) -> Tensor:
    """Return the `rfft2` of `kernel`, zero-padded to `fft_shape` and with its centre at the origin."""
    rows, columns = kernel.shape[-2:]
    padded = F.pad(kernel, (0, fft_shape[1] - columns, 0, fft_shape[0] - rows))
    return torch.fft.rfft2(padded.roll((-(rows // 2), -(columns // 2)), (-2, -1)))


def compute_cropped_irfft2(spectrum: Tensor, margin: int, shape: tuple[int, int]) -> Tensor:
    """Return the region of `irfft2(spectrum)` that has `shape` and starts at row and column `margin`.

    The rows outside the region skip the second pass of the transform.
    """
    rows = torch.fft.ifft(spectrum, dim=-2)[..., margin : margin + shape[0], :]
    return torch.fft.irfft(rows)[..., margin : margin + shape[1]]


def get_fft_shape(frame_shape: Sequence[int], margin: int, kernel_shape: Sequence[int]) -> tuple[int, int]:
    """Return a fast, even FFT shape in which a kernel of `kernel_shape` wraps no light around into the frame.

    The scene is the frame of `frame_shape` with `margin` pixels on each side. All shapes are (rows, columns).
    """

    def get_fft_length(axis: int) -> int:
        min_length = frame_shape[axis] + margin + max(kernel_shape[axis] // 2, margin)
        return 2 * next_fast_len(min_length // 2 + 1, real=True)

    return get_fft_length(0), get_fft_length(1)


def build_margin_mask(frame_length: int, margin: int, margin_extent: Tensor) -> Tensor:
    """Return a soft mask along one axis of a scene: 1 in the frame and in the lit part of the margin, then 0.

    Args:
        frame_length: The frame's length in pixels.
        margin: The margin's width in pixels.
        margin_extent: (2,), the lit fraction of the margin before and after the frame.
    """
    distance = (torch.arange(margin, device=margin_extent.device) + 0.5) / margin
    before, after = torch.sigmoid((margin_extent[:, None] - distance) * _MARGIN_MASK_SHARPNESS)
    return torch.cat([before.flip(0), margin_extent.new_ones(frame_length), after])


def apply_color_matrix(matrix: Tensor, images: Tensor) -> Tensor:
    """Return the (3, 3) `matrix` times each pixel of the (N, 3, H, W) `images`."""
    return (matrix @ images.flatten(2)).view(images.shape)


def compute_tile_otfs(kernels: Tensor, weights: Tensor) -> Tensor:
    """Return the (3, rows, columns, ...) OTFs of sums of (K, 3, ...) `kernels` with (K, rows, columns) `weights`."""
    otfs = compute_otf(kernels, (CORE_FFT_SIDE, CORE_FFT_SIDE))
    return torch.einsum("pij,pcyx->cijyx", weights.to(otfs.dtype), otfs)


def filter_tile_spectra(spectra: Tensor, core_otf: Tensor, tile_otfs: Tensor) -> Tensor:
    """Return the (N, 3, tile rows, tile columns, ...) `spectra` times the OTFs that `PsfOperator` describes."""
    filtered = spectra * tile_otfs
    for channel in range(3):
        filtered.addcmul_(spectra[:, channel, None], core_otf[:, channel, None, None])
    return filtered


@dataclass(frozen=True)
class PsfOperator:
    """A panel's PSF as OTFs for frames of one size. `Optics.build_psf_operator` creates it.

    Attributes:
        frame: The frame size.
        margin: The width of a scene's margin in pixels.
        core_otf: (3 out, 3 in, ...), the OTF of the mean core PSF.
        tile_otfs: (3, tile rows, tile columns, ...), what each tile adds to each colour's core OTF.
        core_gain: (1, H, W), the gain after the core PSF.
        far_otf: (3, ...), the OTF of the far PSF.
        far_fft_shape: The FFT shape of `far_otf`.
        far_color_matrix: (3, 3), applied before the far PSF.
        margin_extent: (4,), the lit fraction of the top, bottom, left and right margin.
        pre_shading: The gain before the far PSF, in the size of a scene. With `flare`, on a coarse grid.
        post_shading: (3, H, W), the gain after the far PSF. With `flare`, on a coarse grid.
        flare: The convolution with the wide PSF at its working resolution, which replaces `far_otf`, or None.
    """

    frame: Size
    margin: int
    core_otf: Tensor
    tile_otfs: Tensor
    core_gain: Tensor
    far_otf: Tensor
    far_fft_shape: tuple[int, int]
    far_color_matrix: Tensor
    margin_extent: Tensor
    pre_shading: Tensor
    post_shading: Tensor
    flare: Callable[[Tensor], Tensor] | None = None

    def apply_core_psf(self, scene: Tensor) -> Tensor:
        """Return the (N, 3, H, W) convolution of `scene` with the core PSF."""
        width, height = self.frame
        tiled_size = self.frame.pad_to_multiple(CORE_TILE_SIDE)
        # Negative padding crops the margin to the halo.
        padding = CORE_TILE_HALO - self.margin
        right_padding = padding + tiled_size.width - width
        bottom_padding = padding + tiled_size.height - height
        scene = F.pad(scene, (padding, right_padding, padding, bottom_padding))
        tiles = scene.unfold(2, CORE_FFT_SIDE, CORE_TILE_SIDE).unfold(3, CORE_FFT_SIDE, CORE_TILE_SIDE)
        spectra = torch.fft.rfft2(tiles)
        # Each of these intermediate results takes about 200 MB at 12 megapixels.
        del scene, tiles
        filtered = filter_tile_spectra(spectra, self.core_otf, self.tile_otfs)
        del spectra
        output_tiles = compute_cropped_irfft2(filtered, CORE_TILE_HALO, (CORE_TILE_SIDE, CORE_TILE_SIDE))
        del filtered
        images = output_tiles.transpose(3, 4).reshape(-1, 3, tiled_size.height, tiled_size.width)
        del output_tiles
        return images[..., :height, :width] * self.core_gain

    def apply_far_psf(self, scene: Tensor, extent_offset: Tensor | float = 0) -> Tensor:
        """Return the (N, 3, H, W) convolution of `scene` with the far PSF. `extent_offset` adds to `margin_extent`."""
        width, height = self.frame
        if self.flare:
            return F.interpolate(self.apply_flare(scene), (height, width), mode="bilinear")
        margin_extent = self.margin_extent + extent_offset
        row_mask = build_margin_mask(height, self.margin, margin_extent[:2])[:, None]
        mask = row_mask * build_margin_mask(width, self.margin, margin_extent[2:])
        source = apply_color_matrix(self.far_color_matrix, scene) * (self.pre_shading * mask)
        # Transforming one colour at a time makes better use of a CPU's cache.
        planes = []
        for plane, otf, shading in zip(source.unbind(1), self.far_otf, self.post_shading, strict=True):
            spectrum = torch.fft.rfft2(plane, self.far_fft_shape) * otf
            planes.append(compute_cropped_irfft2(spectrum, self.margin, (height, width)) * shading)
        return torch.stack(planes, 1)

    def apply_flare(self, scene: Tensor) -> Tensor:
        """Return the convolution of `scene`, at any resolution, with the wide PSF, at that PSF's working resolution."""
        assert self.flare
        pre_shading = resize_grid(self.pre_shading, (scene.shape[2], scene.shape[3]), align_corners=True)
        glare = self.flare(apply_color_matrix(self.far_color_matrix, scene) * pre_shading)
        return glare * resize_grid(self.post_shading, (glare.shape[2], glare.shape[3]), align_corners=True)
