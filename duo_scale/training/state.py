"""Everything that a step changes: the trained networks, their optimisers and the EMA."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from duo_scale.diffusion.noise import derive_seed
from duo_scale.methods.base import Batch
from duo_scale.models.network import Network
from duo_scale.models.parameters import WeightStream, move_parameters_to_meta
from duo_scale.training.layout import PlacedNetwork, WeightLayout
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Schedule
from duo_scale.training.sharded_optimizer import ShardedOptimizer

if TYPE_CHECKING:
    from duo_scale.config.training import Optimization


class TrainingLoss(Protocol):
    """What a step minimises: a method's objective, or a distiller's losses."""

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Any]:
        """The first result holds one weighted sum for each trained network, starting with the model's."""
        ...

    def describe(self, step: int) -> dict[str, float]: ...


def ema_decay(settings: Optimization, update: int) -> float:
    """Returns the EMA's decay, which is lower at first so that the starting weights are soon forgotten."""
    return min(settings.ema, (1 + update) / (10 + update))


class TrainedNetwork:
    """One network, the weights of it that are not frozen, and their optimiser."""

    def __init__(
        self, placed: PlacedNetwork, settings: Optimization, optimizer: Optimizer, layout: WeightLayout
    ) -> None:
        self.placed = placed
        self.weights = {name: weight for name, weight in placed.weights.items() if weight.requires_grad}
        self.shards = [placed.shards[name] for name in self.weights]
        self.optimizer = ShardedOptimizer(optimizer, placed, settings, layout)
        self._layout = layout
        self._clip_norm = settings.clip

    def tensors(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": weight.detach() for name, weight in self.weights.items()}
        return weights | self.optimizer.tensors()

    def gradients(self) -> list[Tensor]:
        """Returns this worker's shards of the gradient. A weight that the loss did not use gets zeros."""
        shards = []
        for weight in self.weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            shards.append(self._layout.shard_of(weight.grad))
        return shards

    def drop_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def apply_gradients(self, rate_factor: float) -> Tensor:
        """Clips the gradient and takes an optimiser step. Returns the norm before clipping."""
        self.placed.release()
        norm = self._layout.clip(self.gradients(), self._clip_norm)
        self.optimizer.step(rate_factor)
        self.drop_gradients()
        return norm


class TrainState:
    """The model, its EMA, and any auxiliary networks that a distiller trains beside it.

    The EMA is a network of its own, so it can be validated, or teach, as it stands. All the networks share
    the memory of the frozen weights. With `ema: 0`, the EMA shares that of all the model's weights.
    """

    def __init__(
        self,
        network: Network,
        settings: Optimization,
        optimizer: Optimizer,
        schedule: Schedule,
        layout: WeightLayout,
        seed: int,
        auxiliary: Sequence[str] = (),
    ) -> None:
        """Takes the network over. If it is on the meta device, `start_from` or a checkpoint must fill it."""
        self.step = 0
        self.layout = layout
        self._settings = settings
        self._schedule = schedule
        self._seed = seed

        given = {name: weight.detach() for name, weight in network.named_parameters() if not weight.is_meta}
        move_parameters_to_meta(network)
        self.model = network.train()
        self.auxiliary = {name: copy.deepcopy(network) for name in auxiliary}
        self.ema = copy.deepcopy(network).eval().requires_grad_(False)

        model = layout.place(network, {})
        self.frozen = {name: weight for name, weight in model.weights.items() if not weight.requires_grad}
        frozen_memory = {name: model.memory[name] for name in self.frozen}
        others = [layout.place(other, frozen_memory) for other in self.auxiliary.values()]
        self.trained = [TrainedNetwork(placed, settings, optimizer, layout) for placed in (model, *others)]
        self._average = layout.place(self.ema, frozen_memory if settings.ema else model.memory)
        self._averaged_names = list(self.trained[0].weights) if settings.ema else []
        self._average_shards = [self._average.shards[name] for name in self._averaged_names]
        if given:
            self.start_from(iter(given.items()))

    def start_from(self, weights: WeightStream) -> None:
        """Gives every network these weights. Only the first worker reads them."""
        model, *auxiliary = self.trained
        self.layout.fill(model.placed, weights, model.placed.weights)
        for trained in auxiliary:
            torch._foreach_copy_(trained.shards, model.shards)
        self.restart_average()
        self.resume_at(0)

    def fill_frozen(self, weights: WeightStream) -> None:
        self.layout.fill(self.trained[0].placed, weights, self.frozen)

    def restart_average(self) -> None:
        """Sets the EMA to the model's weights."""
        if self._average_shards:
            torch._foreach_copy_(self._average_shards, self.trained[0].shards)

    def tensors(self) -> dict[str, Tensor]:
        """Returns all that changes. Loading into these tensors in place, then `resume_at`, restores it."""
        model, *auxiliary = self.trained
        tensors = model.tensors()
        tensors |= {f"ema.{name}": self._average.weights[name].detach() for name in self._averaged_names}
        for prefix, trained in zip(self.auxiliary, auxiliary, strict=True):
            tensors |= {f"{prefix}-{name}": tensor for name, tensor in trained.tensors().items()}
        return tensors

    def rate_factor(self, step: int) -> float:
        """Returns the share of the full learning rate, for the update that follows `step` finished ones."""
        steps = self._settings.steps
        warmed_up = min(1.0, (step + 1) / max(1, self._settings.warmup))
        # Steps count on across the rounds of a distillation, and the schedule starts anew in each.
        return warmed_up * self._schedule.factor(step % steps / steps)

    @property
    def gradient_bytes(self) -> int:
        weights = [weight for trained in self.trained for weight in trained.weights.values()]
        return sum(weight.numel() * weight.element_size() for weight in weights)

    def make_optimizer_state(self) -> None:
        for trained in self.trained:
            trained.optimizer.make_state()

    def resume_at(self, step: int) -> None:
        self.step = step
        for trained in self.trained:
            trained.optimizer.resume_at(step)

    def is_finite(self) -> bool:
        shards = [shard for trained in self.trained for shard in trained.shards]
        is_finite_here = torch.stack([shard.isfinite().all() for shard in shards]).all()
        return all(self.layout.world.gather(bool(is_finite_here)))

    def update(self, objective: TrainingLoss, batches: Sequence[Batch]) -> Tensor:
        """Takes one optimiser step with every trained network.

        Returns this worker's share of each network's loss, and then each gradient's norm, on the device.
        """
        if self.frozen or not self._settings.ema:
            # What a validation has gathered would be a second copy of weights that are meant to have none.
            self._average.release()
        losses = self._accumulate_gradients(objective, batches, self._seed)
        rate_factor = self.rate_factor(self.step)
        norms = torch.stack([trained.apply_gradients(rate_factor) for trained in self.trained])
        self.step += 1
        self._average.release()
        if self._average_shards:
            decay = ema_decay(self._settings, self.step)
            torch._foreach_lerp_(self._average_shards, self.trained[0].shards, 1 - decay)
        return torch.cat([losses, norms.to(losses.dtype)])

    def peek_gradients(self, objective: TrainingLoss, batches: Sequence[Batch], draw: int) -> list[Tensor]:
        """Returns this worker's shards of a gradient that is not applied. Each `draw` has its own dropout."""
        self._accumulate_gradients(objective, batches, derive_seed(self._seed, "peek", draw))
        for trained in self.trained:
            trained.placed.release()
        gradients = self.trained[0].gradients()
        for trained in self.trained:
            trained.drop_gradients()
        return gradients

    def _accumulate_gradients(self, objective: TrainingLoss, batches: Sequence[Batch], seed: int) -> Tensor:
        losses = []
        for number, batch in enumerate(batches):
            for trained in self.trained:
                trained.placed.begin_micro_batch(is_last=number == len(batches) - 1)
            self._seed_dropout(seed, number)
            loss, _ = objective.loss(self.model, batch)
            # FSDP averages over workers, and the rows' weights already add up to one.
            (loss.sum() * self.layout.world.size).backward()
            losses.append(loss.detach().reshape(-1))
        return torch.stack(losses).sum(0)

    def _seed_dropout(self, seed: int, micro_batch: int) -> None:
        device = self.layout.world.device
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        generator.manual_seed(derive_seed(seed, "dropout", self.step, self.layout.world.rank, micro_batch))
