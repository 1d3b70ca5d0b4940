"""Trials dealt out by Ray Tune, each a Ray Train run of its own. Import this only once Ray is connected."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
import ray.tune

from duo_scale.config.site import RaySite
from duo_scale.errors import (
    DuoScaleError,
    RayUnavailableError,
    StoppedError,
    StoreError,
    WorkerLostError,
    first_line,
)
from duo_scale.launch.crew import Crew
from duo_scale.launch.messages import Answer, Failure, Inbox, reporting_to
from duo_scale.launch.on_ray.mailbox import POLL_SECONDS, Courier, open_mailbox
from duo_scale.launch.on_ray.restarts import Restarts
from duo_scale.launch.on_ray.room import Room
from duo_scale.launch.on_ray.train import WorkerEnvironment, fit_into, run_group
from duo_scale.registry.catalog import Registry
from duo_scale.runtime.progress import ProgressSink
from duo_scale.storage.store import open_store
from duo_scale.tasks.specs import Job, TrialTask

# A trial only steers its workers. It needs no CPU, and belongs on the one node that is never reclaimed.
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_SECONDS_TO_ASK = 10


@dataclass(frozen=True)
class _Shared:
    jobs: dict[str, Job]
    crew: Crew
    site: RaySite
    environment: WorkerEnvironment
    scratch: str
    mailbox: Any


def _trial(config: dict[str, str], shared: _Shared) -> None:
    courier = Courier(shared.mailbox, listens=True)
    try:
        with reporting_to(courier.post, f"trial {config['run']}"):
            courier.deliver()
            shared.environment.set_variables()
            _see_through(shared.jobs[config["run"]], shared, courier)
    finally:
        courier.post(Answer((config["run"], "ended")))
        courier.deliver()


def _see_through(job: Job, shared: _Shared, courier: Courier) -> None:
    (task,), registry = job.tasks, Registry(open_store(job.root))
    assert isinstance(task, TrialTask)
    restarts = Restarts(shared.site, registry, [task.trial.run])
    # The room that it waits for may be another trial's, so only the sweep can tell that there is none.
    patient = shared.site.model_copy(update={"wait_minutes": math.inf})
    while not courier.stop and not task.is_done(registry):
        courier.post(Answer((task.trial.run, "waiting")))
        taken = Room(shared.crew, patient).take(lambda: courier.stop)
        courier.post(Answer((task.trial.run, "working")))
        try:
            try:
                run_group(
                    job, taken, shared.environment, shared.scratch, courier.post, lambda _: courier.stop
                )
                return
            except WorkerLostError as error:
                restarts.allow(error)
        except (StoppedError, StoreError):
            raise
        except DuoScaleError as error:
            task.fail(registry, job.launch, error)
            return


class _Supervisor(ray.tune.Stopper):
    """Tune kills what it stops, so it is told to only once every trial has saved."""

    is_over = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.is_over


def run_trials(
    jobs: Sequence[Job],
    crew: Crew,
    concurrency: int,
    site: RaySite,
    environment: WorkerEnvironment,
    scratch: str,
    report: ProgressSink,
    should_stop: Callable[[], bool],
) -> None:
    # The trials write their own TensorBoard logs, and their scores are in the registry.
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_STRICT_METRIC_CHECKING="1")
    by_run = {task.trial.run: job for job in jobs for task in job.tasks if isinstance(task, TrialTask)}
    shared, supervisor = _Shared(by_run, crew, site, environment, scratch, open_mailbox()), _Supervisor()
    tuner = ray.tune.Tuner(
        ray.tune.with_resources(ray.tune.with_parameters(_trial, shared=shared), _ON_THE_HEAD),
        param_space={"run": ray.tune.grid_search(list(by_run))},
        tune_config=ray.tune.TuneConfig(
            max_concurrent_trials=concurrency, trial_name_creator=lambda trial: trial.config["run"]
        ),
        run_config=ray.tune.RunConfig(
            name="sweep", storage_path=f"{scratch}/tune", verbose=0, stop=supervisor
        ),
    )
    outcome: Future[Any] = Future()
    threading.Thread(target=fit_into, args=(tuner, outcome), daemon=True).start()
    inbox, ended, worked = Inbox(report), False, time.monotonic()
    while not ended:
        time.sleep(POLL_SECONDS)
        ended = outcome.done()
        # What a trial passes on, such as a store that is away, would befall the others too.
        is_stopping = should_stop() or inbox.cause() is not None
        for message in ray.get(shared.mailbox.collect.remote(is_stopping)):
            inbox.receive(message)
        doing = set(dict(inbox.answers).values())
        supervisor.is_over = is_stopping and "working" not in doing
        if "working" in doing or "waiting" not in doing:
            worked = time.monotonic()
        elif time.monotonic() - worked > 60 * site.wait_minutes + _SECONDS_TO_ASK:
            no_room = f"Ray had no room for a trial within {site.wait_minutes:g} min (site.ray.wait_minutes)"
            inbox.receive(Failure(RayUnavailableError(no_room)))
    if cause := inbox.cause():
        raise cause
    if should_stop():
        raise StoppedError("stopped")
    if error := outcome.exception() or next(iter(outcome.result().errors), None):
        raise WorkerLostError(f"Ray Tune lost a trial: {first_line(error)}")
