"""Muon (Jordan et al., 2024) for the matrices, and AdamW for the rest.

torch's own Muon takes one matrix at a time, always in bfloat16. That is slow on most CPUs, and costs a GPU's
host 15 launches a matrix.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from duo_scale.config.components import register, setting
from duo_scale.training.optimizers import AdamW, Group, Optimizer

if TYPE_CHECKING:
    from duo_scale.config.training import Optimization

# Five rounds of this odd polynomial bring all but the least singular values to between 0.7 and 1.2.
_QUINTIC = (3.4445, -4.775, 2.0315)
_ROUNDS = 5


def orthogonalized(matrices: Tensor) -> Tensor:
    """Keeps only the singular vectors of matrices [count, rows, columns], by Newton–Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    a, b, c = _QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class _BatchedMuon(torch.optim.Optimizer):
    """Updates all the matrices of one shape together."""

    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            nesterov = torch.stack(gradients).lerp_(torch.stack(momenta), group["momentum"]).flatten(2)
            updates = orthogonalized(nesterov).reshape(-1, *shape).contiguous().unbind()
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            rate = group["lr"] * group["scale"] * max(nesterov.shape[1:]) ** 0.5
            torch._foreach_add_(weights, updates, alpha=-rate)


@register("muon")
class Muon(Optimizer):
    """Uses Muon for the matrices, and AdamW for the rest."""

    elementwise = ("embeddings", "output", "vectors")

    # An update's root mean square, as a share of the rate. AdamW's is about 0.2, so one rate serves both.
    scale: float = setting(0.2, gt=0)
    momentum: float = setting(0.95, ge=0, lt=1)

    def build(
        self, groups: dict[Group, list[Tensor]], train: Optimization
    ) -> Sequence[torch.optim.Optimizer]:
        options = {"lr": train.lr, "weight_decay": train.weight_decay, **vars(self)}
        rest = AdamW().build({group: groups[group] for group in self.elementwise}, train)
        return [_BatchedMuon([{"params": groups["matrices"]}], options), *rest]

    def state_tensors(self, group: Group) -> int:
        return 1 if group == "matrices" else 2

    def flops(self, matrices: Sequence[Tensor]) -> int:
        sides = (sorted((len(matrix), matrix.shape[1:].numel())) for matrix in matrices)
        return sum(2 * _ROUNDS * short**2 * (2 * long + short) for short, long in sides)
