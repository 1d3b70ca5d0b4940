"""The host's time for a step on one of 64 ranks, without the blocks' own launches.

The network has as many parameter tensors and FSDP groups as the paper's, but tiny ones. The other ranks are
those of torch's fake process group. So next to nothing is computed or sent.
"""

import functools
import statistics
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from duo_scale.methods.duo import Duo
from duo_scale.models.dit import DiT, DiTShape
from duo_scale.runtime.rates import seconds
from duo_scale.runtime.world import World
from duo_scale.sampling.base import Vocabulary
from duo_scale.tools.bench.measure import Figures
from duo_scale.tools.bench.setup import CURRICULUM, OPTIMIZATION
from duo_scale.training.batches import Share
from duo_scale.training.optimizers import AdamW
from duo_scale.training.schedules import Constant
from duo_scale.training.sharding import Sharded
from duo_scale.training.state import TrainState

_RANKS = 64
_RANKS_A_NODE = 8
_BATCH = 512
_LENGTH = 4
_VOCABULARY = 256
_STEPS = 200


class _Skipped(torch.autograd.Function):
    """Stands in for a block: it only hands each input a gradient."""

    @staticmethod
    def forward(context: Any, stream: Tensor, *others: Tensor) -> Tensor:
        context.others = others
        return stream.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *map(torch.zeros_like, context.others)


def _skip(places: list[tuple[dict[str, Any], str]], stream: Tensor, time: Tensor, *_: object) -> Tensor:
    return _Skipped.apply(stream, time, *(parameters[name] for parameters, name in places))


class _Miniature(DiT):
    """A tiny network whose blocks compute nothing, in the FSDP groups of the paper's."""

    def __init__(self) -> None:
        super().__init__(DiTShape(width=8, heads=2, time_width=8), _VOCABULARY)
        for block in self.blocks:
            # FSDP swaps the parameters in these dictionaries.
            owners = [module._parameters for module in block.modules()]
            places = [(owner, name) for owner in owners for name in owner if owner[name] is not None]
            block.forward = functools.partial(_skip, places)

    def fsdp_groups(self) -> list[list[nn.Module]]:
        with torch.device("meta"):
            papers = DiT(DiTShape(), _VOCABULARY)
        names = {module: name for name, module in papers.named_modules()}
        return [[self.get_submodule(names[module]) for module in group] for group in papers.fsdp_groups()]


def host_time() -> Figures:
    """Returns the median time of a step, and the number of collectives in one."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.set_num_threads(1)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=_RANKS)
    world = World("cpu", alone=True)
    world.size = _RANKS
    world.hosts = [str(rank // _RANKS_A_NODE) for rank in range(_RANKS)]
    # torch warns that a fake group has no time-out.
    with warnings.catch_warnings(action="ignore"):
        layout = Sharded(world, torch.bfloat16)
        state = TrainState(_Miniature(), OPTIMIZATION, AdamW(), Constant(), layout, seed=0)
    method = Duo(curriculum=CURRICULUM, vocabulary=Vocabulary(_VOCABULARY))
    share = Share.of(_BATCH, 0, _RANKS, _BATCH)
    rows = torch.zeros(len(share.slots), _LENGTH, dtype=torch.long)

    def step() -> None:
        state.update(method, share.split(rows, 0, state.step, world.device))

    times = [seconds(step, world.device) for _ in range(_STEPS)]
    with torch.autograd.profiler.profile() as profile:
        step()
    torch.distributed.destroy_process_group()
    collectives = sum(event.name.startswith("c10d::") for event in profile.function_events)
    return {"seconds": statistics.median(times), "collectives": collectives}
