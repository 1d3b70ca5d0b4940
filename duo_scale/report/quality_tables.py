"""The paper's Table 4, one for each judge, and a table of the other metrics of samples."""

from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from duo_scale.report.comparability import is_papers_judge
from duo_scale.report.comparisons import Comparison
from duo_scale.report.formatting import format_steps
from duo_scale.report.paper_table import MetricRow, own_table, paper_table
from duo_scale.report.published import PAPER
from duo_scale.report.results import ENTROPY, GENERATIVE_PERPLEXITY, JUDGED, SAMPLE_METRIC, SAMPLES, select
from duo_scale.report.stats import Estimate, average_seeds
from duo_scale.report.table import Table
from duo_scale.report.variants import Variant


@dataclass(eq=False)
class QualityCurve:
    """What was measured on one variant's samples, drawn in one way."""

    variant: Variant
    sampler: str = ""
    top_p: float = 1
    temperature: float = 1
    # The estimates by metric, and then by steps, which are 0 for an autoregressive model.
    points: dict[str, dict[int, Estimate]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        parts = [self.variant.label]
        if self.sampler:
            parts.append(f"sampler {self.sampler}")
        if self.top_p < 1:
            parts.append(f"top-p {self.top_p:g}")
        if self.temperature != 1:
            parts.append(f"temperature {self.temperature:g}")
        return ", ".join(parts)

    @property
    def is_as_printed(self) -> bool:
        """Tells whether it has its method's own sampler and distiller, as the rows of Table 4 have."""
        return not self.sampler and not self.variant.other_distiller


def judged_curves(comparison: Comparison) -> dict[str, list[QualityCurve]]:
    """Returns the curves by judge, the paper's first. If nothing was judged, entropy goes under ""."""
    judged = select(comparison.results, kind=JUDGED)
    judges = dict(zip(judged.judge_sha256, judged.judge, strict=True))
    uses = Counter(judges.values())
    draws = {}
    for sha256, name in judges.items():
        # One name may have stood for several judges.
        unique_name = name if uses[name] == 1 else f"{name} ({sha256[:8]})"
        draws[unique_name] = select(judged, judge_sha256=sha256)
    if not draws:
        draws[""] = select(comparison.results, kind=SAMPLES)
    curves = {}
    for name in sorted(draws, key=lambda name: (not is_papers_judge(name), name)):
        reasons = [comparison.comparability.reasons(row) for row in draws[name].itertuples()]
        curves[name] = _curves(comparison, draws[name].assign(reasons=reasons))
    return curves


def metric_curves(comparison: Comparison) -> list[QualityCurve]:
    """Returns the curves of the metrics other than generative perplexity and entropy."""
    # The paper has none of these metrics, so there is nothing for them to be comparable with.
    return _curves(comparison, select(comparison.results, kind=SAMPLE_METRIC).assign(reasons=""))


def _curves(comparison: Comparison, draws: pd.DataFrame) -> list[QualityCurve]:
    variants = {variant.key: variant for variant in comparison.variants}
    curves: dict[tuple, QualityCurve] = {}
    estimates = average_seeds(draws, ["variant", "sampler", "top_p", "temperature", "metric", "steps"])
    for (key, *sampling, metric, steps), estimate in estimates.items():
        curve = curves.setdefault((key, *sampling), QualityCurve(variants[key], *sampling))
        curve.points.setdefault(metric, {})[int(steps)] = estimate
    return sorted(curves.values(), key=lambda curve: (comparison.variants.index(curve.variant), -curve.top_p))


def quality_table(
    curves: list[QualityCurve], judge: str = "", is_printed: bool = True, is_papers_task: bool = True
) -> Table:
    """Builds Table 4, with a row for each of the paper's models unless it has no figures for this text."""
    printed = PAPER.quality if is_printed else {}
    measured = {(curve.variant.kind, curve.variant.round) for curve in curves if curve.is_as_printed}
    not_run = []
    for kind, rounds in printed.items():
        for number in range(len(rounds)):
            if (kind, number) not in measured:
                not_run.append(QualityCurve(Variant.printed(kind, number)))
    columns = _columns(curves, PAPER.steps if is_printed else [])
    rows = []
    for curve in sorted([*curves, *not_run], key=_sort_key):
        rounds = printed.get(curve.variant.kind, []) if curve.is_as_printed else []
        published = rounds[curve.variant.round] if curve.variant.round < len(rounds) else {}
        for metric in (GENERATIVE_PERPLEXITY, ENTROPY):
            rows.append(_metric_row(curve, metric, columns, published.get(metric, [])))
    introduction = ""
    if judge:
        introduction = f"Judged by {judge}. Entropy is in nats; repetitive text lowers both."
        if "@" in judge:
            introduction += " This judge is a run in the root, and favours its own samples."
    elif curves:
        introduction = "No judge has scored these samples, so only their entropy is known."
    title = "Generative perplexity and entropy"
    lay_out = paper_table if is_papers_task else own_table
    return lay_out(4 if is_printed else None, title, columns, rows, judge, introduction)


def metric_table(curves: list[QualityCurve]) -> Table:
    """Builds the table of the other metrics of samples."""
    columns = _columns(curves, [])
    rows = [
        _metric_row(curve, metric, columns, [])
        for curve in sorted(curves, key=_sort_key)
        for metric in curve.points
    ]
    return own_table(None, "Sample metrics", columns, rows)


def _columns(curves: list[QualityCurve], printed: list[int]) -> list[str]:
    """Returns a heading for each number of steps that was sampled, or that the paper prints."""
    all_steps = set(printed)
    for curve in curves:
        for points in curve.points.values():
            all_steps.update(steps for steps in points if steps)
    return [format_steps(steps) for steps in sorted(all_steps) or [0]]


def _metric_row(curve: QualityCurve, metric: str, columns: list[str], published: list[float]) -> MetricRow:
    variant = curve.variant
    return MetricRow(
        group=_group(variant),
        label=curve.label,
        metric=metric,
        columns=[format_steps(0)] if variant.method.is_causal else columns,
        ours={format_steps(steps): estimate for steps, estimate in curve.points.get(metric, {}).items()},
        published=dict(zip(map(format_steps, PAPER.steps), published, strict=False)),
        kind=variant.kind,
        round=variant.round,
        distiller=variant.distiller,
        sampler=curve.sampler,
        origin=variant.origin,
    )


def _group(variant: Variant) -> str:
    if variant.kind not in PAPER.quality:
        return "Other methods"
    distiller = "other distillers" if variant.other_distiller else Variant.printed(variant.kind, 1).distiller
    return f"{variant.method.title} and {distiller}"


def _sort_key(curve: QualityCurve) -> tuple:
    """Sorts the methods of Table 4 first, and a method's rounds after its undistilled models."""
    variant = curve.variant
    group = [*PAPER.quality, variant.kind].index(variant.kind)
    return (
        group,
        PAPER.position(variant.kind),
        variant.other_distiller,
        curve.sampler,
        variant.round > 0,
        variant.number,
        variant.round,
    )
