"""Removes runs, and all that the root files under their names. Any part of it may be done twice."""

import contextlib
import logging
from collections.abc import Collection, Sequence

from duo_scale.errors import DamagedError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.deletions import Deletion
from duo_scale.registry.launch_summaries import launch_summaries
from duo_scale.registry.launches import Launch, LaunchRecord
from duo_scale.registry.sweeps import SweepFolder
from duo_scale.registry.tensorboard_logs import delete_log

log = logging.getLogger(__name__)


def deletion_of(registry: Registry, names: Sequence[str]) -> Deletion:
    """Returns the deletion of these runs, with the launches and sweeps that it leaves without a run."""
    root = registry.root
    kept = {name for name in registry.names() if name not in names and registry.has_record(name)}
    launches: set[str] = set()
    sweeps: set[str] = set()
    for id, summary in launch_summaries(root).items():
        runs = set(summary.runs or [summary.subject])
        if runs.intersection(names) and not runs & kept:
            launches.add(id)
    for folder, record in SweepFolder.readable(root):
        runs = {name for trial in record.trials for name in trial.runs}
        if runs.intersection(names) and not runs & kept:
            sweeps.add(folder.name)
        elif lost := sorted(runs.intersection(names)):
            log.warning("Sweep %s, if it is run again, trains %s anew.", folder.name, ", ".join(lost))
    # An earlier attempt may have removed the records by which the rest of these would be found.
    for earlier in Deletion.unfinished(root).values():
        if set(earlier.runs).issubset(names):
            launches.update(earlier.launches)
    return Deletion(runs=list(names), launches=sorted(launches), sweeps=sorted(sweeps))


def remove(registry: Registry, deletion: Deletion) -> None:
    """Removes the records first. Each takes its run out of the registry at one stroke."""
    root = registry.root
    for name in _children_first(registry, deletion.runs):
        registry.remove_record(name)
    for name in deletion.runs:
        registry.store_of(name).delete("")
        delete_log(root, name)
    for folder, record in SweepFolder.readable(root):
        if folder.name in deletion.sweeps:
            folder.delete_all_but_winner()
            continue
        # A trial that distils is filed under its last round.
        trials = [trial.run for trial in record.trials if set(trial.runs).intersection(deletion.runs)]
        folder.forget_trials({*trials, *deletion.runs})
    for id in deletion.launches:
        store = Launch.store_of(root, id)
        # With its record left and its ending gone, it would seem to be running.
        store.delete(LaunchRecord.NAME)
        store.delete("")
    # This drops them from the cache.
    launch_summaries(root)


def _children_first(registry: Registry, names: Collection[str]) -> list[str]:
    """Orders the runs so that, wherever a kill falls, none is left without its parent."""
    parents: dict[str, str] = {}
    for name in names:
        with contextlib.suppress(DamagedError):
            if (run := registry.find(name)) and run.record.parent:
                parents[name] = run.record.parent.run

    def depth(name: str) -> int:
        # Names can form a ring, once a parent's has gone to another run.
        line = [name]
        while (parent := parents.get(line[-1])) and parent not in line:
            line.append(parent)
        return len(line)

    return sorted(names, key=depth, reverse=True)
