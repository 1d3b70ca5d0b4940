"""Running one trial of a sweep: choosing its setting, and training with a pause at each rung."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator

from duo_scale.registry.catalog import Registry
from duo_scale.registry.sweeps import Point, Trial, format_labels
from duo_scale.sweeps.shared_steps import Follower
from duo_scale.sweeps.status import scores_of
from duo_scale.tasks.context import Context
from duo_scale.tasks.register import register
from duo_scale.tasks.specs import Task, TrialTask
from duo_scale.tasks.trial_scores import save_score, scoring_tasks

log = logging.getLogger(__name__)


def trial_parts(task: TrialTask, context: Context) -> Iterator[Task]:
    """Yields the training up to each pause, and the scoring. Each part must have run before the next."""
    registry = context.registry
    on_leader = context.world.on_leader
    if task.trial.is_open:
        task = task.model_copy(update={"trial": on_leader(functools.partial(choose_trial, task, registry))})
    trial = task.trial
    early_stopping = task.early_stopping(registry)
    on_leader(functools.partial(_forget_divergence, task, registry))
    waiting = on_leader(lambda: list(task.waiting_followers(registry)))
    shared_steps = [follower.step for follower in waiting]
    end = max(shared_steps, default=0) if task.followers else task.training.steps[1]

    for training in task.trainings:
        first, last = training.steps
        # The bound at τ = 0 says little of a network that has yet to see τ = 0.
        rungs = [rung for rung in task.rungs if max(first, trial.curriculum_steps) < rung < last]
        pauses = {*rungs, *_budget_checks(task, first, last), *shared_steps, last}
        for step in sorted(pause for pause in pauses if first < pause <= min(last, end)):
            yield training.model_copy(update={"until": step if step < last else None})
            for follower in waiting:
                # Trials that distil share the very runs, so there is nothing to copy.
                if follower.step == step and not training.round:
                    hand_over = functools.partial(_hand_over, task, follower, registry)
                    context.world.on_leader_without_timeout(hand_over)
            if step in rungs and not on_leader(functools.partial(early_stopping.passes, trial, step)):
                log.info("ASHA stops %s at step %d.", trial.setting, step)
                return
            if step < end and on_leader(functools.partial(task.is_over_budget, registry)):
                log.info("The sweep's budget is spent, so %s pauses.", trial.run)
                return
    if task.scoring and not task.followers:
        yield from scoring_tasks(task)
        on_leader(functools.partial(save_score, task, registry))


def _budget_checks(task: TrialTask, first: int, last: int) -> range:
    """Returns the steps at which the sweep's hours are counted, which are those that validate anyway."""
    if not task.worker_hours:
        return range(0)
    interval = task.trial.recipe.cadence.validate_every
    return range(first - first % interval + interval, last, interval)


def _forget_divergence(task: TrialTask, registry: Registry) -> None:
    """Deletes the record of a divergence that no longer holds, so that a kill cannot bring it back."""
    folder = task.folder(registry)
    failure = folder.failure(task.trial.run)
    if failure and failure.is_final:
        folder.forget_failure(task.trial.run)


def _hand_over(task: TrialTask, follower: Follower, registry: Registry) -> None:
    """Copies the leader's checkpoints, which makes the follower an ordinary run that only has to resume."""
    leader = registry.get(task.trial.run)
    if checkpoints := leader.kept_at(follower.step, follower.trial.recipe.cadence.keep):
        training = task.model_copy(update={"trial": follower.trial}).training
        register(training, registry).take_over(leader, checkpoints)
        log.info("%s goes on from step %d of %s.", follower.trial.run, follower.step, leader.name)


def choose_trial(task: TrialTask, registry: Registry) -> Trial:
    """Returns an open trial with the setting that the search has chosen for it.

    Whoever needs a setting first chooses it: Tune's searcher on Ray, and elsewhere the trial's own worker.
    """
    folder = task.folder(registry)
    own_setting = task.trial.setting
    settings = (trial.setting for trial in folder.record().trials)
    earlier = itertools.takewhile(lambda setting: setting != own_setting, settings)
    points = folder.points()
    # The earlier ones are chosen first, so that two workers who start together cannot choose the same.
    for setting in [*earlier, own_setting]:
        if setting not in points:
            folder.add_point(_propose(task, setting, registry))
            points = folder.points()
            log.info("Optuna proposes %s for %s.", format_labels(points[setting].trial.labels), setting)
    return points[own_setting].trial.with_seed(task.trial.recipe.seed)


def _propose(task: TrialTask, setting: str, registry: Registry) -> Point:
    """Tells the search how the points so far have fared, and returns its next."""
    # Only a search needs Optuna, which is slow to import.
    from duo_scale.sweeps.search import next_point

    folder = task.folder(registry)
    record = folder.record()
    points = folder.points()
    if setting in points:
        # Another worker has just chosen it, and may have taken the last setting that was left.
        return points[setting]
    scores = scores_of(folder, registry)

    def loss_of(point: Point) -> float | None:
        # The first seed's batches and noise are the same for every setting.
        first = task.model_copy(update={"trial": point.trial.with_seed(record.sweep.seeds[0])})
        if (score := scores.get(first.trial.run)) is not None:
            return record.sweep.ranking.sign * score
        return math.inf if first.is_done(registry) else None

    return next_point(record, setting, [(point, loss_of(point)) for point in points.values()])
