"""JSON Lines through the standard library, and JSON through ijson, which streams an array of any size."""

import io
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from duo_scale.config.source import Source
from duo_scale.data.sources.columns import choose_columns, require_whole_characters
from duo_scale.data.sources.decoding import decode, read_lines
from duo_scale.data.sources.errors import MAX_CHARACTERS, option, refusal, too_long
from duo_scale.data.sources.records import Record, RecordError

PIECE_CHARACTERS = 2**18

# Objects come as tuples of pairs: a dict would silently keep only the last of two equal keys.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
_TOO_DEEP = "the record is nested too deeply, or has an enormous number."
_IF_JSON = f"If the file is one array, or its records span lines, pass {option('format', 'json')}."
_IF_LINES = f"If each line is a record, pass {option('format', 'jsonl')}, which allows NaN too."
# ijson would silently turn this escape, the first half of a character with no second, into another character.
_LONE_SURROGATE = re.compile(r"\\ud[89ab]..(?!\\ud[c-f])(?=.{4}|[^\\])", re.IGNORECASE | re.DOTALL)

Events = Iterator[tuple[str, Any]]


def read_json(stream: io.BufferedReader, name: str, source: Source, by_lines: bool) -> Iterator[Record]:
    """Yields the records of a JSON file or, with `by_lines`, of a JSON Lines file."""
    choose = lru_cache(64)(partial(choose_columns, source=source))
    if by_lines:
        values = _line_values(read_lines(stream, name, source.encoding), name)
    else:
        values = _JsonFile(decode(stream, name, source.encoding, PIECE_CHARACTERS), name).values()
    for line, value in values:
        try:
            if isinstance(value, tuple):
                keys, fields = zip(*value, strict=True) if value else ((), ())
                columns = choose(keys)
                record = columns.record([fields[at] for at in columns.positions], name, "line", line)
            elif isinstance(value, str) or value is None:
                record = value or ""
                require_whole_characters(record)
            else:
                found = "an array" if isinstance(value, list) else json.dumps(value)[:40]
                cause = f"a record must be an object or a string, but this is {found}."
                raise RecordError(f"{cause} {_IF_JSON}" if by_lines else cause)
        except RecordError as error:
            raise refusal(name, line, error) from None
        yield record


def _line_values(lines: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield number, _DECODER.decode(line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: column {error.colno}"
            raise refusal(
                name, number, f"the line is not valid JSON, or is cut short ({cause}). {_IF_JSON}"
            ) from None
        except (RecursionError, ValueError):
            raise refusal(name, number, _TOO_DEEP) from None


class _JsonFile:
    """Feeds ijson one line at a time, so that each record's line number and size are known."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces = pieces
        self._name = name
        self._line = 1
        self._characters = 0  # Since the last record.

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yields the items of one array, or else the values that follow one another."""
        # A machine that only runs `make gpu-check` may lack it.
        import ijson

        events = ijson.basic_parse(ijson.from_iter(self._bytes()), multiple_values=True)
        try:
            next(events)  # The `null` that `_bytes` puts first.
            for number, event in enumerate(events):
                is_array = number == 0 and event[0] == "start_array"
                for start in _until("end_array", events) if is_array else [event]:
                    yield self._line, _value(start, events)
                    self._characters = 0
                if is_array and next(events, None):
                    raise RecordError("more follows the JSON array. Write one array, or one record a line.")
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = str(error).splitlines()[0][:100].rstrip(".")
            invalid = f"this is not valid JSON, or is cut short ({cause}). {_IF_LINES}"
            raise refusal(self._name, self._line, invalid) from None
        except (RecursionError, ValueError, ArithmeticError):
            raise refusal(self._name, self._line, _TOO_DEEP) from None
        except RecordError as error:
            raise refusal(self._name, self._line, error) from None

    def _bytes(self) -> Iterator[bytes]:
        yield b"null "  # ijson would refuse an empty file.
        escapes = ""
        # Without a last line break, ijson would overlook a string that the end of the file cuts off.
        for piece in chain(self._pieces, ["\n"]):
            if self._characters > MAX_CHARACTERS:
                raise RecordError(too_long("the record"))
            self._characters += len(piece)
            if escapes.endswith("\n"):
                self._line += 1
            escapes = (escapes[-10:] + piece).replace("\\\\", "..")
            if found := _LONE_SURROGATE.search(escapes):
                raise RecordError(f"the lone surrogate {found[0]} is half a character. {_IF_LINES}")
            yield piece.encode()


def _until(end: str, events: Events) -> Events:
    return iter(events.__next__, (end, None))


def _value(event: tuple[str, Any], events: Events) -> Any:
    """Builds the value that begins with `event`.

    ijson's own builder takes memory by the square of the depth: 100 kB of `[` would take 25 GB.
    """
    kind, value = event
    if kind == "start_map":
        return tuple([(key, _value(next(events), events)) for _, key in _until("end_map", events)])
    if kind == "start_array":
        return [_value(item, events) for item in _until("end_array", events)]
    return float(value) if isinstance(value, Decimal) else value
