"""Optuna's choice of the next setting. Its study is built anew each time, so there is no state to lose."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from duo_scale.config.sweep import Axis
from duo_scale.config.trial import Choices, Label, format_label
from duo_scale.sweeps.space import listed_in


class Tried(NamedTuple):
    choices: Choices
    # Lower is better. It is None while the trial runs, and infinite for one that was stopped or diverged.
    loss: float | None


def proposals(space: Mapping[str, Axis], tried: Sequence[Tried], points: int, seed: int) -> Iterator[Choices]:
    """Yields settings without end. Asking for another says that the last was of no use."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: _distribution(axis) for key, axis in space.items()}
    # The liar takes a running trial for a bad one, which keeps those side by side apart.
    sampler = optuna.samplers.TPESampler(
        seed=seed % 2**32,
        n_startup_trials=min(10, max(3, points // 4)),
        multivariate=True,
        constant_liar=True,
    )
    study = optuna.create_study(sampler=sampler)
    for choices, loss in tried:
        # A range may have been narrowed since.
        if all(
            not axis.span or axis.span[0] <= float(choices[key]) <= axis.span[1]
            for key, axis in space.items()
        ):
            state = TrialState.RUNNING if loss is None else TrialState.COMPLETE
            study.add_trial(
                create_trial(state=state, value=loss, params=choices, distributions=distributions)
            )
    while True:
        asked = study.ask(distributions).params
        yield {key: _rounded(asked[key], axis) for key, axis in space.items()}


def _distribution(axis: Axis) -> BaseDistribution:
    if axis.span is None:
        return CategoricalDistribution([format_label(label) for label, _ in listed_in(axis)])
    return (
        IntDistribution(*axis.integers)
        if axis.integers
        else FloatDistribution(*axis.span, log=bool(axis.log_uniform))
    )


def _rounded(value: Label, axis: Axis) -> Label:
    if axis.span is None or axis.integers:
        return value
    return min(axis.span[1], max(axis.span[0], float(f"{value:.3g}")))
