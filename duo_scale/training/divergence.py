"""Decides from a run's validations that it has diverged, although its loss is finite."""

import functools
from collections.abc import Callable, Iterable

from duo_scale.config.recipe import Cadence
from duo_scale.registry.blow_ups import MARGIN_NATS, blow_up_in, guessing_nll
from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.registry.student_samples import SampleFigures

Row = dict[str, float]

# Training that does not lower the validation's bound may loosen it, by up to this factor.
_LOOSENESS = 2
# A run is recovering while each validation is below this share of the one before.
_RECOVERY = 0.99


class DivergenceWatch:
    """Watches a run's validations. Every worker has one, and gives it the same rows.

    Being worse than guessing is not enough: a pretrained network may begin so, and so does a loose bound.
    A run that has never been better is therefore compared with its starting weights. `measure_start` gives
    their bound, and is called only then, by all workers at once. A student needs none of this, as its
    samples are already compared with those of the teacher that it began as.
    """

    def __init__(
        self, record: RunRecord, cadence: Cadence, history: Iterable[Row], measure_start: Callable[[], float]
    ) -> None:
        self._record = record
        self._cadence = cadence
        self._start = functools.cache(measure_start)
        self._has_been_good = False
        # The latest validations, as far back as they all show a blow-up.
        self._streak: list[Row] = []
        for row in history:
            self.add(row)

    def add(self, row: Row) -> None:
        step = row["step"]
        # The validation at a pause does not count, so that pausing a run cannot change its fate.
        is_regular = step % self._cadence.validate_every == 0 or step == self._record.last_step
        if VALIDATION_METRIC not in row or not is_regular:
            return
        if blow_up_in(row, self._record):
            self._streak.append(row)
        else:
            self._streak = []
            self._has_been_good = True

    def fault(self) -> str | None:
        """Says why the run must not go on, or must not count as finished."""
        patience = self._cadence.patience
        if patience is None or not self._streak:
            return None
        last = self._streak[-1]
        is_at_the_end = last["step"] == self._record.last_step
        if self._record.round:
            has_diverged = is_at_the_end or self._samples_stay_ruined(patience)
        elif is_at_the_end:
            has_diverged = self._is_damaged(last)
        else:
            has_diverged = self._stays_damaged(patience) or self._has_stalled(2 * patience)
        return blow_up_in(last, self._record) if has_diverged else None

    def _samples_stay_ruined(self, validations: int) -> bool:
        if len(self._streak) < validations:
            return False
        before, last = map(SampleFigures.find, self._streak[-2:])
        assert before and last
        return not last.is_recovering_from(before)

    def _stays_damaged(self, validations: int) -> bool:
        if len(self._streak) < validations:
            return False
        return not self._is_recovering() and all(map(self._is_damaged, self._streak[-validations:]))

    def _is_recovering(self) -> bool:
        """Says whether the bound falls quickly, or at a pace that beats guessing before the run ends."""
        before, last = self._streak[-2:]
        nll = last[VALIDATION_METRIC]
        fall_a_step = (before[VALIDATION_METRIC] - nll) / (last["step"] - before["step"])
        at_the_end = nll - fall_a_step * (self._record.last_step - last["step"])
        return nll <= _RECOVERY * before[VALIDATION_METRIC] or at_the_end <= guessing_nll(last, self._record)

    def _has_stalled(self, validations: int) -> bool:
        """Says whether a run that began worse than guessing has stopped improving before it got better."""
        bounds = [row[VALIDATION_METRIC] for row in self._streak if not self._is_loose(row)]
        if len(bounds) <= validations or bounds[-1] < bounds[-2]:
            return False
        return min(bounds[-validations:]) >= min(bounds[:-validations])

    def _is_damaged(self, row: Row) -> bool:
        factor = _LOOSENESS if self._is_loose(row) else 1
        nll = row[VALIDATION_METRIC]
        if nll <= factor * guessing_nll(row, self._record):
            return False
        return self._has_been_good or nll > factor * self._start() + MARGIN_NATS

    def _is_loose(self, row: Row) -> bool:
        """Says whether the bound means little at that step, because training minimised something else."""
        record = self._record
        if record.method.has_continuous_latents:
            return True
        # The bound at τ = 0 counts once the curriculum or the run is over, or if the loss is as bad.
        curriculum = record.recipe.curriculum
        if curriculum is None or row["step"] == record.last_step:
            return False
        return row["step"] <= curriculum.steps and row["loss"] <= guessing_nll(row, record)
