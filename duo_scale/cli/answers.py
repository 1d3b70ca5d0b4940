"""The JSON lines that `sample --prompts` prints."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from duo_scale.data.sources.records import PromptRow


def answer_lines(
    rows: Sequence[PromptRow], answers: Sequence[dict[str, Any]], count: int
) -> Iterator[dict[str, Any]]:
    """Yields `count` lines for each row. `answers` has as many for each row that is not blank."""
    unanswered = dict.fromkeys(answers[0]) | {"cut_off": False}
    remaining = iter(answers)
    for row in rows:
        for _ in range(count):
            answer = unanswered if row.is_blank else next(remaining)
            line = {"prompt": row.prompt, **answer}
            for name, value in row.others.items():
                line[_free_name(name, line, row)] = _as_json(value)
            yield line


def _free_name(name: str, line: dict[str, Any], row: PromptRow) -> str:
    """Returns a key that is not yet taken. For example, a file's own `response` becomes `input_response`."""
    free = name
    while free in line or (free != name and free in row.others):
        free = f"input_{free}"
    return free


def _as_json(value: Any) -> Any:
    """Returns a value that JSON can hold.

    The readers give an object as a tuple of pairs, and Arrow has types that JSON lacks.
    """
    if isinstance(value, dict | tuple) and _is_object(value):
        return {str(key): _as_json(member) for key, member in dict(value).items()}
    if isinstance(value, list | tuple):
        return [_as_json(member) for member in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int) else str(value)


def _is_object(value: dict[Any, Any] | tuple[Any, ...]) -> bool:
    """Tells an object from an entry of an Arrow map, which is a tuple of one key and one value."""
    return isinstance(value, dict) or all(isinstance(member, tuple) and len(member) == 2 for member in value)
