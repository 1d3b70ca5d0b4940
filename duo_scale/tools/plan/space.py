"""The bytes that a finished reproduction leaves in the root, and those it needs on local disks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    total_bytes: int  # in the root: shards, checkpoints, final weights, samples and the judge
    shard_bytes: int
    checkpoint_bytes: int  # of one
    checkpoints: int
    final_weight_bytes: int
    sample_bytes: int
    judge_bytes: int
    download_bytes: int  # still to come, in the Hugging Face cache of the machine that prepares
    row_cache_bytes: int  # on each node


def checkpoints_kept(first: int, last: int, cadence: Cadence) -> int:
    """The most that an undisturbed run ends with: the last few, the milestones and the best."""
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
    best = any(step % cadence.keep_every for step in validated[:2])
    return len(recent) + len(milestones) + best


def storage(
    work: Workload, tasks: Sequence[Task], inventory: Inventory, root: Store, judge: PlannedJudge
) -> Storage:
    row = RowCodec("0", work.length, work.vocabulary).row_bytes
    shards = row * sum(item.rows or 0 for item in inventory.items if inventory.in_root(item))
    runs = [task for task in tasks if isinstance(task, TrainTask)]
    works = [replace(work, recipe=run.recipe) for run in runs]
    sizes = [each.final_weight_bytes for each in works]
    kept = [checkpoints_kept(*run.steps, work.recipe.cadence) for run in runs]
    saved = sum(sizes) + sum(
        count * each.checkpoint_bytes(bool(run.round))
        for count, each, run in zip(kept, works, runs, strict=True)
    )
    sampled = sum(task.settings.count for task in tasks if isinstance(task, SampleTask))
    samples = sampled * work.length * _SAMPLED_TOKEN_BYTES
    cache = 0 if root.local_path else RowCache.of_this_machine().limit
    return Storage(
        total_bytes=shards + saved + samples + judge.stored_bytes,
        shard_bytes=shards,
        checkpoint_bytes=work.checkpoint_bytes(distilling=False),
        checkpoints=sum(kept),
        final_weight_bytes=sum(sizes),
        sample_bytes=samples,
        judge_bytes=judge.stored_bytes,
        download_bytes=sum(item.download_bytes for item in inventory.items) + judge.download_bytes,
        row_cache_bytes=min(cache, row * (inventory.train.rows or math.ceil(cache / row))),
    )
