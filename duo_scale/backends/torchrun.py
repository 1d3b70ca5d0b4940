"""Workers that torchrun started. The first runs the command, and tells the others its stage."""

import functools
import os
import sys
from datetime import timedelta

import torch.distributed as dist

from duo_scale.backends.stop import Stop
from duo_scale.errors import WorkerLostError
from duo_scale.registry.launches import Stage
from duo_scale.runtime.progress import ProgressSink, ignore_progress
from duo_scale.runtime.world import join_process_group
from duo_scale.tasks.run import run_stage

# The others wait while the first prepares the data. If it fails, torchrun ends them.
_LONGEST_PREPARATION = timedelta(days=7)
_STAGE = "stage"


@functools.cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    """Returns torchrun's key-value store, this worker's rank and the number of workers."""
    store, rank, workers = next(dist.rendezvous("env://", timeout=_LONGEST_PREPARATION))
    return dist.PrefixStore(f"duo-scale/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store), rank, workers


def run_worker(stage: Stage, report: ProgressSink, stop: Stop) -> None:
    """Runs the stage on this worker. The first worker also tells the others which stage it is."""
    store, rank, workers = _rendezvous()
    if rank == 0:
        store.set(_STAGE, stage.model_dump_json())
    join_process_group(stage.device, store=store, rank=rank, world_size=workers)
    run_stage(stage, report, stop.is_set, _abort)
    dist.destroy_process_group()


def dismiss() -> None:
    """Lets the other workers go, if the command had no work for them."""
    _rendezvous()[0].compare_set(_STAGE, "", "null")


def follow() -> None:
    """Waits for the first worker to name a stage, and runs it. Every other worker calls this."""
    # Standard output belongs to the first worker's results.
    os.dup2(2, 1)
    if (stage := _rendezvous()[0].get(_STAGE)) != b"null":
        with Stop().listening() as stop:
            run_worker(Stage.model_validate_json(stage), ignore_progress, stop)


def _abort(error: WorkerLostError) -> None:
    print(f"duo-scale: {error}", file=sys.stderr, flush=True)
    os._exit(error.exit_code)
