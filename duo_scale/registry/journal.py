"""A run's history as numbered entries, each committed by a conditional create.

Every writer must create the next number, so entries have one order. A launch begins with an entry of its
own; an older launch then meets that entry where it meant to write, and stops. That replaces a lock: two
launches cannot interleave, and a crash leaves nothing to unlock.
"""

import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from duo_scale.errors import DamagedError, SupersededError
from duo_scale.registry.records import Event, JournalEntry, Launched
from duo_scale.storage.records import now
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, store: Store, run: str, known: dict[int, JournalEntry] | None = None) -> None:
        """Entries never change and a long run has thousands, so readers of one journal may share `known`."""
        self._store, self._run, self._known = store, run, {} if known is None else known
        self._lock = threading.RLock()
        self._next = 0
        self._entries: dict[int, JournalEntry] = {}
        self.damage: list[str] = []
        # The number of this launch's first entry, once it has one.
        self.claim: int | None = None
        numbers = [int(name[:8]) for name in store.list("") if re.fullmatch(r"[0-9]{8}\.json", name)]
        while self._next in self._known:
            self._take(self._known[self._next])
        with ThreadPoolExecutor(16) as readers:
            for found in readers.map(self._read, range(self._next, max(numbers, default=-1) + 1)):
                self._take(found or DamagedError(f"{store.url_of(self._name(self._next))} is missing"))

    @staticmethod
    def _name(number: int) -> str:
        return f"{number:08d}.json"

    def _read(self, number: int) -> JournalEntry | DamagedError | None:
        try:
            return self._known.get(number) or JournalEntry.find(self._store, self._name(number))
        except DamagedError as error:
            return error

    def _take(self, found: JournalEntry | DamagedError) -> None:
        if isinstance(found, DamagedError):
            log.warning("%s; going on without it.", found)
            self.damage.append(str(found))
        else:
            self._entries[self._next] = self._known[self._next] = found
        self._next += 1

    @property
    def entries(self) -> dict[int, JournalEntry]:
        with self._lock:
            return dict(self._entries)

    @property
    def newest_launch(self) -> int:
        launches = [number for number, entry in self.entries.items() if isinstance(entry.event, Launched)]
        return max(launches, default=-1)

    def refresh(self) -> None:
        """Read what others have added. Raises SupersededError if this launch has lost the run."""
        with self._lock:
            while found := self._read(self._next):
                self._take(found)
            if self.claim is not None and self.newest_launch > self.claim:
                raise SupersededError(
                    f"a newer launch has taken over run {self._run}, so this one stops; "
                    "`duo-scale status` shows its progress"
                )

    def append(self, event: Event) -> None:
        entry = JournalEntry(time=now(), event=event)
        with self._lock:
            self.refresh()
            while not self._store.create(self._name(self._next), entry.encode()):
                self.refresh()
            if isinstance(event, Launched):
                self.claim = self._next
            self._take(entry)
