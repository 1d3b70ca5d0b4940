"""Choose the columns that hold the text, and turn their values into one record."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from duo_scale.config.source import Source
from duo_scale.data.sources.chat import chat_pair, chat_prompt, is_chat
from duo_scale.data.sources.errors import MAX_CHARACTERS, listing, option, refusal, too_long
from duo_scale.data.sources.records import Pair, Record, RecordError, TokenIds

DEFAULT_COLUMN = "text"
# Where no column is named, the first of these that a record has is read. Two make a pair.
_USUAL = (("text",), ("messages",), ("conversations",), ("prompt", "response"), ("prompt", "completion"))
_USUAL_OF_PROMPTS = (("prompt",), *_USUAL[:3])
# In these a string may spell a list, as it must in a CSV file.
_ID_COLUMNS, _CHAT_COLUMNS = ("input_ids", "token_ids"), ("messages", "conversations")


class Columns(NamedTuple):
    """What a reader needs: it fetches the columns at `positions`, and hands their values to `record`.

    Readers get one from `choose_columns` or `numbered_columns`, and rely on no other field.
    """

    positions: list[int]
    is_pair: bool = False
    name: str = ""
    holds_prompts: bool = False

    def record(self, values: Sequence[Any], name: str, unit: str, number: int) -> Record:
        """A nested object may be a dict, or a tuple of its keys and values in pairs."""
        record = self._record(values, name, unit, number)
        text = record.prompt + record.response if isinstance(record, Pair) else record
        if isinstance(text, str):
            require_whole_characters(text)
        return record

    def _record(self, values: Sequence[Any], name: str, unit: str, number: int) -> Record:
        if self.is_pair:
            if all(map(is_chat, values)):
                return chat_pair([turn for value in values for turn in value])
            return Pair(to_text(values[:-1]), to_text(values[-1:]))
        value = values[0] if len(values) == 1 else None
        if self.name in _CHAT_COLUMNS and isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
            try:
                values = [value := json.loads(value)]
            except (ValueError, RecursionError):
                raise RecordError(
                    f"{value!r:.40} is a chat, but not in JSON. Save it as JSON Lines."
                ) from None
        if self.name in _ID_COLUMNS and isinstance(value, str):
            if not re.fullmatch(r"\s*\[?[-0-9,\s]*\]?\s*", value):
                raise RecordError(
                    f"{value!r:.40} is not a whole list of token ids. Save it as JSON or Parquet."
                )
            value = [int(each) for each in re.findall(r"-?[0-9]{1,30}", value)]
            values = [value]
        if not isinstance(value, list) or not value:
            return to_text(values)
        if is_chat(value):
            return chat_prompt(value) if self.holds_prompts else chat_pair(value)
        if set(map(type, value)) == {int}:
            return TokenIds(np.array(value), f"{name}, {unit} {number}")
        return to_text(values)


def possible_columns(source: Source) -> tuple[tuple[str, ...], ...]:
    return (source.columns,) if source.columns else _USUAL_OF_PROMPTS if source.holds_prompts else _USUAL


def choose_columns(names: Sequence[str], source: Source, by_number: bool = False) -> Columns:
    present, possible = set(map(loosely, names)), possible_columns(source)
    wanted = next((each for each in possible if present.issuperset(each)), possible[0])
    is_pair = source.response_column is not None if source.columns else len(wanted) == 2
    try:
        positions = [_find_column(names, column, by_number) for column in wanted]
    except RecordError as error:
        if possible == _USUAL and DEFAULT_COLUMN not in present:
            raise RecordError(f"{error} For pairs, set `prompt_column` and `response_column`.") from None
        raise
    return Columns(positions, is_pair, loosely(names[positions[0]]), source.holds_prompts)


def numbered_columns(positions: list[int], source: Source) -> Columns:
    """For a table whose columns have no names."""
    return Columns(positions, source.response_column is not None, "", source.holds_prompts)


def require_whole_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"the lone surrogate \\u{ord(text[error.start]):04x}, which is half a character"
        raise RecordError(f"the text holds {half}. Remove or complete it.") from None


def wanted_columns(source: Source) -> tuple[str, ...]:
    return source.columns or (DEFAULT_COLUMN,)


def loosely(name: str) -> str:
    return name.strip().casefold()


def _find_column(names: Sequence[str], column: str, by_number: bool) -> int:
    """By exact name, else ignoring case and padding, else by number."""
    found = [i for i, name in enumerate(names) if name == column]
    found = found or [i for i, name in enumerate(names) if loosely(name) == loosely(column)]
    if len(found) == 1:
        return found[0]
    if found:
        fix = f", or pass {option('header')} and `--column {found[0] + 1}`" if by_number else ""
        raise RecordError(f"{len(found)} columns are named {column!r}. Rename all but one{fix}.")
    if by_number and column.isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    raise RecordError(
        f"there is no column {column!r} among {listing(names)}. Choose one with {option('column', 'NAME')}."
    )


def to_text(values: Sequence[Any]) -> str:
    """Columns are joined by a space, and the strings of a list by newlines. A null is no text."""
    text = _value_text(values[0]) if len(values) == 1 else " ".join(filter(None, map(_value_text, values)))
    if len(text) > MAX_CHARACTERS:
        raise RecordError(too_long("the document"))
    return text


def _value_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, bytes):  # Older Parquet writers store strings as plain binary.
        try:
            return value.decode()
        except UnicodeDecodeError:
            found = "binary data"
    elif isinstance(value, dict | tuple):
        found = "a nested object"
    elif isinstance(value, list):
        found = "a list of other things than strings"
    else:
        found = f"{value!s:.40} ({type(value).__name__})"
    raise RecordError(
        f"the value is {found}, not text. Store it as a string, or choose another {option('column')}."
    )


def read_batches(
    batches: Iterable[Any], names: Sequence[str], columns: Columns, name: str
) -> Iterator[Record]:
    """Each row of some Arrow batches. `columns` were chosen among `names`."""
    row = 1
    try:
        for batch in batches:
            for values in zip(*(_values(batch.column(names[at])) for at in columns.positions), strict=True):
                yield columns.record(values, name, "row", row)
                row += 1
    except RecordError as error:
        raise refusal(name, row, error, unit="row") from None
    except UnicodeDecodeError:
        cause = "the text is not valid UTF-8. Write the data again."
        raise refusal(name, row, cause, unit="row") from None


def _values(array: Any) -> Iterable[Any]:
    try:
        return array.to_pylist()
    except UnicodeDecodeError:  # Go one by one, so that the error comes at its own row.
        return (value.as_py() for value in array)
