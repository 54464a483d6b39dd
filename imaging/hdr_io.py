"""Reading high dynamic range (HDR) images: OpenEXR, Radiance .hdr and float .npy files, all in linear light."""

import struct
from pathlib import Path

import numpy as np

from ..core.errors import ImageError, format_exception_message
from ..core.geometry import MAX_FRAME_PIXELS
from .codecs.base import TOO_LARGE_MESSAGE
from .image_io import find_images, is_image_path

HDR_SUFFIXES = (".exr", ".hdr", ".npy")
_RADIANCE_HEADER_BYTES = 4096
_EXR_TILED_FLAG = 0x200
_EXR_MULTIPART_FLAG = 0x1000


def is_hdr_path(path: Path) -> bool:
    """Return whether `path` has one of `HDR_SUFFIXES`, in any letter case."""
    return path.suffix.lower() in HDR_SUFFIXES


def find_clean_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the ordinary and the HDR images under `directory`.

    A .npy file that lies beside other images is ignored, since it may hold unrelated data.

    Raises:
        ImageError: `directory` does not exist, or contains no image.
    """
    paths = find_images(directory, predicate=lambda path: is_image_path(path) or is_hdr_path(path))
    return [path for path in paths if path.suffix.lower() != ".npy"] or paths


def read_hdr_image(path: Path) -> np.ndarray:
    """Read an HDR image, without scaling it.

    Args:
        path: An .exr or .hdr file, or a .npy file of floats with the shape (H, W, 3) or (H, W).

    Returns:
        (H, W, 3) float32 linear RGB. Negative samples, which are colours outside the gamut, are clipped to 0.

    Raises:
        ImageError: The file is unreadable or too large, has another shape or dtype, or contains NaN or infinity.
    """
    readers = {".exr": read_exr, ".hdr": _read_radiance}
    samples = readers.get(path.suffix.lower(), _read_float_array)(path)
    if invalid_count := np.count_nonzero(~np.isfinite(samples)):
        raise ImageError(f"{path} has {invalid_count} NaN or infinite samples; expected finite linear intensities")
    return np.broadcast_to(samples, (*samples.shape[:2], 3)).clip(min=0)


def read_exr(path: Path) -> np.ndarray:
    """Return the samples of the OpenEXR file `path` as (H, W, 3) RGB or (H, W, 1) float32, without any alpha.

    Raises:
        ImageError: The file is unreadable or too large, or its channels are not floating-point R, G and B, or Y.
    """
    import av

    decoder = av.CodecContext.create("exr", "r")
    decoder.options = {"err_detect": "explode", "max_pixels": str(MAX_FRAME_PIXELS)}
    try:
        content = path.read_bytes()
        frames = [*decoder.decode(av.Packet(content)), *decoder.decode(None)]
    except (OSError, av.FFmpegError) as error:
        raise ImageError(f"{path} is not a valid OpenEXR file: {format_exception_message(error)}") from error
    if not frames or not isinstance(frames[0], av.VideoFrame) or "f" not in frames[0].format.name:
        raise ImageError(f"{path} has no floating-point image; expected the channels R, G and B, or Y")

    if _is_exr_truncated(content):
        raise ImageError(f"{path} is not a valid OpenEXR file: it ends within its pixels; replace it with a full copy")

    frame = frames[0]
    dtype = np.dtype(np.float16 if "f16" in frame.format.name else np.float32)
    planes = [np.frombuffer(memoryview(plane), dtype).reshape(frame.height, -1) for plane in frame.planes]
    if len(planes) == 1:
        # Luminance and alpha are interleaved.
        channels = [planes[0][:, :: len(frame.format.components)]]
    else:
        green, blue, red = planes[:3]
        channels = [red, green, blue]
    return np.stack([channel[:, : frame.width] for channel in channels], 2).astype(np.float32)


def _is_exr_truncated(content: bytes) -> bool:
    """Return whether a chunk ends beyond `content`. FFmpeg decodes such a chunk as black."""
    (flags,) = struct.unpack_from("<I", content, 4)
    is_multipart = bool(flags & _EXR_MULTIPART_FLAG)
    position = 8
    # A header is a list of attributes (name, type, size, value) that ends in a null byte, as does a list of headers.
    while content[position]:
        position = content.index(0, content.index(0, position) + 1) + 1
        position += 4 + struct.unpack_from("<I", content, position)[0]
        if is_multipart and not content[position]:
            position += 1
    position += 1

    # The table of chunk offsets ends where the first chunk starts.
    table_end = len(content)
    last_offset = 0
    while position + 8 <= table_end:
        (offset,) = struct.unpack_from("<Q", content, position)
        table_end = min(table_end, offset)
        last_offset = max(last_offset, offset)
        position += 8
    # FFmpeg rebuilds a table that the writer left empty.
    if not last_offset:
        return False
    size_position = last_offset + 4 * is_multipart + (16 if flags & _EXR_TILED_FLAG else 4)
    chunk_size = int.from_bytes(content[size_position : size_position + 4], "little")
    return size_position + 4 + chunk_size > len(content)


def _read_radiance(path: Path) -> np.ndarray:
    import imagecodecs

    try:
        content = path.read_bytes()
        resolution = content[:_RADIANCE_HEADER_BYTES].partition(b"\n\n")[2].split(maxsplit=4)
        if not content.startswith(b"#?") or resolution[0:3:2] != [b"-Y", b"+X"]:
            raise ValueError("its header lacks the signature #? or the line -Y HEIGHT +X WIDTH")
        if int(resolution[1]) * int(resolution[3]) > MAX_FRAME_PIXELS:
            raise ImageError(f"{path} {TOO_LARGE_MESSAGE}")
        return np.asarray(imagecodecs.rgbe_decode(content), np.float32)
    except (OSError, ValueError, IndexError, imagecodecs.RgbeError) as error:
        raise ImageError(f"{path} is not a valid Radiance file: {format_exception_message(error)}") from error


def _read_float_array(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise ImageError(f"{path} is not a valid numeric .npy file: {error}") from error
    if array.ndim < 2 or array.shape[2:] not in ((), (3,)) or array.dtype.kind != "f" or array.size == 0:
        raise ImageError(
            f"{path} has shape {array.shape} and dtype {array.dtype}; expected an (H, W, 3) or (H, W) array of floats"
        )
    if array.shape[0] * array.shape[1] > MAX_FRAME_PIXELS:
        raise ImageError(f"{path} {TOO_LARGE_MESSAGE}")
    return np.atleast_3d(np.array(array, np.float32))
