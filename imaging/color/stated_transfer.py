"""Identifying the transfer function that a file states, which maps linear intensity to its pixel values.

A file states it by an ITU-T H.273 code, a gamma or a sampled curve. Each is matched to an encoding, `linear` or `srgb`,
if it is close enough to be processed as one. In every function, `source` names the part of the file that states it.
"""

from dataclasses import dataclass

import numpy as np

from .transfer import Encoding, from_linear, to_linear

HDR_NAMES = ("PQ", "HLG")
UNSPECIFIED_CODE = 2
"""In ITU-T H.273, for both the transfer characteristics and the color primaries."""
CODE_VALUES = np.linspace(0, 1, 256)
"""The inputs at which a curve is sampled."""

_MAX_MATCH_ERROR = 2.5 / 255
"""In sRGB values. Curves that are sampled at 8 bits match within this."""
_MAX_NEAR_SRGB_ERROR = 17 / 255
"""BT.709 differs from sRGB by 16 of 255 and gamma 2.4 by 13; gamma 1.8 differs by 19 and gamma 2.6 by 18."""
_MIDTONES = slice(64, 224)
"""The samples of a curve from which its gamma is estimated."""
_MIN_INTENSITY = 1e-6
_CODE_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
_CODE_NAMES = {
    **dict.fromkeys((1, 6, 11, 12, 14, 15), "BT.709"),
    **dict.fromkeys((9, 10), "logarithmic"),
    7: "SMPTE 240M",
    13: "sRGB",
    16: "PQ",
    17: "SMPTE 428",
    18: "HLG",
}


@dataclass(frozen=True)
class TransferFunction:
    """A transfer function that a file states.

    Attributes:
        name: Its name, such as `sRGB`, `linear`, `BT.709`, `gamma 1.8` or `PQ`.
        source: The part of the file that states it, such as `ICC profile`.
        encoding: The encoding that it equals or is close to, or None if there is none.
        gamma: The exponent that decodes it, or None if it is not a power law.
        is_camera_raw: Whether the values are the sensor's own, without white balance or a color matrix.
    """

    name: str
    source: str
    encoding: Encoding | None
    gamma: float | None = None
    is_camera_raw: bool = False

    @property
    def tag(self) -> str:
        """A string that is equal for all transfer functions that are processed alike, in any file format."""
        return self.name if self.is_camera_raw else self.encoding or self.name

    def __str__(self) -> str:
        return f"{self.name} in its {self.source}"


CAMERA_RAW = TransferFunction("camera raw", "DNG data", "linear", 1.0, is_camera_raw=True)
"""What a DNG file holds. Its name is stored in panels, as a tag of their calibration files."""


def identify_code(code: int, source: str) -> TransferFunction | None:
    """Return the transfer function that `source` states by the H.273 `code`, or None if the code names none."""
    if code in _CODE_GAMMAS:
        return identify_gamma(_CODE_GAMMAS[code], source)
    if code not in _CODE_NAMES:
        return None
    name = _CODE_NAMES[code]
    return TransferFunction(name, source, "srgb" if name in ("sRGB", "BT.709", "SMPTE 240M") else None)


def identify_gamma(gamma: float, source: str) -> TransferFunction:
    """Return the transfer function for which `source` states that linear intensity is value ** `gamma`."""
    linear_values = CODE_VALUES**gamma
    if _compute_error(linear_values, CODE_VALUES) <= _MAX_MATCH_ERROR:
        return TransferFunction("linear", source, "linear", 1.0)
    return TransferFunction(f"gamma {gamma:.1f}", source, _match_srgb(linear_values), gamma)


def identify_curve(linear_values: np.ndarray, source: str) -> TransferFunction:
    """Return the transfer function of `source`, which decodes `CODE_VALUES` to `linear_values` in 0..1."""
    if _compute_error(linear_values, to_linear(CODE_VALUES, "srgb")) <= _MAX_MATCH_ERROR:
        return TransferFunction("sRGB", source, "srgb")
    gamma = float(np.median(np.log(linear_values[_MIDTONES].clip(_MIN_INTENSITY)) / np.log(CODE_VALUES[_MIDTONES])))
    if _compute_error(linear_values, CODE_VALUES**gamma) <= _MAX_MATCH_ERROR:
        return identify_gamma(gamma, source)
    for name, expected in zip(HDR_NAMES, (_decode_pq(CODE_VALUES), _decode_hlg(CODE_VALUES)), strict=True):
        if _compute_error(linear_values, expected) <= _MAX_MATCH_ERROR:
            return TransferFunction(name, source, None)
    encoding = _match_srgb(linear_values)
    return TransferFunction("a curve close to sRGB" if encoding else "a custom curve", source, encoding)


def _match_srgb(linear_values: np.ndarray) -> Encoding | None:
    return "srgb" if _compute_error(linear_values, to_linear(CODE_VALUES, "srgb")) <= _MAX_NEAR_SRGB_ERROR else None


def _compute_error(linear_values: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(from_linear(linear_values, "srgb") - from_linear(expected, "srgb")).max())


def _decode_pq(values: np.ndarray) -> np.ndarray:
    """The EOTF of SMPTE ST 2084, where 1 is 10000 cd/m2."""
    root = values ** (32 / 2523)
    return ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)


def _decode_hlg(values: np.ndarray) -> np.ndarray:
    """The inverse OETF of ITU-R BT.2100."""
    return np.where(values <= 0.5, values**2 / 3, (np.exp((values - 0.55991073) / 0.17883277) + 0.28466892) / 12)
