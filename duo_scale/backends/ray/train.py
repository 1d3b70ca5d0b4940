"""One Ray Train worker group, from its start to its end. A Driver or a trial runner calls `run_group`."""

import functools
import itertools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
import ray.train
import ray.train.collective
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from duo_scale.backends.base import WorkerSpec
from duo_scale.backends.messages import MessageReceiver, Post, ReturnValue, abort, reporting_to
from duo_scale.backends.ray.autoscaler import draining_nodes
from duo_scale.backends.ray.driver import Session
from duo_scale.backends.ray.message_queue import POLL_SECONDS, MessageRelay, open_message_queue
from duo_scale.backends.ray.placement import Placement
from duo_scale.backends.ray.restarts import MovingError, PlacementLostError
from duo_scale.config.site import RaySite
from duo_scale.errors import DuoScaleError, StoppedError, WorkerLostError
from duo_scale.registry.launches import Stage

log = logging.getLogger(__name__)

# What the first worker sends when it has finished a trial and waits for another.
_IDLE = "idle"
# The compiler is reset this often. Trials of different shapes would otherwise reach its limit on graphs.
_TRIALS_PER_COMPILER_RESET = 6


class _TrainBackend(Backend):
    """Stands in for TorchTrainer's, whose rendezvous listens on every interface even on one machine."""

    # NCCL needs a node's workers to see each other's GPUs.
    share_cuda_visible_devices = True


class _TrainBackendConfig(BackendConfig):
    """Selects our backend for Ray Train."""

    @property
    def backend_cls(self) -> type:
        return _TrainBackend


def run_group(
    stage: Stage,
    spec: WorkerSpec,
    site: RaySite,
    session: Session,
    post: Post,
    should_stop: Callable[[], bool],
    next_trial: Callable[[], Stage | None] = lambda: None,
) -> None:
    """Waits for resources, and runs a stage on them. Any failure ends the group: restarts are ours.

    After a trial the same workers go on with what `next_trial` gives, as starting them is slow.
    """

    def tell_sweep(state: str) -> None:
        if stage.trial:
            post(ReturnValue((stage, state)))

    tell_sweep("waiting")
    placement = Placement(spec, site)
    taken = WorkerSpec(spec.device, placement.take(should_stop))
    tell_sweep("starting")
    if session.address and not stage.trial:
        log.info("Starting %s on the Ray cluster at %s.", taken, session.address)
    message_queue = open_message_queue()
    name = f"{stage.launch}-{uuid.uuid4().hex[:8]}"
    trainer = DataParallelTrainer(
        _run_worker,
        train_loop_config={"stage": stage, "session": session, "message_queue": message_queue, "name": name},
        backend_config=_TrainBackendConfig(),
        scaling_config=ray.train.ScalingConfig(num_workers=taken.workers, use_gpu=spec.device == "cuda"),
        # Ray keeps only its own bookkeeping here. Checkpoints go to the registry.
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=f"{session.scratch}/train",
            failure_config=ray.train.FailureConfig(
                max_failures=0, max_preemption_failures=0, controller_failure_limit=0
            ),
        ),
    )
    outcome = fit_in_thread(trainer)
    receiver = MessageReceiver(post)
    has_ended = False
    is_up = False
    is_draining = False
    turns = 0
    while not has_ended:
        time.sleep(POLL_SECONDS)
        has_ended = outcome.done()
        # Each worker sends its node's id, once it has joined the others.
        if receiver.results and not is_up:
            is_up = True
            tell_sweep("up")
        if not is_draining and draining_nodes().intersection(receiver.results):
            is_draining = True
            log.warning("A node is about to be taken away, so its run is saving.")
        # A sweep grows by whole trials.
        should_save = (
            is_draining or should_stop() or (is_up and not stage.trial and placement.look_for_more())
        )
        for message in ray.get(message_queue.collect.remote(should_save)):
            receiver.receive(message)
        if receiver.results.count(_IDLE) > turns:
            turns += 1
            next_stage = None
            try:
                next_stage = None if should_save else next_trial()
            finally:
                ray.get(message_queue.assign.remote(next_stage))
            if next_stage:
                stage = next_stage
                tell_sweep("up")
    if error := outcome.exception():
        cause = receiver.cause() or _explain(error)
        if isinstance(cause, StoppedError) and (is_draining or placement.can_grow):
            raise MovingError("without a draining node" if is_draining else "with more workers")
        raise cause


def _run_worker(config: dict[str, Any]) -> None:
    """Joins the other workers and runs the stage, and then any further trials that it is assigned."""
    stage = config["stage"]
    session = config["session"]
    context = ray.train.get_context()
    broadcast = ray.train.collective.broadcast_from_rank_zero
    rank = context.get_world_rank()
    workers = context.get_world_size()
    relay = MessageRelay(config["message_queue"], listens=rank == 0)
    try:
        with reporting_to(relay.post, f"worker {rank}"):
            session.set_variables()
            # Imported this late because only the workers need them, and Ray starts several other processes.
            import torch
            from ray.train.torch import get_device

            from duo_scale.backends.rendezvous import join_across_nodes, join_on_loopback
            from duo_scale.runtime.world import World
            from duo_scale.tasks.run import run_stage

            os.environ["LOCAL_RANK"] = str(get_device().index or 0)
            if session.address:
                join_across_nodes(ray.util.get_node_ip_address, broadcast, rank, workers, stage.device)
            else:
                torch.set_num_threads(session.threads)
                # torch's TCP rendezvous asks DNS for its peers' names, even on loopback.
                file_store = torch.distributed.FileStore(f"{session.scratch}/{config['name']}", workers)
                join_on_loopback(file_store, rank, workers, stage.device)
            relay.post(ReturnValue(ray.get_runtime_context().get_node_id()))
            # One for all of a runner's trials, as process groups are never freed.
            world = World(stage.device)
            for turn in itertools.count():
                run_stage(
                    stage,
                    relay.post,
                    lambda: relay.stop,
                    functools.partial(abort, relay.post_now),
                    world,
                )
                if not stage.trial:
                    break
                if (turn + 1) % _TRIALS_PER_COMPILER_RESET == 0:
                    torch.compiler.reset()
                if rank == 0:
                    relay.post_now(ReturnValue(_IDLE))
                while not (assigned := ray.get(config["message_queue"].assigned.remote(turn))):
                    time.sleep(POLL_SECONDS)
                stage = assigned[0]
                if stage is None:
                    break
    finally:
        relay.flush()


def fit_in_thread(trainer: Any) -> Future[Any]:
    """Runs `trainer.fit()` in a thread. In the main one it would take Ctrl-C, and abort without saving."""
    outcome: Future[Any] = Future()

    def fit() -> None:
        try:
            outcome.set_result(trainer.fit())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return outcome


def _explain(error: BaseException) -> DuoScaleError:
    """Explains a failure that no worker lived to report."""
    text = str(error).strip()
    if isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError):
        return PlacementLostError("something else took the resources first")
    if "ModuleNotFoundError" in text or "ImportError" in text:
        cause = next(line for line in reversed(text.splitlines()) if "Error" in line)
        return DuoScaleError(f"a Ray node lacks a package ({cause.strip()}); `duo-scale doctor` shows which")
    return WorkerLostError(" ".join(" ".join(text.splitlines()[:3]).split()))
