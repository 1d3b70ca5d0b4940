"""The task that applies a metric to samples."""

import math
from dataclasses import replace

from duo_scale.data.shards import Dataset
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import DamagedError, NonFiniteError
from duo_scale.evaluation.generative import featurize
from duo_scale.evaluation.metrics import Metric, Samples, mean_and_stderr
from duo_scale.recipes.components import build
from duo_scale.registry.records import DataPin, MetricResult
from duo_scale.runtime.progress import Progress
from duo_scale.tasks.context import Context
from duo_scale.tasks.evaluation_specs import MetricTask
from duo_scale.tasks.judge import judge_named, real_rows
from duo_scale.version import code_version


def measure(task: MetricTask, context: Context) -> None:
    registry = context.registry
    entry, stored = registry.resolve(task.samples.ref), task.samples.result(registry)
    if stored is None or (key := task.key(entry, registry)) is None:
        raise DamagedError(f"the samples of {entry.ref}, or their judge, have gone; run the command again")
    samples, about = Samples(stored.texts, stored.tokens), {}
    if real := task.real:
        data, tokenizer = Dataset.open(registry.root, real.data), entry.run.tokenizer()
        if (name := real.model_dump_json()) not in context.real:
            rows = real_rows(data, real.count)
            texts = Samples([*map(tokenizer.decode, rows)], rows)
            context.real[name] = _with_features(texts, "real text", tokenizer, real.judge, context)
        samples = _with_features(samples, task.samples.title, tokenizer, real.judge, context)
        samples = replace(samples, real=context.real[name])
        judge = judge_named(real.judge, context)
        about = {"judge": judge.name, "judge_sha256": judge.sha256, "data": DataPin.of(real.data, data)}

    def save() -> None:
        value, stderr = mean_and_stderr(build(Metric, task.metric), samples)
        if not math.isfinite(value):
            raise NonFiniteError(f"the metric {task.metric.kind} is not finite on the samples of {entry.ref}")
        same = stored.model_dump(include={"step", "weights_sha256", "precision", "settings"})
        result = MetricResult(
            **same, **about, code_version=code_version(), metric=task.metric, value=value, stderr=stderr
        )
        entry.run.add_result(key, result)

    context.world.on_leader(save)


def _with_features(
    samples: Samples, title: str, tokenizer: Tokenizer, judge: str, context: Context
) -> Samples:
    # After the EOS that ends each row, a judge's state says little of the text.
    texts = [tokenizer.decode(row[1:-1]) for row in samples.tokens]
    advance = context.advancing(name := f"features of {title}")
    features = featurize(judge_named(judge, context), texts, context.world, advance)
    context.report(Progress(name, 1, 1))
    return replace(samples, features=features)
