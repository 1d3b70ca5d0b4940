"""This process as the only worker."""

import torch

from duo_scale.launch.messages import stop_requests
from duo_scale.launch.one_machine import join_on_loopback
from duo_scale.runtime.progress import ProgressSink
from duo_scale.tasks.run import run_job
from duo_scale.tasks.specs import Job


def run_in_process(job: Job, report: ProgressSink) -> None:
    join_on_loopback(torch.distributed.HashStore(), 0, 1, job.device)
    try:
        with stop_requests() as stop:
            run_job(job, report, stop.is_set)
    finally:
        torch.distributed.destroy_process_group()
