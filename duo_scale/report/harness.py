"""The results of lm-eval's tasks. Unlike perplexities a token, they compare across tokenizers."""

from typing import Any

from duo_scale.registry.links import current_results
from duo_scale.registry.records import HarnessResult
from duo_scale.report.runs import ReportedRun
from duo_scale.report.table import Cell, Row, Span, Table

_TITLE = "lm-eval tasks"


def _results_of(run: ReportedRun) -> list[HarnessResult]:
    """Leaves out those of an earlier release that gave a model of pairs a space before each choice."""
    results = current_results(run.stored, HarnessResult)
    return [result for result in results if result.settings.form or not run.record.trained_on_pairs]


def harness_results(runs: list[ReportedRun]) -> list[dict[str, Any]]:
    """As lines of the table of results."""
    return [
        {"run": run.name, "step": result.step, "seed": run.seeds[0], "kind": "lm-eval", "text": result.task}
        | {
            "metric": metric,
            "value": value,
            "stderr": stderr,
            "precision": result.precision,
            "rows": result.documents,
            "prompts_cut": result.prompts_cut,
        }
        for run in runs
        for result in _results_of(run)
        for metric, (value, stderr) in result.metrics.items()
    ]


def harness_tables(runs: list[ReportedRun]) -> list[Table]:
    found = [
        (result, metric, run) for run in runs for result in _results_of(run) for metric in result.metrics
    ]
    rows = [_row(*each) for each in sorted(found, key=lambda each: (each[0].task, each[1], each[2].name))]
    note = (
        "± is lm-eval's standard error over documents. A diffusion model's log-likelihood is an estimate of "
        "a lower bound, so its perplexities are upper bounds, and it ranks choices by their bounds."
    )
    header = ["Metric", "Model", "Value", "Documents", "Shots", "Likelihood"]
    return [Table(header, rows, _TITLE, note=note)] if rows else []


def _row(result: HarnessResult, metric: str, run: ReportedRun) -> Row:
    (value, stderr), settings, ref = result.metrics[metric], result.settings, f"{run.name}@{result.step}"
    data = {"table": _TITLE, "model": ref, "method": run.kind, "round": run.round, "column": result.task}
    data |= {"metric": metric, "ours": value, "stderr": stderr, "runs": ref, "precision": result.precision}
    figure = Span("–" if value is None else f"{value:.4g}", "strong", [f"± {stderr:.2g}"] if stderr else [])
    how = "exact" if run.method.is_causal else f"a bound: {settings.draws} draws, {settings.steps} steps"
    how += f", seed {settings.seed}" * bool(settings.seed) + f", {result.precision}"
    documents = f"{'the first ' * bool(settings.limit)}{result.documents:,}" if result.documents else "–"
    if result.prompts_cut:
        documents += f" (prompts that lost their start: {result.prompts_cut:,})"
    if settings.form:
        how += ", asked as pairs" if settings.form == "pair" else ", asked as text"
    return Row(
        metric, ref, Cell([figure], data=data), documents, str(result.shots or 0), how, group=result.task
    )
