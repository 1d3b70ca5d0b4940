"""One process of a SLURM job. It saves when told to; `requeue` decides whether the job runs again."""

import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from duo_scale.backends.heartbeat import Heartbeat
from duo_scale.backends.messages import explain, fail_trial
from duo_scale.backends.slurm import commands
from duo_scale.backends.slurm.this_job import (
    OUT_OF_TIME,
    end_launch,
    job_id,
    leave_before_the_limit,
    outages_file,
    restarts,
    status_file,
)
from duo_scale.backends.stop import Stop
from duo_scale.config.environment import redact
from duo_scale.errors import (
    CapReachedError,
    CredentialsError,
    DuoScaleError,
    StoppedError,
    StoreError,
    StoreRefusedError,
    WorkerLostError,
)
from duo_scale.registry.launches import Launch, Stage
from duo_scale.runtime.processes import skip_finalization
from duo_scale.runtime.progress import ProgressSink, ignore_progress
from duo_scale.storage.records import Part

log = logging.getLogger(__name__)

# srun kills every process as soon as one fails, and the first still has the log to write.
_SECONDS_FOR_FIRST_RANK = 3


class GaveUpError(DuoScaleError):
    """A failure that is on record, and ends this job alone."""


class JobSpec(Part):
    """What one job of a chain, or one element of an array, is told."""

    stage: Stage
    is_last: bool
    save_seconds: int


def run_worker(job: JobSpec) -> None:
    """Runs one rank of a job that trains or evaluates. submitit calls this, by its pickled name."""
    import torch

    from duo_scale.backends.rendezvous import join_across_nodes
    from duo_scale.tasks.run import run_stage

    with supervising_job(job) as (launch, report, stop):
        _block_signals_for_children()
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
        share = functools.partial(_share_address, launch, stop)
        try:
            join_across_nodes(_own_address, share, _rank(), int(os.environ["SLURM_NTASKS"]), job.stage.device)
            run_stage(job.stage, report, stop.is_set, _abort)
            torch.distributed.destroy_process_group()
        except Exception as error:
            fail_trial(job.stage, error, WorkerLostError, commands.SlurmError)
            # The job must fail, or its other ranks would wait for this one.
            raise GaveUpError("its trial has failed") from None
    skip_finalization(0)


def run_command(job: JobSpec) -> None:
    """Runs a job that prepares or reports, by becoming the command that does so. submitit calls this."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", "duo_scale", "slurm-job", job.model_dump_json()])


def _share_address(launch: Launch, stop: Stop, address: str | None) -> str:
    """Publishes the first rank's address, or on the other ranks waits for it, and returns it.

    It goes through the root, since a port that is fixed beforehand may be taken.
    """
    from duo_scale.backends.rendezvous import JOIN_TIMEOUT

    ports = launch.store.child("ports")
    name = f"{job_id()}-{restarts()}"
    if address:
        ports.write(name, address.encode())
        return address
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    # NFS remembers for a minute that a file was missing, but not that a listing lacked it.
    while name not in ports.list(""):
        if time.monotonic() > deadline or signal.SIGTERM in stop.signals:
            raise WorkerLostError("the first worker did not come up")
        time.sleep(0.5)
    return ports.read(name).decode()


class _StallLog(logging.Handler):
    """Adds a rank's report of a stall to the launch's log.

    Only the first rank keeps the launch's log, and that may be the rank which froze.
    """

    def __init__(self, launch: Launch) -> None:
        super().__init__(logging.ERROR)
        self._launch = launch

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(DuoScaleError):
            self._launch.add_to_log(record.getMessage())


def _abort(error: WorkerLostError) -> NoReturn:
    time.sleep(_SECONDS_FOR_FIRST_RANK)
    _exit(error.exit_code)


def _own_address() -> str:
    """Returns this node's address as SLURM knows it, since a node's name need not resolve."""
    return commands.retry_while_busy(lambda: commands.show("node", os.environ["SLURMD_NODENAME"]))["NodeAddr"]


def _folder() -> Path:
    return Path(os.environ["SUBMITIT_FOLDER"])


def _rank() -> int:
    return int(os.environ["SLURM_PROCID"])


def _block_signals_for_children() -> None:
    """Keeps SLURM's signals, which go to every process, from killing children such as the compiler.

    Children inherit this thread's signal mask. An idle thread, started before they are blocked, still
    receives them for this process.
    """
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR2})


@contextlib.contextmanager
def supervising_job(job: JobSpec) -> Iterator[tuple[Launch, ProgressSink, Stop]]:
    """Hears SLURM's signals, keeps the heartbeat and the log, and turns a failure into an exit status."""
    _log_to_stderr()
    is_first = _rank() == 0
    status = 0
    if is_first:
        margin = job.save_seconds / 5
        threading.Thread(target=leave_before_the_limit, args=(_folder(), margin), daemon=True).start()
    with Stop().listening(signal.SIGUSR2) as stop:
        launch = _open_launch(job.stage)
        heartbeat = Heartbeat(launch, stop)
        if is_first:
            outages_file(_folder()).unlink(missing_ok=True)
        else:
            logging.getLogger("duo_scale.runtime.watchdog").addHandler(_StallLog(launch))
        with heartbeat if is_first else contextlib.nullcontext():
            try:
                # Were others to look too, one might leave while the first goes on to wait for it.
                if is_first and (launch.is_cancelled() or launch.ending()):
                    raise StoppedError("stopped")
                again = f" again, restart {restarts()}" if restarts() else ""
                log.info("SLURM job %s (%s) has started%s.", job_id(), os.environ["SLURM_JOB_NAME"], again)
                yield launch, heartbeat.report if is_first else ignore_progress, stop
            except Exception as error:
                status = _exit_status(explain(error, f"worker {_rank()}"), launch, stop)
            if is_first and job.is_last and not status:
                heartbeat.conclude(None)
        if status:
            if not is_first:
                time.sleep(_SECONDS_FOR_FIRST_RANK)
            _exit(status)


def _open_launch(stage: Stage) -> Launch:
    """Opens the stage's launch, or exits with the cause."""
    try:
        return stage.open()
    except DuoScaleError as error:
        log.error("duo-scale: %s", error)
        if isinstance(error, CredentialsError | StoreRefusedError):
            end_launch(None, _folder(), error)
        _exit(error.exit_code)


def _exit_status(error: DuoScaleError, launch: Launch, stop: Stop) -> int:
    """Logs the error, and returns this rank's exit status.

    The spending cap, or a failure that a restart would only repeat, also ends the launch.
    """
    if isinstance(error, CapReachedError):
        log.info("Job %s %s.", job_id(), error)
        end_launch(launch, _folder(), error)
        return error.exit_code
    if not isinstance(error, StoppedError):
        log.error("Job %s failed: %s", job_id(), redact(str(error)))
        may_recover = isinstance(error, WorkerLostError | StoreError | commands.SlurmError | GaveUpError)
        if not may_recover or isinstance(error, StoreRefusedError):
            end_launch(launch, _folder(), error)
        return error.exit_code
    log.info("Job %s %s.", job_id(), error)
    # Only the first may fail the step: it is the last to finish saving.
    if _rank():
        return 0
    status = OUT_OF_TIME if signal.SIGUSR2 in stop.signals else error.exit_code
    status_file(_folder()).write_text(str(status))
    return status


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    logger = logging.getLogger("duo_scale")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def _exit(status: int) -> NoReturn:
    """Exits at once, since an orderly exit would wait for collectives that can no longer finish."""
    sys.stderr.flush()
    os._exit(status)
