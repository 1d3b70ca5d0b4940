"""Deciding whether a job runs again. Its script runs this once the workers have ended without success."""

import contextlib
import functools
import os
import signal
import sys
from datetime import datetime
from pathlib import Path

from duo_scale.backends.slurm import commands
from duo_scale.backends.slurm.resubmit import Resubmission
from duo_scale.backends.slurm.this_job import (
    OUT_OF_TIME,
    end_launch,
    failure_file,
    job_id,
    outages_file,
    restarts,
    setbacks_file,
    status_file,
)
from duo_scale.config.environment import PATIENCE_VARIABLE
from duo_scale.errors import CredentialsError, DuoScaleError, StoreError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.launches import Launch
from duo_scale.registry.summary import progress_mark
from duo_scale.registry.sweeps import SweepFolder
from duo_scale.storage.store import open_store

# Time limits never use up the retries. This only ends a job whose limit is too short for it ever to advance.
_IDLE_REQUEUES = 50
# Keys may only be slow to come. If they have lapsed for good, the next job's ranks end the chain.
_STORE_UNAVAILABLE = StoreError, CredentialsError


class Requeue:
    """Decides what becomes of this job, from its exit status, SLURM's view of it and the root."""

    def __init__(self, root: str, launch_id: str, folder: Path, resubmission: Resubmission) -> None:
        self._job = job_id()
        self._folder = folder
        self._resubmission = resubmission
        self._launch: Launch | None = None
        self._trial: str | None = None
        self._attempt = ""
        self._mark: str | None = None
        self._is_over = failure_file(folder).exists()
        # Deciding may be tried several times, and must count once.
        self._count_setback = functools.cache(self._note_setback)
        # A store that is away is a reason to run again, not to give up.
        try:
            with contextlib.suppress(*_STORE_UNAVAILABLE):
                self._read_launch(Launch.open(open_store(root), launch_id))
        except DuoScaleError as error:
            # A requeued job would have the same wrong root.
            self._is_over = True
            end_launch(None, folder, error)

    def _read_launch(self, launch: Launch) -> None:
        """Reads whether the launch or this trial is over, and how far its runs have come."""
        self._is_over |= launch.is_cancelled() or launch.ending() is not None
        runs = [launch.record.subject, *launch.record.runs]
        submission = launch.submission()
        job_name = os.environ["SLURM_JOB_NAME"]
        if submission and submission.arrays.get(job_name):
            trials = submission.arrays[job_name]
            self._trial = trials[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))]
            is_shared = job_name == submission.shared_job
            self._attempt = launch.stage("cpu", "shared" if is_shared else "trials").attempt
            failure = SweepFolder(launch.root, launch.record.subject).failure(self._trial)
            self._is_over |= failure is not None and failure.launch == self._attempt
            runs = launch.runs_of(self._trial)
        self._launch = launch
        self._mark = progress_mark(Registry(launch.root), runs)

    def run(self, status: int, retries: int) -> None:
        """Requeues the job, leaves it ended, or records why it cannot go on."""
        if self._is_over:
            return
        with contextlib.suppress(OSError, ValueError):
            status = int(status_file(self._folder).read_text())
        try:
            commands.retry_while_busy(lambda: self._decide(status, retries))
        except commands.SlurmError as error:
            self._end(
                f"could be neither requeued nor submitted again ({error}); run the same command to go on"
            )

    def _decide(self, status: int, retries: int) -> None:
        job = commands.show("job", self._job)
        timed_out = job["Reason"] == "TimeLimit"
        if int(job["Restarts"]) > restarts():
            self._log("SLURM has requeued it")
        elif _is_pre_empted(job):
            # From SLURM 24.05, a job requeued in its grace time ends as pre-empted even if it succeeds.
            self._requeue("it was pre-empted", is_in_grace=job["JobState"] == "RUNNING")
        elif job["JobState"] != "RUNNING" and not timed_out:
            self._log("it was cancelled, and stays so")
        elif status == OUT_OF_TIME or timed_out:
            if self._count_setback("limit") <= _IDLE_REQUEUES:
                self._requeue("it has reached its time limit")
            else:
                self._end("never gets to a checkpoint within its time limit; raise site.slurm.minutes")
        # A SIGTERM that no cancellation sent, as from a node that is shutting down, comes here too.
        elif (count := self._count_setback("failure")) <= retries:
            self._requeue(f"a worker was lost (exit status {status}; retry {count} of {retries})")
        else:
            self._end(
                f"has used up its {retries} retries (site.slurm.retries) without a new checkpoint; its last "
                f"exit status was {status}, and its output is in {self._folder}"
            )

    def _note_setback(self, kind: str) -> int:
        """Records that the job has ended in this way, and returns how often it has.

        The count starts again when the work advances. While the store is away, it starts from the store's
        last answer.
        """
        path = setbacks_file(self._folder) if self._mark else outages_file(self._folder)
        with open(path, "a+") as file:
            file.write(f"{kind} {self._mark}\n")
            file.seek(0)
            return file.readlines().count(f"{kind} {self._mark}\n")

    def _log(self, text: str) -> None:
        line = f"Job {self._job}: {text}."
        print(line, file=sys.stderr)
        if self._launch:
            with contextlib.suppress(*_STORE_UNAVAILABLE):
                self._launch.add_to_log(line)

    def _requeue(self, reason: str, is_in_grace: bool = False) -> None:
        """Has SLURM requeue the job, or submits a new one where that is refused or unsafe."""
        self._log(f"requeueing, as {reason}")
        if not is_in_grace:
            try:
                commands.ask("scontrol", "requeue", self._job)
                return
            except commands.SlurmError as error:
                if not commands.is_final(error):
                    raise
        id = self._resubmission.submit()
        self._log(f"it goes on as job {id}")
        with contextlib.suppress(*_STORE_UNAVAILABLE):
            if self._launch and not self._trial and (found := self._launch.submission()):
                jobs = {**found.jobs, os.environ["SLURM_JOB_NAME"]: id}
                self._launch.note(found.model_copy(update={"jobs": jobs}))
        if is_in_grace:
            # Otherwise SLURM may requeue it too.
            commands.ask("scancel", self._job)

    def _end(self, text: str) -> None:
        """Records the failure of this job's trial, or of the whole launch if the job is no trial."""
        error = DuoScaleError(f"job {self._job} {text}")
        print(f"duo-scale: {error}", file=sys.stderr)
        launch = self._launch
        if launch and self._trial:
            SweepFolder(launch.root, launch.record.subject).note_failure(self._trial, self._attempt, error)
        else:
            end_launch(launch, self._folder, error)


def _is_pre_empted(job: dict[str, str]) -> bool:
    """Says whether the job is in its grace time, or was ended by pre-emption and not by an scancel in it."""
    try:
        start, pre_empted, end = (
            datetime.fromisoformat(job[f"{name}Time"]) for name in ("Start", "Preempt", "End")
        )
    except (KeyError, ValueError):
        return False
    return pre_empted >= start and (
        job["JobState"] == "RUNNING" or abs((end - pre_empted).total_seconds()) <= 1
    )


def main(
    root: str, launch_id: str, folder: str, dependants: str, kind: str, retries: str, status: str, script: str
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Little of the job's time may be left.
    os.environ[PATIENCE_VARIABLE] = "10"
    try:
        resubmission = Resubmission(
            script, Path(folder), launch_id, dependants.split(), is_trial=kind == "trial"
        )
        Requeue(root, launch_id, Path(folder), resubmission).run(int(status), int(retries))
    except DuoScaleError as error:
        sys.exit(f"duo-scale: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
