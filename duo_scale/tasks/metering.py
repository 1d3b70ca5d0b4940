"""Records the GPU hours that a stage's workers use, and stops them at the spending cap.

Every launch that trains is metered, since a cap may be set later. A worker on a CPU counts as a GPU.
"""

import contextlib
import logging
import math
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from time import monotonic

from duo_scale.errors import DuoScaleError, StoppedError
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.registry.launches import Launch
from duo_scale.registry.run import SPENDING
from duo_scale.registry.spending import Activity, Spending
from duo_scale.runtime.world import World
from duo_scale.tasks.evaluation_specs import (
    EvaluateTask,
    JudgeRealTask,
    JudgeTask,
    MetricTask,
    SampleTask,
    StagedTask,
)
from duo_scale.tasks.specs import TrainTask

log = logging.getLogger(__name__)

# A kill loses at most this much of the count.
_SECONDS_BETWEEN_RECORDS = 30
# A store that is away must not keep a failed worker from ending.
_SECONDS_FOR_LAST_RECORD = 30

# A run's name, and what is being done with it.
Account = tuple[str, Activity]


class Meter:
    """Shares out the workers' time among the runs. A thread stores it, so that no step waits for that."""

    def __init__(self, launch: Launch, registry: Registry, workers: int) -> None:
        self._launch = launch
        self._cap = launch.record.cap
        self._workers = workers
        self._registry = registry
        # A restart or a requeued job belongs to the same launch, and needs records of its own.
        self._name = f"{launch.id}-{uuid.uuid4().hex[:8]}"
        self._lock = threading.Lock()
        self._account: Account | None = None
        self._since = monotonic()
        self._seconds: dict[Account, float] = defaultdict(float)
        self._stored: dict[Account, float] = {}
        # When these workers will have used what was left at the last count, and when to count again.
        self._deadline = math.inf
        self._next_count = math.inf
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_recording, daemon=True)

    def start(self) -> None:
        self._count(self._since)
        self._thread.start()

    def close(self) -> None:
        """Stores the last of the time, unless that has been tried already."""
        if self._thread.is_alive() and not self._closing.is_set():
            self._closing.set()
            self._thread.join(_SECONDS_FOR_LAST_RECORD)

    def charge(self, task: StagedTask) -> None:
        """Gives the time from now on to the task's run. The first task also gets the time before it."""
        with self._lock:
            self._settle()
            self._account = _account_of(task)

    def is_cap_reached(self) -> bool:
        return monotonic() >= self._deadline

    def hours_over_cap(self) -> float:
        """Returns how far the spending is beyond the cap, which is negative until that is reached."""
        return (monotonic() - self._deadline) * self._workers / 3600

    def _settle(self) -> None:
        if self._account:
            now = monotonic()
            self._seconds[self._account] += now - self._since
            self._since = now

    def _keep_recording(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_SECONDS_BETWEEN_RECORDS)
            try:
                recorded_until = self._record()
                if not is_last and recorded_until >= self._next_count:
                    self._count(recorded_until)
            except DuoScaleError as error:
                log.warning("The count of GPU hours is behind: %s.", error)

    def _record(self) -> float:
        """Stores the time that has been used, and returns the moment up to which it has."""
        with self._lock:
            self._settle()
            until = self._since
            unstored = self._seconds.items() - self._stored.items()
        for account, seconds in unstored:
            name, activity = account
            # A task may fail before it has created its run.
            if run := self._registry.find(name):
                spending = Spending(
                    run_created=run.record.created,
                    launch=self._launch.id,
                    activity=activity,
                    workers=self._workers,
                    seconds=seconds,
                )
                run.store.write(f"{SPENDING}/{self._name}-{activity}.json", spending.encode())
                self._stored[account] = seconds
        return until

    def _count(self, recorded_until: float) -> None:
        """Adds up what all launches have recorded, which includes the trials that run beside this one."""
        if self._cap is None:
            return
        # This reads journals, which the training's own registry may be adding to meanwhile.
        hours_left = self._cap.gpu_hours - self._cap.hours_spent(Registry(self._launch.root))
        seconds_left = 3600 * hours_left / self._workers
        self._deadline = recorded_until + seconds_left
        # Counting reads every run. Until this moment, even all of them at once would use only half the rest.
        self._next_count = recorded_until + seconds_left / (2 * max(1, len(self._cap.runs)))


def _account_of(task: StagedTask) -> Account | None:
    match task:
        case TrainTask():
            return task.run, "training"
        case EvaluateTask() | SampleTask() | JudgeRealTask():
            return run_of(task.ref), "evaluation"
        case JudgeTask() | MetricTask():
            return run_of(task.samples.ref), "evaluation"
    return None


@contextlib.contextmanager
def metering(launch: Launch, registry: Registry, world: World) -> Iterator[Meter]:
    """Runs a meter on the first worker. A stop at the cap becomes an error that no backend restarts."""
    cap = launch.record.cap
    meter = Meter(launch, registry, world.size)
    if cap or launch.record.runs:
        world.on_leader(meter.start)
    try:
        yield meter
    except StoppedError as stop:
        # The others wait for this below, as the first of them to fail would take the leader with it.
        meter.close()
        if cap and (hours_over := world.on_leader(meter.hours_over_cap)) >= 0:
            raise cap.error(str(stop), cap.gpu_hours + hours_over) from None
        raise
    finally:
        meter.close()
