"""A network of 7B parameters on 8 GPUs, of which this process stands for the first."""

import pytest
import torch

from duo_scale.recipes.load import load_recipe
from duo_scale.registry.weights import in_order
from duo_scale.runtime.gpus import GPUS
from duo_scale.sizing import memory
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tasks.networks import empty_network, random_weights
from duo_scale.tools.bench.measure import isolated, peak_bytes
from duo_scale.tools.plan.fit import fit
from duo_scale.training.optimizers import AdamW
from duo_scale.training.schedules import Constant
from duo_scale.training.sharding import choose_layout
from duo_scale.training.state import TrainState
from tests.sizing.peaks import fake_world

CARD = GPUS["a100-40"]


def workload():
    recipe = load_recipe("owt", ["model={width: 4096, blocks: 32, heads: 32}"])
    return Workload(recipe, 50258, Layout(8, 8), usable_bytes=CARD.usable_bytes)


def test_every_stage_is_planned_within_40_gb():
    work = workload()
    plan = fit(work, CARD)
    assert 6.9e9 < work.parameters < 7.1e9 and memory.frees_gathered(work, distilling=False)
    assert [stage.stage for stage in plan.stages if stage.fits] == ["train", "distill", "evaluate", "sample"]
    assert plan.peak_bytes < 40e9


def build():
    """Takes the steps of a run's start. The shards that a GPU would hold are on the host here."""
    work = workload()
    with fake_world(work.layout) as world:
        layout = choose_layout(world, torch.bfloat16, memory.frees_gathered(work, distilling=False))
        state = TrainState(empty_network(work.method, 0), work.recipe.train, AdamW(), Constant(), layout, 0)
        state.start_from(in_order(random_weights(work.method, 0)))
        shards = [layout.shard_of(tensor) for tensor in state.tensors().values()]
        return {
            "peak": peak_bytes(),
            "shards": sum(shard.nbytes for shard in shards),
            "spread": float(layout.shard_of(state.ema.blocks[31].attn_out.weight).std()),
        }


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_is_built_within_16_gb_of_host_memory():
    """It needs 28 GB of room in the temporary folder."""
    found = isolated(build)
    assert found["shards"] == pytest.approx(memory.state_bytes(workload()) / 2, rel=1e-3)
    assert found["peak"] < 16e9
    # torch draws a linear layer's weights evenly between ±1/√width.
    assert found["spread"] == pytest.approx((3 * 4096) ** -0.5, rel=0.01)
