"""One run: its record, the state its journal adds up to, and its results."""

import functools
from typing import Any, TypeVar

from duo_scale.data.tokenizer import Tokenizer
from duo_scale.old_formats import packing_v1, packing_v1_runs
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
from duo_scale.registry.student_samples import SampleFigures
from duo_scale.storage.records import Blob
from duo_scale.storage.store import Store

E = TypeVar("E", bound=Event)

VALIDATION_METRIC = "validation_nll"
VALIDATION_ROWS = "validation_rows"
# With pairs: the positions that a bound pays for, padding included, over the tokens that it is divided by.
VALIDATION_PADDING = "validation_padding"
CHECKPOINTS = "checkpoints"
FROZEN = "frozen"
JOURNAL = "journal"
SPENDING = "spending"


def checkpoint_folder(step: int, launch: int) -> str:
    """Names a checkpoint's folder by its step and launch, so two launches never write to one file."""
    return f"{CHECKPOINTS}/{step:09d}-{launch}"


class Run(Results):
    """A run in the registry. Its journal is read when it is first needed."""

    def __init__(self, store: Store, record: RunRecord, known_entries: dict[int, JournalEntry]) -> None:
        super().__init__(store)
        self.record = record
        self.name = record.name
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
        events: list[Any] = [
            entry.event for entry in self.journal.entries.values() if type(entry.event) is kind
        ]
        if kind is Checkpoint and packing_v1.logs_unweighted_bounds(self.record):
            events = self._with_weighted_bounds(events)
        return events

    def _with_weighted_bounds(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Corrects the bounds that a run of packing version 1 logged, if it validated on a mixture."""
        held_out = self.record.validation_data
        if held_out is None or not held_out.ref.mixture:
            return checkpoints
        weights = {part.name: part.weight for part in held_out.ref.mixture}
        corrected = []
        for checkpoint in checkpoints:
            history = [packing_v1_runs.with_weighted_bound(row, weights) for row in checkpoint.history]
            corrected.append(checkpoint.model_copy(update={"history": history}))
        return corrected

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.store, self.record.tokenizer)

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def launches(self) -> list[Launched]:
        return self._events(Launched)

    @property
    def has_saved(self) -> bool:
        """Whether the run has ever written a whole checkpoint, even one that its journal has lost."""
        if self._events(Checkpoint) or self.journal.unreadable:
            return True
        folders = self.store.list(CHECKPOINTS)
        return any(self.store.exists(f"{CHECKPOINTS}/{folder}/index.json") for folder in folders)

    @property
    def shared_steps(self) -> int:
        """The steps that another trial trained for it, and handed over before its first launch."""
        step = 0
        for entry in self.journal.entries.values():
            if not isinstance(entry.event, Checkpoint):
                break
            step = entry.event.step
        return step

    def kept_at(self, step: int, keep: int) -> list[Checkpoint] | None:
        """Returns the checkpoints that the run kept when it stood at `step`, or None if one is gone."""
        by_step = {event.step: event for event in self._events(Checkpoint) if event.step <= step}
        if step not in by_step:
            return None
        saved = [by_step[saved_at] for saved_at in sorted(by_step)]
        needed = {checkpoint.step for checkpoint in [*saved[-keep:], *self._bests_of(saved)]}
        kept = [checkpoint for checkpoint in saved if checkpoint.milestone or checkpoint.step in needed]
        present = {checkpoint.folder for checkpoint in self.checkpoints}
        return kept if all(checkpoint.folder in present for checkpoint in kept) else None

    def take_over(self, other: "Run", checkpoints: list[Checkpoint]) -> None:
        """Begins with copies of that run's checkpoints, and of its history up to the last of them."""
        # Only the clock saves without logging. Such a checkpoint would pass an earlier row off as its own.
        checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.history]
        # The checkpoints share their files of frozen weights, which are copied once.
        files: dict[str, Blob] = {}
        for checkpoint in checkpoints:
            content = checkpoint.index.read(other.store)
            index = CheckpointIndex.decode(content, other.store.url_of(checkpoint.index.name))
            files |= {file.name: file for file in (*index.frozen, *index.files, checkpoint.index)}
        for name, file in files.items():
            self.store.write(name, file.read(other.store))
        # They are entered oldest first, so a run that is cut off here resumes from a true earlier state.
        history = other.history
        previous_step = 0
        for checkpoint in checkpoints:
            rows = [row for row in history if previous_step < row["step"] <= checkpoint.step]
            self.journal.append(checkpoint.model_copy(update={"history": rows}))
            previous_step = checkpoint.step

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
        return self._bests_of(self.checkpoints)

    def _bests_of(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        lowest: dict[int, Checkpoint] = {}
        for checkpoint in checkpoints:
            if VALIDATION_METRIC not in checkpoint.metrics:
                continue
            rows = self.rows_validated(checkpoint.metrics)
            # Taking it out and putting it back moves the latest number of rows to the end.
            best = lowest.pop(rows, checkpoint)
            if self._rank(checkpoint.metrics) < self._rank(best.metrics):
                best = checkpoint
            lowest[rows] = best
        return list(lowest.values())

    def _rank(self, row: dict[str, float]) -> tuple[int, float]:
        """Returns a class of validations and a figure within it. The lowest pair is the best.

        A student goes by its samples, and dull ones win only if there are no others. Its validations that
        have no samples, as in older roots, keep their order by the bound.
        """
        samples = SampleFigures.find(row) if self.record.round else None
        if samples is None:
            return 2, row[VALIDATION_METRIC]
        if samples.has_blown_up:
            return 3, samples.sample_nll
        if samples.is_dull:
            return 1, -samples.sample_entropy
        return 0, samples.sample_nll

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
