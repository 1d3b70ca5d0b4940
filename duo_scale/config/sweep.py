"""A recipe's `sweep` section: what to vary, and how much to spend on it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from duo_scale.config.base import Settings


class Axis(Settings):
    """The values of one setting, in exactly one of these forms. A bare list stands for `values`."""

    values: list[Any] | None = None
    named: dict[Annotated[str, Field(coerce_numbers_to_str=True)], Any] | None = None
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None
    integers: tuple[int, int] | None = None

    @property
    def span(self) -> tuple[float, float] | None:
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

    # Steps. By default two, placed between the end of the longest curriculum and the end of training.
    rungs: tuple[PositiveInt, ...] = ()
    reduction: float = Field(default=2, gt=1)


class Budget(Settings):
    trials: PositiveInt | None = None
    worker_hours: PositiveFloat | None = None


class Sweep(Settings):
    space: dict[str, Axis]
    search: Literal["grid", "random"] = "grid"
    # How many settings a random search draws.
    points: PositiveInt | None = None
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0, 1, 2), min_length=1)
    asha: Asha | None = None
    concurrency: PositiveInt | None = None
    budget: Budget = Budget()

    @field_validator("space", mode="before")
    @classmethod
    def _dotted(cls, space: Any) -> Any:
        """Keys may be nested, as --set makes them. null takes one out."""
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
        if (self.search == "random") != (self.points is not None):
            raise ValueError("search: random and points go together")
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
