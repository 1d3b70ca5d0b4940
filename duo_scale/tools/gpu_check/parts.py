"""Runs each part of the acceptance test in a process group of its own, so that it cannot stop the others."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from duo_scale.errors import DuoScaleError, first_line
from duo_scale.runtime.display import display
from duo_scale.runtime.fallbacks import fallbacks_in
from duo_scale.runtime.processes import Spawner
from duo_scale.tools.gpu_check.record import CheckOutcome, CheckResult, Machine, Speed

_LOG_LINES_KEPT = 60

# What a part may measure and hand to the driver.
Measurement = Machine | Speed


class CheckFailedError(DuoScaleError):
    """A part found a fault."""


class NotTriedError(DuoScaleError):
    """A part cannot run on this machine."""


@dataclass(frozen=True)
class Job:
    """What a part is given."""

    # An empty folder, which is deleted afterwards.
    folder: Path
    # The file that receives everything that the part and its children print.
    log: Path
    # Hands over figures, which are kept even if the part fails later.
    send: Callable[[Measurement], None]


@dataclass(frozen=True)
class Check:
    """One part. `run` returns a sentence on what it showed, or raises an error."""

    name: str
    run: Callable[[Job], str]
    # The time limit.
    seconds: float


def run_together(
    checks: Sequence[Check], scratch: Path, receive: Callable[[Measurement], None]
) -> list[CheckResult]:
    """Runs the parts side by side, each until it ends or its time is up."""
    running: list[_PartProcess] = []
    results: dict[str, CheckResult] = {}
    try:
        for check in checks:
            running.append(_PartProcess(check, scratch))
        while running:
            wait([part.pipe for part in running], timeout=0.2)
            for part in list(running):
                if ending := part.poll(receive):
                    running.remove(part)
                    results[part.check.name] = part.finish(*ending)
    finally:
        for part in running:
            part.kill()
    return [results[check.name] for check in checks]


class _PartProcess:
    """A part's process, as the driver sees it."""

    def __init__(self, check: Check, scratch: Path) -> None:
        self.check = check
        self._log = scratch / f"{check.name}.log"
        self._log.touch()
        folder = scratch / check.name
        folder.mkdir()
        context = Spawner()
        self.pipe, child_pipe = context.Pipe(duplex=False)
        self._process = context.Process(target=_run_part, args=(check, folder, self._log, child_pipe))
        self._started = time.monotonic()
        self._process.start()
        child_pipe.close()

    def poll(self, receive: Callable[[Measurement], None]) -> tuple[CheckOutcome, str] | None:
        """Passes the part's figures on, and returns how it ended if it has."""
        while self.pipe.poll():
            try:
                message = self.pipe.recv()
            except EOFError:
                self._process.join(5)
                return "failed", f"Its process died with status {self._process.exitcode}."
            if isinstance(message, tuple):
                return message
            receive(message)
        if time.monotonic() - self._started > self.check.seconds:
            return "timed out", f"It did not end within {self.check.seconds:g} s. --patience 2 doubles that."
        return None

    def kill(self) -> None:
        assert self._process.pid is not None
        # A part that has only just started has no group yet.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        # A process that is stuck in a GPU's driver may never die.
        self._process.join(5)

    def finish(self, outcome: CheckOutcome, detail: str) -> CheckResult:
        """Ends the process and returns the result. A part that fell back to slower code has failed."""
        seconds = time.monotonic() - self._started
        self.kill()
        text = self._log.read_text("utf-8", "replace")
        fallbacks = fallbacks_in(text)
        if fallbacks and outcome == "passed":
            outcome = "failed"
        is_faulty = outcome in ("failed", "timed out")
        return CheckResult(
            name=self.check.name,
            outcome=outcome,
            seconds=seconds,
            detail=detail,
            fallbacks=fallbacks,
            log=text.splitlines()[-_LOG_LINES_KEPT:] if is_faulty else [],
        )


def _run_part(check: Check, folder: Path, log: Path, pipe: Connection) -> None:
    """Runs a part in its own process, with its output going to `log`, and sends back how it ended."""
    os.setsid()
    threading.Thread(target=_end_with_driver, daemon=True).start()
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    ending: tuple[CheckOutcome, str]
    try:
        with display():
            ending = "passed", check.run(Job(folder, log, pipe.send))
    except NotTriedError as error:
        ending = "not tried", str(error)
    except Exception as error:
        traceback.print_exc()
        is_ours = isinstance(error, DuoScaleError)
        ending = "failed", _cause(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
    sys.stderr.flush()
    pipe.send(ending)


def _cause(error: Exception) -> str:
    """Returns an error's first line and its last, which in a worker's traceback names the cause."""
    first, *others = str(error).strip().splitlines()
    return f"{first} {others[-1]}" if others else first


def _end_with_driver() -> None:
    """Waits for the driver to end, and then kills this part with all its children."""
    driver = multiprocessing.parent_process()
    assert driver is not None
    driver.join()
    os.killpg(0, signal.SIGKILL)
