"""What follows a run as it trains: its callbacks and its TensorBoard log."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from duo_scale.config.recipe import Cadence, Recipe
from duo_scale.errors import StoppedError, SupersededError
from duo_scale.recipes.components import build
from duo_scale.registry.run import Run
from duo_scale.storage.store import Store
from duo_scale.tasks.specs import TrainTask
from duo_scale.training.callbacks import Callback, GradientVariance, Outcome, notify
from duo_scale.training.state import TrainState
from duo_scale.training.tensorboard_logger import TensorBoardLogger
from duo_scale.training.weights_and_biases import WeightsAndBiases


def callbacks_of(run: Run, cadence: Cadence) -> list[Callback]:
    variance = [GradientVariance(batches=cadence.variance_batches)] if cadence.variance_batches else []
    return [
        dataclasses.replace(callback, run=run) if isinstance(callback, WeightsAndBiases) else callback
        for callback in (*variance, *(build(Callback, choice) for choice in cadence.callbacks))
    ]


@contextlib.contextmanager
def announced(run: Run, recipe: Recipe, state: TrainState, listeners: Sequence[Callback]) -> Iterator[None]:
    """Tells these callbacks that the run starts, and then how it ends."""
    settings = recipe.model_dump(mode="json")
    notify(listeners, state.step, lambda callback: callback.on_start(run.name, state.step, settings))
    outcome: Outcome = "failed"
    try:
        yield
        outcome = "finished" if state.step == run.record.last_step else "paused"
    except (StoppedError, SupersededError, KeyboardInterrupt):
        outcome = "stopped"
        raise
    finally:
        notify(listeners, state.step, lambda callback: callback.on_end(run.name, state.step, outcome))


def tensorboard_logger(task: TrainTask, run: Run, root: Store, step: int) -> TensorBoardLogger:
    """Opens the log of a run that goes on from `step`."""
    logger = TensorBoardLogger(root, run.name, step, _hparams(task))
    # A trial that took its first steps over from another shows their curves too.
    if 0 < step == run.shared_steps:
        for row in run.history:
            logger.add(row)
        logger.publish()
    return logger


def _hparams(task: TrainTask) -> dict[str, str | float]:
    """Returns the columns of TensorBoard's HParams table."""
    recipe = task.recipe
    curriculum = None if task.round else recipe.curriculum
    own: dict[str, str | float] = {
        "method": recipe.objective.kind,
        "seed": recipe.seed,
        "lr": (task.distillation or recipe.train).lr,
        "tau": curriculum.tau if curriculum else 0,
        "curriculum_steps": curriculum.steps if curriculum else 0,
    }
    return own | task.labels
