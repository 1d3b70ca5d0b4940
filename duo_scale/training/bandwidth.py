"""How fast the workers can add up their gradients, measured as a run starts."""

import functools
import logging
import weakref

import torch
import torch.distributed as dist

from duo_scale.runtime.rates import seconds
from duo_scale.runtime.world import World
from duo_scale.training.sharding import mesh_of

log = logging.getLogger(__name__)

# Large enough to fill any link, and small beside a GPU's memory.
_MOST_BYTES = 2**28
_REPEATS = 3
# A step's arithmetic runs at about this share of the peak rate.
_UTILISATION = 0.3
_MEASURED: weakref.WeakSet[World] = weakref.WeakSet()


def all_reduce_seconds(world: World, gradient_bytes: int) -> float:
    """Times the reduction of a step's gradients: whole inside a node, and as shards between nodes."""
    total = 0.0
    size = gradient_bytes
    for group in reversed(mesh_of(world).get_all_groups()):
        values = torch.zeros(max(1, min(size, _MOST_BYTES) // 4), device=world.device)
        reduce = functools.partial(dist.all_reduce, values, group=group)
        # The first one also makes the connections.
        times = [seconds(reduce, world.device) for _ in range(_REPEATS + 1)]
        total += min(times[1:]) * size / values.nbytes
        size //= group.size()
    return max(world.gather(total))


def log_bandwidth(world: World, gradient_bytes: int, least_step_seconds: float) -> None:
    """Measures and logs the bandwidth, once a launch. Every worker must call it."""
    if world.size == 1 or world in _MEASURED:
        return
    _MEASURED.add(world)
    communicating = all_reduce_seconds(world, gradient_bytes)
    nodes = len(set(world.hosts))
    computing = least_step_seconds / _UTILISATION
    if not world.is_leader:
        return
    log.info(
        "All-reduce among %d workers on %s runs at %.3g GB/s: %.3g ms for a step's gradients.",
        world.size,
        f"{nodes} nodes" if nodes > 1 else "one node",
        gradient_bytes / communicating / 1e9,
        1000 * communicating,
    )
    if nodes > 1 and communicating > computing:
        log.warning(
            "Communication will dominate: a step computes for only an estimated %.3g ms, so fewer nodes may "
            "be faster. NCCL_DEBUG=INFO shows whether NCCL uses InfiniBand or EFA, or only sockets.",
            1000 * computing,
        )
