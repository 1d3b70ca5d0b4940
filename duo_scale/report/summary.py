"""What the report opens with: each model's headline figures, and a few samples."""

import math
from typing import NamedTuple

import pandas as pd

from duo_scale.evaluation.bound import perplexity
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
from duo_scale.report.stats import average_seeds
from duo_scale.report.table import Cell, Span, Table, TableRow
from duo_scale.report.variants import Variant, without_earlier_rounds

_SAMPLE_COLUMNS = ["Gen. ppl of samples", "After distillation"]
_HEADER = ["Runs", "Perplexity", "Unigram", "Model", "Steps", *_SAMPLE_COLUMNS]
_NOTE = (
    "Lower is better. Perplexity is on held-out text, and an upper bound for diffusion; it compares only "
    "under one heading."
)
_NOTE_ON_SAMPLES = "Samples are judged at the fewest steps drawn, with their entropy in brackets."


class SampleTexts(NamedTuple):
    """The samples that stand under the summary."""

    caption: str
    texts: list[str]


class _HeldOut(NamedTuple):
    """A model's held-out perplexity, as a number to sort by and as it is shown, and the unigram model's."""

    value: float = math.inf
    perplexity: Span | str = ""
    unigram: str = ""


def summary_table(comparisons: list[Comparison]) -> Table:
    """Builds a table with a row for each undistilled variant, the best first. Empty columns are left out."""
    contents = []
    for comparison in comparisons:
        held_out = {variant: _held_out(variant, comparison) for variant in comparison.undistilled_main_first}
        for variant in sorted(held_out, key=lambda variant: held_out[variant].value):
            contents.append((comparison.description, _cells(variant, held_out[variant], comparison)))
    kept = [column for column in range(len(_HEADER)) if any(cells[column] for _, cells in contents)]
    rows = [
        TableRow(*(cells[column] or MISSING for column in kept), group=group) for group, cells in contents
    ]
    header = [_HEADER[column] for column in kept]
    note = f"{_NOTE} {_NOTE_ON_SAMPLES}" if set(header) & set(_SAMPLE_COLUMNS) else _NOTE
    return Table(header, rows, "Summary", note=note, style="summary")


def _cells(variant: Variant, held_out: _HeldOut, comparison: Comparison) -> list[Cell | Span | str]:
    """Returns a cell for each column of the header, with "" where there is nothing to show."""
    run = max(variant.runs, key=lambda run: run.step)
    if run.record.imported:
        steps = "imported"
    else:
        steps = format_progress(run.step, run.record.last_step, run.state == "finished")
    return [
        Cell([Span(name, link=f"#run-{name}") for name in variant.run_names], "model"),
        held_out.perplexity,
        held_out.unigram,
        variant.label,
        steps,
        _sample_quality(variant, comparison),
        _quality_after_distillation(variant, comparison),
    ]


def _held_out(variant: Variant, comparison: Comparison) -> _HeldOut:
    """Returns the variant's perplexity and the unigram model's. Its furthest validation may stand in."""
    bounds = select(comparison.results, kind=BOUND, variant=variant.key, text=comparison.text)
    if bounds.empty:
        nll = max(variant.runs, key=lambda run: run.step).validation_nll
        return _HeldOut(perplexity(nll), f"{format_perplexity(nll)} in validation") if nll else _HeldOut()
    (estimate,) = average_seeds(bounds.assign(reasons=""), ["variant"]).values()
    unigram_nll = bounds.record.iloc[0].unigram_nll
    unigram = format_perplexity(unigram_nll) if unigram_nll else ""
    span = measured_span(estimate.value, estimate.stderr, [estimate.precision])
    return _HeldOut(estimate.value, span, unigram)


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
