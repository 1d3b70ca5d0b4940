"""JSON and JSON Lines. One parser reads both, since people name each like the other."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from duo_scale.config.source import Source
from duo_scale.data.sources.columns import RecordError, find_columns, to_text, wanted_columns
from duo_scale.data.sources.refusals import MAX_CHARACTERS, option, refusal, too_long

_CONTENT = re.compile(r"[^ \t\n\ufeff]")
# Objects come as tuples of pairs: a dict would silently keep only the last of two equal keys.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def read_json(chunks: Iterator[str], name: str, source: Source) -> Iterator[str]:
    """The items of one array, or else values that follow one another."""
    scanner = _Scanner(chunks)
    find = lru_cache(64)(partial(find_columns, wanted=wanted_columns(source)))
    try:
        for value in _array_items(scanner) if scanner.peek() == "[" else _sequence(scanner):
            if isinstance(value, tuple):
                keys, values = zip(*value, strict=True) if value else ((), ())
                text = to_text([values[position] for position in find(keys)])
            elif isinstance(value, str) or value is None:
                text = value or ""
            else:
                found = "an array" if isinstance(value, list) else json.dumps(value)[:40]
                raise RecordError(f"a record must be an object or a string, but this is {found}.")
            if not text.isascii():
                _refuse_lone_surrogate(text)
            yield text
    except RecordError as error:
        raise refusal(name, scanner.line(), error) from None


class _Scanner:
    """Takes JSON values off a stream, holding little more than the current one."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._buffer = ""
        self._buffer_line = 1
        self._start = 0  # Of the latest value or punctuation mark.
        self._next = 0

    def line(self) -> int:
        return self._line_at(self._start)

    def peek(self) -> str:
        """The next character that is not whitespace; empty at the end."""
        while not (match := _CONTENT.search(self._buffer, self._next)):
            self._start = self._next = len(self._buffer)
            if not self._extend():
                return ""
        self._start = self._next = match.start()
        return match[0]

    def skip(self) -> None:
        self._next += 1

    def value(self) -> Any:
        """The value that `peek` stopped at."""
        while True:
            try:
                value, self._next = _DECODER.raw_decode(self._buffer, self._start)
            except json.JSONDecodeError as error:
                line = self._line_at(error.pos)
                cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos <= _LONGEST_TOKEN
                if cut and len(self._buffer) - self._start > MAX_CHARACTERS:
                    raise RecordError(too_long("the record")) from None
                if not (cut and self._extend()):
                    raise RecordError(self._invalid(error.msg, line)) from None
            except (RecursionError, ValueError):
                raise RecordError("the record is nested too deeply, or holds an enormous number.") from None
            else:
                if self._next - self._start > MAX_CHARACTERS:
                    raise RecordError(too_long("the record"))
                return value

    def _extend(self) -> bool:
        """Drop what is done with and read on. Doubling keeps the re-parsing of a long record linear."""
        parts = [self._buffer[self._start :]]
        goal, added = min(len(parts[0]), MAX_CHARACTERS - len(parts[0])), 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > goal:
                break
        if added:
            self._buffer_line = self.line()
            self._buffer, self._start, self._next = "".join(parts), 0, 0
        return added > 0

    def _line_at(self, position: int) -> int:
        return self._buffer_line + self._buffer.count("\n", 0, position)

    def _invalid(self, message: str, line: int) -> str:
        cause = message.removesuffix(" at").removesuffix(" starting")
        cause = cause.replace("Invalid control character", "A line break or control character in a string")
        where = f" on line {line}" if line != self.line() else ""
        return (
            f"the record is not valid JSON, or is cut short ({cause}{where}). "
            f"Mend it or, if this is not JSON, set {option('format')}."
        )


def _sequence(scanner: _Scanner) -> Iterator[Any]:
    while scanner.peek():
        yield scanner.value()


def _array_items(scanner: _Scanner) -> Iterator[Any]:
    scanner.skip()
    while (character := scanner.peek()) not in ("]", ""):
        yield scanner.value()
        character = scanner.peek()
        if character == ",":
            scanner.skip()
        elif character not in ("]", ""):
            raise RecordError(f"the JSON array needs ',' or ']' here, not {character!r}.")
    if not character:
        raise RecordError("the JSON array is never closed, so the file is cut short. Copy it again.")
    scanner.skip()
    if scanner.peek():
        raise RecordError("more follows the JSON array. Write one array, or one object or string a line.")


def _refuse_lone_surrogate(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(
            f"the text holds the lone surrogate \\u{ord(text[error.start]):04x}, which is half a character. "
            "Remove or complete it."
        ) from None
