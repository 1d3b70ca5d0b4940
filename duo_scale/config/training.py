"""The settings of training and of distillation."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from duo_scale.config.base import Settings
from duo_scale.config.choice import Choice, PluginRef, omit_if_default

Fraction = Annotated[float, Field(ge=0, lt=1)]
WINDOW_UNITS = ("alpha", "t", "gamma")
# What a distiller takes over from the recipe's `distill` section, unless it is given its own.
DISTILLATION_BUDGET = ("steps", "batch", "warmup")


class Window(Settings):
    """A range of noise levels, in exactly one of three units."""

    alpha: tuple[float, float] | None = None
    t: tuple[float, float] | None = None
    gamma: tuple[float, float] | None = None
    # What t means: ᾱ² = 1 − t, or ᾱ = 1 − t as the paper's text has it.
    linear_in: Literal["variance", "signal"] = "variance"

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        units = [unit for unit in WINDOW_UNITS if getattr(self, unit) is not None]
        if len(units) != 1:
            raise ValueError("give the window in exactly one of alpha, t and gamma")
        unit = units[0]
        low, high = getattr(self, unit)
        if low >= high:
            raise ValueError(f"the window {unit} = [{low}, {high}] is empty; put the lower end first")
        if unit != "gamma" and not 0 < low < high < 1:
            raise ValueError(f"the window {unit} = [{low}, {high}] must lie strictly between 0 and 1")
        if unit != "t" and self.linear_in != "variance":
            raise ValueError("linear_in applies only to a window given in t")
        return self


class Curriculum(Settings):
    """The first `steps` steps use soft inputs and a window. After them τ = 0, with no window."""

    steps: NonNegativeInt
    schedule: Literal["constant", "linear", "log-linear", "cosine"] = "constant"
    tau: NonNegativeFloat = 0.001
    final_tau: NonNegativeFloat = 0.0
    window: Window = Window(alpha=(0.05, 0.95))

    @model_validator(mode="after")
    def _ends_suit_the_schedule(self) -> Self:
        if self.schedule == "constant" and self.final_tau:
            raise ValueError("final_tau has no effect on a constant schedule; choose another schedule")
        if self.schedule == "log-linear" and not (self.tau and self.final_tau):
            raise ValueError("a log-linear schedule needs tau and final_tau above 0")
        return self


class Optimization(Settings):
    """An optimiser, a linear warm-up, a schedule, clipping and an EMA. The defaults are the paper's."""

    # 0 keeps a pretrained network as it is.
    steps: NonNegativeInt = 1_000_000
    batch: PositiveInt = 512
    lr: PositiveFloat = 3e-4
    warmup: NonNegativeInt = 2500
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    clip: PositiveFloat = 1.0
    # 0 keeps no average, and the weights themselves then stand for it.
    ema: Fraction = 0.9999
    optimizer: Choice = omit_if_default(Choice(kind="adamw"))
    schedule: Choice = omit_if_default(Choice(kind="constant"))


class Distillation(Optimization):
    """Rounds of distillation, each of `steps` steps. The defaults are the paper's.

    Any other key is a setting of the distiller, which checks it when the recipe is loaded.
    """

    model_config = ConfigDict(extra="allow")

    # None stands for the method's own distiller.
    kind: str | None = omit_if_default(None)
    plugin: PluginRef | None = omit_if_default(None)
    rounds: PositiveInt = 5
    steps: PositiveInt = 10_000
    batch: PositiveInt = 128
    lr: PositiveFloat = 6e-5
    warmup: NonNegativeInt = 500
    ema: Fraction = 0.999
    teacher_mode: Literal["frozen", "ema"] = "frozen"
    # Further distillers of the same teacher, by kind.
    also: dict[str, "Distillation"] = omit_if_default({})

    @property
    def settings(self) -> dict[str, Any]:
        """The distiller's own settings."""
        return self.model_extra or {}

    @property
    def sections(self) -> list["Distillation"]:
        """This distillation and the further ones, each as if it were the recipe's only one."""
        return [self.model_copy(update={"also": {}}), *self.also.values()]

    def __hash__(self) -> int:
        return hash((self.kind, self.rounds, self.steps, self.batch, self.lr))

    @field_validator("also", mode="before")
    @classmethod
    def _by_kind(cls, value: Any) -> Any:
        """Gives each section its kind. A null takes out one distiller that was inherited, or all."""
        value = distillers_by_kind(value)
        if not isinstance(value, dict):
            return value
        sections = {}
        for kind, section in value.items():
            if isinstance(section, dict):
                if section.get("kind", kind) != kind or section.get("also"):
                    raise ValueError(f"{kind} is the distiller's kind, and takes no other kind and no also")
                sections[kind] = {**section, "kind": kind}
            elif section is not None:
                sections[kind] = section
        return sections


def distillers_by_kind(value: Any) -> Any:
    """Turns the short forms of `distill.also`, a kind or a list of kinds, into a mapping."""
    if value is None:
        return {}
    if isinstance(value, str):
        return {value: {}}
    if isinstance(value, list) and all(isinstance(kind, str) for kind in value):
        return {kind: {} for kind in value}
    return value
