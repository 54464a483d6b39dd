"""Typed headers of panel models and weights.

A header is the JSON object in a safetensors file's metadata (see `safetensors_io`). The field names here are its
keys, so they are part of the file format. A key that earlier releases did not write has a default.

Read a header with `read_panel_header` or `read_weights_header`, or through `Panel`. To rewrite one, change it with
`msgspec.structs.replace` and store its `to_dict()`, which also keeps the keys that this release does not know.

All scores are PSNRs in dB, keyed by image set: "simulated" (synthetic validation images), "fitted" (pairs that were
trained on) and "unseen" (validation pairs).
"""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import msgspec
from msgspec import Struct

from ..core.errors import PanelError
from ..imaging.color.transfer import Encoding
from . import safetensors_io
from .licences import select_stated_licences
from .lineage import DataRecord, Dataset, Stage
from .signature import Purpose

_Header = TypeVar("_Header", bound="_JsonObject")


class _JsonObject(Struct, frozen=True, kw_only=True):
    """A struct that remembers the JSON object it was decoded from, so that encoding it again loses no key."""

    _ALWAYS_WRITTEN: ClassVar[tuple[str, ...]] = ()
    """The keys that are written even if they have their default value."""

    stored: dict[str, Any] = msgspec.field(default_factory=dict)
    """The decoded JSON object. Empty for a struct that was constructed in code."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Return the struct for the JSON object `values`. Raises `msgspec.ValidationError` for a wrong type."""
        decoded = msgspec.convert(values, cls)
        decoded._attach_stored(values)
        return decoded

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object: every key that was decoded, and every field that differs from its default."""
        values = dict(self.stored)
        defaults = type(self)()
        for name in self.__struct_fields__:
            value = getattr(self, name)
            is_written = name in values or name in self._ALWAYS_WRITTEN or value != getattr(defaults, name)
            if is_written and name != "stored":
                values[name] = value.to_dict() if isinstance(value, _JsonObject) else msgspec.to_builtins(value)
        return values

    def _attach_stored(self, values: dict[str, Any]) -> None:
        msgspec.structs.force_setattr(self, "stored", values)
        for name in self.__struct_fields__:
            child = getattr(self, name)
            if isinstance(child, _JsonObject) and name in values:
                child._attach_stored(values[name])


class FitScore(Struct, frozen=True, omit_defaults=True):
    """How well the panel model predicts the capture of one pair.

    Attributes:
        pair: The pair's name.
        reference: PSNR of the unprocessed reference against the capture.
        model: PSNR of the panel model's prediction against the capture.
        low_pass: The same for 16x16 block means, which excludes the sensor noise.
        simulated: Whether the capture itself was simulated.
    """

    pair: str
    reference: float
    model: float
    low_pass: float
    simulated: bool = False


class FitScores(Struct, frozen=True):
    """The panel model's scores on the pairs that it was `fitted` to, and on `unseen` validation pairs."""

    fitted: tuple[FitScore, ...] = ()
    unseen: tuple[FitScore, ...] = ()


class PsfRecord(Struct, frozen=True):
    """The point spread function (PSF) that a panel model was given, as opposed to fitted.

    Attributes:
        source: Whether it was measured, or computed from an aperture mask.
        files: The base name of each PSF's or of the mask's file. An array has an empty name.
        options: The other options of `calibrate` that describe the camera, each with its value.
    """

    source: Literal["measurement", "aperture"]
    files: tuple[str, ...]
    options: tuple[str, ...]

    def get_dataset(self) -> Dataset:
        """Return the record of the files, for the list of the calibration's data."""
        return Dataset("aperture mask" if self.source == "aperture" else "measured PSF", len(self.files))


class PanelHeader(_JsonObject, frozen=True, kw_only=True):
    """The header of a panel model.

    Attributes:
        format: The version of the file format.
        sha256: The hash of the tensors, which identifies the panel model.
        sensor: Width and height in pixels.
        encoding: The transfer function of the camera's pixel values.
        margin: The width in pixels of the band around the frame that contributes glare.
        licences: The effective licence terms.
        stated_licences: The licences that the user stated. None in files of earlier releases.
        credit: The user's attribution of the calibration pairs.
        datasets: The calibration and validation pairs. None in files of earlier releases; see `get_datasets`.
        calibration_tags: The distinct transfer-function tags of the calibration files. None in files of earlier
            releases, and empty if the files were untagged.
        steps: The number of optimization steps.
        fit: The scores of the fit.
        psf: The PSF that the model started from, or None if it was fitted to pairs alone.
    """

    _ALWAYS_WRITTEN = ("licences", "credit", "steps", "fit")

    format: int = 0
    sha256: str = ""
    sensor: tuple[int, int] = (0, 0)
    encoding: Encoding = "linear"
    margin: int = 0
    licences: tuple[str, ...] = ()
    stated_licences: tuple[str, ...] | None = None
    credit: str = ""
    datasets: tuple[Dataset, ...] | None = None
    calibration_tags: tuple[str, ...] | None = None
    steps: int = 0
    fit: FitScores = FitScores()
    psf: PsfRecord | None = None

    def get_datasets(self) -> tuple[Dataset, ...]:
        """Return `datasets` or, for a file of an earlier release, the count of its fitted pairs."""
        if self.datasets is not None:
            return self.datasets
        return _build_counted_datasets({"pair": len(self.fit.fitted)})

    def get_calibration_record(self) -> DataRecord:
        """Return the record of the calibration's data, credit and stated licences."""
        licences = self.licences if self.stated_licences is None else self.stated_licences
        stated_licences = tuple(select_stated_licences(licences))
        return DataRecord(self.sha256, "calibration", "", self.get_datasets(), self.credit, stated_licences)


class RunData(_JsonObject, frozen=True, kw_only=True):
    """How much data of each kind a training or quantization run used.

    Attributes:
        clean: The number of directories of clean images.
        tiles: The number of tiles that scenes were composed from.
        pairs: The names of the training pairs.
        faces: The number of face images.
        references: The number of unpaired reference frames.
        networks: The weights' hash of each frozen network that produced inputs for the run, by network name.
    """

    _ALWAYS_WRITTEN = ("clean", "tiles", "pairs")

    clean: int = 0
    tiles: int = 0
    pairs: tuple[str, ...] = ()
    faces: int = 0
    references: int = 0
    networks: dict[str, str] = msgspec.field(default_factory=dict)


class RunRecord(_JsonObject, frozen=True, kw_only=True):
    """One training or quantization run.

    Attributes:
        recipe: The complete recipe as JSON. That of an earlier release may lack keys.
        panel: The hash of the panel model that the run was for.
        data: The amounts of data.
        start: The hash of the initial weights, or None for a random initialization.
        steps: The number of optimization steps.
        seconds: The duration.
        device: The number and model of the processors.
        scores: The final scores.
        credit: The user's attribution of the data.
        datasets: The data by directory. None in files of earlier releases; see `get_datasets`.
        inherited_data: The data behind the panel model, the initial weights and the frozen networks.
        draft_scores: For a network that refines another's output, the scores of that output.
        recipe_name: Training only: the shipped recipe or the TOML file's base name. None for a `Recipe` object.
        settings: Training only: the `--set` overrides.
        panel_credit: In an `earlier` training run, the credit of the calibration pairs of its `panel`.
        is_training_kept: Quantization only: False if training lowered the scores and was discarded.
        max_loss: Quantization only: the `--max-loss` in dB, if one was given.
        wide: Quantization only: the layers that are kept in int16 to meet `max_loss`.
        float_scores: Quantization only: the scores before quantization.
        calibrated_scores: Quantization only: the scores after range calibration, before training.
        earlier: The previous run of the same stage, if there was one.
    """

    _ALWAYS_WRITTEN = ("recipe", "panel", "data", "start", "steps", "seconds", "device", "scores", "credit")

    recipe: dict[str, Any] = msgspec.field(default_factory=dict)
    panel: str = ""
    data: RunData = msgspec.field(default_factory=RunData)
    start: str | None = None
    steps: int = 0
    seconds: float = 0.0
    device: str = ""
    scores: dict[str, float] = msgspec.field(default_factory=dict)
    credit: str = ""
    datasets: tuple[Dataset, ...] | None = None
    inherited_data: tuple[DataRecord, ...] = ()
    draft_scores: dict[str, float] | None = None
    recipe_name: str | None = None
    settings: tuple[str, ...] | None = None
    panel_credit: str | None = None
    is_training_kept: bool | None = None
    max_loss: float | None = None
    wide: tuple[str, ...] | None = None
    float_scores: dict[str, float] | None = None
    calibrated_scores: dict[str, float] | None = None
    earlier: "RunRecord | None" = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object. That of a new quantization run has the key `earlier` even if it is null."""
        values = super().to_dict()
        if self.is_training_kept is not None:
            values.setdefault("earlier", None)
        return values

    def get_datasets(self) -> tuple[Dataset, ...]:
        """Return `datasets` or, for a run of an earlier release, the counts in `data`."""
        if self.datasets is not None:
            return self.datasets
        counts = {
            "clean tile": self.data.tiles if self.data.clean else 0,
            "face": self.data.faces,
            "reference frame": self.data.references,
            "pair": len(self.data.pairs),
        }
        return _build_counted_datasets(counts)

    def list_history(self) -> list["RunRecord"]:
        """Return the `earlier` runs and this one, oldest first."""
        return [*self.earlier.list_history(), self] if self.earlier else [self]


class WeightsHeader(_JsonObject, frozen=True, kw_only=True):
    """The header of a network's weights.

    Attributes:
        format: The version of the file format.
        sha256: The hash of the tensors, which identifies the weights.
        network: The network's name in the registry.
        config: The fields of the network's configuration.
        licences: The effective licence terms.
        purpose: The network's task.
        restores: True for a restoration network, False for a degradation network.
        scale_range: The lowest and highest ratio of frame size to sensor size in training.
        training: The last training run.
        quantization: The last quantization run, or None if the weights have no INT8 ranges.
    """

    _ALWAYS_WRITTEN = ("licences",)

    format: int = 0
    sha256: str = ""
    network: str = ""
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    licences: tuple[str, ...] = ()
    purpose: Purpose = "image_restoration"
    restores: bool = True
    scale_range: tuple[float, float] = (0.5, 1.0)
    training: RunRecord | None = None
    quantization: RunRecord | None = None

    @property
    def is_quantized(self) -> bool:
        """Whether the weights have calibrated INT8 ranges."""
        return self.quantization is not None

    @property
    def int16_layers(self) -> tuple[str, ...]:
        """The names of the layers that quantization keeps in int16."""
        return (self.quantization and self.quantization.wide) or ()

    def list_runs(self, stage: Stage) -> list[RunRecord]:
        """Return the runs of `stage`, "training" or "quantization", that led to these weights, oldest first."""
        last_run = self.training if stage == "training" else self.quantization
        return last_run.list_history() if last_run else []

    def collect_data_records(self) -> list[DataRecord]:
        """Return the distinct records of all data that went into these weights, also through other weights."""
        records: list[DataRecord] = []
        stages: tuple[Stage, ...] = ("training", "quantization")
        for stage in stages:
            for run in self.list_runs(stage):
                records += run.inherited_data
                if run.panel_credit:
                    records.append(DataRecord(run.panel, "calibration", "", (), run.panel_credit))
                records.append(DataRecord(run.panel, stage, self.network, run.get_datasets(), run.credit))
        return list(dict.fromkeys(records))


def read_panel_header(path: Path) -> PanelHeader:
    """Return the header of the panel model at `path`. Raises `PanelError` if the file is missing or invalid."""
    return decode_header(PanelHeader, safetensors_io.read_header(path, "panel model"), path)


def read_weights_header(path: Path) -> WeightsHeader:
    """Return the header of the weights at `path`. Raises `PanelError` if the file is missing or invalid."""
    return decode_header(WeightsHeader, safetensors_io.read_header(path, "weights"), path)


def decode_header(header_type: type[_Header], values: dict[str, Any], path: Path) -> _Header:
    """Convert a header from `safetensors_io` to its struct.

    Args:
        header_type: `PanelHeader` or `WeightsHeader`.
        values: The header's JSON object.
        path: The file that it was read from, for the error message.

    Raises:
        PanelError: A key has a value of the wrong type.
    """
    try:
        return header_type.from_dict(values)
    except msgspec.ValidationError as error:
        raise PanelError(f"{path} is damaged (invalid header: {error}); replace it with an intact copy") from error


def _build_counted_datasets(counts_by_kind: dict[str, int]) -> tuple[Dataset, ...]:
    """Earlier releases stored only counts, and did not distinguish real pairs from simulated ones."""
    return tuple(Dataset(kind, count) for kind, count in counts_by_kind.items() if count)
