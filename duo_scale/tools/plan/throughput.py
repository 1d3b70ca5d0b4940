"""How fast the GPUs work: as a run has logged it, or else as assumed."""

import statistics
from dataclasses import dataclass, replace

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
class Measured:
    # The run that logged the speed, or the file of `make gpu-check`.
    run: str
    device: str
    workers: int
    tokens_per_second: float
    # The share of the planned card's peak that gives this speed.
    utilisation: float
    # How many times as long a step took as the plan's model says. Other counts of workers are scaled by it.
    slowdown: float


def measured_throughput(run: Run, work: Workload, gpu: Gpu) -> Measured | None:
    """From the newest launch on GPUs that has saved a speed."""
    launch: Launched | None = None
    logged: tuple[Launched, list[dict[str, float]]] | None = None
    for entry in run.journal.entries.values():
        event = entry.event
        if isinstance(event, Launched):
            launch = event
        elif isinstance(event, Checkpoint) and launch and launch.device != "cpu":
            earlier = logged[1] if logged and logged[0] is launch else []
            if rows := [row for row in event.history if row.get(_RATE)]:
                logged = launch, (earlier + rows)[-_RECENT_ROWS:]
    if logged is None:
        return None
    launch, rows = logged
    # The median passes over the first row, which includes compiling.
    rate, step = statistics.median(row[_RATE] for row in rows), int(rows[-1]["step"])
    distilling = bool(run.record.round)
    return compared_with_model(run.name, launch.device, rate, work.on(launch.workers), step, distilling, gpu)


def compared_with_model(
    source: str, device: str, rate: float, work: Workload, step: int, distilling: bool, gpu: Gpu
) -> Measured:
    """Sets a rate in tokens a second, which `work` reached at `step`, against the plan's model of it."""
    workers = work.layout.workers
    steps = range(step - 1, step)
    at_peak = compute.training(work, steps, distilling).seconds_at_peak(gpu, work.precision)
    taken = workers * work.batch(distilling) * work.length / rate
    modelled = gpu_seconds(work, steps, distilling, gpu, DEFAULT_UTILISATION)
    return Measured(source, device, workers, rate, at_peak / taken, taken / modelled)


def rehearsed_throughput(work: Workload, registry: Registry, gpu: Gpu) -> Measured | None:
    """From the run of `--scale small`, if its steps were the same work as this recipe's."""
    run = registry.find(work.recipe.name_with("small", 80))
    if run is None or run.record.tokenizer.size != work.vocabulary:
        return None
    ours, theirs = (
        (each.model, each.objective.kind, each.data.length, each.train.optimizer)
        for each in (work.recipe, run.record.recipe)
    )
    return measured_throughput(run, replace(work, recipe=run.record.recipe), gpu) if ours == theirs else None
