"""Finds damage, and removes the checkpoints that nothing needs."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from duo_scale.data.shards import DataRef, Dataset
from duo_scale.errors import DamagedError, UserError
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.deletions import Deletion
from duo_scale.registry.links import parent_of
from duo_scale.registry.plugins import PluginCode
from duo_scale.registry.records import DataPin, Dropped
from duo_scale.registry.results import RESULT_KINDS
from duo_scale.registry.run import CHECKPOINTS, Run
from duo_scale.runtime.progress import Progress, ProgressSink
from duo_scale.storage.records import Blob
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)

_REPAIR = "`duo-scale registry verify --repair` repairs this"


@dataclass(frozen=True)
class Removal:
    """A folder to delete: a committed checkpoint, or the remains of an upload."""

    step: int
    folder: str
    committed: bool


def removable(registry: Registry, run: Run, keep: int, milestones: bool = True) -> list[Removal]:
    """Lists failed uploads, and checkpoints other than the last `keep`, the best, milestones and parents."""
    # Listed before the journal is read, so a checkpoint committed in between is not taken for debris.
    folders = [f"{CHECKPOINTS}/{name}" for name in run.store.list(CHECKPOINTS)]
    run.journal.refresh()
    checkpoints = run.checkpoints
    needed = registry.steps_with_children(run.name)
    needed |= {checkpoint.step for checkpoint in [*checkpoints[-keep:], *run.bests]}
    removals = [
        Removal(checkpoint.step, checkpoint.folder, committed=True)
        for checkpoint in checkpoints
        if checkpoint.step not in needed and not (milestones and checkpoint.milestone)
    ]
    # A folder that no entry names may be the one whose entry is unreadable.
    if run.journal.unreadable:
        return removals
    live_folders = {checkpoint.folder for checkpoint in checkpoints}
    newest_launch = run.journal.newest_launch
    latest_step = run.step
    for folder in folders:
        named = re.fullmatch(rf"{CHECKPOINTS}/([0-9]+)-([0-9]+)", folder)
        if not named or folder in live_folders:
            continue
        step, launch = map(int, named.groups())
        # The newest launch may still be writing anything beyond its latest checkpoint.
        if launch < newest_launch or step <= latest_step:
            removals.append(Removal(step, folder, committed=False))
    return removals


def require_whole_latest(run: Run) -> None:
    """Refuses to prune if the latest checkpoint is damaged, as the run would fall back on older ones."""
    if fault := next(damage_in_checkpoint(Entry(run, run.checkpoints[-1])), None):
        raise DamagedError(f"{fault}. Nothing of {run.name} was pruned, as it may need its older checkpoints")


def remove(run: Run, removal: Removal) -> None:
    if removal.committed:
        run.journal.append(Dropped(folder=removal.folder, reason="pruned"))
    run.store.delete(removal.folder)


def find_damage(registry: Registry, names: Sequence[str], report: ProgressSink) -> list[str]:
    """Reads every byte of the runs and of their data, and returns a message for each fault."""
    damage: list[str] = []
    pins: dict[str, list[tuple[str, DataPin]]] = {}
    folders = registry.names()
    being_deleted = _being_deleted(registry.root)
    for done, name in enumerate(names):
        report(Progress("verify runs", done, len(names)))
        if name in [*folders, *being_deleted] and not registry.has_record(name):
            damage += () if name in being_deleted else _fault(registry.require_no_remains, name)
            continue
        try:
            run = registry.get(name)
        except DamagedError as error:
            command = f"duo-scale registry delete {name}"
            damage.append(f"{error}. Restore it from a copy, or delete the run with `{command}`")
            continue
        damage += _damage_in_run(registry, run)
        for pin in filter(None, (run.record.train_data, run.record.validation_data)):
            for part in pin.ref.parts:
                pins.setdefault(part.url, []).append((name, pin))
    report(Progress("verify runs", 1, 1))
    for url, users in pins.items():
        damage += _damage_in_data(registry.root, url, users, report)
    return damage


def _being_deleted(root: Store) -> list[str]:
    """Lists the runs whose deletion has begun, and says how to finish that."""
    names = []
    for deletion in Deletion.unfinished(root).values():
        log.warning("A deletion is under way, or was cut short. `%s` finishes it.", deletion.command)
        names += deletion.runs
    return names


def _damage_in_run(registry: Registry, run: Run) -> Iterator[str]:
    journal = run.reread_journal()
    copies = run.journal.entries
    yield from (f"{fault}. {_REPAIR}" for fault in journal.unreadable.values())
    if any(copies.get(number, entry) != entry for number, entry in journal.entries.items()):
        yield f"{run.store.url_of('journal/snapshot-*.json')} differ from the entries; delete them"
    yield from _fault(run.record.tokenizer.file.read, run.store)
    for ref in run.record.recipe.weight_plugins:
        yield from (
            f"a plug-in of {run.name}: {fault}" for fault in _fault(PluginCode.read, registry.root, ref)
        )
    intact: set[Blob] = set()
    for checkpoint in run.checkpoints:
        if faults := list(damage_in_checkpoint(Entry(run, checkpoint), intact)):
            # Training may have pruned it meanwhile.
            run.journal.refresh()
            if checkpoint in run.checkpoints:
                yield from faults
    for kind in RESULT_KINDS:
        for key in run.result_keys(kind):
            yield from (f"{fault}. {_REPAIR}" for fault in _fault(run.read_result, kind, key))
    yield from (f"the parent of {run.name}: {fault}" for fault in _fault(parent_of, registry, run))


def damage_in_checkpoint(entry: Entry, intact: set[Blob] | None = None) -> Iterator[str]:
    """Yields a message for each damaged file. Files in `intact` are skipped, and whole ones are added."""
    intact = set() if intact is None else intact
    try:
        index = entry.read_index()
    except DamagedError as error:
        yield f"{entry.ref}: {error}"
        return
    files = [*index.files, *index.frozen]
    if entry.finished and entry.finished.weights:
        files.append(entry.finished.weights)
    for file in files:
        if file in intact:
            continue
        if fault := next(_fault(file.read, entry.run.store), None):
            yield f"{entry.ref}: {fault}"
        else:
            intact.add(file)


def damaged_frozen_files(entry: Entry) -> list[Blob]:
    return [file for file in entry.read_index().frozen if any(_fault(file.read, entry.run.store))]


def _damage_in_data(
    root: Store, url: str, users: list[tuple[str, DataPin]], report: ProgressSink
) -> Iterator[str]:
    try:
        data = Dataset.open(root, DataRef(url=url))
        # A mixture that lacks a part is reported under that part.
        found = [Dataset.find(root, pin.ref) for _, pin in users]
    except (DamagedError, UserError) as error:
        yield str(error)
        return
    for (name, pin), rows in zip(users, found, strict=True):
        if rows and rows.fingerprint != pin.fingerprint:
            yield f"{data.store.url} no longer holds the rows that {name} was made from"
    files = [data.manifest.tokenizer.file, *data.manifest.shards]
    for done, file in enumerate(files, 1):
        yield from _fault(file.read, data.store)
        report(Progress(f"verify {url}", done, len(files)))


def _fault(read: Callable[..., object], *arguments: object) -> Iterator[str]:
    """Calls `read`, and yields its error's message if it finds damage."""
    try:
        read(*arguments)
    except (DamagedError, UserError) as error:
        yield str(error)
