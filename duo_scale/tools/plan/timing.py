"""How long a training step lasts on a number of GPUs: computing, communicating, or waiting for the host.

The constants are assumptions. None has been measured on a GPU.
"""

from dataclasses import dataclass

from duo_scale.runtime.gpus import Gpu
from duo_scale.sizing.memory import frees_gathered, training_share
from duo_scale.sizing.workload import Workload
from duo_scale.tools.plan import compute

# Bytes a second for each GPU: NVLink inside a node, and 200 Gbit/s between nodes.
_INSIDE_A_NODE = 200e9
_BETWEEN_NODES = 25e9
# The embeddings' gradient comes last and the first weights are needed at once, so no computing hides them.
_NEVER_HIDDEN = 1 / 3
_BACKWARD_SHARE = 2 / 3
# Python's time for a step, and for each forward or backward pass through a compiled block.
_HOST_STEP_SECONDS = 0.008
_HOST_PASS_SECONDS = 0.0004
# No number of GPUs that is less efficient than this is recommended.
_EFFICIENT = 0.8


def _seconds_a_sharded_byte(work: Workload) -> float:
    shards = work.layout.shards
    return (1 - 1 / shards) / (_INSIDE_A_NODE if shards <= work.layout.gpus_per_node else _BETWEEN_NODES)


def communication_seconds(work: Workload, distilling: bool) -> float:
    """Returns a step's time to gather weights in 16 bits and reduce gradients in 32, each around a ring."""
    shards = work.layout.shards
    replicas = work.layout.workers // shards
    networks = work.trained_networks(distilling)
    gathers = networks
    reductions = networks
    if frees_gathered(work, distilling):
        # Each micro-batch gathers for its forward pass, again for its backward pass, and for any teacher.
        passes = training_share(work, distilling).micro_batches
        gathers = passes * (2 * networks + 1 if distilling else 2)
        reductions = passes * networks
    gradient_bytes = 4 * reductions * work.trained_parameters
    sharding = (2 * gathers * work.parameters + gradient_bytes) * _seconds_a_sharded_byte(work)
    return sharding + 2 * gradient_bytes / shards * (1 - 1 / replicas) / _BETWEEN_NODES


def step_seconds(work: Workload, computing: float, distilling: bool) -> float:
    """Returns the time of a step in which each GPU computes for `computing` seconds."""
    passes = training_share(work, distilling).micro_batches
    networks = work.trained_networks(distilling)
    communicating = communication_seconds(work, distilling)
    if frees_gathered(work, distilling):
        # One group's weights and gradients travel while another group computes, all through the step.
        exposed = max(communicating / len(work.units), communicating - computing)
    else:
        exposed = max(_NEVER_HIDDEN * communicating, communicating - _BACKWARD_SHARE * computing / passes)
    # The gradients that an optimiser needs whole are gathered after the backward pass.
    exposed += 4 * networks * work.update(distilling).whole_weights * _seconds_a_sharded_byte(work)
    # The host queues work while the GPU runs: two passes for each trained network, and one for a teacher.
    block_passes = passes * len(work.network.units()) * (2 * networks + 1 if distilling else 2)
    return max(computing + exposed, _HOST_STEP_SECONDS + _HOST_PASS_SECONDS * block_passes)


def gpu_seconds(work: Workload, steps: range, distilling: bool, gpu: Gpu, utilisation: float) -> float:
    """Returns the time that these steps take, summed over all the workers."""
    if not steps:
        return 0
    count = len(steps) * work.layout.workers
    computing = compute.training(work, steps, distilling).seconds_at_peak(gpu, work.precision) / utilisation
    return count * step_seconds(work, computing / count, distilling)


@dataclass(frozen=True)
class Scaling:
    """The main model's whole training on one number of workers."""

    workers: int
    hours: float
    gpu_hours: float
    # The fewest GPU hours of any count that fits, as a share of these.
    efficiency: float
    fits: bool


def scaling(gpu_hours: dict[int, float], fitting: set[int]) -> list[Scaling]:
    """Compares the GPU hours of each number of workers with the fewest of any number that fits."""
    least = min(gpu_hours[workers] for workers in fitting or gpu_hours)
    return [
        Scaling(workers, hours / workers, hours, least / hours, workers in fitting)
        for workers, hours in sorted(gpu_hours.items())
    ]


def recommended(counts: list[Scaling]) -> int | None:
    """Returns the quickest count that fits and wastes at most a fifth of its GPU hours, if there is one."""
    good = [count for count in counts if count.fits and count.efficiency >= _EFFICIENT]
    return min(good, key=lambda count: count.hours).workers if good else None
