"""The CPU allocator's peak while the real code runs, to hold the memory estimate against.

`python -m tests.sizing.peaks [CASE...]` prints the table of docs/performance.md, at the paper's size.
"""

import contextlib
import gc
import sys
from collections import Counter

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from duo_scale.config.recipe import Sampling
from duo_scale.diffusion.noise import Noise
from duo_scale.methods.base import Batch
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.methods.udlm import UniformBound
from duo_scale.recipes.load import load_recipe
from duo_scale.runtime.hardware import Numerics
from duo_scale.runtime.world import World
from duo_scale.sizing import memory
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tasks.drawing import sample_batch
from duo_scale.tasks.networks import meta_network
from duo_scale.training.batches import Share
from duo_scale.training.optimizers import AdamW
from duo_scale.training.schedules import Constant
from duo_scale.training.sharding import choose_layout, release_gathered
from duo_scale.training.state import TrainState

CPU = torch.device("cpu")


@contextlib.contextmanager
def fake_world(layout, rank=0):
    """One rank of `layout`. Its collectives allocate as real ones do, and reach nobody."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.workers)
    try:
        world = World("cpu", alone=True)
        world.rank, world.size = rank, layout.workers
        world.hosts = [f"node{each // layout.gpus_per_node}" for each in range(layout.workers)]
        yield world
    finally:
        dist.destroy_process_group()


def allocator_peak(set_up):
    """The most bytes held while the function that `set_up` returns is running, those of `set_up` included."""
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        action = set_up()
        with torch.autograd.profiler.record_function("measured"):
            action()
        # Freed while the profiler looks on, or it would carry their sizes into the next measurement.
        del action
        gc.collect()
    events = profile.kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == "measured")
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    held, total, peak = Counter(), 0, 0
    for time, size in sorted(changes, key=lambda change: change[0]):
        # The profiler also reports the end of a tensor that lies where one of an earlier measurement did.
        if size > 0 or held[-size]:
            held[abs(size)] += 1 if size > 0 else -1
            total += size
            peak = max(peak, total) if time >= start else 0
    return peak


def numerics(work):
    return Numerics.choose(CPU, work.precision, work.recipe.resources.compile)


def frozen_network(work):
    network = work.method.network()
    return network.for_inference(network.state_dict(), CPU, numerics(work))


def frozen_teacher(work, layout):
    if not layout.frees_gathered:
        return frozen_network(work)
    network = meta_network(work.method)
    network.tune(numerics(work))
    return layout.place_for_inference(network).network


def training(work, world, share, distilling):
    recipe = work.recipe
    network = work.method.network()
    network.tune(numerics(work), recipe.resources.activation_checkpointing)
    layout = choose_layout(world, numerics(work).dtype, memory.frees_gathered(work, distilling))
    auxiliary = work.distiller.auxiliary_networks if distilling else ()
    state = TrainState(network, work.settings(distilling), AdamW(), Constant(), layout, 0, auxiliary)
    state.make_optimizer_state()
    objective = work.method
    validated = [state.ema]
    if distilling:
        # The first teacher scores the student's samples, and stays for the whole round.
        validated.append(frozen_teacher(work, layout))
        teacher = frozen_teacher(work, layout) if work.has_frozen_teacher(True) else state.ema
        objective = DistillationLoss(work.distiller, teacher, state.auxiliary)
    rows = np.random.default_rng(0).integers(work.vocabulary, size=(len(share.slots), work.length))
    batches = share.split(rows, 0, 0, CPU)
    with torch.no_grad():
        # As a validation does, this leaves them gathered.
        for network in validated:
            work.method.bound("paper").loss(network, Share.of(1, 0, 1, 1).split(rows[:1, :4], 0, 0, CPU)[0])

    for first_teacher in validated[1:]:
        release_gathered(first_teacher)

    def step(held=validated):
        return state.update(objective, batches)

    return step


def sampling(work, rows, steps=1):
    network = frozen_network(work)
    batch = sample_batch(work.method, Sampling(steps=steps, count=rows), torch.arange(rows), work.length)
    return lambda: list(work.method.sampler().sample(network, batch))


def scoring(work, rows):
    network, time = frozen_network(work), torch.full((rows,), 0.5, dtype=torch.float64)
    tokens = torch.zeros(rows, work.length, dtype=torch.long)
    batch = Batch(tokens, time, Noise.for_rows(torch.arange(rows), 0), torch.ones_like(time))
    return torch.no_grad()(lambda: UniformBound("strict").loss(network, batch))


def estimated_and_measured(stage, work, rows, micro_batches=1):
    if stage == "sample":
        return memory.sampling(work, rows).total, allocator_peak(lambda: sampling(work, rows))
    if stage == "evaluate":
        return memory.scoring(work, rows).total, allocator_peak(lambda: scoring(work, rows))
    workers, distilling = work.layout.workers, stage == "distill"
    share = Share.of(rows * micro_batches * workers, 0, workers, rows)
    with fake_world(work.layout) as world:
        measured = allocator_peak(lambda: training(work, world, share, distilling))
    return memory.training(work, rows, micro_batches, distilling).total, measured


# Stage, workers, rows, micro-batches, and changes to the OpenWebText recipe.
FULL_SIZE = {
    "train": ("train", 8, 2, 2, []),
    "train-alone": ("train", 1, 1, 1, []),
    "train-checkpointed": ("train", 64, 2, 1, ["resources.activation_checkpointing=true"]),
    "train-dense": ("train", 8, 1, 1, ["objective.curriculum.tau=0.1"]),
    "train-compiled": ("train", 8, 2, 1, ["resources.compile=all"]),
    "distill": ("distill", 8, 1, 1, []),
    "evaluate": ("evaluate", 1, 1, 1, []),
    "sample": ("sample", 1, 1, 1, []),
    # Most CPUs take minutes over a row in bfloat16.
    "evaluate-bfloat16": ("evaluate", 1, 1, 1, ["resources.precision=bfloat16"]),
    "sample-bfloat16": ("sample", 1, 1, 1, ["resources.precision=bfloat16"]),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or FULL_SIZE:
        stage, workers, rows, micro_batches, changes = FULL_SIZE[name]
        recipe = load_recipe("owt", ["resources.compile=none", *changes])
        work = Workload(recipe, 50258, Layout(workers, 8), "cpu")
        estimate, peak = estimated_and_measured(stage, work, rows, micro_batches)
        print(f"{name:20}{estimate / 1e9:.3f} GB estimated  {peak / 1e9:.3f} measured  {estimate / peak:.3f}")
