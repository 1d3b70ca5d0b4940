"""A teacher beside the last round of each of its distillers: their samples' quality at each cost."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from duo_scale.report.comparisons import Comparison
from duo_scale.report.formatting import MISSING_SPAN, format_fixed, format_steps, measured_span, model_cell
from duo_scale.report.frontiers import FrontierCurve, JudgedFrontiers
from duo_scale.report.quality_tables import QualityCurve
from duo_scale.report.results import ENTROPY, FRONTIER, GENERATIVE_PERPLEXITY, SAMPLES, select
from duo_scale.report.stats import Estimate, average_seeds, mean_of_seeds
from duo_scale.report.table import Span, Table, TableRow
from duo_scale.report.variants import Variant, without_earlier_rounds

# Samples are shown at this number of steps, or at the nearest that all the models have.
_SHOWN_STEPS = 4
_TEXTS_SHOWN = 2
_HEADINGS = {GENERATIVE_PERPLEXITY: "Gen. ppl at temperature 1", ENTROPY: "Entropy"}


class QualityPoint(NamedTuple):
    """What one model's samples scored at one number of steps."""

    steps: int
    network_calls: int
    # The estimates at temperature 1, by metric.
    plain: dict[str, Estimate]
    has_frontier: bool
    # The generative perplexity at the entropy of real text, if the frontier reaches that.
    matched: Estimate | None
    runs: list[str]

    @property
    def perplexity(self) -> Estimate | None:
        """Returns the generative perplexity at the entropy of real text, or else at temperature 1."""
        return self.matched or self.plain.get(GENERATIVE_PERPLEXITY)

    @property
    def order(self) -> tuple:
        """Sorts by cost and then by perplexity. One at temperature 1 does not compete with matched ones."""
        value = self.perplexity.value if self.perplexity else math.inf
        return self.network_calls, self.steps, self.matched is None, value


class ModelPoints(NamedTuple):
    """The points of a teacher or a student, the cheapest first."""

    variant: Variant
    label: str
    points: list[QualityPoint]


class FirstSamples(NamedTuple):
    """The first samples of a teacher and its students, each under its label."""

    caption: str
    texts: list[tuple[str, list[str]]]


class FewSteps:
    """One teacher and its students, as one judge scored them. `draws` holds that judge's rows."""

    def __init__(
        self,
        comparison: Comparison,
        teacher: Variant,
        draws: pd.DataFrame,
        judged: JudgedFrontiers | None,
        metric_curves: list[QualityCurve],
    ) -> None:
        self.teacher = teacher
        self.title = f"{teacher.label} and its students"
        if teacher.detail != teacher.name:
            self.title = f"{teacher.name}: {self.title}"
        self.judge = draws.judge.iloc[0]
        self.real_entropy = judged.entropy if judged else comparison.held_out_entropy
        self.real_loss = judged.loss if judged else None
        self._frontiers = _alike_frontiers(judged, teacher) if judged and judged.entropy is not None else []
        self._metric_curves = metric_curves

        judged_keys = set(draws.variant)
        students = [student for student in comparison.students_of(teacher) if student.key in judged_keys]
        students = without_earlier_rounds(students)
        labels = {teacher: "teacher"} | {student: student.short_label(students) for student in students}
        self.models = []
        for variant, label in labels.items():
            own = select(draws, variant=variant.key)
            if variant.round and not own.is_final.any():
                label += " (unfinished)"
            if points := list(self._points(variant, own)):
                self.models.append(ModelPoints(variant, label, points))
        self.points = [point for model in self.models for point in model.points]
        self.samples = _first_samples(comparison, teacher, labels)

    def _points(self, variant: Variant, draws: pd.DataFrame) -> Iterator[QualityPoint]:
        plain: dict[int, dict[str, Estimate]] = {}
        at_one = select(draws, temperature=1, top_p=1).assign(reasons="")
        for (steps, metric), estimate in average_seeds(at_one, ["steps", "metric"]).items():
            plain.setdefault(steps, {})[metric] = estimate
        frontiers = {found.steps: found for found in self._frontiers if found.curve.variant is variant}
        for steps, calls in draws.groupby("steps").network_calls.max().items():
            frontier = frontiers.get(steps)
            estimates = self._metrics(variant, steps) | plain.get(steps, {})
            runs = sorted(set(select(draws, steps=steps).run))
            point = QualityPoint(steps, calls, estimates, frontier is not None, self._matched(frontier), runs)
            if point.perplexity or point.has_frontier:
                yield point

    def _matched(self, frontier: FrontierCurve | None) -> Estimate | None:
        if frontier is None or self.real_entropy is None:
            return None
        losses = frontier.loss_at(self.real_entropy)
        return None if losses.empty else mean_of_seeds(losses, is_logarithm=True)

    def _metrics(self, variant: Variant, steps: int) -> dict[str, Estimate]:
        """Returns the other metrics of the samples at temperature 1, with the method's own sampler."""
        for curve in self._metric_curves:
            if curve.variant is variant and (curve.sampler, curve.top_p, curve.temperature) == ("", 1, 1):
                return {metric: points[steps] for metric, points in curve.points.items() if steps in points}
        return {}

    @property
    def table(self) -> Table:
        """Builds the table that sets the models against each other at each number of network calls."""
        has_frontiers = any(point.has_frontier for point in self.points)
        measured = {metric for point in self.points for metric in point.plain}
        metrics = [*_HEADINGS, *sorted(measured - _HEADINGS.keys())]
        entries = [(point, model) for model in self.models for point in model.points]
        rows = []
        for point, model in sorted(entries, key=lambda entry: entry[0].order):
            seeds = max((len(estimate.by_seed) for estimate in point.plain.values()), default=0)
            cells = [_matched_span(point, seeds)] if has_frontiers else []
            cells += [_metric_span(point.plain.get(metric), metric, seeds) for metric in metrics]
            group = f"{point.network_calls} network calls ({format_steps(point.steps)})"
            name = model_cell(model.label, point.runs)
            rows.append(TableRow(name, *cells, str(seeds or ""), group=group))
        header = ["Model", "Gen. ppl at real entropy"] if has_frontiers else ["Model"]
        header += [*_headings(metrics), "Seeds"]
        note = f"Judged by {self.judge}. Entropy and the metrics after it are at temperature 1."
        if self.real_entropy is not None:
            note += f" Real text has an entropy of {format_fixed(self.real_entropy)} nats."
        note += " ± is one standard error, with the spread added for several seeds."
        return Table(header, rows, self.title, note=note, style="few-steps")


def few_steps_of(
    comparison: Comparison, frontiers: list[JudgedFrontiers], metric_curves: list[QualityCurve]
) -> Iterator[FewSteps]:
    """Yields each teacher that has judged students, with the judge that has scored the most of them."""
    # Every judged draw is a point of this kind, whatever its temperature.
    draws = select(comparison.results, kind=FRONTIER, sampler="")
    for teacher in comparison.undistilled_main_first:
        students = [student.key for student in comparison.students_of(teacher) if not student.is_trial]
        judges = draws[draws.variant.isin(students)].judge_sha256
        if judges.empty:
            continue
        sha256 = judges.mode()[0]
        own = select(draws[draws.variant.isin([teacher.key, *students])], judge_sha256=sha256)
        judged = [found for found in frontiers if found.judge_sha256 == sha256]
        preferred = max(judged, key=lambda found: found.is_held_out, default=None)
        shown = FewSteps(comparison, teacher, own, preferred, metric_curves)
        if any(point.perplexity for model in shown.models if model.variant.round for point in model.points):
            yield shown


def _alike_frontiers(judged: JudgedFrontiers, teacher: Variant) -> list[FrontierCurve]:
    """Returns the frontiers of a teacher and its students that were drawn in the commonest way."""

    def way(frontier: FrontierCurve) -> tuple[str, float, float]:
        return frontier.varied, frontier.curve.top_p, frontier.curve.temperature

    own = []
    for frontier in judged.frontiers:
        variant = frontier.curve.variant
        if teacher in (variant, variant.teacher) and not frontier.curve.sampler:
            own.append(frontier)
    commonest = [found for found, _ in Counter(map(way, own)).most_common(1)]
    return [frontier for frontier in own if way(frontier) in commonest]


def _first_samples(
    comparison: Comparison, teacher: Variant, labels: dict[Variant, str]
) -> FirstSamples | None:
    """Returns samples of the first seed of the teacher that has some at the same steps as its students."""
    draws = select(comparison.results, kind=SAMPLES, sampler="")
    sampled = [variant for variant in labels if variant.key in set(draws.variant)]
    for model in sorted(teacher.runs, key=lambda run: run.seeds):
        family = draws[draws.run.isin([run.name for run in model.family])].sort_values("run", kind="stable")
        by_variant = {variant: select(family, variant=variant.key) for variant in sampled}
        shared = [
            steps
            for steps in set(family.steps)
            if all(steps in set(own.steps) for own in by_variant.values())
        ]
        if not shared:
            continue
        steps = min(sorted(shared), key=lambda steps: abs(math.log2(steps / _SHOWN_STEPS)))
        texts = []
        for variant, own in by_variant.items():
            drawn = select(own, steps=steps).record.iloc[0]
            texts.append((labels[variant], drawn.texts[:_TEXTS_SHOWN]))
        caption = (
            f"The first samples of {model.name} and its students at {format_steps(steps)} "
            "and temperature 1, not chosen."
        )
        return FirstSamples(caption, texts)
    return None


def _headings(metrics: list[str]) -> list[str]:
    """Returns a heading for each metric. It names the metric's judge only where two would look alike."""
    short = [_HEADINGS.get(metric, metric.partition(" (by ")[0]) for metric in metrics]
    return [name if short.count(name) == 1 else metric for name, metric in zip(short, metrics, strict=True)]


def _matched_span(point: QualityPoint, seeds: int) -> Span:
    if point.has_frontier and not point.matched:
        return Span("not reached", "absent")
    return _metric_span(point.matched, GENERATIVE_PERPLEXITY, seeds)


def _metric_span(estimate: Estimate | None, metric: str, seeds: int) -> Span:
    """Writes an estimate, with its number of seeds if that is not the row's."""
    if estimate is None:
        return MISSING_SPAN
    notes = [estimate.precision]
    if len(estimate.by_seed) != seeds:
        notes.append("1 seed" if len(estimate.by_seed) == 1 else f"{len(estimate.by_seed)} seeds")
    return measured_span(estimate.value, estimate.stderr, notes, is_any_size=metric not in _HEADINGS)
