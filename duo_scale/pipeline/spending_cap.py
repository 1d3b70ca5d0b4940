"""The spending cap of a request."""

from duo_scale.backends.ray.connect import in_kuberay_job
from duo_scale.errors import UserError
from duo_scale.pipeline.evaluation import EvaluationRequest
from duo_scale.pipeline.requests import ReproduceRequest, Request
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.registry.spending import SpendingCap


def cap_of(request: Request) -> SpendingCap | None:
    """Returns the one cap that all of the request's runs share, if it has one."""
    gpu_hours = request.resources.max_gpu_hours
    if gpu_hours is None:
        return None
    if isinstance(request, EvaluationRequest):
        raise UserError(
            "resources.max_gpu_hours caps reproduce, train, distill and sweep. It would not stop this "
            "command, so leave it out"
        )
    given = request.given if isinstance(request, ReproduceRequest) else None
    return SpendingCap(
        gpu_hours=gpu_hours, runs=list(request.runs), given=run_of(given.ref) if given else None
    )


def require_hours_left(cap: SpendingCap | None, registry: Registry) -> None:
    """Refuses work whose cap is used up, before it waits for GPUs only to stop on them."""
    if cap and (spent := cap.hours_spent(registry)) >= cap.gpu_hours:
        error = cap.error("nothing was started", spent)
        if in_kuberay_job():
            error.exit_code = 0
        raise error
