"""Whether a launch is alive, as far as this machine can tell."""

from dataclasses import dataclass

from duo_scale.errors import DuoScaleError
from duo_scale.registry.launches import HeartbeatRecord, Launch
from duo_scale.runtime.processes import is_alive
from duo_scale.storage.records import age

# Many heartbeats long: clocks differ, and a store may be slow.
SILENCE_SECONDS = 180
_STALL_SECONDS = 60


@dataclass(frozen=True)
class Status:
    """A launch's state, a line that says more, and the error with which it ended, if any."""

    # queued, running, finished, failed, stopped, cancelled, lost or unknown.
    state: str
    detail: str = ""
    error: DuoScaleError | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def is_over(self) -> bool:
        return not self.is_active and self.state != "unknown"


def activity(heartbeat: HeartbeatRecord | None) -> str:
    """Describes what a launch is doing, by its last heartbeat.

    An old heartbeat is reported as a stall: a frozen process cannot say that it is, and its last report would
    still promise a time left.
    """
    if heartbeat is None:
        return "starting"
    silence = age(heartbeat.time)
    if silence < _STALL_SECONDS:
        return heartbeat.activity
    return f"Stalled: no word from {heartbeat.host} for {silence:.0f} s."


def status_by_heartbeat(
    launch: Launch, heartbeat: HeartbeatRecord | None, error_type: type[DuoScaleError] = DuoScaleError
) -> Status:
    """Tells a running launch from a lost one: by its process if that is here, else by its heartbeat's age."""
    last_seen = heartbeat.time if heartbeat else launch.record.created
    alive = is_alive(heartbeat.process) if heartbeat else None
    if alive or (alive is None and age(last_seen) < SILENCE_SECONDS):
        return Status("running", activity(heartbeat))
    where = f" on {heartbeat.host}" if heartbeat else ""
    detail = f"its process{where} was last heard of at {last_seen}"
    return Status("lost", detail, error_type(f"launch {launch.id} is lost: {detail}"))
