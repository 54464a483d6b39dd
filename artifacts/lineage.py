"""Records of the data that a panel model or weights were made from, for licence terms and attribution.

The structs are stored in headers (see `headers`) and in simulated PNG files, so their field names are file format.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec

from .licences import UNKNOWN_TERMS
from .roles import PHYSICS_METHOD

Stage = Literal["calibration", "training", "quantization"]


class Simulation(msgspec.Struct, frozen=True):
    """What simulated a capture, and the terms that the capture inherits from it.

    Attributes:
        panel: The name of the panel that was simulated.
        method: "physics" for its panel model, or the name of its degradation network.
        sha256: The hash of that panel model or of that network's weights.
        licences: Their effective terms.
        credits: The attributions of all data that they were made from.
    """

    panel: str
    method: str
    sha256: str
    licences: tuple[str, ...]
    credits: tuple[str, ...]

    def describe(self) -> str:
        """Return the simulator as a noun phrase."""
        if self == UNKNOWN_SIMULATION:
            return "an unknown simulator, under unknown terms"
        return f"{self.panel}'s {'panel model' if self.method == PHYSICS_METHOD else self.method}"


UNKNOWN_SIMULATION = Simulation("", "", "", (UNKNOWN_TERMS,), ())
"""Stands for the simulator of a capture that an earlier release wrote without a record."""


class Dataset(msgspec.Struct, frozen=True, omit_defaults=True):
    """Images or pairs of one kind from one directory.

    Attributes:
        kind: A singular noun, such as "clean image".
        count: The number of images or pairs.
        directory: The directory's base name. Empty for pairs in memory, and in the headers of earlier releases.
        simulation: What simulated the captures. None for real data.
        is_validation: Whether the data was only scored, and not trained on.
    """

    kind: str
    count: int
    directory: str = ""
    simulation: Simulation | None = None
    is_validation: bool = False

    def describe(self) -> str:
        """Return the dataset as a noun phrase."""
        text = f"1 {self.kind}" if self.count == 1 else f"{self.count} {self.kind}s"
        if self.directory:
            text += f' from "{self.directory}"'
        if self.simulation:
            text += f" (made by {self.simulation.describe()})"
        return f"{text} for validation" if self.is_validation else text


class DataRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The data of one calibration, training run or quantization run.

    Attributes:
        panel_sha256: The hash of the panel model that was calibrated or trained for.
        stage: What the data was used for.
        network: The network's name. Empty for a calibration.
        datasets: The data. Empty if only the credit is known.
        credit: The user's attribution of the data.
        licences: For a calibration, the licences that the user stated.
    """

    panel_sha256: str
    stage: Stage
    network: str
    datasets: tuple[Dataset, ...]
    credit: str
    licences: tuple[str, ...] = ()


def describe_datasets(datasets: Iterable[Dataset]) -> str:
    """Return `datasets` as a list of noun phrases, separated by semicolons."""
    return "; ".join(dataset.describe() for dataset in datasets)


def get_simulations(datasets: Iterable[Dataset]) -> list[Simulation]:
    """Return what simulated those of `datasets` that were trained on."""
    return [dataset.simulation for dataset in datasets if dataset.simulation and not dataset.is_validation]


def get_inherited_licences(datasets: Iterable[Dataset]) -> list[str]:
    """Return the terms that are inherited by training on `datasets`."""
    return [text for simulation in get_simulations(datasets) for text in simulation.licences]


def replace_invalid_utf8(text: str) -> str:
    """Return `text` with "?" for each byte of a file name or an argument that is not UTF-8."""
    return text.encode(errors="replace").decode()
