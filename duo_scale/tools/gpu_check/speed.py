"""The part that times the paper's curriculum step on every GPU at once, at several batch sizes."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEventAvg

from duo_scale.backends.base import WorkerSpec
from duo_scale.backends.children import run_children
from duo_scale.backends.messages import Post
from duo_scale.backends.rendezvous import join_on_loopback
from duo_scale.backends.stop import Stop
from duo_scale.config.recipe import Recipe
from duo_scale.recipes.components import build
from duo_scale.recipes.load import load_recipe
from duo_scale.runtime.fallbacks import report_fallback
from duo_scale.runtime.hardware import Numerics, fastest_precision
from duo_scale.runtime.memory import keeping_freed_memory
from duo_scale.runtime.processes import threads_per_worker
from duo_scale.runtime.progress import ignore_progress
from duo_scale.runtime.rates import peak_rate, seconds
from duo_scale.runtime.world import World
from duo_scale.sizing import memory
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.tasks.tuning import usable_bytes
from duo_scale.tools.bench.timing import peak_memory, reset_peak_memory
from duo_scale.tools.gpu_check import experiment
from duo_scale.tools.gpu_check.experiment import VOCABULARY
from duo_scale.tools.gpu_check.parts import CheckFailedError, Job
from duo_scale.tools.gpu_check.record import Kernel, Speed, Timing
from duo_scale.training.batches import Share
from duo_scale.training.optimizers import Optimizer
from duo_scale.training.schedules import Schedule
from duo_scale.training.sharding import choose_layout
from duo_scale.training.state import TrainState

_WARM_UP_STEPS = {"cuda": 3, "cpu": 1}
_TIMED_STEPS = {"cuda": 12, "cpu": 2}
_KERNELS_LISTED = 10
# A run leaves a tenth of the card free when it chooses its micro-batch by the estimate.
_MEMORY_MARGIN = 1.1


def time_steps(row_counts: Sequence[int], job: Job) -> str:
    """Times each batch size in fresh workers, so that one which fails leaves the earlier figures."""
    spec = experiment.visible_workers()
    recipe = load_recipe("owt", [experiment.changes_for(spec)])
    timings: list[Timing] = []
    for rows in sorted(set(row_counts)):
        worker = functools.partial(_run_worker, recipe, spec, rows, f"{job.folder}/rendezvous-{rows}")
        workers = {f"worker {rank}": functools.partial(worker, rank) for rank in range(spec.workers)}
        by_worker = run_children(workers, ignore_progress, Stop())
        # The slowest worker sets a run's pace.
        timings.append(max(by_worker, key=lambda timing: timing.seconds))
        job.send(Speed(recipe=recipe, vocabulary=VOCABULARY, workers=spec.workers, timings=timings))
    for timing in timings:
        if spec.device == "cuda" and timing.peak_bytes > _MEMORY_MARGIN * timing.estimated_bytes:
            raise CheckFailedError(
                f"{timing.rows} rows took more memory than `plan` estimates, so a run may not fit. "
                "Set resources.micro_batch yourself."
            )
    counts = ", ".join(str(timing.rows) for timing in timings)
    return f"Curriculum steps of {counts} rows a worker were timed."


def _run_worker(
    recipe: Recipe,
    spec: WorkerSpec,
    rows: int,
    rendezvous_file: str,
    rank: int,
    post: Post,
    should_stop: Callable[[], bool],
) -> Timing:
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(threads_per_worker(spec.workers))
    join_on_loopback(
        torch.distributed.FileStore(rendezvous_file, spec.workers), rank, spec.workers, spec.device
    )
    with keeping_freed_memory(spec.device):
        timing = _measure(recipe, rows, World(spec.device))
    torch.distributed.destroy_process_group()
    return timing


def _measure(recipe: Recipe, rows: int, world: World) -> Timing:
    device = world.device
    numerics = Numerics.choose(device, fastest_precision(device), recipe.resources.compile)
    work = Workload(recipe, VOCABULARY, Layout(world.size, world.size), device.type)
    work = replace(work.with_batch(rows * world.size, numerics.precision), usable_bytes=usable_bytes(world))
    micro_rows = memory.training_share(work, distilling=False).micro_rows
    share = Share.of(rows * world.size, world.rank, world.size, micro_rows)
    step = _training_step(work, share, world, numerics)

    for _ in range(_WARM_UP_STEPS[device.type]):
        step()
    reset_peak_memory(device)
    count = _TIMED_STEPS[device.type]
    step_seconds = seconds(lambda: [step() for _ in range(count)], device) / count
    host_seconds = statistics.median(_queueing_seconds(step, device) for _ in range(count // 2))
    peak = peak_memory(device)
    kernels = _profile(step, device)
    flops = rows * work.network.flops_of(work.method.training_cost(distilling=False), work.length)
    return Timing(
        rows=rows,
        micro_batch=share.micro_rows,
        seconds=step_seconds,
        host_seconds=host_seconds,
        device_seconds=sum(kernel.seconds for kernel in kernels),
        tokens_per_second=rows * world.size * work.length / step_seconds,
        flop_utilisation=flops / step_seconds / peak_rate(device, numerics.dtype),
        peak_bytes=max(world.gather(peak)),
        estimated_bytes=memory.training(work, share.micro_rows, share.micro_batches).total,
        kernels=kernels[:_KERNELS_LISTED],
    )


def _training_step(work: Workload, share: Share, world: World, numerics: Numerics) -> Callable[[], object]:
    """Returns a function that takes one optimiser step on random tokens, as the training loop does."""
    settings = work.recipe.train
    torch.manual_seed(0)
    network = work.method.network()
    # A GPU multiplies zeros faster than other numbers, and a run that is under way has none.
    for parameter in network.parameters():
        if not parameter.any():
            torch.nn.init.uniform_(parameter, -0.02, 0.02)
    network.tune(numerics)
    optimizer = build(Optimizer, settings.optimizer)
    schedule = build(Schedule, settings.schedule)
    layout = choose_layout(world, numerics.dtype, memory.frees_gathered(work, distilling=False))
    state = TrainState(network, settings, optimizer, schedule, layout, seed=0)
    tokens = torch.randint(VOCABULARY, (len(share.slots), work.length))
    return lambda: state.update(work.method, share.split(tokens, 0, state.step, world.device))


def _queueing_seconds(step: Callable[[], object], device: torch.device) -> float:
    """Returns the time that the host takes to queue a step on an idle device."""
    torch.get_device_module(device).synchronize(device)
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def _profile(step: Callable[[], object], device: torch.device) -> list[Kernel]:
    """Returns the kernels of one step, the costliest first, and reports attention that is not fused."""
    torch.get_device_module(device).synchronize(device)
    with torch.profiler.profile() as profile:
        seconds(step, device)
    # Annotations, such as FSDP's, span kernels that are listed too.
    events = [event for event in profile.key_averages() if not event.is_user_annotation]
    if any("_scaled_dot_product_attention_math" in event.key for event in events):
        report_fallback("without fused attention", "torch chose its plain form")
    kernels = [_as_kernel(event) for event in events if event.device_type.name.lower() == device.type]
    return sorted(kernels, key=lambda kernel: kernel.seconds, reverse=True)


def _as_kernel(event: FunctionEventAvg) -> Kernel:
    on_gpu = event.device_type == DeviceType.CUDA
    microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
    return Kernel(name=event.key, calls=event.count, seconds=microseconds / 1e6)
