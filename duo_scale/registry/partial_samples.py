"""The samples that a request has drawn so far, kept so that it can go on after a stop or a kill."""

import contextlib
import time
from typing import ClassVar

from duo_scale.errors import DamagedError
from duo_scale.storage.records import Part, Record
from duo_scale.storage.store import Store

_SECONDS_BETWEEN_SAVES = 10


class DrawnRow(Part):
    """A sample's tokens so far, and the network calls that they took. Tokens still to be drawn are −1."""

    tokens: list[int]
    network_calls: int


class PartialSamples(Record):
    """Some of the samples of a request that has not finished, by their numbers."""

    FORMAT: ClassVar[str] = "duo-scale/partial-samples"
    INDENT: ClassVar[None] = None

    precision: str
    rows: dict[int, DrawnRow]


class PartialSampleStore:
    """Reads and saves the partial samples of the result that `key` names.

    Each worker saves its own rows, so none has to wait for another.
    """

    def __init__(self, run_store: Store, key: str, precision: str) -> None:
        self._store = run_store
        self._folder = f"partial-samples/{key}"
        self._precision = precision
        self._unsaved: dict[int, DrawnRow] = {}
        self._saved_at = time.monotonic()

    def read(self) -> dict[int, DrawnRow]:
        """Returns the furthest state of each row. One in a damaged file is simply drawn again."""
        rows: dict[int, DrawnRow] = {}
        for name in self._store.list(self._folder):
            with contextlib.suppress(DamagedError, FileNotFoundError):
                part = PartialSamples.read(self._store, f"{self._folder}/{name}")
                if part.precision != self._precision:
                    continue
                for number, row in part.rows.items():
                    if number not in rows or row.network_calls > rows[number].network_calls:
                        rows[number] = row
        return rows

    def add(self, rows: dict[int, DrawnRow]) -> None:
        """Notes the rows, and saves all unsaved ones if the last save was a while ago."""
        self._unsaved |= rows
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            part = PartialSamples(precision=self._precision, rows=self._unsaved)
            self._store.write(f"{self._folder}/{min(part.rows)}-{max(part.rows)}.json", part.encode())
        self._unsaved = {}
        self._saved_at = time.monotonic()

    def delete(self) -> None:
        self._store.delete(self._folder)
