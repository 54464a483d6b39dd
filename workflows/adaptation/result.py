"""The result of `adapt`. The field names are the keys of its `--json` output.

*Fitted* pairs were used for calibration and training, and *held-out* pairs only for scoring.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ...artifacts.lineage import Dataset, describe_datasets
from ...artifacts.roles import DEGRADATION_NETWORK, FACE_NETWORK, PHYSICS_METHOD
from ...bench.quality.restoration import ImageScore
from ...export.verification.numerics import OutputMetrics

REPORT_FILE = "report.html"
FAILURE_REPORT_FILE = "report-failed.html"
"""The report of a failed run beside an earlier panel, which keeps its own report."""

ScoredSet = Literal["held-out", "fitted", "simulated"]
"""The pairs that a gain is measured on. Simulated ones are used only if there are no others."""

REAL_PAIRS_SOURCE = "real"
"""The `source` for training mostly on the user's pairs."""
_SOURCE_DESCRIPTIONS = {
    PHYSICS_METHOD: "mostly pairs synthesized with the panel model",
    REAL_PAIRS_SOURCE: "mostly the given pairs and linear mixtures of them",
    DEGRADATION_NETWORK: "the given pairs and pairs from the learned simulator, UDC-DMNet",
}


@dataclass(frozen=True)
class AdaptedModel:
    """The outcome for one network.

    Attributes:
        network: The network's name.
        file: The name of its INT8 file.
        steps: The number of training steps.
        faults: Each reason why the INT8 file was not written. Empty on success.
        wide: The layers that had to be kept in int16.
        checks: The INT8 file's verification against PyTorch, for each image set.
        pictures: The scores of the pairs that `AdaptationResult.scored_on` names.
        gain: Their mean increase in PSNR, in dB.
        precision: What they were restored in: "INT8", or "float" if no INT8 file passed verification.
        is_harmful: Whether the network fails to improve those pairs. Its weights are then not installed either.
        is_installed: Whether `file` is in the panel directory.
    """

    network: str
    file: str
    steps: int
    faults: list[str]
    wide: list[str]
    checks: list[OutputMetrics]
    pictures: list[ImageScore]
    gain: float | None
    precision: str = "INT8"
    is_harmful: bool = False
    is_installed: bool = False


@dataclass(frozen=True)
class AdaptedFaceModel:
    """The outcome for the face network.

    Attributes:
        network: The network's name.
        file: The name of its INT8 file.
        steps: The number of training steps.
        gain: The mean increase in PSNR over the image network, in dB, within the eyes, nose and mouth of held-out
            faces in simulated captures. None if it was not trained.
        faults: Each reason why it was not installed. Empty on success.
    """

    network: str
    file: str
    steps: int = 0
    gain: float | None = None
    faults: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        """The outcome as a sentence."""
        if self.faults:
            return f"{self.network} was not installed: {'; '.join(self.faults)}"
        return f"{self.file} gains {self.gain:.2f} dB on simulated held-out faces, and is verified on this CPU."


@dataclass(frozen=True)
class AdaptationResult:
    """What an adaptation found, chose and wrote.

    Attributes:
        panel: The output directory.
        sensor: The sensor's size, as "WxH".
        encoding: The transfer function of the pixel values, "linear" or "srgb".
        fitted: The names of the fitted pairs.
        held_out: The names of the held-out pairs.
        notes: Warnings about repaired or skipped pairs, and about too short training.
        doubts: Each reason why the models' `gain` is unreliable.
        explained: The PSNR of the panel model's 16x16 block means against the captures', in dB. None without pairs.
        start: "generic", or the shipped panel whose weights were fine-tuned.
        source: Where most training batches came from: "physics" (the panel model), "real" (the pairs), or the
            degradation network's name.
        trials: Each source's held-out PSNR after a short training run. Empty if the sources were not compared.
        models: The outcome for each network.
        licences: The effective licence terms of the weights.
        seconds: The duration of each stage.
        minutes: The total duration.
        datasets: The pairs and clean images that were given.
        terms: The `licences` and their origin in words.
        installed_networks: The networks whose weights are in `panel`. If there are none, only the report was written.
        report: The path of the HTML report.
        scored_on: The pairs of the models' `gain`: "held-out", or else "fitted", or else "simulated".
        face_model: The outcome for the face network, or None if no faces were given.
    """

    panel: Path
    sensor: str
    encoding: str
    fitted: list[str]
    held_out: list[str]
    notes: list[str]
    doubts: list[str]
    explained: float | None
    start: str
    source: str
    trials: dict[str, float]
    models: list[AdaptedModel]
    licences: list[str]
    seconds: dict[str, float]
    minutes: float
    datasets: list[Dataset]
    terms: str
    installed_networks: list[str]
    report: Path
    scored_on: ScoredSet
    face_model: AdaptedFaceModel | None = None

    @property
    def data_summary(self) -> str:
        """The `datasets` as a sentence."""
        return f"Data: {describe_datasets(self.datasets)}."

    @property
    def outcome(self) -> str:
        """What a failure means for the panel directory, in words. Empty if all networks passed."""
        usable_networks = [model.network for model in self.models if model.is_installed]
        if len(usable_networks) == len(self.models):
            return ""
        if self.report.name == FAILURE_REPORT_FILE:
            return f"The earlier panel in {self.panel.name} is unchanged: only a run without a failure replaces it."
        if not self.installed_networks:
            return "Nothing was installed."
        sentences = [f"Only {name} passed: restore with --network {name}." for name in usable_networks]
        sentences += [
            f"The float weights of {name} improve the pairs, and were kept for export."
            for name in self.installed_networks
            if name not in usable_networks and name != FACE_NETWORK
        ]
        return " ".join(sentences)

    @property
    def origin(self) -> str:
        """The `start` and the `source` as a sentence."""
        initialization = f"Fine-tuned from the {self.start} weights"
        if not self.fitted:
            return f"{initialization} only on pairs synthesized from the PSF."
        reason = ", which scored best on the held-out pairs" if self.trials else ""
        return f"{initialization} on {_SOURCE_DESCRIPTIONS[self.source]}{reason}."
