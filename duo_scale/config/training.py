"""Settings of the ways that a network is trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from duo_scale.config.base import Settings
from duo_scale.config.choice import Choice, omit_if_default

Fraction = Annotated[float, Field(ge=0, lt=1)]
WINDOW_UNITS = ("alpha", "t", "gamma")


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
    ema: Fraction = 0.9999
    optimizer: Choice = omit_if_default(Choice(kind="adamw"))
    schedule: Choice = omit_if_default(Choice(kind="constant"))


class Distillation(Optimization):
    """Rounds of DCD, or of SDTT for MDLM, each of `steps` steps. The defaults are the paper's."""

    rounds: PositiveInt = 5
    steps: PositiveInt = 10_000
    batch: PositiveInt = 128
    lr: PositiveFloat = 6e-5
    warmup: NonNegativeInt = 500
    ema: Fraction = 0.999
    delta: PositiveFloat = 1 / 512
    # DCD alone has a window.
    window: Window = Window(alpha=(0.0062, 0.9987))
    teacher_mode: Literal["frozen", "ema"] = "frozen"
    kl: Literal["student-teacher", "teacher-student"] = "student-teacher"

    def delta_in(self, round_number: int) -> float:
        """The gap between teacher and student, which doubles every round. Rounds count from 1."""
        return self.delta * 2.0 ** (round_number - 1)

    @model_validator(mode="after")
    def _last_gap_fits(self) -> Self:
        if self.rounds > 64 or self.delta_in(self.rounds) > 1:
            raise ValueError(
                f"delta = {self.delta:g} doubles every round and would pass 1 within {self.rounds} rounds; "
                "lower delta or rounds"
            )
        return self
