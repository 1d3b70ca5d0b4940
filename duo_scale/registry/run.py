"""One run: its record, the state its journal adds up to, and its results."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from duo_scale.data.shards import Weighted
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.registry.journal import Journal
from duo_scale.registry.records import (
    Checkpoint,
    CheckpointIndex,
    Dropped,
    Event,
    Finished,
    JournalEntry,
    Launched,
    RunRecord,
)
from duo_scale.registry.results import Results
from duo_scale.registry.snapshots import Snapshots
from duo_scale.storage.store import Store

E = TypeVar("E", bound=Event)

VALIDATION_METRIC = "validation_nll"
VALIDATION_ROWS = "validation_rows"
# With pairs: the positions that a bound pays for, padding included, over the tokens that it is divided by.
VALIDATION_PADDING = "validation_padding"
CHECKPOINTS = "checkpoints"
JOURNAL = "journal"


def checkpoint_folder(step: int, launch: int) -> str:
    """Names a checkpoint's folder by its step and launch, so two launches never write to one file."""
    return f"{CHECKPOINTS}/{step:09d}-{launch}"


def _with_weighed_bounds(checkpoint: Checkpoint, mixture: Sequence[Weighted]) -> Checkpoint:
    """An earlier release logged each source's bound, but took the whole from too few of their rows."""

    def weighed(row: dict[str, float]) -> dict[str, float]:
        if not row.get(VALIDATION_METRIC):
            return row
        total = sum(each.weight * row[f"{VALIDATION_METRIC}/{each.name}"] for each in mixture)
        ratio = total / sum(each.weight for each in mixture) / row[VALIDATION_METRIC]
        if math.isclose(ratio, 1):
            return row
        # These were not logged by source. In proportion, they judge the run against guessing as before.
        scaled = row.keys() & {VALIDATION_METRIC, VALIDATION_PADDING, "validation_stderr"}
        return row | {name: row[name] * ratio for name in scaled}

    return checkpoint.model_copy(update={"history": [weighed(row) for row in checkpoint.history]})


class Run(Results):
    def __init__(self, store: Store, record: RunRecord, known_entries: dict[int, JournalEntry]) -> None:
        super().__init__(store)
        self.record, self.name = record, record.name
        self._known_entries = known_entries

    @functools.cached_property
    def journal(self) -> Journal:
        store = self.store.child(JOURNAL)
        return Journal(store, self.name, self._known_entries, Snapshots(store, self.record.created))

    def reread_journal(self) -> Journal:
        """Reads the journal without its snapshots, at one request an entry."""
        return Journal(self.store.child(JOURNAL), self.name)

    def forget_journal(self) -> None:
        """Frees the entries, which hold every logged row. They are read again if they are needed."""
        vars(self).pop("journal", None)
        self._known_entries = {}

    def _events(self, kind: type[E]) -> list[E]:
        # isinstance is slow with pydantic's metaclass.
        events: list[Any] = [each.event for each in self.journal.entries.values() if type(each.event) is kind]
        held_out = self.record.validation_data
        if kind is Checkpoint and self.record.packing_version == 1 and held_out and held_out.ref.mixture:
            return [_with_weighed_bounds(event, held_out.ref.mixture) for event in events]
        return events

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.store, self.record.tokenizer)

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def launches(self) -> list[Launched]:
        return self._events(Launched)

    @property
    def shared_steps(self) -> int:
        """The steps that another trial trained for it, and handed over before its first launch."""
        first = self.journal.entries.get(0)
        return first.event.step if first and isinstance(first.event, Checkpoint) else 0

    def take_over(self, other: "Run", checkpoint: Checkpoint) -> None:
        """Begins with a copy of that run's checkpoint, and of its history so far."""
        index = CheckpointIndex.decode(
            checkpoint.index.read(other.store), other.store.url_of(checkpoint.index.name)
        )
        for file in (*index.files, checkpoint.index):
            self.store.write(file.name, file.read(other.store))
        history = [row for row in other.history if row["step"] <= checkpoint.step]
        self.journal.append(checkpoint.model_copy(update={"history": history}))

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that can be loaded, oldest first."""
        dropped = {event.folder for event in self._events(Dropped)}
        by_step = {event.step: event for event in self._events(Checkpoint) if event.folder not in dropped}
        return [by_step[step] for step in sorted(by_step)]

    @property
    def step(self) -> int:
        checkpoints = self.checkpoints
        return checkpoints[-1].step if checkpoints else self.record.first_step

    def rows_validated(self, row: dict[str, float]) -> int:
        """Returns how many rows a history row's validation used. It says so only if that changed."""
        return int(row.get(VALIDATION_ROWS, self.record.validation_rows))

    @property
    def bests(self) -> list[Checkpoint]:
        """The best checkpoint for each number of rows validated on. The latest number comes last."""
        lowest: dict[int, Checkpoint] = {}
        for each in self.checkpoints:
            if VALIDATION_METRIC in each.metrics:
                rows = self.rows_validated(each.metrics)
                lowest[rows] = min(
                    lowest.pop(rows, each), each, key=lambda one: one.metrics[VALIDATION_METRIC]
                )
        return list(lowest.values())

    @property
    def best(self) -> Checkpoint | None:
        """The best checkpoint of those validated on as many rows as the latest, as others do not compare."""
        return next(reversed(self.bests), None)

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
