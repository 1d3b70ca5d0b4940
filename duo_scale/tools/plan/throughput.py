"""How fast the GPUs work: as a run has logged it, or else as assumed."""

import statistics
from dataclasses import dataclass

from duo_scale.config.recipe import Recipe
from duo_scale.registry.catalog import Registry
from duo_scale.registry.records import Checkpoint, Launched
from duo_scale.registry.run import Run
from duo_scale.runtime.gpus import Gpu
from duo_scale.sizing.workload import Workload
from duo_scale.tools.plan import compute
from duo_scale.tools.plan.cluster import DEFAULT_UTILISATION
from duo_scale.tools.plan.timing import gpu_seconds

_RATE = "tokens_per_second"
_RECENT_ROWS = 20


@dataclass(frozen=True)
class MeasuredSpeed:
    """A speed that was reached on GPUs, and how it compares with the plan's model."""

    # The run that logged the speed, or the file of `make gpu-check`.
    run: str
    device: str
    workers: int
    tokens_per_second: float
    # The share of the planned card's peak that gives this speed.
    utilisation: float
    # How many times as long a step took as the plan's model says. Other counts of workers are scaled by it.
    slowdown: float


def step_kind(work: Workload, distilling: bool) -> str:
    """Names a kind of step that has a speed of its own: training, or one distiller's."""
    return f"distill {work.distiller.kind}" if distilling else "train"


def logged_speed(run: Run, work: Workload, gpu: Gpu) -> MeasuredSpeed | None:
    """Returns the speed of the run's newest launch on GPUs that has saved one."""
    current: Launched | None = None
    newest: Launched | None = None
    rows: list[dict[str, float]] = []
    for entry in run.journal.entries.values():
        event = entry.event
        if isinstance(event, Launched):
            current = event
        elif isinstance(event, Checkpoint) and current and current.device != "cpu":
            timed = [row for row in event.history if row.get(_RATE)]
            if timed:
                earlier = rows if newest is current else []
                rows = (earlier + timed)[-_RECENT_ROWS:]
                newest = current
    if newest is None:
        return None
    # The median passes over the first row, which includes compiling.
    rate = statistics.median(row[_RATE] for row in rows)
    step = int(rows[-1]["step"])
    distilling = bool(run.record.round)
    return compared_with_model(run.name, newest.device, rate, work.on(newest.workers), step, distilling, gpu)


def compared_with_model(
    source: str, device: str, rate: float, work: Workload, step: int, distilling: bool, gpu: Gpu
) -> MeasuredSpeed:
    """Sets a rate in tokens a second, which `work` reached at `step`, against the plan's model of it."""
    workers = work.layout.workers
    steps = range(step - 1, step)
    at_peak = compute.training(work, steps, distilling).seconds_at_peak(gpu, work.precision)
    taken = workers * work.batch(distilling) * work.length / rate
    modelled = gpu_seconds(work, steps, distilling, gpu, DEFAULT_UTILISATION)
    return MeasuredSpeed(source, device, workers, rate, at_peak / taken, taken / modelled)


def rehearsed_speed(work: Workload, registry: Registry, gpu: Gpu) -> MeasuredSpeed | None:
    """Returns the speed of the run of `--scale small`, if its steps were the same work as this recipe's."""

    def step_settings(recipe: Recipe) -> tuple[object, ...]:
        return recipe.model, recipe.objective.kind, recipe.data.length, recipe.train.optimizer

    run = registry.find(work.recipe.name_with("small", 80))
    if run is None or run.record.tokenizer.size != work.vocabulary:
        return None
    if step_settings(run.record.recipe) != step_settings(work.recipe):
        return None
    return logged_speed(run, work.with_recipe(run.record.recipe), gpu)
