"""Optimisers, as a recipe chooses them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, get_args

import torch
from torch import Tensor

from duo_scale.config.components import Component, register
from duo_scale.models.network import Network
from duo_scale.models.parameters import parameters_of, tied_to_the_rest

if TYPE_CHECKING:
    from duo_scale.config.training import Optimization

Group = Literal["matrices", "embeddings", "output", "vectors"]
GROUPS: tuple[Group, ...] = get_args(Group)


def groups_of(network: Network) -> dict[str, Group]:
    """Returns the group of each parameter that is not frozen.

    Biases, norms and all else in a unit but its matrices are vectors. A tied output weight is an embedding.
    """
    output = set(network.output_layer.parameters()) - tied_to_the_rest(network, [network.output_layer])
    known: dict[Tensor, Group] = dict.fromkeys(parameters_of(network.units()), "vectors")
    known |= dict.fromkeys(network.matrices(), "matrices")
    known |= dict.fromkeys(output, "output")
    return {
        name: known.get(weight, "embeddings") if weight.dim() > 1 else "vectors"
        for name, weight in network.named_parameters()
        if weight.requires_grad
    }


class Optimizer(Component):
    """A way to update the weights, which a recipe chooses with `train.optimizer` or `distill.optimizer`."""

    role = "optimizer"
    # The groups in which each number's update depends on that number alone. A worker then gets only its shard
    # of them, which saves memory and time. It gets every other tensor whole.
    elementwise: ClassVar[tuple[Group, ...]] = ()

    @abstractmethod
    def build(
        self, groups: dict[Group, list[Tensor]], train: Optimization
    ) -> Sequence[torch.optim.Optimizer]:
        """Returns optimisers that cover all the groups. The warm-up and the schedule scale their rates."""

    def state_tensors(self, group: Group) -> int:
        """Returns how many tensors of a weight's size it keeps, for `plan`."""
        return 2

    def flops(self, matrices: Sequence[Tensor]) -> int:
        """Returns the FLOPs of the matrix products that every worker does in one update, for `plan`."""
        return 0


@register("adamw")
class AdamW(Optimizer):
    elementwise = GROUPS

    def build(
        self, groups: dict[Group, list[Tensor]], train: Optimization
    ) -> Sequence[torch.optim.Optimizer]:
        weights = [weight for group in groups.values() for weight in group]
        if not weights:
            return []
        return [
            torch.optim.AdamW(weights, train.lr, train.betas, weight_decay=train.weight_decay, fused=True)
        ]
