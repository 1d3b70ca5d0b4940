"""Every result in a root as one tidy table, with a row for each measured number."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from duo_scale.config.source import portable
from duo_scale.recipes.components import is_meaningful
from duo_scale.registry.bounds import bounds_of
from duo_scale.registry.catalog import Registry
from duo_scale.registry.hf_model import HfModel
from duo_scale.registry.links import current_results, judge_name
from duo_scale.registry.records import (
    HELD_OUT,
    BoundResult,
    HfResult,
    MetricResult,
    QualityResult,
    RealTextResult,
    Result,
    SampleResult,
)
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import spell_choice

# The kinds of row. Judged samples have two each: the judge's loss, and their entropy.
BOUND, HF_BOUND, SAMPLES, JUDGED, SAMPLE_METRIC = "bound", "hf bound", "samples", "judged", "sample metric"
# So have the points of a frontier, which are judged samples at any temperature and nucleus.
FRONTIER, REAL_TEXT = "frontier", "real text"
PERPLEXITY, GENERATIVE_PERPLEXITY, ENTROPY = "perplexity", "generative perplexity", "entropy"
SEEDS = ["seed", "round_seed"]
_SAMPLES_SHOWN = 3


class Measurement(NamedTuple):
    """A row of the table. Columns that do not apply to it keep their defaults."""

    kind: str
    metric: str
    # For a perplexity, its logarithm.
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
    # The precision of most results with this tokenization, and this one's own where they are not all alike.
    main_precision: str = ""
    precision_note: str = ""
    is_main_precision: bool = True
    # Bounds: the text's fingerprint, and how it was scored.
    text: str = ""
    # HELD_OUT if the run was validated on that text, or else its sources.
    text_name: str = ""
    label: str = ""
    rows: int = 0
    examples_left_out: int = 0
    is_whole: bool = False
    is_paper_protocol: bool = False
    draws: int = 0
    # Samples. An autoregressive model has no steps, and a method's own sampler no name.
    samples: int = 0
    steps: int = 0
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


def read_results(registry: Registry, runs: list[ReportedRun]) -> pd.DataFrame:
    """Returns the table with the most thorough rows first: the latest checkpoint's, then the fullest."""
    rows = [row for run in runs for row in (*_bounds(run, registry), *_draws(run, registry), *_real(run))]
    # A file's name need not be UTF-8, and pandas' strings must be.
    lines = [
        [each.encode(errors="replace").decode() if isinstance(each, str) else each for each in row]
        for row in (*rows, *_hf_bounds(registry))
    ]
    results = pd.DataFrame(lines, columns=Measurement._fields, dtype=object)
    numbers = {name: kind for name, kind in Measurement.__annotations__.items() if kind in (int, float, bool)}
    # Seeds may pass 64 bits.
    results = results.astype({**numbers, "stderr": float, **dict.fromkeys(SEEDS, object)})
    results = _mark_precisions(results).assign(has_precision=results.precision != "")
    order = ["step", "rows", "is_paper_protocol", "samples", "is_main_precision", "has_precision", "draws"]
    return results.sort_values(order, ascending=False)


def shown(results: pd.DataFrame) -> pd.DataFrame:
    # A curve of samples has points from one checkpoint only, and one draw at each.
    curve = ["run", "kind", "metric", "sampler", "judge_sha256"]
    is_latest = results.step == results.groupby(curve).step.transform("max")
    is_first = ~results.duplicated([*curve, "steps", "top_p", "temperature"])
    return results[results.kind.isin([BOUND, HF_BOUND, REAL_TEXT]) | (is_latest & is_first)]


def _mark_precisions(results: pd.DataFrame) -> pd.DataFrame:
    is_known = results.precision != ""
    counted = results[
        is_known & (results.kind != FRONTIER) & ((results.kind != JUDGED) | (results.metric != ENTROPY))
    ]
    commonest = {name: each.mode()[0] for name, each in counted.groupby("tokenization").precision}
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
    return {
        "run": run.name,
        "ref": f"{run.name}@{result.step}",
        "variant": run.variant,
        "tokenization": run.tokenization,
        **dict(zip(SEEDS, run.seeds, strict=True)),
        "step": result.step,
        "is_final": run.state == "finished" and result.step == run.step,
        "precision": result.precision or "",
    }


def _bound(kind: str, result: BoundResult | HfResult, **columns: Any) -> Measurement:
    data, scoring = result.data, result.settings
    rows = min(data.rows, scoring.rows or data.rows)
    # A mixture's sources may each have more rows than its pin says.
    is_whole = scoring.rows is None if data.ref.mixture else rows == data.rows
    columns |= {"text": data.fingerprint, "rows": rows, "is_whole": is_whole}
    columns["examples_left_out"] = data.examples_left_out
    columns |= {"is_paper_protocol": scoring.protocol == "paper", "draws": scoring.draws}
    return Measurement(kind, PERPLEXITY, result.nll, result.stderr, result, **columns)


def _bounds(run: ReportedRun, registry: Registry) -> Iterator[Measurement]:
    for result in bounds_of(run.stored, registry.root):
        own = run.record.validation_data
        is_held_out = result.data.fingerprint == own.fingerprint if own else result.label == HELD_OUT
        name = HELD_OUT if is_held_out else ", ".join(map(portable, result.data.sources))
        yield _bound(BOUND, result, text_name=name, label=result.label or "", **_run_columns(run, result))


def _hf_bounds(registry: Registry) -> Iterator[Measurement]:
    for model in HfModel.all(registry.root):
        for result in model.results(HfResult):
            if result.data.ref.mixture and not result.weighs_sources:
                continue
            name, files = model.record.name, model.record.files_sha256
            yield _bound(HF_BOUND, result, run=name, ref=name, variant=f"{name}@{files}")


def _draw_columns(run: ReportedRun, result: SampleResult | MetricResult) -> dict[str, Any] | None:
    """Returns None for samples that were conditioned or had a greedy tail, which the report leaves out."""
    sampling = result.settings
    if not sampling.is_unconditioned or sampling.greedy_tail:
        return None
    return _run_columns(run, result) | {
        "samples": sampling.count,
        "steps": 0 if run.method.is_causal else sampling.steps,
        "top_p": sampling.top_p,
        "temperature": sampling.temperature,
        "sampler": spell_choice(sampling.sampler) if sampling.sampler else "",
    }


def _draws(run: ReportedRun, registry: Registry) -> Iterator[Measurement]:
    def key(result: SampleResult | QualityResult) -> tuple[int, str | None, str]:
        return result.step, result.precision, result.settings.model_dump_json()

    def is_plain(row: Measurement) -> bool:
        # As in the paper, only the autoregressive model is also shown with nucleus sampling.
        return row.temperature == 1 and (row.top_p == 1 or run.method.is_causal)

    entropies = {}
    for drawn in current_results(run.stored, SampleResult):
        if columns := _draw_columns(run, drawn):
            row = Measurement(SAMPLES, ENTROPY, drawn.entropy, drawn.entropy_stderr, None, **columns)
            brief = drawn.model_copy(update={"texts": drawn.texts[:_SAMPLES_SHOWN], "tokens": []})
            entropies[key(drawn)] = row._replace(record=brief) if is_plain(row) else row
    yield from (row for row in entropies.values() if row.step == run.step and is_plain(row))
    for quality in current_results(run.stored, QualityResult):
        if entropy := entropies.get(key(quality)):
            judge, sha256 = judge_name(registry, quality), quality.judge_sha256
            for kind in [*[JUDGED] * is_plain(entropy), FRONTIER]:
                row = entropy._replace(kind=kind, record=quality, judge=judge, judge_sha256=sha256)
                yield row
                yield row._replace(metric=GENERATIVE_PERPLEXITY, value=quality.nll, stderr=quality.stderr)
    for result in current_results(run.stored, MetricResult):
        columns = _draw_columns(run, result)
        if columns and is_meaningful(result.metric, result.settings.rows, result.data):
            metric = spell_choice(result.metric)
            if result.judge and result.data:
                own = run.record.validation_data
                is_own = own and own.fingerprint == result.data.fingerprint
                text = "" if is_own else f", against {', '.join(map(portable, result.data.sources))}"
                # One name may have stood for several judges, whose figures must not be pooled.
                weights = f", weights {result.judge_sha256[:8]}" if result.judge_sha256 else ""
                metric += f" (by {portable(result.judge)}{weights}{text})"
            yield Measurement(SAMPLE_METRIC, metric, result.value, result.stderr, result, **columns)


def _real(run: ReportedRun) -> Iterator[Measurement]:
    for each in current_results(run.stored, RealTextResult):
        columns = _run_columns(run, each)
        columns |= {"samples": each.count, "text": each.data.fingerprint}
        columns |= {"judge": each.judge, "judge_sha256": each.judge_sha256}
        yield Measurement(REAL_TEXT, GENERATIVE_PERPLEXITY, each.nll, each.stderr, each, **columns)
