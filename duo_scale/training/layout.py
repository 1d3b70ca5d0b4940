"""How weights are laid out over the workers: the interface, and the layout of a single worker."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from duo_scale.errors import UserError
from duo_scale.models.network import Network
from duo_scale.models.parameters import WeightStream, assign_parameters, gathered_groups, parameters_of
from duo_scale.runtime.world import World


class PlacedNetwork(ABC):
    """A network whose weights a layout holds. Calling it gathers them, in the run's precision."""

    def __init__(self, network: Network, memory: dict[str, Tensor], shards: dict[str, Tensor]) -> None:
        self.network = network
        # The parameters that an optimiser updates and a checkpoint holds, whatever is gathered at the time.
        self.weights = dict(network.named_parameters())
        # This worker's rows of each weight, and the memory that they lie in, which may have padding too.
        self.shards = shards
        self.memory = memory

    @abstractmethod
    def begin_micro_batch(self, is_last: bool) -> None:
        """After the last micro-batch's backward pass, each weight's `grad` is that of the whole batch."""

    @abstractmethod
    def release(self) -> None:
        """Frees what was gathered. It would otherwise be used again after the weights have changed."""


class WeightLayout(ABC):
    """Places, gathers and reduces weights. Every worker must make the same calls, in the same order."""

    # Whether each call of a network gathers its weights anew, and so needs every worker to take part.
    frees_gathered = False

    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self.world = world
        self.dtype = dtype

    @abstractmethod
    def place(self, network: Network, shared: Mapping[str, Tensor]) -> PlacedNetwork:
        """Gives zeros to parameters that are on the meta device, or another network's `memory` by name."""

    @abstractmethod
    def shard_of(self, tensor: Tensor) -> Tensor:
        """Returns this worker's rows of a placed weight, or of its gradient."""

    @abstractmethod
    def placed_like(self, weight: Tensor, shard: Tensor) -> Tensor:
        """Returns the tensor that is laid out as `weight` is, and of which this worker holds `shard`."""

    @abstractmethod
    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns placed tensors whole. They are copies only if they were sharded."""

    @abstractmethod
    def own_rows(self, whole: Tensor) -> Tensor:
        """Returns a view of the rows that this worker holds."""

    @abstractmethod
    def _from_leader(self, whole: Tensor | None, weight: Tensor) -> Tensor:
        """Gives every worker the value for `weight` that only the first one has."""

    @abstractmethod
    def _sum_over_shards(self, value: Tensor) -> Tensor: ...

    def place_for_inference(self, network: Network) -> PlacedNetwork:
        """Places an empty network that never trains, with its blocks in the precision that they run in."""
        in_groups = set(parameters_of([module for group in gathered_groups(network) for module in group]))
        weights = {
            name: weight.to(self.dtype) if weight in in_groups and weight.is_floating_point() else weight
            for name, weight in network.named_parameters()
        }
        assign_parameters(network, weights)
        return self.place(network.eval().requires_grad_(False), {})

    def squared_norm(self, shards: list[Tensor]) -> Tensor:
        """Returns the squared norm of the whole tensors that these shards belong to."""
        return self._sum_over_shards(torch.nn.utils.get_total_norm(shards, foreach=True).square())

    def clip(self, gradients: list[Tensor], most: float) -> Tensor:
        """Scales the shards of a gradient down to a norm of `most`, and returns the norm before that."""
        norm = self.squared_norm(gradients).sqrt()
        torch._foreach_mul_(gradients, (most / (norm + 1e-6)).clamp(max=1))
        return norm

    @torch.no_grad()
    def fill(self, placed: PlacedNetwork, values: WeightStream, names: Collection[str]) -> None:
        """Sets the named weights, a tensor at a time. Only the first worker reads `values`."""
        missing = {name: placed.weights[name].shape for name in names}
        whole: Tensor | None = None

        def read_next() -> str:
            nonlocal whole
            for name, whole in values:
                if missing.get(name) == whole.shape:
                    return name
            raise UserError(f"the weights to start from do not fit the network: {min(missing)} differs")

        while missing:
            name = self.world.on_leader(read_next)
            placed.shards[name].copy_(self.own_rows(self._from_leader(whole, placed.weights[name])))
            del missing[name]


class Unsharded(WeightLayout):
    """A single worker holds plain tensors. Its arithmetic is that of FSDP's mixed precision."""

    def place(self, network: Network, shared: Mapping[str, Tensor]) -> PlacedNetwork:
        device = self.world.device
        memory = {
            name: shared[name] if name in shared else torch.zeros_like(weight, device=device)
            for name, weight in network.named_parameters()
        }
        assign_parameters(network, memory)
        return _CastNetwork(network.to(device), memory, self.dtype)

    def shard_of(self, tensor: Tensor) -> Tensor:
        return tensor

    def placed_like(self, weight: Tensor, shard: Tensor) -> Tensor:
        return shard

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach() for tensor in tensors]

    def own_rows(self, whole: Tensor) -> Tensor:
        return whole

    def _from_leader(self, whole: Tensor | None, weight: Tensor) -> Tensor:
        assert whole is not None
        return whole

    def _sum_over_shards(self, value: Tensor) -> Tensor:
        return value


class _CastNetwork(PlacedNetwork):
    """From a call until `release`, the blocks hold copies of their weights in the run's precision."""

    def __init__(self, network: Network, memory: dict[str, Tensor], dtype: torch.dtype) -> None:
        super().__init__(network, memory, shards=memory)
        self._dtype = dtype
        self._is_cast = False
        members = [module for group in gathered_groups(network) for module in group]
        self._to_cast = [
            weight
            for weight in parameters_of(members)
            if weight.is_floating_point() and weight.dtype != dtype
        ]
        to_cast = set(self._to_cast)
        self._attributes = [
            (module, name, weight)
            for module in network.modules()
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if weight in to_cast
        ]
        if to_cast:
            network.register_forward_pre_hook(lambda *_: self._cast(), prepend=True)

    def _cast(self) -> None:
        if self._is_cast:
            return
        copies = {}
        for weight in self._to_cast:
            copies[weight] = nn.Parameter(weight.detach().to(self._dtype), weight.requires_grad)
            if weight.requires_grad:
                copies[weight].register_post_accumulate_grad_hook(functools.partial(_add_gradient, weight))
        for module, name, weight in self._attributes:
            setattr(module, name, copies[weight])
        self._is_cast = True

    def begin_micro_batch(self, is_last: bool) -> None:
        """Does nothing, as gradients are added up as soon as they are made."""

    def release(self) -> None:
        if self._is_cast:
            for module, name, weight in self._attributes:
                setattr(module, name, weight)
            self._is_cast = False


def _add_gradient(weight: Tensor, copy: Tensor) -> None:
    """Moves a copy's gradient to its weight, so that micro-batches add up in float32."""
    assert copy.grad is not None
    if weight.grad is None:
        weight.grad = copy.grad.to(weight.dtype)
    else:
        weight.grad += copy.grad
    copy.grad = None
