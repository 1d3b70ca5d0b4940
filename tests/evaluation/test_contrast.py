"""The interval of a difference, against scipy's tests and by how often it covers the truth."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from duo_scale.evaluation.contrast import contrast, error_terms, weighted_terms


def side(values, first_seed=0, **columns):
    seeds = range(first_seed, first_seed + len(values))
    return pd.DataFrame({"value": values, "stderr": math.nan, **columns}, index=seeds)


def scored(*seeds, rows, scored_on="the same"):
    """Each seed is its losses in the order of time, as `estimate_bound` has them."""
    terms = [error_terms(losses, rows, 0) for losses in seeds]
    stderrs = [stats.sem(losses) for losses in seeds]
    return side([losses.mean() for losses in seeds], stderr=stderrs, error_terms=terms, scored_on=scored_on)


def ends(found):
    return pytest.approx((found.gap - found.margin, found.gap + found.margin))


def test_shared_seeds_give_the_paired_t_interval_and_others_are_left_out():
    first, second = np.random.default_rng(0).normal(size=(2, 5))
    found = contrast(side(first), side(second[:4]))
    assert tuple(stats.ttest_rel(first[:4], second[:4]).confidence_interval()) == ends(found)
    assert (found.seeds, found.training, found.scoring) == (4, "paired", "not covered")


@pytest.mark.parametrize("count, equal_var", [(3, False), (1, True)])
def test_seeds_that_are_not_shared_give_the_two_sample_interval(count, equal_var):
    first, second = np.random.default_rng(1).normal(size=(2, 5))
    found = contrast(side(first), side(second[:count], first_seed=4))
    expected = stats.ttest_ind(first, second[:count], equal_var=equal_var).confidence_interval()
    assert tuple(expected) == ends(found) and (found.seeds, found.training) == (count, "unpaired")


def test_one_seed_on_a_few_rows_gives_the_paired_t_interval_over_rows():
    first, second = np.random.default_rng(2).normal(size=(2, 20))
    rows = np.random.default_rng(3).permutation(20)
    found = contrast(scored(first, rows=rows), scored(second, rows=rows))
    assert tuple(stats.ttest_rel(first, second).confidence_interval()) == ends(found)
    assert (found.training, found.scoring) == ("not covered", "paired")


def test_bounds_on_other_noise_or_on_one_row_are_not_paired():
    first, second = np.random.default_rng(4).normal(size=(2, 20))
    independent = stats.norm.ppf(0.975) * math.hypot(stats.sem(first), stats.sem(second))
    for rows, scored_on in (np.arange(20), "other noise"), (np.zeros(20, int), "the same"):
        found = contrast(scored(first, rows=rows), scored(second, rows=rows, scored_on=scored_on))
        assert (found.scoring, found.margin) == ("unpaired", pytest.approx(independent))


def test_a_mixture_weighs_the_terms_of_sources_with_unequal_blocks():
    assert weighted_terms([(1, 2, 3, 4), (8, -8, 0)], [0.75, 0.25]) == (0.75, 3.5, 0.25, 3)
    assert weighted_terms([(1, 2, 3), ()], [0.5, 0.5]) == ()


@pytest.mark.parametrize("seeds, draws, training_spread", [(1, 1, 0), (1, 8, 0), (3, 1, 0.1), (5, 1, 0.001)])
def test_the_interval_covers_the_true_difference_and_is_narrower_than_an_unpaired_one(
    seeds, draws, training_spread
):
    generator = np.random.default_rng(5)
    count = 256 * draws
    trials = 400
    covered = 0
    for _ in range(trials):
        rows = generator.permutation(count) // draws
        time = (np.arange(count) + generator.random(count)) / count
        # Both models meet these. The first is also 0.25 worse on average: at late times, and on some rows.
        shared = 6 * time + generator.normal(size=256)[rows] + generator.exponential(size=count)
        own = 0.5 * time + 0.1 * generator.normal(size=256)[rows] + 0.1 * generator.normal(size=count)
        luck = training_spread * generator.normal(size=(2, seeds, 1))
        first = scored(*(shared + own + luck[0]), rows=rows)
        found = contrast(first, scored(*(shared + luck[1]), rows=rows))
        covered += abs(found.gap - 0.25) <= found.margin
        assert seeds > 1 or found.margin < first.stderr.mean()
    assert stats.binomtest(covered, trials, 0.95).pvalue > 0.01
