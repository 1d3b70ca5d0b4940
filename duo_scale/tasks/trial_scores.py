"""What is measured on a finished trial, to rank it by more than its last bound."""

import numpy as np

from duo_scale.config.recipe import Frontier, Sampling
from duo_scale.data.shards import Dataset
from duo_scale.evaluation.bound import perplexity
from duo_scale.evaluation.counts import mean_entropy
from duo_scale.recipes.components import traits_of
from duo_scale.registry.catalog import Registry, judge_sha256
from duo_scale.registry.sweeps import SweepFolder, TrialScore
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.sweeps.status import score_inputs
from duo_scale.tasks.evaluation_specs import JudgeTask, MetricTask, SampleTask
from duo_scale.tasks.specs import TrialTask


def scoring_tasks(task: TrialTask) -> list[SampleTask | JudgeTask | MetricTask]:
    rank, recipe = task.rank, task.trial.recipe
    if not rank.needs_samples:
        return []
    steps = 1 if traits_of(recipe).is_causal else rank.sample_steps or min(recipe.evaluate.sample_steps)
    samples = [
        SampleTask(
            ref=task.training.final_ref,
            settings=Sampling.model_validate({"steps": steps, "count": recipe.evaluate.samples, **point}),
            resources=recipe.resources,
        )
        for point in ([{}] if rank.metric else (recipe.evaluate.frontier or Frontier()).points)
    ]
    if rank.metric:
        return [*samples, MetricTask(samples=samples[0], metric=rank.metric, real=task.real)]
    assert task.real is not None
    return [*samples, *(JudgeTask(samples=each, judge=task.real.judge, is_optional=True) for each in samples)]


def note_score(task: TrialTask, registry: Registry) -> None:
    score = TrialScore(
        value=_score(task, registry),
        inputs=score_inputs(task.trial, registry.get(task.trial.run)),
        judge_sha256=judge_sha256(task.real.judge, registry) if task.real else None,
    )
    SweepFolder(registry.root, task.sweep).note_score(str(task.scoring), task.trial.run, score)


def _score(task: TrialTask, registry: Registry) -> float | None:
    if not task.rank.needs_samples:
        record = registry.get(task.trial.run).record
        work, is_round = Workload(record.recipe, record.tokenizer.size, Layout(1, 1)), bool(record.round)
        return task.training.batch * work.flops_of(work.method.training_cost(is_round))
    points = []
    for each in scoring_tasks(task):
        if isinstance(each, MetricTask) and (measured := each.result(registry)):
            return measured.value
        if (
            isinstance(each, JudgeTask)
            and (judged := each.result(registry))
            and (drawn := each.samples.result(registry))
        ):
            points.append((drawn.entropy, judged.nll))
    if not points:
        return None
    assert task.real is not None
    text, (entropies, losses) = Dataset.open(registry.root, task.real.data), zip(*sorted(points), strict=True)
    real = mean_entropy(text, text.rows)
    return (
        perplexity(float(np.interp(real, entropies, losses)))
        if entropies[0] <= real <= entropies[-1]
        else None
    )
