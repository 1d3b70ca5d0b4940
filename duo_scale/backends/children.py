"""Child processes that report to this one, stop when it asks, and die with it."""

import contextlib
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from duo_scale.backends.messages import Message, MessageReceiver, Post, ReturnValue, reporting_to
from duo_scale.backends.stop import Stop
from duo_scale.errors import WorkerLostError
from duo_scale.runtime.processes import Spawner, follow_parent, shielding_children, skip_finalization
from duo_scale.runtime.progress import ProgressSink

log = logging.getLogger(__name__)

# What a child runs. It is given a function that sends a message, and one that says whether to stop.
Target = Callable[[Post, Callable[[], bool]], Any]

# How long the others get to say what they saw, once one child has failed.
_GRACE_SECONDS = 3


def run_children(
    targets: Mapping[str, Target], report: ProgressSink, stop: Stop, seconds: float = math.inf
) -> list[Any]:
    """Runs each target in a process of that name, and returns their results in the order of their arrival.

    Raises TimeoutError after `seconds`.
    """
    context = Spawner()
    receiver = MessageReceiver(report)
    processes: dict[Connection, BaseProcess] = {}
    folder = os.getcwd()
    try:
        for name, target in targets.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_run_child, args=(target, theirs), name=name)
            with shielding_children():
                process.start()
            processes[ours] = process
            theirs.close()
        failed = _supervise(processes, receiver, stop, time.monotonic() + seconds)
    finally:
        for child in processes.values():
            child.kill()
            child.join()
        # Ray nodes that share a disk each unpack a job's working directory anew, and delete ours.
        with contextlib.suppress(OSError):
            os.chdir(folder)
    for child in failed:
        if child.exitcode is not None and child.exitcode < 0:
            cause = signal.Signals(-child.exitcode).name
            raise WorkerLostError(f"{child.name} was killed by {cause}, perhaps for lack of memory")
    if failed:
        raise receiver.cause() or WorkerLostError(f"{failed[0].name} exited with status {failed[0].exitcode}")
    if len(receiver.results) < len(targets):
        raise TimeoutError
    return receiver.results


def _supervise(
    processes: dict[Connection, BaseProcess], receiver: MessageReceiver, stop: Stop, deadline: float
) -> list[BaseProcess]:
    """Relays messages until the children end, and returns those that failed."""
    running = dict(processes)
    failed = []
    has_sent_stop = False
    while running and time.monotonic() < deadline:
        if stop.is_set() and not has_sent_stop:
            has_sent_stop = True
            hint = " Press Ctrl-C again to stop without saving." if signal.SIGINT in stop.signals else ""
            log.info("Saving before stopping.%s", hint)
            for pipe in running:
                with contextlib.suppress(OSError):
                    pipe.send("stop")
        ready = wait(list(running), timeout=0.1)
        for pipe, process in list(running.items()):
            try:
                if pipe in ready:
                    receiver.receive(pipe.recv())
                    continue
            except (EOFError, OSError):
                process.join()
            if not process.is_alive() and (pipe in ready or not pipe.poll()):
                del running[pipe]
                if process.exitcode:
                    failed.append(process)
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return failed


def _run_child(target: Target, pipe: Connection) -> None:
    """Runs the target in the child, and sends its log and its result or failure to the parent."""
    follow_parent()
    # Otherwise even a thread pool makes named semaphores, which are reported as leaked on every stop.
    multiprocessing.set_start_method("fork", force=True)
    terminated = threading.Event()
    sending = threading.Lock()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    # Standard output belongs to the driver's results.
    os.dup2(2, 1)

    def post(message: Message) -> None:
        with sending:
            pipe.send(message)

    try:
        with reporting_to(post, multiprocessing.current_process().name):
            post(ReturnValue(target(post, lambda: terminated.is_set() or pipe.poll())))
    except Exception:
        # The driver has the cause. An orderly exit would wait for collectives that can no longer finish.
        sys.stderr.flush()
        os._exit(1)
    skip_finalization(0)
