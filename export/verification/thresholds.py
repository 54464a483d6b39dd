"""The limits that an exported file's output has to meet, by precision. This module does not import torch.

"Agreement" is the PSNR of the file's output against the float network's. "PSNR drop" is the PSNR against the ground
truth that the file loses relative to the float network. The "residual" is the float network's output minus its input.
"""

import math
from dataclasses import dataclass

from ...artifacts.model_metadata import Precision
from ...synthesis.stress_scenes import PSNR_CAP


@dataclass(frozen=True)
class Thresholds:
    """The limits for one precision.

    Attributes:
        min_agreement_db: The lowest agreement on a set of pairs.
        max_psnr_drop_db: The largest PSNR drop on a set of pairs.
        max_color_shift: The largest mean error of a colour channel, in 8-bit code values.
        min_stress_agreement_db: The lowest agreement on a stress image. With a finite `psnr_cap`, it is also enough
            that the file's error is `MIN_RESIDUAL_DB` below the float network's own.
        psnr_cap: In the PSNR drop, any higher PSNR counts as this one.
    """

    min_agreement_db: float
    max_psnr_drop_db: float
    max_color_shift: float
    min_stress_agreement_db: float
    psnr_cap: float = math.inf


_8_BIT_THRESHOLDS = Thresholds(
    min_agreement_db=38, max_psnr_drop_db=0.25, max_color_shift=1.5, min_stress_agreement_db=35, psnr_cap=PSNR_CAP
)
_16_BIT_THRESHOLDS = Thresholds(
    min_agreement_db=55, max_psnr_drop_db=0.05, max_color_shift=0.25, min_stress_agreement_db=45
)
THRESHOLDS: dict[Precision, Thresholds] = {
    "fp32": Thresholds(min_agreement_db=80, max_psnr_drop_db=0.05, max_color_shift=0.25, min_stress_agreement_db=70),
    "fp16": _16_BIT_THRESHOLDS,
    "w8a16": _16_BIT_THRESHOLDS,
    "w8": _8_BIT_THRESHOLDS,
    "int8": _8_BIT_THRESHOLDS,
}

MIN_DEGRADATION_AGREEMENT_DB = 40
"""Replaces the limit on the PSNR drop for a degradation network, whose ground truth has other noise than it adds."""

SIMULATED_SET = "simulated"
"""The name of the set of sample photos. For a face network they are portraits, scored within the component boxes."""

MIN_FACE_GAIN_DB = 0.05
"""By how much a face network's file must improve the coarse output on `SIMULATED_SET`."""

MIN_RESIDUAL_DB = 6
"""The file's error may have a quarter of the residual's power, in addition to the error of rounding to 8 bits."""

FP16_MAX = 65504
"""No activation may exceed this at any precision, since a GPU computes all of them in FP16."""
