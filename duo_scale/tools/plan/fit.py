"""Whether each stage fits on a GPU, and with how many rows at once."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from duo_scale.runtime.gpus import Gpu
from duo_scale.sizing import memory
from duo_scale.sizing.workload import Workload
from duo_scale.training.batches import Share


@dataclass(frozen=True)
class StageFit:
    """The memory that one stage needs on each GPU."""

    stage: str
    micro_batch: int  # the rows at once that the run will use
    micro_batches: int | None  # in a step
    bytes: int
    parts: memory.Footprint
    fits: bool
    largest_micro_batch: int  # 0 if one row is too many
    most_rows: int  # all that a worker has, so more at once would change nothing


@dataclass(frozen=True)
class MemoryPlan:
    """The memory that all the stages need, and the settings that would make them fit."""

    usable_bytes: int
    peak_bytes: int
    fits: bool
    micro_batch: int
    # The largest `resources.micro_batch` that every stage fits with, and the overrides that ask for it.
    largest_micro_batch: int
    overrides: list[str]
    stages: list[StageFit]


class _Usage(NamedTuple):
    """How a stage divides a worker's rows, and the memory that it then needs."""

    micro_batch: int
    micro_batches: int | None
    footprint: memory.Footprint


@dataclass(frozen=True)
class _StageToFit:
    name: str
    work: Workload
    rows: int  # the global batch, or the most rows that a worker could be given
    distilling: bool = False
    # This is set for the stages that take no optimiser steps.
    inference: Callable[[Workload, int], memory.Footprint] | None = None

    @property
    def most_rows(self) -> int:
        return self.rows if self.inference else math.ceil(self.rows / self.work.layout.workers)

    def usage(self) -> _Usage:
        """Returns the usage with the micro-batch that the run will choose."""
        if self.inference:
            return self.usage_at(self.work.rows_at_once)
        return self.usage_at(memory.training_share(self.work, self.distilling).micro_rows)

    def usage_at(self, limit: int) -> _Usage:
        """Returns the usage when `resources.micro_batch` is `limit`."""
        if self.inference:
            rows = min(limit, self.rows)
            return _Usage(rows, None, self.inference(self.work, rows))
        share = Share.of(self.rows, 0, self.work.layout.workers, limit)
        footprint = memory.training(self.work, share.micro_rows, share.micro_batches, self.distilling)
        return _Usage(share.micro_rows, share.micro_batches, footprint)


def _stages(work: Workload) -> list[_StageToFit]:
    recipe = work.recipe
    training = _StageToFit("train", work.for_stage(distilling=False), recipe.train.batch)
    stages = [training]
    distillations = work.for_each_distiller()
    for alone in distillations:
        name = "distill" if len(distillations) == 1 else f"distill ({alone.distiller.kind})"
        batch = alone.batch(distilling=True)
        stages.append(_StageToFit(name, alone.for_stage(distilling=True), batch, distilling=True))
    stages.append(
        _StageToFit("evaluate", work, max(work.rows_at_once, training.most_rows), inference=memory.scoring)
    )
    if recipe.evaluate.sample_steps:
        stages.append(_StageToFit("sample", work, recipe.evaluate.samples, inference=memory.sampling))
    return stages


def _largest_micro_batch(stages: list[_StageToFit], gpu: Gpu) -> int:
    """Returns the first stage's largest micro-batch with which all the stages fit, or 0 if there is none."""

    def too_many(limit: int) -> bool:
        return any(stage.usage_at(limit).footprint.total > gpu.usable_bytes for stage in stages)

    # All rows at once is tried first: with no gradients waiting, it can fit where fewer rows do not.
    most = stages[0].most_rows
    limit = bisect.bisect(range(1, most), False, key=too_many) if too_many(most) else most
    if limit == 0:
        return 0
    # Micro-batches are evened out, so a limit of 50 on 64 rows gives 32.
    return stages[0].usage_at(limit).micro_batch


def _overrides(work: Workload, gpu: Gpu, largest: int) -> list[str]:
    """Returns the settings for the largest micro-batch, with activation checkpointing if it is needed."""
    if largest:
        return [f"resources.micro_batch={largest}"]
    resources = work.recipe.resources.model_copy(update={"activation_checkpointing": True})
    checkpointed = work.with_recipe(work.recipe.model_copy(update={"resources": resources}))
    if largest := _largest_micro_batch(_stages(checkpointed), gpu):
        return ["resources.activation_checkpointing=true", f"resources.micro_batch={largest}"]
    return []


def _stage_fit(stage: _StageToFit, gpu: Gpu) -> StageFit:
    usage = stage.usage()
    return StageFit(
        stage=stage.name,
        micro_batch=usage.micro_batch,
        micro_batches=usage.micro_batches,
        bytes=usage.footprint.total,
        parts=usage.footprint,
        fits=usage.footprint.total <= gpu.usable_bytes,
        largest_micro_batch=_largest_micro_batch([stage], gpu),
        most_rows=stage.most_rows,
    )


def fits_on(work: Workload, gpu: Gpu) -> bool:
    """Says whether every stage fits with the recipe as it stands."""
    return all(stage.usage().footprint.total <= gpu.usable_bytes for stage in _stages(work))


def fit(work: Workload, gpu: Gpu) -> MemoryPlan:
    """Works out each stage's memory on this GPU."""
    stages = _stages(work)
    stage_fits = [_stage_fit(stage, gpu) for stage in stages]
    largest = _largest_micro_batch(stages, gpu)
    return MemoryPlan(
        usable_bytes=gpu.usable_bytes,
        peak_bytes=max(stage.bytes for stage in stage_fits),
        fits=all(stage.fits for stage in stage_fits),
        micro_batch=stage_fits[0].micro_batch,
        largest_micro_batch=largest,
        overrides=_overrides(work, gpu, largest),
        stages=stage_fits,
    )
