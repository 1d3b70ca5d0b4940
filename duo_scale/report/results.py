"""Every result in a root as one tidy table, with a row for each measured number."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from duo_scale.config.source import portable
from duo_scale.old_formats import bounds_v1_v2
from duo_scale.recipes.components import is_meaningful
from duo_scale.registry.catalog import Registry
from duo_scale.registry.hf_model import HfModel, HfResult
from duo_scale.registry.links import current_results, judge_name
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import (
    HELD_OUT,
    BoundResult,
    MetricResult,
    QualityResult,
    RealTextResult,
    Result,
    SampleResult,
)
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import format_choice

# The kinds of row.
BOUND = "bound"
HF_BOUND = "hf bound"
SAMPLES = "samples"
SAMPLE_METRIC = "sample metric"
REAL_TEXT = "real text"
# Judged samples have two rows each: one for the judge's loss, and one for their entropy.
JUDGED = "judged"
# So have the points of a frontier, which are judged samples at any temperature and nucleus.
FRONTIER = "frontier"

# The built-in metrics.
PERPLEXITY = "perplexity"
GENERATIVE_PERPLEXITY = "generative perplexity"
ENTROPY = "entropy"

# The columns with the seed of a model's training, and that of its distillation.
SEEDS = ["seed", "round_seed"]
_SAMPLES_SHOWN = 3


class Measurement(NamedTuple):
    """A row of the table. Columns that do not apply to it keep their defaults."""

    kind: str
    metric: str
    # For a perplexity, this is its logarithm.
    value: float
    stderr: float | None
    # The stored result, for details that nothing selects on.
    record: Any
    run: str
    ref: str
    variant: str = ""
    tokenization: str = ""
    seed: int = 0
    round_seed: int = 0
    step: int = 0
    # Whether it was measured at the end of a finished run.
    is_final: bool = False
    precision: str = ""
    # The precision of most results with this tokenization.
    main_precision: str = ""
    # This result's own precision, where those results are not all alike.
    precision_note: str = ""
    is_main_precision: bool = True
    # These describe a bound: the fingerprint of its text, and how that was scored.
    text: str = ""
    # HELD_OUT if the run was validated on that text, or else its sources.
    text_name: str = ""
    label: str = ""
    rows: int = 0
    examples_left_out: int = 0
    is_whole: bool = False
    is_paper_protocol: bool = False
    draws: int = 0
    # These come from `pairing_columns`.
    scored_on: str = ""
    error_terms: tuple[float, ...] = ()
    # These describe samples. An autoregressive model has no steps, and a method's own sampler no name.
    samples: int = 0
    steps: int = 0
    network_calls: int = 0
    top_p: float = 1.0
    temperature: float = 1.0
    sampler: str = ""
    judge: str = ""
    judge_sha256: str = ""


def select(results: pd.DataFrame, **wanted: Any) -> pd.DataFrame:
    """Returns the rows that have these values."""
    for column, value in wanted.items():
        results = results[results[column] == value]
    return results


def source_names(data: DataPin) -> str:
    """Lists the sources of a text as the report shows them."""
    return ", ".join(map(portable, data.sources))


def read_results(registry: Registry, runs: list[ReportedRun]) -> pd.DataFrame:
    """Returns the table with the most thorough rows first: the latest checkpoint's, then the fullest."""
    rows: list[Measurement] = []
    for run in runs:
        rows += _bounds(run, registry)
        rows += _sample_rows(run, registry)
        rows += _sample_metrics(run)
        rows += _real_text_rows(run)
    rows += _hf_bounds(registry)
    lines = [[_as_utf8(value) for value in row] for row in rows]
    results = pd.DataFrame(lines, columns=Measurement._fields, dtype=object)
    numbers = {name: kind for name, kind in Measurement.__annotations__.items() if kind in (int, float, bool)}
    # A seed may not fit in 64 bits.
    results = results.astype({**numbers, "stderr": float, **dict.fromkeys(SEEDS, object)})
    results = _mark_precisions(results).assign(has_precision=results.precision != "")
    order = ["step", "rows", "is_paper_protocol", "samples", "is_main_precision", "has_precision", "draws"]
    return results.sort_values(order, ascending=False)


def _as_utf8(value: Any) -> Any:
    # A file's name need not be UTF-8, and pandas' strings must be.
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def shown_results(results: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows for the tables: a curve of samples keeps one checkpoint, and one draw a point."""
    curve = ["run", "kind", "metric", "sampler", "judge_sha256"]
    is_latest = results.step == results.groupby(curve).step.transform("max")
    is_first = ~results.duplicated([*curve, "steps", "top_p", "temperature"])
    return results[results.kind.isin([BOUND, HF_BOUND, REAL_TEXT]) | (is_latest & is_first)]


def _mark_precisions(results: pd.DataFrame) -> pd.DataFrame:
    """Fills in the main precision of each tokenization, and which rows differ from it."""
    is_known = results.precision != ""
    # A judged draw has several rows, and is counted by only one of them.
    is_repeat = (results.kind == FRONTIER) | ((results.kind == JUDGED) & (results.metric == ENTROPY))
    counted = results[is_known & ~is_repeat]
    commonest = {name: precisions.mode()[0] for name, precisions in counted.groupby("tokenization").precision}
    main = results.tokenization.map(commonest)
    # Real text was read by the judge alone.
    of_models = results.precision.where(results.kind != REAL_TEXT)
    is_mixed = of_models.groupby(results.tokenization).transform("nunique") > 1
    return results.assign(
        main_precision=main,
        is_main_precision=~is_known | (results.precision == main),
        precision_note=results.precision.where(is_known, "precision not recorded").where(is_mixed, ""),
    )


def _run_columns(run: ReportedRun, result: Result) -> dict[str, Any]:
    seed, round_seed = run.seeds
    return {
        "run": run.name,
        "ref": f"{run.name}@{result.step}",
        "variant": run.variant,
        "tokenization": run.tokenization,
        "seed": seed,
        "round_seed": round_seed,
        "step": result.step,
        "is_final": run.state == "finished" and result.step == run.step,
        "precision": result.precision or "",
    }


def _bound(kind: str, result: BoundResult | HfResult, **columns: Any) -> Measurement:
    data = result.data
    scoring = result.settings
    rows = min(data.rows, scoring.rows or data.rows)
    # A mixture's sources may each have more rows than its pin says.
    is_whole = scoring.rows is None if data.ref.mixture else rows == data.rows
    columns |= {
        "text": data.fingerprint,
        "rows": rows,
        "is_whole": is_whole,
        "examples_left_out": data.examples_left_out,
        "is_paper_protocol": scoring.protocol == "paper",
        "draws": scoring.draws,
    }
    return Measurement(kind, PERPLEXITY, result.nll, result.stderr, result, **columns)


def pairing_columns(result: BoundResult) -> dict[str, Any]:
    """Returns what `contrast` pairs bounds by: a key for their rows and noise, and their error terms."""
    scoring = result.settings
    # Draws may differ, as an exact likelihood needs only one. The blocks of rows are the same regardless.
    scored_on = f"{result.data.fingerprint} {scoring.rows} {scoring.protocol} {scoring.seed}"
    return {"scored_on": scored_on, "error_terms": result.error_terms}


def _bounds(run: ReportedRun, registry: Registry) -> Iterator[Measurement]:
    for result in bounds_v1_v2.corrected_bounds(run.stored, registry.root):
        own = run.record.validation_data
        is_held_out = result.data.fingerprint == own.fingerprint if own else result.label == HELD_OUT
        name = HELD_OUT if is_held_out else source_names(result.data)
        columns = _run_columns(run, result) | pairing_columns(result)
        yield _bound(BOUND, result, text_name=name, label=result.label or "", **columns)


def _hf_bounds(registry: Registry) -> Iterator[Measurement]:
    for model in HfModel.all(registry.root):
        for result in model.results(HfResult):
            if bounds_v1_v2.is_of_unweighted_mixture(result):
                continue
            name = model.record.name
            yield _bound(HF_BOUND, result, run=name, ref=name, variant=f"{name}@{model.record.files_sha256}")


def _draw_columns(run: ReportedRun, result: SampleResult | MetricResult) -> dict[str, Any] | None:
    """Describes how samples were drawn, or returns None if they were conditioned or had a greedy tail."""
    sampling = result.settings
    if not sampling.is_unconditioned or sampling.greedy_tail:
        return None
    return _run_columns(run, result) | {
        "samples": sampling.count,
        "steps": 0 if run.method.is_causal else sampling.steps,
        "top_p": sampling.top_p,
        "temperature": sampling.temperature,
        "sampler": format_choice(sampling.sampler) if sampling.sampler else "",
    }


def _sample_rows(run: ReportedRun, registry: Registry) -> Iterator[Measurement]:
    """Yields the rows of a run's samples: their entropy, and what each judge made of them."""

    def draw_key(result: SampleResult | QualityResult) -> tuple[int, str | None, str]:
        return result.step, result.precision, result.settings.model_dump_json()

    def is_plain(row: Measurement) -> bool:
        # As in the paper, only the autoregressive model is also shown with nucleus sampling.
        return row.temperature == 1 and (row.top_p == 1 or run.method.is_causal)

    entropies = {}
    for drawn in current_results(run.stored, SampleResult):
        if columns := _draw_columns(run, drawn):
            columns["network_calls"] = drawn.network_calls
            row = Measurement(SAMPLES, ENTROPY, drawn.entropy, drawn.entropy_stderr, None, **columns)
            if is_plain(row):
                # Only the few texts that the page shows stay in memory.
                excerpt = drawn.model_copy(update={"texts": drawn.texts[:_SAMPLES_SHOWN], "tokens": []})
                row = row._replace(record=excerpt)
            entropies[draw_key(drawn)] = row
    yield from (row for row in entropies.values() if row.step == run.step and is_plain(row))

    for quality in current_results(run.stored, QualityResult):
        entropy = entropies.get(draw_key(quality))
        if entropy is None:
            continue
        judge = judge_name(registry, quality)
        kinds = [JUDGED, FRONTIER] if is_plain(entropy) else [FRONTIER]
        for kind in kinds:
            row = entropy._replace(kind=kind, record=quality, judge=judge, judge_sha256=quality.judge_sha256)
            yield row
            yield row._replace(metric=GENERATIVE_PERPLEXITY, value=quality.nll, stderr=quality.stderr)


def _sample_metrics(run: ReportedRun) -> Iterator[Measurement]:
    for result in current_results(run.stored, MetricResult):
        columns = _draw_columns(run, result)
        if columns and is_meaningful(result.metric, result.settings.rows, result.data):
            metric = _metric_name(run, result)
            yield Measurement(SAMPLE_METRIC, metric, result.value, result.stderr, result, **columns)


def _metric_name(run: ReportedRun, result: MetricResult) -> str:
    """Names a metric, with its judge if it has one, and its real text if that is not the run's own."""
    name = format_choice(result.metric)
    if not result.judge or not result.data:
        return name
    details = [f"by {portable(result.judge)}"]
    if result.judge_sha256:
        # One name may have stood for several judges, whose figures must not be averaged together.
        details.append(f"weights {result.judge_sha256[:8]}")
    held_out = run.record.validation_data
    if not held_out or held_out.fingerprint != result.data.fingerprint:
        details.append(f"against {source_names(result.data)}")
    return f"{name} ({', '.join(details)})"


def _real_text_rows(run: ReportedRun) -> Iterator[Measurement]:
    for result in current_results(run.stored, RealTextResult):
        columns = _run_columns(run, result)
        columns |= {
            "samples": result.count,
            "text": result.data.fingerprint,
            "judge": result.judge,
            "judge_sha256": result.judge_sha256,
        }
        yield Measurement(REAL_TEXT, GENERATIVE_PERPLEXITY, result.nll, result.stderr, result, **columns)
