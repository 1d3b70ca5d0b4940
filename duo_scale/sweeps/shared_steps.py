"""Which trials of a sweep train alike up to some step, so that one can train that part for all."""

import math
from collections.abc import Sequence
from typing import Any

from duo_scale.config.base import Settings
from duo_scale.config.recipe import Recipe
from duo_scale.config.trial import Trial

# Trials can share steps only if they differ in no more than these.
_LENGTHS: Any = {"name": True, "objective": {"curriculum"}, "train": {"steps"}, "distill": {"rounds"}}


class Follower(Settings):
    """A trial that is the same as another one up to `step`."""

    step: int
    trial: Trial


def followers_of(trials: Sequence[Trial]) -> dict[str, list[Follower]]:
    """By the run of each trial that leads. It is the one that saves the most steps."""
    groups, found = dict[str, list[Trial]](), dict[str, list[Follower]]()
    for trial in trials:
        if _may_share(trial):
            groups.setdefault(trial.recipe.model_dump_json(exclude=_LENGTHS), []).append(trial)
    for group in groups.values():
        while len(group) > 1:
            options = [(each, _followers(each, group)) for each in group]
            leader, followers = max(
                options,
                key=lambda each: (
                    sum(one.step for one in each[1]),
                    len(each[0].runs),
                    each[0].recipe.train.steps,
                ),
            )
            if not followers:
                break
            found[leader.run] = followers
            taken = {leader.run, *(each.trial.run for each in followers)}
            group = [each for each in group if each.run not in taken]
    return found


def _may_share(trial: Trial) -> bool:
    """A plug-in's callback is told the run's name, and must see each run's own steps."""
    if trial.teacher:
        # Such trials have the very same runs.
        return True
    return not (trial.recipe.start_from or any(each.plugin for each in trial.recipe.cadence.callbacks))


def _followers(leader: Trial, group: list[Trial]) -> list[Follower]:
    steps = [(_common_steps(leader, each), each) for each in group if each is not leader]
    return sorted(
        (Follower(step=step, trial=each) for step, each in steps if step > 0), key=lambda each: each.step
    )


def _common_steps(first: Trial, second: Trial) -> int:
    if first.teacher and (distill := first.recipe.distill):
        return min(len(first.runs), len(second.runs)) * distill.steps
    alike = int(
        min(_common_rate(first.recipe, second.recipe), _common_curriculum(first.recipe, second.recipe))
    )
    # A pause validates and saves. Anywhere else, that would change the history and perhaps the best step.
    return alike - alike % first.recipe.cadence.validate_every


def _common_rate(first: Recipe, second: Recipe) -> float:
    steps, schedule = min(first.train.steps, second.train.steps), first.train.schedule
    if first.train.steps == second.train.steps:
        return steps
    if first.train.optimizer.plugin:
        # An optimiser is given all of `train`, and a plug-in may read the number of steps.
        return 0
    if (schedule.kind, schedule.plugin) == ("constant", None):
        return steps
    is_stable_at_first = (schedule.kind, schedule.plugin) == ("wsd", None)
    return steps * (1 - schedule.settings["decay"]) if is_stable_at_first else 0


def _common_curriculum(first: Recipe, second: Recipe) -> float:
    if (one := first.curriculum) == (other := second.curriculum):
        return math.inf
    # Any other τ depends on the curriculum's length, and a plug-in may read it as it likes.
    if not (one and other) or one.schedule != "constant" or first.objective.plugin:
        return 0
    return min(one.steps, other.steps) if one.model_copy(update={"steps": other.steps}) == other else 0
