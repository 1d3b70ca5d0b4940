"""The one training loop. It knows no method and no backend."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from duo_scale.config.recipe import Cadence
from duo_scale.config.training import Optimization
from duo_scale.errors import DivergedError, DuoScaleError, StoppedError
from duo_scale.methods.base import Batch
from duo_scale.runtime.world import World
from duo_scale.training.agreement import Agreement
from duo_scale.training.checkpoints import Checkpointer
from duo_scale.training.divergence import DivergenceWatch
from duo_scale.training.monitor import Monitor, Validate
from duo_scale.training.state import TrainingLoss, TrainState


@dataclass(frozen=True)
class Loop:
    """Takes steps, and logs, validates and saves between them."""

    state: TrainState
    objective: TrainingLoss
    settings: Optimization
    cadence: Cadence
    world: World
    monitor: Monitor
    checkpointer: Checkpointer
    validate: Validate
    divergence: DivergenceWatch
    should_stop: Callable[[], bool]

    def run(self, batches: Iterator[list[Batch]], last_step: int) -> None:
        """Trains to `last_step`. Asked to stop sooner, it saves in a few steps and raises StoppedError."""
        try:
            self.monitor.show(self.state.step, now=True)
            # The same command, run again, must not train on where it was stopped for this.
            self._stop_if_diverged()
            saved_at = time.monotonic()
            agreement = Agreement(self.world)
            while self.state.step < last_step:
                self.monitor.expect("a step")
                self.monitor.add_step(self.state.update(self.objective, next(batches)))
                is_last = self.state.step == last_step
                is_asked_to_stop, is_save_due = self._agree(agreement, time.monotonic() - saved_at)
                stopping = is_asked_to_stop and not is_last
                if self._record(is_last, stopping, is_save_due):
                    saved_at = time.monotonic()
                if stopping:
                    # A worker that left before the commit would take the saving ones with it.
                    self.checkpointer.wait()
                    raise StoppedError(f"stopped and saved at step {self.state.step}")
            self.checkpointer.wait()
        except DuoScaleError:
            # A checkpoint on its way is older than the failure, which may be this worker's alone.
            self.checkpointer.wait_here()
            raise
        finally:
            self.monitor.close()

    def _agree(self, agreement: Agreement, unsaved_seconds: float) -> tuple[bool, bool]:
        """Returns whether to stop and whether to save. A background failure reaches every worker here."""
        minutes = self.cadence.checkpoint_minutes
        is_late = unsaved_seconds >= 60 * (minutes or math.inf)
        flags = [self.should_stop(), is_late, self.checkpointer.has_failed, self.monitor.failure is not None]
        stop, is_late, save_failed, superseded = agreement.poll(flags)
        if save_failed or superseded:
            self.checkpointer.wait()
            raise next(error for error in self.world.gather(self.monitor.failure) if error)
        is_save_due = is_late if minutes else self.state.step % self.cadence.checkpoint_every == 0
        return stop, is_save_due

    def _record(self, is_last: bool, stopping: bool, is_save_due: bool) -> bool:
        """Logs, validates and saves, as far as each is due. Returns whether it saved."""
        step = self.state.step
        cadence = self.cadence
        validating = is_last or (step % cadence.validate_every == 0 and not stopping)
        milestone = step % cadence.keep_every == 0
        # Every validated step is saved, so that the best one can always be loaded.
        saving = validating or milestone or stopping or is_save_due
        # The clock adds no row to the log, so that runs log the same steps and can be compared at each.
        is_save_due_by_step = is_save_due and not cadence.checkpoint_minutes
        if validating or milestone or stopping or is_save_due_by_step or step % cadence.log_every == 0:
            if validating:
                self.monitor.expect("a validation")
            rate = self.settings.lr * self.state.rate_factor(step - 1)
            settings = {"lr": rate, **self.objective.describe(step - 1)}
            self.divergence.add(self.monitor.log(step, settings, self.validate if validating else None))
        if saving:
            if not self.state.is_finite():
                raise self.monitor.non_finite("network", step)
            if not self.checkpointer.saves_in_background(self.state):
                self.monitor.expect("a checkpoint")
            self.checkpointer.save(self.state, self.monitor.take_rows(), milestone)
        self.monitor.show(step, now=is_last or stopping)
        if validating:
            self._stop_if_diverged()
        return saving

    def _stop_if_diverged(self) -> None:
        if fault := self.divergence.fault():
            self.checkpointer.wait()
            raise DivergedError(fault)
