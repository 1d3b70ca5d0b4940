"""Times a step on one worker with FSDP and without, for the table in docs/performance.md.

Run it as `python -m tests.training.step_times`. The two take turns, and are timed in processor time.
"""

import statistics
import time

import torch

from duo_scale.backends.rendezvous import join_on_loopback
from duo_scale.recipes.components import build, method_of
from duo_scale.recipes.load import load_recipe
from duo_scale.runtime.hardware import Numerics, fastest_precision
from duo_scale.runtime.memory import keeping_freed_memory
from duo_scale.runtime.world import World
from duo_scale.sampling.base import Vocabulary
from duo_scale.training.batches import Share
from duo_scale.training.layout import Unsharded
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Constant
from duo_scale.training.sharding import Sharded
from duo_scale.training.state import TrainState

# The recipe, its vocabulary, the rows of a step, and the number of steps that are timed.
CASES = [("quickstart", 2048, 16, 100), ("owt", 50258, 1, 3)]


def step_seconds(world, numerics, name, vocabulary, rows, steps):
    """Returns each layout's times. Both start from the same weights, and take one step to warm up."""
    recipe = load_recipe(name)
    method = method_of(recipe, Vocabulary(vocabulary))
    optimizer = build(Optimizer, recipe.train.optimizer)
    states = {}
    for layout in (Sharded, Unsharded):
        torch.manual_seed(0)
        network = method.network()
        network.tune(numerics)
        states[layout] = TrainState(
            network, recipe.train, optimizer, Constant(), layout(world, numerics.dtype), seed=0
        )
    tokens = torch.randint(vocabulary, (rows, recipe.data.length))
    seconds = {layout: [] for layout in states}
    for step in range(steps + 1):
        batches = Share.of(rows, 0, 1, rows).split(tokens, 0, step, world.device)
        for layout, state in states.items():
            started = time.process_time()
            state.update(method, batches)
            seconds[layout].append(time.process_time() - started)
    return {layout: times[1:] for layout, times in seconds.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    join_on_loopback(torch.distributed.HashStore(), 0, 1, "cpu")
    world = World("cpu")
    precision = fastest_precision(world.device)
    with keeping_freed_memory("cpu"):
        for case in CASES:
            found = step_seconds(world, Numerics.choose(world.device, precision, "none"), *case)
            for layout, times in found.items():
                spread = f"{min(times):.4f} to {max(times):.4f}"
                print(case[0], precision, layout.__name__, f"{statistics.median(times):.4f} s ({spread})")
    torch.distributed.destroy_process_group()
