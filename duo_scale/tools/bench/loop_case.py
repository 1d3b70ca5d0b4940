"""What a real run adds to the bare step: reading rows, logging and checkpoints.

The network is small enough for a step to last about as long as the paper's does on GPUs.
"""

import statistics
import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

import torch

from duo_scale.backends.rendezvous import join_on_loopback
from duo_scale.config.recipe import Recipe
from duo_scale.data.encoding import ProcessPool
from duo_scale.pipeline.artifacts import Artifacts
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.catalog import Registry
from duo_scale.runtime.memory import keeping_freed_memory
from duo_scale.runtime.progress import ignore_progress
from duo_scale.runtime.rates import seconds
from duo_scale.runtime.world import World
from duo_scale.storage.store import open_store
from duo_scale.tasks.context import Context
from duo_scale.tasks.specs import TrainTask
from duo_scale.tasks.train import Training
from duo_scale.tools.bench.measure import Figures, peak_bytes
from duo_scale.training.state import TrainState

_INTERVAL_STEPS = 50
_INTERVALS = 4
_SIZES = {
    "cpu": ["model={width: 128, blocks: 2, heads: 4}", "data.length=128", "train.batch=24"],
    "cuda": ["model={width: 768, blocks: 12, heads: 12}", "data.length=1024", "train.batch=64"],
}


class _Interval(NamedTuple):
    """The times of some steps of the run, and of as many bare steps."""

    seconds: float
    # The part of `seconds` that was spent inside `TrainState.update`.
    update_seconds: float
    bare_seconds: float


def loop(device_type: str) -> Figures:
    """Times intervals of a run in turn with as many bare steps. Each interval logs twice and saves once."""
    join_on_loopback(torch.distributed.HashStore(), 0, 1, device_type)
    world = World(device_type)
    recipe = _recipe(device_type)
    update = TrainState.update
    intervals: list[_Interval] = []
    started: float | None = None
    update_seconds = 0.0

    def time_bare_steps(state: TrainState, *arguments: Any) -> float:
        step = state.step
        taken = seconds(lambda: [update(state, *arguments) for _ in range(_INTERVAL_STEPS)], world.device)
        state.resume_at(step)
        return taken

    def timed_update(state: TrainState, *arguments: Any) -> torch.Tensor:
        nonlocal started, update_seconds
        # An interval ends just before the step whose checkpoint would be written during the bare steps.
        if (state.step + 1) % _INTERVAL_STEPS == 0:
            torch.get_device_module(world.device).synchronize(world.device)
            if started is not None:
                elapsed = time.perf_counter() - started
                intervals.append(_Interval(elapsed, update_seconds, time_bare_steps(state, *arguments)))
            started = time.perf_counter()
            update_seconds = 0.0
        before = time.perf_counter()
        loss = update(state, *arguments)
        update_seconds += time.perf_counter() - before
        return loss

    with tempfile.TemporaryDirectory(prefix="duo-scale-bench-") as scratch:
        registry = Registry(open_store(scratch))
        data = Artifacts(registry, ProcessPool(1), ignore_progress).splits(recipe, recipe.name)
        with mock.patch.object(TrainState, "update", timed_update), keeping_freed_memory(device_type):
            task = TrainTask(run=recipe.name, recipe=recipe, data=data)
            Training(task, Context(registry, world, ignore_progress, lambda: False)).run()
    overheads = [interval.seconds / interval.bare_seconds - 1 for interval in intervals]
    outside = [1 - interval.update_seconds / interval.seconds for interval in intervals]
    return {
        "overhead": statistics.median(overheads),
        "share_outside_the_step": statistics.median(outside),
        "bare_seconds": statistics.median(interval.bare_seconds for interval in intervals) / _INTERVAL_STEPS,
        "peak_bytes": peak_bytes(),
    }


def _recipe(device_type: str) -> Recipe:
    # One more interval comes first, to warm up.
    steps = _INTERVAL_STEPS * (_INTERVALS + 1) + 1
    cadence = {
        "log_every": _INTERVAL_STEPS // 2,
        "checkpoint_every": _INTERVAL_STEPS,
        "validate_every": steps,
        "validation_rows": 2,
    }
    changes = {"cadence": cadence, "train": {"steps": steps, "lr": 3e-4}}
    return load_recipe("demo", [changes, "resources.micro_batch=null", *_SIZES[device_type]])
