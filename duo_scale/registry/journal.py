"""A run's history as numbered entries, each committed by a conditional create.

Every writer must create the next number, so entries have one order. A launch begins with an entry of its
own; an older launch then meets that entry where it meant to write, and stops. That replaces a lock: two
launches cannot interleave, and a crash leaves nothing to unlock.
"""

import contextlib
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from duo_scale.errors import DamagedError, SupersededError, UnknownFormatError
from duo_scale.registry.records import Checkpoint, Dropped, Event, JournalEntry, Launched
from duo_scale.registry.snapshots import Snapshots
from duo_scale.storage.records import now
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)

# How many entries the snapshots may lack. A reader can come between an entry and its snapshot, but a greater
# lag means that no launch is updating them.
_TOLERATED_LAG = 2


class Journal:
    """Reads and appends the entries of one run."""

    def __init__(
        self,
        store: Store,
        run: str,
        known: dict[int, JournalEntry] | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        """Reads the journal. Entries never change, so readers of one journal may share `known`."""
        self._store = store
        self._run = run
        self._known = {} if known is None else known
        self._snapshots = snapshots
        self._lock = threading.RLock()
        self._next = 0
        self._entries: dict[int, JournalEntry] = {}
        # What is wrong with each entry that cannot be read.
        self.unreadable: dict[int, str] = {}
        # The number of this launch's first entry, once it has one.
        self.claim: int | None = None
        self._catch_up()

    def _catch_up(self) -> None:
        """Reads all entries so far, from the snapshots where that saves requests, and renews stale ones."""
        unknown = self._unknown() if self._known else None
        if unknown is None or len(unknown) > _TOLERATED_LAG:
            if self._snapshots:
                self._known.update(self._snapshots.read(self._read))
            unknown = self._unknown()
        with ThreadPoolExecutor(16) as readers:
            read = dict(zip(unknown, readers.map(self._read, unknown), strict=True))
        while self._next in self._known or self._next in read:
            found = self._known.get(self._next) or read[self._next]
            self._take(found or DamagedError(f"{self._store.url_of(self._name(self._next))} is missing"))
        if self._snapshots and len(read) - len(self.unreadable) > _TOLERATED_LAG:
            self._snapshots.write(self._entries, anew=True)

    def _unknown(self) -> list[int]:
        """Lists the unread entries. Reading on to the first free number would stop at a lost entry."""
        last = max(self._known, default=-1)
        names = self._store.list_after("", self._name(last) if last >= 0 else "")
        last = max((int(name[:8]) for name in names if re.fullmatch(r"[0-9]{8}\.json", name)), default=last)
        return [number for number in range(last + 1) if number not in self._known]

    @staticmethod
    def _name(number: int) -> str:
        return f"{number:08d}.json"

    @classmethod
    def start_time(cls, store: Store) -> str | None:
        """Returns when the run was first launched, or the present time if that cannot be read."""
        try:
            first = JournalEntry.find(store, cls._name(0))
        except (DamagedError, UnknownFormatError):
            return now()
        return first.time if first else None

    def _read(self, number: int) -> JournalEntry | DamagedError | None:
        """Returns the entry, the error that reading it gave, or None if it does not exist."""
        try:
            return self._known.get(number) or JournalEntry.find(self._store, self._name(number))
        except DamagedError as error:
            return error

    def _take(self, found: JournalEntry | DamagedError) -> None:
        """Accepts the next entry, or notes that it cannot be read."""
        if isinstance(found, DamagedError):
            log.warning("%s; going on without it.", found)
            self.unreadable[self._next] = str(found)
        else:
            self._entries[self._next] = found
            self._known[self._next] = found
        self._next += 1

    @property
    def entries(self) -> dict[int, JournalEntry]:
        with self._lock:
            return dict(self._entries)

    @property
    def newest_launch(self) -> int:
        """The number of the entry with which the latest launch began, or −1 if there is none."""
        launches = [number for number, entry in self.entries.items() if isinstance(entry.event, Launched)]
        return max(launches, default=-1)

    def refresh(self) -> None:
        """Reads what others have added. Raises SupersededError if this launch has lost the run."""
        with self._lock:
            while found := self._read(self._next):
                self._take(found)
            self._require_claim()

    def _require_claim(self) -> None:
        if self.claim is not None and self.newest_launch > self.claim:
            raise SupersededError(
                f"a newer launch has taken over run {self._run}, so this one stops; "
                "`duo-scale status` shows its progress"
            )

    def require_undeleted(self) -> None:
        """Stops a launch that was taken for lost, and whose run has been deleted since.

        Its next number would be free, and its entries would pass for those of a new run of that name.
        """
        if self.claim is None:
            return
        with contextlib.suppress(DamagedError):
            if JournalEntry.find(self._store, self._name(self.claim)) != self._entries[self.claim]:
                raise SupersededError(f"run {self._run} has been deleted, so this launch stops")

    def replace(self, number: int, copy: JournalEntry | None) -> None:
        """Overwrites an unreadable entry with its copy or, lacking one, with an entry that does nothing."""
        assert number in self.unreadable
        entry = copy or JournalEntry(time=now(), event=Dropped(folder=self._name(number), reason="damaged"))
        self._store.write(self._name(number), entry.encode())

    def append(self, event: Event) -> None:
        """Commits an event as the next entry. Raises SupersededError if this launch has lost the run."""
        entry = JournalEntry(time=now(), event=event)
        with self._lock:
            self._require_claim()
            if isinstance(event, Checkpoint):
                self.require_undeleted()
            while not self._store.create(self._name(self._next), entry.encode()):
                self.refresh()
            if isinstance(event, Launched):
                self.claim = self._next
            self._take(entry)
            if self._snapshots:
                self._snapshots.write(self._entries)
