"""What workers send their driver, and what the driver does with it."""

import contextlib
import logging
import math
import os
import signal
import stat
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from duo_scale.errors import DuoScaleError
from duo_scale.runtime.progress import Progress, ProgressSink

log = logging.getLogger(__name__)

STOPPING = "Saving before stopping. Press Ctrl-C again to stop without saving."
_ECHO_SECONDS = 60


@dataclass(frozen=True)
class Notice:
    level: int
    text: str


@dataclass(frozen=True)
class Failure:
    error: DuoScaleError
    # False for a crash, which may be only the echo of another worker's failure.
    explained: bool


Message = Progress | Notice | Failure
Post = Callable[[Message], None]


class _Forwarder(logging.Handler):
    def __init__(self, post: Post) -> None:
        super().__init__()
        self._post = post

    def emit(self, record: logging.LogRecord) -> None:
        self._post(Notice(record.levelno, record.getMessage()))


@contextlib.contextmanager
def reporting_to(post: Post, rank: int) -> Iterator[None]:
    """In a worker: send the package's log, and any failure, to the driver."""
    logger = logging.getLogger("duo_scale")
    logger.handlers, logger.propagate = [_Forwarder(post)], False
    logger.setLevel(logging.INFO)
    try:
        yield
    except DuoScaleError as error:
        post(Failure(error, explained=True))
        raise
    except Exception:
        post(Failure(DuoScaleError(f"worker {rank} crashed:\n{traceback.format_exc()}"), explained=False))
        raise


class Inbox:
    """In the driver: passes progress on, says once what all workers say, and remembers why they failed."""

    def __init__(self, report: ProgressSink) -> None:
        self._report = report
        self._said: dict[Notice, float] = {}
        self._failures: list[Failure] = []

    def receive(self, message: Message) -> None:
        match message:
            case Progress():
                self._report(message)
            case Notice() if time.monotonic() - self._said.get(message, -math.inf) > _ECHO_SECONDS:
                self._said[message] = time.monotonic()
                log.log(message.level, "%s", message.text)
            case Failure():
                self._failures.append(message)

    def cause(self) -> DuoScaleError | None:
        ranked = sorted(self._failures, key=lambda failure: not failure.explained)
        return ranked[0].error if ranked else None


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C, SIGTERM or a hang-up sets the event, so work can be saved. Another Ctrl-C does not wait."""
    requested = threading.Event()

    def handle(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGHUP:
            # Writing to the lost terminal would fail before the save. It no longer even passes for one.
            for stream in (1, 2):
                if stat.S_ISCHR(os.fstat(stream).st_mode):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        requested.set()

    if threading.current_thread() is not threading.main_thread():
        yield requested
        return
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup a hang-up is to be ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
