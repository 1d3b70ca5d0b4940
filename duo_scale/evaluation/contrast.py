"""The difference between two models, with its 95% interval. `compare`, the report and sweeps share it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# The upper end of a two-sided 95% interval.
_UPPER_QUANTILE = 0.975
# A bound keeps the errors of at most this many blocks of consecutive rows.
_BLOCKS = 64
# The trend over time is the mean of about this many neighbouring strata.
_STRATA_IN_TREND = 16

# How an interval allows for one source of error.
Treatment = Literal["paired", "unpaired", "not covered"]


class Contrast(NamedTuple):
    """The difference between two models' results, with its 95% interval."""

    gap: float
    # Half the width of the interval, if there is one.
    margin: float | None
    # The number of pairs of seeds or, if they are not paired, of seeds on the side that has fewer.
    seeds: int
    # What another seed of training would change, and what other rows and noise would.
    training: Treatment = "not covered"
    scoring: Treatment = "not covered"

    @property
    def is_clear(self) -> bool:
        """Tells whether the interval leaves out 0."""
        return self.margin is not None and abs(self.gap) > self.margin

    @property
    def verdict(self) -> str:
        """Says how the first model stands, where the results are losses."""
        if not self.is_clear:
            return "cannot tell"
        return "better" if self.gap < 0 else "worse"


def error_terms(by_time: np.ndarray, row_numbers: np.ndarray, unseen_stderr: float) -> tuple[float, ...]:
    """Splits the error of a mean loss into terms whose squares add up to its variance.

    `by_time` has each draw's loss in the order of the time strata, and `row_numbers` its row. There is a
    term for each block of rows, and a last one for the rare losses that the draws may have missed.

    The terms are linear in the losses. So if two models met the same rows and noise, the differences of
    their terms are the terms of their difference, without the error that they share.
    """
    count = len(by_time)
    rows = int(row_numbers.max()) + 1
    blocks = min(rows, _BLOCKS)
    if blocks < 2:
        return ()
    # Time is stratified, so the loss's trend over time is no error.
    spans = max(1, count // _STRATA_IN_TREND)
    span = np.arange(count) * spans // count
    residuals = by_time - (np.bincount(span, by_time) / np.bincount(span))[span]
    # This is the usual correction of a cluster-robust standard error for the means that were fitted.
    correction = math.sqrt(blocks / (blocks - 1) * (count - 1) / (count - spans))
    by_block = np.bincount(row_numbers * blocks // rows, residuals) * correction / count
    return (*by_block.tolist(), unseen_stderr)


def weighted_terms(terms: Sequence[Sequence[float]], shares: Sequence[float]) -> tuple[float, ...]:
    """Returns the error terms of a mixture's bound, given those of its sources."""
    if not all(terms):
        return ()
    # A source with few rows has few blocks. Padding at the start keeps the last terms together.
    longest = max(map(len, terms))
    padded = [np.pad(own, (longest - len(own), 0)) for own in terms]
    return tuple(np.average(padded, axis=0, weights=shares).tolist())


def paired_margin(gaps: Sequence[float]) -> float:
    """Returns half the width of Student's 95% interval for the mean of two or more differences."""
    return _margin(float(np.std(gaps, ddof=1)) / math.sqrt(len(gaps)), len(gaps) - 1)


def _margin(stderr: float, degrees_of_freedom: float) -> float:
    # Commands that only start a sweep should not wait for scipy to load.
    from scipy import special

    return float(special.stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * stderr)


def contrast(first: "pd.DataFrame", second: "pd.DataFrame") -> Contrast | None:
    """Subtracts `second` from `first`. Each has the columns `value` and `stderr`, and is indexed by seed.

    Bounds also have `error_terms`, and in `scored_on` a key for their rows and noise.
    """
    if first.empty or second.empty:
        return None
    shared_seeds = (first.value - second.value).dropna().index
    training: Treatment = "not covered"
    training_margin = None
    if len(shared_seeds) > 1:
        # A seed gives both models the same batches and noise, and the same first weights if it can.
        first = first.loc[shared_seeds]
        second = second.loc[shared_seeds]
        training = "paired"
        training_margin = paired_margin(first.value - second.value)
    elif max(len(first), len(second)) > 1:
        training = "unpaired"
        training_margin = _unpaired_margin(first.value.to_numpy(), second.value.to_numpy())

    # All seeds are scored with the same rows and noise, so their spread does not show that error.
    scoring: Treatment = "paired"
    scoring_margin = _paired_scoring_margin(first, second)
    if scoring_margin is None and training != "paired":
        scoring = "unpaired"
        scoring_margin = _unpaired_scoring_margin(first, second)
    if scoring_margin is None:
        scoring = "not covered"

    margins = [margin for margin in (training_margin, scoring_margin) if margin is not None]
    gap = float(first.value.mean() - second.value.mean())
    seeds = min(len(first), len(second))
    return Contrast(gap, math.hypot(*margins) if margins else None, seeds, training, scoring)


def _unpaired_margin(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the margin of Welch's interval. A side with one seed is taken to vary as the other does."""
    fewer, more = sorted((first, second), key=len)
    if len(fewer) == 1:
        return _margin(more.std(ddof=1) * math.sqrt(1 + 1 / len(more)), len(more) - 1)
    sizes = np.array([len(first), len(second)])
    variances = np.array([first.var(ddof=1), second.var(ddof=1)]) / sizes
    if not variances.any():
        return 0.0
    return _margin(math.sqrt(variances.sum()), variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum())


def _paired_scoring_margin(first: "pd.DataFrame", second: "pd.DataFrame") -> float | None:
    """Returns the margin for rows and noise, if all the bounds met the same ones and kept their terms."""
    if "error_terms" not in first or "error_terms" not in second:
        return None
    if len({*first.scored_on, *second.scored_on}) > 1 or not all([*first.error_terms, *second.error_terms]):
        return None
    terms = np.mean(list(first.error_terms), axis=0) - np.mean(list(second.error_terms), axis=0)
    blocks = len(terms) - 1
    return _margin(float(np.linalg.norm(terms)), blocks - 1)


def _unpaired_scoring_margin(first: "pd.DataFrame", second: "pd.DataFrame") -> float | None:
    """Takes the two errors as independent, which overstates that of the difference if they are not."""
    stderrs = [first.stderr.mean(), second.stderr.mean()]
    return _margin(math.hypot(*stderrs), math.inf) if all(stderr > 0 for stderr in stderrs) else None
