"""The bytes that a finished reproduction leaves in the root, and those it needs on local disks."""

from collections.abc import Sequence
from dataclasses import dataclass

from duo_scale.config.recipe import Cadence
from duo_scale.data.cache import RowCache
from duo_scale.data.shard_format import RowCodec
from duo_scale.sizing.workload import Workload
from duo_scale.storage.store import Store
from duo_scale.tasks.evaluation_specs import SampleTask
from duo_scale.tasks.specs import Task, TrainTask
from duo_scale.tools.plan.inventory import Inventory
from duo_scale.tools.plan.judges import PlannedJudge

# A sampled token is kept in JSON twice: as an id, and as text.
_SAMPLED_TOKEN_BYTES = 10


@dataclass(frozen=True)
class Storage:
    """The bytes that a reproduction stores, by what they hold."""

    total_bytes: int  # in the root: shards, checkpoints, final weights, samples and the judge
    shard_bytes: int
    checkpoint_bytes: (
        int  # of one checkpoint of the main run; a round's may differ, and counts as it is in the total
    )
    checkpoints: int
    final_weight_bytes: int
    sample_bytes: int
    judge_bytes: int
    download_bytes: int  # still to come, in the Hugging Face cache of the machine that prepares
    row_cache_bytes: int  # on each node


def checkpoints_kept(first: int, last: int, cadence: Cadence) -> int:
    """Returns the most checkpoints that an undisturbed run keeps: the last few, milestones and the best."""
    # By the clock, any step may be saved.
    intervals = (
        1 if cadence.checkpoint_minutes else cadence.checkpoint_every,
        cadence.validate_every,
        cadence.keep_every,
    )

    def multiples(interval: int) -> range:
        return range((first // interval + 1) * interval, last + 1, interval)

    saved = {last}.union(*(multiples(interval)[-cadence.keep :] for interval in intervals))
    recent = sorted(saved)[-cadence.keep :]
    milestones = range(multiples(cadence.keep_every).start, recent[0], cadence.keep_every)
    validated = range(multiples(cadence.validate_every).start, recent[0], cadence.validate_every)
    # If two validated steps in a row are milestones, all are.
    keeps_best_apart = any(step % cadence.keep_every for step in validated[:2])
    return len(recent) + len(milestones) + (1 if keeps_best_apart else 0)


def planned_storage(
    work: Workload, tasks: Sequence[Task], inventory: Inventory, root: Store, judge: PlannedJudge
) -> Storage:
    row_bytes = RowCodec("0", work.length, work.vocabulary).row_bytes
    shard_bytes = row_bytes * sum(item.rows or 0 for item in inventory.items if inventory.in_root(item))

    checkpoints = 0
    all_checkpoint_bytes = 0
    final_weight_bytes = 0
    samples = 0
    for task in tasks:
        if isinstance(task, TrainTask):
            own_work = work.with_recipe(task.recipe)
            kept = checkpoints_kept(*task.steps, work.recipe.cadence)
            checkpoints += kept
            all_checkpoint_bytes += kept * own_work.checkpoint_bytes(distilling=bool(task.round))
            final_weight_bytes += own_work.final_weight_bytes
        elif isinstance(task, SampleTask):
            samples += task.settings.count
    sample_bytes = samples * work.length * _SAMPLED_TOKEN_BYTES

    row_cache_bytes = 0 if root.local_path else RowCache.of_this_machine().limit
    if inventory.train.rows:
        row_cache_bytes = min(row_cache_bytes, row_bytes * inventory.train.rows)
    return Storage(
        total_bytes=shard_bytes
        + all_checkpoint_bytes
        + final_weight_bytes
        + sample_bytes
        + judge.stored_bytes,
        shard_bytes=shard_bytes,
        checkpoint_bytes=work.checkpoint_bytes(distilling=False),
        checkpoints=checkpoints,
        final_weight_bytes=final_weight_bytes,
        sample_bytes=sample_bytes,
        judge_bytes=judge.stored_bytes,
        download_bytes=sum(item.download_bytes for item in inventory.items) + judge.download_bytes,
        row_cache_bytes=row_cache_bytes,
    )
