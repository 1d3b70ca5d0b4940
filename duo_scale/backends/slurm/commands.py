"""Running SLURM's commands and parsing their output. Accounting is used only where it exists."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from duo_scale.errors import DuoScaleError, UserError
from duo_scale.runtime.processes import environment
from duo_scale.storage.retries import retry

T = TypeVar("T")

_COMMAND_SECONDS = 60
_SECONDS_BETWEEN_ATTEMPTS = 5
_SECONDS_FOR_A_BUSY_CONTROLLER = 600
_FINAL_ANSWERS = (
    "Invalid job id",
    "presently disabled",
    "permission denied",
    "not found",
    "violates",
    "Invalid partition",
)
# A user's own defaults would hide jobs from us, or change the format of their fields.
_OUTPUT_VARIABLES = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SLURM_TIME_FORMAT")
# As SBATCH_NAME, these would overrule what our scripts ask for.
_OUR_VARIABLES = (
    "ACCOUNT", "ARRAY_INX", "CONSTRAINT", "ERROR", "EXPORT", "GRES", "JOB_NAME", "NO_REQUEUE", "OPEN_MODE",
    "OUTPUT", "PARTITION", "QOS", "SIGNAL", "TIMELIMIT", "WAIT",
)  # fmt: skip
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_JWT")
_ENDED_STATES = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "REVOKED", "TIMEOUT",
)  # fmt: skip


class SlurmError(DuoScaleError):
    """One of SLURM's commands failed."""


def is_installed() -> bool:
    return all(map(shutil.which, ("sbatch", "srun", "squeue", "scontrol")))


def ask(*command: str, stdin: str = "") -> str:
    """Runs one of SLURM's commands, and returns its output."""
    try:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_OUTPUT_VARIABLES)}
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
            env=env,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {' '.join((done.stderr or done.stdout).split())}")
    return done.stdout


def own_environment() -> contextlib.AbstractContextManager[None]:
    """Hides the variables that would mislead sbatch, for the length of a block.

    The environment overrules #SBATCH lines, and inside a job it also describes that job.
    """
    nested = ("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()
    inherited = [
        name for name in os.environ if name.startswith(nested) and not name.startswith(_KEPT_VARIABLES)
    ]
    return environment(**dict.fromkeys([*inherited, *(f"SBATCH_{name}" for name in _OUR_VARIABLES)]))


def is_final(error: SlurmError) -> bool:
    """Says whether asking again would get the same answer."""
    return any(answer in str(error) for answer in _FINAL_ANSWERS)


def retry_while_busy(question: Callable[[], T]) -> T:
    """Asks until SLURM answers, so that a busy or restarting controller does not cost a run its place."""
    deadline = time.monotonic() + _SECONDS_FOR_A_BUSY_CONTROLLER

    def pause_after(error: Exception) -> float | None:
        if isinstance(error, SlurmError) and not is_final(error) and time.monotonic() <= deadline:
            return _SECONDS_BETWEEN_ATTEMPTS
        return None

    return retry(question, pause_after)


@functools.cache
def configuration() -> dict[str, str]:
    """Returns the cluster's settings, by name."""
    return dict(re.findall(r"^(\w+) += (.*)$", ask("scontrol", "show", "config"), re.MULTILINE))


def show(kind: str, name: str) -> dict[str, str]:
    """Returns the fields of a job or a node.

    Of two fields with one name the first counts, since users' own text comes later.
    """
    return dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", ask("scontrol", "show", kind, name))))


@dataclass(frozen=True)
class Partition:
    """A partition's time limit and size, the CPUs and GPUs of its typical node, and the most CPUs of any."""

    name: str
    minutes: int | None
    nodes: int
    cpus: int
    gpus: int
    most_cpus: int


@dataclass(frozen=True)
class _NodeGroup:
    """One line of sinfo, which describes the nodes of a partition that are alike."""

    # The partition's name, with a star if it is the default.
    label: str
    time_limit: str
    nodes: str
    cpus: str
    gres: str

    @property
    def name(self) -> str:
        return self.label.rstrip("*")

    @property
    def is_default(self) -> bool:
        return self.label.endswith("*")

    @property
    def gpus(self) -> int:
        """Counts a node's GPUs, from resources such as `gpu:h100:8(S:0-1)`."""
        without_sockets = re.sub(r"\(.*?\)", "", self.gres)
        counts = re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)", without_sockets)
        return sum(map(int, counts))


def partition(name: str | None) -> Partition:
    """Describes the named partition, the first of a comma-separated list, or the default one.

    Its typical node is of the most common kind, among those with GPUs if there are any.
    """
    if name:
        name = name.split(",")[0]
    listing = ask("sinfo", "-h", "-a", "-e", "-o", "%P|%l|%D|%c|%G")
    groups = [_NodeGroup(*line.split("|")) for line in listing.splitlines()]
    ours = [group for group in groups if (group.name == name if name else group.is_default)]
    if not ours:
        known = ", ".join(dict.fromkeys(group.name for group in groups))
        wanted = f"no partition {name!r}" if name else "no default partition"
        raise UserError(f"SLURM has {wanted}; set site.slurm.partition to one of {known}")
    typical = max(ours, key=lambda group: ("gpu" in group.gres, int(group.nodes)))
    minutes = (seconds_in(typical.time_limit) or 0) // 60
    return Partition(
        name=typical.name,
        minutes=minutes or None,
        nodes=sum(int(group.nodes) for group in ours),
        cpus=int(typical.cpus),
        gpus=typical.gpus,
        most_cpus=max(int(group.cpus) for group in ours),
    )


def seconds_in(duration: str) -> int | None:
    """Converts one of SLURM's durations to seconds. Returns None for "infinite" and the like."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@dataclass(frozen=True)
class JobState:
    """What SLURM says of one job."""

    state: str
    reason: str = ""
    name: str = ""
    # How long it has run since it last started.
    seconds: int = 0

    @property
    def is_alive(self) -> bool:
        return self.state not in _ENDED_STATES and self.reason != "DependencyNeverSatisfied"


def job_states(names: Iterable[str], comment: str) -> dict[str, JobState]:
    """Returns the states, by id, of the jobs that SLURM still remembers.

    Ids are reused, so the jobs are found by their names and their comment.
    """
    listing = ask(
        "squeue", "-h", "-a", "-r", "-t", "all", f"--name={','.join(names)}", "-o", "%i|%T|%r|%j|%M|%k"
    )
    states = {}
    for line in listing.splitlines():
        fields = line.split("|", 5)
        if fields[5:] == [comment]:
            id, state, reason, name, elapsed, _ = fields
            states[id] = JobState(state, reason, name, seconds_in(elapsed) or 0)
    return states


def final_states(jobs: dict[str, str]) -> dict[str, JobState]:
    """Returns the states, by id, of jobs that have left the queue. Without accounting there are none."""
    try:
        listing = ask(
            "sacct", "-n", "-P", "-X", f"--jobs={','.join(jobs.values())}", "-o", "JobID,State,JobName"
        )
    except SlurmError:
        return {}
    rows = (line.split("|", 2) for line in listing.splitlines())
    return {id: JobState(state.split()[0], name=name) for id, state, name in rows if jobs.get(name) == id}
