"""The paper's claims on distillation: each round helps, few steps match many, and DCD beats SDTT there."""

import itertools
from collections.abc import Iterator

import pandas as pd

from duo_scale.evaluation.contrast import Contrast, contrast
from duo_scale.report.comparisons import Comparison
from duo_scale.report.formatting import (
    change_span,
    difference_span,
    format_perplexity,
    format_steps,
    model_cell,
)
from duo_scale.report.published import PAPER
from duo_scale.report.results import ENTROPY, GENERATIVE_PERPLEXITY, JUDGED, select
from duo_scale.report.table import Span, Table, TableRow
from duo_scale.report.variants import Variant, distillations

# The paper's gain is greatest at these numbers of steps.
_FEW_STEPS = (8, 16)
_MEASURES = ("Gen. ppl", "Entropy")


class _JudgedVariant:
    """One variant's samples as one judge scored them, by seed."""

    def __init__(self, comparison: Comparison, variant: Variant, judge_sha256: str) -> None:
        self.variant = variant
        self.stage = f"round {variant.round}" if variant.round else "undistilled"
        self._draws = comparison.final(variant, "metric", "steps", kind=JUDGED, judge_sha256=judge_sha256)
        self.runs = list(self._draws.run)
        # This has a row for each seed, and a column for each number of steps.
        self.losses = select(self._draws, metric=GENERATIVE_PERPLEXITY).pivot(columns="steps", values="value")

    def against(self, other: "_JudgedVariant", steps: int) -> tuple[Span, Span]:
        """Returns the change in generative perplexity and the difference in entropy, from `other` to this."""

        def contrast_in(metric: str) -> Contrast | None:
            ours = select(self._draws, metric=metric, steps=steps)
            theirs = select(other._draws, metric=metric, steps=steps)
            return contrast(ours, theirs)

        return change_span(contrast_in(GENERATIVE_PERPLEXITY)), difference_span(contrast_in(ENTROPY))


# A chain is an undistilled model, and then its rounds.
_Chain = list[_JudgedVariant]


def distillation_findings(comparison: Comparison) -> list[Table]:
    """Tests the claims with the judge that has scored the most samples of distilled models."""
    draws = select(comparison.results, kind=JUDGED, sampler="")
    draws = draws[draws.variant.isin([variant.key for variant in comparison.variants if variant.round])]
    if draws.empty:
        return []
    sha256, judge = draws.value_counts(["judge_sha256", "judge"]).idxmax()
    chains = list(_chains(comparison, sha256))
    rounds_tables = [_rounds_table(chain, judge) for chain in chains if chain[-1].variant.is_numbered]
    return [*rounds_tables, _matching_steps_table(chains), *_head_to_head_tables(chains)]


def _chains(comparison: Comparison, judge_sha256: str) -> Iterator[_Chain]:
    """Yields a chain for each way in which a model was distilled, without the rounds that were not judged."""
    for variant in comparison.undistilled:
        own_students = [student for student in comparison.students_of(variant) if not student.is_trial]
        for rounds in distillations(own_students):
            teacher = _JudgedVariant(comparison, variant, judge_sha256)
            students = [_JudgedVariant(comparison, student, judge_sha256) for student in rounds]
            students = [student for student in students if not student.losses.empty]
            if students and not teacher.losses.empty:
                yield [teacher, *students]


def _rounds_table(chain: _Chain, judge: str) -> Table:
    sampled = list(chain[-1].losses.columns)
    shown = [steps for steps in _FEW_STEPS if steps in sampled] or sampled[:2]
    pairs = list(itertools.pairwise(chain))
    if len(chain) > 2:
        pairs.append((chain[0], chain[-1]))
    rows = []
    for earlier, later in pairs:
        changes = (change for steps in shown for change in later.against(earlier, steps))
        rows.append(TableRow(*(model_cell(side.stage, side.runs) for side in (later, earlier)), *changes))
    header = [
        "Model",
        "Against",
        *(f"{measure}, {format_steps(steps)}" for steps in shown for measure in _MEASURES),
    ]
    note = f"Judged by {judge}. Entropy is in nats; a gain that comes with less of it may be only repetition."
    return Table(header, rows, f"Does each round improve on the last? {chain[-1].variant.title}", note=note)


def _matching_steps_table(chains: list[_Chain]) -> Table:
    rows = []
    for first, *_, last in chains:
        teacher, student = first.losses.dropna().align(last.losses.dropna(), join="inner", axis="index")
        if teacher.empty:
            continue
        means = teacher.mean()
        best = f"{format_perplexity(means.min())}, at {format_steps(means.idxmin())}"
        by_seed = "; ".join(_steps_to_match(teacher.loc[seed], student.loc[seed]) for seed in teacher.index)
        name = model_cell(last.variant.label, last.runs)
        rows.append(TableRow(name, best, _steps_to_match(means, student.mean()), by_seed))
    header = ["Model", "Best undistilled gen. ppl", "Steps", "Each seed"]
    title = "How many steps match the undistilled model at its best?"
    return Table(header, rows, title, note="The fewest of the step counts that were sampled.")


def _steps_to_match(teacher: pd.Series, student: pd.Series) -> str:
    """Writes the fewest steps at which the student's loss is as low as the teacher's lowest."""
    return str(min(student.index[student <= teacher.min()], default="none"))


def _head_to_head_tables(chains: list[_Chain]) -> Iterator[Table]:
    """Yields a table that sets the paper's two distilled methods against each other, if both were run."""
    # Of the chains of a method's own distiller, the first one counts.
    own = [chain for chain in chains if not chain[-1].variant.other_distiller]
    by_kind = {chain[0].variant.kind: chain for chain in reversed(own)}
    ours, theirs = (by_kind.get(kind) for kind in PAPER.quality)
    if not ours or not theirs:
        return
    rows = [
        TableRow(str(steps), *ours[0].against(theirs[0], steps), *ours[-1].against(theirs[-1], steps))
        for steps in ours[-1].losses.columns.intersection(theirs[-1].losses.columns)
    ]
    columns = [f"{measure}, {stage}" for stage in ("undistilled", "last round") for measure in _MEASURES]
    yield Table(
        ["Steps", *columns],
        rows,
        f"How does {ours[-1].variant.title} stand against {theirs[-1].variant.title}?",
        note=f"Below 0, {ours[0].variant.method.title}'s is the lower. "
        "In the paper its last round leads up to 32 steps, and no further.",
    )
