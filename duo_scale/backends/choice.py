"""Which backends a command tries, and which one has a stored launch."""

from duo_scale.backends.base import Backend
from duo_scale.backends.local import LocalBackend
from duo_scale.backends.ray.backend import RayBackend
from duo_scale.backends.ray.connect import cluster_address, is_job_server
from duo_scale.backends.ray.jobs import RayJobBackend
from duo_scale.backends.slurm.backend import SlurmBackend
from duo_scale.config.site import Site
from duo_scale.errors import UserError
from duo_scale.registry.launches import Launch
from duo_scale.runtime.processes import torchrun_rank

BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (LocalBackend, RayBackend, RayJobBackend, SlurmBackend)
}


def backend_of(launch: Launch) -> Backend:
    """Returns the backend that a stored launch was started on."""
    return BACKENDS[launch.record.backend](launch, Site(ray=launch.record.ray))


def _default_backends(site: Site, ray_address: str | None) -> str:
    if not site.slurm:
        return "ray"
    return "ray,slurm" if ray_address else "slurm"


def choose_backends(on: str | None, site: Site, detach: bool) -> list[type[Backend]]:
    """Returns the backends that `--on` names, or else those that the site has, in the order to try them."""
    address = None if on in ("local", "slurm") else cluster_address(site)
    if on is None:
        on = _default_backends(site, address)
    if on not in ("local", "ray", "slurm", "ray,slurm"):
        raise UserError(f"there is no backend {on!r}: choose local, ray, slurm or ray,slurm")
    if torchrun_rank() is not None and on != "local":
        raise UserError("torchrun has started the workers already; use --on local")
    if on == "ray,slurm" and not address:
        raise UserError(
            "--on ray,slurm needs a Ray cluster to try first; set RAY_ADDRESS or site.ray.address"
        )
    if is_job_server(address or ""):
        on = on.replace("ray", RayJobBackend.name)
    backends = [BACKENDS[name] for name in on.split(",")]
    if detach and len(backends) > 1:
        raise UserError("it is this command that falls back, so it cannot --detach; choose one with --on")
    if detach and not backends[0].is_scheduler:
        raise UserError("--detach needs a scheduler: --on slurm, or a Ray address like http://HOST:8265")
    return backends
