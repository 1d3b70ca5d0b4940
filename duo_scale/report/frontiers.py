"""Generative perplexity against entropy, and what it comes to at the entropy of real text."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from duo_scale.config.recipe import FRONTIER_POINTS
from duo_scale.evaluation.bound import perplexity
from duo_scale.evaluation.contrast import contrast, paired_margin
from duo_scale.report.comparisons import Comparison
from duo_scale.report.formatting import (
    change_span,
    format_fixed,
    format_interval,
    format_perplexity,
    format_steps,
    model_cell,
)
from duo_scale.report.quality_tables import QualityCurve
from duo_scale.report.results import (
    ENTROPY,
    FRONTIER,
    GENERATIVE_PERPLEXITY,
    REAL_TEXT,
    SEEDS,
    select,
    source_names,
)
from duo_scale.report.table import Cell, Span, Table, TableRow

_HELD_OUT = "held out"
_TITLE = "Generative perplexity at the entropy of real text"


@dataclass(eq=False)
class FrontierCurve:
    """What one variant, sampler and number of steps scored, over temperatures or over nuclei."""

    # This names the variant and how it was sampled, and has no points of its own.
    curve: QualityCurve
    steps: int
    # The setting that varies along the frontier: "temperature" or "top_p".
    varied: str
    # This has a row for each seed and setting. `value` and `stderr` are those of the judge's loss, and
    # `value_entropy` and `stderr_entropy` those of the entropy. Seeds need not have the same settings.
    points: pd.DataFrame
    # The runs that were sampled in this way, with those that have too few settings for a curve.
    runs: list[str]

    @property
    def label(self) -> str:
        return f"{self.curve.label}, over nuclei" if self.varied == "top_p" else self.curve.label

    def mean_curves(self) -> Iterator[pd.DataFrame]:
        """Yields the mean of each set of seeds that have the same settings. One mean of all would be bent."""
        alike: dict[frozenset[float], list[pd.DataFrame]] = {}
        for _, points in self.points.groupby(SEEDS):
            alike.setdefault(frozenset(points[self.varied]), []).append(points)
        for seeds in alike.values():
            yield pd.concat(seeds).groupby(self.varied)[["value", "value_entropy"]].mean()

    def loss_at(self, entropy: float) -> pd.DataFrame:
        """Interpolates the judge's loss at this entropy, for each seed with points on both sides of it."""
        by_seed = {}
        for seeds, points in self.points.sort_values("value_entropy").groupby(SEEDS):
            entropies = points.value_entropy.to_numpy()
            losses = points.value.to_numpy()
            if not entropies[0] < entropy <= entropies[-1]:
                continue
            above = int(np.searchsorted(entropies, entropy))
            slope = (losses[above] - losses[above - 1]) / (entropies[above] - entropies[above - 1])
            # This takes neighbouring points to err together, and the loss and the entropy to err
            # independently. Both overstate the error.
            loss_error = np.interp(entropy, entropies, points.stderr)
            entropy_error = np.interp(entropy, entropies, points.stderr_entropy)
            stderr = math.hypot(loss_error, slope * entropy_error)
            by_seed[seeds] = (np.interp(entropy, entropies, losses), stderr)
        return pd.DataFrame(by_seed.values(), index=list(by_seed), columns=["value", "stderr"])


class JudgedFrontiers(NamedTuple):
    """The frontiers that one judge scored, with a real text to hold them against."""

    judge: str
    judge_sha256: str
    frontiers: list[FrontierCurve]
    # The real text's name and, where they are known, its entropy and the judge's loss on it.
    text: str
    entropy: float | None
    loss: float | None

    @property
    def is_held_out(self) -> bool:
        return self.text == _HELD_OUT


def frontiers_of(comparison: Comparison) -> Iterator[JudgedFrontiers]:
    """Yields the comparison's frontiers once for each judge and each real text that it has scored."""
    draws = select(comparison.results, kind=FRONTIER)
    for (judge, sha256), judged in draws.groupby(["judge", "judge_sha256"]):
        frontiers = list(_frontier_curves(comparison, judged))
        if not frontiers:
            continue
        texts = select(comparison.results, kind=REAL_TEXT, judge_sha256=sha256).drop_duplicates("text")
        for real in texts.record:
            name = _HELD_OUT if real.data.fingerprint == comparison.text else source_names(real.data)
            yield JudgedFrontiers(judge, sha256, frontiers, name, real.entropy, real.nll)
        if texts.empty:
            yield JudgedFrontiers(judge, sha256, frontiers, _HELD_OUT, comparison.held_out_entropy, None)


def _frontier_curves(comparison: Comparison, draws: pd.DataFrame) -> Iterator[FrontierCurve]:
    keys = ["variant", "sampler", "steps", *SEEDS, "top_p", "temperature"]

    def readings(metric: str) -> pd.DataFrame:
        own = select(draws, metric=metric).drop_duplicates(keys)
        return own.set_index(keys)[["value", "stderr", "step", "run"]]

    points = readings(GENERATIVE_PERPLEXITY).join(readings(ENTROPY).add_suffix("_entropy")).reset_index()
    for variant in comparison.variants:
        own = select(points, variant=variant.key)
        own = own[own.step == own.step.max()]
        # A grid of both settings is drawn along its temperatures, and along its nuclei only at temperature 1.
        temperatures = own.groupby(["sampler", "steps", "top_p"]).temperature.transform("nunique")
        over_nuclei = own[(temperatures < FRONTIER_POINTS) | (own.temperature == 1)]
        for varied, held, among in (("temperature", "top_p", own), ("top_p", "temperature", over_nuclei)):
            for (sampler, value, steps), group in among.groupby(["sampler", held, "steps"]):
                sizes = group.groupby(SEEDS).value.transform("size")
                if len(group) and sizes.max() >= FRONTIER_POINTS:
                    curve = QualityCurve(variant, sampler, **{held: value})
                    runs = sorted(set(group.run))
                    yield FrontierCurve(curve, steps, varied, group[sizes >= FRONTIER_POINTS], runs)


def frontier_table(judged: JudgedFrontiers) -> Table:
    """Builds the table of each frontier's generative perplexity at the entropy of the real text."""
    entropy = judged.entropy
    if entropy is None:
        return Table([], [], _TITLE, "No real text has been read yet: run `duo-scale judge` with --frontier.")
    rows = []
    by_frontier = {frontier: frontier.loss_at(entropy) for frontier in judged.frontiers}

    def best_first(frontier: FrontierCurve) -> tuple[int, float]:
        losses = by_frontier[frontier]
        return frontier.steps, math.inf if losses.empty else losses.value.mean()

    for frontier in sorted(by_frontier, key=best_first):
        losses = by_frontier[frontier]
        baseline = _baseline(frontier, judged.frontiers)
        change: Span | str = ""
        if baseline and not losses.empty:
            change = change_span(contrast(losses, baseline.loss_at(entropy)))
        cell = _perplexity_cell(frontier, losses, judged.judge)
        group = format_steps(frontier.steps).capitalize()
        seeds = str(len(losses))
        if len(losses) < len(frontier.runs):
            seeds += f" of {len(frontier.runs)}"
        rows.append(TableRow(model_cell(frontier.label, frontier.runs), cell, seeds, change, group=group))
    real_text = f"Real text ({judged.text}) has an entropy of {format_fixed(entropy)} nats"
    if judged.loss is not None:
        real_text += f", and a generative perplexity of {format_perplexity(judged.loss)}"
    return Table(
        ["Model", "Gen. ppl", "Seeds", "Against undistilled, with its own sampler"],
        rows,
        _TITLE,
        introduction=f"Judged by {judged.judge}. {real_text}.",
        note="Interpolated between temperatures or nuclei, for each seed whose samples reach that entropy. "
        "Brackets hold a 95% interval: for the sampling error and, with several seeds, their spread.",
    )


def _baseline(frontier: FrontierCurve, frontiers: list[FrontierCurve]) -> FrontierCurve | None:
    """Finds the same frontier for the undistilled model with its own sampler, unless this is it."""
    base = frontier.curve.variant.runs[0].base
    for other in frontiers:
        if (
            other is not frontier
            and base in other.curve.variant.runs
            and not other.curve.sampler
            and other.steps == frontier.steps
            and other.varied == frontier.varied
            and other.curve.top_p == frontier.curve.top_p
        ):
            return other
    return None


def _perplexity_cell(frontier: FrontierCurve, losses: pd.DataFrame, judge: str) -> Cell:
    if losses.empty:
        lowest = format_fixed(frontier.points.value_entropy.min(), decimals=2)
        highest = format_fixed(frontier.points.value_entropy.max(), decimals=2)
        return Cell([Span(f"not reached: entropy {lowest} to {highest}", "absent")])
    mean = losses.value.mean()
    seed_margin = paired_margin(losses.value) if len(losses) > 1 else 0
    margin = math.hypot(1.96 * losses.stderr.mean(), seed_margin)
    details = [format_interval(mean, margin, format_perplexity)] if math.isfinite(margin) else []
    data = {
        "table": _TITLE,
        "model": frontier.label,
        "method": frontier.curve.variant.kind,
        "round": frontier.curve.variant.round,
        "distiller": frontier.curve.variant.distiller,
        "judge": judge,
        "steps": frontier.steps or None,
        "sampler": frontier.curve.sampler,
        "metric": GENERATIVE_PERPLEXITY,
        "ours": perplexity(mean),
        "nats": mean,
        "seeds": len(losses),
        "status": "measured",
    }
    return Cell([Span(format_perplexity(mean), "strong", details)], data=data)
