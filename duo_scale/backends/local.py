"""Workers on this machine: this process, its children, or those that torchrun started.

torch is imported late here and in the other backends, so that `status` and `cancel` answer quickly.
"""

import functools
import logging
import os
import tempfile
from collections.abc import Callable

from duo_scale.backends.base import CPU_WORKERS, Backend, Work, WorkerSpec
from duo_scale.backends.children import run_children
from duo_scale.backends.messages import Post, abort, fail_trial
from duo_scale.backends.stop import Stop
from duo_scale.config.recipe import Resources
from duo_scale.errors import UserError
from duo_scale.recipes.notebook import is_from_notebook, require_file
from duo_scale.registry.launches import Stage
from duo_scale.runtime.processes import threads_per_worker, torchrun_rank
from duo_scale.runtime.progress import ProgressSink

log = logging.getLogger(__name__)


def local_spec(resources: Resources, is_training: bool) -> WorkerSpec:
    """Chooses this machine's workers, by default one for each GPU, and refuses what it does not have."""
    import torch

    from duo_scale.runtime.hardware import choose_device

    gpus = torch.cuda.device_count() if choose_device(resources.device) == "cuda" else 0
    if gpus and (resources.workers or 0) > gpus and torchrun_rank() is None:
        raise UserError(
            f"{resources.workers} workers need a GPU each, and this machine has {gpus}; lower --workers"
        )
    if gpus:
        return WorkerSpec("cuda", resources.workers or gpus)
    default = CPU_WORKERS if is_training else 1
    return WorkerSpec("cpu", resources.workers or default)


def _require_this_process(plugins: list[str], resources: Resources) -> None:
    """Refuses a notebook's components if the work would have to go to other processes."""
    from duo_scale.backends.rendezvous import has_torch_defaults

    if (resources.workers or 1) > 1 or torchrun_rank() is not None:
        require_file(plugins, "not on several workers", "pass workers=1")
    if not has_torch_defaults():
        require_file(
            plugins,
            "this one cannot be a worker, as it has changed torch's settings",
            "turn gradients on and autocast off, leave any process group, and restore the default dtype "
            "and device",
        )


class LocalBackend(Backend):
    """Runs a single worker in this process, and several as its children."""

    name = "local"

    def check(self, resources: Resources) -> None:
        plugins = self.launch.record.plugins
        if any(map(is_from_notebook, plugins)):
            _require_this_process(plugins, resources)
            resources = resources.model_copy(update={"workers": 1})
        self._spec = local_spec(resources, bool(self.launch.record.runs))

    def start(self, work: Work, report: ProgressSink, stop: Stop) -> None:
        from duo_scale.tasks.run import is_done

        stages = [self.launch.stage(self._spec.device)]
        if work.arrays:
            stages = [
                self.launch.stage(self._spec.device, name, trial)
                for name in work.worker_stages
                for trial in work.trials_in(name)
            ]
        for stage in stages:
            try:
                # An earlier trial may have ended this one, by its verdict or by spending the budget.
                if not (stage.trial and is_done(stage)):
                    self._run(stage, report, stop)
            except Exception as error:
                fail_trial(stage, error)

    def _run(self, stage: Stage, report: ProgressSink, stop: Stop) -> None:
        from duo_scale.backends import rendezvous, torchrun
        from duo_scale.tasks.run import run_stage

        workers = self._spec.workers
        if torchrun_rank() is not None:
            torchrun.run_worker(stage, report, stop)
        elif workers == 1 and rendezvous.has_torch_defaults():
            with rendezvous.group_of_one(stage.device):
                run_stage(stage, report, stop.is_set, abort=None)
        else:
            log.info("Starting %s.", self._spec)
            with tempfile.TemporaryDirectory(prefix="duo-scale-") as scratch:
                worker = functools.partial(_run_worker, stage, f"{scratch}/rendezvous", workers)
                children = {f"worker {rank}": functools.partial(worker, rank) for rank in range(workers)}
                run_children(children, report, stop)


def _run_worker(
    stage: Stage, rendezvous_file: str, workers: int, rank: int, post: Post, should_stop: Callable[[], bool]
) -> None:
    import torch

    from duo_scale.backends.rendezvous import join_on_loopback
    from duo_scale.tasks.run import run_stage

    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(threads_per_worker(workers))
    join_on_loopback(torch.distributed.FileStore(rendezvous_file, workers), rank, workers, stage.device)
    run_stage(stage, post, should_stop, functools.partial(abort, post))
    torch.distributed.destroy_process_group()
