"""Measuring a cluster, and having its autoscaler start the first nodes. A Driver calls these functions."""

import logging
from collections.abc import Callable
from dataclasses import replace

import ray

from duo_scale.backends.base import WorkerSpec
from duo_scale.backends.messages import Post
from duo_scale.backends.ray.autoscaler import may_grow
from duo_scale.backends.ray.capacity import Capacity
from duo_scale.backends.ray.driver import Session
from duo_scale.backends.ray.placement import Placement
from duo_scale.config.recipe import Resources
from duo_scale.config.site import RaySite
from duo_scale.errors import RayRefusedError

log = logging.getLogger(__name__)


def measure(*_: object) -> Capacity:
    return Capacity(ray.cluster_resources(), may_grow())


def scale_up(
    resources: Resources, groups: int, site: RaySite, _: Session, __: Post, should_stop: Callable[[], bool]
) -> WorkerSpec:
    """Asks for nodes for that many groups of workers, and returns once one group fits."""
    depends_on_gpus = resources.device == "auto" or (resources.device == "cuda" and not resources.workers)
    if depends_on_gpus and not measure().now.get("GPU"):
        # Only a first node shows whether there are GPUs to be had, and how many a node brings.
        try:
            Placement(WorkerSpec("cuda", 1), site).take(should_stop, may_refuse=True)
        except RayRefusedError:
            if resources.device == "cuda":
                raise
            log.warning("Using CPUs, as the Ray cluster has no GPUs and its autoscaler adds none.")
            resources = resources.model_copy(update={"device": "cpu"})
    spec = measure().spec(resources)
    if spec.is_pending:
        Placement(spec, site, groups).take(should_stop, may_refuse=True)
    return replace(spec, is_pending=False)
