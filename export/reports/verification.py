"""Write the verification of an exported file `NAME` as `NAME.json` and as the self-contained page `NAME.html`."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from ...core.files import check_output_path, write_bytes
from ...core.json_text import format_json
from ..verification.thresholds import FP16_MAX
from ..verification.verifier import Verifier
from .html import MAX_IMAGE_SIDE, apply_error_colormap, encode_data_url, write_html_page

_REPORT_KIND = "underglass verification report"
"""Identifies a report, within the first `_REPORT_KIND_MAX_OFFSET` bytes of both files."""
_REPORT_KIND_MAX_OFFSET = 200
_TEMPLATE = "export/reports/templates/verification.html"
_STRESS_IMAGE_SIDE = 320
_ERROR_MAP_SIDE = MAX_IMAGE_SIDE // 2
_ERROR_MAP_PERCENTILE = 99.9
"""The percentile of the error that gets the brightest colour."""
_MIN_ERROR_MAP_RANGE = 1e-6


@dataclass(frozen=True)
class _ErrorMap:
    """A data `url`, and the `max_error` in 8-bit code values that its brightest colour stands for."""

    url: str
    max_error: float


@dataclass(frozen=True)
class _Comparison:
    """The first image of a set of pairs. `error_maps` is keyed by what the output is compared with."""

    set_name: str
    input_url: str
    output_url: str
    error_maps: dict[str, _ErrorMap]


def get_report_paths(model_path: Path) -> tuple[Path, Path]:
    """Return the paths of the JSON and the HTML report on `model_path`."""
    return model_path.with_name(f"{model_path.name}.json"), model_path.with_name(f"{model_path.name}.html")


def check_report_paths(model_path: Path, overwrite: bool) -> None:
    """Raise `OutputError` if the reports on `model_path` would replace anything but reports, unless `overwrite`."""
    for path in get_report_paths(model_path):
        is_report = path.is_file() and _REPORT_KIND.encode() in path.read_bytes()[:_REPORT_KIND_MAX_OFFSET]
        check_output_path(path, overwrite or is_report)


def write_reports(model_path: Path, verifier: Verifier) -> None:
    """Write both reports on the result of `verifier` beside `model_path`, and set that result's `report`."""
    json_path, html_path = get_report_paths(model_path)
    verifier.result.report = html_path
    record = {"kind": _REPORT_KIND, **msgspec.to_builtins(verifier.result, enc_hook=str)}
    write_bytes(json_path, f"{format_json(record)}\n".encode())
    _write_html_report(html_path, verifier)


def _write_html_report(path: Path, verifier: Verifier) -> None:
    comparisons = []
    stress_images = {}
    for name, (case, stored_output) in verifier.examples.items():
        output = np.nan_to_num(stored_output.load(), posinf=255, neginf=0)
        if name in verifier.reference.image_sets and (ground_truth := case.ground_truth) is not None:
            error_maps = {
                "PyTorch's output": _render_error_map(output, case.expected),
                "the ground truth": _render_error_map(output, ground_truth),
            }
            comparisons.append(_Comparison(name, encode_data_url(case.baseline), encode_data_url(output), error_maps))
        else:
            images = {"Input": case.baseline, "PyTorch": case.expected, "File": output}
            stress_images[name] = {title: encode_data_url(image, _STRESS_IMAGE_SIDE) for title, image in images.items()}

    result = verifier.result
    source = verifier.reference.source
    write_html_page(
        path,
        _TEMPLATE,
        title=result.path.name,
        generator=_REPORT_KIND,
        image_size=result.description.size,
        result=result,
        metadata=result.description,
        comparisons=comparisons,
        stress_images=stress_images,
        weights_size=source.panel.get_weights_path(source.network_name).stat().st_size,
        # The scalar parameters are the quantizers' learned scale factors.
        parameter_count=sum(parameter.numel() for parameter in source.network.parameters() if parameter.ndim),
        fp16_max=FP16_MAX,
    )


def _render_error_map(output: np.ndarray, expected: np.ndarray) -> _ErrorMap:
    """Render the absolute difference of two (H, W, 3) images in 0..255, averaged over the channels."""
    error_image = Image.fromarray(np.abs(output - expected) @ np.full(3, 1 / 3, np.float32))
    error_image.thumbnail((_ERROR_MAP_SIDE, _ERROR_MAP_SIDE), Image.Resampling.BOX)
    error = np.asarray(error_image)
    max_error = max(np.percentile(error, _ERROR_MAP_PERCENTILE), _MIN_ERROR_MAP_RANGE)
    rounded_max_error = float(f"{max_error:.2g}")
    return _ErrorMap(encode_data_url(apply_error_colormap(error / rounded_max_error)), rounded_max_error)
