"""Copies of a journal's entries in two objects, so that reading it takes a fixed number of requests.

The older one ends, and the recent one begins, at the last entry whose number is a square. An append then
rewrites about √n entries, where a single object would take all n.
"""

import math
from collections.abc import Callable
from typing import ClassVar

from duo_scale.registry.caches import CacheRecord
from duo_scale.registry.records import JournalEntry
from duo_scale.storage.store import Store

_OLDER, _RECENT = "snapshot-older.json", "snapshot-recent.json"


class Snapshot(CacheRecord):
    FORMAT: ClassVar[str] = "duo-scale/journal-snapshot"

    # Tells the run from a deleted one of the same name, whose launch may still be writing.
    run_created: str
    # By number. One that could not be read is left out, and so tried again.
    entries: dict[int, JournalEntry]


class Snapshots:
    def __init__(self, store: Store, run_created: str) -> None:
        self._store, self._run_created = store, run_created

    def read(self, read_entry: Callable[[int], object]) -> dict[int, JournalEntry]:
        """Returns the entries of the snapshots that match the journal. In a copied root one may be ahead."""
        trusted: dict[int, JournalEntry] = {}
        # Against the order of writing, so that nothing falls between the two.
        for name in (_RECENT, _OLDER):
            snapshot = Snapshot.try_read(self._store, name)
            if snapshot and snapshot.entries and snapshot.run_created == self._run_created:
                entries, last = snapshot.entries, max(snapshot.entries)
                if entries[last] == (trusted.get(last) or read_entry(last)):
                    trusted = entries | trusted
        return trusted

    def write(self, entries: dict[int, JournalEntry], anew: bool = False) -> None:
        last = max(entries)
        border = math.isqrt(last) ** 2
        if anew or last == border:
            self._write(_OLDER, entries, range(border + 1))
        self._write(_RECENT, entries, range(border, last + 1))

    def _write(self, name: str, entries: dict[int, JournalEntry], numbers: range) -> None:
        copies = {number: entries[number] for number in numbers if number in entries}
        Snapshot(run_created=self._run_created, entries=copies).try_write(self._store, name)
