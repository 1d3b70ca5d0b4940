"""The report's CSV files: a line for each cell of its tables, each result, each trial or each step."""

import csv
import io
from typing import Any

import pandas as pd
import pyarrow.csv

from duo_scale.evaluation.bound import perplexity
from duo_scale.report.results import FRONTIER, GENERATIVE_PERPLEXITY, JUDGED, PERPLEXITY
from duo_scale.report.sections import Report

FIELDS = (
    *("comparison", "table", "model", "method", "round", "origin", "column", "steps", "metric", "judge"),
    *("ours", "stderr", "nats", "nats_stderr", "seeds", "published", "gap"),
    *("status", "reasons", "published_note", "runs", "precision", "sampler"),
)
_RESULTS = (
    *("run", "step", "seed", "kind", "metric", "value", "stderr", "nats", "nats_stderr", "precision"),
    *(
        "text",
        "label",
        "protocol",
        "rows",
        "draws",
        "sampler",
        "steps",
        "temperature",
        "top_p",
        "samples",
        "judge",
    ),
    *("examples_left_out", "prompts_cut"),
)


def write_csv(report: Report) -> str:
    content = io.StringIO()
    writer = csv.DictWriter(content, FIELDS)
    writer.writeheader()
    for name, table in report.tables():
        for data in (cell.data for row in table.rows for cell in row.cells if cell.data):
            writer.writerow({key: _escape(value) for key, value in {"comparison": name, **data}.items()})
    return content.getvalue()


def write_results(report: Report) -> str:
    # Every judged draw is also a point of a frontier.
    results = report.every_result[report.every_result.kind != JUDGED].replace({"kind": {FRONTIER: JUDGED}})
    is_logarithm = results.metric.isin([PERPLEXITY, GENERATIVE_PERPLEXITY])
    nats, is_bound = results.value.where(is_logarithm), results.rows > 0
    results = results.assign(
        value=nats.map(perplexity, na_action="ignore").fillna(results.value),
        stderr=results.stderr * nats.map(perplexity, na_action="ignore").fillna(1),
        nats=nats,
        nats_stderr=results.stderr.where(is_logarithm),
        text=results.text_name,
        protocol=results.is_paper_protocol.map({True: "paper", False: "strict"}).where(is_bound),
        **{
            name: results[name].astype(object).where(is_bound)
            for name in ("rows", "draws", "examples_left_out")
        },
        **{
            name: results[name].astype(object).where(~is_bound)
            for name in ("samples", "steps", "top_p", "temperature")
        },
    )
    tasks = pd.DataFrame(report.harness_results)
    return _as_csv(
        pd.concat([results, tasks]).reindex(columns=_RESULTS).sort_values(["run", "kind"], kind="stable")
    )


def write_trials(report: Report) -> str:
    lines = [
        {"sweep": sweep.name, "setting": place.setting, **vars(trial), "ranked_by": sweep.ranking.ranked_by}
        | {f"setting.{key}": label for key, label in place.labels.items()}
        for sweep in report.sweeps
        for place in sweep.ranking.places
        for trial in place.trials
    ]
    return _as_csv(
        pd.DataFrame(lines or None, columns=None if lines else ["sweep", "setting", "run"], dtype=object)
    )


def write_curves(report: Report) -> bytes:
    histories = {name: each for sweep in report.sweeps for name, each in sweep.logged.items()}
    histories |= {run.name: run.history for run in report.runs}
    logged = (name for each in histories.values() for name in each.columns[each.notna().any()])
    columns, content = ["run", "step", *dict.fromkeys(logged)], io.BytesIO()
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
