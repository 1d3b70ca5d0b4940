"""Choosing the setting of an open trial, from what the root holds of those before it.

Whoever needs a setting first chooses it: Tune's searcher on Ray, and elsewhere the trial's own worker.
"""

import contextlib
import itertools
import logging
import math

from duo_scale.config.trial import Trial, format_labels
from duo_scale.diffusion.noise import derive_seed
from duo_scale.errors import UserError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.sweeps import Point, SweepFolder
from duo_scale.sweeps.space import chosen_trial, random_choices
from duo_scale.sweeps.status import trial_scores
from duo_scale.tasks.specs import TrialTask

log = logging.getLogger(__name__)

_MOST_PROPOSALS = 200


def decide(task: TrialTask, registry: Registry) -> Trial:
    folder, setting = SweepFolder(registry.root, task.sweep), task.trial.setting
    settings = (trial.setting for trial in folder.record().trials)
    earlier = itertools.takewhile(lambda each: each != setting, settings)
    points = folder.points()
    # The earlier ones are settled first, so that two workers who start together cannot choose the same.
    for each in [*earlier, setting]:
        if each not in points:
            folder.choose(_propose(task, each, folder, registry))
            points = folder.points()
            log.info("Optuna proposes %s for %s.", format_labels(points[each].trial.labels), each)
    return points[setting].trial.with_seed(task.trial.recipe.seed)


def _is_same(first: Trial, second: Trial) -> bool:
    """Two labels may stand for one value."""
    sections = {"model", "objective", "train", "distill", "start_from"}
    is_same_recipe = first.recipe.model_dump(include=sections) == second.recipe.model_dump(include=sections)
    return is_same_recipe or first.labels == second.labels


def _propose(task: TrialTask, setting: str, folder: SweepFolder, registry: Registry) -> Point:
    # Only a search needs Optuna, which is slow to import.
    from duo_scale.sweeps.search import Tried, proposals

    record, points, scores = folder.record(), folder.points(), trial_scores(folder, registry)
    sweep = record.sweep
    if setting in points:
        # Another worker has just chosen it, and may have taken the last setting that was left.
        return points[setting]

    def loss(trial: Trial) -> float | None:
        """That of the first seed, whose batches and noise are the same for every setting."""
        first = task.model_copy(update={"trial": trial.with_seed(sweep.seeds[0])})
        if (score := scores.get(first.trial.run)) is not None:
            return sweep.ranking.sign * score
        return math.inf if first.is_done(registry) else None

    tried = [Tried(each.choices, loss(each.trial)) for each in points.values()]
    asked = proposals(
        sweep.space, tried, sweep.points or 1, derive_seed(record.recipe.seed, len(tried), setting[-3:])
    )
    # In a small space TPE may propose only what it has tried. There is a random draw for every point.
    for choices in itertools.chain(itertools.islice(asked, _MOST_PROPOSALS), random_choices(record.recipe)):
        with contextlib.suppress(UserError):
            trial = chosen_trial(record.recipe, setting, choices)
            if not any(_is_same(trial, each.trial) for each in points.values()):
                return Point(choices=choices, trial=trial)
    raise UserError("the search finds no possible setting that it has not tried; widen sweep.space")
