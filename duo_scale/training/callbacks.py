"""Callbacks: code that watches a run, and changes nothing in it."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from duo_scale.config.components import Component, register, setting
from duo_scale.config.environment import redact
from duo_scale.models.network import Network

log = logging.getLogger(__name__)

# A run is paused at the step that was asked for, and stopped by a signal, a cancellation or a newer launch.
Outcome = Literal["finished", "paused", "stopped", "failed"]


@dataclass(frozen=True)
class TrainingView:
    """A run at a validation. Calling the network or either function needs all workers to do the same."""

    run: str
    step: int
    device: torch.device
    ema: Network
    # Yields this worker's shards of the gradient, on so many batches that are the same for every run.
    gradients: Callable[[int], Iterator[list[Tensor]]]
    # Returns the squared norm of the whole tensors that such shards belong to.
    squared_norm: Callable[[list[Tensor]], Tensor]


class Callback(Component):
    """Watches a run. A recipe chooses callbacks with `cadence.callbacks`.

    All but `on_validation` are called only on the first worker. Their errors are logged, and the run goes on.
    """

    role = "callback"

    def on_start(self, run: str, step: int, recipe: Mapping[str, Any]) -> None:
        """Runs whenever a launch starts or resumes the run, with the number of steps already taken."""

    def on_validation(self, training: TrainingView) -> Mapping[str, float]:
        """Runs on every worker, and returns figures that go into the run's history and to TensorBoard."""
        return {}

    def on_log(self, run: str, row: Mapping[str, float]) -> None:
        """Receives each logged row."""

    def on_end(self, run: str, step: int, outcome: Outcome) -> None:
        """Runs once after each `on_start`, unless the process is killed."""


def notify(callbacks: Sequence[Callback], step: int, call: Callable[[Callback], None]) -> None:
    """Makes the call on each callback, and only logs its failure."""
    for callback in callbacks:
        try:
            call(callback)
        except Exception:
            # A tracker's error may quote its key.
            cause = redact(traceback.format_exc().rstrip())
            log.warning("The callback %s failed at step %d.\n%s", callback.kind, step, cause)


@register("gradient-variance")
class GradientVariance(Callback):
    """Measures how much the gradient varies from batch to batch, at fixed weights.

    Differences between successive steps would be free, but they also hold the movement of the weights.
    """

    batches: int = setting(8, ge=2)

    def on_validation(self, training: TrainingView) -> Mapping[str, float]:
        """Returns the variance summed over all weights, and its ratio to the squared mean."""
        means: list[Tensor] = []
        scatter = 0.0
        for count, gradients in enumerate(training.gradients(self.batches), 1):
            if not means:
                means = [torch.zeros_like(gradient) for gradient in gradients]
            # Welford's update, on this worker's shards.
            torch._foreach_sub_(gradients, means)
            torch._foreach_add_(means, gradients, alpha=1 / count)
            scatter += float(training.squared_norm(gradients)) * (count - 1) / count
        variance = scatter / (self.batches - 1)
        # A mean of noisy gradients is itself longer than the true one.
        signal = float(training.squared_norm(means)) - variance / self.batches
        figures = {"grad_variance": variance}
        if signal > 0:
            figures["grad_noise_ratio"] = variance / signal
        return figures
