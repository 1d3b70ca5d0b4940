"""A run that has saved nothing gives up its name to another experiment.

For the same experiment it stays as it is, with its pin on its parent and the hours that it has spent.
"""

import logging
from collections.abc import Sequence

from duo_scale.data.shards import Dataset
from duo_scale.errors import UserError
from duo_scale.pipeline.deletion import carry_out, obstacles
from duo_scale.pipeline.requests import runs_in
from duo_scale.registry.catalog import Registry
from duo_scale.registry.deletions import Deletion
from duo_scale.registry.identity import require_same_inputs, require_same_settings
from duo_scale.registry.links import parent_of
from duo_scale.registry.records import DataPin
from duo_scale.registry.run import Run
from duo_scale.tasks.specs import Task, TrainTask

log = logging.getLogger(__name__)


def is_free(run: Run, registry: Registry, own_launch: str | None = None) -> bool:
    """Says whether the run has saved nothing, and nothing else uses it."""
    if run.has_saved or obstacles(registry, [run.name], own_launch):
        return False
    # A launch that was being stopped may have saved and ended between those two looks.
    return not run.has_saved


def give_up(run: Run, registry: Registry, own_launch: str | None = None) -> None:
    """Deletes a run that is free. The log of its crash stays."""
    log.info("The earlier run %s saved nothing, so this one takes its name.", run.name)
    carry_out(Deletion(runs=[run.name]), registry, own_launch)


def free_names(tasks: Sequence[Task], registry: Registry, own_launch: str | None = None) -> None:
    """Deletes the free runs that hold the names of these tasks' runs, and differ from them."""
    for task in runs_in(tasks).values():
        run = registry.find(task.run)
        is_other = run and not run.has_saved and _differs(run, task, registry)
        if run and is_other and is_free(run, registry, own_launch):
            give_up(run, registry, own_launch)


def _differs(run: Run, task: TrainTask, registry: Registry) -> bool:
    train, validation = (
        DataPin.of(ref, Dataset.open(registry.root, ref)) for ref in (task.data.train, task.data.validation)
    )
    try:
        require_same_settings(run.record, task.recipe, task.round)
        require_same_inputs(run.record, task.parent, train, validation, registry.root)
        parent_of(registry, run)
    except UserError:
        return True
    return False
