"""The options that describe a camera by its PSF or its aperture, which `calibrate` and `adapt` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from .options import parse_size

if TYPE_CHECKING:
    from ..calibration.aperture import Aperture
    from ..calibration.camera_spec import CameraSpec


def _create_option(help_text: str, *flags: str, **settings: Any) -> Any:
    return Option(*flags, help=help_text, rich_help_panel="From a PSF or an aperture", **settings)


PsfFiles = Annotated[
    list[Path] | None,
    _create_option(
        "A measured point spread function in linear light at the sensor's pixel pitch: a gray or RGB .npy, .exr or "
        "TIFF file. PAIRS are then optional, and refine it. Repeatable, with a --psf-position for each."
    ),
]
PsfPositions = Annotated[
    list[str] | None,
    _create_option("The sensor pixel at which each --psf was measured, in the same order. Repeatable.", metavar="X,Y"),
]
CenterPsf = Annotated[
    bool, _create_option("Take the brightest pixel of --psf as its origin, not the array's center.", "--center-psf")
]
ApertureFile = Annotated[
    Path | None,
    _create_option(
        "An image of one period of the display's pixel layout, where white is open. The PSF is computed from it, "
        "--pitch, --focal-length, --f-number and --pixel-size."
    ),
]
Pitch = Annotated[float | None, _create_option("The width of --aperture on the display, in micrometers.")]
FocalLength = Annotated[float | None, _create_option("The lens's focal length in millimeters.")]
FNumber = Annotated[float | None, _create_option("The lens's f-number.")]
PixelSize = Annotated[float | None, _create_option("The side of an image pixel on the sensor, in micrometers.")]
Wavelengths = Annotated[
    str | None,
    _create_option(
        "With --aperture, the peak of each color's response in nanometers.", metavar="R,G,B", show_default="610,530,470"
    ),
]
Bandwidth = Annotated[
    float | None,
    _create_option("With --aperture, each response's full width at half maximum in nanometers.", show_default="80"),
]
SensorSize = Annotated[
    str | None, _create_option("The sensor's size in pixels.", metavar="WxH", show_default="the size of PAIRS")
]
Transmittance = Annotated[
    str | None,
    _create_option(
        "Without PAIRS, the brightness of a capture relative to the restored image.",
        metavar="T|R,G,B",
        show_default="1, for a camera that compensates its exposure",
    ),
]
FullWell = Annotated[
    float | None,
    _create_option("Without PAIRS, the electrons per pixel at white, or inf for no noise.", show_default="6000"),
]
ReadNoise = Annotated[
    float | None, _create_option("Without PAIRS, the noise in the dark, in electrons RMS.", show_default="10")
]

_REQUIRED_APERTURE_OPTIONS = ("pitch", "focal_length", "f_number", "pixel_size")
_APERTURE_OPTIONS = (*_REQUIRED_APERTURE_OPTIONS, "wavelengths", "bandwidth")
_PSF_OPTIONS = ("psf_position", "center_psf")
_SENSOR_OPTIONS = ("sensor", "transmittance", "full_well", "read_noise")


@dataclass(frozen=True, kw_only=True)
class PsfOptions:
    """The values of this module's options, by parameter name."""

    psf: PsfFiles
    psf_position: PsfPositions
    center_psf: CenterPsf
    aperture: ApertureFile
    pitch: Pitch
    focal_length: FocalLength
    f_number: FNumber
    pixel_size: PixelSize
    wavelengths: Wavelengths
    bandwidth: Bandwidth
    sensor: SensorSize
    transmittance: Transmittance
    full_well: FullWell
    read_noise: ReadNoise

    def parse_camera(self) -> "CameraSpec | None":
        """Return the camera, or None without --psf and --aperture. Raise `BadParameter` for an invalid combination."""
        if self.psf and self.aperture:
            raise BadParameter("it conflicts with --psf; pass only one of them", param_hint="--aperture")
        if not self.psf:
            self._reject_options(_PSF_OPTIONS, "--psf")
        if not self.aperture:
            self._reject_options(_APERTURE_OPTIONS, "--aperture")
        if not self.psf and not self.aperture:
            self._reject_options(_SENSOR_OPTIONS, "--psf or --aperture")
            return None
        from ..calibration.camera_spec import CameraSpec

        transmittance = None
        if self.transmittance is not None:
            transmittance = _parse_numbers(self.transmittance, "--transmittance", "T", "R,G,B")
        return CameraSpec(
            psf=self._parse_aperture(self.aperture) if self.aperture else self._parse_psf_files(self.psf or []),
            sensor=parse_size(self.sensor),
            transmittance=transmittance,
            full_well=self.full_well,
            read_noise=self.read_noise,
            center_on_peak=self.center_psf,
        )

    def _reject_options(self, names: tuple[str, ...], required_flag: str) -> None:
        for name in names:
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise BadParameter(f"it applies only with {required_flag}", param_hint=_get_flag(name))

    def _parse_psf_files(self, paths: list[Path]) -> Path | dict[tuple[float, float], Path]:
        if len(paths) == 1 and not self.psf_position:
            return paths[0]
        positions = [_parse_numbers(text, "--psf-position", "X,Y") for text in self.psf_position or ()]
        if not len(paths) == len(positions) == len(set(positions)):
            raise BadParameter(
                f"got {len(set(positions))} distinct positions for {len(paths)} PSFs, expected one for each --psf",
                param_hint="--psf-position",
            )
        return dict(zip(positions, paths, strict=True))

    def _parse_aperture(self, mask_path: Path) -> "Aperture":
        from ..calibration.aperture import Aperture

        if missing_flags := [_get_flag(name) for name in _REQUIRED_APERTURE_OPTIONS if getattr(self, name) is None]:
            raise BadParameter(f"it also needs {', '.join(missing_flags)}", param_hint="--aperture")
        spectrum = {}
        if self.wavelengths is not None:
            spectrum["wavelengths_nm"] = _parse_numbers(self.wavelengths, "--wavelengths", "R,G,B")
        if self.bandwidth is not None:
            spectrum["bandwidth_nm"] = self.bandwidth
        return Aperture(mask_path, *(getattr(self, name) for name in _REQUIRED_APERTURE_OPTIONS), **spectrum)


def _get_flag(parameter_name: str) -> str:
    return f"--{parameter_name.replace('_', '-')}"


def _parse_numbers(text: str, flag: str, *forms: str) -> Any:
    """Return the tuple of comma-separated numbers in `text`, which must have as many as one of `forms`."""
    try:
        numbers = tuple(float(part) for part in text.split(","))
    except ValueError:
        numbers = ()
    if len(numbers) not in [form.count(",") + 1 for form in forms]:
        raise BadParameter(f"got {text!r}, expected numbers as {' or '.join(forms)}", param_hint=flag)
    return numbers
