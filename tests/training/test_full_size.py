"""The paper's network and recipe, without the gigabytes of checkpoints that a whole run would write."""

import math

import numpy as np
import pytest
import torch

from duo_scale.backends.rendezvous import join_on_loopback
from duo_scale.methods.distiller import DistillationLoss
from duo_scale.recipes.components import distiller_of, method_of
from duo_scale.recipes.load import load_recipe
from duo_scale.runtime.world import World
from duo_scale.sampling.base import Vocabulary
from duo_scale.training.batches import Share
from duo_scale.training.optimizers import AdamW
from duo_scale.training.schedules import Constant
from duo_scale.training.sharding import choose_layout
from duo_scale.training.state import TrainState
from tests.oracles import GPT2


@pytest.fixture
def world():
    join_on_loopback(torch.distributed.HashStore(), 0, 1, "cpu")
    yield World("cpu")
    torch.distributed.destroy_process_group()


def sums(state):
    return {
        name: each.view(torch.int32).sum(dtype=torch.int32).item() for name, each in state.tensors().items()
    }


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_papers_network_takes_curriculum_and_distillation_steps_at_length_1024(world):
    recipe = load_recipe("owt", ["train.warmup=0"])
    torch.manual_seed(0)
    curriculum = method_of(recipe, Vocabulary(GPT2))
    network = curriculum.network()
    assert sum(each.numel() for each in network.parameters()) == 169_627_218
    # The layers that start at zero would keep the first step's gradient from all the others.
    for parameter in network.parameters():
        if not parameter.any():
            torch.nn.init.uniform_(parameter, -0.02, 0.02)
    state = TrainState(network, recipe.train, AdamW(), Constant(), choose_layout(world, torch.float32), 0)
    assert curriculum.describe(0)["tau"] == 0.001

    rows, before = np.random.default_rng(0).integers(GPT2, size=(1, 1024)), sums(state)
    for objective in (curriculum, DistillationLoss(distiller_of(recipe, curriculum), state.ema)):
        batches = Share.of(1, 0, 1, 1).split(rows, 0, state.step, world.device)
        loss, norm = state.update(objective, batches).tolist()
        assert 0 < loss < math.inf and 0 < norm < math.inf
        after = sums(state)
        assert [name for name in before if before[name] == after[name]] == []
        before = after
