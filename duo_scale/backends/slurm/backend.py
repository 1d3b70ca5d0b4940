"""A launch on SLURM: a job for each stage, each waiting for the one before."""

import contextlib
import logging
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from duo_scale.backends.base import Backend, Work
from duo_scale.backends.slurm import commands
from duo_scale.backends.slurm.layout import JobLayout
from duo_scale.backends.slurm.rank import JobSpec, run_command, run_worker
from duo_scale.backends.slurm.status import chain_status, reaches_slurm_of
from duo_scale.backends.status import Status
from duo_scale.backends.stop import Stop
from duo_scale.config.recipe import Resources
from duo_scale.config.site import SlurmSite
from duo_scale.errors import UserError
from duo_scale.registry.launches import Submission
from duo_scale.runtime.progress import ProgressSink
from duo_scale.version import PACKAGE

log = logging.getLogger(__name__)

# sbatch reads % and \ in a log's path as patterns, and PYTHONPATH is cut at a colon.
_UNSAFE_IN_FOLDER = "%\\:"


class SlurmBackend(Backend):
    """Submits a launch as a chain of jobs, in which a sweep's trials are job arrays."""

    name = "slurm"
    is_scheduler = True

    def check(self, resources: Resources, is_dry_run: bool = False) -> None:
        if not commands.is_installed() and not is_dry_run:
            raise UserError(
                "SLURM's commands (sbatch, srun, squeue, scontrol) are not here; use a login node"
            )
        self._layout = JobLayout.choose(self.site.slurm or SlurmSite(), resources, is_dry_run)
        if not is_dry_run:
            self._layout.require_cuda_build()
        # Logs and job files. A root in a folder is shared between the nodes already.
        chosen = self._layout.site.folder
        in_root = self.launch.store.local_path
        if chosen or in_root is None:
            self._folder = Path(chosen or "duo-slurm").expanduser().resolve() / self.launch.id
        else:
            self._folder = in_root / "slurm"
        if not str(self._folder).isprintable() or set(str(self._folder)) & set(_UNSAFE_IN_FOLDER):
            raise UserError(
                f"SLURM cannot keep its files in {str(self._folder)!r}, as the path has a control character, "
                "'%', ':' or a backslash; set site.slurm.folder to another shared folder"
            )

    def start(self, work: Work, report: ProgressSink, stop: Stop) -> None:
        """Submits all of the jobs, or none."""
        import submitit

        cluster = commands.configuration()["ClusterName"]
        jobs: dict[str, str] = {}
        try:
            self._copy_code()
            with commands.own_environment():
                for stage in work.stages:
                    executor = submitit.SlurmExecutor(self._folder, python=_python())
                    executor.update_parameters(**self._parameters(work, stage, jobs))
                    entry_point = run_worker if stage in work.worker_stages else run_command
                    first, *_ = executor.map_array(entry_point, self._job_specs(work, stage))
                    jobs[self._name(stage)] = first.job_id.partition("_")[0]
            submission = Submission(
                cluster=cluster,
                jobs=jobs,
                folder=str(self._folder),
                array_job=self._name("trials") if work.arrays else None,
                array_runs=tuple(work.arrays.get("trials", ())),
                shared_job=self._name("shared") if "shared" in work.arrays else None,
                shared_runs=tuple(work.arrays.get("shared", ())),
            )
            self.launch.note(submission)
        except BaseException as error:
            if jobs:
                commands.ask("scancel", *jobs.values())
            if isinstance(error, submitit.core.utils.FailedJobError):
                cause = " ".join(str(error).replace("sbatch: error:", "").split())
                raise UserError(
                    f"SLURM refused job {self._name(stage)}: {cause}. Check the site profile"
                ) from None
            raise
        # Most sites queue a job that can never start. But nodes may only be down for now.
        try:
            rehearse(self._layout)
        except commands.SlurmError as error:
            log.warning("SLURM has the jobs, but could not start them as it stands: %s.", error)
        log.info("Submitted %s.", ", ".join(f"{id} ({name})" for name, id in jobs.items()))

    def scripts(self, work: Work) -> dict[str, str]:
        """Returns what `start` would hand to sbatch. Needs no SLURM, and writes nothing."""
        from submitit.slurm.slurm import _make_sbatch_string

        self.check(work.resources, is_dry_run=True)
        command = f"{_python()} -u -m submitit.core._submit {shlex.quote(str(self._folder))}"
        ids = {self._name(stage): f"ID_OF_{stage.upper()}" for stage in work.stages}
        scripts = {}
        for stage in work.stages:
            trials = len(work.trials_in(stage))
            count = trials if trials > 1 else None
            parameters = self._parameters(work, stage, ids)
            scripts[self._name(stage)] = _make_sbatch_string(
                command, self._folder, map_count=count, **parameters
            )
        return scripts

    def status(self) -> Status:
        submission = self.launch.submission()
        return chain_status(self.launch, submission) if submission else super().status()

    def cancel(self, force: bool) -> None:
        if (submission := self.launch.submission()) is None or not reaches_slurm_of(submission):
            return
        for id, job in reversed(commands.job_states(submission.jobs, self.launch.id).items()):
            if job.is_alive and (force or job.state not in ("RUNNING", "COMPLETING")):
                # It may have ended meanwhile.
                with contextlib.suppress(commands.SlurmError):
                    commands.ask("scancel", id)

    def _name(self, stage: str) -> str:
        return f"{self.launch.record.subject}-{stage}"

    def _resources_of(self, work: Work, stage: str) -> dict[str, Any]:
        """Returns submitit's parameters for the nodes, queue and time of this stage's job."""
        if stage not in work.worker_stages:
            return self._layout.alone
        return self._layout.for_workers(work.workers_in(stage, self._layout.spec.workers))

    def _job_specs(self, work: Work, stage: str) -> list[JobSpec]:
        return [
            JobSpec(
                stage=self.launch.stage(self._layout.spec.device, stage, trial),
                is_last=stage == work.stages[-1],
                save_seconds=self._resources_of(work, stage)["signal_delay_s"],
            )
            for trial in work.trials_in(stage)
        ]

    def _dependency(self, work: Work, stage: str, ids: dict[str, str]) -> str | None:
        """Returns sbatch's `--dependency` for this stage's job, or None for the first job.

        A sweep goes on, and is reported, even if some of its trials fail, but not if an earlier job does.

        To SLURM, an array that was removed because its own dependency failed has ended like any other. So a
        job that follows an array also depends on the last job before the arrays.
        """
        earlier = work.stages[: work.stages.index(stage)]
        single_jobs = [name for name in earlier if name not in work.arrays]
        conditions = []
        if single_jobs:
            conditions.append(f"afterok:{ids[self._name(single_jobs[-1])]}")
        if earlier and earlier[-1] in work.arrays:
            conditions.append(f"afterany:{ids[self._name(earlier[-1])]}")
        return ",".join(conditions) or None

    def _dependants(self, work: Work, stage: str) -> list[str]:
        """Returns the names of the jobs whose dependencies name this stage's job, in their order."""
        names = []
        for later in work.stages[work.stages.index(stage) + 1 :]:
            names.append(self._name(later))
            if stage in work.arrays or later not in work.arrays:
                break
        return names

    def _parameters(self, work: Work, stage: str, ids: dict[str, str]) -> dict[str, Any]:
        """Returns submitit's parameters for this stage's job. `ids` has the earlier jobs' ids by name."""
        site = self._layout.site
        launch = self.launch
        wanted = self._resources_of(work, stage)
        requeue = ["-m", "duo_scale.backends.slurm.requeue", launch.root.url, launch.id, str(self._folder)]
        requeue += [
            " ".join(self._dependants(work, stage)),
            "trial" if stage in work.arrays else "stage",
        ]
        return {
            **wanted,
            "job_name": self._name(stage),
            "comment": launch.id,
            "dependency": self._dependency(work, stage, ids),
            "array_parallelism": work.concurrency,
            "wckey": None,
            "stderr_to_stdout": True,
            "setup": [
                *site.setup,
                "set +eu",
                "# The code as it was submitted, whatever happens to the checkout meanwhile.",
                f'export PYTHONPATH={shlex.quote(str(self._folder / "code"))}"${{PYTHONPATH:+:$PYTHONPATH}}"',
                "# The workers save on these; this script must outlive them.",
                "trap : TERM USR2",
            ],
            # srun no longer inherits the CPUs of a task from sbatch.
            "srun_args": [
                "--kill-on-bad-exit=1",
                "--export=ALL",
                f"--cpus-per-task={wanted['cpus_per_task']}",
            ],
            "teardown": [
                "status=$?",
                f'[ $status = 0 ] || {_python()} {shlex.join(requeue)} {site.retries} $status "$0"',
                "exit $status",
            ],
        }

    def _copy_code(self) -> None:
        try:
            shutil.copytree(PACKAGE, self._folder / "code" / PACKAGE.name)
        except OSError as error:
            raise UserError(f"cannot write to {self._folder}: {error}; set site.slurm.folder") from None


def rehearse(layout: JobLayout) -> None:
    """Has SLURM judge both kinds of job, and submits neither."""
    from submitit.slurm.slurm import _make_sbatch_string

    for wanted in (layout.workers, layout.alone):
        commands.ask("sbatch", "--test-only", stdin=_make_sbatch_string("true", ".", wckey=None, **wanted))


def _python() -> str:
    """Returns the command that starts Python. -P keeps a checkout from shadowing the submitted code."""
    return f"{shlex.quote(sys.executable)} -P"
