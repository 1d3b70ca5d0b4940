"""What a training run makes of the resources that its recipe leaves on `auto`."""

import logging
from collections.abc import Iterator

import torch

from duo_scale.registry.launches import Launch
from duo_scale.registry.run import Run
from duo_scale.runtime.gpus import usable_bytes_of
from duo_scale.runtime.hardware import Numerics, fastest_precision
from duo_scale.runtime.world import World
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tasks.context import Context
from duo_scale.tasks.specs import TrainTask

log = logging.getLogger(__name__)


def training_numerics(task: TrainTask, run: Run, context: Context) -> Numerics:
    """Returns the precision to train in, and what to compile.

    With `auto`, a new experiment takes the fastest precision that all workers have, and keeps it.
    """
    resources = task.recipe.resources
    world = context.world
    precision: str = resources.precision
    if precision == "auto":
        fastest = "float32" if "float32" in world.gather(fastest_precision(world.device)) else "bfloat16"
        precision = world.on_leader(lambda: _earlier_precision(run, context)) or fastest
        if precision != fastest and world.is_leader:
            log.info(
                "%s trains in %s, like its earlier runs. --set resources.precision=%s suits this device.",
                run.name,
                precision,
                fastest,
            )
    return Numerics.choose(world.device, precision, resources.compile)


def _earlier_precision(run: Run, context: Context) -> str | None:
    """Returns the precision that the run, or a relative of it, last used on this kind of device."""
    on_cpu = context.world.device.type == "cpu"
    for relative in _relatives(run, context):
        if relative.record.last_step:
            for launch in reversed(relative.launches):
                if (launch.device == "cpu") == on_cpu:
                    return launch.precision
    return None


def _relatives(run: Run, context: Context) -> Iterator[Run]:
    """Yields the run, its parent, and the other runs of its launch, with which it will be compared."""
    yield run
    registry = context.registry
    names = [run.record.parent.run] if run.record.parent else []
    if context.launch:
        launched = Launch.open(registry.root, context.launch).record.runs
        names += sorted(set(launched) & set(registry.names()))
    yield from filter(None, map(registry.find, names))


def workload_of(task: TrainTask, run: Run, world: World, numerics: Numerics) -> Workload:
    """Describes the run as `plan` would on these workers, so that both make the same choices."""
    resources = task.recipe.resources.model_copy(update={"precision": numerics.precision})
    return Workload(
        task.recipe.model_copy(update={"resources": resources}),
        run.record.tokenizer.size,
        Layout(world.size, world.hosts.count(world.hosts[0])),
        usable_bytes=usable_bytes(world),
    )


def usable_bytes(world: World) -> int | None:
    """Returns what tensors may take of the fullest GPU, or None on a CPU."""
    if world.device.type != "cuda":
        return None
    free, _ = torch.cuda.mem_get_info(world.device)
    return usable_bytes_of(min(world.gather(free + torch.cuda.memory_reserved(world.device))))
