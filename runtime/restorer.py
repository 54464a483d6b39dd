"""Restoring one frame: `restore` for a single call, and `Restorer` to load the models once for many frames.

A frame is brought into the sensor's orientation and the panel's encoding (transfer function), restored by the frame
network, refined by the face network where it shows faces, and converted back.
"""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from ..artifacts.panel import Panel, PanelLike
from ..artifacts.roles import FACE_NETWORK, IMAGE_NETWORK, RAW_NETWORK, VIDEO_NETWORK
from ..core.errors import ImageError, ModelError, UnderglassWarning
from ..core.files import StrPath
from ..core.framing import Framing, Rotation
from ..core.geometry import CropOrigin, Region, SensorRoi, Size, has_same_aspect_ratio, resolve_sensor_roi
from ..data.encoding_selection import get_color_space
from ..imaging.bit_depth import to_grayscale
from ..imaging.color.transfer import Encoding, convert_transfer
from ..imaging.dng import DngImage
from ..imaging.face_alignment import FACE_CROP_SIZE, Face
from ..imaging.image_io import ImageData
from ..imaging.raw import Raw, RawFormat
from ..imaging.white_level import AmbiguousWhiteLevelError, SampleScale, resolve_scale
from .faces.refiner import FaceRefinement, FaceRefiner, should_refine_faces
from .inputs import ImageInput, InputKind, choose_input_encoding, get_input_kind, read_image_input
from .tflite.session import InferenceSession

_ALIGNED_FACE_SIZE = Size(FACE_CROP_SIZE, FACE_CROP_SIZE)


@dataclass(frozen=True)
class RestoredFrame:
    """A restored frame, and how it was interpreted.

    Attributes:
        pixels: (H, W, 3) RGB, in the input's orientation and encoding. For a DNG file, upright uint16 sRGB.
        sensor_roi: The part of the sensor that the frame shows.
        rotation: The rotation that was undone for inference and then applied again.
        faces: The faces that were refined, with coordinates in the sensor's orientation.
        skipped_faces: A message for each face that was not refined, with the reason.
    """

    pixels: np.ndarray
    sensor_roi: SensorRoi
    rotation: Rotation
    faces: list[Face]
    skipped_faces: tuple[str, ...] = ()


class Restorer:
    """Restores frames of any size with one of a panel's INT8 files, or with another exported file.

    It keeps the model reshaped to the last frame's size. Use one per thread.

    Args:
        panel: A shipped panel's name, a panel directory or a `Panel`.
        network: The name of one of the panel's networks, by default `photo`.
        model: An exported .tflite file to run instead of `network`.
        faces: Whether to refine faces. By default, if that measured better for the panel.
        threads: The number of CPU threads. By default, all CPUs.
        face_models: A directory with the face detector's files or their wheel, so that nothing is downloaded.

    Attributes:
        panel: The opened `Panel`.
        metadata: The metadata of the selected network's file.
        faces: The faces that the last call refined, with coordinates in the sensor's orientation.
        skipped_faces: A message for each face that the last call did not refine, with the reason.
        placement: The part of the sensor that the last call's frame shows. None before the first call.
        rotated: The rotation that the last call undid for inference.

    Raises:
        PanelError: The panel is unknown, or lacks an up-to-date INT8 file of the network.
        ModelError: The file is invalid, or the arguments contradict each other.
    """

    def __init__(
        self,
        panel: PanelLike,
        *,
        network: str | None = None,
        model: StrPath | None = None,
        faces: bool | None = None,
        threads: int | None = None,
        face_models: StrPath | None = None,
    ) -> None:
        self.panel = Panel.open(panel)
        if model is not None and network is not None:
            raise ModelError(f"--network {network} and --model {model} each select the network; pass only one of them")
        load_network = partial(InferenceSession.from_network, self.panel, threads=threads)
        if model is None:
            session = load_network(network or IMAGE_NETWORK)
        else:
            session = InferenceSession.from_file(self.panel, model, threads)
        self.metadata = session.metadata
        self.faces: list[Face] = []
        self.skipped_faces: tuple[str, ...] = ()
        self.placement: SensorRoi | None = None
        self.rotated: Rotation = "no"

        self._has_restored_uint16 = False
        self._frame_network: InferenceSession | None = session
        self._face_refiner: FaceRefiner | None = None
        create_refiner = partial(
            FaceRefiner, encoding=self.panel.encoding, threads=threads, is_required=bool(faces), face_models=face_models
        )
        if self.is_face_network:
            if faces is False:
                raise ModelError(f"{self.metadata.network} is a face network; remove --no-faces")
            first_stage_name = self.metadata.signature.refines
            self._frame_network = load_network(first_stage_name) if first_stage_name else None
            self._face_refiner = create_refiner(lambda: session)
        elif faces:
            if self.metadata.signature.purpose == "raw_restoration":
                raise ModelError(
                    f"face refinement cannot follow the raw network {self.metadata.network}; remove --faces"
                )
            # Loaded now, so that a missing file is reported before any frame is restored.
            face_network = load_network(FACE_NETWORK)
            self._face_refiner = create_refiner(lambda: face_network)
        elif faces is None and model is None and should_refine_faces(self.panel, self.metadata.network):
            self._face_refiner = create_refiner(partial(load_network, FACE_NETWORK))

    @property
    def is_face_network(self) -> bool:
        """Whether the selected network is a face network. If so, a square frame is taken to be one aligned face."""
        return self.metadata.signature.purpose == "face_refinement"

    @property
    def effective_precision(self) -> str:
        """The file's precision, with a note once a uint16 frame has made an integer file run in float."""
        if self._has_restored_uint16 and self.metadata.has_integer_activations:
            return f"{self.metadata.precision} weights, float activations"
        return self.metadata.precision

    def place(self, size: tuple[int, int], window: CropOrigin | None = None, region: Region | None = None) -> SensorRoi:
        """Return the sensor area that a frame of `size` (width, height) shows, with a call's `window` and `region`."""
        return resolve_sensor_roi(Size(*size), self.panel.sensor, window, region)

    def __call__(
        self,
        pixels: np.ndarray,
        *,
        window: CropOrigin | None = None,
        region: Region | None = None,
        encoding: Encoding | None = None,
        rotated: Rotation | None = None,
        mirrored: bool = False,
        white: float | None = None,
    ) -> np.ndarray:
        """Restore one RGB frame, and set `faces`, `placement` and `rotated`.

        Args:
            pixels: (H, W, 3) uint8, or uint16, for which the network runs in float.
            window: The sensor column and row of an unscaled crop's top left pixel, or "unknown".
            region: The left, top, width and height of the sensor pixels that a scaled frame shows, or "center".
            encoding: The transfer function of `pixels` and of the result, by default the panel's.
            rotated: How the pixels were rotated after they left the sensor: "cw", "ccw", "180" or "no".
            mirrored: Whether left and right were swapped after that rotation.
            white: The white level of uint16 `pixels` and of the result, by default 65535.

        Returns:
            An array with the shape and dtype of `pixels`.

        Raises:
            UnderglassError: `pixels` has another shape or dtype, or does not fit the options or the sensor.
        """
        pixels = _check_pixels(pixels)
        scale = _resolve_array_scale(pixels, white)
        framing = Framing(window, region, rotated, mirrored)
        frame = self.restore_frame(scale.to_full_range(pixels), framing, encoding)
        self._record_last_frame(frame)
        return scale.from_full_range(frame.pixels)

    def from_raw(self, raw: Raw, *, window: CropOrigin | None = None, encoding: Encoding | None = None) -> np.ndarray:
        """Restore one packed Bayer frame with a raw network, and set `faces`, `placement` and `rotated`.

        Args:
            raw: The frame.
            window: The sensor column and row of an unscaled crop's top left pixel, or "unknown".
            encoding: The transfer function of `raw` and of the result, by default the panel's.

        Returns:
            (H, W, 3) RGB.

        Raises:
            UnderglassError: The network does not take raw input, or the frame does not fit `window` or the sensor.
        """
        frame = self._restore_raw(raw, window, encoding)
        self._record_last_frame(frame)
        return frame.pixels

    def restore_frame(self, pixels: np.ndarray, framing: Framing, encoding: Encoding | None) -> RestoredFrame:
        """Restore one RGB frame, and return it with its details instead of setting attributes.

        Args:
            pixels: (H, W, 3) uint8 or uint16, with white at the dtype's maximum.
            framing: The frame's position on the sensor and its orientation.
            encoding: The transfer function of `pixels` and of the result, or None for the panel's.

        Raises:
            UnderglassError: `pixels` has another shape or dtype, or does not fit `framing` or the sensor.
        """
        pixels = _check_pixels(pixels)
        size = Size.from_shape(pixels.shape)
        is_aligned_face = self.is_face_network and size.width == size.height
        if is_aligned_face:
            framing = framing.with_aligned_face_defaults()
        view = framing.resolve_view(size, self.panel.sensor)
        sensor_roi = view.sensor_roi
        if not is_aligned_face:
            self.panel.check_coverage(sensor_roi)

        self._has_restored_uint16 |= pixels.dtype == np.uint16
        encoding = encoding or self.panel.encoding
        capture = convert_transfer(view.to_sensor(pixels), encoding, self.panel.encoding)
        if self._frame_network:
            restored = self._frame_network.restore_pixels(capture, sensor_roi)
        elif sensor_roi.frame == _ALIGNED_FACE_SIZE:
            restored = capture
        else:
            raise ImageError(
                f"the frame is {sensor_roi.frame}, and {self.metadata.network} takes only aligned faces of "
                f"{_ALIGNED_FACE_SIZE}"
            )
        refinement = FaceRefinement(restored)
        if self._face_refiner:
            refinement = self._face_refiner(capture, restored, sensor_roi, is_aligned_face)
        restored = view.from_sensor(convert_transfer(refinement.pixels, self.panel.encoding, encoding))
        return RestoredFrame(restored, sensor_roi, view.rotation, refinement.faces, tuple(refinement.skip_reasons))

    def restore_image(self, image: ImageInput, *, framing: Framing, encoding: Encoding | None) -> RestoredFrame:
        """Like `restore_frame` with `framing` and `encoding`, for a decoded `image`, which may be grayscale or raw."""
        if isinstance(image, Raw):
            return self._restore_raw(image, framing.window, encoding)
        if isinstance(image, DngImage):
            return self._restore_dng(image, framing)
        frame = self.restore_frame(image.pixels, framing, encoding)
        if image.is_grayscale:
            # The networks remove the panel's colour cast, and so would add one to a gray image.
            return replace(frame, pixels=to_grayscale(frame.pixels))
        return frame

    def _restore_dng(self, image: DngImage, framing: Framing) -> RestoredFrame:
        """Restore `image` in the color space of the panel's calibration images, and return it as upright sRGB."""
        color_space = get_color_space(self.panel)
        frame = self.restore_frame(image.color.convert_pixels(image.pixels, "camera", color_space), framing, None)
        srgb_pixels = image.color.convert_pixels(frame.pixels, color_space, "srgb")
        return replace(frame, pixels=np.ascontiguousarray(image.orient_upright(srgb_pixels)))

    def _restore_raw(self, raw: Raw, window: CropOrigin | None, encoding: Encoding | None) -> RestoredFrame:
        network = self._frame_network
        if network is None or network.metadata.signature.purpose != "raw_restoration":
            raise ImageError(f"{self.metadata.network} does not take raw input; pass --network {RAW_NETWORK}")
        # A mosaic cannot be scaled, except by binning the full sensor.
        if window is None and not has_same_aspect_ratio(raw.size, self.panel.sensor):
            window = "unknown"
        sensor_roi = self.place(raw.size, window)
        self.panel.check_coverage(sensor_roi)

        encoding = encoding or self.panel.encoding
        cells, frame_slices = raw.to_rggb(encoding, self.panel.encoding)
        mosaic_size = Size(2 * cells.shape[1], 2 * cells.shape[0])
        restored = network(self.place(mosaic_size, "unknown"), cells)[frame_slices]
        return RestoredFrame(convert_transfer(restored, self.panel.encoding, encoding), sensor_roi, "no", faces=[])

    def _record_last_frame(self, frame: RestoredFrame) -> None:
        self.faces = frame.faces
        self.skipped_faces = frame.skipped_faces
        self.placement = frame.sensor_roi
        self.rotated = frame.rotation


def create_restorer(
    kind: InputKind,
    panel: PanelLike,
    *,
    network: str | None,
    model: StrPath | None,
    faces: bool | None,
    threads: int | None,
    face_models: StrPath | None,
) -> Restorer:
    """Return a `Restorer` with the defaults for inputs of `kind`. The other arguments are those of `Restorer`."""
    panel = Panel.open(panel)
    if network is None and model is None:
        if kind == "raw":
            network = RAW_NETWORK
        elif kind == "video" and panel.get_int8_path(VIDEO_NETWORK).exists():
            network = VIDEO_NETWORK
    if kind == "video" and faces is None:
        # A face that is detected in one frame and not in the next would flicker.
        faces = False
    return Restorer(panel, network=network, model=model, faces=faces, threads=threads, face_models=face_models)


def restore(
    picture: np.ndarray | StrPath,
    *,
    panel: PanelLike,
    network: str | None = None,
    model: StrPath | None = None,
    faces: bool | None = None,
    window: CropOrigin | None = None,
    region: Region | None = None,
    encoding: Encoding | None = None,
    rotated: Rotation | None = None,
    mirrored: bool = False,
    raw: RawFormat | None = None,
    white: float | None = None,
    face_models: StrPath | None = None,
) -> np.ndarray:
    """Restore one image. It loads the models on each call, so use a `Restorer` for several.

    Args:
        picture: An (H, W, 3) uint8 or uint16 RGB array, an image or DNG file, or a .npy file of packed raw.
        panel: A shipped panel's name, a panel directory or a `Panel`.
        network: The name of one of the panel's networks. By default `photo`, and `rdunet` for raw.
        model: An exported .tflite file to run instead of `network`.
        faces: Whether to refine faces. By default, if that measured better for the panel.
        window: The sensor column and row of an unscaled crop's top left pixel, or "unknown".
        region: The left, top, width and height of the sensor pixels that a scaled frame shows, or "center".
        encoding: The transfer function of the input and the result. By default the panel's for an array, and for a
            file one that is chosen from its tags and the panel.
        rotated: How the pixels were rotated after they left the sensor: "cw", "ccw", "180" or "no".
        mirrored: Whether left and right were swapped after that rotation.
        raw: The Bayer pattern, black level and white level of a .npy file.
        white: The white level of a high-bit-depth input and of the result. By default, what a file states, or 65535.
        face_models: A directory with the face detector's files or their wheel, so that nothing is downloaded.

    Returns:
        (H, W, 3) RGB: uint8, or uint16 for an input with more than 8 bits. A DNG file gives upright sRGB.

    Raises:
        UnderglassError: The input, the panel, the model or an option is invalid.
    """
    kind = get_input_kind(Path(picture)) if isinstance(picture, str | PathLike) else "image"
    if kind == "video":
        raise ImageError(f"{picture} is a video, expected an image; use `restore_files`")
    restorer = create_restorer(
        kind, panel, network=network, model=model, faces=faces, threads=None, face_models=face_models
    )
    if not isinstance(picture, str | PathLike):
        return restorer(
            picture, window=window, region=region, encoding=encoding, rotated=rotated, mirrored=mirrored, white=white
        )

    image = read_image_input(Path(picture), raw, white)
    choice = choose_input_encoding(restorer.panel, image, encoding)
    framing = Framing(window, region, rotated, mirrored)
    pixels = restorer.restore_image(image, framing=framing, encoding=choice.encoding).pixels
    if isinstance(image, ImageData) and image.scale:
        pixels = image.scale.from_full_range(pixels)
    return np.ascontiguousarray(pixels)


def _check_pixels(pixels: np.ndarray) -> np.ndarray:
    pixels = np.asarray(pixels)
    if pixels.dtype not in (np.uint8, np.uint16) or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise ImageError(
            f"the image has shape {pixels.shape} and dtype {pixels.dtype}; expected (H, W, 3) uint8 or uint16"
        )
    return pixels


def _resolve_array_scale(pixels: np.ndarray, white_level: float | None) -> SampleScale:
    if pixels.dtype == np.uint8:
        return SampleScale()
    try:
        return resolve_scale(pixels, SampleScale(), white_level)
    except AmbiguousWhiteLevelError:
        # A warning, since one dark frame must not end a program's loop over frames.
        message = "a uint16 array that fits in 14 bits is read as a dark 16-bit image; pass white= to state its scale"
        warnings.warn(message, UnderglassWarning, stacklevel=3)
        return SampleScale()
    except ImageError as error:
        raise ImageError(f"the array {error}") from error
