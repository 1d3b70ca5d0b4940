"""The results of lm-eval's tasks. Unlike perplexities a token, they compare across tokenizers."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from duo_scale.registry.links import current_results
from duo_scale.registry.results import HarnessResult
from duo_scale.report.formatting import MISSING, format_count, measured_span
from duo_scale.report.runs import ReportedRun
from duo_scale.report.table import Cell, Table, TableRow

_TITLE = "lm-eval tasks"


class _TaskMetric(NamedTuple):
    """One run's score on one metric of one task."""

    run: ReportedRun
    result: HarnessResult
    metric: str
    value: float | None
    stderr: float | None


def _task_metrics(runs: list[ReportedRun]) -> Iterator[_TaskMetric]:
    for run in runs:
        for result in current_results(run.stored, HarnessResult):
            # A result that records no form put a space before each choice, which a model of pairs never saw.
            if run.record.trained_on_pairs and not result.settings.form:
                continue
            for metric, (value, stderr) in result.metrics.items():
                yield _TaskMetric(run, result, metric, value, stderr)


def harness_results(runs: list[ReportedRun]) -> list[dict[str, Any]]:
    """Returns the scores as lines of the CSV of results."""
    return [
        {
            "run": run.name,
            "step": result.step,
            "seed": run.seeds[0],
            "kind": "lm-eval",
            "text": result.task,
            "metric": metric,
            "value": value,
            "stderr": stderr,
            "precision": result.precision,
            "rows": result.documents,
            "prompts_cut": result.prompts_cut,
        }
        for run, result, metric, value, stderr in _task_metrics(runs)
    ]


def harness_tables(runs: list[ReportedRun]) -> list[Table]:
    """Returns the table of the scores, grouped by task, or no table if there are none."""
    scores = sorted(_task_metrics(runs), key=_best_first)
    if not scores:
        return []
    note = (
        "± is lm-eval's standard error over documents. A diffusion model's log-likelihood is an estimate of "
        "a lower bound, so its perplexities are upper bounds, and it ranks choices by their bounds."
    )
    header = ["Metric", "Model", "Value", "Documents", "Shots", "Likelihood"]
    return [Table(header, [_row(score) for score in scores], _TITLE, note=note)]


def _best_first(score: _TaskMetric) -> tuple:
    """Sorts by task and metric, and then by value: losses upwards, and any other metric downwards."""
    is_loss = any(word in score.metric for word in ("perplexity", "bits_per_byte", "brier"))
    rank = math.inf
    if score.value is not None:
        rank = score.value if is_loss else -score.value
    return score.result.task, score.metric, rank, score.run.name


def _row(score: _TaskMetric) -> TableRow:
    run, result, metric, value, stderr = score
    ref = f"{run.name}@{result.step}"
    data = {
        "table": _TITLE,
        "model": ref,
        "method": run.kind,
        "round": run.round,
        "column": result.task,
        "metric": metric,
        "ours": value,
        "stderr": stderr,
        "runs": ref,
        "precision": result.precision,
    }
    return TableRow(
        metric,
        ref,
        Cell([measured_span(value, stderr or None, is_any_size=True)], data=data),
        _describe_documents(result),
        str(result.shots or 0),
        _describe_likelihood(result, run),
        group=result.task,
    )


def _describe_documents(result: HarnessResult) -> str:
    if not result.documents:
        text = MISSING
    elif result.settings.limit:
        text = f"the first {format_count(result.documents)}"
    else:
        text = format_count(result.documents)
    if result.prompts_cut:
        text += f" (prompts that lost their start: {format_count(result.prompts_cut)})"
    return text


def _describe_likelihood(result: HarnessResult, run: ReportedRun) -> str:
    settings = result.settings
    parts = ["exact" if run.method.is_causal else f"a bound: {settings.draws} draws, {settings.steps} steps"]
    if settings.seed:
        parts.append(f"seed {settings.seed}")
    parts.append(str(result.precision))
    if settings.form:
        parts.append("asked as pairs" if settings.form == "pair" else "asked as text")
    return ", ".join(parts)
