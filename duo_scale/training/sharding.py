"""The layout of several workers: FSDP2 inside a node, and replication between nodes."""

import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from duo_scale.models.network import Network
from duo_scale.models.parameters import assign_parameters, gathered_groups
from duo_scale.runtime.world import World, collective_timeout
from duo_scale.training.layout import PlacedNetwork, Unsharded, WeightLayout

_MESHES: weakref.WeakKeyDictionary[World, DeviceMesh] = weakref.WeakKeyDictionary()


def mesh_shape(hosts: Sequence[str]) -> tuple[int, ...]:
    """Returns (nodes, workers a node) if several nodes have as many workers each, or else (workers,)."""
    sizes = [len(list(workers)) for _, workers in itertools.groupby(hosts)]
    if len(sizes) > 1 and len(set(sizes)) == 1 and sizes[0] > 1:
        return len(sizes), sizes[0]
    return (len(hosts),)


def mesh_of(world: World) -> DeviceMesh:
    """Returns the same mesh to all of a launch's runs, as each new one keeps communicators on the GPU."""
    if world not in _MESHES:
        _MESHES[world] = _new_mesh(world.device.type, mesh_shape(world.hosts))
    return _MESHES[world]


def _new_mesh(device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    """The groups are made here, as those of `init_device_mesh` would give up after NCCL's ten minutes."""
    if len(shape) == 1:
        everyone = cast(dist.ProcessGroup, dist.group.WORLD)
        return DeviceMesh.from_group(everyone, device_type, mesh_dim_names=("shard",))
    ranks = torch.arange(math.prod(shape), device="cpu").view(shape)
    across_nodes, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist(), timeout=collective_timeout())
    inside_node, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), timeout=collective_timeout())
    groups = [across_nodes, inside_node]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))


def choose_layout(world: World, dtype: torch.dtype, frees_gathered: bool = False) -> WeightLayout:
    return Unsharded(world, dtype) if world.size == 1 else Sharded(world, dtype, frees_gathered)


def release_gathered(network: Network) -> None:
    """Frees the embeddings, which a sharded network keeps gathered between calls. A whole one stays so."""
    if isinstance(network, FSDPModule):
        network.reshard()


class Sharded(WeightLayout):
    """Each worker of a node holds a stretch of every weight's rows. The last ones may be short or empty.

    Weights are gathered once a step and gradients reduced once. With `frees_gathered`, a group of blocks is
    gathered only while it runs, and its gradient is reduced in every micro-batch.
    """

    def __init__(self, world: World, dtype: torch.dtype, frees_gathered: bool = False) -> None:
        super().__init__(world, dtype)
        self.frees_gathered = frees_gathered
        self._mesh = mesh_of(world)
        self._group = self._mesh.get_group("shard")

    def place(self, network: Network, shared: Mapping[str, Tensor]) -> PlacedNetwork:
        modules = self._wrap(network)
        weights = dict(network.named_parameters())
        memory = {
            name: shared[name] if name in shared else self._padded_zeros(weight)
            for name, weight in weights.items()
        }
        shards = {name: memory[name][: len(self.shard_of(weight))] for name, weight in weights.items()}
        # FSDP would pad a copy of a short shard, which no other network could share. So it is given the
        # padded memory, and each parameter is narrowed afterwards.
        assign_parameters(network, {name: self.placed_like(weights[name], memory[name]) for name in weights})
        for name, weight in network.named_parameters():
            cast(DTensor, weight)._local_tensor = shards[name]
        return _FsdpNetwork(network, memory, shards, modules, self.frees_gathered)

    def _wrap(self, network: Network) -> list[FSDPModule]:
        """Applies FSDP, and returns one module of each of its groups."""
        policy = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        groups = gathered_groups(network)
        for group in groups:
            fully_shard(group, mesh=self._mesh, mp_policy=policy, reshard_after_forward=self.frees_gathered)
        root = fully_shard(network, mesh=self._mesh, reshard_after_forward=False)
        return [root, *(cast(FSDPModule, group[0]) for group in groups)]

    def _rows_a_shard(self, tensor: Tensor) -> int:
        return math.ceil(len(tensor) / self._group.size())

    def _padded_zeros(self, weight: Tensor) -> Tensor:
        shape = self._rows_a_shard(weight), *weight.shape[1:]
        return torch.zeros(shape, dtype=weight.dtype, device=self.world.device)

    def shard_of(self, tensor: Tensor) -> Tensor:
        # `to_local` does the same through autograd, at many times the cost.
        return cast(DTensor, tensor)._local_tensor

    def placed_like(self, weight: Tensor, shard: Tensor) -> Tensor:
        placements = cast(DTensor, weight).placements
        return DTensor.from_local(shard, self._mesh, placements, shape=weight.shape, stride=weight.stride())

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Takes one collective, where `full_tensor` would take one for each tensor."""
        if not tensors:
            return []
        sizes = [self._rows_a_shard(tensor) * tensor.shape[1:].numel() for tensor in tensors]
        shards = [self.shard_of(tensor).flatten() for tensor in tensors]
        padded = [F.pad(shard, (0, size - len(shard))) for shard, size in zip(shards, sizes, strict=True)]
        own = torch.cat(padded)
        everyone = own.new_empty(self._group.size(), len(own))
        dist.all_gather(list(everyone), own, self._group)
        return [
            piece.flatten()[: tensor.numel()].view(tensor.shape)
            for piece, tensor in zip(everyone.split(sizes, 1), tensors, strict=True)
        ]

    def own_rows(self, whole: Tensor) -> Tensor:
        rows = self._rows_a_shard(whole)
        return whole[rows * self._group.rank() : rows * (self._group.rank() + 1)]

    def _from_leader(self, whole: Tensor | None, weight: Tensor) -> Tensor:
        received = torch.empty(weight.shape, dtype=weight.dtype, device=self.world.device)
        if whole is not None:
            received.copy_(whole)
        dist.broadcast(received, src=0)
        return received

    def _sum_over_shards(self, value: Tensor) -> Tensor:
        dist.all_reduce(value, group=self._group)
        return value


class _FsdpNetwork(PlacedNetwork):
    def __init__(
        self,
        network: Network,
        memory: dict[str, Tensor],
        shards: dict[str, Tensor],
        modules: list[FSDPModule],
        frees_gathered: bool,
    ) -> None:
        super().__init__(network, memory, shards)
        self._modules = modules
        self._frees_gathered = frees_gathered

    def begin_micro_batch(self, is_last: bool) -> None:
        reduces = is_last or self._frees_gathered
        for module in self._modules:
            module.set_requires_gradient_sync(reduces, recurse=False)
            module.set_reshard_after_backward(reduces, recurse=False)

    def release(self) -> None:
        for module in self._modules:
            module.reshard()
