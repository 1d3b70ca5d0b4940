"""What can be refused before any worker starts."""

from collections.abc import Sequence

from duo_scale.config.recipe import Recipe
from duo_scale.data.shards import Dataset
from duo_scale.diffusion.schedule import GaussianWindow
from duo_scale.registry.catalog import Registry
from duo_scale.registry.identity import require_same_inputs, require_same_settings
from duo_scale.registry.records import DataPin
from duo_scale.tasks.register import register
from duo_scale.tasks.specs import Task, TrainTask


def check_names(recipe: Recipe, registry: Registry, rounds: dict[str, int | None]) -> None:
    """Needs no data, so it comes before hours of preparing. `rounds` maps each run's name to its round."""
    for name, round_number in rounds.items():
        if existing := registry.find(name):
            require_same_settings(existing.record, recipe, round_number)


def check_and_register(tasks: Sequence[Task], registry: Registry) -> None:
    runs = [task for task in tasks if isinstance(task, TrainTask)]
    splits = runs[0].data
    train, validation = (Dataset.open(registry.root, ref) for ref in (splits.train, splits.validation))
    for task in runs:
        _check_window(task, train.manifest.tokenizer.size)
        if task.round and (existing := registry.find(task.run)):
            pins = DataPin.of(splits.train, train), DataPin.of(splits.validation, validation)
            require_same_inputs(existing.record, task.teacher, *pins)
    # The first run is the only one whose teacher, if it has one, is sure to exist. Registering it pins that
    # teacher, and shows whether the name is taken by a run on other data.
    register(runs[0], registry)


def _check_window(task: TrainTask, vocabulary: int) -> None:
    stage = task.recipe.distill if task.round else task.recipe.objective.curriculum
    if stage:
        GaussianWindow(stage.window, vocabulary)
