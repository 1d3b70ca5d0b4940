"""Keeping ASHA's verdicts and Optuna's points true to a sweep that has changed since they were stored.

Each of them rests on a run, and a run is held to its recipe and its data. So a decision stands for as long as
its run is one of the sweep's trials.
"""

from collections.abc import Sequence

from duo_scale.config.trial import Trial
from duo_scale.registry.catalog import Registry
from duo_scale.registry.sweeps import SweepFolder, Verdict
from duo_scale.tasks.specs import Task, TrialTask
from duo_scale.tasks.trial import bound_at, goes_on


class SweepDecisions:
    """The stored decisions of the sweep that these tasks belong to, if they are a sweep's."""

    def __init__(self, tasks: Sequence[Task], registry: Registry) -> None:
        self._tasks = [task for task in tasks if isinstance(task, TrialTask) and not task.followers]
        self._registry = registry

    @property
    def _folder(self) -> SweepFolder:
        return SweepFolder(self._registry.root, self._tasks[0].sweep)

    @property
    def _trials(self) -> list[Trial]:
        return [task.trial for task in self._tasks]

    def outdated_rungs(self) -> list[int]:
        """Lists the rungs at which a verdict has lost its run, or was passed under another reduction."""
        if not self._tasks:
            return []
        record = self._folder.find_record()
        asha = record.sweep.asha if record else None
        is_same_rule = asha is not None and asha.reduction == self._tasks[0].reduction
        outdated = []
        for rung in self._tasks[0].rungs:
            verdicts = self._folder.verdicts(rung)
            if verdicts and not (is_same_rule and self._standing(verdicts, rung) == verdicts):
                outdated.append(rung)
        return outdated

    def revise(self) -> None:
        """Must come before the sweep's record is rewritten, as that holds the earlier reduction."""
        for rung in self.outdated_rungs():
            self._revise_rung(rung)
        open_settings = {trial.setting for trial in self._trials if trial.is_open}
        # A point with no run may have been chosen from scores that are gone.
        for setting in open_settings & self._folder.points().keys():
            self._folder.forget_point(setting)

    def _standing(self, verdicts: dict[str, Verdict], rung: int) -> dict[str, Verdict]:
        """Returns the verdicts that rest on a trial's run as it is now, in the order of the settings."""
        names = {trial.run for trial in self._trials}
        standing = {}
        for setting in dict.fromkeys(trial.setting for trial in self._trials):
            verdict = verdicts.get(setting)
            run = self._registry.find(verdict.run) if verdict and verdict.run in names else None
            if verdict and run and bound_at(run, rung) == verdict.nll:
                standing[setting] = verdict
        return standing

    def _revise_rung(self, rung: int) -> None:
        """A setting may have been stopped by one that is gone. One that went on is not stopped now."""
        verdicts = self._folder.verdicts(rung)
        standing = self._standing(verdicts, rung)
        earlier: list[float] = []
        for setting, verdict in standing.items():
            if not verdict.goes_on and goes_on(verdict.nll, earlier, self._tasks[0].reduction):
                self._folder.replace_verdict(setting, rung, verdict.model_copy(update={"goes_on": True}))
            earlier.append(verdict.nll)
        # These go last, so that a revision that is cut short is done again.
        for setting in verdicts.keys() - standing.keys():
            self._folder.forget_verdict(setting, rung)
