"""Each recipe's final bound against its training time, over several budgets."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from duo_scale.evaluation.bound import is_cut_off, perplexity
from duo_scale.evaluation.contrast import paired_margin
from duo_scale.registry.sweeps import step_times
from duo_scale.report.comparisons import Comparison
from duo_scale.report.formatting import MISSING, format_count, format_number, format_share, model_cell
from duo_scale.report.results import BOUND
from duo_scale.report.runs import ReportedRun
from duo_scale.report.table import Table, TableRow
from duo_scale.report.variants import Variant, common_name, detail_of
from duo_scale.storage.records import digest

# Models that differ only in these settings are one recipe at several budgets.
_BUDGET_KEYS = (
    "train.steps",
    "train.batch",
    "train.lr",
    "train.warmup",
    "train.ema",
    "objective.curriculum.steps",
)
# The time of a step is the median over this many logged intervals.
_MEDIAN_WINDOW = 5
TIME_NOTE = (
    "Time is that of the training steps, added up over the workers, without validation, compiling and "
    "other passing delays. It compares only runs on the same kind of machine."
)


class ComputePoint(NamedTuple):
    """One recipe at one budget: how long it trained, and the bound that it reached."""

    variant: Variant
    # This has a row for each seed, with the strict bound as `value` and the training time as `seconds`.
    seeds: pd.DataFrame
    runs: list[str]

    @property
    def seconds(self) -> float:
        return float(self.seeds.seconds.mean())

    @property
    def perplexity(self) -> float:
        return perplexity(self.seeds.value.mean())


class ComputeCurve(NamedTuple):
    """One recipe at all its budgets, the cheapest first."""

    label: str
    points: list[ComputePoint]


def compute_curves(comparison: Comparison) -> list[ComputeCurve]:
    """Returns a curve for each recipe, the main one's first, if that has several budgets and a rival."""
    points_by_recipe: dict[str, list[ComputePoint]] = {}
    for variant in comparison.undistilled_main_first:
        if point := _compute_point(variant, comparison):
            recipe = {key: value for key, value in variant.settings.items() if key not in _BUDGET_KEYS}
            points_by_recipe.setdefault(digest(recipe), []).append(point)
    curves = [
        ComputeCurve(_label(points, comparison), sorted(points, key=lambda point: point.seconds))
        for points in points_by_recipe.values()
    ]
    # Where two recipes' runs begin alike, each takes the label of its first budget, which is its own.
    labels = Counter(curve.label for curve in curves)
    curves = [
        curve._replace(label=curve.points[0].variant.label) if labels[curve.label] > 1 else curve
        for curve in curves
    ]
    return curves if len(curves) > 1 and len(curves[0].points) > 1 else []


def _compute_point(variant: Variant, comparison: Comparison) -> ComputePoint | None:
    # A model that took over another's weights would seem to have had them for nothing.
    if variant.origin or variant.settings["start"] or any(run.stored.shared_steps for run in variant.runs):
        return None
    strict = comparison.final(
        variant, kind=BOUND, text=comparison.text, is_whole=True, is_paper_protocol=False
    )
    if strict.empty or is_cut_off(perplexity(strict.value.max())):
        return None
    runs = {run.name: run for run in variant.runs}
    seconds = [_steady_seconds(runs[name]) for name in strict.run]
    return ComputePoint(variant, strict[["value"]].assign(seconds=seconds), list(strict.run))


def _label(points: list[ComputePoint], comparison: Comparison) -> str:
    variant = points[0].variant
    name = common_name([name for point in points for name in point.variant.run_names])
    detail = detail_of(variant, comparison.undistilled, _BUDGET_KEYS, name)
    return f"{variant.method.title} ({detail})" if detail else variant.method.title


def _steady_seconds(run: ReportedRun) -> float:
    """Returns a run's training time, with passing delays such as compiling smoothed away."""
    logged = pd.DataFrame(step_times(run.stored), columns=["steps", "seconds"])
    steady = logged.seconds.rolling(_MEDIAN_WINDOW, min_periods=1, center=True).median()
    return float((logged.steps * steady).sum())


def compute_tables(curves: list[ComputeCurve]) -> Iterator[Table]:
    """Yields the table of bounds against training time, if there are any curves."""
    if not curves:
        return
    main = curves[0]
    rows = [
        TableRow(
            model_cell(curve.label, point.runs),
            format_count(point.variant.settings["train.steps"]),
            format_number(point.seconds),
            format_number(point.perplexity),
            str(len(point.seeds)),
            "" if curve is main else _share_of_time(main, point),
        )
        for curve in curves
        for point in curve.points
    ]
    note = (
        f"The last column is the share of that row's time in which {main.label} reaches that row's "
        f"bound, interpolated between its budgets for each seed. {TIME_NOTE}"
    )
    header = ["Recipe", "Steps", "Worker seconds", "Strict perplexity", "Seeds", "Reached in"]
    yield Table(header, rows, "How much time does a bound take?", note=note)


def _share_of_time(curve: ComputeCurve, rival: ComputePoint) -> str:
    """Writes the share of the rival's time in which the curve reaches the rival's bound."""
    points = pd.concat(point.seeds for point in curve.points)
    log_ratios = []
    limits = set()
    for seed, (bound, seconds) in rival.seeds.iterrows():
        own = points[points.index == seed].sort_values("seconds")
        if own.empty:
            continue
        # Beyond its least or greatest budget, the curve gives only a limit.
        if bound > own.value.iloc[0]:
            limits.add("under")
        elif bound < own.value.min():
            limits.add("over")
        # The bounds are negated because np.interp needs them to rise.
        log_ratios.append(float(np.interp(-bound, -own.value.cummin(), np.log(own.seconds / seconds))))
    if not log_ratios or len(limits) > 1:
        return MISSING
    mean = sum(log_ratios) / len(log_ratios)
    if limits:
        return f"{limits.pop()} {format_share(mean)}"
    return format_share(mean, paired_margin(log_ratios) if len(log_ratios) > 1 else None)
