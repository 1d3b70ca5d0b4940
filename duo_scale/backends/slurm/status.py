"""How a chain of jobs is doing, by SLURM's queue, its accounting and the jobs' own files."""

import os
from pathlib import Path

from duo_scale.backends.slurm import commands
from duo_scale.backends.slurm.this_job import FAILURE
from duo_scale.backends.status import SILENCE_SECONDS, Status, activity
from duo_scale.config.environment import redact
from duo_scale.errors import DuoScaleError, StoppedError
from duo_scale.registry.launches import Launch, Submission
from duo_scale.storage.records import age

_OUTPUT_LINES = 20


def reaches_slurm_of(submission: Submission) -> bool:
    """Says whether this machine's SLURM commands talk to the cluster that has these jobs."""
    return commands.is_installed() and commands.configuration()["ClusterName"] == submission.cluster


def chain_status(launch: Launch, submission: Submission) -> Status:
    """Returns the status of a launch, which is that of its first job that has not completed."""
    heartbeat = launch.heartbeat()
    try:
        states = commands.job_states(submission.jobs, launch.id) if reaches_slurm_of(submission) else None
    except commands.SlurmError:
        states = None
    if states is None:
        if heartbeat and age(heartbeat.time) < SILENCE_SECONDS:
            return Status("running", heartbeat.activity)
        return Status("unknown", f"no job is running, and SLURM cluster {submission.cluster} cannot be asked")
    if not any(job.is_alive for job in states.values()):
        states = commands.final_states(submission.jobs) | states
        if failure := _recorded_failure(submission):
            return failure
    for name, id in submission.jobs.items():
        # By name, as a job may have been submitted anew. A trial that fails is no failure of its sweep.
        alive = [(key, job) for key, job in states.items() if job.name == name and job.is_alive]
        ended = None if name in submission.arrays else states.get(id)
        started = [(key, job) for key, job in alive if job.state != "PENDING"]
        id, job = next(iter(started or alive), (id, ended))
        if job is None or job.state == "COMPLETED":
            continue
        if job.state == "PENDING" and job.is_alive:
            return Status("queued", f"job {id} ({name}) is waiting: {job.reason}")
        if job.is_alive:
            has_begun = heartbeat and age(heartbeat.time) < job.seconds
            return Status("running", f"job {id}: {activity(heartbeat if has_begun else None)}")
        if job.state == "CANCELLED" or launch.is_cancelled():
            return Status("cancelled", f"job {id} ({name}) was cancelled", StoppedError("cancelled"))
        # The jobs behind a failed one stay in the queue for a moment.
        if failure := _recorded_failure(submission):
            return failure
        detail = f"job {id} ({name}) ended as {job.state}"
        return Status("failed", detail, DuoScaleError(f"{detail}.\n{job_output(submission)}".strip()))
    if states.get(id, commands.JobState("")).state == "COMPLETED":
        return Status("finished")
    detail = "its jobs have left SLURM's queue"
    return Status("lost", detail, DuoScaleError(f"launch {launch.id} is lost: {detail}"))


def _recorded_failure(submission: Submission) -> Status | None:
    """Returns the latest failure that a job left in its folder, as it could not tell the root."""
    try:
        files = Path(submission.folder or "").glob(f"*{FAILURE}")
        cause = max(files, key=os.path.getmtime).read_text()
    except (OSError, ValueError):
        return None
    return Status("failed", cause, DuoScaleError(cause))


def job_output(submission: Submission) -> str:
    """Returns the end of what the latest job printed, which is all there is if it never reached the root."""
    for id in reversed(submission.jobs.values()):
        path = Path(submission.folder or "", f"{id}_0_log.out")
        try:
            lines = path.read_text(errors="replace").splitlines()
        except OSError:
            continue
        return redact("\n".join([f"The end of {path}:", *lines[-_OUTPUT_LINES:]]))
    return ""
