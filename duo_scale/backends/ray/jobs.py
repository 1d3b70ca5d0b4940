"""Handing a launch to a Ray job server, so that it runs on the head and outlives this command."""

import json
import logging
import shlex
import time
from typing import Any

from duo_scale.backends.base import Backend, Work
from duo_scale.backends.ray.connect import (
    cluster_address,
    our_code,
    passed_on,
    probe_address,
    refusal,
    require_ray,
)
from duo_scale.backends.status import Status, activity, status_by_heartbeat
from duo_scale.backends.stop import Stop
from duo_scale.config.environment import redact
from duo_scale.config.recipe import Resources
from duo_scale.errors import DuoScaleError, RayRefusedError, RayUnavailableError, StoppedError
from duo_scale.registry.launches import Submission
from duo_scale.runtime.processes import environment
from duo_scale.runtime.progress import ProgressSink
from duo_scale.storage.records import age

log = logging.getLogger(__name__)

# `ray job stop` otherwise kills the job three seconds after asking it to save.
_SECONDS_TO_SAVE = "600"
_SECONDS_FOR_AN_ANSWER = 300
_RECENT_SECONDS = 20


class RayJobBackend(Backend):
    """Submits the launch as a Ray job.

    The job is `duo-scale attend`, which runs the launch on the head as `--on ray` would.
    """

    name = "ray-job"
    is_scheduler = True
    shares_files = False

    def check(self, resources: Resources) -> None:
        require_ray()
        client(str(cluster_address(self.site)))

    def start(self, work: Work, report: ProgressSink, stop: Stop) -> None:
        launch = self.launch
        address = str(cluster_address(self.site))
        id = _submit(
            client(address), ["attend", launch.id, f"--root={launch.root.url}"], f"duo-scale-{launch.id}"
        )
        launch.note(Submission(cluster=address, jobs={"all": id}))
        log.info("Submitted to Ray's job server at %s.", address)

    def status(self) -> Status:
        heartbeat = self.launch.heartbeat()
        submission = self.launch.submission()
        if submission is None:
            return status_by_heartbeat(self.launch, heartbeat)
        if heartbeat and age(heartbeat.time) < _RECENT_SECONDS:
            return Status("running", heartbeat.activity)
        try:
            cause = _cause_of_end(submission)
        except RayUnavailableError:
            return status_by_heartbeat(self.launch, heartbeat, RayUnavailableError)
        if cause:
            return Status("cancelled" if isinstance(cause, StoppedError) else "failed", str(cause), cause)
        if heartbeat:
            return Status("running", activity(heartbeat))
        return Status("queued", "Ray is starting the job")

    def cancel(self, force: bool) -> None:
        if (submission := self.launch.submission()) is None:
            super().cancel(force)
        elif force:
            client(submission.cluster).stop_job(submission.jobs["all"])


def client(address: str) -> Any:
    """Returns a client of the job server, once the server has answered."""
    probe_address(address)
    from ray.job_submission import JobSubmissionClient

    for name in ("ray._private.runtime_env.packaging", "ray.dashboard.modules.dashboard_sdk"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        # Ray lets this variable overrule the address that it is given.
        with environment(RAY_API_SERVER_ADDRESS=address):
            server = JobSubmissionClient(address)
        server.get_version()
    except Exception as error:
        raise RayRefusedError(f"cannot use Ray's job server at {address}: {refusal(error)}") from None
    return server


def _submit(server: Any, arguments: list[str], id: str | None = None) -> str:
    """Submits a job that runs duo-scale on the head with these arguments, and returns its id."""
    defaults = "".join(
        f'[ -n "${name}" ] || export {name}={shlex.quote(value)}; ' for name, value in passed_on().items()
    )
    try:
        return server.submit_job(
            entrypoint=f"{defaults}exec python -m duo_scale {shlex.join(arguments)}",
            submission_id=id,
            runtime_env={**our_code(), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": _SECONDS_TO_SAVE}},
        )
    except Exception as error:
        raise RayRefusedError(f"Ray's job server refused the job: {refusal(error)}") from None


def ask_head(server: Any, arguments: list[str]) -> dict[str, Any] | None:
    """Runs a short command on the head, and returns the JSON that it prints, or None if it prints none."""
    id = _submit(server, arguments)
    deadline = time.monotonic() + _SECONDS_FOR_AN_ANSWER
    while not server.get_job_status(id).is_terminal():
        if time.monotonic() > deadline:
            server.stop_job(id)
            return None
        time.sleep(1)
    return next(
        (json.loads(line) for line in server.get_job_logs(id).splitlines() if line.startswith("{")), None
    )


def _cause_of_end(submission: Submission) -> DuoScaleError | None:
    """Returns why the job has ended, or None while it is alive."""
    server = client(submission.cluster)
    try:
        info = server.get_job_info(submission.jobs["all"])
    except Exception as error:
        if "does not exist" in str(error):
            return RayUnavailableError("Ray no longer knows the job")
        raise RayRefusedError(f"Ray's job server does not answer: {refusal(error)}") from None
    if not info.status.is_terminal():
        return None
    lines = (info.message or "").strip().splitlines()[-12:]
    text = redact("\n".join([f"Ray job {info.submission_id} is {info.status}.", *lines]))
    if info.status == "STOPPED":
        return StoppedError(text)
    # Any other status means that our command was killed, or never started.
    return DuoScaleError(text) if info.driver_exit_code in (0, 1, 2, 3) else RayUnavailableError(text)
