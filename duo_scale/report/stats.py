"""Means over seeds, with their standard errors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from duo_scale.evaluation.bound import is_cut_off, perplexity
from duo_scale.report.results import GENERATIVE_PERPLEXITY, PERPLEXITY, SEEDS


class Estimate(NamedTuple):
    """One run's result or the mean of several seeds', with its standard error."""

    value: float
    stderr: float | None = None
    # What was averaged: for a perplexity, its logarithm.
    mean: float | None = None
    mean_stderr: float | None = None
    # The checkpoints that were averaged, each as RUN@STEP.
    runs: Sequence[str] = ()
    # Why it is not comparable with the paper's.
    reasons: Sequence[str] = ()
    precision: str = ""
    # Each seed's own result, in the unit of `value`.
    by_seed: Sequence[float] = ()


def average_seeds(results: pd.DataFrame, by: list[str]) -> dict[tuple, Estimate]:
    """Averages each group over its seeds, leaving out those that were trained or scored less than others."""
    for column in ("step", "rows", "is_paper_protocol", "is_main_precision"):
        results = results[results[column] == results.groupby(by)[column].transform("max")]
    results = results.sort_values([*SEEDS, "run"]).drop_duplicates([*by, *SEEDS])
    return {key: _estimate(group) for key, group in results.groupby(by)}


def _estimate(seeds: pd.DataFrame) -> Estimate:
    estimate = mean_of_seeds(seeds, is_logarithm=seeds.metric.iloc[0] in (PERPLEXITY, GENERATIVE_PERPLEXITY))
    reasons = list(dict.fromkeys(reason for reasons in seeds.reasons for reason in reasons))
    precision = ", or ".join(sorted(set(seeds.precision_note)))
    return estimate._replace(runs=list(seeds.ref), reasons=reasons, precision=precision)


def mean_of_seeds(seeds: pd.DataFrame, is_logarithm: bool) -> Estimate:
    """Averages a table with a `value` and a `stderr` for each seed. A logarithm becomes a perplexity."""
    mean = float(seeds.value.mean(skipna=False))
    mean_stderr = _pooled_stderr(seeds)
    value = mean
    stderr = mean_stderr
    by_seed = list(seeds.value)
    if is_logarithm:
        value = perplexity(mean)
        # This is the delta method: the slope of exp is its value.
        stderr = mean_stderr * value if mean_stderr else mean_stderr
        by_seed = [perplexity(loss) for loss in by_seed]
    if is_cut_off(value):
        stderr = None
    return Estimate(value, stderr, mean, mean_stderr, by_seed=by_seed)


def _pooled_stderr(seeds: pd.DataFrame) -> float | None:
    """Returns the standard error of the mean, from the seeds' spread and the error of their scoring."""
    if len(seeds) == 1:
        stderr = float(seeds.stderr.iloc[0])
        return None if math.isnan(stderr) else stderr
    # Every seed is scored with the same noise, so that error neither averages out nor shows in the spread.
    return math.hypot(seeds.value.sem(), seeds.stderr.sum() / len(seeds))
