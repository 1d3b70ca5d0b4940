"""The runs under a root, and the references that name their checkpoints."""

import difflib
import hashlib
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from duo_scale.config.recipe import RUN_NAME
from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX, StoredTokenizer, Tokenizer, TokenizerInfo
from duo_scale.errors import DamagedError, UnknownFormatError, UserError
from duo_scale.registry.caches import CacheRecord
from duo_scale.registry.deletions import require_unmarked
from duo_scale.registry.hf_model import HfModel
from duo_scale.registry.journal import Journal
from duo_scale.registry.records import Checkpoint, CheckpointIndex, Finished, JournalEntry, RunRecord
from duo_scale.registry.run import JOURNAL, SPENDING, Run
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)

TENSORBOARD = "tensorboard"
_RUNS = "runs"
_RECORD = "run.json"
_CHILDREN = "children"
_TOKENIZER = "tokenizer-"


class Parents(CacheRecord):
    """A cache of each run's parent, so that pruning need not read the records of unrelated runs."""

    FORMAT: ClassVar[str] = "duo-scale/parents"
    NAME: ClassVar[str] = "parents.json"

    # From a run to the run that it starts from.
    runs: dict[str, str | None]


def run_of(ref: str) -> str:
    return ref.partition("@")[0]


@dataclass(frozen=True)
class Entry:
    """One checkpoint of one run."""

    run: Run
    checkpoint: Checkpoint

    @property
    def ref(self) -> str:
        return f"{self.run.name}@{self.checkpoint.step}"

    @property
    def finished(self) -> Finished | None:
        """The event that ended the run, if this is the checkpoint that it ended with."""
        finished = self.run.finished
        return finished if finished and finished.folder == self.checkpoint.folder else None

    def read_index(self) -> CheckpointIndex:
        index = self.checkpoint.index
        return CheckpointIndex.decode(index.read(self.run.store), self.run.store.url_of(index.name))


class Registry:
    """Finds, lists and creates the runs of one root."""

    def __init__(self, root: Store) -> None:
        self.root = root
        self._records: dict[str, RunRecord] = {}
        self._journals: dict[str, dict[int, JournalEntry]] = {}

    def store_of(self, name: str) -> Store:
        return self.root.child(f"{_RUNS}/{name}")

    def names(self) -> list[str]:
        return [name for name in self.root.list(_RUNS) if RUN_NAME.fullmatch(name)]

    def find(self, name: str) -> Run | None:
        """Returns the run as it stands now, or None if there is none of that name."""
        if not RUN_NAME.fullmatch(name):
            return None
        # A record never changes, so it is read once.
        record = self._records.get(name) or RunRecord.find(self.store_of(name), _RECORD)
        if record is None:
            return None
        self._records[name] = record
        return Run(self.store_of(name), record, self._journals.setdefault(name, {}))

    def get(self, name: str) -> Run:
        if run := self.find(name):
            return run
        raise self.no_such_run(name)

    def no_such_run(self, name: str) -> UserError:
        others = [other for other in self.names() if other != name]
        close = difflib.get_close_matches(name, others)
        # The seeds of one recipe may be equally close, and then it would mislead to pick one.
        likeness = {other: difflib.SequenceMatcher(None, other, name).ratio() for other in close}
        closest = " or ".join(sorted(other for other in close if likeness[other] == likeness[close[0]]))
        advice = f"did you mean {closest}?" if close else "check --root, or see `duo-scale registry list`"
        return UserError(f"there is no run {name!r} in {self.root.url}; {advice}")

    def has_record(self, name: str) -> bool:
        """Says whether the run exists, even if its record cannot be read."""
        return self.store_of(name).exists(_RECORD)

    def tokenizer_named(self, name: str) -> StoredTokenizer | None:
        """Finds the tokenizer that run:RUN stands for. Any other name gives None."""
        if not name.startswith(RUN_TOKENIZER_PREFIX):
            return None
        run = self.get(name.removeprefix(RUN_TOKENIZER_PREFIX))
        return StoredTokenizer(run.store, run.record.tokenizer)

    def runs(self, names: Sequence[str] | None = None) -> list[Run]:
        """Returns the named runs, or all of them."""
        if names:
            return [self.get(name) for name in names]
        return [run for name in self.names() if (run := self.find(name))]

    def readable_runs(self) -> list[Run]:
        """Returns all runs but those whose record cannot be read, which get a warning."""
        runs: list[Run] = []
        for name in self.names():
            try:
                if run := self.find(name):
                    runs.append(run)
            except (DamagedError, UnknownFormatError) as error:
                log.warning("%s; going on without that run.", error)
        self._cache_parents([run.record for run in runs], self._cached_parents())
        return runs

    def possible_children(self, name: str) -> list[str]:
        return self._possible_children(name, self._cached_parents())

    def _possible_children(self, name: str, cached: dict[str, str | None]) -> list[str]:
        marked = self.store_of(name).list_after(_CHILDREN, "")
        # A run that the cache does not know may be a child. So may one whose name has gone to another run
        # since it was cached, but a new child always leaves a mark in its parent's folder.
        return [other for other in self.names() if cached.get(other, name) == name or other in marked]

    def steps_with_children(self, name: str) -> set[int]:
        """Returns the steps of that run that other runs start from."""
        cached = self._cached_parents()
        records: list[RunRecord] = []
        steps: set[int] = set()
        for other in self._possible_children(name, cached):
            try:
                if record := RunRecord.find(self.store_of(other), _RECORD):
                    records.append(record)
            except (DamagedError, UnknownFormatError):
                steps |= self._steps_before(name, other)
        self._cache_parents(records, cached)
        parents = [record.parent for record in records if record.parent]
        return steps | {parent.step for parent in parents if parent.run == name}

    def _steps_before(self, name: str, other: str) -> set[int]:
        """Returns the steps of `name` that were saved before `other` began, and so may be its parent."""
        began = Journal.start_time(self.store_of(other).child(JOURNAL)) if other != name else None
        if began is None:
            return set()
        entries = self.get(name).journal.entries.values()
        return {
            entry.event.step
            for entry in entries
            if isinstance(entry.event, Checkpoint) and entry.time <= began
        }

    def _cached_parents(self) -> dict[str, str | None]:
        parents = Parents.try_read(self.root, Parents.NAME)
        return parents.runs if parents else {}

    def _cache_parents(self, records: list[RunRecord], cached: dict[str, str | None]) -> None:
        runs = cached | {record.name: record.parent.run if record.parent else None for record in records}
        if runs != cached:
            Parents(runs=runs).try_write(self.root, Parents.NAME)

    def save_tokenizer(self, run: str, tokenizer: Tokenizer) -> TokenizerInfo:
        """Begins a new run with its tokenizer. Under its hash, a racing creator cannot overwrite that."""
        require_unmarked(self.root, [run])
        self.require_no_remains(run)
        sha256 = hashlib.sha256(tokenizer.definition.encode()).hexdigest()
        return tokenizer.save(self.store_of(run), f"{_TOKENIZER}{sha256[:12]}.json")

    def create(self, record: RunRecord) -> Run:
        """Creates the run and returns it, or returns the existing run of that name."""
        if record.parent:
            self.store_of(record.parent.run).write(f"{_CHILDREN}/{record.name}", b"")
        if self.store_of(record.name).create(_RECORD, record.encode()):
            self._cache_parents([record], self._cached_parents())
            if record.parent:
                self._undo_if_orphaned(record.name, record.parent.run)
        return self.get(record.name)

    def _undo_if_orphaned(self, name: str, parent: str) -> None:
        """Takes a new run back if the deletion of its parent has looked for children too early to see it."""
        try:
            self.require_undeleted([parent])
        except UserError:
            self.remove_record(name)
            self.store_of(name).delete("")
            raise

    def require_undeleted(self, names: Collection[str]) -> None:
        """Refuses runs that are being deleted, or that have been since this registry read them."""
        # A mark outlasts the record, so it is looked for first.
        require_unmarked(self.root, names)
        for name in names:
            known = self._records.get(name)
            if known and known != RunRecord.find(self.store_of(name), _RECORD):
                raise UserError(f"run {name} was deleted while this command was starting")

    def require_no_remains(self, name: str) -> None:
        """Refuses a folder that holds a run's work but no record, as a new run would adopt that work."""
        store = self.store_of(name)
        work = [part for part in store.list("") if not part.startswith((_TOKENIZER, _CHILDREN, SPENDING))]
        if work and not self.has_record(name):
            raise UserError(
                f"{store.url} holds the work of a run, but no {_RECORD}. Restore that file, or remove the "
                f"rest with `duo-scale registry delete {name}`"
            )

    def remove_record(self, name: str) -> None:
        """Takes the run out of the registry, and leaves its other files."""
        self.store_of(name).delete(_RECORD)
        self._forget(name)
        cached = self._cached_parents()
        if name in cached:
            parent = cached.pop(name)
            if parent and RUN_NAME.fullmatch(parent):
                self.store_of(parent).delete(f"{_CHILDREN}/{name}")
            Parents(runs=cached).try_write(self.root, Parents.NAME)

    def forget_unsaved(self) -> None:
        """Forgets the runs that had no checkpoint when last read, as others may have their names now."""
        for name, entries in list(self._journals.items()):
            if not any(isinstance(entry.event, Checkpoint) for entry in entries.values()):
                self._forget(name)

    def _forget(self, name: str) -> None:
        self._records.pop(name, None)
        self._journals.pop(name, None)

    def resolve(self, ref: str) -> Entry:
        """Returns the checkpoint that a reference names: RUN (the latest), RUN@STEP or RUN@best."""
        name, at, which = ref.partition("@")
        run = self.get(name)
        checkpoints = run.checkpoints
        if not checkpoints:
            raise UserError(f"run {name} has no checkpoint yet")
        if not at:
            return Entry(run, checkpoints[-1])
        if which == "best":
            if run.best is None:
                raise UserError(f"run {name} has not been validated yet, so it has no best checkpoint")
            if len(run.bests) > 1:
                others = ", ".join(f"{name}@{best.step}" for best in run.bests[:-1])
                log.warning(
                    "%s is the best of those validated as the latest was. On other rows it is %s.",
                    ref,
                    others,
                )
            return Entry(run, run.best)
        for checkpoint in checkpoints:
            if re.fullmatch(r"[0-9]+", which) and checkpoint.step == int(which):
                return Entry(run, checkpoint)
        steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints[-12:])
        raise UserError(f"there is no checkpoint {ref}; use {name}@best or one of the steps {steps}")

    def find_entry(self, ref: str) -> Entry | None:
        """Returns the checkpoint RUN@STEP, or None if it has not been saved."""
        run = self.find(run_of(ref))
        saved = [Entry(run, checkpoint) for checkpoint in run.checkpoints] if run else []
        return next((entry for entry in saved if entry.ref == ref), None)


def is_run(judge: str) -> bool:
    """Says whether a task's judge is RUN@STEP, and not the key of a Hugging Face model."""
    return "@" in judge


def judge_sha256(judge: str, registry: Registry) -> str | None:
    """Returns the hash that identifies a judge's weights, or None while the judge does not exist."""
    if is_run(judge):
        entry = registry.find_entry(judge)
        return entry.checkpoint.index.sha256 if entry else None
    hf_model = HfModel.find(registry.root, judge)
    return hf_model.record.files_sha256 if hf_model else None
