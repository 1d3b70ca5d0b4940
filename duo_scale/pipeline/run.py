"""Running a request: check it, find what is left of it, and hand that to a backend."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from duo_scale.backends.base import Backend
from duo_scale.backends.choice import choose_backends
from duo_scale.backends.heartbeat import Heartbeat, supervising
from duo_scale.backends.local import LocalBackend
from duo_scale.backends.ray.connect import cluster_address
from duo_scale.backends.slurm.backend import SlurmBackend
from duo_scale.backends.stop import Stop
from duo_scale.backends.watching import await_end
from duo_scale.config.site import RaySite, Site
from duo_scale.errors import RayUnavailableError, StoreOutageError, UserError, WorkerLostError
from duo_scale.pipeline import preflight, stages
from duo_scale.pipeline.artifacts import Artifacts, NotPreparedError
from duo_scale.pipeline.free_names import free_names
from duo_scale.pipeline.requests import Request
from duo_scale.pipeline.spending_cap import cap_of, require_hours_left
from duo_scale.recipes.notebook import is_from_notebook, require_file
from duo_scale.recipes.plugins import load_plugin, publish
from duo_scale.registry.catalog import Registry
from duo_scale.registry.launches import Launch, LaunchRecord
from duo_scale.runtime.processes import torchrun_rank
from duo_scale.runtime.progress import ProgressSink, to_both
from duo_scale.storage.overlay import writable
from duo_scale.storage.records import now
from duo_scale.tasks.run import tasks_of
from duo_scale.tasks.specs import Task
from duo_scale.version import code_version

log = logging.getLogger(__name__)

# These requests can take long even if they train nothing, so they go to a cluster if there is one.
_WORTH_A_CLUSTER = ("judge", "reproduce", "score")


@dataclass(frozen=True)
class Outcome:
    """What running a request gave: its finished tasks, a detached launch, or a dry run's scripts."""

    tasks: Sequence[Task] = ()
    launch: Launch | None = None
    scripts: dict[str, str] | None = None


@dataclass
class Pipeline:
    """Runs requests in one root, on the backend that was asked for or else on one that suits them."""

    registry: Registry
    report: ProgressSink
    site: Site
    # local, ray, slurm, or "ray,slurm" for the one with the other as its fall-back.
    on: str | None = None
    detach: bool = False
    dry_run: bool = False

    def run(self, request: Request) -> Outcome:
        """Does what is left of the request. If Ray is unavailable, it moves on to the next backend."""
        kinds = choose_backends(self._backend_names(request), self.site, self.detach)
        if kinds == [LocalBackend] and not request.runs:
            self.registry = Registry(writable(self.registry.root))
        preflight.check_request(request, self.registry)
        cap = cap_of(request)
        if self.dry_run:
            return Outcome(scripts=self._scripts(request, kinds))
        if launch := preflight.scheduled_launch(request, self.registry, [kind.name for kind in kinds]):
            return self._wait_for(launch)
        for kind in kinds[1:]:
            # A fall-back that cannot work must show now, and not in a week.
            self._draft(kind, request).check(request.resources)
        while True:
            tasks = self._known_tasks(request)
            free_names(tasks or (), self.registry)
            if tasks and preflight.has_outdated_verdicts(tasks, self.registry):
                # What is left of a sweep depends on its verdicts, and this revises them.
                preflight.check_and_register(request, tasks, self.registry)
            work = stages.work_left(request, tasks, self.registry)
            if work is None:
                return self._conclude_without_launch(request, tasks or [])
            require_hours_left(cap, self.registry)
            backend = self._draft(kinds.pop(0), request)
            try:
                backend.check(request.resources)
                self._commit(backend.launch, request, tasks)
                if not backend.is_scheduler:
                    return self.supervise(backend, request)
                with backend.launch.ending_on_error():
                    self._prepare_local_files(backend, request)
                    backend.start(work, self.report, Stop())
                return self._wait_for(backend.launch)
            except RayUnavailableError as error:
                if not kinds:
                    raise
                log.warning("Falling back to SLURM, which goes on from the last checkpoint: %s.", error)
                self.registry.forget_unsaved()

    def supervise(self, backend: Backend, request: Request) -> Outcome:
        """Runs a launch from this process: prepares its data, starts its workers and writes its report."""
        with supervising(backend.launch, self.report) as (report, stop):
            while True:
                try:
                    backend.connect(request.resources)
                    tasks = stages.prepare(backend.launch, request, report, stop)
                    self.registry.forget_unsaved()
                    if work := stages.work_left(request, tasks, self.registry):
                        backend.start(work, report, stop)
                    stages.conclude(request, self.registry)
                    return Outcome(tasks)
                except (WorkerLostError, StoreOutageError) as error:
                    backend.recover(error, stop)

    def _backend_names(self, request: Request) -> str | None:
        """Returns the value of --on that applies, or None to leave the choice to the site."""
        if torchrun_rank() is not None and request.kind == "sweep":
            raise UserError("a sweep starts each trial's workers itself, so it cannot run under torchrun")
        if self.on or torchrun_rank() is not None:
            return self.on or "local"
        # Starting Ray or waiting in a queue takes longer than most samples and scores do.
        is_quick = not request.runs and (request.resources.workers or 1) == 1
        has_cluster = cluster_address(self.site) or self.site.slurm
        if request.kind in _WORTH_A_CLUSTER and has_cluster:
            return None
        if is_quick:
            return "local"
        # With a cluster this may be a login node, where nothing should train unless it is asked to.
        stays_here = any(map(is_from_notebook, preflight.plugins_needed(request, self.registry)))
        return "local" if stays_here and not has_cluster else None

    def _draft(self, kind: type[Backend], request: Request) -> Backend:
        """Returns a backend with a launch that is not yet written to the root."""
        plugins = [load_plugin(ref) for ref in preflight.plugins_needed(request, self.registry)]
        if kind is not LocalBackend:
            require_file(plugins, f"not on {kind.name}", 'pass on="local"')
        record = LaunchRecord(
            created=now(),
            code_version=code_version(),
            backend=kind.name,
            title=f"{request.kind} {request.subject}",
            runs=list(request.runs),
            subject=request.subject,
            reads=preflight.runs_read(request),
            request=request.model_dump(mode="json"),
            ray=self.site.ray or RaySite(),
            plugins=plugins,
            cap=cap_of(request),
        )
        return kind(Launch.draft(self.registry.root, record), self.site)

    def _known_tasks(self, request: Request) -> Sequence[Task] | None:
        """Returns the request's tasks, or None if its data is not prepared. It downloads nothing."""
        try:
            return request.tasks(Artifacts(self.registry))
        except NotPreparedError:
            return None

    def _scripts(self, request: Request, kinds: list[type[Backend]]) -> dict[str, str]:
        backend = self._draft(kinds[-1], request)
        if not isinstance(backend, SlurmBackend):
            raise UserError(
                "--dry-run prints sbatch scripts, so it needs --on slurm; see also `duo-scale plan`"
            )
        work = stages.work_left(request, self._known_tasks(request), self.registry)
        return backend.scripts(work) if work else {}

    def _conclude_without_launch(self, request: Request, tasks: Sequence[Task]) -> Outcome:
        preflight.check_and_register(request, tasks, self.registry)
        log.info("Nothing to do: all of it is in %s already.", self.registry.root.url)
        stages.conclude(request, self.registry)
        return Outcome(tasks)

    def _commit(self, launch: Launch, request: Request, tasks: Sequence[Task] | None) -> None:
        self.registry.root.check(writable=True)
        publish(launch.record.plugins, self.registry.root)
        if tasks is not None:
            stages.assign(launch, request, tasks, self.registry)
        launch.commit()
        # A deletion that begins from now on finds the launch, and gives way.
        with launch.ending_on_error():
            self.registry.require_undeleted(launch.record.runs_used)

    def _prepare_local_files(self, backend: Backend, request: Request) -> None:
        """Prepares the data here if it comes from files that the backend's machines cannot read."""
        if not backend.shares_files and any(map(_is_on_this_machine, request.inputs)):
            with Stop().listening() as stop, Heartbeat(backend.launch, stop) as heartbeat:
                stages.prepare(backend.launch, request, to_both(heartbeat.report, self.report), stop)

    def _wait_for(self, launch: Launch) -> Outcome:
        if self.detach:
            return Outcome(launch=launch)
        log.info("Following launch %s. Ctrl-C cancels it; logging out leaves it running.", launch.id)
        try:
            await_end(launch)
        except RayUnavailableError:
            # It may only be cut off, and must not come back to take its runs over.
            launch.cancel()
            raise
        self.registry.forget_unsaved()
        return Outcome(tasks_of(launch))


def _is_on_this_machine(url: str) -> bool:
    path = url.removeprefix("hub:").removeprefix("file://")
    return os.path.exists(os.path.expanduser(path)) or ("://" not in path and "*" in path)
