"""Optuna's choice of the next setting. Its study is built anew each time, so there is no state to lose."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from duo_scale.config.sweep import Axis
from duo_scale.diffusion.noise import derive_seed
from duo_scale.errors import UserError
from duo_scale.registry.sweeps import Choices, Label, Point, SweepRecord, Trial, format_label
from duo_scale.sweeps.space import chosen_trial, listed_options, random_choices, rounded_into

_MOST_PROPOSALS = 200


class Tried(NamedTuple):
    """A setting that has been chosen, and how it has fared."""

    choices: Choices
    # Lower is better. It is None while the trial runs, and infinite for one that was stopped or diverged.
    loss: float | None


def next_point(record: SweepRecord, setting: str, losses: Sequence[tuple[Point, float | None]]) -> Point:
    """Chooses a possible setting that differs from all the points so far, given the loss of each."""
    sweep = record.sweep
    tried = [Tried(point.choices, loss) for point, loss in losses]
    # A searched setting's name ends in its number.
    seed = derive_seed(record.recipe.seed, len(tried), setting[-3:])
    proposed = itertools.islice(proposals(sweep.space, tried, sweep.points or 1, seed), _MOST_PROPOSALS)
    # In a small space TPE may propose only what it has tried. There is a random draw for every point.
    for choices in itertools.chain(proposed, random_choices(record.recipe)):
        try:
            trial = chosen_trial(record.recipe, setting, choices)
        except UserError:
            continue
        if not any(_is_same(trial, point.trial) for point, _ in losses):
            return Point(choices=choices, trial=trial)
    raise UserError("the search finds no possible setting that it has not tried; widen sweep.space")


def _is_same(first: Trial, second: Trial) -> bool:
    """Compares the recipes as well as the labels, as two labels may stand for one value."""
    sections = {"model", "objective", "train", "distill", "start_from"}
    is_same_recipe = first.recipe.model_dump(include=sections) == second.recipe.model_dump(include=sections)
    return is_same_recipe or first.labels == second.labels


def proposals(space: Mapping[str, Axis], tried: Sequence[Tried], points: int, seed: int) -> Iterator[Choices]:
    """Yields settings without end. Asking for another says that the last was of no use."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: _distribution(axis) for key, axis in space.items()}
    # With `constant_liar` a running trial counts as a bad one, which keeps concurrent trials apart.
    sampler = optuna.samplers.TPESampler(
        seed=seed % 2**32,
        n_startup_trials=min(10, max(3, points // 4)),
        multivariate=True,
        constant_liar=True,
    )
    study = optuna.create_study(sampler=sampler)
    for choices, loss in tried:
        # A range may have been narrowed since.
        if all(_is_in_range(choices[key], axis) for key, axis in space.items()):
            state = TrialState.RUNNING if loss is None else TrialState.COMPLETE
            study.add_trial(
                create_trial(state=state, value=loss, params=choices, distributions=distributions)
            )
    while True:
        asked = study.ask(distributions).params
        yield {key: _rounded(asked[key], axis) for key, axis in space.items()}


def _is_in_range(value: Label, axis: Axis) -> bool:
    return axis.span is None or axis.span[0] <= float(value) <= axis.span[1]


def _distribution(axis: Axis) -> BaseDistribution:
    if axis.span is None:
        return CategoricalDistribution([format_label(label) for label, _ in listed_options(axis)])
    if axis.integers:
        return IntDistribution(*axis.integers)
    return FloatDistribution(*axis.span, log=bool(axis.log_uniform))


def _rounded(value: Label, axis: Axis) -> Label:
    if axis.span is None or axis.integers:
        return value
    return rounded_into(axis.span, float(value))
