"""Turns steps into logged rows, progress and TensorBoard curves, and refuses a non-finite one."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool

import torch
from torch import Tensor

from duo_scale.errors import DuoScaleError, NonFiniteError, SupersededError
from duo_scale.registry.blow_ups import blow_up_in
from duo_scale.registry.run import VALIDATION_METRIC, Run
from duo_scale.registry.student_samples import SampleFigures
from duo_scale.runtime.progress import Progress, ProgressSink
from duo_scale.runtime.watchdog import Watchdog
from duo_scale.runtime.world import World
from duo_scale.training.callbacks import Callback, notify
from duo_scale.training.tensorboard_logger import TensorBoardLogger
from duo_scale.training.throughput import Throughput

log = logging.getLogger(__name__)

# Runs a validation, and returns its figures and its sample texts.
Validate = Callable[[], tuple[dict[str, float], list[str]]]

_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_FOR_LAST_LOG = 30


class Monitor:
    """Steps stay on the device until a row is logged, so most of them need no host sync."""

    def __init__(
        self,
        run: Run,
        world: World,
        throughput: Throughput,
        report: ProgressSink,
        logger: TensorBoardLogger | None,
        watchdog: Watchdog,
        callbacks: Sequence[Callback],
        auxiliary_networks: Sequence[str] = (),
    ) -> None:
        self._auxiliary_networks = auxiliary_networks
        self._run = run
        self._world = world
        self._throughput = throughput
        self._report = report
        self._logger = logger
        self._watchdog = watchdog
        self._callbacks = callbacks if world.is_leader else ()
        # The store may be slow or away, and training must not wait for a log.
        self._publisher = ThreadPool(1)
        self._unpublished: deque[tuple[dict[str, float], list[str]]] = deque()
        self._steps: list[Tensor] = []
        self._unsaved: list[dict[str, float]] = []
        self._figures: dict[str, str] = {}
        throughput.restart()
        self._reported = -math.inf
        self.failure: SupersededError | None = None

    def expect(self, work: str) -> None:
        """Tells the watchdog what kind of work begins now."""
        self._watchdog.expect(f"{work} of {self._run.name}")

    def add_step(self, loss_and_norm: Tensor) -> None:
        self._steps.append(loss_and_norm)

    def log(self, step: int, settings: dict[str, float], validate: Validate | None) -> dict[str, float]:
        """Makes one row of the steps since the last, and returns it. Every worker must call it."""
        # Each has a row for each step, and a column for each trained network.
        all_losses, all_norms = self._world.total(torch.stack(self._steps)).chunk(2, dim=1)
        losses = all_losses[:, 0]
        longest_wait = max(self._world.gather(self._throughput.waited))
        speed = self._throughput.figures(len(self._steps), longest_wait)
        for what, values in (("loss", all_losses), ("gradient", all_norms)):
            bad_rows = (~values.isfinite().all(dim=1)).nonzero()
            if len(bad_rows):
                first_step = step - len(values) + 1
                raise self.non_finite(what, first_step + int(bad_rows[0]))
        figures, texts = validate() if validate else ({}, [])
        if len(losses) > 1:
            # It is taken from successive differences, which the loss's slow descent hardly enters.
            figures["loss_variance"] = float(losses.diff().square().mean()) / 2
        row = {
            "step": step,
            "loss": float(losses.mean()),
            "grad_norm": float(all_norms[:, 0].mean()) / self._world.size,
            **speed,
            **settings,
        }
        for column, name in enumerate(self._auxiliary_networks, 1):
            row[f"{name}_loss"] = float(all_losses[:, column].mean())
        # A callback cannot overwrite the run's own figures.
        row |= {name: value for name, value in figures.items() if name not in row}
        if not math.isfinite(row.get(VALIDATION_METRIC, 0)):
            raise self.non_finite("validation bound", step)
        self._figures |= {"loss": f"{row['loss']:.4g}", "tokens/s": f"{speed['tokens_per_second']:,.0f}"}
        if samples := SampleFigures.find(row):
            if not math.isfinite(samples.sample_nll + samples.teacher_sample_nll):
                raise self.non_finite("score of the samples", step)
            self._figures["samples"] = f"{samples.sample_nll:.3f} (teacher {samples.teacher_sample_nll:.3f})"
        elif VALIDATION_METRIC in row:
            self._figures["bound"] = f"{row[VALIDATION_METRIC]:.3f}"
        if self._world.is_leader and (fault := blow_up_in(row, self._run.record)):
            log.warning("%s. If it stays so, the rate is probably too high.", fault)
        self._unsaved.append(row)
        if self._logger:
            self._unpublished.append((row, texts))
            self._publisher.apply_async(self._publish, [self._logger])
        notify(self._callbacks, step, lambda callback: callback.on_log(self._run.name, dict(row)))
        self._steps = []
        self._throughput.restart()
        return row

    def _publish(self, logger: TensorBoardLogger) -> None:
        if not self._unpublished:
            return
        try:
            self._run.journal.require_undeleted()
            self._run.journal.refresh()
            while self._unpublished:
                logger.add(*self._unpublished.popleft())
            logger.publish()
        except SupersededError as error:
            self.failure = error
        except (DuoScaleError, OSError) as error:
            log.warning("The TensorBoard log is behind: %s.", error)

    def non_finite(self, what: str, step: int) -> NonFiniteError:
        return NonFiniteError(f"the {what} of run {self._run.name} is not finite at step {step}")

    def take_rows(self) -> list[dict[str, float]]:
        """Returns the rows that no checkpoint holds yet, and forgets them."""
        rows = self._unsaved
        self._unsaved = []
        return rows

    def show(self, step: int, now: bool = False) -> None:
        """Reports progress, if it is asked for `now` or the last report is old enough."""
        if now or time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            record = self._run.record
            task = f"{'distill' if record.round else 'train'} {record.name}"
            figures = {"step": f"{step}/{record.last_step}", **self._figures}
            self._report(
                Progress(task, step - record.first_step, record.last_step - record.first_step, figures)
            )

    def close(self) -> None:
        self._watchdog.expect(None)
        if self._logger:
            self._publisher.apply_async(self._logger.close).wait(_SECONDS_FOR_LAST_LOG)
        self._publisher.terminate()
