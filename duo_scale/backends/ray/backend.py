"""Ray Train and Ray Tune, on the cluster that this machine is part of or on a private instance."""

import functools
import logging
from dataclasses import replace

from duo_scale.backends.base import Backend, Work, WorkerSpec
from duo_scale.backends.local import local_spec
from duo_scale.backends.ray.capacity import capacity
from duo_scale.backends.ray.connect import cluster_address, require_ray
from duo_scale.backends.ray.driver import Driver
from duo_scale.backends.ray.restarts import Restarts
from duo_scale.backends.stop import Stop
from duo_scale.config.recipe import Resources
from duo_scale.errors import DuoScaleError
from duo_scale.runtime.processes import available_cores
from duo_scale.runtime.progress import ProgressSink

log = logging.getLogger(__name__)


def _group_sizes(work: Work, workers: int) -> dict[str | None, int]:
    """Returns the size of the worker group for each stage that has no trials.

    Starting a group takes a while, so if all stages have one size they share a group, whose key is None.
    """
    sizes: dict[str | None, int] = {
        name: work.workers_in(name, workers) for name in work.worker_stages if name not in work.arrays
    }
    if len(set(sizes.values())) == 1 and not work.arrays:
        return {None: max(sizes.values())}
    return sizes


class RayBackend(Backend):
    """Runs stages on Ray Train and a sweep's trials on Ray Tune, each from a driver process of its own."""

    name = "ray"
    _spec: WorkerSpec | None = None

    def check(self, resources: Resources) -> None:
        require_ray()
        if not cluster_address(self.site):
            self._spec = local_spec(resources, bool(self.launch.record.runs))

    def connect(self, resources: Resources) -> None:
        if self._spec is None:
            self._spec = capacity(str(cluster_address(self.site))).spec(resources)

    def start(self, work: Work, report: ProgressSink, stop: Stop) -> None:
        assert self._spec is not None
        address = cluster_address(self.site)
        site = self.launch.record.ray
        groups = work.concurrency
        if self._spec.is_pending:
            self._spec = self._scale_up(work, stop)
        spec = self._spec
        driver = Driver(address)
        if not address:
            import torch

            units = torch.cuda.device_count() if spec.device == "cuda" else available_cores()
            groups = min(groups, max(1, units // spec.workers))
            driver = Driver(None, private=replace(spec, workers=spec.workers * groups))
        for name, workers in _group_sizes(work, spec.workers).items():
            stage = self.launch.stage(spec.device, name)
            group_spec = replace(spec, workers=workers)
            if not address:
                log.info("Starting Ray with %s.", group_spec)
            driver.call("train.run_group", stage, group_spec, site, report=report, stop=stop)
        waves = [
            [self.launch.stage(spec.device, name, trial) for trial in work.arrays[name]]
            for name in work.worker_stages
            if name in work.arrays
        ]
        if waves:
            driver.call("tune.run_trials", waves, spec, groups, site, report=report, stop=stop)

    def _scale_up(self, work: Work, stop: Stop) -> WorkerSpec:
        """Has the autoscaler start the first nodes, and returns the workers that they allow."""
        resources = work.resources
        if asked := resources.workers:
            most = max(work.workers_in(stage, asked) for stage in work.worker_stages)
            resources = resources.model_copy(update={"workers": most})
        driver = Driver(cluster_address(self.site), with_code=False)
        return driver.call("scaling.scale_up", resources, work.concurrency, self.launch.record.ray, stop=stop)

    @functools.cached_property
    def _restarts(self) -> Restarts:
        record = self.launch.record
        return Restarts(record.ray.retries, self.launch.root, [record.subject, *record.runs])

    def recover(self, error: DuoScaleError, stop: Stop) -> None:
        self._restarts.allow(error, stop.is_set())
