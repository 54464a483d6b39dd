"""Restore the captures of a set of pairs with a .tflite model, and score the results against the references.

A capture is taken through the display panel, and its reference shows the same scene without the panel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from math import ceil
from statistics import fmean
from typing import TypeVar

import numpy as np

from ...artifacts.panel import PanelLike
from ...core.files import StrPath
from ...core.framing import Framing, Rotation
from ...core.geometry import CropOrigin, Region
from ...data.encoding_selection import choose_encoding
from ...data.pairs import PairSet, PairSource, name_pair_in_errors
from ...imaging.bayer import mosaic_image
from ...imaging.bit_depth import to_bit_depth
from ...imaging.color.transfer import Encoding, convert_transfer
from ...imaging.lamps import compute_lamp_psnrs
from ...imaging.metrics import compute_psnr, compute_ssim
from ...imaging.raw import Raw
from ...runtime.restorer import Restorer
from .faces import FaceScore, FaceScorer, ImageMetric

_HIGHER_IS_BETTER_SUFFIXES = ("psnr", "ssim")


@dataclass(frozen=True)
class ImageScore:
    """The scores of one pair against its reference, or their mean.

    For a raw network, the capture's scores are those of its Bayer mosaic after plain demosaicing.

    Attributes:
        name: The pair's name, or "mean".
        capture_psnr: PSNR of the capture, in dB.
        psnr: PSNR of the restored image, in dB.
        capture_ssim: SSIM of the capture. None if the image is smaller than the SSIM window.
        ssim: SSIM of the restored image, or None likewise.
        lpips: LPIPS of the restored image. None if it was not requested or the image is too small.
        capture_lamp_psnr: PSNR of the capture within 32 pixels of a lamp, which is a clipped region of the reference.
            None if there is no lamp.
        lamp_psnr: The same for the restored image.
    """

    name: str
    capture_psnr: float
    psnr: float
    capture_ssim: float | None
    ssim: float | None
    lpips: float | None = None
    capture_lamp_psnr: float | None = None
    lamp_psnr: float | None = None


def score_image(name: str, capture: np.ndarray, restored: np.ndarray, reference: np.ndarray) -> ImageScore:
    """Return the score called `name`, without LPIPS, of the (H, W, 3) `capture` and `restored` against `reference`."""
    capture_lamp_psnr, lamp_psnr = compute_lamp_psnrs([capture, restored], reference)
    return ImageScore(
        name=name,
        capture_psnr=compute_psnr(capture, reference),
        psnr=compute_psnr(restored, reference),
        capture_ssim=compute_ssim(capture, reference),
        ssim=compute_ssim(restored, reference),
        capture_lamp_psnr=capture_lamp_psnr,
        lamp_psnr=lamp_psnr,
    )


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        panel: The panel's name.
        network: The name of the network that was scored.
        precision: The precision of its model file, with a note if pairs of over 8 bits made it run in float.
        pictures: The scores of each pair.
        mean: The mean of `pictures`.
        faces: The scores of each face. Empty unless face scores were computed.
        face_mean: The mean of `faces`, or None if there are none.
        face_worst_tenth: Each metric's mean over the 10% of `faces` that are worst by that metric, or None.
    """

    panel: str
    network: str
    precision: str
    pictures: list[ImageScore]
    mean: ImageScore
    faces: list[FaceScore]
    face_mean: FaceScore | None
    face_worst_tenth: FaceScore | None


def evaluate(
    pairs: PairSource,
    *,
    panel: PanelLike,
    network: str | None = None,
    model: StrPath | None = None,
    faces: bool | None = None,
    face_models: StrPath | None = None,
    white: float | None = None,
    window: CropOrigin | None = None,
    region: Region | None = None,
    encoding: Encoding | None = None,
    rotated: Rotation | None = None,
    mirrored: bool = False,
    threads: int | None = None,
    lpips: bool = False,
    face_scores: bool = False,
    arcface: StrPath | None = None,
) -> Evaluation:
    """Restore each capture as `restore` would, and score it against its reference.

    Scores are computed in the capture's encoding. A reference that is tagged with another is converted first.

    Args:
        pairs: A directory with the subdirectories LQ (captures) and HQ (references), or a .mat file.
        panel: A shipped panel's name, a panel directory or a `Panel`.
        network: Which of the panel's networks to run. By default, the one for still images.
        model: An exported .tflite file to run instead of the panel's INT8 file.
        faces: Whether to refine faces with the face network. None selects the default of `restore`.
        face_models: The location of the face detector's model files. By default, the cache.
        white: The white level of 16-bit files. By default, the one that each file states.
        window: The origin on the sensor, if the images are unscaled crops.
        region: The part of the sensor that the images show, if they are scaled crops.
        encoding: The transfer function of the images. By default, it follows their color tags and the panel.
        rotated: How the images are rotated relative to the sensor.
        mirrored: Whether the images are mirrored relative to the sensor.
        threads: The thread count for inference. By default, all cores.
        lpips: Whether to compute LPIPS, which needs the `faces` extra and downloads VGG-16.
        face_scores: Whether to score each face. A face network or `arcface` implies it.
        arcface: An ArcFace ONNX file, for each face's identity angle.

    Returns:
        The scores of each image and face, and their means.

    Raises:
        UnderglassError: The pairs, the panel or a model cannot be read, or an image does not fit the sensor.
    """
    restorer = Restorer(panel, network=network, model=model, faces=faces, threads=threads, face_models=face_models)
    pair_set = PairSet(pairs, white=white)
    framing = Framing(window, region, rotated, mirrored)
    lpips_metric: ImageMetric | None = None
    if lpips:
        from .lpips_metric import LpipsMetric

        lpips_metric = LpipsMetric()
    face_scorer = None
    if face_scores or arcface or restorer.is_face_network:
        face_scorer = FaceScorer(lpips_metric, arcface, threads, face_models)

    scores_by_image: list[ImageScore] = []
    scores_by_face: list[FaceScore] = []
    for pair in pair_set.iter_for_scoring(restorer.panel, encoding):
        capture_transfer, reference_transfer = pair.transfers
        with name_pair_in_errors(pair):
            capture_encoding = choose_encoding(restorer.panel, capture_transfer, encoding).encoding
            reference_encoding = choose_encoding(restorer.panel, reference_transfer, encoding).encoding
            restored = restorer.restore_frame(pair.capture, framing, capture_encoding).pixels
        capture = pair.capture
        reference = convert_transfer(pair.reference, reference_encoding, capture_encoding)
        if restorer.metadata.signature.purpose == "raw_restoration":
            capture = Raw(mosaic_image(to_bit_depth(capture, 8))).to_rgb()[: pair.size.height, : pair.size.width]
        score = score_image(pair.name, capture, restored, reference)
        scores_by_image.append(replace(score, lpips=lpips_metric(restored, reference)) if lpips_metric else score)
        if face_scorer:
            scored_pair = replace(pair, reference=reference).to_8_bits()
            scores_by_face += face_scorer(scored_pair, to_bit_depth(restored, 8), capture_encoding)
    return Evaluation(
        panel=restorer.panel.name,
        network=restorer.metadata.network,
        precision=restorer.effective_precision,
        pictures=scores_by_image,
        mean=_summarize_scores("mean", scores_by_image),
        faces=scores_by_face,
        face_mean=_summarize_scores("mean", scores_by_face) if scores_by_face else None,
        face_worst_tenth=_summarize_scores("worst tenth", scores_by_face, 0.1) if scores_by_face else None,
    )


_ScoreT = TypeVar("_ScoreT", ImageScore, FaceScore)


def _summarize_scores(name: str, scores: Sequence[_ScoreT], worst_fraction: float = 1) -> _ScoreT:
    """Return a score called `name` that holds, for each metric, the mean of its worst `worst_fraction` of values."""
    means = {}
    for metric in (field.name for field in fields(scores[0]) if field.name != "name"):
        values = [getattr(score, metric) for score in scores if getattr(score, metric) is not None]
        values.sort(reverse=not metric.endswith(_HIGHER_IS_BETTER_SUFFIXES))
        # Rounded first, since 0.1 * 30 is slightly above 3.
        worst_count = ceil(round(worst_fraction * len(values), 6))
        means[metric] = fmean(values[:worst_count]) if values else None
    return type(scores[0])(name, **means)  # type: ignore[arg-type]
