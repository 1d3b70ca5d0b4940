"""Choosing workers, and starting them on a backend."""

import logging
import os
from dataclasses import dataclass
from typing import Literal, cast

import torch

from duo_scale.config.recipe import Resources
from duo_scale.errors import UserError
from duo_scale.launch import torchrun
from duo_scale.launch.embedded_ray import embedded_ray
from duo_scale.launch.in_process import run_in_process
from duo_scale.launch.local import run_locally
from duo_scale.launch.messages import stop_requests
from duo_scale.runtime.hardware import choose_device
from duo_scale.runtime.processes import torchrun_rank
from duo_scale.runtime.progress import ProgressSink
from duo_scale.storage.store import Store
from duo_scale.tasks.specs import Job, Task, TrainTask

log = logging.getLogger(__name__)

Backend = Literal["ray", "local"]

_CPU_WORKERS = 2


@dataclass(frozen=True)
class Launcher:
    backend: Backend | None
    device: Literal["cpu", "cuda"]
    workers: int

    @classmethod
    def choose(
        cls, backend: Backend | None, resources: Resources, cpu_workers: int = _CPU_WORKERS
    ) -> "Launcher":
        """One worker a GPU unless told otherwise. Refuses what this machine cannot give."""
        device = cast(Literal["cpu", "cuda"], choose_device(resources.device))
        gpus = torch.cuda.device_count() if device == "cuda" else 0
        if torchrun_rank() is not None and backend == "ray":
            raise UserError("torchrun has started the workers already; use --on local")
        if gpus and (resources.workers or 0) > gpus and torchrun_rank() is None:
            raise UserError(
                f"{resources.workers} workers need a GPU each, and this machine has {gpus}; lower --workers"
            )
        return cls(backend, device, resources.workers or gpus or cpu_workers)

    def run(self, tasks: list[Task], root: Store, report: ProgressSink) -> None:
        job = Job(root=root.url, device=self.device, tasks=tasks)
        # Starting Ray takes longer than most samples and scores do.
        is_quick = self.workers == 1 and not any(isinstance(task, TrainTask) for task in tasks)
        backend = self.backend or ("local" if is_quick else "ray")
        workers = (
            f"{self.workers} {'GPU' if self.device == 'cuda' else 'CPU'} worker{'s' * (self.workers > 1)}"
        )
        if torchrun_rank() is not None:
            torchrun.lead(job, report)
        elif backend == "ray":
            log.info("Starting Ray with %s.", workers)
            self._run_on_embedded_ray(job, report)
        elif self.workers > 1:
            log.info("Starting %s.", workers)
            run_locally(job, self.workers, report)
        else:
            run_in_process(job, report)

    def _run_on_embedded_ray(self, job: Job, report: ProgressSink) -> None:
        if os.environ.get("RAY_ADDRESS"):
            log.warning("RAY_ADDRESS is ignored: workers run on a private Ray instance on this machine.")
        gpus = self.workers if self.device == "cuda" else 0
        # The handlers go in second, because starting Ray installs its own.
        with embedded_ray(self.workers, gpus) as scratch, stop_requests() as stop:
            from duo_scale.launch.ray_train import run_on_ray

            run_on_ray(job, self.workers, scratch, report, stop)
