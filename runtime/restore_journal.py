"""The journal of the outputs that an unfinished `restore` run has written, which lets the same command resume."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ..core.files import HIDDEN_PREFIX, hash_name, lock_path

JOURNAL_NAME = f"{HIDDEN_PREFIX}journal"


class _JournalEntry(msgspec.Struct, frozen=True):
    """One written file.

    Attributes:
        output_hash: A hash of its path relative to the output directory.
        fingerprint: A hash of the input file and the options.
        size: Its size in bytes.
        mtime_ns: Its modification time.
        result: The job's result as JSON.
    """

    output_hash: str
    fingerprint: str
    size: int
    mtime_ns: int
    result: Any


class RestoreJournal:
    """A hidden file in the output `directory`, with one line of JSON per output. Concurrent runs share it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / JOURNAL_NAME
        self._entries_by_output_hash: dict[str, list[_JournalEntry]] = {}
        for entry in self._read_entries():
            self._entries_by_output_hash.setdefault(entry.output_hash, []).append(entry)

    def find_result(self, output: Path, fingerprint: str) -> Any:
        """Return the recorded result if an earlier run with `fingerprint` wrote `output` as it is now, or else None."""
        entries = self._entries_by_output_hash.get(self._hash_output(output))
        if not entries or not output.is_file():
            return None
        status = output.stat()
        for entry in entries:
            if (entry.fingerprint, entry.size, entry.mtime_ns) == (fingerprint, status.st_size, status.st_mtime_ns):
                return entry.result
        return None

    def add_outputs(self, temporary_paths: Mapping[Path, Path], fingerprint: str, result: Any) -> None:
        """Record one job's outputs before they are renamed, so that no published output is ever unrecorded.

        Args:
            temporary_paths: The complete temporary file of each output path.
            fingerprint: A hash of the input file and the options.
            result: The job's result as JSON.
        """
        entries = []
        for output, temporary_path in temporary_paths.items():
            status = temporary_path.stat()
            output_hash = self._hash_output(output)
            entries.append(_JournalEntry(output_hash, fingerprint, status.st_size, status.st_mtime_ns, result))
        with lock_path(self._path), self._path.open("ab") as file:
            # A killed run may have left an incomplete line.
            file.write(b"\n" + msgspec.json.Encoder().encode_lines(entries))

    def remove_outputs(self, outputs: Iterable[Path]) -> None:
        """Remove the entries of a finished run's `outputs`, and delete the journal if it is then empty."""
        if not self._path.exists():
            return
        output_hashes = {self._hash_output(output) for output in outputs}
        with lock_path(self._path):
            remaining_entries = [entry for entry in self._read_entries() if entry.output_hash not in output_hashes]
            if remaining_entries:
                self._path.write_bytes(msgspec.json.Encoder().encode_lines(remaining_entries))
            else:
                self._path.unlink(missing_ok=True)

    def _hash_output(self, output: Path) -> str:
        return hash_name(str(output.relative_to(self._directory)))

    def _read_entries(self) -> list[_JournalEntry]:
        entries = []
        with suppress(FileNotFoundError, NotADirectoryError):
            for line in self._path.read_bytes().splitlines():
                with suppress(msgspec.DecodeError):
                    entries.append(msgspec.json.decode(line, type=_JournalEntry))
        return entries
