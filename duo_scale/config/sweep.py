"""A recipe's `sweep` section: what to vary, and how much to spend on it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from duo_scale.config.base import Settings
from duo_scale.config.choice import Choice, omit_if_default
from duo_scale.config.limits import SampleSteps


class Axis(Settings):
    """The values of one setting, in exactly one of these forms. A bare list stands for `values`."""

    values: list[Any] | None = None
    named: dict[Annotated[str, Field(coerce_numbers_to_str=True)], Any] | None = None
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None
    integers: tuple[int, int] | None = None

    @property
    def span(self) -> tuple[float, float] | None:
        """The two ends of a range, or None if the values are listed."""
        return self.uniform or self.log_uniform or self.integers

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple | dict | Axis):
            raise ValueError("give a list of values, or a range such as {log_uniform: [1.0e-4, 1.0e-3]}")
        return {"values": value} if isinstance(value, list | tuple) else value

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}")
        if not (self.values or self.named or self.span):
            raise ValueError("there are no values to try")
        if self.span and self.span[0] >= self.span[1]:
            raise ValueError(f"the range {list(self.span)} is empty; put the lower end first")
        return self


class Asha(Settings):
    """At each rung, a setting goes on only if it is in the best 1/reduction of those that came before."""

    # The steps at which to compare. By default, two lie between the longest curriculum and the last step.
    rungs: tuple[PositiveInt, ...] = ()
    reduction: float = Field(default=2, gt=1)


class Budget(Settings):
    """Limits on a sweep as a whole. Raising one and running the sweep again goes on with it."""

    trials: PositiveInt | None = None
    worker_hours: PositiveFloat | None = None


class Rank(Settings):
    """What the trials are ordered by. A bare string stands for `by`, and naming a metric chooses it."""

    by: Literal["bound", "bound-at-equal-compute", "generative-perplexity", "metric"] = "metric"
    metric: Choice | None = None
    best: Literal["lowest", "highest"] = "lowest"
    # By default this is the fewest of `evaluate.sample_steps`.
    sample_steps: SampleSteps | None = None

    @property
    def needs_samples(self) -> bool:
        return self.by in ("generative-perplexity", "metric")

    @property
    def sign(self) -> int:
        """The factor that makes a lower score the better one."""
        return 1 if self.best == "lowest" else -1

    @property
    def title(self) -> str:
        if self.by == "generative-perplexity":
            return "generative perplexity at equal entropy"
        return str(self.metric or self.by.replace("-", " "))

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"by": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        has_metric = self.metric is not None
        if has_metric != (self.by == "metric") or (self.best == "highest" and not has_metric):
            raise ValueError("rank by a metric as {metric: KIND, best: highest}; the others take no `best`")
        if self.sample_steps and not self.needs_samples:
            raise ValueError("a bound needs no sample_steps")
        return self


class Sweep(Settings):
    """The settings to try, how to search among them, and how to rank them."""

    space: dict[str, Axis]
    search: Literal["grid", "random", "optuna"] = "grid"
    # How many settings a search other than a grid tries.
    points: PositiveInt | None = None
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0, 1, 2), min_length=1)
    asha: Asha | None = None
    concurrency: PositiveInt | None = None
    budget: Budget = Budget()
    rank: Rank | None = omit_if_default(None)
    # A sweep of distillation starts from this model. With none, it first trains the recipe's own.
    teacher: str | None = omit_if_default(None)

    @property
    def distils(self) -> bool:
        return any(key.partition(".")[0] == "distill" for key in self.space)

    @property
    def ranking(self) -> Rank:
        """What the trials are ranked by. Distillation trades bound for samples, so samples rank it."""
        return self.rank or Rank(by="generative-perplexity" if self.distils else "bound")

    @field_validator("space", mode="before")
    @classmethod
    def _dotted(cls, space: Any) -> Any:
        """Flattens nested keys, as --set makes them, and drops those that are null."""
        if not isinstance(space, dict):
            return space
        return {key: axis for key, axis in dict(_flatten(space, "")).items() if axis is not None}

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if not self.space:
            raise ValueError(
                "the space is empty; name a setting and its values, such as train.lr: [1.0e-4, 3.0e-4]"
            )
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is given twice")
        if (self.search == "grid") == (self.points is not None):
            raise ValueError("points and a search that is random or optuna go together")
        if self.distils and (self.asha or not all(key.partition(".")[0] == "distill" for key in self.space)):
            raise ValueError(
                "a sweep of distillation has one teacher, so all its keys are under distill; it has no ASHA"
            )
        if self.teacher and not self.distils:
            raise ValueError("a teacher is for a sweep of keys under distill")
        if self.search == "grid" and (ranged := [key for key, axis in self.space.items() if axis.span]):
            raise ValueError(
                f"{ranged[0]} is a range, which a grid cannot list; use search: random, or a list"
            )
        return self


def _flatten(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value and not value.keys() & Axis.model_fields.keys():
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
