"""Derive the summary metrics of a benchmark run, each with the project's speed targets for it.

The reference is a plain U-Net with about as many multiply-adds as `photo`, converted to INT8 with stock settings.
The INT8 peak is the multiply-add rate of one large convolution.
"""

from ...artifacts.roles import IMAGE_NETWORK, VIDEO_NETWORK
from .results import (
    BATCH_IMAGE_COUNT,
    REFERENCE_NETWORK,
    SuiteResults,
    TargetMetric,
    compute_time_ratio,
    round_significant,
)


def compute_target_metrics(results: SuiteResults) -> list[TargetMetric]:
    """Return the metrics of `results`. One whose cases were not timed has the value None."""
    reference = results.find_int8_baseline(REFERENCE_NETWORK, origin="untrained")
    metrics = []
    for has_int8_io in (False, True):
        image_model = results.find_int8_baseline(IMAGE_NETWORK, has_int8_io=has_int8_io)
        video_model = results.find_int8_baseline(VIDEO_NETWORK, has_int8_io=has_int8_io)
        variant = "INT8 with int8 I/O" if has_int8_io else "INT8 file"
        metrics += [
            TargetMetric(
                title=f"`{IMAGE_NETWORK}` {variant}, fraction of the INT8 peak",
                kind="share",
                required=0.7,
                aim=0.85,
                value=_round_optional(results.compute_peak_fraction(image_model)),
            ),
            TargetMetric(
                title=f"`{IMAGE_NETWORK}` {variant}, speedup over the INT8 reference",
                kind="ratio",
                required=1.1,
                aim=2.5,
                value=_round_optional(compute_time_ratio(reference, image_model)),
            ),
            TargetMetric(
                title=f"`{VIDEO_NETWORK}` {variant}, speedup over the INT8 reference",
                kind="ratio",
                required=2.6,
                aim=4,
                value=_round_optional(compute_time_ratio(reference, video_model)),
            ),
        ]
    batch_ratio = compute_time_ratio(results.find_int8_baseline(IMAGE_NETWORK, interface="command"), reference)
    training = next((job for job in results.jobs if "synthesis_share" in job.facts), None)
    return [
        *metrics,
        TargetMetric(
            title=f"`restore --no-faces` of {BATCH_IMAGE_COUNT} JPEG files, time per file over the INT8 reference",
            kind="ratio",
            required=1.4,
            aim=0.8,
            value=None if batch_ratio is None else round_significant(batch_ratio / BATCH_IMAGE_COUNT),
        ),
        TargetMetric(
            title="Data synthesis, fraction of a training step",
            kind="share",
            required=0.3,
            aim=0.15,
            value=training.facts["synthesis_share"] if training else None,
        ),
    ]


def _round_optional(value: float | None) -> float | None:
    return None if value is None else round_significant(value)
