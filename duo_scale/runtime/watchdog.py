"""Detecting stalled workers, by comparing each piece of work with earlier ones of its kind.

A frozen worker cannot report anything, so it is its peers, blocked in a collective, that notice. They
communicate through torch's key-value store, which needs no collective.
"""

import contextlib
import itertools
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from duo_scale.config.environment import STALL_VARIABLE, stall_seconds
from duo_scale.errors import WorkerLostError
from duo_scale.runtime.world import World

log = logging.getLogger(__name__)
T = TypeVar("T")

# Ends this process, once the error has reached whoever restarts it.
Abort = Callable[[WorkerLostError], None]

_TICK_SECONDS = 0.5
_TIMES_THE_SLOWEST = 10
_SHARE_BEFORE_WARNING = 1 / 3
_SECONDS_FOR_PEERS = 5
_TICKS_PER_HEARTBEAT = 6
_LEAST_SILENCE_SECONDS = 20
_STACK_FRAMES = 12
_COMPILER_FILES = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py")
# Shared counters: of resets of the clock, by workers that compile or wait for the store, and of reports.
_RESETS = "resets"
_REPORTERS = "reporters"


class Watchdog:
    """Times each kind of work that is announced to it, and from the second time on limits its duration."""

    def __init__(self) -> None:
        self._work: str | None = None
        self._thread = threading.get_ident()
        self._slowest: dict[str, float] = {}
        # Counted in ticks, so that time for which the whole job was suspended is not.
        self._elapsed = 0.0
        self._peers: dist.Store | None = None
        self._query_lock = threading.Lock()

    def expect(self, work: str | None) -> None:
        """Marks the previous work as done and `work` as begun. None has no time limit."""
        if self._work is not None:
            self._slowest[self._work] = max(self._elapsed, self._slowest.get(self._work, 0))
        self._work = work
        self._elapsed = 0.0

    @contextlib.contextmanager
    def watching(self, world: World, store_wait: Callable[[], float], abort: Abort | None) -> Iterator[None]:
        """Watches from a thread. `store_wait` gives the seconds this worker has waited for the store."""
        if world.size > 1:
            # A connection of its own, as the work may be blocked in the shared one.
            shared: Any = dist.distributed_c10d._get_default_store()
            self._peers = dist.PrefixStore("watchdog", shared.clone())
        stopping = threading.Event()
        arguments = world, stall_seconds(), store_wait, abort, stopping
        threading.Thread(target=self._watch, args=arguments, daemon=True).start()
        try:
            yield
        finally:
            stopping.set()

    def _watch(
        self,
        world: World,
        least_limit: float,
        store_wait: Callable[[], float],
        abort: Abort | None,
        stopping: threading.Event,
    ) -> None:
        """Warns of a stall, and later aborts.

        The clock starts again whenever any worker compiles or waits for the store.
        """
        resets = 0
        has_warned = False
        silences = self._silences(world)
        while least_limit and not stopping.wait(_TICK_SECONDS):
            self._elapsed += _TICK_SECONDS
            silence = next(silences)
            work = self._work
            elapsed = self._elapsed
            # Work that is done for the first time may take any time, but not with a peer that is frozen.
            if work not in self._slowest and silence >= max(least_limit, _LEAST_SILENCE_SECONDS):
                error = self._report(world, f"a worker was silent for {silence:.0f} s ({STALL_VARIABLE})")
                if abort:
                    abort(error)
                silences = self._silences(world)
            limit = max(least_limit, _TIMES_THE_SLOWEST * self._slowest.get(work or "", 0))
            if store_wait() > 2 * _TICK_SECONDS or (elapsed > 2 * _TICK_SECONDS and _is_compiling()):
                self._elapsed = 0.0
                self._query(lambda peers: peers.add(_RESETS, 1))
            elif work not in self._slowest or elapsed < limit * _SHARE_BEFORE_WARNING:
                has_warned = False
            elif (count := self._query(lambda peers: peers.add(_RESETS, 0)) or resets) > resets:
                resets = count
                self._elapsed = 0.0
            elif elapsed >= limit and self._elapsed >= limit:
                error = self._report(world, f"{work} was not done after {elapsed:.0f} s ({STALL_VARIABLE})")
                if abort:
                    abort(error)
                self._slowest[work] = elapsed
            elif not has_warned:
                has_warned = True
                log.warning("Stalled: %s is taking far longer than it has before.", work)

    def _silences(self, world: World) -> Iterator[float]:
        """Shows that this worker is alive, and yields at each tick how long the next one has not."""
        own, following = (f"alive/{rank % world.size}" for rank in (world.rank, world.rank + 1))

        def exchange(peers: dist.Store) -> int:
            peers.add(own, 1)
            return peers.add(following, 0)

        last_count = None
        silent_ticks = 0
        for tick in itertools.count():
            if world.size > 1:
                silent_ticks += 1
            if tick % _TICKS_PER_HEARTBEAT == 0:
                count = self._query(exchange)
                if count is not None and count != last_count:
                    last_count = count
                    silent_ticks = 0
            yield silent_ticks * _TICK_SECONDS

    def _query(self, query: Callable[[dist.Store], T]) -> T | None:
        """Queries the key-value store, or returns None: its server, the first worker, may be frozen."""
        if (peers := self._peers) is None or not self._query_lock.acquire(blocking=False):
            return None
        answer: Future[T | None] = Future()

        def run_query() -> None:
            found = None
            with contextlib.suppress(RuntimeError):
                found = query(peers)
            self._query_lock.release()
            answer.set_result(found)

        threading.Thread(target=run_query, daemon=True).start()
        try:
            return answer.result(_SECONDS_FOR_PEERS)
        except TimeoutError:
            return None

    def _report(self, world: World, what: str) -> WorkerLostError:
        """Builds the error. The first worker to get here logs all stacks, while the others wait."""
        own = "".join(traceback.format_stack(sys._current_frames()[self._thread], _STACK_FRAMES)).rstrip()
        self._query(lambda peers: peers.set(f"stack/{world.rank}", own))
        place = self._query(lambda peers: peers.add(_REPORTERS, 1))
        is_reporter = place in (None, 1)
        if place:
            time.sleep(_SECONDS_FOR_PEERS * (1 if is_reporter else 4))
        keys = {rank: f"stack/{rank}" for rank in range(world.size)}
        stacks = self._query(
            lambda peers: {rank: peers.get(key).decode() for rank, key in keys.items() if peers.check([key])}
        )
        # If the key-value store did not answer, its server, the first worker, is the one that is silent.
        silent = [] if world.is_leader else [0]
        if stacks:
            silent = [rank for rank in keys if rank not in stacks]
        ranks_at: dict[str, list[int]] = {}
        for rank, stack in (stacks or {world.rank: own}).items():
            ranks_at.setdefault(stack, []).append(rank)
        names = ", ".join(f"worker {rank} on {world.hosts[rank]}" for rank in silent)
        error = WorkerLostError(f"{what}, and {names} did not answer" if silent else what)
        if is_reporter:
            parts = (
                f"Stack of worker {', '.join(map(str, ranks))}:\n{stack}" for stack, ranks in ranks_at.items()
            )
            log.error("Stalled: %s.\n%s", error, "\n".join(parts))
        return error


def _is_compiling() -> bool:
    """Says whether any thread is compiling, as happens for minutes after a change of shape or phase."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_filename.endswith(_COMPILER_FILES) for frame in frames)
