"""Following and cancelling a launch that runs elsewhere."""

import logging
import signal
import time
from collections.abc import Callable

from duo_scale.backends.choice import backend_of
from duo_scale.backends.status import Status
from duo_scale.backends.stop import Stop
from duo_scale.errors import StoppedError, StoreOutageError
from duo_scale.registry.launch_summaries import launch_summaries
from duo_scale.registry.launches import Launch
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)

# Polls grow rarer, because a cluster's controller serves everyone.
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
_PAUSE_GROWTH = 0.02


def status_of(launch: Launch) -> Status:
    """Returns the launch's recorded ending, or else what its backend can find out."""
    ending = launch.ending()
    if ending is None:
        found = backend_of(launch).status()
        # It may have recorded its ending meanwhile. A listing makes NFS forget that the record was missing.
        if found.is_over and launch.store.list(""):
            ending = launch.ending()
        if ending is None:
            return found
    return Status(ending.state, ending.message, ending.error)


def current_launches(root: Store) -> list[tuple[Launch, Status]]:
    """Lists, oldest first, the launches that are not over, and each command's latest unless it finished."""
    current = []
    titles = set()
    for id, summary in launch_summaries(root).items():
        is_latest = summary.title not in titles
        titles.add(summary.title)
        is_past = summary.ending == "finished" or (summary.ending and not is_latest)
        if not is_past and (launch := Launch.find(root, id)):
            status = status_of(launch)
            if not status.is_over or (is_latest and status.state != "finished"):
                current.append((launch, status))
    return current[::-1]


def follow(
    launch: Launch, show_line: Callable[[str], None], should_leave: Callable[[], bool] = lambda: False
) -> Status:
    """Shows the log's lines until the launch is over or `should_leave` is true. Returns its status."""
    seen: dict[str, int | None] = {}
    started = time.monotonic()
    waiting_for = ""
    while True:
        try:
            status = status_of(launch)
            for line in launch.log_lines(seen):
                show_line(line)
        except StoreOutageError:
            # The launch outlasts an outage, and so must the command that may have to fall back for it.
            if should_leave():
                raise
            continue
        if status.is_over:
            return status
        if (
            status.state != "running"
            and status.detail != waiting_for
            and not status.detail.endswith(": None")
        ):
            waiting_for = status.detail
            log.info("%s%s.", status.detail[0].upper(), status.detail[1:])
        pause = min(_LONGEST_PAUSE, _SHORTEST_PAUSE + _PAUSE_GROWTH * (time.monotonic() - started))
        for _ in range(round(10 * pause)):
            if should_leave():
                return status
            time.sleep(0.1)


def cancel(launch: Launch, force: bool = False) -> None:
    """Cancels the launch, and removes its waiting jobs.

    Running work finds the request in the root, and saves in its own time.
    """
    launch.cancel()
    backend_of(launch).cancel(force)


def await_cancellation(launch: Launch, seconds: float) -> Status:
    """Waits for a cancelled launch to end, and records that it has."""
    deadline = time.monotonic() + seconds
    while (status := status_of(launch)).is_active and time.monotonic() < deadline:
        time.sleep(1)
        # A job that was being requeued is waiting only now.
        if status.state == "queued":
            cancel(launch)
    if status.is_active:
        return status
    launch.end(StoppedError("cancelled"))
    return status_of(launch)


def await_end(launch: Launch) -> None:
    """Follows a launch for the command that submitted it. Ctrl-C cancels it; logging out does not."""
    seen = set[str]()

    def show_line(line: str) -> None:
        if line not in seen:
            seen.add(line)
            log.info("%s", line, extra={"is_stamped": True})

    with Stop().listening() as stop:
        end = follow(launch, show_line, stop.is_set)
        if not end.is_over and signal.SIGINT in stop.signals:
            log.info("Cancelling; running work saves first. Press Ctrl-C again to stop watching.")
            cancel(launch)
            end = follow(launch, show_line)
    if not end.is_over:
        raise StoppedError(f"no longer watching launch {launch.id}, which goes on")
    if end.error:
        # SLURM forgets how a job ended. But "lost" is a guess, and an ending would stop any job that is left.
        if end.state != "lost":
            launch.end(end.error)
        raise end.error
