"""What a backend is: it starts, watches and stops the workers of one launch."""

import abc
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from duo_scale.backends.status import Status, status_by_heartbeat
from duo_scale.backends.stop import Stop
from duo_scale.config.recipe import Resources
from duo_scale.config.site import Site
from duo_scale.errors import DuoScaleError
from duo_scale.registry.launches import BackendName, Device, Launch
from duo_scale.runtime.processes import is_alive
from duo_scale.runtime.progress import ProgressSink

CPU_WORKERS = 2


@dataclass(frozen=True)
class Work:
    """What is left of a request, as far as a backend needs to know it."""

    resources: Resources
    # In order. SLURM makes a job of each; elsewhere one group of workers runs them all.
    stages: Sequence[str]
    # A sweep's stages, with the trials that train side by side in each, and how many may do so at once.
    arrays: Mapping[str, Sequence[str]] = field(default_factory=dict)
    concurrency: int = 1
    # The most workers that a stage can keep busy, for the stages that have such a limit.
    most_workers: Mapping[str, int] = field(default_factory=dict)

    def workers_in(self, stage: str, asked: int) -> int:
        """Returns how many of the workers that were asked for this stage can use."""
        return min(asked, self.most_workers.get(stage, asked))

    def trials_in(self, stage: str) -> Sequence[str | None]:
        """Returns the stage's trials. A stage that is no part of a sweep has the one entry None."""
        return self.arrays.get(stage) or [None]

    @property
    def worker_stages(self) -> list[str]:
        return [stage for stage in self.stages if stage not in ("prepare", "report")]


@dataclass(frozen=True)
class WorkerSpec:
    """How many workers a group has, and of what kind."""

    device: Device
    workers: int
    # The fewest workers that will do, on a backend that can grow and shrink.
    fewest: int | None = None
    # The nodes are yet to be started, and the device and the number may change with them.
    is_pending: bool = False

    @property
    def unit(self) -> str:
        """Returns Ray's name for the resource of which each worker takes one."""
        return "GPU" if self.device == "cuda" else "CPU"

    @property
    def needed(self) -> int:
        """Returns the fewest workers with which the group can start."""
        return min(self.fewest or self.workers, self.workers)

    def __str__(self) -> str:
        count = f"{self.needed} to {self.workers}" if self.needed < self.workers else str(self.workers)
        noun = "workers" if self.workers > 1 else "worker"
        return f"{count} {self.unit} {noun}"


class Backend(abc.ABC):
    """Starts, watches and stops the workers of one launch.

    The defaults suit workers that live only as long as the command that started them.
    """

    name: ClassVar[BackendName]
    # A scheduler takes the whole launch, with its preparing and its report, and outlives the command.
    is_scheduler: ClassVar[bool] = False
    # Whether the launch can read this machine's files where it runs.
    shares_files: ClassVar[bool] = True

    def __init__(self, launch: Launch, site: Site) -> None:
        self.launch = launch
        self.site = site

    @abc.abstractmethod
    def check(self, resources: Resources) -> None:
        """Refuses at once what cannot run here. The launch is not yet in the root."""

    def connect(self, resources: Resources) -> None:  # noqa: B027
        """Refuses what takes a while to find out, before hours go into preparing the data."""

    @abc.abstractmethod
    def start(self, work: Work, report: ProgressSink, stop: Stop) -> None:
        """Starts the workers. A scheduler returns once it has the work, and the others once it is done."""

    def recover(self, error: DuoScaleError, stop: Stop) -> None:
        """Raises unless the workers should be started again after this error."""
        raise error

    def status(self) -> Status:
        """Finds out how a launch that has recorded no ending is doing."""
        return status_by_heartbeat(self.launch, self.launch.heartbeat())

    def cancel(self, force: bool) -> None:
        """Removes work that is waiting. With `force`, also ends work that is running, unsaved."""
        heartbeat = self.launch.heartbeat()
        if force and heartbeat and heartbeat.process and is_alive(heartbeat.process):
            os.kill(int(heartbeat.process.split("/")[1]), signal.SIGKILL)
