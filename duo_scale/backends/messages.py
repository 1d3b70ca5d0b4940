"""What workers send their driver, and what the driver does with it."""

import contextlib
import logging
import math
import os
import re
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from duo_scale.config.environment import redact
from duo_scale.errors import (
    CapReachedError,
    CredentialsError,
    DuoScaleError,
    StoppedError,
    StoreError,
    WorkerLostError,
    first_line,
)
from duo_scale.registry.launches import Stage
from duo_scale.registry.sweeps import SweepFolder
from duo_scale.runtime.progress import Progress, ProgressSink
from duo_scale.storage.folder import is_outage

log = logging.getLogger(__name__)

# A log message that is repeated within this time, as by several workers, is shown once.
_REPEAT_SECONDS = 60
_HARDWARE_FAULT = re.compile(
    r"gloo/transport|NCCL|CUDA (\w+ )?error|No CUDA GPUs|CUBLAS_STATUS|CUDNN_STATUS|\[CUDA\]"
)
# Errors of CUDA, its libraries and NCCL that another start would only repeat.
_OUR_FAULT = re.compile(
    r"device-side assert triggered|out of memory|no kernel image|too many resources requested"
    r"|invalid (configuration )?argument|invalid device ordinal"
    r"|NOT_SUPPORTED|INVALID_VALUE|ALLOC_FAILED|ncclInvalidArgument|Duplicate GPU"
)
# torch follows this line with hints and the driver's log, which may speak of other errors.
_CUDA_ERROR_LINE = re.compile(r"CUDA error: .*")
# NCCL's first line only says where it failed.
_NCCL_CAUSE = re.compile(r"\nLast error:\n(.+)")


@dataclass(frozen=True)
class LogMessage:
    """A line of a worker's log."""

    level: int
    text: str


@dataclass(frozen=True)
class ReturnValue:
    """A value that a worker returns to its driver."""

    value: Any


Message = Progress | LogMessage | DuoScaleError | ReturnValue
Post = Callable[[Message], None]


def explain(error: Exception, who: str) -> DuoScaleError:
    """Tells a fault of the hardware or of a peer, which a restart may cure, from a fault of the code."""
    if isinstance(error, DuoScaleError):
        return error
    kinds = {kind.__name__ for kind in type(error).__mro__}
    text = str(error)
    is_hardware = bool(kinds & {"DistError", "AcceleratorError", "RayActorError"}) or (
        isinstance(error, RuntimeError) and _HARDWARE_FAULT.search(text) is not None
    )
    statements = _CUDA_ERROR_LINE.findall(text) or [text]
    if is_outage(error) or (is_hardware and not any(map(_OUR_FAULT.search, statements))):
        summary = re.sub(r"^\[.*?\] |\. This is typically.*", "", text.strip().partition("\n")[0])
        if nccl_cause := _NCCL_CAUSE.search(text):
            summary = f"{summary}: {nccl_cause[1]}"
        return WorkerLostError(f"{who} lost a peer, its GPU or its disk: {summary}")
    return crash_of(who, error)


def crash_of(who: str, error: Exception) -> DuoScaleError:
    """Describes a fault of the code. The first line has its cause and place, as `status` shows no other."""
    cause = type(error).__name__
    if str(error).strip():
        cause += f": {first_line(error)}"
    if frames := traceback.extract_tb(error.__traceback__):
        cause += f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})"
    return DuoScaleError(redact(f"{who} crashed: {cause}\n{''.join(traceback.format_exception(error))}"))


def fail_trial(stage: Stage, crash: Exception, *passed_on: type[DuoScaleError]) -> None:
    """Records a trial's own failure, so that the sweep can go on. Raises one that would befall them all."""
    error = explain(crash, "a worker")
    shared = StoppedError, CapReachedError, StoreError, CredentialsError
    if stage.trial is None or isinstance(error, (*shared, *passed_on)):
        raise crash
    log.warning("Trial %s failed, and the others go on: %s", stage.trial, error)
    launch = stage.open()
    SweepFolder(launch.root, launch.record.subject).note_failure(stage.trial, stage.attempt, error)


class _Forwarder(logging.Handler):
    """A log handler that sends each record to the driver."""

    def __init__(self, post: Post) -> None:
        super().__init__()
        self._post = post

    def emit(self, record: logging.LogRecord) -> None:
        self._post(LogMessage(record.levelno, record.getMessage()))


@contextlib.contextmanager
def reporting_to(post: Post, who: str) -> Iterator[None]:
    """Sends a worker's log, and any failure, to the driver."""
    logger = logging.getLogger("duo_scale")
    logger.handlers = [_Forwarder(post)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        yield
    except Exception as error:
        post(explain(error, who))
        raise


def abort(post: Post, error: DuoScaleError) -> NoReturn:
    """Ends a worker at once: an orderly exit would wait for collectives that can no longer finish."""
    post(error)
    os._exit(1)


class MessageReceiver:
    """The driver's end: passes progress on, logs once what all workers log, and keeps results and errors."""

    def __init__(self, report: ProgressSink) -> None:
        self._report = report
        self._last_logged: dict[LogMessage, float] = {}
        self._errors: list[DuoScaleError] = []
        self.results: list[Any] = []

    def receive(self, message: Message) -> None:
        match message:
            case Progress():
                self._report(message)
            case LogMessage() if (
                time.monotonic() - self._last_logged.get(message, -math.inf) > _REPEAT_SECONDS
            ):
                self._last_logged[message] = time.monotonic()
                log.log(message.level, "%s", message.text)
            case DuoScaleError():
                self._errors.append(message)
            case ReturnValue():
                self.results.append(message.value)

    def cause(self) -> DuoScaleError | None:
        """Returns the error that best explains a failure, or None if there was none.

        The loss of a peer comes last, since it may only follow from that peer's own error.
        """
        return min(self._errors, key=lambda error: isinstance(error, WorkerLostError), default=None)
