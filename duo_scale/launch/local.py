"""Workers as child processes of this one."""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from duo_scale.errors import DuoScaleError
from duo_scale.launch.messages import STOPPING, Inbox, Message, reporting_to, stop_requests
from duo_scale.launch.one_machine import join_on_loopback, threads_each
from duo_scale.runtime.processes import follow_parent, shielding_children
from duo_scale.runtime.progress import ProgressSink
from duo_scale.tasks.run import run_job
from duo_scale.tasks.specs import Job

log = logging.getLogger(__name__)

# How long the others get to say what they saw, once one worker has failed.
_GRACE_SECONDS = 3


def run_locally(job: Job, workers: int, report: ProgressSink) -> None:
    context, inbox = multiprocessing.get_context("spawn"), Inbox(report)
    processes: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="duo-scale-") as scratch, stop_requests() as stop:
        try:
            for rank in range(workers):
                ours, theirs = context.Pipe()
                arguments = job.model_dump_json(), rank, workers, f"{scratch}/rendezvous", theirs
                process = context.Process(target=_work, args=arguments, name=f"worker {rank}")
                with shielding_children():
                    process.start()
                processes[ours] = process
                theirs.close()
            failed = _supervise(processes, inbox, stop)
        finally:
            for child in processes.values():
                child.kill()
                child.join()
    killed = next((process for process in failed if (process.exitcode or 0) < 0), None)
    if killed:
        raise DuoScaleError(
            f"{killed.name} was killed by {signal.Signals(-(killed.exitcode or 0)).name}, perhaps for lack "
            "of memory; run the command again to go on from the last checkpoint"
        )
    if failed:
        raise inbox.cause() or DuoScaleError(f"{failed[0].name} exited with status {failed[0].exitcode}")


def _supervise(
    processes: dict[Connection, BaseProcess], inbox: Inbox, stop: threading.Event
) -> list[BaseProcess]:
    """Relays messages until the workers end, and returns those that failed."""
    running, failed, deadline, told = dict(processes), [], float("inf"), False
    while running and time.monotonic() < deadline:
        if stop.is_set() and not told:
            told = True
            log.info(STOPPING)
            for pipe in running:
                with contextlib.suppress(OSError):
                    pipe.send("stop")
        ready = wait(list(running), timeout=0.1)
        for pipe, process in list(running.items()):
            try:
                if pipe in ready:
                    inbox.receive(pipe.recv())
                    continue
            except (EOFError, OSError):
                process.join()
            if not process.is_alive() and (pipe in ready or not pipe.poll()):
                del running[pipe]
                if process.exitcode:
                    failed.append(process)
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return failed


def _work(job_json: str, rank: int, workers: int, rendezvous: str, pipe: Connection) -> None:
    follow_parent()
    terminated, sending = threading.Event(), threading.Lock()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    # Standard output belongs to the driver's results.
    os.dup2(2, 1)
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(threads_each(workers))

    def post(message: Message) -> None:
        with sending:
            pipe.send(message)

    try:
        with reporting_to(post, rank):
            job = Job.model_validate_json(job_json)
            join_on_loopback(torch.distributed.FileStore(rendezvous, workers), rank, workers, job.device)
            run_job(job, post, lambda: terminated.is_set() or pipe.poll())
    except Exception:
        # The driver has the cause. An orderly exit would wait for collectives that can no longer finish.
        sys.stderr.flush()
        os._exit(1)
    torch.distributed.destroy_process_group()
