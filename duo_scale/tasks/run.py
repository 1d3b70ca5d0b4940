"""The entry point that every backend's workers share."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from duo_scale.errors import DivergedError, DuoScaleError, UserError
from duo_scale.recipes.plugins import load_published
from duo_scale.registry.catalog import Registry
from duo_scale.registry.launches import Launch, Stage
from duo_scale.runtime.memory import collector_paused, keeping_freed_memory
from duo_scale.runtime.progress import ProgressSink, ignore_progress
from duo_scale.runtime.watchdog import Abort
from duo_scale.runtime.world import World
from duo_scale.storage.retries import longest_wait
from duo_scale.tasks.context import Context
from duo_scale.tasks.evaluate import evaluate
from duo_scale.tasks.evaluation_specs import (
    EvaluateTask,
    HfScoreTask,
    ItemsTask,
    JudgedTask,
    JudgeRealTask,
    JudgeTask,
    MetricTask,
    SampleTask,
    StagedTask,
)
from duo_scale.tasks.items import score_items
from duo_scale.tasks.judge import judge, judge_real, score_hf_model
from duo_scale.tasks.measure import measure
from duo_scale.tasks.metering import Meter, metering
from duo_scale.tasks.sample import sample
from duo_scale.tasks.specs import Task, TaskList, TrainTask, TrialTask
from duo_scale.tasks.trial import trial_parts
from duo_scale.version import source_version

if TYPE_CHECKING:
    from duo_scale.tasks.train import Training

log = logging.getLogger(__name__)

# Each kind of result has a task, which knows its key, and a function that computes and stores it.
_RESULT_RUNNERS: dict[type[StagedTask], Callable[[Any, Context], None]] = {
    EvaluateTask: evaluate,
    HfScoreTask: score_hf_model,
    ItemsTask: score_items,
    JudgeRealTask: judge_real,
    JudgeTask: judge,
    MetricTask: measure,
    SampleTask: sample,
}


def run_stage(
    stage: Stage,
    report: ProgressSink,
    should_stop: Callable[[], bool],
    abort: Abort | None,
    world: World | None = None,
) -> None:
    """Runs on every worker, once torch's process group is up. Without `abort`, a stall is only logged."""
    world = world or World(stage.device)
    launch = stage.open()
    _require_one_version(world)
    report = report if world.is_leader else ignore_progress
    registry = Registry(launch.root)
    with metering(launch, registry, world) as meter:
        context = Context(registry, world, report, lambda: should_stop() or meter.is_cap_reached(), launch.id)
        with context.watchdog.watching(world, longest_wait, abort):
            _run_tasks(_load_stage(stage, launch), context, meter)


def _run_tasks(tasks: Iterable[Task], context: Context, meter: Meter) -> None:
    # This keeps only messages: an error's traceback would keep the failed run's networks on the device.
    diverged: dict[str, str] = {}
    for task in _remaining(tasks, context):
        if task.baseline in diverged:
            continue
        meter.charge(task)
        with _running(task, context, diverged):
            if isinstance(task, TrainTask):
                _import_training()(task, context).run()
            else:
                _RESULT_RUNNERS[type(task)](task, context)
    if diverged:
        raise DivergedError(
            f"all is done but {', '.join(diverged)}, and `duo-scale report` shows it. A new --name here "
            "would redo every run, so go on with that method's own recipe, such as owt-mdlm: "
            f"{next(iter(diverged.values()))}"
        )


def tasks_of(launch: Launch) -> list[Task]:
    """Reads all of a launch's tasks, done or not."""
    return TaskList.read(launch.store, TaskList.NAME).tasks


def _load_stage(stage: Stage, launch: Launch) -> list[Task]:
    """Loads the launch's plug-ins from the root, and returns the stage's tasks."""
    load_published(launch.record.plugins, launch.root)
    tasks = [task for task in tasks_of(launch) if stage.name in (None, task.stage)]
    if stage.trial:
        return [task for task in tasks if isinstance(task, TrialTask) and task.trial.run == stage.trial]
    return tasks


def trial_of(stage: Stage) -> TrialTask:
    """Returns the task of a stage that is one trial of a sweep."""
    (task,) = _load_stage(stage, stage.open())
    assert isinstance(task, TrialTask)
    return task


def is_done(stage: Stage) -> bool:
    launch = stage.open()
    return all(task.is_done(Registry(launch.root)) for task in _load_stage(stage, launch))


def _remaining(tasks: Iterable[Task], context: Context) -> Iterator[StagedTask]:
    """Yields the tasks that are not done, with each trial broken into its parts."""
    for task in tasks:
        if context.world.on_leader(functools.partial(task.is_done, context.registry)):
            continue
        context.stop_if_asked()
        if isinstance(task, TrialTask):
            yield from _remaining(trial_parts(task, context), context)
        else:
            yield task


@contextlib.contextmanager
def _running(task: StagedTask, context: Context, diverged: dict[str, str]) -> Iterator[None]:
    """Frees memory around a task, and notes a baseline that diverges so that the others can go on."""
    if not isinstance(task, JudgedTask):
        context.judges.clear()
    try:
        with keeping_freed_memory(context.world.device.type):
            yield
            if isinstance(task, TrainTask):
                # FSDP's modules refer to each other, and would hold their memory into the next task.
                gc.collect()
                torch.cuda.empty_cache()
    except DivergedError as error:
        if task.baseline is None:
            raise
        log.warning("The baseline %s failed, and the others go on: %s.", task.baseline, error)
        diverged[task.baseline] = str(error)
    except torch.OutOfMemoryError:
        raise DuoScaleError(
            "the GPU ran out of memory; run again with a lower --set resources.micro_batch=ROWS, or with "
            "--set resources.activation_checkpointing=true. Neither changes the experiment"
        ) from None
    context.watchdog.expect(None)


def _require_one_version(world: World) -> None:
    versions = world.gather(f"duo-scale {source_version()} with torch {torch.__version__}")
    if len(set(versions)) > 1:
        hosts = dict(zip(versions, world.hosts, strict=True))
        found = "; ".join(f"{host} has {version}" for version, host in hosts.items())
        raise UserError(f"the nodes differ: {found}. Install the same on each")


@functools.cache
def _import_training() -> "type[Training]":
    """Imports training late. FSDP and DCP take seconds to load, which a quick `sample` should not pay."""
    with collector_paused():
        # The optimiser would import it a moment later.
        import torch._dynamo  # noqa: F401

        from duo_scale.tasks.train import Training
    return Training
