"""Everything that a step changes: the trained networks, their optimisers and the EMA."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from duo_scale.diffusion.noise import derive_seed
from duo_scale.methods.base import Batch
from duo_scale.models.network import Network
from duo_scale.runtime.world import World
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Schedule
from duo_scale.training.sharded_optimizer import ShardedOptimizer
from duo_scale.training.sharding import local, mesh_of, shard, sharded_modules

if TYPE_CHECKING:
    from duo_scale.config.training import Optimization


class TrainingLoss(Protocol):
    """What a step minimises: a method's objective, or a distiller's losses."""

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, Any]:
        """The first result holds one weighted sum for each trained network, starting with the model's."""
        ...

    def describe(self, step: int) -> dict[str, float]: ...


def ema_decay(settings: Optimization, update: int) -> float:
    return min(settings.ema, (1 + update) / (10 + update))


class TrainedNetwork:
    """One sharded network and its optimiser."""

    def __init__(
        self, network: Network, settings: Optimization, optimizer: Optimizer, world: World, dtype: torch.dtype
    ) -> None:
        mesh = mesh_of(world)
        self.network = network.train()
        shard(network, mesh, dtype)
        self._modules = sharded_modules(network)
        self._shard_group = mesh.get_group("shard")
        self._clip_norm = settings.clip
        self.weights = dict(network.named_parameters())
        self.shards = [local(weight).detach() for weight in self.weights.values()]
        self._trainable = [weight for weight in self.weights.values() if weight.requires_grad]
        self.optimizer = ShardedOptimizer(optimizer, network, settings)

    def tensors(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": weight.detach() for name, weight in self.weights.items()}
        return weights | self.optimizer.tensors()

    def begin_micro_batch(self, is_last: bool) -> None:
        """Weights stay gathered, and gradients unreduced, until the step's last micro-batch."""
        for module in self._modules:
            module.set_requires_gradient_sync(is_last, recurse=False)
            module.set_reshard_after_backward(is_last, recurse=False)

    def gradients(self) -> list[Tensor]:
        """Returns this worker's shards of the gradient. A weight that the loss did not use gets zeros."""
        for weight in self._trainable:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return [local(weight.grad) for weight in self._trainable]

    def drop_gradients(self) -> None:
        for weight in self._trainable:
            weight.grad = None

    def squared_norm(self, shards: list[Tensor]) -> Tensor:
        """Returns the squared norm of the whole tensors of these shards. Every worker must call it."""
        squared = torch.nn.utils.get_total_norm(shards, foreach=True).square()
        torch.distributed.all_reduce(squared, group=self._shard_group)
        return squared

    def apply_gradients(self, rate_factor: float) -> Tensor:
        """Clips the gradient and takes an optimiser step. Returns the norm before clipping."""
        # A network that was called with no backward pass after it is still gathered, and would go stale.
        for module in self._modules:
            module.reshard()
        gradients = self.gradients()
        norm = self.squared_norm(gradients).sqrt()
        torch._foreach_mul_(gradients, (self._clip_norm / (norm + 1e-6)).clamp(max=1))
        self.optimizer.step(rate_factor)
        self.drop_gradients()
        return norm


class TrainState:
    """The model, its EMA, and any auxiliary networks that a distiller trains beside it.

    The EMA is a sharded network of its own, so it can be validated, or teach, as it stands.
    """

    def __init__(
        self,
        network: Network,
        settings: Optimization,
        optimizer: Optimizer,
        schedule: Schedule,
        world: World,
        dtype: torch.dtype,
        seed: int,
        auxiliary: Mapping[str, Network] | None = None,
    ) -> None:
        self.step = 0
        self.model = network
        self.auxiliary = dict(auxiliary or {})
        self._settings = settings
        self._schedule = schedule
        self._world = world
        self._seed = seed

        self.ema = copy.deepcopy(network).eval().requires_grad_(False)
        shard(self.ema, mesh_of(world), dtype)
        self._ema_modules = sharded_modules(self.ema)
        self._averages = dict(self.ema.named_parameters())
        self._average_shards = [local(average).detach() for average in self._averages.values()]

        self.trained = [
            TrainedNetwork(each, settings, optimizer, world, dtype)
            for each in (network, *self.auxiliary.values())
        ]

    def tensors(self) -> dict[str, Tensor]:
        """Returns what a checkpoint holds. Loading into these in place, then `resume_at`, restores it."""
        model, *auxiliary = self.trained
        tensors = model.tensors() | {f"ema.{name}": each.detach() for name, each in self._averages.items()}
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
        return all(self._world.gather(bool(is_finite_here)))

    def update(self, objective: TrainingLoss, batches: Sequence[Batch]) -> Tensor:
        """Takes one optimiser step with every trained network.

        Returns this worker's share of each network's loss, and then each gradient's norm, on the device.
        """
        losses = self._accumulate_gradients(objective, batches, self._seed)
        rate_factor = self.rate_factor(self.step)
        norms = torch.stack([trained.apply_gradients(rate_factor) for trained in self.trained])
        self.step += 1
        # Gathered copies would otherwise be used again after the shards have changed.
        for module in self._ema_modules:
            module.reshard()
        torch._foreach_lerp_(
            self._average_shards, self.trained[0].shards, 1 - ema_decay(self._settings, self.step)
        )
        return torch.cat([losses, norms.to(losses.dtype)])

    def peek_gradients(self, objective: TrainingLoss, batches: Sequence[Batch], draw: int) -> list[Tensor]:
        """Returns this worker's shards of a gradient that is not applied. Each `draw` has its own dropout."""
        self._accumulate_gradients(objective, batches, derive_seed(self._seed, "peek", draw))
        gradients = self.trained[0].gradients()
        for trained in self.trained:
            trained.drop_gradients()
        return gradients

    def squared_norm(self, shards: list[Tensor]) -> Tensor:
        return self.trained[0].squared_norm(shards)

    def _accumulate_gradients(self, objective: TrainingLoss, batches: Sequence[Batch], seed: int) -> Tensor:
        losses = []
        for number, batch in enumerate(batches):
            for trained in self.trained:
                trained.begin_micro_batch(is_last=number == len(batches) - 1)
            self._seed_dropout(seed, number)
            loss, _ = objective.loss(self.model, batch)
            # FSDP averages over workers, and the rows' weights already add up to one.
            (loss.sum() * self._world.size).backward()
            losses.append(loss.detach().reshape(-1))
        return torch.stack(losses).sum(0)

    def _seed_dropout(self, seed: int, micro_batch: int) -> None:
        device = self._world.device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(derive_seed(seed, "dropout", self.step, self._world.rank, micro_batch))
