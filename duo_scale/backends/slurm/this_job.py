"""What a job's ranks and its script both know of it."""

import contextlib
import os
import time
from pathlib import Path

from duo_scale.backends.slurm import commands
from duo_scale.config.environment import redact
from duo_scale.errors import DuoScaleError
from duo_scale.registry.launches import Launch

OUT_OF_TIME = os.EX_TEMPFAIL
FAILURE = "failure.txt"
_SECONDS_BETWEEN_POLLS = 1800


def job_id() -> str:
    """Returns this job's id, as ARRAY_INDEX for an element of an array.

    An array's last element has the array's own id, by which scontrol would requeue all of them.
    """
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def status_file(folder: Path) -> Path:
    """Returns the file in which the first rank says why it stopped.

    srun's own status may be that of a rank that it killed.
    """
    return folder / f"{job_id()}_{restarts()}_stopped.txt"


def _place_in_chain() -> str:
    """Returns the job's name and array index, which unlike its id stay the same when it is submitted anew."""
    return f"{os.environ['SLURM_JOB_NAME']}_{os.environ.get('SLURM_ARRAY_TASK_ID', 0)}"


def setbacks_file(folder: Path) -> Path:
    """Returns the file that lists how each attempt ended, and how far the work had come by then."""
    return folder / f"{_place_in_chain()}_setbacks.txt"


def outages_file(folder: Path) -> Path:
    """Returns the file that lists the attempts that ended while the store was away."""
    return folder / f"{_place_in_chain()}_outages.txt"


def failure_file(folder: Path) -> Path:
    """Returns the file that says why this job gave up, if the root could not be told.

    Each trial of a sweep has its own, so that the others go on.
    """
    return folder / f"{_place_in_chain()}_{FAILURE}"


def end_launch(launch: Launch | None, folder: Path, error: DuoScaleError) -> None:
    """Records the launch's failure in the root, or in the job's folder if the root cannot be reached."""
    if launch:
        with contextlib.suppress(DuoScaleError):
            launch.end(error)
            return
    failure_file(folder).write_text(redact(str(error)))


def leave_before_the_limit(folder: Path, seconds: float) -> None:
    """Ends this process `seconds` before the job's time limit. It runs in a thread.

    A job that still hangs at its limit is killed with its script, and so is never requeued.
    """
    while True:
        pause = 30.0
        with contextlib.suppress(commands.SlurmError):
            left = commands.seconds_in(commands.ask("squeue", "-h", "-a", "-j", job_id(), "-o", "%L").strip())
            # Asked again each time, as an administrator may move the limit.
            pause = _SECONDS_BETWEEN_POLLS if left is None else min(_SECONDS_BETWEEN_POLLS, left - seconds)
        if pause <= 0:
            with contextlib.suppress(OSError):
                status_file(folder).write_text(str(OUT_OF_TIME))
            os._exit(OUT_OF_TIME)
        time.sleep(pause)
