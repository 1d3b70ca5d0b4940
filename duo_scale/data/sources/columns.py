"""Choose the columns that hold the text, and turn their values into one record."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from duo_scale.config.source import Source
from duo_scale.data.sources.chat import CHAT_EXTRAS, KTO_LABELS, chat_prompt, decoded_chat, is_chat, read_chat
from duo_scale.data.sources.errors import MAX_CHARACTERS, listing, option, too_long
from duo_scale.data.sources.records import Chat, Pair, PromptRow, Record, RecordError, require_within_limits
from duo_scale.data.sources.token_ids import ID_EXTRAS, are_ids, decoded_ids, read_ids
from duo_scale.old_formats import packing_v1

DEFAULT_COLUMN = "text"
# Where no column is named, the first of these that a record has a value for is read. Two make a pair.
_USUAL = (("text",), ("messages",), ("conversations",), ("prompt", "response"), ("prompt", "completion"))
_USUAL_OF_PROMPTS = (("prompt",), *_USUAL[:3])
# In these columns a string holds a list, as it must in a CSV file.
_ID_COLUMNS = ("input_ids", "token_ids")
_CHAT_COLUMNS = ("messages", "conversations")


class Candidate(NamedTuple):
    """Columns that can make a record. A pair's response is in the last."""

    positions: list[int]
    is_pair: bool
    # The name of the first column.
    name: str = ""


class Columns:
    """Turns rows into records. A reader fetches the columns at `positions`, and passes them to `record`.

    Readers get one from `choose_columns` or `numbered_columns`.
    """

    def __init__(self, source: Source, candidates: Sequence[Candidate], extras: Mapping[str, int]) -> None:
        self.source = source
        self._candidates = candidates
        ignored = KTO_LABELS if source.holds_items else ()
        self._extras = {name: position for name, position in extras.items() if name not in ignored}
        chosen = [position for candidate in candidates for position in candidate.positions]
        self.positions = list(dict.fromkeys([*chosen, *extras.values()]))

    def record(self, values: Sequence[Any], name: str, unit: str, number: int) -> Record:
        """Returns a row's record. A nested object may be a dict, or a tuple of (key, value) pairs."""
        row = dict(zip(self.positions, values, strict=True))
        candidate = self._candidate_for(row)
        chosen = [row[position] for position in candidate.positions]
        extras = {extra: row[position] for extra, position in self._extras.items()}
        if packing_v1.learns_only_last_answer(self.source) and (pair := self._last_answer(candidate, chosen)):
            return pair
        try:
            if candidate.is_pair:
                record: Record = self._pair(chosen, extras)
            else:
                record = self._single(candidate, chosen, extras, f"{name}, {unit} {number}")
            _require_encodable(record)
        except RecursionError:
            raise RecordError("the record is nested too deeply.") from None
        if not packing_v1.allows_huge_examples(self.source):
            require_within_limits(record)
        return record

    def _candidate_for(self, row: Mapping[int, Any]) -> Candidate:
        """Returns the first choice of columns for which this row has a value."""
        filled = (candidate for candidate in self._candidates if not _is_empty(row[candidate.positions[-1]]))
        return next(filled, self._candidates[0])

    def _pair(self, values: list[Any], extras: Mapping[str, Any]) -> Pair | Chat:
        if not packing_v1.takes_json_for_text(self.source):
            values = [decoded_chat(value, is_expected=False) for value in values]
        *prompts, response = values
        if not any(map(is_chat, values)) and all(_is_empty(extras.get(name)) for name in CHAT_EXTRAS):
            return Pair(to_text(prompts), to_text([response]))
        answer = response if is_chat(response) else [{"role": "assistant", "content": to_text([response])}]
        return read_chat(_turns_of_prompt(prompts), answer, extras, heeds_weights=not self.source.holds_items)

    def _single(
        self, candidate: Candidate, values: list[Any], extras: Mapping[str, Any], place: str
    ) -> Record:
        """Reads a record that is not a pair: text, token ids, a chat or a prompt."""
        if len(values) > 1:
            return to_text(values)
        (value,) = values
        if candidate.name in _ID_COLUMNS and isinstance(value, str):
            value = decoded_ids(value)
        elif self._may_be_json_chat(candidate):
            value = decoded_chat(value, is_expected=candidate.name in _CHAT_COLUMNS)
        if are_ids(value):
            return read_ids(value, {name: extras[name] for name in ID_EXTRAS if name in extras}, place)
        if not self.source.holds_prompts:
            heeds_weights = not self.source.holds_items
            return read_chat([], value, extras, heeds_weights) if is_chat(value) else to_text([value])
        if _is_empty(value) or (candidate.name == DEFAULT_COLUMN and not is_chat(value)):
            return to_text([value])
        return chat_prompt(_turns_of_prompt([value]), extras, is_written_as_chat=is_chat(value))

    def _may_be_json_chat(self, candidate: Candidate) -> bool:
        """Returns whether a string may be a chat in JSON. In the default column `text`, JSON is only text."""
        is_named = bool(self.source.columns) or candidate.name != DEFAULT_COLUMN
        return is_named and not packing_v1.takes_json_for_text(self.source)

    def _last_answer(self, candidate: Candidate, values: list[Any]) -> Pair | None:
        """Returns the one example that packing version 1 makes of a chat, or None if this is no chat."""
        if candidate.name in _CHAT_COLUMNS and len(values) == 1:
            values = [decoded_chat(values[0], is_expected=True)]
        may_be_chat = candidate.is_pair or len(values) == 1
        if not may_be_chat or not all(map(is_chat, values)):
            return None
        try:
            return Pair(*packing_v1.last_answer([turn for value in values for turn in value]))
        except ValueError as error:
            raise RecordError(str(error)) from None


class PromptColumns(Columns):
    """Reads every column, as an answer is printed with the rest of its row."""

    def __init__(
        self, source: Source, candidates: Sequence[Candidate], extras: Mapping[str, int], names: Sequence[str]
    ) -> None:
        super().__init__(source, candidates, extras)
        self._names = names
        self.positions = list(range(len(names)))

    def record(self, values: Sequence[Any], name: str, unit: str, number: int) -> Record:
        prompt = super().record(values, name, unit, number)
        if not isinstance(prompt, str):
            return prompt
        used = self._candidate_for(dict(enumerate(values))).positions
        others = {
            self._names[position]: value for position, value in enumerate(values) if position not in used
        }
        return PromptRow(prompt, others)


def _is_empty(value: Any) -> bool:
    """Returns whether a value is null or blank. A CSV file has no null, and writes an empty cell for it."""
    return value in (None, "", []) or (isinstance(value, str) and value.isspace())


def _turns_of_prompt(values: list[Any]) -> list[Any]:
    if all(map(is_chat, values)):
        return [turn for value in values for turn in value]
    return [{"role": "user", "content": to_text(values)}]


def _require_encodable(record: Record) -> None:
    if isinstance(record, Chat):
        require_whole_characters(record.text)
    elif isinstance(record, Pair):
        require_whole_characters(record.prompt + record.response)
    elif isinstance(record, str):
        require_whole_characters(record)


def possible_columns(source: Source) -> tuple[tuple[str, ...], ...]:
    """Returns the choices of columns that a source may be read from, in order of preference."""
    if source.columns:
        return (source.columns,)
    return _USUAL_OF_PROMPTS if source.holds_prompts else _USUAL


def choose_columns(names: Sequence[str], source: Source, by_number: bool = False) -> Columns:
    """Chooses the source's columns among `names`. With `by_number`, a column may be given by its number."""
    present = set(map(normalized_name, names))
    possible = possible_columns(source)
    wanted = [choice for choice in possible if present.issuperset(choice)] or [possible[0]]
    try:
        candidates = [_candidate(names, choice, source, by_number) for choice in wanted]
    except RecordError as error:
        if possible == _USUAL and DEFAULT_COLUMN not in present:
            raise RecordError(f"{error} For pairs, set `prompt_column` and `response_column`.") from None
        raise
    if packing_v1.ignores_other_columns(source):
        return Columns(source, candidates[:1], {})
    if source.holds_prompts:
        return PromptColumns(source, candidates, _extras(names, candidates), names)
    return Columns(source, candidates, _extras(names, candidates))


def _candidate(names: Sequence[str], wanted: tuple[str, ...], source: Source, by_number: bool) -> Candidate:
    positions = [_find_column(names, column, by_number) for column in wanted]
    is_pair = source.response_column is not None if source.columns else len(wanted) == 2
    return Candidate(positions, is_pair, normalized_name(names[positions[0]]))


def _extras(names: Sequence[str], candidates: list[Candidate]) -> dict[str, int]:
    """Finds the columns that say more about a chat or about token ids."""
    chosen = {position for candidate in candidates for position in candidate.positions}
    others = {normalized_name(name) for position, name in enumerate(names) if position not in chosen}
    extras = [extra for extra in (*CHAT_EXTRAS, *ID_EXTRAS) if extra in others]
    return {extra: _find_column(names, extra, by_number=False) for extra in extras}


def numbered_columns(positions: list[int], source: Source, width: int) -> Columns:
    """Chooses columns by position, for a table whose columns have no names."""
    candidates = [Candidate(positions, source.response_column is not None)]
    if source.holds_prompts:
        return PromptColumns(source, candidates, {}, [str(number) for number in range(1, width + 1)])
    return Columns(source, candidates, {})


def require_whole_characters(text: str) -> None:
    """Refuses a text that holds a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"the lone surrogate \\u{ord(text[error.start]):04x}, which is half a character"
        raise RecordError(f"the text holds {half}. Remove or complete it.") from None


def normalized_name(name: str) -> str:
    return name.strip().casefold()


def _find_column(names: Sequence[str], column: str, by_number: bool) -> int:
    """Finds a column's position by its exact name, else ignoring case and padding, else by its number."""
    found = [i for i, name in enumerate(names) if name == column]
    found = found or [i for i, name in enumerate(names) if normalized_name(name) == normalized_name(column)]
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
    """Joins the values of columns by a space, and the strings of a list by newlines. Nulls are skipped."""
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
