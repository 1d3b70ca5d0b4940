"""ASHA, which stops the settings that trail the others at fixed steps, its rungs.

Its state is the verdicts in the root, and not a scheduler's memory. So it is the same on Ray, where Tune
deals out the trials, and in a SLURM array, where nothing does; and no kill can lose it.

Each verdict rests on a run, and a run cannot change its recipe or its data. So if the sweep is edited, a
verdict holds for as long as its run is one of the sweep's trials.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duo_scale.config.sweep import Sweep
from duo_scale.errors import UserError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.run import VALIDATION_METRIC, Run
from duo_scale.registry.sweeps import SweepFolder, Trial, Verdict


def rungs_of(sweep: Sweep, trials: list[Trial]) -> list[int]:
    """Returns the steps at which the trials are compared, and refuses rungs that could stop none."""
    if sweep.asha is None:
        return []
    rungs = sorted(set(sweep.asha.rungs)) or _default_rungs(trials, sweep.asha.reduction)
    if not any(
        trial.curriculum_steps < rung < trial.recipe.train.steps for trial in trials for rung in rungs
    ):
        raise UserError(
            "ASHA could never stop a trial, as no rung lies between the end of a curriculum and the end of "
            "training; change sweep.asha.rungs, or set sweep.asha to null"
        )
    return rungs


def _default_rungs(trials: list[Trial], reduction: float) -> list[int]:
    """Places two rungs between the end of the longest curriculum and the end of the shortest trial."""
    end = min(trial.recipe.train.steps for trial in trials)
    start = max((trial.curriculum_steps for trial in trials if trial.curriculum_steps < end), default=0)
    return sorted({start + math.ceil((end - start) / reduction**power) for power in (1, 2)})


def goes_on(nll: float, earlier: Sequence[float], reduction: float) -> bool:
    """Says whether a bound is in the best 1/reduction of those that reached the rung before it."""
    return not earlier or nll <= float(np.quantile(earlier, 1 / reduction))


def _bound_at(run: Run, step: int) -> float | None:
    return next((row.get(VALIDATION_METRIC) for row in run.history if row["step"] == step), None)


@dataclass(frozen=True)
class EarlyStopping:
    """Gives one sweep's verdicts, and revises them once the sweep has been edited."""

    folder: SweepFolder
    registry: Registry
    rungs: Sequence[int]
    reduction: float

    def passes(self, trial: Trial, rung: int) -> bool:
        """Says whether a trial may go on from this rung. It gives the verdict if the setting has none."""
        nll = _bound_at(self.registry.get(trial.run), rung)
        # A rung that was added after the run had passed it has no bound.
        if nll is not None and self.folder.verdict(trial.setting, rung) is None:
            earlier = [verdict.nll for verdict in self.folder.verdicts(rung).values()]
            verdict = Verdict(run=trial.run, nll=nll, goes_on=goes_on(nll, earlier, self.reduction))
            self.folder.add_verdict(trial.setting, rung, verdict)
        return not self.folder.is_stopped_early(trial.setting, [rung])

    def outdated_rungs(self, trials: Sequence[Trial]) -> list[int]:
        """Lists the rungs at which a verdict has lost its run, or was given under another reduction."""
        record = self.folder.find_record()
        asha = record.sweep.asha if record else None
        is_same_rule = asha is not None and asha.reduction == self.reduction
        outdated = []
        for rung in self.rungs:
            verdicts = self.folder.verdicts(rung)
            if verdicts and not (is_same_rule and self._still_valid(verdicts, trials, rung) == verdicts):
                outdated.append(rung)
        return outdated

    def revise(self, trials: Sequence[Trial]) -> None:
        """Updates the verdicts. Call it before rewriting the sweep's record, which has the old reduction."""
        for rung in self.outdated_rungs(trials):
            self._revise_rung(trials, rung)

    def _still_valid(
        self, verdicts: dict[str, Verdict], trials: Sequence[Trial], rung: int
    ) -> dict[str, Verdict]:
        """Returns the verdicts that rest on a trial's run as it is now, in the order of the settings."""
        names = {trial.run for trial in trials}
        valid = {}
        for setting in dict.fromkeys(trial.setting for trial in trials):
            verdict = verdicts.get(setting)
            if verdict is None or verdict.run not in names:
                continue
            run = self.registry.find(verdict.run)
            if run and _bound_at(run, rung) == verdict.nll:
                valid[setting] = verdict
        return valid

    def _revise_rung(self, trials: Sequence[Trial], rung: int) -> None:
        """Lets settings go on whose rivals are gone. A setting that has gone on is never stopped now."""
        verdicts = self.folder.verdicts(rung)
        valid = self._still_valid(verdicts, trials, rung)
        earlier: list[float] = []
        for setting, verdict in valid.items():
            if not verdict.goes_on and goes_on(verdict.nll, earlier, self.reduction):
                self.folder.replace_verdict(setting, rung, verdict.model_copy(update={"goes_on": True}))
            earlier.append(verdict.nll)
        # These go last, so that a revision that is cut short is done again.
        for setting in verdicts.keys() - valid.keys():
            self.folder.forget_verdict(setting, rung)
