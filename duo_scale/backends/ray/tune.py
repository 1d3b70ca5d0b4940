"""Trials dealt out by Ray Tune, to a pool of Ray Train workers. A Driver calls `run_trials`."""

import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import ray.tune
from ray.tune.search import Searcher

from duo_scale.backends.base import WorkerSpec
from duo_scale.backends.messages import MessageReceiver, Post
from duo_scale.backends.ray.driver import Session
from duo_scale.backends.ray.message_queue import POLL_SECONDS, on_this_node, open_message_queue
from duo_scale.backends.ray.placement import Placement
from duo_scale.backends.ray.restarts import MovingError
from duo_scale.backends.ray.train import fit_in_thread
from duo_scale.backends.ray.worker_pool import TrialQueue, serve_trials
from duo_scale.config.site import RaySite
from duo_scale.errors import DuoScaleError, RayUnavailableError, StoppedError, WorkerLostError, first_line
from duo_scale.registry.catalog import Registry
from duo_scale.registry.launches import Stage
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.registry.sweeps import SweepFolder
from duo_scale.storage.store import open_store

log = logging.getLogger(__name__)

# A trial only waits for its runner. It needs no CPU, and belongs on the one node that is never reclaimed.
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_SECONDS_TO_ASK = 10


class _RootSearcher(Searcher):
    """Suggests the trials in their order, and has Optuna choose the open ones. Its state is the root."""

    def __init__(self, stages: list[Stage]) -> None:
        super().__init__(metric=VALIDATION_METRIC, mode="min")
        self._stages = stages
        self._suggested = 0
        launch = stages[0].open()
        self._uses_optuna = SweepFolder(launch.root, launch.record.subject).record().sweep.search == "optuna"

    def suggest(self, trial_id: str) -> dict[str, Any]:
        stage = self._stages[self._suggested]
        labels = {}
        if self._uses_optuna:
            from duo_scale.tasks.run import trial_of
            from duo_scale.tasks.trial import choose_trial

            # The trial's worker would try again, and record the failure as that trial's.
            with contextlib.suppress(DuoScaleError):
                task = trial_of(stage)
                registry = Registry(open_store(stage.root))
                if not task.is_done(registry):
                    labels = choose_trial(task, registry).labels
        self._suggested += 1
        return {"number": self._suggested - 1, "run": stage.trial, "labels": labels}

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """Does nothing, as the root has the result already, and would still have it after a kill."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


def _run_trial(config: dict[str, Any], stages: list[Stage], session: Session, trial_queue: Any) -> None:
    """Acts as one of Tune's trials: queues the stage for a runner, waits, and reports its last bound.

    It first waits for all trials of earlier waves to end.
    """

    def wait_for(awaited: list[Stage]) -> None:
        while not ray.get(trial_queue.have_ended.remote(awaited)):
            time.sleep(POLL_SECONDS)

    stage = stages[config["number"]]
    wait_for([earlier for earlier in stages[: config["number"]] if earlier.name != stage.name])
    ray.get(trial_queue.offer.remote(stage))
    wait_for([stage])
    session.set_variables()
    # If the store cannot be reached, it is for the runners to say so.
    with contextlib.suppress(DuoScaleError):
        run = Registry(open_store(stage.root)).find(config["run"])
        history = run.history if run else []
        validated = [row for row in history if VALIDATION_METRIC in row]
        if validated:
            row = validated[-1]
            ray.tune.report({VALIDATION_METRIC: row[VALIDATION_METRIC], "step": row["step"]})


class _Stopper(ray.tune.Stopper):
    """Ends the trials that are still waiting, once every runner has saved and ended."""

    is_over = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.is_over


def run_trials(
    waves: list[list[Stage]],
    spec: WorkerSpec,
    most: int,
    site: RaySite,
    session: Session,
    post: Post,
    should_stop: Callable[[], bool],
) -> None:
    """Runs as many trials at once as fit, up to `most`. When more would fit, they save to start again.

    A wave begins once the one before it has ended.
    """
    placement = Placement(spec, site, most)
    stages = [stage for wave in waves for stage in wave]
    concurrency = max(1, placement.take(should_stop) // spec.workers)
    log.info("Starting Ray Tune: %d trials, %d at a time, with %s each.", len(waves[-1]), concurrency, spec)
    # The trials write their own TensorBoard logs, and one that failed has no bound to report.
    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_STRICT_METRIC_CHECKING="1")
    message_queue = open_message_queue()
    trial_queue = on_this_node(TrialQueue).remote(len(stages))
    stopper = _Stopper()
    runner = on_this_node(serve_trials, max_retries=0)
    runners = [runner.remote(spec, site, session, message_queue, trial_queue) for _ in range(concurrency)]
    trial = ray.tune.with_parameters(_run_trial, stages=stages, session=session, trial_queue=trial_queue)
    tuner = ray.tune.Tuner(
        ray.tune.with_resources(trial, _ON_THE_HEAD),
        tune_config=ray.tune.TuneConfig(
            search_alg=_RootSearcher(stages),
            num_samples=len(stages),
            max_concurrent_trials=concurrency,
            reuse_actors=True,
            trial_name_creator=lambda trial: trial.config["run"],
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=ray.tune.RunConfig(
            name="sweep",
            storage_path=f"{session.scratch}/tune",
            verbose=0,
            stop=stopper,
            # A runner would wait for ever for the offer of a trial that is lost.
            failure_config=ray.tune.FailureConfig(fail_fast=True),
        ),
    )
    outcome = fit_in_thread(tuner)
    receiver = MessageReceiver(post)
    trial_states = Counter[str]()
    is_asked_to_stop = False
    last_active = time.monotonic()
    lost: BaseException | None = None
    while runners or not outcome.done():
        time.sleep(POLL_SECONDS)
        ended, runners = ray.wait(runners, num_returns=len(runners), timeout=0) if runners else ([], [])
        try:
            ray.get(ended)
        except ray.exceptions.RayError as error:
            lost = error
        if not is_asked_to_stop:
            left = len(stages) - trial_states["ended"]
            if trial_states["up"] == concurrency and concurrency < min(most, left):
                placement.look_for_more(left)
            else:
                placement.stop_looking()
            is_asked_to_stop = should_stop() or placement.can_grow
        # What a trial passes on, such as a full disk, would befall the others too.
        is_stopping = is_asked_to_stop or bool(lost or receiver.cause()) or outcome.done()
        for message in ray.get(message_queue.collect.remote(is_stopping)):
            receiver.receive(message)
        # Each result is a trial and its new state, so the dictionary keeps each trial's latest.
        trial_states = Counter(dict(receiver.results).values())
        stopper.is_over = is_stopping and not runners
        if trial_states["starting"] or trial_states["up"] or not trial_states["waiting"]:
            last_active = time.monotonic()
        elif time.monotonic() - last_active > 60 * site.wait_minutes + _SECONDS_TO_ASK:
            no_room = f"Ray had no room for a trial within {site.wait_minutes:g} min (site.ray.wait_minutes)"
            receiver.receive(RayUnavailableError(no_room))
    is_unexplained = not is_asked_to_stop and isinstance(receiver.cause(), StoppedError | None)
    if is_unexplained:
        lost = lost or outcome.exception() or next(iter(outcome.result().errors), None)
        if lost:
            raise WorkerLostError(f"Ray Tune lost a trial: {first_line(lost)}")
    cause = receiver.cause()
    if cause is None and is_asked_to_stop:
        cause = StoppedError("stopped")
    if placement.can_grow and isinstance(cause, StoppedError):
        raise MovingError("with more workers")
    if cause:
        raise cause
