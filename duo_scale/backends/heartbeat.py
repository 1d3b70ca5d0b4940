"""Keeping a launch's heartbeat and log up to date, and hearing of its cancellation."""

import contextlib
import logging
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator

from duo_scale.backends.messages import crash_of
from duo_scale.backends.ray.connect import in_kuberay_job
from duo_scale.backends.stop import Stop
from duo_scale.errors import CapReachedError, DuoScaleError, StoppedError
from duo_scale.registry.launches import HeartbeatRecord, Launch
from duo_scale.runtime.processes import process_identity
from duo_scale.runtime.progress import Progress, ProgressFormatter, ProgressSink, to_both
from duo_scale.storage.records import now

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_HEARTBEAT_SECONDS = 10
_SECONDS_BETWEEN_LINES = 30
_LOG_PART_CHARACTERS = 2**16
# A store that is away must not keep a failed command from ending.
_SECONDS_FOR_LAST_WRITES = 30


class Heartbeat(logging.Handler):
    """A log handler that keeps a launch's log and heartbeat in the root, and polls for its cancellation.

    All writing is done from a thread, so that the work never waits for the store.
    """

    def __init__(self, launch: Launch, stop: Stop) -> None:
        super().__init__()
        self._launch = launch
        self._stop = stop
        self._formatter = ProgressFormatter(_SECONDS_BETWEEN_LINES)
        self._activity = "starting"
        self._lines: deque[str] = deque()
        self._part = launch.new_log_part()
        self._text = ""
        self._written_length = 0
        self._task = ""
        self._last_heartbeat = -math.inf
        self._leaving = threading.Event()
        self._outcomes: list[DuoScaleError | None] = []
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)

    def __enter__(self) -> "Heartbeat":
        logging.getLogger("duo_scale").addHandler(self)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("duo_scale").removeHandler(self)
        self._leaving.set()
        self._thread.join(_SECONDS_FOR_LAST_WRITES)

    def emit(self, record: logging.LogRecord) -> None:
        self._activity = record.getMessage().partition("\n")[0]
        self._add_line(record.getMessage())

    def report(self, progress: Progress) -> None:
        self._activity = self._formatter.line(progress)
        if progress.task != self._task:
            self._task = progress.task
            self._last_heartbeat = -math.inf
        if self._formatter.is_due(progress):
            self._add_line(self._activity)

    def conclude(self, error: DuoScaleError | None) -> None:
        """Has the launch's ending recorded once its log is complete. None means that it finished."""
        self._outcomes.append(error)

    def _add_line(self, text: str) -> None:
        self._lines.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text.rstrip()}\n")

    def _keep_writing(self) -> None:
        while True:
            with contextlib.suppress(DuoScaleError):
                self._write_log()
                if time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
                    self._write_heartbeat()
                if not self._stop.is_set() and self._launch.is_cancelled():
                    self._stop.ask()
            if self._leaving.wait(_POLL_SECONDS):
                break
        with contextlib.suppress(DuoScaleError):
            self._write_log(is_last=True)
            for error in self._outcomes:
                self._launch.end(error)

    def _write_heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()
        process = process_identity(os.getpid())
        self._launch.note(
            HeartbeatRecord(time=now(), host=socket.gethostname(), process=process, activity=self._activity)
        )

    def _write_log(self, is_last: bool = False) -> None:
        """Rewrites the log's current part if it has grown, and begins a new part once that is full."""
        while self._lines:
            self._text += self._lines.popleft()
        is_whole = is_last or len(self._text) > _LOG_PART_CHARACTERS
        if len(self._text) > self._written_length or (is_whole and self._text):
            self._launch.write_log(self._part, self._text, is_whole)
            self._written_length = len(self._text)
        if is_whole:
            self._part = self._launch.new_log_part()
            self._text = ""
            self._written_length = 0


def _must_stay_stopped(error: DuoScaleError, launch: Launch) -> bool:
    return isinstance(error, CapReachedError) or (isinstance(error, StoppedError) and launch.is_cancelled())


@contextlib.contextmanager
def supervising(launch: Launch, show: ProgressSink) -> Iterator[tuple[ProgressSink, Stop]]:
    """Keeps the launch's heartbeat and log for as long as the block lasts, and records how it ended."""
    with Stop().listening() as stop, Heartbeat(launch, stop) as heartbeat:
        try:
            yield to_both(heartbeat.report, show), stop
        except DuoScaleError as error:
            heartbeat.conclude(error)
            if in_kuberay_job() and _must_stay_stopped(error, launch):
                error.exit_code = 0
            raise
        except KeyboardInterrupt:
            heartbeat.conclude(StoppedError("stopped without saving"))
            raise
        except Exception as error:
            heartbeat.conclude(crash_of("duo-scale", error))
            raise
        heartbeat.conclude(None)
