"""Workers as a Ray Train worker group. Import this only once Ray's environment is set."""

import logging
import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.torch.config import _TorchBackend

from duo_scale.errors import DuoScaleError
from duo_scale.launch.messages import STOPPING, Failure, Inbox, Message, reporting_to
from duo_scale.launch.one_machine import join_on_loopback, threads_each
from duo_scale.runtime.progress import ProgressSink
from duo_scale.tasks.specs import Job

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class _Mailbox:
    """Messages one way and a stop request the other. `ray.train.report` would hold every worker up."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._stop = False

    def exchange(self, messages: list[Message]) -> bool:
        self._messages += messages
        return self._stop

    def collect(self, stop: bool) -> list[Message]:
        self._stop = stop
        messages, self._messages = self._messages, []
        return messages


class _Courier:
    """A worker's end of the mailbox, served from a thread so that a step never waits for it."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox, self._lock = mailbox, threading.Lock()
        self._outgoing: deque[Message] = deque()
        self.stop = False
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.deliver()

    def deliver(self) -> None:
        with self._lock:
            messages = [self._outgoing.popleft() for _ in range(len(self._outgoing))]
            self.stop = ray.get(self._mailbox.exchange.remote(messages))

    def post(self, message: Message) -> None:
        self._outgoing.append(message)


class _OwnRendezvous(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """Leaves the process group to the workers: Ray's would listen on every interface."""


@dataclass
class _OneMachineConfig(ray.train.torch.TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _OwnRendezvous


def _work(config: dict[str, Any]) -> None:
    os.environ["HOME"] = config["home"]
    context, courier = ray.train.get_context(), _Courier(config["mailbox"])
    rank, job = context.get_world_rank(), Job.model_validate_json(config["job"])
    try:
        with reporting_to(courier.post, rank):
            from duo_scale.tasks.run import run_job

            torch.set_num_threads(config["threads"])
            os.environ["LOCAL_RANK"] = str(ray.train.torch.get_device().index or 0)
            workers = context.get_world_size()
            join_on_loopback(
                torch.distributed.FileStore(config["rendezvous"], workers), rank, workers, job.device
            )
            run_job(job, courier.post, lambda: courier.stop)
    finally:
        courier.deliver()


def run_on_ray(job: Job, workers: int, scratch: Path, report: ProgressSink, stop: threading.Event) -> None:
    mailbox = ray.remote(num_cpus=0)(_Mailbox).remote()
    trainer = ray.train.torch.TorchTrainer(
        _work,
        train_loop_config={
            "job": job.model_dump_json(),
            "mailbox": mailbox,
            "home": str(Path.home()),
            "threads": threads_each(workers),
            "rendezvous": str(scratch / "rendezvous"),
        },
        torch_config=_OneMachineConfig(),
        scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=job.device == "cuda"),
        # Ray keeps only its own bookkeeping here. Checkpoints go to the registry.
        run_config=ray.train.RunConfig(
            name="job",
            storage_path=str(scratch / "train"),
            failure_config=ray.train.FailureConfig(max_failures=0, controller_failure_limit=3),
        ),
    )
    outcome: Future[None] = Future()
    # In the main thread, fit() would take Ctrl-C for itself and abort without saving.
    threading.Thread(target=_fit, args=(trainer, outcome), daemon=True).start()
    inbox, told, ended = Inbox(report), False, False
    while not ended:
        time.sleep(_POLL_SECONDS)
        ended = outcome.done()
        if stop.is_set() and not told:
            told = True
            log.info(STOPPING)
        for message in ray.get(mailbox.collect.remote(told)):
            inbox.receive(message)
    if error := outcome.exception():
        inbox.receive(Failure(DuoScaleError(f"Ray Train failed: {error}"), explained=False))
        raise inbox.cause() or error


def _fit(trainer: Any, outcome: Future[None]) -> None:
    try:
        trainer.fit()
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)
