"""Running `evaluate`, and gathering its results for the command line and the Python API."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from duo_scale.api.launching import GivenData, LaunchOptions
from duo_scale.config.recipe import Scoring
from duo_scale.config.validation import validate
from duo_scale.data.shards import Dataset
from duo_scale.evaluation.bound import Score
from duo_scale.pipeline.evaluation import scoring_request
from duo_scale.recipes.plugins import load_plugin
from duo_scale.registry.catalog import Registry
from duo_scale.registry.results import BoundResult
from duo_scale.tasks.evaluation_specs import EvaluateTask, HfScoreTask
from duo_scale.tasks.specs import Task


@dataclass(frozen=True)
class Likelihood:
    """What `evaluate` found for one model on one data set."""

    ref: str
    is_bound: bool
    score: Score
    # The score, and the unigram baseline if there is one, under the keys of the stored result.
    figures: dict[str, Any]
    eos_between_documents: bool | None
    # The figures of each source of a mixture, by its name.
    sources: dict[str, dict[str, Any]]
    precision: str | None
    bits_per_character: float | None


def run_evaluation(
    options: LaunchOptions,
    ref: str,
    *,
    data: GivenData | None,
    protocol: str,
    draws: int,
    rows: int | None,
    rows_of: str | None,
    eos: bool,
    max_too_long: float,
    seed: int,
    plugins: Sequence[str | os.PathLike[str]],
) -> Likelihood:
    """Scores a run or a Hugging Face model, unless the root has that result already."""
    resources = options.resources()
    wanted = {"protocol": protocol, "draws": draws, "rows": rows, "seed": seed}
    settings = validate(Scoring, wanted, "evaluate")
    with options.pipeline() as pipeline:
        for plugin in plugins:
            load_plugin(plugin)
        request = scoring_request(
            pipeline.registry, ref, data, eos, rows_of, settings, resources, max_too_long
        )
        tasks = pipeline.run(request).tasks
    return _read_results(ref, tasks, pipeline.registry)


def _read_results(ref: str, tasks: Sequence[Task], registry: Registry) -> Likelihood:
    """Reads the first task's result, which is for all the data. The others score a mixture's sources."""
    task, *source_tasks = tasks
    assert isinstance(task, EvaluateTask | HfScoreTask)
    result = task.result(registry)
    assert result is not None
    data = Dataset.open(registry.root, task.data)

    sources = {}
    for source, source_task, part in zip(task.data.mixture, source_tasks, data.parts, strict=False):
        if isinstance(source_task, EvaluateTask) and (own := source_task.result(registry)):
            figures = own.model_dump(include={"nll", "stderr", "tokens", "bits_per_character"})
            sources[source.name] = {**figures, "examples_left_out": part.examples_left_out}

    is_bound = False
    if isinstance(task, EvaluateTask):
        ref = task.ref
        is_bound = not registry.resolve(ref).run.record.method.is_causal
    # A Hugging Face model's result has none of a bound's details. It always runs in float32.
    bound = result if isinstance(result, BoundResult) else None
    masks = bound.tokens_left_out if bound else None
    return Likelihood(
        ref=ref,
        is_bound=is_bound,
        score=Score(result.nll, result.stderr, result.tokens, masks or 0, data.examples_left_out),
        figures=result.model_dump(include={"nll", "stderr", "tokens", "unigram_nll"}),
        eos_between_documents=data.manifest.eos_between_documents,
        sources=sources,
        precision=bound.precision if bound else "float32",
        bits_per_character=bound.bits_per_character if bound else None,
    )
