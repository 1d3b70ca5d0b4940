"""What a real run adds to the bare step: reading rows, logging and checkpoints.

The network is small enough for a step to last about as long as the paper's does on GPUs.
"""

import itertools
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import torch

from duo_scale.backends.rendezvous import join_on_loopback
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

_SPELL, _SPELLS = 50, 4
_SIZES = {
    "cpu": ["model={width: 128, blocks: 2, heads: 4}", "data.length=128", "train.batch=24"],
    "cuda": ["model={width: 768, blocks: 12, heads: 12}", "data.length=1024", "train.batch=64"],
}


def loop(device_type: str) -> Figures:
    """Spells of the run alternate with as many bare steps. Each spell logs twice and saves a checkpoint."""
    join_on_loopback(torch.distributed.HashStore(), 0, 1, device_type)
    world, steps = World(device_type), _SPELL * (_SPELLS + 1) + 1
    cadence = {
        "log_every": _SPELL // 2,
        "checkpoint_every": _SPELL,
        "validate_every": steps,
        "validation_rows": 2,
    }
    changes: list[Any] = [
        {"cadence": cadence, "train": {"steps": steps, "lr": 3e-4}},
        "resources.micro_batch=null",
    ]
    recipe = load_recipe("demo", [*changes, *_SIZES[device_type]])
    update, in_loop, bare, started, inside = TrainState.update, [], [], 0.0, [0.0]

    def watched(state: TrainState, *arguments: Any) -> torch.Tensor:
        nonlocal started
        # A spell ends just before the step whose checkpoint would otherwise be written beside the bare ones.
        if state.step % _SPELL == _SPELL - 1:
            seconds(lambda: None, world.device)
            if started:
                in_loop.append((time.perf_counter() - started, inside[0]))
                step = state.step
                repeats = itertools.repeat(arguments, _SPELL)
                bare.append(seconds(lambda: [update(state, *each) for each in repeats], world.device))
                state.resume_at(step)
            started, inside[0] = time.perf_counter(), 0.0
        before, result = time.perf_counter(), update(state, *arguments)
        inside[0] += time.perf_counter() - before
        return result

    with tempfile.TemporaryDirectory(prefix="duo-scale-bench-") as scratch:
        registry = Registry(open_store(scratch))
        data = Artifacts(registry, ProcessPool(1), ignore_progress).splits(recipe, recipe.name)
        with mock.patch.object(TrainState, "update", watched), keeping_freed_memory(device_type):
            task = TrainTask(run=recipe.name, recipe=recipe, data=data)
            Training(task, Context(registry, world, ignore_progress, lambda: False)).run()
    return {
        "overhead": statistics.median(
            whole / alone - 1 for (whole, _), alone in zip(in_loop, bare, strict=True)
        ),
        "share_outside_the_step": statistics.median(1 - stepping / whole for whole, stepping in in_loop),
        "bare_seconds": statistics.median(bare) / _SPELL,
        "peak_bytes": peak_bytes(),
    }
