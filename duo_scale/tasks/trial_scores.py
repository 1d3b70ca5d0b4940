"""What is measured on a finished trial, to rank it by more than its last bound."""

import numpy as np

from duo_scale.config.recipe import Frontier, Sampling
from duo_scale.data.shards import Dataset
from duo_scale.evaluation.bound import perplexity
from duo_scale.evaluation.counts import mean_entropy
from duo_scale.recipes.components import traits_of
from duo_scale.registry.catalog import Registry, judge_sha256
from duo_scale.registry.sweeps import TrialScore
from duo_scale.sizing.workload import Layout, Workload
from duo_scale.sweeps.status import score_inputs
from duo_scale.tasks.evaluation_specs import JudgeTask, MetricTask, SampleTask
from duo_scale.tasks.specs import TrialTask


def scoring_tasks(task: TrialTask) -> list[SampleTask | JudgeTask | MetricTask]:
    """Returns the tasks that sample and judge a finished trial. A ranking by a bound needs none."""
    rank = task.rank
    recipe = task.trial.recipe
    if not rank.needs_samples:
        return []
    steps = 1 if traits_of(recipe).is_causal else (rank.sample_steps or min(recipe.evaluate.sample_steps))
    points = [{}] if rank.metric else (recipe.evaluate.frontier or Frontier()).points
    samples = [
        SampleTask(
            ref=task.training.final_ref,
            settings=Sampling.model_validate({"steps": steps, "count": recipe.evaluate.samples, **point}),
            resources=recipe.resources,
        )
        for point in points
    ]
    if rank.metric:
        return [*samples, MetricTask(samples=samples[0], metric=rank.metric, real=task.real)]
    assert task.real is not None
    judging = [JudgeTask(samples=sampling, judge=task.real.judge, is_optional=True) for sampling in samples]
    return [*samples, *judging]


def save_score(task: TrialTask, registry: Registry) -> None:
    """Stores a finished trial's score in the sweep's folder, once its scoring tasks have run."""
    score = TrialScore(
        value=_score(task, registry),
        inputs=score_inputs(task.trial, registry.get(task.trial.run)),
        judge_sha256=judge_sha256(task.real.judge, registry) if task.real else None,
    )
    task.folder(registry).save_score(str(task.scoring), task.trial.run, score)


def _score(task: TrialTask, registry: Registry) -> float | None:
    if not task.rank.needs_samples:
        return _flops_of_a_step(task, registry)
    if task.rank.metric:
        measured = next(part for part in scoring_tasks(task) if isinstance(part, MetricTask)).result(registry)
        return measured.value if measured else None
    return _perplexity_at_real_entropy(task, registry)


def _flops_of_a_step(task: TrialTask, registry: Registry) -> float:
    record = registry.get(task.trial.run).record
    work = Workload(record.recipe, record.tokenizer.size, Layout(1, 1))
    return task.training.batch * work.flops_of(work.step_cost(distilling=bool(record.round)))


def _perplexity_at_real_entropy(task: TrialTask, registry: Registry) -> float | None:
    """Interpolates the trial's frontier at the entropy of real text, or returns None if it falls short."""
    points = []
    for part in scoring_tasks(task):
        if isinstance(part, JudgeTask) and (judged := part.result(registry)):
            samples = part.samples.result(registry)
            if samples:
                points.append((samples.entropy, judged.nll))
    if not points:
        return None
    entropies, losses = zip(*sorted(points), strict=True)
    assert task.real is not None
    text = Dataset.open(registry.root, task.real.data)
    real_entropy = mean_entropy(text, text.rows)
    if not entropies[0] <= real_entropy <= entropies[-1]:
        return None
    return perplexity(float(np.interp(real_entropy, entropies, losses)))
