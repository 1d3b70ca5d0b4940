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

_OLDER = "snapshot-older.json"
_RECENT = "snapshot-recent.json"


class Snapshot(CacheRecord):
    """A copy of consecutive entries of a journal."""

    FORMAT: ClassVar[str] = "duo-scale/journal-snapshot"

    # This tells the run from a deleted one of the same name, whose launch may still be writing.
    run_created: str
    # The entries by number. One that could not be read is left out, and so tried again.
    entries: dict[int, JournalEntry]


class Snapshots:
    """Reads and writes the two snapshots of one journal."""

    def __init__(self, store: Store, run_created: str) -> None:
        self._store = store
        self._run_created = run_created

    def read(self, read_entry: Callable[[int], object]) -> dict[int, JournalEntry]:
        """Returns the entries of the snapshots that match the journal. In a copied root one may be ahead."""
        trusted: dict[int, JournalEntry] = {}
        # They are read in the opposite order to that of writing, so that nothing falls between the two.
        for name in (_RECENT, _OLDER):
            snapshot = Snapshot.try_read(self._store, name)
            if snapshot and snapshot.entries and snapshot.run_created == self._run_created:
                entries = snapshot.entries
                last = max(entries)
                if entries[last] == (trusted.get(last) or read_entry(last)):
                    trusted = entries | trusted
        return trusted

    def write(self, entries: dict[int, JournalEntry], anew: bool = False) -> None:
        """Brings the snapshots up to the last entry. With `anew`, the older one is rewritten in any case."""
        last = max(entries)
        border = math.isqrt(last) ** 2
        if anew or last == border:
            self._write(_OLDER, entries, range(border + 1))
        self._write(_RECENT, entries, range(border, last + 1))

    def _write(self, name: str, entries: dict[int, JournalEntry], numbers: range) -> None:
        copies = {number: entries[number] for number in numbers if number in entries}
        Snapshot(run_created=self._run_created, entries=copies).try_write(self._store, name)
