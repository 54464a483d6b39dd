"""The tables of a model card that list the data and its credits.

A credit is a user's free-text attribution, such as "Scenes: A (CC0), B (CC BY). Faces: C (CC0).". It is split into
statements, one for each topic. A statement is listed once, and not at all if another names all of its sources.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .licences import select_stated_licences
from .lineage import DataRecord, describe_datasets, get_simulations

_STATEMENT_BOUNDARY = re.compile(r"(?:(?<=\)\.)|(?<=[a-z]{3}\.))\s+(?=[A-Z][^.:()]*:\s)")
"""The space after a full stop that is followed by a label such as "Faces: "."""


@dataclass(frozen=True)
class DataTable:
    """One table of data.

    Attributes:
        rows: For each set of data, its description, what it was used for, and the numbers of its credits.
        credits: The statements that no earlier table lists, by number.
    """

    rows: list[tuple[str, str, str]]
    credits: dict[int, str]


@dataclass
class _DataUsage:
    """The uses and the credit statements of one set of data."""

    networks_by_stage: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    statements: list[str] = field(default_factory=list)

    def add_use(self, record: DataRecord, credits: Iterable[str]) -> None:
        self.networks_by_stage[record.stage].add(record.network)
        self.statements += [part for credit in credits for part in _STATEMENT_BOUNDARY.split(credit.strip()) if part]

    def describe_uses(self) -> str:
        return "; ".join(
            stage if stage == "calibration" else f"{stage} of {', '.join(sorted(networks))}"
            for stage, networks in self.networks_by_stage.items()
        )


def build_data_tables(panel_sha256: str, records: Sequence[DataRecord]) -> tuple[DataTable, DataTable]:
    """Return the table of a panel's own data and that of its inherited data.

    Args:
        panel_sha256: The hash of the panel model. Records of any other are inherited.
        records: The data of all calibrations and runs that led to the panel's files.
    """
    own_usages, inherited_usages = _group_records(panel_sha256, records)
    all_statements = [text for usage in (*own_usages.values(), *inherited_usages.values()) for text in usage.statements]
    numbers_by_statement: dict[str, int] = {}

    def build_table(usages: dict[str, _DataUsage]) -> DataTable:
        earlier_count = len(numbers_by_statement)
        rows = []
        for description, usage in usages.items():
            numbers = set()
            for statement in usage.statements:
                covering_statement = _find_covering_statement(statement, all_statements)
                numbers.add(numbers_by_statement.setdefault(covering_statement, len(numbers_by_statement) + 1))
            rows.append((description, usage.describe_uses(), ", ".join(map(str, sorted(numbers))) or "not stated"))
        credits = {number: text for text, number in numbers_by_statement.items() if number > earlier_count}
        return DataTable(rows, credits)

    return build_table(own_usages), build_table(inherited_usages)


def _group_records(
    panel_sha256: str, records: Sequence[DataRecord]
) -> tuple[dict[str, _DataUsage], dict[str, _DataUsage]]:
    """Return the usages of the panel's own data and of inherited data, by the data's description."""
    own_usages: dict[str, _DataUsage] = defaultdict(_DataUsage)
    inherited_usages: dict[str, _DataUsage] = defaultdict(_DataUsage)
    described_panels = {record.panel_sha256 for record in records if record.stage == "calibration" and record.datasets}
    for record in records:
        if not record.datasets and record.panel_sha256 in described_panels:
            continue
        description = describe_datasets(record.datasets) or "pairs"
        if record.panel_sha256 == panel_sha256:
            own_usages[description].add_use(record, [record.credit])
        else:
            inherited_usages[description + _describe_terms(record.licences)].add_use(record, [record.credit])
        for simulation in get_simulations(record.datasets):
            description = f"the data of {simulation.describe()}{_describe_terms(simulation.licences)}"
            inherited_usages[description].add_use(record, simulation.credits)
    return own_usages, inherited_usages


def _describe_terms(licences: Iterable[str]) -> str:
    return "".join(f', under "{text}"' for text in select_stated_licences(licences))


def _find_covering_statement(statement: str, statements: Sequence[str]) -> str:
    """Return the one of `statements` that names the most sources, among them all those of `statement`."""
    topic, sources = _parse_statement(statement)
    candidates = []
    for other in statements:
        other_topic, other_sources = _parse_statement(other)
        if other_topic == topic and sources <= other_sources:
            candidates.append((-len(other_sources), len(other), other))
    return min(candidates)[-1]


def _parse_statement(statement: str) -> tuple[str, set[str]]:
    """Split "Faces, every sixth of: A, B." into "Faces" and {"A", "B"}."""
    label, separator, sources = statement.partition(": ")
    if not separator:
        return "", {statement.rstrip(".")}
    return label.partition(", ")[0], set(sources.rstrip(".").split(", "))
