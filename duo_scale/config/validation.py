"""Checking settings, with messages that name the mistake."""

import difflib
import typing
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from duo_scale.errors import UserError

S = TypeVar("S", bound=BaseModel)


def validate(
    schema: type[S], tree: Any, subject: str, within: tuple[str, ...] = (), siblings: Sequence[str] = ()
) -> S:
    """Checks `tree`, found under the keys `within`, and explains every mistake in one message.

    `siblings` are other keys that the same section may have, and that a mistyped key may have meant.
    """
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        details = error.errors()
        # A list whose only item is wrong is also reported as too short, which would mislead.
        causes = [detail for detail in details if detail["type"] != "too_short"] or details
        mistakes = "; ".join(_explain(schema, cause, within, siblings) for cause in causes)
        raise UserError(f"{subject}: {mistakes}") from None


def _explain(schema: type[BaseModel], cause: Any, within: tuple[str, ...], siblings: Sequence[str]) -> str:
    location = ".".join(map(str, (*within, *cause["loc"])))
    if cause["type"] == "extra_forbidden":
        known = _keys_at(schema, cause["loc"][:-1])
        if len(cause["loc"]) == 1:
            known += siblings
        close = difflib.get_close_matches(str(cause["loc"][-1]).lower(), known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known) or 'none'}"
        return f"unknown key {location} ({hint})"
    if cause["type"] == "missing":
        if location == "data.train":
            return "data.train is missing (name your text with --data, or with DATA= for make)"
        return f"{location} is missing"
    message = cause["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message


def _keys_at(schema: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    """Lists the keys that the section at `location` may have."""
    for part in location:
        if isinstance(part, str) and part in schema.model_fields:
            schema = next(_schemas_in(schema.model_fields[part].annotation), schema)
    return list(schema.model_fields)


def _schemas_in(annotation: Any) -> Iterator[type[BaseModel]]:
    for argument in typing.get_args(annotation):
        yield from _schemas_in(argument)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
