"""This process as the only worker, or as one of those that torchrun started."""

import os

import torch

from duo_scale.launch.messages import stop_requests
from duo_scale.launch.one_machine import join_on_loopback
from duo_scale.runtime.progress import ProgressSink
from duo_scale.runtime.world import join_process_group
from duo_scale.tasks.run import run_job
from duo_scale.tasks.specs import Job


def torchrun_rank() -> int | None:
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def run_in_process(job: Job, report: ProgressSink) -> None:
    if torchrun_rank() is None:
        join_on_loopback(torch.distributed.HashStore(), 0, 1, job.device)
    else:
        join_process_group(job.device)
    try:
        with stop_requests() as stop:
            run_job(job, report, stop.is_set)
    except BaseException:
        # With peers, leaving the group could wait for collectives that can no longer finish.
        if torchrun_rank() is None:
            torch.distributed.destroy_process_group()
        raise
    torch.distributed.destroy_process_group()
