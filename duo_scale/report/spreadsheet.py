"""The report's CSV files: a line for each cell of its tables, each result, each trial or each step."""

import csv
import io
from typing import Any

import pandas as pd
import pyarrow.csv

from duo_scale.evaluation.bound import perplexity
from duo_scale.report.results import FRONTIER, GENERATIVE_PERPLEXITY, JUDGED, PERPLEXITY
from duo_scale.report.sections import Report

_CELL_COLUMNS = (
    "comparison", "table", "model", "method", "round", "origin", "column", "steps", "metric", "judge",
    "ours", "stderr", "nats", "nats_stderr", "seeds", "published", "gap",
    "status", "reasons", "published_note", "runs", "precision", "sampler", "distiller",
)  # fmt: skip
_RESULT_COLUMNS = (
    "run", "step", "seed", "kind", "metric", "value", "stderr", "nats", "nats_stderr", "precision",
    "text", "label", "protocol", "rows", "draws",
    "sampler", "steps", "temperature", "top_p", "samples", "judge",
    "examples_left_out", "prompts_cut",
)  # fmt: skip


def write_csv(report: Report) -> str:
    """Returns a CSV with a line for each cell of the report's tables that has data."""
    content = io.StringIO()
    writer = csv.DictWriter(content, _CELL_COLUMNS)
    writer.writeheader()
    for name, table in report.tables():
        for data in (cell.data for row in table.rows for cell in row.cells if cell.data):
            writer.writerow({key: _escape(value) for key, value in {"comparison": name, **data}.items()})
    return content.getvalue()


def write_results(report: Report) -> str:
    """Returns a CSV with a line for each measured number, whether or not a table shows it."""
    # Every judged draw is also a point of a frontier, so those points alone list each draw once.
    results = report.every_result[report.every_result.kind != JUDGED].replace({"kind": {FRONTIER: JUDGED}})
    is_logarithm = results.metric.isin([PERPLEXITY, GENERATIVE_PERPLEXITY])
    is_bound = results.rows > 0
    nats = results.value.where(is_logarithm)
    perplexities = nats.map(perplexity, na_action="ignore")
    results = results.assign(
        value=perplexities.fillna(results.value),
        stderr=results.stderr * perplexities.fillna(1),
        nats=nats,
        nats_stderr=results.stderr.where(is_logarithm),
        text=results.text_name,
        protocol=results.is_paper_protocol.map({True: "paper", False: "strict"}).where(is_bound),
    )
    # A column is blank where it does not apply. As objects, its whole numbers do not become floats.
    for column in ("rows", "draws", "examples_left_out"):
        results[column] = results[column].astype(object).where(is_bound)
    for column in ("samples", "steps", "top_p", "temperature"):
        results[column] = results[column].astype(object).where(~is_bound)
    results = pd.concat([results, pd.DataFrame(report.harness_results)])
    return _as_csv(results.reindex(columns=_RESULT_COLUMNS).sort_values(["run", "kind"], kind="stable"))


def write_trials(report: Report) -> str:
    """Returns a CSV with a line for each trial of each sweep."""
    lines = []
    for sweep in report.sweeps:
        for place in sweep.ranking.places:
            setting = {"sweep": sweep.name, "setting": place.setting}
            labels = {f"setting.{key}": label for key, label in place.labels.items()}
            for trial in place.trials:
                lines.append({**setting, **vars(trial), "ranked_by": sweep.ranking.ranked_by, **labels})
    if not lines:
        return _as_csv(pd.DataFrame(columns=["sweep", "setting", "run"], dtype=object))
    return _as_csv(pd.DataFrame(lines, dtype=object))


def write_curves(report: Report) -> bytes:
    """Returns a CSV with a line for each logged step of each run and trial."""
    histories: dict[str, pd.DataFrame] = {}
    for sweep in report.sweeps:
        histories |= sweep.history_by_run
    histories |= {run.name: run.history for run in report.runs}
    metrics = (name for history in histories.values() for name in history.columns[history.notna().any()])
    columns = ["run", "step", *dict.fromkeys(metrics)]
    content = io.BytesIO()
    content.write(_as_csv(pd.DataFrame(columns=columns)).encode(errors="replace"))
    for name, history in histories.items():
        curve = history.reset_index().astype({"step": int}).assign(run=name).reindex(columns=columns)
        # Arrow writes numbers ten times as fast as pandas does. A run's name needs no escaping.
        pyarrow.csv.write_csv(pyarrow.table(curve), content, pyarrow.csv.WriteOptions(include_header=False))
    return content.getvalue()


def _as_csv(table: pd.DataFrame) -> str:
    texts = table.select_dtypes(exclude="number")
    return table.assign(**texts.map(_escape)).rename(columns=_escape).to_csv(index=False)


def _escape(value: Any) -> Any:
    # A spreadsheet runs text that starts like a formula, even in quotes.
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
