"""One run of a sweep, and the steps at which ASHA compares such runs."""

import math

from duo_scale.config.base import Settings
from duo_scale.config.choice import omit_if_default
from duo_scale.config.recipe import Recipe
from duo_scale.config.sweep import Sweep
from duo_scale.errors import UserError

Label = str | float
# What a search chose for each key of the space: a number in a range, or the label of a listed value.
Choices = dict[str, Label]
# The label of a key in a setting where it has no effect.
UNUSED = "n/a"


class Trial(Settings):
    # What this trial's seeds share.
    setting: str
    labels: dict[str, Label]
    recipe: Recipe
    # In a sweep of distillation: RUN@STEP, and what the rounds are named after.
    teacher: str | None = omit_if_default(None)
    distiller: str | None = omit_if_default(None)
    # The search has yet to choose it. Until then a random draw stands in, to be checked and priced.
    is_open: bool = omit_if_default(False)

    @property
    def runs(self) -> list[str]:
        if self.teacher and (distill := self.recipe.distill):
            return [f"{self.recipe.name}-{self.distiller}{number + 1}" for number in range(distill.rounds)]
        return [self.recipe.name]

    @property
    def run(self) -> str:
        return self.runs[-1]

    def with_seed(self, seed: int) -> "Trial":
        name = f"{self.recipe.name.rpartition('.seed')[0]}.seed{seed}"
        return self.model_copy(update={"recipe": self.recipe.model_copy(update={"name": name, "seed": seed})})

    @property
    def curriculum_steps(self) -> int:
        curriculum = None if self.teacher else self.recipe.curriculum
        return curriculum.steps if curriculum else 0


def format_label(label: Label) -> str:
    return label if isinstance(label, str) else f"{label:.12g}"


def format_labels(labels: dict[str, Label]) -> str:
    return ", ".join(f"{name} {format_label(label)}" for name, label in labels.items() if label != UNUSED)


def rungs_of(sweep: Sweep, trials: list[Trial]) -> list[int]:
    if sweep.asha is None:
        return []
    if not (rungs := sorted(set(sweep.asha.rungs))):
        end = min(trial.recipe.train.steps for trial in trials)
        start = max((trial.curriculum_steps for trial in trials if trial.curriculum_steps < end), default=0)
        rungs = sorted({start + math.ceil((end - start) / sweep.asha.reduction**power) for power in (1, 2)})
    if not any(
        trial.curriculum_steps < rung < trial.recipe.train.steps for trial in trials for rung in rungs
    ):
        raise UserError(
            "ASHA could never stop a trial, as no rung lies between the end of a curriculum and the end of "
            "training; change sweep.asha.rungs, or set sweep.asha to null"
        )
    return rungs
