"""JSON and JSON Lines. One parser reads both, since people name each like the other.

It is the standard library's: the streaming parsers refuse or alter what Python writes, such as NaN or half a
surrogate pair in a field that nobody asked for.
"""

import io
import json
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from duo_scale.config.source import Source
from duo_scale.data.sources.columns import choose_columns, require_whole_characters
from duo_scale.data.sources.decoding import decode
from duo_scale.data.sources.errors import MAX_CHARACTERS, option, refusal, too_long
from duo_scale.data.sources.records import Record, RecordError

PIECE_CHARACTERS = 2**18

# Objects come as tuples of pairs: a dict would silently keep only the last of two equal keys.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
_SPACE = " \t\n\ufeff"
# What may precede the first value, a later item of an array, and a later value outside one.
_OPENING, _COMMA, _NOTHING = (re.compile(f"[{_SPACE}]*({mark})[{_SPACE}]*") for mark in (r"\[?", ",?", ""))


def read_json(stream: io.BufferedReader, name: str, source: Source) -> Iterator[Record]:
    choose = lru_cache(64)(partial(choose_columns, source=source))
    for line, value in _values(decode(stream, name, source.encoding, PIECE_CHARACTERS), name):
        try:
            if isinstance(value, tuple):
                keys, values = zip(*value, strict=True) if value else ((), ())
                columns = choose(keys)
                record = columns.record([values[at] for at in columns.positions], name, "line", line)
            elif isinstance(value, str) or value is None:
                record = value or ""
                require_whole_characters(record)
            else:
                found = "an array" if isinstance(value, list) else json.dumps(value)[:40]
                raise RecordError(f"a record must be an object or a string, but this is {found}.")
        except RecordError as error:
            raise refusal(name, line, error) from None
        yield record


def _values(pieces: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """The items of one array, or else values that follow one another, each with its line."""
    text, end, lines_before, before = "", 0, 1, _OPENING
    while gap := before.match(text, end):
        start, in_array = gap.end(), before is _COMMA or gap[1] == "["
        line = lines_before + text.count("\n", end, start)
        try:
            value, stop = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The value may only be cut off by the end of what is held. Doubling keeps the re-parsing linear.
            held = len(text) - end
            if held <= MAX_CHARACTERS and (more := _take(pieces, min(held, MAX_CHARACTERS - held))):
                text, end = text[end:] + more, 0
                continue
            if held <= MAX_CHARACTERS and text[start:].rstrip(_SPACE) == "]" * in_array:
                return
            raise refusal(name, line, _explain(error, start, line, held)) from None
        except (RecursionError, ValueError):
            raise refusal(name, line, "the record is nested too deeply, or has an enormous number.") from None
        if in_array and not gap[1]:
            raise refusal(name, line, "the JSON array needs ',' or ']' before this record.")
        if stop - start > MAX_CHARACTERS:
            raise refusal(name, line, too_long("the record"))
        yield line, value
        end, lines_before, before = (
            stop,
            line + text.count("\n", start, stop),
            _COMMA if in_array else _NOTHING,
        )


def _take(pieces: Iterator[str], characters: int) -> str:
    taken = io.StringIO()
    while taken.tell() < max(characters, PIECE_CHARACTERS) and taken.write(next(pieces, "")):
        pass
    return taken.getvalue()


def _explain(error: json.JSONDecodeError, start: int, line: int, held: int) -> str:
    is_cut = error.msg.startswith("Unterminated") or len(error.doc) - error.pos <= len(r"\ud83d\ude00")
    if is_cut and held > MAX_CHARACTERS:
        return too_long("the record")
    if start == len(error.doc):
        return "the JSON array is never closed, so the file is cut short. Copy it again."
    if error.doc[start] == "]":
        return "more follows the JSON array. Write one array, or one object or string a line."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    cause = cause.replace("Invalid control character", "A line break or control character in a string")
    line += error.doc.count("\n", start, error.pos)
    return (
        f"the record is not valid JSON, or is cut short ({cause} on line {line}). "
        f"Mend it or, if this is not JSON, set {option('format')}."
    )
