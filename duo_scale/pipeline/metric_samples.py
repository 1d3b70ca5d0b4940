"""Refusing a metric on fewer samples, or fewer real rows, than it needs to mean something."""

from collections.abc import Sequence

from duo_scale.data.shards import Dataset
from duo_scale.errors import UserError
from duo_scale.pipeline.evaluation import JudgeRequest
from duo_scale.pipeline.requests import ReproduceRequest, Request, SweepRequest
from duo_scale.recipes.components import least_samples
from duo_scale.registry.catalog import Registry
from duo_scale.tasks.evaluation_specs import MetricTask
from duo_scale.tasks.specs import Task, TrialTask


def require_enough_samples(request: Request) -> None:
    """Refuses a request that draws fewer samples than one of its metrics needs."""
    if isinstance(request, JudgeRequest):
        metrics = request.metrics
        count = min(settings.rows for settings in request.draws)
    elif isinstance(request, ReproduceRequest) and request.recipe.evaluate.sample_steps:
        metrics = request.recipe.evaluate.metrics
        count = request.recipe.evaluate.samples
    elif isinstance(request, SweepRequest) and (ranked_by := request.sweep.ranking.metric):
        metrics = (ranked_by,)
        count = request.recipe.evaluate.samples
    else:
        return
    option = "--count" if isinstance(request, JudgeRequest) else "evaluate.samples"
    for metric in metrics:
        if count < (least := least_samples(metric)):
            raise UserError(f"{metric.kind} needs at least {least} samples, and {option} is {count}")


def require_enough_real_text(tasks: Sequence[Task], registry: Registry) -> None:
    """Refuses a metric that compares samples with real text, if there are too few rows of that text."""
    measured = [(task.metric, task.real) for task in tasks if isinstance(task, MetricTask)]
    measured += [
        (task.rank.metric, task.real) for task in tasks if isinstance(task, TrialTask) and task.rank.metric
    ]
    needs = {(metric.kind, least_samples(metric), real.data) for metric, real in measured if real}
    for kind, least, data in needs:
        if (rows := Dataset.open(registry.root, data).rows) < least:
            raise UserError(
                f"{kind} needs at least {least} rows of real text, and there are {rows}. Give more, with "
                "data.hold_out or data.validation in a recipe, or with --data to `judge`"
            )
