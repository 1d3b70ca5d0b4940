"""Helpers for processes: their threads, environment, signals and liveness."""

import atexit
import contextlib
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator
from multiprocessing.context import SpawnContext, SpawnProcess
from pathlib import Path

_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class _Process(SpawnProcess):
    """A spawned process that does not import its parent's main script."""

    def start(self) -> None:
        # Python would run the user's script again in the child, which needs nothing from it.
        main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


class Spawner(SpawnContext):
    """Starts fresh processes, also from a notebook or from a script without a `__main__` guard."""

    Process = _Process


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_per_worker(workers: int) -> int:
    """Returns the threads for each of this many workers: OMP_NUM_THREADS, or an equal share of the cores."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    return max(1, available_cores() // workers)


@contextlib.contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Sets environment variables for the length of the block. A value of None unsets one."""

    def assign(changes: dict[str, str | None]) -> None:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    previous = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(previous)


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Blocks SIGINT and SIGHUP, so that processes started in the block inherit that signal mask."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def follow_parent() -> None:
    """Makes this process exit when its parent dies, and leave Ctrl-C and hang-ups to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def skip_finalization(status: int) -> None:
    """Has this process end with `status` just before Python would tear the interpreter down.

    Python first waits for threads and runs exit handlers, as always. During the teardown, it kills any thread
    that asks for the GIL, and if that thread is inside C++ code, the process aborts with status 134. gloo's
    threads ask for the GIL to free a tensor, and `destroy_process_group` does not end them while anything
    refers to their group. Daemon threads and other libraries' thread pools can do the same.

    Call this last, and only in a process that is ours.
    """

    def leave() -> None:
        try:
            # The handler that was registered last runs first, so all the others are still to run.
            atexit.unregister(leave)
            atexit._run_exitfuncs()
            _flush_open_files()
        finally:
            os._exit(status)

    atexit.register(leave)


def _flush_open_files() -> None:
    """Writes out what the teardown would have: the standard streams, and files that a plug-in left open."""
    gc.unfreeze()
    files = [found for found in gc.get_objects() if type(found) in _BUFFERED_FILES]
    for file in files:
        # It may be closed, or be a pipe whose reader has gone.
        with contextlib.suppress(OSError, ValueError):
            if file.writable():
                file.flush()


def torchrun_rank() -> int | None:
    """Returns this process's rank, or None if torchrun did not start it."""
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def process_identity(pid: int) -> str | None:
    """Returns a process's unique MACHINE/PID/START, or None if it has ended or there is no /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = boot + os.readlink("/proc/self/ns/pid")
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    if state == "Z":
        return None
    start_time = fields[18]
    return f"{machine}/{pid}/{start_time}"


def is_alive(identity: str | None) -> bool | None:
    """Says whether the process is running, or returns None if it is on another machine."""
    own = process_identity(os.getpid())
    if identity is None or own is None or own.split("/")[0] != identity.split("/")[0]:
        return None
    return process_identity(int(identity.split("/")[1])) == identity
