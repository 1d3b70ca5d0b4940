"""The paper's Tables 1 to 3: perplexity on held-out and on other text."""

from collections.abc import Iterator
from dataclasses import replace

from duo_scale.registry.results import HELD_OUT
from duo_scale.report.comparisons import Comparison
from duo_scale.report.paper_table import MetricRow, own_table, paper_table
from duo_scale.report.published import PAPER, PrintedRow, PrintedTable
from duo_scale.report.results import BOUND, HF_BOUND, PERPLEXITY, select
from duo_scale.report.stats import Estimate, average_seeds
from duo_scale.report.table import Table

# The paper's heading for each of its processes, in the order of its tables.
_GROUPS = {
    "autoregressive": "Autoregressive",
    "absorbing": "Diffusion (absorbing state)",
    "uniform": "Diffusion (uniform state or Gaussian)",
    "gaussian": "Diffusion (uniform state or Gaussian)",
}
_UNPRINTED = PrintedTable(title="Zero-shot perplexity", columns={}, marks={}, rows=[])
# This maps a column's heading to the label and the fingerprint of its text.
_ColumnTexts = dict[str, tuple[str, str | None]]


def likelihood_table(number: int | None, comparison: Comparison | None = None) -> Table:
    """Builds Table `number` or, with none, a table of zero-shot results that the paper has no table for."""
    printed = PAPER.likelihood[number] if number else _UNPRINTED
    columns = _columns(printed, comparison)
    measured = list(_measured_rows(comparison, columns)) if comparison else []
    rows = _with_published(measured, printed, columns)
    if comparison and not comparison.comparability.is_papers_task:
        rows.sort(key=lambda row: row.figures)
        if HELD_OUT not in printed.columns:
            return own_table(number, _UNPRINTED.title, list(columns), rows)
        table = own_table(number, "Held-out perplexity", list(columns), rows)
        return replace(table, header=["Model", "Perplexity"])
    rows = [_as_incomparable(row) if row.unlike else row for row in rows]
    return paper_table(number, printed.title, list(columns), rows, note=_note(printed, rows))


def _with_published(
    measured: list[MetricRow], printed: PrintedTable, columns: _ColumnTexts
) -> list[MetricRow]:
    """Adds the paper's figures to our rows, and a row for each of its models that was not run."""
    rows = []
    for printed_row in printed.rows:
        values = dict(zip(printed.columns, printed_row.values, strict=True))
        published = {heading: values.get(label) for heading, (label, _) in columns.items()}
        footnotes = {mark: printed.marks[mark] for mark in printed_row.marks}
        ours = [row for row in measured if row.kind == printed_row.kind]
        for row in ours or [_row_not_run(printed_row, columns)]:
            rows.append(replace(row, published=published, marks=footnotes, unlike=printed_row.unlike))
    printed_kinds = {printed_row.kind for printed_row in printed.rows}
    rows += [row for row in measured if row.kind not in printed_kinds]
    # New processes come after the paper's. Rows with no figure of ours keep the paper's order.
    groups = [*_GROUPS.values(), *sorted(row.group for row in rows)]
    return sorted(rows, key=lambda row: (groups.index(row.group), row.figures, row.kind == PAPER.proposed))


def _note(printed: PrintedTable, rows: list[MetricRow]) -> str:
    marks = "; ".join(f"{mark} {meaning}" for mark, meaning in printed.marks.items())
    note = f"The paper's marks: {marks}." if marks else ""
    if quoted := [f"{row.label}: {row.unlike}" for row in rows if row.origin == "quoted"]:
        note += " Quoted models were not trained by the paper's authors, or here, and do not compare."
        note += f" {'. '.join(quoted)}."
    return note


def _as_incomparable(row: MetricRow) -> MetricRow:
    """Adds to each of our figures the reason why the published one measures something else."""
    ours = {
        column: estimate._replace(reasons=(row.unlike, *estimate.reasons))
        for column, estimate in row.ours.items()
    }
    return replace(row, ours=ours)


def _columns(printed: PrintedTable, comparison: Comparison | None) -> _ColumnTexts:
    if HELD_OUT in printed.columns:
        return {printed.columns[HELD_OUT]: (HELD_OUT, comparison.text if comparison else None)}
    texts_by_label: dict[str, list[str | None]] = {label: [None] for label in printed.columns}
    if comparison:
        bounds = select(comparison.results, kind=BOUND)
        bounds = bounds[bounds.run.isin([model.name for model in comparison.models])]
        texts_by_label |= {label: sorted(set(texts)) for label, texts in bounds.groupby("label").text}
    columns: _ColumnTexts = {}
    for label, texts in texts_by_label.items():
        if label in ("", HELD_OUT):
            continue
        for text in texts:
            heading = printed.columns.get(label, label)
            # Different texts under one name must not share a column.
            if len(texts) > 1 or heading in columns:
                heading += f" ({str(text)[:6]})"
            columns[heading] = (label, text)
    return columns


def _row_not_run(printed_row: PrintedRow, columns: _ColumnTexts) -> MetricRow:
    method = PAPER.methods[printed_row.kind]
    group = _GROUPS[method.process]
    if printed_row.name:
        return MetricRow(group, printed_row.name, list(columns), origin="quoted")
    return MetricRow(group, method.title, list(columns), kind=printed_row.kind)


def _measured_rows(comparison: Comparison, columns: _ColumnTexts) -> Iterator[MetricRow]:
    # The estimates are kept by variant, and then by the heading of the column.
    estimates: dict[str, dict[str, Estimate]] = {}
    for heading, (label, text) in columns.items():
        bounds = select(comparison.results, metric=PERPLEXITY, text=text)
        reasons = [comparison.comparability.reasons(row, label) for row in bounds.itertuples()]
        for (key,), estimate in average_seeds(bounds.assign(reasons=reasons), ["variant"]).items():
            estimates.setdefault(key, {})[heading] = estimate
    headings = list(columns)
    for variant in comparison.undistilled:
        if ours := estimates.get(variant.key):
            process = variant.method.process
            group = _GROUPS.get(process, f"Another process ({process})")
            yield MetricRow(group, variant.label, headings, ours, kind=variant.kind, origin=variant.origin)
    outside_models = select(comparison.results, kind=HF_BOUND).drop_duplicates("variant").sort_values("run")
    for model in outside_models.itertuples():
        if ours := estimates.get(model.variant):
            yield MetricRow(_GROUPS["autoregressive"], model.run, headings, ours, origin="outside model")
