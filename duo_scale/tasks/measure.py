"""The task that applies a metric to samples."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from duo_scale.data.shards import Dataset
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import DamagedError, NonFiniteError
from duo_scale.evaluation.generative import Judge, featurize, loss_gradient
from duo_scale.evaluation.metrics import Metric, Samples, mean_and_stderr
from duo_scale.recipes.components import build
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import MetricResult
from duo_scale.runtime.progress import Progress
from duo_scale.tasks.context import Context
from duo_scale.tasks.evaluation_specs import MetricTask
from duo_scale.tasks.judge import judge_named, real_rows
from duo_scale.version import code_version


def measure(task: MetricTask, context: Context) -> None:
    """Stores the metric's figure for samples that have already been drawn."""
    registry = context.registry
    entry = registry.resolve(task.samples.ref)
    stored = task.samples.result(registry)
    key = task.key(entry, registry)
    if stored is None or key is None:
        raise DamagedError(f"the samples of {entry.ref}, or their judge, have gone; run the command again")

    samples = Samples(stored.texts, stored.tokens)
    comparison: dict[str, Any] = {}
    if task.real:
        data = Dataset.open(registry.root, task.real.data)
        tokenizer = entry.run.tokenizer()
        judge = judge_named(task.real.judge, context)
        cache_key = task.real.model_dump_json()
        if cache_key not in context.real:
            rows = real_rows(data, task.real.count)
            real = Samples([tokenizer.decode(row) for row in rows], rows)
            context.real[cache_key] = _as_judged(real, "real text", tokenizer, judge, context)
        samples = _as_judged(samples, task.samples.title, tokenizer, judge, context)
        samples = replace(samples, real=context.real[cache_key])
        pin = DataPin.of(task.real.data, data)
        comparison = {"judge": judge.name, "judge_sha256": judge.sha256, "data": pin}

    def save() -> None:
        value, stderr = mean_and_stderr(build(Metric, task.metric), samples)
        if not math.isfinite(value):
            raise NonFiniteError(f"the metric {task.metric.kind} is not finite on the samples of {entry.ref}")
        from_samples = stored.model_dump(include={"step", "weights_sha256", "precision", "settings"})
        result = MetricResult(
            **from_samples,
            **comparison,
            code_version=code_version(),
            metric=task.metric,
            value=value,
            stderr=stderr,
        )
        entry.run.add_result(key, result)

    context.world.on_leader(save)


def _as_judged(samples: Samples, title: str, tokenizer: Tokenizer, judge: Judge, context: Context) -> Samples:
    """Returns the samples with the judge's features of them, and a way to get its gradient on each."""
    # After the EOS that ends each row, a judge's state says little of the text.
    texts = [tokenizer.decode(row[1:-1]) for row in samples.tokens]
    name = f"features of {title}"
    features = featurize(judge, texts, context.world, context.advancing(name))
    context.report(Progress(name, 1, 1))

    def gradient(number: int) -> Tensor:
        return loss_gradient(judge, texts[number], context.world.device)

    return replace(samples, features=features, gradient=gradient)
