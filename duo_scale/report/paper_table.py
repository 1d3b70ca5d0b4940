"""Lays out a table in which each cell sets our figure against the paper's, or holds ours alone."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from duo_scale.report.comparability import general_warnings
from duo_scale.report.formatting import (
    MISSING,
    MISSING_SPAN,
    format_number,
    measured_span,
    runs_spans,
    tag_span,
)
from duo_scale.report.results import ENTROPY, GENERATIVE_PERPLEXITY, PERPLEXITY
from duo_scale.report.stats import Estimate
from duo_scale.report.table import Cell, Span, Table, TableRow

_MOST_PLACES_NAMED = 10
_SHORT_NAMES = {GENERATIVE_PERPLEXITY: "gen. ppl"}
_IN_NATS = (PERPLEXITY, GENERATIVE_PERPLEXITY, ENTROPY)


@dataclass(frozen=True, eq=False)
class MetricRow:
    """One model's figures for one metric, ours and the paper's, by the heading of their column."""

    group: str
    label: str
    # If the table's columns do not apply to this model, it has one of its own that covers them all.
    columns: Sequence[str]
    ours: Mapping[str, Estimate] = field(default_factory=dict)
    published: Mapping[str, float | None] = field(default_factory=dict)
    metric: str = PERPLEXITY
    kind: str = ""
    round: int = 0
    distiller: str = ""
    sampler: str = ""
    # This is "quoted", "imported" or "outside model" if the model was not trained here.
    origin: str = ""
    # The paper's footnotes on its figures.
    marks: Mapping[str, str] = field(default_factory=dict)
    # Why the published figure measures something else, if it does.
    unlike: str = ""

    def status(self, *columns: str) -> str:
        """Says whether our figures in these columns exist, and whether they compare with the paper's."""
        measured = [column for column in columns if column in self.ours]
        if not measured:
            return "quoted" if self.origin == "quoted" else "not run"
        reasons = [self.ours[column].reasons for column in measured]
        if all(reasons):
            return "not comparable"
        if any(reasons):
            return "partly not comparable"
        return "comparable" if any(self.published.get(column) for column in measured) else "measured"

    @property
    def figures(self) -> list[float]:
        """Returns our figures from left to right, to sort by. A missing one sorts last."""
        return [self.ours[column].value if column in self.ours else math.inf for column in self.columns]

    def gap(self, column: str) -> float | None:
        """Returns our figure minus the paper's, if both exist and measure the same thing."""
        ours = self.ours.get(column)
        published = self.published.get(column)
        if ours and published and not self.unlike:
            return ours.value - published
        return None


def paper_table(
    number: int | None,
    title: str,
    columns: Sequence[str],
    rows: list[MetricRow],
    judge: str = "",
    introduction: str = "",
    note: str = "",
) -> Table:
    """Stacks ours, the paper's and the gap in each cell or, with one figure a model, sets them in columns."""
    has_metrics = _has_metric_column(rows)
    is_single = number is not None and len(columns) == 1 and not has_metrics
    csv_fields = {"table": number or title, "judge": judge}
    table_rows = []
    for model_rows in _by_model(rows, has_metrics):
        label = _label_with_status(max(model_rows, key=lambda row: len(row.ours)), is_single)
        label += _runs_of(model_rows)
        for row in model_rows:
            cells = [_stacked_cell(row, column, columns, csv_fields) for column in row.columns]
            if is_single:
                cells = [
                    cells[0]._replace(spans=[_our_span(row, columns[0])]),
                    Cell([_published_span(row, columns[0])]),
                    Cell([_gap_span(row, columns[0])]),
                ]
            table_rows.append(_table_row(row, model_rows, label, cells, has_metrics, row.group))
    return Table(
        _header(["Ours", "Paper", "Gap"] if is_single else columns, has_metrics),
        table_rows,
        f"Table {number}. {title}" if number else title,
        introduction,
        note,
        caveats=list(_caveats(rows)),
        style="single" if is_single else "stacked",
        number=number,
    )


def own_table(
    number: int | None,
    title: str,
    columns: Sequence[str],
    rows: list[MetricRow],
    judge: str = "",
    introduction: str = "",
) -> Table:
    """Lays out only what was measured, for an experiment that the paper's figures say nothing about."""
    rows = [row for row in rows if row.ours]
    has_metrics = _has_metric_column(rows)
    shown = [column for column in columns if any(column in row.ours for row in rows)]
    if rows and not shown:
        shown = list(rows[0].ours)
    csv_fields = {"table": number or title, "judge": judge}
    table_rows = []
    for model_rows in _by_model(rows, has_metrics):
        for row in model_rows:
            label = [Span(row.label)]
            if row.origin == "outside model":
                label.append(tag_span(row.origin))
            label += _runs_of(model_rows)
            own_columns = shown if row.columns == columns else row.columns
            width = len(shown) // len(own_columns)
            cells = [_own_cell(row, column, shown, width, csv_fields) for column in own_columns]
            table_rows.append(_table_row(row, model_rows, label, cells, has_metrics))
    return Table(_header(shown, has_metrics), table_rows, title, introduction, style="stacked")


def _has_metric_column(rows: list[MetricRow]) -> bool:
    return any(row.metric != PERPLEXITY for row in rows)


def _by_model(rows: list[MetricRow], has_metrics: bool) -> list[list[MetricRow]]:
    """Groups the rows of each model, whose metrics follow each other under one label."""
    if not has_metrics:
        return [[row] for row in rows]
    return [list(group) for _, group in itertools.groupby(rows, lambda row: (row.kind, row.label))]


def _runs_of(model_rows: list[MetricRow]) -> list[Span]:
    """Names the runs behind a model's figures. An outside model's label is its name already."""
    rows = [row for row in model_rows if row.origin != "outside model"]
    return runs_spans(ref for row in rows for estimate in row.ours.values() for ref in estimate.runs)


def _header(columns: Sequence[str], has_metrics: bool) -> list[str]:
    return ["Model", "", *columns] if has_metrics else ["Model", *columns]


def _table_row(
    row: MetricRow,
    model_rows: list[MetricRow],
    label: list[Span],
    cells: list[Cell],
    has_metrics: bool,
    group: str = "",
) -> TableRow:
    """Puts the model's label, which covers all its rows, and the metric's name before the figures."""
    leading = [Cell(label, "model", height=len(model_rows) if row is model_rows[0] else 0)]
    if has_metrics:
        leading.append(Cell([Span(_SHORT_NAMES.get(row.metric, row.metric), "metric")]))
    return TableRow(*leading, *cells, group=group, style="" if row is model_rows[-1] else "continued")


def _label_with_status(row: MetricRow, is_single: bool) -> list[Span]:
    # The label says "imported" already, and a lone cell says "not run".
    hidden = {"", "measured", "imported"}
    if is_single:
        hidden.add("not run")
    tags = dict.fromkeys([row.origin, row.status(*row.columns)])
    return [Span(row.label), *(tag_span(tag) for tag in tags if tag not in hidden)]


def _our_span(row: MetricRow, column: str) -> Span:
    ours = row.ours.get(column)
    if ours is None:
        return MISSING_SPAN if row.origin == "quoted" else Span("not run", "absent")
    notes = [ours.precision]
    if len(ours.runs) > 1:
        notes.append(f"{len(ours.runs)} seeds")
    return measured_span(ours.value, ours.stderr, notes, is_any_size=row.metric not in _IN_NATS)


def _published_span(row: MetricRow, column: str, prefix: str = "") -> Span:
    value = row.published.get(column)
    if not value:
        return Span(MISSING, "paper")
    # The digits are the paper's. Two of the quoted figures have one decimal, and must not gain another.
    digits = "g" if row.unlike else ".2f"
    return Span(f"{prefix}{value:{digits}}{''.join(row.marks)}", "paper")


def _gap_span(row: MetricRow, column: str, prefix: str = "") -> Span:
    gap = row.gap(column)
    if gap is None:
        return Span(MISSING, "gap")
    return Span(prefix + format_number(gap, like=row.ours[column].value, sign="+"), "gap")


def _stacked_cell(row: MetricRow, column: str, columns: Sequence[str], csv_fields: dict[str, Any]) -> Cell:
    """Makes a cell with our figure, the paper's and the gap, as far as they exist."""
    ours = row.ours.get(column)
    is_incomparable = row.status(column) == "not comparable"
    spans = [_our_span(row, column)] if row.ours else []
    if column not in columns:
        spans.append(Span(column, "absent"))
    if row.published.get(column):
        spans.append(_published_span(row, column, "paper "))
        if ours:
            spans.append(_gap_span(row, column, "gap "))
    # If it holds for the whole row, the label has the tag.
    if is_incomparable and row.status(*row.columns) != "not comparable":
        spans.append(tag_span("not comparable"))
    return Cell(
        spans or [MISSING_SPAN],
        style="apart" if is_incomparable else "",
        tooltip=", ".join(ours.runs) if ours else "",
        width=len(columns) // len(row.columns),
        data=csv_fields | _csv_line(row, column),
    )


def _own_cell(
    row: MetricRow, column: str, columns: Sequence[str], width: int, csv_fields: dict[str, Any]
) -> Cell:
    """Makes a cell with our figure alone."""
    own_heading = [] if column in columns else [Span(column, "absent")]
    ours = row.ours.get(column)
    if ours is None:
        return Cell([MISSING_SPAN, *own_heading], width=width)
    spans = [_our_span(row, column), *map(tag_span, general_warnings(ours.reasons)), *own_heading]
    return Cell(spans, tooltip=", ".join(ours.runs), width=width, data=csv_fields | _csv_line(row, column))


def _csv_line(row: MetricRow, column: str) -> dict[str, Any]:
    published = row.published.get(column)
    steps = column.partition(" step")[0]
    data = {
        "model": row.label,
        "method": row.kind,
        "round": row.round,
        "distiller": row.distiller,
        "origin": row.origin,
        "column": column,
        "steps": steps if row.metric != PERPLEXITY and steps.isdecimal() else None,
        "metric": row.metric,
        "sampler": row.sampler,
        "published": published,
        "gap": row.gap(column),
        "status": row.status(column),
        "published_note": "; ".join(row.marks.values()) if published else "",
    }
    if ours := row.ours.get(column):
        data |= {
            "ours": ours.value,
            "stderr": ours.stderr,
            "seeds": len(ours.runs),
            "reasons": "; ".join(ours.reasons),
            "runs": " ".join(ours.runs),
            "precision": ours.precision,
        }
        if row.metric in _IN_NATS:
            data |= {"nats": ours.mean, "nats_stderr": ours.mean_stderr}
    return data


def _caveats(rows: list[MetricRow]) -> Iterator[tuple[str, str]]:
    """Pairs each reason with the shortest list of models, rows, columns or cells that it holds for."""
    cells = []
    for row in rows:
        model = row.label.partition(", round ")[0]
        for column, ours in row.ours.items():
            # These all name the cell, from the widest to the narrowest. "" names the whole table.
            names = ["", model, row.label, column, f"{row.label}: {column}"]
            cells.append((names, ours.reasons))
    for reason in dict.fromkeys(reason for _, reasons in cells for reason in reasons):
        affected = [names for names, reasons in cells if reason in reasons]
        unaffected = [names for names, reasons in cells if reason not in reasons]
        places = _widest_names(affected, unaffected)
        if len(places) > _MOST_PLACES_NAMED:
            places[_MOST_PLACES_NAMED:] = [f"{len(places) - _MOST_PLACES_NAMED} more"]
        yield reason, "; ".join(places)


def _widest_names(affected: list[list[str]], unaffected: list[list[str]]) -> list[str]:
    """Returns the widest names of the affected cells that name no other cell, or else the narrowest."""
    for level in range(len(affected[0])):
        widest = list(dict.fromkeys(names[level] for names in affected))
        if not any(names[level] in widest for names in unaffected):
            break
    return widest
