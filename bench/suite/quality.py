"""Measure the PSNR of every exported format and precision of the networks that restore whole frames."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from ...core.geometry import Size
from ...data.pairs import Pair
from ...export.conversion.source import ExportSource
from ...export.verification.cases import VerificationCase
from ...export.verification.reference import FloatReference
from ...imaging.metrics import compute_psnr
from .fixtures import BENCHMARKED_FORMATS, BenchmarkFixtures, ModelVariant
from .results import ExportScore, QualityResults


def measure_quality(
    fixtures: BenchmarkFixtures, networks: Sequence[str], pairs: list[Pair] | None, base_size: Size
) -> QualityResults | None:
    """Score the exported files of `networks`.

    Args:
        fixtures: Builds the files.
        networks: The networks to score. Those that do not restore whole frames are ignored.
        pairs: The test pairs, which are scored at the first one's size. None selects simulated captures.
        base_size: The size of the simulated captures.

    Returns:
        The scores, or None if no network restores whole frames.
    """
    size = pairs[0].size if pairs else base_size
    scores: list[ExportScore] = []
    input_summaries = []
    for network in filter(fixtures.is_frame_restorer, networks):
        (cases,) = FloatReference(ExportSource(fixtures.panel, network, size), {"": pairs}).image_sets.values()
        scores += _score_exports(fixtures, network, size, cases)
        input_summaries.append((len(cases), _compute_mean_psnr([case.baseline for case in cases], cases)))
    if not input_summaries:
        return None
    # A raw network's input is scored after plain demosaicing, which is always worse than the capture itself.
    pair_count, capture_psnr = max(input_summaries)
    return QualityResults("given" if pairs else "simulated", pair_count, size, capture_psnr, scores)


def _score_exports(
    fixtures: BenchmarkFixtures, network: str, size: Size, cases: list[VerificationCase]
) -> Iterator[ExportScore]:
    for export_format in BENCHMARKED_FORMATS:
        for precision in export_format.precisions:
            if reason := fixtures.get_skip_reason(network, precision):
                yield ExportScore(network, export_format.title, precision, skipped=reason)
                continue
            path = fixtures.export_model(ModelVariant(network, export_format, precision, size))
            runner = export_format.import_runner()(path)
            outputs = [runner.run(case.inputs) for case in cases]
            yield ExportScore(network, export_format.title, precision, _compute_mean_psnr(outputs, cases))


def _compute_mean_psnr(images: Sequence[np.ndarray], cases: Sequence[VerificationCase]) -> float:
    """Return the mean PSNR of `images` after rounding to 8-bit code values, as in a saved file."""
    targets = [case.ground_truth for case in cases if case.ground_truth is not None]
    return round(fmean(compute_psnr(np.rint(image), target) for image, target in zip(images, targets, strict=True)), 3)
