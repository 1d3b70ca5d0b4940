"""Runs any torch optimiser on any layout, with state that a checkpoint can hold and reshard."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from duo_scale.errors import UserError
from duo_scale.training.layout import PlacedNetwork, WeightLayout
from duo_scale.training.optimizers import GROUPS, Group, Optimizer, groups_of

if TYPE_CHECKING:
    from duo_scale.config.training import Optimization

# The count of updates is the run's step, so it is not stored.
_STEP = "step"
# A checkpoint has the weights under these two names, so state that is called the same is renamed.
_RENAMED_KEYS = {"model": "model_state", "ema": "ema_state"}


class ShardedOptimizer:
    """Element-wise updates work on plain shards, which skips DTensor's dispatch.

    The others work on the whole weight, which every worker updates alike and then takes its shard from.
    """

    @torch.no_grad()
    def __init__(
        self, optimizer: Optimizer, placed: PlacedNetwork, settings: Optimization, layout: WeightLayout
    ) -> None:
        groups = groups_of(placed.network)
        if not groups:
            raise UserError("every parameter of the network is frozen, so there is nothing to train")
        self._kind = optimizer.kind
        self._layout = layout
        self._has_state = False
        self._weights = {name: placed.weights[name] for name in groups}
        self._whole = {
            name: layout.gather([weight])[0]
            for name, weight in self._weights.items()
            if groups[name] not in optimizer.elementwise
        }
        # The tensors that the optimiser is given.
        self._held = {name: self._whole.get(name, placed.shards[name].detach()) for name in groups}
        self._shards = [placed.shards[name] for name in self._whole]
        self._own_rows = [layout.own_rows(whole) for whole in self._whole.values()]

        grouped: dict[Group, list[Tensor]] = {group: [] for group in GROUPS}
        for name, group in groups.items():
            grouped[group].append(self._held[name])
        self._optimizers = optimizer.build(grouped, settings)
        self._rates = [(options, options["lr"]) for part in self._optimizers for options in part.param_groups]
        covered = {weight for options, _ in self._rates for weight in options["params"]}
        for name, weight in self._held.items():
            if weight not in covered:
                raise UserError(f"the optimizer {self._kind} leaves out {name}, of the group {groups[name]}")

    @torch.no_grad()
    def step(self, rate_factor: float) -> None:
        gradients = {name: cast(Tensor, weight.grad) for name, weight in self._weights.items()}
        gathered = self._layout.gather([gradients.pop(name) for name in self._whole])
        for weight, gradient in zip(self._whole.values(), gathered, strict=True):
            weight.grad = gradient
        for name, gradient in gradients.items():
            self._held[name].grad = self._layout.shard_of(gradient)
        self._update(rate_factor)
        if self._whole:
            torch._foreach_copy_(self._shards, self._own_rows)

    def _update(self, rate_factor: float) -> None:
        options_before = None if self._has_state else self._options()
        for options, rate in self._rates:
            options["lr"] = rate * rate_factor
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if not self._has_state:
            # State that cannot be saved would otherwise show only at a checkpoint, or never.
            if self._options() != options_before:
                raise self._unsavable("something in its param_groups")
            self.tensors()
            self._has_state = True

    def _options(self) -> list[str]:
        return [repr({**options, "params": None, "lr": None}) for options, _ in self._rates]

    def _states(self) -> list[tuple[str, dict[str, Any]]]:
        return [
            (name, optimizer.state[weight])
            for optimizer in self._optimizers
            for name, weight in self._held.items()
            if weight in optimizer.state
        ]

    def tensors(self) -> dict[str, Tensor]:
        """Returns the state by name. Loading into these tensors in place restores it."""
        tensors = {}
        for name, state in self._states():
            for key, value in state.items():
                if key != _STEP and value is not None:
                    tensors[f"{_RENAMED_KEYS.get(key, key)}.{name}"] = self._as_stored(name, key, value)
        return tensors

    def _as_stored(self, name: str, key: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            raise self._unsavable(f"{key} as a {type(value).__name__}")
        if name in self._whole or not value.dim():
            return value
        if value.shape != self._held[name].shape:
            raise UserError(
                f"the optimizer {self._kind} is not element-wise: its {key} has a shape of its own"
            )
        return self._layout.placed_like(self._weights[name], value)

    def _unsavable(self, what: str) -> UserError:
        return UserError(
            f"the optimizer {self._kind} keeps {what}; a checkpoint holds only tensors in its `state`"
        )

    @torch.no_grad()
    def make_state(self) -> None:
        """Takes a step that a load will overwrite, as torch's optimisers make their state in their first."""
        for weight in self._held.values():
            weight.grad = torch.zeros_like(weight)
        self._update(0.0)

    @torch.no_grad()
    def resume_at(self, step: int) -> None:
        """Catches up with weights that were set from outside, and sets the count of updates."""
        for name, whole in self._whole.items():
            whole.copy_(self._layout.gather([self._weights[name]])[0])
        for _, state in self._states():
            if isinstance(state.get(_STEP), Tensor):
                state[_STEP].fill_(step)
            elif _STEP in state:
                state[_STEP] = step
