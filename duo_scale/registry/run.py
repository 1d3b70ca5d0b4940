"""One run: its record, the state its journal adds up to, and its results."""

import functools
import logging
from typing import TypeVar

from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import DamagedError
from duo_scale.registry.journal import Journal
from duo_scale.registry.records import (
    Checkpoint,
    Dropped,
    Event,
    Finished,
    JournalEntry,
    Launched,
    Result,
    RunRecord,
)
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)
E = TypeVar("E", bound=Event)
R = TypeVar("R", bound=Result)

VALIDATION_METRIC = "validation_nll"
CHECKPOINTS = "checkpoints"


def checkpoint_folder(step: int, launch: int) -> str:
    """Named after the launch too, so that two of them never write to one file."""
    return f"{CHECKPOINTS}/{step:09d}-{launch}"


class Run:
    def __init__(self, store: Store, record: RunRecord, known_entries: dict[int, JournalEntry]) -> None:
        self.store, self.record, self.name = store, record, record.name
        self._known_entries = known_entries

    @functools.cached_property
    def journal(self) -> Journal:
        return Journal(self.store.child("journal"), self.name, self._known_entries)

    def _events(self, kind: type[E]) -> list[E]:
        return [entry.event for entry in self.journal.entries.values() if isinstance(entry.event, kind)]

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.store, self.record.tokenizer)

    @property
    def launches(self) -> list[Launched]:
        return self._events(Launched)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Those that can be loaded, oldest first."""
        dropped = {event.folder for event in self._events(Dropped)}
        by_step = {event.step: event for event in self._events(Checkpoint) if event.folder not in dropped}
        return [by_step[step] for step in sorted(by_step)]

    @property
    def step(self) -> int:
        checkpoints = self.checkpoints
        return checkpoints[-1].step if checkpoints else self.record.first_step

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint with the lowest validation bound."""
        validated = [each for each in self.checkpoints if VALIDATION_METRIC in each.metrics]
        return min(validated, key=lambda each: each.metrics[VALIDATION_METRIC], default=None)

    @property
    def finished(self) -> Finished | None:
        folders = {checkpoint.folder for checkpoint in self.checkpoints}
        return next((event for event in reversed(self._events(Finished)) if event.folder in folders), None)

    @property
    def history(self) -> list[dict[str, float]]:
        """Every logged row up to the latest checkpoint. Steps that were redone count once."""
        rows: list[dict[str, float]] = []
        for checkpoint in self._events(Checkpoint):
            while rows and checkpoint.history and rows[-1]["step"] >= checkpoint.history[0]["step"]:
                rows.pop()
            rows += checkpoint.history
        latest = self.step
        return [row for row in rows if row["step"] <= latest]

    @staticmethod
    def _result_name(kind: type[Result], key: str) -> str:
        return f"{kind.FORMAT.rpartition('/')[2]}/{key}.json"

    def read_result(self, kind: type[R], key: str) -> R | None:
        return kind.find(self.store, self._result_name(kind, key))

    def find_result(self, kind: type[R], key: str) -> R | None:
        """A result can be worked out again, so a damaged one counts as absent."""
        try:
            return self.read_result(kind, key)
        except DamagedError as error:
            log.warning("%s; going on without it.", error)
            return None

    def add_result(self, key: str, result: Result) -> None:
        name, content = self._result_name(type(result), key), result.encode()
        if not self.store.create(name, content) and self.find_result(type(result), key) is None:
            self.store.write(name, content)

    def result_keys(self, kind: type[Result]) -> list[str]:
        folder = self._result_name(kind, "").rpartition("/")[0]
        return [name.removesuffix(".json") for name in self.store.list(folder) if name.endswith(".json")]

    def results(self, kind: type[R]) -> list[R]:
        return [result for key in self.result_keys(kind) if (result := self.find_result(kind, key))]
