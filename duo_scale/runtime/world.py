"""The workers that run a task together."""

import itertools
import os
import resource
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from duo_scale.config.environment import store_patience
from duo_scale.errors import DuoScaleError, UserError, WorkerLostError
from duo_scale.runtime.hardware import require_recent_driver

T = TypeVar("T")

# The first worker holds a socket to every other for the rendezvous, and one for each gloo group.
_SOCKETS_A_PEER = 4
_OTHER_FILES = 256
_EXHAUSTED = object()
_KEEP_ALIVE_SECONDS = 60.0


def collective_timeout() -> timedelta:
    """Returns a timeout that is long enough for a peer that is waiting for the store."""
    return timedelta(seconds=store_patience(), minutes=10)


def allow_open_files(workers: int) -> None:
    """Raises the soft limit on open files, which SLURM copies from the login shell and is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _SOCKETS_A_PEER * workers + _OTHER_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise UserError(
            f"{workers} workers need {needed} open files each, and {socket.gethostname()} allows {hard}; "
            "have its hard limit raised (ulimit -Hn), or lower --workers"
        )
    # NCCL and the store's client need many more of their own.
    wanted = max(needed, 2**16) if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def join_process_group(device_type: str, store: dist.Store, rank: int, world_size: int) -> None:
    """Starts torch's default group, with NCCL on GPUs and gloo elsewhere."""
    if device_type == "cuda":
        if torch.version.cuda is None:
            raise UserError(f"torch on {socket.gethostname()} was built without CUDA; install a CUDA build")
        if not torch.cuda.is_available():
            require_recent_driver()
            raise WorkerLostError(f"torch sees no GPU on {socket.gethostname()}")
        # A scheduler may show each worker only its own GPU.
        alone = torch.cuda.device_count() == 1
        torch.cuda.set_device(0 if alone else int(os.environ.get("LOCAL_RANK", 0)))
    allow_open_files(world_size)
    backend = "nccl" if device_type == "cuda" else "gloo"
    timeout = collective_timeout()
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world_size)
    # NCCL's groups meet through the store at their first collective, for which a peer may be as late.
    store.set_timeout(timeout)


class World:
    """This worker's rank, device and collectives. Without a process group it is a world of one.

    Small messages travel over a gloo group of their own, so agreeing on something never waits for a GPU.
    """

    def __init__(self, device_type: str, alone: bool = False) -> None:
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if device_type == "cuda" else "cpu")
        joined = dist.is_initialized() and not alone
        self.rank = dist.get_rank() if joined else 0
        self.size = dist.get_world_size() if joined else 1
        self._control: Any = self.new_group(range(self.size)) if joined else None
        self.hosts = self.gather(socket.gethostname())

    @staticmethod
    def new_group(ranks: Sequence[int]) -> Any:
        """Creates a gloo group of these ranks. Every worker must call it."""
        return dist.new_group(list(ranks), backend="gloo", timeout=collective_timeout())

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Returns every worker's value, in rank order, on every worker."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sums a tensor over the workers, on the CPU."""
        values = values.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(values, group=self._control)
        return values

    def in_step(self, work: Iterator[object], pieces: int, advance: Callable[[int, int], None]) -> None:
        """Exhausts each worker's `work`, of about `pieces` items, one item at a time on all workers together.

        A worker that ends early keeps pace with the others, so all make the same calls of `advance(done,
        total)`.
        """
        for done in itertools.count(1):
            has_advanced = next(work, _EXHAUSTED) is not _EXHAUSTED
            if not any(self.gather(has_advanced)):
                break
            advance(done, max(pieces, done) + 1)
        advance(1, 1)

    def start_maximum(self, values: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Starts taking a CPU tensor's maximum over the workers, and returns a function that waits for it."""
        work = dist.all_reduce(values, dist.ReduceOp.MAX, self._control, async_op=True)

        def wait() -> torch.Tensor:
            work.wait()
            return values

        return wait

    def on_all(self, action: Callable[[], object]) -> None:
        """Runs `action` on every worker, and raises on all of them if it fails on any."""
        failure = None
        try:
            action()
        except DuoScaleError as error:
            failure = error
        if first := next(filter(None, self.gather(failure)), None):
            raise first

    def on_leader(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0, and gives every worker its result or its failure."""
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = action()
            except DuoScaleError as error:
                outcome[1] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome, src=0, group=self._control)
        result, failure = outcome
        if failure is not None:
            raise failure
        return result

    def on_leader_without_timeout(self, action: Callable[[], T]) -> T:
        """Does as `on_leader`, for an action that reads or copies whole checkpoints and may take any time.

        Meanwhile a thread of rank 0 tells the others that it is alive. They still time out if it freezes.
        """
        is_done = threading.Event()

        def keep_alive() -> None:
            while not self.on_leader(lambda: is_done.wait(_KEEP_ALIVE_SECONDS)):
                pass

        def act_and_keep_alive() -> T:
            thread = threading.Thread(target=keep_alive, daemon=True)
            thread.start()
            try:
                return action()
            finally:
                is_done.set()
                thread.join()

        if not self.is_leader:
            keep_alive()
        return self.on_leader(act_and_keep_alive)
