"""FSDP2 inside a node, and replication between nodes."""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from duo_scale.models.network import Network
from duo_scale.runtime.world import World, collective_timeout

_MESHES: weakref.WeakKeyDictionary[World, DeviceMesh] = weakref.WeakKeyDictionary()


def mesh_shape(hosts: Sequence[str]) -> tuple[int, ...]:
    """(nodes, workers a node) where several nodes have as many workers each, and otherwise (workers,)."""
    sizes = [len(list(workers)) for _, workers in itertools.groupby(hosts)]
    if len(sizes) > 1 and len(set(sizes)) == 1 and sizes[0] > 1:
        return len(sizes), sizes[0]
    return (len(hosts),)


def mesh_of(world: World) -> DeviceMesh:
    """One for all of a launch's runs, as each new mesh keeps communicators of its own on the GPU."""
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


def shard(network: Network, mesh: DeviceMesh, dtype: torch.dtype) -> FSDPModule:
    """A network of this size fits on a GPU, so it is gathered once a step and stays until `reshard`."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for group in network.fsdp_groups():
        fully_shard(group, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    return fully_shard(network, mesh=mesh, reshard_after_forward=False)


def sharded_modules(network: Network) -> list[FSDPModule]:
    """One module of each group."""
    modules = network, *(group[0] for group in network.fsdp_groups())
    return [module for module in modules if isinstance(module, FSDPModule)]


def local(tensor: Tensor | None) -> Tensor:
    """This worker's shard. `to_local` does the same through autograd, at many times the cost."""
    return cast(DTensor, tensor)._local_tensor


def gathered(tensors: Sequence[DTensor]) -> list[Tensor]:
    """Whole copies, in one collective. `full_tensor` takes one for each."""
    if not tensors:
        return []
    group = tensors[0].device_mesh.get_group("shard")
    # A shard is a stretch of rows, and the last ones may be short or empty.
    sizes = [-(-len(each) // group.size()) * each.shape[1:].numel() for each in tensors]
    shards = [local(each).flatten() for each in tensors]
    own = torch.cat([F.pad(each, (0, size - len(each))) for each, size in zip(shards, sizes, strict=True)])
    everyone = own.new_empty(group.size(), len(own))
    dist.all_gather(list(everyone), own, group)
    pieces = everyone.split(sizes, 1)
    return [
        piece.flatten()[: each.numel()].view(each.shape) for piece, each in zip(pieces, tensors, strict=True)
    ]


def own_rows(whole: Tensor, like: DTensor) -> Tensor:
    """A view of what this worker's shard holds."""
    group = like.device_mesh.get_group("shard")
    rows = -(-len(whole) // group.size())
    return whole[rows * group.rank() : rows * (group.rank() + 1)]
