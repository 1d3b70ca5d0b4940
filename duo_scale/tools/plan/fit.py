"""Whether each stage fits on a GPU, and with how many rows at once."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from duo_scale.recipes.components import distiller_choice
from duo_scale.runtime.gpus import Gpu
from duo_scale.sizing import memory
from duo_scale.sizing.workload import Workload
from duo_scale.training.batches import Share


@dataclass(frozen=True)
class StageFit:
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
    usable_bytes: int
    peak_bytes: int
    fits: bool
    micro_batch: int
    # The largest `resources.micro_batch` that every stage fits with, and the overrides that ask for it.
    largest_micro_batch: int
    overrides: list[str]
    stages: list[StageFit]


@dataclass(frozen=True)
class _Stage:
    name: str
    work: Workload
    rows: int  # the global batch, or the most rows that a worker could be given
    # Set for the stages that take no optimiser steps.
    inference: Callable[[Workload, int], memory.Footprint] | None = None

    @property
    def most_rows(self) -> int:
        return self.rows if self.inference else math.ceil(self.rows / self.work.layout.workers)

    @property
    def limit(self) -> int:
        """The rows at once that the run will use."""
        if self.inference:
            return self.work.rows_at_once
        return memory.training_share(self.work, self.name == "distill").micro_rows

    def at(self, limit: int) -> tuple[int, int | None, memory.Footprint]:
        """Rows at once, micro-batches and bytes, when `resources.micro_batch` is `limit`."""
        if self.inference:
            return min(limit, self.rows), None, self.inference(self.work, min(limit, self.rows))
        share = Share.of(self.rows, 0, self.work.layout.workers, limit)
        parts = memory.training(self.work, share.micro_rows, share.micro_batches, self.name == "distill")
        return share.micro_rows, share.micro_batches, parts


def _stages(work: Workload) -> list[_Stage]:
    recipe = work.recipe
    stages = [_Stage("train", work.for_stage(False), recipe.train.batch)]
    if recipe.distill and distiller_choice(recipe):
        stages.append(_Stage("distill", work.for_stage(True), recipe.distill.batch))
    stages.append(_Stage("evaluate", work, max(work.rows_at_once, stages[0].most_rows), memory.scoring))
    if recipe.evaluate.sample_steps:
        stages.append(_Stage("sample", work, recipe.evaluate.samples, memory.sampling))
    return stages


def _largest(stages: list[_Stage], gpu: Gpu) -> int:
    """In rows of the first stage."""

    def too_many(limit: int) -> bool:
        return any(stage.at(limit)[2].total > gpu.usable_bytes for stage in stages)

    # All rows at once is tried first: with no gradients waiting, it can fit where fewer rows do not.
    most = stages[0].most_rows
    limit = bisect.bisect(range(1, most), False, key=too_many) if too_many(most) else most
    # Micro-batches are evened out, so a limit of 50 on 64 rows gives 32.
    return limit and stages[0].at(limit)[0]


def _overrides(work: Workload, gpu: Gpu) -> list[str]:
    if largest := _largest(_stages(work), gpu):
        return [f"resources.micro_batch={largest}"]
    resources = work.recipe.resources.model_copy(update={"activation_checkpointing": True})
    frugal = replace(work, recipe=work.recipe.model_copy(update={"resources": resources}))
    if largest := _largest(_stages(frugal), gpu):
        return ["resources.activation_checkpointing=true", f"resources.micro_batch={largest}"]
    return []


def fits_on(work: Workload, gpu: Gpu) -> bool:
    """Says whether every stage fits with the recipe as it stands."""
    return all(stage.at(stage.limit)[2].total <= gpu.usable_bytes for stage in _stages(work))


def fit(work: Workload, gpu: Gpu) -> MemoryPlan:
    stages, fits = _stages(work), []
    for stage in stages:
        rows, count, parts = stage.at(stage.limit)
        within, largest = parts.total <= gpu.usable_bytes, _largest([stage], gpu)
        fits.append(StageFit(stage.name, rows, count, parts.total, parts, within, largest, stage.most_rows))
    return MemoryPlan(
        usable_bytes=gpu.usable_bytes,
        peak_bytes=max(each.bytes for each in fits),
        fits=all(each.fits for each in fits),
        micro_batch=fits[0].micro_batch,
        largest_micro_batch=_largest(stages, gpu),
        overrides=_overrides(work, gpu),
        stages=fits,
    )
