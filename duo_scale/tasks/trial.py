"""One trial of a sweep: training, with a pause at each rung to ask whether it should go on.

ASHA's state is the verdicts in the root, and not a scheduler's memory. So it is the same on Ray, where Tune
deals out the trials, and in a SLURM array, where nothing does; and no kill can lose it.
"""

import functools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from duo_scale.registry.catalog import Registry
from duo_scale.registry.run import VALIDATION_METRIC, Run
from duo_scale.registry.sweeps import SweepFolder, Verdict
from duo_scale.sweeps.shared_steps import Follower
from duo_scale.tasks.context import Context
from duo_scale.tasks.register import register
from duo_scale.tasks.searching import decide
from duo_scale.tasks.specs import Task, TrialTask
from duo_scale.tasks.trial_scores import note_score, scoring_tasks

log = logging.getLogger(__name__)


def goes_on(nll: float, earlier: Sequence[float], reduction: float) -> bool:
    return not earlier or nll <= float(np.quantile(earlier, 1 / reduction))


def bound_at(run: Run, step: int) -> float | None:
    return next((row.get(VALIDATION_METRIC) for row in run.history if row["step"] == step), None)


def trial_parts(task: TrialTask, context: Context) -> Iterator[Task]:
    """Yields the training up to each pause, and the scoring. Each part must have run before the next."""
    registry, on_leader = context.registry, context.world.on_leader
    if task.trial.is_open:
        task = task.model_copy(update={"trial": on_leader(functools.partial(decide, task, registry))})
    on_leader(functools.partial(_forget_divergence, task, registry))
    waiting = on_leader(lambda: list(task.waiting(registry)))
    end = max((each.step for each in waiting), default=0) if task.followers else task.training.steps[1]
    for training in task.trainings:
        first, last = training.steps
        # The bound at τ = 0 says little of a network that has yet to see τ = 0.
        rungs = [rung for rung in task.rungs if max(first, task.trial.curriculum_steps) < rung < last]
        interval = task.trial.recipe.cadence.validate_every
        budget_checks = (
            range(first - first % interval + interval, last, interval) if task.worker_hours else ()
        )
        pauses = {*rungs, *budget_checks, *(each.step for each in waiting), last}
        for step in sorted(each for each in pauses if first < each <= min(last, end)):
            yield training.model_copy(update={"until": step if step < last else None})
            for follower in (each for each in waiting if each.step == step and not training.round):
                on_leader(functools.partial(_hand_over, task, follower, registry))
            if step in rungs and not on_leader(functools.partial(_passes, task, registry, step)):
                return
            if step < end and on_leader(functools.partial(task.is_over_budget, registry)):
                log.info("The sweep's budget is spent, so %s pauses.", task.trial.run)
                return
    if task.scoring and not task.followers:
        yield from scoring_tasks(task)
        on_leader(functools.partial(note_score, task, registry))


def _forget_divergence(task: TrialTask, registry: Registry) -> None:
    """The trial is run again because its divergence no longer holds, so a kill must not bring that back."""
    folder = SweepFolder(registry.root, task.sweep)
    failure = folder.failure(task.trial.run)
    if failure and failure.is_final:
        folder.forget_failure(task.trial.run)


def _hand_over(task: TrialTask, follower: Follower, registry: Registry) -> None:
    """With copies of the checkpoints, the follower is an ordinary run that only has to resume."""
    leader = registry.get(task.trial.run)
    if checkpoints := leader.kept_at(follower.step, follower.trial.recipe.cadence.keep):
        training = task.model_copy(update={"trial": follower.trial}).training
        register(training, registry).take_over(leader, checkpoints)
        log.info("%s goes on from step %d of %s.", follower.trial.run, follower.step, leader.name)


def _passes(task: TrialTask, registry: Registry, rung: int) -> bool:
    folder, trial = SweepFolder(registry.root, task.sweep), task.trial
    nll = bound_at(registry.get(trial.run), rung)
    # A rung that was added after the run had passed it has no score.
    if nll is not None and folder.verdict(trial.setting, rung) is None:
        earlier = [each.nll for each in folder.verdicts(rung).values()]
        verdict = Verdict(run=trial.run, nll=nll, goes_on=goes_on(nll, earlier, task.reduction))
        folder.pass_verdict(trial.setting, rung, verdict)
    if folder.cut_at(trial.setting, [rung]):
        log.info("ASHA stops %s at step %d.", trial.setting, rung)
        return False
    return True
