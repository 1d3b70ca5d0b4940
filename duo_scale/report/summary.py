"""What the report opens with: each model's headline figures, and a few samples."""

from typing import NamedTuple

import pandas as pd

from duo_scale.report.comparisons import Comparison
from duo_scale.report.formatting import (
    MISSING,
    format_fixed,
    format_number,
    format_perplexity,
    format_progress,
    format_steps,
    measured_span,
)
from duo_scale.report.results import BOUND, ENTROPY, GENERATIVE_PERPLEXITY, JUDGED, select
from duo_scale.report.run_tables import ModelResults, sampling_label
from duo_scale.report.runs import ReportedRun
from duo_scale.report.stats import average_seeds
from duo_scale.report.table import Cell, Span, Table, TableRow
from duo_scale.report.variants import Variant, without_earlier_rounds

_HEADER = ["Runs", "Perplexity", "Unigram", "Model", "Steps", "Gen. ppl of samples", "After distillation"]
_NOTE = (
    "Lower is better. Perplexity is on held-out text, and an upper bound for diffusion; it compares only "
    "under one heading. Samples are judged at the fewest steps drawn, with their entropy in brackets."
)


class SampleTexts(NamedTuple):
    """The samples that stand under the summary."""

    caption: str
    texts: list[str]


def summary_table(comparisons: list[Comparison]) -> Table:
    """Builds a table with a row for each undistilled variant. Columns that are empty are left out."""
    contents = [
        (comparison.description, _cells(variant, comparison))
        for comparison in comparisons
        for variant in comparison.undistilled_main_first
    ]
    kept = [column for column in range(len(_HEADER)) if any(cells[column] for _, cells in contents)]
    rows = [
        TableRow(*(cells[column] or MISSING for column in kept), group=group) for group, cells in contents
    ]
    return Table([_HEADER[column] for column in kept], rows, "Summary", note=_NOTE, style="summary")


def _cells(variant: Variant, comparison: Comparison) -> list[Cell | Span | str]:
    """Returns a cell for each column of the header, with "" where there is nothing to show."""
    run = max(variant.runs, key=lambda run: run.step)
    others = len(variant.runs) - 1
    names = f"{run.name} and {others} more" if others else run.name
    if run.record.imported:
        steps = "imported"
    else:
        steps = format_progress(run.step, run.record.last_step, run.state == "finished")
    return [
        Span(names, link=f"#run-{run.base.name}"),
        *_perplexities(variant, run, comparison),
        variant.label,
        steps,
        _sample_quality(variant, comparison),
        _quality_after_distillation(variant, comparison),
    ]


def _perplexities(variant: Variant, run: ReportedRun, comparison: Comparison) -> tuple[Span | str, str]:
    """Returns the variant's perplexity and the unigram model's. The run's validation may stand in."""
    bounds = select(comparison.results, kind=BOUND, variant=variant.key, text=comparison.text)
    if bounds.empty:
        validation = f"{format_perplexity(run.validation_nll)} in validation" if run.validation_nll else ""
        return validation, ""
    (estimate,) = average_seeds(bounds.assign(reasons=""), ["variant"]).values()
    unigram_nll = bounds.record.iloc[0].unigram_nll
    unigram = format_perplexity(unigram_nll) if unigram_nll else ""
    return measured_span(estimate.value, estimate.stderr, [estimate.precision]), unigram


def _summarized_draws(comparison: Comparison) -> pd.DataFrame:
    """Returns the plain draws of the one judge that has scored the most."""
    draws = select(comparison.results, kind=JUDGED, sampler="", top_p=1)
    return select(draws, judge_sha256=next(iter(draws.judge_sha256.mode()), None))


def _sample_quality(variant: Variant, comparison: Comparison) -> str:
    """Writes the generative perplexity and the entropy of the variant's samples, at the fewest steps."""
    draws = select(_summarized_draws(comparison), variant=variant.key)
    if draws.empty:
        return ""
    steps = draws.steps.min()
    estimates = average_seeds(select(draws, steps=steps).assign(reasons=""), ["metric"])
    by_metric = {metric: estimate.value for (metric,), estimate in estimates.items()}
    entropy = format_fixed(by_metric[ENTROPY], decimals=2)
    text = f"{format_number(by_metric[GENERATIVE_PERPLEXITY])} ({entropy})"
    return f"{text} at {format_steps(steps)}" if steps else text


def _quality_after_distillation(teacher: Variant, comparison: Comparison) -> Cell | str:
    """Makes a cell with a line for the last judged round of each distillation."""
    students = [student for student in comparison.students_of(teacher) if not student.is_trial]
    judged = set(_summarized_draws(comparison).variant)
    shown = without_earlier_rounds(student for student in students if student.key in judged)
    lines = [f"{student.short_label(shown)}: {_sample_quality(student, comparison)}" for student in shown]
    return Cell([Span(line, "line") for line in lines]) if lines else ""


def sample_texts(comparisons: list[Comparison], models: list[ModelResults]) -> SampleTexts | None:
    """Returns the first samples, at the most steps, of the first model that has any. Main models lead."""
    by_model = {results.model: results for results in models}
    for comparison in comparisons:
        for model in (comparison.main, *comparison.models):
            if draws := by_model[model].samples.get((model, "")):
                draw = draws[-1]
                caption = f"The first samples of {model.name} ({sampling_label(draw)}), not chosen."
                return SampleTexts(caption, draw.record.texts)
    return None
