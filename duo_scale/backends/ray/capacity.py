"""What a Ray cluster has, and whether it may grow."""

from dataclasses import dataclass, replace

from duo_scale.backends.base import CPU_WORKERS, WorkerSpec
from duo_scale.backends.ray.driver import Driver
from duo_scale.config.recipe import Resources
from duo_scale.errors import RayRefusedError


@dataclass(frozen=True)
class Capacity:
    """The resources that a cluster has now, by Ray's names for them, and whether it can autoscale."""

    now: dict[str, float]
    may_grow: bool

    def spec(self, resources: Resources) -> WorkerSpec:
        """Chooses the workers, by default one for each GPU, and refuses what a fixed cluster lacks."""
        gpus = int(self.now.get("GPU", 0))
        on_gpus = resources.device == "cuda" or (resources.device == "auto" and (gpus > 0 or self.may_grow))
        default = max(1, gpus) if on_gpus else CPU_WORKERS
        workers = resources.workers or default
        spec = WorkerSpec("cuda" if on_gpus else "cpu", workers, resources.min_workers)
        if (units := self.now.get(spec.unit, 0)) >= spec.needed:
            return spec
        if self.may_grow:
            return replace(spec, is_pending=True)
        raise RayRefusedError(
            f"{spec} cannot fit: the Ray cluster has {units:g} {spec.unit}s, and no autoscaler. Add nodes, "
            "or lower --workers or resources.min_workers"
        )


def capacity(address: str) -> Capacity:
    """Joins the cluster briefly, and measures it."""
    return Driver(address, with_code=False).ask("scaling.measure")
