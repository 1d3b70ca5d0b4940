"""FSDP2 inside a node, and replication between nodes."""

import itertools
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from duo_scale.models.dit import Backbone


def mesh_shape(hosts: Sequence[str]) -> tuple[int, ...]:
    """(nodes, workers a node) where several nodes have as many workers each, and otherwise (workers,)."""
    sizes = [len(list(workers)) for _, workers in itertools.groupby(hosts)]
    if len(sizes) > 1 and len(set(sizes)) == 1 and sizes[0] > 1:
        return len(sizes), sizes[0]
    return (len(hosts),)


def build_mesh(device_type: str, hosts: Sequence[str]) -> DeviceMesh:
    shape = mesh_shape(hosts)
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def shard(network: Backbone, mesh: DeviceMesh, dtype: torch.dtype) -> FSDPModule:
    """A network of this size fits on a GPU, so it is gathered once a step and stays until `reshard`."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for part in network.mixed_precision_parts():
        fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    return fully_shard(network, mesh=mesh, reshard_after_forward=False)


def reshard(network: torch.nn.Module) -> None:
    """Drop gathered copies, which would otherwise be used again after the shards have changed."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
