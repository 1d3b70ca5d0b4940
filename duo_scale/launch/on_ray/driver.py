"""Running a job on Ray, through lost workers and changing room.

Each worker group has a driver process of its own. Ray ends a driver whose head has gone, and cleans up after
one that has ended, so this process is always left to restart the work or to take it elsewhere.
"""

import contextlib
import functools
import io
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from duo_scale.config.site import RaySite
from duo_scale.errors import StoppedError, WorkerLostError, first_line
from duo_scale.launch.children import run_children
from duo_scale.launch.crew import Crew
from duo_scale.launch.messages import Post
from duo_scale.launch.on_ray.capacity import capacity
from duo_scale.launch.on_ray.connect import connected, passed_on
from duo_scale.launch.on_ray.embedded import embedded_ray, scratch_folder
from duo_scale.launch.on_ray.restarts import Restarts
from duo_scale.launch.stop import Stop
from duo_scale.registry.catalog import Registry
from duo_scale.registry.launches import Launch
from duo_scale.runtime.processes import available_cores, threads_each
from duo_scale.runtime.progress import ProgressSink
from duo_scale.tasks.specs import Job

if TYPE_CHECKING:
    from duo_scale.launch.on_ray.train import WorkerEnvironment

log = logging.getLogger(__name__)


def run_on_ray(
    launch: Launch, job: Job, crew: Crew, address: str | None, report: ProgressSink, stop: Stop
) -> None:
    """On the cluster at `address`, or on a private Ray instance."""
    _persist(launch, functools.partial(_drive, job, crew, address, launch.record.ray), report, stop)


def sweep_on_ray(
    launch: Launch,
    jobs: list[Job],
    crew: Crew,
    concurrency: int | None,
    address: str | None,
    report: ProgressSink,
    stop: Stop,
) -> None:
    """As many trials at once as fit, unless `concurrency` allows fewer."""
    if address:
        size = capacity(address)
        units = (size.most or size.now).get(crew.unit, 0)
    else:
        import torch

        units = torch.cuda.device_count() if crew.device == "cuda" else available_cores()
    fitting = len(jobs) if units < 0 else max(1, int(units) // crew.workers)
    at_once = min(fitting, concurrency or fitting, len(jobs))
    _persist(
        launch, functools.partial(_drive_sweep, jobs, crew, at_once, address, launch.record.ray), report, stop
    )


def _persist(launch: Launch, drive: Callable[..., bool], report: ProgressSink, stop: Stop) -> None:
    restarts = Restarts(
        launch.record.ray, Registry(launch.root), [launch.record.subject, *launch.record.runs]
    )
    while True:
        try:
            with scratch_folder() as scratch:
                if run_children({"Ray's driver": functools.partial(drive, scratch)}, report, stop) == [True]:
                    return
            log.info("Saved, in order to go on with more workers.")
        except WorkerLostError as error:
            if stop.is_set():
                raise StoppedError(f"stopped without saving, as {error}") from None
            restarts.allow(error)


@contextlib.contextmanager
def _session(crew: Crew, groups: int, address: str | None, scratch: str) -> Iterator["WorkerEnvironment"]:
    # A signal for the command's process group must not reach Ray's processes, which would not save.
    os.setsid()
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
    home, workers = str(Path.home()), crew.workers * groups
    with connected(address) if address else embedded_ray(workers, workers * (crew.device == "cuda"), scratch):
        import ray

        from duo_scale.launch.on_ray.train import WorkerEnvironment

        try:
            if address:
                yield WorkerEnvironment({}, passed_on())
            else:
                yield WorkerEnvironment({"HOME": home}, {}, threads_each(workers))
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"Ray failed: {first_line(error)}") from None


def _drive(
    job: Job,
    crew: Crew,
    address: str | None,
    site: RaySite,
    scratch: str,
    post: Post,
    should_stop: Callable[[], bool],
) -> bool:
    """True once the job is done, and False if it saved in order to grow."""
    if not address:
        log.info("Starting Ray with %s.", crew)
    with _session(crew, 1, address, scratch) as environment:
        from duo_scale.launch.on_ray.room import Room
        from duo_scale.launch.on_ray.train import run_group

        room = Room(crew, site)
        taken = room.take(should_stop)
        if address:
            log.info("Starting %s on the Ray cluster at %s.", taken, address)
        try:
            run_group(
                job,
                taken,
                environment,
                scratch,
                post,
                lambda up: should_stop() or (up and room.look_for_more()),
            )
        except StoppedError:
            if should_stop() or not room.can_grow:
                raise
            return False
    return True


def _drive_sweep(
    jobs: list[Job],
    crew: Crew,
    at_once: int,
    address: str | None,
    site: RaySite,
    scratch: str,
    post: Post,
    should_stop: Callable[[], bool],
) -> bool:
    log.info("Starting Ray Tune: %d trials, %d at a time, with %s each.", len(jobs), at_once, crew)
    # Tune prints a banner and its scratch folder, however quiet it is told to be.
    with _session(crew, at_once, address, scratch) as environment, contextlib.redirect_stdout(io.StringIO()):
        from duo_scale.launch.on_ray.tune import run_trials

        run_trials(jobs, crew, at_once, site, environment, scratch, post, should_stop)
    return True
