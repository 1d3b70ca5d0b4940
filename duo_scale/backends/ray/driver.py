"""A process that is connected to Ray, for the length of one function.

Ray ends a driver whose head has gone, and cleans up after one that has ended. So the command itself never
connects, and is always left to restart the work or to take it elsewhere.
"""

import contextlib
import functools
import io
import math
import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from duo_scale.backends.base import WorkerSpec
from duo_scale.backends.children import run_children
from duo_scale.backends.messages import Post
from duo_scale.backends.ray.connect import connected, passed_on, probe_address
from duo_scale.backends.ray.embedded import embedded_ray, scratch_folder
from duo_scale.backends.stop import Stop
from duo_scale.config.environment import stall_seconds
from duo_scale.errors import RayRefusedError, WorkerLostError, first_line
from duo_scale.runtime.processes import threads_per_worker
from duo_scale.runtime.progress import ProgressSink, ignore_progress

_JOIN_SECONDS = 150


@dataclass(frozen=True)
class Session:
    """What a driver's workers need to know of it."""

    address: str | None
    scratch: str
    # The threads of each worker of a private Ray.
    threads: int
    home: str = field(default_factory=lambda: str(Path.home()))
    defaults: dict[str, str] = field(default_factory=passed_on)

    def set_variables(self) -> None:
        """Sets a worker's environment.

        A cluster's nodes keep their own values. A private Ray's workers get the user's HOME back.
        """
        if self.address:
            for name, value in self.defaults.items():
                os.environ.setdefault(name, value)
        else:
            os.environ["HOME"] = self.home


@dataclass(frozen=True)
class Driver:
    """Joins the cluster at `address`, or starts a private Ray with room for the `private` workers."""

    address: str | None
    private: WorkerSpec | None = None
    with_code: bool = True

    def call(
        self,
        function: str,
        *arguments: object,
        report: ProgressSink = ignore_progress,
        stop: Stop | None = None,
        seconds: float = math.inf,
    ) -> Any:
        """Returns `function(*arguments, session, post, should_stop)`, as run in a new process.

        The function goes by its name in this package, as its module may import Ray only once connected.
        """
        with scratch_folder() as scratch:
            workers = self.private.workers if self.private else 1
            session = Session(self.address, scratch, threads_per_worker(workers))
            serve = functools.partial(self._serve, function, arguments, session)
            return run_children({"Ray's driver": serve}, report, stop or Stop(), seconds)[0]

    def ask(self, function: str, *arguments: object) -> Any:
        """Calls a function that takes no time, so that a long silence means that Ray cannot be joined."""
        probe_address(str(self.address))
        try:
            return self.call(function, *arguments, seconds=_JOIN_SECONDS)
        except (TimeoutError, WorkerLostError):
            raise RayRefusedError(
                f"cannot join the Ray cluster at {self.address}. That takes a Ray node on this machine; from "
                "elsewhere, give the job server's address, as http://HOST:8265"
            ) from None

    def _serve(
        self,
        function: str,
        arguments: tuple[object, ...],
        session: Session,
        post: Post,
        should_stop: Callable[[], bool],
    ) -> Any:
        """Connects to Ray and calls the function. This runs in the driver's process."""
        # A signal for the command's process group must not reach Ray's processes, which would not save.
        os.setsid()
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        if stall_seconds():
            # For a worker that freezes with no peer to notice. It is long, so that peers report first.
            os.environ.setdefault("RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", str(60 + 2 * stall_seconds()))
        if spec := self.private:
            gpus = spec.workers if spec.device == "cuda" else 0
            connection = embedded_ray(spec.workers, gpus, session.scratch)
        else:
            connection = connected(str(self.address), self.with_code)
        # Tune prints a banner and its scratch folder, however quiet it is told to be.
        with connection, contextlib.redirect_stdout(io.StringIO()):
            import ray

            try:
                return pkgutil.resolve_name(f"{__package__}.{function}")(
                    *arguments, session, post, should_stop
                )
            except ray.exceptions.RayError as error:
                raise WorkerLostError(f"Ray failed: {first_line(error)}") from None
