"""Putting a new job in this one's place, where requeueing is refused or would break the chain."""

import os
import shutil
from pathlib import Path

from duo_scale.backends.slurm import commands
from duo_scale.backends.slurm.this_job import job_id


class Resubmission:
    """Submits this job's script again, and makes the rest of the chain wait for the new job.

    Its steps may be tried again after a busy controller, and still submit only one job.
    """

    def __init__(
        self, script: str, folder: Path, launch_id: str, dependants: list[str], is_trial: bool
    ) -> None:
        self._script = script
        self._folder = folder
        self._launch_id = launch_id
        self._dependants = dependants
        self._name = os.environ["SLURM_JOB_NAME"]
        self._element = os.environ.get("SLURM_ARRAY_TASK_ID")
        self._is_trial = is_trial
        self._id: str | None = None

    def submit(self) -> str:
        """Returns the new job's id, once the rest of the chain waits for it."""
        old = job_id()
        array = [f"--array={self._element}"] if self._element else []
        if self._id is None:
            # The script's own dependency names a job that SLURM may have forgotten.
            options = (
                "--parsable",
                f"--dependency=afterany:{old}",
                f"--chdir={os.environ['SLURM_SUBMIT_DIR']}",
            )
            with commands.own_environment():
                self._id = commands.ask("sbatch", *options, *array, self._script).strip().partition(";")[0]
        new = f"{self._id}_{self._element}" if self._element else self._id
        # submitit finds a job's work by its id.
        shutil.copy(self._folder / f"{old}_submitted.pkl", self._folder / f"{new}_submitted.pkl")
        if self._is_trial:
            self._have_next_job_await_trials()
        else:
            self._have_dependants_await(new)
        return self._id

    def _have_next_job_await_trials(self) -> None:
        """Makes the job after the trials wait for every array of them that is alive."""
        waited_for: list[str] = []
        # Trials may do this side by side, so each looks again until it has left out none.
        while self._dependants and waited_for != (ids := self._alive(self._name)):
            waited_for = ids
            self._set_dependency(self._dependants[0], ":".join(["afterany", *ids]))

    def _have_dependants_await(self, new: str) -> None:
        """Makes this job's dependants wait for the new job.

        Each dependant but the first follows an array, and goes on waiting for that too.
        """
        array: list[str] = []
        for name in self._dependants:
            conditions = [f"afterok:{new}", *(f"afterany:{id}" for id in array)]
            self._set_dependency(name, ",".join(conditions))
            array = self._alive(name)

    def _set_dependency(self, name: str, dependency: str) -> None:
        for id in self._alive(name):
            commands.ask("scontrol", "update", f"JobId={id}", f"Dependency={dependency}")

    def _alive(self, name: str) -> list[str]:
        """Returns the ids of the launch's live jobs with this name. An array counts as one job."""
        states = commands.job_states([name], self._launch_id)
        return sorted({id.partition("_")[0] for id, job in states.items() if job.is_alive})
