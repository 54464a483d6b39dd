"""Writing DNG files with tifffile, as the DNG 1.4 specification defines them. It shares no code with the product."""

import numpy as np
import tifffile

BLACK_LEVEL = 256
WHITE_LEVEL = 4095
SRGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
NEUTRAL = np.array([0.5, 1, 0.625])
"""The test camera's response to white."""
SRGB_TO_CAMERA = NEUTRAL[:, None] * np.array([[0.7, 0.25, 0.05], [0.1, 0.75, 0.15], [0.02, 0.28, 0.7]])

_TAG_TYPES = {
    "Orientation": "H",
    "Make": "s",
    "CFARepeatPatternDim": "H",
    "CFAPattern": "B",
    "DNGVersion": "B",
    "LinearizationTable": "H",
    "BlackLevelRepeatDim": "H",
    "BlackLevel": "H",
    "WhiteLevel": "I",
    "DefaultCropOrigin": "I",
    "DefaultCropSize": "I",
    "ActiveArea": "I",
    "ColorMatrix1": "2i",
    "AsShotNeutral": "2I",
    "BaselineExposure": "2i",
    "CalibrationIlluminant1": "H",
    "OpcodeList2": "B",
}
_FIRST_PAGE_TAGS = (
    "Orientation", "Make", "DNGVersion", "ColorMatrix1", "AsShotNeutral", "BaselineExposure", "CalibrationIlluminant1",
)  # fmt: skip
_D65_ILLUMINANT = 21
_RATIONAL_DENOMINATOR = 10000


def encode_srgb(linear_values):
    """Return `linear_values` after the curve of IEC 61966-2-1, clipped to 0..1."""
    values = np.clip(linear_values, 0, 1)
    return np.where(values <= 0.0031308, 12.92 * values, 1.055 * values ** (1 / 2.4) - 0.055)


def sample_mosaic(camera_rgb, pattern="rggb"):
    """Return the (H, W) values that a sensor with the Bayer `pattern` records of (H, W, 3) `camera_rgb`."""
    mosaic = np.empty(camera_rgb.shape[:2])
    for index, color in enumerate(pattern):
        row, column = divmod(index, 2)
        mosaic[row::2, column::2] = camera_rgb[row::2, column::2, "rgb".index(color)]
    return mosaic


def to_samples(values):
    """Return `values` in 0..1 as uint16 from `BLACK_LEVEL` to `WHITE_LEVEL`."""
    return np.rint(BLACK_LEVEL + np.clip(values, 0, 1) * (WHITE_LEVEL - BLACK_LEVEL)).astype(np.uint16)


def write_dng(path, camera_rgb, pattern="rggb", **options):
    """Write (H, W, 3) `camera_rgb` in 0..1 as a 12-bit mosaic, with the `options` of `write_dng_samples`."""
    return write_dng_samples(path, to_samples(sample_mosaic(camera_rgb, pattern)), pattern, **options)


def write_dng_samples(path, samples, pattern="rggb", *, has_preview=False, tiff_options=None, **tags):
    """Write an (H, W) mosaic or (H, W, 3) linear `samples`, and return `path`. A tag that is None is omitted."""
    is_mosaic = samples.ndim == 2
    channel_count = 1 if is_mosaic else 3
    tags = {
        "DNGVersion": (1, 4, 0, 0),
        "Make": "Test",
        "CFARepeatPatternDim": (2, 2) if is_mosaic else None,
        "CFAPattern": ["rgb".index(color) for color in pattern] if is_mosaic else None,
        "BlackLevel": [BLACK_LEVEL] * channel_count,
        "WhiteLevel": [WHITE_LEVEL] * channel_count,
        "ColorMatrix1": SRGB_TO_CAMERA @ np.linalg.inv(SRGB_TO_XYZ),
        "CalibrationIlluminant1": _D65_ILLUMINANT,
        "AsShotNeutral": NEUTRAL,
        **tags,
    }
    entries = {name: _create_tag(name, value) for name, value in tags.items() if value is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        if has_preview:
            first_page_tags = [entries.pop(name) for name in _FIRST_PAGE_TAGS if name in entries]
            tiff.write(np.zeros((24, 32, 3), np.uint8), subfiletype=1, subifds=1, extratags=first_page_tags)
        photometric = "cfa" if is_mosaic else "linear_raw"
        tiff.write(samples, photometric=photometric, metadata=None, extratags=entries.values(), **(tiff_options or {}))
    return path


def _create_tag(name, value):
    code = tifffile.TIFF.TAGS[name]
    tag_type = _TAG_TYPES[name]
    if tag_type == "s":
        return code, tag_type, 0, value
    values = np.ravel(value).tolist()
    count = len(values)
    if tag_type.startswith("2"):
        values = [part for item in values for part in (round(item * _RATIONAL_DENOMINATOR), _RATIONAL_DENOMINATOR)]
    return code, tag_type, count, values
