"""Which trials of a sweep train alike up to some step, so that one can train that part for all."""

import math
from collections.abc import Sequence
from typing import Any

from duo_scale.config.base import Settings
from duo_scale.config.recipe import Recipe
from duo_scale.registry.sweeps import Trial

# Trials can share steps only if they differ in no more than these.
_LENGTHS: Any = {"name": True, "objective": {"curriculum"}, "train": {"steps"}, "distill": {"rounds"}}


class Follower(Settings):
    """A trial that is the same as another one up to `step`."""

    step: int
    trial: Trial


def followers_of(trials: Sequence[Trial]) -> dict[str, list[Follower]]:
    """Maps the run of each trial that trains steps for others to those followers."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        if _may_share(trial):
            groups.setdefault(trial.recipe.model_dump_json(exclude=_LENGTHS), []).append(trial)
    found = {}
    for group in groups.values():
        while len(group) > 1:
            leader, followers = _best_leader(group)
            if not followers:
                break
            found[leader.run] = followers
            taken = {leader.run, *(follower.trial.run for follower in followers)}
            group = [trial for trial in group if trial.run not in taken]
    return found


def _best_leader(group: list[Trial]) -> tuple[Trial, list[Follower]]:
    """Returns the trial that saves the most steps, with its followers. Among equals, the longest leads."""

    def merit(trial: Trial) -> tuple[int, int, int]:
        saved = sum(follower.step for follower in _followers(trial, group))
        return saved, len(trial.runs), trial.recipe.train.steps

    leader = max(group, key=merit)
    return leader, _followers(leader, group)


def _may_share(trial: Trial) -> bool:
    if trial.teacher:
        # Trials that distil share the very same runs.
        return True
    # A plug-in's callback is told the run's name, and must see each run's own steps.
    has_own_callback = any(callback.plugin for callback in trial.recipe.cadence.callbacks)
    return not (trial.recipe.start_from or has_own_callback)


def _followers(leader: Trial, group: list[Trial]) -> list[Follower]:
    followers = []
    for trial in group:
        if trial is not leader and (step := _common_steps(leader, trial)) > 0:
            followers.append(Follower(step=step, trial=trial))
    return sorted(followers, key=lambda follower: follower.step)


def _common_steps(first: Trial, second: Trial) -> int:
    if first.teacher and (distill := first.recipe.distill):
        return min(len(first.runs), len(second.runs)) * distill.steps
    alike = int(
        min(_common_rate(first.recipe, second.recipe), _common_curriculum(first.recipe, second.recipe))
    )
    # A pause validates and saves. Anywhere else, that would change the history and perhaps the best step.
    return alike - alike % first.recipe.cadence.validate_every


def _common_rate(first: Recipe, second: Recipe) -> float:
    """Returns for how many steps two recipes have the same learning rate."""
    steps = min(first.train.steps, second.train.steps)
    schedule = first.train.schedule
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
    """Returns for how many steps two recipes have the same τ and window."""
    one = first.curriculum
    other = second.curriculum
    if one == other:
        return math.inf
    # Any other τ depends on the curriculum's length, and a plug-in may read it as it likes.
    if not (one and other) or one.schedule != "constant" or first.objective.plugin:
        return 0
    return min(one.steps, other.steps) if one.model_copy(update={"steps": other.steps}) == other else 0
