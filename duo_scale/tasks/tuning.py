"""What a training run makes of the resources that its recipe leaves on `auto`."""

import logging
from collections.abc import Iterator

import torch

from duo_scale.registry.launches import Launch
from duo_scale.registry.run import Run
from duo_scale.runtime.gpus import usable_bytes_of
from duo_scale.runtime.hardware import Numerics, fastest_precision
from duo_scale.runtime.world import World
from duo_scale.sizing.memory import training_share
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tasks.context import Context
from duo_scale.tasks.specs import TrainTask
from duo_scale.training.batches import Share

log = logging.getLogger(__name__)


def training_numerics(task: TrainTask, run: Run, context: Context) -> Numerics:
    """A new experiment takes the fastest precision that all workers have, and keeps it."""
    resources, world = task.recipe.resources, context.world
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
    """The last one used on this kind of device by the run, its parent, or a run that it is compared with."""
    on_cpu = context.world.device.type == "cpu"
    for each in _relatives(run, context):
        if each.record.last_step:
            for launch in reversed(each.launches):
                if (launch.device == "cpu") == on_cpu:
                    return launch.precision
    return None


def _relatives(run: Run, context: Context) -> Iterator[Run]:
    yield run
    registry = context.registry
    names = [run.record.parent.run] if run.record.parent else []
    if context.launch:
        names += sorted({*Launch.open(registry.root, context.launch).record.runs} & {*registry.names()})
    yield from filter(None, map(registry.find, names))


def worker_share(task: TrainTask, run: Run, world: World, numerics: Numerics) -> Share:
    """This worker's rows of the batch. On GPUs, its micro-batches are the largest that `plan` says fit."""
    recipe, usable = task.recipe, usable_bytes(world)
    resources = recipe.resources.model_copy(update={"precision": numerics.precision})
    layout = Layout(world.size, world.hosts.count(world.hosts[0]))
    work = Workload(
        recipe.model_copy(update={"resources": resources}),
        run.record.tokenizer.size,
        layout,
        usable_bytes=usable,
    )
    return Share.of(task.batch, world.rank, world.size, training_share(work, bool(task.round)).micro_rows)


def usable_bytes(world: World) -> int | None:
    if world.device.type != "cuda":
        return None
    free, _ = torch.cuda.mem_get_info(world.device)
    return usable_bytes_of(min(world.gather(free + torch.cuda.memory_reserved(world.device))))
