"""Repairs journal entries, frozen weights and results, so that `verify` passes and pruning can go on."""

import re
from collections.abc import Iterator

from duo_scale.errors import DamagedError
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import Checkpoint, Dropped
from duo_scale.registry.results import RESULT_KINDS
from duo_scale.registry.retention import damage_in_checkpoint, damaged_frozen_files
from duo_scale.registry.run import CHECKPOINTS, Run
from duo_scale.storage.records import Blob


def repair(registry: Registry, run: Run) -> Iterator[str]:
    """Repairs a run, and yields a message for each change. It removes no checkpoint's files."""
    journal = run.reread_journal()
    copies = run.journal.entries
    has_lost_entries = False
    for number in journal.unreadable:
        journal.replace(number, copies.get(number))
        if number in copies:
            yield f"{run.name}: journal entry {number} was restored from its copy"
        else:
            has_lost_entries = True
            yield f"{run.name}: journal entry {number} was replaced by an empty one"
    if has_lost_entries:
        yield from _reconcile(Registry(registry.root).get(run.name))
    yield from _copy_frozen_weights(registry, run)
    for kind in RESULT_KINDS:
        for key in run.result_keys(kind):
            try:
                run.read_result(kind, key)
            except DamagedError:
                run.delete_result(kind, key)
                yield f"{run.name}: the result {key} was removed, and is computed again when asked for"


def _copy_frozen_weights(registry: Registry, run: Run) -> Iterator[str]:
    """Restores damaged files of frozen weights from another run that has them, such as the run's teacher."""
    try:
        damaged = damaged_frozen_files(Entry(run, run.checkpoints[-1])) if run.checkpoints else []
    except DamagedError:
        # Without an index, nothing says which files the run has.
        return
    for file in damaged:
        for other in registry.names():
            try:
                content = file.read(registry.store_of(other))
            except DamagedError:
                continue
            run.store.write(file.name, content)
            yield f"{run.name}: {file.name} was restored from the run {other}"
            break


def _reconcile(run: Run) -> Iterator[str]:
    """Makes the journal agree with the folders, as a lost entry may have committed or pruned one."""
    folders = [f"{CHECKPOINTS}/{name}" for name in run.store.list(CHECKPOINTS)]
    for checkpoint in run.checkpoints:
        if checkpoint.folder not in folders:
            run.journal.append(Dropped(folder=checkpoint.folder, reason="pruned"))
    for folder in folders:
        named = re.fullmatch(rf"{CHECKPOINTS}/([0-9]+)-[0-9]+", folder)
        index = f"{folder}/index.json"
        if not named:
            continue
        step = int(named[1])
        if any(checkpoint.step == step for checkpoint in run.checkpoints) or not run.store.exists(index):
            continue
        # Whether it was a milestone is lost with the entry, so it is kept as one.
        blob = Blob.of(index, run.store.read(index))
        found = Checkpoint(step=step, folder=folder, index=blob, milestone=True, history=[])
        if not any(damage_in_checkpoint(Entry(run, found))):
            run.journal.append(found)
            yield f"{run.name}: the checkpoint of step {found.step} is whole, and was entered again"
