"""The paper's claims on training: the order of the bounds, and what the curriculum does."""

import itertools

import numpy as np
import pandas as pd

from duo_scale.evaluation.contrast import Contrast, contrast
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.report.comparisons import Comparison
from duo_scale.report.formatting import MISSING, change_span, difference_span, format_count, model_cell
from duo_scale.report.published import PAPER
from duo_scale.report.results import BOUND
from duo_scale.report.settings import FlatSettings
from duo_scale.report.table import Cell, Table, TableRow
from duo_scale.report.variants import Variant

_PAIR_HEADER = ("Model", "Against")
_VARIANCE_COLUMNS = {"loss_variance": "Loss variance", "grad_variance": "Gradient variance", "loss": "Loss"}
# The final bounds of the models that differ only in their method. The comparison's main model is first.
_Bounds = dict[Variant, pd.DataFrame]
_Pairs = list[tuple[Variant, Variant]]


def training_findings(comparison: Comparison) -> list[Table]:
    """Tests the claims on the finished models that differ from the main one only in their method."""
    main_settings = _without_method(comparison.main.settings)
    bounds = {}
    for variant in comparison.undistilled_main_first:
        if variant.finished and _without_method(variant.settings) == main_settings:
            bounds[variant] = comparison.final(
                variant, kind=BOUND, text=comparison.text, is_whole=True, is_paper_protocol=True
            )
    pairs = _curriculum_pairs(list(bounds))
    return [_order_table(bounds), _variance_table(pairs), _progress_table(pairs, bounds)]


def _without_method(settings: FlatSettings) -> FlatSettings:
    return {key: value for key, value in settings.items() if not key.startswith("objective.")}


def _pair_cells(*pair: Variant) -> list[Cell]:
    return [model_cell(variant.label, (run.name for run in variant.finished.values())) for variant in pair]


def _order_table(bounds: _Bounds) -> Table:
    # Of a method's variants, the first one counts.
    scored = {variant.kind: variant for variant in reversed(bounds) if not bounds[variant].empty}
    rows = []
    for better, worse in itertools.pairwise(scored[kind] for kind in PAPER.best_first if kind in scored):
        change = contrast(bounds[better], bounds[worse])
        assert change is not None
        if not change.is_clear:
            verdict = "cannot tell"
        elif change.gap < 0:
            verdict = "as in the paper"
        else:
            verdict = "reversed"
        rows.append(TableRow(*_pair_cells(better, worse), change_span(change), str(change.seeds), verdict))
    title = "Do the bounds order as in the paper?"
    note = "In the paper each model is below the next. All have the same network and steps."
    return Table([*_PAIR_HEADER, "Perplexity", "Seeds", "Verdict"], rows, title, note=note)


def _curriculum_pairs(variants: list[Variant]) -> _Pairs:
    """Pairs each curriculum with a control that has none, and the first curriculum with each other one."""
    curricula = [variant for variant in variants if variant.runs[0].curriculum_steps]
    without = [variant for variant in variants if variant not in curricula]
    controls = [variant for variant in without if variant.kind in PAPER.curriculum_controls]
    pairs = [(variant, controls[0]) for variant in curricula] if controls else []
    return pairs + [(curricula[0], other) for other in curricula[1:]]


def _variance_table(pairs: _Pairs) -> Table:
    rows = []
    for ours, theirs in pairs:
        changes = (change_span(_mean_log_ratio(ours, theirs, metric)) for metric in _VARIANCE_COLUMNS)
        rows.append(TableRow(*_pair_cells(ours, theirs), *changes))
    note = (
        "Geometric means over the curriculum's steps, each model at its own weights. A smaller loss alone "
        "lowers a variance by about twice its own change."
    )
    header = [*_PAIR_HEADER, *_VARIANCE_COLUMNS.values()]
    return Table(header, rows, "Does the curriculum lower the variance?", note=note)


def _progress_table(pairs: _Pairs, bounds: _Bounds) -> Table:
    rows = [
        TableRow(
            *_pair_cells(ours, theirs),
            difference_span(_gap_at_switch(ours, theirs)),
            difference_span(contrast(bounds[ours], bounds[theirs])),
            _steps_to_reach(ours, theirs),
        )
        for ours, theirs in pairs
    ]
    note = (
        "In nats a token. The final bound is on all held-out rows, and the rest on those of the validation. "
        "The last column has a step for each seed, interpolated between validations."
    )
    header = [*_PAIR_HEADER, "Bound at the switch", "Final bound", "Step that reaches the other's last bound"]
    return Table(header, rows, "Does the curriculum reach a bound sooner?", note=note)


def _during_curriculum(ours: Variant, theirs: Variant, metric: str) -> pd.DataFrame:
    """Returns a column for each side and seed, at the curriculum's steps where all have logged `metric`."""
    columns = {}
    for side, variant in (("ours", ours), ("theirs", theirs)):
        for run in variant.finished.values():
            columns[(side, *run.seeds)] = run.history[metric]
    logged = pd.DataFrame(columns)
    lengths = (ours.runs[0].curriculum_steps, theirs.runs[0].curriculum_steps)
    end = min(steps for steps in lengths if steps)
    return logged[(logged.index <= end) & (logged > 0).all(axis="columns")].sort_index()


def _between_sides(values: pd.Series) -> Contrast | None:
    """Subtracts their values from ours, given a value for each column of `_during_curriculum`."""
    readings = values.to_frame("value").assign(stderr=np.nan)
    return contrast(readings.loc["ours"], readings.loc["theirs"])


def _mean_log_ratio(ours: Variant, theirs: Variant, metric: str) -> Contrast | None:
    logged = _during_curriculum(ours, theirs, metric)
    return None if logged.empty else _between_sides(logged.map(np.log).mean())


def _gap_at_switch(ours: Variant, theirs: Variant) -> Contrast | None:
    """Returns the difference between the bounds at the curriculum's last validation."""
    logged = _during_curriculum(ours, theirs, VALIDATION_METRIC)
    return None if logged.empty else _between_sides(logged.iloc[-1])


def _steps_to_reach(ours: Variant, theirs: Variant) -> str:
    """Writes, for each seed that both have, the step at which ours reaches their last bound."""
    steps = []
    for seeds, run in ours.finished.items():
        other = theirs.finished.get(seeds)
        if other and other.validation_nll:
            steps.append(_first_step_below(run.history[VALIDATION_METRIC].dropna(), other.validation_nll))
    return "; ".join(steps) or MISSING


def _first_step_below(curve: pd.Series, level: float) -> str:
    below = curve[curve <= level]
    if below.empty:
        return "never"
    # The crossing lies between the first validation below the level and the one before.
    ends = curve.loc[: below.index[0]].tail(2).sort_values()
    return format_count(np.interp(level, ends, ends.index))
