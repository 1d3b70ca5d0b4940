"""The pool of workers that runs a sweep's trials.

Each of its trial runners keeps one Ray Train worker group, and runs trial after trial on it.
"""

import contextlib
import functools
import math
import time
from collections import deque
from typing import Any, Literal

import ray

from duo_scale.backends.base import WorkerSpec
from duo_scale.backends.messages import ReturnValue, fail_trial, reporting_to
from duo_scale.backends.ray.driver import Session
from duo_scale.backends.ray.message_queue import POLL_SECONDS, MessageRelay
from duo_scale.backends.ray.restarts import Restarts
from duo_scale.backends.ray.train import run_group
from duo_scale.config.site import RaySite
from duo_scale.errors import DuoScaleError, WorkerLostError
from duo_scale.registry.launches import Stage

# Idle workers are then let go, as the trial that the others wait for may need their place.
_IDLE_SECONDS = 30


def _is_done(stage: Stage) -> bool:
    # Tune's trials import this module too, and have no use for torch.
    from duo_scale.tasks.run import is_done

    return is_done(stage)


class TrialQueue:
    """The Ray actor through which Tune's trials hand their work to the runners, and learn of its end."""

    def __init__(self, trials: int) -> None:
        self._untaken = trials
        self._offered = deque[Stage]()
        self._ended = set[Stage]()

    def offer(self, stage: Stage) -> None:
        self._offered.append(stage)

    def take(self) -> Stage | Literal["none yet", "no more"]:
        if not self._offered:
            return "none yet" if self._untaken else "no more"
        self._untaken -= 1
        return self._offered.popleft()

    def end(self, stage: Stage) -> None:
        self._ended.add(stage)

    def have_ended(self, stages: list[Stage]) -> bool:
        return self._ended.issuperset(stages)


def serve_trials(
    spec: WorkerSpec, site: RaySite, session: Session, message_queue: Any, trial_queue: Any
) -> None:
    """Runs trials from the queue until there are no more. Each runner is one Ray task of this function."""
    relay = MessageRelay(message_queue, listens=True)
    # The resources that it waits for may be another runner's, so only the sweep can tell that there are none.
    runner = _TrialRunner(
        spec, site.model_copy(update={"wait_minutes": math.inf}), session, relay, trial_queue
    )
    # A failure reaches the driver as a message.
    with contextlib.suppress(Exception), reporting_to(relay.post, "a trial runner of the sweep"):
        relay.flush()
        session.set_variables()
        runner.run()
    runner.end_trial()


class _TrialRunner:
    """Takes trials from the queue, and runs them on one worker group, which it restarts after a loss."""

    def __init__(
        self, spec: WorkerSpec, site: RaySite, session: Session, relay: MessageRelay, trial_queue: Any
    ) -> None:
        self._spec = spec
        self._site = site
        self._session = session
        self._relay = relay
        self._trial_queue = trial_queue
        self._stage: Stage | None = None

    def run(self) -> None:
        while self._next_trial():
            try:
                self._train_with_restarts()
            except DuoScaleError as error:
                if self._stage:
                    fail_trial(self._stage, error)

    def end_trial(self) -> None:
        """Tells the driver and the queue that the current trial, if there is one, has ended."""
        if stage := self._stage:
            self._relay.post(ReturnValue((stage, "ended")))
            ray.get(self._trial_queue.end.remote(stage))
        self._stage = None
        self._relay.flush()

    def _next_trial(self, patience: float = math.inf) -> Stage | None:
        """Ends the current trial, and takes the next one that has work left.

        Returns None if there are no more, if the sweep is stopping, or after waiting for `patience` seconds.
        """
        self.end_trial()
        deadline = time.monotonic() + patience
        while not self._relay.stop and (stage := ray.get(self._trial_queue.take.remote())) != "no more":
            if stage == "none yet":
                if time.monotonic() > deadline:
                    break
                time.sleep(POLL_SECONDS)
                continue
            self._stage = stage
            launch = stage.open()
            # An earlier trial may have ended this one, by its verdict or by spending the budget.
            if not _is_done(stage):
                self._restarts = Restarts(self._site.retries, launch.root, launch.runs_of(stage.trial))
                return stage
            self.end_trial()
        return None

    def _train_with_restarts(self) -> None:
        relay = self._relay
        next_trial = functools.partial(self._next_trial, _IDLE_SECONDS)
        while self._stage and not relay.stop and not _is_done(self._stage):
            try:
                run_group(
                    self._stage,
                    self._spec,
                    self._site,
                    self._session,
                    relay.post,
                    lambda: relay.stop,
                    next_trial,
                )
                return
            # An outage would befall the others too, so it is passed on, and the whole sweep starts again.
            except WorkerLostError as error:
                if self._stage:
                    self._restarts.allow(error, relay.stop)
