"""A launch is one start of a command. What it leaves in the root lets any terminal watch or cancel it."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field

from duo_scale.config.choice import PluginRef
from duo_scale.config.environment import redact
from duo_scale.config.site import RaySite
from duo_scale.errors import (
    CapReachedError,
    DamagedError,
    DuoScaleError,
    RayRefusedError,
    RayUnavailableError,
    StoppedError,
    UnknownFormatError,
    UserError,
)
from duo_scale.registry.spending import SpendingCap
from duo_scale.storage.records import Part, Record, now
from duo_scale.storage.store import Store, open_store

R = TypeVar("R", bound=Record)
BackendName = Literal["local", "ray", "ray-job", "slurm"]
Device = Literal["cpu", "cuda"]

_LAUNCHES = "launches"
_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{6}")
_CANCEL = "cancel"
_LOG = "log"
# The errors that a watcher must tell apart, by their stored names. The most specific come first.
_ERRORS: dict[str, type[DuoScaleError]] = {
    "ray-refused": RayRefusedError,
    "ray": RayUnavailableError,
    "mistake": UserError,
    "stop": StoppedError,
    "cap": CapReachedError,
    "other": DuoScaleError,
}


class LaunchRecord(Record):
    """What a launch was asked to do, and on which backend."""

    FORMAT: ClassVar[str] = "duo-scale/launch"
    VERSION: ClassVar[int] = 3
    NAME: ClassVar[str] = "launch.json"

    created: str
    code_version: str
    backend: BackendName
    title: str
    # The runs that it trains, and the name that it goes by. If it trains none, that is the run that it reads.
    runs: list[str]
    subject: str
    # The runs that it only reads, such as a teacher and a judge.
    reads: list[str] = Field(default_factory=list)
    request: dict[str, Any]
    ray: RaySite
    # The code that its processes may load from the root.
    plugins: list[PluginRef] = Field(default_factory=list)
    cap: SpendingCap | None = None

    @property
    def runs_used(self) -> list[str]:
        """The runs that must not be deleted while the launch lasts."""
        return list(dict.fromkeys([self.subject, *self.runs, *self.reads]))


class Submission(Record):
    """The scheduler's jobs that run a launch."""

    FORMAT: ClassVar[str] = "duo-scale/submission"
    VERSION: ClassVar[int] = 2
    NAME: ClassVar[str] = "submission.json"

    cluster: str
    # From each job's name to its id, in order.
    jobs: dict[str, str]
    folder: str | None = None
    # A sweep's job, and the run that each of its elements trains.
    array_job: str | None = None
    array_runs: tuple[str, ...] = ()
    # The same for the array before it, which trains the steps that several trials share.
    shared_job: str | None = None
    shared_runs: tuple[str, ...] = ()

    @property
    def arrays(self) -> dict[str | None, tuple[str, ...]]:
        """The runs of each job array, by the job's name."""
        return {self.array_job: self.array_runs, self.shared_job: self.shared_runs}


class HeartbeatRecord(Record):
    """A launch's sign of life, which the process that leads the work rewrites every few seconds."""

    FORMAT: ClassVar[str] = "duo-scale/pulse"
    NAME: ClassVar[str] = "pulse.json"

    time: str
    host: str
    process: str | None
    activity: str


class Ending(Record):
    """How a launch ended. `cause` names the class of its error, if it had one."""

    FORMAT: ClassVar[str] = "duo-scale/ending"
    NAME: ClassVar[str] = "ending.json"

    time: str
    state: Literal["finished", "failed", "stopped", "cancelled"]
    cause: str | None
    message: str

    @property
    def error(self) -> DuoScaleError | None:
        return None if self.cause is None else _ERRORS.get(self.cause, DuoScaleError)(self.message)


class Stage(Part):
    """All that a worker is told. It reads its tasks from the launch."""

    root: str
    launch: str
    device: Device
    # The worker runs only this stage's tasks, or only this trial of a sweep. With neither, it runs all tasks.
    name: str | None = None
    trial: str | None = None

    @property
    def attempt(self) -> str:
        """The name under which a trial's failure is filed.

        Shared steps have their own, so that a failure in them does not count against the rest of the trial.
        """
        return f"{self.launch}/shared" if self.name == "shared" else self.launch

    def open(self) -> "Launch":
        return Launch.open(open_store(self.root), self.launch)


class Launch:
    """Reads and writes the records and the log of one launch."""

    def __init__(self, root: Store, id: str, record: LaunchRecord) -> None:
        self.root = root
        self.id = id
        self.record = record
        self.store = self.store_of(root, id)

    @staticmethod
    def store_of(root: Store, id: str) -> Store:
        return root.child(f"{_LAUNCHES}/{id}")

    @classmethod
    def draft(cls, root: Store, record: LaunchRecord) -> Self:
        """Makes a launch that is not yet in the root. Ids sort by time."""
        moment = datetime.now(UTC)
        suffix = f"{moment.microsecond // 4000:02x}{secrets.token_hex(2)}"
        return cls(root, f"{moment:%Y%m%d-%H%M%S}-{suffix}", record)

    def commit(self) -> None:
        """Writes a draft's record to the root, which makes the launch visible."""
        self.store.write(LaunchRecord.NAME, self.record.encode())

    @classmethod
    def open(cls, root: Store, id: str) -> Self:
        """Opens the launch in a process that it started, perhaps on another machine."""
        if record := LaunchRecord.find(cls.store_of(root, id), LaunchRecord.NAME):
            return cls(root, id, record)
        raise UserError(
            f"launch {id} is not in {root.url} as this node sees it; every node needs the same root, "
            "so use a bucket or a shared file system"
        )

    @classmethod
    def find(cls, root: Store, id: str) -> Self | None:
        record = _find(LaunchRecord, cls.store_of(root, id), LaunchRecord.NAME)
        return cls(root, id, record) if record else None

    @staticmethod
    def ids(root: Store) -> list[str]:
        """Lists the launches' ids, newest first."""
        return [id for id in reversed(root.list(_LAUNCHES)) if _ID.fullmatch(id)]

    @classmethod
    def newest_first(cls, root: Store) -> Iterator[Self]:
        return (launch for id in cls.ids(root) if (launch := cls.find(root, id)))

    def runs_of(self, trial: str) -> list[str]:
        """Lists the runs of a sweep's trial. One that distils is named after the last of its rounds."""
        stem = re.match(r".*\.seed[0-9]+-(?=[a-z-]+[0-9]+$)", trial)
        return [name for name in self.record.runs if name.startswith(stem[0])] if stem else [trial]

    def stage(self, device: Device, name: str | None = None, trial: str | None = None) -> Stage:
        return Stage(root=self.root.url, launch=self.id, device=device, name=name, trial=trial)

    def is_named(self, name: str) -> bool:
        """Says whether `name` is the launch's id, or a run that it trains or reads."""
        return name in (self.id, self.record.subject, *self.record.runs)

    def note(self, record: Submission | HeartbeatRecord) -> None:
        """Stores the record, in place of any earlier one of its kind."""
        self.store.write(record.NAME, record.encode())

    def submission(self) -> Submission | None:
        return _find(Submission, self.store, Submission.NAME)

    def heartbeat(self) -> HeartbeatRecord | None:
        return _find(HeartbeatRecord, self.store, HeartbeatRecord.NAME)

    def ending(self) -> Ending | None:
        return _find(Ending, self.store, Ending.NAME)

    def end(self, error: DuoScaleError | None) -> None:
        """Records how the launch ended. The first ending stands, as later ones only follow from it."""
        cause = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), None)
        state: Any = "failed" if error else "finished"
        if cause == "stop":
            state = "cancelled" if self.is_cancelled() else "stopped"
        elif cause == "cap":
            state = "stopped"
        ending = Ending(time=now(), state=state, cause=cause, message=redact(str(error or "")))
        self.store.create(Ending.NAME, ending.encode())

    @contextlib.contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """Ends the launch if the block raises one of our errors or is interrupted."""
        try:
            yield
        except (DuoScaleError, KeyboardInterrupt) as error:
            self.end(error if isinstance(error, DuoScaleError) else StoppedError("stopped"))
            raise

    def cancel(self) -> None:
        self.store.write(_CANCEL, now().encode())

    def is_cancelled(self) -> bool:
        return self.store.exists(_CANCEL)

    @staticmethod
    def new_log_part() -> str:
        """Returns the name of a new part of the log. Objects cannot be appended to, so a log has many."""
        return f"{time.time_ns():020d}.txt"

    def write_log(self, part: str, text: str, is_whole: bool) -> None:
        """Writes one part of the log. A whole one ends in an empty line, which says that it will not grow."""
        content = redact(text)
        if is_whole:
            content += "\n"
        self.store.write(f"{_LOG}/{part}", content.encode(errors="backslashreplace"))

    def add_to_log(self, text: str) -> None:
        """Adds one line, from a process that keeps no log of its own."""
        self.write_log(self.new_log_part(), f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n", is_whole=True)

    def log_lines(self, seen: dict[str, int | None]) -> Iterator[str]:
        """Yields the log's new lines.

        `seen` maps each part to the bytes read so far, or to None once it is whole. It is updated in place.
        """
        for part in self.store.list(_LOG):
            if (start := seen.get(part, 0)) is not None:
                content = self.store.read(f"{_LOG}/{part}")
                yield from filter(None, content[start:].decode(errors="replace").splitlines())
                seen[part] = None if content.endswith(b"\n\n") else len(content)


def _find(kind: type[R], store: Store, name: str) -> R | None:
    """Reads a record, or returns None if it is damaged or too new. No work depends on these records."""
    try:
        return kind.find(store, name)
    except (DamagedError, UnknownFormatError):
        return None
